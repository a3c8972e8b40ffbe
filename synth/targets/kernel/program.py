"""A kernel: a one-sided program of one thread block, with its lanes and its window."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import msgspec

from synth.errors import LimitError
from synth.kinds import TUNED_KINDS, Kind
from synth.schedule import Schedule
from synth.targets.kernel.contents import terms_of
from synth.targets.onesided.lowering import Abilities, Parameters, lower
from synth.targets.onesided.program import Program
from synth.targets.target import Lowering

FORMAT = 1
KINDS = (*TUNED_KINDS, Kind.BROADCAST)
LINE = 64  # bytes, as in operations.h
MAX_RANKS = 72
MAX_LANES = 64  # all must be resident at once, beside the job's own kernels
MAX_WINDOW_BYTES = 1 << 24
MAX_STEPS = 1 << 15  # a call's signals are numbered in 16 bits


class Kernel(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """It serves any size: each lane works through its part of every chunk, a window at a time."""

    format: int = FORMAT
    lanes: int
    window_bytes: int
    program: Program

    @property
    def arena_bytes(self) -> int:
        """The shared memory of each rank."""
        control_bytes = LINE * (1 + len(self.program.ranks) * channels(self.program))
        return LINE + self.lanes * (control_bytes + windows(self.program) * self.window_bytes)


def windows(program: Program) -> int:
    """Of scratch and packets, in one lane."""
    return (1 + program.double_buffered) * (program.scratch_chunks + 2 * program.packet_chunks)


def channels(program: Program) -> int:
    """To each peer."""
    ops = (op for rank in program.ranks for op in rank.blocks[0].ops)
    return max((channel.number + 1 for op in ops for channel in getattr(op, "channels", ())), default=0)


def program_of(schedule: Schedule, lowering: Lowering, in_place: bool) -> Program:
    """Or a `LimitError`. Peers reach only the arena, since a job's tensors are not shared."""
    collective = schedule.collective
    if collective.kind not in KINDS:
        raise LimitError(f"The kernel has no {collective.kind}. Use --target torch.")
    is_one_group = {len(group) for group in schedule.switch_groups.values()} == {collective.ranks}
    abilities = Abilities(blocks=1, switch=is_one_group, pipelines=False, ops_per_block=MAX_STEPS)
    given: dict[str, Any] = {
        each.name: lowering[each.name] for each in fields(Parameters) if each.name in lowering
    }
    program = lower(schedule, abilities, Parameters(**given), in_place)
    terms_of(program)
    return program


def kernel_of(program: Program, lowering: Lowering) -> Kernel:
    return Kernel(lanes=int(lowering["lanes"]), window_bytes=int(lowering["window_bytes"]), program=program)
