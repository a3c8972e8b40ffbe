import itertools
import json

import numpy as np
import pytest

import synth
from synth.errors import InputError
from synth.planner.frontiers import BUDGETS, frontier
from synth.schedule.checker import check_schedule

DOUBLE, SINGLE = "03 04 12 15 23 47 56 67", "01 02 13 26 37 45 46 57"
FEASIBLE = {
    "allgather": [(1, 2, 2), (2, 2, 3), (3, 4, 4), (4, 5, 5), (5, 6, 6), (6, 7, 7), (6, 3, 7)],
    "alltoall": [(1, 2, 3), (1, 3, 3), (3, 2, 8), (3, 8, 8)],
    "broadcast": [(6, 3, 3), (12, 4, 4), (18, 5, 5)],
    "gather": [(6, 3, 7), (6, 7, 7)],
    "scatter": [(6, 3, 7)],
    "reducescatter": [(6, 3, 7)],
    "reduce": [(6, 3, 3)],
}


def decide(cluster, kind, point, **settings):
    chunks, steps, rounds = point
    return frontier(synth.cluster(cluster), kind, chunks=chunks, steps=steps, rounds=rounds, **settings)[0]


def winners(points):
    return [(point.chunks, point.steps, point.rounds) for point in points if point.status == "feasible"]


@pytest.mark.parametrize(("kind", "point"), [(kind, point) for kind in FEASIBLE for point in FEASIBLE[kind]])
def test_feasible_points_on_dgx1_replay_within_their_rounds(kind, point):
    links = np.zeros((8, 8))
    for count, pairs in ((2, DOUBLE), (1, SINGLE)):
        for first, second in pairs.split():
            links[int(first), int(second)] = links[int(second), int(first)] = count
    schedule = decide("dgx1", kind, point).schedule
    check_schedule(schedule)
    moves, carried = schedule.expanded.moves, np.zeros((point[1], 8, 8))
    np.add.at(carried, (moves.step, moves.src, moves.dst), 1 / links[moves.src, moves.dst])
    assert schedule.collective.split == point[0]
    assert np.ceil(carried.max(axis=(1, 2))).clip(1).sum() <= point[2]


@pytest.mark.parametrize(
    ("kind", "point", "reason"),
    [
        ("allgather", (1, 1, 1), "2 hops"),
        ("allgather", (3, 2, 4), "full model"),
        ("allgather", (1, 3, 2), "at least one round"),
        ("alltoall", (1, 2, 2), "2.667 rounds"),
    ],
)
def test_infeasible_points_say_why(kind, point, reason):
    verdict = decide("dgx1", kind, point)
    assert verdict.status == "infeasible"
    assert reason in verdict.reason


@pytest.mark.parametrize(
    "ranks", [[0, 1, 2, 3, 4, 5, 6, 7], [3, 6, 0, 5, 2, 7, 1, 4], [7, 0, 2, 1, 5, 3, 6, 4]]
)
def test_a_point_that_fills_every_link_needs_little_work_in_any_numbering(ranks, monkeypatch):
    monkeypatch.setitem(BUDGETS, "low", 1.0)
    cluster = synth.cluster("dgx1", ranks=ranks)
    assert frontier(cluster, "allgather", chunks=6, steps=7, rounds=7, effort="low")[0].status == "feasible"


def test_a_point_that_no_symmetric_schedule_reaches_is_still_found():
    """Opposite ranks must use both ways round the ring, which no rotation preserves."""
    verdict = decide("ring:4", "alltoall", (1, 2, 2))
    assert verdict.status == "feasible"
    assert verdict.schedule.symmetry.order < 4


@pytest.mark.parametrize(
    ("cluster", "kind", "expected"),
    [
        ("dgx1", "allgather", [(2, 2, 3), (6, 3, 7)]),
        ("dgx1", "alltoall", [(3, 2, 8)]),
        ("ndv4", "allgather", [(1, 1, 7)]),
        ("ring:8", "allgather", [(2, 4, 7)]),
    ],
)
def test_known_frontiers(cluster, kind, expected):
    points = frontier(synth.cluster(cluster), kind)
    assert winners(points) == expected
    assert all(point.status != "unknown" for point in points)


def test_the_frontier_is_that_of_trying_every_point():
    cluster, best, expected = synth.cluster("mesh:2x3"), np.inf, []
    for steps in range(1, 7):
        points = itertools.product(range(1, 5), [steps], range(steps, 13))
        ratios = [
            r / c for c, s, r in points if r / c < best and decide(cluster, "broadcast", (c, s, r)).schedule
        ]
        if ratios:
            expected.append((steps, best := min(ratios)))
    found = winners(frontier(cluster, "broadcast", max_chunks=4))
    assert [(steps, rounds / chunks) for chunks, steps, rounds in found] == expected


@pytest.mark.parametrize(
    ("fixed", "expected"),
    [
        ({"chunks": 1}, [(1, 2, 2)]),
        ({"steps": 2}, [(2, 2, 3)]),
        ({"steps": 1}, []),
        ({"rounds": 4}, [(2, 2, 4), (3, 3, 4)]),
    ],
)
def test_what_is_not_given_is_searched(fixed, expected):
    assert winners(frontier(synth.cluster("dgx1"), "allgather", **fixed)) == expected


@pytest.mark.parametrize(
    ("cluster", "kind", "message"),
    [("ring:64", "allgather", "2 to 32"), ("dgx1", "allreduce", "reducescatter")],
)
def test_what_the_model_cannot_do_is_refused(cluster, kind, message):
    with pytest.raises(InputError, match=message):
        frontier(synth.cluster(cluster), kind)


def test_the_command_writes_the_same_verified_plan_each_time(run, tmp_path):
    for name in ("first.xml", "second.xml"):
        point = ["--chunks", 6, "--steps", 3, "--rounds", 7]
        result = run("frontier", "dgx1", "allgather", *point, "--json", "-o", tmp_path / name)
        assert json.loads(result.stdout)[0]["status"] == "feasible"
    assert (tmp_path / "first.xml").read_bytes() == (tmp_path / "second.xml").read_bytes()
    assert run("verify", tmp_path / "first.xml", "--cluster", "dgx1").exit_code == 0


def test_the_command_says_no_with_status_1(run, tmp_path):
    result = run("frontier", "dgx1", "allgather", "--steps", 1, "-o", tmp_path / "plan.xml")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "infeasible" in result.stdout


def test_a_hard_frontier_ends_with_its_budget_and_says_so(run, monkeypatch):
    monkeypatch.setitem(BUDGETS, "low", 0.3)
    result = run("frontier", "mi250", "allgather", "--effort", "low", "--json")
    points = json.loads(result.stdout)
    assert (points[0]["status"], points[-1]["reason"]) == ("feasible", "the whole budget ran out here")
    assert len(points) < 8
    assert "budget ran out" in result.stderr
