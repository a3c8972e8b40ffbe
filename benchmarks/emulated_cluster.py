"""Real gloo processes on an emulated cluster: synth's schedules beside gloo's own and the prediction.

Each rank has a network namespace, an unshaped link to its node's bridge, and a link to the bridge
between nodes that `tc tbf` shapes in both directions. The bridges are in this process's own new
namespace. No namespace has a name or a way out, so the kernel removes each with its process, however
that ends. Needs Linux, root and iproute2.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from measure import print_table

import synth
import synth.torch
from synth.torch.agreement import all_gather_single
from synth.units import format_size, format_time, parse_size

NODES, PER_NODE = 2, 4
RANKS = NODES * PER_NODE
SLOW_RANK, SLOW_SHARE = 5, 0.25  # gloo's ring does not use this rank's link, so the choice favours gloo
HOT_RANK, HOT_SHARE = 2, 0.5  # of what each rank sends in the uneven all-to-all
PAYLOAD_SHARE = 1448 / (1514 + 66 / 2)  # of a frame, and of the acknowledgement that every second one gets
WINDOW = 10  # frames in flight on a connection, so that queues stay short and drop nothing
PROBE_BYTES = 8 << 20
TIMEOUT_S = 300
_CLONE_NEWNET, _PR_SET_PDEATHSIG = 0x40000000, 1

FUNCTIONS = {  # ours, and torch's own
    "allgather": (synth.torch.all_gather_into_tensor, all_gather_single),
    "allreduce": (synth.torch.all_reduce, dist.all_reduce),
    "alltoall": (synth.torch.all_to_all_single, dist.all_to_all_single),
    "alltoallv": (synth.torch.all_to_all_single, dist.all_to_all_single),
}
COLUMNS = "Collective", "Size", "Schedule", "Slices", "Measured", "gloo", "Speed-up", "Predicted", "Error"

Everywhere = Callable[..., list]


class Host(NamedTuple):
    """What this machine's cores give each rank."""

    stage_us: float
    message_us: float
    link_gbs: float
    memory_gbs: float


def shell(command: str) -> None:
    subprocess.run(command.split(), check=True)


def leave_the_network() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        sys.exit(f"Cannot make a network namespace: {os.strerror(ctypes.get_errno())}. Run this as root.")


def serve(rank: int, pipe) -> None:
    """A rank's process: it does what the pipe says, and dies with its parent."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    leave_the_network()
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(rank, *arguments), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


@contextmanager
def processes() -> Iterator[Everywhere]:
    """Gives a function that calls `function(rank, *arguments)` in every rank and returns the results."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(RANKS)]
    children = [
        context.Process(target=serve, args=(rank, pipes[rank][1]), daemon=True) for rank in range(RANKS)
    ]

    def everywhere(function: Callable, *arguments: object) -> list:
        results = []
        for pipe, _ in pipes:
            pipe.send((function, arguments))
        for rank, (pipe, _) in enumerate(pipes):
            result, error = pipe.recv() if pipe.poll(TIMEOUT_S) else (None, "no answer")
            if error:
                sys.exit(f"Rank {rank} failed in {function.__name__}: {error}")
            results.append(result)
        return results

    try:
        for child in children:
            child.start()
        yield everywhere
    finally:
        for child in children:
            if child.pid is not None:
                child.kill()
                child.join()


def process_id(rank: int) -> int:
    return os.getpid()


def wire(pids: list[int]) -> None:
    for bridge in ("fabric", *(f"node{node}" for node in range(NODES))):
        shell(f"ip link add name {bridge} up type bridge")
    for rank, pid in enumerate(pids):
        for link, bridge in (("near", f"node{rank // PER_NODE}"), ("far", "fabric")):
            peer = f"peer name {link} netns {pid}"
            shell(f"ip link add name {link}{rank} master {bridge} up type veth {peer}")


def join(rank: int, folder: str) -> None:
    """A rank has one address. Routes send what is for another node over the shaped link."""
    node = rank // PER_NODE
    for link in ("lo", "near", "far"):
        shell(f"ip link set {link} up")
    shell(f"ip address add 10.0.{node}.{rank + 1}/24 dev near")
    shell(f"ip route add 10.0.0.0/16 dev far src 10.0.{node}.{rank + 1} congctl reno cwnd lock {WINDOW}")
    os.environ["GLOO_SOCKET_IFNAME"] = "near"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT_S)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=RANKS, rank=rank)


