"""What an execution plan does, as a one-sided program: its indices resolved, and its traps named."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from synth.errors import InputError, VerificationError
from synth.targets.call import Finding
from synth.targets.mscclpp import limits
from synth.targets.mscclpp.program import BUFFERS, ChannelTypes, ExecutionPlan, Op, Range
from synth.targets.onesided.program import (
    SWITCH,
    Block,
    Buffer,
    Channel,
    Flush,
    Move,
    Program,
    Rank,
    Send,
    Signal,
    Span,
    Sync,
    Wait,
    without_collector,
)
from synth.targets.onesided.program import Op as Action
from synth.units import counted

_Item = TypeVar("_Item")
_PACKET_SUMS = ("repkt", "respkt", "recpkt", "recspkt")
_MOST_SLOTS = 8  # a proof for fewer slots than a plan has holds for it too


class OperationError(VerificationError):
    """An operation is malformed, or does something other than it seems to."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"The plan is faulty: {finding}")
        self.finding = finding


@dataclass(frozen=True, eq=False)
class Reading:
    program: Program  # one lane that holds all blocks
    window_bytes: int
    wraps: bool  # the windows of a long chunk wrap round in the reused scratch
    steps: list[list[list[int]]]  # by rank, block and step of the program: the operation's place in the file

    def step(self, rank: int, block: int, step: int) -> int:
        return self.steps[rank][block][step]


