"""The solver: schedules worth lowering, for one collective on one cluster, at any size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path

from synth.arrays import Bools, Ints
from synth.collective import Collective
from synth.errors import LimitError
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.shifts import Shifts
from synth.solve import derived
from synth.solve.budget import EFFORTS, Effort, Stop
from synth.solve.ordering.slot_schedules import SlotSchedules
from synth.solve.ordering.steps import Coalesce, Routing, route_hashes, runs_backwards
from synth.solve.router import Offer, Request, Router
from synth.solve.routing.cuts import allreduce_bound_us, cut_bound_us
from synth.solve.routing.demand import Demand, Fits, allreduce_splits, shares
from synth.solve.routing.network import Network
from synth.solve.routing.routes import Trees
from synth.solve.sketch import Sketch
from synth.solve.templates.baselines import BASELINES
from synth.solve.templates.exchanges import exchange_schedules, outer_exchanges
from synth.topology.model import Cluster

MAX_ROUTES = 1 << 22
"""Ranks that no symmetry relates, times all ranks: 2,048 GPUs without any symmetry."""

MAX_HOPS = 1 << 25
"""Routes times a sketch's chunks and, for paths, times the hops of the longest."""

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_SPLIT_HOPS = 1 << 17  # no share is split so finely that the whole plan has more hops
_OFFERED_HOPS = 1 << 20  # in all the routings that become schedules for one call
_DIRECT_ROUTES = 512  # up to here, faults and sketches are solved for directly, and not only repaired
_BASELINE_RANKS = 32
_FRUGAL_RANKS = 128
_FAR_LEVELS = ("pod", "region")
_UNCOALESCED_RANKS = 1024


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
        self._offers: dict[Request, list[Offer]] = {}

    @cached_property
    def bound_us_per_byte(self) -> float:
        """No point-to-point plan is quicker, for each byte of the message. A sketch does not change it."""
        if self.cluster.ranks == 1:
            return 0.0
        if self.kind is Kind.ALLREDUCE or self._slots.suffice:
            return self._router.cut_us / self.cluster.ranks
        if self.sketch and self.cluster.healthy() is not self.cluster:
            return self._like(self.kind, None).bound_us_per_byte
        router = self._relaxed if self.sketch else self._router
        has_lp = router.pricing_rounds and (self.sketch or self._solves_directly)
        return (router.packing.bound_us if has_lp else router.cut_us) / shares(self.kind, self.cluster.ranks)

    def schedules(self, size_bytes: int, fits: Fits, max_peers: int | None = None) -> list[Schedule]:
        """Distinct schedules that fit, the solver's favourites first."""
        ranks = self.cluster.ranks
        if ranks == 1:
            return [Schedule.whole("local", Collective(self.kind, 1), Moves.join([]))]
        if self.kind is Kind.ALLREDUCE and self.sketch and self.sketch.is_one_way(self.cluster):
            return self._in_two_passes(self.sketch, size_bytes, fits, max_peers)
        share_bytes = 4.0 ** round(math.log(size_bytes / shares(self.kind, ranks), 4))
        if self.kind is Kind.ALLREDUCE:  # its loads count both passes, but its delays and messages only one
            share_bytes /= 2
        request = Request(share_bytes, self._splits(size_bytes, fits), max_peers or ranks)
        if request.splits[0] == 1 and fits(ranks) and self._slots.suffice:
            return self._slots.schedules(1)
        offers = self._routed(request)
        if self.kind is Kind.ALLREDUCE:
            dealt = derived.for_allreduce(offers, self._router, share_bytes, fits, self._any_split)
            offers = _ranked(list(dealt), request)
        count = max(2, min(10, _OFFERED_HOPS // (4 * len(offers[0].routing.routes.hops.src))))
        affordable = offers[:count] if self._relaxed is self._router else _varied(offers, count)
        schedules = [each for offer in affordable for each in self._ordered(offer.routing)]
        others = [each for each in self._others(request, offers, fits) if fits(each.collective.buffer_chunks)]
        return self._within_sketch(schedules + [each for each in others if self._is_reachable(each)])

    def frugal_schedules(self, fits: Fits) -> list[Schedule]:
        """For a target that can take none of the others: a ring, which needs the fewest peers and buffers."""
        if not 1 < self.cluster.ranks <= _FRUGAL_RANKS:
            return []
        ring = BASELINES["ring"](self.cluster, self.kind, self.root, fits)
        return [] if self.sketch and self.sketch.key_broken_by(self.cluster, ring) else [ring]

    def _like(self, kind: Kind, sketch: Sketch | None) -> Solver:
        return Solver(self.cluster, kind, self.root, self.effort, sketch, self.stop)

    def _in_two_passes(
        self, sketch: Sketch, size_bytes: int, fits: Fits, max_peers: int | None
    ) -> list[Schedule]:
        """An allreduce whose sums cannot return the way they came: a reduce-scatter, then an allgather."""
        ranks = self.cluster.ranks
        if not fits(ranks):
            reason = f"one-way relays need a chunk for each rank, and the message has no {ranks} equal parts"
            raise sketch.impossible("relays", reason, "Allow both directions, or change the size")
        summed = self._like(Kind.REDUCESCATTER, sketch).schedules(size_bytes, fits, max_peers)[0].expanded
        split = summed.collective.split
        gathers = self._like(Kind.ALLGATHER, replace(sketch, chunks=split))
        schedules = []
        for gather in gathers.schedules(size_bytes, fits, max_peers)[: self.effort.schedules]:
            copies = gather.expanded.moves
            moves = Moves.join([summed.moves, replace(copies, step=copies.step + summed.moves.step[-1] + 1)])
            name = f"{summed.algorithm}-then-{gather.algorithm}"
            schedules.append(Schedule.whole(name, Collective(Kind.ALLREDUCE, ranks, ranks * split), moves))
        return schedules

    def _within_sketch(self, schedules: list[Schedule]) -> list[Schedule]:
        """Routing keeps to a sketch's pairs, but may lose its symmetry when chunks are dealt out."""
        if (sketch := self.sketch) is None:
            return schedules
        if kept := [each for each in schedules if not sketch.key_broken_by(self.cluster, each)]:
            return kept
        reason = "no chunk count that keeps it divides the message"
        raise sketch.impossible(
            "symmetry", reason, f"Remove it, or give a multiple of {self.cluster.ranks} elements"
        )

    def _splits(self, size_bytes: int, fits: Fits) -> tuple[int, ...]:
        ranks, count = self.cluster.ranks, shares(self.kind, self.cluster.ranks)
        if self.sketch and (chunks := self.sketch.chunks):
            if not fits(chunks * count):
                reason = f"{chunks * count} chunks do not divide the elements of {size_bytes} bytes"
                raise self.sketch.impossible("chunks", reason, "Change it, or the size")
            return (chunks,)
        finest = max(1, _SPLIT_HOPS // (ranks * (1 if self.kind.rooted else ranks)))
        splits = [split for split in _SPLITS[1:] if split <= finest and 16 * split * count <= size_bytes]
        if self.kind is Kind.ALLREDUCE and not fits(count):
            return (1, *(split for split in splits if not split & (split - 1)))
        return (1, *(split for split in splits if fits(split * count)))

    @cached_property
    def _router(self) -> Router:
        router = self._router_for(self.cluster, self.sketch)
        self._require_few_routes(router)
        return router

    @cached_property
    def _relaxed(self) -> Router:
        """For the healthy cluster without the sketch. It is `_router` itself if there is no difference."""
        is_same = self.sketch is None and self.cluster.healthy() is self.cluster
        return self._router if is_same else self._router_for(self.cluster.healthy(), None)

    def _require_few_routes(self, router: Router) -> None:
        ranks = self.cluster.ranks
        routes = len(router.traffic.origins) * ranks
        if routes > MAX_ROUTES:
            raise LimitError(
                f"{ranks:,} GPUs with so little symmetry are past the limit of {MAX_ROUTES:,} routes "
                "(2,048 GPUs without any). Drain any faulty nodes, or plan for a smaller group."
            )
        chunks = (self.sketch and self.sketch.chunks) or 1
        is_far = not router.traffic.multicast and router.hierarchy.domains == 1
        if (hops := routes * chunks * (_farthest_hops(self.cluster) if is_far else 1)) > MAX_HOPS:
            remedy = "Lower the sketch's `chunks`" if chunks > 1 else "Plan for a smaller group"
            raise LimitError(f"The routes may take {hops:,} hops, past the limit of {MAX_HOPS:,}. {remedy}.")

    @property
    def _any_split(self) -> bool:
        return self.sketch is None or self.sketch.chunks is None

    @property
    def _solves_directly(self) -> bool:
        """Whether to route the cluster as it is. If not, the relaxed routes are only repaired."""
        router = self._router
        is_small = len(router.traffic.origins) * self.cluster.ranks <= _DIRECT_ROUTES
        is_flat = router.hierarchy.domains == 1
        return self._relaxed is router or (router.pricing_rounds > 0 and (is_small or is_flat))

    def _router_for(self, cluster: Cluster, sketch: Sketch | None) -> Router:
        symmetry = sketch.symmetry_for(cluster) if sketch else cluster.symmetry
        if self.kind.rooted:
            symmetry = Shifts.trivial(cluster.ranks)
        allows = None if sketch is None else partial(self._allows, sketch)
        both_ways = self.kind is Kind.ALLREDUCE
        network = Network(cluster, symmetry, allows, both_ways=both_ways)
        traffic, root = Demand.of(self.kind, symmetry, self.root), self.root if self.kind.rooted else None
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
        if request not in self._offers:
            offers = self._offers_of(self._router, request) if self._solves_directly else []
            if self._relaxed is not self._router:
                count = max(1, min(3, _OFFERED_HOPS // self.cluster.ranks**2))
                for offer in _varied(_ranked(self._offers_of(self._relaxed, request), request), count):
                    if not offers or not self.stop.due():
                        offers += derived.repaired(offer, self._router, request)
            self._offers[request] = _ranked(offers, request)
        return self._offers[request]

    def _offers_of(self, router: Router, request: Request) -> list[Offer]:
        offers = router.offers(request)
        if self.kind is Kind.ALLTOALL and request.splits[0] == 1:
            offers += derived.gathered(router, request.share_bytes)
        return offers

    def _ordered(self, routing: Routing) -> Iterator[Schedule]:
        """Transfers over the network coalesced; for an allreduce, all of them too; and none."""
        ways = [Coalesce.FAR, Coalesce.NONE] if self.cluster.ranks <= _UNCOALESCED_RANKS else [Coalesce.FAR]
        if self.kind is Kind.ALLREDUCE:
            ways = [Coalesce.ALL, *ways[:-1]]
        elif not isinstance(routing.routes, Trees) and routing.name != "multipath":
            ways = ways[:1]
        seen: list[Ints] = []
        for way in ways:
            step = routing.steps(self._relaxed.network, way)
            if not any(np.array_equal(step, other) for other in seen):
                seen.append(step)
                yield routing.schedule(self.kind, step, self.root)

    def _others(self, request: Request, offers: list[Offer], fits: Fits) -> Iterator[Schedule]:
        """Schedules that are not routed: exchanges of partial sums, time slots, and the textbook's."""
        free = self._any_split
        if self.kind is Kind.ALLREDUCE and free:
            yield from self._exchanges(fits)
        for split in sorted({request.splits[0], offers[0].split} & set(request.splits)):
            yield from self._slots.schedules(split)
        if free and self.cluster.ranks <= _BASELINE_RANKS and not self.stop.due():
            yield from (
                BASELINES[name](self.cluster, self.kind, self.root, fits) for name in ("doubling", "tree")
            )

    def _exchanges(self, fits: Fits) -> Iterator[Schedule]:
        hierarchy = self._router.hierarchy
        if (grid := hierarchy.grid()) is not None:
            yield from exchange_schedules(grid)
        if self.cluster.levels[-1].name in _FAR_LEVELS and (grid := hierarchy.outer_grid()) is not None:
            for chunks in sorted({grid.shape[2], *allreduce_splits(grid[0].size, fits)[:2]}):
                if fits(chunks) and chunks * grid.size <= _SPLIT_HOPS:
                    yield from outer_exchanges(grid, chunks)

    @cached_property
    def _slots(self) -> SlotSchedules:
        return SlotSchedules(self._router, self.kind, self.sketch)

    def _is_reachable(self, schedule: Schedule) -> bool:
        return bool(self.cluster.paths(schedule.moves.src, schedule.moves.dst).reachable.all())


def _farthest_hops(cluster: Cluster) -> int:
    """The links between rank 0 and the rank that is farthest from it."""
    links, gpus = cluster.links, cluster.machine.vertex_of_rank
    graph = csr_array((np.ones(len(links.tail)), (links.tail, links.head)), (cluster.machine.vertices,) * 2)
    hops = shortest_path(graph, unweighted=True, indices=gpus[0])[gpus]
    return int(hops[np.isfinite(hops)].max())


def _ranked(offers: list[Offer], request: Request) -> list[Offer]:
    """Without repeats; those within the limit on peers first, and then by time."""
    distinct: dict[tuple[int, bytes], Offer] = {}
    for offer in offers:
        routing = offer.routing
        distinct.setdefault((routing.symmetry.order, np.sort(route_hashes(routing.routes)).tobytes()), offer)
    ranked = sorted(distinct.values(), key=request.badness)
    return [offer for place, offer in enumerate(ranked) if not any(map(offer.is_outdone_by, ranked[:place]))]


def _varied(ranked: list[Offer], count: int) -> list[Offer]:
    """The first few, of at least two families if they are three or more: repair suits some better."""
    first, family = ranked[:count], ranked[0].routing.name
    other = next((offer for offer in ranked if offer.routing.name != family), None)
    return first if count < 3 or other is None or other in first else [*first[:-1], other]
