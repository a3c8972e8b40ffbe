"""Races within a call, and between calls that follow each other with no barrier between the ranks.

What is known to have happened is a set of bits. The lowest say which ranks have begun the call. Each further
bit is a block's work between two `Sync`s, or one write by a port's proxy. Those are numbered within
groups of blocks that signal each other, which keeps the sets short.

Signals balance, so a later call learns of an earlier one only from a rank that ended the one and began the
other. Sizes differ between calls, so any two accesses to one rank's scratch may then hit the same bytes.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import chain, product

import numpy as np

from synth.targets.call import Finding
from synth.targets.onesided.execution import (
    Event,
    Line,
    Packet,
    Runner,
    incoming,
    initial_counts,
    outgoing,
    packets,
    signalled,
)
from synth.targets.onesided.program import Buffer, Channel, Flush, Move, Send, Signal, Span, Sync, Wait
from synth.targets.onesided.verifier.data import Cells, moves_of
from synth.targets.onesided.verifier.rules import Reporter, name
from synth.topology.cables import components


@dataclass(eq=False)
class _Block:
    """What one block knows."""

    known: int  # to all its threads
    pending: int = 0  # to some of them, and to all after the next `Sync`
    bit: int | None = None  # of its work since the last `Sync`
    queued: dict[Channel, int] = field(default_factory=dict)  # what each port does before anything new
    fresh: dict[tuple[Channel, int], int] = field(default_factory=dict)  # the same, for one thread

    def before(self, channel: Channel, thread: int) -> int:
        """What precedes a request. A port works through its requests in order."""
        if not channel.port:
            return self.known
        return self.known | self.queued.get(channel, 0) | self.fresh.get((channel, thread), 0)

    def sync(self) -> None:
        self.known, self.pending, self.bit = self.known | self.pending, 0, None
        while self.fresh:
            (channel, _), requests = self.fresh.popitem()
            self.queued[channel] = self.queued.get(channel, 0) | requests


@dataclass(frozen=True, eq=False, slots=True)
class _Access:
    group: int
    bit: int
    begun: int  # the ranks that it knows to have begun the call
    event: Event
    move: Move


class _RaceError(Exception):
    pass


def race(cells: Cells, order: list[Event], report: Reporter) -> Finding | None:
    """The first that is found."""
    watcher = _Watcher(cells, order, report)
    try:
        watcher.within_call()
        watcher.between_calls()
    except _RaceError as error:
        access, check, problem = error.args
        return report(access.event, check, problem)
    return None


class _Watcher:
    """Remembers each cell's last write, and the reads since."""

    def __init__(self, cells: Cells, order: list[Event], report: Reporter) -> None:
        self.program, self.cells, self.order, self.report = cells.program, cells, order, report
        ranks = len(self.program.ranks)
        self.signals, self.bits = _Signals(cells, order), Counter[int]()
        self.groups = self.signals.groups(order)
        self.everyone = (1 << ranks) - 1
        self.writer: list[_Access | None] = [None] * cells.count
        self.readers: list[tuple[_Access, ...]] = [()] * cells.count
        self.packed: dict[Packet, _Access] = {}
        self.unpacked: set[Packet] = set()
        self.accesses: list[_Access] = []
        self.ended: dict[int, list[int]] = defaultdict(lambda: [0] * ranks)  # last known, by group and rank
        self.learnt = [0] * ranks  # the ranks that each knows to have begun, when it ends

    def within_call(self) -> None:
        blocks: dict[Runner, _Block] = {}
        signals = self.signals
        for event in self.order:
            rank, op = event.runner.rank, event.op
            block = blocks.get(event.runner) or blocks.setdefault(event.runner, _Block(1 << rank))
            if isinstance(op, Sync):
                block.sync()
            elif isinstance(op, Wait):
                for channel in op.channels:
                    block.pending |= signals.take(incoming(rank, channel)) & (
                        self.everyone if op.relaxed else -1
                    )
            elif isinstance(op, Flush):
                for thread, channel in enumerate(op.channels):
                    block.pending |= block.before(channel, thread)
            elif isinstance(op, Move):
                if block.bit is None:
                    block.bit = self._new_bit(event)
                block.pending |= 1 << block.bit | self._touch(event, op, block.bit, block.known)
            elif isinstance(op, Send):
                for thread, (move, channel) in enumerate(zip(moves_of(op), op.channels, strict=True)):
                    bit, known = self._new_bit(event), block.before(channel, thread)
                    block.pending |= self._touch(event, move, bit, known)
                    block.fresh[channel, thread] = known | 1 << bit
            for thread, channel in enumerate(signalled(op)):
                mask = self.everyone if isinstance(op, Signal) and op.relaxed else -1
                signals.give(outgoing(rank, channel), block.before(channel, thread) & mask)
        for runner, block in blocks.items():
            self.ended[self.groups[runner]][runner.rank] |= block.known | block.pending
            self.learnt[runner.rank] |= (block.known | block.pending) & self.everyone

    def _new_bit(self, event: Event) -> int:
        self.bits[group := self.groups[event.runner]] += 1
        return len(self.learnt) + self.bits[group]

    def _touch(self, event: Event, move: Move, bit: int, known: int) -> int:
        """Returns the ranks that it knows to have begun. A packet passes on that much, and no more."""
        rank, begun = event.runner.rank, known & self.everyone
        for packet in packets(self.program, rank, move.sources):
            begun |= self.packed[packet].begun
            self.unpacked.add(packet)
        self.accesses.append(access := _Access(self.groups[event.runner], bit, begun, event, move))
        for packet in packets(self.program, rank, move.targets):
            if packet in self.packed:
                problem = f"it writes p[{packet[1]}] of rank {packet[0]} again: its flag is stale."
                raise _RaceError(access, "packets", problem)
            self.packed[packet] = access
        for writes, spans in ((False, move.sources), (True, move.targets)):
            for span in self.cells.places(rank, spans):
                if span.buffer < Buffer.SCRATCH and not begun >> span.rank & 1:
                    raise _RaceError(
                        access, "race", f"it may touch a buffer of rank {span.rank} before its call begins."
                    )
                if span.buffer is not Buffer.PACKETS:
                    self._touch_span(access, span, writes, known)
        return begun

    def _touch_span(self, access: _Access, span: Span, writes: bool, known: int) -> None:
        cells, writer, readers = self.cells.of(span, access.event.round), self.writer, self.readers
        for rival in dict.fromkeys(filter(None, chain(writer[cells], *(readers[cells] if writes else ())))):
            if rival is not access and not (rival.group == access.group and known >> rival.bit & 1):
                raise self._unordered(
                    access,
                    rival,
                    span,
                    writes,
                    " in another round" * (rival.event.round != access.event.round),
                )
            if not writes and rival.event.round != access.event.round:
                raise _RaceError(access, "data", f"it reads {name(span)}, which holds another round's data.")
        if writes:
            writer[cells], readers[cells] = [access] * span.size, [()] * span.size
        else:
            readers[cells] = [(*some, access) for some in readers[cells]]

    def between_calls(self) -> None:
        """With two halves, a call meets the one before the last, and knows all that the last one learnt."""
        early: dict[int, dict[tuple[int, bool], _Access]] = defaultdict(dict)  # by who outlasts them
        late: dict[int, dict[tuple[int, bool], tuple[_Access, Span]]] = defaultdict(dict)
        for access in self.accesses:
            rank, move = access.event.runner.rank, access.move
            sent = packets(self.program, rank, move.targets)
            witnesses = sum({1 << owner for owner, _ in sent}) if self.unpacked.issuperset(sent) else 0
            begun = access.begun | self.learnt[rank] * self.program.double_buffered
            for writes, spans in ((False, move.sources), (True, move.targets)):
                for span in self.cells.places(rank, spans):
                    # Who has read the packets has seen their write end, and all of a port's work.
                    seen = (
                        witnesses
                        if isinstance(access.event.op, Send) or (writes and span.buffer is Buffer.PACKETS)
                        else 0
                    )
                    outlast = self._outlasting(access, span.rank, seen)
                    if span.buffer >= Buffer.SCRATCH:
                        early[span.rank].setdefault((outlast, writes), access)
                        late[span.rank].setdefault((begun, writes), (access, span))
                    elif not outlast >> span.rank & 1:
                        raise _RaceError(
                            access, "race", f"it may touch a buffer of rank {span.rank} after its call ends."
                        )
        for rank, accesses in early.items():
            for (outlast, wrote), (begun, writes) in product(accesses, late[rank]):
                if (wrote or writes) and not outlast & begun:
                    access, span = late[rank][begun, writes]
                    when = " in the call before" + " the last" * self.program.double_buffered
                    raise self._unordered(access, accesses[outlast, wrote], span, writes, when)

    def _outlasting(self, access: _Access, owner: int, seen: int) -> int:
        """The ranks whose calls end after the access. The memory's owner is enough, if it is among them."""
        if seen >> owner & 1 or self.ended[access.group][owner] >> access.bit & 1:
            return 1 << owner
        return seen | sum(
            (ended >> access.bit & 1) << rank for rank, ended in enumerate(self.ended[access.group])
        )

    def _unordered(self, access: _Access, rival: _Access, span: Span, writes: bool, when: str) -> _RaceError:
        other = rival.event
        return _RaceError(
            access,
            "race",
            f"it {'writes' if writes else 'reads'} {name(span)}, and nothing orders that with "
            f"rank {other.runner.rank} block {other.runner.block} step {self.report.step(other)}{when}. "
            "Add a wait, or let the threads meet.",
        )


