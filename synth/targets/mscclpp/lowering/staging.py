"""Where each value lives, and in which stage it is sent, summed or copied.

The executor computes remote addresses and port sources as if the caller's buffers began their
allocations. So every move lands in a scratch cell of its own, and ports read only scratch. A sum takes
the place of its first landed operand. No cell is written twice by peers, so none needs a receipt.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.arrays import Bools, Ints, group_rows, positions_within, runs, sort_order
from synth.schedule import Schedule
from synth.targets.versions import trace

BUFFER_SPAN = 1 << 32
"""An address is `buffer * BUFFER_SPAN + offset`, with buffers in the order input, output, scratch."""
_OUTPUT, _SCRATCH = BUFFER_SPAN, 2 * BUFFER_SPAN
NONE = -1


@dataclass(frozen=True, eq=False)
class Runs:
    """Work on neighbouring chunks. Rows are sorted by `key`, and a run lies within one key."""

    key: Ints  # [run, column]
    addresses: Ints  # [run, column]: the destination, then the sources, padded with NONE
    size: Ints

    def rows(self) -> list[tuple[list[int], list[int], int]]:
        return list(zip(self.key.tolist(), self.addresses.tolist(), self.size.tolist(), strict=True))


class Staging:
    """A stage sends all that is ready, then waits for its arrivals, then sums them."""

    def __init__(self, schedule: Schedule, far: Callable[[Ints, Ints], Bools], in_place: bool) -> None:
        self.collective, self.in_place = schedule.collective, in_place
        self.moves, self.versions = moves, versions = schedule.expanded.moves, trace(schedule)
        first, transfer = moves.transfers()
        self.port = far(moves.src[first], moves.dst[first])[transfer]
        self.stage, self.ready = np.zeros(len(moves), np.int64), np.zeros(len(versions), np.int64)
        transfer_stage = np.zeros(len(first), np.int64)
        for rows in runs(moves.step):  # a transfer leaves as soon as all its chunks are there
            np.maximum.at(transfer_stage, transfer[rows], self.ready[versions.source[rows]])
            self.stage[rows] = transfer_stage[transfer[rows]]
            target = versions.target[rows]
            own = np.where(moves.reduces[rows], self.ready[target - 1], 0)
            np.maximum.at(self.ready, target, np.maximum(self.stage[rows] + 1, own))

    @property
    def scratch_chunks(self) -> int:
        return int(self._cell_address.max(initial=_SCRATCH - 1)) - _SCRATCH + 1

    def sends(self, sliced: bool) -> Runs:
        """Keyed by stage, port, sender and receiver."""
        moves, source = self.moves, self.versions.source
        read = np.where(self.port, self._cell_address[self._cell[source]], self._address[source])
        return self._runs(
            (self.stage, self.port, moves.src, moves.dst), [self._cell_address[: len(moves)], read], sliced
        )

    def sums(self, sliced: bool) -> Runs:
        """Keyed by the stage that they end, rank and step. The last column is a cell for partial sums."""
        total, operand, cell = self._operands
        result, row, count = np.unique(total, return_inverse=True, return_counts=True)
        sources = np.full((count.max(initial=0), len(result)), NONE)
        sources[positions_within(count), row] = np.where(
            cell == NONE, self._address[operand], self._cell_address[cell]
        )
        key = self.ready[result] - 1, self.versions.rank[result], self.versions.step[result]
        return self._runs(
            key, [self._address[result], *sources, self._cell_address[self._cell[result]]], sliced
        )

    def stagings(self, sliced: bool) -> Runs:
        """The inputs that ports send, copied to scratch. Keyed by rank."""
        staged = self._staged
        return self._runs(
            (self.versions.rank[staged],),
            [self._cell_address[self._cell[staged]], self._address[staged]],
            sliced,
        )

    def deliveries(self, sliced: bool) -> Runs:
        """The results that are not formed in the output, copied there. Keyed by stage and rank."""
        versions = self.versions
        rows = np.flatnonzero(
            versions.final & (self._address != self._home) & ~((versions.step == 0) & self.in_place)
        )
        stage = np.maximum(self.ready, self._home_free)[rows]
        return self._runs((stage, versions.rank[rows]), [self._home[rows], self._address[rows]], sliced)

    @cached_property
    def _first_port_move(self) -> Ints:
        """Of each version: the first move that a port makes of it, or NONE."""
        first = np.full(len(self.versions), len(self.moves))
        np.minimum.at(first, self.versions.source[self.port], np.flatnonzero(self.port))
        return np.where(first < len(self.moves), first, NONE)

    @cached_property
    def _staged(self) -> Ints:
        return np.flatnonzero((self.versions.step == 0) & (self._first_port_move != NONE))

    @cached_property
    def _operands(self) -> tuple[Ints, Ints, Ints]:
        """Each sum's operands in order: the sum's version, and an own version or else a landing cell.

        A sum that only the next one reads is merged into that, where the order of additions allows it.
        """
        versions, moves = self.versions, np.flatnonzero(self.moves.reduces)
        is_sum, target = versions.operands > 0, versions.target[moves]
        lower = np.bincount(target, self.moves.src[moves] < self.moves.dst[moves], len(versions))
        unread = np.bincount(versions.source, minlength=len(versions)) == 0
        absorbs = is_sum & np.roll(is_sum & unread, 1) & (lower < 2)
        kept = np.flatnonzero(~np.roll(absorbs, -1))
        own = np.flatnonzero(is_sum & ~absorbs)
        total = np.concatenate([target, own])
        order = sort_order(total, np.concatenate([self.moves.src[moves], versions.rank[own]]))
        operand = np.concatenate([np.full(len(moves), NONE), own - 1])
        cell = np.concatenate([moves, np.full(len(own), NONE)])
        return kept[np.searchsorted(kept, total[order])], operand[order], cell[order]

    @cached_property
    def _cell(self) -> Ints:
        """Of each version: its scratch cell, or NONE. Cells are the moves, and then the staged inputs."""
        cell = np.full(len(self.versions), NONE)
        copies = np.flatnonzero(~self.moves.reduces)
        cell[self.versions.target[copies]] = copies
        cell[self._staged] = len(self.moves) + np.arange(len(self._staged))
        total, _, landing = self._operands
        result, first = np.unique(total[landing != NONE], return_index=True)
        cell[result] = landing[landing != NONE][first]
        return cell

    @cached_property
    def _cell_address(self) -> Ints:
        """Cells lie together by the port message that they leave in, or else by the one that they came in."""
        moves, versions = self.moves, self.versions
        rank = np.concatenate([moves.dst, versions.rank[self._staged]])
        chunk = np.concatenate([moves.chunk, versions.chunk[self._staged]])
        move, leaving = np.arange(len(rank)), self._first_port_move != NONE
        move[self._cell[leaving]] = self._first_port_move[leaving]
        order = sort_order(rank, group_rows(self.stage, moves.src, moves.dst)[1][move], chunk)
        address = np.empty(len(rank), np.int64)
        address[order] = _SCRATCH + positions_within(np.bincount(rank))
        return address

    @cached_property
    def _home(self) -> Ints:
        return _OUTPUT + self.collective.output_index(self.versions.chunk.astype(np.int64))

    @cached_property
    def _home_free(self) -> Ints:
        """Of each version: the stage after whose sends no input that shares its home is needed any more."""
        collective, versions = self.collective, self.versions
        if not self.in_place:
            return np.zeros(len(versions), np.int64)
        inputs, outputs, rank = (
            collective.input_chunks,
            collective.output_chunks,
            versions.rank.astype(np.int64),
        )
        given = collective.input_index(versions.chunk) + rank * inputs * (inputs < outputs)
        home = self._home - _OUTPUT + rank * outputs * (outputs < inputs)
        total, operand, _ = self._operands
        total, operand = total[operand != NONE], operand[operand != NONE]
        read = np.concatenate([versions.source[~self.port], operand])
        # A sum ends a stage. The final sum may overwrite what it reads itself.
        stage = np.concatenate([self.stage[~self.port], self.ready[total] - versions.final[total]])
        free = np.zeros((collective.ranks, collective.buffer_chunks), np.int64)
        first = versions.step[read] == 0
        np.maximum.at(free, (rank[read[first]], given[read[first]]), stage[first])
        return np.asarray(free[rank, home])

    @cached_property
    def _address(self) -> Ints:
        """Of each version: where its own rank reads it."""
        versions = self.versions
        direct = versions.final & (versions.operands > 0) & (self._first_port_move == NONE)
        direct &= self._home_free < self.ready
        landed = np.append(self._cell_address, NONE)[self._cell]
        return np.select(
            [versions.step == 0, direct], [self.collective.input_index(versions.chunk), self._home], landed
        )

    def _runs(self, key: tuple[Ints | Bools, ...], addresses: list[Ints], sliced: bool) -> Runs:
        """Once chunks are sliced, a lane's part of the caller's buffers has a gap after each share."""
        order = sort_order(*key, addresses[0])
        keys, table = np.array(key, np.int64).T[order], np.array(addresses, np.int64).T[order]
        follows = (table[1:] == table[:-1] + 1) | ((table[1:] == NONE) & (table[:-1] == NONE))
        follows &= (table[1:] == NONE) == (table[:-1] == NONE)
        if sliced:
            follows &= (
                (table[1:] >= _SCRATCH)
                | (table[1:] % BUFFER_SPAN % self.collective.split > 0)
                | (table[1:] == NONE)
            )
        starts = np.ones(len(order), bool)
        starts[1:] = ~follows.all(axis=1) | (keys[1:] != keys[:-1]).any(axis=1)
        return Runs(keys[starts], table[starts], np.diff(np.flatnonzero(starts), append=len(order)))
