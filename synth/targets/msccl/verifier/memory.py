"""The memory that a program touches, as one row of cells, and an order in which its steps can run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import SupportsIndex

import numpy as np

from synth.arrays import Bools, Ints, ranges, runs
from synth.targets.call import Finding
from synth.targets.msccl.matching import Matching
from synth.targets.msccl.program import READS, RECEIVES, REDUCES, SENDS, WRITES, Buffer, Op, Program

_BATCH_CELLS = 1 << 18


@dataclass(frozen=True, eq=False)
class Memory:
    """A cell is one chunk of one rank's buffers or, after all of those, one chunk of a message."""

    program: Program
    matching: Matching
    wave: Ints
    in_place: bool

    @cached_property
    def start(self) -> Ints:
        """[rank, Buffer]: the first cell of each buffer. In place, the smaller one lies inside the larger."""
        program, (inputs, outputs) = self.program, buffer_lengths(self.program)
        rank = np.arange(program.ranks)[:, None]
        if not self.in_place:
            return rank * self.rank_cells + (0, inputs, inputs + outputs)
        share = np.array([inputs * (inputs < outputs), outputs * (outputs < inputs), 0])
        return np.asarray(rank * (self.rank_cells + share) + (0, 0, max(inputs, outputs)))

    @cached_property
    def rank_cells(self) -> int:
        steps, lengths = self.program.steps, buffer_lengths(self.program)
        # Scratch that nothing writes may be read, which is a fault, so reads count too.
        scratch = 0
        for used, buffer, offset in (
            (READS, steps.src_buffer, steps.src_offset),
            (WRITES, steps.dst_buffer, steps.dst_offset),
        ):
            ends = (offset.astype(np.int32) + steps.count)[used[steps.op] & (buffer == Buffer.SCRATCH)]
            scratch = max(scratch, int(ends.max(initial=0)))
        return scratch + (max(lengths) if self.in_place else sum(lengths))

    @property
    def buffer_cells(self) -> int:
        return self.rank_cells * self.program.ranks

    @property
    def cells(self) -> int:
        return int(self.message[-1])

    @cached_property
    def src(self) -> Ints:
        """The first cell that each step reads, if it reads."""
        return self._cell(self.program.steps.src_buffer, self.program.steps.src_offset)

    @cached_property
    def dst(self) -> Ints:
        """The first cell that each step writes, if it writes."""
        return self._cell(self.program.steps.dst_buffer, self.program.steps.dst_offset)

    @cached_property
    def message(self) -> Ints:
        """The first cell of each step's outgoing message, and then the number of cells."""
        steps = self.program.steps
        return np.append(self.buffer_cells, steps.count * SENDS[steps.op]).cumsum().astype(np.int32)

    @cached_property
    def batches(self) -> list[tuple[Op, Ints]]:
        """Steps of one type that do not follow each other, after all the steps that they follow."""
        steps = self.program.steps
        rows = np.flatnonzero(steps.op != Op.NOP).astype(np.int32)
        key = self.wave[rows].astype(np.int64) * len(Op) + steps.op[rows]
        order = np.argsort(key.astype(np.min_scalar_type(key.max(initial=0))), kind="stable")
        rows, key = rows[order], key[order]
        key += steps.count[rows].cumsum() // _BATCH_CELLS
        return [(Op(steps.op[rows[batch.start]]), rows[batch]) for batch in runs(key)]

    def operands(self, op: Op, rows: Ints) -> list[Ints]:
        """The cells that a batch copies, or the two sets of cells that it adds."""
        first = self.message[self.matching.sender[rows]] if RECEIVES[op] else self.src[rows]
        second = [(self.dst if op is Op.RE else self.src)[rows]] if REDUCES[op] else []
        return [ranges(start, self.program.steps.count[rows]) for start in (first, *second)]

    def results(self, op: Op, rows: Ints) -> list[Ints]:
        """The cells that a batch's result goes to."""
        starts = [start for start, used in ((self.dst, WRITES), (self.message, SENDS)) if used[op]]
        return [ranges(start[rows], self.program.steps.count[rows]) for start in starts]

    def buffer(self, rank: int, buffer: Buffer) -> slice:
        """The cells of a rank's input or output."""
        start = int(self.start[rank, buffer])
        return slice(start, start + buffer_lengths(self.program)[buffer])

    def cell_name(self, row: SupportsIndex, cell: SupportsIndex) -> str:
        """Such as `o[3]`, in the words of a step that touches the cell."""
        steps, step = self.program.steps, int(row)
        written = WRITES[steps.op[step]] and 0 <= int(cell) - self.dst[step] < steps.count[step]
        buffer = (steps.dst_buffer if written else steps.src_buffer)[step]
        return (
            f"{'ios'[buffer]}[{int(cell) - self.start[self.program.blocks.rank[steps.block[step]], buffer]}]"
        )

    def fault(self, row: SupportsIndex, check: str, message: str) -> Finding:
        return at_step(self.program, row, check, self.placed(message))

    def placed(self, message: str) -> str:
        """The message, with the placement if the plan declares both."""
        both = self.program.in_place and self.program.out_of_place
        return f"{'in' if self.in_place else 'out of'} place, {message}" if both else message

    def _cell(self, buffer: Ints, offset: Ints) -> Ints:
        start = self.start.astype(np.int32)[self.program.blocks.rank]
        return (start[self.program.steps.block, buffer] + offset).astype(np.int32, copy=False)


def buffer_lengths(program: Program) -> tuple[int, int]:
    """The chunks of the caller's input and output."""
    return program.kind.buffer_lengths(program.buffer_length, program.ranks)


def fused(program: Program) -> Bools:
    """The `re` steps that the loader merges into the step before them."""
    steps = program.steps
    joins: Bools = (steps.op == Op.RE) & (steps.wait_block < 0) & ~np.roll(steps.signals, 1)
    for column in (steps.block, steps.op, steps.dst_buffer, steps.dst_offset, steps.src_buffer):
        joins[1:] &= column[1:] == column[:-1]
    joins[:1] = False
    return joins


def at_block(program: Program, row: SupportsIndex, check: str, message: str) -> Finding:
    return Finding(check, message, int(program.blocks.rank[row]), int(program.blocks.id[row]))


def at_step(program: Program, row: SupportsIndex, check: str, message: str) -> Finding:
    return Finding(check, message, *_place(program, int(row)))


def step_name(program: Program, row: SupportsIndex) -> str:
    return "rank {} block {} step {}".format(*_place(program, int(row)))


def _place(program: Program, row: int) -> tuple[int, int, int]:
    block = program.steps.block[row]
    return (
        int(program.blocks.rank[block]),
        int(program.blocks.id[block]),
        row - int(program.first_step[block]),
    )
