"""Several jobs on one fabric: their hosts, plans and routes, chosen together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from synth.arrays import Floats, group_rows
from synth.errors import InfeasibleError, LimitError
from synth.jobs.arrangement import Arrangement
from synth.jobs.flows import Flows
from synth.jobs.hosts import by_host, outer_levels, packed, ranks_by_host
from synth.jobs.options import LEAST_GAIN
from synth.jobs.sharing import ALONE, CallTraffic, Load
from synth.solve.choice.pinning import Pinning, pin_connections
from synth.topology.model import LinkKind

_ROUNDS = 2
_LEAST_JOINT_GAIN = 1.001


@dataclass(frozen=True, eq=False)
class Fabric:
    """Jobs that run together. Each is taken to communicate without pause, which is the worst case."""

    jobs: Sequence[Arrangement]

    @cached_property
    def loads(self) -> list[Load]:
        cluster, pinning = self.jobs[0].cluster, None
        if self.routes:
            rates_gbs = self.routes.cluster.rates_gbs
            pinning = np.divide(
                cluster.rates_gbs, rates_gbs, out=np.ones(len(rates_gbs)), where=rates_gbs > 0
            )
        if len(self.jobs) > 1:
            shares = [self._busy(job) for job in self.jobs]
            return [Load(np.maximum(sum(shares) - own, 0), pinning) for own in shares]
        return [ALONE if pinning is None else Load(None, pinning)]

    @cached_property
    def times_us(self) -> Floats:
        return np.array([job.step_us(load) for job, load in zip(self.jobs, self.loads, strict=True)])

    @cached_property
    def routes(self) -> Pinning | None:
        """Under pinned routing, balanced source routes for all the connections, unless they are too many."""
        cluster = self.jobs[0].cluster
        parts = (part for job in self.jobs for part in _rates(job)) if cluster.routing == "pinned" else ()
        with suppress(LimitError):
            if weighed := [
                replace(traffic.flows, share=traffic.flows.share * rate) for traffic, rate in parts
            ]:
                flows = Flows.join(weighed)
                first, pair = group_rows(flows.src, flows.dst)
                src, dst, weight = flows.src[first], flows.dst[first], np.bincount(pair, flows.share)
                far = cluster.paths(src, dst).kind == LinkKind.NETWORK
                return pin_connections(cluster, src[far], dst[far], weight[far] / weight.max())
        return None

    @staticmethod
    def _busy(job: Arrangement) -> Floats:
        shares = sum(
            (traffic.link_us * rate for traffic, rate in _rates(job)), np.zeros(len(job.cluster.rates_gbs))
        )
        return np.minimum(shares, 1)


def _rates(job: Arrangement) -> Iterator[tuple[CallTraffic, float]]:
    """Each call's traffic, and its message's bytes per microsecond of a step on an idle fabric."""
    step_us = job.step_us(ALONE)
    for call, price in zip(job.job.calls, job.prices(ALONE), strict=True):
        if price and step_us < np.inf:
            yield price.traffic, call.count * call.priced_as[1] / step_us


def arrange(given: Fabric, *, keep_order: bool) -> tuple[Fabric, Fabric]:
    """Each job planned as if it were alone; and all together, such that none is slower than that way."""
    best = separate = Fabric([job.improved(ALONE, keep_order=keep_order) for job in given.jobs])

    def better(jobs: Sequence[Arrangement], gain: float = _LEAST_JOINT_GAIN) -> Fabric:
        tried, limits_us = Fabric(jobs), np.maximum(separate.times_us, 1e-9)
        gains = (tried.times_us / limits_us).sum() * gain < (best.times_us / limits_us).sum()
        return tried if gains and np.all(tried.times_us <= limits_us) else best

    for spare in () if keep_order else (False, True)[: len(given.jobs)]:
        if moved := _repacked(given.jobs, spare=spare):
            with suppress(InfeasibleError):
                best = better([job.improved(ALONE, keep_order=False) for job in moved], LEAST_GAIN)
    for _ in range(_ROUNDS if best.loads != [ALONE] else 0):
        start = best
        replies = [
            job.improved(load, keep_order=keep_order) for job, load in zip(best.jobs, best.loads, strict=True)
        ]
        best = better(replies)
        for number, reply in enumerate(replies):
            for job in (reply, replace(start.jobs[number], options=None)):
                best = better([*best.jobs[:number], job, *best.jobs[number + 1 :]])
        if best is start:
            break
    return separate, best


def _repacked(jobs: Sequence[Arrangement], *, spare: bool) -> list[Arrangement] | None:
    """With the jobs that name no hosts packed into few leaves and pods, the largest first.

    With `spare`, each keeps out of the pods and leaves that others use, as far as the free hosts allow.
    """
    cluster = jobs[0].cluster
    table, moved = ranks_by_host(cluster), list(jobs)
    rows = {job: by_host(cluster, job.ranks) for job in jobs if job.job.hosts is None}
    counts = {
        job: len(own) for job, own in rows.items() if own is not None and own.shape[1] == table.shape[1]
    }
    is_free = table.min(axis=1) >= 0
    for job in jobs:
        is_free[cluster.machine.host_of_rank[job.ranks]] &= job in counts
    taken = [rank for job in jobs if job not in counts for rank in job.ranks.tolist()]
    for job in sorted(counts, key=lambda job: -counts[job]):
        levels = reversed(outer_levels(cluster)) if spare else ()
        pools = (is_free & ~np.isin(level.group[table[:, 0]], level.group[taken]) for level in levels)
        hosts = packed(cluster, next((p for p in pools if p.sum() >= counts[job]), is_free), counts[job])
        is_free[hosts] = False
        taken += table[hosts].ravel().tolist()
        moved[jobs.index(job)] = replace(job, ranks=table[hosts].ravel())
    is_same = all(set(a.ranks.tolist()) == set(b.ranks.tolist()) for a, b in zip(jobs, moved, strict=True))
    return None if is_same else moved
