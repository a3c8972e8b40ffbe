"""Symmetry, as cyclic shifts of a grid of ranks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.arrays import Ints, freeze


@dataclass(frozen=True, eq=False)
class Shifts:
    """A group of rank permutations: every cyclic shift of `grid` along its axes but the first.

    `grid[orbit, c1, ..., ck]` is a rank, and every rank appears once. Axes run from the outermost
    level of the cluster to the innermost: pods, nodes, GPUs. A shift is numbered like the cell that
    it moves cell 0 to. Only shift 0 leaves any rank in place, so every orbit of ranks, chunks or moves
    has `order` members and one representative stands for them all.
    """

    grid: Ints

    def __post_init__(self) -> None:
        freeze(self)

    @staticmethod
    def trivial(ranks: int) -> Shifts:
        """No symmetry: each rank is an orbit of its own."""
        return Shifts(np.arange(ranks))

    @property
    def ranks(self) -> int:
        return self.grid.size

    @property
    def axes(self) -> tuple[int, ...]:
        """The length of each cyclic axis."""
        return self.grid.shape[1:]

    @property
    def order(self) -> int:
        """The number of shifts."""
        return self.grid.size // len(self.grid)

    @property
    def representatives(self) -> Ints:
        """One rank of each orbit."""
        return self.grid.reshape(len(self.grid), -1)[:, 0]

    def orbit(self, rank: Ints) -> Ints:
        """The position in `representatives` of each rank's representative."""
        return self._cell[rank] // self.order

    def offset(self, rank: Ints) -> Ints:
        """The shift that takes a rank's representative to the rank."""
        return self._cell[rank] % self.order

    def apply(self, shift: Ints, rank: Ints) -> Ints:
        """Where each shift takes each rank. The arguments broadcast."""
        orbit, offset = np.divmod(self._cell[rank], self.order)
        moved: Ints = self.grid.ravel()[orbit * self.order + self.add(shift, offset)]
        return moved

    def add(self, first: Ints, second: Ints, sign: int = 1) -> Ints:
        """One shift after the other; with sign -1, after the other's inverse."""
        total = np.zeros(np.broadcast_shapes(np.shape(first), np.shape(second)), np.int64)
        stride = self.order
        for length in self.axes:
            stride //= length
            total += (first // stride + sign * (second // stride)) % length * stride
        return total

    def inverse(self, shift: Ints) -> Ints:
        return self.add(np.zeros((), np.int64), shift, -1)

    @cached_property
    def _cell(self) -> Ints:
        return np.argsort(self.grid.ravel())
