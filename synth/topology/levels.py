"""The hierarchy of a machine: which ranks are close to each other, and what can enter each group."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from synth.arrays import Floats, Ints, group_rows
from synth.topology.cables import LinkKind, components
from synth.topology.machine import Machine

_NAMES = ("node", "leaf", "pod", "region")


@dataclass(frozen=True, eq=False)
class Level:
    """A partition of the ranks into groups that are closer to each other than to the rest."""

    name: str  # "gpu", "node" or "domain", "leaf", "pod", "region"
    group: Ints  # of each rank: 0, 1, ...
    capacity_gbs: Floats  # of each group: the most that can enter it, or leave it, at the cluster's rates


def vertex_groups(machine: Machine) -> list[Ints]:
    """For each tier: the group of each vertex, as the cables up to that tier join them.

    Groups with ranks are numbered in the order of their first ranks. All other vertices have -1.
    """
    cables, size = machine.cables, len(machine.node.names)
    if machine.network is None and machine.node_of_rank.max() == 0:
        return []
    own = np.arange(machine.first_switch if machine.network else 0)
    own = own[own % size < machine.node.gpus + machine.node.rails]
    groups = []
    for tier in range(int(cables.tier.max(initial=0)) + 1):
        ends = [(cables.a[cables.tier <= tier], cables.b[cables.tier <= tier]), (own, own // size * size)]
        part = components(machine.vertices, *np.hstack(ends))
        held, first = np.unique(part[machine.vertex_of_rank], return_index=True)
        if len(held) == 1:
            break
        number = np.full(machine.vertices, -1)
        number[held[np.argsort(first)]] = np.arange(len(held))
        groups.append(number[part])
    return groups


def levels(machine: Machine, groups: list[Ints], rates_gbs: Floats) -> tuple[Level, ...]:
    """Each group's capacity is the narrowest of the cuts around it and around its parts."""
    cables, ranks = machine.cables, len(machine.gpu_of_rank)
    idle = np.arange(machine.vertices) < machine.first_switch
    idle[: machine.first_switch] &= ~np.tile(machine.node.relays, len(machine.hosts))
    idle[machine.vertex_of_rank] = idle[machine.nic_vertex_of_rank] = False
    rates_gbs = np.where(idle[cables.tail] | idle[cables.head], 0, rates_gbs)
    found = [Level("gpu", np.arange(ranks), _gpu_capacity(machine, rates_gbs))]
    for name, group in _named(machine, groups):
        ours, theirs, inner = group[cables.tail], group[cables.head], found[-1]
        leaving = (ours >= 0) & (ours != theirs)
        of_rank = group[machine.vertex_of_rank]
        first, _ = group_rows(inner.group)
        cut_gbs = np.bincount(ours[leaving], rates_gbs[leaving], int(of_rank.max()) + 1)
        capacity_gbs = np.minimum(cut_gbs, np.bincount(of_rank[first], inner.capacity_gbs))
        if len(capacity_gbs) == len(inner.capacity_gbs):
            found.pop()
            name = name if inner.name in _NAMES[1:] else inner.name
        found.append(Level(name, of_rank, capacity_gbs))
    return tuple(found)


def _named(machine: Machine, groups: list[Ints]) -> Iterator[tuple[str, Ints]]:
    for tier, group in enumerate(groups):
        spans_nodes = tier == 0 and group.max() < machine.node_of_rank.max()
        yield "domain" if spans_nodes else _NAMES[tier] if tier < len(_NAMES) else f"tier{tier}", group


def _gpu_capacity(machine: Machine, rates_gbs: Floats) -> Floats:
    cables, gpu, nic = machine.cables, machine.vertex_of_rank, machine.nic_vertex_of_rank
    far = cables.kind.repeat(2) == LinkKind.NETWORK
    own_gbs = np.bincount(cables.tail, rates_gbs, machine.vertices)[gpu]
    nic_gbs = np.bincount(cables.tail[far], rates_gbs[far], machine.vertices)[nic]
    unwired = (nic != gpu) & ~machine.node.is_wired[machine.gpu_of_rank % machine.node.gpus]
    return np.where(unwired & (machine.node_of_rank.max() > 0), own_gbs + nic_gbs, own_gbs)
