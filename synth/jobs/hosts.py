"""Which hosts a job takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from synth.arrays import Bools, Ints
from synth.errors import InputError, unknown_name
from synth.topology.model import Cluster, Level

MAX_PLACED_HOSTS = 16_384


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
