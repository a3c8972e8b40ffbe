"""Runs one call on fingerprints, and compares every output with the collective's definition."""

from __future__ import annotations

import numpy as np

from synth.errors import InputError
from synth.kinds import Kind
from synth.targets.call import Finding
from synth.targets.fingerprints import Definition
from synth.targets.mscclpp.actions import Action, Do, Script, Span
from synth.targets.mscclpp.program import Buffer, ExecutionPlan

MAX_CELLS = 1 << 25

_Value = tuple[int, int] | None
"""A fingerprint, and a hash of the order in which it was summed. None if nothing has written the cell."""


class Cells:
    """Numbers every chunk of every rank's buffers. In place, the smaller buffer lies inside the larger."""

    def __init__(self, plan: ExecutionPlan, scripts: list[Script]) -> None:
        self.plan, self.count = plan, 0
        self.starts: list[dict[Buffer, int]] = []
        for rank, gpu in enumerate(plan.gpus):
            inputs, outputs, first = gpu.input_chunks, gpu.output_chunks, self.count
            i, o, s = 0, inputs, inputs + outputs
            if plan.inplace:
                i, o, s = (
                    rank * inputs * (inputs < outputs),
                    rank * outputs * (outputs < inputs),
                    plan.buffer_length,
                )
            self.starts.append({"i": first + i, "o": first + o, "s": first + s})
            self.count += s + gpu.scratch_chunks
        moved = sum(
            action.targets[0].size for script in scripts for action in script.actions if action.targets
        )
        if max(self.count, moved) > MAX_CELLS:
            raise InputError(f"The plan holds or moves more than the limit of {MAX_CELLS} chunks. Use fewer.")

    def of(self, span: Span) -> slice:
        start = self.starts[span.rank][span.buffer] + span.start
        return slice(start, start + span.size)

    def whole(self, rank: int, buffer: Buffer) -> slice:
        return self.of(Span(rank, buffer, 0, self.plan.gpus[rank].chunks(buffer)))


def check_data(
    plan: ExecutionPlan, cells: Cells, order: list[tuple[Script, Action]], same_bits: bool
) -> list[Finding]:
    """Scratch starts unwritten, so a plan that passes does not live on what an earlier call left."""
    definition = Definition(plan.kind, plan.ranks, plan.gpus[0].input_chunks, plan.gpus[0].output_chunks)
    memory: list[_Value] = [None] * cells.count
    for rank in range(plan.ranks):
        memory[cells.whole(rank, "i")] = [(value, value) for value in definition.input(rank).tolist()]
    moves = [(script, action) for script, action in order if action.do is Do.MOVE]
    for script, action in moves:
        if problem := _move(memory, cells, action):
            return [script.finding(action, "data", problem)]
    outputs = [
        np.array([value or (0, 0) for value in memory[cells.whole(rank, "o")]], np.uint64).T
        for rank in range(plan.ranks)
    ]
    values = [output[0] for output in outputs]
    if wrong := (definition.with_likeliest_root(values) if plan.kind.rooted else definition).first_wrong(
        values
    ):
        return [_at_last_writer(cells, moves, "data", *wrong)]
    for rank in range(plan.ranks if plan.kind is Kind.ALLREDUCE else 0):
        for chunk in np.flatnonzero(outputs[rank][1] != outputs[0][1]).tolist():
            problem = "is summed in another order than on rank 0, so floating-point results may differ"
            return [_at_last_writer(cells, moves, "order of sums", rank, chunk, problem, not same_bits)]
    return []


def _move(memory: list[_Value], cells: Cells, action: Action) -> str | None:
    """Carry out the move, or say what is wrong with it."""
    sources, targets = [*map(cells.of, action.sources)], [*map(cells.of, action.targets)]
    operands = [memory[source] for source in sources]
    for span, operand in zip(action.sources, operands, strict=True):
        if None in operand:
            chunk = span.start + operand.index(None)
            return (
                f"it reads {span.buffer}[{chunk}] of rank {span.rank}, which this call has not written yet."
            )
    if any(0 < abs(a.start - b.start) < len(operands[0]) for a in sources for b in targets):
        return "its source and destination partly overlap."
    if not cells.plan.inplace and any(span.buffer == "i" for span in action.targets):
        return "it overwrites the caller's input."
    result = operands[0]
    for operand in operands[1:]:
        result = [*map(_add, result, operand)]
    for target in targets:
        memory[target] = result
    return None


def _add(first: _Value, second: _Value) -> _Value:
    """The hash commutes but does not associate, like floating-point addition."""
    assert first and second
    return (first[0] + second[0]) % (1 << 64), hash((min(first[1], second[1]), max(first[1], second[1]))) % (
        1 << 64
    )


def _at_last_writer(
    cells: Cells,
    moves: list[tuple[Script, Action]],
    check: str,
    rank: int,
    chunk: int,
    problem: str,
    warning: bool = False,
) -> Finding:
    cell = cells.whole(rank, "o").start + chunk
    for script, action in reversed(moves):
        if any(target.start <= cell < target.stop for target in map(cells.of, action.targets)):
            return script.finding(
                action,
                check,
                f"output chunk {chunk} of rank {rank}, which it writes last, {problem}.",
                warning,
            )
    return Finding(check, f"no step writes output chunk {chunk}.", rank)
