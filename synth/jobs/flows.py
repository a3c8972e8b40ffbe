"""What sibling groups send, as flows between ranks of the cluster, and how long that keeps each link busy."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csgraph

from synth.arrays import Bools, Floats, Ints, group_rows
from synth.costmodel.channels import Pattern, binomial_trees, has_live_nic, ring, trees
from synth.costmodel.features import DIRECT_KINDS, domain_of_rank
from synth.costmodel.links import chunk_shares
from synth.costmodel.rates import by_kind
from synth.costmodel.traffic import Routes, route
from synth.errors import LimitError, TopologyError
from synth.kinds import Kind
from synth.schedule import Schedule
from synth.topology.model import Cluster, LinkKind

MAX_FLOWS = 1 << 21
_SAMPLED_FLOWS = 1 << 17
_MOST_RINGS = 15
_PATTERNS = {"tree": trees, "nvls_tree": trees, "pat": binomial_trees}

_Hops = tuple[Ints, Ints, Ints]  # which flow, from which rank, and to which


@dataclass(frozen=True, eq=False)
class Flows:
    group: Ints
    src: Ints
    dst: Ints
    share: Floats  # of the message

    @staticmethod
    def join(parts: Iterable[Flows]) -> Flows:
        columns = zip(*((part.group, part.src, part.dst, part.share) for part in parts), strict=True)
        return Flows(*map(np.concatenate, columns))

    def __getitem__(self, rows: Ints) -> Flows:
        return Flows(self.group[rows], self.src[rows], self.dst[rows], self.share[rows])

    def merged(self) -> Flows:
        """With one flow for each group and pair of ranks."""
        first, pair = group_rows(self.group, self.src, self.dst)
        return replace(self[first], share=np.bincount(pair, self.share).astype(float))

    def routed(self, cluster: Cluster, connections: int = 1) -> tuple[Routes, Floats]:
        """Each flow on so many connections. Also how long each of the routes' links needs for a byte."""
        routes = route(cluster, self.src, self.dst, self.share, queue_pairs=connections)
        return routes, self.share @ routes.load * routes.us_per_byte(cluster)


def planned_flows(schedule: Schedule, groups: Ints, rows: Ints) -> Flows:
    """Of these rows of `groups`, when each runs the schedule."""
    moves, symmetry = schedule.by_sender, schedule.symmetry
    first, pair = group_rows(moves.src, moves.dst)
    if (count := len(first) * symmetry.order * len(rows)) > MAX_FLOWS:
        raise LimitError(
            f"{count:,} connections are past the limit of {MAX_FLOWS:,} that are priced together."
        )
    shifts = np.arange(symmetry.order)[:, None]
    src, dst = (symmetry.apply(shifts, end[first]).ravel() for end in (moves.src, moves.dst))
    share = np.bincount(pair, chunk_shares(schedule.collective, moves.chunk)).astype(float)
    return _of_each(groups, rows, src, dst, np.tile(share, symmetry.order))


def stock_flows(cluster: Cluster, kind: Kind, groups: Ints, algorithm: str = "ring") -> Flows:
    if kind in DIRECT_KINDS:
        flows = _direct(cluster, kind, groups)
    else:
        flows = _pipelined(cluster, kind, groups, _PATTERNS.get(algorithm, ring))
    flow, src, dst = _relayed(cluster, flows.src, flows.dst)
    return Flows(flows.group[flow], src, dst, flows.share[flow])


def link_times_us(cluster: Cluster, kind: Kind, groups: Ints, load: Floats | None = None) -> Floats:
    """[2, group], on links alone while all groups run the stock library: the latency, and a byte's time.

    `load` is the share of each link's time that other jobs take.
    """
    flows = stock_flows(cluster, kind, groups)
    routes, link_us = flows.routed(cluster)
    link_us += 0 if load is None else load[routes.links] * link_us.max()
    hop_us = by_kind(cluster, "hop_us")
    window_us = flows.share * routes.round_trip_us(hop_us) / routes.window_bytes
    busiest_us = np.maximum.reduceat(link_us[routes.load.indices], routes.load.indptr[:-1])
    bytes_us = np.zeros(len(groups))
    np.maximum.at(bytes_us, flows.group, np.maximum(busiest_us, window_us))
    flow_us, is_far = (
        hop_us[routes.paths.kind] + routes.paths.latency_us,
        routes.paths.kind == LinkKind.NETWORK,
    )
    cell, cells = flows.group + len(groups) * is_far, 2 * len(groups)
    near_us, far_us = np.split(np.bincount(cell, flow_us, cells) / np.bincount(cell, None, cells).clip(1), 2)
    if kind in DIRECT_KINDS:
        return np.array([near_us + far_us, bytes_us])
    far_hops = np.count_nonzero(np.diff(np.sort(domain_of_rank(cluster)[groups])), axis=1)
    return np.array([(near_us + far_hops * far_us) * (2 if kind is Kind.ALLREDUCE else 1), bytes_us])


