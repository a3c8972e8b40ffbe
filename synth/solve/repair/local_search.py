"""Local search on whole routes: away from pairs that cannot talk, then away from the busiest links.

It repairs routes that were solved for the healthy, symmetric cluster, and it improves a rounded LP. Each
change lowers the sum of a high power of the loads, a smooth stand-in for the largest. A power, unlike an
exponential, gives the same bits on every processor.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, dijkstra

from synth.arrays import Floats, Ints, random_words
from synth.budget import Budget
from synth.errors import InfeasibleError
from synth.solve.routing.network import Edges, Network
from synth.solve.routing.routes import NO_PARENT, Paths, Routes, Trees, sum_to_root

_WARM = 0.96  # of the largest load: hops on such a resource are tried
_DETOUR = 0.02  # what a further hop or a new connection costs, against a chunk on the busiest resource
_FAR = 1.25  # times the goal
_WHOLE_RANKS = 16  # up to here a change may use any rank; beyond, only those of the domains it touches
_PATCH_RANKS = 160
_STRIDE = 1237  # a prime, so that each route and each stall turns to another domain


def detoured(network: Network, routes: Routes, goal_us: float = 1e6, budget: Budget | None = None) -> Routes:
    """Routes that use only pairs that can talk.

    `goal_us` is the load hoped for, at one byte per route. Without one, the shortest detours are taken.
    """
    hops = routes.hops
    broken = np.flatnonzero(~network.can_talk(hops.src, hops.dst))
    if not len(broken):
        return routes
    search = _Search(network, routes, goal_us)
    (budget or Budget()).spend(len(broken) * _try_work(network))
    for hop in broken[np.argsort(hops.depth[broken], kind="stable")]:
        search.reroute(int(hops.route[hop]), int(hops.src[hop]), int(hops.dst[hop]), broken=True)
    return search.routes()


def rebalanced(
    network: Network, routes: Routes, goal_us: float, budget: Budget, work: float, max_stalls: int = 0
) -> Routes:
    """Routes whose largest load is nearer to `goal_us`, after about so much `work`.

    Each time that it stalls far from the goal, the search takes longer detours, through other domains.
    """
    best, best_us, stalls, end = routes, np.inf, 0, budget.spent + work
    while True:
        search = _Search(network, routes, stalls=stalls)
        budget.spend(1 + len(routes.hops.src) / 4000)
        if search.scale_us < best_us:
            best, best_us = routes, search.scale_us
        if best_us <= goal_us or not budget.lasts(end):
            return best
        hops, changed = routes.hops, False
        for hop in search.warm_hops():
            budget.spend(_try_work(network))
            changed |= search.reroute(int(hops.route[hop]), int(hops.src[hop]), int(hops.dst[hop]))
            if search.load.max() <= goal_us or budget.spent >= end:
                break
        if changed:
            routes = search.routes()
        elif stalls == max_stalls or best_us < _FAR * goal_us:
            return best
        else:
            stalls += 1


def _try_work(network: Network) -> float:
    return 0.25 + network.resources / 20_000


@dataclass(frozen=True, eq=False)
class _Patch:
    """The edges that one change may use."""

    edges: Edges
    key: Ints  # of each edge's orbit
    loads: csr_array  # [edge, resource]
    graph: csr_array  # [src, dst], its entries in the order of the edges

    def find(self, src: Ints, dst: Ints) -> Ints:
        """The edge of each pair, or -1."""
        ranks = self.graph.shape[0]
        known, wanted = self.edges.src * ranks + self.edges.dst, src * ranks + dst
        edge = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        return np.where(known[edge] == wanted, edge, -1)

    def add(self, load: Floats, edges: Ints, sign: int) -> Floats:
        load = load.copy()
        for edge in edges[edges >= 0]:
            entries = slice(self.loads.indptr[edge], self.loads.indptr[edge + 1])
            load[self.loads.indices[entries]] += sign * self.loads.data[entries]
        return load


class _Search:
    def __init__(self, network: Network, routes: Routes, scale_us: float = 0, stalls: int = 0) -> None:
        self.network, self.start, self.stalls, hops = network, routes, stalls, routes.hops
        self.changed: dict[int, Ints] = {}
        self.connections, self.row = network.connections(hops.src, hops.dst)
        usable = self.connections.usable
        self.load = (np.bincount(self.row, minlength=len(usable)) * usable) @ self.connections.loads
        self.scale_us = max(scale_us, float(self.load.max())) or 1.0
        self.in_use = np.zeros(len(network.symmetry.representatives) * network.ranks, bool)
        self.in_use[network.key(hops.src, hops.dst)] = True
        self.detour = _DETOUR * 32 * self.connections.loads.data.max(initial=0) / self.scale_us / 4**stalls
        levels = network.cluster.levels
        local = network.ranks > _WHOLE_RANKS and len(levels) > 1 and len(levels[1].capacity_gbs) > 2
        self.domain = levels[1].group if local else None
        self.patches: dict[tuple[int, ...], _Patch] = {}

    def routes(self) -> Routes:
        start = self.start
        pool = type(start).join([start, *(type(start)(row[None]) for row in self.changed.values())])
        latest = np.arange(len(start))
        latest[list(self.changed)] = np.arange(len(start), len(pool))
        return pool[latest]

    def warm_hops(self) -> Ints:
        """Hops on the busiest resources, shuffled so that a budget of tries reaches them all."""
        warm = self.connections.loads @ (self.load >= _WARM * self.scale_us).astype(float)
        hops = np.flatnonzero(warm[self.row])
        return hops[np.argsort(random_words(len(hops)))]

    def reroute(self, route: int, src: int, dst: int, broken: bool = False) -> bool:
        """Try to take one hop out of a route. A broken hop is always taken out."""
        ranks = self.changed.get(route, self.start.ranks[route])
        if isinstance(self.start, Trees):
            if ranks[dst] != src:
                return False
            touched, change = np.array([src, dst]), self._exchange
        else:
            if not ((ranks[:-1] == src) & (ranks[1:] == dst)).any():
                return False
            touched, change = ranks, self._shortest
        if self.stalls and self.domain is not None:
            elsewhere = np.flatnonzero(~np.isin(self.domain, self.domain[touched]))
            touched = np.append(touched, np.roll(elsewhere, (route + self.stalls) * _STRIDE)[:1])
        patch = self._patch(touched)
        found = change(patch, ranks, dst)
        if found is None and broken:
            patch = self._patch(None)
            found = change(patch, ranks, dst) or self._regrow(patch, ranks)
        if found is None:
            return False
        ranks, removed, added = found
        load = patch.add(patch.add(self.load, removed, -1), added, 1)
        if not broken and self._strain(load).sum() >= self._strain(self.load).sum() * (1 - 1e-4):
            return False
        self.changed[route], self.load = ranks, load
        self.in_use[patch.key[added]] = True
        return True

    def _exchange(self, patch: _Patch, ranks: Ints, dst: int) -> tuple[Ints, Ints, Ints] | None:
        """Hang the subtree of `dst` on another rank: by `dst` itself, or by a child that then feeds it."""
        edges, parent, me = patch.edges, ranks, np.array([dst])
        removed = patch.find(parent[me], me)
        cost = self._costs(patch, patch.add(self.load, removed, -1))
        below = sum_to_root(parent, (np.arange(len(parent)) == dst).astype(float)) > 0
        entries = np.flatnonzero(~below[edges.src] & ((edges.dst == dst) | (parent[edges.dst] == dst)))
        child = edges.dst[entries]
        up, down = patch.find(child, me), patch.find(me, child)
        turning = np.where(up >= 0, cost[up] - np.where(down >= 0, cost[down], 0) + self.detour, np.inf)
        depth = sum_to_root(parent, np.ones(len(parent)))[edges.src[entries]]
        total = cost[entries] + self.detour * depth + np.where(child == dst, 0, turning)
        if not np.isfinite(total).any():
            return None
        best = int(total.argmin())
        parent = parent.copy()
        parent[dst] = child[best]
        parent[child[best]] = edges.src[entries[best]]
        added = np.array([entries[best], up[best]])
        return parent, np.append(removed, down[best]), added[added >= 0]

    def _shortest(self, patch: _Patch, ranks: Ints, dst: int) -> tuple[Ints, Ints, Ints] | None:
        """Send the chunk along the cheapest path, wherever the hop to `dst` lay on its old one."""
        stops = ranks
        removed = patch.find(stops[:-1], stops[1:])
        patch.graph.data[:] = self._costs(patch, patch.add(self.load, removed, -1)) + self.detour
        before = dijkstra(patch.graph, indices=stops[0], return_predecessors=True)[1]
        path = [int(stops[-1])]
        while before[path[-1]] >= 0:
            path.append(int(before[path[-1]]))
        stops = np.array(path[::-1])
        return (stops, removed, patch.find(stops[:-1], stops[1:])) if len(path) > 1 else None

    def _regrow(self, patch: _Patch, old: Ints) -> tuple[Ints, Ints, Ints]:
        """The last resort: any spanning tree from the same origin."""
        origin = int(old[0] if isinstance(self.start, Paths) else old.argmin())
        reached, parent = breadth_first_order(patch.graph, origin)
        if len(reached) < len(parent):
            lost = np.setdiff1d(np.arange(len(parent)), reached)[0]
            raise InfeasibleError(f"No route leads from rank {origin} to rank {lost}. Allow more pairs.")
        parent = np.maximum(parent, NO_PARENT).astype(np.int64)
        others = reached[1:].astype(np.int64)
        return parent, patch.find(old[others], others), patch.find(parent[others], others)

    def _costs(self, patch: _Patch, load: Floats) -> Floats:
        """What one more chunk on each edge would add."""
        loads = patch.loads
        before = load[loads.indices]
        added = self._strain(before + loads.data) - self._strain(before)
        cost: Floats = np.add.reduceat(added, loads.indptr[:-1]) + self.detour * ~self.in_use[patch.key]
        return cost

    def _strain(self, load: Floats) -> Floats:
        strain = load / self.scale_us
        for _ in range(5):  # the 32nd power
            strain = strain * strain
        return strain

    def _patch(self, touched: Ints | None) -> _Patch:
        network, domain = self.network, self.domain
        domains = () if touched is None or domain is None else tuple(np.unique(domain[touched]).tolist())
        if domains not in self.patches:
            ranks = np.flatnonzero(np.isin(domain, domains)) if domain is not None else np.arange(0)
            edges = network.edges_among(ranks) if 2 < len(ranks) <= _PATCH_RANKS else network.edges
            if not len(edges.src):
                edges = network.edges
            starts = np.searchsorted(edges.src, np.arange(network.ranks + 1)).astype(np.int32)
            graph = csr_array(
                (np.ones(len(edges.dst)), edges.dst.astype(np.int32), starts), (network.ranks,) * 2
            )
            loads = edges.connections.loads[edges.row]
            self.patches[domains] = _Patch(edges, network.key(edges.src, edges.dst), loads, graph)
        return self.patches[domains]
