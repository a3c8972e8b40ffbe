"""The solver: schedules worth lowering, for one collective on one cluster, at any size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice

import numpy as np

from synth.arrays import Bools, Ints
from synth.collective import Collective
from synth.errors import InfeasibleError, LimitError
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.shifts import Shifts
from synth.solve import offers as derived
from synth.solve.baselines import BASELINES
from synth.solve.budget import EFFORTS, Effort, Stop
from synth.solve.cuts import allreduce_bound_us, cut_bound_us
from synth.solve.exchanges import exchange_schedules
from synth.solve.network import Network
from synth.solve.order import Coalesce, Routing, fingerprints, runs_backwards
from synth.solve.router import Offer, Request, Router
from synth.solve.routes import Trees
from synth.solve.sketch import Sketch
from synth.solve.slot_offers import SlotOffers
from synth.solve.traffic import Fits, Traffic, shares
from synth.topology.model import Cluster

MAX_ROUTES = 1 << 22
"""Ranks that no symmetry relates, times all ranks: 2,048 GPUs without any symmetry."""

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_SPLIT_HOPS = 1 << 17  # no share is split so finely that the whole plan has more hops
_OFFERED_HOPS = 1 << 20  # in all the routings that become schedules for one call
_DIRECT_ROUTES = 512  # up to here, faults and sketches are solved for directly, and not only repaired
_BASELINE_RANKS = 32


class Solver:
    """Keeps its columns and offers, so that further sizes are cheap."""

    def __init__(
        self,
        cluster: Cluster,
        kind: Kind,
        root: int = 0,
        effort: Effort = EFFORTS["normal"],
        sketch: Sketch | None = None,
        stop: Stop | None = None,
    ) -> None:
        self.cluster, self.kind, self.root, self.effort = cluster, kind, root, effort
        self.sketch, self.stop = sketch, stop or Stop()
        self._offers: dict[tuple[float, tuple[int, ...], int], list[Offer]] = {}

    @cached_property
    def bound_us_per_byte(self) -> float:
        """No point-to-point plan is quicker, for each byte of the message. A sketch does not change it."""
        if self.cluster.ranks == 1:
            return 0.0
        if self.kind is Kind.ALLREDUCE or self._slots.suffice:
            return self._routers[0].cut_us / self.cluster.ranks
        if self.sketch is not None:
            return Solver(self.cluster, self.kind, self.root, self.effort, stop=self.stop).bound_us_per_byte
        router = self._routers[0]
        solved = router.pricing_rounds and self._solves_directly
        return (router.packing.bound_us if solved else router.cut_us) / shares(self.kind, self.cluster.ranks)

    def schedules(self, size_bytes: int, fits: Fits, max_peers: int | None = None) -> list[Schedule]:
        """Distinct schedules that fit, the solver's favourites first."""
        ranks = self.cluster.ranks
        if ranks == 1:
            return [Schedule.whole("local", Collective(self.kind, 1), Moves.join([]))]
        share_bytes = 4.0 ** round(math.log(size_bytes / shares(self.kind, ranks), 4))
        if self.kind is Kind.ALLREDUCE:  # its loads count both passes, but its delays and messages only one
            share_bytes /= 2
        request = Request(share_bytes, self._splits(size_bytes, fits), max_peers or ranks)
        if request.splits[0] == 1 and fits(ranks) and self._slots.suffice:
            return self._slots.schedules(1)
        offers = self._routed(request)
        if self.kind is Kind.ALLREDUCE:
            dealt = derived.for_allreduce(offers, self._routers[0], share_bytes, fits, self._any_split)
            offers = _ranked(list(dealt), request)
        schedules = [each for offer in _affordable(offers) for each in self._ordered(offer.routing)]
        others = [each for each in self._others(request, offers, fits) if fits(each.collective.buffer_chunks)]
        return schedules + [each for each in others if self._is_allowed(each)]

    def _splits(self, size_bytes: int, fits: Fits) -> tuple[int, ...]:
        ranks, count = self.cluster.ranks, shares(self.kind, self.cluster.ranks)
        if asked := self.sketch and self.sketch.split(self.kind, ranks):
            if not fits(asked * (count if self.kind.shared_out else 1)):
                raise InfeasibleError(
                    f"The sketch's chunk count does not divide a message of {size_bytes} bytes into whole "
                    "elements, so the runtime would not select the plan. Change `chunks` or the size."
                )
            return (asked // ranks if self.kind is Kind.ALLREDUCE else asked,)
        finest = max(1, _SPLIT_HOPS // (ranks * (1 if self.kind.rooted else ranks)))
        splits = [split for split in _SPLITS[1:] if split <= finest and 16 * split * count <= size_bytes]
        if self.kind is Kind.ALLREDUCE and not fits(count):
            return (1, *(split for split in splits if not split & (split - 1)))
        return (1, *(split for split in splits if fits(split * count)))

    @cached_property
    def _routers(self) -> list[Router]:
        """For the cluster as it is and then, if that differs, for the healthy one without the sketch."""
        router = self._router(self.cluster, self.sketch)
        if len(router.traffic.origins) * self.cluster.ranks > MAX_ROUTES:
            raise LimitError(
                f"{self.cluster.ranks:,} GPUs with so little symmetry are past the limit of {MAX_ROUTES:,} "
                "routes (2,048 GPUs without any). Drain the faulty nodes, or plan for a smaller group."
            )
        if self.sketch is None and self.cluster.healthy() is self.cluster:
            return [router]
        return [router, self._router(self.cluster.healthy())]

    @property
    def _any_split(self) -> bool:
        return self.sketch is None or self.sketch.chunks is None

    @property
    def _solves_directly(self) -> bool:
        router = self._routers[0]
        small = len(router.traffic.origins) * self.cluster.ranks <= _DIRECT_ROUTES
        flat = router.hierarchy.domains == 1
        return len(self._routers) == 1 or (router.pricing_rounds > 0 and (small or flat))

    def _router(self, cluster: Cluster, sketch: Sketch | None = None) -> Router:
        symmetry = sketch.symmetry_for(cluster) if sketch else cluster.symmetry
        if self.kind.rooted:
            symmetry = Shifts.trivial(cluster.ranks)
        allows = None if sketch is None else partial(self._allows, sketch)
        both_ways = self.kind is Kind.ALLREDUCE
        network = Network(cluster, symmetry, allows, both_ways=both_ways)
        traffic, root = Traffic.of(self.kind, symmetry, self.root), self.root if self.kind.rooted else None
        cut_us = (
            allreduce_bound_us(cluster) * cluster.ranks if both_ways else cut_bound_us(cluster, traffic, root)
        )
        return Router(network, traffic, root, cut_us, self.effort, self.stop)

    def _allows(self, sketch: Sketch, src: Ints, dst: Ints) -> Bools:
        """Whether a route may have this hop, given the directions in which the collective runs it."""
        if self.kind is Kind.ALLREDUCE:
            return sketch.allows(self.cluster, src, dst) & sketch.allows(self.cluster, dst, src)
        return sketch.allows(self.cluster, *((dst, src) if runs_backwards(self.kind) else (src, dst)))

    def _routed(self, request: Request) -> list[Offer]:
        key = request.share_bytes, tuple(request.splits), request.max_peers
        if key not in self._offers:
            router, *relaxed = self._routers
            offers = self._offers_of(router, request) if self._solves_directly else []
            for healthy in relaxed:
                count = max(1, min(3, _OFFERED_HOPS // self.cluster.ranks**2))
                for offer in _ranked(self._offers_of(healthy, request), request)[:count]:
                    offers += [] if offers and self.stop.due() else derived.repaired(offer, router, request)
            self._offers[key] = _ranked(offers, request)
        return self._offers[key]

    def _offers_of(self, router: Router, request: Request) -> list[Offer]:
        offers = router.offers(request)
        if self.kind is Kind.ALLTOALL and request.splits[0] == 1:
            offers += derived.gathered(router, request.share_bytes)
        return offers

    def _ordered(self, routing: Routing) -> Iterator[Schedule]:
        """Transfers over the network coalesced; for an allreduce, all of them too; and none."""
        ways = [Coalesce.FAR, Coalesce.NONE] if self.cluster.ranks <= 1024 else [Coalesce.FAR]
        if self.kind is Kind.ALLREDUCE:
            ways = [Coalesce.ALL, *ways[:-1]]
        elif not isinstance(routing.routes, Trees) and routing.name != "multipath":
            ways = ways[:1]
        seen: list[Ints] = []
        for way in ways:
            step = routing.steps(self._routers[-1].network, way)
            if not any(np.array_equal(step, other) for other in seen):
                seen.append(step)
                yield routing.schedule(self.kind, step, self.root)

    def _others(self, request: Request, offers: list[Offer], fits: Fits) -> Iterator[Schedule]:
        """Schedules that are not routed: exchanges of partial sums, time slots, and the textbook's."""
        hierarchy, free = self._routers[0].hierarchy, self._any_split
        if self.kind is Kind.ALLREDUCE and free and (grid := hierarchy.grid()) is not None:
            yield from exchange_schedules(grid)
        for split in sorted({request.splits[0], offers[0].split} & set(request.splits)):
            yield from self._slots.schedules(split)
        if free and self.cluster.ranks <= _BASELINE_RANKS and not self.stop.due():
            yield from (
                BASELINES[name](self.cluster, self.kind, self.root, fits) for name in ("doubling", "tree")
            )

    @cached_property
    def _slots(self) -> SlotOffers:
        return SlotOffers(self._routers[0], self.kind, self.sketch)

    def _is_allowed(self, schedule: Schedule) -> bool:
        src, dst = schedule.moves.src, schedule.moves.dst
        usable = self._routers[0].network.cluster.paths(src, dst).reachable
        return bool(usable.all() and (not self.sketch or self.sketch.allows(self.cluster, src, dst).all()))


def _ranked(offers: list[Offer], request: Request) -> list[Offer]:
    """Without repeats; those within the limit on peers first, and then by time."""
    distinct: dict[tuple[int, bytes], Offer] = {}
    for offer in offers:
        routing = offer.routing
        distinct.setdefault((routing.symmetry.order, np.sort(fingerprints(routing.routes)).tobytes()), offer)
    ranked = sorted(
        distinct.values(), key=lambda o: (o.estimate.peers > request.max_peers, o.estimate.time_us)
    )
    return [offer for place, offer in enumerate(ranked) if not any(map(offer.is_outdone_by, ranked[:place]))]


def _affordable(offers: list[Offer]) -> Iterator[Offer]:
    """The first few: fewer where each is large."""
    hops = len(offers[0].routing.routes.hops.src)
    return islice(offers, max(2, min(10, _OFFERED_HOPS // (4 * hops))))
