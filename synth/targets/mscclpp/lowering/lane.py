"""The operations of one lane, which carries out the whole schedule.

On each rank a lane is a single thread of control, so `nop`s are all the ordering that it needs. Where
it outgrows a block, it goes on in the next one, which a semaphore starts. A write never waits for its
receiver but for the handshake, which every block gives first of all, so no cycle of waits can form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeVar

from synth.targets.mscclpp import limits
from synth.targets.mscclpp.lowering.staging import BUFFER_SPAN, NONE, Staging
from synth.targets.mscclpp.program import (
    Block,
    BlockBuffers,
    BlockChannels,
    Buffer,
    Channels,
    ChannelType,
    ChannelTypes,
    Gpu,
    Op,
    Range,
    RemoteBuffer,
    Semaphore,
    without_collector,
)

_Item = TypeVar("_Item")
_BUFFERS: tuple[Buffer, ...] = ("i", "o", "s")
_NOP = Op("nop")
_RUNS_PER_MESSAGE = 40  # so that a full batch of messages fits a block
_FRAME_OPS = 11  # at most: six operations and a nop for the handshake, and two semaphores with a nop each

# The order of the work in a stage. Results are delivered while the stage's messages travel.
_STAGE, _SEND, _DELIVER, _RECEIVE, _SUM = range(5)


@dataclass(eq=False)
class _Message:
    """Runs that one signal announces."""

    type: ChannelType
    src: int
    dst: int
    part: int  # of a transfer with too many runs for one message
    runs: list[tuple[int, int, int]]  # destination, source, size
    blocks: dict[int, int] = field(default_factory=dict)  # by rank, once both ends are packed

    @property
    def channel(self) -> tuple[object, ...]:
        """The same for both ends, and for all messages between their two blocks."""
        return self.type, *sorted(self.blocks.items()), self.part


@dataclass(frozen=True, eq=False)
class _Task:
    """What stays within one block: local operations, or a batch of messages to send or to await."""

    ops: Sequence[Op] = ()
    sent: Sequence[_Message] = ()
    awaited: Sequence[_Message] = ()

    @property
    def most_ops(self) -> int:
        if self.sent:  # a partly filled put for each buffer, two nops, and a signal or both kinds of pws
            return sum(len(message.runs) for message in self.sent) // limits.CHANNELS_PER_OP + 6
        return len(self.ops) or 2


@without_collector()
def lane(staging: Staging, sliced: bool) -> tuple[Gpu, ...]:
    """With `sliced`, no range crosses from one rank's share of a buffer to the next."""
    work = _tasks(staging, sliced)
    packed = [
        _pack(rank, [task for _, tasks in sorted(own.items()) for task in tasks])
        for rank, own in enumerate(work)
    ]
    return tuple(_gpu(staging, rank, blocks) for rank, blocks in enumerate(packed))


def _tasks(staging: Staging, sliced: bool) -> list[dict[tuple[int, ...], list[_Task]]]:
    """Of each rank, by stage and kind of work."""
    work: list[dict[tuple[int, ...], list[_Task]]] = [
        defaultdict(list) for _ in range(staging.collective.ranks)
    ]

    def add(rank: int, when: tuple[int, ...], ops: list[Op]) -> None:
        tasks = work[rank][when]
        tasks.append(_Task(ops if tasks else [_NOP, *ops]))

    for (rank,), (dst, src), size in staging.stagings(sliced).rows():
        add(rank, (0, _STAGE), [Op("copy", (_range(src, size),), (_range(dst, size),))])
    for (stage, rank), (dst, src), size in staging.deliveries(sliced).rows():
        add(rank, (stage, _DELIVER), [Op("copy", (_range(src, size),), (_range(dst, size),))])
    for (stage, rank, step), (dst, *sources, partial), size in staging.sums(sliced).rows():
        for number, op in enumerate(_passes(dst, [src for src in sources if src != NONE], partial, size)):
            add(rank, (stage, _SUM, step, number), [op])
    for (rank, stage, kind, port), messages in _messages(staging, sliced).items():
        for batch in _batches(messages, limits.CHANNELS_PER_OP):
            work[rank][stage, kind, port].append(_Task(sent=batch) if kind == _SEND else _Task(awaited=batch))
    return work


