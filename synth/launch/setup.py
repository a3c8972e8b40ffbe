"""`init`: one call that puts the tuned plans in effect for this process and its children."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from synth.errors import InputError
from synth.files import StrPath
from synth.table import parse_effort, tuned_kinds
from synth.targets.registry import runtime_for
from synth.targets.runtime import Runtime
from synth.topology.launchers import Job, job_from_environment
from synth.units import parse_dtype

if TYPE_CHECKING:
    from synth.launch.provision import Provision
    from synth.planner.search import Progress
    from synth.topology.model import Cluster

_set_by_init: dict[str, str] = {}
"""So that a second call can tell its predecessor's variables from the user's."""


@dataclass(frozen=True)
class Setup:
    """What `init` did. If it did nothing, all but `message` is empty."""

    message: str
    target: str | None = None
    nodes: int | None = None
    ranks: int | None = None
    source: str | None = None  # of the tables: "table", "cache" or "solved"
    path: Path | None = None  # the bundle in the cache
    env: Mapping[str, str] = field(default_factory=dict)  # as in effect: the user's values win
    warnings: tuple[str, ...] = ()


def init(
    cluster: Cluster | StrPath = "auto",
    *,
    nodes: int | None = None,
    fabric: str | None = None,
    target: str | None = None,
    collectives: str | Iterable[str] = (),
    dtype: object = "float16",
    effort: str = "normal",
    progress: Progress | None = None,
) -> Setup:
    """Put the tuned plans in the cache and set the variables that lead the target's runtime to them.

    Call it alike in every process, before the first communicator is made. Do not catch its errors in order
    to go on: a process without the plans hangs those that have them. Rank 0 prints one line and any warnings.
    """
    return set_up(None, cluster, nodes, fabric, target, dtype, effort, progress, collectives)


def set_up(
    coming: Job | None,
    cluster: Cluster | StrPath,
    nodes: int | None,
    fabric: str | None,
    target: str | None,
    dtype: object,
    effort: str,
    progress: Progress | None,
    collectives: str | Iterable[str] = (),
) -> Setup:
    """`init` for a job that has yet to start; without one, for the job that this process belongs to."""
    if _is_disabled():
        return _announced(Setup("synth: SYNTH_DISABLE is set, so nothing is changed."))
    job = coming or job_from_environment(os.environ)
    if job and job.launcher == "torchrun" and job.world_size == 1 and nodes is None:
        return _announced(Setup("synth: the job has one rank, so nothing is changed."))

    from synth.importers.topology.checking import machine_warnings
    from synth.launch.provision import provide
    from synth.launch.scale import job_cluster, require_counted_nodes, scale_warnings
    from synth.tuning.tables import Supply
    from synth.tuning.workers import Workers

    model = job_cluster(cluster, nodes, fabric, job)
    if nodes is None and coming is None and model is not cluster:
        require_counted_nodes(model, os.environ)
    runtime = runtime_for(target, model.gpu.vendor)
    if runtime.refusal:
        raise InputError(runtime.refusal)
    kinds = runtime.kinds or tuned_kinds(collectives)
    requests = runtime.requests(kinds, parse_dtype(dtype), parse_effort(effort))
    provision = provide(Supply(model, workers=Workers(progress=progress)), requests)
    wanted = provision.env
    message = _message(model, runtime, provision, kept=_export(wanted))
    env = {name: os.environ[name] for name in wanted}
    here = machine_warnings(model, os.environ)
    for warning in () if _is_first_rank() else here:  # each node speaks of its own wiring
        print(f"Warning: {warning}", file=sys.stderr, flush=True)
    warnings = *model.warnings, *here, *scale_warnings(model, job), *_runtime_warnings(runtime, provision)
    return _announced(
        Setup(
            message, runtime.name, model.nodes, model.ranks, provision.source, provision.folder, env, warnings
        )
    )


def _is_first_rank() -> bool:
    try:
        job = job_from_environment(os.environ)
    except InputError:  # SYNTH_DISABLE must work whatever else is set
        return True
    return not (job and job.rank)


def _is_disabled() -> bool:
    return os.environ.get("SYNTH_DISABLE", "").strip().lower() not in ("", "0", "false", "no")


def _export(wanted: Mapping[str, str]) -> list[str]:
    """Set the variables. Returns those that the user has set to something else, which stay."""
    for name, value in _set_by_init.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    _set_by_init.clear()
    _set_by_init.update({name: value for name, value in wanted.items() if name not in os.environ})
    os.environ.update(_set_by_init)
    return [name for name, value in wanted.items() if os.environ[name] != value]


def _message(cluster: Cluster, runtime: Runtime, provision: Provision, kept: Sequence[str]) -> str:
    plans = f"{len(provision.plans) or 'no'} {runtime.name} plan{'s' * (len(provision.plans) != 1)}"
    what = runtime.reads or plans
    where = f"{cluster.name}, {cluster.nodes} node{'s' * (cluster.nodes > 1)}, {cluster.ranks} ranks"
    overruled = any(not name.startswith("NCCL_IB_") for name in kept)
    state = f"ready in {provision.folder}" if overruled or not runtime.proof else "in effect"
    parts = [f"synth: {what} {state} for {where} (source: {provision.source})"]
    if kept:
        parts.append(f"your {', '.join(kept)} kept{', which takes precedence' * overruled}")
    if not runtime.reads and not provision.plans:
        parts.append("the stock library runs at every size")
    elif runtime.proof:
        parts.append(runtime.proof)
    return " ".join("; ".join(parts).splitlines()) + "."


def _runtime_warnings(runtime: Runtime, provision: Provision) -> list[str]:
    warnings = [*provision.warnings, *(runtime.problems(os.environ) if _is_first_rank() else [])]
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    if has_group and not runtime.plans_itself:
        warnings.append("A process group exists already, and may miss the plans. Call synth.init before it.")
    return warnings


def _announced(setup: Setup) -> Setup:
    if _is_first_rank():
        lines = [setup.message, *(f"Warning: {warning}" for warning in setup.warnings)]
        print("\n".join(lines), file=sys.stderr, flush=True)
    return setup
