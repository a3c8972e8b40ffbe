"""The uneven all-to-all and its gradients, on real gloo processes."""

import numpy as np
import pytest
import torch

import synth.torch
from synth.solve.uneven.exchange import plan_exchange
from synth.solve.uneven.lanes import prepare
from tests.torch.helpers import (
    assert_ours_ran,
    compare_uneven,
    error_of,
    numbers,
    put_in_effect,
    write_cluster,
)

RANKS = 8


def hot_rows(step):
    """One hot receiver, one rank that sends nothing, and one that receives nothing. All move at each step."""
    rows = np.random.default_rng(step).integers(0, 40, (RANKS, RANKS))
    rows[:, 3 * step % RANKS] *= 500
    rows[(step + 1) % RANKS] = rows[:, (3 * step + 5) % RANKS] = 0
    return rows


def _moving_expert(rank, cluster):
    put_in_effect(cluster, force=True)
    for step in range(5):
        compare_uneven(rank, hot_rows(step))


@pytest.mark.parametrize("name", ["healthy", "rail-only", "faulty", "irregular"])
def test_results_and_gradients_equal_torch_while_the_hot_expert_moves(job, tmp_path, name):
    job(_moving_expert, write_cluster(tmp_path, name))


def _heavy_pairs(rank, cluster, rows):
    put_in_effect(cluster, force=True)
    compare_uneven(rank, rows)


@pytest.mark.parametrize("name", ["mesh", "faulty-mesh"])
def test_heavy_pairs_that_a_mesh_relays_arrive_and_so_do_their_gradients(job, tmp_path, name):
    cluster, rows = write_cluster(tmp_path, name), np.random.default_rng(0).integers(0, 40, (RANKS, RANKS))
    rows[[0, 1, 5, 6], [1, 6, 7, 0]] = 20_001
    stages = plan_exchange(prepare(synth.cluster(cluster)), rows, 12, force=True).stages
    assert max(stages.cap[0, 1], stages.cap[1, 1]) < rows.max()
    job(_heavy_pairs, cluster, rows)


def _there_and_back(rank, cluster, force):
    put_in_effect(cluster, force=force)
    rows = hot_rows(0) if force else np.minimum(hot_rows(0), 1)
    tokens = numbers(rank, (rows[rank].sum(), 2), torch.float64).requires_grad_(bool(rows[rank].sum()))
    arrived = synth.torch.all_to_all_single(None, tokens, input_split_sizes=torch.tensor(rows[rank]))
    assert (synth.torch.last_run().algorithm != "torch") == force
    assert arrived.shape == (rows[:, rank].sum(), 2)
    returned = torch.empty(2, len(tokens), dtype=torch.float64).T
    synth.torch.all_to_all_single(returned, arrived * 3, rows[rank], rows[:, rank], async_op=True).wait()
    assert torch.equal(returned, 3 * tokens)
    returned.square().sum().backward()
    if len(tokens):
        torch.testing.assert_close(tokens.grad, 18 * tokens)
    assert synth.torch.all_to_all_single(None, tokens[:0], None, [0] * RANKS).shape == (0, 2)


@pytest.mark.parametrize("force", [True, False])
def test_senders_counts_suffice_and_a_rank_without_gradients_still_takes_part(job, tmp_path, force):
    job(_there_and_back, write_cluster(tmp_path, "healthy"), force)


def _even_gradients(rank, cluster):
    put_in_effect(cluster, force=True)
    output = torch.empty(RANKS, dtype=torch.float64)
    for _ in range(2):  # the output is used again
        tokens = numbers(rank, (RANKS,), torch.float64).requires_grad_()
        synth.torch.all_to_all_single(output, tokens.exp())
        (output * rank).sum().backward()
        assert_ours_ran("alltoall")
        torch.testing.assert_close(tokens.grad, tokens.exp() * torch.arange(RANKS))
    cubes = synth.torch.all_to_all_single(None, tokens).pow(3).sum()
    (slopes,) = torch.autograd.grad(cubes, tokens, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slopes.sum(), tokens)[0], 6 * tokens)


def test_even_splits_have_first_and_second_derivatives(job, tmp_path):
    job(_even_gradients, write_cluster(tmp_path, "rail-only"))


def _slices_of_one_buffer(rank, cluster):
    put_in_effect(cluster, force=True)
    buffer = torch.empty(3 * RANKS)
    for rows in (1, 3, 2):
        tokens = numbers(rank, (rows * RANKS,), torch.float32).requires_grad_()
        output = buffer.detach()[: len(tokens)]
        synth.torch.all_to_all_single(output, tokens.exp(), None, [rows] * RANKS)
        output.sum().backward()
        torch.testing.assert_close(tokens.grad, tokens.exp())


def test_slices_of_one_buffer_serve_step_after_step(job, tmp_path):
    job(_slices_of_one_buffer, write_cluster(tmp_path, "healthy"))


def _wrong_counts(rank, cluster):
    put_in_effect(cluster, force=True)
    right, data = [1] * RANKS, torch.ones(RANKS)
    cases = (
        (torch.ones(RANKS), data, None, None),
        (torch.ones(RANKS), data, [2, 0, *right[2:]], right),
        (torch.ones(RANKS + 1), data, None, right),
        (torch.ones(RANKS), data, right, [-1, 3, *right[2:]]),
        (None, data.int(), right, right),
    )
    calls = [case if rank == 6 else (torch.ones(RANKS), data, right, right) for case in cases]
    return [str(error_of(synth.torch.all_to_all_single, *call)) for call in calls]


def test_wrong_counts_on_one_rank_are_an_error_on_all(job, tmp_path):
    causes = "disagree", "expects 8 bytes from rank 0, which sends 4", "holds 36 bytes, but 32", "do not fit"
    for messages in job(_wrong_counts, write_cluster(tmp_path, "healthy")):
        for cause, message in zip((*causes, "of torch.int32"), messages, strict=True):
            assert cause in message


def _run_file(rank, file, matrix):
    data = numbers(rank, (matrix[rank].sum(),), torch.int8)
    ours, theirs = torch.zeros(2, matrix[:, rank].sum(), dtype=torch.int8)
    synth.torch.run(file, ours, data)
    assert_ours_ran("alltoallv")
    torch.distributed.all_to_all_single(theirs, data, matrix[:, rank].tolist(), matrix[rank].tolist())
    assert torch.equal(ours, theirs)


def test_the_plan_file_of_a_matrix_runs(job, tmp_path):
    matrix = 7 * hot_rows(1)
    plan = synth.plan(write_cluster(tmp_path, "faulty"), "alltoallv", matrix=matrix, target="torch")
    plan.write(tmp_path / "plan.json")
    job(_run_file, tmp_path / "plan.json", matrix)