def _passes(dst: int, sources: list[int], partial: int, size: int) -> Iterator[Op]:
    """A sum from left to right, in as many operations as its sources need."""
    while sources:
        now, rest = sources[: limits.RANGES_PER_OP], sources[limits.RANGES_PER_OP :]
        yield Op("re", tuple(_range(src, size) for src in now), (_range(partial if rest else dst, size),))
        sources = rest and [partial, *rest]


def _messages(staging: Staging, sliced: bool) -> dict[tuple[int, int, int, int], list[_Message]]:
    """By rank, stage, side and type. A rank starts with the next, so that none is everyone's first."""
    ends = defaultdict(list)
    for (stage, port, src, dst), rows in groupby(staging.sends(sliced).rows(), key=lambda row: row[0]):
        runs = [(target, source, size) for _, (target, source), size in rows]
        for part, some in enumerate(_batches(runs, _RUNS_PER_MESSAGE)):
            message = _Message(ChannelTypes[port], src, dst, part, some)
            ends[src, stage, _SEND, port].append(message)
            ends[dst, stage, _RECEIVE, port].append(message)
    for messages in ends.values():
        messages.sort(key=lambda message: (message.dst - message.src) % staging.collective.ranks)
    return ends


def _pack(rank: int, tasks: list[_Task]) -> list[list[_Task]]:
    """Fills one block after the other. Any message may turn out to need a channel of its own."""
    blocks: list[list[_Task]] = [[]]
    ops, channels = _FRAME_OPS, dict.fromkeys(ChannelTypes, 0)
    for task in tasks:
        messages = task.sent or task.awaited
        crowded = messages and channels[messages[0].type] + len(messages) > limits.CHANNELS_PER_BLOCK
        if crowded or ops + task.most_ops > limits.OPS_PER_BLOCK:
            blocks.append([])
            ops, channels = _FRAME_OPS, dict.fromkeys(ChannelTypes, 0)
        blocks[-1].append(task)
        ops += task.most_ops
        for message in messages:
            channels[message.type] += 1
            message.blocks[rank] = len(blocks) - 1
    return blocks


def _gpu(staging: Staging, rank: int, blocks: list[list[_Task]]) -> Gpu:
    messages = [message for tasks in blocks for task in tasks for message in task.sent or task.awaited]
    # Both ends list their channels in the same order, which is what pairs them.
    channels = sorted({m.channel: (m.channel, m.type, m.src + m.dst - rank) for m in messages}.values())
    peers = {t: tuple(peer for _, kind, peer in channels if kind == t) for t in ChannelTypes}
    channel_ids = {key: i for t in ChannelTypes for i, key in enumerate(c[0] for c in channels if c[1] == t)}
    buffers = sorted({(message.dst, message.type) for message in messages if message.src == rank})
    buffer_ids = {buffer: i for i, buffer in enumerate(buffers)}
    return Gpu(
        id=rank,
        input_chunks=staging.collective.input_chunks,
        output_chunks=staging.collective.output_chunks,
        scratch_chunks=staging.scratch_chunks,
        channels=tuple(Channels(t, peers[t]) for t in ChannelTypes if peers[t]),
        remote_buffers=tuple(RemoteBuffer(peer, "s", (t,)) for peer, t in buffers),
        semaphores=(Semaphore(0),) * (len(blocks) - 1),
        threadblocks=tuple(
            _Speller(tasks).block(number, number + 1 < len(blocks), channel_ids, buffer_ids)
            for number, tasks in enumerate(blocks)
        ),
    )


