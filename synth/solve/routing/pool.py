"""A pool of columns: the ways to serve each demand, and what each way costs.

A *demand* is a share that must be routed: an origin's, for all ranks, or an origin's for one destination.
A *column* is one way to route it. Where origins times destinations would be too many, all that an origin
sends is one demand, and a column is a bundle of paths.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csc_array, csr_array

from synth.arrays import Floats, Ints, group_rows, positions_within, random_words
from synth.solve.ordering.steps import route_hashes
from synth.solve.routing.network import Connections, Network
from synth.solve.routing.routes import Paths, Routes

SLICE_BYTES = 1 << 20
"""About what a relay must hold before it can pass data on."""

_SAMPLED_HOPS = 1 << 12  # tried first, since most routings that are unusable are so nearly everywhere


@dataclass(frozen=True, eq=False)
class Pool:
    network: Network
    routes: Routes
    column: Ints  # of each route, ascending
    demand: Ints  # of each column: any number that tells demands apart

    @staticmethod
    def of(network: Network, routes: Routes, bundled: bool) -> Pool:
        """The columns of routes that are sorted by origin, one route for each share."""
        if isinstance(routes, Paths) and bundled:
            origins, column = np.unique(routes.origin, return_inverse=True)
            return Pool(network, routes, column, origins)
        demand = routes.origin * network.ranks + (routes.destination if isinstance(routes, Paths) else 0)
        return Pool(network, routes, np.arange(len(routes)), demand)

    @staticmethod
    def whole(network: Network, routes: Routes) -> Pool:
        """All routes as one column."""
        return Pool(network, routes, np.zeros(len(routes), np.int64), np.zeros(1, np.int64))

    @staticmethod
    def join(pools: Sequence[Pool]) -> Pool:
        starts = np.cumsum([0, *map(len, pools[:-1])])
        return Pool(
            pools[0].network,
            type(pools[0].routes).join([pool.routes for pool in pools]),
            np.concatenate([pool.column + start for pool, start in zip(pools, starts, strict=True)]),
            np.concatenate([pool.demand for pool in pools]),
        )

    def __len__(self) -> int:
        return len(self.demand)

    def __getitem__(self, columns: Ints) -> Pool:
        """These columns, which may repeat."""
        sizes = np.bincount(self.column, minlength=len(self))[columns]
        routes = np.repeat(np.searchsorted(self.column, columns), sizes) + positions_within(sizes)
        column = np.repeat(np.arange(len(columns)), sizes)
        return Pool(self.network, self.routes[routes], column, self.demand[columns])

    def distinct(self) -> tuple[Pool, Ints]:
        """The pool without repeats, and where each column went."""
        hashes = np.add.reduceat(
            route_hashes(self.routes), np.searchsorted(self.column, np.arange(len(self)))
        )
        first, place = group_rows(self.demand, hashes)
        return self[first], place

    @property
    def connections(self) -> Connections:
        return self._connections[0]

    @cached_property
    def uses(self) -> csr_array:
        """[column, connection]: how many hops."""
        hops, shape = self.routes.hops, (len(self), len(self.connections.usable))
        return csr_array((np.ones(len(hops.route)), (self.column[hops.route], self._connections[1])), shape)

    @cached_property
    def loads(self) -> csr_array:
        """[column, resource]: microseconds for each byte of a share."""
        return self.uses @ self.connections.loads

    @cached_property
    def usable(self) -> bool:
        hops = self.routes.hops
        sample = slice(None, None, len(hops.src) // _SAMPLED_HOPS + 1)
        if sample.step > 1 and not self.network.can_talk(hops.src[sample], hops.dst[sample]).all():
            return False
        return bool(self.connections.usable[self._connections[1]].all())

    @cached_property
    def depth(self) -> Floats:
        """Of each column, in hops."""
        return self._longest(np.ones(len(self.connections.usable)))

    def delay_us(self, chunk_bytes: float) -> Floats:
        """Of each column: the latency of its longest route, and the time to fill the pipeline along it."""
        hop_us, byte_us = self._delays
        return hop_us + byte_us * min(chunk_bytes, SLICE_BYTES)

    @cached_property
    def _delays(self) -> tuple[Floats, Floats]:
        byte_us = self._longest(self.connections.byte_us)
        return self._longest(self.connections.hop_us), byte_us * (1 - 1 / np.maximum(self.depth, 1))

    @cached_property
    def _connections(self) -> tuple[Connections, Ints]:
        return self.network.connections(self.routes.hops.src, self.routes.hops.dst)

    def _longest(self, weight: Floats) -> Floats:
        hops, longest = self.routes.hops, np.zeros(len(self))
        np.maximum.at(longest, self.column[hops.route], hops.accumulate(weight[self._connections[1]]))
        return longest


@dataclass(frozen=True)
class Estimate:
    """What the solver minimizes. The cost model has the last word, on the plans that the solver offers."""

    busiest_us: float  # for each byte of a share
    time_us: float
    peers: int  # the most that one rank sends to

    def badness(self, max_peers: int) -> tuple[bool, float]:
        return self.peers > max_peers, self.time_us

    @staticmethod
    def of(pool: Pool, counts: Ints, split: int, share_bytes: float) -> Estimate:
        """When each column carries `counts` of its demand's `split` chunks."""
        connections = pool.connections
        used = (counts @ pool.uses) > 0
        busiest_us = float((counts @ pool.loads).max()) / split
        delay_us = pool.delay_us(share_bytes / split)[counts > 0].max()
        senders = len(pool.network.symmetry.representatives)
        messages_us = float(connections.message_us[used].sum()) / senders
        peers = int(np.bincount(connections.sender[used]).max())
        time_us = busiest_us * share_bytes + delay_us + messages_us
        return Estimate(busiest_us, float(f"{time_us:.6g}"), peers)  # rounded, so that equals tie


def column_hashes(matrix: csc_array) -> Ints:
    """A number for each column of a matrix, the same for equal ones."""
    weights = (random_words(matrix.shape[0]) >> np.uint64(11)).astype(float)
    hashes: Ints = (weights @ matrix).view(np.int64)
    return hashes


def distinct_columns(matrix: csc_array) -> Ints:
    """One of each kind of column that is not empty."""
    filled = np.flatnonzero(np.diff(matrix.indptr))
    return np.sort(filled[np.unique(column_hashes(matrix)[filled], return_index=True)[1]])
