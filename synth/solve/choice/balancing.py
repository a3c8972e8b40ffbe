"""Spreading streams over their source routes, so that the busiest lane is as idle as it can be.

Streams between the same leaves with the same bytes are alike, so they form one *demand*. The choice is how
many of a demand take each of its routes, its *options*. Filling one spine after another by flow is exact
for equal streams, a greedy pass suits unequal ones, and CP-SAT improves the better of the two.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array, csr_array

from synth.arrays import Floats, Ints, group_rows, positions_within
from synth.solve.linear import RESOLUTION, Linear
from synth.topology.network import Lane, Route

_MAX_SOLVED_OPTIONS = 5000
_SOLVER_SECONDS = 0.2  # of deterministic time


@dataclass(frozen=True, eq=False)
class _Demands:
    """Heaviest first. The options of each lie together."""

    streams: Ints  # of each demand
    weight: Ints  # of each demand: a number that those with equal streams share
    demand: Ints  # of each option
    column: Ints  # of each option
    times: csc_array  # [lane, option]: how long one stream occupies the lane, in the route's order
    lane_gbs: Floats

    @property
    def options(self) -> list[slice]:
        """Of each demand."""
        ends = np.cumsum([0, *np.bincount(self.demand)]).tolist()
        return [slice(start, end) for start, end in itertools.pairwise(ends)]


def balance(ways: list[list[Route]], way: Ints, load: Floats) -> tuple[list[Route], dict[Lane, float]]:
    """One of the routes `ways[way]` for each stream of `load` bytes, and how long each lane is then busy."""
    weight = 1000 - np.rint(load / load.max() * 1000).astype(np.int64)
    first, demand = group_rows(weight, way)
    offers, streams = [ways[number] for number in way[first].tolist()], np.bincount(demand)
    routes = [route for offer in offers for route in offer]
    owner = np.arange(len(offers)).repeat([len(offer) for offer in offers])
    row_of: dict[Lane, int] = {}
    rows = np.array([row_of.setdefault(lane, len(row_of)) for r in routes for lane in r.lanes], np.int64)
    lane_gbs, lengths = np.array([lane.gbs for lane in row_of]), [len(route.lanes) for route in routes]
    time = (np.bincount(demand, load) / streams)[owner].repeat(lengths) / lane_gbs[rows]
    times = csc_array((time, rows, np.cumsum([0, *lengths])), (len(row_of), len(routes)))
    demands = _Demands(streams, weight[first], owner, np.array([r.column for r in routes]), times, lane_gbs)

    taken = streams if len(routes) == len(offers) else _best(demands)
    dealt = np.arange(len(routes)).repeat(taken)
    turn = (positions_within(taken) + 0.5) / taken[dealt]  # neighbours in a demand take different routes
    option = np.empty(len(load), np.int64)
    option[np.argsort(demand, kind="stable")] = dealt[np.lexsort((turn, owner[dealt]))]
    return [routes[number] for number in option.tolist()], dict(zip(row_of, times @ taken, strict=True))


def _best(demands: _Demands) -> Ints:
    """How many streams take each option. Lanes that no route avoids do not count."""
    options = np.arange(len(demands.demand))
    of_demand = csc_array((np.ones(len(options)), (options, demands.demand)))
    times = demands.times.tocsr()
    crossing = ((times != 0) @ of_demand).tocoo()  # [lane, demand]: how many of its routes cross the lane
    times = times[np.unique(crossing.row[crossing.data < np.bincount(demands.demand)[crossing.col]])]
    taken = min(_by_columns(demands), _greedy(demands), key=lambda t: (times @ t).max(initial=0))
    return _improved(demands, times, taken) if len(options) <= _MAX_SOLVED_OPTIONS else taken


def _by_columns(demands: _Demands) -> Ints:
    """Each column takes its fair part of what is left, rounded so that no lane is a whole stream off."""
    times, demand = demands.times, demands.demand
    start, end = times.indptr[:-1], times.indptr[1:]
    has_lanes = end > start
    speed, ends = np.ones(len(demand)), np.full((2, len(demand)), -1)
    speed[has_lanes] = 1 / np.maximum.reduceat(times.data, start[has_lanes])
    ends[:, has_lanes] = times.indices[np.array([start, end - 1])[:, has_lanes]]
    column = demands.column * len(demand) + _repeats(demand, demands.column)
    taken, left = np.zeros(len(demand), np.int64), demands.streams.copy()
    for number in np.unique(column).tolist():
        options, later = np.flatnonzero(column == number), np.bincount(demand, speed * (column >= number))
        ours = demand[options]
        fair = (left[ours] * speed[options] / later[ours]).round(6)
        sides = (group_rows(demands.weight[ours], lane[options])[1] for lane in ends)
        taken[options] = np.floor(fair) + _rounded(fair % 1, *sides)
        left[ours] -= taken[options]
    return taken


def _repeats(*columns: Ints) -> Ints:
    """Of each row: how many equal rows come before it."""
    group = group_rows(*columns)[1]
    repeats = np.empty_like(group)
    repeats[np.argsort(group, kind="stable")] = positions_within(np.bincount(group))
    return repeats


def _rounded(fractions: Floats, up: Ints, down: Ints) -> Ints:
    """0 or 1 for each fraction, such that the sum of each `up` and each `down` is rounded too."""
    linear = Linear()
    rounded = linear.variables(np.ceil(fractions))
    for side in (up, down):
        sums = np.bincount(side, fractions).round(3)
        linear.add(linear.rows(sums.shape, np.floor(sums), np.ceil(sums))[side], rounded)
    linear.minimize(rounded, 1 - 2 * fractions)
    solution = linear.relax() if fractions.any() else None  # it is a flow, so its corners are whole
    return np.rint(fractions if solution is None else solution[0]).astype(np.int64)


def _greedy(demands: _Demands) -> Ints:
    """Each stream goes where it adds least to the eighth powers of the lanes' times."""
    times = demands.times
    taken, busy = np.zeros(times.shape[1], np.int64), np.zeros(times.shape[0])
    for options, left in zip(demands.options, demands.streams.tolist(), strict=True):
        bounds, count = times.indptr[options.start : options.stop + 1], options.stop - options.start
        lane, time = times.indices[bounds[0] : bounds[-1]], times.data[bounds[0] : bounds[-1]]
        option = np.arange(count).repeat(np.diff(bounds))
        while left:
            batch = max(1, left // count)
            before, after = np.square(np.square(np.square([busy[lane], busy[lane] + batch * time])))
            best = int(np.argmin(np.bincount(option, (after - before) * demands.lane_gbs[lane], count)))
            busy[lane[option == best]] += batch * time[option == best]
            taken[options.start + best] += batch
            left -= batch
    return taken


def _improved(demands: _Demands, times: csr_array, taken: Ints) -> Ints:
    """A choice that eases the busiest of these lanes, if CP-SAT finds one."""
    units = (times * (RESOLUTION / (times @ taken).max(initial=1e-300))).rint().tocoo()
    linear = Linear()
    streams, busiest = linear.variables(demands.streams[demands.demand]), linear.variables(0.99 * RESOLUTION)
    linear.add(linear.rows(demands.streams.shape, demands.streams, demands.streams)[demands.demand], streams)
    lanes = linear.rows(units.shape[:1], high=0)
    linear.add(lanes[units.row], streams[units.col], units.data)
    linear.add(lanes, busiest, -1)
    linear.hint(streams, taken)
    linear.minimize(busiest)
    values = linear.improve(_SOLVER_SECONDS)[0] if units.nnz else None
    return taken if values is None else values[streams]
