"""Pictures of the cluster: the inside of one node, and the network with each node as a dot."""

from __future__ import annotations

from collections.abc import Sequence

import igraph
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.sparse import coo_array, csgraph

from synth.arrays import Bools, Floats, Ints
from synth.report.drawing import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED, WIDTH_INCHES, label, picture
from synth.topology.cables import Cables
from synth.topology.model import Cluster, LinkKind

MAX_DRAWN_PARTS = 1024

_KIND_COLOURS = {LinkKind.NVLINK: GREEN, LinkKind.XGMI: GREEN, LinkKind.PCIE: PURPLE, LinkKind.NETWORK: GREY}
_MAX_NAMED = 48
_MAX_BOXES_IN_ROW = 16
_MAX_VECTOR_LINES = 400


@picture
def node_picture(cluster: Cluster) -> Figure:
    """The first node with a fault inside, or else the first. A listed or generated graph is one node."""
    machine = cluster.machine
    host = min(machine.damaged, default=0)
    node = machine.damaged.get(host, machine.node)
    cables, size = node.cables, len(node.names)
    unwired = np.flatnonzero((node.rail_of_gpu >= 0) & ~node.is_wired)
    to_nic = np.array([unwired, node.gpus + node.rail_of_gpu[unwired]])
    ends = np.array([cables.a, cables.b])
    in_row = size <= MAX_DRAWN_PARTS and (node.gpus <= 8 or bool(node.relays.any()))
    if in_row:
        places = _in_row(size, node.gpus, ends, cables.kind <= LinkKind.XGMI, to_nic)
    else:
        places = _placed(size, ends, to_nic)
    has_boxes = node.gpus <= _MAX_BOXES_IN_ROW if in_row else size <= _MAX_NAMED
    figure = Figure((WIDTH_INCHES, 3.2 if in_row else 3.8 if size <= 20 else 5.5))
    axes = figure.subplots()
    _draw_lines(axes, places[to_nic.T], "GPU to its NIC", color=GREY, linestyle=":", linewidth=1)
    _draw_cables(axes, _arched(places[ends.T]) if in_row else places[ends.T], cables, machine.node.cables.gbs)
    part = np.arange(size)
    has_rank = np.isin(host * size + part, machine.vertex_of_rank)
    sorts = (
        ("GPU", has_rank, BLUE),
        ("GPU without a rank", (part < node.gpus) & ~has_rank, GREY),
        ("NIC", (part >= node.gpus) & ~node.relays, ORANGE),
        ("switch", node.relays, INK),
    )
    for name, chosen, colour in sorts:
        _draw_dots(axes, places[chosen], name, colour, 7 if size <= 128 else 3)
        for vertex in np.flatnonzero(chosen) if has_boxes else ():
            x, y = places[vertex]
            box = {"boxstyle": "round", "facecolor": "white", "edgecolor": colour, "linewidth": 1.3}
            axes.text(x, y, label(node.names[vertex], 14), ha="center", va="center", bbox=box, size=8)
    if in_row and not has_boxes:
        _name_layers(axes, places, node.names)
    title = f"Inside {label(machine.hosts[host])}" if len(machine.hosts) > 1 else ""
    return _finished(figure, axes, title + f" (only {MAX_DRAWN_PARTS:,} parts)" * (size > MAX_DRAWN_PARTS))


