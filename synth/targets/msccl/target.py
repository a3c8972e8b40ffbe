"""The targets that load MSCCL XML: Azure's runtime, RCCL and the legacy runtime."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import BinaryIO

import msgspec
import numpy as np

from synth.budget import Budget
from synth.costmodel.curve import Curve, launch_us
from synth.costmodel.forwarding import with_forwarding
from synth.costmodel.protocols import unsafe_protocols
from synth.errors import InputError
from synth.files import StrPath
from synth.schedule import Schedule
from synth.shifts import Shifts
from synth.targets.call import Call, Finding
from synth.targets.msccl.compiling import Compiler
from synth.targets.msccl.limits import LIMITS
from synth.targets.msccl.lowering import CallLimits, Parameters
from synth.targets.msccl.pricing import formula, simulator
from synth.targets.msccl.pricing.layout import lay_out
from synth.targets.msccl.pricing.timeline import timeline_of
from synth.targets.msccl.pricing.trace import write_trace
from synth.targets.msccl.program import NONE, REDUCES, SENDS, Program
from synth.targets.msccl.reader import named_runtime, parse_program
from synth.targets.msccl.search import candidates
from synth.targets.msccl.verifier import verify_program
from synth.targets.msccl.verifier.header import hangs_across_nodes
from synth.targets.msccl.writer import write_program
from synth.targets.plan_file import PlanFile
from synth.targets.target import Compiled, Facts, Lowering, Sends, Target, Timeline, check_cluster
from synth.topology.model import Cluster
from synth.units import MAX_SIZE_BYTES, counted, format_size


class XmlTarget(Target[Program]):
    format = "XML with an <algo>"

    def max_peers(self, cluster: Cluster, call: Call) -> int | None:
        limits = CallLimits.on(cluster, call)
        limits.require_ranks(cluster.ranks)
        return min(limits.blocks, limits.channels * limits.runtime.peers_per_channel)

    def fits(self, chunks: int, call: Call) -> bool:
        return chunks <= LIMITS[self.name].offset + 1 and call.elements % chunks == 0

    def compile(self, cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Compiled:
        try:
            parameters = msgspec.convert(dict(lowering), Parameters)
        except msgspec.ValidationError as error:
            raise InputError(f"The stored lowering is damaged: {error}. Make the plan again.") from None
        return Compiler.of(self, cluster, schedule, replace(call, protocol=parameters.protocol)).compile(
            parameters, Budget()
        )

    def candidates(
        self, cluster: Cluster, schedule: Schedule, call: Call, budget: Budget, near: Compiled | None = None
    ) -> Iterator[Compiled]:
        return candidates(Compiler.of(self, cluster, schedule, call), budget, near)

    def launch_us(self, cluster: Cluster, launch: str) -> float:
        return launch_us(cluster, launch)

    def price(
        self, cluster: Cluster, program: Program, launch: str = "stream", queue_pairs: int = 1
    ) -> Curve:
        return formula.analyse(cluster, program, launch=launch, queue_pairs=queue_pairs)

    def verify(
        self,
        program: Program,
        cluster: Cluster | None,
        size_bytes: int | None = None,
        same_bits: bool = False,
    ) -> list[Finding]:
        check = partial(verify_program, size_bytes=size_bytes, same_bits=same_bits)
        if cluster is None:
            return check(program)
        check = partial(check, multiprocessors=cluster.gpu.multiprocessors)
        return _check_buffers(program, cluster, check) + _check_connections(program, cluster)

    def describe(self, program: Program) -> Facts:
        summary = f"{program.protocol}, {counted(program.channels, 'channel')}"
        sizes = program.min_bytes, program.max_bytes or MAX_SIZE_BYTES
        return Facts(program.kind, program.root or 0, *sizes, summary=summary)

    def sends(self, cluster: Cluster, program: Program) -> Sends:
        layout = lay_out(cluster, program)
        shapes, blocks = layout.work.shapes, program.blocks
        block, reduces = layout.block[SENDS[shapes.op[layout.shape]]], np.zeros(len(layout.credit) + 1, bool)
        reduces[layout.sender] = REDUCES[shapes.op[layout.shape]]
        share, whole = shapes.count[layout.send_shape] / program.buffer_length, Shifts.trivial(cluster.ranks)
        return Sends(layout.send_stage, blocks.rank[block], blocks.send[block], share, reduces[:-1], whole)

    def write(self, program: Program, stream: BinaryIO) -> None:
        write_program(program, stream)

    def recognize(self, file: PlanFile) -> str | None:
        return None if file.is_json else named_runtime(file.content, file.path, self.name)

    def read(self, file: PlanFile) -> Program:
        return parse_program(file.content, file.path, self.name)

    def channels(self, program: Program) -> int | None:
        return program.channels

    def caveats(self, cluster: Cluster, program: Program, size_bytes: int) -> list[str]:
        caveats = []
        if not program.min_bytes <= size_bytes <= (program.max_bytes or size_bytes):
            caveats.append(f"The runtime would not select this plan at {format_size(size_bytes)}.")
        if program.protocol in unsafe_protocols(cluster):
            caveats.append(f"{program.protocol} may corrupt data on {cluster.name}.")
        return caveats

    def simulate(
        self, cluster: Cluster, program: Program, size_bytes: int, launch: str, queue_pairs: int
    ) -> tuple[float, Callable[[StrPath], None]]:
        run = simulator.simulate(cluster, program, size_bytes, launch=launch, queue_pairs=queue_pairs)
        return run.time_us, partial(write_trace, run)

    def timeline(self, cluster: Cluster, program: Program, size_bytes: int, max_transfers: int) -> Timeline:
        return timeline_of(cluster, program, size_bytes, max_transfers)

    def selects(self, program: Program, size_bytes: int, in_place: bool) -> bool:
        return program.refusal(size_bytes, 4, in_place) is None

    def pricer(self, cluster: Cluster, program: Program, launch: str) -> Callable[[Cluster], Curve]:
        return partial(formula.price, layout=lay_out(with_forwarding(cluster), program), launch=launch)


def _check_buffers(
    program: Program, cluster: Cluster, check: Callable[[Program], list[Finding]]
) -> list[Finding]:
    """Under the machine's NCCL_BUFFSIZE. A plan that needs it to be above the default gets a warning."""
    buffer_bytes = int(cluster.constant("nccl.buffer_bytes"))
    findings = check(replace(program, buffer_bytes=min(buffer_bytes, program.buffer_bytes)))
    faults = [finding for finding in findings if not finding.warning]
    if buffer_bytes <= program.buffer_bytes or not faults:  # what ends with small buffers ends with larger
        return findings
    findings = check(replace(program, buffer_bytes=buffer_bytes))
    if not all(finding.warning for finding in findings):
        return findings
    needs = f"without NCCL_BUFFSIZE={buffer_bytes}, as set on {cluster.name}: "
    return findings + [replace(fault, message=needs + fault.message, warning=True) for fault in faults]


def _check_connections(program: Program, cluster: Cluster) -> list[Finding]:
    """The runtime connects every declared peer, used or not, and runs the plan's protocol unchecked."""
    blocks = program.blocks
    rows = np.flatnonzero((blocks.send > NONE) & (blocks.send < program.ranks) & (blocks.send != blocks.rank))
    src, dst = blocks.rank[rows], blocks.send[rows]
    faults = check_cluster(cluster, program.ranks, [(src, dst)])
    if not faults and (reason := unsafe_protocols(cluster).get(program.protocol)):
        return [Finding("protocol", f"{program.protocol} is unsafe: {reason}. Use Simple.")]
    if not faults and hangs_across_nodes(program) and cluster.nodes > 1:
        return [Finding("cluster", f"{program.kind} with Simple hangs across nodes. Use LL or LL128.")]
    return faults
