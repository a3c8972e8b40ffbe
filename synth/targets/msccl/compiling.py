"""One schedule, lowered and priced for one call with whichever parameters are asked for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial

import msgspec
import numpy as np

from synth.arrays import Bools, Ints, group_rows
from synth.budget import Budget
from synth.costmodel.protocols import unsafe_protocols
from synth.errors import LimitError
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.schedule import Schedule
from synth.targets.call import Call
from synth.targets.msccl.lowering import CallLimits, Lowerer, Parameters, Sharing
from synth.targets.msccl.pricing.formula import price
from synth.targets.msccl.pricing.layout import lay_out
from synth.targets.msccl.program import Buffer, Program
from synth.targets.target import Compiled, Target
from synth.topology.model import Cluster, LinkKind


@dataclass(frozen=True, eq=False)
class Compiler:
    target: Target[Program]
    cluster: Cluster
    schedule: Schedule
    limits: CallLimits

    @staticmethod
    def of(target: Target[Program], cluster: Cluster, schedule: Schedule, call: Call) -> Compiler:
        return Compiler(target, cluster, schedule, CallLimits.on(cluster, call))

    def __post_init__(self) -> None:
        """Refuse what cannot fit, as far as the compact form shows it."""
        collective, limits, runtime = self.schedule.collective, self.limits, self.limits.runtime
        assert self.protocols
        if collective.kind not in runtime.collectives:
            raise LimitError(
                f"{runtime.target} has no {collective.kind}. Use --target torch or --target schedule."
            )
        if runtime.legacy and collective.kind is Kind.ALLTOALL and limits.call.in_place:
            raise LimitError("msccl-legacy refuses all-to-all in place. Use --out-of-place.")
        if runtime.legacy and collective.kind.reduces and limits.call.dtype.startswith("float8"):
            raise LimitError("msccl-legacy cannot sum float8. Use another --dtype, or --target msccl.")
        limits.require_ranks(collective.ranks)
        limits.require_chunks(collective.buffer_chunks)
        limits.require("thread blocks per GPU", self.peers, limits.blocks)
        limits.require_elements(self.peers + self.transfers, collective.ranks)

    @cached_property
    def peers(self) -> int:
        """The most that a rank sends to."""
        moves = self.schedule.by_sender
        return int(np.bincount(moves.src[group_rows(moves.src, moves.dst)[0]]).max(initial=0))

    @cached_property
    def transfers(self) -> int:
        """The most that a rank sends."""
        moves = self.schedule.by_sender
        return int(np.bincount(moves.src[moves.transfers()[0]]).max(initial=0))

    @cached_property
    def protocols(self) -> list[Protocol]:
        """Those that are safe here."""
        cluster, kind, wanted = self.cluster, self.schedule.collective.kind, self.limits.call.protocol
        unsafe = unsafe_protocols(cluster)
        if self.limits.runtime.legacy and cluster.gpu.generation not in ("volta", "ampere"):
            unsafe.setdefault(Protocol.LL128, "msccl-legacy enables it on Volta and Ampere only")
        if kind in (Kind.BROADCAST, Kind.REDUCE) and cluster.nodes > 1:
            unsafe[Protocol.SIMPLE] = f"the runtime hangs on {kind} between nodes"
        safe = [protocol for protocol in Protocol if protocol not in unsafe]
        if not safe:
            raise LimitError(
                f"No protocol serves: under Simple {unsafe[Protocol.SIMPLE]}, and under LL "
                f"{unsafe[Protocol.LL]}. Use --target torch."
            )
        if wanted in unsafe:
            raise LimitError(f"{wanted} cannot be used: {unsafe[wanted]}. Use {' or '.join(safe)}.")
        return [wanted] if wanted else safe

    @cached_property
    def _lowerer(self) -> Lowerer:
        return Lowerer(self.schedule, partial(crosses_network, self.cluster))

    def compile(self, parameters: Parameters, budget: Budget) -> Compiled:
        limits = self.limits
        program = replace(self._lowerer.lower(parameters, limits, budget), buffer_bytes=limits.buffer_bytes)
        layout, chunks = lay_out(self.cluster, program), program.buffer_length
        budget.spend(7 + len(program.steps) / 3300 + len(layout.waves) / 7)
        return Compiled(
            self.target,
            self.cluster,
            self.schedule,
            lowering=msgspec.to_builtins(parameters),
            curve=price(self.cluster, layout, limits.call.launch),
            build=lambda: program,
            protocol=program.protocol,
            channels=program.channels,
            blocks=int(np.diff(program.first_block).max()),
            multiple_of_elements=chunks,
            scratch_share=int(program.buffer_chunks[:, Buffer.SCRATCH].max()) / chunks,
            max_bytes=limits.runtime.iterations * chunks * limits.runtime.payload_bytes[program.protocol],
            alike_bytes=_alike_bytes(parameters, limits, chunks),
        )


def crosses_network(cluster: Cluster, src: Ints, dst: Ints) -> Bools:
    first, pair = group_rows(src, dst)
    return np.equal(cluster.paths(src[first], dst[first]).kind, LinkKind.NETWORK)[pair]


def _alike_bytes(parameters: Parameters, limits: CallLimits, chunks: int) -> range:
    """Thread blocks are shared only where that cannot hang, which depends on the chunks in a transfer."""
    runtime, protocol = limits.runtime, parameters.protocol
    if parameters.sharing is Sharing.NONE:
        return range(1 << 62)
    count = runtime.chunks_per_transfer(protocol, -(-limits.call.max_bytes // chunks))
    low, high = (runtime.payload_bytes[protocol] // each * chunks + 1 for each in (count + 1, count))
    return range(0 if count == runtime.count else low, 1 << 62 if count == 1 else high)
