"""Which host takes which ranks of a training job."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from synth import files
from synth.arrays import Ints
from synth.errors import InputError, unknown_name
from synth.fleet.host_orders import Spread, good_orders
from synth.fleet.parallelism import Parallelism, group_time_us
from synth.topology.hostlists import MAX_HOSTS, expand_hosts, natural_order
from synth.topology.model import Cluster

MAX_PLACED_HOSTS = 16_384
_CALLS_PER_STEP = {"tensor": 1024, "expert": 1024, "pipeline": 32}  # 32 microbatches through 8 layers
_PRICED_CLASSES = 16
_PRICED_ORDERS = 12


@dataclass(frozen=True)
class Outcome:
    """How one kind of group fares in one order of the hosts."""

    time_us: float
    spans: dict[str, int]  # the most nodes, domains, leaves or pods that one group is in


@dataclass(frozen=True)
class Placement:
    hosts: tuple[str, ...]  # each takes the next `gpus_per_node` ranks
    gpus_per_node: int
    parallelism: Parallelism
    placed: dict[str, Outcome]
    given: dict[str, Outcome]

    def host_file(self) -> str:
        """The host of each rank, one on a line: the one form that both srun and mpirun read."""
        return "".join(f"{host}\n" * self.gpus_per_node for host in self.hosts)


def place(
    cluster: Cluster,
    hosts: Sequence[str] | None = None,
    *,
    tensor: int = 1,
    pipeline: int = 1,
    expert: int = 1,
    data: int | None = None,
    size_bytes: int = 64 << 20,
) -> Placement:
    """The least spread order whose step is predicted no slower than in the given order, or the sorted one."""
    listed, ranks = _ranks_of_hosts(cluster, hosts)
    by_name = sorted(range(len(listed)), key=lambda host: natural_order(listed[host]))
    names, ranks = [listed[host] for host in by_name], ranks[by_name]
    gpus, sizes = ranks.shape[1], Parallelism.of(ranks.size, tensor, pipeline, expert, data)
    groups = sizes.groups()
    levels = [level for level in cluster.levels if level.name not in ("gpu", "node")]
    labels = [np.unique(level.group[ranks[:, 0]], return_inverse=True)[1] for level in levels]
    spread = Spread.of(np.array(labels).reshape(len(levels), len(names)), groups, gpus)

    @functools.cache
    def outcomes(order: tuple[int, ...]) -> dict[str, Outcome]:
        found, positions = {}, np.array(order)
        for kind, members in groups.items():
            widest = spread.spans(positions, kind).max(axis=-1).tolist()
            spans = {"node": spread.slots[kind][0].shape[1]}
            spans |= {level.name: most for level, most in zip(levels, widest, strict=True)}
            time_us = group_time_us(cluster, kind, ranks[positions].ravel()[members], size_bytes)
            found[kind] = Outcome(time_us, spans)
        return found

    given = tuple(np.argsort(by_name).tolist())
    plain = [given, tuple(range(len(names)))]
    units = [math.lcm(size, gpus) // gpus for size in (tensor, tensor * expert)]
    classes = good_orders(spread, list(np.array(plain)), units, pipeline)
    best = _choose(classes, plain, lambda order: round(step_us(outcomes(order)), 3))
    return Placement(tuple(names[host] for host in best), gpus, sizes, outcomes(best), outcomes(given))


def _choose(
    classes: list[Ints], plain: list[tuple[int, ...]], time_us: Callable[[tuple[int, ...]], float]
) -> tuple[int, ...]:
    """The quickest of a sample of the first class that is no slower than both plain orders."""
    quickest = min(plain, key=time_us)
    for orders in classes[:_PRICED_CLASSES]:
        sample = np.linspace(0, len(orders) - 1, min(len(orders), _PRICED_ORDERS)).astype(int)
        best = min(map(tuple, orders[sample].tolist()), key=time_us)
        if time_us(best) <= time_us(quickest):
            return best
    return quickest


def step_us(outcomes: dict[str, Outcome]) -> float:
    """What a typical step waits for. Gradients travel behind other work, so they count only when alone."""
    waits_us = [calls * outcomes[kind].time_us for kind, calls in _CALLS_PER_STEP.items() if kind in outcomes]
    return sum(waits_us or [outcome.time_us for outcome in outcomes.values()])


def read_hosts(hosts: str) -> list[str]:
    """A host list, or a file of them such as a host file, where repeats and `slots=8` do not matter."""
    if "/" not in hosts and not (len(hosts) < 256 and Path(hosts).is_file()):
        return expand_hosts(hosts, "--hosts")
    names: dict[str, None] = {}
    for number, line in enumerate(files.read_text(hosts).split("\n"), 1):
        listed = re.sub(r"#.*|\s[\w-]+\s*=\s*\S+|[:*][0-9]+\b|[\"\ufeff]", "", line)
        names |= dict.fromkeys(expand_hosts(listed, f"{hosts}, line {number}"))
        if len(names) > MAX_HOSTS:
            raise InputError(f"{hosts}, line {number}: past the limit of {MAX_HOSTS:,} hosts. List fewer.")
    return list(names)


def _ranks_of_hosts(cluster: Cluster, hosts: Sequence[str] | None) -> tuple[list[str], Ints]:
    """The names, and [host, GPU]: its rank in the cluster. By default, every host that has all its GPUs."""
    machine = cluster.machine
    rank_of_gpu = np.full((len(machine.hosts), cluster.node.gpus), -1)
    rank_of_gpu.ravel()[cluster.gpu_of_rank] = np.arange(cluster.ranks)
    number_of = {name: number for number, name in enumerate(machine.hosts)}
    whole = dict(zip(machine.hosts, (rank_of_gpu.min(axis=1) >= 0).tolist(), strict=True))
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
    return names, rank_of_gpu[[number_of[name] for name in names]]
