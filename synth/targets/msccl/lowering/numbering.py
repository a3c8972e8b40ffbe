"""The same schedule with other chunk numbers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from synth.arrays import Ints, sort_order
from synth.kinds import Kind
from synth.schedule import Moves, Schedule


def renumbered(schedule: Schedule) -> Schedule:
    """An allreduce's chunks may lie anywhere in the buffer, so take the order with the fewest runs.

    A symmetric schedule lists the shifts of one route together. The routes of one shift may be more alike.
    """
    collective, order = schedule.collective, schedule.symmetry.order
    if collective.kind is not Kind.ALLREDUCE or order in (1, collective.split):
        return schedule
    chunk = np.arange(collective.split)
    transposed = chunk % order * (collective.split // order) + chunk // order
    if _runs(schedule.by_sender, transposed) >= _runs(schedule.by_sender, chunk):
        return schedule
    moves = schedule.expanded.moves
    return replace(schedule.expanded, moves=replace(moves, chunk=transposed[moves.chunk]))


def refined(schedule: Schedule, parts: int) -> Schedule:
    """Each chunk as so many neighbouring ones, which travel together."""
    if parts == 1:
        return schedule
    step, src, dst, chunk, reduces = (column[:, None] for column in schedule.expanded.moves.columns)
    moves = Moves.of(step, src, dst, chunk * parts + np.arange(parts), reduces)
    collective = replace(schedule.collective, split=schedule.collective.split * parts)
    return Schedule.whole(schedule.algorithm, collective, moves)


def _runs(moves: Moves, number: Ints) -> int:
    transfer, chunk = moves.transfers()[1], number[moves.chunk]
    order = sort_order(transfer, chunk)
    return int(((np.diff(transfer[order]) != 0) | (np.diff(chunk[order]) != 1)).sum())
