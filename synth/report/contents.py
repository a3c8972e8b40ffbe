"""Gathers what a report shows, and leaves out what would take minutes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from synth.collective import Collective
from synth.costmodel.curve import Curve
from synth.errors import InfeasibleError, InputError, LimitError, SynthError, VerificationError
from synth.files import StrPath
from synth.importers.logs import Log, read_logs
from synth.intervals import Spread
from synth.jobs.loading import Source
from synth.jobs.planning import as_given, plan_jobs
from synth.jobs.result import JobPlan
from synth.kinds import TUNED_KINDS, Kind
from synth.planner import planning
from synth.planner.bounds import Bound
from synth.planner.search import Progress
from synth.report.bandwidth import Chart, Line, plan_line, table_line
from synth.solve.bound import bound
from synth.table import ANY_DTYPE, STOCK, Request, Table, parse_effort, usual_placement
from synth.targets.plan_file import PlanFile
from synth.targets.registry import LINKS_ONLY, REGISTRY, read_plan, target_for, targets
from synth.targets.target import Sends, Target
from synth.topology.model import Cluster
from synth.tuning.tables import Supply
from synth.tuning.workers import Workers
from synth.units import MAX_SIZE_BYTES, format_size, parse_size

DEFAULT_BYTES = 16 << 20
MAX_SWEPT_RANKS = 64  # summed over the sweeps
MAX_VERIFIED_RANKS = 128
MAX_SHOWN_PLANS = 6
STATES = "With its faults", "Healthy"

_PLAN = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[<{]")


@dataclass(frozen=True, eq=False)
class Subject:
    """One plan, and the size at which it is shown."""

    name: str
    kind: Kind
    size_bytes: int
    min_bytes: int
    max_bytes: int
    curve: Curve
    target: Target[Any]
    program: object
    sends: Callable[[], Sends]
    faults: tuple[str, ...] | None  # None if it was not verified
    root: int = 0
    bound_us_per_byte: float | None = None  # known if the plan was made for this report

    @property
    def time_us(self) -> float:
        return float(self.curve.time_us(self.size_bytes))

    @property
    def call(self) -> str:
        return f"{self.kind} of {format_size(self.size_bytes)}"

    def interval_us(self, cluster: Cluster) -> tuple[float, float]:
        spread = Spread.of(cluster.constants, self.target.name, cluster.ranks, cluster.nodes)
        return spread.around(self.time_us, self.size_bytes)


@dataclass(frozen=True, eq=False)
class Contents:
    cluster: Cluster
    jobs: list[JobPlan]
    targets: list[str]  # whose plans are shown, or were tried for a job
    charts: list[Chart]
    subjects: list[Subject]
    warnings: list[str]
    healthy: Contents | None = None  # the same without the cluster's faults, if it has any

    def chart_of(self, kind: Kind) -> Chart | None:
        return next((chart for chart in self.charts if chart.kind is kind), None)


def gather(
    cluster: Cluster,
    files: Sequence[StrPath],
    *,
    jobs: Sequence[Source] = (),
    collective: str | None,
    size: int | str | None,
    target: str | None,
    effort: str,
    progress: Progress,
) -> Contents:
    """With a job, single collectives are shown only if a file, a collective or a size is given too."""
    kind = None if collective is None else Kind.parse(collective)
    size_bytes, effort = None if size is None else parse_size(size), parse_effort(effort)
    if jobs:  # which may set the number of nodes
        cluster = as_given(cluster, jobs, False, target, effort, progress).jobs[0].cluster
    own_target = None if target == "auto" else target
    given, logs = _read_files(cluster, files, kind, own_target, size_bytes, progress)
    kinds = [*(subject.kind for subject in given), *(log.kind for log in logs)]
    if not given and (files or kind or size_bytes or not jobs):
        kinds = [kind, *kinds] if kind else kinds or [Kind.ALLREDUCE, *TUNED_KINDS]

    def contents_of(cluster: Cluster, subjects: list[Subject], logs: list[Log]) -> Contents:
        warnings: list[str] = []
        plans, targets = _jobs(cluster, jobs, target, effort, progress)
        tables: dict[Kind, Table] = {}
        if kinds and not subjects:
            name = target_for(own_target, cluster.gpu.vendor).name
            made = partial(_made, cluster, kinds[0], size_bytes or DEFAULT_BYTES, effort, progress)
            subjects = [_made_or_schedule(made, name, warnings)]
            if REGISTRY[name].runtime:
                supply = Supply(cluster, workers=Workers(progress=progress))
                tables = _tables(supply, kinds, name, effort, warnings)
        progress("Finding bounds", None)
        shown = {*tables, *(each.kind for each in subjects), *(log.kind for log in logs)} - {Kind.ALLTOALLV}
        charted = [each for each in dict.fromkeys(kinds) if each in shown and cluster.ranks > 1]
        charts = [_chart(cluster, each, tables.get(each), subjects, logs) for each in charted]
        targets += [each.target.name for each in subjects] + [t.request.target for t in tables.values()]
        return Contents(cluster, plans, [*dict.fromkeys(targets)], charts, subjects, warnings)

    found = contents_of(cluster, given, logs)
    is_on_links = own_target == LINKS_ONLY or any(each.target.name == LINKS_ONLY for each in given)
    found.warnings.extend(_notes(found, is_on_links))
    if (healthy := cluster.healthy()) is cluster:
        return found
    priced = [replace(each, curve=each.target.price(healthy, each.program)) for each in given]
    return replace(found, healthy=contents_of(healthy, priced, []))


def _notes(found: Contents, is_on_links: bool) -> Iterator[str]:
    if is_on_links:
        yield "A schedule is priced on links alone, which flatters it beside the stock library."
    yield from (f"{each.name} is faulty: {each.faults[0]}" for each in found.subjects if each.faults)
    if len(found.subjects) > MAX_SHOWN_PLANS:
        yield f"The charts have all {len(found.subjects)} plans; the first {MAX_SHOWN_PLANS} have sections."
    if any(each.kind is Kind.ALLTOALLV for each in found.subjects):
        yield "An uneven all-to-all has no bandwidth chart: its plan serves one traffic matrix."
    yield from dict.fromkeys(warning for job in found.jobs for warning in job.warnings)


def _jobs(
    cluster: Cluster, jobs: Sequence[Source], target: str | None, effort: str, progress: Progress
) -> tuple[list[JobPlan], list[str]]:
    """What `synth job` gives, and the targets that it tries."""
    if not jobs:
        return [], []
    given = as_given(cluster, jobs, False, target, effort, progress)
    workshop = given.jobs[0].workshop
    return plan_jobs(given, keep_order=False)[0], [*workshop.targets, *[STOCK] * bool(workshop.tuned_kinds)]


def _read_files(
    cluster: Cluster,
    files: Sequence[StrPath],
    kind: Kind | None,
    target: str | None,
    size_bytes: int | None,
    progress: Progress,
) -> tuple[list[Subject], list[Log]]:
    subjects: list[Subject] = []
    logs: list[Log] = []
    names = Counter(Path(path).name for path in set(files))
    for path in dict.fromkeys(files):
        progress(f"Reading {path}", None)
        if _is_plan(path):
            name = Path(path).name if names[Path(path).name] == 1 else str(path)
            subjects.append(_read(cluster, path, name, target, size_bytes))
        else:
            logs += read_logs(path, cluster.ranks, kind)
    return subjects, logs


def _is_plan(path: StrPath) -> bool:
    """XML, a JSON object, or a target's own format. A log may begin with a launcher's `[1,0]`."""
    file = PlanFile.read(path)
    if _PLAN.match(file.content):
        return True
    with suppress(SynthError):  # a log that quotes a plan
        return any(target.recognize(file) for target in targets())
    return False


def _read(cluster: Cluster, path: StrPath, name: str, asked: str | None, size_bytes: int | None) -> Subject:
    target, program = read_plan(path, asked, vendor=cluster.gpu.vendor)
    try:
        target.require_priceable(program)
        curve = target.price(cluster, program)
    except (InputError, VerificationError) as error:
        raise type(error)(f"{path}: {error}") from error
    facts, faults = target.describe(program), None
    if cluster.ranks <= MAX_VERIFIED_RANKS:
        faults = tuple(str(finding) for finding in target.verify(program, cluster) if not finding.warning)
    ends, sends = (facts.min_bytes, facts.max_bytes), partial(target.sends, cluster, program)
    size_bytes = facts.size_bytes or size_bytes or _size_in(*ends)
    return Subject(name, facts.kind, size_bytes, *ends, curve, target, program, sends, faults, facts.root)


def _size_in(min_bytes: int, max_bytes: int) -> int:
    """The power of two in this range that is nearest to the default size, or else its lower end."""
    powers = [1 << power for power in range(41) if min_bytes <= 1 << power <= max_bytes]
    lowest = min(max(min_bytes, 1), MAX_SIZE_BYTES)
    return min(powers, key=lambda size: abs(size - DEFAULT_BYTES), default=lowest)


def _made(
    cluster: Cluster, kind: Kind, size_bytes: int, effort: str, progress: Progress, target: str
) -> Subject:
    if kind is Kind.ALLTOALLV:
        raise InputError("An alltoallv needs its traffic. Make a plan with `synth plan`, and give that file.")
    made = planning.plan(cluster, kind, size_bytes, target=target, effort=effort, progress=progress)
    found, sizes = made._compiled, (made.size_bytes, made.min_bytes, made.max_bytes)
    drawn = found.target, found.program, partial(target_for(LINKS_ONLY).sends, cluster, found.schedule)
    bound_us_per_byte = made.bandwidth_bound_us / made.size_bytes
    return Subject(made.algorithm, kind, *sizes, found.curve, *drawn, (), 0, bound_us_per_byte)


def _made_or_schedule(made: Callable[[str], Subject], target: str, warnings: list[str]) -> Subject:
    try:
        return made(target)
    except LimitError as error:
        warnings.append(f"No plan fits {target}, so the page has a schedule, priced on links alone. {error}")
        return made(LINKS_ONLY)


def _tables(
    supply: Supply, kinds: Sequence[Kind], target: str, effort: str, warnings: list[str]
) -> dict[Kind, Table]:
    """Those that are shipped or cached. Of the others, a small cluster has time to sweep the first few."""
    tables, unswept, ranks = {}, [], supply.cluster.ranks
    for place, kind in enumerate(each for each in dict.fromkeys(kinds) if each in TUNED_KINDS and ranks > 1):
        may_solve = (place + 1) * ranks <= MAX_SWEPT_RANKS
        request = Request(kind, usual_placement(kind), target, ANY_DTYPE, effort)
        try:
            found = supply.tables([request]) if may_solve else supply.known([request])
        except InfeasibleError as error:
            warnings.append(f"There is no tuned table for {kind}. {error}")
            continue
        if found:
            tables[kind] = found[0][0]
        else:
            unswept.append(kind)
    if unswept:
        warnings.append(
            f"The tuned plans for {', '.join(unswept)} are left out, because a sweep over all sizes is slow. "
            "After synth tune with the same cluster, target and effort, a report has them."
        )
    return tables


def _chart(
    cluster: Cluster, kind: Kind, table: Table | None, subjects: list[Subject], logs: list[Log]
) -> Chart:
    own = [subject for subject in subjects if subject.kind is kind]
    measured = [log for log in logs if log.kind is kind]
    root = own[0].root if own else 0
    known = own[0].bound_us_per_byte if own else None
    us_per_byte = bound(cluster, kind, root) if known is None else known
    lines = [table_line(table)] if table else [_line(each) for each in own]
    least = Bound.of(cluster, Collective(kind, cluster.ranks, root=root), STOCK, "stream", us_per_byte)
    least = least.of_any(cluster, [STOCK, *(line.target for line in lines)])
    return Chart(cluster, kind, least, lines, measured, table.queue_pairs if table else 1, root)


def _line(plan: Subject) -> Line:
    """A faulty plan should run at no size."""
    max_bytes = 0 if plan.faults else plan.max_bytes
    return plan_line(plan.name, plan.target.name, plan.curve, plan.min_bytes, max_bytes)
