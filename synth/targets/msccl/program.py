"""What an MSCCL runtime executes: thread blocks of steps, as columns."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from synth.arrays import Bools, Ints, freeze
from synth.kinds import Kind
from synth.protocols import BUFFER_BYTES, Protocol
from synth.targets.msccl.limits import LIMITS, Limits, size_ratio

NONE = -1
"""No peer, or no wait."""


class Op(IntEnum):
    """Step types, named as in the XML: send, receive, copy and reduce, alone or fused."""

    S = 0
    R = 1
    RCS = 2
    RRC = 3
    RRS = 4
    RRCS = 5
    CPY = 6
    RE = 7
    NOP = 8


def _table(*ops: Op) -> Bools:
    return np.isin(np.arange(len(Op)), ops)


# Indexed by `Op`.
SENDS = _table(Op.S, Op.RCS, Op.RRS, Op.RRCS)
RECEIVES = _table(Op.R, Op.RCS, Op.RRC, Op.RRS, Op.RRCS)
READS = _table(Op.S, Op.RRC, Op.RRS, Op.RRCS, Op.CPY, Op.RE)
WRITES = _table(Op.R, Op.RCS, Op.RRC, Op.RRCS, Op.CPY, Op.RE)
REDUCES = _table(Op.RRC, Op.RRS, Op.RRCS, Op.RE)


class Buffer(IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


@dataclass(frozen=True, eq=False)
class Blocks:
    """One row per thread block, sorted by rank. A block's id is its position among its rank's."""

    rank: Ints
    send: Ints
    recv: Ints
    channel: Ints

    def __post_init__(self) -> None:
        freeze(self)

    def __len__(self) -> int:
        return len(self.rank)

    @cached_property
    def id(self) -> Ints:
        return np.arange(len(self)) - np.searchsorted(self.rank, self.rank)

    def peers_text(self, row: int) -> str:
        """Such as `from 1 to 3`; empty for a block that works within its rank."""
        peers = (("from", self.recv[row]), ("to", self.send[row]))
        return " ".join(f"{way} {peer}" for way, peer in peers if peer != NONE)


@dataclass(frozen=True, eq=False)
class Steps:
    """One row per step, sorted by block and then in the order that the block runs them."""

    block: Ints  # a row of `Blocks`
    op: Ints
    src_buffer: Ints
    src_offset: Ints
    dst_buffer: Ints
    dst_offset: Ints
    count: Ints
    wait_block: Ints  # the id of a block of the same rank, or NONE
    wait_step: Ints
    signals: Bools

    def __post_init__(self) -> None:
        freeze(self)

    def __len__(self) -> int:
        return len(self.block)

    @cached_property
    def index(self) -> Ints:
        """Each step's position in its block."""
        return np.arange(len(self)) - np.searchsorted(self.block, self.block)


@dataclass(frozen=True, eq=False)
class Program:
    """One XML file. Sizes are nccl-tests sizes, inclusive at both ends whatever the runtime writes."""

    name: str
    target: str  # msccl, rccl or msccl-legacy
    kind: Kind
    protocol: Protocol
    ranks: int
    channels: int
    chunks: int  # `nchunksperloop`
    in_place: bool
    out_of_place: bool
    min_bytes: int
    max_bytes: int | None  # None: no upper bound
    buffer_chunks: Ints  # [rank, Buffer], as declared
    blocks: Blocks
    steps: Steps
    root: int | None = 0  # None: the file does not say
    buffer_bytes: int = BUFFER_BYTES  # NCCL_BUFFSIZE where it runs, which no file says

    @cached_property
    def limits(self) -> Limits:
        return LIMITS[self.target].with_buffer(self.buffer_bytes)

    @cached_property
    def first_block(self) -> Ints:
        """Each rank's first row of `Blocks`, and then their number."""
        return np.searchsorted(self.blocks.rank, np.arange(self.ranks + 1))

    @cached_property
    def first_step(self) -> Ints:
        """Each block's first row of `Steps`, and then their number."""
        return np.searchsorted(self.steps.block, np.arange(len(self.blocks) + 1))

    @property
    def buffer_length(self) -> int:
        """Chunks in the larger buffer of a rank: a chunk is the message size divided by this."""
        return self.chunks * size_ratio(self.kind, self.ranks)

    def refusal(self, size_bytes: int, element_bytes: int, in_place: bool) -> str | None:
        """Why the runtime would silently run its stock algorithm for this call; None if it takes the plan."""
        if size_bytes < self.min_bytes or size_bytes > (self.max_bytes or size_bytes):
            return f"{size_bytes} bytes is outside the plan's size range"
        if not self.limits.divides(self.kind, self.ranks, self.chunks, size_bytes, element_bytes):
            return f"{size_bytes} bytes does not divide into the plan's {self.chunks} chunks"
        if not (self.in_place if in_place else self.out_of_place):
            return f"the plan does not run {'in' if in_place else 'out of'} place"
        return None
