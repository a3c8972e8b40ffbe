"""One pair test: its two NICs, its route, the parts that it exercises, and the rate to expect."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synth.errors import TopologyError
from synth.topology.cables import Tier
from synth.topology.custom import Custom
from synth.topology.fabrics import Generated
from synth.topology.model import Cluster
from synth.topology.network import Lane, Route
from synth.units import parse_size


@dataclass(frozen=True)
class End:
    """A NIC or, under pinned routing, its port in one plane."""

    host: str
    nic: int
    plane: int | None
    leaf: int  # a vertex
    port: int  # of the network
    gbs: float

    @property
    def name(self) -> str:
        return f"{self.host}/nic{self.nic}"


@dataclass(frozen=True, order=True)
class Part:
    """Something that can be at fault."""

    name: str  # as in [faults], but for the two kinds that are finer or coarser than it can say
    kind: str  # "nic", "port", "node", "link", "switch", "plane"; "cable" of a link, "uplinks" of a leaf
    cable: int = 0


@dataclass(frozen=True, eq=False)
class Probe:
    src: End
    dst: End
    via: tuple[str, ...]  # under pinned routing: the switches, with `@n` after those reached by cable n
    links: tuple[str, ...]  # all that it loads, the NICs' own too; no other test of its round may
    expected_gbs: float
    headroom: dict[Part, float]  # how many times the expected rate each part can carry


def network_of(cluster: Cluster) -> Generated | Custom:
    if not isinstance(cluster.machine.network, Generated | Custom) or len(cluster.hosts) < 2:
        raise TopologyError(f"{cluster.name} has one node, so it has no network to test. Set --nodes.")
    return cluster.machine.network


def ends(cluster: Cluster) -> list[End]:
    """Every live NIC that a rank's node uses."""
    machine, network = cluster.machine, network_of(cluster)
    node, cables, in_job = machine.node, network.cables, set(cluster.hosts)
    planes = network.ports.nic_share.shape[2]
    by_plane = cluster.routing == "pinned" and planes > 1 and isinstance(network, Generated)
    found = []
    for plug in np.flatnonzero(cables.a < machine.first_switch).tolist():
        host, part = divmod(int(cables.a[plug]), len(node.names))
        port, leaf = host * node.rails + part - node.gpus, int(cables.b[plug])
        nics = np.flatnonzero(node.rail_of_nic == part - node.gpus)
        gbs = node.nic_gbs[nics, None] * network.ports.nic_share[host, nics] / planes
        if isinstance(network, Generated):
            gbs = gbs * network.port_share[port]
        else:
            gbs = gbs * cables.gbs[plug] / max(gbs.sum(), 1e-300)
        for nic, rates in zip(nics.tolist(), gbs.tolist(), strict=True):
            for plane, rate in enumerate(rates) if by_plane else [(None, sum(rates))]:
                if rate > 0 and machine.hosts[host] in in_job:
                    found.append(End(machine.hosts[host], nic, plane, leaf, port, rate))
    return found


def hashed_probes(cluster: Cluster, pairs: Sequence[tuple[End, End]]) -> list[Probe]:
    """Tests whose way the fabric chooses. One between leaves may load any of their uplinks."""
    machine, network = cluster.machine, network_of(cluster)
    cables = network.cables
    ports = np.array([(src.port, dst.port) for src, dst in pairs], np.int64).reshape(-1, 2)
    shares = network.loads(*ports.T).matrix(len(pairs), 2 * len(cables))
    probes = []
    for (src, dst), (start, stop) in zip(pairs, itertools.pairwise(shares.indptr), strict=True):
        cable, share = shares.indices[start:stop] // 2, shares.data[start:stop]
        inner = cables.a[cable] >= machine.first_switch
        cable, share = cable[inner], share[inner]
        gbs = cables.gbs[cable] / (cables.count[cable] if cluster.routing == "ecmp" else share)
        way_gbs = min(gbs.min(initial=np.inf), _window_gbs(cluster, cable))
        capacities = {}
        for leaf in (machine.vertex_name(src.leaf), machine.vertex_name(dst.leaf)):
            capacities[Part(leaf, "switch")] = 0.0
            capacities |= {Part(leaf, "uplinks"): 0.0} if src.leaf != dst.leaf else {}
        links = [f"{machine.vertex_name(cables.a[c])}-{machine.vertex_name(cables.b[c])}" for c in cable]
        probes.append(_probe(cluster, src, dst, (), links, way_gbs, capacities))
    return probes


def pinned_probe(cluster: Cluster, src: End, dst: End, route: Route, cable: int) -> Probe:
    """A test along one source route. Where a link has several cables it takes this one, counting round."""
    capacities, via = {}, [route.switches[0]]
    for lane in route.lanes:
        count = cable_count(cluster, lane)
        capacities[Part(lane.name, "link")] = lane.gbs / count
        capacities |= {Part(lane.name, "cable", cable % count): lane.gbs / count} if count > 1 else {}
    way_gbs = min([*capacities.values(), _window_gbs(cluster, [lane.link // 2 for lane in route.lanes])])
    for switch, lane in itertools.zip_longest(route.switches[1:], route.lanes):
        count = cable_count(cluster, lane) if lane and switch else 1
        via += [f"{switch}@{cable % count}" if count > 1 else switch] if switch else []
    is_generated = isinstance(network_of(cluster), Generated)
    for switch in route.switches:
        for name in {switch, switch.rpartition("/")[2]} if is_generated else {switch}:
            if not (is_generated and re.search("core$", name)):  # a fault cannot name the core
                capacities[Part(name, "switch")] = 0.0
    if src.plane is not None:
        capacities[Part(f"plane{src.plane}", "plane")] = 0.0
    return _probe(cluster, src, dst, tuple(via), [lane.name for lane in route.lanes], way_gbs, capacities)


def cable_count(cluster: Cluster, lane: Lane) -> int:
    whole = network_of(cluster.healthy()).cables
    return max(1, round(lane.gbs * whole.count[lane.link // 2] / whole.gbs[lane.link // 2]))


def _probe(
    cluster: Cluster,
    src: End,
    dst: End,
    via: tuple[str, ...],
    links: list[str],
    way_gbs: float,
    capacities: dict[Part, float],
) -> Probe:
    """A capacity of 0 stands for a part that slows whatever passes it."""
    for end in (src, dst):
        parts = [Part(end.name, "nic"), Part(end.host, "node")]
        parts += [] if end.plane is None else [Part(f"{end.name}/plane{end.plane}", "port")]
        capacities |= dict.fromkeys(parts, end.gbs)
    gbs = float(min(src.gbs, dst.gbs, way_gbs))
    headroom = {part: max(1.0, capacity / gbs) for part, capacity in capacities.items()}
    loaded = tuple(dict.fromkeys([src.name, *links, dst.name]))
    return Probe(src, dst, via, loaded, gbs * cluster.constant("network.efficiency"), headroom)


def _window_gbs(cluster: Cluster, cable: Sequence[int] | np.ndarray) -> float:
    """What one acknowledged connection carries over a long link."""
    long_link, cables = cluster.fabric.long_link, network_of(cluster).cables
    if not long_link or long_link.transport != "acknowledged":
        return np.inf
    latency_us = math.fsum(cables.latency_us[c] for c in cable if cables.tier[c] == Tier.WORLD)
    return parse_size(long_link.window) / (2e3 * latency_us) if latency_us else np.inf
