"""The lower bound that users see: a launch, and the unavoidable hops or bytes, whichever take longer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from synth.arrays import Floats, Ints
from synth.collective import Collective
from synth.costmodel.curve import launch_us
from synth.costmodel.rates import by_kind
from synth.kinds import Kind
from synth.table import STOCK
from synth.targets.registry import target_for
from synth.topology.model import Cluster, LinkKind

_ORIGINS = 16  # of an uneven all-to-all, whose farthest destinations are looked for


@dataclass(frozen=True)
class Bound:
    """No plan of one target is predicted to be quicker, under any protocol. Hops and bytes may overlap."""

    launch_us: float
    hops_us: float
    us_per_byte: float

    @staticmethod
    def of(cluster: Cluster, collective: Collective, target: str, launch: str, us_per_byte: float) -> Bound:
        """`us_per_byte` is the bandwidth bound. The target `nccl` is the stock library."""
        if not us_per_byte:
            return Bound(0.0, 0.0, 0.0)
        return Bound(_launch_us(cluster, target, launch), hops_us(cluster, collective), us_per_byte)

    def of_any(self, cluster: Cluster, targets: Iterable[str], launch: str = "stream") -> Bound:
        """The same with the quickest launch among these targets."""
        return replace(self, launch_us=min(_launch_us(cluster, each, launch) for each in targets))

    def time_us(self, sizes: ArrayLike) -> Floats:
        bytes_us = self.us_per_byte * np.asarray(sizes, float)
        return np.asarray(self.launch_us + np.maximum(self.hops_us, bytes_us))


def lower_bound(cluster: Cluster, kind: Kind, target: str, launch: str = "stream", root: int = 0) -> Bound:
    """For callers that make no plan. It solves the routing LP."""
    from synth.solve.bound import bound  # slow to import

    collective = Collective(kind, cluster.ranks, root=root)
    return Bound.of(cluster, collective, target, launch, bound(cluster, kind, root))


def _launch_us(cluster: Cluster, target: str, launch: str) -> float:
    return launch_us(cluster, launch) if target == STOCK else target_for(target).launch_us(cluster, launch)


def hops_us(cluster: Cluster, collective: Collective) -> float:
    """The quickest way, through any relays, between two ranks that must talk and are far apart.

    Without a root, they are the rank that is farthest from rank 0 and the one farthest from that.
    """
    graph, gpus = _hop_graph(cluster), cluster.machine.vertex_of_rank

    def from_rank(rank: int) -> Floats:
        return np.asarray(dijkstra(graph, indices=gpus[rank])[gpus])

    if (pieces := collective.pieces) is not None:
        origins, sent = np.unique(pieces.origin)[:_ORIGINS].tolist(), pieces.length_bytes > 0
        ways = (from_rank(rank)[pieces.destination[sent & (pieces.origin == rank)]] for rank in origins)
        return max((float(each.max(initial=0)) for each in ways), default=0.0)
    return float(from_rank(collective.root if collective.kind.rooted else int(from_rank(0).argmax())).max())


def _hop_graph(cluster: Cluster) -> csr_array:
    """A hop pays its wires, and the `hop_us` of the farthest kind of link on it.

    So each vertex has a copy for each kind that a hop may have crossed so far. In the first copy, which has
    the vertex's own number, data rests on a rank.
    """
    machine, links, size = cluster.machine, cluster.links, cluster.machine.vertices
    gpus, live = machine.vertex_of_rank, links.nominal_gbs > 0
    with_nic = np.flatnonzero(machine.nic_vertex_of_rank != gpus)  # the way to a GPU's NIC need not be a link
    own = np.array([gpus[with_nic], machine.nic_vertex_of_rank[with_nic]])
    tail, head = np.hstack([[links.tail[live], links.head[live]], own, own[::-1]])
    kind = np.append(links.kind[live], np.full(own.size, LinkKind.NETWORK))
    wire_us = np.append(links.latency_us[live], np.zeros(own.size))
    kinds, from_gpu = np.unique(kind), np.isin(tail, gpus)
    copy = 1 + np.searchsorted(kinds, kind)
    # A path that splits over several kinds of link pays for the farthest, which may be the cheapest.
    arrival_us = np.minimum.accumulate(by_kind(cluster, "hop_us")[kinds][::-1])[::-1]
    edges = [(tail[from_gpu], (copy * size + head)[from_gpu], wire_us[from_gpu])]
    for crossed, cost_us in enumerate(arrival_us, 1):
        onward = ~from_gpu | (kind == LinkKind.XGMI)  # which GPUs forward by themselves
        beyond = np.maximum(copy, crossed) * size + head
        edges.append((crossed * size + tail[onward], beyond[onward], wire_us[onward]))
        edges.append((crossed * size + gpus, gpus, np.full(len(gpus), cost_us)))
    return _cheapest(size * (len(kinds) + 1), *map(np.concatenate, zip(*edges, strict=True)))


def _cheapest(size: int, tail: Ints, head: Ints, cost: Floats) -> csr_array:
    """A graph with the cheapest of each set of parallel edges."""
    order = np.argsort(cost, kind="stable")
    kept = order[np.unique((tail * size + head)[order], return_index=True)[1]]
    return csr_array((cost[kept], (tail[kept].astype(np.int32), head[kept].astype(np.int32))), (size, size))
