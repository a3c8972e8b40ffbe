"""Shortest paths through switches, shared by rate."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Bools, Floats, Ints
from synth.topology.cables import Cables

_BLOCK_CELLS = 1 << 21
_KEPT_BLOCKS = 16


@dataclass(frozen=True, eq=False)
class Loads:
    """One row for each pair and link on its path: the part of each byte that the link carries."""

    pair: Ints
    link: Ints
    share: Floats

    @staticmethod
    def whole(pair: Ints, link: Ints) -> Loads:
        return Loads(pair, link, np.ones(len(pair)))

    @staticmethod
    def of(shares: csr_array) -> Loads:
        pair = np.repeat(np.arange(shares.shape[0]), np.diff(shares.indptr))
        return Loads(pair, shares.indices.astype(np.int64), shares.data)

    @staticmethod
    def join(parts: Iterable[Loads]) -> Loads:
        none = np.zeros(0, np.int64)
        columns = zip(*((p.pair, p.link, p.share) for p in (Loads.whole(none, none), *parts)), strict=True)
        return Loads(*(np.concatenate(column) for column in columns))

    def __getitem__(self, rows: Ints | Bools) -> Loads:
        return Loads(self.pair[rows], self.link[rows], self.share[rows])

    def among(self, pairs: Ints, first_link: Ints | int = 0) -> Loads:
        """Renumbered: pair i becomes `pairs[i]`, and its links count from `first_link`."""
        offset = first_link if isinstance(first_link, int) else first_link[self.pair]
        return Loads(pairs[self.pair], self.link + offset, self.share)

    def reversed(self) -> Loads:
        return Loads(self.pair, self.link ^ 1, self.share)

    def routed(self, pairs: int) -> Bools:
        """Of each pair: whether it has a path."""
        return np.bincount(self.pair, minlength=pairs) > 0

    def matrix(self, pairs: int, links: int) -> csr_array:
        cells = self.pair.astype(np.int32), self.link.astype(np.int32)
        return csr_array((self.share, cells), shape=(pairs, links))


@dataclass(frozen=True, eq=False)
class Router:
    """Routes over the live `usable` cables, with only the vertices that are `relays` in between.

    At each vertex, traffic splits over the next links in proportion to what each can carry to the end.
    """

    cables: Cables
    usable: Bools
    relays: Bools
    _blocks: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def loads(self, src: Ints, dst: Ints) -> Loads:
        """The mean of the way there and the way back, so that a reversed plan loads the reversed links."""
        vertices, count = len(self.relays), len(src)
        keys, pair = np.unique(np.append(dst * vertices + src, src * vertices + dst), return_inverse=True)
        shares = self._towards(*np.divmod(keys, vertices)).matrix(len(keys), 2 * len(self.cables)) / 2
        return Loads.join([Loads.of(shares[pair[:count]]), Loads.of(shares[pair[count:]]).reversed()])

    def _towards(self, dst: Ints, src: Ints) -> Loads:
        block, within = np.divmod(dst, self._block_size)
        parts = []
        for number in np.unique(block).tolist():
            pairs = np.flatnonzero(block == number)
            crosses, advances = self._block(number)
            start = Loads.whole(np.arange(len(pairs)), within[pairs] * len(self.relays) + src[pairs])
            flow = start.matrix(len(pairs), advances.shape[0])
            while flow.nnz:
                parts.append(Loads.of(flow @ crosses).among(pairs))
                flow = flow @ advances
        return Loads.join(parts)

    @property
    def _block_size(self) -> int:
        vertices = len(self.relays)
        return max(1, min(vertices, _BLOCK_CELLS // max(vertices, 2 * len(self.cables))))

    def _block(self, number: int) -> tuple[Any, Any]:
        if number not in self._blocks:
            if len(self._blocks) == _KEPT_BLOCKS:
                self._blocks.popitem()
            ends = np.arange(len(self.relays))[number * self._block_size :][: self._block_size]
            self._blocks[number] = self._steps(ends)
        return self._blocks[number]

    def _steps(self, ends: Ints) -> tuple[Any, Any]:
        """For traffic at each (end, vertex): the links that it crosses next, and where it then is."""
        links = np.flatnonzero((self.usable & (self.cables.gbs > 0)).repeat(2))
        tail, head, gbs = self.cables.tail[links], self.cables.head[links], self.cables.gbs[links // 2]
        vertices = len(self.relays)
        onward_gbs = np.zeros((len(ends), vertices))
        onward_gbs[np.arange(len(ends)), ends] = np.inf
        frontier, crossings, advances = onward_gbs > 0, [], []
        while frontier.any():
            unseen = onward_gbs == 0
            end, edge = np.nonzero(frontier[:, head] & unseen[:, tail])
            carried_gbs = np.minimum(gbs[edge], onward_gbs[end, head[edge]])
            here = end * vertices + tail[edge]
            np.add.at(onward_gbs.ravel(), here, carried_gbs)
            share = carried_gbs / onward_gbs.ravel()[here]
            crossings.append(Loads(here, links[edge], share))
            advances.append(Loads(here, end * vertices + head[edge], share))
            frontier = unseen & (onward_gbs > 0) & self.relays
        states = onward_gbs.size
        return Loads.join(crossings).matrix(states, 2 * len(self.cables)), Loads.join(advances).matrix(
            states, states
        )
