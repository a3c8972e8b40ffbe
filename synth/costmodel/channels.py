"""How the stock library lays its channels over the network, and the rate that this leaves them.

Each node searches on its own, and sees its NICs but never the fabric. All nodes then keep as many channels
as the poorest has, and channel i of one connects to channel i of another, whatever their rails. Nodes stand
in the order of their first ranks. Every channel gets an equal share of a call, so all wait for the slowest.

Where nothing joins the rails, only those that every node has count. A NIC that is slower by design gets fewer
channels, or none below half the fastest's rate. One that a fault slows holds all channels back. If its port
reports the lower rate, the library may leave it out instead: NCCL 2.30.7 does on an NDv4 at half rate and an
NDv5 at a quarter, but not on an NDv5 at half. The advice to turn that NIC off has that time.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Floats, Ints
from synth.topology.model import Cluster, LinkKind

_LEAST_CHANNEL_SHARE = 0.49  # of the fastest NIC's rate: the search tries no slower channels


@dataclass(frozen=True, eq=False)
class Pattern:
    """What an algorithm sends between domains, per byte that its busiest domain sends."""

    src: Ints
    dst: Ints
    share: Floats

    def leaving(self, group: Ints) -> Floats:
        """What leaves each group, given the group of each domain."""
        crosses = group[self.src] != group[self.dst]
        return np.bincount(group[self.src], self.share * crosses, group.max() + 1).astype(float)


def ring(domains: int) -> Pattern:
    src = np.arange(domains)
    return Pattern(src, (src + 1) % domains, np.ones(domains))


def trees(domains: int) -> Pattern:
    """Two binary trees, each with half of the message, up and down. The second is a mirror, or a shift."""
    child = np.arange(1, domains)
    bit = child & -child
    parent = np.where((child ^ bit | 2 * bit) < domains, child ^ bit | 2 * bit, child ^ bit)
    first = np.array([child, parent])
    edges = np.hstack([first, (first + 1) % domains if domains % 2 else domains - 1 - first])
    src, dst = np.hstack([edges, edges[::-1]])
    return Pattern(src, dst, np.full(len(src), 0.5 / min(domains - 1, 2)))


def binomial_trees(domains: int) -> Pattern:
    """PAT: half of the pieces go to the next domain, a quarter two further, and so on."""
    origin = np.arange(1, domains)
    distance, pieces = np.unique(origin & -origin, return_counts=True)
    src = np.arange(domains).repeat(len(distance))
    return Pattern(
        src, (src + np.tile(distance, domains)) % domains, np.tile(pieces / (domains - 1), domains)
    )


@dataclass(frozen=True, eq=False)
class Channels:
    """The NICs that a communicator uses."""

    cluster: Cluster
    sender: Ints  # [domain, channel]: a rank at the channel's NIC
    needs_rails_off: bool = False  # or it would pair rails that are not joined

    def rate_gbs(self, pattern: Pattern) -> float:
        """Of all channels together, at data-sheet rates, as the busiest link on their ways allows."""
        cluster, count = self.cluster, self.sender.shape[1]
        if not count:
            return 0.0
        paths = cluster.paths(self.sender[pattern.src], self.sender[pattern.dst])
        load = np.repeat(pattern.share / count, count) @ paths.shares
        used = np.flatnonzero(load)
        rates_gbs = cluster.rates_gbs[used] / cluster.constant("network.efficiency")
        return float((rates_gbs / load[used]).min(initial=np.inf))


def channels_of(cluster: Cluster, domain: Ints) -> Channels | None:
    """None where no NICs join the domains: within one, or in a list of links."""
    machine = cluster.machine
    if machine.network is None or not domain.max():
        return None
    senders = np.unique(machine.port_of_rank, return_index=True)[1]
    senders = senders[has_live_nic(cluster)[machine.gpu_of_rank[senders]]]
    senders = senders[np.argsort(domain[senders], kind="stable")]
    table = _table(cluster, domain, senders)
    if cluster.paths(table, np.roll(table, -1, axis=0)).reachable.all():
        return Channels(cluster, table)
    rail = cluster.rail_of_rank[senders]
    is_live = np.zeros((domain.max() + 1, machine.node.rails), bool)
    is_live[domain[senders], rail] = True
    table = _table(cluster, domain, senders[np.isin(rail, np.flatnonzero(is_live.all(axis=0)))])
    closes = cluster.paths(table, np.roll(table, -1, axis=0)).reachable.all()
    return Channels(cluster, table, needs_rails_off=True) if closes else None


def has_live_nic(cluster: Cluster) -> Bools:
    """Of each GPU of the whole machine."""
    machine, links = cluster.machine, cluster.links
    host, gpu = np.divmod(np.arange(len(machine.hosts) * machine.node.gpus), machine.node.gpus)
    rail = machine.node.rail_of_gpu[gpu]
    connected = np.zeros(machine.vertices, bool)
    connected[links.tail[(links.kind == LinkKind.NETWORK) & (links.nominal_gbs > 0)]] = True
    live: Bools = (rail >= 0) & connected[host * len(machine.node.names) + machine.node.gpus + rail]
    return live


def with_borrowed_nics(cluster: Cluster, ranks: Iterable[int]) -> Ints:
    """The GPUs that stand for a group of the cluster's ranks: `synth.cluster(cluster, ranks=...)` takes them.

    Where none of a node's members has a live NIC, the library borrows another of that node's. The nearest
    GPU that has one then takes the first member's place, so that the group's traffic loads that NIC.
    """
    gpus, per_node = cluster.gpu_of_rank[np.fromiter(ranks, np.int64)], cluster.machine.node.gpus
    host = gpus // per_node
    if not np.ptp(cluster.machine.domain_of_node[host]):
        return gpus
    live = has_live_nic(cluster)
    for cut_off in np.setdiff1d(host, host[live[gpus]]):
        first, others = np.argmax(host == cut_off), cut_off * per_node + np.arange(per_node)
        if len(lenders := np.intersect1d(others[live[others]], cluster.gpu_of_rank)):
            gpus[first] = lenders[np.argmin(lenders % per_node ^ gpus[first] % per_node)]
    return gpus


def _table(cluster: Cluster, domain: Ints, senders: Ints) -> Ints:
    """Each NIC has as many channels as fit its nominal rate, at the channel rate that carries most in all."""
    node = cluster.machine.node
    nic_gbs = (node.nic_gbs @ node.nics_in_rail)[cluster.rail_of_rank[senders]]
    rates_gbs = np.unique(nic_gbs[nic_gbs > _LEAST_CHANNEL_SHARE * nic_gbs.max(initial=0)])[::-1]
    channel_gbs = max(rates_gbs, key=lambda rate_gbs: (nic_gbs // rate_gbs).sum() * rate_gbs, default=1.0)
    senders = senders.repeat((nic_gbs // channel_gbs).astype(np.int64))
    counts = np.bincount(domain[senders], minlength=domain.max() + 1)
    table: Ints = senders[(np.cumsum(counts) - counts)[:, None] + np.arange(counts.min())]
    return table
