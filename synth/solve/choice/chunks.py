"""Choice by CP-SAT: give each demand's whole chunks to columns, for one message size.

The objective is `Estimate.time_us`: the busiest resource, the delay of the deepest column in use, and one
message for each connection in use. That last, fixed cost is what makes chunks travel together.
"""

from __future__ import annotations

import numpy as np
from ortools.sat.python import cp_model

from synth.arrays import Floats, Ints, group_rows, positions_within, sort_order
from synth.solve.routing.pool import Estimate, Pool
from synth.solve.sat import NEGLIGIBLE, RESOLUTION, column_hashes, distinct_columns, solved, total

_MAX_COLUMNS = 2500


def rounded(pool: Pool, mix: Floats, split: int) -> Ints:
    """Whole chunks near a fractional mix: the largest remainders of each demand round up."""
    demand = group_rows(pool.demand)[1]
    counts: Ints = np.floor(mix * split + 1e-6).astype(np.int64)
    order = sort_order(demand, -np.rint((mix * split - counts) * 1e6).astype(np.int64))
    missing = split - np.bincount(demand, counts)
    counts[order] += positions_within(np.bincount(demand)) < missing[demand[order]]
    return counts


def choose(
    pool: Pool, hints: list[Ints], split: int, share_bytes: float, max_peers: int, seconds: float
) -> Ints:
    """Chunks for each column, no worse than the best hint. `seconds` is deterministic time."""

    def badness(counts: Ints) -> tuple[bool, float]:
        return Estimate.of(pool, counts, split, share_bytes).badness(max_peers)

    hint = min(hints, key=badness)
    if len(pool) > _MAX_COLUMNS or len(pool) == len(np.unique(pool.demand)):
        return hint
    model = _ChoiceModel(pool, split, share_bytes / split, badness(hint)[1], max_peers)
    chosen = model.solve(hint, seconds)
    return hint if chosen is None else min(hint, chosen, key=badness)


class _ChoiceModel:
    def __init__(self, pool: Pool, split: int, chunk_bytes: float, time_us: float, max_peers: int) -> None:
        self.cp, self.pool, self.split = cp_model.CpModel(), pool, split
        self.units_per_us = RESOLUTION / time_us
        self.chunks = [self.cp.new_int_var(0, split, "") for _ in range(len(pool))]
        self.flags: list[tuple[cp_model.IntVar, Ints]] = []  # each is set if any of its columns is in use
        self._every_chunk_takes_one_column()
        self.cp.minimize(
            self._busiest_resource(chunk_bytes)
            + self._deepest_column(chunk_bytes)
            + self._messages(max_peers)
        )

    def solve(self, hint: Ints, seconds: float) -> Ints | None:
        for chunks, count in zip(self.chunks, hint.tolist(), strict=True):
            self.cp.add_hint(chunks, count)
        for flag, columns in self.flags:
            self.cp.add_hint(flag, bool(hint[columns].any()))
        solver = solved(self.cp, seconds)
        return solver and np.array([solver.value(chunks) for chunks in self.chunks])

    def _every_chunk_takes_one_column(self) -> None:
        for demand in np.unique(self.pool.demand):
            self.cp.add(total(self.chunks, np.flatnonzero(self.pool.demand == demand)) == self.split)

    def _busiest_resource(self, chunk_bytes: float) -> cp_model.LinearExprT:
        loads = self.pool.loads.tocsc()
        units = np.rint(loads.data * chunk_bytes * self.units_per_us).astype(np.int64)
        busiest = self.cp.new_int_var(0, max(1, int(units.sum()) * self.split), "")
        for resource in distinct_columns(loads):
            entries = slice(loads.indptr[resource], loads.indptr[resource + 1])
            self.cp.add(total(self.chunks, loads.indices[entries], units[entries]) <= busiest)
        return busiest

    def _deepest_column(self, chunk_bytes: float) -> cp_model.LinearExprT:
        grain = NEGLIGIBLE * RESOLUTION
        delay = np.rint(self.pool.delay_us(chunk_bytes) * self.units_per_us / grain)
        levels = np.unique(delay)
        flags = [self._any_in_use(np.flatnonzero(delay >= level)) for level in levels[1:]]
        return cp_model.LinearExpr.weighted_sum(flags, (np.diff(levels) * grain).astype(int).tolist())

    def _messages(self, max_peers: int) -> cp_model.LinearExprT:
        """Connections that the same columns use share a flag. This also keeps to the limit on peers."""
        connections, uses = self.pool.connections, self.pool.uses.tocsc()
        used = np.flatnonzero(np.diff(uses.indptr))
        sender, senders = connections.sender[used], len(self.pool.network.symmetry.representatives)
        units = connections.message_us[used] * self.units_per_us / senders
        crowded = np.flatnonzero(np.bincount(sender) > max_peers)
        if not len(crowded) and units.sum() < NEGLIGIBLE * RESOLUTION:
            return 0
        first, group = group_rows(column_hashes(uses.sign())[used])
        flags = [self._any_in_use(uses.indices[uses.indptr[c] : uses.indptr[c + 1]]) for c in used[first]]
        for rank in crowded:
            peers = np.bincount(group[sender == rank], minlength=len(flags))
            self.cp.add(cp_model.LinearExpr.weighted_sum(flags, peers.tolist()) <= max_peers)
        return cp_model.LinearExpr.weighted_sum(
            flags, np.rint(np.bincount(group, units)).astype(int).tolist()
        )

    def _any_in_use(self, columns: Ints) -> cp_model.IntVar:
        flag = self.cp.new_bool_var("")
        demand = self.pool.demand[columns]
        for each in np.unique(demand):
            self.cp.add(total(self.chunks, columns[demand == each]) <= self.split * flag)
        self.flags.append((flag, columns))
        return flag
