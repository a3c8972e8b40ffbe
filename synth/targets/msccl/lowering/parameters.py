"""The choices that a lowering leaves open, and the limits that a call sets them.

More `slices` pay where one block is slower than the link, or stages should overlap, and more `stages` let the
runtime's own iterations do the overlapping. A `lag` of 0 lets steps fuse. A low `count` shares out a long
transfer. `parts` suit small reductions, `buffered` many operands at once, `packed` small chunks, and `paced`
many unlike trees on the same connections. `sharing` suits rings, many peers and the smallest sizes.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta

from synth.arrays import Ints
from synth.errors import LimitError
from synth.protocols import BUFFER_BYTES, Protocol
from synth.targets.call import Call
from synth.targets.msccl.limits import LIMITS, Limits
from synth.topology.model import Cluster
from synth.units import counted

_ANOTHER_PLAN = "Try another algorithm, fewer ranks, or a target without this limit, such as torch."
TAPERED_THICKNESS = 4  # the mean thickness of tapered slices
Positive = Annotated[int, Meta(ge=1)]


class Sharing(StrEnum):
    """Which connections into a rank share a block with one out of it."""

    NONE = "none"
    RELAYS = "relays"  # where one forwards what the other delivers, so that steps can fuse
    ALL = "all"


@dataclass(frozen=True)
class Parameters:
    """Every combination gives a correct program, or a `LimitError`. They differ only in speed."""

    protocol: Protocol = Protocol.SIMPLE
    slices: Annotated[int, Meta(ge=1, le=1 << 15)] = 1  # of each chunk, side by side or one behind the other
    blocks: int = 0  # per rank, dealt out in proportion to load; never fewer than the connections need
    far_lanes: Positive = 32  # the most that a stage gets on the network, where more only queue at the NIC
    stages: Positive = 1  # the steps between two ranks form up to this many groups, on separate blocks
    lag: Annotated[int, Meta(ge=0, le=64)] = 1  # rounds of slices that a step runs ahead of the next
    count: Positive = 71  # the most chunks in one step
    parts: Annotated[int, Meta(ge=1, le=64)] = 1  # a slice is summed in this many parts, by as many blocks
    sharing: Sharing = Sharing.NONE
    buffered: bool = False  # several arriving operands land in scratch and are summed in one pass
    packed: bool = False  # a transfer over the network is copied together, to travel as one message
    helpers: bool = True  # copies and sums within a rank get blocks of their own
    paced: bool = False  # messages go in the order in which they should be ready, not in that of their steps
    taper: Annotated[int, Meta(ge=0, le=7)] = 0  # slices grow until this eighth of their number, then shrink

    @property
    def thickness(self) -> Ints:
        """Of each slice, in the program's chunks. Thin ends fill and drain a pipeline sooner."""
        if not self.taper:
            return np.ones(self.slices, np.int32)
        middle = (np.arange(self.slices) + 0.5) * 8 / self.slices
        tent = np.cumsum(np.minimum(middle / self.taper, (8 - middle) / (8 - self.taper)))
        extra = np.diff(np.rint(tent / tent[-1] * (TAPERED_THICKNESS - 1) * self.slices), prepend=0)
        thickness: Ints = 1 + extra.astype(np.int32)
        return thickness


@dataclass(frozen=True)
class CallLimits:
    """The runtime's limits, narrowed by the GPU and by the call."""

    call: Call
    multiprocessors: int
    buffer_bytes: int = BUFFER_BYTES

    @staticmethod
    def on(cluster: Cluster, call: Call) -> CallLimits:
        """A plan that ends with small buffers ends with larger ones, so it holds with or without a plugin."""
        buffer_bytes = min(BUFFER_BYTES, int(cluster.constant("nccl.buffer_bytes")))
        return CallLimits(call, cluster.gpu.multiprocessors, buffer_bytes)

    @cached_property
    def runtime(self) -> Limits:
        return LIMITS[self.call.target].with_buffer(self.buffer_bytes)

    @property
    def blocks(self) -> int:
        most = min(self.runtime.resident_blocks(self.multiprocessors), self.runtime.awaited_block + 1)
        return min(most, self.call.max_blocks or most)

    @property
    def channels(self) -> int:
        return min(self.runtime.channels, self.call.max_channels or self.runtime.channels)

    def require(self, what: str, needed: float, limit: float, remedy: str = _ANOTHER_PLAN) -> None:
        self.call.require(what, needed, limit, remedy)

    def require_ranks(self, ranks: int) -> None:
        self.require("ranks", ranks, self.runtime.ranks, "Use --target schedule or --target torch.")

    def require_chunks(self, chunks: int) -> None:
        """Refuse a chunk count that the runtime cannot address, or would not select at the call's size."""
        self.require("chunks in a buffer", chunks, self.runtime.offset + 1)
        if self.call.elements % chunks:
            raise LimitError(
                f"The runtime takes a plan only if its {chunks} chunks divide the call's "
                f"{counted(self.call.elements, 'element')}. Ask for a size that they divide, or another "
                "algorithm."
            )

    def require_elements(self, needed: int, ranks: int) -> None:
        """The loader holds one element for the plan, one for each rank, and then this rank's own."""
        what = f"XML elements per GPU (the plan, {ranks} GPUs, thread blocks and steps)"
        self.require(what, 1 + ranks + needed, self.runtime.elements)

    def require_iterations(self, chunks: int, protocol: Protocol) -> None:
        iterations = -(-self.call.max_bytes // (chunks * self.runtime.payload_bytes[protocol]))
        self.require("iterations", iterations, self.runtime.iterations, "Lower --max-size, or use Simple.")

    def require_scratch(self, scratch_chunks: int, chunks: int) -> None:
        self.require("chunks in a buffer", scratch_chunks, self.runtime.offset + 1)
        needed, limit = -(-scratch_chunks * self.call.max_bytes // chunks), self.call.max_scratch_bytes
        if limit is not None and needed > limit:
            raise LimitError(
                f"The limit on scratch bytes is {limit}, and this plan needs {needed} at the top of its "
                "size range. Raise --max-scratch, or lower --max-size."
            )
