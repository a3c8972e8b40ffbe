"""What one rank was seen to call, whichever tool watched it."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from synth.kinds import Kind
from synth.units import ELEMENT_BYTES, MAX_SIZE_BYTES

SEND, RECEIVE = "send", "recv"

_NAMES = (
    "allgather", "reducescatter", "allreduce", "alltoall", "broadcast", "reduce", "gather", "scatter",
    SEND, RECEIVE,
)  # fmt: skip
_C_TYPES = {
    "float": "float32", "double": "float64", "half": "float16", "byte": "uint8", "unsignedchar": "uint8",
    "char": "int8", "signedchar": "int8", "bool": "uint8", "int": "int32", "long": "int64",
    "longint": "int64", "short": "float16", "shortint": "float16", "int16": "float16",
    "complexfloat": "float64", "complex64": "float64",
}  # fmt: skip
"""PyTorch's and C's names. A type that no plan knows stands as one of its width."""


class Signature(NamedTuple):
    collective: str  # a `Kind`, `SEND` or `RECEIVE`
    group_size: int  # 0 if the trace does not say; then `size_bytes` of an allgather is one rank's share
    members: tuple[int, ...] | None  # global ranks; of a send or receive, its two ends if they are known
    size_bytes: int
    dtype: str


@dataclass(eq=False)
class Trace:
    rank: int | None = None
    world_size: int | None = None
    steps: int | None = None
    counts: Counter[Signature] = field(default_factory=Counter)  # over the whole trace
    times_us: dict[Signature, list[float]] = field(default_factory=lambda: defaultdict(list))
    overlap: float | None = None  # the share of the communication's time in which the GPU also computed
    notes: list[str] = field(default_factory=list)


def collective_named(name: str) -> str | None:
    """Of a name such as `nccl:_all_gather_base`. None for a barrier, a wait and the like."""
    plain = name.rpartition(":")[2].replace("_", "").lower()
    return next((known for known in _NAMES if plain.startswith(known)), None)


def dtype_named(name: str) -> str:
    """A key of `ELEMENT_BYTES`."""
    plain = re.sub(r"^(c10::|torch\.)|\s", "", name.lower())
    if plain.startswith(("float8", "float4")):
        return "float8_e5m2" if "e5m2" in plain else "float8_e4m3"
    if (known := _C_TYPES.get(plain, plain)) not in ELEMENT_BYTES:
        raise ValueError(f"the data type {name[:40]!r} is unknown")
    return known


def elements(shapes: list[Any]) -> int:
    """In all the tensors of these shapes."""
    return sum(
        elements(shape) if shape and isinstance(shape[0], list) else math.prod(map(int, shape))
        for shape in shapes
    )


def signature(
    collective: str, group_size: int, members: tuple[int, ...] | None, counts: tuple[int, int], dtype: str
) -> Signature:
    """From the elements that go in and come out. A tool may give only one rank's share for both."""
    count = max(counts)
    if collective == Kind.ALLTOALL and counts[0] != counts[1]:
        collective = Kind.ALLTOALLV.value
    elif collective in (Kind.ALLGATHER, Kind.GATHER, Kind.SCATTER) and min(counts) in (0, count):
        is_share = counts[0 if collective != Kind.SCATTER else 1] == count
        count *= max(group_size, 1) if is_share else 1
    if not 0 <= count * ELEMENT_BYTES[dtype] <= MAX_SIZE_BYTES or group_size < 0:
        raise ValueError(f"a call has {count} elements and {group_size} ranks")
    return Signature(collective, group_size, members, count * ELEMENT_BYTES[dtype], dtype)


def ranks_listed(ranks: object) -> tuple[int, ...] | None:
    """From a list or its text. PyTorch lists none for the default group, and cuts long lists short."""
    return None if "..." in str(ranks) else tuple(map(int, re.findall(r"\d+", str(ranks)))) or None
