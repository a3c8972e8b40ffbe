"""What `synth.job` returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from synth.intervals import Spread
from synth.jobs.arrangement import Arrangement
from synth.jobs.hosts import host_names
from synth.jobs.joint import Fabric
from synth.jobs.model import Call
from synth.jobs.options import LEAST_GAIN, Option, Price
from synth.jobs.sharing import ALONE, Load
from synth.table import STOCK

PLAN, TUNER_ROW, SETTING, HOST_ORDER = "plan", "tuner row", "setting", "host order"


@dataclass(frozen=True)
class CallPlan:
    """Times are those of one call in its slowest group, while the other groups and jobs run too."""

    collective: str
    group_size: int
    groups: int
    axis: str | None
    size_bytes: int
    dtype: str
    count: float
    """In one step."""
    algorithm: str
    """The plan's, or `nccl`."""
    target: str | None
    nccl_algorithm: str | None
    protocol: str | None
    means: tuple[str, ...]
    """By which it gains: `plan`, `tuner row`, `setting` or `host order`."""
    time_us: float
    time_low_us: float
    time_high_us: float
    baseline_us: float | None
    """The stock library's time, or None where it cannot run."""
    bound_us: float
    """A launch, and the unavoidable hops or bytes, for each call."""
    bandwidth_bound_us: float
    """The bytes alone."""
    alone_us: float
    """If the group had its links to itself."""
    measured_us: float | None
    """The median in a trace."""
    bottleneck: str

    @property
    def gains_by(self) -> str:
        """The `means` in words, with the plan or the tuner row."""
        details = {
            PLAN: f"{self.algorithm}, {self.target}",
            TUNER_ROW: f"{self.nccl_algorithm}, {self.protocol}",
        }
        return ", ".join(f"{each} ({details[each]})" if each in details else each for each in self.means)


@dataclass(frozen=True)
class JobPlan:
    """Times are predicted, and those of one step's communication."""

    name: str
    ranks: int
    layout: str | None
    hosts: tuple[str, ...]
    """In rank order."""
    library: str
    """The stock library: NCCL or RCCL."""
    time_us: float
    time_low_us: float
    time_high_us: float
    """With `time_low_us`, the interval for an unseen site, if all calls err alike."""
    baseline_us: float | None
    """With the stock library as it comes, on the hosts as they were given."""
    bound_us: float
    """A launch, and the unavoidable hops or bytes, for each call."""
    bandwidth_bound_us: float
    """The bytes alone."""
    alone_us: float
    """If no other job used the fabric."""
    separate_us: float
    """If each job were planned as if alone, and they then shared the fabric."""
    overlap: float | None
    """The share of the communication that a trace shows behind compute."""
    calls: tuple[CallPlan, ...]
    advice: tuple[str, ...]
    variables: Mapping[str, Mapping[str, str]]
    """Those of its setting, by host; `*` is every host."""
    warnings: tuple[str, ...]
    path: str | None = None
    """Of its bundle."""

    @property
    def speedup(self) -> float | None:
        """Over the stock library, to two decimals and at least 1; None where that cannot run."""
        if self.baseline_us is None:
            return None
        return max(round(self.baseline_us / self.time_us, 2), 1.0) if self.time_us else 1.0

    @property
    def dearest_calls(self) -> list[CallPlan]:
        """All calls, by the time that they take of a step with the stock library."""
        return sorted(self.calls, key=lambda call: -call.count * (call.baseline_us or call.time_us))

    def to_dict(self) -> dict[str, Any]:
        """What `synth job --json` prints."""
        return asdict(self)


def job_plan(number: int, given: Fabric, separate: Fabric, final: Fabric) -> JobPlan:
    """Still without its advice."""
    start, end, load = given.jobs[number], final.jobs[number], final.loads[number]
    job, baselines = end.job, start.prices(given.loads[number])
    columns = job.calls, end.options or [Option()] * len(job.calls), end.prices(load), baselines
    calls = tuple(_call_plan(end, *row) for row in zip(*columns, _stock_means(start, end, load), strict=True))
    time_us = float(final.times_us[number])
    low_us, usual_us, high_us = (
        job.step_us([getattr(call, key) for call in calls])
        for key in ("time_low_us", "time_us", "time_high_us")
    )
    return JobPlan(
        name=job.name,
        ranks=job.ranks,
        layout=str(job.layout or "") or None,
        hosts=host_names(end.cluster, end.ranks),
        library=end.cluster.gpu.library,
        time_us=time_us,
        time_low_us=usual_us and time_us * low_us / usual_us,
        time_high_us=usual_us and time_us * high_us / usual_us,
        baseline_us=float(given.times_us[number]) if all(baselines) else None,
        bound_us=job.step_us([call.bound_us for call in calls]),
        bandwidth_bound_us=job.step_us([call.bandwidth_bound_us for call in calls]),
        alone_us=end.step_us(ALONE),
        separate_us=float(separate.times_us[number]),
        overlap=job.overlap,
        calls=calls,
        advice=(),
        variables=end.setting.variables if end.setting else {},
        warnings=tuple(f"Assumed: {note}" for note in (*end.cluster.assumptions, *job.assumptions)),
    )


def _stock_means(start: Arrangement, end: Arrangement, load: Load) -> list[list[str]]:
    """For each call: which changes, made in turn, let the stock library itself gain."""
    stages = start, replace(end, setting=None, options=None), replace(end, options=None)
    times_us = np.array(
        [[price.time_us if price else math.inf for price in each.prices(load)] for each in stages]
    )
    gains = (times_us[1:] * LEAST_GAIN < times_us[:-1]).T
    return [
        [means for means, helps in zip((HOST_ORDER, SETTING), own, strict=True) if helps] for own in gains
    ]


def _call_plan(
    end: Arrangement,
    call: Call,
    option: Option,
    price: Price | None,
    baseline: Price | None,
    means: list[str],
) -> CallPlan:
    assert price
    made, (kind, size_bytes) = price.plan, call.priced_as
    is_shared = price.time_us > price.alone_us * LEAST_GAIN
    nodes = len(np.unique(end.cluster.node_of_rank[end.ranks[call.groups[0]]]))
    spread = Spread.of(end.cluster.constants, made.target if made else STOCK, call.group_size, nodes)
    low_us, high_us = spread.around(price.time_us, size_bytes)
    bound = end.siblings(call).bound(kind)
    bound_us = float(bound.time_us(size_bytes))
    return CallPlan(
        collective=str(call.collective),
        group_size=call.group_size,
        groups=len(call.groups),
        axis=call.axis,
        size_bytes=call.size_bytes,
        dtype=call.dtype,
        count=call.count,
        algorithm=made.algorithm if made else STOCK,
        target=made.target if made else None,
        nccl_algorithm=price.pair and price.pair[0],
        protocol=price.pair[1].value if price.pair else made.protocol if made else None,
        means=(*[PLAN] * bool(made), *[TUNER_ROW] * bool(option.pair), *means),
        time_us=price.time_us,
        time_low_us=low_us,
        time_high_us=high_us,
        baseline_us=baseline.time_us if baseline else None,
        bound_us=min(bound_us, price.time_us),  # a switch that sums beats what the groups share
        bandwidth_bound_us=min(bound.us_per_byte * size_bytes, price.time_us),
        alone_us=price.alone_us,
        measured_us=None if call.measured_us is None else float(np.nanmax(call.measured_us)),
        bottleneck=price.bottleneck + ", shared" * is_shared,
    )
