"""What the operations of a plan do, with every index resolved, and an order in which they can run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, NoReturn, TypeVar

from synth.errors import InputError, VerificationError
from synth.targets.call import Finding
from synth.targets.mscclpp import limits
from synth.targets.mscclpp.program import Block, Buffer, ChannelTypes, ExecutionPlan, Gpu, Op, Range

_Item = TypeVar("_Item")

_UNMODELLED = {
    "ppkt", "rppkt", "cpkt", "upkt", "repkt", "respkt", "recpkt", "recspkt", "glres", "gstore", "gstorepkt",
    "pipeline",
}  # fmt: skip


class Do(Enum):
    SYNC = auto()  # the block's threads meet; between two of these, its actions run side by side
    MOVE = auto()  # every target becomes the sum of the sources
    SIGNAL = auto()
    WAIT = auto()
    FLUSH = auto()


class Span(NamedTuple):
    rank: int
    buffer: Buffer
    start: int
    size: int


class Line(NamedTuple):
    """A counter that signals raise and waits lower: one direction of a channel, or a semaphore."""

    type: str  # memory, port, semaphore or barrier
    src: int
    dst: int
    number: int


class Action(NamedTuple):
    do: Do
    op: int  # the position of its operation in the block
    line: Line | None = None  # of a move: the port channel that carries it out later
    thread: int = 0
    sources: tuple[Span, ...] = ()
    targets: tuple[Span, ...] = ()
    relaxed: bool = False  # it orders no memory


@dataclass(frozen=True, eq=False)
class Script:
    """The actions of one thread block."""

    rank: int
    block: int
    actions: list[Action]

    def finding(self, action: Action, check: str, message: str, warning: bool = False) -> Finding:
        return Finding(check, message, self.rank, self.block, action.op, warning)


class OperationError(VerificationError):
    """An operation is malformed, or does something other than it seems to."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"The plan is faulty: {finding}")
        self.finding = finding


def scripts_of(plan: ExecutionPlan) -> list[Script]:
    scripts = []
    for rank, gpu in enumerate(plan.gpus):
        lines, barriers = _lines(rank, gpu), _barriers(gpu)
        for number, block in enumerate(gpu.threadblocks):
            decoder = _Decoder(plan, rank, number, lines, barriers)
            actions = [action for position in range(len(block.ops)) for action in decoder.actions(position)]
            scripts.append(Script(rank, number, actions))
    return scripts


def initial_counts(plan: ExecutionPlan) -> Counter[Line | None]:
    return Counter(
        {
            Line("semaphore", rank, rank, number): semaphore.init_value
            for rank, gpu in enumerate(plan.gpus)
            for number, semaphore in enumerate(gpu.semaphores)
        }
    )


def run(
    plan: ExecutionPlan, scripts: list[Script]
) -> tuple[list[tuple[Script, Action]], dict[Script, Action]]:
    """One call: its actions in a possible order, and the waits that never end."""
    counts, order = initial_counts(plan), []
    position, ready = dict.fromkeys(scripts, 0), scripts[::-1]
    waiting: dict[Line | None, list[Script]] = defaultdict(list)
    while ready:
        script = ready.pop()
        for action in script.actions[position[script] :]:
            if action.do is Do.WAIT:
                if not counts[action.line]:
                    waiting[action.line].append(script)
                    break
                counts[action.line] -= 1
            elif action.do is Do.SIGNAL:
                counts[action.line] += 1
                ready += waiting.pop(action.line, ())
            order.append((script, action))
            position[script] += 1
    return order, {script: script.actions[at] for script, at in position.items() if at < len(script.actions)}


def _lines(rank: int, gpu: Gpu) -> dict[str, list[Line]]:
    """The outgoing direction of each of a rank's channels, by type."""
    lines: dict[str, list[Line]] = defaultdict(list)
    for channel_type in ChannelTypes:
        earlier: Counter[int] = Counter()
        for peer in gpu.peers(channel_type):
            lines[channel_type].append(Line(channel_type, rank, peer, earlier[peer]))
            earlier[peer] += 1
    return lines


