"""Steps for a program's operations, so that chunks which take the same way travel together."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from synth.arrays import Ints, group_rows, positions_within
from synth.schedule import Moves


def assign_steps(moves: Moves, before: Ints) -> Moves:
    """The moves, whose `step` numbers their operations, in as few steps as `before` allows.

    Each row of `before` names an operation and a later one that must follow it. An operation that is
    ready waits while others between the same ranks are still to come, but never so long that the
    schedule grows; then all that are ready leave in one transfer.
    """
    if not len(moves):
        return moves
    first = np.unique(moves.step, return_index=True)[1]
    members = np.bincount(moves.step)
    _, lane = group_rows(moves.src[first], moves.dst[first], moves.reduces[first], members)
    before = before[np.argsort(before[:, 0], kind="stable")]
    deadline = _deadlines(len(first), before)
    starts = np.searchsorted(before[:, 0], np.arange(len(first) + 1))
    waits = np.bincount(before[:, 1], minlength=len(first))
    to_come = np.bincount(lane[waits > 0], minlength=lane.max() + 1)
    ready, step = np.flatnonzero(waits == 0), np.zeros(len(first), np.int64)
    for now in range(deadline.max() + 1):
        leaves = np.isin(lane[ready], lane[ready[deadline[ready] == now]]) | (to_come[lane[ready]] == 0)
        gone = ready[leaves]
        step[gone] = now
        counts = starts[gone + 1] - starts[gone]
        released = before[np.repeat(starts[gone], counts) + positions_within(counts), 1]
        np.subtract.at(waits, released, 1)
        released = np.unique(released[waits[released] == 0])
        np.subtract.at(to_come, lane[released], 1)
        ready = np.concatenate([ready[~leaves], released])
    return replace(moves, step=step[moves.step]).sorted()


def _deadlines(operations: int, before: Ints) -> Ints:
    """The last step that each operation can take. `before` is sorted by its first column."""
    chain = [0] * operations  # the longest chain of operations that must follow
    for earlier, later in zip(*before[::-1].T.tolist(), strict=True):
        chain[earlier] = max(chain[earlier], chain[later] + 1)
    longest = max(chain)
    return np.array([longest - length for length in chain])
