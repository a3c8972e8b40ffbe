"""Sentences on what users can gain by a setting or by padding, with no plan of ours or with a better one."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from synth.costmodel.stock import stock_curve
from synth.errors import InfeasibleError
from synth.kinds import Kind
from synth.planner.remedies import Remedy, remedies, required
from synth.topology.model import Cluster
from synth.units import format_time

_WORTHWHILE = 0.9  # of the time as it is
_PADDING_SHARE = 1 / 16  # the most that is added
_FINEST_SPLIT = 1 << 10  # chunks for each rank: no plan gains by more


def stock_advice(cluster: Cluster, kind: Kind, size_bytes: int, root: int = 0) -> list[str]:
    """The best remedy that keeps every GPU; then a drain, if it is better still for each GPU that is left."""
    library = "RCCL" if cluster.gpu.vendor == "amd" else "NCCL"
    root_gpu = cluster.gpu_of_rank[root]

    def time_us(changed: Cluster) -> float:
        new_root = np.flatnonzero(changed.gpu_of_rank == root_gpu) if kind.rooted else np.zeros(1)
        curve = stock_curve(changed, kind, root=int(new_root[0])) if len(new_root) else None
        return float(curve.time_us(size_bytes)) if curve else math.inf

    def sentence(remedy: Remedy) -> str:
        instead = f"instead of {format_time(now_us)}" if now_us < math.inf else "where now it cannot run"
        taken = f"{library} is predicted to take {format_time(times_us[remedy])} {instead}"
        return f"If you {remedy.action}, {taken}."

    def cost(remedy: Remedy) -> float:
        return round(times_us[remedy] * cluster.ranks / remedy.cluster.ranks, 6)

    advice = []
    if needed := required(cluster):
        advice.append(
            f"{library} would pair NICs on rails that are not joined, and fail. "
            f"Its predicted time assumes that you {needed.action}."
        )
    times_us = {remedy: time_us(remedy.cluster) for remedy in remedies(cluster)}
    least_us = now_us = time_us(cluster) if times_us else math.inf
    feels_faults = times_us and time_us(cluster.healthy()) < _WORTHWHILE * now_us
    for drains in (False, True) if feels_faults else (False,):  # fewer nodes are quicker even without any
        options = [remedy for remedy in times_us if (remedy.cluster.ranks < cluster.ranks) == drains]
        if options and cost(best := min(options, key=cost)) < _WORTHWHILE * least_us:
            advice.append(sentence(best))
            least_us = cost(best)
    return advice


def padding_advice(
    ranks: int, size_bytes: int, element_bytes: int, time_us: float, replan_us: Callable[[int], float]
) -> list[str]:
    """A plan's chunks must divide the call. `replan_us` plans for another size, and gives the time."""
    elements, multiple = size_bytes // element_bytes, ranks
    while 2 * multiple <= min(elements * _PADDING_SHARE, ranks * _FINEST_SPLIT):
        multiple *= 2
    padded_bytes = -(-size_bytes // (unit := math.lcm(multiple * element_bytes, 16 * ranks))) * unit
    if padded_bytes == size_bytes:
        return []
    try:
        padded_us = replan_us(padded_bytes)
    except InfeasibleError:
        return []
    if padded_us >= _WORTHWHILE * time_us:
        return []
    return [
        f"Few chunk counts divide {elements} elements. If you pad the message to {padded_bytes} bytes "
        f"({padded_bytes // element_bytes} elements), a plan is predicted to take {format_time(padded_us)} "
        f"instead of {format_time(time_us)}."
    ]
