from itertools import islice

import pytest

import synth
from synth.budget import Budget
from synth.kinds import TUNED_KINDS, Kind
from synth.solve.templates.baselines import BASELINES
from synth.targets.call import Call
from synth.targets.registry import target_for

KIB, MIB = 1 << 10, 1 << 20


def tried(kind, call, most=400):
    cluster = synth.cluster("ndv4", ranks="0-3")
    lowerings = target_for("msccl").candidates(cluster, BASELINES["ring"](cluster, kind), call, Budget())
    return list(islice(lowerings, most))


@pytest.mark.parametrize("kind", TUNED_KINDS)
def test_the_search_ends_gains_and_keeps_to_its_limits(kind):
    call = Call("msccl", 64 * MIB, 64 * MIB, 128 * MIB - 1, max_blocks=16, max_channels=4)
    made = tried(kind, call)
    best = min(made, key=lambda each: each.time_us(call.size_bytes))
    assert len({str(each.lowering) for each in made}) == len(made) < 400
    assert best.time_us(call.size_bytes) < made[0].time_us(call.size_bytes)
    assert all(each.blocks <= 16 and each.channels <= 4 for each in made)
    assert best.verify() == []
    assert best.program.refusal(call.size_bytes, 2, call.in_place) is None


def test_a_stored_lowering_gives_the_plan_that_was_found():
    call = Call("msccl", 64 * MIB, 64 * MIB, 64 * MIB)
    for found in tried(Kind.ALLREDUCE, call, 12):
        again = target_for("msccl").compile(found.cluster, found.schedule, call, found.lowering)
        assert again.time_us(64 * MIB) == found.time_us(64 * MIB)


def test_the_best_plan_cuts_no_chunk_off_the_width_of_a_vector():
    size_bytes = 8 * 8 * 16 * (256 * KIB + 1)  # four times as many chunks would still divide its elements
    made = tried(Kind.ALLREDUCE, Call("msccl", size_bytes, size_bytes, size_bytes), 40)
    assert size_bytes % (16 * min(made, key=lambda each: each.time_us(size_bytes)).multiple_of_elements) == 0
