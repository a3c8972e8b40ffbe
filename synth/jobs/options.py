"""The ways to serve one collective on sibling groups, and the price of each while all the groups run it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from synth.arrays import Ints
from synth.collective import Collective
from synth.costmodel.curve import Curve
from synth.costmodel.stock import Stock, stock
from synth.errors import InfeasibleError, SynthError
from synth.jobs.bounds import shared_bound_us
from synth.jobs.flows import Flows, planned_flows, stock_flows
from synth.jobs.groups import Shape, shapes_of, with_stand_ins
from synth.jobs.sharing import ALONE, CallTraffic, Crowding, Load
from synth.kinds import Kind
from synth.planner.bounds import Bound
from synth.planner.planning import plan
from synth.planner.result import Plan
from synth.planner.search import Progress
from synth.protocols import Protocol
from synth.solve.bound import bound
from synth.table import STOCK
from synth.targets.registry import runtime_for
from synth.topology.model import Cluster
from synth.units import ELEMENT_BYTES

PLAN_GAIN = 1.1  # over the stock library, as in a bundle of `synth tune`
LEAST_GAIN = 1.02  # of a tuner row, a setting or another order
MAX_SHAPES = {"low": 8, "normal": 24, "high": 256}
"""That are priced and planned for one call, at each effort."""

_CHANNELS_PER_RAIL = 4

Pair = tuple[str, Protocol]
"""An algorithm and a protocol of the stock library."""


@dataclass(frozen=True, eq=False)
class Price:
    """Of the slowest group, which the others wait for sooner or later."""

    time_us: float
    bottleneck: str
    alone_us: float  # if it had its links to itself
    traffic: CallTraffic
    pair: Pair | None  # what the stock library runs there
    plan: Plan | None


@dataclass(frozen=True, eq=False)
class Option:
    """The stock library's own choice, a pair that a tuner row makes it take, or a plan for each shape."""

    pair: Pair | None = None
    plans: dict[Shape, Plan] = field(default_factory=dict)
    traffic: CallTraffic | None = None  # of the plans


OWN_CHOICE = Option()


@dataclass(eq=False)
class Workshop:
    """Makes plans, and remembers all that like groups can share, across calls, orders of hosts and jobs."""

    targets: tuple[str, ...]
    effort: str
    progress: Progress
    tuned_kinds: Sequence[Kind] = ()  # for which the tuner may have rows
    _plans: dict[object, list[Plan]] = field(default_factory=dict)
    _curves: dict[object, Curve] = field(default_factory=dict)
    _stocks: dict[object, Stock | None] = field(default_factory=dict)
    _bounds: dict[object, Bound] = field(default_factory=dict)
    _siblings: dict[object, Siblings] = field(default_factory=dict)

    def siblings(self, cluster: Cluster, groups: Ints, queue_pairs: int) -> Siblings:
        if (key := (cluster, groups.shape, groups.tobytes(), queue_pairs)) not in self._siblings:
            self._siblings[key] = Siblings(self, cluster, groups, queue_pairs)
        return self._siblings[key]

    def plan(
        self, shape: Shape, crowding: Crowding, kind: Kind, size_bytes: int, dtype: str, target: str
    ) -> Plan:
        """One that was made for a like size will do."""
        made, width = (
            self._plans.setdefault((shape.key, crowding, kind, dtype, target), []),
            ELEMENT_BYTES[dtype],
        )
        for each in made:
            if (
                each.min_bytes <= size_bytes <= each.max_bytes
                and size_bytes // width % each.multiple_of_elements == 0
            ):
                return each
        cluster, asked_bytes = crowding.by_link(shape.cluster), size_bytes - size_bytes % width
        most = asked_bytes if runtime_for(target).scans_folder else None  # its ranges may not overlap
        made.append(
            plan(cluster, kind, asked_bytes, target=target, dtype=dtype, max_size=most, effort=self.effort)
        )
        return made[-1]

    def plan_curve(self, shape: Shape, made: Plan, crowding: Crowding) -> Curve:
        if (key := (made, crowding)) not in self._curves:
            compiled, cluster = made._compiled, crowding.by_link(shape.cluster)
            is_as_made = compiled.cluster is cluster and cluster.routing != "pinned"
            self._curves[key] = (
                compiled.curve if is_as_made else compiled.target.price(cluster, compiled.program)
            )
        return self._curves[key]

    def stock(self, shape: Shape, kind: Kind, queue_pairs: int) -> Stock | None:
        if (key := (shape.key, kind, queue_pairs)) not in self._stocks:
            self._stocks[key] = stock(shape.cluster, kind, queue_pairs=queue_pairs)
        return self._stocks[key]

    def stock_curve(self, shape: Shape, library: Stock, pair: Pair, crowding: Crowding) -> Curve:
        if (key := (library, pair, crowding)) not in self._curves:
            self._curves[key] = library.only(pair).curve(crowding.by_kind(shape.cluster))
        return self._curves[key]

    def bound(self, shape: Shape, kind: Kind) -> Bound:
        """With the quickest launch of the stock library and the targets."""
        if (key := (shape.key, kind)) not in self._bounds:
            cluster, us_per_byte = shape.cluster, 0.0
            with suppress(InfeasibleError):
                us_per_byte = bound(cluster, kind)
            stock_bound = Bound.of(cluster, Collective(kind, cluster.ranks), STOCK, "stream", us_per_byte)
            self._bounds[key] = stock_bound.of_any(cluster, (STOCK, *self.targets))
        return self._bounds[key]


