"""Routes composed level by level: a pattern between the groups of each level, a tree inside each domain.

These seed the LP, and on a cluster too large to price edge by edge they are all of its columns. They read
only the cluster's levels: a *rail* here is the ranks that have the same place in their domains.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from synth.arrays import Ints, group_rows, positions_within, sort_order
from synth.solve.routing.routes import NO_PARENT, Paths, Trees
from synth.solve.templates import patterns
from synth.solve.templates.patterns import Pattern
from synth.topology.model import Cluster

Spread = Callable[[Ints, Ints, Ints], Ints]
"""The parent of a member, given the member that the chunk entered by and how many members there are."""


@dataclass(frozen=True, eq=False)
class _Tier:
    """The groups of one level as members of the next level's groups."""

    place: Ints  # of each rank: its group's position among the members
    count: Ints  # of each rank: how many members there are
    whole: Ints  # of each rank: the group of the next level
    members: Ints  # groups, sorted by the next level's
    starts: Ints  # where the members of each of the next level's groups start

    def member(self, whole: Ints, place: Ints) -> Ints:
        """Places wrap around, so that groups of unequal size still have a member for each."""
        return self.members[self.starts[whole] + place % (self.starts[whole + 1] - self.starts[whole])]


class Hierarchy:
    def __init__(self, cluster: Cluster) -> None:
        groups = [np.arange(cluster.ranks), *(level.group for level in cluster.levels[1:])]
        wholes = [*groups[1:], np.zeros(cluster.ranks, np.int64)]
        self.tiers = [_tier(group, whole) for group, whole in zip(groups, wholes, strict=True)]
        inner = self.tiers[0]
        self.domain, self.rail, self.domain_size = inner.whole, inner.place, inner.count
        self.domains = int(self.domain.max()) + 1
        self.ranks = np.arange(cluster.ranks)

    def sample_domains(self) -> list[Ints]:
        """The ranks of one domain of each size."""
        return [np.flatnonzero(self.domain == self.domain[rank]) for rank in group_rows(self.domain_size)[0]]

    def grid(self) -> Ints | None:
        """Ranks as [domain, rail], if all domains are of one size."""
        even = self.domain_size.min() == self.domain_size.max()
        return self.tiers[0].members.reshape(self.domains, -1) if even else None

    def outer_grid(self) -> Ints | None:
        """Ranks as [outermost group, domain, rail], if all groups hold equally many domains of one size."""
        if (grid := self.grid()) is None:
            return None
        group = self.tiers[-1].place[grid[:, 0]]
        counts = np.bincount(group)
        return grid[sort_order(group)].reshape(len(counts), counts[0], -1) if np.ptp(counts) == 0 else None

    def patterns(self) -> Iterator[tuple[str, Pattern]]:
        """From the fewest hops to the fewest peers."""
        widest = max(int(tier.count.max()) for tier in self.tiers[1:] or self.tiers)
        yield "direct", patterns.star
        roots = {math.ceil(widest ** (1 / stages) - 1e-9) for stages in (2, 3, 4)}
        for base in sorted({base for base in (*roots, 2) if 2 <= base < widest - 1}, reverse=True):
            yield "doubling" if base == 2 else f"radix{base}", patterns.radix(base)
        if widest > 3:
            yield "two-way-ring", patterns.two_chains
        if widest > 2:
            yield "ring", patterns.chain

    def trees(self, origins: Ints, between: Spread, inside: Spread) -> Trees:
        """Each chunk enters every group once, outermost level first, by the rank that mirrors its origin."""
        parent = np.full((len(origins), len(self.ranks)), NO_PARENT)
        for level, tier in enumerate(self.tiers):
            entry = tier.place[origins][:, None] % tier.count
            route, rank = np.nonzero((parent == NO_PARENT) & (tier.place != entry))
            spread = between if level else inside
            group = tier.member(
                tier.whole[rank], spread(tier.place[rank], entry[route, rank], tier.count[rank])
            )
            for lower in reversed(self.tiers[:level]):
                group = lower.member(group, lower.place[origins[route]])
            parent[route, rank] = group
        return Trees(parent)

    def paths(self, origins: Ints, inside: Spread) -> Iterator[tuple[str, Paths]]:
        """Each chunk crosses between domains once: directly, or on its destination's or origin's rail."""
        src, dst = self._pairs(origins)
        yield "direct", self._via(src, dst, self.rail[src], self.rail[dst], inside)
        if self.domains > 1:
            yield "shuffle-then-rail", self._via(src, dst, self.rail[dst], self.rail[dst], inside)
            yield "rail-then-shuffle", self._via(src, dst, self.rail[src], self.rail[src], inside)

    def gathered_paths(self, origins: Ints, inside: Spread) -> Paths:
        """All that one domain has for another crosses on one rail, which divides the peers by the rails."""
        src, dst = self._pairs(origins)
        rail = ((self.domain[dst] - self.domain[src]) % self.domains - 1) % int(self.domain_size.min())
        return self._via(src, dst, rail, rail, inside)

    def _pairs(self, origins: Ints) -> tuple[Ints, Ints]:
        origin, dst = np.nonzero(origins[:, None] != self.ranks)
        return origins[origin], dst

    def _via(self, src: Ints, dst: Ints, exit_rail: Ints, entry_rail: Ints, inside: Spread) -> Paths:
        stays, member = self.domain[src] == self.domain[dst], self.tiers[0].member
        leaving = np.where(stays, dst, member(self.domain[src], exit_rail))
        entering = np.where(stays, dst, member(self.domain[dst], entry_rail))
        return Paths.through(
            np.stack([*self._walk(src, leaving, inside), *self._walk(entering, dst, inside)], 1)
        )

    def _walk(self, src: Ints, dst: Ints, inside: Spread) -> list[Ints]:
        stops = [dst]
        while (stops[-1] != src).any():
            before = inside(self.rail[stops[-1]], self.rail[src], self.domain_size[src])
            stops.append(np.where(stops[-1] == src, src, self.tiers[0].member(self.domain[src], before)))
        return stops[::-1]


def rotating(pattern: Pattern) -> Spread:
    """The pattern, started at whichever member the chunk entered by."""
    return lambda member, entry, count: (pattern((member - entry) % count, count) + entry) % count


def tabulated(trees: list[Trees]) -> Spread:
    """From trees for each size of domain, one from each of its members."""
    sizes = np.array([len(each) for each in trees])
    table = np.zeros((len(sizes), sizes.max(), sizes.max()), np.int64)
    for index, each in enumerate(trees):
        table[index, : len(each), : len(each)] = each.ranks
    return lambda member, entry, count: table[np.searchsorted(sizes, count), entry, member]


def _tier(group: Ints, whole: Ints) -> _Tier:
    whole_of_group = whole[np.unique(group, return_index=True)[1]]
    members, counts = sort_order(whole_of_group), np.bincount(whole_of_group)
    place = np.empty_like(members)
    place[members] = positions_within(counts)
    return _Tier(place[group], counts[whole], whole, members, np.append(0, np.cumsum(counts)))
