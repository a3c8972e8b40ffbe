"""What each MSCCL runtime loads, selects and runs, as data. Free of numpy, for quick lookups."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from synth.kinds import Kind
from synth.protocols import Protocol, transfer_bytes

# Under Simple a group of fused `re` adds dst last, so a sum's bits depend on two things that no step shows.
GROUP_ENDS_AT = 16
"""The loader ends a group at this `re` of each block, wherever in the group that is."""
SHORT_PASS_BYTES = 544 * 8
"""A pass over fewer elements than a block has threads adds dst first. This is that, for the widest type."""


@dataclass(frozen=True)
class Limits:
    """One runtime, built and started with its defaults. Every number is the largest that works."""

    target: str
    collectives: Mapping[Kind, str]  # those that it loads, and their spelling in `coll`
    ops: frozenset[str]  # step types
    payload_bytes: Mapping[Protocol, int]  # of one transfer, and so of a chunk in one iteration
    blocks: int  # per rank; see `resident_blocks`
    uncalled: tuple[Kind, ...] = ()  # collectives that it loads but has no call for
    steps: int = 64  # per block, `nop` included
    awaited_block: int = 127
    clustered_blocks: int | None = None  # a grid that divides by 4 is launched in clusters, of which few fit
    channels: int = 32
    peers_per_channel: int = 32  # per rank and direction
    count: int = 71
    offset: int = 32767
    elements: int = 4095  # per rank: 1 + ranks + its blocks + its steps
    ranks: int = 1024
    iterations: int = 65536
    fused_reductions: int = 15
    loaded_plans: int = 1024
    ll_send_signals_early: bool = False  # under LL, the flag of an `s` does not prove that it read its source
    legacy: bool = False  # one placement per plan, and an upper size bound that is finite and exclusive

    @property
    def fuses(self) -> bool:
        """Whether one step can receive and also reduce or send."""
        return "rrcs" in self.ops

    def with_buffer(self, buffer_bytes: float) -> Limits:
        """Under another NCCL_BUFFSIZE."""
        payload_bytes = transfer_bytes("nvidia", buffer_bytes)[Protocol.SIMPLE]
        return replace(self, payload_bytes={**self.payload_bytes, Protocol.SIMPLE: payload_bytes})

    def resident_blocks(self, multiprocessors: int) -> int:
        """Any number of blocks up to this runs on such a GPU. All blocks spin, so all must be resident."""
        return min(self.blocks, multiprocessors, self.clustered_blocks or self.blocks)

    def chunks_per_transfer(self, protocol: Protocol, chunk_bytes: int) -> int:
        """A step with a larger count is cut into several transfers."""
        return min(self.count, max(1, self.payload_bytes[protocol] // max(1, chunk_bytes)))

    def divides(self, kind: Kind, ranks: int, chunks: int, size_bytes: int, element_bytes: int) -> bool:
        """Whether a call of this nccl-tests size can be cut into `nchunksperloop` = `chunks`."""
        unit = 1 if self.legacy and kind in (Kind.ALLGATHER, Kind.BROADCAST) else element_bytes
        return size_bytes > 0 and size_bytes % (unit * chunks * size_ratio(kind, ranks)) == 0


def size_ratio(kind: Kind, ranks: int) -> int:
    """The nccl-tests size over the size that the runtime bounds and cuts into `nchunksperloop` chunks."""
    return ranks if kind in (Kind.GATHER, Kind.SCATTER) else 1


_BASIC_OPS = frozenset({"s", "r", "cpy", "re", "nop"})
_COLLECTIVES: dict[Kind, str] = {kind: kind.value for kind in Kind if kind is not Kind.ALLTOALLV}
_RCCL_ONLY = (Kind.GATHER, Kind.SCATTER)

_AZURE = Limits(
    "msccl",
    _COLLECTIVES,
    _BASIC_OPS | {"rcs", "rrc", "rrs", "rrcs"},
    transfer_bytes("nvidia"),
    blocks=1024,
    uncalled=_RCCL_ONLY,
    clustered_blocks=120,
)
_RCCL = Limits(
    "rccl",
    _COLLECTIVES,
    _BASIC_OPS,
    transfer_bytes("amd"),
    blocks=64,
    awaited_block=63,
    channels=128,
    ll_send_signals_early=True,
)
_LEGACY = replace(
    _AZURE,
    target="msccl-legacy",
    collectives={kind: kind.value for kind in _COLLECTIVES if kind not in _RCCL_ONLY}
    | {Kind.REDUCESCATTER: "reduce_scatter"},
    blocks=216,
    steps=256,
    clustered_blocks=None,
    loaded_plans=4,
    legacy=True,
)

LIMITS = {limits.target: limits for limits in (_AZURE, _RCCL, _LEGACY)}
