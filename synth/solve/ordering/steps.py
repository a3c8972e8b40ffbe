"""From routes to a schedule: the step of each hop, and the direction in which it runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from synth.arrays import Bools, Ints, group_rows, positions_within, random_words, sort_order
from synth.collective import Collective
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.shifts import Shifts
from synth.solve.routing.network import Network
from synth.solve.routing.routes import NO_PARENT, Hops, Paths, Routes

_SETTLING_ROUNDS = 48  # enough for doubling over a million ranks


class Coalesce(Enum):
    """Which connections wait for all their chunks, to send them in one transfer."""

    NONE = "none"
    FAR = "far"
    ALL = "all"


@dataclass(frozen=True, eq=False)
class Routing:
    """A route for every chunk that starts on a representative rank."""

    name: str
    routes: Routes
    symmetry: Shifts

    def steps(self, network: Network, coalesce: Coalesce) -> Ints:
        """The earliest steps that coalesce so. Where that cannot be, as in a ring, they coalesce less."""
        hops = self.routes.hops
        if coalesce is not Coalesce.NONE:
            keys = Network(network.cluster, self.symmetry).key(hops.src, hops.dst)
            _, first, connection = np.unique(keys, return_index=True, return_inverse=True)
            connections, row = network.connections(hops.src[first], hops.dst[first])
            far = connections.far[row][connection]
            for waits in [np.ones_like(far), far] if coalesce is Coalesce.ALL else [far]:
                if (step := _coalesced(hops, connection, waits)) is not None:
                    return step
        return hops.depth

    def schedule(self, kind: Kind, step: Ints, root: int = 0) -> Schedule:
        """The schedule that runs these routes forwards, backwards or, for allreduce, one after the other."""
        chunk, split = self._chunks(kind)
        hops = self.routes.hops
        last = int(step.max(initial=0))
        forwards = Moves.of(step, hops.src, hops.dst, chunk[hops.route])
        backwards = Moves.of(last - step, hops.dst, hops.src, forwards.chunk, kind.reduces)
        if kind is Kind.ALLREDUCE:
            moves = Moves.join([backwards, Moves.of(step + last + 1, hops.src, hops.dst, forwards.chunk)])
        else:
            moves = backwards if runs_backwards(kind) else forwards
        return Schedule(self.name, Collective(kind, self.symmetry.ranks, split, root), moves, self.symmetry)

    def exchanged(self, step: Ints) -> Schedule:
        """An allreduce one hop shorter: the owner and its first relays all exchange their sums."""
        hops = self.routes.hops
        if (relays := np.isin(np.arange(len(step)), hops.before)).any():
            step = np.maximum(step, ~relays)
        plain = self.schedule(Kind.ALLREDUCE, step)
        last, first = int(step.max()), step == 0
        route = np.append(hops.route[first], np.arange(len(self.routes)))
        member = np.append(hops.dst[first], self.routes.origin)
        one, other = np.nonzero((route[:, None] == route) & (member[:, None] != member))
        exchange = Moves.of(last, member[one], member[other], route[one] * self.symmetry.order, True)
        rest = plain.moves[np.flatnonzero((plain.moves.step != last) & (plain.moves.step != last + 1))]
        return replace(plain, algorithm=f"{self.name}-exchange", moves=Moves.join([rest, exchange]))

    def reversed(self) -> Routing:
        """For an all-to-all: each path from its other end, so that what happened last happens first."""
        paths, symmetry = Paths.through(self.routes.ranks[:, ::-1]), self.symmetry
        return replace(self, routes=paths.shifted(symmetry, symmetry.inverse(symmetry.offset(paths.origin))))

    def _chunks(self, kind: Kind) -> tuple[Ints, int]:
        """The chunk of each route, and the collective's split."""
        routes, symmetry = self.routes, self.symmetry
        if not kind.shared_out:
            return np.arange(len(routes)) * symmetry.order, len(routes) * symmetry.order
        share = routes.origin
        if isinstance(routes, Paths):
            share = routes.destination + (share * symmetry.ranks if kind is Kind.ALLTOALL else 0)
        # Equal routes become neighbours, so that they can travel as one range.
        order = sort_order(share, route_hashes(routes))
        pieces = np.bincount(group_rows(share)[1])
        piece = np.empty_like(order)
        piece[order] = positions_within(pieces)
        split = int(pieces.max(initial=1))
        return share * split + piece, split


def runs_backwards(kind: Kind) -> bool:
    """Whether data flows towards the origins of the routes."""
    return kind in (Kind.REDUCESCATTER, Kind.REDUCE, Kind.GATHER)


def route_hashes(routes: Routes) -> Ints:
    """A number for each route, the same for equal ones."""
    weights = random_words(routes.ranks.shape[1]).view(np.int64)
    hashes: Ints = ((routes.ranks + 2) * weights).sum(axis=1) >> 24
    return hashes


def _coalesced(hops: Hops, connection: Ints, waits: Bools) -> Ints | None:
    step = hops.depth
    for _ in range(_SETTLING_ROUNDS):
        latest = np.zeros(int(connection.max(initial=0)) + 1, np.int64)
        np.maximum.at(latest, connection, step)
        settled = np.where(waits, latest[connection], step)
        settled = np.maximum(settled, np.where(hops.before == NO_PARENT, 0, settled[hops.before] + 1))
        if np.array_equal(settled, step):
            return step
        step = settled
    return None
