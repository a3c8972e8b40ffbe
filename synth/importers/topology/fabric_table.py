"""From the facts about a network to the `[fabric]` and `[faults]` of a cluster file.

Slurm's files give no links, so all NICs of a node hang on its leaf, nothing is oversubscribed, and a top
switch joins the tree if none does. Its blocks are NVLink domains where the node's NVSwitch spans nodes, and
leaves otherwise. Of several topologies, the tree and the blocks with the most nodes count; of equal ones, the
default.

In `ibnetdiscover`, the nodes are the named hosts, but for those with at most half the usual NICs and a name
unlike the others'. If none is named, each adapter is a node.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

from synth.importers.topology.facts import NetworkFacts, Plug, Trunk
from synth.importers.topology.node_table import nic_gbs, nic_rate
from synth.importers.topology.text import some
from synth.topology.hostlists import compress_hosts, natural_order
from synth.topology.nodes import node_graph
from synth.topology.schema import Fabric, Link, Node, Switch
from synth.units import counted


def fit_node(node: Node, network: NetworkFacts, notes: list[str]) -> tuple[Node, list[int]]:
    """The node with its GPUs on NICs that the network has, and its number for each of the network's NICs."""
    graph = node_graph(node, networked=True)
    used = [nic for nic, rail in enumerate(graph.rail_of_nic.tolist()) if rail >= 0]
    seen = len(network.devices)
    if seen in (0, len(used)):
        return node, used
    names = [driver_name(device) for device in network.devices]
    if seen > len(used):
        own = [node.nic_names[nic] if node.nic_names else "" for nic in used]
        named = set(own) <= set(names)
        kept = (
            [names.index(name) for name in own]
            if named
            else [i * seen // len(used) for i in range(len(used))]
        )
        notes.append(
            f"Of a node's {counted(seen, 'NIC')} on this network, GPUs use {some([names[i] for i in kept])}."
        )
        return node, [used[kept.index(i)] if i in kept else -1 for i in range(seen)]
    nics = [used[i * len(used) // seen] for i in range(seen)]
    notes.append(
        f"The network has {counted(seen, 'NIC')} of each node, not {len(used)}; its GPUs share those, in "
        "order."
    )
    shared = tuple((nics[gpu * seen // node.gpus],) for gpu in range(node.gpus))
    return node.altered(gpu_nics=shared), nics


def fabric_table(
    network: NetworkFacts, node: Node, nics: list[int], notes: list[str]
) -> tuple[Fabric, dict[str, float]]:
    """The fabric, and the faults of NICs that run slower than the rest."""
    domains: tuple[str, ...] = ()
    if network.blocks and node.domain_switch:
        notes.append("Each of Slurm's blocks is one NVLink domain.")
        domains = tuple(",".join(compress_hosts(block)) for block in network.blocks)
    elif network.blocks and not network.plugs:
        notes.append("The node's scale-up links do not span nodes, so each of Slurm's blocks is one leaf.")
        plugs = (Plug(host, f"block{i}") for i, block in enumerate(network.blocks) for host in block)
        network = replace(network, plugs=tuple(plugs))
    if not network.plugs:
        notes.append("The fabric is rail-optimized and non-blocking.")
        return Fabric(domains=domains), {}
    rate_gbs = nic_gbs(node) or 0
    trunks = network.trunks if network.devices else _non_blocking(network, len(nics), notes)
    if network.devices and not all(trunk.rate_gbs for trunk in trunks):
        notes.append(f"Cables of no stated speed run at {nic_rate(rate_gbs)}.")
    plugs_in_use = [plug for plug in network.plugs if plug.nic is None or nics[plug.nic] >= 0]
    faults = {
        f"{plug.host}/nic{nics[plug.nic]}": round(plug.rate_gbs / network.rate_gbs, 4)
        for plug in plugs_in_use
        if plug.nic is not None and plug.rate_gbs and network.rate_gbs and plug.rate_gbs < network.rate_gbs
    }
    switches, links = _switches(plugs_in_use, trunks, nics), _links(trunks, rate_gbs)
    return Fabric(kind="custom", domains=domains, switches=switches, links=links), faults


def _non_blocking(network: NetworkFacts, nics_per_node: int, notes: list[str]) -> tuple[Trunk, ...]:
    """Slurm's trunks with as many cables as there are NICs below, and a switch on top if it lacks one."""
    notes.append("All NICs of a node are on its leaf, and no tier is oversubscribed: Slurm gives no rates.")
    below = {
        leaf: float(hosts * nics_per_node) for leaf, hosts in Counter(p.switch for p in network.plugs).items()
    }
    leaves = {leaf: {leaf} for leaf in below}
    trunks = list(network.trunks)
    for trunk in trunks:
        leaves.setdefault(trunk.upper, set()).update(leaves.get(trunk.lower, ()))
    parents = Counter(trunk.lower for trunk in trunks)
    roots = [switch for switch in leaves if switch not in parents]
    if all(len(leaves[root]) < len(below) for root in roots):
        notes.append(f"No switch joins {some(roots)}, so one is added above them.")
        trunks += [Trunk(root, "added-top") for root in roots]
    cabled = []
    for trunk in trunks:
        share = below.get(trunk.lower, 0) / max(1, parents[trunk.lower])
        below[trunk.upper] = below.get(trunk.upper, 0) + share
        cabled.append(replace(trunk, cables=max(1, round(share))))
    return tuple(cabled)


def _switches(plugs: list[Plug], trunks: tuple[Trunk, ...], nics: list[int]) -> tuple[Switch, ...]:
    hosts: dict[tuple[str, int | None], list[str]] = {}
    for plug in plugs:
        hosts.setdefault((plug.switch, plug.nic), []).append(plug.host)
    ports: dict[tuple[str, str], list[int]] = {}
    for (switch, nic), members in hosts.items():
        ports.setdefault((switch, ",".join(compress_hosts(members))), []).extend(
            [] if nic is None else [nics[nic]]
        )
    leaves = [
        Switch(name=_name(s), hosts=members, nics=tuple(own) or None) for (s, members), own in ports.items()
    ]
    upper = {end for trunk in trunks for end in (trunk.lower, trunk.upper)} - {switch for switch, _ in hosts}
    return (
        *sorted(leaves, key=lambda leaf: natural_order(leaf.name)),
        *(Switch(name=_name(switch)) for switch in sorted(upper, key=lambda s: (natural_order(s), s))),
    )


def _links(trunks: tuple[Trunk, ...], rate_gbs: float) -> tuple[Link, ...]:
    uppers: dict[tuple[str, int, float], list[str]] = {}
    for trunk in trunks:
        key = _name(trunk.lower), trunk.cables or 1, trunk.rate_gbs or rate_gbs
        uppers.setdefault(key, []).append(_name(trunk.upper))
    return tuple(
        Link(between=(lower, ",".join(compress_hosts(names))), bandwidth=nic_rate(gbs), count=cables)
        for (lower, cables, gbs), names in uppers.items()
    )


def _name(switch: str) -> str:
    """Without the marks that host lists and the names of faults give a meaning."""
    return re.sub(r"[\s,\[\]/]+", "_", switch)


def driver_name(device: str) -> str:
    """Older tools count `HCA-1`, `HCA-2`... where the driver counts `mlx5_0`, `mlx5_1`..."""
    return re.sub(r"^HCA-([0-9]{1,3})$", lambda match: f"mlx5_{int(match[1]) - 1}", device)
