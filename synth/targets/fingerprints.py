"""What a collective must compute, on numbers that stand for chunks.

Each input chunk is a random 64-bit number, and values add modulo 2**64. A wrong, missing or repeated
contribution therefore changes the result, but for a chance of about one in 2**60. 0 is "never written".
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from synth.arrays import Ints
from synth.kinds import Kind

Words = NDArray[np.uint64]


def scramble(words: Words) -> Words:
    """A permutation of all words that looks random, and leaves 0 in place."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


@dataclass(frozen=True)
class Definition:
    """A collective on buffers of so many chunks."""

    kind: Kind
    ranks: int
    inputs: int
    outputs: int
    root: int = 0

    def input(self, rank: int) -> Words:
        return self._chunk(np.array(rank), np.arange(self.inputs))

    def output(self, rank: int) -> Words:
        """What a rank must end with, if it gets a result."""
        index = np.arange(self.outputs)
        own = index + rank * self.outputs * (self.outputs < self.inputs)
        if self.kind.reduces:
            return self._sums[own]
        if self.kind in (Kind.BROADCAST, Kind.SCATTER):
            return self._chunk(np.array(self.root), own)
        if self.kind is Kind.ALLTOALL:
            share = self.outputs // self.ranks
            return self._chunk(index // share, rank * share + index % share)
        return self._gathered

    def first_wrong(self, outputs: Sequence[Words]) -> tuple[int, int, str] | None:
        """A rank, a chunk of its output, and what is wrong with that."""
        for rank in [self.root] if self.kind in (Kind.REDUCE, Kind.GATHER) else range(self.ranks):
            expected = self.output(rank)
            if (wrong := outputs[rank] != expected).any():
                chunk = int(wrong.argmax())
                return rank, chunk, self._diagnose(int(outputs[rank][chunk]), int(expected[chunk]))
        return None

    def with_likeliest_root(self, outputs: Sequence[Words]) -> Definition:
        """The root for which the most of these outputs are right."""
        rank = np.arange(self.ranks)
        if self.kind in (Kind.REDUCE, Kind.GATHER):
            score = np.array([(output == self.output(0)).sum() for output in outputs])
        else:
            first = self._chunk(rank[:, None], rank * self.outputs * (self.outputs < self.inputs))
            score = (first == np.array([output[0] for output in outputs])).sum(axis=1)
        return replace(self, root=int(score.argmax()))

    def _chunk(self, rank: Ints, index: Ints) -> Words:
        return scramble((rank * self.inputs + index + 1).astype(np.uint64))

    @cached_property
    def _gathered(self) -> Words:
        return self._chunk(np.array(0), np.arange(self.outputs))

    @cached_property
    def _sums(self) -> Words:
        return sum(map(self.input, range(self.ranks)), np.zeros(self.inputs, np.uint64))

    def _diagnose(self, value: int, expected: int) -> str:
        if not value:
            return "holds no value"
        for suspect, words in (
            (value, "holds only {}" if self.kind.reduces else "holds {} instead"),
            (value - expected, "has {} summed twice" if self.kind.reduces else "has {} added to it"),
            (expected - value, "lacks {}"),
        ):
            for rank in range(self.ranks):
                for index in np.flatnonzero(self.input(rank) == np.uint64(suspect % (1 << 64))):
                    return words.format(f"input chunk {index} of rank {rank}")
        return "is a wrong sum: contributions are missing, repeated or of other chunks"
