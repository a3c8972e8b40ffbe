import json

import numpy as np
import pytest

import synth
from synth.kinds import Kind
from synth.targets.onesided.lowering import Parameters
from synth.targets.registry import read_plan
from tests.targets.lowering.helpers import KINDS, random_schedule, schedule_of
from tests.targets.mscclpp.helpers import faults, findings, lower, without_each


@pytest.mark.parametrize("kind", KINDS)
def test_any_schedule_lowers_to_a_plan_that_is_right_for_any_allocator(kind):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        plan = lower(random_schedule(rng, kind), rng.choice([1, 2, 3, 8]), seed % 2 == 0, 1 + seed % 3)
        assert [str(f) for f in findings(plan) if f.check != "selection"] == []
        assert plan["reuse_resources"]


def ring_allreduce(ranks):
    rows = [
        (s, r, (r + 1) % ranks, (r - s) % ranks, s < ranks - 1)
        for s in range(2 * ranks - 2)
        for r in range(ranks)
    ]
    return schedule_of(Kind.ALLREDUCE, ranks, ranks, rows)


@pytest.mark.parametrize("per_node", [1, 8])
def test_every_wait_is_needed(per_node):
    plan = lower(ring_allreduce(4), per_node, parameters=Parameters(spread=2))
    damaged = list(without_each(plan, "wait", "rlxwait", "sem_acquire"))
    assert len(damaged) > 24
    assert all(map(faults, damaged))


def test_the_handshake_is_needed_even_if_signals_balance():
    plan = lower(schedule_of(Kind.ALLGATHER, 2, 1, [(0, 0, 1, 0, 0), (0, 1, 0, 1, 0)]))
    for gpu in plan["gpus"]:
        assert [op["name"] for op in gpu["threadblocks"][0]["ops"][:2]] == ["rlxsignal", "rlxwait"]
        del gpu["threadblocks"][0]["ops"][:2]
    assert "in the call before" in faults(plan)


@pytest.mark.parametrize("per_node", [1, 32])
def test_wide_sums_keep_their_order_over_several_operations(per_node):
    rows = [(0, a, b, 0, True) for a in range(23) for b in range(23) if a != b]
    assert not faults(lower(schedule_of(Kind.ALLREDUCE, 23, 1, rows), per_node))


@pytest.mark.parametrize("per_node", [1, 2])
def test_scattered_transfers_are_cut_to_fit_blocks(per_node):
    rows = [(0, c % 2, 1 - c % 2, c, True) for c in range(1200)]
    rows += [(1 + c % 3, 1 - c % 2, c % 2, c, False) for c in range(1200)]
    assert not faults(lower(schedule_of(Kind.ALLREDUCE, 2, 1200, rows), per_node))


def test_different_plans_have_different_names():
    plans = [lower(ring_allreduce(3), 8, in_place, lanes) for in_place in (True, False) for lanes in (1, 2)]
    assert len({plan["name"] for plan in plans}) == 4
    assert lower(ring_allreduce(3)) == plans[0]


def planned(size, collective="allreduce", **options):
    cluster = synth.cluster("ndv4", nodes=2, fabric="rail-only", ranks="0,1,8,9")
    return synth.plan(cluster, collective, size, target="mscclpp", effort="low", **options)


def test_the_command_writes_a_plan_over_both_kinds_of_channel(run, tmp_path):
    file = tmp_path / "plan.json"
    words = "plan", "ndv4", "alltoall", "--nodes", 2, "--size", "64MB", "--target", "mscclpp"
    result = run(*words, "--effort", "low", "-o", file, "--json")
    summary, plan = json.loads(result.stdout), json.loads(file.read_text())
    assert {each["channel_type"] for each in plan["gpus"][0]["channels"]} == {"memory", "port"}
    assert (plan["min_message_size"], plan["max_message_size"]) == (64 << 20, (128 << 20) - 1)
    assert summary["thread_blocks"] > 8
    assert "mscclpp.op_us" in summary["assumed"]
    assert summary["time_us"] > summary["bound_us"]
    target, program = read_plan(file)
    curve = target.price(synth.cluster("ndv4", nodes=2), program)
    assert curve.time_us(64 << 20) == pytest.approx(summary["time_us"], rel=0.05)
    assert "cross the network" in synth.verify(file, cluster=synth.cluster("ncv4", nodes=4)).faults[0]


@pytest.mark.parametrize(
    ("size", "options", "words"),
    [
        ("1MB", {"dtype": "fp8"}, "cannot sum float8_e4m3"),
        ("1MB", {"dtype": "int64"}, "cannot sum int64"),
        ("1MB", {"protocol": "LL128"}, "Simple and LL only"),
        ("1MB", {"max_scratch": "1K"}, "scratch is 1024"),
        ("4GB", {}, "4294967295"),
        (1000, {}, "multiples of 16 bytes"),
    ],
)
def test_refusals(size, options, words):
    with pytest.raises(synth.SynthError, match=words):
        planned(size, **options)


def test_fp8_can_be_moved():
    assert synth.verify(planned("64K", "allgather", dtype="fp8"))
