"""What the CP-SAT models share: repeatable solving, and sums over sparse matrices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ortools.sat.python import cp_model
from scipy.sparse import csc_array

from synth.arrays import Ints, random_words

RESOLUTION = 100_000
"""Integer units in the time of a model's hint."""

NEGLIGIBLE = 0.002
"""A share of that time that is not worth a search."""


def solved(model: cp_model.CpModel, seconds: float) -> cp_model.CpSolver | None:
    """The solver with its best solution after `seconds` of deterministic time, if it found one."""
    solver = cp_model.CpSolver()
    settings = solver.parameters
    settings.num_workers, settings.random_seed, settings.max_deterministic_time = 1, 0, seconds
    settings.catch_sigint_signal, settings.relative_gap_limit = False, NEGLIGIBLE
    settings.cp_model_probing_level, settings.max_presolve_iterations = 0, 1
    return solver if solver.solve(model) in (cp_model.OPTIMAL, cp_model.FEASIBLE) else None


def total(
    variables: Sequence[cp_model.IntVar], which: Ints, weights: Ints | None = None
) -> cp_model.LinearExpr:
    """The sum of some of the variables, weighted or not."""
    terms = [variables[index] for index in which.tolist()]
    return cp_model.LinearExpr.weighted_sum(terms, [1] * len(terms) if weights is None else weights.tolist())


def column_hashes(matrix: csc_array) -> Ints:
    """A number for each column of a matrix, the same for equal ones."""
    weights = (random_words(matrix.shape[0]) >> np.uint64(11)).astype(float)
    hashes: Ints = (weights @ matrix).view(np.int64)
    return hashes


def distinct_columns(matrix: csc_array) -> Ints:
    """One of each kind of column that is not empty."""
    filled = np.flatnonzero(np.diff(matrix.indptr))
    return np.sort(filled[np.unique(column_hashes(matrix)[filled], return_index=True)[1]])
