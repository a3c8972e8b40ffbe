"""Where the scale-up switch can sum and broadcast (NVLS), and what that puts on the links."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Ints, group_rows
from synth.topology.model import Cluster, LinkKind

NO_SWITCH = -1


def switch_domains(cluster: Cluster) -> Ints:
    """Of each rank: the domain whose switch serves it, or `NO_SWITCH`.

    A domain needs three ranks, as in NCCL, and loses the switch with a fault on any of their NVLinks.
    """
    ranks = np.arange(cluster.ranks)
    if not (cluster.constant("nccl.nvls") and cluster.has_nvswitch):
        return np.full_like(ranks, NO_SWITCH)
    domain = cluster.levels[1].group if len(cluster.levels) > 1 else np.zeros_like(ranks)
    leader = group_rows(domain)[0][domain]
    paths, links = cluster.paths(ranks, leader), cluster.links
    hurt = (links.kind == LinkKind.NVLINK) & (links.nominal_gbs < cluster.healthy().links.nominal_gbs)
    unfit = np.isin(cluster.machine.vertex_of_rank, links.tail[hurt])
    unfit |= (ranks != leader) & ~(paths.reachable & (paths.kind == LinkKind.NVLINK))
    return np.where(
        (np.bincount(domain, unfit) == 0) & (np.bincount(domain) > 2), np.arange(domain.max() + 1), NO_SWITCH
    )[domain]


def unserved(cluster: Cluster, groups: Iterable[tuple[int, ...]]) -> int | None:
    """A rank of the first of these groups that no one switch serves."""
    distinct = [group for group in dict.fromkeys(groups) if group]
    domain = switch_domains(cluster).tolist() if distinct else []
    for group in distinct:
        if domain[group[0]] == NO_SWITCH or len({domain[rank] for rank in group}) > 1:
            return group[0]
    return None


def through_switch(cluster: Cluster, shares: csr_array, fan: Ints) -> csr_array:
    """[flow, link]. A flow with `fan` n > 0 is one of n into a sum, and with -n one of n of a broadcast.

    The n flows share one copy on the link of the rank that they have in common. That rank is a member too, so
    one copy also goes the other way. All of it runs at `nccl.nvls_efficiency`.
    """
    flow, link = np.repeat(np.arange(len(fan)), np.diff(shares.indptr)), shares.indices
    is_up = np.isin(cluster.links.tail[link], cluster.machine.vertex_of_rank)
    common = (fan[flow] != 0) & (is_up == (fan[flow] < 0))
    slowdown = max(1.0, cluster.constant("nvlink.efficiency") / cluster.constant("nccl.nvls_efficiency"))
    load = shares.data * np.where(fan[flow] == 0, 1, slowdown) / np.where(common, abs(fan[flow]), 1)
    cells = np.append(flow, flow[common]), np.append(link, link[common] ^ 1)
    return csr_array((np.append(load, load[common]), cells), shares.shape)
