"""The `mscclpp` target."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from synth.budget import Budget
from synth.costmodel.curve import Curve
from synth.errors import VerificationError
from synth.schedule import Schedule
from synth.targets.call import Call, Finding
from synth.targets.mscclpp import compiling
from synth.targets.mscclpp.compiling import UNCALIBRATED, Executor
from synth.targets.mscclpp.program import ExecutionPlan, plan_from_document, write_plan
from synth.targets.mscclpp.reader import Reading, read_program
from synth.targets.mscclpp.rules import check_shape, verify_plan
from synth.targets.onesided import formula, search
from synth.targets.onesided.verifier import is_well_formed
from synth.targets.plan_file import PlanFile
from synth.targets.target import Compiled, Facts, Lowering, Sends, Target
from synth.topology.model import Cluster


class Mscclpp(Target[ExecutionPlan]):
    format = "an MSCCL++ plan"
    switches = True
    lone_sums = False

    def max_peers(self, cluster: Cluster, call: Call) -> int | None:
        return compiling.max_peers(cluster, call)

    def fits(self, chunks: int, call: Call) -> bool:
        return compiling.fits(chunks, call)

    def compile(self, cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Compiled:
        executor = Executor(cluster, call, schedule)
        return executor.compiled(self, search.recalled(executor, schedule, lowering))

    def candidates(
        self, cluster: Cluster, schedule: Schedule, call: Call, budget: Budget, near: Compiled | None = None
    ) -> Iterator[Compiled]:
        executor = Executor(cluster, call, schedule)
        for choice in search.choices(executor, schedule, budget, near.lowering if near else None):
            yield executor.compiled(self, choice)

    def launch_us(self, cluster: Cluster, launch: str) -> float:
        return formula.Constants.of(cluster, self.name).launch_us(cluster, launch)

    def price(
        self, cluster: Cluster, program: ExecutionPlan, launch: str = "stream", queue_pairs: int = 1
    ) -> Curve:
        reading, constants = _reading(program), formula.Constants.of(cluster, self.name)
        return formula.Formula(cluster, reading.program, constants, launch, queue_pairs).curve(
            1, reading.window_bytes
        )

    def verify(
        self,
        program: ExecutionPlan,
        cluster: Cluster | None,
        size_bytes: int | None = None,
        same_bits: bool = False,
    ) -> list[Finding]:
        return verify_plan(program, cluster, size_bytes=size_bytes, same_bits=same_bits)

    def describe(self, program: ExecutionPlan) -> Facts:
        low, high = program.min_message_size, program.max_message_size
        return Facts(program.kind, 0, program.size_ratio * low, program.size_ratio * high)

    def sends(self, cluster: Cluster, program: ExecutionPlan) -> Sends:
        return formula.sends(_reading(program).program)

    def write(self, program: ExecutionPlan, stream: BinaryIO) -> None:
        write_plan(program, stream)

    def recognize(self, file: PlanFile) -> str | None:
        return self.name if file.has_key("gpus") else None

    def read(self, file: PlanFile) -> ExecutionPlan:
        return plan_from_document(file.json, file.path)

    def caveats(self, cluster: Cluster, program: ExecutionPlan, size_bytes: int) -> list[str]:
        return [UNCALIBRATED]


def _reading(plan: ExecutionPlan) -> Reading:
    if check_shape(plan) or not is_well_formed((reading := read_program(plan)).program):
        raise VerificationError("The plan is malformed, so it has no time. See synth verify.")
    return reading
