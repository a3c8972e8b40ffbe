"""Plans serve only once they have given right data and beaten torch's own collective, here."""

import contextlib
import json
import os
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import synth.torch
from synth.cli import cli
from synth.kinds import Kind
from synth.torch import trial
from synth.torch.executor import Replay
from synth.torch.session import session_of
from synth.torch.signature import Signature
from synth.torch.stock import call_stock
from tests.torch.helpers import Job, intercepted, write_cluster

LENGTH = 40_000
DELAY_S = 0.25  # outweighs any noise


def delayed(function):
    return lambda *arguments, **options: (time.sleep(DELAY_S), function(*arguments, **options))[1]


def slow_stock():
    return mock.patch.object(trial, "call_stock", delayed(call_stock))


def no_trial():
    return mock.patch.object(trial.Trial, "run", side_effect=AssertionError("a trial"))


def gather(rank, device="cpu"):
    """Whether a plan served, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as said:
        output = torch.empty(4 * LENGTH, device=device)
        dist.all_gather_single(output, torch.full((LENGTH,), rank * 1.0, device=device))
    assert output.tolist() == [peer for peer in range(4) for _ in range(LENGTH)]
    return synth.torch.last_run().algorithm != "torch", [str(each.message) for each in said]


def wins_and_is_remembered(rank, cluster, cache, device="cpu"):
    state = torch.get_rng_state()
    with intercepted(cluster, cache=cache), slow_stock():
        assert gather(rank, device) == (True, [])
    assert torch.equal(state, torch.get_rng_state())
    with intercepted(cluster, cache=cache), no_trial():
        assert gather(rank, device) == (True, [])


def test_a_plan_that_wins_serves_and_the_next_job_needs_no_trial(small_job, tmp_path):
    small_job(wins_and_is_remembered, write_cluster(tmp_path, "small"), tmp_path)


def loses(rank, case, cluster, cache, device="cpu"):
    replay, calls = Replay.__call__, []

    def spoiled(runner, output, *arguments):
        replay(runner, output, *arguments)
        calls.append(runner)
        if rank == 2 and case == "slow":
            time.sleep(2 * DELAY_S)
        if rank == 2 and (case == "wrong" or (case == "wrong later" and len(calls) > 2)):
            output.view(torch.uint8)[-1] ^= 1

    short = mock.patch.object(trial, "require_memory", side_effect=MemoryError("no room"))
    with intercepted(cluster, cache=cache), mock.patch.object(Replay, "__call__", spoiled), slow_stock():
        with short if (case, rank) == ("memory", 1) else contextlib.nullcontext():
            served, said = gather(rank, device)
        calls.clear()
        assert (served, gather(rank, device)[0], calls) == (False, False, [])
    return said


@pytest.mark.parametrize(
    ("case", "warning"),
    [("wrong", "wrong data"), ("wrong later", "wrong data"), ("slow", None), ("memory", "no room")],
)
def test_a_plan_that_fails_on_one_rank_loses_on_all(small_job, tmp_path, case, warning):
    first, *others = small_job(loses, case, write_cluster(tmp_path, "small"), tmp_path)
    assert [warning in text for text in first] == [True] * bool(warning)
    assert not any(others)


def _dies(rank, cluster, cache, folder):
    with intercepted(cluster, cache=cache):
        if rank == 2:
            Replay.__call__ = lambda *_: os._exit(1)
        try:
            gather(rank)
        except synth.SynthError as error:
            (folder / f"error{rank}").write_text(str(error))
            os._exit(1)


def _after_restarts(rank, cluster, cache):
    with intercepted(cluster, cache=cache), no_trial():
        return gather(rank)


def test_a_rank_that_dies_in_a_trial_raises_on_the_others_and_restarts_go_on(small_job, tmp_path):
    cluster, job = write_cluster(tmp_path, "small"), Job(4, "gloo", tmp_path)
    for _ in range(2):
        job.until_all_exit(_dies, cluster, tmp_path, tmp_path)
        assert ["broke off" in (tmp_path / f"error{rank}").read_text() for rank in (0, 1, 3)] == [True] * 3
    served, (warning,) = small_job(_after_restarts, cluster, tmp_path)[0]
    assert not served and "ended the job twice" in warning


def _without_stock(rank):
    peers = session_of(dist.group.WORLD, torch.device("cpu")).peers
    for kind in Kind:
        matrix = torch.arange(16).view(4, 4).numpy() * 3 if kind is Kind.ALLTOALLV else None
        held = trial.Trial.of(peers, Signature(kind, 4096, torch.bfloat16, 1), 0, matrix)
        with mock.patch.object(trial, "_MOST_REPEATS", 1):
            timings = held.run([held._stock, lambda *_: None], stock_runs=False)
        assert (timings.stock_us, timings.winner, timings.plans_us[1]) == (None, 0, None), kind


def test_where_torchs_own_cannot_run_results_are_worked_out(small_job):
    small_job(_without_stock)


def test_sums_of_a_trial_are_exact_in_bfloat16_on_any_number_of_ranks():
    for ranks in (2, 16, 300):
        peers = mock.Mock(ranks=ranks, device=torch.device("cpu"))
        signature = Signature(Kind.ALLREDUCE, 20_000, torch.bfloat16)
        total = sum(trial._sample(peers, signature, None, rank).double() for rank in range(ranks))
        assert total.min() > 0 and total.max() <= 256


def _uneven(rank, cluster, wins):
    """Rank 0 sends much to rank 2, which the direct exchange carries over one NIC."""
    rows = torch.ones(4, 4, dtype=torch.int64)
    rows[0, 2] = 200_000
    slow = slow_stock() if wins else mock.patch.object(Replay, "__call__", delayed(Replay.__call__))
    with (
        intercepted(cluster) as calls,
        slow,
        mock.patch.object(trial.Trial, "run", autospec=True, side_effect=trial.Trial.run) as trials,
    ):
        for _ in range(2):
            output = torch.empty(int(rows[:, rank].sum()))
            dist.all_to_all_single(
                output,
                torch.full((int(rows[rank].sum()),), rank * 1.0),
                rows[:, rank].tolist(),
                rows[rank].tolist(),
            )
            assert torch.equal(output, torch.arange(4.0).repeat_interleave(rows[:, rank]))
    assert [algorithm != "torch" for _, algorithm in calls.elements()] == [wins] * 2
    assert trials.call_count == 1


@pytest.mark.parametrize("wins", [True, False])
def test_an_uneven_all_to_all_has_its_trial_too(small_job, tmp_path, wins):
    small_job(_uneven, write_cluster(tmp_path, "small"), wins)


def _bench(rank, cluster, bundle, *more):
    from click.testing import CliRunner

    words = [
        "bench",
        cluster,
        "allgather",
        "--min-size",
        "512K",
        "--max-size",
        "1M",
        "--effort",
        "low",
        "--target",
        "torch",
        *more,
    ]
    timed = trial.Trial._stock

    def slow_when_small(held, *arguments):
        time.sleep(DELAY_S * (held.signature.size_bytes < 1 << 20))
        timed(held, *arguments)

    replay = Replay.__call__

    def slow_when_large(runner, output, *arguments):
        time.sleep(DELAY_S * (output.nbytes == 1 << 20))
        replay(runner, output, *arguments)

    with (
        mock.patch.object(trial.Trial, "_stock", slow_when_small),
        mock.patch.object(Replay, "__call__", slow_when_large),
    ):
        result = CliRunner().invoke(cli, [*map(str, words), "-o", str(bundle)], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def _from_bundle(rank, bundle, cache):
    with intercepted(bundle, cache=cache), no_trial():
        assert gather(rank) == (True, [])
        dist.all_gather_single(torch.empty(1 << 18), torch.ones(1 << 16))
        assert synth.torch.last_run().algorithm == "torch"


def test_bench_prints_a_table_and_its_bundle_needs_no_trial(small_job, tmp_path):
    cluster, bundle = write_cluster(tmp_path, "small"), tmp_path / "bundle"
    table, *others = small_job(_bench, cluster, bundle)
    assert not any(others)
    rows = [line.split() for line in table.splitlines() if line and not line.startswith("#")]
    assert [(row[0], row[1], row[2]) for row in rows] == [
        ("524288", "131072", "float32"),
        ("1048576", "262144", "float32"),
    ]
    small, large = json.loads(small_job(_bench, cluster, bundle, "--json")[0])
    assert (
        small["measured_us"] < small["baseline_measured_us"]
        and large["measured_us"] > large["baseline_measured_us"]
    )
    assert (small["collective"], small["size_bytes"], small["correct"]) == ("allgather", 512 << 10, True)
    assert small["algorithm"] != "torch" and small["time_us"] > 0
    small_job(_from_bundle, bundle.rename(tmp_path / "moved"), tmp_path / "empty")


def test_bench_needs_a_launcher(run):
    result = run("bench", "ring:4")
    assert result.exit_code == 2 and "torchrun" in result.stderr
