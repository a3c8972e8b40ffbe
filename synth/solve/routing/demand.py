"""A collective as the solver routes it: data that spreads from some origins."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from synth.arrays import Ints
from synth.collective import EVERY, Collective
from synth.kinds import Kind
from synth.shifts import Shifts

Fits = Callable[[int], bool]
"""Whether the target takes a plan that cuts the message into so many chunks."""


def anything_fits(chunks: int) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class Demand:
    """Each origin has one *share* for all ranks together (multicast), or one for each of them."""

    multicast: bool
    origins: Ints  # ascending: the representative ranks, or the root

    @staticmethod
    def of(kind: Kind, symmetry: Shifts, root: int = 0) -> Demand:
        collective, chunk = Collective(kind, symmetry.ranks), np.zeros(1, np.int64)
        multicast = EVERY in (collective.origin(chunk)[0], collective.destination(chunk)[0])
        return Demand(multicast, np.array([root]) if kind.rooted else np.sort(symmetry.representatives))


def shares(kind: Kind, ranks: int) -> int:
    """Into how many shares a message is cut before it is routed."""
    return ranks if kind.shared_out or kind is Kind.ALLREDUCE else 1


def allreduce_splits(routes: int, fits: Fits) -> list[int]:
    """Chunk counts that fit, for dealing out over `routes` routes: the nearest, then ever more even ones."""
    if fits(routes):
        return [routes]
    fitting = [chunks for chunks in range(1, max(12 * routes, 64) + 1) if fits(chunks)]
    splits = [min(fitting, key=lambda chunks: max(chunks / routes, routes / chunks))]
    for chunks in fitting:
        if chunks > splits[-1] and _unevenness(chunks, routes) < _unevenness(splits[-1], routes) - 0.05:
            splits.append(chunks)
    return splits


def _unevenness(chunks: int, routes: int) -> float:
    return -(-chunks // routes) * routes / chunks
