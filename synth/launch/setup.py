"""`init`: one call that puts the tuned plans in effect for this process and its children."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from synth.files import StrPath
from synth.targets.serving import is_disabled, is_first_rank
from synth.topology.launchers import Job, job_from_environment

if TYPE_CHECKING:
    from synth.planner.search import Progress
    from synth.topology.model import Cluster


@dataclass(frozen=True)
class Setup:
    """What `init` did. If it did nothing, all but `message` is empty."""

    message: str
    target: str | None = None
    nodes: int | None = None
    ranks: int | None = None
    source: str | None = None  # of the plans: "table", "cache", "solved", "bundle", or "job" for at first use
    path: Path | None = None  # the bundle
    env: Mapping[str, str] = field(default_factory=dict)  # as in effect: the user's values win
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Options:
    """Those of `init`, and the job that `run` is about to start."""

    cluster: Cluster | StrPath = "auto"
    nodes: int | None = None
    fabric: str | None = None
    hosts: str | Iterable[str] | None = None
    target: str | None = None
    collectives: str | Iterable[str] = ()
    dtype: object = "float16"
    effort: str = "normal"
    force: bool = False
    trial: bool = True
    intercept: bool = True
    record: StrPath | None = None
    progress: Progress | None = None
    command: tuple[str, ...] = ()  # none: this process is part of the job
    coming: Job | None = None


def init(
    cluster: Cluster | StrPath = "auto",
    *,
    nodes: int | None = None,
    fabric: str | None = None,
    hosts: str | Iterable[str] | None = None,
    target: str | None = None,
    collectives: str | Iterable[str] = (),
    dtype: object = "float16",
    effort: str = "normal",
    force: bool = False,
    trial: bool = True,
    intercept: bool = True,
    record: StrPath | None = None,
    progress: Progress | None = None,
) -> Setup:
    """Put the plans for a cluster, or those of a bundle, in effect for this process and its children.

    Call it alike in every process, before the first communicator is made. Do not catch its errors in order
    to go on: a process without the plans hangs those that have them. Rank 0 prints one line and any warnings.
    """
    return set_up(Options(**locals()))


def set_up(options: Options) -> Setup:
    job = None if is_disabled() else options.coming or job_from_environment(os.environ)
    if is_disabled():
        setup = Setup("synth: SYNTH_DISABLE is set, so nothing is changed.")
    elif job and job.launcher == "torchrun" and job.world_size == 1 and options.nodes is None:
        setup = Setup("synth: the job has one rank, so nothing is changed.")
    else:
        from synth.launch.effect import Launch  # slow to import

        return Launch(options, job).put_in_effect()
    if is_first_rank():
        print(setup.message, file=sys.stderr, flush=True)
    return setup
