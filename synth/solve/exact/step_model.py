"""Whether a collective fits into so many steps and rounds, as an integer program.

Steps are synchronous. Step s lasts r_s >= 1 rounds, in which a link carries at most r_s times its
capacity, and the r_s add up to `rounds`. A chunk that every rank needs is a commodity of its own and
stays where it has been. Chunks that only one rank needs are counted, not named: those of one origin are
one commodity that flows through time, so the solver never tells equal chunks apart.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from synth.arrays import Ints
from synth.collective import EVERY, Collective
from synth.schedule import Moves
from synth.shifts import Shifts
from synth.solve.exact.graph import StepGraph
from synth.solve.linear import Linear, Status


@dataclass(frozen=True, eq=False)
class Demands:
    """The representative chunks of a collective that only copies, as commodities."""

    origin: Ints  # of each commodity
    wanted: Ints  # [commodity, rank]
    multicast: bool

    @staticmethod
    def of(collective: Collective, symmetry: Shifts) -> Demands:
        chunk = collective.representative_chunks(symmetry)
        origin, destination = collective.origin(chunk), collective.destination(chunk)
        if destination[0] == EVERY:
            return Demands(origin, np.ones((len(chunk), collective.ranks), np.int64), True)
        origins, commodity = np.unique(origin, return_inverse=True)
        wanted = np.zeros((len(origins), collective.ranks), np.int64)
        np.add.at(wanted, (commodity, destination), 1)
        return Demands(origins, wanted, False)

    @property
    def supply(self) -> Ints:
        """[commodity, rank]: the chunks held at the start."""
        at_origin = self.origin[:, None] == np.arange(self.wanted.shape[1])
        return np.where(at_origin, 1 if self.multicast else self.wanted.sum(axis=1, keepdims=True), 0)


class StepModel:
    """With a symmetry, the model has only the schedules that keep it, so it can prove nothing impossible."""

    def __init__(
        self, graph: StepGraph, collective: Collective, symmetry: Shifts, steps: int, rounds: int
    ) -> None:
        self.graph, self.collective, self.symmetry = graph, collective, symmetry
        self.demands, self.linear = Demands.of(collective, symmetry), Linear()
        self.held, self.sent = self._variables(steps)
        self._ranks_hold_what_they_received()
        self._ranks_send_only_what_they_hold()
        self._links_stay_within_their_rounds(steps, rounds)

    def solve(self, budget: float, **parameters: int | bool) -> tuple[Status, Moves, float]:
        """The verdict, the moves if it is feasible, and the deterministic time spent."""
        status, values, spent = self.linear.satisfy(budget, **parameters)
        sent = values[self.sent]
        if self.demands.multicast or status is not Status.FEASIBLE:
            step, commodity, pair = np.nonzero(sent)
            chunk = self.collective.representative_chunks(self.symmetry)[commodity]
            return status, Moves.of(step, self.graph.src[pair], self.graph.dst[pair], chunk), spent
        return status, self._named_chunks(sent), spent

    def _variables(self, steps: int) -> tuple[Ints, Ints]:
        """`held[step, commodity, rank]` before each step and after all; `sent[step, commodity, pair]`."""
        graph, demands, step = self.graph, self.demands, np.arange(steps + 1)[:, None, None]
        reached = graph.distance[demands.origin] <= step
        to_go = np.where(demands.wanted[:, None, :] > 0, graph.distance, np.inf).min(axis=2)
        high = (reached & (to_go <= steps - step)) * demands.supply.sum(axis=1, keepdims=True)
        low = np.zeros_like(high)
        low[0], low[-1] = demands.supply, demands.wanted
        high[0], high[-1] = demands.supply, demands.wanted
        returns = graph.dst == demands.origin[:, None]
        can_send = np.minimum(high[:-1][..., graph.src], high[1:][..., graph.dst]) * ~returns
        return self.linear.variables(high, low), self.linear.variables(can_send)

    def _ranks_hold_what_they_received(self) -> None:
        rows = self.linear.rows(self.held[1:].shape, 0, 0)
        self.linear.add(rows, self.held[:-1])
        self.linear.add(rows[..., self.graph.dst], self.sent)
        self.linear.add(rows, self.held[1:], -1)
        if not self.demands.multicast:
            self.linear.add(rows[..., self.graph.src], self.sent, -1)

    def _ranks_send_only_what_they_hold(self) -> None:
        if self.demands.multicast:
            rows = self.linear.rows(self.sent.shape, high=0)
            self.linear.add(rows, self.sent)
            self.linear.add(rows, self.held[:-1][..., self.graph.src], -1)
        else:
            rows = self.linear.rows(self.held[:-1].shape, high=0)
            self.linear.add(rows[..., self.graph.src], self.sent)
            self.linear.add(rows, self.held[:-1], -1)

    def _links_stay_within_their_rounds(self, steps: int, rounds: int) -> None:
        length = self.linear.variables(np.full(steps, rounds - steps + 1), 1)
        self.linear.add(self.linear.rows((), rounds, rounds), length)
        load, capacity = self.graph.orbit_loads(self.symmetry)
        pair, link = np.nonzero(load)
        rows = self.linear.rows((steps, 1, len(capacity)), high=0)
        self.linear.add(rows[..., link], self.sent[..., pair], load[pair, link])
        self.linear.add(rows, length[:, None, None], -capacity)

    def _named_chunks(self, sent: Ints) -> Moves:
        """Follows each counted chunk on its way, and names it after the rank where it ends."""
        chunks = self.collective.representative_chunks(self.symmetry)
        origins, destinations = self.collective.origin(chunks), self.collective.destination(chunks)
        rows = []
        for commodity, origin in enumerate(self.demands.origin.tolist()):
            ways: dict[int, list[list[tuple[int, int, int]]]] = defaultdict(list)
            ways[origin] = [[] for _ in range(self.demands.supply[commodity, origin])]
            for step, counts in enumerate(sent[:, commodity]):
                pairs = np.repeat(np.arange(len(counts)), counts)
                hops = zip(self.graph.src[pairs].tolist(), self.graph.dst[pairs].tolist(), strict=True)
                for src, dst, way in [(src, dst, ways[src].pop()) for src, dst in hops]:
                    loop = next((i for i, hop in enumerate(way) if hop[1] == dst), None)
                    ways[dst].append([*way, (step, src, dst)] if loop is None else way[:loop])
            for chunk, destination in zip(
                chunks[origins == origin], destinations[origins == origin], strict=True
            ):
                rows += [(*hop, chunk) for hop in ways[destination].pop()]
        return Moves.of(*np.array(rows).T)


def least_steps(graph: StepGraph, collective: Collective) -> int:
    """The hops that the farthest chunk needs."""
    demands = Demands.of(collective, Shifts.trivial(graph.ranks))
    return int(graph.distance[demands.origin][demands.wanted > 0].max())


def least_rounds(graph: StepGraph, collective: Collective, symmetry: Shifts) -> float:
    """The rounds needed if chunks could be cut at will and steps were free: a flow to each destination.

    The mean of a solution's shifts is a solution too, so here the symmetry loses nothing.
    """
    demands, linear = Demands.of(collective, symmetry), Linear()
    rounds = linear.variables(np.inf)
    carried = linear.variables(np.full((len(demands.origin), 1, len(graph.src)), np.inf))
    flow, gain = carried, (demands.wanted - demands.supply)[:, None]
    if demands.multicast:
        gain = np.eye(graph.ranks, dtype=np.int64) - demands.supply[:, None]
        flow = linear.variables(np.full((*gain.shape[:2], len(graph.src)), np.inf))
        shared = linear.rows(flow.shape, high=0)
        linear.add(shared, flow)
        linear.add(shared, carried, -1)
    balance = linear.rows(gain.shape, gain, gain)
    linear.add(balance[..., graph.dst], flow)
    linear.add(balance[..., graph.src], flow, -1)
    load, capacity = graph.orbit_loads(symmetry)
    pair, link = np.nonzero(load)
    links = linear.rows(capacity.shape, high=0)
    linear.add(links[link], carried[..., pair], (load / capacity)[pair, link])
    linear.add(links, rounds, -1)
    return linear.minimum(rounds)
