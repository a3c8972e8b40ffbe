"""Which send meets which receive, and which step releases which wait."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Ints, freeze
from synth.targets.msccl.program import NONE, RECEIVES, SENDS, Op, Program


@dataclass(frozen=True, eq=False)
class Matching:
    """Rows of `Blocks` and of `Steps`. NONE where there is no partner, as in a faulty program."""

    downstream: Ints  # of each block: the block that receives what it sends
    upstream: Ints  # of each block: the block that sends what it receives
    sender: Ints  # of each step: the step whose message it receives
    receiver: Ints  # of each step: the step that receives its message
    releaser: Ints  # of each step: the step whose end ends its wait

    def __post_init__(self) -> None:
        freeze(self)


def match(program: Program) -> Matching:
    """Connections have no tags: the k-th send meets the k-th receive."""
    downstream = _downstream(program)
    upstream = np.full_like(downstream, NONE)
    upstream[downstream[downstream != NONE]] = np.flatnonzero(downstream != NONE)
    steps = program.steps
    sends, first_send = _rows_by_block(program, SENDS[steps.op])
    receives, first_receive = _rows_by_block(program, RECEIVES[steps.op])
    block = steps.block[sends]
    peer = downstream[block]
    place = first_receive[peer] + np.arange(len(sends)) - first_send[block]
    met = (peer != NONE) & (place < first_receive[peer + 1])
    sends, receives = sends[met], receives[place[met]]
    sender, receiver = np.full((2, len(steps)), NONE, np.int32)
    sender[receives], receiver[sends] = sends, receives
    return Matching(downstream, upstream, sender, receiver, _releasers(program))


def _downstream(program: Program) -> Ints:
    blocks = program.blocks
    channel = np.unique(blocks.channel, return_inverse=True)[1].astype(np.int64)

    def connection(src: Ints, dst: Ints) -> Ints:
        declared = (np.minimum(src, dst) >= 0) & (np.maximum(src, dst) < program.ranks)
        return np.where(declared, (channel * program.ranks + src) * program.ranks + dst, NONE)

    outgoing, incoming = connection(blocks.rank, blocks.send), connection(blocks.recv, blocks.rank)
    order = np.argsort(incoming, kind="stable")
    peer = order[np.searchsorted(incoming[order], outgoing).clip(max=len(blocks) - 1)]
    return np.where((outgoing != NONE) & (incoming[peer] == outgoing), peer, NONE).astype(np.int32)


def _rows_by_block(program: Program, chosen: Bools) -> tuple[Ints, Ints]:
    """The chosen steps, and where those of each block begin among them."""
    rows = np.flatnonzero(chosen)
    return rows, np.searchsorted(rows, program.first_step)


def _releasers(program: Program) -> Ints:
    """A wait ends at the first step that signals, from the awaited one on. A `nop` never signals."""
    steps, first_block, first_step = program.steps, program.first_block, program.first_step
    waits = np.flatnonzero((steps.wait_block >= 0) & (steps.wait_step >= 0))
    rank = program.blocks.rank[steps.block[waits]]
    block = first_block[rank] + steps.wait_block[waits]
    exists = block < first_block[rank + 1]
    waits, block = waits[exists], block[exists]
    signals = np.append(np.flatnonzero(steps.signals & (steps.op != Op.NOP)), len(steps))
    found = signals[np.searchsorted(signals[:-1], first_step[block] + steps.wait_step[waits])]
    releaser = np.full(len(steps), NONE, np.int32)
    releaser[waits] = np.where(found < first_step[block + 1], found, NONE)
    return releaser
