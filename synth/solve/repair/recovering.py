"""The routes that a schedule follows, so that a later search can start from them."""

from __future__ import annotations

import numpy as np

from synth.arrays import positions_within, sort_order
from synth.kinds import Kind
from synth.schedule import Schedule
from synth.schedule.phased import PhasedSchedule
from synth.solve.ordering.steps import runs_backwards
from synth.solve.routing.routes import NO_PARENT, Paths, Routes, Trees


def routes_of(schedule: Schedule, multicast: bool) -> Routes | None:
    """One for each chunk of a checked schedule. None unless each follows one tree, or one path."""
    if isinstance(schedule, PhasedSchedule) or schedule.collective.ranks == 1:
        return None
    collective, moves = schedule.collective, schedule.expanded.moves
    if collective.kind is Kind.ALLREDUCE:
        moves = moves[~moves.reduces]
    step, src, dst = moves.step, moves.src, moves.dst
    if runs_backwards(collective.kind):
        step, src, dst = -step, dst, src
    _, route, hops = np.unique(moves.chunk, return_inverse=True, return_counts=True)
    if multicast:
        parent = np.full((collective.chunks, collective.ranks), NO_PARENT)
        parent[moves.chunk, dst] = src
        is_whole = ((parent == NO_PARENT).sum(1) == 1).all() and (hops == collective.ranks - 1).all()
        return Trees(parent) if is_whole else None
    order, place = sort_order(route, step), positions_within(hops)
    if (src[order][1:] != dst[order][:-1])[place[1:] > 0].any():
        return None
    stops = np.repeat(dst[order][np.cumsum(hops) - 1, None], hops.max() + 1, axis=1)
    stops[route[order], place] = src[order]
    return Paths(stops)
