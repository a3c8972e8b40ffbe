"""Checks a plan of any format, and that it suits a cluster."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from synth.arrays import Ints, group_rows
from synth.errors import InputError, VerificationError
from synth.files import StrPath
from synth.planner.plan_files import read_plan
from synth.schedule import Schedule
from synth.schedule.checker import check_schedule
from synth.targets.call import Finding
from synth.targets.msccl.lexer import LoaderError
from synth.targets.msccl.program import NONE, Program
from synth.targets.msccl.verifier import verify_program
from synth.targets.msccl.verifier.header import hangs_across_nodes
from synth.targets.mscclpp.program import ChannelTypes, ExecutionPlan
from synth.targets.mscclpp.verifier import verify_plan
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
) -> Verdict:
    """Check a plan file or a `Plan` for hangs, races and wrong results.

    Checks the plan's declared size range, or only `size`. With a `cluster`, also checks the number of
    ranks, that all thread blocks fit a GPU at once, that connected ranks can talk, and that the protocol is
    safe there. A faulty plan gives a verdict; a file that is no plan at all raises `InputError`.
    """
    size_bytes = None if size is None else parse_size(size)
    if cluster is not None:
        from synth.importers import loading  # slow to import, and seldom needed

        cluster = loading.cluster(cluster)
    if isinstance(plan, str | os.PathLike):
        return _verdict(str(plan), _check_file(plan, target, cluster, size_bytes, same_bits=False))
    if not hasattr(plan, "write"):
        raise InputError(f"Cannot verify a {type(plan).__name__}. Give a path, or the result of synth.plan.")
    with tempfile.TemporaryDirectory() as folder:  # what counts is what the runtime would read
        plan.write(Path(folder, "plan"))
        findings = _check_file(
            Path(folder, "plan"), target or plan.target, cluster, size_bytes, same_bits=True
        )
    return _verdict(None, findings)


def _verdict(file: str | None, findings: list[Finding]) -> Verdict:
    faults, warnings = (tuple(str(f) for f in findings if f.warning == warning) for warning in (False, True))
    return Verdict(file, faults, warnings)


def _check_file(
    path: StrPath, target: str | None, cluster: Cluster | None, size_bytes: int | None, same_bits: bool
) -> list[Finding]:
    try:
        plan = read_plan(path, target, vendor=cluster.gpu.vendor if cluster else "nvidia")
    except LoaderError as error:
        return [error.finding]
    if isinstance(plan, Schedule):
        return _check_schedule(plan, cluster)
    most = cluster.gpu.multiprocessors if cluster else None
    if isinstance(plan, Program):
        check = partial(verify_program, multiprocessors=most, size_bytes=size_bytes, same_bits=same_bits)
        return (
            _check_buffers(plan, cluster, check) + _check_connections(plan, cluster)
            if cluster
            else check(plan)
        )
    findings = verify_plan(plan, multiprocessors=most, size_bytes=size_bytes, same_bits=same_bits)
    return findings + (_check_channels(plan, cluster) if cluster else [])


def _check_schedule(schedule: Schedule, cluster: Cluster | None) -> list[Finding]:
    try:
        check_schedule(schedule)
    except VerificationError as error:
        return [Finding("schedule", str(error))]
    return _check_cluster(cluster, schedule.collective.ranks, _pairs(schedule, cluster)) if cluster else []


def _pairs(schedule: Schedule, cluster: Cluster) -> Iterator[tuple[Ints, Ints]]:
    """The ranks that talk, in batches. If the cluster has the same symmetry, one pair per orbit will do."""
    moves, symmetry = schedule.by_sender, schedule.symmetry
    rows = group_rows(moves.src, moves.dst)[0]
    shifts = 1 if np.array_equal(symmetry.grid, cluster.symmetry.grid) else symmetry.order
    for shift in np.array_split(np.arange(shifts)[:, None], 1 + (shifts * len(rows) >> 20)):
        yield symmetry.apply(shift, moves.src[rows]).ravel(), symmetry.apply(shift, moves.dst[rows]).ravel()


def _check_buffers(
    program: Program, cluster: Cluster, check: Callable[[Program], list[Finding]]
) -> list[Finding]:
    """Under the machine's NCCL_BUFFSIZE. A plan that needs it to be above the default gets a warning."""
    buffer_bytes = int(cluster.constant("nccl.buffer_bytes"))
    findings = check(replace(program, buffer_bytes=buffer_bytes))
    if buffer_bytes <= program.buffer_bytes or not all(finding.warning for finding in findings):
        return findings
    needs = f"without NCCL_BUFFSIZE={buffer_bytes}, as set on {cluster.name}: "
    faults = (finding for finding in check(program) if not finding.warning)
    return findings + [replace(fault, message=needs + fault.message, warning=True) for fault in faults]


def _check_connections(program: Program, cluster: Cluster) -> list[Finding]:
    """The runtime connects every declared peer, used or not, and runs the plan's protocol unchecked."""
    from synth.costmodel.protocols import unsafe_protocols

    blocks = program.blocks
    rows = np.flatnonzero((blocks.send > NONE) & (blocks.send < program.ranks) & (blocks.send != blocks.rank))
    src, dst = blocks.rank[rows], blocks.send[rows]
    faults = _check_cluster(cluster, program.ranks, [(src, dst)])
    if not faults and (reason := unsafe_protocols(cluster).get(program.protocol)):
        return [Finding("protocol", f"{program.protocol} is unsafe: {reason}. Use Simple.")]
    if not faults and hangs_across_nodes(program) and cluster.nodes > 1:
        return [Finding("cluster", f"{program.kind} with Simple hangs across nodes. Use LL or LL128.")]
    return faults


def _check_channels(plan: ExecutionPlan, cluster: Cluster) -> list[Finding]:
    """Ports reach wherever the cluster has a path, and memory channels only where that needs no network."""
    from synth.topology.model import LinkKind

    ends = [
        (rank, peer, kind == "memory")
        for rank, gpu in enumerate(plan.gpus)
        for kind in ChannelTypes
        for peer in sorted(set(gpu.peers(kind)))
        if peer < plan.ranks
    ]
    src, dst, memory = np.array(ends, np.int64).reshape(-1, 3).T
    if faults := _check_cluster(cluster, plan.ranks, [(src, dst)]):
        return faults
    for pair in np.flatnonzero(memory & (cluster.paths(src, dst).kind == LinkKind.NETWORK)):
        message = f"its memory channel to rank {dst[pair]} would cross the network. Use a port channel."
        return [Finding("cluster", message, int(src[pair]))]
    return []


def _check_cluster(cluster: Cluster, ranks: int, pairs: Iterable[tuple[Ints, Ints]]) -> list[Finding]:
    if ranks != cluster.ranks:
        return [Finding("cluster", f"the plan is for {ranks} ranks, but {cluster.name} has {cluster.ranks}.")]
    for src, dst in pairs:
        for pair in np.flatnonzero(~cluster.paths(src.astype(np.int64), dst.astype(np.int64)).reachable):
            message = f"it sends to rank {dst[pair]}, but {cluster.name} has no path between the two."
            return [Finding("cluster", message, int(src[pair]))]
    return []
