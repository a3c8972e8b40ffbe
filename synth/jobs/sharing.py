"""How much slower a group finds its links when its siblings and other jobs use them too.

A group is priced on its own cluster, with each *class* of link (NVLink, NICs, a tier's uplinks) slowed by
the ratio of two times: that of the class's busiest link with all the traffic, and with the group's alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from synth.arrays import Floats, Ints
from synth.jobs.flows import Flows
from synth.jobs.groups import Shape
from synth.topology.model import Cluster, Constant, LinkKind

_TIERS = 128


@dataclass(frozen=True, eq=False)
class Load:
    """What the rest of the fabric does to one job. Each has a number for every link, or is None."""

    busy: Floats | None = None  # the share of its time that other jobs take
    pinning: Floats | None = None  # how much fuller source routes make its fullest lane than the mean


ALONE = Load()


@dataclass(frozen=True)
class Crowding:
    """The classes of link that are slowed, each with its factor."""

    factors: tuple[tuple[int, float], ...] = ()

    def rounded(self) -> Crowding:
        """To half powers of two, so that like crowds share a plan."""
        steps = ((link_class, round(2 * math.log2(factor))) for link_class, factor in self.factors)
        return Crowding(tuple((link_class, 2 ** (step / 2)) for link_class, step in steps if step))

    def by_link(self, cluster: Cluster) -> Cluster:
        slowdown = np.ones(len(LinkKind) * _TIERS)
        for link_class, factor in self.factors:
            slowdown[link_class] = factor
        return cluster.slowed(slowdown[_classes(cluster, by_tier=True)]) if self.factors else cluster

    def by_kind(self, cluster: Cluster) -> Cluster:
        """For the stock model, which prices whole kinds of link."""
        names = {
            f"{LinkKind(kind // _TIERS).name.lower()}.efficiency": factor for kind, factor in self.factors
        }
        shared = {n: Constant(cluster.constant(n) / factor, "assumed") for n, factor in names.items()}
        return cluster.with_constants(shared) if shared else cluster


@dataclass(frozen=True, eq=False)
class CallTraffic:
    """Of all groups of one call. Times are for one byte of the message."""

    cluster: Cluster
    shapes: Sequence[Shape]
    make_flows: Callable[[], Flows]
    connections: int = 1  # that carry each flow, and are hashed apart
    _alone_us: dict[Shape, tuple[Ints, Floats]] = field(default_factory=dict)
    _crowding: dict[tuple[Shape, Load, bool], Crowding] = field(default_factory=dict)

    @cached_property
    def flows(self) -> Flows:
        return self.make_flows()

    @property
    def link_us(self) -> Floats:
        return self._routed[0]

    def links_of(self, shape: Shape) -> Ints:
        return self._routed[1][shape]

    def crowding(self, shape: Shape, load: Load, *, of_plan: bool) -> Crowding:
        """For the worst placed group of this shape.

        Another job is a steady stream: while the call's busiest link works, it takes its share of each link.
        """
        pinning = load.pinning if of_plan else None
        if len(self.shapes) == 1 == len(shape.rows) and load.busy is None and pinning is None:
            return Crowding()
        if (shape, load, of_plan) not in self._crowding:
            used, classes = self.links_of(shape), _classes(self.cluster, by_tier=of_plan)
            shared_us = self.link_us[used] + (
                0 if load.busy is None else load.busy[used] * self.link_us[used].max()
            )
            shared_us *= 1 if pinning is None else pinning[used]
            busiest_us = np.zeros((2, len(LinkKind) * _TIERS))
            for row, (links, times_us) in enumerate([(used, shared_us), self._alone(shape)]):
                np.maximum.at(busiest_us[row], classes[links], times_us)
            present = np.flatnonzero(busiest_us[1])
            ratios = zip(present.tolist(), np.divide(*busiest_us[:, present]).round(3).tolist(), strict=True)
            self._crowding[shape, load, of_plan] = Crowding(tuple(each for each in ratios if each[1] > 1))
        return self._crowding[shape, load, of_plan]

    @cached_property
    def _routed(self) -> tuple[Floats, dict[Shape, Ints]]:
        routes, busy_us = self.flows.routed(self.cluster, self.connections)
        link_us = np.zeros(len(self.cluster.links.tail))
        link_us[routes.links] = busy_us
        used = {each: np.isin(self.flows.group, each.rows) @ routes.load > 0 for each in self.shapes}
        return link_us, {shape: routes.links[own] for shape, own in used.items()}

    def _alone(self, shape: Shape) -> tuple[Ints, Floats]:
        if shape not in self._alone_us:
            own = self.flows[np.flatnonzero(self.flows.group == shape.rows[0])]
            routes, busy_us = own.routed(self.cluster, self.connections)
            self._alone_us[shape] = routes.links, busy_us
        return self._alone_us[shape]


def _classes(cluster: Cluster, *, by_tier: bool) -> Ints:
    cables = cluster.machine.cables
    classes: Ints = (cables.kind.astype(np.int64) * _TIERS + by_tier * cables.tier).repeat(2)
    return classes
