"""The `kernel` target."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import msgspec
import numpy as np

from synth.budget import Budget
from synth.costmodel.curve import Curve
from synth.errors import InputError, LimitError, VerificationError
from synth.protocols import Protocol
from synth.schedule import Schedule
from synth.targets.call import Call, Finding
from synth.targets.kernel import program as limits
from synth.targets.kernel.contents import terms_of
from synth.targets.kernel.program import LINE, Kernel, abilities_for, windows
from synth.targets.kernel.rules import verify_kernel
from synth.targets.kernel.runtime import NOT_ON_AMD
from synth.targets.kernel.source import source_of
from synth.targets.onesided import search
from synth.targets.onesided.formula import Constants, Formula, sends
from synth.targets.onesided.lowering import Abilities, Parameters
from synth.targets.onesided.program import Program
from synth.targets.plan_file import PlanFile
from synth.targets.target import Compiled, Facts, Lowering, Sends, Target, check_cluster, check_switch
from synth.topology.domains import peer_domains
from synth.topology.model import Cluster, LinkKind
from synth.units import counted, format_size

_USUAL_SCRATCH_BYTES = 64 << 20  # a job never gets it back
_LANES = 1, 2, 4, 8, 12, 16, 24, 32, 48, limits.MAX_LANES
_NEVER_RAN = "The kernel has never run on a GPU. It is taken to be as quick as vLLM's, whose times are known."


class Kernels(Target[Kernel]):
    format = "a kernel's program"
    switches = True

    def max_peers(self, cluster: Cluster, call: Call) -> int | None:
        if call.protocol is Protocol.LL128:
            raise InputError("The kernel has no LL128. Choose LL for packets, or Simple.")
        if peer_domains(cluster).any() or cluster.ranks > limits.MAX_RANKS:
            raise LimitError(
                f"A kernel spans one peer-to-peer domain, of at most {limits.MAX_RANKS} GPUs. Plan for one, "
                "as with --nodes 1: under `synth run`, the stock library joins the domains of a larger group."
            )
        return None

    def fits(self, chunks: int, call: Call) -> bool:
        return True

    def candidates(
        self, cluster: Cluster, schedule: Schedule, call: Call, budget: Budget, near: Compiled | None = None
    ) -> Iterator[Compiled]:
        self.max_peers(cluster, call)
        for choice in search.choices(
            _Runner(cluster, call, schedule), schedule, budget, near.lowering if near else None
        ):
            yield self._compiled(schedule, choice)

    def compile(self, cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Compiled:
        self.max_peers(cluster, call)
        parameters, shape = search.stored(lowering)
        formula = search.priced(_Runner(cluster, call, schedule), schedule, parameters)
        return self._compiled(schedule, search.Choice(parameters, formula, *shape))

    def _compiled(self, schedule: Schedule, choice: search.Choice) -> Compiled:
        formula = choice.formula
        kernel = Kernel(lanes=choice.lanes, window_bytes=choice.window_bytes, program=formula.program)
        return Compiled(
            self,
            formula.cluster,
            schedule,
            choice.lowering,
            formula.curve(kernel.lanes, kernel.window_bytes),
            lambda: kernel,
            protocol=Protocol.LL if choice.parameters.packets else Protocol.SIMPLE,
            blocks=kernel.lanes,
            scratch_fixed_bytes=kernel.arena_bytes,
            warnings=(NOT_ON_AMD,) * (formula.cluster.gpu.vendor == "amd"),
        )

    def launch_us(self, cluster: Cluster, launch: str) -> float:
        return Constants.of(cluster, self.name).launch_us(cluster, launch)

    def price(self, cluster: Cluster, program: Kernel, launch: str = "stream", queue_pairs: int = 1) -> Curve:
        if any(not finding.warning for finding in verify_kernel(program, same_bits=False)):
            raise VerificationError("The plan is faulty, so it has no time. See synth verify.")
        formula = Formula(cluster, program.program, Constants.of(cluster, self.name), launch)
        return formula.curve(program.lanes, program.window_bytes)

    def verify(
        self, program: Kernel, cluster: Cluster | None, size_bytes: int | None = None, same_bits: bool = False
    ) -> list[Finding]:
        findings = verify_kernel(program, same_bits)
        if cluster is None or not all(finding.warning for finding in findings):
            return findings
        pairs = sends(program.program)
        if faults := check_cluster(cluster, len(program.program.ranks), [(pairs.src, pairs.dst)]):
            return faults
        if faults := check_switch(cluster, (each.group for each in program.program.ranks)):
            return faults
        for pair in np.flatnonzero(cluster.paths(pairs.src, pairs.dst).kind == LinkKind.NETWORK):
            return [
                Finding("cluster", f"only the network leads to rank {pairs.dst[pair]}.", int(pairs.src[pair]))
            ]
        return findings

    def describe(self, program: Kernel) -> Facts:
        summary = (
            f"{counted(program.lanes, 'thread block')}, {format_size(program.arena_bytes)} of shared memory"
        )
        return Facts(program.program.kind, program.program.root or 0, summary=summary)

    def sends(self, cluster: Cluster, program: Kernel) -> Sends:
        return sends(program.program)

    def write(self, program: Kernel, stream: BinaryIO) -> None:
        stream.write(msgspec.json.encode(program) + b"\n")

    def export(self, program: Kernel, suffix: str) -> bytes | None:
        return source_of(program.program).encode() if suffix in (".cu", ".cpp") else None

    def recognize(self, file: PlanFile) -> str | None:
        return self.name if file.has_key("window_bytes") else None

    def read(self, file: PlanFile) -> Kernel:
        assert isinstance(file.json, dict)
        if (number := file.json.get("format")) != limits.FORMAT:
            raise InputError(
                f"{file.path} has format {number!r}, which this release cannot read. Upgrade synth."
            )
        try:
            return msgspec.convert(file.json, Kernel)
        except msgspec.ValidationError as error:
            raise InputError(f"{file.path} is damaged: {error}. Write the plan again.") from error

    def caveats(self, cluster: Cluster, program: Kernel, size_bytes: int) -> list[str]:
        return [NOT_ON_AMD if cluster.gpu.vendor == "amd" else _NEVER_RAN]


@dataclass(frozen=True)
class _Runner:
    cluster: Cluster
    call: Call
    schedule: Schedule
    prefix: str = "kernel"

    def abilities(self, parameters: Parameters) -> Abilities:
        return abilities_for(self.schedule)

    def shapes(self, program: Program) -> list[search.Shape]:
        """For each number of lanes, a window that takes a lane's whole part if the scratch allows."""
        call, shapes = self.call, []
        terms_of(program)
        scratch_bytes = _USUAL_SCRATCH_BYTES if call.max_scratch_bytes is None else call.max_scratch_bytes
        control_bytes = Kernel(lanes=1, window_bytes=0, program=program).arena_bytes
        most = min(call.max_blocks or limits.MAX_LANES, self.cluster.gpu.multiprocessors // 2)
        for lanes in (each for each in _LANES if each <= max(most, 1)):
            allowed = (scratch_bytes // lanes - control_bytes) // (max(windows(program), 1) * LINE)
            needed = -(-call.max_bytes // (program.buffer_chunks * lanes * LINE))
            if allowed > 0:
                shapes.append((lanes, min(allowed * LINE, needed * LINE, limits.MAX_WINDOW_BYTES)))
        if not shapes:
            raise LimitError(
                f"No window of the kernel fits {format_size(scratch_bytes)}. Raise --max-scratch."
            )
        return shapes
