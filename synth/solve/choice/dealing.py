"""The chunks of an allreduce belong to no rank, so any number of them can be dealt out to its trees."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from synth.arrays import sort_order
from synth.shifts import Shifts
from synth.solve.ordering.steps import Routing, route_hashes
from synth.solve.repair.adapting import repaired
from synth.solve.router import Goal, Router, Solution
from synth.solve.routing.demand import Fits, allreduce_splits
from synth.solve.routing.routes import Routes
from synth.solve.templates.hierarchy import Hierarchy

FEW_CHUNKS_HOPS = 1 << 18
"""The most hops of an allreduce that is repaired: a chunk for each of 512 ranks."""

_MAX_HOPS = 1 << 20
_SMALL_BYTES = 1 << 22
_REBALANCED_RANKS = 16
_HOPELESS = 2.0  # times the best estimate


def for_allreduce(
    solutions: Iterable[Solution], router: Router, goal: Goal, fits: Fits, any_split: bool
) -> Iterator[Solution]:
    """The solutions whose chunk count fits, and the trees of the others dealt out to a count that does.

    A small message is also dealt out to one chunk, and to one for each rail: fewer chunks, fewer messages.
    """
    network, ranks, rails = router.network, router.network.ranks, int(router.hierarchy.domain_size.max())
    whole = replace(router, network=replace(network, symmetry=Shifts.trivial(ranks)))
    goal, best_us, few = replace(goal, share_bytes=goal.share_bytes * ranks), np.inf, set()
    if any_split and goal.share_bytes <= _SMALL_BYTES:
        few = {1, max(filter(fits, range(1, rails + 1))), next(filter(fits, range(rails, 2 * rails)), 1)}
    for solution in solutions:
        best_us = min(best_us, solution.estimate.time_us)
        nearest, *evener = allreduce_splits(ranks * solution.split, fits)
        counts = [nearest]
        if solution.split == 1 and solution.estimate.time_us < _HOPELESS * best_us:
            counts += [chunks for chunks in evener if chunks * ranks <= _MAX_HOPS]
            counts += [chunks for chunks in sorted(few) if chunks < ranks]
        for chunks in dict.fromkeys(counts):
            if chunks == ranks * solution.split:
                yield solution
                continue
            routes = _dealt(solution.routing, router.hierarchy, chunks)
            yield (result := whole.solution(solution.routing.name, routes, chunks, goal))
            if solution.split > 1 and ranks <= _REBALANCED_RANKS and solution.estimate.time_us == best_us:
                yield whole.rebalanced(result, router.cut_us / ranks, goal)


def dealt_then_repaired(healthy: Solution, router: Router, goal: Goal, fits: Fits) -> Iterator[Solution]:
    """For so many ranks that a chunk for each would take too many detours, and too many steps."""
    ranks = router.network.ranks
    network = replace(router.network, symmetry=Shifts.trivial(ranks))
    router = replace(router, network=network, cut_us=router.cut_us / ranks)
    is_small = goal.share_bytes * ranks <= _SMALL_BYTES
    most = int(router.hierarchy.domain_size.max()) if is_small else FEW_CHUNKS_HOPS // ranks
    chunks = max(filter(fits, range(1, most + 1)))
    routing = Routing(
        healthy.routing.name, _dealt(healthy.routing, router.hierarchy, chunks), network.symmetry
    )
    return repaired(routing, chunks, router, Goal(goal.share_bytes * ranks, (chunks,), goal.max_peers))


def _dealt(routing: Routing, hierarchy: Hierarchy, chunks: int) -> Routes:
    """Trees for an allreduce of any number of chunks, whose owners take turns.

    The chunks of one rail become neighbours, so that they can travel through a domain as one range.
    """
    symmetry, routes = routing.symmetry, routing.routes
    order = sort_order(symmetry.orbit(routes.origin), route_hashes(routes))
    split = len(routes) // len(symmetry.representatives)
    turn, place = np.divmod(np.arange(chunks), symmetry.ranks)
    owner = sort_order(hierarchy.domain)[place]
    # An owner with fewer chunks than routes takes an even sample of them, and one with more repeats them.
    piece = (2 * turn + 1) * split // (2 * np.bincount(owner)[owner])
    route = order[symmetry.orbit(owner) * split + piece]
    layout = sort_order(hierarchy.rail[owner], owner, turn)
    return routes[route[layout]].shifted(symmetry, symmetry.offset(owner[layout]))
