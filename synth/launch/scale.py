"""The cluster that a job runs on: the machine that the user names, at the scale that its launcher gives."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from synth.errors import InputError
from synth.files import StrPath
from synth.topology import loading
from synth.topology.launchers import Job
from synth.topology.model import Cluster


def job_cluster(spec: Cluster | StrPath, nodes: int | None, fabric: str | None, job: Job | None) -> Cluster:
    """Rests only on what all processes of the job have in common, so that all get the same plans."""
    cluster = loading.cluster(spec, nodes=nodes, fabric=fabric)
    described = cluster.description
    if spec == "auto":
        if cluster.nodes > 1 and not isinstance(described.node, str):
            raise InputError(
                "This machine is not in the catalogue, and nodes that each describe themselves may choose "
                "different plans and hang. Name the cluster, or a file from `synth topology import`."
            )
        return cluster
    particular = isinstance(spec, Cluster) or described.faults or described.hosts or described.ranks
    if job is None or particular:
        return cluster
    per_node, ranks = cluster.gpus_per_node, _ranks(job)
    if nodes is None and not (described.nodes and ranks == cluster.ranks):
        nodes = max(job.nodes or 1, -(-(ranks or 1) // per_node))
        cluster = loading.cluster(spec, nodes=nodes, fabric=fabric)
    used = (
        ranks // cluster.nodes
        if ranks and job.nodes == cluster.nodes and ranks % cluster.nodes == 0
        else per_node
    )
    if used < per_node:  # local rank i is taken to run on GPU i
        gpus = [node * per_node + gpu for node in range(cluster.nodes) for gpu in range(used)]
        return loading.cluster(cluster, ranks=gpus)
    return cluster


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


def nodes_in_command(command: Sequence[str]) -> int | None:
    """The `--nnodes` of a torchrun that has yet to start."""
    launches = any(Path(word).name in ("torchrun", "torch.distributed.run") for word in command)
    match = re.search(r"(?:^| )--nnodes[= ]([0-9]{1,9})(?::\1)?(?: |$)", " ".join(command))
    return int(match[1]) if launches and match else None


def _ranks(job: Job) -> int | None:
    """A single task on each node usually goes on to start one rank per GPU."""
    return None if job.launcher != "torchrun" and job.world_size == job.nodes else job.world_size
