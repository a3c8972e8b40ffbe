"""What the executor can run for a call, and how a lowered program is fitted to its scratch and its limits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from synth.costmodel.switches import unserved
from synth.errors import InputError, LimitError
from synth.protocols import Protocol
from synth.schedule import Schedule
from synth.targets.call import Call, Finding
from synth.targets.mscclpp import limits, rules
from synth.targets.mscclpp.program import ExecutionPlan
from synth.targets.mscclpp.writer import Layout, execution_plan
from synth.targets.onesided.lowering import Abilities, Parameters
from synth.targets.onesided.program import Buffer, Program
from synth.targets.onesided.search import Choice, Shape
from synth.targets.target import Compiled, Target
from synth.topology.model import Cluster
from synth.units import ELEMENT_BYTES

UNCALIBRATED = "The time of an MSCCL++ plan is uncalibrated: there is no public data for its executor."

_LANES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128)  # each is lowered to the nearest that divides the message
_WINDOWS = tuple(1 << power for power in range(22, 12, -1))
_MAX_OPS = 1 << 19  # in the whole file, which every rank reads again for each new size
_MAX_MOVES = 1 << 21
_PACKET_SCRATCH_BYTES = 1 << 30  # the executor allocates it again for each pair of buffers
_SIZE_SPREAD = 16  # the least ratio of sizes over which plain scratch is kept clear of packets


def max_peers(cluster: Cluster, call: Call) -> int | None:
    if call.protocol is Protocol.LL128:
        raise InputError("MSCCL++ has the protocols Simple and LL only. Name one, or leave --protocol out.")
    if call.protocol is Protocol.LL and call.launch == "graph":
        raise InputError("A graph would replay the flag of MSCCL++'s packets, so they are stale. Use Simple.")
    if call.size_bytes % limits.ALIGNMENT_BYTES:
        raise LimitError(
            f"MSCCL++ takes only multiples of {limits.ALIGNMENT_BYTES} bytes, its buffer alignment. "
            f"Ask for {call.size_bytes + -call.size_bytes % limits.ALIGNMENT_BYTES} bytes."
        )
    call.require("bytes in a buffer", call.max_bytes, limits.BUFFER_BYTES, "Lower --size or --max-size.")
    return min(limits.PORT_BUFFERS, _blocks(cluster, call) * limits.CHANNELS_PER_BLOCK // 2)


def fits(chunks: int, call: Call) -> bool:
    return call.size_bytes % (chunks * limits.ALIGNMENT_BYTES) == 0


@dataclass(frozen=True, eq=False)
class Executor:
    """The search's `Runner`, for one schedule."""

    cluster: Cluster
    call: Call
    schedule: Schedule
    prefix: str = "mscclpp"
    _sizes: list[tuple[Program, tuple[int, int]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        schedule, call = self.schedule, self.call
        if schedule.collective.pieces is not None:
            raise LimitError("MSCCL++ plans have equal chunks. Use --target torch for an uneven all-to-all.")
        if schedule.collective.kind.reduces and call.dtype not in limits.SUMMED_TYPES:
            raise LimitError(
                f"MSCCL++ cannot sum {call.dtype}: it has no kernel for fp8, int8 or 64-bit types on every "
                f"GPU. Use one of {', '.join(limits.SUMMED_TYPES)}, or another target."
            )
        max_peers(self.cluster, call)
        self.call.require(
            "moves", len(schedule.moves) * schedule.symmetry.order, _MAX_MOVES, "Use --target torch."
        )

    def abilities(self, parameters: Parameters) -> Abilities:
        call, in_ring = self.call, bool(parameters.pipelined and parameters.slots)
        return Abilities(
            blocks=_blocks(self.cluster, call),
            direct=call.registered and not in_ring and not self._switches,
            ports=True,
            packets=call.launch != "graph",
            switch=self._switches,
            double_buffers=False,
            any_move=False,
            fuses=not in_ring,
            ops_per_block=limits.OPS_PER_BLOCK - parameters.pipelined,
            channels_per_block=limits.CHANNELS_PER_BLOCK,
            fan=limits.CHANNELS_PER_OP,
        )

    @cached_property
    def _switches(self) -> bool:
        if not self.schedule.moves.switched.any() or (
            self.call.dtype == "uint8" and self.schedule.collective.kind.reduces
        ):
            return False
        return unserved(self.cluster, self.schedule.switch_groups.values()) is None

    def shapes(self, program: Program) -> list[Shape]:
        most = max(1, min(_LANES[-1], *(limit // max(needed, 1) for _, needed, limit in self.needs(program))))
        dividing = [n for n in range(1, most + 1) if n == 1 or fits(n * program.buffer_chunks, self.call)]
        shapes, refusals = [], []
        for lanes in sorted({max(n for n in dividing if n <= wanted) for wanted in _LANES}):
            windows = _WINDOWS if program.pipelined else (0,)
            if program.slots:
                widest = _ring(program.scratch_chunks * lanes, program.slots)[1]
                windows = tuple(widest >> k for k in range(5) if not k or (widest >> k) % _WINDOWS[-1] == 0)
            for window_bytes in windows:
                try:
                    layout = self.layout(program, lanes, window_bytes, searching=True)
                    if window_bytes and not layout.shared and self._ring_suffices(program):
                        raise LimitError("Within a domain, a pipeline keeps to the executor's own scratch.")
                    shapes.append((lanes, window_bytes))
                except LimitError as refusal:
                    refusals.append(refusal)
        if not shapes:
            raise refusals[0]
        return shapes

    def _ring_suffices(self, program: Program) -> bool:
        """Scratch of a plan's own can hang a call. Only the network's long messages are worth that."""
        allowed = (self.call.max_scratch_bytes or math.inf) >= limits.REUSED_SCRATCH_BYTES
        return allowed and not self.call.registered and len(self.cluster.levels) == 1

    def _lane_size(self, program: Program) -> tuple[int, int]:
        if not self._sizes or self._sizes[0][0] is not program:
            self._sizes[:] = [(program, _lane_size(program))]
        return self._sizes[0][1]

    def needs(self, program: Program) -> list[tuple[str, int, int]]:
        """What one lane takes, and how much of it there is."""
        ports, ops = self._lane_size(program)
        return [
            ("thread blocks", program.blocks, _blocks(self.cluster, self.call)),
            ("port channels", ports, limits.PORT_CHANNELS),
            ("operations", ops, _MAX_OPS),
            ("lanes", 1, self.call.max_channels or _MAX_OPS),
        ]

    def layout(self, program: Program, lanes: int, window_bytes: int, searching: bool = False) -> Layout:
        call, chunks = self.call, program.buffer_chunks * lanes
        for what, needed, limit in () if searching and lanes > 1 else self.needs(program):
            self.call.require(what, needed * lanes, limit, "Try another algorithm, or --target torch.")
        if not fits(chunks, call):
            raise LimitError(
                f"The size is no multiple of {limits.ALIGNMENT_BYTES} bytes for each chunk. Round it."
            )
        scratch_chunks = program.scratch_chunks * lanes
        first_packet = 0
        remedy = "Lower --size or --max-size."
        most_bytes = call.max_scratch_bytes or 1 << 62
        if program.packet_chunks:
            # Plain data that a larger call leaves behind could pass for a flag in a smaller one.
            spread = max(_SIZE_SPREAD, call.max_bytes / max(call.min_bytes, chunks * limits.ALIGNMENT_BYTES))
            first_packet = math.ceil(scratch_chunks * spread / 2)
            scratch_chunks = first_packet + program.packet_chunks * lanes
        shared = not program.packet_chunks and not (
            call.registered and any(span.buffer < Buffer.SCRATCH for _, span in rules.exposed(program))
        )
        if program.slots:
            scratch_chunks, widest = _ring(scratch_chunks, program.slots)
            if not window_bytes or widest % window_bytes:
                raise LimitError("The window does not fit the executor's scratch. Make the plan again.")
        else:
            shared &= scratch_chunks * (call.max_bytes // chunks) <= limits.REUSED_SCRATCH_BYTES <= most_bytes
        layout = Layout(
            lanes,
            window_bytes,
            scratch_chunks,
            first_packet,
            shared or not (scratch_chunks or call.registered),
            min(call.min_bytes, limits.MIN_SIZE_BYTES),
            call.max_bytes,
        )
        fixed_bytes, share = _scratch(program, layout)
        scratch_bytes = fixed_bytes + math.ceil(share * call.max_bytes)
        self.call.require("bytes of scratch", scratch_bytes, most_bytes, "Raise --max-scratch.")
        self.call.require("bytes of scratch", scratch_bytes, _most_scratch_bytes(program), remedy)
        if window_bytes:
            self.call.require("rounds", -(-call.max_bytes // chunks // window_bytes), limits.ROUNDS, remedy)
        return layout

    def compiled(self, target: Target[ExecutionPlan], choice: Choice) -> Compiled:
        program, call = choice.formula.program, self.call
        layout = self.layout(program, choice.lanes, choice.window_bytes)
        chunks, (fixed_bytes, share) = program.buffer_chunks * layout.lanes, _scratch(program, layout)
        min_bytes, max_bytes = 0, _most_scratch_bytes(program) / share if share else math.inf
        if layout.window_bytes:
            max_bytes = min(max_bytes, limits.ROUNDS * layout.window_bytes * chunks)
        if layout.first_packet:
            min_bytes, max_bytes = call.size_bytes // 4, min(max_bytes, call.size_bytes // 4 * _SIZE_SPREAD)
        alike_bytes = range(1 << 62)
        if layout.shared and layout.scratch_chunks and not program.slots:
            alike_bytes = range(limits.REUSED_SCRATCH_BYTES // layout.scratch_chunks * chunks + 1)
        return _Compiled(
            target,
            self.cluster,
            self.schedule,
            choice.lowering,
            choice.formula.curve(layout.lanes, layout.window_bytes),
            partial(execution_plan, program, layout, self.schedule.algorithm),
            chunks * limits.ALIGNMENT_BYTES // ELEMENT_BYTES[call.dtype],
            Protocol.LL if program.packet_chunks else Protocol.SIMPLE,
            channels=layout.lanes,
            blocks=layout.lanes * program.blocks,
            scratch_share=share,
            scratch_fixed_bytes=fixed_bytes,
            min_bytes=min_bytes,
            max_bytes=max_bytes,
            alike_bytes=alike_bytes,
            warnings=tuple(self._warnings(program)),
            sample=partial(execution_plan, program, _two_lanes(layout), ""),
        )

    def _warnings(self, program: Program) -> Iterator[str]:
        yield UNCALIBRATED
        if self.call.dtype not in limits.SUMMED_TYPES:
            yield f"The executor has no kernel for {self.call.dtype}. Pass the buffers to it as uint8."
        if self._lane_size(program)[0] and self.cluster.nics_per_node != self.cluster.gpus_per_node:
            yield "The executor gives GPU k of a node its NIC k, but these nodes have no NIC for each GPU."


@dataclass(frozen=True, eq=False, kw_only=True)
class _Compiled(Compiled):
    sample: Callable[[], ExecutionPlan]
    """The same plan with two lanes at most. Lanes share nothing, so its proof holds for any number."""

    def verify(self) -> list[Finding]:
        sample = self.sample() if self.channels > 2 else None
        findings = rules.verify_plan(self.program, self.cluster, same_bits=True, sample=sample)
        return findings + [Finding("target", text, warning=True) for text in self.warnings]


def _lane_size(program: Program) -> tuple[int, int]:
    """The port channels of the busiest rank, and the operations of all."""
    ports = max(sum(channel.port for channel in ends) for ends in program.channel_ends())
    return ports, sum(len(block.ops) for rank in program.ranks for block in rank.blocks)


def _two_lanes(layout: Layout) -> Layout:
    """Its chunks keep their length, and a ring its slots."""
    if layout.lanes <= 2:
        return layout
    low, high = (2 * each // layout.lanes for each in (layout.min_bytes, layout.max_bytes))
    return replace(layout, lanes=2, min_bytes=low, max_bytes=high)


def _ring(scratch_chunks: int, slots: int) -> tuple[int, int]:
    """The chunks to declare, so that each one's part of the reused scratch is whole slots; and a slot."""
    for chunks in range(max(scratch_chunks, 1), 2 * scratch_chunks + 2):
        if (part_bytes := limits.slot_bytes(chunks)) % (slots * 128) == 0:
            return chunks, part_bytes // slots
    raise LimitError(f"The executor's scratch cannot be cut into {slots} slots. Make the plan again.")


def _scratch(program: Program, layout: Layout) -> tuple[int, float]:
    """What the loader allocates: bytes, and bytes for each byte of the message.

    It scales the allocation that holds the input, which in place is the larger buffer.
    """
    if layout.shared:
        return limits.REUSED_SCRATCH_BYTES * bool(layout.scratch_chunks), 0.0
    chunks = layout.scratch_chunks << bool(program.packet_chunks) << program.double_buffered
    return 0, chunks / layout.lanes / (program.input_chunks if program.in_place else program.buffer_chunks)


def _most_scratch_bytes(program: Program) -> int:
    return _PACKET_SCRATCH_BYTES if program.packet_chunks else limits.BUFFER_BYTES


def _blocks(cluster: Cluster, call: Call) -> int:
    return min(cluster.gpu.multiprocessors, call.max_blocks or cluster.gpu.multiprocessors)
