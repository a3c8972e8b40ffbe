"""Runs a schedule on fingerprints, in compact form, and compares the result with its collective.

Each rank's contribution to a chunk is a random 64-bit number, and values add modulo 2**64. A missing
or repeated contribution therefore changes the result, but for a chance of about one in 2**63.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from synth.arrays import Ints, group_rows, random_words, runs, sort_order
from synth.collective import EVERY, Collective
from synth.errors import VerificationError
from synth.schedule.model import Moves, Schedule
from synth.schedule.railed import RailedSchedule, check_railed
from synth.schedule.ranged import RangedSchedule
from synth.schedule.ranged_checker import check_ranged

_Words = NDArray[np.uint64]
_MOVES_AT_ONCE = 1 << 21  # chunks never mix, so they can be checked apart


def check_schedule(schedule: Schedule) -> None:
    """Raise `VerificationError` unless the schedule performs its collective, with equal bits everywhere."""
    if isinstance(schedule, RangedSchedule):
        check_ranged(schedule)
        return
    if isinstance(schedule, RailedSchedule):
        check_railed(schedule)
        return
    _check_ranges(schedule)
    if schedule.moves.switched.any():
        _check_switch(schedule)
    moves, chunks = schedule.by_chunk, schedule.collective.representative_chunks(schedule.symmetry)
    for some in filter(len, np.array_split(chunks, 1 + len(moves) // _MOVES_AT_ONCE)):
        state = _State(schedule.collective, moves[(some[0] <= moves.chunk) & (moves.chunk <= some[-1])], some)
        for rows in runs(state.moves.step):
            state.run_step(rows)
        state.check_results()


def _check_ranges(schedule: Schedule) -> None:
    collective, moves = schedule.collective, schedule.moves
    if not collective.admits(schedule.symmetry):
        raise VerificationError(f"The schedule's symmetry does not map its {collective.kind} onto itself.")
    for problem, wrong in (
        ("names a rank that does not exist", np.minimum(moves.src, moves.dst) < 0),
        ("names a rank that does not exist", np.maximum(moves.src, moves.dst) >= collective.ranks),
        ("names a chunk that does not exist", (moves.chunk < 0) | (moves.chunk >= collective.chunks)),
        ("has a negative step", moves.step < 0),
        ("stays on one rank", moves.src == moves.dst),
        (f"reduces, which {collective.kind} never does", moves.reduces & (not collective.kind.reduces)),
    ):
        if wrong.any():
            raise _fault(moves, int(wrong.argmax()), problem)
    chunks = collective.chunks // schedule.symmetry.order
    if collective.pieces is None and chunks * (collective.ranks - 1) > len(moves) * collective.ranks:
        raise VerificationError(f"{len(moves)} moves are too few to deliver {chunks} chunks.")


def _check_switch(schedule: Schedule) -> None:
    moves, groups = schedule.by_chunk, schedule.switch_groups
    hub = np.where(moves.reduces, moves.dst, moves.src)
    _, fan = group_rows(moves.step, moves.chunk, hub, moves.reduces)
    first, _ = group_rows(fan, moves.src, moves.dst, moves.switched)
    others = np.array([len(groups.get(rank, ())) - 1 for rank in range(schedule.collective.ranks)])[hub]
    members, count = (
        np.bincount(fan[first], moves.switched[first])[fan],
        np.bincount(fan, moves.switched)[fan],
    )
    for problem, wrong in (
        (
            "goes through the switch without each member of its group, once",
            (members != others) | (count != others),
        ),
        (
            "is summed in the switch, beside a move that is not",
            moves.reduces & (np.bincount(fan)[fan] > count),
        ),
    ):
        if (wrong & moves.switched).any():
            raise _fault(moves, int((wrong & moves.switched).argmax()), problem)


class _State:
    """The value of every slot, which is one chunk on one rank, as the steps go by."""

    def __init__(self, collective: Collective, moves: Moves, chunks: Ints) -> None:
        self.collective, self.moves, self.chunks = collective, moves, chunks
        known = self.chunks[collective.destination(self.chunks) != EVERY]
        chunk = np.concatenate([moves.chunk, moves.chunk, known])
        rank = np.concatenate([moves.src, moves.dst, collective.destination(known)])
        first, slot = group_rows(chunk, rank)
        self.chunk, self.rank = chunk[first], rank[first]
        self.source, self.target = slot[: len(moves)], slot[len(moves) : 2 * len(moves)]
        self.contribution = random_words(collective.ranks) | np.uint64(1)
        self.held = (collective.origin(self.chunk) == self.rank) | collective.kind.reduces
        self.value: _Words = np.where(self.held, self.contribution[self.rank], np.uint64(0))
        self.history = self.value.copy()  # differs between sums formed in different orders

    def run_step(self, rows: slice) -> None:
        source, target, reduces = self.source[rows], self.target[rows], self.moves.reduces[rows]
        _, group, arrivals = np.unique(target, return_inverse=True, return_counts=True)
        for problem, wrong in (
            ("sends a chunk that its sender does not hold yet", ~self.held[source]),
            ("is overwritten by another move of the same step", ~reduces & (arrivals[group] > 1)),
        ):
            if wrong.any():
                raise _fault(self.moves, rows.start + int(wrong.argmax()), problem)
        value, history = self.value[source], self.history[source]
        if reduces.any():
            self._sum(source[reduces], target[reduces])
        by_switch = np.unique(target[reduces & self.moves.switched[rows]])  # in an order of its own each time
        self.history[by_switch] = _scramble(self.history[by_switch] + self.contribution[self.rank[by_switch]])
        copied = target[~reduces]
        self.value[copied], self.history[copied] = value[~reduces], history[~reduces]
        self.held[copied] = True

    def _sum(self, source: Ints, target: Ints) -> None:
        totals = np.unique(target)
        operand, total = np.concatenate([source, totals]), np.concatenate([target, totals])
        order = sort_order(total, self.rank[operand])
        operand, total = operand[order], total[order]
        starts = np.searchsorted(total, totals)
        place = np.arange(len(total)) - starts[np.searchsorted(totals, total)]
        place = np.maximum(place, 1).astype(np.uint64)  # the first two operands commute
        history = np.add.reduceat(_scramble(self.history[operand] + place), starts)
        self.value[totals], self.history[totals] = np.add.reduceat(self.value[operand], starts), history

    def check_results(self) -> None:
        collective = self.collective
        destination, origin = collective.destination(self.chunk), collective.origin(self.chunk)
        needed = (destination == EVERY) | (destination == self.rank)
        expected = np.where(origin == EVERY, self.contribution.sum(), self.contribution[origin])
        for problem, wrong in (
            ("never receives", needed & ~self.held),
            ("misses a contribution, or has one twice, in", needed & (self.value != expected)),
        ):
            if wrong.any():
                slot = wrong.argmax()
                raise VerificationError(f"Rank {self.rank[slot]} {problem} chunk {self.chunk[slot]}.")
        if collective.ranks > 1 and (collective.destination(self.chunks) == EVERY).all():
            self._check_every_rank_agrees()

    def _check_every_rank_agrees(self) -> None:
        ranks = self.collective.ranks
        holders = np.bincount(np.searchsorted(self.chunks, self.chunk), minlength=len(self.chunks))
        if (holders < ranks).any():
            chunk = self.chunks[(holders < ranks).argmax()]
            rank = np.setdiff1d(np.arange(ranks), self.rank[self.chunk == chunk])[-1]
            raise VerificationError(f"Rank {rank} never receives chunk {chunk}.")
        history = self.history.reshape(-1, ranks)
        for row, rank in np.argwhere(history != history[:, :1])[:1]:
            raise VerificationError(
                f"Ranks 0 and {rank} sum chunk {self.chunks[row]} in different orders, so their bits differ."
            )


def _scramble(words: _Words) -> _Words:
    words = (words ^ (words >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))


def _fault(moves: Moves, row: int, problem: str) -> VerificationError:
    return VerificationError(
        f"In step {moves.step[row]}, the move of chunk {moves.chunk[row]} "
        f"from rank {moves.src[row]} to rank {moves.dst[row]} {problem}."
    )
