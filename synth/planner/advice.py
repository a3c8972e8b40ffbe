"""Sentences on what users can gain by a setting or by padding, with no plan of ours or with a better one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from synth.costmodel.features import DIRECT_KINDS
from synth.costmodel.stock import stock_curve
from synth.errors import InfeasibleError
from synth.kinds import Kind
from synth.planner.remedies import Remedy, remedies, required
from synth.targets.call import Call
from synth.targets.registry import target_for
from synth.topology.model import Cluster
from synth.units import ELEMENT_BYTES, counted, format_time

if TYPE_CHECKING:
    from synth.planner.result import Plan

_WORTHWHILE = 0.9  # of the time as it is
_PADDING_SHARE = 1 / 16  # the most that is added
_FINEST_SPLIT = 1 << 8  # chunks for each rank


def stock_advice(cluster: Cluster, kind: Kind, size_bytes: int, root: int = 0) -> list[str]:
    """The best remedy that keeps every GPU; then a drain, if it is better still for each GPU that is left."""
    library, root_gpu = cluster.gpu.library, cluster.gpu_of_rank[root]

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
    if kind not in DIRECT_KINDS and (needed := required(cluster)):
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


def plan_advice(
    cluster: Cluster, call: Call, root: int, replan: Callable[[int], Plan] | None, plan: Plan
) -> list[str]:
    """`replan` makes a plan for another size, if a further search is allowed."""
    advice = stock_advice(cluster, Kind(plan.collective), call.size_bytes, root)
    return advice + (_padding_advice(call, plan, replan) if replan else [])


def _padding_advice(call: Call, plan: Plan, replan: Callable[[int], Plan]) -> list[str]:
    """Most runtimes take a plan only if its chunks divide the call."""
    chunks, element_bytes = plan.ranks, ELEMENT_BYTES[call.dtype]
    while 2 * chunks <= min(call.elements * _PADDING_SHARE, plan.ranks * _FINEST_SPLIT):
        chunks *= 2
    unit_bytes = math.lcm(chunks * element_bytes, 16 * plan.ranks)
    padded_bytes = -(-call.size_bytes // unit_bytes) * unit_bytes
    may_gain = plan.bandwidth_bound_us < _WORTHWHILE * plan.time_us
    if padded_bytes == call.size_bytes or not may_gain or target_for(call.target).fits(chunks, call):
        return []
    try:
        padded_us = replan(padded_bytes).time_us
    except InfeasibleError:
        return []
    if padded_us >= _WORTHWHILE * plan.time_us:
        return []
    return [
        f"Few chunk counts divide {counted(call.elements, 'element')}. If you pad the message to "
        f"{padded_bytes} bytes ({padded_bytes // element_bytes} elements), a plan is predicted to take "
        f"{format_time(padded_us)} instead of {format_time(plan.time_us)}."
    ]
