"""The price of a schedule as `synth.torch` runs it: one stage after another, each with its own launch.

On the devices, a stage takes its slowest hop, its busiest link, and the copies and sums of the rank with
most of those. On the host, it takes the calls of the rank with most to post. The host runs ahead, so of
these two totals the smaller one counts for one stage only.

The time is stages x `torch.stage_us` + max(host, device) + min(host, device) / stages. The host pays
`torch.message_us` for each send or receive, `torch.piece_us` for each slice that it packs or unpacks, and
`torch.sum_us` for each addition.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, hstack

from synth.arrays import Floats, Ints
from synth.costmodel.curve import KNOT_BYTES, Curve, Term, assumed_among
from synth.costmodel.links import route_transfers
from synth.costmodel.rates import link_constants, protocol_rates
from synth.costmodel.traffic import route
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.schedule import Schedule
from synth.targets.torch.program import Pace, step_numbers
from synth.topology.model import Cluster

_SLICES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_CONSTANTS = ("torch.stage_us", "torch.message_us", "torch.piece_us", "torch.sum_us", "memory.efficiency")


@dataclass(frozen=True)
class Price:
    """Of a schedule at one pace. Times are sums over the stages."""

    pace: Pace
    stages: int
    launches_us: float
    host_us: float
    latency_us: float
    us_per_byte: float

    def time_us(self, sizes: ArrayLike) -> Floats:
        device_us = self.latency_us + self.us_per_byte * np.asarray(sizes, float)
        both_us: Floats = (
            np.maximum(self.host_us, device_us) + np.minimum(self.host_us, device_us) / self.stages
        )
        return both_us + self.launches_us


@dataclass(frozen=True)
class Prices:
    """Of a schedule at each pace that it can run at."""

    paces: tuple[Price, ...]
    bottleneck: str
    assumed: tuple[str, ...] = ()

    def best(self, size_bytes: float) -> Price:
        return min(self.paces, key=lambda price: float(price.time_us(size_bytes)))

    def curve(self) -> Curve:
        """At each size, the best pace."""
        knot_us = np.min([price.time_us(KNOT_BYTES) for price in self.paces], axis=0)
        launch_us = self.best(0).launches_us + self.best(0).host_us
        term = Term(self.bottleneck, KNOT_BYTES, knot_us - launch_us, self.best(KNOT_BYTES[-1]).us_per_byte)
        return Curve(launch_us, (term,), self.assumed)


@dataclass(frozen=True, eq=False)
class _Steps:
    """What each step puts on each resource: [step, link], or [step, orbit of ranks]."""

    link_us_per_byte: csr_array
    hop_us: Floats  # [step]
    port_us: dict[bool, csr_array]  # by whether transfers are packed, as are the next two
    host_us: dict[bool, csr_array]
    memory_us_per_byte: dict[bool, csr_array]
    busiest: str
    kinds: list[int]


def analyse_stages(cluster: Cluster, schedule: Schedule) -> Curve:
    """For an uneven all-to-all, the size is the most that one rank sends."""
    return price_stages(cluster, schedule).curve()


def price_stages(cluster: Cluster, schedule: Schedule, slices: int | None = None) -> Prices:
    """At every pace, or those with so many slices.

    An uneven all-to-all is not sliced: its steps are there to keep senders apart, and must not overlap.
    """
    if not len(schedule.moves):
        return Prices((Price(Pace(), 1, 0.0, 0.0, 0.0, 0.0),), "nothing to send")
    steps = _steps(cluster, schedule)
    whole = len(steps.hop_us) == 1 or schedule.collective.pieces is not None
    counts = (slices,) if slices else (1,) if whole else _SLICES
    paces = (price for count in counts for price in _prices(steps, count, cluster.constant("torch.stage_us")))
    memory_rules = _sum_of_most(steps.memory_us_per_byte[False]) > _sum_of_most(steps.link_us_per_byte)
    assumed = assumed_among(cluster, [*_CONSTANTS, *link_constants(steps.kinds)])
    return Prices(tuple(paces), "sums in memory" if memory_rules else steps.busiest, assumed)


def packing_pays(cluster: Cluster, part_bytes: float) -> bool:
    """Whether to copy a part costs less than a message of its own: for calls too frequent to be priced."""
    copy_us = 2 * part_bytes * protocol_rates(cluster, Protocol.SIMPLE).memory_us_per_byte
    return copy_us + cluster.constant("torch.piece_us") < cluster.constant("torch.message_us")


def gloo_time_us(cluster: Cluster, kind: Kind, size_bytes: int) -> float:
    """gloo's own collective at its best: a direct exchange, or a ring in rank order.

    Its reduce-scatter is a whole allreduce. Where a link that it needs is missing, the time is infinite.
    """
    ranks, senders = cluster.ranks, cluster.symmetry.representatives
    if kind is Kind.ALLTOALL:
        steps, src, dst = 1, np.repeat(senders, ranks), np.tile(np.arange(ranks), len(senders))
        src, dst = src[src != dst], dst[src != dst]
    else:
        steps, src = (ranks - 1) * (2 if kind.reduces else 1), np.arange(ranks)
        dst = (src + 1) % ranks
    if not cluster.paths(src, dst).reachable.all():
        return math.inf
    share = np.full(len(src), 1 / ranks)
    routes = route(cluster, src, dst, share, symmetric=kind is Kind.ALLTOALL)
    hop_us = protocol_rates(cluster, Protocol.SIMPLE).hop_us[routes.paths.kind] + routes.paths.latency_us
    us_per_byte = share @ routes.load * routes.us_per_byte(cluster)
    return float(steps * (hop_us.max() + us_per_byte.max() * size_bytes))


def _prices(steps: _Steps, slices: int, stage_us: float) -> Iterator[Price]:
    step = np.tile(np.arange(len(steps.hop_us)), slices)
    stage = step + np.repeat(np.arange(slices), len(steps.hop_us))
    active = csr_array((np.ones(len(step)), (stage, step)))
    stages, hops_us = active.shape[0], _sum_of_most(active * steps.hop_us)
    links_us_per_byte = _sum_of_most(active @ steps.link_us_per_byte)
    for packed in (False, True):
        yield Price(
            Pace(slices, packed),
            stages,
            launches_us=stages * stage_us,
            host_us=_sum_of_most(active @ steps.host_us[packed]),
            latency_us=hops_us + _sum_of_most(active @ steps.port_us[packed]),
            us_per_byte=(links_us_per_byte + _sum_of_most(active @ steps.memory_us_per_byte[packed]))
            / slices,
        )


def _sum_of_most(by_stage: csr_array) -> float:
    """The sum of each row's largest entry. None is negative."""
    rows = csr_array(by_stage)
    starts = rows.indptr[:-1][np.diff(rows.indptr) > 0]
    return float(np.maximum.reduceat(rows.data, starts).sum()) if len(starts) else 0.0


