"""The cluster that a job runs on: the machine that the user names, at the scale that its launcher gives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import msgspec

from synth.errors import InputError
from synth.files import StrPath
from synth.importers import loading
from synth.topology.hostlists import compress_hosts
from synth.topology.hosts import numbers_of_hosts
from synth.topology.launchers import Job, job_from_environment
from synth.topology.model import Cluster
from synth.units import counted

Hosts = str | Iterable[str] | None


def job_cluster(
    spec: Cluster | StrPath, nodes: int | None, fabric: str | None, job: Job | None, hosts: Hosts = None
) -> Cluster:
    """Rests only on what all processes of the job have in common, so that all get the same plans."""
    if isinstance(spec, str) and spec.lower() == "auto":
        return _on_this_machine(nodes, fabric, job, hosts)
    whole = loading.cluster(spec, fabric=fabric)
    described = whole.description
    if hosts is not None:
        return _placed(loading.cluster(whole, nodes=nodes, hosts=hosts), job, may_shrink=not described.ranks)
    if job and job.hosts and described.hosts and nodes in (None, job.nodes) and not _is_on(whole, job.hosts):
        with suppress(InputError):  # `scale_warnings` then says so
            return job_cluster(whole, nodes, None, job, job.hosts)
    if isinstance(spec, Cluster) or described.faults or described.hosts or described.ranks:
        cluster = loading.cluster(whole, nodes=nodes)  # it speaks of particular nodes
        return cluster if described.ranks else _placed(cluster, job, may_shrink=not isinstance(spec, Cluster))
    return _scaled(whole, nodes, job)


def _on_this_machine(nodes: int | None, fabric: str | None, job: Job | None, hosts: Hosts) -> Cluster:
    cluster = loading.cluster("auto", nodes=nodes, fabric=fabric)
    described = cluster.description
    if isinstance(described.node, str):
        return job_cluster(described.node, nodes, fabric, job, hosts)
    if cluster.nodes > 1 or (job and (job.nodes or 1) > 1):
        raise InputError(
            "This machine is not in the catalogue, and nodes that each describe themselves may choose "
            "different plans and hang. Name the cluster, or a file from `synth topology import`."
        )
    whole = msgspec.structs.replace(described, hosts=(), ranks=None)  # whichever GPUs this process sees
    return _scaled(loading.cluster(whole), nodes, job) if job else cluster


def _scaled(whole: Cluster, nodes: int | None, job: Job | None) -> Cluster:
    ranks, is_whole_machine = job and _ranks(job), not whole.node.nics
    fits_as_stated = whole.description.nodes and ranks == whole.ranks
    if job and nodes is None and not is_whole_machine and not fits_as_stated:
        nodes = max(job.nodes or 1, math.ceil((ranks or 1) / whole.node.gpus))
    return _placed(loading.cluster(whole, nodes=nodes), job, may_shrink=True)


def _placed(cluster: Cluster, job: Job | None, may_shrink: bool) -> Cluster:
    """With the ranks where the launcher starts them. Local rank i is taken to run on a node's GPU i."""
    if not (job and (ranks := _ranks(job)) and (per_node := job.ranks_per_node)):
        return cluster
    gpus_of_host: dict[int, list[int]] = {}
    for gpu in cluster.gpu_of_rank.tolist():
        gpus_of_host.setdefault(gpu // cluster.node.gpus, []).append(gpu)
    hosts, plane = list(gpus_of_host.values()), job.plane or per_node
    if (
        len(hosts) != job.nodes
        or min(map(len, hosts)) < per_node
        or not (may_shrink or ranks == cluster.ranks)
    ):
        return cluster
    used = [
        gpu
        for first in range(0, per_node, plane)
        for gpus in hosts
        for gpu in gpus[:per_node][first : first + plane]
    ]
    return cluster if used == cluster.gpu_of_rank.tolist() else loading.cluster(cluster, ranks=used)


def require_counted_nodes(cluster: Cluster, environ: Mapping[str, str]) -> None:
    """Refuse to count nodes from a partly used one: 4 ranks of 12 may be one of three nodes, or of two."""
    job = job_from_environment(environ)
    shared = job_from_environment({name: value for name, value in environ.items() if "LOCAL" not in name})
    if not (job and shared and shared.nodes is None and job.nodes != 1 and cluster.node.nics):
        return
    if job.ranks_per_node and job.ranks_per_node < cluster.node.gpus:
        raise InputError(
            f"This node runs {job.ranks_per_node} of {job.world_size} ranks, and the launcher does not count "
            "the nodes. Fuller ones would choose other plans and hang. Give the number of nodes."
        )


def scale_warnings(cluster: Cluster, job: Job | None) -> list[str]:
    warnings = size_warnings(cluster.ranks, cluster.nodes, job)
    if job and job.hosts and cluster.description.hosts and not _is_on(cluster, job.hosts, in_any_order=True):
        hosts, planned = (",".join(compress_hosts(names))[:200] for names in (job.hosts, cluster.hosts))
        warnings.append(
            f"The job runs on {hosts}, but the plans are for {planned}. Check the cluster's hosts."
        )
    return warnings


def _is_on(cluster: Cluster, hosts: Sequence[str], in_any_order: bool = False) -> bool:
    """Whether its ranks are on just these hosts. A cluster that lists its ranks has its own order."""
    given = numbers_of_hosts(cluster.description, hosts) or []
    own = list(dict.fromkeys(cluster.machine.host_of_rank.tolist()))
    return sorted(given) == sorted(own) if in_any_order or cluster.description.ranks else given == own


def size_warnings(planned: int, nodes: int, job: Job | None) -> list[str]:
    """A runtime matches a plan to a communicator by its number of ranks alone."""
    ranks = job and (_ranks(job) or (job.nodes or 0) * -(-planned // nodes))
    if not ranks or ranks == planned:
        return []
    if ranks < planned:
        return [
            f"The job has {counted(ranks, 'rank')}, so plans for {planned} will never run. Check nodes or "
            "hosts."
        ]
    return [
        f"The job has {counted(ranks, 'rank')}, so it may have other communicators of the same size as the "
        f"cluster's {planned}. The runtime would hand them the same plans, whichever GPUs they span."
    ]


def _ranks(job: Job) -> int | None:
    """A single task on each node usually goes on to start one rank per GPU."""
    return None if job.launcher != "torchrun" and job.world_size == job.nodes else job.world_size
