"""Coalesces values into tasks: runs of chunks that one step at each end can handle."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.arrays import Bools, Floats, Ints, group_rows, positions_within, row_keys, sort_order
from synth.targets.msccl.lowering.layout import follows
from synth.targets.msccl.lowering.values import SCRATCH, SUM, Values
from synth.targets.msccl.program import NONE

LOCAL_LOAD = 0.625
"""Copying or adding a chunk within a GPU keeps a block busy for about this share of sending one."""


@dataclass(frozen=True, eq=False)
class Tasks:
    """One row per message, copy or addition, in an order in which they can run.

    A *job* is a task, or the additions of one pass over a sum: neighbouring rows that go to one block.
    """

    step: Ints
    phase: Ints
    sender: Ints
    receiver: Ints  # the sender again, for work within a rank
    source: Ints  # addresses of the first chunk
    onto: Ints
    target: Ints
    count: Ints
    leads: Bools  # it is the first of its job
    passing: Bools  # what it writes is no output and is read only once
    ordered: Bools  # it is an addition in a pass over a sum that other ranks form too
    waiter: Ints  # with `awaited`, pairs: the first task of a job, and a task whose result the job needs
    awaited: Ints

    def __len__(self) -> int:
        return len(self.step)

    @cached_property
    def local(self) -> Bools:
        local: Bools = self.sender == self.receiver
        return local

    @property
    def load(self) -> Floats:
        """In chunks sent."""
        return np.where(self.local, self.count * LOCAL_LOAD, self.count)

    @cached_property
    def at_sender(self) -> Bools:
        """Of each pair: it is the sending end of a message that waits."""
        at_sender: Bools = self.receiver[self.awaited] != self.receiver[self.waiter]
        return at_sender

    @cached_property
    def feeder(self) -> Ints:
        """For a message that forwards exactly what one other delivered, that one; else NONE."""
        waiter, awaited = self.waiter[self.at_sender], self.awaited[self.at_sender]
        same = (self.source[waiter] == self.target[awaited]) & (self.count[waiter] == self.count[awaited])
        same &= ~self.local[awaited] & (np.bincount(waiter)[waiter] == 1)
        feeder = np.full(len(self), NONE, np.int32)
        feeder[waiter[same]] = awaited[same]
        return feeder

    def scratch_chunks(self, ranks: int) -> Ints:
        used = np.zeros(ranks, np.int32)
        np.maximum.at(used, self.receiver, self.target + self.count - SCRATCH)
        return used


@dataclass(frozen=True, eq=False)
class Runs:
    """The values that are written, sorted into the longest runs that are contiguous at both ends."""

    values: Values
    row: Ints
    length: Ints
    passing: Bools  # of each value


def find_runs(values: Values, final: Bools, seam: int) -> Runs:
    """`final` marks the outputs among the first values."""
    row = np.flatnonzero(values.source != NONE)
    sender, adds = values.rank[values.source[row]], values.onto[row] != NONE
    group = row_keys(
        values.step[row], values.phase[row], sender, values.rank[row], adds, values.position[row]
    )
    order = sort_order(group, values.chunk[row])
    row, group, adds = row[order], group[order], adds[order]
    joins = (np.diff(group, prepend=-1) == 0) & follows(values.address[row], seam)
    joins &= follows(values.address[values.source[row]], seam)
    joins &= ~adds | follows(values.address[values.onto[row]], seam)
    summing = np.flatnonzero(values.phase[row] >= SUM)
    if len(summing):
        # The additions of one pass must cover the same chunks, since the runtime takes one count for all.
        part = row[summing]
        _, one = group_rows(values.step[part], values.phase[part], values.rank[part], values.address[part])
        joins[summing] &= np.diff(np.bincount(one)[one], prepend=0) == 0
        joins[summing] = np.bincount(one, ~joins[summing])[one] == 0
    operands = np.concatenate([values.source, values.onto])
    passing = np.bincount(operands[operands != NONE], minlength=len(values)) == 1
    passing[: len(final)] &= ~final
    return Runs(values, row, np.diff(np.flatnonzero(~joins), append=len(row)), passing)


def cut_tasks(runs: Runs, most: int, most_summed: int) -> Tasks:
    """Cut each run evenly into tasks of at `most` so many chunks, and find what each waits for."""
    values = runs.values
    summing = values.phase[runs.row[np.cumsum(runs.length) - runs.length]] >= SUM
    pieces = -(-runs.length // np.where(summing, most_summed, most))
    length, piece, parts = np.repeat(runs.length, pieces), positions_within(pieces), np.repeat(pieces, pieces)
    count = length * (piece + 1) // parts - length * piece // parts
    start = np.cumsum(count) - count
    head = values[runs.row[start]]
    sender = values.rank[head.source]
    order = sort_order(head.step, head.phase, sender, head.rank, head.chunk, head.position)
    task_of = np.full(len(values) + 1, NONE, np.int32)  # the extra row answers for NONE
    task_of[runs.row] = np.repeat(np.argsort(order), count)
    head = head[order]
    leads = head.position == 0
    waiter, awaited = _needs(runs, task_of, leads)

    def any_of(marked: Bools) -> Bools:
        return np.bincount(task_of[runs.row], marked[runs.row], len(order)) > 0

    return Tasks(
        head.step,
        head.phase,
        sender[order],
        head.rank,
        source=values.address[head.source],
        onto=np.where(head.onto == NONE, NONE, values.address[head.onto]),
        target=head.address,
        count=count[order].astype(np.int32),
        leads=leads,
        passing=~any_of(~runs.passing),
        ordered=any_of(values.ordered) & (head.phase >= SUM),
        waiter=waiter,
        awaited=awaited,
    )


def _needs(runs: Runs, task_of: Ints, leads: Bools) -> tuple[Ints, Ints]:
    """Sorted, distinct pairs: the first task of a job, and an earlier task that wrote what the job needs."""
    values, leader = runs.values, np.flatnonzero(leads)[np.cumsum(leads) - 1]
    pairs = []
    for operand in (values.source, values.onto, values.after):
        waiter, awaited = leader[task_of[runs.row]], task_of[operand[runs.row]]
        pair = (waiter * len(leads) + awaited)[(awaited != NONE) & (awaited < waiter)]
        pairs.append(pair[np.diff(pair, prepend=-1) != 0])
    pair = np.sort(np.concatenate(pairs))
    waiter, awaited = np.divmod(pair[np.diff(pair, prepend=-1) != 0], max(1, len(leads)))
    return waiter.astype(np.int32), awaited.astype(np.int32)
