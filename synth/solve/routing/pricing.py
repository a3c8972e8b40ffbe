"""The cheapest routes under a price for each edge."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from synth.arrays import Floats, Ints
from synth.errors import InfeasibleError
from synth.solve.routing.arborescence import cheapest_trees
from synth.solve.routing.network import Network
from synth.solve.routing.routes import NO_PARENT, Trees, sum_to_root

_SWEEPS = 16


def shortest_trees(network: Network, price: Floats, origins: Ints) -> Trees:
    """From each origin, the cheapest path to every rank. Prices must be positive."""
    edges = network.edges
    graph = csr_array((price, (edges.src.astype(np.int32), edges.dst.astype(np.int32))), (network.ranks,) * 2)
    distance, parent = dijkstra(graph, indices=origins, return_predecessors=True)
    for origin, lost in np.argwhere(np.isinf(distance))[:1]:
        raise InfeasibleError(f"No route leads from rank {origins[origin]} to rank {lost}. Allow more pairs.")
    return Trees(np.maximum(parent, NO_PARENT).astype(np.int64))


def spanning_trees(network: Network, price: Floats, origins: Ints) -> Trees:
    """From each origin, the tree whose edges cost least in all."""
    edges = network.edges
    cost = np.full((network.ranks,) * 2, (price.max() + 1) * network.ranks)
    cost[edges.src, edges.dst] = price
    return cheapest_trees(cost, origins)


def shallower(network: Network, trees: Trees, price: Floats, price_per_hop: float) -> Trees:
    """Hang ranks nearer to the origin, wherever that costs less than `price_per_hop` for each hop saved.

    A rank only ever takes a parent that is shallower than itself, so all can move at once without a cycle.
    """
    edges = network.edges
    order = np.argsort(edges.dst, kind="stable")
    src, dst, price = edges.src[order], edges.dst[order], price[order]
    receivers, starts, group = np.unique(dst, return_index=True, return_inverse=True)
    parent, row = trees.ranks, np.arange(len(trees))[:, None]
    for _ in range(_SWEEPS):
        flat = np.where(parent == NO_PARENT, NO_PARENT, parent + row * network.ranks).ravel()
        depth = sum_to_root(flat, np.ones(len(flat))).reshape(parent.shape)
        above = depth[:, src]
        cost = np.where(above < depth[:, dst], price + price_per_hop * above, np.inf)
        cost -= (parent[:, dst] == src) * (price_per_hop / 4)  # a tie keeps the parent
        cheapest = cost == np.minimum.reduceat(cost, starts, axis=1)[:, group]
        edge = np.minimum.reduceat(np.where(cheapest, np.arange(len(src)), len(src)), starts, axis=1)
        moved = parent.copy()
        moved[:, receivers] = np.where(parent[:, receivers] == NO_PARENT, NO_PARENT, src[edge])
        if np.array_equal(moved, parent):
            break
        parent = moved
    return Trees(parent)
