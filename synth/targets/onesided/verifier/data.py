"""Runs one round on fingerprints, and compares every output with the collective's definition."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

import numpy as np

from synth.errors import InputError
from synth.kinds import Kind
from synth.targets.call import Finding
from synth.targets.fingerprints import Definition
from synth.targets.onesided.execution import Event
from synth.targets.onesided.program import SWITCH, Buffer, Move, Op, Program, Send, Span
from synth.targets.onesided.verifier.rules import Reporter

MAX_CELLS = 1 << 25

_Value = tuple[int, int] | None
"""A fingerprint, and a hash of the order in which it was summed. None if nothing has written the cell."""


def moves_of(op: Op) -> list[Move]:
    if isinstance(op, Send):
        return [Move((source,), (target,)) for source, target in zip(op.sources, op.targets, strict=True)]
    return [op] if isinstance(op, Move) else []


class Cells:
    """Numbers every chunk of every rank's buffers, in every round or slot."""

    def __init__(self, program: Program, rounds: int) -> None:
        self.program, self.rounds = program, rounds
        inputs, outputs = program.input_chunks, program.output_chunks
        self.user = program.buffer_chunks if program.in_place else inputs + outputs
        self.per_round = self.user + program.scratch_chunks + program.packet_chunks
        self.count = len(program.ranks) * self.per_round * rounds
        moves = (
            move
            for rank in program.ranks
            for block in rank.blocks
            for op in block.body
            for move in moves_of(op)
        )
        if max(self.count, rounds * sum(move.targets[0].size for move in moves)) > MAX_CELLS:
            raise InputError(f"The plan holds or moves more than the limit of {MAX_CELLS} chunks. Use fewer.")

    def of(self, span: Span, turn: int = 0) -> slice:
        """In place, the smaller buffer lies inside the larger."""
        program, (rank, buffer, start, size) = self.program, span
        if buffer >= Buffer.SCRATCH:
            start += self.user + program.scratch_chunks * (buffer is Buffer.PACKETS)
            turn = turn % program.slots if program.slots else turn
        elif not program.in_place:
            start += program.input_chunks * buffer
        elif program.chunks(buffer) < self.user:
            start += rank * program.chunks(buffer)
        start += (rank * self.rounds + turn) * self.per_round
        return slice(start, start + size)

    def places(self, rank: int, spans: tuple[Span, ...]) -> Iterator[Span]:
        """The spans that a rank names, with those on the switch spelled out."""
        for span in spans:
            if span.rank == SWITCH:
                yield from (span._replace(rank=member) for member in self.program.ranks[rank].group)
            else:
                yield span

    def whole(self, rank: int, buffer: Buffer) -> slice:
        return self.of(Span(rank, buffer, 0, self.program.chunks(buffer)))


def check_data(cells: Cells, order: list[Event], same_bits: bool, report: Reporter) -> list[Finding]:
    """Scratch starts unwritten, so a program that passes does not live on what an earlier call left."""
    program, ranks = cells.program, len(cells.program.ranks)
    definition = Definition(
        program.kind, ranks, program.input_chunks, program.output_chunks, program.root or 0
    )
    memory: list[_Value] = [None] * cells.count
    for rank in range(ranks):
        memory[cells.whole(rank, Buffer.INPUT)] = [
            (value, value) for value in definition.input(rank).tolist()
        ]
    moves = [(event, move) for event in order for move in moves_of(event.op)]
    for event, move in moves:
        if problem := _move(memory, cells, event.runner.rank, move):
            return [report(event, "data", problem)]

    def at_last_writer(check: str, rank: int, chunk: int, problem: str, warning: bool = False) -> Finding:
        cell = cells.whole(rank, Buffer.OUTPUT).start + chunk
        for event, move in reversed(moves):
            if any(
                each.start <= cell < each.stop
                for each in map(cells.of, cells.places(event.runner.rank, move.targets))
            ):
                message = f"output chunk {chunk} of rank {rank}, which it writes last, {problem}."
                return report(event, check, message, warning)
        return Finding(check, f"no step writes output chunk {chunk}.", rank)

    outputs = [
        np.array([value or (0, 0) for value in memory[cells.whole(rank, Buffer.OUTPUT)]], np.uint64).T
        for rank in range(ranks)
    ]
    values = [output[0] for output in outputs]
    if program.root is None and program.kind.rooted:
        definition = definition.with_likeliest_root(values)
    if wrong := definition.first_wrong(values):
        return [at_last_writer("data", *wrong)]
    for rank in range(ranks if program.kind is Kind.ALLREDUCE else 0):
        for chunk in np.flatnonzero(outputs[rank][1] != outputs[0][1]).tolist():
            problem = "is summed in another order than on rank 0, so floating-point results may differ"
            return [at_last_writer("order of sums", rank, chunk, problem, not same_bits)]
    return []


def _move(memory: list[_Value], cells: Cells, rank: int, move: Move) -> str | None:
    """Carry out the move, or say what is wrong with it."""
    read, written = [*cells.places(rank, move.sources)], [*cells.places(rank, move.targets)]
    sources, targets = [*map(cells.of, read)], [*map(cells.of, written)]
    operands = [memory[source] for source in sources]
    for span, operand in zip(read, operands, strict=True):
        if None in operand:
            place = f"{'iosp'[span.buffer]}[{span.start + operand.index(None)}] of rank {span.rank}"
            return f"it reads {place}, which this call has not written yet."
    size = len(operands[0])
    if size > 1 and any(0 < abs(a.start - b.start) < size for a in sources + targets for b in targets):
        return "its source and destination partly overlap."
    if not cells.program.in_place and any(span.buffer is Buffer.INPUT for span in written):
        return "it overwrites the caller's input."
    result = reduce(lambda total, operand: [*map(_add, total, operand)], operands)
    if move.sources[0].rank == SWITCH:  # it need not sum in the same order for two ranks
        result = [_add(value, (0, rank)) for value in result]
    for target in targets:
        memory[target] = result
    return None


def _add(first: _Value, second: _Value) -> _Value:
    """The hash commutes but does not associate, like floating-point addition."""
    assert first and second
    order = hash((min(first[1], second[1]), max(first[1], second[1])))
    return (first[0] + second[0]) % (1 << 64), order % (1 << 64)
