"""Spells out the steps: buffers, offsets, waits and signals."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from synth.arrays import Bools, Ints, positions_within
from synth.targets.msccl.lowering.ordering import Ends
from synth.targets.msccl.lowering.tasks import Tasks
from synth.targets.msccl.lowering.values import BUFFER_SPAN, SCRATCH
from synth.targets.msccl.program import NONE, READS, WRITES, Blocks, Buffer, Op, Steps


def write_steps(
    ends: Ends, tasks: Tasks, waits: tuple[Ints, Ints], blocks: Blocks, split: int, lengths: Ints
) -> Steps:
    """The steps, with a `nop` before each for every wait but its last. See `_offsets` for the arguments."""
    waiter, awaited = waits
    rows = np.maximum(np.bincount(waiter, minlength=len(ends)), 1)
    row = np.cumsum(rows) - 1
    block = np.repeat(ends.block, rows)

    def column(real: Ints | Bools, otherwise: int, dtype: type) -> Ints:
        filled: Ints = np.full(len(block), otherwise, dtype)
        filled[row] = real
        return filled

    reads_source = (ends.op == Op.S) | (ends.op >= Op.CPY)
    source = np.where(reads_source, tasks.source[ends.task], tasks.onto[ends.task])
    source = _offsets(source, READS[ends.op], ends, blocks, split, lengths)
    target = _offsets(tasks.target[ends.task], WRITES[ends.op], ends, blocks, split, lengths)
    signals = np.zeros(len(ends), bool)
    signals[awaited] = True
    # The loader would merge a pass with the next one over the same place. A signal keeps them apart.
    again = (ends.op[:-1] == Op.RE) & (ends.op[1:] == Op.RE) & (target[1][:-1] == target[1][1:])
    signals[:-1] |= again & tasks.leads[ends.task[1:]]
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
        column(tasks.count[ends.task], 0, np.int16),
        wait_block,
        wait_step,
        column(signals, 0, np.int8) != 0,
    )


def _offsets(
    address: Ints, used: Bools, ends: Ends, blocks: Blocks, split: int, lengths: Ints
) -> tuple[Ints, Ints]:
    """The buffer and the offset of each row's slice.

    The slices of a share of `split` chunks lie one after the other, as do those of the rank's scratch,
    which has `lengths` chunks.
    """
    buffer = np.clip(address // BUFFER_SPAN, 0, Buffer.SCRATCH)
    offset = address - buffer * BUFFER_SPAN
    stride = np.where(address >= SCRATCH, np.maximum(lengths, 1)[blocks.rank][ends.block], split)
    share, within = np.divmod(offset, stride)
    return buffer * used, np.where(used, (share * len(ends.sending) + ends.slice) * stride + within, NONE)


def drop_unused_scratch(steps: Steps, blocks: Blocks, lengths: Ints) -> tuple[Steps, Ints]:
    """Close the gaps that `rrs` leaves by writing nothing. Also returns each rank's scratch chunks."""
    if not (steps.op == Op.RRS).any():
        return steps, lengths
    start = np.cumsum(lengths) - lengths
    base = start[blocks.rank][steps.block]
    writes, reads = steps.dst_buffer == Buffer.SCRATCH, steps.src_buffer == Buffer.SCRATCH
    count = steps.count[writes].astype(np.int64)
    used = np.zeros(int(lengths.sum()) + 1, np.int32)
    used[np.repeat((base + steps.dst_offset)[writes], count) + positions_within(count) + 1] = 1
    before = np.cumsum(used, dtype=np.int32)

    def closed(offset: Ints, scratch: Bools) -> Ints:
        return np.where(scratch, before[base + offset * scratch] - before[base], offset)

    steps = replace(
        steps, src_offset=closed(steps.src_offset, reads), dst_offset=closed(steps.dst_offset, writes)
    )
    return steps, before[start + lengths] - before[start]
