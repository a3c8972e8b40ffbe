"""A call's groups on the cluster: which NICs they use, and which of them are alike."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.arrays import Ints, group_rows
from synth.costmodel.features import domain_of_rank
from synth.errors import TopologyError
from synth.importers import loading
from synth.topology.cables import components
from synth.topology.model import Cluster

_MAX_COMPARED_GPUS = 64  # of a node, for whether they are all linked alike


@dataclass(frozen=True, eq=False)
class Shape:
    """Groups that see the same links at the same rates, so that one price and one plan serve them all."""

    key: bytes  # equal for like groups of any call
    rows: Ints  # of the call's groups
    _whole: Cluster
    _members: Ints

    @cached_property
    def cluster(self) -> Cluster:
        """As the first of the groups sees it. Its links have the numbers of the whole cluster's."""
        if np.array_equal(self._members, np.arange(self._whole.ranks)):
            return self._whole
        try:
            return loading.cluster(self._whole, ranks=self._whole.gpu_of_rank[self._members].tolist())
        except TopologyError as error:
            names = ", ".join(self._whole.rank_name(rank) for rank in self._members[:4].tolist())
            raise TopologyError(
                f"The group of {names}{'...' * (len(self._members) > 4)} is split: only its members "
                "relay, and their links do not join them all. Change the layout, or add links."
            ) from error


def shapes_of(cluster: Cluster, groups: Ints) -> list[Shape]:
    """Groups are alike if their members lie alike in the hierarchy, and the paths round them are alike."""
    machine, members = cluster.machine, groups.shape[1]
    places = [machine.host_of_rank, machine.port_of_rank, *(level.group for level in cluster.levels[1:])]
    if machine.network:
        leaf_of_vertex, cables = np.full(machine.vertices, -1), machine.network.cables
        leaf_of_vertex[cables.a] = cables.b
        places.append(leaf_of_vertex[machine.nic_vertex_of_rank])
    row = np.arange(len(groups)).repeat(members)
    columns = []
    for place in places:
        first, same = group_rows(row, place[groups.ravel()])
        columns.append(first[same] % members)
    us_per_byte = 1 / np.maximum(cluster.rates_gbs, 1e-12)
    for distance in sorted({1, min(cluster.node.gpus, members - 1)}):
        paths = cluster.paths(groups, np.roll(groups, -distance, axis=1))
        columns += [_digits(paths.shares @ us_per_byte), _digits(paths.latency_us)]
    host = machine.host_of_rank[groups.ravel()]
    columns.append(np.where(np.isin(host, list(machine.damaged)), cluster.gpu_of_rank[groups.ravel()], -1))
    columns.append(_nic_rates(cluster)[groups.ravel()])
    if not _is_uniform(cluster):
        columns.append(cluster.gpu_of_rank[groups.ravel()] % cluster.node.gpus)
    rows: dict[bytes, list[int]] = {}
    for number, key in enumerate(np.column_stack(columns).reshape(len(groups), -1)):
        rows.setdefault(key.tobytes(), []).append(number)
    return [Shape(key, np.array(own), cluster, groups[own[0]]) for key, own in rows.items()]


def _digits(values: object) -> Ints:
    """Equal for numbers that differ only by rounding."""
    return np.asarray(values, np.float32).view(np.int32).astype(np.int64)


def _nic_rates(cluster: Cluster) -> Ints:
    machine = cluster.machine
    if machine.network is None:
        return np.zeros(cluster.ranks, np.int64)
    cables = machine.network.cables
    return _digits(np.bincount(cables.a, cables.gbs, machine.vertices)[machine.nic_vertex_of_rank])


def _is_uniform(cluster: Cluster) -> bool:
    """Whether any two GPUs of a healthy node are linked like any other two, as on a switch."""
    node = cluster.machine.node
    if node.gpus > _MAX_COMPARED_GPUS:
        return False
    src, dst = np.nonzero(~np.eye(node.gpus, dtype=bool))
    loads = node.between(src, dst)
    slowness = np.bincount(loads.pair, loads.share / node.cables.gbs[loads.link // 2], len(src))
    return len(np.unique(_digits(slowness))) <= 1


def with_stand_ins(cluster: Cluster, groups: Ints) -> tuple[Ints, dict[int, int]]:
    """The groups, with another GPU standing for each member that must use that one's NIC; and those pairs.

    NCCL gives a GPU whose NIC is down the nearest live one. Where nothing joins the rails, all of a group
    must also be on one rail.
    """
    network, domain = cluster.machine.network, domain_of_rank(cluster)
    if network is None:
        return groups, {}
    live = network.cables[network.cables.gbs > 0]
    part = components(cluster.machine.vertices, live.a, live.b)
    nic = cluster.machine.nic_vertex_of_rank
    island = np.where(np.isin(nic, live.a), part[nic], -1)
    is_joined = (island[groups].min(axis=1) >= 0) & (np.ptp(island[groups], axis=1) == 0)
    groups = groups.copy()
    lenders: dict[int, int] = {}
    for members in (groups[row] for row in np.flatnonzero(~is_joined & (np.ptp(domain[groups], axis=1) > 0))):
        borrowed = _lenders(cluster, members, domain, island)
        members[:] = [borrowed.get(member, member) for member in members.tolist()]
        lenders |= borrowed
    return groups, lenders


def _lenders(cluster: Cluster, members: Ints, domain: Ints, island: Ints) -> dict[int, int]:
    """The fewest and nearest changes that put a member of each domain on one island of the network."""
    firsts = members[np.unique(domain[members], return_index=True)[1]].tolist()
    present = set(zip(domain[members].tolist(), island[members].tolist(), strict=True))
    domains_in = Counter(own for _, own in present if own >= 0)
    if len(firsts) in domains_in.values():
        return {}
    gpu, host = cluster.gpu_of_rank, cluster.machine.host_of_rank

    def nearest_first(rank: int) -> Ints:
        mates = np.flatnonzero((host == host[rank]) & (island >= 0))
        return mates[np.argsort(gpu[mates] % cluster.node.gpus ^ gpu[rank] % cluster.node.gpus)]

    for target in sorted(
        dict.fromkeys(island[nearest_first(firsts[0])].tolist()), key=lambda i: -domains_in[i]
    ):
        candidates = {rank: nearest_first(rank) for rank in firsts if (domain[rank], target) not in present}
        if all(target in island[mates] for mates in candidates.values()):
            return {rank: int(mates[island[mates] == target][0]) for rank, mates in candidates.items()}
    raise TopologyError(
        f"No live rail joins all the hosts in the group of {cluster.rank_name(firsts[0])}. "
        "Leave the faulty host out."
    )
