"""A kernel: a one-sided program of one thread block, with its lanes and its window."""

from __future__ import annotations

import msgspec

from synth.errors import InputError
from synth.kinds import TUNED_KINDS, Kind
from synth.schedule import Schedule
from synth.targets.onesided.lowering import Abilities, lower
from synth.targets.onesided.program import Program
from synth.targets.onesided.search import stored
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
    ops = (op for rank in program.ranks for block in rank.blocks for op in block.ops)
    return max((channel.number + 1 for op in ops for channel in getattr(op, "channels", ())), default=0)


def abilities_for(schedule: Schedule) -> Abilities:
    """Peers reach only the arena, since a job's tensors are not shared."""
    if schedule.collective.kind not in KINDS:
        raise InputError(f"The kernel has no {schedule.collective.kind}. Use --target torch.")
    is_one_group = {len(group) for group in schedule.switch_groups.values()} == {schedule.collective.ranks}
    return Abilities(blocks=1, switch=is_one_group, pipelines=False, ops_per_block=MAX_STEPS)


def kernel_of(schedule: Schedule, lowering: Lowering, in_place: bool) -> Kernel:
    """It is not verified yet."""
    parameters, (lanes, window_bytes) = stored(lowering)
    program = lower(schedule, abilities_for(schedule), parameters, in_place)
    return Kernel(lanes=lanes, window_bytes=window_bytes, program=program)
