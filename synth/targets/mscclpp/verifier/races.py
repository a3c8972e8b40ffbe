"""Races, over two calls in a row with no barrier between the ranks.

What is known to have happened is a set of bits. The lowest say which ranks have started the call. Each
further bit is a block's work between two `nop`s, or one write by a port's proxy. Those are numbered
within groups of blocks that signal each other, which keeps the sets short. Signals balance, so a later
call learns of an earlier one only from a rank that ended the one and started the other.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from synth.targets.call import Finding
from synth.targets.mscclpp.actions import Action, Do, Line, Script, Span, initial_counts
from synth.targets.mscclpp.program import ExecutionPlan
from synth.targets.mscclpp.verifier.data import Cells


@dataclass(eq=False)
class _Block:
    """What one block knows."""

    script: Script
    group: int
    known: int  # to all its threads
    pending: int = 0  # to some of them, and to all after the next `nop`
    bit: int | None = None  # of its work since the last `nop`
    queued: dict[Line | None, int] = field(default_factory=dict)  # what each port does before anything new
    fresh: dict[tuple[Line | None, int], int] = field(default_factory=dict)  # the same, for one thread

    def before(self, action: Action) -> int:
        """What precedes an action. A port works through its requests in order."""
        if not action.line or action.line.type != "port":
            return self.known
        return self.known | self.queued.get(action.line, 0) | self.fresh.get((action.line, action.thread), 0)

    def sync(self) -> None:
        self.known, self.pending, self.bit = self.known | self.pending, 0, None
        while self.fresh:
            (line, _), requests = self.fresh.popitem()
            self.queued[line] = self.queued.get(line, 0) | requests


@dataclass(frozen=True, eq=False, slots=True)
class _Access:
    call: int
    bit: int
    block: _Block
    action: Action


class _Race(NamedTuple):
    access: _Access
    problem: str


def check_races(
    plan: ExecutionPlan, cells: Cells, scripts: list[Script], order: list[tuple[Script, Action]]
) -> list[Finding]:
    """The first race that is found."""
    watcher = _Watcher(plan, cells, scripts)
    if race := watcher.call(0, order) or watcher.call(1, order):
        return [race.access.block.script.finding(race.access.action, "race", race.problem)]
    return []


class _Watcher:
    """Remembers each cell's last write, and the reads since."""

    def __init__(self, plan: ExecutionPlan, cells: Cells, scripts: list[Script]) -> None:
        self.plan, self.cells, self.scripts = plan, cells, scripts
        self.signallers: dict[Line | None, list[Script]] = defaultdict(list)
        for script in scripts:
            for action in script.actions:
                if action.do is Do.SIGNAL:
                    self.signallers[action.line].append(script)
        self.groups = _groups(scripts, self.signallers)
        self.writer: list[_Access | None] = [None] * cells.count
        self.readers: list[tuple[_Access, ...]] = [()] * cells.count
        self.ended: dict[tuple[int, int], int] = {}  # [group, rank]: what preceded the end of the last call

    def call(self, number: int, order: list[tuple[Script, Action]]) -> _Race | None:
        blocks = {script: _Block(script, self.groups[script], 1 << script.rank) for script in self.scripts}
        ranks, bits = self.plan.ranks, Counter[int]()
        signals = _Signals(self.plan, self.signallers)
        for script, action in order:
            block = blocks[script]
            if action.do is Do.SYNC:
                block.sync()
            elif action.do is Do.SIGNAL:
                signals.give(action, block.before(action))
            elif action.do is Do.WAIT:
                block.pending |= signals.take(action)
            elif action.do is Do.FLUSH:
                block.pending |= block.before(action)
            else:
                bit, known = None if action.line else block.bit, block.before(action)
                if bit is None:
                    bit = ranks + bits[block.group]
                    bits[block.group] += 1
                    if action.line:
                        block.fresh[action.line, action.thread] = known | 1 << bit
                    else:
                        block.bit, block.pending = bit, block.pending | 1 << bit
                if race := self._touch(_Access(number, bit, block, action), known):
                    return race
        self.ended = defaultdict(int)
        for block in blocks.values():
            self.ended[block.group, block.script.rank] |= block.known | block.pending
        return self._return_buffers()

    def _touch(self, access: _Access, known: int) -> _Race | None:
        action, writer, readers = access.action, self.writer, self.readers
        for writes, spans in ((False, action.sources), (True, action.targets)):
            for span in spans:
                if span.buffer != "s" and not known >> span.rank & 1:
                    return _Race(access, f"it may touch a buffer of rank {span.rank} before its call begins.")
                cells = self.cells.of(span)
                for rival in self._accesses(cells, reads=writes):
                    if rival is not access and not self._precedes(rival, access, known, span.rank):
                        return _Race(access, _explain(access, rival, span, writes))
                if writes:
                    writer[cells], readers[cells] = [access] * span.size, [()] * span.size
                else:
                    readers[cells] = [(*some, access) for some in readers[cells]]
        return None

    def _accesses(self, cells: slice, reads: bool) -> Iterable[_Access]:
        """The last writes of these cells and, if asked for, the reads since."""
        return dict.fromkeys(filter(None, chain(self.writer[cells], *(self.readers[cells] if reads else ()))))

    def _precedes(self, rival: _Access, access: _Access, known: int, owner: int) -> bool:
        if rival.call == access.call:
            return rival.block.group == access.block.group and bool(known >> rival.bit & 1)
        return any(
            known >> rank & 1 and self.ended[rival.block.group, rank] >> rival.bit & 1
            for ranks in ((owner, access.block.script.rank), range(self.plan.ranks))  # the likely ones first
            for rank in ranks
        )

    def _return_buffers(self) -> _Race | None:
        """When its kernel ends, a rank's input and output are the caller's again."""
        for rank in range(self.plan.ranks):
            for cells in (self.cells.whole(rank, "i"), self.cells.whole(rank, "o")):
                for access in self._accesses(cells, reads=True):
                    if not self.ended[access.block.group, rank] >> access.bit & 1:
                        return _Race(access, f"it may touch a buffer of rank {rank} after its call ends.")
                size = cells.stop - cells.start
                self.writer[cells], self.readers[cells] = [None] * size, [()] * size
        return None


