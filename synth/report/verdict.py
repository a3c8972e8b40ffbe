"""What the page opens with: what there is to gain, how sure that is, and what the faults cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, runs
from synth.intervals import LEAST_SPEEDUP, TOO_CLOSE, is_too_close
from synth.jobs.result import JobPlan
from synth.planner.advice import stock_advice
from synth.report.bandwidth import SIZES, Chart
from synth.report.contents import MAX_SHOWN_PLANS, STATES, Contents
from synth.report.drawing import printable
from synth.report.markup import Html, table, tag
from synth.targets.registry import LINKS_ONLY
from synth.units import format_interval, format_size, format_time


@dataclass(frozen=True)
class _Gain:
    """Of the plans in one chart that a runtime can load, over the stock library."""

    chart: Chart
    speedup: float  # the most
    size_bytes: int  # where it is
    quicker: Bools  # at each of `SIZES`
    surely_quicker: Bools  # even at the slow end of the interval

    @staticmethod
    def of(chart: Chart) -> _Gain | None:
        lines = [line for line in chart.lines if line.target != LINKS_ONLY]
        if not lines or not chart.stock:
            return None
        times_us = [
            np.where(line.selected, [line.time_us, chart.interval_us(line.target, line.time_us)[1]], np.inf)
            for line in lines
        ]
        usual, least = chart.stock_us / np.min(times_us, axis=0)
        return _Gain(chart, float(usual.max()), int(SIZES[usual.argmax()]), usual >= LEAST_SPEEDUP, least > 1)


def headline(contents: Contents) -> str:
    """The verdict in a sentence or two."""
    faulty = [each.name for each in contents.subjects if each.faults]
    sentences = [f"{name} is faulty: do not run it." for name in faulty[:1]]
    if contents.jobs:
        sentences += map(_of_job, contents.jobs)
    elif len(faulty) < len(contents.subjects):
        sentences.append(_of_plans(contents))
    return printable(" ".join(sentences))


def verdict_section(contents: Contents) -> Iterator[Html]:
    yield tag("p", tag("strong", headline(contents)))
    library = contents.cluster.gpu.library
    if contents.jobs or contents.healthy:
        titles = "Predicted", *["Cluster"] * bool(contents.healthy), library, "synth", "80% interval"
        yield table((*titles, "Lower bound"), _time_rows(contents))
    header = "Collective", f"Quicker than {library} at", "Most", "Even at the slow end of the 80% interval"
    yield table(header, map(_gain_row, _gains(contents)))
    yield from (tag("p", sentence) for sentence in _advice(contents))


def _gains(contents: Contents) -> list[_Gain]:
    return [gain for chart in contents.charts if (gain := _Gain.of(chart))]


def _of_job(job: JobPlan) -> str:
    step = f"a step of {job.name} is predicted to communicate for {format_time(job.time_us)}"
    if job.speedup is None:
        return f"With synth, {step}. {job.library} alone cannot run it here."
    if job.speedup == 1:
        return f"There is nothing to gain: {step}, as with {job.library} alone."
    doubt = f" That is {TOO_CLOSE}." * is_too_close(job.time_us, job.time_high_us, job.baseline_us)
    return f"With synth, {step}: {job.speedup:.2f}x as fast as with {job.library} alone.{doubt}"


def _of_plans(contents: Contents) -> str:
    library, gains = contents.cluster.gpu.library, _gains(contents)
    if stuck := [chart.kind for chart in contents.charts if not chart.stock and chart.lines]:
        return f"{library} cannot run {', '.join(stuck)} on this cluster, so it takes a plan."
    if not gains:
        first = next(each for each in contents.subjects if not each.faults)
        if contents.cluster.ranks == 1:
            return "There is nothing to gain: one GPU has nothing to send."
        how = " on links alone, with no runtime, so no gain is claimed" * (first.target.name == LINKS_ONLY)
        return f"{first.name} is predicted to take {format_time(first.time_us)}{how}."
    best = max(gains, key=lambda gain: gain.speedup)
    if not best.quicker.any():
        return f"No plan on this page is predicted to be quicker than {library}."
    where = f"{best.chart.kind} of {format_size(best.size_bytes)}"
    is_sure = any(gain.surely_quicker.any() for gain in gains)
    doubt = "" if is_sure else f" That is {TOO_CLOSE}."
    return f"Plans are predicted to be up to {best.speedup:.2f}x as fast as {library}, for {where}.{doubt}"


def _gain_row(gain: _Gain) -> tuple[str, ...]:
    if not gain.quicker.any():
        return gain.chart.kind, "no size", "-", "-"
    most = f"{gain.speedup:.2f}x at {format_size(gain.size_bytes)}"
    return gain.chart.kind, _sizes(gain.quicker), most, _sizes(gain.surely_quicker) or TOO_CLOSE


def _sizes(chosen: Bools) -> str:
    """Such as `1 KiB to 2 MiB, 64 MiB`. Of more than three stretches, only the outer ends."""
    ends = [(span.start, span.stop - 1) for span in runs(chosen.astype(int)) if chosen[span.start]]
    spans = ends if len(ends) <= 3 else [(ends[0][0], ends[-1][1])]
    texts = (" to ".join(dict.fromkeys(format_size(SIZES[end]) for end in span)) for span in spans)
    return "parts of " * (spans != ends) + ", ".join(texts)


def _time_rows(contents: Contents) -> Iterator[tuple[str, ...]]:
    """Each job's step and each plan's call, with the healthy cluster's right below."""
    if not contents.healthy:
        yield from _times(contents)
        return
    for (what, *own), (_, *healthy) in zip(_times(contents), _times(contents.healthy), strict=True):
        yield what, STATES[0], *own
        yield "", STATES[1], *healthy


def _times(contents: Contents) -> Iterator[tuple[str, ...]]:
    for job in contents.jobs:
        ends = job.time_low_us, job.time_high_us
        yield f"A step of {job.name}", *_cells(job.baseline_us, job.time_us, ends, job.bound_us)
    for plan in contents.subjects[:MAX_SHOWN_PLANS]:
        if (chart := contents.chart_of(plan.kind)) and not plan.faults:
            stock_us = float(chart.stock.time_us(plan.size_bytes)) if chart.stock else None
            ends, bound_us = plan.interval_us(contents.cluster), float(chart.bound.time_us(plan.size_bytes))
            yield plan.call, *_cells(stock_us, plan.time_us, ends, bound_us)


def _cells(stock_us: float | None, time_us: float, ends: tuple[float, float], bound_us: float) -> list[str]:
    stock = "cannot run" if stock_us is None else format_time(stock_us)
    return [stock, format_time(time_us), format_interval(*ends), format_time(bound_us)]


def _advice(contents: Contents) -> Iterator[str]:
    """What a setting gains for the first plan's call. A job has its own advice."""
    for plan in contents.subjects[:1]:
        if contents.chart_of(plan.kind):
            for sentence in stock_advice(contents.cluster, plan.kind, plan.size_bytes, plan.root):
                yield f"For {plan.call}: {sentence}"
