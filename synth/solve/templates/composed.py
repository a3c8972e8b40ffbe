"""Trees and paths composed level by level: quick to make, and often hard to beat."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from synth.arrays import Ints
from synth.shifts import Shifts
from synth.solve.routing.network import Network
from synth.solve.routing.pricing import shortest_trees
from synth.solve.routing.routes import Trees, rerooted
from synth.solve.templates import patterns
from synth.solve.templates.hierarchy import Hierarchy, Spread, rotating, tabulated

SolveDomain = Callable[[Network], list[Trees]]
"""Good sets of trees for one domain on its own, each with a tree from every member."""

_MAX_DOMAIN = 160


def composed_trees(
    network: Network, hierarchy: Hierarchy, origins: Ints, solve_domain: SolveDomain
) -> Iterator[tuple[str, Trees]]:
    """Each pattern between the domains, with each way to spread inside one."""
    if hierarchy.domains == 1:
        for name, pattern in hierarchy.patterns():
            yield name, hierarchy.trees(origins, rotating(pattern), rotating(pattern))
        return
    insides = [rotating(patterns.star)]
    if uneven := _uneven_domains(network, hierarchy):
        solved = [solve_domain(domain) for domain in uneven]
        insides = [
            tabulated([ways[way % len(ways)] for ways in solved]) for way in range(max(map(len, solved)))
        ]
    for name, pattern in hierarchy.patterns():
        for inside in insides:
            yield f"hierarchical-{name}", hierarchy.trees(origins, rotating(pattern), inside)
        if pattern is patterns.chain or (pattern is not patterns.star and hierarchy.domain_size.max() > 16):
            yield f"nested-{name}", hierarchy.trees(origins, rotating(pattern), rotating(pattern))


def handed_over(trees: Trees, root: int) -> Trees:
    """Trees of other origins as trees of `root`, which first hands the chunk to each origin."""
    rows = zip(trees.ranks, trees.origin.tolist(), strict=True)
    return Trees(np.array([row if origin == root else rerooted(row, origin, root) for row, origin in rows]))


def inside_paths(network: Network, hierarchy: Hierarchy) -> Spread:
    """How a chunk reaches one rank of its domain: directly, or where links differ, along the fastest."""
    domains = _uneven_domains(network, hierarchy) if hierarchy.domains > 1 else []
    trees = []
    for domain in domains:
        byte_us = domain.edges.connections.byte_us[domain.edges.row]
        trees.append(shortest_trees(domain, byte_us + byte_us.max(initial=0) / 100, np.arange(domain.ranks)))
    return tabulated(trees) if trees else rotating(patterns.star)


def _uneven_domains(network: Network, hierarchy: Hierarchy) -> list[Network]:
    """A domain of each size, if any has pairs that are slower than others or cannot talk."""
    if hierarchy.domain_size.max() > _MAX_DOMAIN:
        return []
    domains = [
        Network(network.cluster, Shifts.trivial(len(members)), members=members, both_ways=network.both_ways)
        for members in hierarchy.sample_domains()
    ]
    if all(map(_is_even, domains)) or not all(map(_is_connected, domains)):
        return []
    return domains


def _is_even(domain: Network) -> bool:
    byte_us = domain.edges.connections.byte_us[domain.edges.row]
    return len(byte_us) == domain.ranks * (domain.ranks - 1) and len(np.unique(byte_us)) <= 1


def _is_connected(domain: Network) -> bool:
    edges = domain.edges
    graph = csr_array((np.ones(len(edges.src)), (edges.src, edges.dst)), (domain.ranks,) * 2)
    return bool(connected_components(graph)[0] == 1)
