"""`synth.compare`: what each cluster takes to build, and how long a job or a mix takes on it."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from synth.errors import InputError, SynthError
from synth.files import StrPath
from synth.importers import loading
from synth.jobs.loading import sources_of
from synth.jobs.planning import as_given, plan_jobs
from synth.jobs.result import CallPlan, JobPlan
from synth.kinds import TUNED_KINDS, Kind
from synth.planner.planning import plan
from synth.planner.search import Progress
from synth.targets.registry import LINKS_ONLY
from synth.topology.model import Cluster
from synth.topology.summary import switches_and_ports
from synth.units import parse_size

DEFAULT_SIZES = ("16MB", "1GB")


@dataclass(frozen=True)
class Timing:
    """An entry of the mix, or a call of a job, on one cluster. Times are predicted for one call."""

    collective: str
    size_bytes: int
    calls: float
    algorithm: str
    time_us: float
    bound_us: float
    baseline_us: float | None
    group_size: int
    axis: str | None = None


@dataclass(frozen=True)
class Column:
    name: str
    fabric: str | None
    gpus: int
    nodes: int
    nics: int
    switches: int
    ports: int
    time_us: float  # of the whole mix, or of a step of each job
    baseline_us: float | None  # the same with the stock library
    collectives: tuple[Timing, ...]
    assumptions: tuple[str, ...]
    jobs: tuple[JobPlan, ...]
    library: str  # the stock one: NCCL or RCCL

    def to_dict(self) -> dict[str, Any]:
        """What `synth compare --json` prints for one cluster."""
        return asdict(self)


def compare(
    clusters: Sequence[Cluster | StrPath] | str,
    *,
    nodes: int | None = None,
    fabric: str | Sequence[str] = (),
    ranks: str | None = None,
    mix: str | Sequence[str] = (),
    size: int | str | Sequence[int | str] = (),
    job: StrPath | Iterable[StrPath] = (),
    hosts: Any = None,
    target: str | None = None,
    ideal: bool = False,
    effort: str = "normal",
    progress: Progress = lambda _what, _share: None,
    **description: Any,
) -> list[Column]:
    """One column for each cluster with each fabric. The mix has entries such as `alltoall:16MB:4`.

    The arguments are the options of `synth compare`, and `description` is as for `synth.job`.
    """
    sources = sources_of(job, hosts, **description) if job or description.get("model") else []
    unused = {"mix": mix, "size": size} if sources else {"hosts": hosts, **description}
    if stray := [name.replace("_", "-") for name, value in unused.items() if value]:
        raise InputError(
            f"--{stray[0]} {'has no place beside' if sources else 'needs'} --job or --model. Drop one."
        )
    entries = parse_mix(_several(mix), _several(size) or DEFAULT_SIZES)
    variants = list(itertools.product(_several(clusters), _several(fabric) or [None]))
    built = [loading.cluster(spec, nodes=nodes, fabric=kind, ranks=ranks) for spec, kind in variants]
    if len(built) < 2:
        raise InputError("There is nothing to compare with. Give two clusters, or --fabric twice.")
    uses = Counter(cluster.name for cluster in built)
    columns: list[Column] = []
    for (spec, kind), cluster in zip(variants, built, strict=True):
        name = cluster.name
        if uses[name] > 1:
            name = f"{name if isinstance(spec, Cluster) else spec} {kind or ''}".strip()
        progress(name, len(columns) / len(built))
        if not sources:
            columns.append(
                _column(name, cluster, list(_mixed(name, cluster, entries, target, ideal, effort)), [])
            )
            continue
        try:
            given = as_given(cluster, sources, ideal, target, effort, progress)
            plans = plan_jobs(given, keep_order=False)[0]
        except SynthError as error:
            raise type(error)(f"On {name}: {error}") from error
        timings = [_timing(call) for each in plans for call in each.calls]
        columns.append(_column(name, given.jobs[0].cluster, timings, plans))
    return columns


def _several(given: Any) -> list[Any]:
    if isinstance(given, Sequence) and not isinstance(given, str):
        return list(given)
    return [given] if given else []


def _timing(call: CallPlan) -> Timing:
    figures = call.algorithm, call.time_us, call.bound_us, call.baseline_us
    return Timing(call.collective, call.size_bytes, call.count, *figures, call.group_size, call.axis)


def _mixed(
    name: str,
    cluster: Cluster,
    entries: list[tuple[Kind, int, int]],
    target: str | None,
    ideal: bool,
    effort: str,
) -> Iterator[Timing]:
    for kind, size_bytes, calls in entries:
        try:
            best = plan(
                cluster.ideal() if ideal else cluster,
                kind,
                size_bytes,
                target=target or LINKS_ONLY,
                effort=effort,
            )
        except SynthError as error:
            raise type(error)(f"{kind} on {name}: {error}") from error
        figures = best.algorithm, best.time_us, best.bound_us, best.baseline_us
        yield Timing(kind.value, best.size_bytes, calls, *figures, cluster.ranks)


def parse_mix(mix: Sequence[str], sizes: Sequence[int | str]) -> list[tuple[Kind, int, int]]:
    """The collective, size and number of calls of each entry. One without a size stands for all `sizes`."""
    entries: list[tuple[Kind, int, int]] = []
    for entry in ",".join(mix or TUNED_KINDS).split(","):
        match = re.fullmatch(r"([^:]+)(?::([^:]+)(?::([1-9][0-9]{0,8}))?)?", entry.strip())
        if not match:
            raise InputError(f"Cannot read {entry[:80]!r} in the mix. Write COLLECTIVE[:SIZE[:CALLS]].")
        if (kind := Kind.parse(match[1])) is Kind.ALLTOALLV:
            raise InputError("An uneven all-to-all needs a matrix. Put alltoall in the mix instead.")
        entries += [
            (kind, parse_size(size), int(match[3] or 1)) for size in ([match[2]] if match[2] else sizes)
        ]
    return entries


def _column(name: str, cluster: Cluster, timings: list[Timing], plans: list[JobPlan]) -> Column:
    fabric = cluster.fabric.kind if cluster.machine.network else None
    parts = [(1.0, p.time_us, p.baseline_us) for p in plans] or [
        (t.calls, t.time_us, t.baseline_us) for t in timings
    ]
    time_us = sum(count * own_us for count, own_us, _ in parts)
    stock_us = [count * own_us for count, _, own_us in parts if own_us is not None]
    counts = cluster.ranks, cluster.nodes, cluster.nics, *switches_and_ports(cluster)
    notes = [
        warning.removeprefix("Assumed: ") for each in plans for warning in each.warnings
    ] or cluster.assumptions
    baseline_us = sum(stock_us) if len(stock_us) == len(parts) else None
    details = tuple(timings), tuple(notes), tuple(plans)
    return Column(name, fabric, *counts, time_us, baseline_us, *details, cluster.gpu.library)
