"""A one-sided program: for each rank, thread blocks that move data and notify each other.

It counts in chunks, which are equally long, and it does the same to every element of a chunk. So a runtime
may cut the chunks in two ways, and pad the last piece. (Even a piece that is all padding sends its
packets, which tell the peers that the call has begun.)

- **Lanes.** Any number of copies of the program run side by side. Each takes one slice of every chunk, and
  has blocks and channels of its own.
- **Rounds.** In a pipelined program, a lane works through its slice window by window. Each block runs its
  `prologue`, then its `body` once for each window (at least once, and equally often on all ranks), and then
  its `epilogue`. Any other program has one round.

The verifier's proof holds on a runtime that keeps these promises.

1. All blocks of all lanes make progress. A rank's call begins after all blocks of its last call have ended,
   and then sees what they saw. Nothing else orders the ranks, and calls may differ in size.
2. A channel's count starts at 0 and lasts from call to call.
3. `SCRATCH` and `PACKETS` lie apart, start zeroed, and are touched by nothing else. (Two programs may share
   them if neither has packets or two halves, or if both have two halves and neither collective has a root.)
4. If the program is `double_buffered`, they have two halves at fixed places, which calls use in turn.
5. A packet's flag is the number of the call: equal on all ranks, never 0, and not used before on this memory.
   It is never seen before the data that travels with it.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import msgspec

from synth.kinds import Kind

SWITCH = -1
"""As the rank of a span: that place on every member of `Rank.group`, reached through the switch."""


class Buffer(IntEnum):
    """In place, the smaller of input and output is the rank's own share of the larger."""

    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2
    PACKETS = 3
    """Data interleaved with flags, so a chunk takes twice its bytes. A write sets the call's flag, and a read
    waits for it. That orders no other memory. A cell is written once in a call, and may be read often."""


class Span(NamedTuple):
    """Neighbouring chunks. A lowered span of input or output lies within one rank's share of it."""

    rank: int
    buffer: Buffer
    start: int
    size: int


class Channel(NamedTuple):
    """One rank's end of a pair of counters. Rank a's `Channel(b, n)` is joined to rank b's `Channel(a, n)`.

    With the rank itself as `peer`, it is one counter: a semaphore between two blocks. Only one block waits
    on an end. A `port` crosses the network: a proxy carries out its requests later, in the order of issue.
    """

    peer: int
    number: int
    port: bool = False


class Move(msgspec.Struct, frozen=True, gc=False, tag="move"):
    """Every target becomes the sum of the sources, added from left to right. All spans have one size.

    With one source it is a copy: a write to peers, a read from one, packing or unpacking. With several, and
    with spans of other ranks, it is a fused read, sum and write. A source on `SWITCH` is the sum over the
    group, in the switch's own order, and stands alone; a target on `SWITCH` is written on every member,
    this rank too. A target may be the very span of a source: each element is read before it is written.
    """

    sources: tuple[Span, ...]
    targets: tuple[Span, ...]


class Sync(msgspec.Struct, frozen=True, gc=False, tag="sync"):
    """The block's threads meet. Between two of these, a block's operations are not ordered at all."""


class Signal(msgspec.Struct, frozen=True, gc=False, tag="signal"):
    """Adds one to the far end of each channel, and releases all that precedes the block's last `Sync`.

    A `relaxed` signal needs no fence: it says only that the call has begun.
    """

    channels: tuple[Channel, ...]
    relaxed: bool = False


class Wait(msgspec.Struct, frozen=True, gc=False, tag="wait"):
    """Waits for a signal on each channel, and takes it. The block has acquired it after its next `Sync`."""

    channels: tuple[Channel, ...]
    relaxed: bool = False


class Send(msgspec.Struct, frozen=True, gc=False, tag="send"):
    """Asks port k to copy local source k to remote target k and then, if it `signals`, to signal.

    The block goes on at once. A source of packets is awaited first. Requests of one block are issued in order
    if a `Sync` parts them, or if they have the same position k in their operations.
    """

    sources: tuple[Span, ...]
    targets: tuple[Span, ...]
    channels: tuple[Channel, ...]
    signals: bool = False


class Flush(msgspec.Struct, frozen=True, gc=False, tag="flush"):
    """Waits until these ports have carried out all earlier requests."""

    channels: tuple[Channel, ...]


Op = Move | Sync | Signal | Wait | Send | Flush


class Block(msgspec.Struct, frozen=True, gc=False):
    """Only the body touches data. A step is a position in `ops`."""

    prologue: tuple[Op, ...]
    body: tuple[Op, ...]
    epilogue: tuple[Op, ...]

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.prologue + self.body + self.epilogue


class Rank(msgspec.Struct, frozen=True, gc=False):
    blocks: tuple[Block, ...]  # at least one
    group: tuple[int, ...] = ()  # the members of its multicast group, ascending; empty if it is in none
    semaphores: tuple[int, ...] = ()  # their first counts, where a file gives any; a lowering never does


class Program(msgspec.Struct, frozen=True, kw_only=True):
    kind: Kind
    root: int | None = 0  # None: a file that does not say
    in_place: bool
    input_chunks: int
    output_chunks: int
    scratch_chunks: int  # on every rank, in each half and slot
    packet_chunks: int = 0
    double_buffered: bool = False
    pipelined: bool = False
    slots: int = 0
    """Round k of a pipeline uses copy k % slots of scratch, whose chunks are a window long; a runtime may
    keep more copies. With 0, its chunks have full length, and are cut into windows like input and output."""
    ranks: tuple[Rank, ...]

    @property
    def buffer_chunks(self) -> int:
        """In the larger buffer of a rank: a chunk is the nccl-tests size divided by this."""
        return max(self.input_chunks, self.output_chunks)

    @property
    def blocks(self) -> int:
        """Of one lane, on the busiest rank."""
        return max(len(rank.blocks) for rank in self.ranks)

    @property
    def split(self) -> int:
        """Chunks in one share."""
        return self.buffer_chunks // (len(self.ranks) if self.kind.shared_out else 1)

    def channel_ends(self) -> list[set[Channel]]:
        """Of each rank: those that it uses, and those whose other end a peer uses."""
        ends: list[set[Channel]] = [set() for _ in self.ranks]
        for rank, own in enumerate(self.ranks):
            ops = (op for block in own.blocks for op in block.ops)
            for channel in {each for op in ops for each in getattr(op, "channels", ())}:
                ends[rank].add(channel)
                ends[channel.peer].add(channel._replace(peer=rank))
        return ends

    def chunks(self, buffer: Buffer) -> int:
        return (self.input_chunks, self.output_chunks, self.scratch_chunks, self.packet_chunks)[buffer]

    def owners(self, rank: int, span: Span) -> tuple[int, ...]:
        """Whose memory is touched when this rank names the span."""
        return self.ranks[rank].group if span.rank == SWITCH else (span.rank,)


@contextmanager
def without_collector() -> Iterator[None]:
    """A large program is millions of small objects without cycles. Scanning them would take half the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
