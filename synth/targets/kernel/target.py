"""The `kernel` target."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from synth.arrays import Floats, Ints
from synth.budget import Budget
from synth.costmodel.curve import KNOT_BYTES, Curve
from synth.errors import InputError, LimitError
from synth.protocols import Protocol
from synth.schedule import Schedule
from synth.targets.call import Call, Finding
from synth.targets.kernel import program as limits
from synth.targets.kernel.program import LINE, Kernel, kernel_of, program_of, windows
from synth.targets.kernel.rules import verify_kernel
from synth.targets.kernel.source import source_of
from synth.targets.onesided.formula import Constants, Formula, sends
from synth.targets.onesided.program import Program
from synth.targets.plan_file import PlanFile
from synth.targets.target import Compiled, Facts, Lowering, Sends, Target, check_cluster
from synth.topology.domains import peer_domains
from synth.topology.model import Cluster, LinkKind
from synth.units import format_size

_USUAL_SCRATCH_BYTES = 64 << 20  # a job never gets it back
_LANES = np.array([1, 2, 4, 8, 12, 16, 24, 32, 48, limits.MAX_LANES])
_WAYS: tuple[Lowering, ...] = (
    {},
    {"packets": True},
    {"pull_sums": True},
    {"pull_sums": True, "pull_copies": True},
)
_NEVER_RAN = (
    "The kernel has never run on a GPU. Its constants are fitted to another peer-memory kernel's times."
)


class Kernels(Target[Kernel]):
    format = "a kernel's program"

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
        """Each way to lower it, with the number of lanes that is predicted best."""
        self.max_peers(cluster, call)
        ways = [way for way in _WAYS if call.protocol in (None, _protocol(way))]
        programs: list[Program] = []
        refusal: LimitError | None = LimitError()
        for way in sorted(ways, key=lambda way: near is None or near.protocol != _protocol(way)):
            budget.spend(5 + len(schedule.moves) * schedule.symmetry.order / 8)
            try:
                if (program := program_of(schedule, way, call.in_place)) not in programs:
                    programs.append(program)
                    yield self._shaped(cluster, schedule, call, program, way)
                    refusal = None
            except LimitError as error:
                refusal = refusal and error
        if refusal:
            raise refusal

    def compile(self, cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Compiled:
        self.max_peers(cluster, call)
        return self._shaped(cluster, schedule, call, program_of(schedule, lowering, call.in_place), lowering)

    def _shaped(
        self, cluster: Cluster, schedule: Schedule, call: Call, program: Program, lowering: Lowering
    ) -> Compiled:
        formula = Formula(cluster, program, Constants.of(cluster, self.name), call.launch)
        if "lanes" not in lowering:
            lanes = _LANES[
                min(call.max_blocks or limits.MAX_LANES, cluster.gpu.multiprocessors // 2) >= _LANES
            ]
            window_bytes = _windows_bytes(program, call, lanes)
            best = int(
                np.argmin(
                    np.where(
                        window_bytes, _time_us(formula, call.size_bytes, lanes, window_bytes.clip(1)), np.inf
                    )
                )
            )
            lowering = {**lowering, "lanes": int(lanes[best]), "window_bytes": int(window_bytes[best])}
        kernel = kernel_of(program, lowering)
        return Compiled(
            self,
            cluster,
            schedule,
            lowering,
            _curve(formula, kernel),
            lambda: kernel,
            protocol=_protocol(lowering),
            blocks=kernel.lanes,
            scratch_share=kernel.arena_bytes / call.size_bytes,
        )

    def price(self, cluster: Cluster, program: Kernel, launch: str = "stream", queue_pairs: int = 1) -> Curve:
        return _curve(Formula(cluster, program.program, Constants.of(cluster, self.name), launch), program)

    def verify(
        self, program: Kernel, cluster: Cluster | None, size_bytes: int | None = None, same_bits: bool = False
    ) -> list[Finding]:
        findings = verify_kernel(program, same_bits)
        if cluster is None or not all(finding.warning for finding in findings):
            return findings
        pairs = sends(program.program)
        if faults := check_cluster(cluster, len(program.program.ranks), [(pairs.src, pairs.dst)]):
            return faults
        for pair in np.flatnonzero(cluster.paths(pairs.src, pairs.dst).kind == LinkKind.NETWORK):
            return [
                Finding("cluster", f"only the network leads to rank {pairs.dst[pair]}.", int(pairs.src[pair]))
            ]
        return findings

    def describe(self, program: Kernel) -> Facts:
        summary = f"{program.lanes} thread blocks, {format_size(program.arena_bytes)} of shared memory"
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
        return [_NEVER_RAN]


def _protocol(lowering: Lowering) -> Protocol:
    return Protocol.LL if lowering.get("packets") else Protocol.SIMPLE


def _windows_bytes(program: Program, call: Call, lanes: Ints) -> Ints:
    """For each number of lanes: all of a lane's part if the scratch allows; 0 if it allows nothing."""
    scratch_bytes = _USUAL_SCRATCH_BYTES if call.max_scratch_bytes is None else call.max_scratch_bytes
    control_bytes = Kernel(lanes=1, window_bytes=0, program=program).arena_bytes
    lines = (scratch_bytes // lanes - control_bytes).clip(0) // (max(windows(program), 1) * LINE)
    if not lines.any():
        raise LimitError(f"No window of the kernel fits {format_size(scratch_bytes)}. Raise --max-scratch.")
    needed = -(-min(call.max_bytes, 1 << 50) // (program.buffer_chunks * lanes * LINE))
    return np.asarray(np.minimum(lines, needed) * LINE).clip(max=limits.MAX_WINDOW_BYTES)


def _time_us(formula: Formula, size_bytes: ArrayLike, lanes: ArrayLike, window_bytes: ArrayLike) -> Floats:
    """One launch, and then the whole program for each window."""
    rounds = np.maximum(
        np.divide(size_bytes, np.multiply(lanes, window_bytes) * formula.program.buffer_chunks), 1
    )
    start_us = formula._launch_us(np.asarray(lanes))
    return np.asarray(start_us + rounds * (formula.time_us(size_bytes / rounds, lanes) - start_us))


def _curve(formula: Formula, kernel: Kernel) -> Curve:
    curve = formula.curve(kernel.lanes)
    knot_us = _time_us(formula, KNOT_BYTES, kernel.lanes, kernel.window_bytes) - curve.launch_us
    in_windows = replace(curve.terms[0], knot_us=knot_us, us_per_byte=knot_us[-1] / KNOT_BYTES[-1])
    return replace(curve, terms=(in_windows, *curve.terms[1:]))
