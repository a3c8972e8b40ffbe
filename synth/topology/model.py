"""The cluster: GPUs, NICs and switches joined by directed links, and the constants that price them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Bools, Floats, Ints
from synth.protocols import stock_library
from synth.shifts import Shifts
from synth.topology import catalogue, grids
from synth.topology.assembly import assemble, node_of
from synth.topology.cables import LinkKind as LinkKind
from synth.topology.cables import Tier
from synth.topology.documents import about
from synth.topology.levels import Level as Level
from synth.topology.levels import levels, vertex_groups
from synth.topology.machine import Machine
from synth.topology.reach import require_connected
from synth.topology.schema import Constant as Constant
from synth.topology.schema import Description, Fabric, Node
from synth.topology.symmetry import find_symmetry
from synth.units import counted, parse_size

if TYPE_CHECKING:
    import networkx


@dataclass(frozen=True)
class Gpu:
    name: str  # its file in topologies/gpus
    vendor: str  # "nvidia" or "amd"
    generation: str  # "volta", "ampere", "hopper", "blackwell", "cdna2", ...
    multiprocessors: int

    @property
    def library(self) -> str:
        return stock_library(self.vendor)


@dataclass(frozen=True, eq=False)
class _Structure:
    """What is slow to find and does not depend on constants, for clusters that differ only in those."""

    machine: Machine
    description: Description
    node: Node
    draining: dict[str, float]

    @cached_property
    def vertex_groups(self) -> list[Ints]:
        return vertex_groups(self.machine)

    @cached_property
    def symmetry(self) -> tuple[Shifts, Ints]:
        machine, name = self.machine, self.description.node
        is_whole = not self.description.faults and self.description.ranks is None
        known = None
        if is_whole and isinstance(name, str) and grids.is_grid(name):
            known = grids.grid_symmetry(name)
        return find_symmetry(machine, [group[machine.vertex_of_rank] for group in self.vertex_groups], known)

    @cached_property
    def healthy(self) -> _Structure:
        description = msgspec.structs.replace(self.description, faults=self.draining)
        return replace(self, machine=assemble(description, self.node)[0], description=description)


@dataclass(frozen=True, eq=False)
class Links:
    """One row per direction of a link. Link `l ^ 1` is the reverse of link `l`, and has the same rate."""

    tail: Ints
    head: Ints
    kind: Ints
    nominal_gbs: Floats  # the data sheet's rate, times the share that faults have left; 0 if dead
    latency_us: Floats  # of the wire and the switch behind it, without any software
    width: Ints  # how many equal physical paths it bundles, among which routing chooses
    port: Bools  # whether a message enters by it: it leaves a GPU, or leaves a NIC for the network
    _structure: _Structure = field(repr=False)

    @property
    def orbit(self) -> Ints:
        """0, 1, ...: the link's orbit under the cluster's symmetry."""
        return self._structure.symmetry[1]


@dataclass(frozen=True, eq=False)
class Paths:
    """How each of some ordered pairs of ranks talks, without a relay. A rank reaches itself by no link."""

    reachable: Bools
    kind: Ints  # the farthest `LinkKind` on the path
    latency_us: Floats
    shares: csr_array  # [pair, link]: the part of each byte that the link carries; empty if unreachable
    window_bytes: Floats  # the most in flight on one connection: finite over an acknowledged long link
    one_way: Bools  # over a long link without acknowledgements, where no round trip limits the rate


@dataclass(frozen=True, eq=False, repr=False)
class Cluster:
    """A machine and the GPUs of it that take part. Make one with `synth.cluster`."""

    name: str
    description: Description
    gpu: Gpu
    constants: Mapping[str, Constant]
    _structure: _Structure
    _slowdown: Floats | None = None

    def __repr__(self) -> str:
        return f"<Cluster {self.name}: {counted(self.ranks, 'GPU')} in {counted(self.nodes, 'node')}>"

    @property
    def machine(self) -> Machine:
        return self._structure.machine

    @property
    def node(self) -> Node:
        return self._structure.node

    @property
    def fabric(self) -> Fabric:
        return self.description.fabric

    @property
    def routing(self) -> str:
        return self.fabric.routing

    @property
    def assumptions(self) -> tuple[str, ...]:
        return self.description.assumptions

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(f"Assumed: {note}" for note in self.assumptions)

    @property
    def ranks(self) -> int:
        return len(self.machine.gpu_of_rank)

    @cached_property
    def nodes(self) -> int:
        """Those that have ranks."""
        return int(self.node_of_rank.max()) + 1

    @property
    def node_of_rank(self) -> Ints:
        return self.machine.node_of_rank

    @property
    def gpu_of_rank(self) -> Ints:
        """Its number in the whole machine: node x GPUs per node + local index."""
        return self.machine.gpu_of_rank

    @property
    def rail_of_rank(self) -> Ints:
        """-1 without a NIC."""
        return self.machine.rail_of_rank

    @cached_property
    def hosts(self) -> tuple[str, ...]:
        """The names of the nodes that have ranks."""
        return tuple(self.machine.hosts[host] for host in np.unique(self.machine.host_of_rank).tolist())

    @property
    def gpus_per_node(self) -> int:
        """The ranks of the fullest node."""
        return int(np.bincount(self.node_of_rank).max())

    @property
    def nics_per_node(self) -> int:
        """Those that GPUs use."""
        return int(self.machine.node.nics_in_rail.sum())

    @property
    def nics(self) -> int:
        """All that the nodes with ranks have."""
        return self.node.nics * len(self.hosts)

    @property
    def has_nvswitch(self) -> bool:
        node = self.machine.node
        return bool(np.any(node.relays[node.cables.b] & (node.cables.kind == LinkKind.NVLINK)))

    @cached_property
    def links(self) -> Links:
        machine, cables = self.machine, self.machine.cables
        default_us = self._by_kind("latency_us")[cables.kind]
        latency_us = np.where(np.isnan(cables.latency_us), default_us, cables.latency_us).repeat(2)
        kind, gbs = cables.kind.astype(np.int64).repeat(2), cables.gbs.repeat(2)
        width = np.where(kind == LinkKind.NETWORK, cables.count.repeat(2), 1)
        part = np.where(cables.tail < machine.first_switch, cables.tail % len(machine.node.names), -1)
        is_nic = (part >= machine.node.gpus) & ~machine.node.relays[part]
        port = np.where(is_nic, kind == LinkKind.NETWORK, (part >= 0) & (part < machine.node.gpus))
        return Links(cables.tail, cables.head, kind, gbs, latency_us, width, port, self._structure)

    @cached_property
    def rates_gbs(self) -> Floats:
        """Of each link: `nominal_gbs` times the constant `<kind>.efficiency`."""
        rates_gbs = self.links.nominal_gbs * self._by_kind("efficiency")[self.links.kind]
        return rates_gbs if self._slowdown is None else rates_gbs / self._slowdown

    @property
    def symmetry(self) -> Shifts:
        """Shifts that map the cluster, its faults and its paths onto themselves: the largest group found."""
        return self._structure.symmetry[0]

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        """Nested, innermost first: single GPUs, scale-up domains, then leaves, pods, regions.

        A level that repeats the one before it, or has only one group, is left out.
        """
        return levels(self.machine, self._structure.vertex_groups, self.rates_gbs)

    def paths(self, src: Ints, dst: Ints) -> Paths:
        """Worked out on demand for these pairs of ranks, on any size of cluster."""
        src, dst = (ranks.astype(np.int64).ravel() for ranks in np.broadcast_arrays(src, dst))
        shares = self.machine.shares(src, dst)
        routed = np.diff(shares.indptr) > 0
        kind = np.zeros(len(src), np.int64)
        kind[routed] = np.maximum.reduceat(self.links.kind[shares.indices], shares.indptr[:-1][routed])
        window_bytes, one_way = np.full(len(src), np.inf), np.zeros(len(src), bool)
        if long_link := self.fabric.long_link:
            crosses = shares @ (self.machine.cables.tier == Tier.WORLD).repeat(2) > 0
            one_way = crosses & (long_link.transport == "one-way")
            window_bytes[crosses & ~one_way] = parse_size(long_link.window)
        return Paths(
            routed | (src == dst), kind, shares @ self.links.latency_us, shares, window_bytes, one_way
        )

    def neighbours(self, rank: int) -> Ints:
        """The other ranks that this one reaches without a relay, ascending."""
        shares = self.machine.shares(np.full(self.ranks, rank), np.arange(self.ranks))
        return np.flatnonzero(np.diff(shares.indptr))

    def link_name(self, link: int) -> str:
        """Such as `node1/nic3 -> leaf3`."""
        return " -> ".join(
            self.machine.vertex_name(int(end[link])) for end in (self.links.tail, self.links.head)
        )

    def rank_name(self, rank: int) -> str:
        """Such as `node1/gpu3`."""
        return self.machine.vertex_name(int(self.machine.vertex_of_rank[rank]))

    def to_networkx(self) -> networkx.Graph:
        """The graph that `synth.cluster` reads back: nodes have a `kind`, and edges the keys of a link."""
        from synth.topology.graphs import to_graph

        return to_graph(self)

    def constant(self, name: str) -> float:
        return self.constants[name].value

    def with_constants(self, constants: Mapping[str, Constant]) -> Cluster:
        """Cheap: shares the graph and cached routes. The new `description` records the constants."""
        description = msgspec.structs.replace(
            self.description, constants={**self.description.constants, **constants}
        )
        return replace(self, description=description, constants={**self.constants, **constants})

    def ideal(self) -> Cluster:
        """The same cluster at data-sheet rates: every `<kind>.efficiency` is 1."""
        whole = Constant(1.0, "datasheet", "the data sheet's rate")
        return self.with_constants({f"{kind.name.lower()}.efficiency": whole for kind in LinkKind})

    def slowed(self, slowdown: Floats) -> Cluster:
        """The same cluster with `rates_gbs` divided by these factors, which are equal within each orbit."""
        return replace(self, _slowdown=slowdown)

    def healthy(self) -> Cluster:
        """The same ranks without link faults, so with the full symmetry. Itself if it has none."""
        if self.description.faults == self._structure.draining:
            return self
        description = msgspec.structs.replace(self.description, faults=self._structure.draining)
        return replace(self, description=description, _structure=self._structure.healthy)

    def digest(self) -> str:
        """Covers all that affects a plan: graph, faults, ranks, routing and constants. Not the name."""
        values = sorted((name, float(constant.value)) for name, constant in self.constants.items())
        faults = sorted((name, float(share)) for name, share in self.description.faults.items())
        fabric = msgspec.convert(msgspec.structs.asdict(self.fabric), Fabric)  # which makes 2 and 2.0 alike
        facts = (
            self.gpu,
            self.node.network,
            self.nics_per_node,
            msgspec.structs.astuple(fabric),
            faults,
            values,
        )
        digest, machine = hashlib.sha256(msgspec.json.encode(facts)), self.machine
        for column in (*machine.cables.columns, machine.vertex_of_rank, machine.rail_of_rank, self.rates_gbs):
            digest.update(np.nan_to_num(column.astype("<f8"), nan=-1).tobytes())
        return digest.hexdigest()

    def _by_kind(self, name: str) -> Floats:
        return np.array([self.constant(f"{kind.name.lower()}.{name}") for kind in LinkKind])


def build(description: Description, name: str = "cluster") -> Cluster:
    """The cluster that a description stands for. Refuses one with a GPU that is cut off."""
    node = node_of(description)
    constants, facts = catalogue.constants(node, description.constants), catalogue.gpu(node.gpu)
    if long_link := description.fabric.long_link:
        with about("window"):
            parse_size(long_link.window)
    machine, draining = assemble(description, node)
    is_altered = description.faults or description.ranks or description.fabric.kind == "custom"
    require_connected(machine, is_pristine=not is_altered and isinstance(description.node, str))
    gpu = Gpu(node.gpu, facts.vendor, facts.generation, facts.multiprocessors)
    return Cluster(name, description, gpu, constants, _Structure(machine, description, node, draining))