def _pipelined(cluster: Cluster, kind: Kind, groups: Ints, pattern: Callable[[int], Pattern]) -> Flows:
    """The members in a domain pass the message round, and the channels take it from domain to domain."""
    members, row = groups.shape[1], np.arange(len(groups)).repeat(groups.shape[1])
    first, place = group_rows(row, domain_of_rank(cluster)[groups.ravel()])
    is_live = has_live_nic(cluster)[cluster.gpu_of_rank[groups]] | (cluster.machine.network is None)
    alike: dict[bytes, list[int]] = {}
    for number, key in enumerate(
        np.hstack([leaders := first[place].reshape(groups.shape) % members, is_live])
    ):
        alike.setdefault(key.tobytes(), []).append(number)
    volume, parts = 1 if kind.rooted else (members - 1) / members * (2 if kind is Kind.ALLREDUCE else 1), []
    for rows in map(np.array, alike.values()):
        domain = np.unique(leaders[rows[0]], return_inverse=True)[1]  # in the order of their first ranks
        order, sizes = np.argsort(domain, kind="stable"), np.bincount(domain)
        starts, size = (np.cumsum(sizes) - sizes).repeat(sizes), sizes.repeat(sizes)
        rings = 1 if cluster.has_nvswitch else min(max(int(sizes.max()) - 1, 1), _MOST_RINGS)
        for ring_number in range(rings):  # without a switch, they go different ways to use all links
            onward = order[starts + (np.arange(members) - starts + 1 + ring_number) % size]
            parts.append(_of_each(groups, rows, order, onward, np.full(members, volume / rings)))
        if len(sizes) > 1:
            channels, far = _channels(cluster, groups[rows[0]], domain, is_live[rows[0]]), pattern(len(sizes))
            share = np.repeat(far.share * volume / channels.shape[1], channels.shape[1])
            parts.append(_of_each(groups, rows, channels[far.src].ravel(), channels[far.dst].ravel(), share))
    flows = Flows.join(parts)
    return flows[np.flatnonzero(flows.src != flows.dst)]


def _channels(cluster: Cluster, ranks: Ints, domain: Ints, is_live: Bools) -> Ints:
    """[domain, channel]: the member that sends. Where rails are not joined, those that all domains have."""

    def table(sends: Bools) -> Ints:
        sends = sends | (np.bincount(domain, sends) == 0)[domain]  # these find a relay
        senders = np.flatnonzero(sends)[np.argsort(domain[sends], kind="stable")]
        counts = np.bincount(domain[senders])
        chosen: Ints = senders[(np.cumsum(counts) - counts)[:, None] + np.arange(counts.min())]
        return chosen

    channels, rail = table(is_live), cluster.rail_of_rank[ranks]
    if is_live.all() or cluster.paths(ranks[channels], ranks[np.roll(channels, 1, axis=0)]).reachable.all():
        return channels
    return table(~np.isin(rail, rail[~is_live]))


def _of_each(groups: Ints, rows: Ints, src: Ints, dst: Ints, share: Floats) -> Flows:
    """The same flows between the members of each of these groups."""
    own = groups[rows]
    return Flows(rows.repeat(len(src)), own[:, src].ravel(), own[:, dst].ravel(), np.tile(share, len(rows)))


