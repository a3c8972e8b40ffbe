"""The cluster as the step model sees it: who sends to whom, and how many chunks fit into a round."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from synth.arrays import Floats, Ints
from synth.errors import InputError, TopologyError
from synth.shifts import Shifts
from synth.topology.model import Cluster, LinkKind

MAX_RANKS = 32


@dataclass(frozen=True, eq=False)
class StepGraph:
    """In a round, the `load` of all chunks on a link is at most its `capacity`. Both are whole numbers."""

    ranks: int
    src: Ints  # of each pair
    dst: Ints
    load: Ints  # [pair, link]
    capacity: Ints

    @cached_property
    def distance(self) -> Floats:
        """[from, to]: the fewest hops."""
        hops = np.where(np.eye(self.ranks), 0, np.inf)
        hops[self.src, self.dst] = 1
        for via in range(self.ranks):
            hops = np.minimum(hops, hops[:, via, None] + hops[via])
        return hops

    def reversed(self) -> StepGraph:
        return replace(self, src=self.dst, dst=self.src)

    def orbit_loads(self, symmetry: Shifts) -> tuple[Ints, Ints]:
        """Load and capacity if each chunk stands for all its shifts. Links that then repeat are left out."""
        pair = np.zeros((self.ranks, self.ranks), np.int64)
        pair[self.src, self.dst] = np.arange(len(self.src))
        shift = np.arange(symmetry.order)[:, None]
        images = pair[symmetry.apply(shift, self.src), symmetry.apply(shift, self.dst)]
        links = np.unique(np.vstack([self.load[images].sum(axis=0), self.capacity]), axis=1)
        return links[:-1], links[-1]


def step_graph(cluster: Cluster) -> StepGraph:
    """The scale-up links or, if those leave ranks apart, the nearest kinds of link that join them all.

    A round is the time that the slowest of these pairs needs for one chunk.
    """
    if not 2 <= cluster.ranks <= MAX_RANKS:
        raise InputError(
            f"The exact model takes 2 to {MAX_RANKS} GPUs, but {cluster.name} has {cluster.ranks}. "
            "Choose some with --ranks, or use synth plan."
        )
    src, dst = np.nonzero(~np.eye(cluster.ranks, dtype=bool))
    paths = cluster.paths(src, dst)
    for farthest in (LinkKind.XGMI, LinkKind.PCIE, LinkKind.NETWORK):
        pairs = np.flatnonzero(paths.reachable & (paths.kind <= farthest))
        if not len(pairs):
            continue
        shares = paths.shares[pairs].toarray()
        links = np.flatnonzero(shares.any(axis=0))
        time = shares[:, links] / cluster.links.nominal_gbs[links]
        graph = StepGraph(cluster.ranks, src[pairs], dst[pairs], *_whole_numbers(time / time.max()))
        if np.isfinite(graph.distance).all():
            return graph
    raise TopologyError(f"Some GPUs of {cluster.name} cannot reach each other. Add a link between them.")


def _whole_numbers(rounds: Floats) -> tuple[Ints, Ints]:
    """Loads and capacities whose quotients are the `rounds` that a chunk takes, rounded down if need be.

    Rounding down keeps every proof of infeasibility valid.
    """
    capacity = []
    for column in rounds.T:
        exact = [Fraction(share).limit_denominator(10_000) for share in np.unique(column).tolist()]
        scale = math.lcm(*(share.denominator for share in exact))
        is_exact = scale <= 10**6 and np.allclose(column * scale, np.rint(column * scale), 0, 1e-6)
        capacity.append(scale if is_exact else 10**6)
    return np.floor(rounds * capacity + 1e-6).astype(np.int64), np.array(capacity)
