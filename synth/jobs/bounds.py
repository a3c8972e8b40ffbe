"""The bound of sibling groups: what they must all send into each part of the cluster, over its capacity."""

from __future__ import annotations

import numpy as np

from synth.arrays import Ints, group_rows
from synth.kinds import Kind
from synth.topology.model import Cluster


def shared_bound_us(cluster: Cluster, kind: Kind, groups: Ints) -> float:
    """For each byte of the message. It holds whichever GPUs relay."""
    members, row, bound_us = groups.shape[1], np.arange(len(groups)).repeat(groups.shape[1]), 0.0
    for level in cluster.levels:
        part = level.group[groups.ravel()]
        first, cell = group_rows(row, part)
        inside = np.bincount(cell) / members
        has_root = first % members == 0
        if kind in (Kind.ALLGATHER, Kind.REDUCESCATTER):
            volume = 1 - inside
        elif kind is Kind.ALLTOALL:
            volume = inside * (1 - inside) * members
        elif kind in (Kind.GATHER, Kind.SCATTER):
            volume = np.where(has_root, 0, inside)
        else:
            volume = 1.0 * ((inside < 1) if kind is Kind.ALLREDUCE else ~has_root)
        loads = np.bincount(part[first], volume, len(level.capacity_gbs))
        bound_us = max(bound_us, float((loads / level.capacity_gbs).max()))
        if kind is Kind.ALLREDUCE and loads.any():  # a sum crosses between k parts 2 (k - 1) times in all
            bound_us = max(bound_us, 2 * (len(first) - len(groups)) / level.capacity_gbs[loads > 0].sum())
    return bound_us / 1e3
