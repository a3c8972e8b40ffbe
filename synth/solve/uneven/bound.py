"""How quick an uneven all-to-all could be at best. The fast path never asks."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Floats, Ints
from synth.solve.linear import Linear
from synth.topology.model import Cluster

MAX_LP_VARIABLES = 40_000


def bound_us(cluster: Cluster, matrix_bytes: Ints) -> float:
    """The optimum of a multicommodity flow over all links; past the LP's limit, the tightest level's cut."""
    sent_bytes = matrix_bytes * (1.0 - np.eye(cluster.ranks))
    cut_us = 0.0
    for level in cluster.levels:
        crossing = sent_bytes * (level.group[:, None] != level.group)
        for axis in (0, 1):
            group_bytes = np.bincount(level.group, crossing.sum(axis=axis))
            cut_us = max(cut_us, float((group_bytes / np.maximum(1e3 * level.capacity_gbs, 1e-9)).max()))
    if not cut_us or cluster.ranks * len(cluster.rates_gbs) > MAX_LP_VARIABLES:
        return cut_us
    return cut_us * max(1, _flow_time(cluster, sent_bytes / (1e3 * cut_us)))


def _flow_time(cluster: Cluster, demand: Floats) -> float:
    """One commodity for each origin. The demands are in a rate of 1 GB/s times the unit of time."""
    live = np.flatnonzero(cluster.rates_gbs > 0)
    rank, vertex = _attachments(cluster)
    tail = np.concatenate([cluster.links.tail[live] + cluster.ranks, rank, vertex + cluster.ranks])
    head = np.concatenate([cluster.links.head[live] + cluster.ranks, vertex + cluster.ranks, rank])
    origins = np.flatnonzero(demand.any(axis=1))
    gain = np.zeros((len(origins), tail.max() + 1))
    gain[:, : cluster.ranks] = demand[origins]

    linear = Linear()
    time, flow = linear.variables(np.inf), linear.variables(np.full((len(origins), len(tail)), np.inf))
    gain[np.arange(len(origins)), origins] = -np.inf
    balance = linear.rows(gain.shape, low=gain)
    linear.add(balance[:, head], flow)
    linear.add(balance[:, tail], flow, -1)
    links = linear.rows(live.shape, high=0)
    linear.add(links, flow[:, : len(live)])
    linear.add(links, time, -cluster.rates_gbs[live])
    return linear.minimum(time)


def _attachments(cluster: Cluster) -> tuple[Ints, Ints]:
    """The vertices at which each rank's paths start: its GPU, and the NICs that it reaches without a link."""
    src, dst = np.divmod(np.arange(cluster.ranks**2), cluster.ranks)
    links, ends = np.arange(len(cluster.rates_gbs)), (cluster.links.tail, cluster.links.head)
    incidence = csr_array((np.repeat([1.0, -1.0], len(links)), (np.tile(links, 2), np.concatenate(ends))))
    pair, vertex = (cluster.paths(src, dst).shares @ incidence > 1e-6).nonzero()
    rank, vertex = np.unique([src[pair], vertex], axis=1)
    return rank, vertex
