"""Processes that stay in one process group and run many cases, since starting them is the slow part."""

import contextlib
import faulthandler
import json
import multiprocessing
import os
import time
import traceback
import warnings
from collections import Counter
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional

import synth.torch
from synth.torch import interception, record

TIMEOUT_S = 240
SLOW_IMPORTS = (
    "igraph",
    "ortools.sat.python.cp_model_helper",
    "synth.cli",
    "synth.torch.exchange",
    "synth.tuning.sweep",
    "tests.torch.programs",
    "tests.torch.training",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "transformers.models.llama.modeling_llama",
    "transformers.models.mixtral.modeling_mixtral",
)
"""Made once, before the ranks are forked. One that is not installed is passed over."""


class Job:
    """`job(function, *arguments)` returns what `function(rank, *arguments)` gives in each rank."""

    def __init__(self, ranks, backend, folder):
        self.ranks, self.backend, self.folder = ranks, backend, folder
        self.children, self.pipes, self.starts = [], [], 0

    def __call__(self, function, *arguments):
        if not self.children:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments))
        waiting, results, deadline = list(self.pipes), {}, time.monotonic() + TIMEOUT_S
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                if not ready:
                    pytest.fail(f"Ranks {[self.pipes.index(pipe) for pipe in waiting]} hang.")
                results[ready[0]], failure = ready[0].recv()
                if failure:
                    pytest.fail(f"Rank {self.pipes.index(ready[0])}: {failure}", pytrace=False)
                waiting.remove(ready[0])
        except BaseException:
            self.stop()  # the others may be waiting for that rank
            raise
        return [results[pipe] for pipe in self.pipes]

    def until_all_exit(self, function, *arguments):
        self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments))
        for child in self.children:
            child.join(TIMEOUT_S)
        hung = [child for child in self.children if child.is_alive()]
        self.stop()
        assert not hung

    def stop(self):
        for child in self.children:
            child.kill()
            child.join()
        self.children, self.pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("spawn" if self.backend == "nccl" else "forkserver")
        context.set_forkserver_preload([__name__, *SLOW_IMPORTS])
        self.starts += 1
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            arguments = rank, self.ranks, self.backend, self.folder, self.starts, theirs
            self.children.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.children[-1].start()
            self.pipes.append(ours)


