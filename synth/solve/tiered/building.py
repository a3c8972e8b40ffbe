"""Collects the groups, trees and spreads of a schedule by ranges."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from synth.arrays import Ints, group_rows, positions_within
from synth.collective import Collective
from synth.schedule.phased import NO_MEMBER, ROOT
from synth.schedule.ranged import RangedSchedule, Spreads
from synth.topology.model import Cluster

SolveDomain = Callable[[Ints], list[Ints]]
"""For some ranks: ways to share the load, each as [root, member] of parents."""

Ranges = tuple[Ints | int, Ints | int, Ints | int, Ints | int]
"""First and end part, first and end piece."""


@dataclass(eq=False)
class Builder:
    """Each call adds a phase. The first groups are the domains."""

    cluster: Cluster
    rank: Ints  # [domain, rail]
    solve_domain: SolveDomain
    _members: list[Ints] = field(default_factory=list)
    _sizes: list[Ints] = field(default_factory=list)
    _trees: list[Ints] = field(default_factory=list)
    _chains: dict[int, int] = field(default_factory=dict)
    _phases: list[Ints] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Through a switch, a chain loads all members alike. Other kinds of domain get the solver."""
        present, machine = self.rank >= 0, self.cluster.machine
        self._place, sizes = np.cumsum(present, axis=1) - 1, present.sum(1)
        self._groups(self.rank[present], sizes)
        self._first_tree, self._ways = self._chain(sizes), np.ones_like(sizes)
        if not self.cluster.has_nvswitch:
            host = machine.host_of_rank[self.rank.max(1)]
            first, kind = group_rows(np.where(np.isin(host, list(machine.damaged)), host, -1), *present.T)
            solved = [self.solve_domain(self.rank[domain, present[domain]]) for domain in first]
            self._first_tree = np.array([self._add_trees(np.concatenate(ways)) for ways in solved])[kind]
            self._ways = np.array([len(ways) for ways in solved])[kind]

    def within(self, domain: Ints, rail: Ints, ranges: Ranges) -> None:
        """From the domain's rank on this rail to its others. The domain's ways share the parts."""
        domain, rail, first, end, *pieces = np.broadcast_arrays(domain, rail, *ranges)
        ways, size = self._ways[domain], self._sizes[0][domain]
        row, way = np.arange(len(domain)).repeat(ways * (size > 1)), positions_within(ways * (size > 1))
        tree = self._first_tree[domain[row]] + way * size[row] + self._place[domain, rail][row]
        cuts = (first[row] + (end - first)[row] * (way + side) // ways[row] for side in (0, 1))
        self._add(domain[row], tree, (next(cuts), next(cuts), pieces[0][row], pieces[1][row]))

    def from_root(self, root: int, parts: int, pieces: int) -> None:
        """All of a message, to the root's domain. Without a switch, each neighbour passes on some parts."""
        domain, rail = np.nonzero(self.rank == root)
        members, place = self.rank[domain][self.rank[domain] >= 0], int(self._place[domain, rail][0])
        near = np.flatnonzero(self.cluster.paths(np.array(root), members).reachable & (members != root))
        if self.cluster.has_nvswitch or not len(near):
            self.within(domain, rail, (0, parts, 0, pieces))
            return
        trees = np.stack(self.solve_domain(members), 1)[near].reshape(-1, len(members))
        trees[trees == ROOT] = place
        trees[:, place] = ROOT
        cuts = np.arange(len(trees) + 1) * parts // len(trees)
        self._add(domain, self._add_trees(trees) + np.arange(len(trees)), (cuts[:-1], cuts[1:], 0, pieces))

    def around(self, members: Ints, sizes: Ints, ring: Ints, place: Ints, ranges: Ranges) -> None:
        """From a place in a ring of ranks to all the others, one after another."""
        self._add(self._groups(members, sizes) + ring, self._chain(sizes)[ring] + place, ranges)

    def between(self, src: Ints, dst: Ints, ranges: Ranges) -> None:
        first, pair = group_rows(src, dst)
        self.around(
            np.stack([src[first], dst[first]], 1).ravel(), np.full(len(first), 2), pair, 0 * pair, ranges
        )

    def schedule(self, name: str, collective: Collective, order: Ints) -> RangedSchedule:
        width = max(trees.shape[1] for trees in self._trees)
        parents = [
            np.pad(each, ((0, 0), (0, width - each.shape[1])), constant_values=NO_MEMBER)
            for each in self._trees
        ]
        starts = np.append(0, np.cumsum(np.concatenate(self._sizes)))
        spreads = Spreads(*np.concatenate(self._phases, axis=1))
        return RangedSchedule(
            name, collective, order, np.concatenate(self._members), starts, np.concatenate(parents), spreads
        )

    def _add(self, group: Ints, tree: Ints, ranges: Ranges) -> None:
        rows = np.array(np.broadcast_arrays(len(self._phases), group, tree, *ranges), np.int64)
        if (rows := rows[:, (rows[3] < rows[4]) & (rows[5] < rows[6])]).size:
            self._phases.append(rows)

    def _groups(self, members: Ints, sizes: Ints) -> int:
        """The number of the first."""
        self._members.append(members)
        self._sizes.append(sizes)
        return sum(map(len, self._sizes[:-1]))

    def _chain(self, sizes: Ints) -> Ints:
        """For each size: the chain that starts at member 0. Those that start at the others follow it."""
        distinct, which = np.unique(sizes, return_inverse=True)
        for size in sorted({*distinct.tolist()} - self._chains.keys()):
            self._chains[size] = self._add_trees(
                np.where(np.eye(size, dtype=bool), ROOT, (np.arange(size) - 1) % size)
            )
        return np.array([self._chains[size] for size in distinct.tolist()], np.int64)[which]

    def _add_trees(self, trees: Ints) -> int:
        self._trees.append(trees)
        return sum(map(len, self._trees[:-1]))
