"""The solver: schedules worth lowering, for one collective on one cluster, at any size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, takewhile
from typing import TypeVar

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path

from synth.arrays import Bools, Ints
from synth.budget import Budget
from synth.collective import Collective
from synth.costmodel.links import analyse_schedule
from synth.costmodel.switches import NO_SWITCH, switch_domains
from synth.errors import InfeasibleError, LimitError
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.shifts import Shifts
from synth.solve.choice.dealing import FEW_CHUNKS_HOPS, dealt_then_repaired, for_allreduce
from synth.solve.ordering.slot_schedules import SlotSchedules
from synth.solve.ordering.steps import Coalesce, Routing, route_hashes, runs_backwards
from synth.solve.repair.adapting import repaired
from synth.solve.repair.recovering import routes_of
from synth.solve.router import Goal, Router, Solution
from synth.solve.routing.cuts import allreduce_bound_us, cut_bound_us
from synth.solve.routing.demand import Demand, Fits, allreduce_splits, shares
from synth.solve.routing.network import Network
from synth.solve.routing.pool import Pool
from synth.solve.routing.routes import Trees
from synth.solve.sketch import Sketch
from synth.solve.templates.baselines import BASELINES
from synth.solve.templates.exchanges import exchange_schedules, outer_exchanges
from synth.solve.templates.gathered import gathered
from synth.solve.tiered.axes import axis_by_axis, mesh_of
from synth.solve.tiered.planning import TIERED_KINDS, tiered_schedules
from synth.topology.domains import peer_domains
from synth.topology.model import Cluster

MAX_ROUTES = 1 << 22
"""Ranks that no symmetry relates, times all ranks: 2,048 GPUs without any symmetry."""

MAX_HOPS = 1 << 25
"""Routes times a sketch's chunks and, for paths, times the hops of the longest."""

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_SPLIT_HOPS = 1 << 17  # no share is split so finely that the whole plan has more hops
_REPAIRED_HOPS = 1 << 20  # in all the routings that are repaired for one call
_HEALTHY_WORK = 300  # for finding them
_MAX_EXCHANGE = 1 << 9  # ranks that exchange their sums, over all chunks
_DIRECT_ROUTES = 512  # up to here, faults and sketches are solved for directly, and not only repaired
_TIERED_RANKS, _TIERED_ORBITS = 64, 8  # past both, schedules by ranges compete
_TIERED_ONLY_ROUTES = 1 << 17
_BASELINE_RANKS = 32
_FALLBACK_RANKS = 128
_FAR_LEVELS = ("pod", "region")
_UNCOALESCED_RANKS = 1024


_Item = TypeVar("_Item")
_SOLVED = ("tree-packing", "multipath", "fewest-hops", "fewest-messages", "fastest-links", "slotted")


def origin_of(algorithm: str) -> str:
    """Where a schedule with this name came from. One that a template gave first keeps the template's name."""
    return "repair" if "-repaired" in algorithm else "solver" if algorithm.startswith(_SOLVED) else "template"


