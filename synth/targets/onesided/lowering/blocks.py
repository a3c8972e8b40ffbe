"""Tasks go to thread blocks, which run them level by level. So no cycle of waits can form.

At each of its levels a block waits, meets, works, meets and signals. It waits only for what it cannot know
already, and that includes the start of a peer's call, before it first touches that peer's memory.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TypeVar

from msgspec.structs import replace

from synth.errors import LimitError
from synth.targets.onesided.lowering.options import Abilities, Parameters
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
_OPS_PER_LEVEL = 6  # the usual waits, signals and meetings
_SYNC = Sync()


@dataclass(eq=False)
class _Block:
    rank: int
    tasks: dict[int, list[Task]] = field(default_factory=lambda: defaultdict(list))  # by level
    waits: dict[int, list[Channel]] = field(default_factory=lambda: defaultdict(list))
    signals: dict[int, list[Channel]] = field(default_factory=lambda: defaultdict(list))
    greetings: dict[int, list[Channel]] = field(default_factory=lambda: defaultdict(list))  # relaxed waits
    meets: set[int] = field(default_factory=set)  # levels that follow one of its own


def assemble(frame: Program, tasks: list[Task], abilities: Abilities, parameters: Parameters) -> Program:
    """A block's channels depend on its peers' blocks. So blocks are thinned out until all fit."""
    tasks = _with_relays(tasks, abilities.fan)
    strands = _strands(frame, tasks, parameters)
    for fill in (1, 0.75, 0.5, 0.25, 0):
        block_of = _pack(frame, tasks, strands, abilities, fill)
        program = _Wiring(frame, tasks, block_of, abilities.fan).program()
        if program.blocks > abilities.blocks:
            raise LimitError(
                f"The limit on thread blocks is {abilities.blocks} here, and this plan needs "
                f"{program.blocks}. Try another algorithm, or --target torch."
            )
        if all(
            _fits(rank, block, abilities) for rank, own in enumerate(program.ranks) for block in own.blocks
        ):
            return program
    raise LimitError(
        f"One step of this plan needs more than the limit of {abilities.ops_per_block} operations or "
        f"{abilities.channels_per_block} channels in a block. Try another algorithm, or --target torch."
    )


def _with_relays(tasks: list[Task], fan: int) -> list[Task]:
    """A port's signal reaches one block, and no block has channels to very many peers. Relays help out."""
    followers: dict[Task, list[Task]] = defaultdict(list)
    relays = []
    for task in tasks:
        task.level *= 3  # which leaves room for relays on both sides
        for other, by_packets in task.after.items():
            if not by_packets and (other.port or other.rank != task.rank):
                followers[other].append(task)
    for task, waiting in followers.items():
        if task.port:
            rank = task.targets[0].rank
            groups: list[Sequence[Task]] = [waiting] * (len(waiting) > 1 or waiting[0].rank != rank)
        else:
            groups, rank = _batches(waiting, fan) if len(waiting) > 2 * fan else [], task.rank
        for group in groups:
            relays.append(Task(rank, task.level + 1, after={task: False}))
            for follower in group:
                follower.after[relays[-1]] = follower.after.pop(task)
    for task in tasks:
        awaited = [
            other for other, by_packets in task.after.items() if not by_packets and other.rank != task.rank
        ]
        for group in _batches(awaited, fan) if len(awaited) > 2 * fan else ():
            relays.append(
                Task(task.rank, task.level - 1, after={other: task.after.pop(other) for other in group})
            )
            task.after[relays[-1]] = False
    return sorted(tasks + relays, key=lambda task: task.level)


