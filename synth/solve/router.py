"""Routes for one network: seeds, then the LP, then whole chunks for a message size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.arrays import Ints
from synth.errors import LimitError
from synth.solve.budget import Effort, Stop
from synth.solve.choice.chunks import choose, rounded
from synth.solve.ordering.steps import Routing
from synth.solve.repair.local_search import detoured, rebalanced
from synth.solve.routing.demand import Demand
from synth.solve.routing.network import Network
from synth.solve.routing.packing import Packing, pack
from synth.solve.routing.pool import Estimate, Pool
from synth.solve.routing.routes import Routes, Trees
from synth.solve.templates.composed import composed_trees, handed_over, inside_paths, shortest_routes
from synth.solve.templates.hierarchy import Hierarchy

_MAX_EDGES = 1 << 22  # that are ever listed
_PRICING_WORK = 1 << 14  # origins times edges, up to which the LP gets all its rounds
_FLAT_RANKS = 64  # a hierarchy with more ranks is solved level by level only
_MAX_DEMANDS = 1100  # beyond, paths are bundled by origin
_MAX_POLISHED_HOPS = 1 << 16
_MAX_RESOURCES = 1 << 14  # for polishing, each of whose tries weighs them all
_PATIENCE = 8  # splits are tried until they are this many times finer than the last that gained


@dataclass(frozen=True, eq=False)
class Offer:
    routing: Routing
    split: int
    estimate: Estimate

    @staticmethod
    def of(name: str, whole: Pool, split: int, share_bytes: float) -> Offer:
        estimate = Estimate.of(whole, np.ones(1, np.int64), split, share_bytes)
        return Offer(Routing(name, whole.routes, whole.network.symmetry), split, estimate)

    def is_outdone_by(self, other: Offer) -> bool:
        """Whether a quicker offer of the same family is also no finer and no more loaded."""
        alike = other.routing.name == self.routing.name and other.split <= self.split
        return alike and other.estimate.busiest_us <= self.estimate.busiest_us * 1.002


@dataclass(frozen=True)
class Request:
    share_bytes: float
    splits: tuple[int, ...]  # the chunks per share that may be tried, ascending
    max_peers: int

    def badness(self, offer: Offer) -> tuple[bool, float]:
        """A key that puts offers within the limit on peers first, and then the quickest."""
        return offer.estimate.badness(self.max_peers)


@dataclass(frozen=True, eq=False)
class Router:
    network: Network
    traffic: Demand
    root: int | None
    cut_us: float  # a known bound, for each byte of a share
    effort: Effort
    stop: Stop

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy(self.network.cluster)

    @cached_property
    def packing(self) -> Packing:
        seeds = self._seed_columns[0]
        return pack(seeds, self.traffic, self._bundled, self.cut_us, self.pricing_rounds, self.stop)

    def offers(self, request: Request) -> list[Offer]:
        """Routings that suit the request. Finer splits are tried until the LP's throughput is in reach."""
        split, size = request.splits[0], request.share_bytes
        offers = [Offer.of(name, _repeated(whole, split), split, size) for name, whole in self._seeds]
        improved_at = split
        for split in request.splits:
            if self.stop.due():
                break
            before = min(offers, key=request.badness)
            offers += self._chosen(request, split)
            best = min(offers, key=request.badness)
            if best.estimate.time_us < before.estimate.time_us * (1 - self.effort.gap / 4):
                improved_at = split
            if split >= _PATIENCE * improved_at or self.within_reach(best, self.packing.busiest_us, size):
                break
        return offers

    def within_reach(self, offer: Offer, busiest_us: float, share_bytes: float) -> bool:
        """Whether a busiest resource of `busiest_us` would save too little of this offer's time."""
        saving_us = (offer.estimate.busiest_us - busiest_us) * share_bytes
        return saving_us <= self.effort.gap * offer.estimate.time_us

    def polished(self, offer: Offer, busiest_us: float, share_bytes: float, max_stalls: int = 0) -> Offer:
        goal_us = busiest_us * offer.split * (1 + self.effort.gap / 2)
        routes = rebalanced(
            self.network, offer.routing.routes, goal_us, self.effort.reroutes, self.stop, max_stalls
        )
        return Offer.of(offer.routing.name, Pool.whole(self.network, routes), offer.split, share_bytes)

    def _chosen(self, request: Request, split: int) -> Iterator[Offer]:
        packing, size = self.packing, request.share_bytes
        pool = packing.pool
        hints: list[Ints] = [
            np.bincount(columns, minlength=len(pool)) * split for columns in self._seed_columns[1]
        ]
        hints += [rounded(pool, mix, split) for mix in packing.mixes]
        counts = choose(pool, hints, split, size, request.max_peers, self.effort.choice_seconds)
        routes = pool[np.repeat(np.arange(len(pool)), counts)].routes
        name = "tree-packing" if self.traffic.multicast else "multipath"
        offer = Offer.of(name, Pool.whole(self.network, routes), split, size)
        yield offer
        is_small = len(routes.hops.src) <= _MAX_POLISHED_HOPS and self.network.resources <= _MAX_RESOURCES
        if is_small and not self.within_reach(offer, packing.busiest_us, size):
            yield self.polished(offer, packing.busiest_us, size)

    @cached_property
    def _seeds(self) -> list[tuple[str, Pool]]:
        """Usable routings with one chunk per share, each as a single column."""
        network, is_flat = self.network, self.hierarchy.domains == 1
        drafts = [(name, Pool.whole(network, routes)) for name, routes in self._composed()]
        seeds = [(name, whole) for name, whole in drafts if whole.usable]
        is_irregular = not seeds and not is_flat and self._listable
        for name, whole in drafts[:2] if is_irregular else ():
            if len(whole.routes.hops.src) <= _MAX_POLISHED_HOPS:
                routes = detoured(network, whole.routes, self.cut_us)
                seeds.append((f"{name}-repaired", Pool.whole(network, routes)))
        if self.pricing_rounds or is_irregular or (is_flat and self._listable):
            for name, routes in shortest_routes(network, self.traffic):
                seeds.append((name, Pool.whole(network, routes)))
        if not seeds:
            raise LimitError(
                f"Finding routes here takes a list of more than {_MAX_EDGES:,} pairs of GPUs, which is past "
                "the limit. Plan for fewer GPUs, or for a cluster whose nodes are alike."
            )
        return seeds

    @cached_property
    def _seed_columns(self) -> tuple[Pool, list[Ints]]:
        """The distinct columns of all seeds, and which of them each seed consists of."""
        pools = [Pool.of(self.network, whole.routes, self._bundled) for _, whole in self._seeds]
        extra = [pool for pool in self._handed_over() if pool.usable]
        pool, place = Pool.join([*pools, *extra]).distinct()
        return pool, np.split(place, np.cumsum([len(each) for each in pools]))[:-1]

    def _composed(self) -> Iterator[tuple[str, Routes]]:
        if self.network.members is not None:
            return
        if self.traffic.multicast:
            yield from composed_trees(self.network, self.hierarchy, self.traffic.origins, self._solve_domain)
        else:
            yield from self.hierarchy.paths(self.traffic.origins, inside_paths(self.network, self.hierarchy))

    def _handed_over(self) -> Iterator[Pool]:
        """A lone root reaches every rail of its domain by lending its chunks to the other members."""
        if self.root is not None and self.traffic.multicast:
            helpers = np.flatnonzero(self.hierarchy.domain == self.hierarchy.domain[self.root])[:_FLAT_RANKS]
            for _, trees in composed_trees(self.network, self.hierarchy, helpers, self._solve_domain):
                lent = handed_over(trees, self.root)
                can_talk = self.network.can_talk(lent.hops.src, lent.hops.dst)
                usable = can_talk.reshape(len(lent), -1).all(axis=1)
                if usable.any():
                    yield Pool.of(self.network, lent[np.flatnonzero(usable)], self._bundled)

    def _solve_domain(self, domain: Network) -> list[Trees]:
        """The shallowest trees, the best with one tree per member, and a packing of four per member."""
        if domain.ranks == 1:
            return [Trees(np.full((1, 1), -1))]
        router = Router(domain, Demand(True, np.arange(domain.ranks)), None, 0, self.effort, self.stop)
        ways = []
        for split, share_bytes in ((1, 1 << 10), (1, 1 << 27), (4, 1 << 27)):
            offers = router.offers(Request(share_bytes, (split,), domain.ranks))
            routes = min(offers, key=lambda offer: offer.estimate.time_us).routing.routes
            by_origin = routes.ranks[np.argsort(routes.origin, kind="stable")]
            ways += [Trees(by_origin[piece::split]) for piece in range(split)]
        return ways

    @property
    def _listable(self) -> bool:
        return self.network.ranks * self.network.degree <= _MAX_EDGES

    @property
    def _bundled(self) -> bool:
        return len(self.traffic.origins) * self.network.ranks > _MAX_DEMANDS

    @cached_property
    def pricing_rounds(self) -> int:
        """Fewer on a larger graph, and none where a round would take too long to be of use."""
        network = self.network
        if network.members is None and self.hierarchy.domains > 1 and network.ranks > _FLAT_RANKS:
            return 0
        work = len(self.traffic.origins) * network.ranks * max(network.degree, 8) + network.ranks**2 // 8
        rounds = self.effort.pricing_rounds * _PRICING_WORK // max(work, _PRICING_WORK)
        return rounds if rounds >= 4 else 0


def _repeated(whole: Pool, split: int) -> Pool:
    if split == 1:
        return whole
    return Pool.whole(whole.network, whole.routes[np.repeat(np.arange(len(whole.routes)), split)])
