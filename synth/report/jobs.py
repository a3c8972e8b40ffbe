"""The section of one job: where the time of a step's communication goes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from synth.jobs.result import CallPlan, JobPlan
from synth.report.contents import STATES
from synth.report.drawing import BLUE, INK, ORANGE, WIDTH_INCHES, label, picture
from synth.report.markup import Html, figure, table, tag
from synth.units import counted, format_size, format_time

_MAX_DRAWN_CALLS = 10


def job_section(job: JobPlan, healthy: JobPlan | None) -> Iterator[Html]:
    layout = f" ({job.layout})" if job.layout else ""
    yield tag("p", f"{counted(job.ranks, 'rank')}{layout} on {counted(len(job.hosts), 'host')}.")
    yield tag("ul", *(tag("li", sentence) for sentence in job.advice))
    if not job.calls:
        return
    views = {STATES[0]: job, STATES[1]: healthy} if healthy else {"": job}
    drawn = [job.calls.index(call) for call in job.dearest_calls[:_MAX_DRAWN_CALLS]]
    which = f"The {len(drawn)} dearest calls" if len(drawn) < len(job.calls) else "Each call"
    yield figure(
        _calls_picture(views, drawn),
        f"{which}, times its count in a step. A whisker holds 80% of measurements at a site that the model "
        "has not seen.",
    )
    is_traced = any(call.measured_us for call in job.calls)
    header = "Call", "Count", *["Measured"] * is_traced, job.library, "synth", "Gains by", "Held back by"
    yield table(header, (_row(call, is_traced) for call in job.dearest_calls))


def _name(call: CallPlan) -> str:
    groups = f"{call.axis or 'groups of'} {call.group_size}"
    return f"{call.collective} of {format_size(call.size_bytes)}, {groups}"


def _row(call: CallPlan, is_traced: bool) -> list[str]:
    times_us = *[call.measured_us] * is_traced, call.baseline_us, call.time_us
    times = ("-" if each is None else format_time(each) for each in times_us)
    return [_name(call), f"{round(call.count, 2):,}", *times, call.gains_by or "-", call.bottleneck]


@picture
def _calls_picture(views: dict[str, JobPlan], drawn: Sequence[int]) -> Figure:
    drawing = Figure((WIDTH_INCHES, 1.2 + 0.45 * len(drawn)))
    panels = drawing.subplots(1, len(views), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, job) in zip(panels, views.items(), strict=True):
        calls, row = [job.calls[place] for place in drawn], np.arange(len(drawn))
        keys = "baseline_us", "time_us", "time_low_us", "time_high_us", "bound_us"
        times_us = np.array([[getattr(call, key) for call in calls] for key in keys], float)
        stock, ours, low, high, bound = times_us * [call.count / 1e3 for call in calls]
        axes.barh(row - 0.19, stock, 0.36, color=ORANGE, label=job.library)
        axes.barh(row + 0.19, ours, 0.36, color=BLUE, label="synth")
        axes.errorbar(ours, row + 0.19, xerr=[ours - low, high - ours], fmt="none", c=INK, lw=1, capsize=3)
        axes.plot(bound, row + 0.19, "D", color="white", mec=INK, markersize=4, label="lower bound")
        axes.set_yticks(row, [label(_name(call), 44) for call in calls], size=8)
        axes.set(title=title, xlabel="Predicted time in one step (ms)", ylim=(len(drawn) - 0.5, -0.5))
        axes.grid(axis="x")
    drawing.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    return drawing
