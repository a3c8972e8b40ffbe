"""Predicted time as a function of the message's size."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from synth.arrays import Floats
from synth.table import parse_launch
from synth.topology.model import Cluster

KNOT_BYTES: Floats = np.array([0, *(n << power for power in range(39) for n in (2, 3)), 1 << 40], float)
"""Sizes at which to sample a smooth formula: two to the octave."""


@dataclass(frozen=True, eq=False)
class Term:
    """The time that one thing would take if nothing else held the plan back.

    It runs straight between the knots, which start at size 0, and at `us_per_byte` after the last.
    """

    name: str
    knot_bytes: Floats
    knot_us: Floats
    us_per_byte: float
    min_bytes: float = 0.0  # it counts from this size up to, but not including, `max_bytes`
    max_bytes: float = math.inf

    @staticmethod
    def line(name: str, fixed_us: float, us_per_byte: float) -> Term:
        return Term(name, np.zeros(1), np.array([fixed_us], float), us_per_byte)

    def time_us(self, sizes: Floats) -> Floats:
        beyond = np.maximum(sizes - self.knot_bytes[-1], 0)
        time_us = np.interp(sizes, self.knot_bytes, self.knot_us) + beyond * self.us_per_byte
        return np.where((self.min_bytes <= sizes) & (sizes < self.max_bytes), time_us, 0.0)


@dataclass(frozen=True, eq=False)
class Curve:
    """The launch, and then the slowest term: a link, a thread block, a chain of steps."""

    launch_us: float
    terms: tuple[Term, ...]
    assumed: tuple[str, ...] = ()
    """The assumed or uncalibrated constants that the curve rests on."""

    def time_us(self, sizes: ArrayLike) -> Floats:
        """At nccl-tests sizes in bytes: an array, or one number."""
        time_us: Floats = self.launch_us + self._terms_us(sizes).max(axis=0)
        return time_us

    def bottleneck(self, size_bytes: float) -> str:
        """The slowest term's name; or "launch" or "latency", where half the time does not depend on size."""
        terms_us = self._terms_us(size_bytes)
        slowest = self.terms[int(terms_us.argmax())]
        latency_us = float(slowest.knot_us[0])
        if 2 * (self.launch_us + latency_us) <= self.launch_us + terms_us.max():
            return slowest.name
        return "launch" if self.launch_us > latency_us else "latency"

    def _terms_us(self, sizes: ArrayLike) -> Floats:
        return np.array([term.time_us(np.asarray(sizes, float)) for term in self.terms])


def launch_us(cluster: Cluster, launch: str) -> float:
    """What it costs to start one kernel, from a stream or from a graph."""
    from_stream_us = cluster.constant("launch.stream_us") if parse_launch(launch) == "stream" else 0.0
    return cluster.constant("launch.graph_us") + from_stream_us


def assumed_among(cluster: Cluster, names: Iterable[str]) -> tuple[str, ...]:
    """Those of these constants that neither a measurement nor a data sheet stands behind."""
    return tuple(sorted({name for name in names if cluster.constants[name].basis == "assumed"}))
