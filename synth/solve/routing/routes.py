"""Routes: the way of each chunk from its origin, without any timing.

Every collective is solved as one that only spreads data. A chunk that every rank needs follows a tree,
and one that a single rank needs follows a path. Reductions run the same routes backwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from synth.arrays import Bools, Floats, Ints
from synth.shifts import Shifts

NO_PARENT = -1


@dataclass(frozen=True, eq=False)
class Hops:
    """One row for each edge of each route, sorted by route."""

    route: Ints
    src: Ints
    dst: Ints
    before: Ints  # the row that brings the chunk to `src`, or NO_PARENT at the origin

    @cached_property
    def depth(self) -> Ints:
        """How many hops come before each."""
        return self.accumulate(np.ones(len(self.route))).astype(np.int64) - 1

    def accumulate(self, weight: Floats) -> Floats:
        """For each hop, the sum of its weight and the weights of all hops on the way to it."""
        return sum_to_root(self.before, weight)


@dataclass(frozen=True, eq=False)
class _Rows:
    """One row of ranks for each route."""

    ranks: Ints

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, routes: Ints | Bools) -> Self:
        return type(self)(self.ranks[routes])


@dataclass(frozen=True, eq=False)
class Trees(_Rows):
    """`ranks[route, rank]` is the rank's parent in a spanning tree, or NO_PARENT at the origin."""

    @classmethod
    def join(cls, parts: Sequence[Routes]) -> Self:
        return cls(np.concatenate([part.ranks for part in parts]))

    @cached_property
    def origin(self) -> Ints:
        origin: Ints = self.ranks.argmin(axis=1)
        return origin

    @cached_property
    def hops(self) -> Hops:
        route, dst = np.nonzero(self.ranks != NO_PARENT)
        src = self.ranks[route, dst]
        row = np.full(self.ranks.shape, NO_PARENT)
        row[route, dst] = np.arange(len(route))
        return Hops(route, src, dst, row[route, src])

    def shifted(self, symmetry: Shifts, shift: Ints) -> Self:
        """Each route moved by its own shift."""
        hops, parent = self.hops, np.full(self.ranks.shape, NO_PARENT)
        by = shift[hops.route]
        parent[hops.route, symmetry.apply(by, hops.dst)] = symmetry.apply(by, hops.src)
        return type(self)(parent)

    def paths(self) -> Paths:
        """The way from each tree's origin to every other rank, by tree and then destination."""
        route, stops = self.hops.route, [self.hops.dst]
        while ((parent := self.ranks[route, stops[-1]]) != NO_PARENT).any():
            stops.append(np.where(parent == NO_PARENT, stops[-1], parent))
        return Paths.through(np.stack(stops[::-1], axis=1))


@dataclass(frozen=True, eq=False)
class Paths(_Rows):
    """`ranks[route]` lists the stops from origin to destination. The destination repeats to fill the row."""

    @classmethod
    def through(cls, stops: Ints) -> Self:
        """Paths from rows of stops, in which any stop may repeat at once."""
        place = np.cumsum(np.diff(stops, axis=1, prepend=stops[:, :1]) != 0, axis=1)
        ranks = np.repeat(stops[:, -1:], place.max(initial=1) + 1, axis=1)
        np.put_along_axis(ranks, place, stops, axis=1)
        return cls(ranks)

    @classmethod
    def join(cls, parts: Sequence[Routes]) -> Self:
        width = max(part.ranks.shape[1] for part in parts)
        padded = [part.ranks[:, np.minimum(np.arange(width), part.ranks.shape[1] - 1)] for part in parts]
        return cls(np.concatenate(padded))

    @property
    def origin(self) -> Ints:
        return self.ranks[:, 0]

    @property
    def destination(self) -> Ints:
        return self.ranks[:, -1]

    @cached_property
    def hops(self) -> Hops:
        route, place = np.nonzero(self.ranks[:, :-1] != self.ranks[:, 1:])
        before = np.where(place == 0, NO_PARENT, np.arange(len(route)) - 1)
        return Hops(route, self.ranks[route, place], self.ranks[route, place + 1], before)

    def shifted(self, symmetry: Shifts, shift: Ints) -> Self:
        """Each route moved by its own shift."""
        return type(self)(symmetry.apply(shift[:, None], self.ranks))


Routes = Trees | Paths


def sum_to_root(parent: Ints, weight: Floats) -> Floats:
    """In a forest, each vertex's weight plus those of its ancestors, by pointer doubling."""
    total, above = weight.astype(np.float64), parent.copy()
    while len(climbing := np.flatnonzero(above != NO_PARENT)):
        total[climbing] += total[above[climbing]]
        above[climbing] = above[above[climbing]]
    return total


def rerooted(parent: Ints, old_root: int, new_root: int) -> Ints:
    """A tree in which `new_root` sends to `old_root` in place of receiving."""
    parent = parent.copy()
    parent[old_root], parent[new_root] = new_root, NO_PARENT
    return parent


def for_subgroup(routes: Routes, symmetry: Shifts, subgroup: Shifts) -> Routes:
    """Routes of the representatives of `symmetry`, shifted onto those of a smaller group."""
    origins = np.sort(subgroup.representatives)
    origin, route = np.nonzero(symmetry.orbit(origins)[:, None] == symmetry.orbit(routes.origin))
    return routes[route].shifted(symmetry, symmetry.offset(origins[origin]))
