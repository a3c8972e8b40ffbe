"""The page: its sections, their words and their tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from synth.errors import InputError, VerificationError
from synth.files import StrPath, require_writable, write_text
from synth.planner.search import Progress
from synth.report.bandwidth import Chart, bandwidth_picture, measured_points
from synth.report.contents import Contents, Subject, gather
from synth.report.heat_maps import links_picture, stages_picture
from synth.report.markup import Html, document, figure, table, tag
from synth.report.timeline import MAX_SIMULATED_TRANSFERS, timeline_picture
from synth.report.traffic import Traffic, traffic_of
from synth.report.wiring import network_picture, node_picture
from synth.topology.model import Cluster
from synth.topology.summary import summarize
from synth.units import format_size, format_time
from synth.version import __version__


@dataclass(frozen=True)
class Report:
    """What `synth report --json` prints."""

    path: str
    collectives: list[str]  # those with a chart
    plans: list[str]  # those that are drawn
    measured_points: int
    warnings: list[str]


def write_report(
    cluster: Cluster,
    files: Sequence[StrPath],
    path: StrPath,
    *,
    collective: str | None = None,
    size: int | str | None = None,
    target: str | None = None,
    effort: str = "normal",
    progress: Progress = lambda _what, _share: None,
) -> Report:
    """Write the page, whole or not at all. The arguments are those of `synth report`."""
    require_writable(path)
    contents = gather(
        cluster, files, collective=collective, size=size, target=target, effort=effort, progress=progress
    )
    warnings = list(contents.warnings)
    progress("Drawing the cluster", None)
    sections = [("Cluster", list(_cluster(cluster)))]
    if contents.charts:
        sections.append(("Bandwidth", [part for chart in contents.charts for part in _bandwidth(chart)]))
    for subject in contents.subjects:
        progress(f"Drawing {subject.name}", None)
        sections.append((f"Plan: {subject.name}", list(_plan(contents, subject, warnings))))
    points = sum(len(measured_points(log)[0]) for chart in contents.charts for log in chart.logs)
    write_text(path, _page(cluster, sections, points, warnings))
    kinds, plans = [chart.kind.value for chart in contents.charts], [each.name for each in contents.subjects]
    return Report(str(path), kinds, plans, points, warnings)


def _page(cluster: Cluster, sections: list[tuple[str, list[Html]]], points: int, warnings: list[str]) -> str:
    measured = "Only the marks labelled Measured come from runs." if points else "Nothing here is measured."
    return document(
        f"{cluster.name}: synth report",
        tag("h1", cluster.name),
        tag("p", f"Times, bandwidths and loads on this page are predicted by synth's cost model. {measured}"),
        tag("nav", *(tag("a", title, href=f"#part{index}") for index, (title, _) in enumerate(sections))),
        *[tag("aside", *(tag("p", note) for note in warnings))] * bool(warnings),
        *(
            tag("section", tag("h2", title), *parts, id=f"part{index}")
            for index, (title, parts) in enumerate(sections)
        ),
        tag("footer", f"Made by synth {__version__}."),
    )


def _cluster(cluster: Cluster) -> Iterator[Html]:
    facts = summarize(cluster)
    sentence = f"{_count(cluster.ranks, facts['gpu'].upper() + ' GPU')} in {_count(cluster.nodes, 'node')}."
    if facts["fabric"]:
        sentence += " The fabric is {fabric}, over {network}, with {routing} routing.".format(**facts)
    for level in (level for level in facts["levels"] if level["name"] == "domain"):
        sentence += f" The nodes form {_count(level['groups'], 'scale-up domain')}."
    yield tag("p", sentence)
    yield figure(node_picture(cluster), "A wider line is a faster link.")
    if cluster.machine.network:
        yield figure(network_picture(cluster), "Switches that share their load evenly are drawn as one.")
    links = ((r["kind"], f"{r['count']:,}", f"{r['rate_gbs']:g}", r["example"]) for r in facts["links"])
    yield table(("Links", "Count", "Data-sheet GB/s each way", "Such as"), links)
    yield table(("Fault", "Rate left"), ((name, f"{share:.0%}") for name, share in facts["faults"].items()))
    yield table(("Assumed",), ([assumption] for assumption in facts["assumptions"]))


def _bandwidth(chart: Chart) -> Iterator[Html]:
    caption = (
        "A plan's line is bold where it runs, and dotted lines are crossovers. The bound holds for "
        "point-to-point plans: a library that sums or copies in the switch can pass it."
    )
    if not chart.stock:
        caption += f" {chart.library} cannot run this collective here."
    if dropped := sum(log.dropped for log in chart.logs):
        caption += f" Left out: {_count(dropped, 'timing')} that failed the test's check."
    yield tag("h3", chart.kind)
    yield figure(bandwidth_picture([chart]), caption)
    rows = (
        (
            format_size(each.min_bytes),
            format_size(each.end_bytes),
            each.name,
            f"up to {each.speedup:.2f}\u00d7" if each.speedup else "",
        )
        for each in (chart.stretches if chart.lines else ())
    )
    yield table(("From", "To", "Predicted quickest", f"Speed-up over {chart.library}"), rows)


def _plan(contents: Contents, subject: Subject, warnings: list[str]) -> Iterator[Html]:
    cluster, size_bytes = contents.cluster, subject.size_bytes
    time_us, traffic = (
        float(subject.curve.time_us(size_bytes)),
        traffic_of(cluster, subject.sends(), size_bytes),
    )
    yield table((), _facts(contents, subject, time_us))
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


def _facts(contents: Contents, subject: Subject, time_us: float) -> Iterator[tuple[str, str]]:
    size_bytes, curve = subject.size_bytes, subject.curve
    is_selected = subject.min_bytes <= size_bytes <= subject.max_bytes
    yield (
        "Call",
        f"{subject.kind} of {format_size(size_bytes)}" + ", outside the plan's range" * (not is_selected),
    )
    if summary := subject.target.describe(subject.program).summary:
        yield "Program", summary
    yield "Predicted time", f"{format_time(time_us)}, held back by {curve.bottleneck(size_bytes)}"
    for chart in (chart for chart in contents.charts if chart.kind is subject.kind):
        if chart.stock:
            yield f"Predicted for {chart.library}", format_time(float(chart.stock.time_us(size_bytes)))
        yield "Bound", format_time(chart.bound_us_per_byte * size_bytes)
    if curve.assumed:
        yield "Assumed constants", ", ".join(curve.assumed)
    if subject.faults is None:
        yield "Verified", "not by this report, at this scale: use synth verify"
    else:
        yield "Verified", f"no, it is faulty: {subject.faults[0]}" if subject.faults else "yes"


def _stages(cluster: Cluster, traffic: Traffic) -> Iterator[Html]:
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


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
