"""The graph inside one node, and the paths through it."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Bools, Floats, Ints
from synth.topology.cables import Cables, LinkKind, listed, with_tiers
from synth.topology.documents import WordError, about, unknown
from synth.topology.routing import Loads, Router
from synth.topology.schema import MAX_NODE_GPUS, MAX_SWITCHES, Node
from synth.units import parse_rate

_MAX_TABLE_GPUS = 64


@dataclass(frozen=True, eq=False)
class NodeGraph:
    """Vertices are the GPUs, the rails and the switches, in that order.

    A *rail* is the NICs that a GPU uses, as one port into the network. Several GPUs may share one.
    """

    names: tuple[str, ...]
    cables: Cables
    rail_of_gpu: Ints  # -1 without a NIC
    rail_of_nic: Ints  # -1 if no GPU uses it
    nic_gbs: Floats
    nic_names: tuple[str, ...]  # of the devices, if known
    nic_aliases: tuple[str, ...]
    domain_switch: int | None

    @property
    def gpus(self) -> int:
        return len(self.rail_of_gpu)

    @cached_property
    def rails(self) -> int:
        return int(self.rail_of_gpu.max()) + 1

    @cached_property
    def nics_in_rail(self) -> Floats:
        """[nic, rail]: 1 where the NIC belongs to the rail."""
        return np.equal.outer(self.rail_of_nic, np.arange(self.rails)).astype(float)

    @cached_property
    def relays(self) -> Bools:
        return np.arange(len(self.names)) >= self.gpus + self.rails

    @cached_property
    def is_wired(self) -> Bools:
        """Of each GPU: whether links say how it reaches its NIC."""
        return (self.rail_of_gpu >= 0) & np.isin(self.gpus + self.rail_of_gpu, self.cables.tail)

    def damaged(self, share: Floats) -> NodeGraph:
        return replace(self, cables=self.cables.scaled(share))

    def between(self, src: Ints, dst: Ints) -> Loads:
        """From GPU to GPU: the direct link, or else switches, over the nearest kinds of link that serve."""
        if self.gpus <= _MAX_TABLE_GPUS:
            return Loads.of(self._table[src * self.gpus + dst])
        return self._search(src, dst)

    @cached_property
    def to_nic(self) -> csr_array:
        """[gpu, link]: the way to its rail."""
        wired = np.flatnonzero(self.is_wired)
        return self._legs(wired, self.gpus + self.rail_of_gpu[wired], LinkKind.PCIE)

    @cached_property
    def to_domain(self) -> csr_array:
        """[gpu, link]: the way to the switch that the nodes of a scale-up domain share."""
        return self._legs(np.arange(self.gpus), np.full(self.gpus, self.domain_switch), LinkKind.XGMI)

    def _legs(self, gpus: Ints, ends: Ints, farthest: LinkKind) -> csr_array:
        router = Router(self.cables, self.cables.kind <= farthest, self.relays)
        return router.loads(gpus, ends).among(gpus).matrix(self.gpus, 2 * len(self.cables))

    @cached_property
    def _table(self) -> csr_array:
        pairs = self.gpus**2
        return self._search(*np.divmod(np.arange(pairs), self.gpus)).matrix(pairs, 2 * len(self.cables))

    def _search(self, src: Ints, dst: Ints) -> Loads:
        link = self.cables.between(src, dst)
        direct = np.append(self.cables.gbs, 0)[link // 2] > 0
        parts = [Loads.whole(np.flatnonzero(direct), link[direct])]
        waiting = np.flatnonzero(~direct & (src != dst))
        for router in self._routers:
            found = router.loads(src[waiting], dst[waiting])
            parts.append(found.among(waiting))
            waiting = waiting[~found.routed(len(waiting))]
        return Loads.join(parts)

    @cached_property
    def _routers(self) -> list[Router]:
        switched = self.relays[self.cables.b]
        kinds = np.unique(self.cables.kind[switched])
        return [Router(self.cables, switched & (self.cables.kind <= kind), self.relays) for kind in kinds]


def node_graph(node: Node, *, networked: bool) -> NodeGraph:
    """The graph of a node file. Where the node is not `networked`, the links of its NICs are left out."""
    _require_within_limits(node)
    rail_of_gpu, rails = _rails(node)
    rail_of_nic = np.full(node.nics, -1)
    for rail, nics in enumerate(rails):
        rail_of_nic[list(nics)] = rail
    names = [f"gpu{gpu}" for gpu in range(node.gpus)]
    names += ["nic" + "+".join(map(str, nics)) for nics in rails] + list(node.switches)
    vertex_of = {name: vertex for vertex, name in enumerate(names)}
    for nic, rail in enumerate(rail_of_nic.tolist()):
        vertex_of[f"nic{nic}"] = node.gpus + rail if rail >= 0 and networked else len(names) + nic
    cables = listed(node.links, vertex_of, node.gpus)
    if node.domain_switch is not None and node.domain_switch not in node.switches:
        raise unknown("domain switch", node.domain_switch, node.switches)
    domain_switch = None if node.domain_switch is None else vertex_of[node.domain_switch]
    cables = cables[cables.b < len(names)]
    cards = _nic_rates(node), node.nic_names, node.nic_aliases
    graph = NodeGraph(tuple(names), cables, rail_of_gpu, rail_of_nic, *cards, domain_switch)
    return replace(graph, cables=with_tiers(cables, graph.relays))


def _require_within_limits(node: Node) -> None:
    for key, count, limit in (
        ("gpus", node.gpus, MAX_NODE_GPUS),
        ("switches", len(node.switches), MAX_SWITCHES),
    ):
        if count > limit:
            raise WordError(
                f"{count:,} {key} are past the limit of {limit:,} in a list. Use nodes and a fabric.", key
            )
    seen = set()
    for name in node.switches:
        if name in seen or re.fullmatch(r"(gpu|nic)[\d+]+|", name):
            raise WordError(f"The switch name {name!r} is taken. Give each switch a name of its own.", name)
        seen.add(name)


def _rails(node: Node) -> tuple[Ints, list[tuple[int, ...]]]:
    """The rail of each GPU, and the NICs of each rail."""
    if node.gpu_nics is None:
        starts = [gpu * node.nics // node.gpus for gpu in range(node.gpus + 1)]
        used = [tuple(range(a, min(node.nics, max(a + 1, b)))) for a, b in itertools.pairwise(starts)]
    else:
        used = [tuple(sorted(set(nics))) for nics in node.gpu_nics]
    rails = {nics: rail for rail, nics in enumerate(sorted(set(used) - {()}))}
    nics = [nic for rail in rails for nic in rail]
    if len(used) != node.gpus or max(nics, default=-1) >= node.nics or len(set(nics)) < len(nics):
        raise WordError(
            f"gpu_nics needs one list for each of the {node.gpus} GPUs, of NIC numbers below {node.nics}. "
            "Give two GPUs the same NICs or none in common.",
            "gpu_nics",
        )
    return np.array([rails.get(nics, -1) for nics in used]), list(rails)


def _nic_rates(node: Node) -> Floats:
    rates = (
        (node.nic_bandwidth,) * node.nics if isinstance(node.nic_bandwidth, str) else node.nic_bandwidth or ()
    )
    if len(rates) != node.nics:
        raise WordError('nic_bandwidth needs one rate, such as "400 Gb/s", or one for each NIC.', "nics")
    for key, names in (("nic_names", node.nic_names), ("nic_aliases", node.nic_aliases)):
        if len(names) not in (0, node.nics):
            raise WordError(f"{key} needs one name for each of the {node.nics} NICs.", key)
    with about("nic_bandwidth"):
        return np.array([parse_rate(rate) for rate in rates], float)