def _direct(cluster: Cluster, kind: Kind, groups: Ints) -> Flows:
    """Of a large exchange, evenly spaced distances stand for all. With PXN a piece first changes its rail."""
    members = groups.shape[1]
    count = members - 1 if kind.rooted else min(members - 1, max(16, _SAMPLED_FLOWS // groups.size))
    distances = 1 + ((np.arange(count) + 0.5) * (members - 1) / count).astype(np.int64)
    ours = np.arange(1 if kind.rooted else members).repeat(count)
    src, dst = groups[:, ours].ravel(), groups[:, (ours + np.resize(distances, len(ours))) % members].ravel()
    src, dst = (dst, src) if kind is Kind.GATHER else (src, dst)
    group, share = np.arange(len(groups)).repeat(len(ours)), np.full(len(src), (1 - 1 / members) / count)
    gpu, gpus, domain = cluster.gpu_of_rank, cluster.node.gpus, domain_of_rank(cluster)
    via = _rank_of_gpu(cluster)[gpu[src] - gpu[src] % gpus + gpu[dst] % gpus]
    is_member = np.isin(group * cluster.ranks + via, np.arange(len(groups))[:, None] * cluster.ranks + groups)
    via = np.where(is_member & (via >= 0) & (domain[src] != domain[dst]), via, src)
    flows = Flows.join([Flows(group, src, via, share), Flows(group, via, dst, share)])
    return flows[np.flatnonzero(flows.src != flows.dst)].merged()


def _rank_of_gpu(cluster: Cluster) -> Ints:
    """-1 for a GPU that takes no part."""
    rank_of_gpu = np.full(len(cluster.machine.hosts) * cluster.node.gpus, -1)
    rank_of_gpu[cluster.gpu_of_rank] = np.arange(cluster.ranks)
    return rank_of_gpu


def _relayed(cluster: Cluster, src: Ints, dst: Ints) -> _Hops:
    """Each flow as hops that need no relay.

    Between nodes a flow changes to the receiver's rail, or else to the next one that works at both ends.
    """
    gpus, rank_of_gpu, flow = cluster.node.gpus, _rank_of_gpu(cluster), np.arange(len(src))
    is_cut = ~cluster.paths(src, dst).reachable
    hops: list[_Hops] = [(flow[~is_cut], src[~is_cut], dst[~is_cut])]
    flow, ours, theirs = flow[is_cut], cluster.gpu_of_rank[src[is_cut]], cluster.gpu_of_rank[dst[is_cut]]
    for turn in range(gpus):
        if not len(flow):
            break
        exits, entries = (rank_of_gpu[gpu - gpu % gpus + (theirs + turn) % gpus] for gpu in (ours, theirs))
        works = (np.minimum(exits, entries) >= 0) & cluster.paths(exits, entries).reachable
        hops.append((flow[works], exits[works], entries[works]))
        for a, b in ((src[flow], exits), (entries, dst[flow])):
            hops += _inside_node(cluster, rank_of_gpu, flow[works], a[works], b[works])
        flow, ours, theirs = flow[~works], ours[~works], theirs[~works]
    if len(flow):
        names = cluster.rank_name(int(src[flow[0]])), cluster.rank_name(int(dst[flow[0]]))
        raise TopologyError(f"No rail joins {names[0]} and {names[1]}. Leave one of these hosts out.")
    flow, src, dst = np.hstack(hops)
    return flow[src != dst], src[src != dst], dst[src != dst]


def _inside_node(cluster: Cluster, rank_of_gpu: Ints, flow: Ints, src: Ints, dst: Ints) -> list[_Hops]:
    """The fewest hops between GPUs of one node."""
    gpus, hops = cluster.node.gpus, []
    is_direct = cluster.paths(src, dst).reachable
    hops.append((flow[is_direct], src[is_direct], dst[is_direct]))
    host = cluster.gpu_of_rank[src] // gpus
    for number in np.unique(host[~is_direct]).tolist():
        ranks, rows = rank_of_gpu[number * gpus :][:gpus], np.flatnonzero(~is_direct & (host == number))
        linked = cluster.paths(ranks[:, None], ranks).reachable.reshape(gpus, gpus)
        linked &= np.minimum.outer(ranks, ranks) >= 0
        before = csgraph.shortest_path(linked, unweighted=True, return_predecessors=True)[1]
        start, at = cluster.gpu_of_rank[src[rows]] % gpus, cluster.gpu_of_rank[dst[rows]] % gpus
        if np.any(before[start, at] < 0):
            raise TopologyError(
                f"The GPUs of {cluster.machine.hosts[number]} are split. Leave that host out."
            )
        while len(rows):
            previous = before[start, at]
            hops.append((flow[rows], ranks[previous], ranks[at]))
            rows, start, at = (column[previous != start] for column in (rows, start, previous))
    return hops
