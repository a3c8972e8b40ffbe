"""Kernels on the host, in real processes."""

import os
import random
import signal
import stat
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import synth.torch
from synth.kinds import TUNED_KINDS
from synth.targets.kernel.builds import ELEMENTS
from synth.torch import arenas, kernels
from synth.torch.executor import Replay
from synth.torch.peers import Peers
from synth.tuning.choices import read_choices
from tests.torch.helpers import (
    Job,
    compare_with_torch,
    error_of,
    intercepted,
    numbers,
    put_in_effect,
    write_cluster,
)
from tests.torch.test_interception import compare_program
from tests.torch.test_trial import LENGTH, delayed, gather, no_trial, slow_stock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernels on the host need Linux")


def forced(cluster):
    put_in_effect(cluster, ("kernel",), force=True)


def launches():
    return mock.patch.object(kernels.Launch, "__call__", autospec=True, side_effect=kernels.Launch.__call__)


def _every_collective(rank, cluster, members):
    group = dist.new_group(range(members))
    if rank >= members:
        return None
    forced(cluster)
    with launches() as launch:
        results = [
            compare_with_torch(rank, kind, count, torch.float32, group)
            for kind in TUNED_KINDS
            for count in (2880, 2881)
        ]
        data = numbers(rank, (70_001,), torch.int8)
        synth.torch.broadcast(data, members - 1, group)
        assert torch.equal(data, numbers(members - 1, (70_001,), torch.int8))
    assert launch.call_count >= 9
    return results[2 * TUNED_KINDS.index("allreduce")], synth.torch.last_run(group).algorithm


@pytest.mark.parametrize(
    ("name", "members"), [("irregular", 2), ("irregular", 5), ("irregular", 8), ("healthy", 8)]
)
def test_planned_kernels_give_torchs_results(job, tmp_path, name, members):
    """The healthy cluster has two nodes, which the stock library joins."""
    results = job(_every_collective, write_cluster(tmp_path, name), members)[:members]
    assert len(set(results)) == 1
    assert results[0][1].endswith("-and-rails") == (name == "healthy")


def _every_type(rank, cluster, elements):
    forced(cluster)
    for element in elements:
        dtype = getattr(torch, element)
        everyone = torch.stack([numbers(each, (1001,)).remainder(9).to(dtype) for each in range(4)])
        mean = everyone.sum(0).div(4, rounding_mode=None if dtype.is_floating_point else "trunc")
        for op, wanted in ((dist.ReduceOp.AVG, mean), (dist.ReduceOp.MAX, everyone.amax(0))):
            with launches() as launch:
                synth.torch.all_reduce(data := everyone[rank].clone(), op)
            assert launch.called and torch.equal(data, wanted.to(dtype)), (dtype, op)


def test_every_type_in_one_domain_and_some_in_two(small_job, tmp_path):
    small_job(_every_type, "ring:4", ELEMENTS)
    small_job(_every_type, write_cluster(tmp_path, "small"), ("float16", "float32", "int32"))


def _awkward_tensors(rank):
    forced("ring:4")
    everyone = torch.stack([numbers(each, (4, 33)) for each in range(4)])
    data = everyone[rank].clone().t()
    synth.torch.all_reduce(data, async_op=True).wait()
    assert torch.equal(data, everyone.sum(0).t())
    for own in (rank, 0):  # in place, and overlapping otherwise
        whole = torch.zeros_like(everyone)
        synth.torch.all_gather_single(whole, whole[own].copy_(everyone[rank]))
        assert torch.equal(whole, everyone)
    data = everyone[rank].clone()
    synth.torch.reduce_scatter_single(data[rank], data)
    assert torch.equal(data[rank], everyone.sum(0)[rank])
    data = everyone[rank].clone()
    synth.torch.all_to_all_single(data, data)
    assert torch.equal(data, everyone[:, rank])


def test_tensors_may_be_strided_or_overlap(small_job):
    small_job(_awkward_tensors)


