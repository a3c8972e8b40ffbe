"""The signals and waits between thread blocks, and each block's operations in order.

At each of its levels a block waits, meets, works, meets and signals. It waits only for what it cannot know
already, and that includes the start of a peer's call, before it first touches that peer's memory.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TypeVar

from msgspec.structs import replace

from synth.targets.onesided.lowering.tasks import Task
from synth.targets.onesided.program import (
    Block,
    Buffer,
    Channel,
    Flush,
    Move,
    Op,
    Program,
    Send,
    Signal,
    Span,
    Sync,
    Wait,
)

_Item = TypeVar("_Item")
_START, _END = -2, 1 << 40  # the levels of prologue and epilogue
_SYNC = Sync()


@dataclass(eq=False)
class DraftBlock:
    rank: int
    tasks: dict[int, list[Task]] = field(default_factory=lambda: defaultdict(list))  # by level
    waits: dict[int, list[Channel]] = field(default_factory=lambda: defaultdict(list))
    signals: dict[int, list[Channel]] = field(default_factory=lambda: defaultdict(list))
    greetings: dict[int, list[Channel]] = field(default_factory=lambda: defaultdict(list))  # relaxed waits
    meets: set[int] = field(default_factory=set)  # levels that follow one of its own


_Line = tuple[DraftBlock, DraftBlock, bool]
"""The block that signals, the one that waits, and whether a port lies between them."""


class Signalling:
    def __init__(self, frame: Program, tasks: list[Task], block_of: dict[Task, DraftBlock], fan: int) -> None:
        self.frame, self.tasks, self.block_of, self.fan = frame, tasks, block_of, fan
        self.needs: dict[_Line, dict[int, int]] = defaultdict(dict)  # the waiter's level: the signaller's
        self.credits: dict[_Line, tuple[int, int]] = {}  # the same, for an earlier round
        self.followers: dict[Task, list[Task]] = defaultdict(list)
        self.channels: dict[tuple[_Line, bool], tuple[Channel, Channel]] = {}
        self.half_used: dict[_Line, list[tuple[Channel, Channel]]] = defaultdict(list)
        self.numbers: Counter[tuple[int, int, bool]] = Counter()
        self.blocks: list[dict[DraftBlock, None]] = [{} for _ in frame.ranks]
        for task in tasks:
            self.blocks[task.rank][block_of[task]] = None
        for rank, own in enumerate(self.blocks):
            own.update({} if own else {DraftBlock(rank): None})
        self._follow_dependencies()
        self._await_starts()
        self._report_ends()
        self._connect()

    def _need(
        self, signaller: DraftBlock, signal_level: int, waiter: DraftBlock, wait_level: int, port: bool
    ) -> None:
        levels = self.needs[signaller, waiter, port]
        levels[wait_level] = max(levels.get(wait_level, _START), signal_level)

    def _follow_dependencies(self) -> None:
        for task in self.tasks:
            block = self.block_of[task]
            for other, by_packets in task.after.items():
                self.followers[other].append(task)
                if by_packets:
                    continue
                if self.block_of[other] is block:
                    block.meets.add(task.level)
                else:
                    port = other.port and other.rank != task.rank
                    self._need(self.block_of[other], other.level, block, task.level, port)
            for other in task.overwrites:
                if self.block_of[other] is not block:
                    line = self.block_of[other], block, task.port and other.rank != task.rank
                    waits, signals = self.credits.get(line, (_END, _START))
                    self.credits[line] = min(waits, task.level), max(signals, other.level)

    def _touched(self, task: Task, unless: Buffer | None = None) -> Iterable[int]:
        """The peers that must be within their call while the task runs."""
        return dict.fromkeys(
            owner
            for span in task.sources + task.targets
            if span.rank != task.rank and span.buffer is not unless
            if span.buffer < Buffer.SCRATCH or not self.frame.double_buffered
            for owner in self.frame.owners(task.rank, span)
        )

    def _partner(self, task: Task, peer: int) -> DraftBlock:
        """A block of the peer with which the task may have a channel already."""
        related = (
            self.block_of[other] for other in (*self.followers[task], *task.after) if other.rank == peer
        )
        return next(related, next(iter(self.blocks[peer])))

    def _await_starts(self) -> None:
        """Sets of ranks are bits."""
        started: dict[Task, int] = {}
        known = {block: 1 << block.rank for own in self.blocks for block in own}
        for task in self.tasks:
            block, from_packets = self.block_of[task], 0
            for other, by_packets in task.after.items():
                if by_packets:
                    from_packets |= started[other]
                else:
                    known[block] |= started[other]
            for other in task.overwrites:
                known[block] |= 1 << other.rank
            for peer in self._touched(task):
                if not (known[block] | from_packets * (not task.port)) >> peer & 1:
                    level = _START if self.frame.pipelined else task.level
                    self._need(self._partner(task, peer), _START, block, level, task.port)
                    known[block] |= 1 << peer
            started[task] = known[block] | from_packets * (not task.port)

    def _report_ends(self) -> None:
        """A peer's call must outlast the task. It does if it waits for anything that follows the task."""
        told: dict[Task, int] = defaultdict(int)
        for task in self.tasks:
            for other in task.overwrites:
                told[other] |= 1 << task.rank
        for task in reversed(self.tasks):
            told[task] |= 1 << task.rank
            for peer in () if task.port else self._touched(task, unless=Buffer.PACKETS):
                if not told[task] >> peer & 1:
                    level = _END if self.frame.pipelined else task.level
                    self._need(self.block_of[task], level, self._partner(task, peer), _END, False)
                    told[task] |= 1 << peer
            for other, by_packets in task.after.items():
                told[other] |= 0 if by_packets else told[task]

    def _ends(self, line: _Line, for_credits: bool = False) -> tuple[Channel, Channel]:
        """The signaller's and the waiter's. Two lines that run against each other share a channel."""
        if (line, for_credits) not in self.channels:
            first, second, port = line
            if first.rank != second.rank and (spare := self.half_used[second, first, port]):
                ends = spare.pop()[::-1]
            else:
                pair = min(first.rank, second.rank), max(first.rank, second.rank), port
                ends = (
                    Channel(second.rank, self.numbers[pair], port),
                    Channel(first.rank, self.numbers[pair], port),
                )
                self.numbers[pair] += 1
                self.half_used[line].append(ends)
            self.channels[line, for_credits] = ends
        return self.channels[line, for_credits]

    def _connect(self) -> None:
        for line, levels in self.needs.items():
            (signaller, waiter, _), (out, back), seen = line, self._ends(line), _START - 1
            for level, needed in sorted(levels.items()):
                if needed > seen:
                    seen = needed
                    signaller.signals[needed].append(out)
                    (waiter.greetings if needed == _START else waiter.waits)[level].append(back)

    def program(self) -> Program:
        given: dict[DraftBlock, dict[int, list[Channel]]] = defaultdict(lambda: defaultdict(list))
        taken: dict[DraftBlock, dict[int, list[Channel]]] = defaultdict(lambda: defaultdict(list))
        for line, (wait_level, signal_level) in self.credits.items():
            out, back = self._ends(line, for_credits=True)
            given[line[0]][signal_level].append(out)
            taken[line[1]][wait_level].append(back)
        ranks = tuple(
            replace(rank, blocks=tuple(self._spell(block, given[block], taken[block]) for block in own))
            for rank, own in zip(self.frame.ranks, self.blocks, strict=True)
        )
        return replace(self.frame, ranks=ranks)

    def _spell(
        self, block: DraftBlock, given: dict[int, list[Channel]], taken: dict[int, list[Channel]]
    ) -> Block:
        """`given` and `taken` are credits: one for each slot at the start, and then one for each round."""
        frame, batches = self.frame, partial(_by_kind, block.rank, self.fan)
        prologue: list[Op] = [Signal(some, True) for some in batches(block.signals[_START])]
        prologue += [Signal(some, True) for some in batches(chain(*given.values()))] * frame.slots
        prologue += [Wait(some, True) for some in batches(block.greetings[_START])]
        prologue += [_SYNC] * bool(block.greetings[_START])
        body: list[Op] = []
        unflushed: list[Channel] = []
        for level, tasks in sorted(block.tasks.items()):
            waits = [Wait(some, True) for some in batches(block.greetings[level])]
            waits += [Wait(some) for some in batches(taken[level] + block.waits[level])]
            body += waits
            if (waits or level in block.meets) and body[-1] is not _SYNC:
                body.append(_SYNC)
            signals = block.signals[level]
            sends, used = self._sends(block, [task for task in tasks if task.port], signals)
            body += sends + [
                Move(tuple(task.sources), tuple(task.targets))
                for task in tasks
                if task.sources and not task.port
            ]
            signals = [channel for channel in signals if channel not in used] + given[level]
            unflushed += used
            if frame.slots and unflushed:  # their sources will be overwritten
                body += [_SYNC, *map(Flush, batches(unflushed))]
                unflushed = []
            if signals and (not body or body[-1] is not _SYNC):
                body.append(_SYNC)
            body += map(Signal, batches(signals))
        if frame.slots and body and not isinstance(body[0], Wait) and not isinstance(body[-1], Signal):
            body.append(_SYNC)
        flushed = [] if frame.packet_chunks and frame.double_buffered else [*dict.fromkeys(unflushed)]
        epilogue: list[Op] = [_SYNC] * bool(flushed or block.signals[_END])
        epilogue += [*map(Signal, batches(block.signals[_END])), *map(Flush, batches(flushed))]
        epilogue += map(Wait, batches(block.waits[_END]) + batches(chain(*taken.values())) * frame.slots)
        return Block(tuple(prologue), tuple(body), tuple(epilogue))

    def _sends(
        self, block: DraftBlock, tasks: list[Task], signals: list[Channel]
    ) -> tuple[list[Op], list[Channel]]:
        """The operations, and their channels. A signal travels with the last run on its channel."""
        runs: list[tuple[Span, Span, Channel]] = []
        for task in tasks:
            receiver = self.followers[task][0]
            channel = self._ends((block, self.block_of[receiver], True))[0]
            runs += [
                (source, target, channel) for source, target in zip(task.sources, task.targets, strict=True)
            ]
        last = {run[2]: run for run in runs}
        groups: dict[object, list[tuple[Span, Span, Channel]]] = defaultdict(list)
        final = [run for channel, run in last.items() if channel in signals]
        for run in runs:
            if run not in final:
                groups[run[0] if self.frame.packet_chunks else None].append(run)  # one send awaits one source
        ops: list[Op] = [
            _send(some, False) for group in groups.values() for some in in_batches(group, self.fan)
        ]
        ops += [_SYNC] * bool(ops and final) + [_send(some, True) for some in in_batches(final, self.fan)]
        return ops, list(last)


def _send(runs: Sequence[tuple[Span, Span, Channel]], signals: bool) -> Send:
    sources, targets, channels = zip(*runs, strict=True)
    return Send(sources, targets, channels, signals)


def _by_kind(rank: int, fan: int, channels: Iterable[Channel]) -> list[tuple[Channel, ...]]:
    """An operation has semaphores, or memory channels, or ports."""
    if not channels:
        return []
    kinds: dict[tuple[bool, bool], list[Channel]] = defaultdict(list)
    for channel in channels:
        kinds[channel.port, channel.peer != rank].append(channel)
    return [tuple(some) for _, own in sorted(kinds.items()) for some in in_batches(own, fan)]


def in_batches(items: Sequence[_Item], most: int) -> list[Sequence[_Item]]:
    return [items[start : start + most] for start in range(0, len(items), most)]
