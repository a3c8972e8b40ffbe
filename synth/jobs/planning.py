"""`synth.job`: what a step's communication takes, and what it can gain."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from synth import files
from synth.arrays import Ints
from synth.errors import InputError
from synth.files import StrPath
from synth.importers import loading
from synth.jobs.advice import with_advice
from synth.jobs.arrangement import Arrangement
from synth.jobs.bundles import bundle_folders, write_bundle
from synth.jobs.hosts import ranks_of_hosts
from synth.jobs.joint import Fabric, arrange
from synth.jobs.layout import does_not_divide
from synth.jobs.loading import Hosts, Source, sources_of
from synth.jobs.model import Job
from synth.jobs.options import Workshop
from synth.jobs.result import JobPlan, job_plan
from synth.solve.choice.pinning import require_pinned
from synth.table import STOCK, parse_effort
from synth.targets import registry
from synth.topology.hostlists import natural_order
from synth.topology.model import Cluster
from synth.units import counted

if TYPE_CHECKING:
    from synth.planner.search import Progress


def job(
    cluster: Cluster | StrPath,
    jobs: StrPath | Iterable[StrPath] = (),
    *,
    nodes: int | None = None,
    fabric: str | None = None,
    hosts: Hosts | Sequence[Hosts] | None = None,
    keep_order: bool = False,
    target: str | None = None,
    ideal: bool = False,
    effort: str = "normal",
    output: StrPath | None = None,
    hints: StrPath | None = None,
    progress: Progress = lambda _what, _share: None,
    **description: Any,
) -> JobPlan | list[JobPlan]:
    """Plan a job's calls together, or several jobs that share the fabric. Several give a list.

    The arguments are the options of `synth job`. `description` takes those that describe a job: `model`,
    `tp`, `cp`, `pp`, `ep`, `dp`, `batch`, `seq`, `microbatches`, `sharding`, `sp`, `unfused`, `recompute`,
    `decode`, `dtype`, `grad_dtype` and `steps`. With several jobs, `hosts` has a host list for each.
    """
    sources = sources_of(jobs, hosts, **description)
    given = as_given(
        loading.cluster(cluster, nodes=nodes, fabric=fabric), sources, ideal, target, effort, progress
    )
    if hints is not None:
        require_pinned(given.jobs[0].cluster)
        files.require_writable(hints)
    folders = [] if output is None else bundle_folders(output, given.jobs)
    plans, final = plan_jobs(given, keep_order=keep_order)
    if hints is not None:
        if final.routes is None:
            raise InputError("The jobs have no connections, or too many, to pin. Leave out --hints.")
        final.routes.write(hints)
    for number, folder in enumerate(folders):
        warnings = *plans[number].warnings, *write_bundle(folder, final.jobs[number], plans[number])
        plans[number] = replace(plans[number], path=str(folder), warnings=tuple(dict.fromkeys(warnings)))
    return plans if len(plans) > 1 else plans[0]


def plan_jobs(given: Fabric, *, keep_order: bool) -> tuple[list[JobPlan], Fabric]:
    separate, final = arrange(given, keep_order=keep_order)
    plans = (job_plan(number, given, separate, final) for number in range(len(given.jobs)))
    return list(map(with_advice, plans, given.jobs, final.jobs)), final


def as_given(
    cluster: Cluster,
    sources: Sequence[Source],
    ideal: bool,
    target: str | None,
    effort: str,
    progress: Progress,
) -> Fabric:
    """The jobs on their hosts or else on the first that are free, with the stock library as it comes."""
    workshop, cluster = _workshop(cluster, target, parse_effort(effort), progress), _fitted(cluster, sources)
    cluster = cluster.ideal() if ideal else cluster
    placed: dict[Source, tuple[Job, Ints]] = {}
    is_free = np.ones(cluster.ranks, bool)
    for source in sorted(sources, key=lambda source: source.hosts is None):
        found, ranks = placed[source] = _placed(cluster, source, np.flatnonzero(is_free), len(sources) == 1)
        if not is_free[ranks].all():
            taken = cluster.rank_name(int(ranks[np.argmin(is_free[ranks])]))
            raise InputError(f"{found.name} and another job both run on {taken}. Give each its own hosts.")
        is_free[ranks] = False
    return Fabric([Arrangement(workshop, placed[each][0], cluster, placed[each][1]) for each in sources])


def _workshop(cluster: Cluster, target: str | None, effort: str, progress: Progress) -> Workshop:
    """By default, with all that an unchanged program can use. Our tuner displaces another only if asked."""
    tuner, vendor = registry.runtime_for(STOCK), cluster.gpu.vendor
    if target is None or str(target).lower() == "auto":
        runtimes = [
            each for each in registry.runtimes() if each.plans_itself and not each.unsupported(vendor)
        ]
    elif (named := registry.runtime_for(target)) is tuner:
        return Workshop((), effort, progress, tuner.kinds)
    elif refusal := named.unsupported(vendor):
        raise InputError(refusal)
    else:
        runtimes = [named]
    is_tuned = all(each.plans_itself for each in runtimes) and not tuner.displaces(cluster)
    return Workshop(tuple(each.name for each in runtimes), effort, progress, tuner.kinds if is_tuned else ())


def _fitted(cluster: Cluster, sources: Sequence[Source]) -> Cluster:
    """A cluster that says nothing of particular nodes takes the jobs' hosts, or the nodes that they need."""
    described = cluster.description
    if described.hosts or described.faults or described.ranks or not cluster.node.nics:
        return cluster
    if all(source.hosts for source in sources):
        names = sorted({name for source in sources for name in source.hosts or ()}, key=natural_order)
        is_own = set(names) <= set(cluster.hosts) or described.nodes not in (None, len(names))
        return cluster if is_own else loading.cluster(cluster, hosts=names)
    if described.nodes or any(source.hosts for source in sources):
        return cluster
    needed = sum(source.job(None).ranks for source in sources)
    return cluster if needed <= cluster.ranks else loading.cluster(cluster, nodes=-(-needed // cluster.ranks))


def _placed(cluster: Cluster, source: Source, free: Ints, is_alone: bool) -> tuple[Job, Ints]:
    if source.hosts is not None:
        table = ranks_of_hosts(cluster, source.hosts)
        found = source.job(table.size)
        if found.ranks > table.size or found.ranks % len(table):
            raise does_not_divide({f"{found.name}'s ranks:": found.ranks}, table.size)
        return found, table[:, : found.ranks // len(table)].ravel()
    found = source.job(len(free) if is_alone else None)
    if found.ranks > len(free):
        raise InputError(
            f"{found.name} has {counted(found.ranks, 'rank')}, but {cluster.name} has "
            f"{counted(len(free), 'GPU')} for it. Give more --nodes, or change the layout."
        )
    if is_alone and found.ranks < len(free):
        note = f"{found.name} runs on the first {found.ranks} of the {len(free)} GPUs, for want of --hosts."
        found = replace(found, assumptions=(*found.assumptions, note))
    return found, free[: found.ranks]
