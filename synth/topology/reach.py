"""Refusing a cluster in which two ranks cannot talk, even through other ranks."""

from __future__ import annotations

import numpy as np

from synth.arrays import Ints, group_rows
from synth.errors import TopologyError
from synth.topology.cables import components
from synth.topology.machine import Machine

_BATCH_PAIRS = 1 << 18


def require_connected(machine: Machine, *, is_pristine: bool) -> None:
    """In a pristine machine, generated and with all its parts, whatever live links join can talk."""
    part = _joined(machine)
    if not is_pristine and part.max() == 0:
        part = _talking(machine)
    if part.max() > 0:
        sizes = np.bincount(part)
        alone = len(sizes) - 1 - int(np.argmin(sizes[::-1]))
        ours, theirs = (
            f"{rank} ({machine.vertex_name(int(machine.vertex_of_rank[rank]))})"
            for rank in (np.argmax(part == alone), np.argmax(part != alone))
        )
        raise TopologyError(
            f"Rank {ours} is cut off: it cannot talk to rank {theirs}, directly or through other ranks. "
            "Add or mend a link between them, or choose other GPUs with --ranks."
        )


def _joined(machine: Machine) -> Ints:
    """The parts that live links join. Ranks in different parts cannot talk; those in one may."""
    cables, gpus = machine.cables, machine.vertex_of_rank
    ends = [(cables.a[cables.gbs > 0], cables.b[cables.gbs > 0]), (gpus, machine.nic_vertex_of_rank)]
    return np.unique(components(machine.vertices, *np.hstack(ends))[gpus], return_inverse=True)[1]


def _talking(machine: Machine) -> Ints:
    """The parts that paths join: first by the likeliest pairs, then by all pairs of the smallest part."""
    ranks = np.arange(len(machine.gpu_of_rank))
    rank_of_vertex = np.full(machine.vertices, -1)
    rank_of_vertex[machine.vertex_of_rank] = ranks
    linked = rank_of_vertex[np.array([machine.cables.a, machine.cables.b])]
    by_rail = np.argsort(machine.rail_of_rank, kind="stable")
    first, node = group_rows(machine.node_of_rank)
    likely = [linked[:, (linked >= 0).all(axis=0)], (ranks, first[node]), (by_rail[:-1], by_rail[1:])]
    part = _merged(machine, ranks, *np.hstack(likely))
    while (parts := part.max()) > 0:
        ours = part == np.argmin(np.bincount(part))
        members, others = ranks[ours], ranks[~ours]
        batch = max(1, _BATCH_PAIRS // len(others))
        for start in range(0, len(members), batch):
            src = members[start : start + batch]
            part = _merged(machine, part, src.repeat(len(others)), np.tile(others, len(src)))
            if part.max() < parts:
                break
        else:
            return np.where(ours, 1, 0)
    return part


def _merged(machine: Machine, part: Ints, src: Ints, dst: Ints) -> Ints:
    talks = np.diff(machine.shares(src, dst).indptr) > 0
    merged: Ints = components(int(part.max()) + 1, part[src[talks]], part[dst[talks]])[part]
    return merged