@dataclass(eq=False)
class Siblings:
    """Groups that call at once."""

    workshop: Workshop
    cluster: Cluster
    members: Ints  # [group, member]: ranks of the cluster
    queue_pairs: int
    _traffic: dict[object, CallTraffic] = field(default_factory=dict)
    _choices: dict[tuple[Stock, int], Pair] = field(default_factory=dict)

    @cached_property
    def borrowing(self) -> tuple[Ints, dict[int, int]]:
        return with_stand_ins(self.cluster, self.members)

    @cached_property
    def shapes(self) -> list[Shape]:
        return shapes_of(self.cluster, self.borrowing[0])

    @cached_property
    def priced(self) -> list[Shape]:
        """All shapes or, if they are too many, those whose links are the busiest."""
        if len(self.shapes) <= (most := MAX_SHAPES[self.workshop.effort]):
            return self.shapes
        ring = self.stock_traffic(Kind.ALLGATHER, "ring")
        return sorted(self.shapes, key=lambda shape: -ring.link_us[ring.links_of(shape)].max())[:most]

    def stock_traffic(self, kind: Kind, algorithm: str) -> CallTraffic:
        if (kind, algorithm) not in self._traffic:
            flows = partial(stock_flows, self.cluster, kind, self.borrowing[0], algorithm)
            connections = self.queue_pairs * (1 if algorithm == "p2p" else _CHANNELS_PER_RAIL)
            self._traffic[kind, algorithm] = CallTraffic(self.cluster, self.shapes, flows, connections)
        return self._traffic[kind, algorithm]

    def price(self, option: Option, kind: Kind, size_bytes: int, load: Load) -> Price | None:
        """None where the stock library cannot run."""
        prices = [self._price(option, shape, kind, size_bytes, load) for shape in self.priced]
        return max(filter(None, prices), key=lambda price: price.time_us) if all(prices) else None

    def bound(self, kind: Kind) -> Bound:
        """Of the slowest group, while all of them send."""
        own = [self.workshop.bound(shape, kind) for shape in self.priced]
        us_per_byte = max(shared_bound_us(self.cluster, kind, self.members), *(b.us_per_byte for b in own))
        return Bound(own[0].launch_us, max(each.hops_us for each in own), us_per_byte)

    def tuner_options(self, kind: Kind) -> list[Option]:
        libraries = [self.workshop.stock(shape, kind, self.queue_pairs) for shape in self.priced]
        pairs = [library.pairs if library else () for library in libraries]
        return [
            Option(pair)
            for pair in pairs[0]
            if kind in self.workshop.tuned_kinds and all(pair in own for own in pairs)
        ]

    def plan_options(
        self, kind: Kind, size_bytes: int, dtype: str, load: Load, under_us: float = math.inf
    ) -> Iterator[Option]:
        """For each target: plans made as if each group were alone and, if sharing slows them, others.

        A target has none if some group would take `under_us` even alone, or borrows a NIC: a job's own
        process groups are planned on their own GPUs.
        """
        for target in self.workshop.targets if self.priced is self.shapes and not self.borrowing[1] else ():
            made_for = partial(
                self.workshop.plan, kind=kind, size_bytes=size_bytes, dtype=dtype, target=target
            )
            alone = (
                self.workshop.plan_curve(each, made_for(each, Crowding()), Crowding()) for each in self.shapes
            )
            with suppress(SynthError):  # it has no plan for such a group or size
                if all(curve.time_us(size_bytes) < under_us for curve in alone):
                    yield (first := self._planned({each: made_for(each, Crowding()) for each in self.shapes}))
                    for own in dict.fromkeys([ALONE, load]):
                        price = self.price(first, kind, size_bytes, own)
                        if price and price.time_us > price.alone_us * LEAST_GAIN:
                            crowded = (
                                price.traffic.crowding(each, own, of_plan=True) for each in self.shapes
                            )
                            pairs = zip(self.shapes, crowded, strict=True)
                            yield self._planned({each: made_for(each, by.rounded()) for each, by in pairs})

    def _planned(self, plans: dict[Shape, Plan]) -> Option:
        def flows() -> Flows:
            parts = ((made._compiled.schedule, self.borrowing[0], each.rows) for each, made in plans.items())
            return Flows.join(planned_flows(*part) for part in parts)

        traffic = self._traffic.setdefault(
            tuple(plans.values()), CallTraffic(self.cluster, self.shapes, flows)
        )
        return Option(None, plans, traffic)

    def _price(self, option: Option, shape: Shape, kind: Kind, size_bytes: int, load: Load) -> Price | None:
        pair, made = None, option.plans.get(shape)
        if (traffic := option.traffic) and made:
            curve_under = partial(self.workshop.plan_curve, shape, made)
        elif library := self.workshop.stock(shape, kind, self.queue_pairs):
            if not option.pair and (library, size_bytes) not in self._choices:
                self._choices[library, size_bytes] = library.choice(shape.cluster, size_bytes)
            pair = option.pair or self._choices[library, size_bytes]
            traffic = self.stock_traffic(kind, pair[0])
            curve_under = partial(self.workshop.stock_curve, shape, library, pair)
        else:
            return None
        shared, alone = (
            curve_under(traffic.crowding(shape, load, of_plan=bool(made))),
            curve_under(Crowding()),
        )
        time_us, alone_us = (float(curve.time_us(size_bytes)) for curve in (shared, alone))
        return Price(time_us, shared.bottleneck(size_bytes), alone_us, traffic, pair, made)
