"""Routings that a router cannot offer by itself, because they need less symmetry than it works under."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from synth.arrays import sort_order
from synth.shifts import Shifts
from synth.solve.ordering.steps import Routing, route_hashes
from synth.solve.repair.local_search import detoured
from synth.solve.router import Offer, Request, Router
from synth.solve.routing.demand import Fits, allreduce_splits
from synth.solve.routing.network import Network
from synth.solve.routing.pool import Pool
from synth.solve.routing.routes import Routes, for_subgroup
from synth.solve.templates.composed import inside_paths
from synth.solve.templates.hierarchy import Hierarchy

_MAX_GATHERED_RANKS = 2048
_MAX_DEALT_HOPS = 1 << 22
_HOPS_PER_DEAL = 20_000  # the fixed work of one
_SMALL_BYTES = 1 << 22
_POLISHED_RANKS = 16
_MAX_STALLS = 4
_MAX_REPAIRED_HOPS = 1 << 17  # beyond, a repaired routing is not split any finer


def gathered(router: Router, share_bytes: float) -> Iterator[Offer]:
    """All-to-all with one message for each pair of domains. Its rails differ, so only domains may shift."""
    network, hierarchy = router.network, router.hierarchy
    if hierarchy.domains <= 4 or hierarchy.domain_size.min() == 1 or network.ranks > _MAX_GATHERED_RANKS:
        return
    outer = Network(network.cluster, _between_domains(network.symmetry, hierarchy), network.allows)
    paths = hierarchy.gathered_paths(
        np.sort(outer.symmetry.representatives), inside_paths(network, hierarchy)
    )
    if (whole := Pool.whole(outer, paths)).usable:
        yield Offer.of("gather-send-scatter", whole, 1, share_bytes)


def repaired(offer: Offer, router: Router, request: Request) -> Iterator[Offer]:
    """An offer for the healthy, unconstrained cluster, mended for the router's, in ever finer splits."""
    network, size, routing = router.network, request.share_bytes, offer.routing
    routes = routing.routes
    if router.root is None:
        routes = for_subgroup(routes, routing.symmetry, network.symmetry)
    name, best_us = routing.name.removesuffix("-repaired") + "-repaired", np.inf
    for split in (split for split in request.splits if split % offer.split == 0):
        finer = routes[np.repeat(np.arange(len(routes)), split // offer.split)]
        whole = Pool.whole(network, detoured(network, finer, router.cut_us * split))
        result = Offer.of(name, whole, split, size)
        if not router.within_reach(result, router.cut_us, size):
            result = min(result, router.polished(result, router.cut_us, size, _MAX_STALLS), key=_time_us)
        yield result
        stalled = split >= 8 * offer.split and _time_us(result) > best_us * (1 - router.effort.gap)
        best_us = min(best_us, _time_us(result))
        too_fine = 2 * len(finer.hops.src) > _MAX_REPAIRED_HOPS
        if router.within_reach(result, router.cut_us, size) or stalled or too_fine or router.stop.due():
            return


def for_allreduce(
    offers: list[Offer], router: Router, share_bytes: float, fits: Fits, any_split: bool
) -> Iterator[Offer]:
    """The offers whose chunk count fits, and the trees of the others dealt out to a count that does.

    A small message is also dealt out to one chunk, and to one for each rail: fewer chunks, fewer messages.
    """
    ranks, size_bytes = router.network.ranks, share_bytes * router.network.ranks
    network = Network(router.network.cluster, Shifts.trivial(ranks), router.network.allows, both_ways=True)
    few = {1, int(router.hierarchy.domain_size.max())} if any_split and size_bytes <= _SMALL_BYTES else set()
    work = 0
    for place, offer in enumerate(offers):
        nearest, *evener = allreduce_splits(ranks * offer.split, fits)
        counts = [nearest]
        if offer.split == 1:
            counts += [chunks for chunks in evener if chunks * ranks <= _MAX_DEALT_HOPS // 4]
            counts += [chunks for chunks in sorted(few) if chunks < ranks and fits(chunks)]
        for chunks in counts:
            if chunks == ranks * offer.split:
                yield offer
            elif not work or (work < _MAX_DEALT_HOPS and not router.stop.due()):
                work += chunks * ranks + _HOPS_PER_DEAL
                whole = Pool.whole(network, _dealt(offer.routing, router.hierarchy, chunks))
                yield (result := Offer.of(offer.routing.name, whole, chunks, size_bytes))
                if offer.split > 1 and ranks <= _POLISHED_RANKS and place < 2:
                    yield replace(router, network=network).polished(result, router.cut_us / ranks, size_bytes)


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


def _time_us(offer: Offer) -> float:
    return offer.estimate.time_us


def _between_domains(symmetry: Shifts, hierarchy: Hierarchy) -> Shifts:
    """The subgroup without the axes that run inside a domain."""
    domains = hierarchy.domain[symmetry.grid]
    inner = [axis for axis in range(1, domains.ndim) if not np.diff(domains, axis=axis).any()]
    grid = np.moveaxis(symmetry.grid, inner, range(1, len(inner) + 1))
    return Shifts(grid.reshape(-1, *grid.shape[len(inner) + 1 :])) if inner else symmetry