def _steps(cluster: Cluster, schedule: Schedule) -> _Steps:
    transfers, moves = route_transfers(cluster, schedule), schedule.by_chunk
    routes, rates = transfers.routes, protocol_rates(cluster, Protocol.SIMPLE)
    _, member, parts = np.unique(transfers.of_move, return_index=True, return_counts=True)
    moves = moves[member]  # one of each transfer
    step, copies = step_numbers(schedule, moves), len(transfers.flows)

    def on_flows(amount: Floats | Ints) -> csr_array:
        return csr_array((np.tile(amount * 1.0, copies), (np.tile(step, copies), transfers.flows.ravel())))

    def on_ranks(sender: Floats, receiver: Floats) -> csr_array:
        orbit = schedule.symmetry.orbit(np.concatenate([moves.src, moves.dst]))
        return csr_array((np.concatenate([sender, receiver]), (np.tile(step, 2), orbit)))

    flow_hop_us = rates.hop_us[routes.paths.kind] + routes.paths.latency_us
    hop_us = np.zeros(step.max() + 1)
    np.maximum.at(hop_us, step, flow_hop_us[transfers.flows].max(axis=0))
    shares = on_flows(transfers.share)
    links = csr_array(shares @ routes.load * routes.us_per_byte(cluster))
    windows = csr_array(shares * (routes.round_trip_us(rates.hop_us) / routes.window_bytes))
    message_us, piece_us, sum_us = (
        cluster.constant(f"torch.{name}_us") for name in ("message", "piece", "sum")
    )
    port_us, host_us, memory = {}, {}, {}
    for packed in (False, True):
        messages = np.ones_like(parts) if packed else parts
        port_us[packed] = csr_array(on_flows(messages) @ routes.messages * routes.us_per_message(cluster))
        posts_us, arrival_us = messages * message_us, np.where(moves.reduces, sum_us, packed * piece_us)
        host_us[packed] = on_ranks(posts_us + packed * parts * piece_us, posts_us + parts * arrival_us)
        pass_us = transfers.share * rates.memory_us_per_byte  # a copy is two passes over memory, a sum three
        memory[packed] = on_ranks(2 * packed * pass_us, np.where(moves.reduces, 3, 2 * packed) * pass_us)
    busiest = f"link {cluster.link_name(int(routes.links[links.sum(axis=0).argmax()]))}"
    windows.eliminate_zeros()
    kinds = np.unique(routes.paths.kind).tolist()
    return _Steps(csr_array(hstack([links, windows])), hop_us, port_us, host_us, memory, busiest, kinds)
