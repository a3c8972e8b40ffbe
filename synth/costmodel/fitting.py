"""Fits constants to measured times, robustly and on a logarithmic scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import least_squares

from synth.arrays import Floats
from synth.topology.model import Cluster, Constant

_STEP = 0.02  # of a finite difference
_NOISE = 0.1  # an error beyond this counts less and less: real sweeps have spikes


@dataclass(frozen=True, eq=False)
class Sweep:
    """Measured times, and how to predict them from any constants without analysing a plan again."""

    cluster: Cluster
    predict_us: Callable[[Cluster], Floats]
    measured_us: Floats
    weights: Floats  # of each point
    _derivatives: dict[str, tuple[dict[str, float], Floats]] = field(default_factory=dict)

    def errors(self, values: dict[str, float]) -> Floats:
        """The logarithm of predicted over measured, with these constants."""
        constants = {name: Constant(value, "fitted") for name, value in values.items()}
        return np.log(self.predict_us(self.cluster.with_constants(constants)) / self.measured_us)

    def derivative(self, values: dict[str, float], errors: Floats, name: str, reuse: float) -> Floats:
        """Of `errors` against a constant's logarithm. An earlier one serves within `reuse` of its place."""
        then, derivative = self._derivatives.get(name, ({}, errors))
        if then.keys() != values.keys() or any(abs(math.log(then[n] / values[n])) > reuse for n in values):
            derivative = (errors - self.errors({**values, name: values[name] * math.exp(-_STEP)})) / _STEP
            self._derivatives[name] = values, derivative
        return derivative


@dataclass(frozen=True)
class Factor:
    """An unknown by which one constant is multiplied in some sweeps. Several may apply to one constant."""

    name: str
    sweeps: frozenset[Sweep]
    spread: float  # of its logarithm, before any data
    power: Callable[[Cluster], float] = lambda _: 1.0  # to which it is raised on each cluster


def values_of(sweep: Sweep, factors: Sequence[Factor], logs: Floats) -> dict[str, float]:
    """The sweep's constants, given each factor's logarithm."""
    values: dict[str, float] = {}
    for factor, log in zip(factors, logs.tolist(), strict=True):
        if sweep in factor.sweeps:
            before = values.get(factor.name, sweep.cluster.constant(factor.name))
            values[factor.name] = before * math.exp(log * factor.power(sweep.cluster))
    return {name: bounded(name, value) for name, value in values.items()}


def bounded(name: str, value: float) -> float:
    """An efficiency or a share cannot pass 1."""
    return min(value, 1.0) if name.endswith(("efficiency", "share")) else value


def fit(
    sweeps: Sequence[Sweep], factors: Sequence[Factor], start: Floats | None = None, reuse: float = 0.0
) -> tuple[Floats, Floats]:
    """The likeliest logarithm of each factor, and there the Jacobian [point, factor] of the errors."""
    prior = np.diag([_NOISE / factor.spread for factor in factors])

    def residuals(logs: Floats) -> Floats:
        errors = (
            sweep.weights * _softened(sweep.errors(values_of(sweep, factors, logs)))[0] for sweep in sweeps
        )
        return np.concatenate([*errors, prior @ logs])

    def jacobian(logs: Floats) -> Floats:
        return np.vstack([*(_jacobian(sweep, factors, logs, reuse) for sweep in sweeps), prior])

    start = np.zeros(len(factors)) if start is None else start
    found = least_squares(residuals, start, jacobian, bounds=(-12, 12), ftol=2e-4, xtol=1e-3, max_nfev=40)
    return found.x, found.jac[: -len(factors)] / _NOISE


def _softened(errors: Floats) -> tuple[Floats, Floats]:
    """Residuals whose squares grow like the error's near 0 and like its root far off, with derivatives."""
    growth = 1 + (errors / _NOISE) ** 2
    residuals = np.sign(errors) * 2 * _NOISE * np.sqrt(growth**0.25 - 1)
    derivatives = np.divide(
        errors * growth**-0.75, residuals, out=np.ones_like(errors), where=np.abs(errors) > 1e-6
    )
    return residuals, derivatives


def _jacobian(sweep: Sweep, factors: Sequence[Factor], logs: Floats, reuse: float) -> Floats:
    values = values_of(sweep, factors, logs)
    errors = sweep.errors(values)
    jacobian = np.zeros((len(errors), len(factors)))
    for column, factor in enumerate(factors):
        if sweep in factor.sweeps:
            derivative = sweep.derivative(values, errors, factor.name, reuse)
            jacobian[:, column] = derivative * factor.power(sweep.cluster)
    return (sweep.weights * _softened(errors)[1])[:, None] * jacobian
