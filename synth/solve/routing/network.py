"""The cluster as the solver sees it: what sending between two ranks costs, counted once per orbit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Bools, Floats, Ints
from synth.shifts import Shifts
from synth.topology.model import Cluster, LinkKind

Allows = Callable[[Ints, Ints], Bools]

_TABULATED_PAIRS = 1 << 13  # up to here, all orbits of pairs are worked out at once and kept


@dataclass(frozen=True, eq=False)
class Connections:
    """One row for each orbit of ordered pairs of ranks."""

    sender: Ints  # the orbit of the sending rank
    usable: Bools
    far: Bools  # it crosses the network
    loads: csr_array  # [connection, resource]: microseconds, when every pair of the orbit sends a byte
    hop_us: Floats
    message_us: Floats
    byte_us: Floats  # of one pair alone, on its slowest link


@dataclass(frozen=True, eq=False)
class Edges:
    """Ordered pairs that can talk, sorted by sender, each with its row in `connections`."""

    src: Ints
    dst: Ints
    row: Ints
    connections: Connections


@dataclass(frozen=True, eq=False)
class Network:
    """Ranks under a symmetry. A *resource* is a link, or an orbit of links that all carry the same load."""

    cluster: Cluster
    symmetry: Shifts  # a subgroup of the cluster's
    allows: Allows | None = None
    members: Ints | None = field(default=None, kw_only=True)  # the cluster's ranks, where not all take part
    both_ways: bool = field(default=False, kw_only=True)  # each hop also runs backwards, as in an allreduce

    @property
    def ranks(self) -> int:
        return self.symmetry.ranks

    def key(self, src: Ints, dst: Ints) -> Ints:
        """A number for each pair's orbit, below orbits times ranks."""
        symmetry = self.symmetry
        if symmetry.order > 1:
            dst = symmetry.apply(symmetry.inverse(symmetry.offset(src)), dst)
        return symmetry.orbit(src) * self.ranks + dst

    def connections(self, src: Ints, dst: Ints) -> tuple[Connections, Ints]:
        """A table of connections, and each pair's row in it."""
        orbits = len(self.symmetry.representatives) if self._shares_orbits else self.ranks
        if orbits * self.ranks <= _TABULATED_PAIRS:
            return self._table, self.key(src, dst)
        keys, row = np.unique(self.key(src, dst), return_inverse=True)
        return self._connections(keys), row

    def can_talk(self, src: Ints, dst: Ints) -> Bools:
        connections, row = self.connections(src, dst)
        return connections.usable[row]

    def edges_among(self, ranks: Ints) -> Edges:
        return self._usable(np.repeat(ranks, len(ranks)), np.tile(ranks, len(ranks)))

    @cached_property
    def edges(self) -> Edges:
        """Every usable pair. See `degree` for how many there are."""
        if self.members is not None:
            return self.edges_among(np.arange(self.ranks))
        symmetry, shifts = self.symmetry, np.arange(self.symmetry.order)[:, None]
        peers = [self.cluster.neighbours(int(rank)) for rank in symmetry.representatives]
        src = symmetry.apply(shifts, np.repeat(symmetry.representatives, [len(p) for p in peers])).ravel()
        dst = symmetry.apply(shifts, np.concatenate(peers)).ravel()
        return self._usable(*np.divmod(np.sort(src * self.ranks + dst), self.ranks))

    @cached_property
    def degree(self) -> int:
        """About how many ranks one rank can talk to."""
        return self.ranks if self.members is not None else len(self.cluster.neighbours(self.ranks // 2))

    @cached_property
    def resources(self) -> int:
        links = self.cluster.links
        return int(links.orbit.max(initial=0)) + 1 if self._shares_orbits else len(links.orbit)

    @property
    def _shares_orbits(self) -> bool:
        return self.symmetry is self.cluster.symmetry

    @cached_property
    def _table(self) -> Connections:
        return self._connections(np.arange(len(self.symmetry.representatives) * self.ranks))

    def _usable(self, src: Ints, dst: Ints) -> Edges:
        connections, row = self.connections(src, dst)
        usable = connections.usable[row]
        return Edges(src[usable], dst[usable], row[usable], connections)

    def _connections(self, keys: Ints) -> Connections:
        cluster = self.cluster
        sender, dst = np.divmod(keys, self.ranks)
        src = self.symmetry.representatives[sender]
        if self.members is not None:
            src, dst = self.members[src], self.members[dst]
        paths = cluster.paths(src, dst)
        usable = paths.reachable & (src != dst)
        if self.allows:
            usable &= self.allows(src, dst)
        kind = np.where(usable, paths.kind, LinkKind.NVLINK)
        hop_us, message_us = (
            np.array([cluster.constant(f"{each.name.lower()}.{name}") for each in LinkKind])[kind]
            for name in ("hop_us", "message_us")
        )
        alone = self._link_times(paths.shares)
        byte_us = np.zeros(len(keys))
        np.maximum.at(byte_us, np.repeat(np.arange(len(keys)), np.diff(alone.indptr)), alone.data)
        hop_us += np.where(usable, paths.latency_us, 0)
        loads = self._orbit_loads(alone, src, dst)
        return Connections(sender, usable, kind >= LinkKind.NETWORK, loads, hop_us, message_us, byte_us)

    def _link_times(self, shares: csr_array) -> csr_array:
        byte_us = shares.data / (1e3 * self.cluster.rates_gbs[shares.indices])
        return csr_array((byte_us, shares.indices, shares.indptr), shares.shape)

    def _orbit_loads(self, alone: csr_array, src: Ints, dst: Ints) -> csr_array:
        pairs, symmetry = len(src), self.symmetry
        if not self._shares_orbits and symmetry.order > 1:
            shifts = np.arange(symmetry.order)[:, None]
            images = symmetry.apply(shifts, src).ravel(), symmetry.apply(shifts, dst).ravel()
            alone = self._link_times(self.cluster.paths(*images).shares)
        entries = alone.tocoo()
        pair, link, load = entries.row % pairs, entries.col, entries.data
        if self.both_ways:
            pair, link, load = np.tile(pair, 2), np.concatenate([link, link ^ 1]), np.tile(load, 2)
        if self._shares_orbits:
            link = self.cluster.links.orbit[link]
            load = load * symmetry.order / self._orbit_sizes[link]
        return csr_array((load, (pair, link)), (pairs, self.resources))

    @cached_property
    def _orbit_sizes(self) -> Ints:
        return np.bincount(self.cluster.links.orbit)
