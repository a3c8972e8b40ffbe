"""Links as columns, which every part of a machine is made of."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csgraph

from synth.arrays import Bools, Floats, Ints, freeze
from synth.topology.documents import WordError, about, unknown
from synth.topology.hostlists import expand_hosts
from synth.topology.schema import MAX_LISTED_LINKS, Link
from synth.units import parse_rate, parse_time


class LinkKind(IntEnum):
    """Ordered from near to far. `name.lower()` is the spelling in files and in the names of constants."""

    NVLINK = 0
    XGMI = 1
    PCIE = 2
    NETWORK = 3


class Tier(IntEnum):
    """The smallest part of a machine that a link lies within. A listed graph may have more tiers."""

    NODE = 0
    LEAF = 1
    POD = 2
    REGION = 3
    WORLD = 4


@dataclass(frozen=True, eq=False)
class Cables:
    """One row for both directions of a link: cable c is link 2c from `a` to `b`, and link 2c + 1 back."""

    a: Ints
    b: Ints
    kind: Ints
    gbs: Floats
    count: Ints  # of the physical links that the row stands for
    latency_us: Floats  # NaN where the kind's constant holds
    tier: Ints

    def __post_init__(self) -> None:
        freeze(self)

    @staticmethod
    def of(
        a: Any, b: Any, kind: Any, gbs: Any, count: Any = 1, latency_us: Any = np.nan, tier: Any = 0
    ) -> Cables:
        """Cables from columns or scalars that broadcast against each other."""
        types = np.int64, np.int64, np.int8, np.float64, np.int64, np.float64, np.int8
        columns = np.broadcast_arrays(a, b, kind, gbs, count, latency_us, tier)
        typed: list[Any] = [
            column.astype(type_).ravel() for column, type_ in zip(columns, types, strict=True)
        ]
        return Cables(*typed)

    @staticmethod
    def join(parts: Iterable[Cables]) -> Cables:
        columns = zip(*(part.columns for part in (Cables.of([], 0, 0, 0), *parts)), strict=True)
        return Cables(*(np.concatenate(column) for column in columns))

    @property
    def columns(self) -> tuple[Any, ...]:
        return self.a, self.b, self.kind, self.gbs, self.count, self.latency_us, self.tier

    def __len__(self) -> int:
        return len(self.a)

    def __getitem__(self, rows: Ints | Bools | slice) -> Cables:
        return Cables(*(column[rows] for column in self.columns))

    def scaled(self, share: Floats) -> Cables:
        return replace(self, gbs=self.gbs * share)

    @cached_property
    def tail(self) -> Ints:
        return np.stack([self.a, self.b], axis=1).ravel()

    @cached_property
    def head(self) -> Ints:
        return np.stack([self.b, self.a], axis=1).ravel()

    def between(self, tail: Ints, head: Ints) -> Ints:
        """The link from each tail to its head, or -1. Of parallel ones, the live one of the nearest kind."""
        keys, links = self._index
        wanted = np.asarray(tail, np.int64) << 32 | head
        found = np.searchsorted(keys, wanted)
        return np.where(keys[found] == wanted, links[found], -1)

    @cached_property
    def _index(self) -> tuple[Ints, Ints]:
        keys = self.tail << 32 | self.head
        order = np.lexsort((self.kind.repeat(2), self.gbs.repeat(2) == 0, keys))
        return np.append(keys[order], 1 << 62), np.append(order, -1)


def listed(links: Sequence[Link], vertex_of: Mapping[str, int], gpus: int = 0) -> Cables:
    """The links of a file, with parallel ones of a kind merged. The first `gpus` vertices are GPUs."""
    rows: dict[tuple[int, int, int], tuple[float, int, float]] = {}
    total = 0
    for link in links:
        with about(link.bandwidth):
            gbs = parse_rate(link.bandwidth)
        with about(link.latency):
            latency_us = math.nan if link.latency is None else parse_time(link.latency)
        ours, theirs = (_vertices(end, vertex_of) for end in link.between)
        total += len(ours) * len(theirs) // (2 if ours == theirs else 1)
        if total > MAX_LISTED_LINKS:
            raise WordError(f"The links are past the limit of {MAX_LISTED_LINKS:,}. Use a generated fabric.")
        pairs = sorted({(min(a, b), max(a, b)) for a in ours for b in theirs if a != b})
        if not pairs:
            raise WordError(f"A link joins {link.between[0]!r} to itself. Name two parts.", link.between[0])
        for a, b in pairs:
            kind = LinkKind[(link.kind or ("nvlink" if b < gpus else "network")).upper()]
            before_gbs, count, before_us = rows.get((a, b, kind), (0, 0, math.nan))
            slowest_us = latency_us if math.isnan(before_us) else max(before_us, latency_us)
            rows[a, b, kind] = before_gbs + gbs * link.count, count + link.count, slowest_us
    return Cables.of(*np.array([(*key, *row) for key, row in rows.items()]).reshape(-1, 6).T)


def _vertices(end: str, vertex_of: Mapping[str, int]) -> list[int]:
    with about(end):
        names = [end] if end in vertex_of else expand_hosts(end, "A link")
    if stray := [name for name in names or [end] if name not in vertex_of]:
        raise WordError(str(unknown("end of a link", stray[0], vertex_of)), end)
    return sorted({vertex_of[name] for name in names})


def named(name: str, cables: Cables, vertex_of: Mapping[str, int]) -> Bools | None:
    """The cables of a part, or those between two parts that are written `a-b`. None if it names neither."""
    if name in vertex_of:
        touching: Bools = (cables.a == vertex_of[name]) | (cables.b == vertex_of[name])
        return touching
    for cut in (i for i, letter in enumerate(name[:1000]) if letter == "-"):
        if name[:cut] in vertex_of and name[cut + 1 :] in vertex_of:
            a, b = sorted((vertex_of[name[:cut]], vertex_of[name[cut + 1 :]]))
            joining: Bools = (np.minimum(cables.a, cables.b) == a) & (np.maximum(cables.a, cables.b) == b)
            if joining.any():
                return joining
    return None


def with_tiers(cables: Cables, relays: Bools) -> Cables:
    """Gives each listed network link its tier, from how far its ends are from the GPUs and NICs."""
    far = cables.kind == LinkKind.NETWORK
    if not far.any():
        return cables
    ground = ~relays
    ground[cables.a[~far]] = ground[cables.b[~far]] = True
    graph = _adjacency(len(relays), cables.a[far], cables.b[far])
    height = csgraph.dijkstra(graph, directed=False, indices=np.flatnonzero(ground), min_only=True)
    low, high = np.sort(np.minimum([height[cables.a], height[cables.b]], 100), axis=0)
    return replace(cables, tier=np.where(far, high + (low == high), 0).astype(np.int8))


def components(vertices: int, a: Ints, b: Ints) -> Ints:
    """Of each vertex: which connected part it is in. Parts are numbered by their first vertex."""
    part: Ints = csgraph.connected_components(_adjacency(vertices, a, b), directed=False)[1]
    return part.astype(np.int64)


def _adjacency(vertices: int, a: Ints, b: Ints) -> Any:
    ends = a.astype(np.int32), b.astype(np.int32)
    return coo_array((np.ones(len(a), bool), ends), shape=(vertices, vertices)).tocsr()
