"""The whole graph: copies of one node, the network between them, and the GPUs that take part."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, vstack

from synth.arrays import Ints
from synth.errors import LimitError
from synth.topology.cables import Cables, LinkKind, components
from synth.topology.network import Network
from synth.topology.nodes import NodeGraph
from synth.topology.routing import Loads

MAX_PATH_LINKS = 100_000_000

_PAIRS_AT_ONCE = 1 << 16  # a path through a dragonfly has over a hundred links


@dataclass(frozen=True, eq=False)
class Machine:
    """Vertices and cables are numbered node by node, and the network's come last.

    Nodes are counted here as they stand in the racks, with those that are drained or have no rank.
    """

    node: NodeGraph
    hosts: tuple[str, ...]
    damaged: Mapping[int, NodeGraph]  # the nodes with a fault inside
    domain_of_node: Ints  # the first node of its scale-up domain
    network: Network | None
    gpu_of_rank: Ints  # node x GPUs per node + local index

    @property
    def first_switch(self) -> int:
        """The first vertex of the network."""
        return len(self.hosts) * len(self.node.names)

    @property
    def first_network_link(self) -> int:
        return 2 * len(self.hosts) * len(self.node.cables)

    @property
    def vertices(self) -> int:
        return self.first_switch + (len(self.network.switches) if self.network else 0)

    @cached_property
    def host_of_rank(self) -> Ints:
        return self.gpu_of_rank // self.node.gpus

    @cached_property
    def rail_of_rank(self) -> Ints:
        return self.node.rail_of_gpu[self.gpu_of_rank % self.node.gpus]

    @cached_property
    def port_of_rank(self) -> Ints:
        """-1 without a NIC."""
        return np.where(self.rail_of_rank >= 0, self.host_of_rank * self.node.rails + self.rail_of_rank, -1)

    @cached_property
    def vertex_of_rank(self) -> Ints:
        return self.host_of_rank * len(self.node.names) + self.gpu_of_rank % self.node.gpus

    @cached_property
    def nic_vertex_of_rank(self) -> Ints:
        """The vertex of its rail. Without a NIC or a network, its own."""
        vertex = self.host_of_rank * len(self.node.names) + self.node.gpus + self.rail_of_rank
        return np.where((self.rail_of_rank >= 0) & (self.network is not None), vertex, self.vertex_of_rank)

    @cached_property
    def node_of_rank(self) -> Ints:
        """Counts only nodes with ranks. In a link list, a node is what links short of the network join."""
        node, near = self.host_of_rank, self.node.cables.kind != LinkKind.NETWORK
        if len(self.hosts) == 1 and not near.all():
            node = components(self.vertices, self.cables.a[near], self.cables.b[near])[self.vertex_of_rank]
        return np.unique(node, return_inverse=True)[1]

    @cached_property
    def cables(self) -> Cables:
        inside, size = self.node.cables, len(self.node.names)
        own = np.arange(len(self.hosts))[:, None]
        shared = np.where(inside.b == self.node.domain_switch, self.domain_of_node[:, None], own)
        shared_a = np.where(inside.a == self.node.domain_switch, self.domain_of_node[:, None], own)
        gbs = inside.gbs[None].repeat(len(self.hosts), axis=0)
        for number, node in self.damaged.items():
            gbs[number] = node.cables.gbs
        copies = Cables.of(
            shared_a * size + inside.a, shared * size + inside.b, inside.kind, gbs, *inside.columns[4:]
        )
        return Cables.join([copies, self.network.cables]) if self.network else copies

    def vertex_name(self, vertex: int) -> str:
        if self.network and vertex >= self.first_switch:
            return self.network.switches[vertex - self.first_switch]
        host, part = divmod(vertex, len(self.node.names))
        return (
            self.node.names[part] if len(self.hosts) == 1 else f"{self.hosts[host]}/{self.node.names[part]}"
        )

    def shares(self, src: Ints, dst: Ints) -> csr_array:
        """[pair of ranks, link]: the part of each byte that the link carries. Empty without a path."""
        if len(src) <= _PAIRS_AT_ONCE:
            return self._shares(src, dst)
        batches = []
        for at in range(0, len(src), _PAIRS_AT_ONCE):
            batches.append(self._shares(src[at : at + _PAIRS_AT_ONCE], dst[at : at + _PAIRS_AT_ONCE]))
            if sum(each.nnz for each in batches) > MAX_PATH_LINKS:
                raise LimitError(
                    f"The paths of {len(src):,} pairs of GPUs are past the limit of {MAX_PATH_LINKS:,} links "
                    "in all. Plan for a smaller group."
                )
        return csr_array(vstack(batches, format="csr"))

    def _shares(self, src: Ints, dst: Ints) -> csr_array:
        src, dst = self.gpu_of_rank[src], self.gpu_of_rank[dst]
        src_node, dst_node = src // self.node.gpus, dst // self.node.gpus
        parts = [
            node.between(src[pairs] % node.gpus, dst[pairs] % node.gpus).among(
                pairs, self._first_link(src[pairs])
            )
            for node, pairs in self._by_health(src, np.flatnonzero(src_node == dst_node))
        ]
        apart = src_node != dst_node
        if self.node.domain_switch is not None:
            pairs = np.flatnonzero(apart & (self.domain_of_node[src_node] == self.domain_of_node[dst_node]))
            parts.append(self._through_domain(src[pairs], dst[pairs]).among(pairs))
            apart[parts[-1].pair] = False
        if self.network:
            has_nic = self.node.rail_of_gpu >= 0
            pairs = np.flatnonzero(apart & has_nic[src % self.node.gpus] & has_nic[dst % self.node.gpus])
            parts.append(self._through_network(self.network, src[pairs], dst[pairs]).among(pairs))
        return Loads.join(parts).matrix(len(src), 2 * len(self.cables))

    def _through_domain(self, src: Ints, dst: Ints) -> Loads:
        up, down = self._legs(src, to_nic=False), self._legs(dst, to_nic=False)
        loads = Loads.join([up, down.reversed()])
        return loads[(up.routed(len(src)) & down.routed(len(src)))[loads.pair]]

    def _through_network(self, network: Network, src: Ints, dst: Ints) -> Loads:
        node, count = self.node, len(src)
        ports = [gpu // node.gpus * node.rails + node.rail_of_gpu[gpu % node.gpus] for gpu in (src, dst)]
        loads = network.loads(*ports)
        whole = loads.routed(count)
        whole[loads.pair[network.cables.gbs[loads.link // 2] == 0]] = False
        loads = Loads(loads.pair, loads.link + self.first_network_link, loads.share)
        if node.is_wired.any():
            up, down = self._legs(src, to_nic=True), self._legs(dst, to_nic=True)
            for gpu, leg in ((src, up), (dst, down)):
                whole &= leg.routed(count) | ~node.is_wired[gpu % node.gpus]
            loads = Loads.join([loads, up, down.reversed()])
        return loads if whole.all() else loads[whole[loads.pair]]

    def _legs(self, gpu: Ints, *, to_nic: bool) -> Loads:
        """From each GPU to the edge of its node."""
        parts = []
        for node, rows in self._by_health(gpu, np.arange(len(gpu))):
            legs = (node.to_nic if to_nic else node.to_domain)[gpu[rows] % node.gpus]
            parts.append(Loads.of(legs).among(rows, self._first_link(gpu[rows])))
        return Loads.join(parts)

    def _first_link(self, gpu: Ints) -> Ints:
        return gpu // self.node.gpus * (2 * len(self.node.cables))

    def _by_health(self, gpu: Ints, rows: Ints) -> Iterator[tuple[NodeGraph, Ints]]:
        """These rows of `gpu`, split by the graph that their node has."""
        host = gpu[rows] // self.node.gpus
        hurt = np.isin(host, list(self.damaged))
        if not hurt.all():
            yield self.node, rows[~hurt]
        rows, host = rows[hurt], host[hurt]
        for number in np.unique(host).tolist():
            yield self.damaged[number], rows[host == number]
