"""Allgather in time slots on a direct-connect graph: in a slot, each link carries one chunk.

What a rank takes in does not compete with what another takes in, so every slot is one assignment
problem for each representative rank: its links to the chunks that it lacks and their senders hold.
The nearest chunks go first, and by a shortest route, which keeps the trees shallow.
"""

from __future__ import annotations

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path

from synth.arrays import Ints, runs
from synth.collective import Collective
from synth.errors import InfeasibleError, LimitError
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.solve.sketch import Sketch
from synth.topology.model import Cluster

MAX_WORK = 1 << 31
"""The chunks, squared, times the representative ranks: about half a minute."""

_MAX_LINKS_PER_PAIR = 16
_ABSENT = 1 << 20  # the depth of a chunk that a rank does not hold
_USELESS = 1e12


def slotted(cluster: Cluster, collective: Collective, sketch: Sketch | None = None) -> Schedule:
    """An allgather whose steps are slots. A pair with k times the slowest rate counts as k links."""
    assert collective.kind is Kind.ALLGATHER
    if cluster.ranks == 1:
        return Schedule.whole("slotted", collective, Moves.join([]))
    intake = _Intake(cluster, collective, sketch or Sketch())
    best = intake.fill(patience=intake.least_slots)
    for seed in range(4 if intake.symmetry.order > 1 else 1):
        if best.step[-1] >= intake.least_slots:
            best = min(best, intake.fill(patience=0, seed=seed), key=lambda moves: moves.step[-1])
    return Schedule("slotted", collective, best, intake.symmetry)


class _Intake:
    """The links into the representative ranks."""

    def __init__(self, cluster: Cluster, collective: Collective, sketch: Sketch) -> None:
        self.symmetry = symmetry = sketch.symmetry_for(cluster)
        if (work := collective.chunks**2 * len(symmetry.representatives)) > MAX_WORK:
            raise LimitError(f"Slots take {work:,} units of work, past {MAX_WORK:,}. Use fewer chunks.")
        self.src, self.dst = _links_into(cluster, sketch, symmetry.representatives)
        self.receiver, self.links = symmetry.orbit(self.dst), runs(self.dst)
        shift, chunk = np.arange(symmetry.order)[:, None], np.arange(collective.chunks)
        ends = symmetry.apply(shift, self.dst).ravel(), symmetry.apply(shift, self.src).ravel()
        upstream = csr_array((np.ones(len(ends[0])), ends), (cluster.ranks, cluster.ranks))
        hops = shortest_path(upstream, unweighted=True, indices=symmetry.representatives)
        if not np.isfinite(hops).all():
            raise InfeasibleError(f"Some GPUs of {cluster.name} cannot reach each other. Allow more pairs.")
        self.distance = hops.astype(np.int32)[:, collective.origin(chunk)]  # [representative, chunk]
        seen = collective.shift_chunks(symmetry, symmetry.inverse(symmetry.offset(self.src))[:, None], chunk)
        self.at_sender = symmetry.orbit(self.src)[:, None] * len(chunk) + seen  # [link, chunk]: flat index
        self.degree = np.bincount(self.receiver)
        self.least_slots = int(max(hops.max(), np.ceil((len(chunk) - collective.split) / self.degree.min())))

    def fill(self, patience: int, seed: int = 0) -> Moves:
        """Fills slot after slot. A rank takes no detour while it can still finish in `patience` slots."""
        depth = np.where(self.distance == 0, 0, _ABSENT).astype(np.int32)
        missing = (depth > 0).sum(axis=1)
        ties = np.asarray(np.random.PCG64(seed).random_raw(depth.shape[1]) % 1024 / 1024)
        slots: list[Moves] = []
        while missing.any():
            taken = []
            for receiver in np.flatnonzero(missing).tolist():
                links, wanted = self.links[receiver], np.flatnonzero(depth[receiver] == _ABSENT)
                hops = depth.ravel()[self.at_sender[links][:, wanted]] + 1
                detour = hops - self.distance[receiver, wanted]
                hurries = len(wanted) > (patience - len(slots) - 2) * self.degree[receiver]
                useful = hops < _ABSENT if hurries else detour == 0
                cost = np.where(useful, hops + 4 * detour + ties[wanted], _USELESS)
                link, chunk = linear_sum_assignment(cost)
                link, chunk = link[useful[link, chunk]], chunk[useful[link, chunk]]
                taken.append((link + links.start, wanted[chunk], hops[link, chunk]))
            link, chunk, hops = (np.concatenate(column) for column in zip(*taken, strict=True))
            depth[self.receiver[link], chunk] = hops
            missing -= np.bincount(self.receiver[link], minlength=len(missing))
            slots.append(Moves.of(len(slots), self.src[link], self.dst[link], chunk))
        return Moves.join(slots)


def _links_into(cluster: Cluster, sketch: Sketch, receivers: Ints) -> tuple[Ints, Ints]:
    senders = [cluster.neighbours(rank) for rank in receivers.tolist()]
    src, dst = np.concatenate(senders), np.repeat(receivers, [len(ranks) for ranks in senders])
    allowed = sketch.allows(cluster, src, dst)
    src, dst = src[allowed], dst[allowed]
    shares = cluster.paths(src, dst).shares
    slowness = np.maximum.reduceat(shares.data / cluster.rates_gbs[shares.indices], shares.indptr[:-1])
    copies = np.minimum(slowness.max(initial=0) / slowness + 1e-6, _MAX_LINKS_PER_PAIR).astype(np.int64)
    return np.repeat(src, copies), np.repeat(dst, copies)
