"""The section of one plan: its facts, stages, thread blocks and link load."""

from __future__ import annotations

from collections.abc import Iterator

from synth.errors import InputError, LimitError, VerificationError
from synth.report.contents import Contents, Subject
from synth.report.heat_maps import links_picture, stages_picture
from synth.report.markup import Html, figure, table, tag
from synth.report.timeline import MAX_SIMULATED_TRANSFERS, timeline_picture
from synth.report.traffic import PlanTraffic, traffic_of
from synth.topology.model import Cluster
from synth.units import format_interval, format_size, format_time


def plan_section(contents: Contents, subject: Subject, warnings: list[str]) -> Iterator[Html]:
    cluster, time_us = contents.cluster, subject.time_us
    yield table((), _facts(contents, subject))
    try:
        traffic = traffic_of(cluster, subject.sends(), subject.size_bytes)
    except LimitError as error:
        warnings.append(f"{subject.name} has no heat maps. {error}")
        return
    if not traffic.phases:
        yield tag("p", "This plan sends nothing between ranks.")
        return
    yield from _stages(cluster, traffic)
    yield from _timeline(cluster, subject, warnings)
    yield tag("h3", "Link load")
    busiest = int(traffic.link_us.argmax())
    yield figure(
        links_picture(cluster, traffic.link_us / time_us),
        f"The busiest link is {cluster.link_name(busiest)}: its bytes need a predicted "
        f"{format_time(traffic.link_us[busiest])} of the {format_time(time_us)}. A cell shows the busier "
        "direction, and the busiest link if it holds several. A cross is a dead link.",
    )


def _facts(contents: Contents, subject: Subject) -> Iterator[tuple[str, str]]:
    cluster, size_bytes = contents.cluster, subject.size_bytes
    curve, target = subject.curve, subject.target
    is_selected = subject.min_bytes <= size_bytes <= subject.max_bytes
    yield "Call", subject.call + ", outside the plan's range" * (not is_selected)
    yield "Target", target.name
    if summary := target.describe(subject.program).summary:
        yield "Program", summary
    yield "Predicted time", f"{format_time(subject.time_us)}, held back by {curve.bottleneck(size_bytes)}"
    yield "80% interval", format_interval(*subject.interval_us(cluster))
    if chart := contents.chart_of(subject.kind):
        if chart.stock:
            yield f"Predicted for {chart.library}", format_time(float(chart.stock.time_us(size_bytes)))
        bound = chart.bound.of_any(cluster, [target.name])
        yield "Lower bound", format_time(float(bound.time_us(size_bytes)))
    if curve.assumed:
        yield "Assumed constants", ", ".join(curve.assumed)
    if subject.faults is None:
        yield "Verified", "not by this report, at this scale: use synth verify"
    else:
        yield "Verified", f"no, it is faulty: {subject.faults[0]}" if subject.faults else "yes"


def _stages(cluster: Cluster, traffic: PlanTraffic) -> Iterator[Html]:
    per_cell = traffic.ranks_per_cell
    cells = f", summed over {per_cell} by {per_cell} ranks" * (per_cell > 1)
    yield tag("h3", "Stage by stage")
    yield figure(
        stages_picture(traffic, cluster.ranks),
        f"Bytes from sender to receiver{cells}. Stages are no barriers: they overlap in time.",
    )
    rows = (
        (
            phase.stages,
            phase.action,
            phase.peers,
            format_size(phase.sent_bytes),
            f"{format_time(phase.busiest_us)} on {cluster.link_name(phase.busiest_link)}",
        )
        for phase in traffic.phases
    )
    yield table(("Stage", "What", "Most peers", "Most a rank sends", "Busiest link, predicted"), rows)


def _timeline(cluster: Cluster, subject: Subject, warnings: list[str]) -> Iterator[Html]:
    try:
        spans = subject.target.timeline(cluster, subject.program, subject.size_bytes, MAX_SIMULATED_TRANSFERS)
    except (InputError, VerificationError) as error:
        warnings.append(f"{subject.name} has no timeline. {error}")
        return
    caption = f"Rank {spans.rank} ({cluster.rank_name(spans.rank)}), which ends last. "
    if spans.simulated:
        caption += f"Gaps are waits. The simulator predicts {format_time(float(spans.end_us.max()))}."
    else:
        part = f" in the first of {spans.iterations:,} iterations" * (spans.iterations > 1)
        what = f"only when sends are on the wire{part}, by the cost model's formula"
        caption += f"This shows {what}."
        warnings.append(
            f"{subject.name} is not simulated, because it makes over {MAX_SIMULATED_TRANSFERS:,} transfers. "
            f"Its timeline shows {what}."
        )
    yield tag("h3", "Thread blocks")
    yield figure(timeline_picture(spans), caption)