def shape(device: str, mbit: float) -> None:
    shell(f"tc qdisc replace dev {device} root tbf rate {mbit}mbit burst 16kb limit 1mb")


def shape_own_end(rank: int, mbits: list[float]) -> None:
    shape("far", mbits[rank])


def timed_us(call: Callable[[], object], repeats: int) -> list[float]:
    """Of each repeat, from the first rank's start to the last one's end. All ranks share a clock."""
    edges = torch.zeros(repeats, 2, dtype=torch.float64)
    for repeat in range(repeats):
        dist.barrier()
        edges[repeat, 0] = -time.monotonic()
        call()
        edges[repeat, 1] = time.monotonic()
    dist.all_reduce(edges, dist.ReduceOp.MAX)
    return (edges.sum(dim=1) * 1e6).tolist()


def probe(rank: int) -> Host:
    """Times torch's own calls inside the nodes, with all ranks busy at once. No schedule of ours runs."""
    first, memory = rank - rank % PER_NODE, torch.zeros(2, PROBE_BYTES, dtype=torch.uint8)

    def exchange(messages: int, size_bytes: int) -> None:
        batch = [
            dist.P2POp(
                post, buffer[:size_bytes], first + (rank + way * (1 + turn % (PER_NODE - 1))) % PER_NODE
            )
            for post, buffer, way in ((dist.irecv, memory[0], -1), (dist.isend, memory[1], 1))
            for turn in range(messages // 2)
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    def each_us(call: Callable[[], object], rounds: int) -> float:
        return statistics.median(timed_us(lambda: [call() for _ in range(rounds)], 5)) / rounds

    few_us, many_us = each_us(lambda: exchange(6, 16), 20), each_us(lambda: exchange(36, 16), 10)
    message_us = max(many_us - few_us, 0) / 30
    link_gbs = PROBE_BYTES / each_us(lambda: exchange(2, PROBE_BYTES), 3) / 1e3
    memory_gbs = 2 * PROBE_BYTES / each_us(lambda: memory[0].copy_(memory[1]), 10) / 1e3
    return Host(max(few_us - 6 * message_us, 0), message_us, link_gbs, memory_gbs)


def describe(mbit: float, host: Host, slow: bool) -> str:
    """The cluster file: the shaped rates less the headers, and what `probe` found. Nothing is fitted."""
    fault = f'"node{SLOW_RANK // PER_NODE}/nic{SLOW_RANK % PER_NODE}" = {SLOW_SHARE}' if slow else ""
    return f"""format = 1
nodes = {NODES}
fabric = {{ kind = "fat-tree" }}
faults = {{ {fault} }}

[node]
gpus = {PER_NODE}
nics = {PER_NODE}
network = "ethernet"
nic_bandwidth = "{mbit:g} Mb/s"
switches = ["bridge"]

[[node.links]]
between = ["gpu[0-{PER_NODE - 1}]", "bridge"]
bandwidth = "{host.link_gbs:.3f} GB/s"
kind = "nvlink"

[constants]
"network.efficiency" = {PAYLOAD_SHARE:.4f}
"nvlink.efficiency" = 1
"torch.stage_us" = {host.stage_us:.0f}
"torch.message_us" = {host.message_us:.0f}
"memory.gbs" = {host.memory_gbs:.3f}
"memory.efficiency" = 1
"""


def hot_matrix(size_bytes: int) -> np.ndarray:
    """Bytes from rank to rank, in whole floats."""
    shares = np.where(np.arange(RANKS) == HOT_RANK, HOT_SHARE, (1 - HOT_SHARE) / (RANKS - 1))
    return np.tile((shares * size_bytes).astype(np.int64) // 4 * 4, (RANKS, 1))


def compare(rank: int, cluster: str, collective: str, size_bytes: int, repeats: int) -> tuple:
    """What ran, and the median times of ours and of gloo's. Their results must be equal."""
    count, splits = size_bytes // 4, ()
    inputs, outputs = count // RANKS if collective == "allgather" else count, count
    if collective == "alltoallv":
        splits = (hot_matrix(size_bytes)[:, rank] // 4).tolist(), (hot_matrix(size_bytes)[rank] // 4).tolist()
        outputs, inputs = sum(splits[0]), sum(splits[1])
    data = torch.randint(-9, 9, (inputs,), generator=torch.Generator().manual_seed(rank)).float()

    def bound(function: Callable) -> tuple[Callable[[], object], torch.Tensor]:
        output = data.clone() if collective == "allreduce" else torch.zeros(outputs)
        return partial(function, output, *(() if collective == "allreduce" else (data, *splits))), output

    synth.torch.configure(cluster, force=True)
    bound(FUNCTIONS[collective][0])[0]()  # the first call plans
    calls, results = zip(*map(bound, FUNCTIONS[collective]), strict=True)
    times_us = [statistics.median(timed_us(call, repeats)) for call in calls]
    torch.testing.assert_close(*results)
    return synth.torch.last_run(), *times_us


def row(everywhere: Everywhere, cluster: Path, collective: str, size_bytes: int, repeats: int) -> tuple:
    size_bytes //= 2 if collective == "alltoallv" else 1  # keeps the run short
    run, ours_us, gloo_us = everywhere(compare, str(cluster), collective, size_bytes, repeats)[0]
    predicted_us = run.time_us
    if collective == "alltoallv":  # at this effort the plan is the fast path's, which is what ran
        options = {"matrix": hot_matrix(size_bytes), "target": "torch", "effort": "low"}
        predicted_us = synth.plan(cluster, collective, **options).time_us
    return (
        f"{collective}, one hot receiver" if collective == "alltoallv" else collective,
        format_size(size_bytes),
        run.algorithm,
        run.slices,
        format_time(ours_us),
        format_time(gloo_us),
        f"{gloo_us / ours_us:.2f}x",
        format_time(predicted_us),
        f"{predicted_us / ours_us - 1:+.0%}",
    )


def stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal must not cut the cleaning up short
    sys.exit("Stopped.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mbit", type=float, default=32, help="rate of a link between nodes (32)")
    parser.add_argument("--size", type=parse_size, default=8 << 20, help="message size (8MB)")
    parser.add_argument("--repeats", type=int, default=3, help="calls, of which the median counts (3)")
    parser.add_argument("--only", nargs="+", choices=FUNCTIONS, default=list(FUNCTIONS), help="collectives")
    options = parser.parse_args()
    if sys.platform != "linux" or not (shutil.which("ip") and shutil.which("tc")):
        sys.exit("This benchmark needs Linux, with ip and tc from iproute2.")
    signal.signal(signal.SIGTERM, stop)
    leave_the_network()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SYNTH_CACHE_DIR"] = folder
        with processes() as everywhere:
            wire(everywhere(process_id))
            everywhere(join, folder)
            report(everywhere, Path(folder), options)


def core_ticks() -> np.ndarray:
    """How long the machine's cores have been idle, and how long they have run."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return np.array([ticks[3] + ticks[4], sum(ticks)])


def report(everywhere: Everywhere, folder: Path, options: argparse.Namespace) -> None:
    host = everywhere(probe)[0]
    print(
        f"{NODES} nodes of {PER_NODE} gloo ranks on {os.cpu_count()} cores, torch {torch.__version__}. "
        f"Measured for each rank: {host.link_gbs * 1e3:.0f} MB/s within its node, {host.memory_gbs:.1f} GB/s "
        f"in memory, {host.stage_us:.0f} us per batch and {host.message_us:.0f} us per send or receive."
    )
    before = core_ticks()
    for slow in (False, True):
        mbits = [options.mbit * (SLOW_SHARE if slow and rank == SLOW_RANK else 1) for rank in range(RANKS)]
        everywhere(shape_own_end, mbits)
        for rank, mbit in enumerate(mbits):
            shape(f"far{rank}", mbit)
        cluster = folder / f"{'slow' if slow else 'healthy'}.toml"
        cluster.write_text(describe(options.mbit, host, slow))
        but = f", but rank {SLOW_RANK}'s at {min(mbits):g} Mb/s" if slow else ""
        rows = (row(everywhere, cluster, name, options.size, options.repeats) for name in options.only)
        print_table(f"Links between nodes at {options.mbit:g} Mb/s{but}", COLUMNS, rows)
    idle, total = core_ticks() - before
    doubt = " The CPU was the limit: stop other work, or lower --mbit." if idle < total / 2 else ""
    print(f"\nThe cores were idle {idle / total:.0%} of the time.{doubt}")


if __name__ == "__main__":
    main()
