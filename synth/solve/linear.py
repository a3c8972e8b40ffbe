"""The one way into OR-Tools: linear models written as arrays, for CP-SAT or for GLOP, and maximum flows.

Both solvers are reached through their thin bindings, which load in a tenth of the time of `cp_model`. They
run on one worker with a fixed seed, and stop by counted work, so that every run gives the same answer.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, csr_matrix

from synth.arrays import Floats, Ints

RESOLUTION = 100_000
"""Integer units in the time of a model's hint."""
NEGLIGIBLE = 0.002
"""A share of that time that is not worth a search."""

_HUGE = 1 << 50
_SECONDS_PER_TERM = 1e-6  # for building and loading a model, which CP-SAT does not count


class Status(StrEnum):
    FEASIBLE = "feasible"
    INFEASIBLE = "infeasible"
    UNKNOWN = "unknown"


class Linear:
    """Variables that are at least zero, and bounds on weighted sums of them."""

    def __init__(self) -> None:
        self._variables: list[Floats] = [np.zeros((2, 0))]
        self._rows: list[Floats] = [np.zeros((2, 0))]
        self._terms: list[list[Any]] = [[np.zeros(0, np.int64)] * 3]
        self._costs: dict[int, float] = {}
        self._hints: dict[int, int] = {}
        self._circuit: tuple[Ints, Ints, Ints] | None = None

    def variables(self, high: ArrayLike, low: ArrayLike = 0) -> Ints:
        """New variables, in the shape of their bounds. Those whose `high` is zero cost the solver nothing."""
        return _append(self._variables, low, high)

    def rows(self, shape: tuple[int, ...], low: ArrayLike = -np.inf, high: ArrayLike = np.inf) -> Ints:
        """New sums, still empty."""
        return _append(self._rows, np.broadcast_to(low, shape), high)

    def add(self, rows: ArrayLike, variables: ArrayLike, weights: ArrayLike = 1) -> None:
        """Add terms to sums. The arguments broadcast."""
        self._terms.append([column.ravel() for column in np.broadcast_arrays(weights, rows, variables)])

    def circuit(self, tails: Ints, heads: Ints, taken: Ints) -> None:
        """The arcs that are `taken` form one cycle through all vertices."""
        self._circuit = tails, heads, taken

    def minimize(self, variables: ArrayLike, weights: ArrayLike = 1) -> None:
        """Add terms to the objective."""
        self._costs.update(_pairs(variables, weights))

    def hint(self, variables: ArrayLike, values: ArrayLike) -> None:
        self._hints.update(_pairs(variables, values))

    def satisfy(self, budget: float, **parameters: float) -> tuple[Status, Ints, float]:
        """The best whole values found within a budget of deterministic seconds, and those spent."""
        from ortools.sat.python import cp_model_helper as sat

        used, bounds, matrix, row_bounds, _ = self._packed()
        model = sat.CpModelProto()
        for domain in bounds.T.astype(np.int64).tolist():
            model.variables.add().domain.extend(domain)
        starts, columns, weights = (
            a.astype(np.int64).tolist() for a in (matrix.indptr, matrix.indices, matrix.data)
        )
        for row, domain in enumerate(np.clip(row_bounds.T, -_HUGE, _HUGE).astype(np.int64).tolist()):
            linear = model.constraints.add().linear
            linear.vars.extend(columns[starts[row] : starts[row + 1]])
            linear.coeffs.extend(weights[starts[row] : starts[row + 1]])
            linear.domain.extend(domain)
        place = (np.cumsum(used) - 1).tolist()
        if self._circuit:
            circuit, (tails, heads, taken) = model.constraints.add().circuit, self._circuit
            circuit.tails.extend(tails.tolist())
            circuit.heads.extend(heads.tolist())
            circuit.literals.extend([place[arc] for arc in taken])
        for variable, cost in self._costs.items():
            model.objective.vars.append(place[variable])
            model.objective.coeffs.append(round(cost))
        for variable, value in self._hints.items():
            model.solution_hint.vars.append(place[variable])
            model.solution_hint.values.append(int(value))
        settings, solver = sat.SatParameters(), sat.SolveWrapper()
        fixed = {"num_workers": 1, "max_deterministic_time": budget, "catch_sigint_signal": False}
        for name, setting in (fixed | parameters).items():
            setattr(settings, name, setting)
        solver.set_parameters(settings)
        with ThreadPoolExecutor(1) as pool:  # so that this thread can hear Ctrl-C
            try:
                response = pool.submit(solver.solve, model).result()
            finally:
                solver.stop_search()
        assert response.status != sat.MODEL_INVALID, response.solution_info
        values = np.zeros(len(used), np.int64)
        status = Status.INFEASIBLE if response.status == sat.INFEASIBLE else Status.UNKNOWN
        if response.status in (sat.OPTIMAL, sat.FEASIBLE):
            status, values[used] = Status.FEASIBLE, list(response.solution)
        return status, values, response.deterministic_time + matrix.nnz * _SECONDS_PER_TERM

    def improve(self, budget: float) -> tuple[Ints | None, float]:
        """As `satisfy`, for a model whose hint is good already. None if nothing was found."""
        settings = {"cp_model_probing_level": 0, "max_presolve_iterations": 1}
        status, values, spent = self.satisfy(budget, relative_gap_limit=NEGLIGIBLE, **settings)
        return values if status is Status.FEASIBLE else None, spent

    def relax(self) -> tuple[Floats, Floats] | None:
        """The best values if they need not be whole, and the dual of each row. None if GLOP fails."""
        from ortools.linear_solver.python import model_builder_helper as lp

        used, bounds, matrix, row_bounds, kept = self._packed()
        costs, values, duals = np.zeros(len(used)), np.zeros(len(used)), np.zeros(len(kept))
        costs[list(self._costs)] = list(self._costs.values())
        model, solver = lp.ModelBuilderHelper(), lp.ModelSolverHelper("glop")
        model.fill_model_from_sparse_data(*bounds, costs[used], *row_bounds, csr_matrix(matrix, dtype=float))
        solver.solve(model)
        if solver.status() != lp.SolveStatus.OPTIMAL:
            return None
        values[used], duals[kept] = solver.variable_values(), solver.dual_values()
        return values, duals

    def minimum(self, variable: Ints) -> float:
        """The least value that one variable can take, if values need not be whole."""
        self.minimize(variable)
        solution = self.relax()
        assert solution is not None
        return float(solution[0][variable])

    def _packed(self) -> tuple[Any, Floats, csr_array, Floats, Any]:
        """Without the variables that are zero, and the rows that then say nothing."""
        bounds, row_bounds = np.hstack(self._variables), np.hstack(self._rows)
        weights, rows, variables = (np.concatenate(column) for column in zip(*self._terms, strict=True))
        used = (bounds != 0).any(axis=0)
        matrix = csr_array((weights, (rows, variables)), (row_bounds.shape[1], len(used)))[:, used]
        idle = (row_bounds[0] == -np.inf) & (row_bounds[1] >= 0) & (matrix.maximum(0).sum(axis=1) == 0)
        idle |= (row_bounds[0] <= 0) & (row_bounds[1] >= 0) & (np.diff(matrix.indptr) == 0)
        return used, bounds[:, used], matrix[~idle], row_bounds[:, ~idle], ~idle


def least_flow(tails: Ints, heads: Ints, capacities: Ints, source: int, sinks: list[int]) -> int:
    """The smallest of the maximum flows from `source` to each of `sinks`."""
    from ortools.graph.python import max_flow

    flow, flows = max_flow.SimpleMaxFlow(), []
    flow.add_arcs_with_capacity(tails, heads, capacities)
    for sink in sinks:
        flow.solve(source, sink)
        flows.append(int(flow.optimal_flow()))
    return min(flows)


def _pairs(variables: ArrayLike, values: ArrayLike) -> Iterator[tuple[int, Any]]:
    return zip(*(column.ravel().tolist() for column in np.broadcast_arrays(variables, values)), strict=True)


def _append(bounds: list[Floats], low: ArrayLike, high: ArrayLike) -> Ints:
    first = sum(part.shape[1] for part in bounds)
    pair = np.array(np.broadcast_arrays(low, high), float)
    bounds.append(pair.reshape(2, -1))
    return np.arange(first, first + pair[0].size).reshape(pair.shape[1:])
