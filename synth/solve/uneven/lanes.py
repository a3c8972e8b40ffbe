"""What is worked out once for a cluster: its scale-up domains, and the lanes between each two.

A lane is one GPU of the sending domain and one of the receiving domain that talk over the network:
on the same rail where they can, and otherwise whichever two are left.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, shortest_path

from synth.arrays import Bools, Floats, Ints, freeze, positions_within, sort_order
from synth.errors import LimitError, TopologyError
from synth.topology.model import Cluster, LinkKind

MAX_RANKS = 1024


@dataclass(frozen=True, eq=False)
class Lanes:
    """Rates are in bytes per microsecond. A pair is numbered `src * ranks + dst`."""

    members: Ints  # [domain, place]: a rank, or -1 where the domain is smaller than others
    receiver: Ints  # [from domain, to domain, place]: the rank at the lane's far end, or -1
    rate: Floats  # [from domain, to domain, place]
    port_rate: float  # into or out of one GPU, inside a domain
    pair_rate: float  # between two GPUs of a domain, at the least
    next_hop: Ints  # [src, dst]: `dst` itself if there is a path, else a relay
    domain_hops: int  # the most that two GPUs of one domain need
    direct_us_per_byte: tuple[csr_array, ...]  # for each hop of the direct exchange: [link, pair]
    stage_us: float
    message_us: float

    def __post_init__(self) -> None:
        freeze(self)

    @property
    def ranks(self) -> int:
        return len(self.next_hop)

    @property
    def is_mesh(self) -> bool:
        """Whether one transfer inside a domain has one link only, and not the GPU's whole port."""
        return self.pair_rate < 0.9 * self.port_rate


def prepare(cluster: Cluster) -> Lanes:
    """About a second for 1,024 GPUs."""
    ranks = cluster.ranks
    if ranks > MAX_RANKS:
        raise LimitError(f"alltoallv takes at most {MAX_RANKS:,} ranks, not {ranks:,}. Use a smaller group.")
    paths = cluster.paths(*np.divmod(np.arange(ranks * ranks), ranks))
    reachable = paths.reachable.reshape(ranks, ranks)
    near = reachable & (paths.kind != LinkKind.NETWORK).reshape(ranks, ranks)
    domain = connected_components(csr_array(near), directed=False)[1]
    sizes, order = np.bincount(domain), sort_order(domain, cluster.gpu_of_rank)
    members = np.full((len(sizes), sizes.max()), -1)
    members[domain[order], positions_within(sizes)] = order

    us_per_byte = csr_array(paths.shares, copy=True)
    us_per_byte.data = us_per_byte.data * 1e-3 / cluster.rates_gbs[us_per_byte.indices]
    next_hop = _next_hops(reachable, near, cluster.name)
    hops = _loads_by_hop(next_hop, us_per_byte)
    inside = (domain[:, None] == domain).ravel().astype(float)
    inside_us = [float((hop @ inside).max(initial=0)) for hop in hops]
    receiver = _pair_up(members, reachable)
    return Lanes(
        members,
        receiver,
        _lane_rates(members, receiver, us_per_byte, ranks),
        (members.shape[1] - 1) / sum(inside_us) if any(inside_us) else np.inf,
        1 / us_per_byte[np.flatnonzero(near)].max() if any(inside_us) else np.inf,
        next_hop,
        max(1, int(np.count_nonzero(inside_us))),
        hops,
        cluster.constant("torch.stage_us") + float(paths.latency_us[paths.reachable].max()),
        cluster.constant("torch.message_us"),
    )


def _next_hops(reachable: Bools, near: Bools, name: str) -> Ints:
    """Along routes that cross the network least often."""
    ranks = len(reachable)
    direct = np.broadcast_to(np.arange(ranks), reachable.shape)
    if reachable.all():
        return direct.copy()
    weights = csr_array(np.where(near, 1, ranks * reachable).T)
    _, towards = shortest_path(weights, return_predecessors=True)
    next_hop: Ints = np.where(reachable, direct, towards.T)
    for src, dst in np.argwhere(next_hop < 0)[:1]:
        raise TopologyError(f"Rank {src} of {name} cannot reach rank {dst}. Add a link between them.")
    return next_hop


def _loads_by_hop(next_hop: Ints, us_per_byte: csr_array) -> tuple[csr_array, ...]:
    at, dst = np.divmod(np.arange(next_hop.size), len(next_hop))
    hops = []
    while (at != dst).any():
        hops.append(csr_array(us_per_byte[at * len(next_hop) + next_hop[at, dst]].T))
        at = next_hop[at, dst]
    return tuple(hops)


def _pair_up(members: Ints, reachable: Bools) -> Ints:
    domains, places = members.shape
    receiver = np.full((domains, domains, places), -1)
    taken = np.broadcast_to(np.eye(domains, dtype=bool)[..., None] | (members < 0), receiver.shape).copy()
    for shift in range(places):
        far = np.roll(members, -shift, axis=1)
        free = (receiver < 0) & (members >= 0)[:, None] & ~np.roll(taken, -shift, axis=2)
        paired = free & reachable[members[:, None], far]
        receiver = np.where(paired, far, receiver)
        taken |= np.roll(paired, shift, axis=2)
    return receiver


def _lane_rates(members: Ints, receiver: Ints, us_per_byte: csr_array, ranks: int) -> Floats:
    """With all lanes between two domains at work, so that GPUs behind one NIC share it."""
    source, target, place = np.nonzero(receiver >= 0)
    rate = np.zeros(receiver.shape)
    if len(source):
        loads = us_per_byte[members[source, place] * ranks + receiver[source, target, place]].tocoo()
        tile = (source * len(members) + target)[loads.row]
        shared = np.unique(tile * us_per_byte.shape[1] + loads.col, return_inverse=True)[1]
        slowness = np.zeros(len(source))
        np.maximum.at(slowness, loads.row, np.bincount(shared, loads.data)[shared])
        rate[source, target, place] = 1 / slowness
    return rate
