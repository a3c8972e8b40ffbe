"""Real timings, as corrections to a table's predicted times."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from synth.arrays import Floats, Ints
from synth.errors import InputError
from synth.files import StrPath, read_text
from synth.importers.logs import Log, read_logs
from synth.kinds import Kind
from synth.table import Table
from synth.targets.registry import runtime_for

TUNED_MARK = "# synth: this run has the bundle in effect"

_TUNED = re.compile(rf"{TUNED_MARK}|Using MSCCL (Algo )?files from .*/plans/?$", re.MULTILINE)
_REACH = 2**0.5  # a timing says nothing about sizes more than this factor outside those measured

Ratios = tuple[tuple[int, float], ...]
"""Sizes in ascending order, each with its measured time over its predicted time."""


@dataclass(frozen=True)
class Run:
    """One nccl-tests log, and whether a bundle was in effect in it."""

    log: Log
    tuned: bool


@dataclass(frozen=True)
class Correction:
    stock: Ratios = ()
    tuned: Ratios = ()  # applies to every candidate: one that was never run may not replace a slow one


def read_runs(paths: Iterable[StrPath], ranks: int, kinds: Sequence[Kind]) -> list[Run]:
    runs = []
    for path in paths:
        logs = [
            log for log in read_logs(path, ranks, kinds[0] if len(kinds) == 1 else None) if log.kind in kinds
        ]
        if not logs:
            raise InputError(f"{path} measures none of {', '.join(kinds)}. Leave this log out.")
        if any(log.algorithm or log.protocol for log in logs):
            raise InputError(
                f"{path} was measured with NCCL_ALGO or NCCL_PROTO set, so it does not show what a plan has "
                "to beat. Measure without them, or give it to `synth calibrate`."
            )
        tuned = bool(_TUNED.search(read_text(path)))
        runs += [Run(log, tuned) for log in logs]
    return runs


def of_other_gpus(runs: Iterable[Run], gpu: str) -> list[str]:
    """A warning for each log that lists another model."""
    others = {run.log.path: run.log.gpu for run in runs if run.log.gpu not in (None, gpu)}
    return [
        f"{path} ran on {other} GPUs, but the cluster has {gpu}. Give logs of this cluster."
        for path, other in others.items()
    ]


def correction_of(predicted: Table, runs: Iterable[Run]) -> Correction:
    """A tuned run timed the table's plans where it has any, and the stock library elsewhere."""
    request, runtime = predicted.request, runtime_for(predicted.request.target)
    stock: dict[int, list[float]] = defaultdict(list)
    tuned: dict[int, list[float]] = defaultdict(list)
    for run in runs:
        if run.log.kind is not request.collective:
            continue
        rows = [row for row in run.log.rows if row.size_bytes and row.time_us > 0]
        own = [row for row in rows if row.in_place == request.in_place]
        for row in own or ([] if run.tuned else rows):  # the stock library is as fast in both placements
            time_us, baseline_us = predicted.row_at(row.size_bytes).times_us(row.size_bytes)
            if (
                run.tuned
                and time_us
                and time_us != baseline_us
                and runtime.selects(predicted, row.size_bytes)
            ):
                tuned[row.size_bytes].append(row.time_us / time_us)
            elif baseline_us:
                stock[row.size_bytes].append(row.time_us / baseline_us)
    return Correction(_medians(stock), _medians(tuned))


def factors(ratios: Ratios, sizes: Ints) -> Floats:
    """What to multiply the predictions at these sizes by."""
    if not ratios:
        return np.ones(sizes.shape)
    measured, ratio = np.array(ratios).T
    between = np.interp(np.log(sizes), np.log(measured), ratio)
    return np.where((measured[0] / _REACH <= sizes) & (sizes <= measured[-1] * _REACH), between, 1.0)


def _medians(ratios: dict[int, list[float]]) -> Ratios:
    return tuple((size_bytes, statistics.median(ratios[size_bytes])) for size_bytes in sorted(ratios))
