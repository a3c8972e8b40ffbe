"""Runs a program without data: all blocks at once, wave by wave, as far as waits and connections let them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Ints, ranges
from synth.targets.msccl.matching import Matching
from synth.targets.msccl.program import NONE, RECEIVES, SENDS, Program

_UNBOUNDED = 1 << 30


@dataclass(frozen=True, eq=False)
class Outcome:
    """Where a run ends. That does not depend on timing: nothing that one block does can stop another."""

    wave: Ints  # of each step: the wave in which it ends, or NONE
    position: Ints  # of each block: the row of the step that it hangs in, or NONE
    in_flight: Ints  # of each block: the transfers that it sent and that were not received

    @property
    def hangs(self) -> bool:
        return bool((self.position != NONE).any())


def execute(
    program: Program, matching: Matching, transfers: Ints | None = None, depth: int = _UNBOUNDED
) -> Outcome:
    """One iteration, with so many `transfers` for each step, over connections that hold `depth` of them.

    By default a step's wave is its depth, where it follows the step before it, its releaser and its sender.
    """
    steps, end = program.steps, program.first_step[1:]
    sends, receives = SENDS[steps.op], RECEIVES[steps.op]
    left = np.ones(len(steps), np.int32) if transfers is None else transfers.astype(np.int32)
    # The last entries answer for NONE: no wait is over from the start, and no connection is always empty.
    wave = np.append(np.full(len(steps), NONE, np.int32), np.int32(0))
    in_flight, stamp = np.zeros((2, len(end) + 1), np.int32)
    position, waiters = program.first_step[:-1].copy(), _Waiters(program, matching)
    block, now = np.flatnonzero(position < end), 0
    while len(block):
        step, upstream = position[block], matching.upstream[block]
        sending, receiving = sends[step], receives[step]
        amount = left[step] * (wave[matching.releaser[step]] != NONE)
        np.minimum(amount, in_flight[upstream], out=amount, where=receiving)
        np.minimum(amount, depth - in_flight[block], out=amount, where=sending)
        moving = amount > 0
        sending &= moving
        receiving &= moving
        in_flight[block[sending]] += amount[sending]
        in_flight[upstream[receiving]] -= amount[receiving]
        left[step] -= amount
        ending = left[step] == 0
        wave[step[ending]] = now
        position[block[ending]] += 1
        woken = (
            block[ending],
            matching.downstream[block[sending]],
            upstream[receiving],
            waiters.of(step[ending]),
        )
        block, now = np.concatenate(woken), now + 1
        stamp[block] = place = np.arange(len(block))
        block = block[(stamp[block] == place) & (block != NONE) & (position[block] < end[block])]
    return Outcome(wave[:-1], np.where(position < end, position, NONE), in_flight[:-1])


class _Waiters:
    """The blocks that have a wait which a step releases."""

    def __init__(self, program: Program, matching: Matching) -> None:
        waits = np.flatnonzero(matching.releaser != NONE)
        releaser = matching.releaser[waits]
        self.blocks = program.steps.block[waits[np.argsort(releaser)]]
        self.count = np.bincount(releaser, minlength=len(program.steps)).astype(np.int32)
        self.first = self.count.cumsum(dtype=np.int32) - self.count

    def of(self, step: Ints) -> Ints:
        return self.blocks[ranges(self.first[step], self.count[step])]
