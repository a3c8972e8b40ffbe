"""Routes for one network: warm starts, then the LP, then whole chunks for a message size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from synth.arrays import Ints
from synth.budget import Budget
from synth.errors import LimitError
from synth.solve.choice.chunks import choose, rounded
from synth.solve.ordering.steps import Routing
from synth.solve.repair.local_search import detoured, rebalanced
from synth.solve.routing.demand import Demand
from synth.solve.routing.network import Network
from synth.solve.routing.packing import Packing, pack, pricing_work
from synth.solve.routing.pool import Estimate, Pool
from synth.solve.routing.pricing import sharing_trees, shortest_routes
from synth.solve.routing.routes import Routes, Trees
from synth.solve.templates.composed import composed_trees, handed_over, inside_paths
from synth.solve.templates.hierarchy import Hierarchy

GAP = 0.008
"""The share of a routing's time that is not worth a finer split."""

_LP_WORK, _CHOICE_WORK, _LOCAL_WORK = 700, 60, 300  # the most for one of each
_MAX_EDGES = 1 << 22  # that are ever listed
_FLAT_RANKS = 64  # a hierarchy with more ranks is solved level by level only
_MAX_DEMANDS = 1100  # beyond, paths are bundled by origin
_MAX_SHARING = 1 << 22  # origins times ranks cubed, for trees that share their connections
_SHARING_PATIENCES = (1.5, 4, 8, 16, 64)  # from shallow trees to those with the fewest connections
_MAX_REBALANCED_HOPS = 1 << 16
_MAX_RESOURCES = 1 << 14  # for the local search, each of whose tries weighs them all
_PATIENCE = 8  # splits are tried until they are this many times finer than the last that gained


@dataclass(frozen=True, eq=False)
class Solution:
    """A routing in which each share has `split` chunks, with the solver's estimate of it."""

    routing: Routing
    split: int
    estimate: Estimate


@dataclass(frozen=True)
class Goal:
    share_bytes: float
    splits: tuple[int, ...]  # the chunks per share that may be tried, ascending
    max_peers: int

    def badness(self, solution: Solution) -> tuple[bool, float]:
        """A key that puts solutions within the limit on peers first, and then the quickest."""
        return solution.estimate.badness(self.max_peers)

    def is_met(self, solution: Solution, busiest_us: float) -> bool:
        """Whether a busiest resource of `busiest_us` would save too little of this solution's time."""
        return (
            solution.estimate.busiest_us - busiest_us
        ) * self.share_bytes <= GAP * solution.estimate.time_us


