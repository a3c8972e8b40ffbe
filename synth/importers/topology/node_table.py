"""From the facts about a node to the `[node]` of a cluster file. Every gap that is filled leaves a note.

- An unknown GPU is the model with such links. A list of devices comes first, and a name in prose counts only
  if that model can have the links shown.
- Hosts of one file that differ are all like the best, and each difference is named.
- A NIC that outruns its PCIe link gets the link's rate; or a thousandth of its own, where the unit is plainly
  wrong.
- NVLinks that the format cannot show are those of a catalogue node that the file fits, or else PCIe serves
  alone.
- A GPU uses the nearest NICs, then the fastest. Ties are shared out in order, and the others stay idle.
- Several nodes without NICs get one for each GPU; or one Ethernet NIC, if the format would have listed RDMA
  devices.
- With no node at all, it is the catalogue node that fits the network best.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace

from synth.errors import InputError
from synth.importers.topology import devices
from synth.importers.topology.affinity import GpuNics, nics_of_gpus
from synth.importers.topology.facts import Distance, NetworkFacts, Nic, NodeFacts, Wiring
from synth.importers.topology.node_links import NVSWITCH, joins_all, pcie_tree, scale_up_links, wiring_of
from synth.importers.topology.text import some
from synth.topology import catalogue
from synth.topology.schema import Link, Node
from synth.units import parse_rate

DEVICE = re.compile(r"(?!nic[0-9])[a-z][\w.-]*")  # as drivers name them; not NIC0, HCA-1 or a bus id


def node_table(
    facts: NodeFacts, like: Node | None, network: NetworkFacts, *, networked: bool, notes: list[str]
) -> Node:
    """What the file says wins; then come the network's description, `like`, and the GPU's usual setting."""
    notes += facts.assumptions
    like = like or _lookalike(facts, notes)
    if like and catalogue.gpu(like.gpu).vendor != facts.vendor:
        notes.append(f"The file shows {facts.vendor} GPUs, so --like, with its {like.gpu}, is not used.")
        like = None
    gpu = facts.gpu or (like.gpu if like else devices.likeliest_gpu(facts))
    if not facts.gpu and not like:
        notes.append(f"No known model is named, so the GPUs are {gpu}, by their links. Or pass --like.")
    model = devices.models().get(gpu) or devices.models()[devices.likeliest_gpu(facts)]
    wiring = facts.wiring or _unstated_wiring(facts, like, notes)
    if not model.lanes and (wiring.direct or wiring.switched):
        raise InputError(
            f"The file shows NVLinks, which {gpu} GPUs do not have. Name the right GPU, or none."
        )
    if facts.vendor == "nvidia" and wiring.lane_gbs is None and (facts.gpu or like):
        wiring = wiring.within(model.lanes)
    nics = facts.nics or _unlisted_nics(facts, like, network, networked, notes)
    gpu_nics = nics_of_gpus(nics, facts.gpus)
    used = sorted({nic for own in gpu_nics for nic in own})
    notes += _affinity_notes(facts, gpu_nics, used)
    switches, links = _inside(replace(facts, nics=nics), wiring, used, model, notes)
    nodes_per_domain = (
        _nodes_per_domain(facts, like, model, notes) if len(wiring.switched) == facts.gpus else None
    )
    return Node(
        gpu=gpu,
        gpus=facts.gpus,
        network=_network([nics[nic] for nic in used], like, network, notes),
        nics=len(nics),
        nic_bandwidth=_nic_bandwidth(nics, like, network.rate_gbs, model.nic_gbs, notes),
        gpu_nics=gpu_nics if nics else None,
        nic_names=tuple(nic.name for nic in nics) if all(DEVICE.fullmatch(nic.name) for nic in nics) else (),
        switches=tuple(switches),
        domain_switch=NVSWITCH if nodes_per_domain else None,
        nodes_per_domain=nodes_per_domain or 1,
        links=tuple(links),
        constants=like.constants if like and like.gpu == gpu else {},
    )


def _inside(
    facts: NodeFacts, wiring: Wiring, used_nics: list[int], model: devices.Model, notes: list[str]
) -> tuple[list[str], list[Link]]:
    """The switches and links of the node. PCIe is listed only where some GPUs need it."""
    switches = [NVSWITCH] if wiring.switched else []
    links = scale_up_links(wiring, wiring.lane_gbs or model.lane_gbs, facts.vendor)
    if joins_all(wiring, facts.gpus):
        rates_gbs = {f"gpu{gpu}": facts.link_gbs.get(f"gpu{gpu}", 0) for gpu in range(facts.gpus)}
        if narrow := [gpu for gpu, rate_gbs in rates_gbs.items() if 0 < rate_gbs < (facts.pcie_gbs or 0)]:
            notes.append(
                f"{some(narrow)}: as fast to its NIC as the others, though the file shows a slower PCIe "
                "link. Check for a fault."
            )
        return switches, links
    pcie_gbs = facts.pcie_gbs or model.pcie_gbs
    unstated = " of no stated rate" * bool(facts.link_gbs)
    notes.append(f"Every PCIe link{unstated}, and the link between sockets, carries {pcie_gbs:g} GB/s.")
    linked = {*wiring.switched, *(gpu for pair in wiring.direct for gpu in pair)}
    if linked and (alone := [f"gpu{gpu}" for gpu in range(facts.gpus) if gpu not in linked]):
        notes.append(
            f"{some(alone)}: no NVLink or xGMI, unlike the others, on every node. Check for a fault."
        )
    pcie_switches, pcie_links = pcie_tree(facts, used_nics, pcie_gbs)
    return switches + pcie_switches, links + pcie_links


def nic_gbs(node: Node) -> float | None:
    """The rate of the first NIC that a GPU uses."""
    if isinstance(node.nic_bandwidth, tuple) and node.nic_bandwidth:
        return parse_rate(node.nic_bandwidth[next((own[0] for own in node.gpu_nics or () if own), 0)])
    return parse_rate(str(node.nic_bandwidth)) if node.nic_bandwidth else None


def nic_rate(rate_gbs: float) -> str:
    return f"{rate_gbs * 8:.6g} Gb/s"


def _with_its_counts(facts: NodeFacts) -> list[str]:
    used = len({nic for own in nics_of_gpus(facts.nics or (), facts.gpus) for nic in own})
    networks = {nic.network for nic in facts.nics or ()} - {None}
    return [
        name
        for name in catalogue.names()
        if ((node := catalogue.node(name)).gpus, node.nics) == (facts.gpus, used)
        and catalogue.gpu(node.gpu).vendor == facts.vendor
        and (facts.gpu == node.gpu or (not facts.gpu and devices.models()[node.gpu].lanes))
        and (not networks or node.network in networks)
    ]


def _lookalike(facts: NodeFacts, notes: list[str]) -> Node | None:
    """Stands in for --like where the file names a node, or hides the links of one that it fits."""
    if facts.like:
        return catalogue.node(facts.like)
    names = _with_its_counts(facts) if facts.wiring is None else []
    if len(names) > 1:  # the generation of PCIe tells apart those of one shape
        gpu = facts.gpu or (devices.likeliest_gpu(facts) if facts.pcie_gbs else None)
        names = [name for name in names if catalogue.node(name).gpu == gpu]
    if names:
        notes.append(f"What the file does not show is as in {names[0]}, which it fits. Or pass --like.")
    return catalogue.node(names[0]) if names else None


def _unstated_wiring(facts: NodeFacts, like: Node | None, notes: list[str]) -> Wiring:
    if like:
        wiring = wiring_of(like)
        if like.gpus == facts.gpus:
            return wiring
        notes.append(f"The file's {facts.gpus} GPUs are linked like the first of --like's {like.gpus}.")
        lanes = max(wiring.switched.values(), default=0)
        direct = {pair: count for pair, count in wiring.direct.items() if max(pair) < facts.gpus}
        return Wiring(direct, dict.fromkeys(range(facts.gpus), lanes) if lanes else {}, wiring.lane_gbs)
    candidates = f" (its counts fit {some(names)})" if (names := _with_its_counts(facts)) else ""
    notes.append(
        "The file cannot show NVLink or xGMI, so the GPUs talk over PCIe alone. "
        f"If they have such links, import it with --like{candidates}."
    )
    return Wiring()


def _unlisted_nics(
    facts: NodeFacts, like: Node | None, network: NetworkFacts, networked: bool, notes: list[str]
) -> tuple[Nic, ...]:
    """A single node needs none, and keeps the count of its file."""
    names = network.devices or ("",) * (math.ceil(like.nics * facts.gpus / like.gpus) if like else 0)
    if like and names and not network.devices and like.gpus != facts.gpus:
        notes.append(
            f"The file lists no NICs, so its GPUs have as many each as --like's: {len(names)} in all."
        )
    if not names and not networked:
        notes.append("The file lists no RDMA NIC. With --like, --nodes or a network, some are assumed.")
        return ()
    if not names and facts.nics is not None:
        notes.append("The file lists no RDMA NIC, so the nodes talk through one Ethernet NIC of 100 Gb/s.")
        return (Nic("", (Distance.SOCKET,) * facts.gpus, 12.5, "ethernet"),)
    if not names:
        notes.append("The file does not list NICs, so each GPU has one.")
    names = names or ("",) * facts.gpus
    nics = []
    for nic, name in enumerate(names):
        first = nic * facts.gpus // len(names)
        own = range(first, max(first + 1, (nic + 1) * facts.gpus // len(names)))
        near = Distance.TREE if len(names) > facts.gpus else Distance.SOCKET
        nics.append(Nic(name, tuple(near if gpu in own else Distance.SYSTEM for gpu in range(facts.gpus))))
    return tuple(nics)


def _affinity_notes(facts: NodeFacts, gpu_nics: GpuNics, used: list[int]) -> list[str]:
    if not facts.nics:
        return []
    notes = []
    tied = [
        f"gpu{gpu}"
        for gpu, own in enumerate(gpu_nics)
        if sum(nic.distances[gpu] <= facts.nics[own[0]].distances[gpu] for nic in facts.nics) > len(own)
    ]
    if tied:
        notes.append(f"Several NICs are equally near to {some(tied)}; gpu_nics shares them out in order.")
    if idle := [nic.name for number, nic in enumerate(facts.nics) if number not in used]:
        notes.append(f"No GPU uses {some(idle)}: taken to serve storage or management.")
    return notes


def _network(used: list[Nic], like: Node | None, network: NetworkFacts, notes: list[str]) -> str:
    stated = network.network or next((nic.network for nic in used if nic.network), like and like.network)
    if used and not stated:
        notes.append("The network is InfiniBand.")
    return stated or "infiniband"


def _nic_bandwidth(
    nics: tuple[Nic, ...], like: Node | None, cabled_gbs: float | None, usual_gbs: float, notes: list[str]
) -> str | tuple[str, ...] | None:
    known_gbs = cabled_gbs or (nic_gbs(like) if like else None)
    if not known_gbs and not all(nic.rate_gbs for nic in nics):
        notes.append(f"A NIC runs at {nic_rate(usual_gbs)}, as is usual with this GPU.")
    rates = tuple(nic_rate(nic.rate_gbs or known_gbs or usual_gbs) for nic in nics)
    return rates if len(set(rates)) > 1 else next(iter(rates), None)


def _nodes_per_domain(
    facts: NodeFacts, like: Node | None, model: devices.Model, notes: list[str]
) -> int | None:
    """None where the NVSwitch is the node's own."""
    if like and like.domain_switch:
        return max(like.nodes_per_domain, facts.nodes)
    if facts.nodes == 1 and (like or model.switched_gpus != facts.gpus):
        return None
    notes.append(
        f"An NVLink domain spans {facts.nodes} node{'s' * (facts.nodes > 1)}, as far as the file shows. "
        "For a whole rack, pass --like or add Slurm's blocks."
    )
    return facts.nodes
