"""What a plan of any format sends in each stage, and what that puts on the links."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Bools, Floats, Ints, group_rows, runs
from synth.costmodel.traffic import route
from synth.shifts import Shifts
from synth.targets.target import Sends
from synth.topology.model import Cluster, LinkKind

MAX_PHASES = 12
MAX_CELLS = 64  # along one side of a matrix


@dataclass(frozen=True, eq=False)
class Phase:
    """Successive stages that are shown as one. Stages count from 1."""

    first_stage: int
    last_stage: int
    action: str  # such as "reduce over nvlink and network"
    peers: int  # the most that one rank sends to in one stage
    sent_bytes: float  # the most that one rank sends in all of these stages
    busiest_link: int
    busiest_us: float
    matrix_bytes: Floats  # [sender, receiver], in cells of `ranks_per_cell`

    @property
    def stages(self) -> str:
        return "\u2013".join(map(str, dict.fromkeys((self.first_stage, self.last_stage))))


@dataclass(frozen=True, eq=False)
class PlanTraffic:
    phases: list[Phase]
    ranks_per_cell: int
    link_us: Floats  # of each link of the cluster: how long it needs for the plan's bytes


def traffic_of(cluster: Cluster, sends: Sends, size_bytes: int) -> PlanTraffic:
    per_cell = -(-cluster.ranks // MAX_CELLS)
    if not len(sends.src):
        return PlanTraffic([], per_cell, np.zeros(len(cluster.rates_gbs)))
    stage, sent_bytes = np.unique(sends.stage, return_inverse=True)[1], sends.share * size_bytes
    first, pair = group_rows(sends.src, sends.dst)
    src, dst, symmetric = sends.src[first], sends.dst[first], sends.symmetry.order > 1
    routes = route(cluster, src, dst, np.bincount(pair, sent_bytes).astype(float), symmetric=symmetric)

    does = np.zeros((stage.max() + 1, 2 * len(LinkKind)), bool)
    does[stage, 2 * routes.paths.kind[pair] + sends.reduces] = True
    meetings = group_rows(stage, pair)[0]
    peers = _by_sender(stage[meetings], sends.src[meetings], np.ones(len(meetings))).astype(int)
    spans = _spans(group_rows(*does.T, peers)[1])
    phase = np.searchsorted([span.stop for span in spans], stage, side="right")
    pair_bytes = csr_array((sent_bytes, (phase, pair)))
    busy_us = (pair_bytes @ routes.load).toarray() * routes.us_per_byte(cluster)
    most_bytes = _by_sender(phase, sends.src, sent_bytes)
    phases = [
        Phase(
            span.start + 1,
            span.stop,
            _action(does[span]),
            int(peers[span].max()),
            float(most_bytes[index]),
            int(routes.links[busy_us[index].argmax()]),
            float(busy_us[index].max()),
            _matrix(sends.symmetry, src, dst, pair_bytes[[index]].toarray()[0], per_cell),
        )
        for index, span in enumerate(spans)
    ]
    orbit = cluster.links.orbit if symmetric else np.arange(len(cluster.rates_gbs))
    orbit_us = np.bincount(orbit[routes.links], busy_us.sum(axis=0), len(orbit)).astype(float)
    return PlanTraffic(phases, per_cell, orbit_us[orbit])


def _action(does: Bools) -> str:
    """From whether each stage sends, and whether it reduces, over each kind of link."""
    links = {
        verb: " and ".join(kind.name.lower() for kind in LinkKind if does[:, 2 * kind + reduces].any())
        for verb, reduces in (("reduce", 1), ("send", 0))
    }
    return "; ".join(f"{verb} over {kinds}" for verb, kinds in links.items() if kinds)


def _by_sender(group: Ints, src: Ints, amount: Floats) -> Floats:
    """Of each group: the largest sum of one sender."""
    return np.asarray(csr_array((amount, (group, src))).max(axis=1).toarray().ravel())


def _spans(pattern: Ints) -> list[slice]:
    """Each stage alone if there is room; else stretches of one pattern, and neighbouring ones together."""
    spans = runs(pattern if len(pattern) > MAX_PHASES else np.arange(len(pattern)))
    groups = np.array_split(np.arange(len(spans)), min(len(spans), MAX_PHASES))
    return [slice(spans[group[0]].start, spans[group[-1]].stop) for group in groups]


def _matrix(symmetry: Shifts, src: Ints, dst: Ints, pair_bytes: Floats, per_cell: int) -> Floats:
    used, cells = np.flatnonzero(pair_bytes), -(-symmetry.ranks // per_cell)
    matrix = np.zeros(cells * cells)
    for shifts in np.array_split(np.arange(symmetry.order)[:, None], 1 + (symmetry.order * len(used) >> 20)):
        row, column = (symmetry.apply(shifts, end[used]).ravel() // per_cell for end in (src, dst))
        matrix += np.bincount(row * cells + column, np.tile(pair_bytes[used], len(shifts)), len(matrix))
    return matrix.reshape(cells, cells)
