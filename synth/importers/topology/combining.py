"""A node's description and a network's, combined into one cluster file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from synth.errors import InputError
from synth.importers.topology.devices import models
from synth.importers.topology.fabric_table import driver_name, fabric_table, fit_node
from synth.importers.topology.facts import Facts, NetworkFacts, NodeFacts, SizeFacts
from synth.importers.topology.node_table import DEVICE, nic_gbs, nic_rate, node_table
from synth.topology import catalogue
from synth.topology.documents import read_node
from synth.topology.hostlists import compress_hosts
from synth.topology.schema import Description, Fabric, Node

_Kind = TypeVar("_Kind", NodeFacts, NetworkFacts, SizeFacts)
_USUAL_NODE = "dgx-h100"


@dataclass(frozen=True)
class Import:
    """A cluster file, and its totals. A total that rests on no file and no `like` is None."""

    description: Description
    gpus: int | None
    nodes: int
    nics: int | None  # RDMA devices as listed, with those that no GPU uses


def combine(sources: Sequence[tuple[str, Facts]], like: str | None, nodes: int | None) -> Import:
    """`sources` are the name of each file and what it says."""
    facts, size = _only(sources, NodeFacts, "a node"), _only(sources, SizeFacts, "the job's size")
    network = _network(sources)
    notes = list(network.assumptions)
    count = len(network.hosts) or max(1, nodes or (size.nodes if size else facts.nodes if facts else 1))
    like_node = _like(like) if like else None
    if facts:
        node = node_table(facts, like_node, network, networked=count > 1 or bool(network.hosts), notes=notes)
    else:
        node = _cabled(like_node or _usual_node(network, size, notes), network)
    fabric, faults = Fabric(), dict[str, float]()
    if count > 1 or network.hosts:
        if not node.nics:
            raise InputError(f"--like {like} has no NICs to join its nodes with. Choose another.")
        node, nics = fit_node(node, network, notes)
        fabric, faults = fabric_table(network, node, nics, notes)
    description = Description(
        node=next((name for name in catalogue.names() if catalogue.node(name) is node), node),
        nodes=count,
        hosts=tuple(compress_hosts(network.hosts)),
        assumptions=tuple(notes),
        fabric=fabric,
        faults=faults,
    )
    if facts or like:
        listed = None if facts else network.adapters
        return Import(description, node.gpus * count, count, listed or node.nics * count)
    return Import(description, size.gpus if size else None, count, network.adapters)


def _only(sources: Sequence[tuple[str, Facts]], kind: type[_Kind], what: str) -> _Kind | None:
    found = [(name, facts) for name, facts in sources if isinstance(facts, kind)]
    for name, facts in found[1:]:
        if facts != found[0][1]:
            raise InputError(f"{found[0][0]} and {name} both describe {what}, and differ. Give one of them.")
    return found[0][1] if found else None


def _network(sources: Sequence[tuple[str, Facts]]) -> NetworkFacts:
    """Slurm's blocks may come in a file of their own, beside the switches."""
    blocks = [(name, f) for name, f in sources if isinstance(f, NetworkFacts) and not f.plugs]
    wired = _only([source for source in sources if source not in blocks], NetworkFacts, "a network")
    unwired = _only(blocks, NetworkFacts, "blocks")
    if not wired or not unwired:
        return wired or unwired or NetworkFacts(())
    if strays := sorted(set(unwired.hosts) ^ set(wired.hosts)):
        raise InputError(
            f"{blocks[0][0]} and the network differ in hosts, such as {strays[0]}. Give one of them."
        )
    return replace(wired, blocks=unwired.blocks, assumptions=wired.assumptions + unwired.assumptions)


def _like(like: str) -> Node:
    return read_node(like) if like.endswith(".toml") else catalogue.node(like)


def _usual_node(network: NetworkFacts, size: SizeFacts | None, notes: list[str]) -> Node:
    """The catalogue node that agrees best with what little is known."""

    def mismatch(name: str) -> tuple[bool, ...]:
        node = catalogue.node(name)
        return (
            bool(size and size.gpus and node.gpus * size.nodes != size.gpus),
            not models()[node.gpu].lanes,
            len(network.devices) not in (0, node.nics),
            network.rate_gbs not in (None, nic_gbs(node)),
            bool(network.blocks) != (node.nodes_per_domain >= max([2, *map(len, network.blocks)])),
            name != _USUAL_NODE,
        )

    name = min(catalogue.names(), key=mismatch)
    node = catalogue.node(name)
    notes.append(f"No file describes a node, so each is a {name}. Add such a file, or pass --like.")
    if node.domain_switch and not network.blocks:
        notes.append("No NVLink domain spans nodes. Add Slurm's blocks if they do.")
        return node.altered(nodes_per_domain=1)
    return node


def _cabled(node: Node, network: NetworkFacts) -> Node:
    """The node with the NICs that the network saw."""
    seen = tuple(map(driver_name, network.devices))
    if seen and not any(set(names) <= set(seen) for names in (node.nic_names, node.nic_aliases) if names):
        names = seen if len(seen) == node.nics and all(map(DEVICE.fullmatch, seen)) else ()
        if node.nic_names:
            node = node.altered(nic_names=names, nic_aliases=())
    if not network.rate_gbs or (network.rate_gbs, network.network) == (nic_gbs(node), node.network):
        return node
    rate = nic_rate(network.rate_gbs)
    return node.altered(network=network.network, nic_bandwidth=rate)
