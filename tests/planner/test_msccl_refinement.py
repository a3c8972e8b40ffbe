from dataclasses import replace
from itertools import islice

import pytest

import synth
from synth.kinds import TUNED_KINDS, Kind
from synth.planner.search import Search
from synth.solve.templates.baselines import BASELINES
from synth.targets.call import Call
from synth.targets.registry import target_for

KIB, MIB = 1 << 10, 1 << 20


def refined(kind, call, lowering):
    cluster = synth.cluster("ndv4")
    start = target_for("msccl").compile(cluster, BASELINES["ring"](cluster, kind), call, lowering)
    return [start, *islice(start.refinements(start), 200)]


@pytest.mark.parametrize("kind", TUNED_KINDS)
def test_a_poor_lowering_only_gains_and_stays_sound_within_its_budgets(kind):
    call = Call("msccl", 64 * MIB, 64 * MIB, 128 * MIB - 1, max_blocks=16, max_channels=4)
    steps = refined(kind, call, {"slices": 8, "blocks": 4})
    times_us = [float(each.curve.time_us(call.size_bytes)) for each in steps]
    assert len(steps) < 200
    assert times_us == sorted(times_us, reverse=True)
    assert times_us[-1] < 0.9 * times_us[0]
    best = steps[-1]
    assert (best.blocks <= 16, best.channels <= 4, best.verify()) == (True, True, [])
    assert best.program.refusal(call.size_bytes, 2, call.in_place) is None


def test_the_stored_lowering_of_a_refined_plan_gives_that_plan():
    call = Call("msccl", 64 * MIB, 64 * MIB, 64 * MIB)
    best = refined(Kind.ALLREDUCE, call, {"slices": 8, "blocks": 4})[-1]
    again = target_for("msccl").compile(synth.cluster("ndv4"), best.schedule, call, best.lowering)
    assert again.curve.time_us(64 * MIB) == best.curve.time_us(64 * MIB)


def test_no_chunk_is_cut_off_the_width_of_a_vector():
    size_bytes = 8 * 8 * 16 * (256 * KIB + 1)  # four times as many chunks would still divide its elements
    call = Call("msccl", size_bytes, size_bytes, size_bytes)
    for each in refined(Kind.ALLREDUCE, call, {"slices": 8, "blocks": 4}):
        assert size_bytes % (16 * each.multiple_of_elements) == 0


def test_the_search_gains_by_refining():
    def time_us(refinement):
        search = Search(synth.cluster("ndv4", nodes=2), Kind.REDUCESCATTER, effort="low")
        search.effort = replace(search.effort, refinement=refinement)
        return search.best(Call("msccl", 256 * MIB, 256 * MIB, 256 * MIB)).curve.time_us(256 * MIB)

    assert time_us(10) < time_us(0.01)
