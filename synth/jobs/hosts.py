"""Which hosts a job takes, and in which order."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Floats, Ints
from synth.errors import InputError, unknown_name
from synth.jobs.flows import link_times_us
from synth.jobs.host_orders import HostSpread, good_orders
from synth.jobs.model import SENDRECV, Call, Job
from synth.kinds import Kind
from synth.topology.hostlists import natural_order
from synth.topology.model import Cluster, Level

MAX_PLACED_HOSTS = 16_384
_PRICED_CLASSES = 16
_PRICED_ORDERS = 12
_PRICED_RANKS = 1 << 16  # in all the orders of one class

_Order = tuple[int, ...]


def ranks_by_host(cluster: Cluster) -> Ints:
    """[host, GPU]: its rank in the cluster, or -1."""
    rank_of_gpu = np.full((len(cluster.machine.hosts), cluster.node.gpus), -1)
    rank_of_gpu.ravel()[cluster.gpu_of_rank] = np.arange(cluster.ranks)
    return rank_of_gpu


def ranks_of_hosts(cluster: Cluster, hosts: Sequence[str] | None) -> Ints:
    """Those rows of `ranks_by_host`. By default, of every host that has all its GPUs."""
    ranks, number_of = ranks_by_host(cluster), {name: n for n, name in enumerate(cluster.machine.hosts)}
    whole = dict(zip(number_of, (ranks.min(axis=1) >= 0).tolist(), strict=True))
    names = [name for name in whole if whole[name]] if hosts is None else list(hosts)
    if not 0 < len(names) <= MAX_PLACED_HOSTS:
        raise InputError(
            f"There are {len(names):,} hosts to place. Give 1 to the limit of {MAX_PLACED_HOSTS:,}."
        )
    for name, count in Counter(names).items():
        if name not in whole:
            raise InputError(f"{unknown_name('host', name, whole)} The cluster file's `hosts` must list it.")
        if count > 1 or not whole[name]:
            cause = "is listed twice" if count > 1 else "is drained, or lacks a GPU"
            raise InputError(f"The host {name!r} {cause}. Take it off the list.")
    return ranks[[number_of[name] for name in names]]


def host_names(cluster: Cluster, ranks: Ints) -> tuple[str, ...]:
    """In the order of their first ranks."""
    hosts = dict.fromkeys(cluster.machine.host_of_rank[ranks.ravel()].tolist())
    return tuple(cluster.machine.hosts[host] for host in hosts)


def by_host(cluster: Cluster, ranks: Ints) -> Ints | None:
    """These ranks with a row for each host, if each host has as many, and has them in a row."""
    host = cluster.machine.host_of_rank[ranks]
    count = len(np.unique(host))
    is_even = len(ranks) % count == 0 and not np.ptp(host.reshape(count, -1), axis=1).any()
    return ranks.reshape(count, -1) if is_even and count <= MAX_PLACED_HOSTS else None


def outer_levels(cluster: Cluster) -> list[Level]:
    """Those that hold several hosts."""
    return [level for level in cluster.levels if level.name not in ("gpu", "node")]


def packed(cluster: Cluster, is_free: Bools, count: int) -> Ints:
    """So many of the free hosts, in as few pods and leaves as can be, and sound if there are enough such."""
    first = ranks_by_host(cluster)[:, 0]
    links, size = cluster.links, len(cluster.machine.node.names)
    gbs = np.bincount(links.tail // size, links.nominal_gbs, len(first))[: len(first)]
    is_sound = is_free & (gbs >= np.median(gbs) * (1 - 1e-9))
    pool, chosen = np.flatnonzero(is_sound if is_sound.sum() >= count else is_free), []
    for level in reversed(outer_levels(cluster)):
        part = level.group[first[pool]]
        sizes = np.bincount(part)
        while sizes.max() < count:  # the largest parts whole, and the rest in the part that it fits best
            chosen.append(pool[part == sizes.argmax()])
            count, sizes[sizes.argmax()] = count - sizes.max(), 0
        pool = pool[part == np.where(sizes >= count, sizes, np.inf).argmin()]
    return np.concatenate([*chosen, pool[:count]])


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
