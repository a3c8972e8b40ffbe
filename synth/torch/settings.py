"""Which cluster and plans are in effect in this process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch.distributed as dist

from synth.errors import InputError
from synth.files import StrPath
from synth.importers import loading
from synth.kinds import Kind
from synth.launch.installed import serving_targets
from synth.planner.result import Plan
from synth.schedule import Schedule
from synth.schedule.checker import check_schedule
from synth.schedule.stored import encode_schedule, read_schedule
from synth.targets.serving import VARIABLE, Serving
from synth.topology.hosts import numbers_of_hosts
from synth.topology.model import Cluster
from synth.torch.agreement import digest
from synth.torch.engines import ENGINES
from synth.torch.peers import Peers, Place
from synth.torch.session import forget_decisions
from synth.tuning.choices import Choices, read_choices
from synth.units import counted
from synth.version import __version__

MAX_SLICES = 1024


@dataclass(frozen=True, eq=False)
class Settings:
    cluster: Cluster | None = None
    plans: Mapping[tuple[Kind, int], Schedule] = field(default_factory=dict)  # by collective and ranks
    force: bool = False
    slices: int | None = None
    trial: bool = True
    effort: str = "normal"
    targets: tuple[str, ...] = tuple(ENGINES)
    bundle: Path | None = None

    @cached_property
    def choices(self) -> Choices:
        """Only a group's first rank reads them."""
        return read_choices(self.bundle) if self.bundle else Choices()

    @cached_property
    def summary(self) -> str:
        """Equal on two ranks only if they would make the same choices."""
        cluster = self.cluster and self.cluster.digest()[:15]
        plans = (
            digest(*(encode_schedule(self.plans[key]) for key in sorted(self.plans))) if self.plans else None
        )
        options = f"force {self.force}, trial {self.trial}, slices {self.slices}"
        return f"synth {__version__}, cluster {cluster}, plans {plans}, {options}"


_configured = Settings()


def configure(
    cluster: Cluster | StrPath | None = None,
    *,
    plans: Iterable[Plan | StrPath] = (),
    force: bool = False,
    slices: int | None = None,
    trial: bool = True,
    target: str = "auto",
) -> None:
    """Replace this process's settings. Call it alike on every rank; with no arguments, it undoes itself.

    `cluster` takes the place of the one that `synth.init` or `synth run` named. Each of `plans` serves every
    call of its collective on a group of its size. `force` runs a plan wherever there is one, with no
    comparison. `trial=False` trusts the prediction. `slices` overrules the pipeline's predicted best depth.
    `target` limits the plans for `cluster` to one target's.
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
    model = None if cluster is None else loading.cluster(cluster)
    targets = serving_targets(target, os.environ)
    _configured = Settings(model, by_call, bool(force), slices, bool(trial), targets=targets)
    forget_decisions()


def current() -> tuple[Settings, str]:
    """What `resolve` needs, read without any work that can fail."""
    return _configured, os.environ.get(VARIABLE, "")


@lru_cache(maxsize=4)
def resolve(configured: Settings, variable: str) -> Settings:
    """The settings, with those of the launch, and with its cluster if they name none."""
    if not variable:
        return configured
    serving = Serving.decode(variable)
    settings = replace(
        configured, force=configured.force or serving.force, trial=configured.trial and serving.trial
    )
    if configured.cluster is not None or not serving.spec:
        return settings
    return replace(
        settings,
        cluster=loading.cluster(serving.spec, nodes=serving.nodes, fabric=serving.fabric),
        effort=serving.effort,
        targets=serving.targets,
        bundle=Path(serving.bundle) if serving.bundle else None,
    )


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


def cluster_of_group(cluster: Cluster, peers: Peers, places: Sequence[Place]) -> Cluster:
    """The cluster as a group sees it: only members relay."""
    return cluster_on(cluster, tuple(gpus_of_group(cluster, peers, places)))


def gpus_of_group(cluster: Cluster, peers: Peers, places: Sequence[Place]) -> list[int]:
    """Where the cluster names the ranks' hosts, those tell, in whatever order a launcher has put them."""
    nodes = cluster.description.hosts and numbers_of_hosts(
        cluster.description, [place[0] for place in places]
    )
    if nodes and all(local in range(cluster.node.gpus) for _, local, _ in places):
        gpus = [node * cluster.node.gpus + (place[1] or 0) for node, place in zip(nodes, places, strict=True)]
        if len(set(gpus)) == len(gpus) and np.isin(gpus, cluster.gpu_of_rank).all():
            return gpus
    if cluster.ranks != dist.get_world_size():
        raise InputError(
            f"The cluster {cluster.name!r} has {counted(cluster.ranks, 'rank')}, but the job has "
            f"{dist.get_world_size()}. Name the cluster that the job runs on, with its nodes or hosts."
        )
    return [int(gpu) for gpu in cluster.gpu_of_rank[list(peers.members)]]


@lru_cache(maxsize=256)
def cluster_on(cluster: Cluster, gpus: tuple[int, ...]) -> Cluster:
    return cluster if list(gpus) == cluster.gpu_of_rank.tolist() else loading.cluster(cluster, ranks=gpus)
