"""The cheapest routes under a price for each edge."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from synth.arrays import Floats, Ints
from synth.errors import InfeasibleError
from synth.solve.routing.arborescence import cheapest_trees
from synth.solve.routing.demand import Demand
from synth.solve.routing.network import Network
from synth.solve.routing.routes import NO_PARENT, Routes, Trees, sum_to_root

_SWEEPS = 16
_TYPICAL_BYTES = 1 << 10


def shortest_routes(network: Network, demand: Demand) -> Iterator[tuple[str, Routes]]:
    """The routes of least latency, and those that avoid slow links."""
    connections, row = network.edges.connections, network.edges.row
    hop_us, byte_us = connections.hop_us[row] + 1e-6, connections.byte_us[row]
    hop_us, byte_us = hop_us / hop_us.max(), byte_us / byte_us.max()
    for name, price in (("fewest-hops", hop_us + byte_us / 100), ("fastest-links", byte_us + hop_us / 100)):
        trees = shortest_trees(network, price, demand.origins)
        yield name, trees if demand.multicast else trees.paths()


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


def sharing_trees(network: Network, origins: Ints, patience: float) -> Trees:
    """Trees that open few connections. Each pays once for its messages, so all trees like to use it again.

    This is Prim's method with some of Dijkstra's: an edge also costs its arrival time, over `patience`.
    """
    edges, ranks, row = network.edges, network.ranks, np.arange(len(origins))
    connection = np.full((ranks, ranks), -1)  # the last of each table stands for no edge
    connection[edges.src, edges.dst] = edges.row
    hop_us = np.append(edges.connections.hop_us + edges.connections.byte_us * _TYPICAL_BYTES, np.inf)
    opening_us = np.append(edges.connections.message_us, np.inf)
    parent, arrival_us = np.full((len(origins), ranks), NO_PARENT), np.full((len(origins), ranks), np.inf)
    arrival_us[row, origins] = 0
    for _ in range(ranks - 1):
        cost_us = (opening_us + hop_us)[connection] + arrival_us[:, :, None] / patience
        cost_us = np.where(np.isfinite(arrival_us)[:, None, :], np.inf, cost_us)
        src, dst = np.divmod(cost_us.reshape(len(origins), -1).argmin(axis=1), ranks)
        parent[row, dst], arrival_us[row, dst] = src, arrival_us[row, src] + hop_us[connection[src, dst]]
        opening_us[connection[src, dst]] = 0
    return Trees(parent)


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