@picture
def network_picture(cluster: Cluster) -> Figure:
    """Switches stand above the nodes, as high as they are far from them."""
    machine = cluster.machine
    assert machine.network
    cables, hosts = machine.network.cables, len(machine.hosts)
    names, ends = [*machine.hosts, *machine.network.switches], np.array([cables.a, cables.b])
    in_host = ends < machine.first_switch
    ends = np.where(in_host, ends // len(machine.node.names), ends - machine.first_switch + hosts)
    places = _layered(len(names), hosts, ends)
    figure = Figure((WIDTH_INCHES, 1.2 + 1.1 * float(np.nanmax(places[:, 1]))))
    axes = figure.subplots()
    healthy_gbs = cluster.healthy().machine.cables.gbs[machine.first_network_link // 2 :]
    _draw_cables(axes, _arched(places[ends.T]), cables, healthy_gbs)
    dot = np.arange(len(names))
    has_ranks, dot_size = np.isin(dot, machine.host_of_rank), 8 if hosts <= 40 else 3
    _draw_dots(axes, places[has_ranks], "node", BLUE, dot_size)
    _draw_dots(axes, places[(dot < hosts) & ~has_ranks], "node without ranks", GREY, dot_size)
    _draw_dots(axes, places[list(machine.damaged)], "fault inside", RED, dot_size)
    _draw_dots(axes, places[hosts:], "switch", INK, 8 if len(names) - hosts <= 64 else 3)
    _name_layers(axes, places, names)
    return _finished(figure, axes, "The network")


def _in_row(size: int, gpus: int, links: Ints, is_scale_up: Bools, to_nic: Ints) -> Floats:
    """The GPUs from left to right, with what joins them above and the way to the NICs below."""
    is_above = is_scale_up | ~is_scale_up.any()
    above = _layered(size, gpus, links[:, is_above])
    below = _layered(size, gpus, np.hstack([links[:, ~is_above], to_nic])) * [1, -1]
    return np.where(np.isnan(above[:, 1:]), below, above)


def _placed(size: int, links: Ints, to_nic: Ints) -> Floats:
    """Springs, from a start that has no chance in it. Parts past the limit have no place."""
    is_own_nic = np.bincount(to_nic[1])[to_nic[1]] == 1
    lengths = {"length": [1.0] * links.shape[1] + np.where(is_own_nic, 0.5, 1.0).tolist()}
    graph = igraph.Graph(size, np.hstack([links, to_nic]).T.tolist(), edge_attrs=lengths)
    kept = np.sort(np.argsort(graph.distances(0)[0], kind="stable")[:MAX_DRAWN_PARTS])
    graph, places = graph.subgraph(kept.tolist(), "copy_and_delete"), np.full((size, 2), np.nan)
    places[kept] = graph.layout_kamada_kawai(
        seed=graph.layout_circle().coords, weights=graph.es["length"] or None
    ).coords
    return places.round(3)


def _layered(size: int, hosts: int, ends: Ints) -> Floats:
    """Each layer is spread evenly, in the order of what its switches are joined to below."""
    graph = coo_array((np.ones(ends.size), (ends.ravel(), ends[::-1].ravel())), (size, size)).tocsr()
    height = csgraph.dijkstra(graph, indices=np.arange(hosts), unweighted=True, min_only=True)
    across = np.zeros(size)
    for level in range(int(height[np.isfinite(height)].max()) + 1):
        layer, below = np.flatnonzero(height == level), height == level - 1
        middle = graph[layer] @ (across * below) / np.maximum(graph[layer] @ below, 1)
        across[layer[np.argsort(middle.round(9), kind="stable")]] = (np.arange(len(layer)) + 0.5) / len(layer)
    return np.transpose([across, np.where(np.isfinite(height), height, np.nan)])


def _arched(lines: Floats) -> Floats:
    """A link within a layer arches over the switches between its ends."""
    way = np.linspace(0, 1, 25)
    points = lines[:, :1] + way[:, None] * (lines[:, 1:] - lines[:, :1])
    width, rise = abs(lines[:, 1] - lines[:, 0]).T
    points[:, :, 1] += np.outer(np.sqrt(width) * (rise == 0), 3 * way * (1 - way))
    return points


def _draw_cables(axes: Axes, lines: Floats, cables: Cables, healthy_gbs: Floats) -> None:
    """Wider is faster. Faults lie on top."""
    thin = np.clip(30 / max(len(lines), 1), 0.1, 1) ** 0.5
    width = 2.6 * thin * np.sqrt(np.maximum(healthy_gbs / healthy_gbs.max(initial=1e-9), 0.04))
    hurt: Bools = cables.gbs < healthy_gbs
    for kind, colour in _KIND_COLOURS.items():
        rows = (cables.kind == kind) & ~hurt
        _draw_lines(axes, lines[rows], kind.name.lower(), color=colour, linewidth=width[rows], alpha=0.6)
    _draw_lines(axes, lines[hurt & (cables.gbs > 0)], "slowed", color=RED, linewidth=1.3)
    _draw_lines(axes, lines[hurt & (cables.gbs == 0)], "dead", color=RED, linewidth=1.3, linestyle="--")


def _draw_lines(axes: Axes, lines: Floats, name: str, **style: object) -> None:
    if len(lines):
        collection = LineCollection(list(lines), label=name, zorder=1, **style)
        collection.set_rasterized(len(lines) > _MAX_VECTOR_LINES)
        axes.add_collection(collection)


def _draw_dots(axes: Axes, places: Floats, name: str, colour: str, size: float) -> None:
    if len(places):
        axes.plot(*places.T, "s", color=colour, markersize=size, label=name, rasterized=len(places) > 1024)


def _name_layers(axes: Axes, places: Floats, names: Sequence[str]) -> None:
    """As many names as have room."""
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
    for height in np.unique(places[~np.isnan(places[:, 1]), 1]):
        layer = sorted(np.flatnonzero(places[:, 1] == height).tolist(), key=lambda dot: places[dot, 0])
        room = 100 // (3 + max(len(label(names[dot], 20)) for dot in layer))
        for dot in layer[:: -(-len(layer) // room)]:
            offset, name = (0, 9 if height > 0 else -15), label(names[dot], 20)
            axes.annotate(
                name, places[dot], offset, textcoords="offset points", ha="center", size=8, bbox=box
            )


def _finished(figure: Figure, axes: Axes, title: str) -> Figure:
    (left, bottom), (right, top) = axes.dataLim.get_points()
    across, up = 0.04 * (right - left) + 0.01, 0.1 * (top - bottom) + 0.01
    axes.set(xlim=(left - across, right + across), ylim=(bottom - up, top + up))
    axes.set_axis_off()
    axes.set_title(title)
    for line in figure.legend(loc="outside right upper").get_lines():
        line.set(linewidth=1.5, markersize=7)
    return figure
