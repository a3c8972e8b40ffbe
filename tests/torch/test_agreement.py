"""What would hang is an error on every rank, after which the group still works."""

import json
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import synth.torch
from synth.kinds import Kind
from synth.solve.templates.baselines import BASELINES
from synth.torch import settings, staged
from tests.torch.helpers import compare_with_torch, error_of, put_in_effect, write_cluster


@pytest.fixture(scope="module")
def plans():
    return [BASELINES[name](synth.cluster("dgx1"), Kind.ALLREDUCE) for name in ("ring", "tree")]


def _go_wrong(rank, case, plans, clusters):
    odd, data, op = rank == 3, torch.ones(50), dist.ReduceOp.SUM
    synth.torch.configure(plans=plans[:1])
    compile_program = staged.rank_program
    match case:
        case "plan":
            synth.torch.configure(plans=[plans[odd]])
        case "cluster":
            put_in_effect(clusters[odd])
        case "no cluster":
            synth.torch.configure(None if odd else clusters[0])
        case "length":
            data = torch.ones(50 + odd)
        case "operator":
            op = dist.ReduceOp.MAX if odd else op
        case "missing file":
            put_in_effect("missing.toml" if odd else clusters[0])
        case "bad operator":
            op = dist.ReduceOp.BAND if odd else op
        case "out of memory" if odd:
            staged.rank_program = lambda *_: torch.empty(1 << 60)
        case "wrong scale":
            put_in_effect("ring:4")
        case "nothing to force":
            synth.torch.configure(force=True)
    with pytest.raises((synth.SynthError, RuntimeError)) as caught:
        synth.torch.all_reduce(data, op)
    staged.rank_program = compile_program
    os.environ.pop("SYNTH_TORCH", None)
    synth.torch.configure(plans=plans[:1])
    compare_with_torch(rank, "allreduce", 50)
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize("case", ["plan", "cluster", "no cluster", "length", "operator"])
def test_ranks_that_disagree_all_raise(job, plans, tmp_path, case):
    clusters = [write_cluster(tmp_path, name) for name in ("healthy", "faulty")]
    ((error, message),) = set(job(_go_wrong, case, plans, clusters))
    assert error is synth.VerificationError
    assert "Rank 0: allreduce" in message
    assert "Rank 3: allreduce" in message


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("missing file", "missing.toml"),
        ("bad operator", "BAND is not defined on torch.float32"),
        ("out of memory", "allocate"),
        ("wrong scale", "has 4 ranks, but the job has 8"),
        ("nothing to force", "no cluster"),
    ],
)
def test_a_failure_on_one_rank_reaches_all_with_its_cause(job, plans, tmp_path, case, cause):
    for _, message in job(_go_wrong, case, plans, [write_cluster(tmp_path, "healthy")]):
        assert cause in message


def _late_mismatch(rank, plans):
    synth.torch.configure(plans=plans[:1])
    synth.torch.all_reduce(torch.ones(50))
    agree, synth.torch.collectives._agree = synth.torch.collectives._agree, None
    synth.torch.all_reduce(torch.ones(5, 10))
    synth.torch.collectives._agree = agree
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    error = error_of(synth.torch.all_reduce, torch.ones(50 + (rank == 3)))
    dist.set_debug_level(dist.DebugLevel.OFF)
    return type(error)


def test_ranks_confer_once_unless_torch_is_set_to_debug(job, plans):
    assert set(job(_late_mismatch, plans)) == {synth.VerificationError}


def _wrong_output(rank):
    return str(error_of(synth.torch.all_gather_into_tensor, torch.ones(16 + (rank == 2)), torch.ones(2)))


def test_a_wrong_shape_on_one_rank_is_an_error_on_all(job):
    assert all("an output of 16 elements, not 17" in message for message in job(_wrong_output))


def test_configure_refuses_what_it_cannot_run(plans, tmp_path):
    (tmp_path / "plan.xml").write_text("<algo/>")
    for options in ({"slices": 0}, {"plans": plans}, {"plans": [3]}, {"plans": [tmp_path / "plan.xml"]}):
        with pytest.raises(synth.InputError):
            synth.torch.configure(**options)


def test_a_damaged_variable_ends_in_a_cluster_or_an_error():
    text, dice = json.dumps({"spec": "ndv4", "nodes": 2, "fabric": "rail-only"}), random.Random(0)
    for _ in range(200):
        at = dice.randrange(len(text))
        damaged = text[:at] + dice.choice(["", "0", '"', "-", "null", os.fsdecode(b"\xff")]) + text[at + 1 :]
        try:
            assert settings.resolve(settings.Settings(), damaged).cluster.ranks >= 8
        except synth.SynthError as error:
            assert str(error)


def test_a_group_of_a_cluster_with_gaps_keeps_its_own_gpus():
    cluster = synth.cluster("ndv4", nodes=2, ranks=[4, 5, 12, 13])
    with mock.patch.object(dist, "get_world_size", lambda: 4):
        assert settings.gpus_of_group(cluster, mock.Mock(members=(1, 3)), [("a", 1, ""), ("b", 1, "")]) == [
            5,
            13,
        ]


def test_ranks_on_named_hosts_are_found_there_in_any_order():
    cluster = synth.cluster("ndv4", hosts="gpu-[01-08]")
    assert settings.gpus_of_group(cluster, None, [("gpu-06.site", 1, ""), ("gpu-02", 7, "")]) == [41, 15]
