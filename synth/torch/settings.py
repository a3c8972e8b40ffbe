"""Which cluster and plans are in effect in this process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache

import msgspec

from synth.errors import InputError
from synth.files import StrPath
from synth.importers import loading
from synth.kinds import Kind
from synth.planner.result import Plan
from synth.schedule import Schedule
from synth.schedule.checker import check_schedule
from synth.schedule.stored import encode_schedule, read_schedule
from synth.topology.model import Cluster
from synth.torch.agreement import digest
from synth.version import __version__

MAX_SLICES = 1024


class _Variable(msgspec.Struct):
    """`SYNTH_TORCH`, as `synth.init` and `synth run` set it."""

    spec: str
    nodes: int | None = None
    fabric: str | None = None
    effort: str = "normal"


@dataclass(frozen=True, eq=False)
class Settings:
    cluster: Cluster | None = None
    plans: Mapping[tuple[Kind, int], Schedule] = field(default_factory=dict)  # by collective and ranks
    force: bool = False
    slices: int | None = None
    effort: str = "normal"

    @cached_property
    def summary(self) -> str:
        """Equal on two ranks only if they would make the same choices."""
        cluster = self.cluster and self.cluster.digest()[:15]
        plans = (
            digest(*(encode_schedule(self.plans[key]) for key in sorted(self.plans))) if self.plans else None
        )
        return (
            f"synth {__version__}, cluster {cluster}, plans {plans}, force {self.force}, slices {self.slices}"
        )


_configured = Settings()


def configure(
    cluster: Cluster | StrPath | None = None,
    *,
    plans: Iterable[Plan | StrPath] = (),
    force: bool = False,
    slices: int | None = None,
) -> None:
    """Replace this process's settings. Call it alike on every rank; with no arguments, it undoes itself.

    `cluster` takes the place of the one that `synth.init` or `synth run` named. Each of `plans` serves every
    call of its collective on a group of its size. `force` runs a schedule even where torch's own
    collective is predicted to be faster. `slices` overrules the predicted best depth of the pipeline.
    """
    global _configured
    if slices is not None and not (isinstance(slices, int) and 1 <= slices <= MAX_SLICES):
        raise InputError(f"Cannot cut chunks into {slices!r} slices. Give 1 to {MAX_SLICES}, or None.")
    schedules = [schedule_of(plan) for plan in plans]
    by_call = {(schedule.collective.kind, schedule.collective.ranks): schedule for schedule in schedules}
    if len(by_call) < len(schedules) or any(kind.rooted or kind is Kind.ALLTOALLV for kind, _ in by_call):
        raise InputError(
            "Give at most one plan for each of allreduce, allgather, reducescatter and alltoall per group "
            "size. Pass any other plan to synth.torch.run."
        )
    _configured = Settings(
        None if cluster is None else loading.cluster(cluster), by_call, bool(force), slices
    )


def current() -> tuple[Settings, str]:
    """What `resolve` needs, read without any work that can fail."""
    return _configured, os.environ.get("SYNTH_TORCH", "")


@lru_cache(maxsize=4)
def resolve(configured: Settings, variable: str) -> Settings:
    """The settings, with the cluster of `SYNTH_TORCH` if they name none."""
    if configured.cluster is not None or not variable:
        return configured
    try:
        named = msgspec.json.decode(variable.encode(errors="replace"), type=_Variable)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"Cannot read SYNTH_TORCH: {error}. Let synth.init or synth run set it.") from error
    cluster = loading.cluster(named.spec, nodes=named.nodes, fabric=named.fabric)
    return replace(configured, cluster=cluster, effort=named.effort)


def schedule_of(plan: Plan | Schedule | StrPath) -> Schedule:
    """The checked schedule of a plan or of a plan file."""
    if isinstance(plan, str | os.PathLike):
        schedule = read_schedule(plan)
    elif isinstance(plan, Plan | Schedule):
        schedule = plan._compiled.schedule if isinstance(plan, Plan) else plan
    else:
        raise InputError(f"A {type(plan).__name__} is no plan. Give a result of synth.plan, or its file.")
    check_schedule(schedule)
    return schedule


@cache
def cluster_of_group(cluster: Cluster, members: tuple[int, ...], world_size: int) -> Cluster:
    """The cluster as a group sees it: only members relay."""
    if cluster.ranks != world_size:
        raise InputError(
            f"The cluster {cluster.name!r} has {cluster.ranks} ranks, but the job has {world_size}. "
            "Name the cluster that the job runs on, with its number of nodes."
        )
    if members == tuple(range(world_size)):
        return cluster
    return loading.cluster(cluster, ranks=cluster.gpu_of_rank[list(members)].tolist())