@dataclass(frozen=True, eq=False)
class Solver:
    """Keeps its columns, so that further sizes are cheap."""

    cluster: Cluster
    kind: Kind
    root: int = 0
    sketch: Sketch | None = None
    budget: Budget = field(default_factory=Budget)
    templates: bool = True
    thoroughness: float = 1
    previous: Schedule | None = None  # for the same call before a fault; only its repairs are then offered

    @cached_property
    def bound_us_per_byte(self) -> float:
        """No plan is quicker, for each byte. Where a switch can sum and broadcast, only cuts hold."""
        demand = Demand.of(self.kind, Shifts.trivial(self.cluster.ranks), self.root)
        if not demand.multicast or switch_domains(self.cluster).max() == NO_SWITCH:
            return self.point_to_point_us_per_byte
        if self.kind is Kind.ALLREDUCE:
            return allreduce_bound_us(self.cluster, in_switch=True)
        return self._cut_us_per_byte

    @cached_property
    def point_to_point_us_per_byte(self) -> float:
        """No point-to-point plan is quicker, for each byte of the message. A sketch does not change it."""
        if self.cluster.ranks == 1:
            return 0.0
        if self.kind is Kind.ALLREDUCE or self._routes > _TIERED_ONLY_ROUTES or self._slots.suffice:
            return self._cut_us_per_byte
        if self.sketch and self.cluster.healthy() is not self.cluster:
            return replace(self, sketch=None).point_to_point_us_per_byte
        router = self._relaxed if self.sketch else self._router
        has_lp = router.has_lp and (self.sketch or self._solves_directly)
        return (router.packing.bound_us if has_lp else router.cut_us) / shares(self.kind, self.cluster.ranks)

    def schedules(
        self, size_bytes: int, fits: Fits, max_peers: int | None = None, ranged: bool = False
    ) -> Iterator[Schedule]:
        """Schedules that fit, each found when it is asked for. Those that take little work come first."""
        found = False
        for schedule in self._replanned(size_bytes, fits, max_peers) if self.previous else ():
            found = True
            yield schedule
        if found:
            return
        with suppress(*[InfeasibleError] * (self._routes <= MAX_ROUTES)):
            for schedule in self._phased(size_bytes) if ranged else ():
                self.budget.spend(schedule.rows / 200)
                found = True
                yield schedule
        if not found or self._routes <= _TIERED_ONLY_ROUTES:
            yield from self._listed(size_bytes, fits, max_peers)

    def _phased(self, size_bytes: int) -> Iterator[Schedule]:
        """Where routing each share by itself would be slow or coarse, or a root must feed many domains."""
        cluster, kind = self.cluster, self.kind
        if kind not in TIERED_KINDS or self.sketch or not self.templates or cluster.ranks <= _TIERED_RANKS:
            return
        if not kind.rooted and self._routes <= _TIERED_ORBITS * cluster.ranks:
            return
        if cluster.machine.network is not None and peer_domains(cluster).any():
            yield from tiered_schedules(cluster, kind, self.root, size_bytes, self._trees_for)
        elif not kind.rooted and kind is not Kind.ALLTOALL and (grid := mesh_of(cluster)) is not None:
            yield axis_by_axis(grid, kind, size_bytes)

    def _replanned(self, size_bytes: int, fits: Fits, max_peers: int | None) -> Iterator[Schedule]:
        """Nothing if the ranks have changed, or the earlier chunks follow no routes or no longer fit."""
        assert self.previous is not None
        ranks, earlier, trivial = (
            self.cluster.ranks,
            self.previous.collective,
            Shifts.trivial(self.cluster.ranks),
        )
        split, rest = divmod(earlier.buffer_chunks, shares(self.kind, ranks))
        if (
            earlier.ranks != ranks
            or rest
            or not fits(earlier.buffer_chunks)
            or ranks * ranks > _TIERED_ONLY_ROUTES
        ):
            return
        router = self._router_for(self.cluster, None, trivial)
        if (routes := routes_of(self.previous, router.demand.multicast)) is None:
            return
        finer = (each for each in self._splits(size_bytes, fits) if each > split)
        goal = Goal(self._share_bytes(size_bytes), (split, *finer), max_peers or ranks)
        routing = Routing(self.previous.algorithm.removesuffix("-in-switch"), routes, trivial)
        for solution in _distinct(repaired(routing, split, router, goal)):
            yield from self._ordered(solution.routing, router.network)

    def _share_bytes(self, size_bytes: int) -> float:
        """An allreduce's loads count both passes, but its delays and messages only one."""
        return size_bytes / shares(self.kind, self.cluster.ranks) / (2 if self.kind is Kind.ALLREDUCE else 1)

    def _listed(self, size_bytes: int, fits: Fits, max_peers: int | None) -> Iterator[Schedule]:
        ranks, sketch, found = self.cluster.ranks, self.sketch, False
        if ranks == 1:
            yield Schedule.whole("local", Collective(self.kind, 1), Moves.join([]))
            return
        if self.kind is Kind.ALLREDUCE and sketch and sketch.is_one_way(self.cluster):
            yield from self._in_two_passes(sketch, size_bytes, fits, max_peers)
            return
        goal = Goal(self._share_bytes(size_bytes), self._splits(size_bytes, fits), max_peers or ranks)
        if goal.splits[0] == 1 and fits(ranks) and self._slots.suffice:
            yield from self._slots.schedules(1)
            return
        for schedule in _in_turn([self._routed(goal, fits), self._others(goal, fits)]):
            if not (sketch and sketch.key_broken_by(self.cluster, schedule)):
                found = True
                yield schedule
        if sketch and not found:  # routes keep to its pairs, but dealing out chunks may lose its symmetry
            reason = "no chunk count that keeps it divides the message"
            raise sketch.impossible("symmetry", reason, f"Remove it, or give a multiple of {ranks} elements")

    def fallback(self, fits: Fits) -> Iterator[Schedule]:
        """For a target that can take none of the others: a ring, which needs the fewest peers and buffers."""
        if self.templates and 1 < self.cluster.ranks <= _FALLBACK_RANKS:
            ring = BASELINES["ring"](self.cluster, self.kind, self.root, fits)
            if not (self.sketch and self.sketch.key_broken_by(self.cluster, ring)):
                yield ring

    def _in_two_passes(
        self, sketch: Sketch, size_bytes: int, fits: Fits, max_peers: int | None
    ) -> Iterator[Schedule]:
        """An allreduce whose sums cannot return the way they came: a reduce-scatter, then an allgather."""
        ranks = self.cluster.ranks
        if not fits(ranks):
            reason = f"one-way relays need a chunk for each rank, and the message has no {ranks} equal parts"
            raise sketch.impossible("relays", reason, "Allow both directions, or change the size")
        gathers: dict[int, Schedule] = {}
        for summed in replace(self, kind=Kind.REDUCESCATTER).schedules(size_bytes, fits, max_peers):
            if (split := summed.collective.split) not in gathers:
                solver = replace(self, kind=Kind.ALLGATHER, sketch=replace(sketch, chunks=split))
                found = solver.schedules(size_bytes, fits, max_peers)
                gathers[split] = min(
                    found, key=lambda each: analyse_schedule(self.cluster, each).time_us(size_bytes).item()
                )
            sums, copies = summed.expanded.moves, gathers[split].expanded.moves
            moves = Moves.join([sums, replace(copies, step=copies.step + sums.step[-1] + 1)])
            name = f"{summed.algorithm}-then-{gathers[split].algorithm}"
            yield Schedule.whole(name, Collective(Kind.ALLREDUCE, ranks, ranks * split), moves)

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
    def _routes(self) -> int:
        """That the symmetry leaves to be found. A large cluster with faults is taken to have no symmetry."""
        cluster = self.cluster
        is_broken = cluster.description.faults and cluster.ranks**2 > MAX_ROUTES
        return cluster.ranks * (cluster.ranks if is_broken else len(cluster.symmetry.representatives))

    def _trees_for(self, members: Ints) -> list[Ints]:
        domain = Network(
            self.cluster, Shifts.trivial(len(members)), members=members, both_ways=self.kind is Kind.ALLREDUCE
        )
        router = Router(domain, Demand(True, np.arange(len(members))), None, 0, Budget())
        return [trees.ranks for trees in router.solve_domain(domain)[-4:]]

    @cached_property
    def _cut_us_per_byte(self) -> float:
        if self.kind is Kind.ALLREDUCE:
            return allreduce_bound_us(self.cluster)
        demand = Demand.of(self.kind, Shifts.trivial(self.cluster.ranks), self.root)
        return cut_bound_us(self.cluster, demand, self.root if self.kind.rooted else None) / shares(
            self.kind, self.cluster.ranks
        )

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
        routes = len(router.demand.origins) * ranks
        if routes > MAX_ROUTES:
            cause = "its faults" if self.cluster.description.faults else "its part-filled racks or pods"
            has_tiers = self.kind in TIERED_KINDS and not self.sketch
            raise LimitError(
                f"With {'the sketch' if self.sketch else cause}, this {self.kind} on {ranks:,} GPUs has so "
                f"little symmetry that it is past the limit of {MAX_ROUTES:,} routes (2,048 GPUs without "
                "any). Plan for a smaller group"
                f"{', or use --target schedule' * has_tiers}."
            )
        chunks = (self.sketch and self.sketch.chunks) or 1
        is_far = not router.demand.multicast and router.hierarchy.domains == 1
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
        is_small = len(router.demand.origins) * self.cluster.ranks <= _DIRECT_ROUTES
        is_flat = router.hierarchy.domains == 1
        return self._relaxed is router or (router.has_lp and (is_small or is_flat))

    def _router_for(self, cluster: Cluster, sketch: Sketch | None, symmetry: Shifts | None = None) -> Router:
        symmetry = symmetry or (sketch.symmetry_for(cluster) if sketch else cluster.symmetry)
        if self.kind.rooted:
            symmetry = Shifts.trivial(cluster.ranks)
        allows = None if sketch is None else partial(self._allows, sketch)
        both_ways = self.kind is Kind.ALLREDUCE
        network = Network(cluster, symmetry, allows, both_ways=both_ways)
        demand, root = Demand.of(self.kind, symmetry, self.root), self.root if self.kind.rooted else None
        cut_us = (
            allreduce_bound_us(cluster) * cluster.ranks if both_ways else cut_bound_us(cluster, demand, root)
        )
        return Router(network, demand, root, cut_us, self.budget, self.templates, self.thoroughness)

    def _allows(self, sketch: Sketch, src: Ints, dst: Ints) -> Bools:
        """Whether a route may have this hop, given the directions in which the collective runs it."""
        if self.kind is Kind.ALLREDUCE:
            return sketch.allows(self.cluster, src, dst) & sketch.allows(self.cluster, dst, src)
        return sketch.allows(self.cluster, *((dst, src) if runs_backwards(self.kind) else (src, dst)))

    def _routed(self, goal: Goal, fits: Fits) -> Iterator[Schedule]:
        solutions = self._solutions(goal)
        if self.kind is Kind.ALLREDUCE:
            if self._any_split and not self._solves_directly and self._routes > FEW_CHUNKS_HOPS:
                best = self._best_healthy(goal)[:4]
                solutions = _in_turn([dealt_then_repaired(each, self._router, goal, fits) for each in best])
            else:
                solutions = for_allreduce(_distinct(solutions), self._router, goal, fits, self._any_split)
        for solution in _distinct(solutions):
            yield from self._ordered(solution.routing, self._relaxed.network)
            if solution.split in goal.splits:
                yield from self._slots.schedules(solution.split)

    def _solutions(self, goal: Goal) -> Iterator[Solution]:
        """Of the cluster as it is, and those of the healthy one, repaired."""
        streams = [self._solutions_of(self._router, goal)] if self._solves_directly else []
        if self._relaxed is not self._router:
            best = self._best_healthy(goal)[: max(1, min(4, _REPAIRED_HOPS // self.cluster.ranks**2))]
            streams = [repaired(each.routing, each.split, self._router, goal) for each in best] + streams
        return _in_turn(streams)

    def _best_healthy(self, goal: Goal) -> list[Solution]:
        """The best solution of each family for the healthy cluster, the quickest first."""
        healthy = self._solutions_of(self._relaxed, goal)
        until = self.budget.spent + _HEALTHY_WORK * self.thoroughness
        found = [next(healthy), *takewhile(lambda _: self.budget.lasts(until), healthy)]
        families = {each.routing.name: None for each in sorted(_distinct(found), key=goal.badness)}
        return [
            min((each for each in found if each.routing.name == name), key=goal.badness) for name in families
        ]

    def _solutions_of(self, router: Router, goal: Goal) -> Iterator[Solution]:
        is_alltoall = self.kind is Kind.ALLTOALL
        others = (
            gathered(router, goal) if is_alltoall and self.templates and goal.splits[0] == 1 else iter(())
        )
        for solution in _in_turn([router.solutions(goal), others]):
            yield solution
            if is_alltoall and router.hierarchy.domains > 1 and solution.routing.name == "multipath":
                whole = Pool.whole(router.network, solution.routing.reversed().routes)
                if whole.usable:
                    yield router.solution("multipath", whole, solution.split, goal)

    def _ordered(self, routing: Routing, network: Network) -> Iterator[Schedule]:
        """Transfers over the network coalesced; for an allreduce, all of them too; and none."""
        ways = [Coalesce.FAR, Coalesce.NONE] if self.cluster.ranks <= _UNCOALESCED_RANKS else [Coalesce.FAR]
        if self.kind is Kind.ALLREDUCE:
            ways = [Coalesce.ALL, *ways[:-1]]
        elif not isinstance(routing.routes, Trees) and routing.name != "multipath":
            ways = ways[:1]
        seen: list[Ints] = []
        for way in ways:
            step = routing.steps(network, way)
            self.budget.spend(1 + len(step) / 3000)
            if any(np.array_equal(step, other) for other in seen):
                continue
            seen.append(step)
            yield routing.schedule(self.kind, step, self.root)
            is_small = len(routing.routes) * routing.symmetry.order < self.cluster.ranks
            if way is Coalesce.ALL and is_small and np.count_nonzero(step == 0) <= _MAX_EXCHANGE:
                yield from filter(self._is_reachable, [routing.exchanged(step)])

    def _others(self, goal: Goal, fits: Fits) -> Iterator[Schedule]:
        """Templates that are not routed: exchanges of partial sums, and the textbook's."""
        if self.templates and self._any_split:
            names = ("doubling", "tree") if self.cluster.ranks <= _BASELINE_RANKS else ()
            textbook = (BASELINES[name](self.cluster, self.kind, self.root, fits) for name in names)
            for schedule in chain(self._exchanges(fits) if self.kind is Kind.ALLREDUCE else (), textbook):
                if fits(schedule.collective.buffer_chunks) and self._is_reachable(schedule):
                    yield schedule

    def _exchanges(self, fits: Fits) -> Iterator[Schedule]:
        hierarchy = self._router.hierarchy
        if (grid := hierarchy.grid()) is not None:
            yield from exchange_schedules(grid, allreduce_splits(grid.shape[1], fits)[:3])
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


def _distinct(solutions: Iterable[Solution]) -> Iterator[Solution]:
    seen = set()
    for solution in solutions:
        routing = solution.routing
        if (key := (routing.symmetry.order, np.sort(route_hashes(routing.routes)).tobytes())) not in seen:
            seen.add(key)
            yield solution


def _in_turn(streams: list[Iterator[_Item]]) -> Iterator[_Item]:
    """One from each, again and again, so that none uses up the budget before the others have begun."""
    while streams:
        if (item := next(streams[0], None)) is not None:
            streams.append(streams[0])
            yield item
        del streams[0]
