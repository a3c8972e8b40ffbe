"""Clusters side by side: what each takes to build, and how long a mix of collectives takes on it."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from synth.errors import InputError, SynthError
from synth.importers import loading
from synth.kinds import TUNED_KINDS, Kind
from synth.planner.planning import plan
from synth.planner.search import Progress
from synth.topology.model import Cluster
from synth.topology.summary import switches_and_ports
from synth.units import parse_size

DEFAULT_SIZES = ("16MB", "1GB")


@dataclass(frozen=True)
class Timing:
    """One entry of the mix on one cluster. Times are predicted, and those of one call."""

    collective: str
    size_bytes: int
    calls: int
    algorithm: str
    time_us: float
    bound_us: float
    baseline_us: float | None


@dataclass(frozen=True)
class Column:
    name: str
    fabric: str | None
    gpus: int
    nodes: int
    nics: int
    switches: int
    ports: int
    time_us: float  # of the whole mix
    collectives: tuple[Timing, ...]
    assumptions: tuple[str, ...]


def compare(
    specs: Sequence[str],
    *,
    nodes: int | None = None,
    fabrics: Sequence[str] = (),
    ranks: str | None = None,
    mix: Sequence[str] = (),
    sizes: Sequence[str] = (),
    target: str = "schedule",
    ideal: bool = False,
    effort: str = "normal",
    progress: Progress = lambda _what, _share: None,
) -> list[Column]:
    """One column for each cluster with each fabric. The mix has entries such as `alltoall:16MB:4`."""
    entries = parse_mix(mix, sizes or DEFAULT_SIZES)
    kinds: Sequence[str | None] = fabrics
    variants = list(itertools.product(specs, kinds or [None]))
    clusters = [loading.cluster(spec, nodes=nodes, fabric=fabric, ranks=ranks) for spec, fabric in variants]
    if len(clusters) < 2:
        raise InputError("There is nothing to compare with. Give two clusters, or --fabric twice.")
    uses = Counter(cluster.name for cluster in clusters)
    columns: list[Column] = []
    for (spec, fabric), cluster in zip(variants, clusters, strict=True):
        name = cluster.name if uses[cluster.name] == 1 else f"{spec} {fabric or ''}".strip()
        timings: list[Timing] = []
        for kind, size_bytes, calls in entries:
            progress(f"{kind} on {name}", (len(columns) + len(timings) / len(entries)) / len(clusters))
            try:
                best = plan(cluster, kind, size_bytes, target=target, ideal=ideal, effort=effort)
            except SynthError as error:
                raise type(error)(f"{kind} on {name}: {error}") from error
            figures = best.algorithm, best.time_us, best.bound_us, best.baseline_us
            timings.append(Timing(kind.value, best.size_bytes, calls, *figures))
        columns.append(_column(name, cluster, timings))
    return columns


def parse_mix(mix: Sequence[str], sizes: Sequence[str]) -> list[tuple[Kind, int, int]]:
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


def _column(name: str, cluster: Cluster, timings: list[Timing]) -> Column:
    fabric = cluster.fabric.kind if cluster.machine.network else None
    time_us = sum(timing.calls * timing.time_us for timing in timings)
    counts = cluster.ranks, cluster.nodes, cluster.nics, *switches_and_ports(cluster)
    return Column(name, fabric, *counts, time_us, tuple(timings), cluster.assumptions)