class _Speller:
    """Writes the operations of one block."""

    def __init__(self, tasks: list[_Task]) -> None:
        self.tasks = tasks
        self.sent = [message for task in tasks for message in task.sent]
        self.awaited = [message for task in tasks for message in task.awaited]
        self.last = {message.channel: message for message in self.sent}
        self.channels = {
            t: list(dict.fromkeys(m.channel for m in self.sent + self.awaited if m.type == t))
            for t in ChannelTypes
        }
        self.peers = {t: sorted({m.dst for m in self.sent if m.type == t}) for t in ChannelTypes}

    def block(
        self,
        number: int,
        continued: bool,
        channel_ids: dict[tuple[object, ...], int],
        buffer_ids: dict[tuple[int, ChannelType], int],
    ) -> Block:
        ops: list[Op] = []
        for op in self._ops(number, continued):
            if op is not _NOP or (ops and ops[-1] is not _NOP):
                ops.append(op)
        return Block(
            id=number,
            channels=tuple(
                BlockChannels(t, tuple(channel_ids[c] for c in own))
                for t, own in self.channels.items()
                if own
            ),
            remote_buffer_refs=tuple(
                BlockBuffers(t, tuple(buffer_ids[peer, t] for peer in own))
                for t, own in self.peers.items()
                if own
            ),
            ops=tuple(ops),
        )

    def _ops(self, number: int, continued: bool) -> Iterator[Op]:
        # The handshake: this call has begun, so the last one has read all that landed here.
        yield from self._notify("signal", self.awaited)
        if number:
            yield from (Op("sem_acquire", semaphore_ids=(number - 1,)), _NOP)
        handshake = [*self._notify("wait", self.sent), _NOP]
        for task in self.tasks:
            yield from task.ops
            if task.sent or task.awaited:
                yield from handshake
                handshake = []
            if task.sent:
                yield from self._send(task.sent)
            if task.awaited:
                yield from (*self._notify("wait", task.awaited), _NOP)
        if continued:
            yield from (_NOP, Op("sem_release", semaphore_ids=(number,)))

    def _send(self, messages: Sequence[_Message]) -> Iterator[Op]:
        port = messages[0].type == "port"
        runs = [
            (message, run) for message in messages for run in (message.runs[:-1] if port else message.runs)
        ]
        yield _NOP
        for buffer in range(len(_BUFFERS)):  # one put reads one buffer
            for batch in _batches(
                [each for each in runs if each[1][1] // BUFFER_SPAN == buffer], limits.CHANNELS_PER_OP
            ):
                yield self._put("put", batch)
        yield _NOP
        if not port:
            yield from self._notify("signal", messages)
            return
        for name, flushes in (("pws", False), ("pwsf", True)):  # no write may outlast the call
            if batch := [(m, m.runs[-1]) for m in messages if (self.last[m.channel] is m) == flushes]:
                yield self._put(name, batch)

    def _put(self, name: str, runs: list[tuple[_Message, tuple[int, int, int]]]) -> Op:
        kind = runs[0][0].type
        return Op(
            name,
            tuple(_range(source, size) for _, (_, source, size) in runs),
            tuple(
                Range(buffer_id=self.peers[kind].index(message.dst), index=target % BUFFER_SPAN, size=size)
                for message, (target, _, size) in runs
            ),
            kind,
            tuple(self.channels[kind].index(message.channel) for message, _ in runs if kind == "port"),
        )

    def _notify(self, name: str, messages: Sequence[_Message]) -> Iterator[Op]:
        for kind in ChannelTypes:
            ids = sorted({self.channels[kind].index(m.channel) for m in messages if m.type == kind})
            for batch in _batches(ids, limits.CHANNELS_PER_OP):
                yield Op(name, channel_type=kind, channel_ids=tuple(batch))


def _range(address: int, size: int) -> Range:
    return Range(type=_BUFFERS[address // BUFFER_SPAN], index=address % BUFFER_SPAN, size=size)


def _batches(items: list[_Item], most: int) -> list[list[_Item]]:
    return [items[start : start + most] for start in range(0, len(items), most)]
