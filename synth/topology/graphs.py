"""Clusters as networkx graphs and as GraphML, in and out. A graph is read as a list of links."""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import TYPE_CHECKING, BinaryIO
from xml.etree.ElementTree import ParseError

import networkx as nx
import numpy as np

from synth.errors import TopologyError
from synth.topology.cables import LinkKind
from synth.topology.documents import node_from
from synth.topology.hostlists import natural_order
from synth.topology.schema import MAX_LISTED_LINKS, MAX_NODE_GPUS, MAX_SWITCHES, Description

if TYPE_CHECKING:
    from synth.topology.model import Cluster


_LINK_KEYS = ("bandwidth", "count", "latency", "kind")


def to_graph(cluster: Cluster) -> nx.Graph:
    """The ranks' GPUs and all live links. A NIC is a switch, and faults show in the rates."""
    machine, cables = cluster.machine, cluster.machine.cables
    own = cluster.node.constants.keys() | cluster.description.constants.keys()
    graph = nx.MultiGraph(gpu=cluster.gpu.name, network=cluster.node.network)
    graph.graph |= {name: float(cluster.constant(name)) for name in sorted(own)}
    graph.add_nodes_from((cluster.rank_name(r), {"kind": "gpu", "rank": r}) for r in range(cluster.ranks))
    idle = np.arange(machine.vertices) % len(machine.node.names) < machine.node.gpus
    idle[machine.first_switch :] = idle[machine.vertex_of_rank] = False

    def link(a: int, b: int, **keys: object) -> None:
        ends = machine.vertex_name(a), machine.vertex_name(b)
        graph.add_nodes_from((end for end in ends if end not in graph), kind="switch")
        graph.add_edge(*ends, **keys)

    live = cables[(cables.gbs > 0) & ~idle[cables.a] & ~idle[cables.b]]
    for a, b, kind, gbs, count, latency_us, _ in zip(*(each.tolist() for each in live.columns), strict=True):
        stated = {} if np.isnan(latency_us) else {"latency": f"{latency_us:.12g} us"}
        link(
            a,
            b,
            bandwidth=f"{gbs / count:.12g} GB/s",
            count=count,
            kind=LinkKind(kind).name.lower(),
            **stated,
        )
    is_unwired = ~machine.node.is_wired[cluster.gpu_of_rank % machine.node.gpus]
    for rank in np.flatnonzero(is_unwired & (machine.nic_vertex_of_rank != machine.vertex_of_rank)):
        gbs = (machine.node.nic_gbs @ machine.node.nics_in_rail)[cluster.rail_of_rank[rank]]
        gpu, nic = int(machine.vertex_of_rank[rank]), int(machine.nic_vertex_of_rank[rank])
        link(gpu, nic, bandwidth=f"{gbs:.12g} GB/s", count=1, kind="network", latency="0 us")
    return simple if (simple := nx.Graph(graph)).number_of_edges() == graph.number_of_edges() else graph


def write_graphml(cluster: Cluster, stream: BinaryIO) -> None:
    nx.write_graphml(to_graph(cluster), stream)


def from_graphml(text: str) -> Description:
    if re.search("<!(DOCTYPE|ENTITY)", text):
        raise TopologyError("XML entities are not read. Remove the DOCTYPE.")
    document = text[text.find("<graphml") : text.rfind("</graphml>") + len("</graphml>")]
    try:
        graph = nx.parse_graphml(document)
    except (ParseError, nx.NetworkXException, ValueError, LookupError, TypeError, AttributeError) as error:
        raise TopologyError(f"This GraphML is broken or cut off ({error}). Save it again.") from error
    return from_graph(graph)


def from_graph(graph: nx.Graph) -> Description:
    """Ranks follow the GPUs' `rank` where all have one, and else the natural order of their names."""
    if len(graph) > MAX_NODE_GPUS + MAX_SWITCHES or graph.number_of_edges() > 2 * MAX_LISTED_LINKS:
        raise TopologyError(
            f"The graph is past the limit of {MAX_NODE_GPUS:,} GPUs, {MAX_SWITCHES:,} switches or "
            f"{MAX_LISTED_LINKS:,} links. Use nodes and a fabric."
        )
    nodes = {node: graph.graph.get("node_default", {}) | keys for node, keys in graph.nodes(data=True)}
    for node, keys in nodes.items():
        if keys.get("kind") not in ("gpu", "switch"):
            raise TopologyError(f"The node {node!r} is of no known kind. Set its `kind` to gpu or switch.")
    gpus = [node for node in nodes if nodes[node]["kind"] == "gpu"]
    by_rank = all("rank" in nodes[gpu] for gpu in gpus)
    gpus.sort(key=lambda gpu: natural_order(str(nodes[gpu]["rank"] if by_rank else gpu)))
    name_of: dict[Hashable, str] = {gpu: f"gpu{rank}" for rank, gpu in enumerate(gpus)}
    switches = {
        node: re.sub(r"^(?=(gpu|nic)?[\d+]*$)", "switch", str(node)) for node in nodes if node not in name_of
    }
    name_of |= switches
    links = []
    for a, b, own in graph.edges(data=True):
        keys = graph.graph.get("edge_default", {}) | own
        if "bandwidth" not in keys:
            raise TopologyError(
                f'The edge from {a!r} to {b!r} has no `bandwidth`. Give one, as in "50 GB/s".'
            )
        links.append(
            ((name_of[a], name_of[b]), {key: _plain(keys[key]) for key in _LINK_KEYS if key in keys})
        )
    if graph.is_directed():
        there, back = (sorted(repr((ends[::way], keys)) for ends, keys in links) for way in (1, -1))
        if there != back:
            raise TopologyError("A link carries as much in each direction. Give each edge an equal one back.")
        links = [(ends, keys) for ends, keys in links if ends[0] <= ends[1]]
    table = {key: graph.graph[key] for key in ("gpu", "network") if key in graph.graph}
    table |= {
        "gpus": len(gpus),
        "switches": list(switches.values()),
        "links": [{"between": ends, **keys} for ends, keys in links],
        "constants": {key: _plain(value) for key, value in graph.graph.items() if "." in str(key)},
    }
    return Description(node=node_from(table))


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value
