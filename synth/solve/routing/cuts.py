"""Lower bounds from cuts: what must enter a group of ranks, over what its links can carry."""

from __future__ import annotations

import numpy as np
from ortools.graph.python import max_flow

from synth.solve.routing.demand import Demand
from synth.topology.model import Cluster

_MAX_FLOW_WORK = 1 << 21  # ranks times links
_FLOW_UNITS = 1 << 40


def cut_bound_us(cluster: Cluster, traffic: Demand, root: int | None) -> float:
    """For each byte of a share, from the groups of each level. `root` is None if all are origins."""
    if traffic.multicast and root is not None:
        return _narrowest_cut_us(cluster)
    bound_us = 0.0
    for level in cluster.levels:
        inside = np.bincount(level.group)
        outside = cluster.ranks - inside
        if root is not None:
            shares = np.where(np.arange(len(inside)) == level.group[root], outside, inside)
        else:
            shares = np.maximum(inside, outside) if traffic.multicast else inside * outside
        bound_us = max(bound_us, float((shares / (1e3 * level.capacity_gbs)).max()))
    return bound_us


def allreduce_bound_us(cluster: Cluster) -> float:
    """For each byte of the message. It crosses every cut, and 2 (k - 1) times between k groups in all."""
    volumes_us = [
        2 * (len(each.capacity_gbs) - 1) / (1e3 * each.capacity_gbs.sum()) for each in cluster.levels
    ]
    return float(max(_narrowest_cut_us(cluster), *volumes_us))


def _narrowest_cut_us(cluster: Cluster) -> float:
    narrowest_gbs = min(float(level.capacity_gbs.min()) for level in cluster.levels)
    links = cluster.links
    if cluster.ranks * len(links.tail) <= _MAX_FLOW_WORK:
        unit_gbs = cluster.rates_gbs.max() / _FLOW_UNITS
        gpu, nic = cluster.machine.vertex_of_rank, cluster.machine.nic_vertex_of_rank
        capacity = np.ceil(cluster.rates_gbs / unit_gbs).astype(np.int64)
        flow = max_flow.SimpleMaxFlow()
        flow.add_arcs_with_capacity(links.tail, links.head, capacity)
        for tail, head in ((gpu, nic), (nic, gpu)):  # the way to a GPU's own NIC need not be a link
            flow.add_arcs_with_capacity(tail, head, np.full(len(gpu), 64 * _FLOW_UNITS))
        source, *sinks = gpu.tolist()
        for sink in sinks:
            flow.solve(source, sink)
            narrowest_gbs = min(narrowest_gbs, flow.optimal_flow() * unit_gbs)
    return 1 / (1e3 * narrowest_gbs)
