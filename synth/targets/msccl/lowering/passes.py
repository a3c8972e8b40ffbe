"""The passes from a schedule to a program, in order."""

from __future__ import annotations

import numpy as np

from synth.arrays import Ints
from synth.collective import Collective
from synth.schedule import Schedule
from synth.targets.msccl.limits import LIMITS, size_ratio
from synth.targets.msccl.lowering import lanes, layout, numbering, steps, tasks, timetable, values, versions
from synth.targets.msccl.lowering.parameters import ANOTHER_PLAN, Parameters, Room
from synth.targets.msccl.program import NONE, Blocks, Program, Steps


class Lowerer:
    """Lowers one schedule, and remembers the passes that tries have in common."""

    def __init__(self, schedule: Schedule, far: layout.Far) -> None:
        self.schedule, self.far = numbering.renumbered(schedule), far
        self._versions: versions.Versions | None = None
        self._runs: dict[object, tasks.Runs] = {}
        self._tasks: dict[object, tasks.Tasks] = {}

    def lower(self, parameters: Parameters, room: Room) -> Program:
        """The program, or a `LimitError`."""
        call, collective = room.call, self.schedule.collective
        chunks = collective.buffer_chunks * parameters.slices
        room.require_chunks(chunks)
        iterations = -(-call.max_bytes // (chunks * room.limits.payload_bytes[parameters.protocol]))
        room.require("iterations", iterations, room.limits.iterations, "Lower --max-size, or use Simple.")
        work = self._cut(parameters, room)
        scratch = work.scratch_chunks(collective.ranks)
        blocks, program_steps = _arrange(work, collective, parameters, room, scratch)
        program_steps, scratch = steps.drop_unused_scratch(program_steps, blocks, scratch * parameters.slices)
        _check_size(blocks, program_steps, int(scratch.max()), chunks, room, collective.ranks)
        lengths = np.array([collective.input_chunks, collective.output_chunks]) * parameters.slices
        return Program(
            name=f"{collective.kind} {self.schedule.algorithm}",
            target=call.target,
            kind=collective.kind,
            protocol=parameters.protocol,
            ranks=collective.ranks,
            channels=int(blocks.channel.max()) + 1,
            chunks=chunks // size_ratio(collective.kind, collective.ranks),
            in_place=call.in_place,
            out_of_place=not call.in_place,
            min_bytes=call.min_bytes,
            max_bytes=call.max_bytes,
            buffer_chunks=np.column_stack([np.tile(lengths, (collective.ranks, 1)), scratch]),
            blocks=blocks,
            steps=program_steps,
            root=collective.root,
        )

    def _cut(self, parameters: Parameters, room: Room) -> tasks.Tasks:
        collective = self.schedule.collective
        seam = collective.split if parameters.slices > 1 and collective.kind.shared_out else 0
        buffered = parameters.buffered and collective.kind.reduces
        key = (room.call.target, room.call.in_place, seam, buffered, parameters.packed)
        count = min(parameters.count, room.limits.count)
        if key not in self._runs:
            self._runs[key] = self._find_runs(*key)
        if (key, count) not in self._tasks:
            self._tasks[key, count] = tasks.cut_tasks(self._runs[key], count)
        return self._tasks[key, count]

    def _find_runs(self, target: str, in_place: bool, seam: int, buffered: bool, packed: bool) -> tasks.Runs:
        if self._versions is None:
            self._versions = versions.trace(self.schedule)
        traced, limits = self._versions, LIMITS[target]
        lands = traced.ordered | (traced.operands > (1 if buffered else len(traced))) | (not limits.fuses)
        if packed:
            lands[traced.target[self.far(traced.rank[traced.source], traced.rank[traced.target])]] = True
        sums = traced.operands > 0
        placed, read_at = values.place(traced, in_place)
        placed = values.add_chained_sums(placed, traced, read_at, sums & ~lands)
        placed = values.add_buffered_sums(placed, traced, read_at, sums & lands, limits.fused_reductions)
        if packed:
            placed = layout.pack(placed, self.far, seam)
        return tasks.find_runs(layout.lay_out(placed, self.far), traced.final, seam)


def _arrange(
    work: tasks.Tasks, collective: Collective, parameters: Parameters, room: Room, scratch: Ints
) -> tuple[Blocks, Steps]:
    """Deal the tasks out to blocks, and again with more lanes wherever a block gets too many steps."""
    if not len(work):
        none = np.zeros(0, np.int32)
        return Blocks(*np.array([[0], [NONE], [NONE], [0]])), Steps(*[none] * 9, none != 0)
    limit, slices = room.limits.steps, parameters.slices
    chunk_bytes = -(-room.call.max_bytes // (collective.buffer_chunks * slices))
    stages = lanes.find_stages(work, parameters.stages, collective.ranks)
    mates = lanes.find_mates(work, stages, parameters, room, chunk_bytes)
    least = -(-stages.tasks * slices // limit) * (
        parameters.helpers | ~stages.local | (collective.ranks == 1)
    )
    while True:
        opened = lanes.open_lanes(stages, mates, least, parameters, room, collective.ranks)
        times = timetable.make_timetable(work, stages, opened.width, parameters)
        ends = steps.fuse(steps.order_ends(work, stages, opened, mates, times), work, stages, mates)
        waits = steps.find_waits(ends, work)
        nops = np.diff(waits[0], prepend=-1) == 0
        length = np.bincount(
            np.concatenate([ends.block, ends.block[waits[0][nops]]]), minlength=len(opened.blocks)
        )
        if length.max() <= limit:
            return opened.blocks, steps.write_steps(
                ends, work, waits, opened.blocks, collective.split, scratch
            )
        worst = np.zeros(len(stages), np.int64)
        np.maximum.at(worst, stages.of_task[ends.task], length[ends.block])
        wanted = np.minimum(-(-np.maximum(opened.width, 1) * worst // limit), stages.jobs * slices)
        wider = np.where(worst > limit, np.maximum(least, wanted), least)
        if np.array_equal(wider, least):
            room.require("steps per thread block", length.max(), limit, ANOTHER_PLAN)
        least = wider


def _check_size(
    blocks: Blocks, program_steps: Steps, scratch: int, chunks: int, room: Room, ranks: int
) -> None:
    call, limits = room.call, room.limits
    elements = np.bincount(blocks.rank, np.bincount(program_steps.block, minlength=len(blocks)) + 1).max()
    room.require_elements(elements, ranks)
    room.require("chunks in a buffer", scratch, limits.offset + 1, ANOTHER_PLAN)
    if call.max_scratch_bytes is not None:
        needed = -(-scratch * call.max_bytes // chunks)
        room.require(
            "scratch bytes", needed, call.max_scratch_bytes, "Raise --max-scratch, or lower --max-size."
        )