@without_collector()
def read_program(plan: ExecutionPlan) -> Reading:
    """Of a plan whose shape has been checked. A step counts a pipeline, and then the operations in it."""
    loops = {
        op.iter_context
        for gpu in plan.gpus
        for block in gpu.threadblocks
        for op in block.ops
        if op.name == "pipeline"
    }
    loop = next(iter(loops), None)
    if len(loops) > 1 or (loops and not (loop and loop.unit_size and loop.num_chunks == 1)):
        raise _unmodelled("The plan's pipelines differ, or span several chunks")
    window_bytes = loop.unit_size if loop else 0
    largest_chunk = plan.max_message_size * plan.size_ratio // plan.buffer_length
    slot_bytes = min(
        limits.slot_bytes(gpu.scratch_chunks, plan.buffer_alignment, plan.use_double_scratch_buffer)
        for gpu in plan.gpus
    )
    wraps = bool(window_bytes) and plan.reuse_resources and largest_chunk > slot_bytes
    decoders = [_Decoder(plan, rank, bool(window_bytes), wraps) for rank in range(plan.ranks)]
    ranks = tuple(decoder.rank_program() for decoder in decoders)
    credits = max(map(_credits, ranks)) * bool(window_bytes) * plan.reuse_resources
    slots = max(1, min(credits, slot_bytes // window_bytes, _MOST_SLOTS)) if wraps or credits > 1 else 0
    scratch_chunks = max(gpu.scratch_chunks for gpu in plan.gpus)
    program = Program(
        kind=plan.kind,
        root=None,
        in_place=plan.inplace,
        input_chunks=plan.gpus[0].input_chunks,
        output_chunks=plan.gpus[0].output_chunks,
        scratch_chunks=scratch_chunks,
        packet_chunks=scratch_chunks * any(decoder.packs for decoder in decoders),
        double_buffered=plan.use_double_scratch_buffer,
        pipelined=bool(window_bytes),
        slots=slots,
        ranks=ranks,
    )
    return Reading(program, window_bytes, wraps, [decoder.steps for decoder in decoders])


def _credits(rank: Rank) -> int:
    """The most signals that one channel gets before the first round."""
    given = Counter(
        each
        for block in rank.blocks
        for op in block.prologue
        if isinstance(op, Signal)
        for each in op.channels
    )
    return max((0, *given.values(), *rank.semaphores))


def _unmodelled(what: str) -> InputError:
    return InputError(f"{what}, which synth cannot check or price. Test this plan on GPUs.")


class _Decoder:
    """Follows the two levels of indices from one rank's operations to ranks and channels."""

    def __init__(self, plan: ExecutionPlan, rank: int, pipelined: bool, wraps: bool) -> None:
        self.plan, self.rank, self.gpu, self.pipelined, self.wraps = (
            plan,
            rank,
            plan.gpus[rank],
            pipelined,
            wraps,
        )
        self.ends: dict[str, list[Channel]] = defaultdict(list)
        for kind in ChannelTypes:
            earlier: Counter[int] = Counter()
            for peer in self.gpu.peers(kind):
                self.ends[kind].append(Channel(peer, earlier[peer], kind == "port"))
                earlier[peer] += 1
        self.switches = [
            (each.buffer_type, group.ranks) for each in self.gpu.channels for group in each.rank_groups
        ]
        self.barriers: dict[int | None, set[int]] = defaultdict(set)  # the blocks that meet at each
        for number, block in enumerate(self.gpu.threadblocks):
            for op in block.steps:
                if op.name == "barrier":
                    self.barriers[op.barrier_id].add(number)
        self.steps: list[list[int]] = []
        self.packs = False
        self.position: int | None = None

    def rank_program(self) -> Rank:
        if len(groups := {tuple(sorted(ranks)) for _, ranks in self.switches}) > 1:
            raise _unmodelled(f"Rank {self.rank} is in several groups of the switch")
        blocks = tuple(map(self._block, range(len(self.gpu.threadblocks))))
        counts = tuple(each.init_value for each in self.gpu.semaphores)
        return Rank(blocks, next(iter(groups), ()), counts if any(counts) else ())

    def _block(self, number: int) -> Block:
        self.number, self.position, block = number, None, self.gpu.threadblocks[number]
        self.channels: dict[str, list[Channel]] = {
            own.channel_type: [self._at(self.ends[own.channel_type], i, "channel") for i in own.channel_ids]
            for own in block.channels
            if own.channel_type != "switch"
        }
        self.switched = [
            self._at(self.switches, i, "switch channel")[0]
            for own in block.channels
            if own.channel_type == "switch"
            for i in own.channel_ids
        ]
        self.buffers = {
            own.access_channel_type: [
                self._at(self.gpu.remote_buffers, i, "remote buffer") for i in own.remote_buffer_ids
            ]
            for own in block.remote_buffer_refs
        }
        loops = [(place, place + len(op.ops)) for place, op in enumerate(block.ops) if op.name == "pipeline"]
        first, last = loops[0] if loops else (len(block.ops) if self.pipelined else -1, len(block.ops))
        parts: tuple[list[Action], ...] = [], [], []
        self.steps.append([])
        for position, op in enumerate(block.steps):
            self.position, part = position, (position > first) + (position > last)
            for action in self._actions(op) if position != first else ():
                sizes = [span.size for span in action.targets] if isinstance(action, Move | Send) else []
                if self.pipelined and sizes and (part != 1 or max(sizes) > 1):
                    raise self._unmodelled("moves data outside the pipeline, or several chunks within it")
                parts[part].append(action)
                self.steps[-1].append(position)
        return Block(*map(tuple, parts))

    def _actions(self, op: Op) -> Iterator[Action]:
        if op.tbg_info or op.name == "pipeline" or (op.name == "ppkt" and op.channel_type == "port"):
            raise self._unmodelled("uses a block group, a further pipeline, or ppkt on a port")
        match op.name:
            case "nop":
                yield Sync()
            case "signal" | "rlxsignal":
                yield Signal(self._channels(op), op.name != "signal")
            case "wait" | "rlxwait":
                yield Wait(self._channels(op), op.name != "wait")
            case "sem_release" | "sem_acquire":
                for number in op.semaphore_ids:
                    self._at(self.gpu.semaphores, number, "semaphore")
                channels = tuple(Channel(self.rank, number) for number in op.semaphore_ids)
                yield Signal(channels) if op.name == "sem_release" else Wait(channels)
            case "barrier":
                yield from self._barrier(op)
            case "put" | "pws" | "pwsf" | "ppkt" | "rppkt":
                yield from self._puts(op)
            case "flush":  # it flushes one channel for each entry of `dst_buff`
                yield Flush(self._channels(op)[: len(op.dst_buff)])
            case "get":
                for source, target in self._pairs(op, remote_source=True):
                    if source.start != target.start:
                        self._fail("the executor swaps the two indices of a get, so they must be equal")
                    yield Move((source,), (target,))
            case "copy" | "cpkt" | "upkt" | "glres" | "gstore" | "gstorepkt":
                yield self._copy(op)
            case "re" | "res" | "rre" | "rres" | "repkt" | "respkt" | "recpkt" | "recspkt":
                yield self._sum(op)
            case _:
                self._fail(f"the executor has no operation {op.name[:40]!r}")

    def _barrier(self, op: Op) -> Iterator[Action]:
        """Each member signals every other, and waits for every other."""
        members, blocks = self.barriers[op.barrier_id], len(self.gpu.threadblocks)
        if op.barrier_id is None or op.barrier_id >= limits.BARRIERS:
            self._fail(f"it needs a barrier_id below the limit of {limits.BARRIERS}")
        if op.num_threadblocks != len(members):
            self._fail(
                f"its barrier expects {counted(op.num_threadblocks or 0, 'block')}, but {len(members)} use it"
            )
        first = len(self.gpu.semaphores) + op.barrier_id * blocks * blocks
        others = sorted(members - {self.number})
        yield Sync()
        yield Signal(tuple(Channel(self.rank, first + self.number * blocks + other) for other in others))
        yield Wait(tuple(Channel(self.rank, first + other * blocks + self.number) for other in others))
        yield Sync()

    def _puts(self, op: Op) -> Iterator[Action]:
        pairs = self._pairs(op, remote_source=False)
        if op.name == "rppkt":  # it reads only its first source
            pairs = [(self._packed(pairs[0][0]), target) for _, target in pairs]
        if op.name.endswith("pkt"):
            pairs = [(source, self._packed(target)) for source, target in pairs]
        if op.channel_type == "port":
            if [each.peer for each in self._channels(op)] != [target.rank for _, target in pairs]:
                self._fail(
                    "it needs one channel for each destination, which leads to that destination's rank"
                )
            sources, targets = tuple(source for source, _ in pairs), tuple(target for _, target in pairs)
            yield Send(sources, targets, self._channels(op), op.name.startswith("pws"))
            yield from [Flush(self._channels(op))] * (op.name == "pwsf")
            return
        if op.name.startswith("pws"):
            self._fail(f"on a memory channel {op.name} sends no signal. Write put, nop, signal")
        if len({source.buffer for source, _ in pairs}) > 1:
            self._fail("on a memory channel every source is read from the first one's buffer")
        for source in dict.fromkeys(source for source, _ in pairs):
            yield Move((source,), tuple(target for each, target in pairs if each == source))

    def _copy(self, op: Op) -> Move:
        if len(op.src_buff) != 1 or len(op.dst_buff) != 1:
            self._fail(f"{op.name} takes one source and one destination, and no further")
        source = (
            self._on_switch(op.src_buff[0]) if op.name == "glres" else self._span(op, op.src_buff[0], False)
        )
        target = (
            self._on_switch(op.dst_buff[0]) if op.name[0] == "g" else self._span(op, op.dst_buff[0], False)
        )
        source = self._packed(source) if op.name in ("upkt", "gstorepkt") else source
        return Move((source,), (self._packed(target) if op.name in ("cpkt", "gstorepkt") else target,))

    def _sum(self, op: Op) -> Move:
        """The first source and destination are local and plain. The name says where the others are."""
        reads, sends = op.name.startswith("rre"), "s" in op.name
        local, destinations = 1 + op.name.startswith("rec"), op.dst_buff
        if self.wraps and op.name in ("re", "res"):
            kinds = [each.type == "s" or each.buffer_id == Buffer.SCRATCH for each in op.dst_buff] + [
                False
            ] * len(op.src_buff)
            if any((each.type == "s") != kinds[k] for k, each in enumerate(op.src_buff) if k):
                self._fail(
                    "in a pipeline on reused scratch, source k wraps round only if destination k is scratch"
                )
        if self.pipelined and op.name == "re":  # it writes to no further destination
            destinations = destinations[:1]
        if len(destinations) > local and not sends:
            self._fail(f"{op.name} takes no further destination")
        if not op.src_buff or len(destinations) < local:
            self._fail("it needs sources and destinations, all of one size")
        sources = [self._span(op, each, reads and k > 0) for k, each in enumerate(op.src_buff)]
        targets = [self._span(op, each, k >= local) for k, each in enumerate(destinations)]
        if op.name in _PACKET_SUMS:
            sources, targets[1:] = (
                [*map(self._packed, sources[1:]), sources[0]],
                map(self._packed, targets[1:]),
            )
        return Move(tuple(sources), tuple(targets))

    def _pairs(self, op: Op, remote_source: bool) -> list[tuple[Span, Span]]:
        sources = op.src_buff[:1] * len(op.dst_buff) if op.name == "rppkt" else op.src_buff
        if [each.size for each in sources] != [each.size for each in op.dst_buff]:
            self._fail("its sources and destinations differ in number or size")
        return [
            (self._span(op, source, remote_source), self._span(op, target, not remote_source))
            for source, target in zip(sources, op.dst_buff, strict=True)
        ]

    def _span(self, op: Op, chunks: Range, remote: bool) -> Span:
        if remote and chunks.buffer_id is not None and op.channel_type in ChannelTypes:
            buffer = self._at(self.buffers.get(op.channel_type, ()), chunks.buffer_id, "remote buffer")
            if op.channel_type not in buffer.access_channel_types:
                self._fail(f"its remote buffer is not open to {op.channel_type} channels")
            if op.channel_type != "memory" and op.name not in ("put", "pws", "pwsf", "rppkt"):
                self._fail(f"{op.name} works on memory channels only")
            return self._within(buffer.rank, buffer.type, chunks)
        if remote or chunks.type is None or chunks.buffer_id is not None:
            self._fail("a local range needs a type, and a remote one a buffer_id and a channel_type")
        return self._within(self.rank, chunks.type, chunks)

    def _on_switch(self, chunks: Range) -> Span:
        if chunks.switch_channel_id is None or not (
            buffer := self._at(self.switched, chunks.switch_channel_id, "switch channel")
        ):
            self._fail("a range on the switch needs a switch_channel_id, and that channel a buffer_type")
        return self._within(self.rank, buffer, chunks)._replace(rank=SWITCH)

    def _within(self, rank: int, buffer: str, chunks: Range) -> Span:
        if not 0 < chunks.size <= self.plan.gpus[rank].chunks(buffer) - chunks.index:
            self._fail(
                f"{counted(chunks.size, 'chunk')} from {buffer}[{chunks.index}] of rank {rank}: out of bounds"
            )
        return Span(rank, Buffer(BUFFERS.index(buffer)), chunks.index, chunks.size)

    def _packed(self, span: Span) -> Span:
        if span.buffer < Buffer.SCRATCH:
            self._fail("packets must lie in scratch")
        if self.plan.protocol != "LL":
            self._fail("packets need the protocol LL, which doubles the scratch")
        self.packs = True
        return span._replace(buffer=Buffer.PACKETS)

    def _channels(self, op: Op) -> tuple[Channel, ...]:
        own = self.channels.get(op.channel_type, ())
        return tuple(self._at(own, i, "channel") for i in op.channel_ids)

    def _at(self, items: Sequence[_Item], index: int, what: str) -> _Item:
        if index >= len(items):
            self._fail(f"it names {what} {index}, but there are {len(items)}")
        return items[index]

    def _unmodelled(self, what: str) -> InputError:
        return _unmodelled(f"Rank {self.rank} block {self.number} step {self.position} {what}")

    def _fail(self, problem: str) -> NoReturn:
        raise OperationError(Finding("operation", f"{problem}.", self.rank, self.number, self.position))