def _explain(access: _Access, rival: _Access, span: Span, writes: bool) -> str:
    other, when = rival.block.script, " in the call before" * (rival.call < access.call)
    return (
        f"it {'writes' if writes else 'reads'} {span.buffer}[{span.start}:{span.start + span.size}] "
        f"of rank {span.rank}, and nothing orders that with rank {other.rank} block {other.block} "
        f"step {rival.action.op}{when}. Add a wait or a nop."
    )


class _Signals:
    """What each wait learns. The k-th wait takes the k-th signal, if one block gives them all."""

    def __init__(self, plan: ExecutionPlan, signallers: dict[Line | None, list[Script]]) -> None:
        self.spare = initial_counts(plan)
        self.queues: dict[Line | None, deque[int]] = defaultdict(deque)
        self.shared = {line: len(scripts) for line, scripts in signallers.items() if len(set(scripts)) > 1}
        self.starts = (1 << plan.ranks) - 1

    def give(self, action: Action, known: int) -> None:
        self.queues[action.line].append(known & self.starts if action.relaxed else known)

    def take(self, action: Action) -> int:
        line, known = action.line, 0
        if self.spare[line]:
            self.spare[line] -= 1
        elif line not in self.shared:
            known = self.queues[line].popleft()
        else:  # signals of several blocks come in any order, so only the last wait knows of any one
            self.shared[line] -= 1
            for each in () if self.shared[line] else self.queues[line]:
                known |= each
        return known & self.starts if action.relaxed else known


def _groups(scripts: list[Script], signallers: dict[Line | None, list[Script]]) -> dict[Script, int]:
    """A number for each block, which is equal where signals may lead from one to another."""
    from scipy.sparse import coo_array, csgraph

    number = {script: i for i, script in enumerate(scripts)}
    edges = {
        (number[script], number[other])
        for script in scripts
        for action in script.actions
        if action.do is Do.WAIT
        for other in signallers[action.line]
    }
    graph = coo_array(
        ([1] * (len(edges) + 1), tuple(zip((0, 0), *edges, strict=True))), shape=(len(scripts),) * 2
    )
    return dict(zip(scripts, csgraph.connected_components(graph, directed=False)[1].tolist(), strict=True))