class _Signals:
    """What each wait learns. The k-th wait takes the k-th signal, if one block gives them all."""

    def __init__(self, cells: Cells, order: list[Event]) -> None:
        self.spare = initial_counts(cells.program)
        self.queues: dict[Line, deque[int]] = defaultdict(deque)
        self.givers: dict[Line, list[Runner]] = defaultdict(list)
        for event in order:
            for channel in signalled(event.op):
                self.givers[outgoing(event.runner.rank, channel)].append(event.runner)
        self.shared = Counter({line: len(each) for line, each in self.givers.items() if len(set(each)) > 1})

    def groups(self, order: list[Event]) -> dict[Runner, int]:
        """A number for each block, which is equal where signals may lead from one to another."""
        number = {runner: n for n, runner in enumerate(dict.fromkeys(event.runner for event in order))}
        edges = {
            (number[event.runner], number[giver])
            for event in order
            if isinstance(event.op, Wait)
            for channel in event.op.channels
            for giver in dict.fromkeys(self.givers.get(incoming(event.runner.rank, channel), ()))
        }
        a, b = np.array([*edges], np.int64).reshape(-1, 2).T
        return dict(zip(number, components(len(number), a, b).tolist(), strict=True))

    def give(self, line: Line, known: int) -> None:
        self.queues[line].append(known)

    def take(self, line: Line) -> int:
        known = 0
        if self.spare[line]:
            self.spare[line] -= 1
        elif line not in self.shared:
            known = self.queues[line].popleft()
        else:  # signals of several blocks come in any order, so only the last wait knows of any one
            self.shared[line] -= 1
            for each in () if self.shared[line] else self.queues[line]:
                known |= each
        return known
