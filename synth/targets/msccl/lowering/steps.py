"""Spells out the steps: buffers, offsets, waits and signals."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import Bools, Ints, positions_within, ranges
from synth.targets.msccl.limits import GROUP_ENDS_AT, SHORT_PASS_BYTES
from synth.targets.msccl.lowering.ordering import Ends
from synth.targets.msccl.lowering.tasks import Tasks
from synth.targets.msccl.lowering.values import BUFFER_SPAN, SCRATCH
from synth.targets.msccl.program import NONE, READS, WRITES, Blocks, Buffer, Op, Steps


@dataclass(frozen=True, eq=False)
class Slicing:
    """The slices of each share of the caller's buffers lie one after the other, as do those of scratch."""

    thickness: Ints  # of each slice
    split: int  # chunks in a share, before slicing
    scratch: Ints  # chunks of each rank, before slicing

    def locate(self, address: Ints, used: Bools, ends: Ends, blocks: Blocks) -> tuple[Ints, Ints]:
        """The buffer and the offset of each row's slice."""
        buffer = np.clip(address // BUFFER_SPAN, 0, Buffer.SCRATCH)
        length = np.where(
            address >= SCRATCH, np.maximum(self.scratch, 1)[blocks.rank][ends.block], self.split
        )
        share, within = np.divmod(address - buffer * BUFFER_SPAN, length)
        before = np.cumsum(self.thickness, dtype=np.int32) - self.thickness
        start = (share * int(self.thickness.sum()) + before[ends.slice]) * length
        return buffer * used, np.where(used, start + within * self.thickness[ends.slice], NONE)


def sums_may_differ(ends: Ends, tasks: Tasks, least_chunk_bytes: int) -> bool:
    """Whether under Simple the runtime might group a pass over an ordered sum differently on two ranks."""
    joins = (tasks.ordered & ~tasks.leads)[ends.task]
    if not joins.any():
        return False
    adds = np.flatnonzero(ends.op == Op.RE)
    cut = adds[positions_within(np.bincount(ends.block[adds])) == GROUP_ENDS_AT]
    counts_differ = np.ptp(tasks.count[ends.task[joins]]) > 0
    return bool(joins[cut].any() or (counts_differ and least_chunk_bytes < SHORT_PASS_BYTES))


def write_steps(
    ends: Ends, tasks: Tasks, waits: tuple[Ints, Ints], blocks: Blocks, slicing: Slicing, unmerged: Bools
) -> Steps:
    """The steps, with a `nop` before each for every wait but its last. `unmerged` tasks add on their own."""
    waiter, awaited = waits
    rows = np.maximum(np.bincount(waiter, minlength=len(ends)), 1)
    row = np.cumsum(rows) - 1
    block = np.repeat(ends.block, rows)

    def column(real: Ints | Bools, otherwise: int, dtype: type) -> Ints:
        filled: Ints = np.full(len(block), otherwise, dtype)
        filled[row] = real
        return filled

    reads_source = (ends.op == Op.S) | (ends.op >= Op.CPY)
    read = np.where(reads_source, tasks.source[ends.task], tasks.onto[ends.task])
    source = slicing.locate(read, READS[ends.op], ends, blocks)
    target = slicing.locate(tasks.target[ends.task], WRITES[ends.op], ends, blocks)
    signals = np.zeros(len(ends), bool)
    signals[awaited] = True
    # The loader would merge a pass with the next one over the same place. A signal keeps them apart.
    again = (ends.op[:-1] == Op.RE) & (ends.op[1:] == Op.RE) & (target[1][:-1] == target[1][1:])
    signals[:-1] |= again & (tasks.leads | unmerged)[ends.task[1:]]
    wait_block, wait_step = np.full((2, len(block)), NONE, np.int16)
    waiting = row[waiter] - (np.searchsorted(waiter, waiter, "right") - 1 - np.arange(len(waiter)))
    wait_block[waiting] = blocks.id[ends.block[awaited]]
    wait_step[waiting] = row[awaited] - np.searchsorted(block, np.arange(len(blocks)))[ends.block[awaited]]
    return Steps(
        block,
        column(ends.op, Op.NOP, np.int8),
        column(source[0], Buffer.INPUT, np.int8),
        column(source[1], NONE, np.int32),
        column(target[0], Buffer.OUTPUT, np.int8),
        column(target[1], NONE, np.int32),
        column(tasks.count[ends.task] * slicing.thickness[ends.slice], 0, np.int16),
        wait_block,
        wait_step,
        column(signals, 0, np.int8) != 0,
    )


def drop_unused_scratch(steps: Steps, blocks: Blocks, lengths: Ints) -> tuple[Steps, Ints]:
    """Close the gaps that `rrs` leaves by writing nothing. Also returns each rank's scratch chunks."""
    if not (steps.op == Op.RRS).any():
        return steps, lengths
    start = np.cumsum(lengths) - lengths
    base = start[blocks.rank][steps.block]
    writes, reads = steps.dst_buffer == Buffer.SCRATCH, steps.src_buffer == Buffer.SCRATCH
    count = steps.count[writes].astype(np.int64)
    used = np.zeros(int(lengths.sum()) + 1, np.int32)
    used[ranges((base + steps.dst_offset)[writes], count) + 1] = 1
    before = np.cumsum(used, dtype=np.int32)

    def closed(offset: Ints, scratch: Bools) -> Ints:
        return np.where(scratch, before[base + offset * scratch] - before[base], offset)

    steps = replace(
        steps, src_offset=closed(steps.src_offset, reads), dst_offset=closed(steps.dst_offset, writes)
    )
    return steps, before[start + lengths] - before[start]
