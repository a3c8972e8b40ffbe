"""Choice by CP-SAT: give each demand's whole chunks to columns, for one message size.

The objective is `Estimate.time_us`: the busiest resource, the delay of the deepest column in use, and one
message for each connection in use. That last, fixed cost is what makes chunks travel together.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import coo_array

from synth.arrays import Floats, Ints, group_rows, positions_within, sort_order
from synth.solve.linear import NEGLIGIBLE, RESOLUTION, Linear
from synth.solve.routing.pool import Estimate, Pool, column_hashes, distinct_columns

_WORK_PER_SECOND = 2000  # of CP-SAT's deterministic time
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
    pool: Pool, hint: Ints, split: int, share_bytes: float, max_peers: int, work: float
) -> tuple[Ints, float]:
    """Chunks for each column, which are the hint's unless better ones are found, and the work spent."""
    if len(pool) > _MAX_COLUMNS or len(pool) == len(np.unique(pool.demand)):
        return hint, 0.0
    model = _ChoiceModel(pool, hint, split, share_bytes, max_peers)
    values, seconds = model.linear.improve(work / _WORK_PER_SECOND)
    return hint if values is None else values[model.chunks], seconds * _WORK_PER_SECOND


class _ChoiceModel:
    def __init__(self, pool: Pool, hint: Ints, split: int, share_bytes: float, max_peers: int) -> None:
        self.linear, self.pool, self.hint, self.split = Linear(), pool, hint, split
        self.units_per_us = RESOLUTION / Estimate.of(pool, hint, split, share_bytes).time_us
        self.chunks = self.linear.variables(np.full(len(pool), split))
        self.linear.hint(self.chunks, hint)
        self._every_chunk_takes_one_column()
        self._pay_for_the_busiest_resource(share_bytes / split)
        self._pay_for_the_deepest_column(share_bytes / split)
        self._pay_for_each_connection(max_peers)

    def _every_chunk_takes_one_column(self) -> None:
        demands, demand = np.unique(self.pool.demand, return_inverse=True)
        self.linear.add(self.linear.rows(demands.shape, self.split, self.split)[demand], self.chunks)

    def _pay_for_the_busiest_resource(self, chunk_bytes: float) -> None:
        linear, loads = self.linear, self.pool.loads.tocsc()
        units = (loads[:, distinct_columns(loads)] * (chunk_bytes * self.units_per_us)).rint().tocoo()
        busiest = linear.variables(max(1, units.sum() * self.split))
        rows = linear.rows(units.shape[1:], high=0)
        linear.add(rows[units.col], self.chunks[units.row], units.data)
        linear.add(rows, busiest, -1)
        linear.hint(busiest, (self.hint @ units.tocsr()).max())
        linear.minimize(busiest)

    def _pay_for_the_deepest_column(self, chunk_bytes: float) -> None:
        grain = NEGLIGIBLE * RESOLUTION
        delay = np.rint(self.pool.delay_us(chunk_bytes) * self.units_per_us / grain)
        levels = np.unique(delay)
        self.linear.minimize(
            self._any_in_use(coo_array(delay[:, None] >= levels[1:])), np.diff(levels) * grain
        )

    def _pay_for_each_connection(self, max_peers: int) -> None:
        """Connections that the same columns use share a flag. This also keeps to the limit on peers."""
        connections, uses = self.pool.connections, self.pool.uses.tocsc()
        used = np.flatnonzero(np.diff(uses.indptr))
        sender, senders = connections.sender[used], len(self.pool.network.symmetry.representatives)
        units = connections.message_us[used] * self.units_per_us / senders
        if (crowded := np.bincount(sender).max() > max_peers) or units.sum() >= NEGLIGIBLE * RESOLUTION:
            first, group = group_rows(column_hashes(uses.sign())[used])
            flags = self._any_in_use(uses[:, used[first]].tocoo())
            self.linear.minimize(flags, np.bincount(group, units))
            if crowded:
                self.linear.add(self.linear.rows((senders,), high=max_peers)[sender], flags[group])

    def _any_in_use(self, sets: coo_array) -> Ints:
        """For each of these sets, [column, set], a flag that is up if any of its columns carries a chunk."""
        linear, flags = self.linear, self.linear.variables(np.ones(sets.shape[1]))
        first, row = group_rows(sets.col, self.pool.demand[sets.row])
        rows = linear.rows(first.shape, high=0)
        linear.add(rows[row], self.chunks[sets.row])
        linear.add(rows, flags[sets.col[first]], -self.split)
        linear.hint(flags, np.bincount(sets.col, self.hint[sets.row], len(flags)) > 0)
        return flags
