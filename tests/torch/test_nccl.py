"""The NCCL backend, with four ranks on one GPU."""

import os

import numpy as np
import pytest
import torch
import torch.distributed as dist

import synth.torch
from synth.kinds import TUNED_KINDS
from tests.torch.helpers import (
    Job,
    compare_training,
    compare_uneven,
    compare_with_torch,
    intercepted,
    numbers,
    put_in_effect,
    write_cluster,
)
from tests.torch.test_interception import PROGRAMS, compare_program
from tests.torch.test_trial import loses, wins_and_is_remembered

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (torch.cuda.is_available() and dist.is_nccl_available()), reason="needs a CUDA GPU"
    ),
]
RANKS, BACKEND, DEVICE = 4, "nccl", "cuda:0"


@pytest.fixture(scope="module")
def gpu_job(tmp_path_factory):
    job = Job(RANKS, BACKEND, tmp_path_factory.mktemp("nccl"))
    yield job
    job.stop()


def _every_collective(rank, slices):
    put_in_effect(f"ring:{RANKS}", force=True, slices=slices)
    for kind in TUNED_KINDS:
        for count in (1, 1_000_003):  # the larger is more than a connection buffers
            compare_with_torch(rank, kind, count, device=DEVICE)
    return compare_with_torch(rank, "allreduce", 100_003, torch.bfloat16, device=DEVICE)


@pytest.mark.parametrize("slices", [None, 3])
def test_every_collective_equals_nccl(gpu_job, slices):
    assert len(set(gpu_job(_every_collective, slices))) == 1


def _on_streams(rank, force):
    put_in_effect(f"ring:{RANKS}", force=force)
    expected = sum(numbers(other, (500_001,), device=DEVICE) for other in range(RANKS))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors = [numbers(rank, (500_001,), device=DEVICE) * factor for factor in range(3)]
        works = [synth.torch.all_reduce(tensor, async_op=True) for tensor in tensors]
        for factor, (work, tensor) in enumerate(zip(works, tensors, strict=True)):
            work.wait()
            assert torch.equal(tensor, factor * expected)


@pytest.mark.parametrize("force", [True, False])
def test_asynchronous_calls_keep_the_order_of_the_callers_stream(gpu_job, force):
    gpu_job(_on_streams, force)


def _train(rank):
    put_in_effect(f"ring:{RANKS}", force=True)
    return compare_training(rank, DEVICE)


def test_the_hook_trains_the_same_weights_on_every_rank(gpu_job):
    assert len(set(gpu_job(_train))) == 1


def _uneven(rank):
    put_in_effect(f"ring:{RANKS}", force=True)
    for hot in range(RANKS):
        rows = np.random.default_rng(hot).integers(1, 40, (RANKS, RANKS))
        rows[:, hot] *= 5000
        rows[hot - 1] = 0
        compare_uneven(rank, rows, DEVICE)


def test_uneven_results_and_gradients_equal_nccl(gpu_job):
    gpu_job(_uneven)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_unedited_program_runs_schedules_and_computes_the_same(gpu_job, name):
    gpu_job(compare_program, name, f"ring:{RANKS}", DEVICE)


def test_a_plan_that_wins_its_trial_serves(gpu_job, tmp_path):
    """With one NIC slow, NCCL's rings are predicted to lose."""
    gpu_job(wins_and_is_remembered, write_cluster(tmp_path, "small-faulty"), tmp_path, DEVICE)


@pytest.mark.parametrize("case", ["wrong", "slow", "memory"])
def test_a_plan_that_fails_its_trial_does_not(gpu_job, tmp_path, case):
    gpu_job(loses, case, write_cluster(tmp_path, "small-faulty"), tmp_path, DEVICE)


def _captured(rank):
    """One size has been served before the capture, and one is new in it."""
    known, new = (torch.zeros(length, device=DEVICE) for length in (1000, 100_000))
    dist.all_reduce(new)
    with intercepted(f"ring:{RANKS}", force=True):
        dist.all_reduce(known)
        graph, served = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            for tensor, async_op in ((known, False), (known, True), (new, False)):
                if work := dist.all_reduce(tensor, async_op=async_op):
                    work.wait()
                served.append(synth.torch.last_run().algorithm != "torch")
        assert served == [True, True, False]
        dist.all_reduce(torch.ones(1 << 22, device=DEVICE))  # needs more scratch than the graph did
        torch.cuda.empty_cache()
        for value in (1, 2):
            known.fill_(value)
            new.fill_(value)
            graph.replay()
            assert (known == RANKS**2 * value).all() and (new == RANKS * value).all()


def test_a_graph_keeps_the_plans_that_it_captured(gpu_job):
    gpu_job(_captured)


def _in_order(rank):
    """NCCL runs a group's asynchronous calls in order, and programs rely on it."""
    with intercepted(f"ring:{RANKS}", force=True, collectives="reducescatter"):
        for _ in range(3):
            whole, share = torch.ones(RANKS << 20, device=DEVICE), torch.zeros(1 << 20, device=DEVICE)
            dist.all_reduce(whole, async_op=True)
            dist.reduce_scatter_tensor(share, whole, async_op=True)
            dist.all_gather_into_tensor(whole, share, async_op=True).wait()
            assert (whole == RANKS**2).all()


def test_our_calls_and_nccls_keep_their_order(gpu_job):
    gpu_job(_in_order)


def _kernel_in_a_graph(rank):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    synth.torch.configure(f"ring:{RANKS}", force=True, target="kernel")
    data, graph = torch.zeros(2880, dtype=torch.bfloat16, device=DEVICE), torch.cuda.CUDAGraph()
    synth.torch.all_reduce(data)
    with torch.cuda.graph(graph):
        synth.torch.all_reduce(data)
    for turn in range(3):
        data.fill_(rank + turn)
        graph.replay()
        assert (data == sum(range(RANKS)) + RANKS * turn).all()
    assert synth.torch.last_run().algorithm != "torch"


def test_the_kernel_runs_on_symmetric_memory_and_in_a_graph(gpu_job):
    gpu_job(_kernel_in_a_graph)
