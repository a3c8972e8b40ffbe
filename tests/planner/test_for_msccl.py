import json
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import synth
from synth.budget import Budget
from synth.errors import InputError, LimitError
from synth.kinds import TUNED_KINDS, Kind
from synth.protocols import Protocol
from synth.solve.templates.baselines import BASELINES
from synth.targets.call import Call
from synth.targets.msccl.pricing.formula import analyse
from synth.targets.msccl.program import RECEIVES, SENDS, Op
from synth.targets.msccl.reader import read_program
from synth.targets.registry import target_for
from tests.targets.lowering.helpers import KINDS, random_schedule

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def call_of(size_bytes, target="msccl", **more):
    return Call(target, size_bytes, size_bytes, 2 * size_bytes - 1, **more)


def best(cluster, schedule, call, tries=2):
    made = islice(target_for(call.target).candidates(cluster, schedule, call, Budget()), tries)
    winner = min(made, key=lambda each: each.curve.time_us(call.size_bytes))
    assert [str(finding) for finding in winner.verify() if not finding.warning] == []
    assert winner.program.refusal(call.size_bytes, 2, call.in_place) is None
    return winner


@pytest.fixture(scope="module")
def node():
    return synth.cluster("ndv4")


@pytest.mark.parametrize("kind", KINDS)
def test_any_schedule_is_realized_and_selected_at_its_size(kind):
    rng = np.random.default_rng(list(kind.encode()))
    for target in ("msccl", "rccl", "msccl", "rccl"):
        schedule = random_schedule(rng, kind)
        ranks = rng.permutation(16)[: schedule.collective.ranks].tolist()
        size_bytes = schedule.collective.buffer_chunks * int(rng.choice([2, 46, 4 * KIB, 6 * MIB]))
        call = call_of(size_bytes, target, in_place=bool(rng.integers(2)))
        best(synth.cluster("ndv4", nodes=2, ranks=ranks), schedule, call, tries=1)


@pytest.mark.parametrize("kind", TUNED_KINDS)
def test_a_stored_lowering_is_right_for_any_range_or_refused(node, kind):
    schedule, made = BASELINES["ring"](node, kind), 0
    stored = json.loads(json.dumps(best(node, schedule, call_of(MIB)).lowering))
    for max_bytes in (MIB, 64 * MIB, 16 * GIB, 1 << 50):
        try:
            realization = target_for("msccl").compile(
                node, schedule, replace(call_of(MIB), max_bytes=max_bytes), stored
            )
        except LimitError:
            continue
        made += 1
        assert realization.lowering == stored
        assert realization.verify() == []
    assert made in (2, 3)


@pytest.mark.parametrize("damage", [{"slices": 0}, {"sharing": "some"}, {"protocol": 3}, {"lag": 10**20}])
def test_a_damaged_lowering_is_bad_input(node, damage):
    with pytest.raises(InputError, match="damaged"):
        target_for("msccl").compile(node, BASELINES["ring"](node, Kind.ALLGATHER), call_of(MIB), damage)


@pytest.mark.parametrize("size_bytes", [64 * KIB, GIB])
def test_a_ring_is_fused_where_the_runtime_can(node, size_bytes):
    program = best(node, BASELINES["ring"](node, Kind.ALLREDUCE), call_of(size_bytes), tries=3).program
    assert {Op.RRS, Op.RCS} <= set(program.steps.op.tolist())


@pytest.mark.parametrize("algorithm", ["ring", "allpairs"])
@pytest.mark.parametrize("size_bytes", [64 * KIB, 256 * MIB])
def test_budgets_hold(node, algorithm, size_bytes):
    call = call_of(size_bytes, max_blocks=9, max_channels=2, max_scratch_bytes=0)
    for kind in (Kind.ALLREDUCE, Kind.REDUCESCATTER):
        winner = best(node, BASELINES[algorithm](node, kind), call)
        assert (winner.blocks <= 9, winner.channels <= 2, winner.scratch_share) == (True, True, 0)


@pytest.mark.parametrize("target", ["msccl", "rccl"])
def test_direct_alltoall_on_64_gpus_fits(target):
    cluster = synth.cluster("ndv4", nodes=8)
    schedule = BASELINES["allpairs"](cluster, Kind.ALLTOALL)
    assert best(cluster, schedule, call_of(GIB, target, in_place=False), tries=1).blocks >= 63


@pytest.mark.parametrize(
    ("sku", "nodes", "kind", "call", "message"),
    [
        ("ndv4", 16, Kind.ALLTOALL, call_of(GIB), "thread blocks per GPU is 108 .* needs 127"),
        ("ndv4", 1, Kind.ALLTOALL, call_of(MIB, "msccl-legacy"), "all-to-all in place"),
        ("ndv4", 1, Kind.ALLREDUCE, call_of(MIB, "msccl-legacy", dtype="float8_e4m3"), "cannot sum float8"),
        ("ndv4", 1, Kind.GATHER, call_of(MIB, "msccl-legacy"), "has no gather"),
        ("ndv4", 1, Kind.ALLREDUCE, call_of(MIB, "rccl", max_scratch_bytes=0), "scratch bytes is 0"),
        ("ndv4", 2, Kind.BROADCAST, call_of(MIB, protocol=Protocol.SIMPLE), "hangs on broadcast"),
        ("ncv4", 1, Kind.ALLGATHER, call_of(MIB, protocol=Protocol.LL128), "corrupt"),
    ],
)
def test_what_cannot_run_is_refused(sku, nodes, kind, call, message):
    cluster = synth.cluster(sku, nodes=nodes)
    with pytest.raises(LimitError, match=message):
        list(
            target_for(call.target).candidates(cluster, BASELINES["allpairs"](cluster, kind), call, Budget())
        )


@pytest.mark.parametrize("kind", TUNED_KINDS)
def test_no_block_carries_more_than_it_could_in_the_optimal_time(kind):
    plan = synth.plan(synth.cluster("ndv4", nodes=2), kind, GIB, ideal=True, effort="low")
    program = plan._compiled.program
    chunks = np.bincount(program.steps.block, program.steps.count * (SENDS | RECEIVES)[program.steps.op])
    assert chunks.max() * GIB / program.buffer_length <= 25e3 * plan.bandwidth_bound_us


@pytest.mark.parametrize(
    ("name", "sku", "size_bytes"),
    [("azure_ndv4_a2a4ll", "ndv4", 256 * KIB), ("azure_ndv4_ap2ll", "ndv4", 36 * KIB)],
)
def test_a_hand_tuned_plan_is_no_quicker(corpus, name, sku, size_bytes):
    theirs, cluster = read_program(corpus / "plans" / "sound" / f"{name}.xml.gz"), synth.cluster(sku)
    ours = synth.plan(cluster, theirs.kind, size_bytes, in_place=theirs.in_place)
    assert ours.time_us <= analyse(cluster, theirs).time_us(size_bytes)
