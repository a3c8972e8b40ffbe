"""What each move of a verified program carries, which is what the kernel needs beyond the verifier's proof.

It pads no buffer of the user's, so those must hold every chunk in that chunk's own place. And to form a mean
in one pass, it must know which sums are the first of a contribution, and which are complete.
"""

from __future__ import annotations

import numpy as np

from synth.collective import Collective
from synth.errors import LimitError
from synth.kinds import Kind
from synth.targets.onesided.execution import run
from synth.targets.onesided.program import Buffer, Move, Program, Span

Terms = dict[tuple[int, int], list[tuple[int, ...]]]
"""By rank and step, for each chunk of a move: how many contributions each source holds, on any one rank."""

_Cell = tuple[int, Buffer, int]


def terms_of(program: Program) -> Terms:
    """The program has no race, so any order in which it can run gives the same."""
    contents, terms = _Contents(program), Terms()
    for runner, step, _, op in run(program)[0]:
        if isinstance(op, Move):
            terms[runner.rank, step] = [
                contents.move(runner.rank, op, at) for at in range(op.sources[0].size)
            ]
    return terms


class _Contents:
    def __init__(self, program: Program) -> None:
        self._program = program
        collective = Collective(program.kind, len(program.ranks), program.split, program.root or 0)
        self._output_index: list[int] = collective.output_index(np.arange(collective.chunks)).tolist()
        stride = program.input_chunks * (program.kind in (Kind.ALLGATHER, Kind.ALLTOALL))
        self._held = {  # the chunk, and its number of contributions
            self._cell(rank, Buffer.INPUT, index): (rank * stride + index, 1)
            for rank in range(len(program.ranks))
            for index in range(program.input_chunks)
        }

    def move(self, rank: int, op: Move, offset: int) -> tuple[int, ...]:
        sources = [[self._held[cell] for cell in self._cells(rank, span, offset)] for span in op.sources]
        if any(len(set(members)) > 1 for members in sources):
            raise LimitError(f"Rank {rank} has the switch add unlike partial sums, which the kernel cannot.")
        chunk, total = sources[0][0][0], sum(count for members in sources for _, count in members)
        for span in op.targets:
            if span.buffer <= Buffer.OUTPUT and not self._is_home(chunk, span.buffer, span.start + offset):
                raise LimitError(
                    f"Rank {rank} keeps a chunk in the place of another, which the kernel cannot."
                )
            self._held.update(dict.fromkeys(self._cells(rank, span, offset), (chunk, total)))
        return tuple(members[0][1] for members in sources)

    def _is_home(self, chunk: int, buffer: Buffer, index: int) -> bool:
        is_input = buffer is Buffer.INPUT and self._program.kind is not Kind.ALLTOALL
        return index == (chunk % self._program.input_chunks if is_input else self._output_index[chunk])

    def _cells(self, rank: int, span: Span, offset: int) -> list[_Cell]:
        return [
            self._cell(owner, span.buffer, span.start + offset) for owner in self._program.owners(rank, span)
        ]

    def _cell(self, rank: int, buffer: Buffer, index: int) -> _Cell:
        """In place, the smaller of the user's buffers goes by the name of the larger."""
        program = self._program
        larger = Buffer.INPUT if program.input_chunks > program.output_chunks else Buffer.OUTPUT
        if not program.in_place or buffer > Buffer.OUTPUT or buffer is larger:
            return rank, buffer, index
        return rank, larger, index + rank * program.chunks(buffer) % program.buffer_chunks
