"""Cheapest spanning trees of a directed graph, for many roots at the price of one.

This is Edmonds' method as Tarjan ordered it: contract the whole graph once, then undo the contractions
for each root. networkx solves one root per call, far too slowly for a pricing step.
"""

from __future__ import annotations

import numpy as np

from synth.arrays import Floats, Ints
from synth.solve.routing.routes import NO_PARENT, Trees


def cheapest_trees(cost: Floats, roots: Ints) -> Trees:
    """`cost[src, dst]` must be finite off the diagonal: give a missing edge a prohibitive cost."""
    contraction = _Contraction(cost)
    return Trees(np.array([contraction.tree(root) for root in roots.tolist()]))


class _Contraction:
    """A forest of parts. Parts below `size` are vertices; each later part is a cycle of earlier ones."""

    def __init__(self, cost: Floats) -> None:
        self.size = size = len(cost)
        self.cycle_of: dict[int, int] = {}
        self.members: dict[int, list[int]] = {}
        self.entry: dict[int, tuple[int, int]] = {}  # each part's cheapest edge in
        reduced, edge = cost.T.copy(), np.arange(size * size).reshape(size, size).T.copy()
        np.fill_diagonal(reduced, np.inf)
        part, path = list(range(size)), [0]  # the part in each row of `reduced`; a walk along cheapest edges
        while np.isfinite(cheapest := reduced[path[-1], (tail := int(reduced[path[-1]].argmin()))]):
            self.entry[part[path[-1]]] = divmod(int(edge[path[-1], tail]), size)
            reduced[path[-1]] -= cheapest
            if tail not in path:
                path.append(tail)
                continue
            cycle, path = path[path.index(tail) :], path[: path.index(tail) + 1]
            merged = size + len(self.members)
            self.members[merged] = [part[row] for row in cycle]
            self.cycle_of.update(dict.fromkeys(self.members[merged], merged))
            part[tail] = merged
            _merge(reduced, edge, np.array(cycle))

    def tree(self, root: int) -> list[int]:
        parent = [NO_PARENT] * self.size
        entered = [(root, self.size + len(self.members) - 1 if self.members else root)]
        while entered:
            part, top = entered.pop()
            while part != top:  # every other member of a cycle that is entered keeps its own edge
                cycle = self.cycle_of[part]
                for other in self.members[cycle]:
                    if other != part:
                        src, dst = self.entry[other]
                        parent[dst] = src
                        entered.append((dst, other))
                part = cycle
        return parent


def _merge(reduced: Floats, edge: Ints, cycle: Ints) -> None:
    """Put the cheapest edges into and out of a cycle in its first row and column."""
    everyone = np.arange(len(reduced))
    for costs, edges in ((reduced, edge), (reduced.T, edge.T)):
        best = cycle[costs[cycle].argmin(axis=0)]
        costs[cycle[0]], edges[cycle[0]] = costs[best, everyone], edges[best, everyone]
        costs[cycle[1:]] = np.inf
    reduced[cycle[0], cycle[0]] = np.inf
