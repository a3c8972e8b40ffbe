"""The links inside a node: from wiring to a list of links, and back."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from synth.importers.topology.facts import Distance, NodeFacts, Pair, Wiring
from synth.topology.cables import components
from synth.topology.hostlists import compress_hosts, expand_hosts
from synth.topology.schema import Link, Node
from synth.units import parse_rate

NVSWITCH = "nvswitch"


def scale_up_links(wiring: Wiring, lane_gbs: float, vendor: str) -> list[Link]:
    kind: Literal["nvlink", "xgmi"] = "xgmi" if vendor == "amd" else "nvlink"
    rows: dict[tuple[str, float], list[int]] = {}
    for gpu, lanes in wiring.switched.items():
        rows.setdefault((NVSWITCH, lanes), []).append(gpu)
    for (a, b), count in sorted(wiring.direct.items()):
        rows.setdefault((f"gpu{a}", count), []).append(b)
    links = []
    for (end, count), gpus in rows.items():
        whole = round(count) if abs(count - round(count)) < 0.02 else 1
        rate = _rate(lane_gbs * count / whole)
        links.append(Link(between=(end, _parts("gpu", gpus)), bandwidth=rate, count=whole, kind=kind))
    return links


def wiring_of(node: Node) -> Wiring:
    """The scale-up links of a catalogue node, with its NVSwitches as one."""
    gpu_of = {f"gpu{gpu}": gpu for gpu in range(node.gpus)}
    rates_gbs: dict[tuple[int, ...], float] = {}
    links = [link for link in node.links if link.kind not in ("pcie", "network")]
    for link in links:
        ours, theirs = (expand_hosts(end, "A link") for end in link.between)
        for ends in sorted({tuple(sorted(ends)) for ends in itertools.product(ours, theirs)}):
            gpus = tuple(sorted(gpu_of[end] for end in set(ends) if end in gpu_of))
            if len(gpus) == 2 or (gpus and link.kind and ends[0] != ends[1]):
                rates_gbs[gpus] = rates_gbs.get(gpus, 0) + parse_rate(link.bandwidth) * link.count
    lane_gbs = min((parse_rate(link.bandwidth) for link in links), default=1)
    return Wiring(
        direct={(gpus[0], gpus[1]): rate / lane_gbs for gpus, rate in rates_gbs.items() if len(gpus) == 2},
        switched={gpus[0]: round(rate / lane_gbs) for gpus, rate in rates_gbs.items() if len(gpus) == 1},
        lane_gbs=lane_gbs if links else None,
    )


def joins_all(wiring: Wiring, gpus: int) -> bool:
    return len(_groups(gpus, [*wiring.direct, *itertools.pairwise(wiring.switched)])) == 1


def pcie_tree(facts: NodeFacts, used_nics: Iterable[int], pcie_gbs: float) -> tuple[list[str], list[Link]]:
    """The sockets and the PCIe switches that several devices share, and the links through them."""
    nearest = {nic: (facts.nics or ())[nic].distances for nic in used_nics}
    below: dict[str, list[str]] = {}
    switch_of: dict[int, str] = {}
    socket_of: dict[int, str] = {}
    for number, gpus in enumerate(_within(facts, nearest, Distance.SOCKET)):
        socket_of |= dict.fromkeys(gpus, f"cpu{number}")
        below[f"cpu{number}"] = []
    sockets = list(below)
    for gpus in _within(facts, nearest, Distance.TREE):
        if len(gpus) > 1 or any(distances[gpus[0]] <= Distance.TREE for distances in nearest.values()):
            switch = f"pcie{len(below) - len(sockets)}"
            switch_of |= dict.fromkeys(gpus, switch)
            below[socket_of[gpus[0]]].append(switch)
            below[switch] = []
    for gpu in range(facts.gpus):
        below[switch_of.get(gpu, socket_of[gpu])].append(f"gpu{gpu}")
    for nic, distances in nearest.items():
        gpu = distances.index(min(distances))
        below[switch_of[gpu] if distances[gpu] <= Distance.TREE else socket_of[gpu]].append(f"nic{nic}")
    stated = {switch: facts.link_gbs.get(f"above gpu{gpu}") for gpu, switch in switch_of.items()}
    ends: dict[tuple[str, float], list[str]] = {}
    for above, parts in below.items():
        for part in parts:
            rate_gbs = facts.link_gbs.get(part) or stated.get(part) or pcie_gbs
            ends.setdefault((above, rate_gbs), []).append(part)
    rows = [*ends.items(), *(((socket, pcie_gbs), sockets[i + 1 :]) for i, socket in enumerate(sockets[:-1]))]
    return list(below), [
        Link(between=(above, ",".join(compress_hosts(parts))), bandwidth=_rate(rate_gbs), kind="pcie")
        for (above, rate_gbs), parts in rows
    ]


def _within(facts: NodeFacts, nics: Mapping[int, tuple[Distance, ...]], limit: Distance) -> list[list[int]]:
    """Groups of GPUs that are no farther than `limit` from each other, or from one NIC."""
    pairs = itertools.combinations(range(facts.gpus), 2)
    near = [pair for pair in pairs if facts.distances.get(pair, Distance.SOCKET) <= limit]
    if limit < Distance.SOCKET:
        for distances in nics.values():
            near += itertools.pairwise(gpu for gpu, distance in enumerate(distances) if distance <= limit)
    return _groups(facts.gpus, near)


def _groups(gpus: int, pairs: Iterable[Pair]) -> list[list[int]]:
    part = components(gpus, *np.array(list(pairs), np.int64).reshape(-1, 2).T)
    return [np.flatnonzero(part == number).tolist() for number in range(part.max() + 1)]


def _parts(prefix: str, numbers: Iterable[int]) -> str:
    return ",".join(compress_hosts(f"{prefix}{number}" for number in sorted(numbers)))


def _rate(rate_gbs: float) -> str:
    return f"{rate_gbs:.4g} GB/s"
