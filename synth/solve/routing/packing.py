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
from scipy.sparse import vstack

from synth.arrays import Floats
from synth.budget import Budget
from synth.solve.linear import Linear
from synth.solve.routing.demand import Demand
from synth.solve.routing.network import Network
from synth.solve.routing.pool import Pool, distinct_columns
from synth.solve.routing.pricing import shallower, shortest_trees, spanning_trees
from synth.solve.routing.routes import Trees

_TOLERANCE = 2e-6
_SMOOTHING = 0.7  # prices lean this much towards the best so far, which steadies the duals
_SPARE_COLUMNS = 160  # of the least regret, kept beside those in use: whole chunks round better with them
_ACTIVE = 2  # columns for each row: only the most promising enter the LP
_DEPTH_SHARE = 0.1  # of the work, for each price on depth
_DEPTH_WEIGHTS = (0.0005, 0.005, 0.05)  # the share of throughput that one hop of depth is worth


@dataclass(frozen=True, eq=False)
class Packing:
    """Mixes of columns, from the fastest for large messages to the shallowest."""

    pool: Pool
    mixes: list[Floats]  # each column's part of its demand
    busiest_us: float  # of the first mix, for each byte of a share
    bound_us: float  # proven, likewise


def pack(seeds: Pool, demand: Demand, bundled: bool, bound_us: float, budget: Budget, work: float) -> Packing:
    """Start from `seeds`, and generate columns until `bound_us` is met or about so much `work` is spent."""
    master, end = _Master(seeds, budget, is_final=not work), budget.spent + work
    pricer = _Pricer(master, demand, bundled)
    bound_us = pricer.reach_optimum(bound_us, end - work * _DEPTH_SHARE * len(_DEPTH_WEIGHTS))
    mixes, busiest_us, prices, worth_us = [master.mix], master.busiest_us, master.prices, master.worth_us
    for weight in _DEPTH_WEIGHTS:
        pricer.trade_for_depth(weight, budget.spent + work * _DEPTH_SHARE)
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


def pricing_work(network: Network, demand: Demand) -> float:
    """Of finding one column for each demand."""
    edges = network.ranks * max(network.degree, 8)
    return 1.5 + (len(demand.origins) * edges + demand.multicast * 4 * network.ranks**2) / 8000


class _Master:
    """The LP over the columns so far. Loads are scaled so that `busiest` starts near 1.

    If the seeds are final, resources that they all load alike need only one row.
    """

    def __init__(self, seeds: Pool, budget: Budget, is_final: bool) -> None:
        self.network, self.demands, self.budget = seeds.network, np.unique(seeds.demand), budget
        self.pools, self.loads, self.depth = [seeds], seeds.loads, seeds.depth
        self.demand = np.searchsorted(self.demands, seeds.demand)
        self.scale_us = float(seeds.loads.sum(axis=0).max()) * len(self.demands) / len(seeds)
        self.depth_us = 0.0  # what one hop of one column's depth costs
        self.mix: Floats = 1 / np.bincount(self.demand)[self.demand]
        self.busiest_us = float((self.mix @ seeds.loads).max())
        self.prices: Floats = np.ones(self.network.resources)
        self.worth_us: Floats = np.zeros(len(self.demands))
        self.rows = distinct_columns(seeds.loads.tocsc()) if is_final else np.arange(self.network.resources)
        self.solve()

    def solve(self) -> bool:
        """If rounding errors defeat GLOP, the last solution stands."""
        costs_us = self.loads @ self.prices + self.depth * self.depth_us - self.worth_us[self.demand]
        active = np.argsort(costs_us, kind="stable")
        active = np.union1d(
            active[: _ACTIVE * (len(self.demands) + len(self.rows))], np.flatnonzero(self.mix)
        )
        linear, loads = Linear(), self.loads[active][:, self.rows].tocoo()
        shares, busiest = linear.variables(np.full(len(active), np.inf)), linear.variables(np.inf)
        served, capacity = linear.rows(self.demands.shape, 1, 1), linear.rows(self.rows.shape, high=0)
        linear.add(served[self.demand[active]], shares)
        linear.add(capacity[loads.col], shares[loads.row], loads.data / self.scale_us)
        linear.add(capacity, busiest, -1)
        linear.minimize(busiest)
        linear.minimize(shares, self.depth[active] * self.depth_us / self.scale_us)
        self.budget.spend(1.5 + loads.nnz / 1500)
        if (solution := linear.relax()) is None:
            return False
        values, duals = solution
        self.mix, self.prices = np.zeros(len(self.demand)), np.zeros(self.network.resources)
        self.mix[active], self.prices[self.rows] = values[shares].clip(0), (-duals[capacity]).clip(0)
        self.busiest_us, self.worth_us = float(values[busiest]) * self.scale_us, duals[served] * self.scale_us
        return True

    def add_improving(self, pools: list[Pool]) -> bool:
        """Add the columns that cost less than their demand is worth, and solve again if there are any."""
        pool = Pool.join(pools).distinct()[0]
        cost_us = pool.loads @ self.prices + pool.depth * self.depth_us
        gain_us = self.worth_us[np.searchsorted(self.demands, pool.demand)] - cost_us
        improving = np.flatnonzero(gain_us > _TOLERANCE * self.busiest_us / len(self.demands))
        if len(improving):
            self.pools.append(pool := pool[improving])
            self.loads, self.depth = (
                vstack([self.loads, pool.loads], "csr"),
                np.append(self.depth, pool.depth),
            )
            self.demand = np.append(self.demand, np.searchsorted(self.demands, pool.demand))
        return bool(len(improving)) and self.solve()


class _Pricer:
    def __init__(self, master: _Master, demand: Demand, bundled: bool) -> None:
        self.master, self.network, self.demand, self.bundled = master, master.network, demand, bundled

    def reach_optimum(self, bound_us: float, until: float) -> float:
        """Returns the best bound proven on the way."""
        master, centre, centre_us = self.master, self.master.prices, 0.0
        while master.busiest_us > bound_us * (1 + _TOLERANCE) and master.budget.lasts(until):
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

    def trade_for_depth(self, weight: float, until: float) -> None:
        master = self.master
        master.depth_us = weight * master.busiest_us / len(master.demands)
        gains = master.solve()
        while gains and master.budget.lasts(until):
            gains = master.add_improving([self._cheapest(master.prices, master.depth_us / n) for n in (1, 4)])

    def _cheapest(self, prices: Floats, price_per_hop: float) -> Pool:
        network, origins = self.network, self.demand.origins
        self.master.budget.spend(pricing_work(network, self.demand))
        price = (network.edges.connections.loads @ prices)[network.edges.row]
        tie = self.master.busiest_us * 1e-7 / (len(origins) * network.ranks**2)
        trees: Trees
        if self.demand.multicast:
            trees = shallower(network, spanning_trees(network, price, origins), price, price_per_hop + tie)
            return Pool.of(network, trees, self.bundled)
        trees = shortest_trees(network, price + price_per_hop + tie, origins)
        return Pool.of(network, trees.paths(), self.bundled)
