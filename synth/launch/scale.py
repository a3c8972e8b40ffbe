"""The cluster that a job runs on: the machine that the user names, at the scale that its launcher gives."""

from __future__ import annotations

import math
from collections.abc import Mapping

import msgspec

from synth.errors import InputError
from synth.files import StrPath
from synth.importers import loading
from synth.topology.launchers import Job, job_from_environment
from synth.topology.model import Cluster
from synth.topology.schema import Description


def job_cluster(spec: Cluster | StrPath, nodes: int | None, fabric: str | None, job: Job | None) -> Cluster:
    """Rests only on what all processes of the job have in common, so that all get the same plans."""
    cluster = loading.cluster(spec, nodes=nodes, fabric=fabric)
    described = cluster.description
    if isinstance(spec, str) and spec.lower() == "auto":
        if isinstance(described.node, str):
            return job_cluster(described.node, nodes, fabric, job)
        if cluster.nodes > 1 or (job and (job.nodes or 1) > 1):
            raise InputError(
                "This machine is not in the catalogue, and nodes that each describe themselves may choose "
                "different plans and hang. Name the cluster, or a file from `synth topology import`."
            )
        whole = msgspec.structs.replace(described, hosts=(), ranks=None)  # whichever GPUs this process sees
        return _scaled(whole, nodes, fabric, job) if job else cluster
    if isinstance(spec, Cluster) or described.faults or described.hosts or described.ranks:
        return cluster  # it speaks of particular nodes
    return _scaled(spec, nodes, fabric, job) if job else cluster


def _scaled(spec: Description | StrPath, nodes: int | None, fabric: str | None, job: Job) -> Cluster:
    cluster, ranks = loading.cluster(spec, nodes=nodes, fabric=fabric), _ranks(job)
    per_node, is_whole_machine = cluster.node.gpus, not cluster.node.nics
    fits_as_stated = cluster.description.nodes and ranks == cluster.ranks
    if nodes is None and not is_whole_machine and not fits_as_stated:
        nodes = max(job.nodes or 1, math.ceil((ranks or 1) / per_node))
        cluster = loading.cluster(spec, nodes=nodes, fabric=fabric)
    if not ranks or not job.ranks_per_node or job.nodes != (cluster.description.nodes or 1):
        return cluster
    local = range(min(job.ranks_per_node, per_node))  # local rank i is taken to run on GPU i
    used = [node * per_node + gpu for node in range(job.nodes) for gpu in local]
    return loading.cluster(cluster, ranks=used) if len(used) < cluster.ranks else cluster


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
    """A runtime matches a plan to a communicator by its number of ranks alone."""
    ranks = job and (_ranks(job) or (job.nodes or 0) * -(-cluster.ranks // cluster.nodes))
    if not ranks or ranks == cluster.ranks:
        return []
    if ranks < cluster.ranks:
        return [f"The job has {ranks} ranks, so plans for {cluster.ranks} will never run. Check the nodes."]
    return [
        f"The job has {ranks} ranks, so it may have other communicators of the same size as the cluster's "
        f"{cluster.ranks}. The runtime would hand them the same plans, whichever GPUs they span."
    ]


def _ranks(job: Job) -> int | None:
    """A single task on each node usually goes on to start one rank per GPU."""
    return None if job.launcher != "torchrun" and job.world_size == job.nodes else job.world_size
