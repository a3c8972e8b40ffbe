"""The passes from a schedule to a program, in order.

1. `numbering` renumbers an allreduce's chunks if that makes transfers contiguous, and cuts chunks into parts.
2. `synth.targets.versions` names each value that a rank holds of a chunk.
3. `values` puts each value in the input, the output or scratch, and spells out the sums.
4. `layout` orders scratch by transfer, and adds the copies that pack a network transfer.
5. `tasks` coalesces contiguous chunks into messages, copies and additions, and finds what each needs.
6. `lanes` gives each connection channels and blocks, in proportion to its load.
7. `timetable` puts all slices of all tasks in one order.
8. `ordering` sorts each block's steps, fuses a receive with the send after it, and drops implied waits.
9. `steps` writes offsets, waits, `nop` steps and signals.

These rules make the result correct over the plan's whole range of sizes. The verifier checks it all the same.

- All blocks of all ranks follow one order. A block both sends and receives only if each message fits its
  connection at the largest size. A step is fused, or a receive put off, only if two messages fit.
- A place is written again only by data that descends from its one reader. Any other input is copied away
  first.
- Every operand from another block is waited for, since LL reads an operand before its message has come.
- The loader merges neighbouring `re` steps. So a pass over a sum has at most 15, of one count, and waits only
  before the first. A signal separates two passes.
- A sum that several ranks form takes its operands by rank, grouped alike everywhere. Where the runtime might
  regroup them, each is added on its own.
"""

from __future__ import annotations

from dataclasses import fields, replace

import numpy as np

from synth.arrays import Ints
from synth.budget import Budget
from synth.collective import Collective
from synth.protocols import Protocol
from synth.schedule import Schedule
from synth.targets.msccl.limits import size_ratio
from synth.targets.msccl.lowering.lanes import Lanes, find_mates, find_stages, open_lanes
from synth.targets.msccl.lowering.layout import Far, lay_out, pack
from synth.targets.msccl.lowering.numbering import refined, renumbered
from synth.targets.msccl.lowering.ordering import Ends, find_waits, fuse, order_ends
from synth.targets.msccl.lowering.parameters import CallLimits, Parameters
from synth.targets.msccl.lowering.steps import Slicing, drop_unused_scratch, sums_may_differ, write_steps
from synth.targets.msccl.lowering.tasks import Runs, Tasks, cut_tasks, find_runs
from synth.targets.msccl.lowering.timetable import make_timetable
from synth.targets.msccl.lowering.values import add_buffered_sums, add_chained_sums, place
from synth.targets.msccl.program import NONE, Blocks, Program, Steps
from synth.targets.versions import Versions, trace


def _is_small(schedule: Schedule) -> bool:
    """Whether its passes are worth the memory that keeping them takes."""
    return len(schedule.moves) * schedule.symmetry.order <= 1 << 15


