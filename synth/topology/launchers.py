"""The shape of the running job, from the variables that its launcher sets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from synth.errors import InputError
from synth.topology.hostlists import expand_hosts


@dataclass(frozen=True)
class Job:
    """What the launcher says. Every field but `rank` is the same in each process of one job.

    A process is not always a GPU: srun often starts one torchrun per node, and that starts the ranks.
    """

    launcher: str  # "torchrun", "Open MPI", "MPICH" or "Slurm"
    world_size: int | None
    nodes: int | None
    ranks_per_node: int | None  # None if unstated, or if the nodes differ
    rank: int | None
    hosts: tuple[str, ...] | None = None  # of its nodes, in order
    plane: int | None = None  # ranks are dealt to the nodes in turn, so many at a time; None: node after node


@dataclass(frozen=True)
class _Variables:
    world_size: tuple[str, ...]
    nodes: tuple[str, ...]
    ranks_per_node: tuple[str, ...]
    rank: tuple[str, ...]


# Innermost first: torchrun and mpirun inherit the variables of the allocation that they run in.
_LAUNCHERS = {
    "torchrun": _Variables(("WORLD_SIZE",), ("GROUP_WORLD_SIZE",), ("LOCAL_WORLD_SIZE",), ("RANK",)),
    "Open MPI": _Variables(
        ("OMPI_COMM_WORLD_SIZE",),
        ("OMPI_MCA_orte_num_nodes", "OMPI_MCA_num_nodes"),
        ("OMPI_COMM_WORLD_LOCAL_SIZE",),
        ("OMPI_COMM_WORLD_RANK",),
    ),
    "MPICH": _Variables(
        ("PMI_SIZE",), (), ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"), ("PMI_RANK",)
    ),
    "Slurm": _Variables(
        ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"),
        ("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
        (),
        ("SLURM_PROCID",),
    ),
}
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PMI_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)
_HOST_LISTS = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
_OWN_PLACEMENT = (
    "GROUP_WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MPI_LOCALNRANKS",
)  # launchers that ignore Slurm's


def job_from_environment(environ: Mapping[str, str]) -> Job | None:
    """The job that this process belongs to, or None if no launcher started it."""
    jobs = [job for launcher in _LAUNCHERS if (job := _job(launcher, environ))]
    if not jobs:
        return None
    job = jobs[0]
    if job.nodes is None:  # scripts copy WORLD_SIZE and RANK from an outer launcher, which knows the nodes
        for outer in jobs[1:]:
            if outer.nodes and job.world_size and job.world_size >= outer.nodes:
                job = _completed(job.launcher, job.world_size, outer.nodes, None, job.rank)
                break
    slurm = jobs[-1] if jobs[-1].launcher == "Slurm" else None
    is_dealt = slurm and slurm.world_size == job.world_size and not any(map(environ.get, _OWN_PLACEMENT))
    return replace(job, hosts=hosts_of(job.nodes, environ), plane=_plane(environ) if is_dealt else None)


def hosts_of(nodes: int | None, environ: Mapping[str, str]) -> tuple[str, ...] | None:
    """Those of the step, or else of the allocation, if they are as many as the job's nodes."""
    lists = (expand_hosts(environ.get(name, ""), name) for name in _HOST_LISTS)
    return next((tuple(hosts) for hosts in lists if len(hosts) == nodes), None)


def local_rank(environ: Mapping[str, str]) -> int | None:
    """This process's number among those on its node."""
    text = next(filter(None, map(environ.get, _LOCAL_RANKS)), "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None


def _plane(environ: Mapping[str, str]) -> int | None:
    """From `srun --distribution`, whose first part is about nodes."""
    method, _, size = re.split("[:,]", environ.get("SLURM_DISTRIBUTION", "").strip().lower())[0].partition(
        "="
    )
    if method == "plane":
        return _number({"SLURM_DIST_PLANESIZE": size, **environ}, ("SLURM_DIST_PLANESIZE",), least=1)
    return 1 if method == "cyclic" else None


def _job(launcher: str, environ: Mapping[str, str]) -> Job | None:
    variables = _LAUNCHERS[launcher]
    world_size = _number(environ, variables.world_size, least=1)
    nodes = _number(environ, variables.nodes, least=1)
    if world_size is None and nodes is None:
        return None
    ranks_per_node = _number(environ, variables.ranks_per_node, least=1)
    return _completed(launcher, world_size, nodes, ranks_per_node, _number(environ, variables.rank, least=0))


def _completed(
    launcher: str, world_size: int | None, nodes: int | None, ranks_per_node: int | None, rank: int | None
) -> Job:
    """The local size differs between uneven nodes, so it counts only where nothing else gives the nodes."""
    if world_size and not nodes and ranks_per_node and world_size % ranks_per_node == 0:
        nodes = world_size // ranks_per_node
    even = world_size // nodes if world_size and nodes and world_size % nodes == 0 else None
    return Job(launcher, world_size, nodes, even, rank)


def _number(environ: Mapping[str, str], names: tuple[str, ...], least: int) -> int | None:
    for name in names:
        if text := environ.get(name, "").strip():
            if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
                raise InputError(
                    f"{name} is {text[:40]!r}. Set it to a whole number from {least}, or unset it."
                )
            return int(text)
    return None
