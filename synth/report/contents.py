"""Gathers what a report shows, and leaves out what would take minutes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from synth.costmodel.curve import Curve
from synth.errors import InfeasibleError, InputError, LimitError, SynthError, VerificationError
from synth.files import StrPath
from synth.importers.logs import Log, read_logs
from synth.kinds import TUNED_KINDS, Kind
from synth.planner import planning
from synth.planner.search import Progress
from synth.report.bandwidth import Chart, plan_line, table_line
from synth.solve.bound import bound
from synth.table import ANY_DTYPE, Request, Table, parse_effort, usual_placement
from synth.targets.plan_file import PlanFile
from synth.targets.registry import LINKS_ONLY, REGISTRY, read_plan, target_for, targets
from synth.targets.target import Sends, Target
from synth.topology.model import Cluster
from synth.tuning.tables import Supply
from synth.tuning.workers import Workers
from synth.units import MAX_SIZE_BYTES, parse_size

DEFAULT_BYTES = 16 << 20
MAX_SWEPT_RANKS = 64  # summed over the sweeps
MAX_VERIFIED_RANKS = 128
MAX_SHOWN_PLANS = 6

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


@dataclass(frozen=True, eq=False)
class Contents:
    cluster: Cluster
    charts: list[Chart]
    subjects: list[Subject]
    warnings: list[str]


def gather(
    cluster: Cluster,
    files: Sequence[StrPath],
    *,
    collective: str | None,
    size: int | str | None,
    target: str | None,
    effort: str,
    progress: Progress,
) -> Contents:
    kind = None if collective is None else Kind.parse(collective)
    size_bytes, effort = None if size is None else parse_size(size), parse_effort(effort)
    logs: list[Log] = []
    subjects: list[Subject] = []
    names = Counter(Path(path).name for path in set(files))
    for path in dict.fromkeys(files):
        progress(f"Reading {path}", None)
        if _is_plan(path):
            name = Path(path).name if names[Path(path).name] == 1 else str(path)
            subjects.append(_read(cluster, path, name, target, size_bytes))
        else:
            logs += read_logs(path, cluster.ranks, kind)
    warnings: list[str] = []
    if target == LINKS_ONLY or any(each.target.name == LINKS_ONLY for each in subjects):
        warnings.append("A schedule is priced on links alone, which flatters it beside the stock library.")
    tables: dict[Kind, Table] = {}
    kinds = [*(subject.kind for subject in subjects), *(log.kind for log in logs)]
    if not subjects:
        target = target_for(target, cluster.gpu.vendor).name
        first = kind or next(iter(kinds), Kind.ALLREDUCE)
        made = partial(_made, cluster, first, size_bytes or DEFAULT_BYTES, effort, progress)
        try:
            subjects.append(made(target))
        except LimitError as error:
            subjects.append(made(LINKS_ONLY))
            warnings.append(
                f"No {first} plan fits {target}, so the page has a schedule, priced on links alone. {error}"
            )
        wanted = [first, *(kinds if kind or kinds else TUNED_KINDS)]
        if REGISTRY[target].runtime:
            tables = _tables(
                Supply(cluster, workers=Workers(progress=progress)), wanted, target, effort, warnings
            )
        kinds = [first, *kinds, *tables]
    warnings += [f"{each.name} is faulty: {each.faults[0]}" for each in subjects if each.faults]
    if len(subjects) > MAX_SHOWN_PLANS:
        warnings.append(
            f"The charts have all {len(subjects)} plans; the first {MAX_SHOWN_PLANS} have sections."
        )
    if Kind.ALLTOALLV in kinds:
        warnings.append("An uneven all-to-all has no bandwidth chart: its plan serves one traffic matrix.")
    progress("Finding bounds", None)
    charted = [each for each in dict.fromkeys(kinds) if each is not Kind.ALLTOALLV and cluster.ranks > 1]
    charts = [_chart(cluster, each, tables.get(each), subjects, logs) for each in charted]
    return Contents(cluster, charts, subjects[:MAX_SHOWN_PLANS], warnings)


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
    bound_us_per_byte = bound(cluster, kind, root) if known is None else known
    if table:
        return Chart(cluster, kind, bound_us_per_byte, [table_line(table)], measured, table.queue_pairs)
    lines = [plan_line(each.name, each.curve, each.min_bytes, each.max_bytes) for each in own]
    return Chart(cluster, kind, bound_us_per_byte, lines, measured, root=root)
