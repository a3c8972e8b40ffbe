"""A cluster as the stock library sees it: scale-up domains, and what rings and direct sends get from it.

Rates here are the data sheet's, so that the features stay true when the constants change.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, shortest_path

from synth.arrays import Bools, Floats, Ints
from synth.costmodel.channels import Pattern, binomial_trees, channels_of, ring, trees
from synth.costmodel.traffic import fullest_lane
from synth.kinds import Kind
from synth.topology.model import Cluster, Level, LinkKind, Paths

DIRECT_KINDS = (Kind.ALLTOALL, Kind.ALLTOALLV, Kind.GATHER, Kind.SCATTER)
"""The library has no algorithm for these: it sends each piece to its rank."""

_LISTED_RANKS = 32
"""Up to so many ranks, every pair is routed. Beyond, the levels' capacities stand in."""

_CHANNELS_PER_RAIL = 4


@dataclass(frozen=True)
class Features:
    """Near is within a domain, far is between domains."""

    ranks: int
    domains: int
    rails: int  # that a domain can send on
    channels: float  # of a large call
    near_kind: int
    near_latency_us: float
    near_gbs: float  # of all rings together
    far_latencies_us: tuple[float, float]  # from one domain to the next: the mean, and the longest
    far_gbs: float  # of all rings together, as the busiest domain sends
    other_far_gbs: Mapping[str, float]  # the same for other algorithms
    nics_gbs: float  # of the poorest domain: all that the library knows of the network
    round_trip_us: float  # of the wires that an acknowledgement must cross
    window_bytes: float  # of one connection
    direct_gbs: tuple[float, float] | None  # near and far, of the message; None if a pair is out of reach

    @property
    def per_domain(self) -> int:
        return -(-self.ranks // self.domains)

    def under(self, algorithm: str) -> Features:
        return replace(self, far_gbs=self.other_far_gbs.get(algorithm, self.far_gbs))


def features_of(cluster: Cluster, kind: Kind, queue_pairs: int = 1, root: int = 0) -> Features:
    domain = domain_of_rank(cluster)
    firsts, sizes = np.unique(domain, return_index=True, return_counts=True)[1:]
    capacity = cluster.levels[0].capacity_gbs if cluster.levels else np.ones(1)
    weakest = int(np.where(sizes[domain] > 1, capacity, np.inf).argmin())
    members = np.flatnonzero(domain == domain[weakest])
    near_kind, near_latency_us, near_gbs = _rings(cluster, members, weakest)

    onward = _next_domain(cluster, domain, firsts)
    latency_us = onward.latency_us[onward.reachable] if onward.reachable.any() else np.zeros(1)
    rails = _rails(cluster, domain, sizes)
    channels = None if kind in DIRECT_KINDS else channels_of(cluster, domain)
    far = _Far(cluster, domain, rails, queue_pairs, 1.0 if channels else _slowest_port(cluster, kind, root))
    cut_gbs = np.inf
    if not channels and len(sizes) > 1 and cluster.ranks <= _LISTED_RANKS:
        everyone = np.arange(cluster.ranks)
        paths = _between(cluster, everyone, everyone)
        rates_gbs = _fill(_link_gbs(cluster, LinkKind.NETWORK), paths.shares, _nearest(paths, cluster.ranks))
        cut_gbs = _least_cut(rates_gbs.reshape(cluster.ranks, -1))

    def far_gbs(pattern: Pattern) -> float:
        return min(far.rate_gbs(pattern, firsts), channels.rate_gbs(pattern) if channels else cut_gbs)

    others = {}
    if len(sizes) > 1 and kind is Kind.ALLREDUCE:
        others = dict.fromkeys(("tree", "nvls_tree"), far_gbs(trees(len(sizes))))
    elif len(sizes) == cluster.ranks > 1 and kind in (Kind.ALLGATHER, Kind.REDUCESCATTER):
        others = {"pat": far_gbs(binomial_trees(len(sizes)))}
    return Features(
        cluster.ranks,
        len(sizes),
        rails,
        far.channels if len(sizes) > 1 else cluster.constant("nccl.channels"),
        near_kind,
        near_latency_us,
        near_gbs,
        (float(latency_us.mean()), float(latency_us.max())),
        far_gbs(ring(len(sizes))),
        others,
        far.nics_gbs(),
        round_trip_us=2 * float(np.where(onward.one_way, 0, onward.latency_us).max(initial=0)),
        window_bytes=float(onward.window_bytes.min(initial=np.inf)) * queue_pairs,
        direct_gbs=_direct(far, kind, root, members, (near_kind, near_gbs)) if kind in DIRECT_KINDS else None,
    )


@dataclass(frozen=True, eq=False)
class _Far:
    """The network between domains, level by level."""

    cluster: Cluster
    domain: Ints
    rails: int
    queue_pairs: int
    slowest_port: float

    @property
    def levels(self) -> list[Level]:
        domains = self.domain.max()
        return [level for level in self.cluster.levels if domains and level.group.max() <= domains]

    @property
    def channels(self) -> float:
        return min(self.cluster.constant("nccl.channels"), _CHANNELS_PER_RAIL * self.rails)

    def nics_gbs(self) -> float:
        capacity_gbs = self.levels[0].capacity_gbs.min() if self.levels else np.inf
        return float(capacity_gbs / self.cluster.constant("network.efficiency"))

    def rate_gbs(self, pattern: Pattern, firsts: Ints) -> float:
        """A ring leaves a group each time that the next host is in another. `firsts` has a rank of each."""
        rate_gbs = np.inf
        for level in self.levels:
            times = np.maximum(pattern.leaving(level.group[firsts]), 1)
            rate_gbs = min(rate_gbs, float((self.capacity_gbs(level, self.channels * times) / times).min()))
        return rate_gbs

    def direct_gbs(self, kind: Kind, root: int) -> float:
        ranks, rate_gbs = self.cluster.ranks, np.inf
        for level in self.levels:
            inside = np.bincount(level.group)
            pairs = inside * (ranks - inside)
            if kind.rooted:
                pairs = np.where(np.arange(len(inside)) == level.group[root], ranks - inside, inside)
            capacity_gbs = self.capacity_gbs(level, np.maximum(pairs / self.rails, self.channels))
            if kind is Kind.GATHER and level is self.levels[0]:
                capacity_gbs[level.group[root]] /= self.rails  # all of it arrives on the root's own rail
            rate_gbs = min(rate_gbs, float((capacity_gbs * ranks / pairs).min()))
        return rate_gbs

    def capacity_gbs(self, level: Level, connections: Floats) -> Floats:
        """What so many connections get out of each group, given that they know no faults and may collide."""
        cluster, innermost = self.cluster, self.levels[0]
        efficiency, planes = cluster.constant("network.efficiency"), cluster.fabric.planes
        capacity_gbs: Floats = level.capacity_gbs / efficiency
        if level is innermost:
            capacity_gbs = np.minimum(capacity_gbs, capacity_gbs.max() * self.slowest_port)
        if cluster.routing == "ecmp" and (level is not innermost or planes > 1):
            lanes = np.maximum(level.capacity_gbs / innermost.capacity_gbs.max() * self.rails * planes, 1)
            mean = connections * self.queue_pairs / lanes
            fullest = np.clip(
                fullest_lane(mean, float(lanes.sum())), 1, mean * (planes if level is innermost else lanes)
            )
            capacity_gbs = capacity_gbs * np.minimum(mean / fullest, 1)
        return capacity_gbs


def domain_of_rank(cluster: Cluster) -> Ints:
    """What the library counts as nodes, numbered in the order of their first ranks."""
    for level in cluster.levels:
        if level.name in ("node", "domain"):
            return level.group
    ranks = np.arange(cluster.ranks)
    near = cluster.neighbours(0)
    joined = np.any(cluster.paths(np.zeros_like(near), near).kind != LinkKind.NETWORK)
    return np.zeros_like(ranks) if joined else ranks


def _rails(cluster: Cluster, domain: Ints, sizes: Ints) -> int:
    members = np.flatnonzero((domain == sizes.argmax()) & (cluster.rail_of_rank >= 0))
    ports = zip(cluster.node_of_rank[members].tolist(), cluster.rail_of_rank[members].tolist(), strict=True)
    return max(len(set(ports)), 1)


def _next_domain(cluster: Cluster, domain: Ints, firsts: Ints) -> Paths:
    """Paths from each domain to the next, on the first rail and on the last in case one is down."""
    lasts = len(domain) - 1 - np.unique(domain[::-1], return_index=True)[1]
    ends = np.array([firsts, lasts])[:, : len(firsts) if len(firsts) > 1 else 0]
    return cluster.paths(ends.ravel(), np.roll(ends, -1, axis=1).ravel())


def _slowest_port(cluster: Cluster, kind: Kind, root: int) -> float:
    """The rate of the call's slowest NIC, as a share of the fastest's: equal channels all wait for it."""
    links = cluster.links
    live = links.port & (links.kind == LinkKind.NETWORK) & (links.nominal_gbs > 0)
    live &= np.isin(links.tail, cluster.machine.nic_vertex_of_rank)
    used = np.flatnonzero(live)
    if kind is Kind.GATHER:
        on_rail = np.flatnonzero(cluster.rail_of_rank == cluster.rail_of_rank[root])
        inward = cluster.paths(on_rail, np.array(root)).shares.indices
        used = np.intersect1d(used, [inward, inward ^ 1])
    return float(links.nominal_gbs[used].min() / links.nominal_gbs[live].max()) if len(used) else 1.0


def _rings(cluster: Cluster, members: Ints, weakest: int) -> tuple[int, float, float]:
    """The kind of link, the latency and the rate of rings through one domain. Each ring crosses every cut."""
    if len(members) == 1:
        return LinkKind.NVLINK, 0.0, np.inf
    senders = members if len(members) <= _LISTED_RANKS else np.array([weakest])
    paths = _between(cluster, senders, members)
    usable = _nearest(paths, len(senders))
    if not len(usable):
        return LinkKind.NVLINK, 0.0, 0.0
    kind = int(paths.kind[usable].max())
    rates_gbs = _fill(_link_gbs(cluster, kind), paths.shares, usable).reshape(len(senders), -1)
    near_gbs = _least_cut(rates_gbs) if len(senders) > 1 else float(rates_gbs.sum())
    return kind, float(paths.latency_us[usable].mean()), near_gbs


def _between(cluster: Cluster, senders: Ints, receivers: Ints) -> Paths:
    return cluster.paths(np.repeat(senders, len(receivers)), np.tile(receivers, len(senders)))


def _nearest(paths: Paths, senders: int) -> Ints:
    """The pairs that rings use: PCIe only where the scale-up links leave some GPUs apart."""
    usable = np.diff(paths.shares.indptr) > 0
    better = usable & (paths.kind != LinkKind.PCIE)
    joined = senders > 1 and connected_components(csr_array(better.reshape(senders, -1)))[0] == 1
    return np.flatnonzero(better if joined else usable)


def _link_gbs(cluster: Cluster, kind: int) -> Floats:
    """Each link's rate, such that the efficiency of this kind of link makes it the cluster's."""
    return cluster.rates_gbs / cluster.constant(f"{LinkKind(kind).name.lower()}.efficiency")


def _fill(link_gbs: Floats, shares: csr_array, usable: Ints) -> Floats:
    """The max-min fair rate of each pair, when all the usable ones send."""
    links = np.unique(shares.indices)
    shares, left_gbs = shares[:, links], link_gbs[links]
    rates_gbs, rising = np.zeros(shares.shape[0]), np.zeros(shares.shape[0])
    rising[usable] = 1
    while rising.any():
        demand = rising @ shares
        slack = np.divide(left_gbs, demand, out=np.full(len(links), np.inf), where=demand > 0)
        rates_gbs += rising * slack.min()
        left_gbs = np.maximum(left_gbs - demand * slack.min(), 0)
        rising[shares @ (slack <= slack.min() * (1 + 1e-9)) > 0] = 0
    return rates_gbs


def _least_cut(rates_gbs: Floats) -> float:
    """The least rate across any cut (Stoer and Wagner)."""
    weights, least = np.minimum(rates_gbs, rates_gbs.T), np.inf
    while len(weights) > 1:
        np.fill_diagonal(weights, 0)
        pull, before, last = weights[0].copy(), 0, 0
        for _ in range(len(weights) - 1):
            pull[last] = -np.inf
            before, last = last, int(pull.argmax())
            pull += weights[last]
        least = min(least, float(weights[last].sum()))
        weights[before] += weights[last]
        weights[:, before] += weights[:, last]
        weights = np.delete(np.delete(weights, last, 0), last, 1)
    return least


def _direct(
    far: _Far, kind: Kind, root: int, members: Ints, rings: tuple[int, float]
) -> tuple[float, float] | None:
    """The rates that the near and the far links allow, when every piece goes straight to its rank."""
    cluster, ranks = far.cluster, far.cluster.ranks
    far_gbs, (near_kind, near_gbs) = far.direct_gbs(kind, root), rings
    if len(members) > _LISTED_RANKS:
        in_reach = np.isin(members[1:], cluster.neighbours(int(members[0]))).all()
        return (near_gbs * ranks / (ranks - 1), far_gbs) if in_reach else None
    over_all_rails = kind is Kind.SCATTER and far.rails > 1  # PXN, which the pairs' own paths do not show
    listed = np.arange(ranks) if ranks <= _LISTED_RANKS and not over_all_rails else members
    paths = _between(cluster, listed, listed)
    linked, near = _linked(paths, len(listed)), far.domain[listed, None] == far.domain[listed]
    hops, near_hops = (shortest_path(csr_array(pairs), unweighted=True) for pairs in (linked, linked & near))
    # NCCL crosses one GPU of its own domain on the way. xGMI routes through any number.
    most_hops = len(listed) if cluster.gpu.vendor == "amd" else 2
    if near_hops[near].max() > most_hops or (len(members) == 1 and hops.max() > 1):
        return None
    demand = np.full(linked.shape, 1 / len(listed))
    if kind.rooted:
        demand[np.arange(len(listed)) != (root if len(listed) == ranks else 0)] = 0
    demand = demand.T if kind is Kind.GATHER else demand
    carried = _relayed(demand * near, np.where(near, near_hops, -1)) + _relayed(demand * ~near, hops)
    load = carried.ravel() @ paths.shares
    used = np.flatnonzero(load)
    network = cluster.links.kind[used] == LinkKind.NETWORK
    rates_gbs = (
        np.where(network, cluster.links.nominal_gbs[used], _link_gbs(cluster, near_kind)[used]) / load[used]
    )
    return float(rates_gbs[~network].min(initial=np.inf)), float(rates_gbs[network].min(initial=far_gbs))


def _linked(paths: Paths, ranks: int) -> Bools:
    """The pairs that send straight to each other. A scale-up relay through one GPU is preferred to PCIe."""
    routed, kind = (np.diff(paths.shares.indptr) > 0).reshape(ranks, -1), paths.kind.reshape(ranks, -1)
    scale_up = routed & np.isin(kind, (LinkKind.NVLINK, LinkKind.XGMI))
    linked: Bools = routed & ~((kind == LinkKind.PCIE) & (scale_up @ scale_up))
    return linked


def _relayed(demand: Floats, hops: Floats) -> Floats:
    """The bytes between neighbours, when each pair's are spread evenly over the next hops towards its end."""
    demand, carried = demand.copy(), np.zeros_like(demand)
    for distance in range(int(hops.max()), 0, -1):
        onward = (hops == distance)[:, None, :] & (hops == 1)[:, :, None] & (hops == distance - 1)[None]
        moved = onward * (demand / np.maximum(onward.sum(axis=1), 1))[:, None, :]
        carried += moved.sum(axis=2)
        demand += moved.sum(axis=0)
    return carried