class Lowerer:
    """Lowers one schedule, and remembers the passes that tries have in common."""

    def __init__(self, schedule: Schedule, far: Far) -> None:
        self.schedule, self._far = renumbered(schedule), far
        self._versions: dict[int, Versions] = {}
        self._tasks: dict[object, Tasks] = {}

    def lower(self, parameters: Parameters, limits: CallLimits, budget: Budget) -> Program:
        """The program, or a `LimitError`."""
        call, collective, thickness = limits.call, self.schedule.collective, int(parameters.thickness.sum())
        collective = replace(collective, split=collective.split * parameters.parts)
        chunks = collective.buffer_chunks * thickness
        limits.require_chunks(chunks)
        limits.require_iterations(chunks, parameters.protocol)
        tasks = self._cut(parameters, limits, budget)
        blocks, steps, scratch = _arrange(tasks, collective, self._far, parameters, limits, budget)
        limits.require_scratch(int(scratch.max()), chunks)
        lengths = np.array([collective.input_chunks, collective.output_chunks]) * thickness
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
            steps=steps,
            root=collective.root,
        )

    def _cut(self, parameters: Parameters, limits: CallLimits, budget: Budget) -> Tasks:
        collective, parts = self.schedule.collective, parameters.parts
        seam = collective.split * parts if parameters.slices > 1 and collective.kind.shared_out else 0
        count = min(parameters.count * parts, limits.runtime.count // int(parameters.thickness.max()))
        key = (parts, limits.call.target, limits.call.in_place, seam, parameters.buffered, parameters.packed)
        if (key, count) not in self._tasks:
            if not _is_small(self.schedule):
                self._tasks.clear()
            if parts not in self._versions:
                self._versions[parts] = trace(refined(self.schedule, parts))
            runs = _find_runs(self._versions[parts], self._far, seam, parameters, limits)
            budget.spend(2 + len(runs.values) / 1800)
            self._tasks[key, count] = cut_tasks(runs, count, count if parts == 1 else 1)
        return self._tasks[key, count]


def _find_runs(versions: Versions, far: Far, seam: int, parameters: Parameters, limits: CallLimits) -> Runs:
    """The passes over single chunks."""
    sums = versions.operands > 0
    lands = versions.ordered | (parameters.buffered & (versions.operands > 1)) | (not limits.runtime.fuses)
    if parameters.packed:
        lands[versions.target[far(versions.rank[versions.source], versions.rank[versions.target])]] = True
    values, read_at = place(versions, limits.call.in_place)
    values = add_chained_sums(values, versions, read_at, sums & ~lands)
    values = add_buffered_sums(values, versions, read_at, sums & lands, limits.runtime.fused_reductions)
    if parameters.packed:
        values = pack(values, far, seam)
    return find_runs(lay_out(values, far), versions.final, seam)


def _arrange(
    tasks: Tasks, collective: Collective, far: Far, parameters: Parameters, limits: CallLimits, budget: Budget
) -> tuple[Blocks, Steps, Ints]:
    """The blocks, their steps, and each rank's scratch chunks."""
    ranks, scratch = collective.ranks, tasks.scratch_chunks(collective.ranks)
    if not len(tasks):  # one rank, in place: the runtime still needs a block to launch
        nothing = np.zeros((len(fields(Steps)), 0), np.int32)
        idle = Blocks(*np.array([[0], [NONE], [NONE], [0]]))
        return idle, replace(Steps(*nothing), signals=np.zeros(0, bool)), scratch
    limits.require_elements(int(np.bincount(tasks.receiver).max()) * parameters.slices, ranks)
    lanes, ends, waits = _spread(tasks, collective, far, parameters, limits, budget)
    blocks, thickness = lanes.blocks, int(parameters.thickness.sum())
    least_chunk_bytes = limits.call.min_bytes // (collective.buffer_chunks * thickness)
    at_risk = parameters.protocol is Protocol.SIMPLE and sums_may_differ(ends, tasks, least_chunk_bytes)
    slicing = Slicing(parameters.thickness, collective.split, scratch)
    steps = write_steps(ends, tasks, waits, blocks, slicing, unmerged=tasks.ordered & at_risk)
    return blocks, *drop_unused_scratch(steps, blocks, scratch * thickness)


def _spread(
    tasks: Tasks, collective: Collective, far: Far, parameters: Parameters, limits: CallLimits, budget: Budget
) -> tuple[Lanes, Ends, tuple[Ints, Ints]]:
    """Deal the tasks out to blocks, and again with more lanes wherever a block gets too many steps."""
    limit, slices, ranks = limits.runtime.steps, parameters.slices, collective.ranks
    chunk_bytes = -(-limits.call.max_bytes // (collective.buffer_chunks * int(parameters.thickness.sum())))
    stages = find_stages(tasks, parameters.stages, ranks, far)
    mates = find_mates(tasks, stages, parameters, limits, chunk_bytes)
    hosted = stages.local & (not parameters.helpers and ranks > 1)
    least = np.where(hosted, 0, -(-stages.tasks * slices // limit))
    while True:
        lanes = open_lanes(stages, mates, least, parameters, limits, ranks)
        budget.spend(5 + len(tasks) * slices * (1 + parameters.paced) / 2000)
        timetable = make_timetable(tasks, stages, lanes.width, parameters)
        ends = fuse(order_ends(tasks, stages, lanes, mates, timetable), tasks, stages, mates)
        waits = find_waits(ends, tasks)
        lengths = _lengths(ends, waits[0], lanes.blocks)
        limits.require_elements(int(np.bincount(lanes.blocks.rank, lengths + 1).max()), ranks)
        if lengths.max() <= limit:
            return lanes, ends, waits
        longest = np.zeros(len(stages), np.int64)
        np.maximum.at(longest, stages.of_task[ends.task], lengths[ends.block])
        wanted = np.minimum(-(-lanes.width * longest // limit), stages.jobs * slices)
        wider = np.maximum(least, wanted)  # also keeps the other stages from giving up lanes that they need
        if np.array_equal(wider, least):
            limits.require("steps per thread block", lengths.max(), limit)
        least = wider


def _lengths(ends: Ends, waiter: Ints, blocks: Blocks) -> Ints:
    """The steps of each block: all but one of a step's waits take a `nop`."""
    nops = waiter[np.diff(waiter, prepend=-1) == 0]
    return np.bincount(np.concatenate([ends.block, ends.block[nops]]), minlength=len(blocks))