def _serve(rank, ranks, backend, folder, start, pipe):
    os.environ["SYNTH_CACHE_DIR"] = str(folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    warnings.filterwarnings("ignore", category=FutureWarning)
    torch.set_num_threads(1)
    if backend == "nccl":
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(0)
    timeout = timedelta(seconds=TIMEOUT_S)
    dist.init_process_group(backend, f"file://{folder}/store{start}", timeout, world_size=ranks, rank=rank)
    while True:
        function, arguments = pipe.recv()
        os.environ.pop("SYNTH_TORCH", None)
        synth.torch.configure()
        faulthandler.dump_traceback_later(TIMEOUT_S - 5)  # shows where a rank hangs
        try:
            pipe.send((function(rank, *arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()


def numbers(rank, shape, dtype=torch.int64, device="cpu"):
    """Seeded, and different on each rank."""
    generator = torch.Generator().manual_seed(rank)
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(shape, dtype=wide, generator=generator).to(device, dtype)
    return torch.randint(-100, 100, shape, generator=generator).to(device, dtype)


def bits(tensor):
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def assert_ours_ran(collective, group=None):
    run = synth.torch.last_run(group)
    assert run.collective == collective
    assert run.algorithm not in ("torch", "local"), run
    return run


def compare_with_torch(rank, collective, count, dtype=torch.int64, group=None, device="cpu"):
    """Runs ours and torch's own on `count` elements per share, and returns the bits of our result."""
    ranks = dist.get_world_size(group)
    name, inputs, outputs = {
        "allreduce": ("all_reduce", count, None),
        "allgather": ("all_gather_into_tensor", count, count * ranks),
        "reducescatter": ("reduce_scatter_tensor", count * ranks, count),
        "alltoall": ("all_to_all_single", count * ranks, count * ranks),
    }[collective]
    results = []
    for module in (synth.torch, dist):
        data = numbers(rank, (inputs,), dtype, device)
        tensors = (data,) if outputs is None else (data.new_full((outputs,), 77), data)
        getattr(module, name)(*tensors, group=group)
        results.append(tensors[0])
        assert outputs is None or torch.equal(data, numbers(rank, (inputs,), dtype, device))
    assert_ours_ran(collective, group)
    rounds = collective in ("allreduce", "reducescatter") and (dtype.is_floating_point or dtype.is_complex)
    tolerance = 4 * ranks * torch.finfo(dtype).eps if rounds else 0
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    return bits(results[0])


def error_of(function, *arguments, **options):
    with pytest.raises(synth.SynthError) as caught:
        function(*arguments, **options)
    return caught.value


def write_cluster(folder, name):
    """A cluster file for eight ranks, or for four."""
    node = """[node]
        gpus = 4
        nics = 4
        nic_bandwidth = "100 Mb/s"
        switches = ["nvswitch"]
        links = [{ between = ["gpu[0-3]", "nvswitch"], bandwidth = "10 GB/s", kind = "nvlink" }]"""
    small = node.replace("= 4", "= 2").replace("[0-3]", "[0-1]")
    pairs = ", ".join(
        f'{{ between = ["gpu{a}", "gpu{b}"], bandwidth = "20 MB/s", kind = "xgmi" }}'
        for b in range(4)
        for a in range(b)
    )
    mesh = f'[node]\ngpus = 4\nnics = 4\nnic_bandwidth = "100 Mb/s"\nlinks = [{pairs}]'
    graph = (
        (0, 1, 50),
        (1, 2, 25),
        (2, 0, 10),
        (2, 3, 50),
        (3, 4, 5),
        (4, 5, 25),
        (5, 2, 25),
        (5, 6, 40),
        (1, 7, 20),
    )
    links = ", ".join(
        f'{{ between = ["gpu{a}", "gpu{b}"], bandwidth = "{rate} GB/s" }}' for a, b, rate in graph
    )
    text = {
        "healthy": f"nodes = 2\n{node}",
        "rail-only": f'nodes = 2\nfabric.kind = "rail-only"\n{node}',
        "faulty": f'nodes = 2\nfaults = {{ "node0/nic1" = 0, "node1/nic2" = 0.25 }}\n{node}',
        "mesh": f"nodes = 2\n{mesh}",
        "faulty-mesh": f'nodes = 2\nfaults = {{ "node0/gpu0-gpu1" = 0.5, "node1/nic2" = 0 }}\n{mesh}',
        "small": f"nodes = 2\n{small}",
        "small-faulty": f'nodes = 2\nfaults = {{ "node1/nic1" = 0.1 }}\n{small}',
        "small-rails": f'nodes = 2\nfabric.kind = "rail-only"\n{small}',
        "irregular": f'gpu = "a100"\ngpus = 8\nlinks = [{links}]',
    }[name]
    (folder / f"{name}.toml").write_text(f"format = 1\n{text}\n")
    return folder / f"{name}.toml"


def put_in_effect(cluster, targets=("torch",), **options):
    """As `synth.init` does, with a short search."""
    os.environ["SYNTH_TORCH"] = json.dumps({"spec": str(cluster), "effort": "low", "targets": targets})
    synth.torch.configure(**options)


@contextlib.contextmanager
def intercepted(cluster, ranks=None, cache=None, target="torch", **options):
    """Under `synth.init`. Once it ends, what it gives counts the calls by collective and algorithm."""
    calls = Counter()
    with mock.patch.dict(os.environ, {"SYNTH_CACHE_DIR": str(cache)} if cache else {}):
        cluster = synth.cluster(cluster, ranks=ranks) if ranks else cluster
        assert "in effect" in synth.init(cluster, target=target, effort="low", **options).message
        with mock.patch.object(record, "_record", None):
            try:
                yield calls
            finally:
                for (kind, *_, algorithm), tally in record._begin().tallies.items():
                    calls += Counter({(kind, algorithm): tally.count})
    interception.install()


def train(rank, hook, device="cpu"):
    """The weights of a small model, with a few buckets of gradients, after a few steps."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(7, 33), torch.nn.Tanh(), torch.nn.Linear(33, 19), torch.nn.Linear(19, 1)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers).to(device), bucket_cap_mb=1e-3
    )
    if hook:
        model.register_comm_hook(None, hook)
    for step in range(4):
        model.zero_grad()
        model(numbers(100 * step + rank, (5, 7), torch.float32, device)).square().mean().backward()
        with torch.no_grad():
            for weights in model.parameters():
                weights -= 0.1 * weights.grad
    return torch.cat([weights.detach().flatten() for weights in model.parameters()])


def compare_training(rank, device="cpu"):
    ours = train(rank, synth.torch.allreduce_hook, device)
    assert_ours_ran("allreduce")
    torch.testing.assert_close(ours, train(rank, None, device))
    return bits(ours)


def compare_uneven(rank, rows, device="cpu"):
    """Results and gradients against torch's own, for a matrix of rows from rank to rank."""
    splits = rows[:, rank].tolist(), rows[rank].tolist()
    results = []
    for function in (synth.torch.all_to_all_single, torch.distributed.nn.functional.all_to_all_single):
        tokens = numbers(rank, (sum(splits[1]), 3), torch.float32, device).requires_grad_()
        output = function(tokens.new_empty(sum(splits[0]), 3), tokens * 2, *splits)
        assert_ours_ran("alltoallv")
        (output * numbers(rank + 50, output.shape, torch.float32, device)).sum().backward()
        assert_ours_ran("alltoallv")
        results.append((output, tokens.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0)