def _barriers(gpu: Gpu) -> dict[int | None, set[int]]:
    """The blocks that meet at each barrier."""
    members = defaultdict(set)
    for number, block in enumerate(gpu.threadblocks):
        for op in block.ops:
            if op.name == "barrier":
                members[op.barrier_id].add(number)
    return members


class _Decoder:
    """Follows the two levels of indices from one block's operations to ranks and channels."""

    def __init__(
        self,
        plan: ExecutionPlan,
        rank: int,
        number: int,
        lines: dict[str, list[Line]],
        barriers: dict[int | None, set[int]],
    ) -> None:
        self.plan, self.rank, self.number, self.barriers = plan, rank, number, barriers
        self.gpu = gpu = plan.gpus[rank]
        self.block: Block = gpu.threadblocks[number]
        self.position: int | None = None
        self.lines: dict[str, list[Line]] = {
            own.channel_type: [self._at(lines[own.channel_type], i, "channel") for i in own.channel_ids]
            for own in self.block.channels
            if own.channel_type != "switch"
        }
        self.buffers = {
            own.access_channel_type: [
                self._at(gpu.remote_buffers, i, "remote buffer") for i in own.remote_buffer_ids
            ]
            for own in self.block.remote_buffer_refs
        }

    def actions(self, position: int) -> Iterator[Action]:
        self.position, op = position, self.block.ops[position]
        if op.name in _UNMODELLED or op.tbg_info:
            raise InputError(
                f"Rank {self.rank} block {self.number} step {position} uses packets, a switch channel, "
                "a pipeline or a block group, which synth cannot check or price. Test this plan on GPUs."
            )
        match op.name:
            case "nop":
                yield Action(Do.SYNC, position)
            case "signal" | "rlxsignal" | "wait" | "rlxwait":
                yield from self._notifications(op, position)
            case "sem_release" | "sem_acquire":
                for number in op.semaphore_ids:
                    self._at(self.gpu.semaphores, number, "semaphore")
                    line = Line("semaphore", self.rank, self.rank, number)
                    yield Action(Do.SIGNAL if op.name == "sem_release" else Do.WAIT, position, line)
            case "barrier":
                yield from self._barrier(op, position)
            case "put" | "pws" | "pwsf":
                yield from self._puts(op, position)
            case "flush":  # it flushes one channel for each entry of `dst_buff`
                for thread, line in enumerate(self._channels(op)[: len(op.dst_buff)]):
                    yield Action(Do.FLUSH, position, line, thread)
            case "get":
                yield from self._gets(op, position)
            case "copy" | "re" | "res" | "rre" | "rres":
                yield self._sum(op, position)
            case _:
                self._fail(f"the executor has no operation {op.name[:40]!r}")

    def _notifications(self, op: Op, position: int) -> Iterator[Action]:
        relaxed = op.name.startswith("rlx")
        for thread, line in enumerate(self._channels(op)):
            if op.name.endswith("signal"):
                yield Action(Do.SIGNAL, position, line, thread, relaxed=relaxed)
            else:
                yield Action(
                    Do.WAIT, position, Line(line.type, line.dst, line.src, line.number), relaxed=relaxed
                )

    def _barrier(self, op: Op, position: int) -> Iterator[Action]:
        """Each member signals every other, and waits for every other."""
        members, blocks = self.barriers[op.barrier_id], len(self.gpu.threadblocks)
        if op.barrier_id is None or op.barrier_id >= limits.BARRIERS:
            self._fail(f"it needs a barrier_id below the limit of {limits.BARRIERS}")
        if op.num_threadblocks != len(members):
            self._fail(f"its barrier expects {op.num_threadblocks} blocks, but {len(members)} use it")
        yield Action(Do.SYNC, position)
        for do in (Do.SIGNAL, Do.WAIT):
            for other in sorted(members - {self.number}):
                src, dst = (self.number, other) if do is Do.SIGNAL else (other, self.number)
                number = (op.barrier_id * blocks + src) * blocks + dst
                yield Action(do, position, Line("barrier", self.rank, self.rank, number))
        yield Action(Do.SYNC, position)

    def _puts(self, op: Op, position: int) -> Iterator[Action]:
        pairs = self._pairs(op, remote_source=False)
        if op.channel_type != "port":
            if op.name != "put":
                self._fail(f"on a memory channel {op.name} sends no signal. Write put, nop, signal")
            if len({source.buffer for source, _ in pairs}) > 1:
                self._fail("on a memory channel every source is read from the first one's buffer")
            yield from (Action(Do.MOVE, position, None, 0, (source,), (target,)) for source, target in pairs)
            return
        lines = self._channels(op)
        if [line.dst for line in lines] != [target.rank for _, target in pairs]:
            self._fail("it needs one channel for each destination, which leads to that destination's rank")
        for thread, (line, (source, target)) in enumerate(zip(lines, pairs, strict=True)):
            yield Action(Do.MOVE, position, line, thread, (source,), (target,))
            for do in {"put": (), "pws": (Do.SIGNAL,), "pwsf": (Do.SIGNAL, Do.FLUSH)}[op.name]:
                yield Action(do, position, line, thread)

    def _gets(self, op: Op, position: int) -> Iterator[Action]:
        for source, target in self._pairs(op, remote_source=True):
            if source.start != target.start:
                self._fail("the executor swaps the two indices of a get, so they must be equal")
            yield Action(Do.MOVE, position, None, 0, (source,), (target,))

    def _sum(self, op: Op, position: int) -> Action:
        """The first source and the first destination are local. The name says where the others are."""
        reads, sends = op.name.startswith("rre"), op.name.endswith("s")
        if (len(op.dst_buff) > 1 and not sends) or (len(op.src_buff) > 1 and op.name == "copy"):
            self._fail(f"{op.name} takes no further {'source' if len(op.dst_buff) == 1 else 'destination'}")
        sources = tuple(self._span(op, each, reads and i > 0) for i, each in enumerate(op.src_buff))
        targets = tuple(self._span(op, each, i > 0) for i, each in enumerate(op.dst_buff))
        if not sources or not targets or len({span.size for span in sources + targets}) > 1:
            self._fail("it needs sources and destinations, all of one size")
        return Action(Do.MOVE, position, None, 0, sources, targets)

    def _pairs(self, op: Op, remote_source: bool) -> list[tuple[Span, Span]]:
        if [each.size for each in op.src_buff] != [each.size for each in op.dst_buff]:
            self._fail("its sources and destinations differ in number or size")
        return [
            (self._span(op, source, remote_source), self._span(op, target, not remote_source))
            for source, target in zip(op.src_buff, op.dst_buff, strict=True)
        ]

    def _span(self, op: Op, chunks: Range, remote: bool) -> Span:
        if remote and chunks.buffer_id is not None and op.channel_type != "none":
            buffer = self._at(self.buffers.get(op.channel_type, ()), chunks.buffer_id, "remote buffer")
            if op.channel_type not in buffer.access_channel_types:
                self._fail(f"its remote buffer is not open to {op.channel_type} channels")
            if op.channel_type != "memory" and op.name not in ("put", "pws", "pwsf"):
                self._fail(f"{op.name} works on memory channels only")
            span = Span(buffer.rank, buffer.type, chunks.index, chunks.size)
        elif not remote and chunks.type is not None and chunks.buffer_id is None:
            span = Span(self.rank, chunks.type, chunks.index, chunks.size)
        else:
            self._fail("a local range needs a type, and a remote one a buffer_id and a channel_type")
        if not 0 < span.size <= self.plan.gpus[span.rank].chunks(span.buffer) - span.start:
            self._fail(
                f"{span.size} chunks from {span.buffer}[{span.start}] of rank {span.rank} are out of bounds"
            )
        return span

    def _channels(self, op: Op) -> list[Line]:
        return [self._at(self.lines.get(op.channel_type, ()), i, "channel") for i in op.channel_ids]

    def _at(self, items: Sequence[_Item], index: int, what: str) -> _Item:
        if index >= len(items):
            self._fail(f"it names {what} {index}, but there are {len(items)}")
        return items[index]

    def _fail(self, problem: str) -> NoReturn:
        raise OperationError(Finding("operation", f"{problem}.", self.rank, self.number, self.position))
