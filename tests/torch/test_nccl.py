"""The NCCL backend, with four ranks on one GPU."""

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
    numbers,
    put_in_effect,
)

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
