"""The page: its sections, their words and their tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from synth.files import StrPath, require_writable, write_text
from synth.jobs.loading import Source
from synth.planner.search import Progress
from synth.report.bandwidth import Chart, bandwidth_picture, measured_points
from synth.report.contents import MAX_SHOWN_PLANS, STATES, Contents, gather
from synth.report.jobs import job_section
from synth.report.markup import Html, document, figure, table, tag
from synth.report.plans import plan_section
from synth.report.verdict import headline, verdict_section
from synth.report.wiring import network_picture, node_picture
from synth.topology.model import Cluster
from synth.topology.summary import summarize
from synth.units import counted, format_size
from synth.version import __version__


@dataclass(frozen=True)
class Report:
    """What `synth report --json` prints."""

    path: str
    verdict: str
    targets: list[str]
    jobs: list[str]
    collectives: list[str]  # those with a chart
    plans: list[str]  # those that are drawn
    measured_points: int
    warnings: list[str]


def write_report(
    cluster: Cluster,
    files: Sequence[StrPath],
    path: StrPath,
    *,
    jobs: Sequence[Source] = (),
    collective: str | None = None,
    size: int | str | None = None,
    target: str | None = None,
    effort: str = "normal",
    progress: Progress = lambda _what, _share: None,
) -> Report:
    """Write the page, whole or not at all. The arguments are those of `synth report`."""
    require_writable(path)
    contents = gather(
        cluster,
        files,
        jobs=jobs,
        collective=collective,
        size=size,
        target=target,
        effort=effort,
        progress=progress,
    )
    warnings, subjects = list(contents.warnings), contents.subjects[:MAX_SHOWN_PLANS]
    progress("Drawing", None)
    healthy = contents.healthy
    sections = [
        (f"Job: {job.name}", list(job_section(job, healthy.jobs[number] if healthy else None)))
        for number, job in enumerate(contents.jobs)
    ]
    if contents.charts:
        pairs = ((chart, healthy.chart_of(chart.kind) if healthy else None) for chart in contents.charts)
        sections.append(("Bandwidth", [part for pair in pairs for part in _bandwidth(*pair)]))
    sections.append(("Cluster", list(_cluster(contents.cluster))))
    for subject in subjects:
        progress(f"Drawing {subject.name}", None)
        sections.append((f"Plan: {subject.name}", list(plan_section(contents, subject, warnings))))
    points = sum(len(measured_points(log)[0]) for chart in contents.charts for log in chart.logs)
    write_text(path, _page(contents, sections, points, warnings))
    return Report(
        path=str(path),
        verdict=headline(contents),
        targets=contents.targets,
        jobs=[job.name for job in contents.jobs],
        collectives=[chart.kind.value for chart in contents.charts],
        plans=[subject.name for subject in subjects],
        measured_points=points,
        warnings=warnings,
    )


def _page(
    contents: Contents, sections: list[tuple[str, list[Html]]], points: int, warnings: list[str]
) -> str:
    is_measured = points or any(call.measured_us for job in contents.jobs for call in job.calls)
    measured = "What is labelled Measured comes from runs." if is_measured else "Nothing here is measured."
    targets = f"Target{'s' * (len(contents.targets) > 1)}: {', '.join(contents.targets) or 'none'}. "
    return document(
        f"{contents.cluster.name}: synth report",
        tag("h1", contents.cluster.name),
        tag("header", *verdict_section(contents)),
        tag("p", f"{targets}Times, bandwidths and loads are predicted by synth's cost model. {measured}"),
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
    sentence = f"{counted(cluster.ranks, facts['gpu'].upper() + ' GPU')} in {counted(cluster.nodes, 'node')}."
    if facts["fabric"]:
        sentence += " The fabric is {fabric}, over {network}, with {routing} routing.".format(**facts)
    for level in (level for level in facts["levels"] if level["name"] == "domain"):
        sentence += f" The nodes form {counted(level['groups'], 'scale-up domain')}."
    yield tag("p", sentence)
    yield figure(node_picture(cluster), "A wider line is a faster link.")
    if cluster.machine.network:
        yield figure(network_picture(cluster), "Switches that share their load evenly are drawn as one.")
    links = ((r["kind"], f"{r['count']:,}", f"{r['rate_gbs']:g}", r["example"]) for r in facts["links"])
    yield table(("Links", "Count", "Data-sheet GB/s each way", "Such as"), links)
    yield table(("Fault", "Rate left"), ((name, f"{share:.0%}") for name, share in facts["faults"].items()))
    yield table(("Assumed",), ([assumption] for assumption in facts["assumptions"]))


def _bandwidth(chart: Chart, healthy: Chart | None) -> Iterator[Html]:
    caption = (
        "A plan's line is bold where it runs, and dotted lines are crossovers. A band holds 80% of "
        "measurements at a site that the model has not seen. The bound counts a launch, and the unavoidable "
        "hops or bytes."
    )
    if not chart.stock:
        caption += f" {chart.library} cannot run this collective here."
    if dropped := sum(log.dropped for log in chart.logs):
        caption += f" Left out: {counted(dropped, 'timing')} that failed the test's check."
    yield tag("h3", chart.kind)
    charts, titles = ([chart, healthy], STATES) if healthy else ([chart], ())
    yield figure(bandwidth_picture(charts, titles, one_scale=True), caption)
    rows = (
        (
            format_size(each.min_bytes),
            format_size(each.end_bytes),
            each.name,
            f"up to {each.speedup:.2f}x" if each.speedup else "",
        )
        for each in (chart.stretches if chart.lines else ())
    )
    yield table(("From", "To", "Predicted quickest", f"Speed-up over {chart.library}"), rows)
