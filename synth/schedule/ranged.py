"""A schedule by ranges of chunks. It needs no symmetry, yet does not grow with the square of the ranks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Ints, group_rows, positions_within
from synth.collective import Collective
from synth.kinds import Kind
from synth.schedule.model import Moves
from synth.schedule.phased import ROOT, Columns, Flows, PhasedSchedule, require_listable

KINDS = (Kind.ALLGATHER, Kind.REDUCESCATTER, Kind.ALLREDUCE, Kind.BROADCAST, Kind.REDUCE)


@dataclass(frozen=True, eq=False)
class Spreads(Columns):
    """In each row, the root of a tree gives some pieces of some parts to all other members of a group."""

    phase: Ints
    group: Ints
    tree: Ints
    first_part: Ints
    end_part: Ints
    first_piece: Ints
    end_piece: Ints

    @property
    def chunks(self) -> Ints:
        return (self.end_part - self.first_part) * (self.end_piece - self.first_piece)


class RangedSchedule(PhasedSchedule):
    """The message is cut into *parts*, and each part into equally many *pieces*, which are the chunks.

    A part is a rank's share, or in a rooted collective a slice of the root's message. `order` lists the
    parts, and ranges count along it. A part starts on the rank of its number, or on the root, and `spreads`
    bring it to every other rank once. A reduction runs them backwards, and an allreduce both ways.
    """

    order: Ints
    members: Ints  # of all groups, end to end
    starts: Ints  # where each group's begin, and their total
    spreads: Spreads

    def __init__(
        self,
        algorithm: str,
        collective: Collective,
        order: Ints,
        members: Ints,
        starts: Ints,
        parents: Ints,
        spreads: Spreads,
    ) -> None:
        self._keep(algorithm=algorithm, collective=collective, order=order, members=members, starts=starts)
        self._keep(parents=parents, spreads=spreads)

    @property
    def pieces(self) -> int:
        return self.collective.buffer_chunks // len(self.order)

    @property
    def rows(self) -> int:
        return len(self.spreads.phase)

    @property
    def columns(self) -> tuple[Ints, ...]:
        return self.order, self.members, self.parents, *self.spreads.columns

    @cached_property
    def senders(self) -> Ints:
        """Of each spread: the rank at the root of its tree."""
        place = (self.parents == ROOT).argmax(1)[self.spreads.tree]
        return np.asarray(self.members[self.starts[self.spreads.group] + place])

    @cached_property
    def first_steps(self) -> Ints:
        steps = np.zeros(int(self.spreads.phase.max(initial=0)) + 1, np.int64)
        np.maximum.at(steps, self.spreads.phase, self.depths.max(1)[self.spreads.tree])
        return np.append(0, np.cumsum(steps))

    @cached_property
    def flows(self) -> Flows:
        """Of a pass forwards."""
        spreads, width = self.spreads, self.parents.shape[1]
        first, meeting = group_rows(spreads.phase, spreads.group)
        tree, member = np.nonzero(self.parents >= 0)
        cells = tree, self.parents[tree, member] * width + member
        edges = csr_array((np.ones(len(tree)), cells), (len(self.parents), width * width))
        used = csr_array((spreads.chunks + 1j, (meeting, spreads.tree)), (len(first), len(self.parents)))
        sent = (used @ edges).tocoo()
        start = self.starts[spreads.group[first]][sent.row]
        depth, largest = np.zeros((2, len(first)), np.int64)
        np.maximum.at(depth, meeting, self.depths.max(1)[spreads.tree])
        np.maximum.at(largest, meeting, spreads.chunks)
        ends = (self.members[start + place] for place in np.divmod(sent.col, width))
        return Flows(
            spreads.phase[first][sent.row],
            next(ends),
            next(ends),
            sent.data.real,
            sent.data.imag,
            sent.row,
            depth,
            largest,
        )

    @cached_property
    def moves(self) -> Moves:
        """All of them, if they are few enough."""
        spreads, collective = self.spreads, self.collective
        require_listable(collective.buffer_chunks * (collective.ranks - 1) * len(self.passes))
        row, member = np.nonzero(self.parents[spreads.tree] >= 0)
        lengths = spreads.chunks[row]
        row, member = row.repeat(lengths), member.repeat(lengths)
        part, piece = np.divmod(positions_within(lengths), (spreads.end_piece - spreads.first_piece)[row])
        chunk = self.order[spreads.first_part[row] + part] * self.pieces + spreads.first_piece[row] + piece
        start, tree, steps = self.starts[spreads.group[row]], spreads.tree[row], int(self.first_steps[-1])
        src, dst = self.members[start + self.parents[tree, member]], self.members[start + member]
        step = self.first_steps[spreads.phase[row]] + self.depths[tree, member] - 1
        return Moves.join(
            Moves.of(steps - 1 - step, dst, src, chunk, True)
            if backwards
            else Moves.of(turn * steps + step, src, dst, chunk)
            for turn, backwards in enumerate(self.passes)
        )
