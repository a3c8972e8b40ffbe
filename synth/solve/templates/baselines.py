"""Textbook algorithms, for comparison and as first incumbents.

They ignore rates. Where one names a pair that cannot talk, the chunk takes a detour.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from synth.arrays import Ints
from synth.errors import InfeasibleError
from synth.kinds import Kind
from synth.schedule import Schedule
from synth.shifts import Shifts
from synth.solve.linear import Linear
from synth.solve.ordering.steps import Coalesce, Routing
from synth.solve.repair.local_search import detoured
from synth.solve.routing.demand import Demand, Fits, allreduce_splits, anything_fits
from synth.solve.routing.network import Network
from synth.solve.routing.routes import NO_PARENT, Routes, Trees
from synth.solve.templates import patterns
from synth.solve.templates.exchanges import butterfly
from synth.topology.model import Cluster

MAX_MOVES = 1 << 23
_CIRCUIT_EDGES = 5000
_CIRCUIT_SECONDS = 0.5  # of deterministic time


def ring(cluster: Cluster, kind: Kind, root: int = 0, fits: Fits = anything_fits) -> Schedule:
    order = _ring_order(_whole(cluster))
    return _from_pattern("ring", patterns.chain, cluster, kind, root, fits, order)


def tree(cluster: Cluster, kind: Kind, root: int = 0, fits: Fits = anything_fits) -> Schedule:
    """Binary trees. Allreduce has two, in which the leaves of one are the inner ranks of the other."""
    if kind is not Kind.ALLREDUCE:
        return _from_pattern("tree", patterns.binary, cluster, kind, root, fits)
    trees = _rotated(
        patterns.binary, np.arange(cluster.ranks), np.arange(2 if fits(2) else 1) % cluster.ranks
    )
    return _finished("tree", trees, cluster, kind, root)


def doubling(cluster: Cluster, kind: Kind, root: int = 0, fits: Fits = anything_fits) -> Schedule:
    """Partners differ in one bit. On other than a power of two they are a power of two apart."""
    ranks = np.arange(cluster.ranks)
    if kind is Kind.ALLREDUCE:
        schedule = butterfly("doubling", ranks, [2] * (cluster.ranks.bit_length() - 1))
        if _whole(cluster).can_talk(schedule.moves.src, schedule.moves.dst).all():
            return schedule
    if cluster.ranks & (cluster.ranks - 1):
        return _from_pattern("doubling", patterns.radix(2), cluster, kind, root, fits)
    origins = _origins("doubling", cluster, kind, root, fits)[:, None]
    parents = patterns.radix(2)(ranks ^ origins, np.array(cluster.ranks)) ^ origins
    return _finished("doubling", Trees(np.where(ranks == origins, NO_PARENT, parents)), cluster, kind, root)


def allpairs(cluster: Cluster, kind: Kind, root: int = 0, fits: Fits = anything_fits) -> Schedule:
    return _from_pattern("allpairs", patterns.star, cluster, kind, root, fits)


BASELINES: dict[str, Callable[..., Schedule]] = {f.__name__: f for f in (ring, tree, doubling, allpairs)}


def _whole(cluster: Cluster) -> Network:
    return Network(cluster, Shifts.trivial(cluster.ranks))


def _from_pattern(
    name: str,
    pattern: patterns.Pattern,
    cluster: Cluster,
    kind: Kind,
    root: int,
    fits: Fits,
    order: Ints | None = None,
) -> Schedule:
    origins = _origins(name, cluster, kind, root, fits)
    trees = _rotated(pattern, np.arange(cluster.ranks) if order is None else order, origins)
    return _finished(name, trees, cluster, kind, root)


def _origins(name: str, cluster: Cluster, kind: Kind, root: int, fits: Fits) -> Ints:
    if kind.rooted:
        return np.array([root])
    _require_few_moves(name, cluster.ranks**2)
    chunks = allreduce_splits(cluster.ranks, fits)[0] if kind is Kind.ALLREDUCE else cluster.ranks
    return np.arange(chunks) * cluster.ranks // chunks


def _rotated(pattern: patterns.Pattern, order: Ints, origins: Ints) -> Trees:
    """The pattern along `order`, started at each origin."""
    place = np.argsort(order)
    start = place[origins][:, None]
    member = (place - start) % len(order)
    parents = order[(pattern(member, np.array(len(order))) + start) % len(order)]
    return Trees(np.where(member == 0, NO_PARENT, parents))


def _finished(name: str, trees: Trees, cluster: Cluster, kind: Kind, root: int) -> Schedule:
    network = _whole(cluster)
    routes: Routes = trees
    if not Demand.of(kind, network.symmetry, root).multicast:
        _require_few_moves(name, int((trees.hops.depth + 1).sum()))
        routes = trees.paths()
    routing = Routing(name, detoured(network, routes), network.symmetry)
    coalesce = Coalesce.ALL if name == "doubling" else Coalesce.NONE
    return routing.schedule(kind, routing.steps(network, coalesce), root)


def _require_few_moves(name: str, moves: int) -> None:
    if moves > MAX_MOVES:
        raise InfeasibleError(
            f"The {name} algorithm needs {moves:,} moves here, past the limit of {MAX_MOVES:,} for a "
            "schedule without symmetry. Leave the algorithm to the solver."
        )


def _ring_order(network: Network) -> Ints:
    """The ranks in their own order if that closes, or else along a quick cycle of pairs that can talk."""
    ranks = np.arange(network.ranks)
    connections, row = network.connections(ranks, np.roll(ranks, -1))
    if connections.usable[row].all() or network.ranks * network.degree > _CIRCUIT_EDGES or network.ranks < 3:
        return ranks
    edges, linear = network.edges, Linear()
    taken, byte_us = linear.variables(np.ones(len(edges.src))), edges.connections.byte_us[edges.row]
    linear.circuit(edges.src, edges.dst, taken)
    linear.minimize(taken, 16 * byte_us / byte_us.max())
    if (values := linear.improve(_CIRCUIT_SECONDS)[0]) is None:
        return ranks
    following = edges.dst[values[taken] > 0]
    for place in range(1, network.ranks):
        ranks[place] = following[ranks[place - 1]]
    return ranks
