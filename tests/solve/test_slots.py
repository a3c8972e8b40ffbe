import numpy as np
import pytest

import synth
from synth.collective import Collective
from synth.kinds import Kind
from synth.schedule.checker import check_schedule
from synth.solve.ordering.slots import slotted
from synth.solve.sketch import Sketch


def gather(name, split=1, sketch=None):
    cluster = synth.cluster(name)
    schedule = slotted(cluster, Collective(Kind.ALLGATHER, cluster.ranks, split), sketch)
    check_schedule(schedule)
    return schedule


@pytest.mark.parametrize(
    ("name", "split", "slots", "diameter"),
    [
        ("ring:7", 2, 6, 3),
        ("mesh:8x8", 1, 32, 14),
        ("mesh:3x5", 1, 7, 6),
        ("torus:8x8", 1, 16, 8),
        ("torus:8x8", 4, 63, 8),
        ("torus:8x8x4", 1, 43, 10),
        ("torus:32x32", 1, 256, 32),
    ],
)
def test_slots_and_depth_are_at_their_lower_bounds(name, split, slots, diameter):
    schedule = gather(name, split)
    assert np.bincount(schedule.by_sender.transfers()[1]).max() == 1
    assert (schedule.moves.step.max() + 1, schedule.hops) == (slots, diameter)


def test_a_double_link_carries_two_chunks():
    moves = gather("dgx1", 6).by_sender
    assert (moves.step.max() + 1, np.bincount(moves.transfers()[1]).max()) == (7, 2)


def test_a_forbidden_pair_is_not_used():
    moves = gather("ring:6", sketch=Sketch(forbidden=((0, 5),))).expanded.moves
    assert (abs(moves.src - moves.dst) == 1).all()