def _back_to_back(rank, cluster):
    forced(cluster)
    sizes, delays = random.Random(0), random.Random(rank)
    for call in range(1000):
        length = sizes.choice((20_000, 20_001, 21_111, 22_000))
        mine = torch.full((8, length // 8), float(call + rank))
        if delays.random() < 0.03:
            time.sleep(delays.random() / 200)
        if sizes.random() < 0.7:
            synth.torch.all_reduce(mine)
            assert (mine == 8 * call + 28).all()
        else:  # its root need not wait for any data
            synth.torch.broadcast(mine, 3)
            assert (mine == call + 3).all()


def test_a_thousand_calls_with_random_delays(job, tmp_path):
    job(_back_to_back, write_cluster(tmp_path, "irregular"))


def _shared_files():
    return [
        fd for fd in Path("/proc/self/fd").iterdir() if fd.exists() and "memfd:synth" in str(fd.readlink())
    ]


def _one_dies(rank, folder):
    forced("ring:4")
    synth.torch.all_reduce(data := torch.ones(5000))
    (mode,) = {(stat.S_IMODE(fd.stat().st_mode), fd.stat().st_nlink) for fd in _shared_files()}
    assert mode == (0o600, 0)  # with no name, it cannot outlive the processes
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    (folder / f"error{rank}").write_text(str(error_of(synth.torch.all_reduce, data)))
    os._exit(0)


def test_a_killed_rank_is_an_error_on_all_others(tmp_path):
    Job(4, "gloo", tmp_path).until_all_exit(_one_dies, tmp_path)
    assert ["rank 2 has died" in path.read_text() for path in tmp_path.glob("error*")] == [True] * 3


def _as_on_gpus(rank):
    """Only the driver's part is mocked. torch's own code finds the domain's group."""
    peers = Peers.of(dist.group.WORLD, torch.device("cpu"))
    domain = range(first := rank - rank % 2, first + 2)

    def rendezvous(memory, name):
        group = torch._C._distributed_c10d._resolve_process_group(name)
        assert (group.rank(), group.size(), group.use_pg_for_symm_mem_rendezvous) == (rank % 2, 2, False)
        store = group.get_group_store()
        store.set(str(group.rank()), str(memory.data_ptr()))
        addresses = [int(store.get(str(each))) for each in range(2)]
        return mock.Mock(buffer_ptrs=addresses, multicast_ptr=0, rank=group.rank())

    driver = mock.Mock(rendezvous=rendezvous, empty_strided_p2p=lambda size, *_: torch.ones(size))
    with (
        mock.patch("torch.distributed._symmetric_memory._SymmetricMemory", driver),
        mock.patch("torch.cuda.current_stream"),
    ):
        for _ in range(2):
            found = arenas._on_device(peers, domain, 64)
            memory = found.owners[0]
            assert found.addresses[rank % 2] == memory.data_ptr()
            assert not memory.any()


def test_each_domain_has_a_group_for_symmetric_memory(small_job):
    small_job(_as_on_gpus)


def _without_a_compiler(rank, cache):
    put_in_effect("ring:4", ("kernel", "torch"), force=True)
    with mock.patch.dict(
        os.environ, {"SYNTH_CACHE_DIR": str(cache / str(rank)), "CXX": "c++" if rank != 1 else "none"}
    ):
        kernels._function.cache_clear()
        with launches() as launch, mock.patch("warnings.warn") as warn:
            compare_with_torch(rank, "allreduce", 77, group=dist.new_group())
    assert not launch.called
    return str(warn.call_args)


def test_if_one_rank_cannot_build_it_another_plan_serves(small_job, tmp_path):
    assert "Rank 1 failed: A compiler is needed" in small_job(_without_a_compiler, tmp_path)[0]


def _other_operators(rank):
    put_in_effect("ring:4", ("kernel", "torch"), force=True)
    synth.torch.all_reduce(data := torch.full((9,), 1 << rank), dist.ReduceOp.BOR)
    assert (data == 15).all() and synth.torch.last_run().algorithm != "torch"


def test_an_operator_that_it_lacks_goes_to_another_plan(small_job):
    small_job(_other_operators)


def _program(rank, name):
    with launches() as launch:
        compare_program(rank, name, "ring:4", target="kernel")
    assert launch.called


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_an_unedited_program_runs_kernels(small_job, name):
    small_job(_program, name)


def _in_a_trial(rank, cluster, cache, is_spoiled):
    """All else is slow, so that noise decides nothing."""
    launch = kernels.Launch.__call__

    def spoiled(runner, output, *arguments):
        launch(runner, output, *arguments)
        output.view(torch.uint8)[-1] ^= is_spoiled and rank == 1

    with (
        intercepted(cluster, cache=cache, target="auto"),
        slow_stock(),
        mock.patch.object(Replay, "__call__", delayed(Replay.__call__)),
        mock.patch.object(kernels.Launch, "__call__", spoiled),
    ):
        gather(rank)
        with launches() as calls:
            gather(rank)
    return calls.called


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_auto_takes_the_kernel_if_it_wins_its_trial(small_job, tmp_path, is_spoiled):
    assert small_job(_in_a_trial, "ring:4", tmp_path, is_spoiled) == [not is_spoiled] * 4


def _benched(rank, cluster, bundle, cache):
    size = 16 * LENGTH
    with slow_stock():
        (row,) = synth.bench(
            cluster, "allgather", target="kernel", min_size=size, max_size=size, effort="low", output=bundle
        )
    assert (row.target, row.correct, row.chosen, row.time_us) == ("kernel", True, True, None)
    with intercepted(bundle, cache=cache, target="auto"), no_trial(), launches() as calls:
        gather(rank)
    assert calls.called


def test_a_bundle_keeps_kernels_that_rails_join(small_job, tmp_path):
    small_job(_benched, write_cluster(tmp_path, "small"), tmp_path / "bundle", tmp_path / "cache")
    (choice,) = read_choices(tmp_path / "bundle").choices
    assert len(choice.plan.parts) == 1
