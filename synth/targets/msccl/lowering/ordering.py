"""Orders each block's steps, fuses neighbours, and finds the waits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Ints, sort_order
from synth.targets.msccl.lowering.lanes import Lanes, Mates, Stages
from synth.targets.msccl.lowering.tasks import Tasks
from synth.targets.msccl.lowering.timetable import Timetable, end_times
from synth.targets.msccl.program import NONE, Blocks, Op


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
    row = np.empty((len(receiving), len(task)), np.int32)
    row.ravel()[order] = np.arange(len(order))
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
