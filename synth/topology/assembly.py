"""From a description to the graph of the machine."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from synth.arrays import Bools, Ints
from synth.topology import catalogue, grids
from synth.topology.custom import customize, nodes_named
from synth.topology.documents import WordError, about, unknown
from synth.topology.fabrics import generate
from synth.topology.faults import assess
from synth.topology.hostlists import expand_hosts
from synth.topology.machine import Machine
from synth.topology.network import Ports
from synth.topology.nodes import node_graph
from synth.topology.schema import FABRICS, MAX_GPUS, MAX_LINKS, Description, Fabric, Node
from synth.units import counted


def node_of(description: Description) -> Node:
    node = description.node
    if isinstance(node, Node):
        return node
    return grids.grid_node(node) if grids.is_grid(node) else catalogue.node(node)


def assemble(description: Description, node: Node) -> tuple[Machine, dict[str, float]]:
    """The machine, and those of its faults that take GPUs out of the job."""
    fabric, names = description.fabric, host_names(description)
    if fabric.kind not in FABRICS:
        raise unknown("fabric", fabric.kind, FABRICS)
    graph, nodes = node_graph(node, networked=len(names) > 1), len(names)
    for what, count, limit in (
        ("GPUs", graph.gpus, MAX_GPUS),
        ("links", len(graph.cables) + node.nics, MAX_LINKS),
    ):
        if nodes * count > limit:
            raise WordError(f"{nodes:,} nodes are past the limit of {limit:,} {what}. Use fewer.", "nodes")
    hosts = {name: number for number, name in enumerate(names)}
    planes = fabric.planes if fabric.attachment == "split-nic" else 1
    damage = assess(description.faults, graph, node_numbers(names), (nodes, planes))
    machine = Machine(
        node=graph,
        hosts=tuple(names),
        damaged={number: graph.damaged(share) for number, share in damage.cable_share.items()},
        domain_of_node=_domains(fabric, node, hosts),
        network=None,
        gpu_of_rank=_members(description.ranks, damage.drained.ravel()),
    )
    if nodes > 1:
        if not graph.rails:
            raise WordError(
                f"This node has no NICs, so {nodes} of them cannot talk. Give `nics`, or one node."
            )
        vertex = (np.arange(nodes)[:, None] * len(graph.names) + graph.gpus + np.arange(graph.rails)).ravel()
        ports = Ports(graph, hosts, vertex, machine.first_switch, damage.nic_share)
        connect = customize if fabric.kind == "custom" else generate
        machine = replace(machine, network=connect(fabric, ports, damage.in_network))
    return machine, damage.draining


def host_names(description: Description) -> list[str]:
    """The name of each node. With fewer `nodes` than `hosts`, the first ones."""
    if not description.hosts:
        return [f"node{number}" for number in range(description.nodes or 1)]
    with about("hosts"):
        names = expand_hosts(",".join(description.hosts), "hosts")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise WordError(f"The host {repeated[0]!r} is listed twice. Name each once.", "hosts")
    if (description.nodes or 1) > len(names):
        raise WordError(
            f"The list has {counted(len(names), 'host')}, not {description.nodes or 1}. Use fewer nodes.",
            "hosts",
        )
    return names[: description.nodes]


def node_numbers(names: list[str]) -> dict[str, int]:
    """How faults name the nodes. Beside hosts such as node1 to node4, a `node0` would be misread."""
    numbers = {name: number for number, name in enumerate(names)}
    if any(re.fullmatch("node[0-9]+", name) for name in names):
        return numbers
    return numbers | {f"node{number}": number for number in range(len(names))}


def _domains(fabric: Fabric, node: Node, hosts: dict[str, int]) -> Ints:
    size = fabric.nodes_per_domain or node.nodes_per_domain
    if node.domain_switch is None and (size > 1 or fabric.domains):
        raise WordError(
            "Scale-up domains that span nodes need a node with a `domain_switch`, such as gb200.",
            "domains" if fabric.domains else "nodes_per_domain",
        )
    if not fabric.domains:
        return np.arange(len(hosts)) // size * size
    first = np.arange(len(hosts))
    for hostlist in fabric.domains:
        members = nodes_named(hostlist, hosts)
        first[members] = members.min(initial=len(hosts))
    if np.any(first[first] != first):
        raise WordError("A host is in two scale-up domains. List each host once.", "domains")
    return first


def _members(ranks: str | None, drained: Bools) -> Ints:
    """The GPU of each rank: those that `ranks` lists, in its order, but for the drained ones."""
    chosen = np.arange(len(drained)) if ranks is None else listed_gpus(ranks, len(drained))
    if drained[chosen].all():
        raise WordError("Every GPU is drained. Remove a fault, or choose other ranks.", "faults")
    return chosen[~drained[chosen]]


def listed_gpus(ranks: str, total: int) -> Ints:
    """Those that a text such as `0-8` or `0-63:8` names, in a machine of `total` GPUs."""
    gpus, count = [], 0
    for item in re.split(r"\s*[,\s]\s*", ranks.strip(" ,[]")):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", item, re.ASCII)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise WordError(f"Cannot read the ranks {item[:40]!r}. Write 0-8, 0,8,16 or 0-63:8.", "ranks")
        if (last := int(match[2] or match[1])) >= total:
            raise WordError(f"There is no GPU {last}. Choose ranks from 0 to {total - 1}.", "ranks")
        gpus.append(np.arange(int(match[1]), last + 1, int(match[3] or 1)))
        if (count := count + len(gpus[-1])) > total:
            break
    chosen = np.concatenate(gpus)
    if (uses := np.bincount(chosen)).max() > 1:
        raise WordError(f"The ranks name GPU {np.argmax(uses)} twice. Name each once.", "ranks")
    return chosen
