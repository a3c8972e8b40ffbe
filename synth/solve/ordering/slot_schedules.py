"""Schedules in time slots, as the solver offers them on a graph without switches."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from synth.collective import Collective
from synth.costmodel.links import busiest_link
from synth.errors import LimitError
from synth.kinds import Kind
from synth.schedule import Schedule
from synth.solve.ordering.steps import Routing
from synth.solve.router import GAP, Router
from synth.solve.routing.routes import NO_PARENT, Trees
from synth.solve.sketch import Sketch

_ALWAYS_ROUTED_RANKS = 32


class SlotSchedules:
    """An allgather that fills every link in every slot, run forwards, backwards or both."""

    def __init__(self, router: Router, kind: Kind, sketch: Sketch | None) -> None:
        self.router, self.kind, self.sketch = router, kind, sketch
        self._schedules: dict[int, list[Schedule]] = {}

    @cached_property
    def suffice(self) -> bool:
        """Whether, on a large mesh or torus, one chunk per rank leaves the LP nothing to gain."""
        router, ranks = self.router, self.router.network.ranks
        if ranks <= _ALWAYS_ROUTED_RANKS or not (schedules := self.schedules(1)):
            return False
        busiest_us = busiest_link(router.network.cluster, schedules[0])[0] * ranks
        return busiest_us <= router.cut_us * (1 + 2 * GAP)

    def schedules(self, split: int) -> list[Schedule]:
        """One, or none where slots do not apply or would take too long."""
        router, network = self.router, self.router.network
        direct_connect = router.hierarchy.domains == 1 and network.degree < network.ranks - 1
        if not direct_connect or not router.demand.multicast or self.kind.rooted:
            return []
        if split not in self._schedules and router.budget.lasts():
            self._schedules[split] = self._made(split)
        return self._schedules.get(split, [])

    def _made(self, split: int) -> list[Schedule]:
        from synth.solve.ordering.slots import slotted  # it imports scipy.optimize, which few plans need

        network = self.router.network
        self.router.budget.spend(
            15 + (network.ranks * split) ** 2 * len(network.symmetry.representatives) / 70_000
        )
        try:
            gather = slotted(network.cluster, Collective(Kind.ALLGATHER, network.ranks, split), self.sketch)
        except LimitError:
            return []
        moves, chunks = gather.by_chunk, gather.collective.representative_chunks(gather.symmetry)
        if not network.can_talk(moves.src, moves.dst).all():  # a sketch may forbid the way back
            return []
        parent, step = np.full((2, len(chunks), network.ranks), NO_PARENT)
        route = np.searchsorted(chunks, moves.chunk)
        parent[route, moves.dst], step[route, moves.dst] = moves.src, moves.step
        routing = Routing(gather.algorithm, Trees(parent), gather.symmetry)
        return [routing.schedule(self.kind, step[parent != NO_PARENT])]
