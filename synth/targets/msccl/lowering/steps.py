"""Orders each block's steps, fuses neighbours, and adds the waits."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import Bools, Ints, positions_within, sort_order
from synth.targets.msccl.lowering.lanes import Lanes, Mates, Stages
from synth.targets.msccl.lowering.tasks import Tasks
from synth.targets.msccl.lowering.timetable import Timetable, end_times
from synth.targets.msccl.lowering.values import BUFFER_SPAN, SCRATCH
from synth.targets.msccl.program import NONE, READS, WRITES, Blocks, Buffer, Op, Steps


@dataclass(frozen=True, eq=False)
class Ends:
    """One row per slice of a task and rank that it runs on, sorted as the blocks run them."""

    block: Ints
    task: Ints
    slice: Ints
    op: Ints
    sending: Ints  # [slice, task]: the row that reads the task's source
    receiving: Ints  # [slice, task]: the row that writes its result

    def __len__(self) -> int:
        return len(self.block)


def order_ends(tasks: Tasks, stages: Stages, lanes: Lanes, mates: Mates, timetable: Timetable) -> Ends:
    """Deal the slices of each task to blocks, and sort each block's steps by time."""
    receiving, sending = _deal(tasks, stages, lanes, timetable.turn)
    remote = np.flatnonzero(~tasks.local).astype(np.int32)
    task = np.concatenate([remote, np.arange(len(tasks), dtype=np.int32)])
    block = np.concatenate([sending[:, remote], receiving], axis=1).ravel()
    sent, received = end_times(tasks, timetable.time, receiving, mates.patient[stages.of_task])
    order = sort_order(block, np.concatenate([sent[:, remote], received], axis=1).ravel())
    row = np.empty(len(order), np.int32)
    row[order] = np.arange(len(order))
    row = row.reshape(len(receiving), -1)
    writing, reading = row[:, len(remote) :], row[:, len(remote) :].copy()
    reading[:, remote] = row[:, : len(remote)]
    adds = tasks.onto != NONE
    op = np.where(tasks.local, np.where(adds, Op.RE, Op.CPY), np.where(adds, Op.RRC, Op.R))
    op = np.concatenate([np.full(len(remote), Op.S), op]).astype(np.int8)
    piece, end = np.divmod(order.astype(np.int32), len(task))
    return Ends(block[order], task[end], piece, op[end], reading, writing)


def _deal(tasks: Tasks, stages: Stages, lanes: Lanes, turn: Ints) -> tuple[Ints, Ints]:
    """The receiving and the sending block of each slice of each task."""
    first = (np.cumsum(lanes.width) - lanes.width).astype(np.int32)[stages.of_task]
    width = lanes.width.astype(np.int32)[stages.of_task]
    lane = np.where(width > 0, first, 0) + turn % np.maximum(width, 1)
    receiving, sending = lanes.receiving.astype(np.int32)[lane], lanes.sending.astype(np.int32)[lane]
    guest = np.flatnonzero(width == 0)
    if len(guest):
        receiving[:, guest] = _hosts(tasks, guest, turn[:, guest], receiving, lanes.blocks)
    return receiving, sending


def _hosts(tasks: Tasks, guest: Ints, turn: Ints, receiving: Ints, blocks: Blocks) -> Ints:
    """Work without a lane goes to a block that delivers one of its operands, or else to any of its rank."""

    def pick(candidates: Ints, wanted: Ints) -> tuple[Ints, Bools]:
        first = np.searchsorted(candidates, wanted)
        choices = np.searchsorted(candidates, wanted, "right") - first
        return first + turn % np.maximum(choices, 1), choices > 0

    host, _ = pick(blocks.rank, tasks.receiver[guest])
    delivered = tasks.local[tasks.waiter] & ~tasks.local[tasks.awaited]
    leader = np.flatnonzero(tasks.leads)[np.cumsum(tasks.leads) - 1]
    pair, found = pick(tasks.waiter[delivered], leader[guest])
    host[:, found] = np.take_along_axis(receiving, tasks.awaited[delivered][pair[:, found]], axis=1)
    return host


def fuse(ends: Ends, tasks: Tasks, stages: Stages, mates: Mates) -> Ends:
    """Make one step of a receive and the send after it that forwards just what arrived."""
    forwards = np.flatnonzero((tasks.feeder != NONE) & mates.fuses[stages.of_task])
    send, receive = ends.sending[:, forwards], ends.receiving[:, tasks.feeder[forwards]]
    send = send[(send == receive + 1) & (ends.block[send] == ends.block[receive])]
    if not len(send):
        return ends
    op, kept = ends.op.copy(), np.ones(len(ends), bool)
    summed = np.where(tasks.passing[ends.task[send - 1]], Op.RRS, Op.RRCS)
    op[send - 1], kept[send] = np.where(op[send - 1] == Op.R, Op.RCS, summed), False
    row = np.cumsum(kept, dtype=np.int32) - 1
    return Ends(
        ends.block[kept], ends.task[kept], ends.slice[kept], op[kept], row[ends.sending], row[ends.receiving]
    )


def find_waits(ends: Ends, tasks: Tasks) -> tuple[Ints, Ints]:
    """Pairs of rows, sorted, of which the first must wait for the second.

    A block waits only for the latest step that it needs of another, and never twice for the same.
    """
    waiter = np.where(tasks.at_sender, ends.sending[:, tasks.waiter], ends.receiving[:, tasks.waiter]).ravel()
    awaited = ends.receiving[:, tasks.awaited].ravel()
    apart = ends.block[waiter] != ends.block[awaited]
    waiter, awaited = waiter[apart], awaited[apart]
    order = sort_order(ends.block[awaited], waiter, -awaited)
    waiter, awaited = waiter[order], awaited[order]
    pair = np.cumsum(
        (np.diff(ends.block[awaited], prepend=-1) | np.diff(ends.block[waiter], prepend=-1)) != 0
    )
    news = np.diff(np.maximum.accumulate(pair * len(ends) + awaited), prepend=-1) != 0
    waiter, awaited = waiter[news], awaited[news]
    order = sort_order(waiter, tasks.step[ends.task[awaited]])
    return waiter[order], awaited[order]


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
