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
from synth.targets.msccl.lowering import Lowerer, Parameters, Room, Sharing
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
    room: Room

    @staticmethod
    def of(target: Target[Program], cluster: Cluster, schedule: Schedule, call: Call) -> Compiler:
        return Compiler(target, cluster, schedule, Room.on(cluster, call))

    def __post_init__(self) -> None:
        """Refuse what cannot fit, as far as the compact form shows it."""
        collective, room, limits = self.schedule.collective, self.room, self.room.limits
        assert self.protocols
        if collective.kind not in limits.collectives:
            raise LimitError(
                f"{limits.target} has no {collective.kind}. Use --target torch or --target schedule."
            )
        if limits.legacy and collective.kind is Kind.ALLTOALL and room.call.in_place:
            raise LimitError("msccl-legacy refuses all-to-all in place. Use --out-of-place.")
        if limits.legacy and collective.kind.reduces and room.call.dtype.startswith("float8"):
            raise LimitError("msccl-legacy cannot sum float8. Use another --dtype, or --target msccl.")
        room.require_ranks(collective.ranks)
        room.require_chunks(collective.buffer_chunks)
        room.require("thread blocks per GPU", self.peers, room.blocks)
        room.require_elements(self.peers + self.transfers, collective.ranks)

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
        cluster, kind, wanted = self.cluster, self.schedule.collective.kind, self.room.call.protocol
        unsafe = unsafe_protocols(cluster)
        if self.room.limits.legacy and cluster.gpu.generation not in ("volta", "ampere"):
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
        room = self.room
        program = replace(self._lowerer.lower(parameters, room, budget), buffer_bytes=room.buffer_bytes)
        layout, chunks = lay_out(self.cluster, program), program.buffer_length
        budget.spend(7 + len(program.steps) / 3300 + len(layout.waves) / 7)
        return Compiled(
            self.target,
            self.cluster,
            self.schedule,
            lowering=msgspec.to_builtins(parameters),
            curve=price(self.cluster, layout, room.call.launch),
            build=lambda: program,
            protocol=program.protocol,
            channels=program.channels,
            blocks=int(np.diff(program.first_block).max()),
            multiple_of_elements=chunks,
            scratch_share=int(program.buffer_chunks[:, Buffer.SCRATCH].max()) / chunks,
            max_bytes=room.limits.iterations * chunks * room.limits.payload_bytes[program.protocol],
            alike_bytes=_alike_bytes(parameters, room, chunks),
        )


def crosses_network(cluster: Cluster, src: Ints, dst: Ints) -> Bools:
    first, pair = group_rows(src, dst)
    return np.equal(cluster.paths(src[first], dst[first]).kind, LinkKind.NETWORK)[pair]


def _alike_bytes(parameters: Parameters, room: Room, chunks: int) -> range:
    """Thread blocks are shared only where that cannot hang, which depends on the chunks in a transfer."""
    limits, protocol = room.limits, parameters.protocol
    if parameters.sharing is Sharing.NONE:
        return range(1 << 62)
    count = limits.chunks_per_transfer(protocol, -(-room.call.max_bytes // chunks))
    low, high = (limits.payload_bytes[protocol] // each * chunks + 1 for each in (count + 1, count))
    return range(0 if count == limits.count else low, 1 << 62 if count == 1 else high)
