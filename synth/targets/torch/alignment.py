"""Puts a schedule's slow moves into as few steps as its dependencies allow.

Where a step is a stage that a rank must finish, a slow link that only works in the second of two steps
idles through the first. Routes are balanced over the whole schedule, so one step for all is the remedy.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from synth.arrays import Bools, Ints, group_rows, runs
from synth.schedule import Schedule


def align(schedule: Schedule, slow: Bools) -> Schedule:
    """The same moves and the same sums, in rounds of quick steps and then one slow step.

    `slow` marks rows of `schedule.by_chunk`.
    """
    moves = schedule.by_chunk
    _, slot = group_rows(np.tile(moves.chunk, 2), np.concatenate([moves.src, moves.dst]))
    sources, targets = np.split(slot, 2)
    steps = runs(moves.step)
    period = len(steps) + 1  # a round has room for every step of the schedule
    written, read, step = np.full(len(slot), -1), np.zeros(len(slot), np.int64), np.zeros_like(moves.step)
    for rows in steps:
        source, target = sources[rows], targets[rows]
        _, write = np.unique(target, return_inverse=True)  # what reaches a slot together stays together
        waits = np.bincount(write, slow[rows]) > 0
        earliest: Ints = np.maximum(written[source], written[target]) + 1
        while True:  # a slot is written no sooner than its old value is read, perhaps by this very step
            when = np.zeros(len(waits), np.int64)
            np.maximum.at(when, write, np.maximum(earliest, read[target]))
            earliest = np.where(waits, when // period * period + period - 1, when)[write]
            np.maximum.at(read, source, earliest)
            if (read[target] <= earliest).all():
                break
        step[rows] = written[target] = earliest
    return replace(schedule, moves=replace(moves, step=np.unique(step, return_inverse=True)[1]))