@dataclass(frozen=True, eq=False)
class Router:
    network: Network
    demand: Demand
    root: int | None
    cut_us: float  # a known bound, for each byte of a share
    budget: Budget
    templates: bool = True
    thoroughness: float = 1  # multiplies the work for each LP, choice and local search

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy(self.network.cluster)

    @cached_property
    def packing(self) -> Packing:
        work = self.has_lp * _LP_WORK * self.thoroughness
        return pack(self._columns[0], self.demand, self._bundled, self.cut_us, self.budget, work)

    @cached_property
    def has_lp(self) -> bool:
        """Not where a round would take too long to be of use. The LP then only mixes the warm starts."""
        network = self.network
        is_composed = self.templates and network.members is None and self.hierarchy.domains > 1
        if is_composed and network.ranks > _FLAT_RANKS:
            return False
        return pricing_work(network, self.demand) <= _LP_WORK * self.thoroughness / 8

    def solutions(self, goal: Goal) -> Iterator[Solution]:
        """The warm starts, and then ever finer splits until the LP's throughput is in reach."""
        split = improved_at = goal.splits[0]
        found = [self.solution(name, _repeated(whole, split), split, goal) for name, whole in self._starts]
        yield from (found := sorted(found, key=goal.badness))
        for split in goal.splits:
            before = min(found, key=goal.badness)
            for solution in self._chosen(goal, split):
                found.append(solution)
                yield solution
            best = min(found, key=goal.badness)
            if best.estimate.time_us < before.estimate.time_us * (1 - GAP / 4):
                improved_at = split
            if split >= _PATIENCE * improved_at or goal.is_met(best, self.packing.busiest_us):
                return

    def solution(self, name: str, routes: Routes | Pool, split: int, goal: Goal) -> Solution:
        whole = routes if isinstance(routes, Pool) else Pool.whole(self.network, routes)
        self.budget.spend(1 + len(whole.routes.hops.src) / 3000)
        estimate = Estimate.of(whole, np.ones(1, np.int64), split, goal.share_bytes)
        return Solution(Routing(name, whole.routes, whole.network.symmetry), split, estimate)

    def rebalanced(self, solution: Solution, busiest_us: float, goal: Goal, max_stalls: int = 0) -> Solution:
        goal_us, work = busiest_us * solution.split * (1 + GAP / 2), _LOCAL_WORK * self.thoroughness
        routes = rebalanced(self.network, solution.routing.routes, goal_us, self.budget, work, max_stalls)
        return self.solution(solution.routing.name, routes, solution.split, goal)

    def _chosen(self, goal: Goal, split: int) -> Iterator[Solution]:
        """The rounded LP, CP-SAT's choice and a local search. The cost model may prefer any of them."""
        packing, size = self.packing, goal.share_bytes
        pool, name = packing.pool, "tree-packing" if self.demand.multicast else "multipath"

        def badness(counts: Ints) -> tuple[bool, float]:
            return Estimate.of(pool, counts, split, size).badness(goal.max_peers)

        def solution_of(counts: Ints) -> Solution:
            return self.solution(name, pool[np.repeat(np.arange(len(pool)), counts)].routes, split, goal)

        starts: list[Ints] = [
            np.bincount(columns, minlength=len(pool)) * split for columns in self._columns[1]
        ]
        hint = min([*starts, *(rounded(pool, mix, split) for mix in packing.mixes)], key=badness)
        yield (solution := solution_of(hint))
        counts, work = choose(pool, hint, split, size, goal.max_peers, _CHOICE_WORK * self.thoroughness)
        self.budget.spend(work + 8)
        if badness(counts) < badness(hint):
            yield (solution := solution_of(counts))
        is_small = len(solution.routing.routes.hops.src) <= _MAX_REBALANCED_HOPS
        is_small &= self.network.resources <= _MAX_RESOURCES
        if is_small and not goal.is_met(solution, packing.busiest_us):
            yield self.rebalanced(solution, packing.busiest_us, goal)

    @cached_property
    def _starts(self) -> list[tuple[str, Pool]]:
        """Usable routings with one chunk per share, each as one column: templates and shortest routes."""
        network, is_flat = self.network, self.hierarchy.domains == 1
        drafts = [(name, Pool.whole(network, routes)) for name, routes in self._composed()]
        starts = [(name, whole) for name, whole in drafts if whole.usable]
        is_listable = network.ranks * network.degree <= _MAX_EDGES
        for name, whole in drafts[:2] if is_listable and not starts and not is_flat else ():
            if len(whole.routes.hops.src) <= _MAX_REBALANCED_HOPS:
                routes = detoured(network, whole.routes, self.cut_us, self.budget)
                starts.append((f"{name}-repaired", Pool.whole(network, routes)))
        if self.has_lp or (is_listable and (is_flat or not any(whole.usable for _, whole in drafts))):
            starts += [
                (name, Pool.whole(network, routes)) for name, routes in shortest_routes(network, self.demand)
            ]
        if not self.templates:
            starts += [("fewest-messages", Pool.whole(network, routes)) for routes in self._sharing]
        if not starts:
            raise LimitError(
                f"Finding routes here takes a list of more than {_MAX_EDGES:,} pairs of GPUs, which is past "
                "the limit. Plan for fewer GPUs, or for a cluster whose nodes are alike."
            )
        return starts

    @cached_property
    def _columns(self) -> tuple[Pool, list[Ints]]:
        """The distinct columns that the LP starts from, and which of them each warm start consists of."""
        pools = [Pool.of(self.network, whole.routes, self._bundled) for _, whole in self._starts]
        sharing = [Pool.of(self.network, each, self._bundled) for each in self._sharing if self.templates]
        extra = [pool for pool in (*self._handed_over(), *sharing) if pool.usable]
        pool, place = Pool.join([*pools, *extra]).distinct()
        return pool, np.split(place, np.cumsum([len(each) for each in pools]))[:-1]

    @cached_property
    def _sharing(self) -> list[Routes]:
        """The LP sees no fixed costs, so it would never offer CP-SAT the columns that save messages."""
        network, origins = self.network, self.demand.origins
        work = len(origins) * network.ranks**3
        if not self.has_lp or self.hierarchy.domains == 1 or work > _MAX_SHARING:
            return []
        self.budget.spend(len(_SHARING_PATIENCES) * work / 100_000)
        trees = [sharing_trees(network, origins, patience) for patience in _SHARING_PATIENCES]
        return [each if self.demand.multicast else each.paths() for each in trees]

    def _composed(self) -> Iterator[tuple[str, Routes]]:
        if self.network.members is not None or not self.templates:
            return
        if self.demand.multicast:
            yield from composed_trees(self.network, self.hierarchy, self.demand.origins, self.solve_domain)
        else:
            yield from self.hierarchy.paths(self.demand.origins, inside_paths(self.network, self.hierarchy))

    def _handed_over(self) -> Iterator[Pool]:
        """A lone root reaches every rail of its domain by lending its chunks to the other members."""
        if self.root is not None and self.demand.multicast and self.templates:
            helpers = np.flatnonzero(self.hierarchy.domain == self.hierarchy.domain[self.root])[:_FLAT_RANKS]
            for _, trees in composed_trees(self.network, self.hierarchy, helpers, self.solve_domain):
                lent = handed_over(trees, self.root)
                can_talk = self.network.can_talk(lent.hops.src, lent.hops.dst)
                usable = can_talk.reshape(len(lent), -1).all(axis=1)
                if usable.any():
                    yield Pool.of(self.network, lent[np.flatnonzero(usable)], self._bundled)

    def solve_domain(self, domain: Network) -> list[Trees]:
        """The shallowest trees, the best with one tree per member, and a packing of four per member."""
        if domain.ranks == 1:
            return [Trees(np.full((1, 1), -1))]
        router = replace(
            self, network=domain, demand=Demand(True, np.arange(domain.ranks)), root=None, cut_us=0
        )
        ways = []
        for split, share_bytes in ((1, 1 << 10), (1, 1 << 27), (4, 1 << 27)):
            goal = Goal(share_bytes, (split,), domain.ranks)
            routes = min(router.solutions(goal), key=goal.badness).routing.routes
            by_origin = routes.ranks[np.argsort(routes.origin, kind="stable")]
            ways += [Trees(by_origin[piece::split]) for piece in range(split)]
        return ways

    @property
    def _bundled(self) -> bool:
        return len(self.demand.origins) * self.network.ranks > _MAX_DEMANDS


def _repeated(whole: Pool, split: int) -> Routes | Pool:
    return whole if split == 1 else whole.routes[np.repeat(np.arange(len(whole.routes)), split)]
