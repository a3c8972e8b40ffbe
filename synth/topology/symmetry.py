"""The shifts that map a machine onto itself.

The hierarchy suggests shifts of regions, pods, leaves and nodes, and a search adds those inside a node.
Each is then checked on the whole graph, so a fault or an irregular fabric keeps just what is true of it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from synth.arrays import Ints, group_rows, runs
from synth.shifts import Shifts
from synth.topology.automorphisms import Graph, confirmed, enlarged, generator
from synth.topology.cables import components
from synth.topology.machine import Machine


def find_symmetry(machine: Machine, tiers: Sequence[Ints], known: Ints | None) -> tuple[Shifts, Ints]:
    """The group, and the orbit of each link. `tiers` give each rank's group, innermost first."""
    graph, links = _graph(machine), 2 * len(machine.cables)
    ranks = np.arange(len(machine.gpu_of_rank))
    if known is not None:
        grid = known
    elif machine.network is None:
        grid = _searched(graph, tiers)
    else:
        nodes, kinds = _node_grids(machine, graph)
        first = np.array([node.flat[0] for node in nodes])
        grid = _stacked(nodes, kinds, [tier[first] for tier in tiers])
    grid, images = confirmed(graph, grid)
    moved = np.concatenate([ranks[:0], *(image[:links] for image in images)])
    return Shifts(grid), components(links, np.tile(np.arange(links), len(images)), moved)


def _graph(machine: Machine) -> Graph:
    """The links, then edges for all else that decides a path: a GPU's node and its NIC."""
    cables, gpus = machine.cables, machine.vertex_of_rank
    figures = [np.unique(column, return_inverse=True)[1] for column in (cables.gbs, cables.latency_us)]
    if machine.network:
        figures.append(np.pad(machine.network.outage, (machine.first_network_link // 2, 0)))
    ends = [(cables.a, cables.b)]
    colours = [2 + group_rows(cables.kind, cables.count, cables.tier, *figures)[1]]
    if machine.network:
        has_nic = machine.rail_of_rank >= 0
        ends.append((gpus, machine.vertices + machine.host_of_rank))
        ends.append((gpus[has_nic], machine.nic_vertex_of_rank[has_nic]))
        colours += [np.full(len(a), colour) for colour, (a, _) in enumerate(ends[1:])]
    pairs = np.hstack(ends).T
    colour = np.concatenate(colours).repeat(2)
    return Graph(machine.vertices + len(machine.hosts), gpus, pairs.ravel(), pairs[:, ::-1].ravel(), colour)


def _searched(graph: Graph, tiers: Sequence[Ints]) -> Ints:
    """The best grid for a graph of any shape, with the axes that cross the outer tiers first."""
    ranks = len(graph.vertex_of_rank)
    stacked = _stacked(list(np.arange(ranks)[:, None]), graph.looks.tolist(), tiers)
    grid = enlarged(graph, confirmed(graph, stacked)[0], tiers)
    crossed = {a: sum(bool(np.any(t[generator(grid, a)] != t)) for t in tiers) for a in range(1, grid.ndim)}
    return grid.transpose(0, *sorted(crossed, key=lambda axis: -crossed[axis]))


def _node_grids(machine: Machine, graph: Graph) -> tuple[list[Ints], list[Hashable]]:
    """For each node with ranks: their grid, and a value that only nodes alike in ranks and faults share."""
    order = np.argsort(machine.gpu_of_rank)
    nodes: list[Ints] = [order[rows] for rows in runs(machine.host_of_rank[order])]
    members = [(machine.gpu_of_rank[ranks] % machine.node.gpus).tobytes() for ranks in nodes]
    cables, hosts = machine.cables, machine.host_of_rank[[ranks[0] for ranks in nodes]].tolist()
    rate_gbs = np.bincount(cables.tail, cables.gbs.repeat(2), machine.vertices)[: machine.first_switch]
    rate_gbs = rate_gbs.reshape(len(machine.hosts), -1)[:, ~machine.node.relays]
    kinds: list[Hashable] = [
        (own, rate_gbs[host].tobytes()) for own, host in zip(members, hosts, strict=True)
    ]
    if len(set(members)) > 1:
        return nodes, kinds
    first_link, links = hosts[0] * 2 * len(machine.node.cables), 2 * len(machine.node.cables)
    ours = machine.vertex_of_rank[nodes[0]]
    edges = np.isin(graph.tail, ours) | np.isin(graph.head, ours)
    edges[first_link : first_link + links] = True
    vertices, ends = np.unique([graph.tail[edges], graph.head[edges]], return_inverse=True)
    tail, head = ends.reshape(2, -1)
    inside = Graph(len(vertices), np.searchsorted(vertices, ours), tail, head, graph.colour[edges])
    local = _searched(inside, [machine.rail_of_rank[nodes[0]]])
    return [ranks[local] for ranks in nodes], kinds


def _stacked(grids: list[Ints], kinds: Sequence[Hashable], tiers: Sequence[Ints]) -> Ints:
    """One grid from those of the parts. Each tier adds an axis that shifts like parts within each group."""
    first = np.arange(len(grids))
    for tier in [*tiers, np.zeros(len(grids), np.int64)]:
        groups: dict[int, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
        for part, (group, kind) in enumerate(zip(tier[first].tolist(), kinds, strict=True)):
            groups[group][kind].append(part)
        if len(groups) == len(grids):
            continue
        length = math.gcd(*(len(parts) for group in groups.values() for parts in group.values()))
        number = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
        ordered = [sorted(group.items(), key=lambda item: number[item[0]]) for group in groups.values()]
        grids = [
            np.concatenate([_axis([grids[p] for p in parts], length) for _, parts in o]) for o in ordered
        ]
        kinds = [tuple((number[kind], len(parts)) for kind, parts in group) for group in ordered]
        first = first[[group[0][1][0] for group in ordered]]
    return grids[0]


def _axis(grids: list[Ints], length: int) -> Ints:
    inner = grids[0].shape[1:]
    return np.array(grids).reshape(-1, length, *grids[0].shape).swapaxes(1, 2).reshape(-1, length, *inner)
