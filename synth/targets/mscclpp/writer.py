"""A one-sided program as an execution plan: every operation spelled out, once for each lane."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from synth.targets.mscclpp.program import (
    BUFFERS,
    Block,
    BlockBuffers,
    BlockChannels,
    BufferName,
    Channels,
    ChannelType,
    ChannelTypes,
    ExecutionPlan,
    Gpu,
    Group,
    Iterations,
    Op,
    Range,
    RemoteBuffer,
    Semaphore,
)
from synth.targets.mscclpp.rules import exposed
from synth.targets.onesided import program as onesided
from synth.targets.onesided.program import SWITCH, Buffer, Channel, Program, Span, without_collector


@dataclass(frozen=True)
class Layout:
    """How the lanes share the message and the scratch."""

    lanes: int
    window_bytes: int
    scratch_chunks: int  # of all lanes, with any padding
    first_packet: int  # the index at which packets start, behind the plain chunks
    shared: bool  # it uses the executor's own scratch: `reuse_resources`
    min_bytes: int
    max_bytes: int


@without_collector()
def execution_plan(program: Program, layout: Layout, algorithm: str) -> ExecutionPlan:
    ends = program.channel_ends()
    switched = sorted({span.buffer for _, span in exposed(program) if span.rank == SWITCH})
    name = f"{program.kind}_{len(ends)}_" + re.sub(r"\W+", "_", algorithm, flags=re.ASCII)[:40]
    plan = ExecutionPlan(
        name=name,
        collective=program.kind.value,
        protocol="LL" if program.packet_chunks else "Simple",
        inplace=program.in_place,
        reuse_resources=layout.shared,
        use_double_scratch_buffer=program.double_buffered,
        gpus=tuple(
            _Writer(program, layout, rank, sorted(own), switched).gpu() for rank, own in enumerate(ends)
        ),
    )
    ratio = plan.size_ratio
    plan = replace(
        plan, min_message_size=-(-layout.min_bytes // ratio), max_message_size=layout.max_bytes // ratio
    )
    return named(plan, name)


def named(plan: ExecutionPlan, stem: str) -> ExecutionPlan:
    """The executor caches by name, so two different plans must never have the same."""
    return replace(plan, name=f"{stem}_{hashlib.sha256(msgspec.json.encode(plan)).hexdigest()[:16]}")


def _type(channel: Channel) -> ChannelType:
    return "port" if channel.port else "memory"


class _Writer:
    """One rank. Both ends list their channels in the same order, which is what pairs them."""

    def __init__(
        self, program: Program, layout: Layout, rank: int, ends: list[Channel], switched: list[Buffer]
    ) -> None:
        self.program, self.layout, self.rank, self.switched = program, layout, rank, switched
        self.ends = {
            t: [each for each in ends if each.peer != rank and _type(each) == t] for t in ChannelTypes
        }
        self.channel_ids = {each: number for own in self.ends.values() for number, each in enumerate(own)}
        self.semaphores = sum(each.peer == rank for each in ends)
        self.share = program.split
        self.remote_ids: dict[tuple[int, BufferName, ChannelType], int] = {}
        self.lane = 0
        # The lists of the block being written, which its operations index.
        self.channels: dict[ChannelType, dict[int, int]] = {}
        self.buffers: dict[ChannelType, dict[int, int]] = {}

    def gpu(self) -> Gpu:
        program, lanes, own = self.program, self.layout.lanes, self.program.ranks[self.rank]
        blocks = tuple(
            self._block(lane, lane * len(own.blocks) + number, block)
            for lane in range(lanes)
            for number, block in enumerate(own.blocks)
        )
        channels = [
            Channels(t, tuple(each.peer for each in ends) * lanes) for t, ends in self.ends.items() if ends
        ]
        chunks = {
            "i": program.input_chunks * lanes,
            "o": program.output_chunks * lanes,
            "s": self.layout.scratch_chunks,
        }
        for buffer in self.switched if own.group else ():
            channels.append(
                Channels("switch", (), BUFFERS[buffer], (Group(chunks[BUFFERS[buffer]], own.group),))
            )
        return Gpu(
            id=self.rank,
            input_chunks=chunks["i"],
            output_chunks=chunks["o"],
            scratch_chunks=chunks["s"],
            channels=tuple(channels),
            remote_buffers=tuple(RemoteBuffer(peer, buffer, (t,)) for peer, buffer, t in self.remote_ids),
            semaphores=(Semaphore(0),) * (self.semaphores * lanes),
            threadblocks=blocks,
        )

    def _block(self, lane: int, number: int, block: onesided.Block) -> Block:
        self.lane, self.channels, self.buffers = lane, defaultdict(dict), defaultdict(dict)
        prologue, body, epilogue = (
            tuple(map(self._op, ops)) for ops in (block.prologue, block.body, block.epilogue)
        )
        if self.program.pipelined and body:
            body = (Op("pipeline", iter_context=Iterations(self.layout.window_bytes, 1), ops=body),)
        return Block(
            id=number,
            channels=tuple(BlockChannels(t, tuple(ids)) for t, ids in self.channels.items()),
            remote_buffer_refs=tuple(BlockBuffers(t, tuple(ids)) for t, ids in self.buffers.items()),
            ops=prologue + body + epilogue,
        )

    def _op(self, op: onesided.Op) -> Op:
        if isinstance(op, onesided.Sync):
            return Op("nop")
        if isinstance(op, onesided.Move):
            return self._move(op)
        signals, kind = isinstance(op, onesided.Signal), _type(op.channels[0])
        if op.channels[0].peer == self.rank:
            numbers = tuple(self.lane * self.semaphores + each.number for each in op.channels)
            return Op("sem_release" if signals else "sem_acquire", semaphore_ids=numbers)
        first = self.lane * len(self.ends[kind])
        ids = tuple(_listed(self.channels[kind], first + self.channel_ids[each]) for each in op.channels)
        if isinstance(op, onesided.Flush):  # the executor counts its channels by `dst_buff`
            return Op("flush", (), (Range(type="s", index=0, size=1),) * len(ids), kind, ids)
        if isinstance(op, onesided.Send):
            name = "rppkt" if op.sources[0].buffer is Buffer.PACKETS else "pws" if op.signals else "put"
            return Op(name, self._ranges(op.sources, kind), self._ranges(op.targets, kind), kind, ids)
        relaxed = "rlx" * (op.relaxed and kind == "memory")
        return Op(relaxed + ("signal" if signals else "wait"), channel_type=kind, channel_ids=ids)

    def _move(self, move: onesided.Move) -> Op:
        sources, targets, rank = move.sources, move.targets, self.rank
        unpacks, packs = sources[0].buffer is Buffer.PACKETS, targets[-1].buffer is Buffer.PACKETS
        reads, sends = sources[-1].rank != rank, targets[-1].rank != rank
        if targets[0].rank == SWITCH:
            name = "glres" if reads else "gstore"
            return Op(name, self._ranges(sources), self._ranges(targets), "switch")
        if len(sources) == 1 and sends:
            name, sources = "rppkt" if unpacks else "ppkt" if packs else "put", sources * len(targets)
        elif len(sources) == 1:
            name = "upkt" if unpacks else "cpkt" if packs else "copy"
        elif unpacks:  # the plain source is listed first, and added last
            keeps = len(targets) > 1 and targets[1].rank == rank
            name, sources = "re" + "c" * keeps + "s" * sends + "pkt", sources[-1:] + sources[:-1]
        else:
            name = "r" * reads + "re" + "s" * sends
            if name == "re" and self.program.slots:  # source k wraps round if destination k is scratch
                targets += sources[1:]
        return Op(name, self._ranges(sources), self._ranges(targets), "memory" if reads or sends else "none")

    def _ranges(self, spans: tuple[Span, ...], kind: ChannelType = "memory") -> tuple[Range, ...]:
        return tuple(self._range(span, kind) for span in spans)

    def _range(self, span: Span, kind: ChannelType) -> Range:
        """Each lane has one stretch of every rank's share, and one of scratch."""
        rank, buffer, start, size = span
        if buffer < Buffer.SCRATCH:
            index = (start // self.share * self.layout.lanes + self.lane) * self.share + start % self.share
        else:
            index = (
                start
                + self.lane * self.program.chunks(buffer)
                + self.layout.first_packet * (buffer is Buffer.PACKETS)
            )
        if rank == self.rank:
            return Range(type=BUFFERS[buffer], index=index, size=size)
        if rank == SWITCH:
            number = self.switched.index(buffer)
            return Range(switch_channel_id=_listed(self.channels["switch"], number), index=index, size=size)
        number = self.remote_ids.setdefault((rank, BUFFERS[buffer], kind), len(self.remote_ids))
        return Range(buffer_id=_listed(self.buffers[kind], number), index=index, size=size)


def _listed(positions: dict[int, int], number: int) -> int:
    return positions.setdefault(number, len(positions))
