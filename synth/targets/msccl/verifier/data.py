"""Runs a program on fingerprints, and compares every output with the collective's definition."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from synth.arrays import Ints
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.targets.call import Finding
from synth.targets.fingerprints import Definition, Words, scramble
from synth.targets.msccl.limits import GROUP_ENDS_AT, SHORT_PASS_BYTES
from synth.targets.msccl.program import READS, WRITES, Buffer, Op, Program
from synth.targets.msccl.verifier.memory import Memory, buffer_lengths, fused

_Add = Callable[[Ints, Words, Words], Words]


def check_data(memory: Memory) -> list[Finding]:
    program = memory.program
    value, unwritten = _run(memory, lambda _, first, second: first + second)
    outputs = [value[memory.buffer(rank, Buffer.OUTPUT)] for rank in range(program.ranks)]
    definition = _definition(memory)
    if program.kind.rooted and program.root is None:
        definition = definition.with_likeliest_root(outputs)
    faults = [*_misused_buffers(memory, definition.root), *unwritten]
    if not unwritten and (wrong := definition.first_wrong(outputs)):
        faults.append(_at_last_writer(memory, "data", *wrong))
    return faults


def check_order_of_sums(memory: Memory, same_bits: bool) -> list[Finding]:
    """Runs with an addition that commutes but does not associate, as that of floating point."""
    program = memory.program
    if program.kind is not Kind.ALLREDUCE:
        return []
    skew = (1 + 2 * _groupings(program)).astype(np.uint64)

    def add(rows: Ints, first: Words, second: Words) -> Words:
        return scramble(first + second * skew[rows].repeat(program.steps.count[rows]))

    history = _run(memory, add)[0]
    for rank in range(1, program.ranks):
        differs = history[memory.buffer(rank, Buffer.OUTPUT)] != history[memory.buffer(0, Buffer.OUTPUT)]
        if differs.any():
            problem = "is summed in another order than on rank 0, so floating-point results may differ"
            finding = _at_last_writer(memory, "order of sums", rank, int(differs.argmax()), problem)
            return [replace(finding, warning=not same_bits)]
    return []


def _groupings(program: Program) -> Ints:
    """Of each step: 0 if it adds in plain order, else a number for its place in a group that does not."""
    steps = program.steps
    sums_before = np.cumsum(steps.op == Op.RE) - (steps.op == Op.RE)
    sums_before -= sums_before[program.first_step[steps.block]]
    joins = fused(program) & (sums_before != GROUP_ENDS_AT) & (program.protocol is Protocol.SIMPLE)
    place = np.where(joins, 2, np.roll(joins, -1))
    count_matters = program.min_bytes < SHORT_PASS_BYTES * program.buffer_length
    return place + 3 * (place > 0) * count_matters * steps.count


def _definition(memory: Memory) -> Definition:
    program = memory.program
    return Definition(program.kind, program.ranks, *buffer_lengths(program), program.root or 0)


def _run(memory: Memory, add: _Add) -> tuple[Words, list[Finding]]:
    """The last value of every cell, and the first read of a cell that holds none."""
    value, definition = np.zeros(memory.cells, np.uint64), _definition(memory)
    for rank in range(memory.program.ranks):
        value[memory.buffer(rank, Buffer.INPUT)] = definition.input(rank)
    unwritten: list[Finding] = []
    for op, rows in memory.batches:
        sources = memory.operands(op, rows)
        operands = [value[cells] for cells in sources]
        for cells, operand in zip(sources, operands, strict=True):
            if not unwritten and not operand.all():
                lane = operand.argmin()
                row = rows.repeat(memory.program.steps.count[rows])[lane]
                message = f"it reads {memory.cell_name(row, cells[lane])}, which nothing has written yet."
                unwritten.append(memory.fault(row, "data", message))
        result = add(rows, *operands) if len(operands) > 1 else operands[0]
        for cells in memory.results(op, rows):
            value[cells] = result
    return value, unwritten


def _misused_buffers(memory: Memory, root: int) -> Iterator[Finding]:
    program, steps = memory.program, memory.program.steps
    reads, writes = READS[steps.op], WRITES[steps.op]
    shift = np.abs(memory.src - memory.dst)
    rules = [(reads & writes & (shift > 0) & (shift < steps.count), "its src and dst partly overlap.")]
    if not memory.in_place:
        rules.append((writes & (steps.dst_buffer == Buffer.INPUT), "it overwrites the caller's input."))
    if program.kind.rooted:
        # The other ranks have only one of the two buffers.
        own = Buffer.INPUT if program.kind in (Kind.REDUCE, Kind.GATHER) else Buffer.OUTPUT
        rank = program.blocks.rank[steps.block]
        for used, buffer, cell in (
            (reads, steps.src_buffer, memory.src),
            (writes, steps.dst_buffer, memory.dst),
        ):
            offset = cell - memory.start[rank, own]
            outside = (buffer != Buffer.SCRATCH) & (
                (offset < 0) | (offset + steps.count > buffer_lengths(program)[own])
            )
            rules.append(
                (used & outside & (rank != root), f"it uses a buffer that only the root, rank {root}, has.")
            )
    for wrong, message in rules:
        if wrong.any():
            yield memory.fault(wrong.argmax(), "data", message)


def _at_last_writer(memory: Memory, check: str, rank: int, chunk: int, problem: str) -> Finding:
    steps = memory.program.steps
    offset = int(memory.start[rank, Buffer.OUTPUT]) + chunk - memory.dst
    writers = np.flatnonzero(WRITES[steps.op] & (offset >= 0) & (offset < steps.count))
    if not len(writers):
        return Finding(check, memory.placed(f"no step writes output chunk {chunk}."), rank)
    last = writers[memory.wave[writers].argmax()]
    return memory.fault(last, check, f"output chunk {chunk}, which it writes last, {problem}.")


def round_trips(memory: Memory) -> Iterator[tuple[Ints, Ints]]:
    """Steps of a right allreduce, each with a cell that it touches and whose last value it contributes to.

    Runs backwards and adds up where each value ends. A value that ends in one chunk of every rank's
    output ends in that chunk of its own rank.
    """
    program = memory.program
    mark = scramble(np.arange(1, memory.rank_cells + 1, dtype=np.uint64))
    everywhere = mark * np.uint64(program.ranks)
    ends = np.zeros(memory.cells, np.uint64)
    for rank in range(program.ranks):
        ends[memory.buffer(rank, Buffer.OUTPUT)] = mark[memory.buffer(0, Buffer.OUTPUT)]
    for op, rows in reversed(memory.batches):
        operands, results = memory.operands(op, rows), memory.results(op, rows)
        total = np.add.reduce([ends[cells] for cells in results])
        for cells in results:
            ends[cells] = 0
        for cells in operands:
            np.add.at(ends, cells, total)
        for cells in (*operands, *results):
            if cells[0] < memory.buffer_cells:
                returns = total == everywhere[cells % memory.rank_cells]
                yield rows.repeat(program.steps.count[rows])[returns], cells[returns]
