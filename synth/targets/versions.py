"""Names each value that a rank holds of a chunk, so that later passes need no notion of overwriting."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Ints, random_words, runs
from synth.collective import EVERY, Collective
from synth.kinds import Kind
from synth.schedule import Moves, Schedule


@dataclass(frozen=True, eq=False)
class Versions:
    """One row per version, sorted by rank, chunk and step. A sum adds to the row before it."""

    collective: Collective
    rank: Ints
    chunk: Ints
    step: Ints  # 0 for an input; the schedule's steps count from 1, without gaps
    slot: Ints  # numbers the pairs of rank and chunk
    operands: Ints  # how many moves are summed into it: 0 for an input or a copy
    final: Bools  # it is part of the rank's output
    ordered: Bools  # a sum that other ranks form too, so that the order of its operands matters
    source: Ints  # of each move, the version that it reads
    target: Ints  # of each move, the version that it makes

    def __len__(self) -> int:
        return len(self.rank)


def trace(schedule: Schedule) -> Versions:
    """The versions that a checked schedule goes through."""
    collective, moves = schedule.collective, schedule.expanded.moves
    step = np.cumsum(np.diff(moves.step, prepend=-1) != 0)
    steps = int(step.max(initial=0)) + 1
    holder, held = _inputs(collective)
    made = (moves.dst * collective.chunks + moves.chunk) * steps + step
    inputs = (holder * collective.chunks + held) * steps
    keys, row = np.unique(np.concatenate([made, inputs]), return_inverse=True)
    source = np.searchsorted(keys, (moves.src * collective.chunks + moves.chunk) * steps + step) - 1
    target = row[: len(moves)]
    place, version_step = np.divmod(keys, steps)
    rank, chunk = np.divmod(place, collective.chunks)
    last = np.diff(place, append=-1) != 0
    destination = collective.destination(chunk)
    operands = np.bincount(target[moves.reduces], minlength=len(keys))
    ordered = operands > 1
    if collective.kind is Kind.ALLREDUCE and operands.sum() > collective.chunks * (collective.ranks - 1):
        ordered &= _repeated_sums(moves, source, target, operands > 0)
    else:
        ordered[:] = False
    return Versions(
        collective,
        rank=rank.astype(np.int32),
        chunk=chunk.astype(np.int32),
        step=version_step.astype(np.int32),
        slot=(np.cumsum(last) - last).astype(np.int32),
        operands=operands.astype(np.int32),
        final=last & ((destination == EVERY) | (destination == rank)),
        ordered=ordered,
        source=source.astype(np.int32),
        target=target.astype(np.int32),
    )


def _inputs(collective: Collective) -> tuple[Ints, Ints]:
    """The rank and the chunk of everything in an input buffer."""
    chunk = np.arange(collective.chunks)
    if collective.kind.reduces:
        return np.repeat(np.arange(collective.ranks), len(chunk)), np.tile(chunk, collective.ranks)
    return collective.origin(chunk), chunk


def _repeated_sums(moves: Moves, source: Ints, target: Ints, sums: Bools) -> Bools:
    """The sums whose contributions another sum has too, found by running the moves on random numbers."""
    value = random_words(len(sums))
    for rows in runs(moves.step):
        made = target[rows]
        value[made] = np.where(moves.reduces[rows], value[made - 1], np.uint64(0))
        np.add.at(value, made, value[source[rows]])
    _, group, members = np.unique(value[sums], return_inverse=True, return_counts=True)
    repeated = sums.copy()
    repeated[sums] = members[group] > 1
    return repeated
