"""The order of a job's hosts: the quickest of those that keep its groups together."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from synth.arrays import Floats, Ints
from synth.jobs.flows import link_times_us
from synth.jobs.host_orders import HostSpread, good_orders
from synth.jobs.hosts import host_names, outer_levels
from synth.jobs.model import SENDRECV, Call, Job
from synth.kinds import Kind
from synth.topology.hostlists import natural_order
from synth.topology.model import Cluster

_PRICED_CLASSES = 16
_PRICED_ORDERS = 12
_PRICED_RANKS = 1 << 16  # in all the orders of one class

_Order = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Ordering:
    """Orders of a job's hosts, compared by the stock library's time on links alone."""

    cluster: Cluster
    job: Job
    calls: Sequence[Call]  # one for each set of groups, first the one that most needs to be close
    ranks: Ints  # [host, place in it], in the given order
    busy: Floats | None = None  # the share of each link's time that other jobs take

    @staticmethod
    def of(cluster: Cluster, job: Job, ranks: Ints, busy: Floats | None) -> Ordering:
        """The groups that move most come first."""
        weights: Counter[bytes] = Counter()
        heaviest = {}
        for call in sorted(job.calls, key=lambda call: call.count * call.size_bytes):
            weights[call.groups.tobytes()] += round(call.count * call.size_bytes)
            heaviest[call.groups.tobytes()] = call
        return Ordering(cluster, job, [heaviest[key] for key, _ in weights.most_common()], ranks, busy)

    @functools.cached_property
    def spread(self) -> HostSpread:
        levels = outer_levels(self.cluster)
        labels = [np.unique(level.group[self.ranks[:, 0]], return_inverse=True)[1] for level in levels]
        groups, is_dense = [call.groups for call in self.calls], list(map(_is_dense, self.calls))
        return HostSpread.of(
            np.array(labels).reshape(-1, len(self.ranks)), groups, is_dense, self.ranks.shape[1]
        )

    def times_us(self, order: Sequence[int]) -> list[float]:
        """Of each call of the job: the mean over its groups."""
        ranks, known = self.ranks[list(order)].ravel(), {}
        times_us = []
        for call in self.job.calls:
            kind, size_bytes = call.priced_as
            kind = Kind.ALLGATHER if kind is Kind.REDUCESCATTER else kind
            if (key := (kind, call.group_size, call.groups.tobytes())) not in known:
                known[key] = link_times_us(self.cluster, kind, ranks[call.groups], self.busy).mean(axis=1)
            times_us.append(float(known[key] @ (1, size_bytes)))
        return times_us

    def best(self) -> _Order:
        """The quickest of the least spread orders that are no slower than the given and the sorted one."""
        hosts, per_host = self.ranks.shape
        names = host_names(self.cluster, self.ranks)
        by_name = np.array(sorted(range(hosts), key=lambda host: natural_order(names[host])))
        plain = [tuple(by_name.tolist()), tuple(range(hosts))]
        units = [1]
        for width in sorted({int(np.ptp(call.groups[0])) for call in self.calls if _is_dense(call)}):
            stride = next(_stride(call) for call in self.calls if np.ptp(call.groups[0]) == width)
            if hosts % (unit := math.lcm(math.lcm(width + stride, per_host) // per_host, units[-1])) == 0:
                units.append(unit)
        sorted_spread = HostSpread(self.spread.labels[:, by_name], self.spread.slots, self.spread.is_dense)
        starts = [np.arange(hosts), np.argsort(by_name)]
        classes = good_orders(
            sorted_spread, starts, units, self.job.layout.size("pp") if self.job.layout else 1
        )
        step_us = functools.cache(lambda order: round(self.job.step_us(self.times_us(order)), 3))
        return _first_no_slower([by_name[orders] for orders in classes], plain, step_us, self.job.ranks)


def _is_dense(call: Call) -> bool:
    """Whether its groups should each lie in few places, and not only have their neighbours near."""
    return call.collective != SENDRECV and (call.priced_as[0] is Kind.ALLTOALL or call.axis in ("tp", "cp"))


def _stride(call: Call) -> int:
    return abs(int(call.groups[0, 1] - call.groups[0, 0]))


def _first_no_slower(
    classes: list[Ints], plain: list[_Order], time_us: Callable[[_Order], float], ranks: int
) -> _Order:
    quickest, most = min(plain, key=time_us), min(max(_PRICED_RANKS // ranks, 2), _PRICED_ORDERS)
    for orders in classes[:_PRICED_CLASSES]:
        sample = np.linspace(0, len(orders) - 1, min(len(orders), most)).astype(int)
        best = min(map(tuple, orders[sample].tolist()), key=time_us)
        if time_us(best) <= time_us(quickest):
            return best
    return quickest
