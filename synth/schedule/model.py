"""A schedule: which chunk moves between which ranks in which step."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from synth.arrays import Bools, Ints, freeze, group_rows, runs, sort_order
from synth.collective import Collective
from synth.shifts import Shifts


@dataclass(frozen=True, eq=False)
class Moves:
    """Columns with one row per chunk and hop."""

    step: Ints
    src: Ints
    dst: Ints
    chunk: Ints
    reduces: Bools
    switched: Bools = field(default_factory=lambda: np.zeros(0, np.bool_))  # by default, none is

    def __post_init__(self) -> None:
        if not len(self.switched):
            object.__setattr__(self, "switched", np.zeros(len(self.step), np.bool_))
        freeze(self)

    @staticmethod
    def of(
        step: object,
        src: object,
        dst: object,
        chunk: object,
        reduces: object = False,
        switched: object = False,
    ) -> Moves:
        """Moves from columns or scalars that broadcast against each other."""
        columns = np.broadcast_arrays(
            *(np.asarray(c, np.int64) for c in (step, src, dst, chunk, reduces, switched))
        )
        return Moves(
            *(column.flatten() for column in columns[:4]), *(column.ravel() != 0 for column in columns[4:])
        )

    @staticmethod
    def join(parts: Iterable[Moves]) -> Moves:
        columns = zip(
            *((*part.columns, part.switched) for part in (Moves.of([], 0, 0, 0), *parts)), strict=True
        )
        return Moves(*(np.concatenate(column) for column in columns))

    @property
    def columns(self) -> tuple[Ints, Ints, Ints, Ints, Bools]:
        return self.step, self.src, self.dst, self.chunk, self.reduces

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, rows: Ints | Bools | slice) -> Moves:
        return Moves(
            self.step[rows],
            self.src[rows],
            self.dst[rows],
            self.chunk[rows],
            self.reduces[rows],
            self.switched[rows],
        )

    def sorted(self) -> Moves:
        """By step, then transfer, then chunk."""
        return self[sort_order(self.step, self.src, self.dst, self.reduces, self.chunk)]

    def transfers(self) -> tuple[Ints, Ints]:
        """Each transfer's first row, and each row's transfer. Transfers are numbered in step order."""
        return group_rows(self.step, self.src, self.dst, self.reduces)


@dataclass(frozen=True, eq=False)
class Schedule:
    """A plan for a collective that knows no runtime.

    A rank holds at most one value of each chunk. A move sends the value that `src` held before the
    step, and `src` keeps it. A copy replaces what `dst` holds. The reductions that reach one chunk of
    one rank in one step are summed with its own value in ascending order of rank, so ranks that form
    the same sum get the same bits.

    Steps are no barriers: a move depends only on the moves that made its value. The moves of one step,
    pair and kind form a *transfer*, which is meant to travel as one message.

    Moves may be `switched`. Those that reduce into one chunk of one rank in one step are then one sum, which
    the switch forms in an order of its own. Those that copy one chunk from one rank in one step are one
    broadcast. Each has all members of the rank's group. A runtime without a switch makes them one by one.

    `moves` holds one member of each orbit under `symmetry`, and stands for all their shifts.
    """

    algorithm: str
    collective: Collective
    moves: Moves
    symmetry: Shifts

    @staticmethod
    def whole(algorithm: str, collective: Collective, moves: Moves) -> Schedule:
        """A schedule that lists all of its moves."""
        return Schedule(algorithm, collective, moves, Shifts.trivial(collective.ranks))

    @property
    def rows(self) -> int:
        """How many it stores."""
        return len(self.moves)

    @property
    def columns(self) -> tuple[Ints | Bools, ...]:
        return *self.moves.columns, self.moves.switched

    @cached_property
    def expanded(self) -> Schedule:
        """The same schedule with every move listed, sorted by step, transfer and chunk."""
        everything = self._shifted(np.arange(self.symmetry.order)[:, None])
        return replace(self, moves=everything.sorted(), symmetry=Shifts.trivial(self.collective.ranks))

    @cached_property
    def by_sender(self) -> Moves:
        """All that the representative ranks send, sorted. Its transfers are whole."""
        return self._shifted(self.symmetry.inverse(self.symmetry.offset(self.moves.src))).sorted()

    @cached_property
    def by_chunk(self) -> Moves:
        """All moves of the representative chunks, sorted by step."""
        offset = self.collective.chunk_offset(self.symmetry, self.moves.chunk)
        moves = self._shifted(self.symmetry.inverse(offset))
        return moves[sort_order(moves.step)] if (moves.step[1:] < moves.step[:-1]).any() else moves

    @cached_property
    def switch_groups(self) -> dict[int, tuple[int, ...]]:
        """Of each rank that uses the switch: the members of its group, ascending."""
        if not self.moves.switched.any():
            return {}
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        moves = self.moves[self.moves.switched]
        first, _ = group_rows(moves.src, moves.dst)
        shifts = np.arange(self.symmetry.order)[:, None]
        src, dst = (self.symmetry.apply(shifts, end[first]).ravel() for end in (moves.src, moves.dst))
        ranks = self.collective.ranks
        _, group = connected_components(
            coo_array((np.ones(len(src)), (src, dst)), (ranks, ranks)), directed=False
        )
        members = {each: tuple(np.flatnonzero(group == each).tolist()) for each in np.unique(group[src])}
        return {rank: own for own in members.values() for rank in own}

    def without_switch(self) -> Schedule:
        """The same moves, each from peer to peer."""
        return replace(self, moves=Moves(*self.moves.columns)) if self.moves.switched.any() else self

    def sent_by(self, rank: int) -> Moves:
        """All that one rank sends, sorted, without expanding the rest."""
        return self._seen_from(self.moves.src, rank)

    def received_by(self, rank: int) -> Moves:
        """All that one rank receives, sorted, without expanding the rest."""
        return self._seen_from(self.moves.dst, rank)

    @cached_property
    def hops(self) -> int:
        """The longest chain of moves in which each sends what the one before delivered."""
        moves = self.by_chunk
        _, slot = group_rows(np.tile(moves.chunk, 2), np.concatenate([moves.src, moves.dst]))
        source, target = slot[: len(moves)], slot[len(moves) :]
        depth = np.zeros(len(slot), np.int64)
        for rows in runs(moves.step):
            np.maximum.at(depth, target[rows], depth[source[rows]] + 1)
        return int(depth.max(initial=0))

    def _seen_from(self, end: Ints, rank: int) -> Moves:
        symmetry, me = self.symmetry, np.array(rank)
        shift = symmetry.add(symmetry.offset(me), symmetry.offset(end), -1)
        return self._shifted(shift)[symmetry.orbit(end) == symmetry.orbit(me)].sorted()

    def _shifted(self, shift: Ints) -> Moves:
        moves, symmetry = self.moves, self.symmetry
        if symmetry.order == 1:
            return moves
        chunk = self.collective.shift_chunks(symmetry, shift, moves.chunk)
        src, dst = symmetry.apply(shift, moves.src), symmetry.apply(shift, moves.dst)
        return Moves.of(moves.step, src, dst, chunk, moves.reduces, moves.switched)
