"""A training job's groups of ranks, and how long each kind takes to exchange one message."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csgraph

from synth.arrays import Floats, Ints
from synth.costmodel.rates import by_kind
from synth.costmodel.traffic import route
from synth.errors import InputError, TopologyError
from synth.topology.model import Cluster

MAX_FLOWS = 1 << 22

_Hops = tuple[Ints, Ints, Ints]  # which flow, from which rank, and to which


@dataclass(frozen=True)
class Parallelism:
    """Rank = tensor index + tensor x (data index + data x stage), as in Megatron-LM.

    An expert group is `expert` ranks in a row of one data-parallel group.
    """

    tensor: int
    pipeline: int
    expert: int
    data: int

    @staticmethod
    def of(ranks: int, tensor: int, pipeline: int, expert: int, data: int | None) -> Parallelism:
        """`data` may count the expert groups, or their ranks."""
        if min(tensor, pipeline, expert, 1 if data is None else data) < 1:
            raise InputError("A parallel size is not positive. Give each as 1 or more.")
        replicas, rest = divmod(ranks, tensor * pipeline)
        if rest or replicas % expert or (data and replicas not in (data, data * expert)):
            sizes = f"tp {tensor} x pp {pipeline} x ep {expert}" + (f" with dp {data}" if data else "")
            raise InputError(
                f"The hosts' {ranks} GPUs do not divide into {sizes}. Change a size, or the hosts."
            )
        if ranks * expert > MAX_FLOWS:
            raise InputError(f"{ranks} GPUs x ep {expert} is past the limit of {MAX_FLOWS:,}. Place a part.")
        return Parallelism(tensor, pipeline, expert, replicas)

    def groups(self) -> dict[str, Ints]:
        """[group, member] of each kind, first the one that most needs to be close.

        A pipeline's groups are its pairs of neighbours. Groups of one are left out.
        """
        rank = np.arange(self.pipeline * self.data * self.tensor).reshape(self.pipeline, self.data, -1)
        data = rank.transpose(0, 2, 1)
        groups = {
            "tensor": rank.reshape(-1, self.tensor),
            "expert": data.reshape(-1, self.expert),
            "pipeline": np.stack([rank[:-1].ravel(), rank[1:].ravel()], axis=1),
            "data": data.reshape(-1, self.data),
        }
        return {kind: ranks for kind, ranks in groups.items() if len(ranks) and ranks.shape[1] > 1}


def group_time_us(cluster: Cluster, kind: str, groups: Ints, size_bytes: int) -> float:
    """The mean over the groups, while all of them run. `groups` holds ranks of the cluster.

    Expert groups run an all-to-all, pipeline neighbours swap a message, and the others run an allreduce.
    A group waits for its busiest link, and for the latency of each of its steps.
    """
    src, dst, share, steps = (
        _exchange(groups) if kind in ("expert", "pipeline") else _allreduce(cluster, groups)
    )
    group = np.arange(len(groups)).repeat(src.shape[1])
    flow_bytes = np.tile(share, len(groups)) * size_bytes * (2 if kind == "pipeline" else 1)
    flow, src, dst = _relayed(cluster, src.ravel(), dst.ravel())
    routes = route(cluster, src, dst, flow_bytes[flow])
    link_us = flow_bytes[flow] @ routes.load * routes.us_per_byte(cluster)
    hop_us = by_kind(cluster, "hop_us")
    window_us = flow_bytes[flow] * routes.round_trip_us(hop_us) / routes.window_bytes
    busiest_us = np.maximum.reduceat(link_us[routes.load.indices], routes.load.indptr[:-1])
    bytes_us = np.zeros(len(groups))
    np.maximum.at(bytes_us, group[flow], np.maximum(busiest_us, window_us))
    latency_us = (hop_us[routes.paths.kind] + routes.paths.latency_us) * np.tile(steps, len(groups))[flow]
    return float(bytes_us.mean() + latency_us.sum() / len(groups))


def _exchange(groups: Ints) -> tuple[Ints, Ints, Floats, Floats]:
    """The flows of each group, the share of the message in each, and how often its latency is paid."""
    members = groups.shape[1]
    src, dst = np.nonzero(~np.eye(members, dtype=bool))
    return groups[:, src], groups[:, dst], np.full(len(src), 1 / members), np.full(len(src), 1 / len(src))


def _allreduce(cluster: Cluster, groups: Ints) -> tuple[Ints, Ints, Floats, Floats]:
    """Likewise. The members on a node share out the message, and each takes its part round a ring."""
    members, node = groups.shape[1], cluster.node_of_rank[groups]
    local = int(np.gcd.reduce([members, *np.unique(np.nonzero(np.diff(node))[1] + 1)]))
    position, nodes = np.arange(members), members // local
    src, dst = np.nonzero(np.equal.outer(position // local, position // local) & ~np.eye(members, dtype=bool))
    share, steps = np.full(len(src), 2 / local), np.full(len(src), 2 / max(1, len(src)))
    if nodes > 1:
        src, dst = np.append(src, position), np.append(dst, (position + local) % members)
        share = np.append(share, np.full(members, 2 * (nodes - 1) / members))
        steps = np.append(steps, np.full(members, 2 * (nodes - 1) / members))
    return groups[:, src], groups[:, dst], share, steps


def _relayed(cluster: Cluster, src: Ints, dst: Ints) -> _Hops:
    """Each flow as hops that need no relay.

    Between nodes a flow changes to the receiver's rail, or else to the next one that works at both ends.
    """
    gpus = cluster.node.gpus
    rank_of_gpu = np.full(len(cluster.machine.hosts) * gpus, -1)
    rank_of_gpu[cluster.gpu_of_rank] = np.arange(cluster.ranks)
    flow = np.arange(len(src))
    is_cut = ~cluster.paths(src, dst).reachable
    hops: list[_Hops] = [(flow[~is_cut], src[~is_cut], dst[~is_cut])]
    flow, ours, theirs = flow[is_cut], cluster.gpu_of_rank[src[is_cut]], cluster.gpu_of_rank[dst[is_cut]]
    for turn in range(gpus):
        if not len(flow):
            break
        exits, entries = (rank_of_gpu[gpu - gpu % gpus + (theirs + turn) % gpus] for gpu in (ours, theirs))
        works = cluster.paths(exits, entries).reachable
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
