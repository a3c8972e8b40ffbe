"""Checks a plan of any format, and that it suits a cluster."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from synth.errors import InputError
from synth.files import StrPath
from synth.targets.call import Finding, LoaderError
from synth.targets.registry import read_plan
from synth.units import parse_size

if TYPE_CHECKING:
    from synth.planner.result import Plan
    from synth.topology.model import Cluster


@dataclass(frozen=True)
class Verdict:
    """What is wrong with a plan. It is true if the plan is sound, which warnings do not change."""

    file: str | None  # None for a `Plan`
    faults: tuple[str, ...]
    warnings: tuple[str, ...]
    channels: int | None = None  # that the communicator needs; None unless the plan is XML that loads

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok


def verify(
    plan: StrPath | Plan,
    *,
    target: str | None = None,
    cluster: Cluster | StrPath | None = None,
    size: int | str | None = None,
    max_channels: int | None = None,
) -> Verdict:
    """Check a plan file or a `Plan` for hangs, races and wrong results.

    Checks the plan's declared size range, or only `size`. With a `cluster`, also checks the number of
    ranks, that all thread blocks fit a GPU at once, that connected ranks can talk, and that the protocol is
    safe there. `max_channels` is the job's NCCL_MAX_NCHANNELS. A faulty plan gives a verdict; a file that is
    no plan at all raises `InputError`.
    """
    size_bytes = None if size is None else parse_size(size)
    if max_channels is not None and not (isinstance(max_channels, int) and max_channels > 0):
        raise InputError(f"Cannot allow {max_channels!r} channels. Give a whole number from 1.")
    if cluster is not None:
        from synth.importers import loading  # slow to import, and seldom needed

        cluster = loading.cluster(cluster)
    check = partial(_verdict, cluster=cluster, size_bytes=size_bytes, max_channels=max_channels)
    if isinstance(plan, str | os.PathLike):
        return replace(check(plan, target, same_bits=False), file=str(plan))
    if not hasattr(plan, "write"):
        raise InputError(f"Cannot verify a {type(plan).__name__}. Give a path, or the result of synth.plan.")
    with tempfile.TemporaryDirectory() as folder:  # what counts is what the runtime would read
        plan.write(Path(folder, "plan"))
        return check(Path(folder, "plan"), target or plan.target, same_bits=True)


def _verdict(
    path: StrPath,
    name: str | None,
    cluster: Cluster | None,
    size_bytes: int | None,
    max_channels: int | None,
    same_bits: bool,
) -> Verdict:
    try:
        target, program = read_plan(path, name, vendor=cluster.gpu.vendor if cluster else "nvidia")
    except LoaderError as error:
        return Verdict(None, (str(error.finding),), ())
    findings = target.verify(program, cluster, size_bytes, same_bits)
    channels = target.channels(program)
    if channels and max_channels and channels > max_channels:
        remedy = "Raise NCCL_MAX_NCHANNELS, or plan with `max_channels` in a sketch."
        findings.append(
            Finding("limit", f"{channels} channels, but only {max_channels} are allowed. {remedy}")
        )
    faults, warnings = (tuple(str(f) for f in findings if f.warning == warning) for warning in (False, True))
    return Verdict(None, faults, warnings, channels)
