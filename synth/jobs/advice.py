"""Sentences on how a job gets its gain, and on what its traces show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from synth.intervals import TOO_CLOSE, is_too_close
from synth.jobs.arrangement import Arrangement
from synth.jobs.hosts import host_names
from synth.jobs.layout import ranks_text
from synth.jobs.options import LEAST_GAIN
from synth.jobs.result import PLAN, TUNER_ROW, CallPlan, JobPlan
from synth.jobs.settings import required_action
from synth.topology.hostlists import compress_hosts
from synth.units import format_size, format_time

_FAR_SLOWER = 2.0
_LEAST_DELAY_US = 50.0  # of one call, below which a trace's time says little
_NAMED = 3


def with_advice(plan: JobPlan, start: Arrangement, end: Arrangement) -> JobPlan:
    """`start` is the job as it was given, and `end` as it is planned."""
    advice = *_remedies(plan, start, end), *_findings(plan, end), *_slow_groups(start, plan.calls)
    return replace(plan, advice=tuple(dict.fromkeys(advice)))


def _remedies(plan: JobPlan, start: Arrangement, end: Arrangement) -> Iterator[str]:
    if not np.array_equal(start.ranks, end.ranks):
        yield (
            f"Run on these hosts, in this order: {','.join(compress_hosts(plan.hosts))}. "
            "`synth place --job` writes the host file."
        )
    if end.setting:
        yield f"The stock library gains if you {end.setting.action}."
    elif action := required_action(end.cluster, end.ranks):
        yield f"The stock library would pair NICs on rails that are not joined, and fail. You must {action}."
    if used := [f"{means}s" for means in (PLAN, TUNER_ROW) if any(means in c.means for c in plan.calls)]:
        yield f"For the {' and '.join(used)}, write a bundle with `synth job -o DIR`, and `synth run DIR`."
    if plan.baseline_us is None:
        yield "The stock library cannot run all of this job's calls here. The plans relay."
    elif plan.baseline_us <= plan.time_us:
        yield "There is nothing to gain: keep the stock library as it is."
    elif plan.baseline_us <= plan.time_us * LEAST_GAIN:
        yield f"There is next to nothing to gain: {1 - plan.time_us / plan.baseline_us:.1%} of the time."
    elif is_too_close(plan.time_us, plan.time_high_us, plan.baseline_us):
        yield f"The gain is {TOO_CLOSE}."


def _findings(plan: JobPlan, end: Arrangement) -> Iterator[str]:
    if plan.time_us > plan.alone_us * LEAST_GAIN:
        choose = " Without their `hosts`, synth would try to keep the jobs apart." * bool(end.job.hosts)
        yield f"Other jobs make it take {plan.time_us / plan.alone_us:.2f}x as long as alone.{choose}"
    lenders = {a: b for call in end.job.calls for a, b in end.siblings(call).borrowing[1].items()}
    names = [
        f"{end.cluster.rank_name(a)} that of {end.cluster.rank_name(b)}" for a, b in sorted(lenders.items())
    ]
    if names:
        yield f"A GPU whose own NIC cannot reach its group borrows one: {_some(names)}."
    if plan.overlap is None:
        yield "Overlap with compute is not counted, so a step may gain less than its communication does."
    else:
        yield (
            f"The trace shows overlap with compute for {plan.overlap:.0%} of the communication. The times "
            f"count all of it; at that share, a step waits {format_time(plan.time_us * (1 - plan.overlap))}."
        )


def _slow_groups(start: Arrangement, calls: Sequence[CallPlan]) -> Iterator[str]:
    """Groups whose quickest calls in a trace, which have least waiting in them, far exceed the prediction."""
    sums: dict[tuple[int, ...], np.ndarray[Any, Any]] = {}
    largest: dict[tuple[int, ...], CallPlan] = {}
    for call, priced in sorted(zip(start.job.calls, calls, strict=True), key=lambda pair: pair[0].size_bytes):
        if call.quickest_us is not None and priced.baseline_us:
            for row in np.flatnonzero(~np.isnan(call.quickest_us)):
                group = tuple(call.groups[row].tolist())
                figures = call.count * np.array([call.quickest_us[row], priced.baseline_us, 1])
                sums[group], largest[group] = sums.get(group, 0) + figures, priced
    slow = {
        group: seen_us / predicted_us
        for group, (seen_us, predicted_us, count) in sums.items()
        if seen_us > max(_FAR_SLOWER * predicted_us, predicted_us + count * _LEAST_DELAY_US)
    }
    for group in sorted(slow, key=lambda group: -slow[group])[:_NAMED]:
        hosts = ",".join(compress_hosts(host_names(start.cluster, start.ranks[list(group)])))
        ranks = _some(ranks_text(np.array(group)).split(","), 8)
        example = f"{largest[group].collective} of {format_size(largest[group].size_bytes)}"
        yield (
            f"The group of ranks {ranks} on {hosts} is far slower than its links allow: "
            f"its calls, such as {example}, took {slow[group]:.1f}x the prediction at best. "
            "Look for a late rank, or test its links with `synth probe`."
        )
    if len(slow) > _NAMED:
        yield f"In all, {len(slow)} of the {len(sums)} groups that the traces time are that slow."


def _some(names: Sequence[str], most: int = _NAMED) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
