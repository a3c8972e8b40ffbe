"""A schedule as one rank runs it on point-to-point calls: stages of messages between spans of bytes.

Each chunk is cut into slices, and slice k of step s travels in stage s + k. A rank posts all messages
of a stage as one batch, waits for them, and sums. Both ends of a message are in the same stage and in
the same order, so no backend can deadlock, however little it buffers.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from synth.arrays import Ints
from synth.collective import EVERY
from synth.schedule import Moves, Schedule
from synth.targets.torch.layout import Buffer, EvenLayout, Span, UnevenLayout, cut


@dataclass(frozen=True)
class Pace:
    """How a schedule is cut into messages. A *part* is one slice of one chunk."""

    slices: int = 1
    packed: bool = False  # the parts of a transfer are copied into one message; else each travels in place


class Message(NamedTuple):
    peer: int
    span: Span


class Sum(NamedTuple):
    result: Span
    operands: list[Span]  # in ascending order of rank


@dataclass(frozen=True)
class Stage:
    """Run in the order of its fields."""

    pack: list[Span]  # copied end to end into the outbox
    receives: list[Message]
    sends: list[Message]
    unpack: list[Span]  # filled from the start of the inbox
    sums: list[Sum]


@dataclass(frozen=True)
class RankProgram:
    """The input is only read, and overlaps the output either not at all or as `in_place_offset` says."""

    kept: tuple[Span, Span]  # what goes from input to output without leaving the rank; may be empty
    stages: list[Stage]
    buffer_bytes: tuple[int, ...]  # of each `Buffer`: the least that the program needs
    in_place_offset: int | None  # output's address less input's, at which a chunk has one place in both


def step_numbers(schedule: Schedule, moves: Moves) -> Ints:
    """The step of each move, not counting steps in which nothing moves."""
    return np.searchsorted(np.unique(schedule.moves.step), moves.step)


def rank_program(schedule: Schedule, rank: int, size_bytes: int, pace: Pace) -> RankProgram:
    """What `rank` does for a message of `size_bytes`: in an uneven all-to-all, the size of its own input."""
    collective = schedule.collective
    layout = (
        EvenLayout(collective, rank, size_bytes)
        if collective.pieces is None
        else UnevenLayout(collective.pieces, rank, size_bytes)
    )
    outgoing = _parts(schedule, schedule.sent_by(rank), rank, layout, pace.slices)
    incoming = _parts(schedule, schedule.received_by(rank), rank, layout, pace.slices)
    memory = _Memory(rank, pace.packed)
    stages = [memory.stage(outgoing[number], incoming[number]) for number in sorted({*outgoing, *incoming})]
    buffer_bytes = layout.input_bytes, layout.output_bytes, *memory.scratch_bytes
    return RankProgram(layout.kept, stages, buffer_bytes, layout.in_place_offset)


class _Part(NamedTuple):
    """One slice of one move. Both ends sort a stage's parts alike, and copies come before reductions."""

    reduces: bool
    peer: int
    slice: int
    chunk: int
    length: int
    source: int  # its start in the input, if it starts here
    target: int  # its start in the output, or -1 if it does not end here

    @property
    def slot(self) -> tuple[int, int]:
        return self.chunk, self.slice


def _parts(
    schedule: Schedule, moves: Moves, rank: int, layout: EvenLayout | UnevenLayout, slices: int
) -> defaultdict[int, list[_Part]]:
    """The parts of one rank's moves that are not empty, by stage."""
    number = np.arange(slices)[:, None]
    source, target, length = layout.place(moves.chunk)
    start, stop = cut(length, number, slices)
    ends_here = np.isin(schedule.collective.destination(moves.chunk), (rank, EVERY))
    columns = np.broadcast_arrays(
        step_numbers(schedule, moves) + number,
        moves.reduces,
        moves.src + moves.dst - rank,
        number,
        moves.chunk,
        stop - start,
        source + start,
        np.where(ends_here, target + start, -1),
    )
    by_stage = defaultdict(list)
    for stage, *part in sorted(zip(*(column[stop > start].tolist() for column in columns), strict=True)):
        by_stage[stage].append(_Part(*part))
    return by_stage


class _Memory:
    """Where one rank holds each part, as the stages go by."""

    def __init__(self, rank: int, packed: bool) -> None:
        self.rank, self.packed = rank, packed
        self.homes: dict[tuple[int, int], Span] = {}
        self.used = dict.fromkeys((Buffer.RELAY, Buffer.OUTBOX, Buffer.INBOX), 0)
        self.most = dict(self.used)

    @property
    def scratch_bytes(self) -> tuple[int, ...]:
        return tuple(self.most.values())

    def stage(self, outgoing: list[_Part], incoming: list[_Part]) -> Stage:
        self.used[Buffer.OUTBOX] = self.used[Buffer.INBOX] = 0
        held = [self._holding(part) for part in outgoing]
        sent = [self._take(Buffer.OUTBOX, part) for part in outgoing] if self.packed else held
        leaving = {part.slot for part in outgoing}
        landed, unpack = [], []
        operands: dict[tuple[int, int], tuple[Span, dict[int, Span]]] = {}
        for part in incoming:
            in_place = not (self.packed or part.reduces or part.slot in leaving)
            landed.append(self._home(part) if in_place else self._take(Buffer.INBOX, part))
            if part.reduces:
                own = {self.rank: self._holding(part)}
                operands.setdefault(part.slot, (self._home(part), own))[1][part.peer] = landed[-1]
            elif not in_place:
                unpack.append(self._home(part))
        sums = [Sum(home, [by_rank[rank] for rank in sorted(by_rank)]) for home, by_rank in operands.values()]
        receives, sends = self._messages(incoming, landed), self._messages(outgoing, sent)
        return Stage(held if self.packed else [], receives, sends, unpack, sums)

    def _messages(self, parts: list[_Part], spans: list[Span]) -> list[Message]:
        """One for each part or, if they are packed, for each slice of a transfer."""
        messages: dict[tuple[int, ...], Message] = {}
        for part, span in zip(parts, spans, strict=True):
            key = part.reduces, part.peer, part.slice, 0 if self.packed else part.chunk
            start = messages[key].span.start if key in messages else span.start
            messages[key] = Message(part.peer, Span(span.buffer, start, span.stop))
        return list(messages.values())

    def _holding(self, part: _Part) -> Span:
        return self.homes.get(part.slot) or Span(Buffer.INPUT, part.source, part.source + part.length)

    def _home(self, part: _Part) -> Span:
        """Where the part is written, and from then on held."""
        if part.slot not in self.homes:
            final = Span(Buffer.OUTPUT, part.target, part.target + part.length)
            self.homes[part.slot] = final if part.target >= 0 else self._take(Buffer.RELAY, part)
        return self.homes[part.slot]

    def _take(self, buffer: Buffer, part: _Part) -> Span:
        self.used[buffer] += part.length
        self.most[buffer] = max(self.most[buffer], self.used[buffer])
        return Span(buffer, self.used[buffer] - part.length, self.used[buffer])
