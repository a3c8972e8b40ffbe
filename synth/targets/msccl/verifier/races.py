"""Races: two blocks touch one chunk, at least one writes, and nothing says which comes first.

A block's own order, a wait or a message orders two steps. A full connection does not, since a network may
buffer more. Three orders that look safe are not:

- A message orders its sender and its receivers only chunk by chunk, so it does not protect shifted ranges.
- Under LL and LL128, `rrc`, `rrs` and `rrcs` read their local operand before the message arrives.
- Under RCCL's LL, the signal of an `s` does not prove that it has read its source.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Ints, ranges
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.targets.call import Finding
from synth.targets.msccl.program import NONE, READS, WRITES, Op
from synth.targets.msccl.verifier.data import round_trips
from synth.targets.msccl.verifier.memory import Memory, step_name
from synth.targets.msccl.verifier.ordering import Ordering


@dataclass(frozen=True, eq=False)
class _Conflicts:
    """Steps of different blocks that touch `cell`, with no write to it between them."""

    first: Ints
    second: Ints
    cell: Ints
    first_reads: Bools
    second_reads: Bools

    def __getitem__(self, rows: Ints | Bools) -> _Conflicts:
        return _Conflicts(*(column[rows] for column in vars(self).values()))


def check_races(memory: Memory, data_is_right: bool) -> list[Finding]:
    """The first race that is found: after one, what the rest of the plan does is undefined."""
    program, ordering = memory.program, Ordering(memory.program, memory.matching, memory.wave)
    last_writer = np.full(memory.buffer_cells, NONE, np.int32)
    parts = [*_conflicts(memory, last_writer, backwards=False)]
    parts += _conflicts(memory, np.full_like(last_writer, NONE), backwards=True)
    if not parts:
        return []
    pairs = _Conflicts(
        *(np.concatenate(column) for column in zip(*(vars(p).values() for p in parts), strict=True))
    )
    del parts
    for test in (ordering.by_one_wait, ordering.within_rank):
        first, doubtful = _finished_reading(memory, pairs)
        pairs = pairs[~(test(first, pairs.second) & ~(doubtful & (first == pairs.first)))]
    if not len(pairs.first):
        return []
    streams, shifted = _streaming(memory, pairs)
    # LL and LL128 load the local operand before the message is there.
    early = pairs.second_reads & (program.protocol is not Protocol.SIMPLE)
    by_message = ~early & ~shifted
    settled = streams & by_message
    if data_is_right and program.kind is Kind.ALLREDUCE:
        settled |= by_message & _returns(memory, pairs, last_writer)
    pairs, by_message, shifted = pairs[~settled], by_message[~settled], shifted[~settled]
    for rows in _unordered(memory, ordering, pairs, by_message):
        if len(rows):
            return [_explain(memory, pairs[rows[:1]], bool(shifted[rows[0]]))]
    return []


def _conflicts(memory: Memory, writer: Ints, backwards: bool) -> Iterator[_Conflicts]:
    """Forwards, each access with the write before it. Backwards, each read with the write after it."""
    steps = memory.program.steps

    def distinct(own: Ints, other: Ints, cells: Ints, reads: bool) -> Iterator[_Conflicts]:
        keep = (other != NONE) & (steps.block[other] != steps.block[own])
        keep[1:] &= (other[1:] != other[:-1]) | (own[1:] != own[:-1])
        if count := np.count_nonzero(keep):
            first, second = (own[keep], other[keep]) if backwards else (other[keep], own[keep])
            flags = np.full(count, backwards), np.full(count, reads and not backwards)
            yield _Conflicts(first, second, cells[keep].astype(np.int32), *flags)

    for op, rows in reversed(memory.batches) if backwards else memory.batches:
        count = steps.count[rows]
        own = rows.repeat(count)
        if READS[op] and not backwards:
            cells = ranges(memory.src[rows], count)
            yield from distinct(own, writer[cells], cells, reads=True)
        if WRITES[op]:
            cells = ranges(memory.dst[rows], count)
            before, writer[cells] = writer[cells], own
            if not backwards:
                yield from distinct(own, before, cells, reads=False)
                yield from distinct(own, writer[cells], cells, reads=False)  # two writers in one batch
        if READS[op] and backwards:
            cells = ranges(memory.src[rows], count)
            yield from distinct(own, writer[cells], cells, reads=True)


def _finished_reading(memory: Memory, pairs: _Conflicts) -> tuple[Ints, Bools]:
    """The step whose signal proves that `first` is done, and the pairs where that is not `first` itself.

    That is the next step of its block. If there is none, only the arrival of its message is proof.
    """
    program, steps = memory.program, memory.program.steps
    affected = program.limits.ll_send_signals_early and program.protocol is Protocol.LL
    doubtful = pairs.first_reads & (steps.op[pairs.first] == Op.S) & affected
    has_next = pairs.first + 1 < program.first_step[1:][steps.block[pairs.first]]
    return pairs.first + (doubtful & has_next), doubtful


def _streaming(memory: Memory, pairs: _Conflicts) -> tuple[Bools, Bools]:
    """Whether one message streams from `first` to `second`, and whether their ranges then overlap askew.

    Such steps run at once and order each other chunk by chunk, which protects only ranges that coincide.
    """
    steps, sender = memory.program.steps, memory.matching.sender
    source = np.where(sender == NONE, np.arange(len(steps), dtype=np.int32), sender)
    while ((further := source[source]) != source).any():
        source = further
    streams = source[pairs.first] == source[pairs.second]
    shifted = np.zeros_like(streams)
    sides = (READS, memory.src), (WRITES, memory.dst)
    for first_uses, first_cell in sides:
        for second_uses, second_cell in sides:
            shift = np.abs(first_cell[pairs.first] - second_cell[pairs.second])
            used = first_uses[steps.op[pairs.first]] & second_uses[steps.op[pairs.second]]
            shifted |= streams & used & (shift > 0) & (shift < steps.count[pairs.first])
    return streams, shifted


def _returns(memory: Memory, pairs: _Conflicts, last_writer: Ints) -> Bools:
    """Whether `second` writes a result that `first` contributed to, however long the way between them.

    Data flows along messages and from writes to reads. Those pairs are never settled here, so the
    argument is not circular.
    """
    rows = len(memory.program.steps)
    keys = [np.array([NONE])]
    for step, cells in round_trips(memory):
        key = step.astype(np.int64) * rows + last_writer[cells]
        keys.append(key[np.diff(key, prepend=NONE) != 0])
    known, asked = np.sort(np.concatenate(keys)), pairs.first.astype(np.int64) * rows + pairs.second
    flows = pairs.second_reads | (memory.program.steps.op[pairs.second] == Op.RE)
    return np.asarray(~flows & (known[np.searchsorted(known, asked, side="right") - 1] == asked))


def _unordered(memory: Memory, ordering: Ordering, pairs: _Conflicts, by_message: Bools) -> Iterator[Ints]:
    proof, doubtful = _finished_reading(memory, pairs)
    first = np.where(doubtful, memory.matching.receiver[pairs.first], pairs.first)
    for rows in ordering.unordered(first, pairs.second, by_message):
        has_other_proof = proof[rows] != pairs.first[rows]
        yield rows[~has_other_proof]
        again = rows[has_other_proof]
        for still in ordering.unordered(proof[again], pairs.second[again], by_message[again]):
            yield again[still]


def _explain(memory: Memory, pair: _Conflicts, shifted: bool) -> Finding:
    program, first, second = memory.program, pair.first[0], pair.second[0]
    hint = ""
    if shifted:
        hint = " Its message orders them only chunk by chunk, and their ranges are shifted."
    elif (
        pair.second_reads[0]
        and memory.matching.sender[second] != NONE
        and program.protocol is not Protocol.SIMPLE
    ):
        hint = f" Under {program.protocol} a step reads its source before its message arrives."
    elif _finished_reading(memory, pair)[1][0]:
        hint = " Under RCCL's LL the signal of a send does not prove that it has read its source."
    message = (
        f"it {'reads' if pair.second_reads[0] else 'writes'} {memory.cell_name(second, pair.cell[0])}, "
        f"which {step_name(program, first)} {'reads' if pair.first_reads[0] else 'writes'}, "
        f"and nothing orders the two.{hint} Add a wait."
    )
    return memory.fault(second, "race", message)
