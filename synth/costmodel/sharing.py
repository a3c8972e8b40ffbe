"""Connections that share links fairly, as fluids."""

from __future__ import annotations

import numpy as np

from synth.arrays import Floats, Ints
from synth.costmodel.traffic import Routes
from synth.topology.model import Cluster

_SAME = 1e-9


class Wires:
    """Each connection carries at most one slice at a time, at its max-min fair rate."""

    def __init__(self, cluster: Cluster, routes: Routes) -> None:
        load, flows = routes.load, routes.load.shape[0]
        self._flow, self._link = np.repeat(np.arange(flows), np.diff(load.indptr)), load.indices
        self._us_per_byte = load.data * routes.us_per_byte(cluster)[self._link]
        self._us_per_message = routes.messages.data * routes.us_per_message(cluster)[self._link]
        self._links = len(routes.links)
        self._messages_per_byte, self._most, self._rate, self._left_bytes = np.zeros((4, flows))
        self._busy = np.zeros(flows, bool)
        self._changed = False

    def start(self, flow: int, wire_bytes: float, messages: float, least_us: float) -> None:
        """The slice takes at least `least_us`, however idle the links are."""
        self._left_bytes[flow], self._messages_per_byte[flow] = wire_bytes, messages / wire_bytes
        self._most[flow] = wire_bytes / max(least_us, _SAME)
        self._busy[flow] = self._changed = True

    def next_end_us(self) -> float:
        """How long until a slice is across."""
        if self._changed:
            self._share()
        return float((self._left_bytes[self._busy] / self._rate[self._busy]).min(initial=np.inf))

    def advance(self, time_us: float, slack_us: float) -> Ints:
        """The connections whose slices are across after so long, or within `slack_us` more."""
        self._left_bytes -= self._rate * time_us
        done = np.flatnonzero(self._busy & (self._left_bytes <= self._rate * slack_us))
        self._busy[done], self._changed = False, bool(len(done))
        return done

    def _share(self) -> None:
        """Settle, round by round, the flows on links that are the tightest for all who use them."""
        entries = np.flatnonzero(self._busy[self._flow])
        flow, link = self._flow[entries], self._link[entries]
        cost = self._us_per_byte[entries] + self._us_per_message[entries] * self._messages_per_byte[flow]
        slack: Floats = np.ones(self._links)
        self._rate[:] = 0
        while len(flow):
            fair = slack[link] / np.bincount(link, cost, self._links)[link]
            limit = self._most.copy()
            np.minimum.at(limit, flow, fair)
            loose = np.bincount(link, limit[flow] < fair * (1 - _SAME), self._links) > 0
            settled = limit >= self._most
            settled[flow[~loose[link]]] = True
            now = settled[flow]
            self._rate[flow[now]] = limit[flow[now]]
            slack = np.maximum(slack - np.bincount(link[now], (cost * limit[flow])[now], self._links), _SAME)
            flow, link, cost = flow[~now], link[~now], cost[~now]
        self._changed = False
