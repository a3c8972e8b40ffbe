"""Lower bounds from cuts: what must enter a group of ranks, over what its links can carry."""

from __future__ import annotations

import numpy as np

from synth.solve.linear import least_flow
from synth.solve.routing.demand import Demand
from synth.topology.model import Cluster

_MAX_FLOW_WORK = 1 << 21  # ranks times links
_FLOW_UNITS = 1 << 40


def cut_bound_us(cluster: Cluster, demand: Demand, root: int | None) -> float:
    """For each byte of a share, from the groups of each level. `root` is None if all are origins."""
    if demand.multicast and root is not None:
        return _narrowest_cut_us(cluster)
    bound_us = 0.0
    for level in cluster.levels:
        inside = np.bincount(level.group)
        outside = cluster.ranks - inside
        if root is not None:
            shares = np.where(np.arange(len(inside)) == level.group[root], outside, inside)
        else:
            shares = np.maximum(inside, outside) if demand.multicast else inside * outside
        bound_us = max(bound_us, float((shares / (1e3 * level.capacity_gbs)).max()))
    return bound_us


def allreduce_bound_us(cluster: Cluster, in_switch: bool = False) -> float:
    """For each byte of the message. It crosses every cut, and 2 (k - 1) times between k groups in all.

    With sums and broadcasts `in_switch`, the second holds only between domains.
    """
    volumes_us = [
        2 * (len(each.capacity_gbs) - 1) / (1e3 * each.capacity_gbs.sum())
        for each in cluster.levels[in_switch:]
    ]
    return float(max([_narrowest_cut_us(cluster), *volumes_us]))


def _narrowest_cut_us(cluster: Cluster) -> float:
    narrowest_gbs = min(float(level.capacity_gbs.min()) for level in cluster.levels)
    links = cluster.links
    if cluster.ranks * len(links.tail) <= _MAX_FLOW_WORK:
        unit_gbs = cluster.rates_gbs.max() / _FLOW_UNITS
        gpu, nic = cluster.machine.vertex_of_rank, cluster.machine.nic_vertex_of_rank
        capacity = np.ceil(cluster.rates_gbs / unit_gbs).astype(np.int64)
        own = np.full(2 * len(gpu), 64 * _FLOW_UNITS)  # the way to a GPU's own NIC need not be a link
        arcs = (np.concatenate(each) for each in ([links.tail, gpu, nic], [links.head, nic, gpu]))
        flow = least_flow(next(arcs), next(arcs), np.append(capacity, own), int(gpu[0]), gpu[1:].tolist())
        narrowest_gbs = min(narrowest_gbs, flow * unit_gbs)
    return 1 / (1e3 * narrowest_gbs)