def _strands(frame: Program, tasks: list[Task], parameters: Parameters) -> dict[Task, tuple[int, int]]:
    """A strand's tasks share a block if they fit. A rank starts with the next: none is everyone's first."""
    stages: dict[tuple[int, int, bool], list[Task]] = defaultdict(list)
    for task in tasks:
        stages[task.rank, task.level, task.port].append(task)
    work = {
        key: sum(span.size for task in own for span in task.sources + task.targets)
        for key, own in stages.items()
    }
    most, ranks, strands = max(work.values(), default=1), len(frame.ranks), {}
    for (rank, level, port), own in stages.items():
        own.sort(
            key=lambda task: max(
                ((span.rank - rank) % ranks for span in task.sources + task.targets), default=0
            )
        )
        width = parameters.spread
        if frame.pipelined:
            width = 1 if port else max(1, math.ceil(width * work[rank, level, port] / most))
        role = (2 * ((level + 2) // 3) + port) * frame.pipelined
        strands.update(
            {task: (role, (number + port * (width - 1)) % width) for number, task in enumerate(own)}
        )
    return strands


def _pack(
    frame: Program, tasks: list[Task], strands: dict[Task, tuple[int, int]], abilities: Abilities, fill: float
) -> dict[Task, _Block]:
    """Fills one block of a strand after the other, up to this share of its limits."""
    partners: dict[Task, set[object]] = defaultdict(set)
    for task in tasks:
        for other, by_packets in task.after.items():
            if other.rank != task.rank and (other.port or not by_packets or not frame.double_buffered):
                partners[task].add((other.rank, strands[other]))
                partners[other].add((task.rank, strands[task]))
    block_of = {}
    state: dict[object, tuple[_Block, int, set[object], set[object]]] = {}
    for task in sorted(strands, key=lambda task: task.level):
        strand = task.rank, strands[task]
        block, ops, channels, buffers = state.get(strand) or (_Block(task.rank), 0, set(), set())
        remote: set[object] = {span[:2] for span in task.sources + task.targets if span.rank != task.rank}
        own_ops = 1
        if task.port:
            own_ops = len(task.sources) if frame.packet_chunks else 1 + len(task.sources) // abilities.fan
        ops += own_ops + _OPS_PER_LEVEL * (task.level not in block.tasks) * (
            not frame.packet_chunks or task.port
        )
        channels, buffers = channels | partners[task], buffers | remote
        crowded = max(len(channels), len(buffers)) > fill * abilities.channels_per_block
        if block.tasks and (
            crowded or ops + _OPS_PER_LEVEL * (1 + frame.slots) > fill * abilities.ops_per_block
        ):
            block, ops, channels, buffers = (
                _Block(task.rank),
                own_ops + _OPS_PER_LEVEL,
                partners[task],
                remote,
            )
        block.tasks[task.level].append(task)
        block_of[task], state[strand] = block, (block, ops, channels, buffers)
    return block_of


def _fits(rank: int, block: Block, abilities: Abilities) -> bool:
    channels, buffers = set(), set()
    for op in block.ops:
        if isinstance(op, Move | Send):
            buffers |= {
                (isinstance(op, Send), *span[:2])
                for span in op.sources + op.targets
                if 0 <= span.rank != rank
            }
        if not isinstance(op, Move | Sync):
            channels |= {channel for channel in op.channels if channel.peer != rank}
    counts = [
        *Counter(each.port for each in channels).values(),
        *Counter(each[0] for each in buffers).values(),
    ]
    return (
        len(block.ops) <= abilities.ops_per_block and max(counts, default=0) <= abilities.channels_per_block
    )


_Line = tuple[_Block, _Block, bool]
"""The block that signals, the one that waits, and whether a port lies between them."""


class _Wiring:
    def __init__(self, frame: Program, tasks: list[Task], block_of: dict[Task, _Block], fan: int) -> None:
        self.frame, self.tasks, self.block_of, self.fan = frame, tasks, block_of, fan
        self.needs: dict[_Line, dict[int, int]] = defaultdict(dict)  # the waiter's level: the signaller's
        self.credits: dict[_Line, tuple[int, int]] = {}  # the same, for an earlier round
        self.followers: dict[Task, list[Task]] = defaultdict(list)
        self.channels: dict[tuple[_Line, bool], tuple[Channel, Channel]] = {}
        self.half_used: dict[_Line, list[tuple[Channel, Channel]]] = defaultdict(list)
        self.numbers: Counter[tuple[int, int, bool]] = Counter()
        self.blocks: list[dict[_Block, None]] = [{} for _ in frame.ranks]
        for task in tasks:
            self.blocks[task.rank][block_of[task]] = None
        for rank, own in enumerate(self.blocks):
            own.update({} if own else {_Block(rank): None})
        self._follow_dependencies()
        self._await_starts()
        self._report_ends()
        self._connect()

    def _need(
        self, signaller: _Block, signal_level: int, waiter: _Block, wait_level: int, port: bool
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

    def _partner(self, task: Task, peer: int) -> _Block:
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
        given: dict[_Block, dict[int, list[Channel]]] = defaultdict(lambda: defaultdict(list))
        taken: dict[_Block, dict[int, list[Channel]]] = defaultdict(lambda: defaultdict(list))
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
        self, block: _Block, given: dict[int, list[Channel]], taken: dict[int, list[Channel]]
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
        self, block: _Block, tasks: list[Task], signals: list[Channel]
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
            _send(some, False) for group in groups.values() for some in _batches(group, self.fan)
        ]
        ops += [_SYNC] * bool(ops and final) + [_send(some, True) for some in _batches(final, self.fan)]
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
    return [tuple(some) for _, own in sorted(kinds.items()) for some in _batches(own, fan)]


def _batches(items: Sequence[_Item], most: int) -> list[Sequence[_Item]]:
    return [items[start : start + most] for start in range(0, len(items), most)]
