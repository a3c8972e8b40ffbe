"""The exact latency/bandwidth frontier of a small cluster."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING

from synth.errors import InfeasibleError, InputError
from synth.kinds import Kind
from synth.solve.exact.prover import Point, Prover
from synth.topology.model import Cluster

if TYPE_CHECKING:
    from synth.planner.result import Plan

BUDGETS = {"low": 3.0, "normal": 12.0, "high": 240.0}
"""Deterministic seconds for one verdict, or for a whole frontier."""


def frontier(
    cluster: Cluster,
    collective: str,
    *,
    chunks: int | None = None,
    steps: int | None = None,
    rounds: int | None = None,
    max_chunks: int | None = None,
    root: int = 0,
    effort: str = "normal",
    progress: Callable[[str], None] = lambda _what: None,
) -> list[Point]:
    """The verdict on one point, or the frontier over those of chunks, steps and rounds that are not given.

    By default the frontier tries as many chunks as the bandwidth bound needs to be met, but 6 to 12.
    """
    if not 0 <= root < cluster.ranks:
        raise InputError(f"The root {root} is no rank of {cluster.name}. Give 0 to {cluster.ranks - 1}.")
    prover = Prover(cluster, Kind.parse(collective), root, BUDGETS[effort], progress)
    if chunks and steps and rounds:
        return [prover.decide(chunks, steps, rounds, BUDGETS[effort])]
    most = max_chunks or max(6, Fraction(prover.rounds_per_chunk).limit_denominator(12).denominator)
    return prover.frontier(range(chunks or 1, (chunks or most) + 1), steps, rounds)


def plan_from(cluster: Cluster, points: list[Point], size: str | None, target: str | None) -> Plan:
    """The verified plan of the point predicted fastest at `size`.

    Without a size it is the last point, the best for large messages, at 1 MiB for each chunk.
    """
    from synth.planner.planning import plan  # its solver would slow down every mere verdict

    schedules = [point.schedule for point in points if point.schedule]
    plans, refusal = [], InfeasibleError("No point is feasible, so no plan is written. Allow more rounds.")
    for schedule in schedules if size else schedules[-1:]:
        collective = schedule.collective
        at, root = size or collective.buffer_chunks << 20, collective.root if collective.kind.rooted else None
        try:
            plans.append(
                plan(cluster, collective.kind, size=at, target=target, root=root, algorithm=schedule)
            )
        except InfeasibleError as error:
            refusal = error
    if not plans:
        raise refusal
    return min(plans, key=lambda made: made.time_us)
