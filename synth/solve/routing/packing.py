"""Routes by linear programming: mix the columns of each demand so that the busiest resource does least.

    minimize    busiest + weight * (mean depth of the columns used)
    subject to  the shares of each demand's columns add up to 1
                each resource's load is at most `busiest`

GLOP solves this over the columns known so far. Its duals price the resources, and the cheapest route under
those prices is the next column. Any prices also prove a bound: no plan beats the cheapest routes' total.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ortools.linear_solver import pywraplp

from synth.arrays import Floats
from synth.solve.budget import Stop
from synth.solve.routing.demand import Demand
from synth.solve.routing.pool import Pool
from synth.solve.routing.pricing import shallower, shortest_trees, spanning_trees
from synth.solve.routing.routes import Trees
from synth.solve.sat import distinct_columns

_KEEP_THE_BASIS = "use_preprocessing: false use_scaling: false"
_TOLERANCE = 2e-6
_SMOOTHING = 0.7  # prices lean this much towards the best so far, which steadies the duals
_SPARE_COLUMNS = 160  # of the least regret, kept beside those in use: whole chunks round better with them
_DEPTH_WEIGHTS = (0.0005, 0.005, 0.05)  # the share of throughput that one hop of depth is worth


@dataclass(frozen=True, eq=False)
class Packing:
    """Mixes of columns, from the fastest for large messages to the shallowest."""

    pool: Pool
    mixes: list[Floats]  # each column's part of its demand
    busiest_us: float  # of the first mix, for each byte of a share
    bound_us: float  # proven, likewise


def pack(seeds: Pool, traffic: Demand, bundled: bool, bound_us: float, rounds: int, stop: Stop) -> Packing:
    """Start from `seeds`, and generate columns for at most `rounds` rounds, or until `bound_us` is met."""
    master = _Master(seeds, is_final=not rounds)
    pricer = _Pricer(master, traffic, bundled)
    bound_us = pricer.reach_optimum(bound_us, rounds, stop)
    mixes, busiest_us, prices, worth_us = [master.mix], master.busiest_us, master.prices, master.worth_us
    for weight in _DEPTH_WEIGHTS:
        pricer.trade_for_depth(weight, min(rounds, 4 + rounds // 16), stop)
        mixes.append(master.mix)
    pool = Pool.join(master.pools)
    regret_us = pool.loads @ prices - worth_us[np.searchsorted(master.demands, pool.demand)]
    regret_us += pool.depth * busiest_us * 1e-3 / len(master.demands)
    padded = np.array([np.pad(mix, (0, len(pool) - len(mix))) for mix in mixes])
    kept = (padded > 1e-9).any(axis=0) | (np.arange(len(pool)) < len(seeds))
    kept[np.argsort(regret_us, kind="stable")[:_SPARE_COLUMNS]] = True
    solved = busiest_us <= bound_us * (1 + 3 * _TOLERANCE)
    return Packing(
        pool[np.flatnonzero(kept)], list(padded[:, kept]), busiest_us, busiest_us if solved else bound_us
    )


class _Master:
    """The LP over the columns so far. Loads are scaled so that `busiest` starts near 1.

    If the seeds are final, resources that they all load alike need only one row.
    """

    def __init__(self, seeds: Pool, is_final: bool) -> None:
        self.lp = pywraplp.Solver.CreateSolver("GLOP")
        self.lp.SetSolverSpecificParametersAsString(_KEEP_THE_BASIS)
        self.busiest = self.lp.NumVar(0, self.lp.infinity(), "")
        self.lp.Objective().SetCoefficient(self.busiest, 1)
        self.network, self.demands = seeds.network, np.unique(seeds.demand)
        self.scale_us = float(seeds.loads.sum(axis=0).max()) * len(self.demands) / len(seeds)
        self.served = [self.lp.Constraint(1, 1) for _ in self.demands]
        self.capacity: dict[int, pywraplp.Constraint] = {}
        self.shares: list[pywraplp.Variable] = []
        self.pools: list[Pool] = []
        self.depths: list[float] = []
        self.depth_us = 0.0  # what one hop of one column's depth costs
        demand = np.searchsorted(self.demands, seeds.demand)
        self.mix: Floats = 1 / np.bincount(demand)[demand]
        self.busiest_us = float((self.mix @ seeds.loads).max())
        self.prices, self.worth_us = np.ones(self.network.resources), np.zeros(len(self.demands))
        self.rows = distinct_columns(seeds.loads.tocsc()) if is_final else None
        self.add(seeds)
        self.solve()

    def add(self, pool: Pool) -> None:
        loads, depths = pool.loads, pool.depth.tolist()
        if self.rows is not None:
            loads = loads[:, self.rows]
        resources = (loads.indices if self.rows is None else self.rows[loads.indices]).tolist()
        amounts = (loads.data / self.scale_us).tolist()
        for resource in sorted(set(resources) - set(self.capacity)):
            self.capacity[resource] = self.lp.Constraint(-self.lp.infinity(), 0)
            self.capacity[resource].SetCoefficient(self.busiest, -1)
        for column, demand in enumerate(np.searchsorted(self.demands, pool.demand).tolist()):
            share = self.lp.NumVar(0, self.lp.infinity(), "")
            self.served[demand].SetCoefficient(share, 1)
            self.lp.Objective().SetCoefficient(share, depths[column] * self.depth_us / self.scale_us)
            for entry in range(loads.indptr[column], loads.indptr[column + 1]):
                self.capacity[resources[entry]].SetCoefficient(share, amounts[entry])
            self.shares.append(share)
        self.pools.append(pool)
        self.depths += depths

    def charge_depth(self, weight: float) -> None:
        self.depth_us = weight * self.busiest_us / len(self.demands)
        for share, depth in zip(self.shares, self.depths, strict=True):
            self.lp.Objective().SetCoefficient(share, depth * self.depth_us / self.scale_us)
        self.solve()

    def solve(self) -> bool:
        """If rounding errors defeat GLOP even from a fresh start, the last solution stands."""
        afresh = pywraplp.MPSolverParameters()
        afresh.SetIntegerParam(afresh.INCREMENTALITY, afresh.INCREMENTALITY_OFF)
        if self.lp.Solve() != self.lp.OPTIMAL and self.lp.Solve(afresh) != self.lp.OPTIMAL:
            return False
        self.busiest_us = float(self.busiest.solution_value()) * self.scale_us
        self.prices = np.zeros(self.network.resources)
        self.prices[list(self.capacity)] = [max(0, -row.dual_value()) for row in self.capacity.values()]
        self.worth_us = np.array([row.dual_value() for row in self.served]) * self.scale_us
        self.mix = np.array([max(0, share.solution_value()) for share in self.shares])
        return True

    def add_improving(self, pools: list[Pool]) -> bool:
        """Add the columns that cost less than their demand is worth, and solve again if there are any."""
        pool = Pool.join(pools).distinct()[0]
        cost_us = pool.loads @ self.prices + pool.depth * self.depth_us
        gain_us = self.worth_us[np.searchsorted(self.demands, pool.demand)] - cost_us
        improving = np.flatnonzero(gain_us > _TOLERANCE * self.busiest_us / len(self.demands))
        if len(improving):
            self.add(pool[improving])
        return bool(len(improving)) and self.solve()


class _Pricer:
    def __init__(self, master: _Master, traffic: Demand, bundled: bool) -> None:
        self.master, self.network, self.traffic, self.bundled = master, master.network, traffic, bundled

    def reach_optimum(self, bound_us: float, rounds: int, stop: Stop) -> float:
        """Returns the best bound proven on the way."""
        master, centre, centre_us = self.master, self.master.prices, 0.0
        for _ in range(rounds):
            if master.busiest_us <= bound_us * (1 + _TOLERANCE) or stop.due():
                break
            for smoothing in (_SMOOTHING, 0.0):
                prices = smoothing * centre + (1 - smoothing) * master.prices
                pool = self._cheapest(prices, 0)
                # Breaking ties by depth costs a little: take that off, so that the bound stays one.
                proven_us = float((pool.loads @ prices).sum() / prices.sum()) * (1 - _TOLERANCE)
                if proven_us > centre_us:
                    centre, centre_us, bound_us = prices, proven_us, max(bound_us, proven_us)
                if master.add_improving([pool]):
                    break
            else:
                break
        return bound_us

    def trade_for_depth(self, weight: float, rounds: int, stop: Stop) -> None:
        master = self.master
        master.charge_depth(weight)
        for _ in range(rounds):
            hop_prices = [master.depth_us / ranks for ranks in (1, 4)]
            if stop.due() or not master.add_improving([self._cheapest(master.prices, p) for p in hop_prices]):
                break

    def _cheapest(self, prices: Floats, price_per_hop: float) -> Pool:
        network, origins = self.network, self.traffic.origins
        price = (network.edges.connections.loads @ prices)[network.edges.row]
        tie = self.master.busiest_us * 1e-7 / (len(origins) * network.ranks**2)
        trees: Trees
        if self.traffic.multicast:
            trees = shallower(network, spanning_trees(network, price, origins), price, price_per_hop + tie)
            return Pool.of(network, trees, self.bundled)
        trees = shortest_trees(network, price + price_per_hop + tie, origins)
        return Pool.of(network, trees.paths(), self.bundled)
