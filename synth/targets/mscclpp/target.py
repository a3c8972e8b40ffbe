"""The `mscclpp` target."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from synth.budget import Budget
from synth.costmodel.curve import Curve
from synth.schedule import Schedule
from synth.shifts import Shifts
from synth.targets.call import Call, Finding
from synth.targets.mscclpp import compiling, pricing
from synth.targets.mscclpp.program import ChannelTypes, ExecutionPlan, plan_from_document, write_plan
from synth.targets.mscclpp.verifier import verify_plan
from synth.targets.plan_file import PlanFile
from synth.targets.target import Compiled, Facts, Lowering, Sends, Target, check_cluster
from synth.topology.model import Cluster, LinkKind


class Mscclpp(Target[ExecutionPlan]):
    format = "an MSCCL++ plan"

    def max_peers(self, cluster: Cluster, call: Call) -> int | None:
        return compiling.max_peers(cluster, call)

    def fits(self, chunks: int, call: Call) -> bool:
        return compiling.fits(chunks, call)

    def compile(self, cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Compiled:
        return compiling.compile_plan(self, cluster, schedule, call, lowering)

    def candidates(
        self, cluster: Cluster, schedule: Schedule, call: Call, budget: Budget, near: Compiled | None = None
    ) -> Iterator[Compiled]:
        budget.spend(10 + len(schedule.moves) * schedule.symmetry.order / 10)
        yield compiling.quickest(self, cluster, schedule, call)

    def price(
        self, cluster: Cluster, program: ExecutionPlan, launch: str = "stream", queue_pairs: int = 1
    ) -> Curve:
        return pricing.analyse(cluster, program, launch=launch, queue_pairs=queue_pairs)

    def verify(
        self,
        program: ExecutionPlan,
        cluster: Cluster | None,
        size_bytes: int | None = None,
        same_bits: bool = False,
    ) -> list[Finding]:
        most = cluster.gpu.multiprocessors if cluster else None
        findings = verify_plan(program, multiprocessors=most, size_bytes=size_bytes, same_bits=same_bits)
        return findings + (_check_channels(program, cluster) if cluster else [])

    def describe(self, program: ExecutionPlan) -> Facts:
        low, high = program.min_message_size, program.max_message_size
        return Facts(program.kind, 0, program.size_ratio * low, program.size_ratio * high)

    def sends(self, cluster: Cluster, program: ExecutionPlan) -> Sends:
        rows = np.array(pricing.messages(program), np.int64).reshape(-1, 5)
        stage, _, src, dst, chunks = rows[rows[:, -1] > 0].T
        share, reduces = chunks / program.buffer_length, np.zeros(len(src), bool)
        return Sends(stage, src, dst, share, reduces, Shifts.trivial(cluster.ranks))

    def write(self, program: ExecutionPlan, stream: BinaryIO) -> None:
        write_plan(program, stream)

    def recognize(self, file: PlanFile) -> str | None:
        return self.name if file.has_key("gpus") else None

    def read(self, file: PlanFile) -> ExecutionPlan:
        return plan_from_document(file.json, file.path)

    def caveats(self, cluster: Cluster, program: ExecutionPlan, size_bytes: int) -> list[str]:
        return [pricing.UNCALIBRATED]


def _check_channels(plan: ExecutionPlan, cluster: Cluster) -> list[Finding]:
    """Ports reach wherever the cluster has a path, and memory channels only where that needs no network."""
    ends = [
        (rank, peer, kind == "memory")
        for rank, gpu in enumerate(plan.gpus)
        for kind in ChannelTypes
        for peer in sorted(set(gpu.peers(kind)))
        if peer < plan.ranks
    ]
    src, dst, memory = np.array(ends, np.int64).reshape(-1, 3).T
    if faults := check_cluster(cluster, plan.ranks, [(src, dst)]):
        return faults
    for pair in np.flatnonzero(memory & (cluster.paths(src, dst).kind == LinkKind.NETWORK)):
        message = f"its memory channel to rank {dst[pair]} would cross the network. Use a port channel."
        return [Finding("cluster", message, int(src[pair]))]
    return []
