"""The price of a schedule on the links alone: no launch, no thread blocks, no protocol.

The message is cut into the best number of slices, down to 32 KiB in the largest transfer. The first slice
pays the slowest chain of hops and each stage's busiest link, and each further slice the busiest link of all.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Floats, Ints, group_rows, runs
from synth.collective import Collective
from synth.costmodel.curve import KNOT_BYTES, Curve, Term, assumed_among
from synth.costmodel.dense import flows_of
from synth.costmodel.rates import by_kind, link_constants
from synth.costmodel.traffic import Routes, require_ranks, route
from synth.schedule import Moves, Schedule
from synth.schedule.phased import PhasedSchedule
from synth.topology.model import Cluster

_LEAST_SLICE_BYTES = 32 << 10  # of the largest transfer
_SLICES = np.array([1, 2, 3, 4, 6, 8, 12, *(1 << power for power in range(4, 24))], float)


@dataclass(frozen=True, eq=False)
class Transfers:
    """One transfer of each orbit, and its copies among the routed flows."""

    of_move: Ints  # of each row of `schedule.by_chunk`
    share: Floats  # of the message
    flows: Ints  # [copy, transfer]
    flow_share: Floats
    routes: Routes


@dataclass(frozen=True, eq=False)
class _Stages:
    """A schedule's routed flows, stage by stage."""

    routes: Routes
    shares: csr_array  # [stage, flow], of the message
    counts: csr_array  # [stage, flow], of transfers
    latency_us: float
    largest_share: float  # of one transfer
    alone_us: (
        Floats  # of each stage and for each byte: one transfer's way through it, if that has several hops
    )


def busiest_link(cluster: Cluster, schedule: Schedule) -> tuple[float, int]:
    """The time that the busiest link needs for each byte of the message, and that link."""
    if _sends_nothing(schedule):
        return 0.0, 0
    if isinstance(schedule, PhasedSchedule):
        routes, flow_share = (stages := _phased_stages(cluster, schedule)).routes, stages.shares.sum(axis=0)
    else:
        routes, flow_share = (transfers := route_transfers(cluster, schedule)).routes, transfers.flow_share
    us_per_byte = flow_share @ routes.load * routes.us_per_byte(cluster)
    return float(us_per_byte.max()), int(routes.links[us_per_byte.argmax()])


def analyse_schedule(cluster: Cluster, schedule: Schedule) -> Curve:
    """The message is cut into as many slices as is quickest, which follow each other through the stages.

    A stage holds the transfers with equally many hops before them, or one phase of a schedule in phases. The
    first slice pays every stage's busiest link, and each further one the busiest link of all. For an uneven
    all-to-all, the size is the most that one rank sends.
    """
    if _sends_nothing(schedule):
        return Curve(0.0, (Term.line("nothing to send", 0.0, 0.0),))
    stages = (
        _phased_stages(cluster, schedule)
        if isinstance(schedule, PhasedSchedule)
        else _listed_stages(cluster, schedule)
    )
    routes, latency_us = stages.routes, stages.latency_us
    bytes_us = csr_array((stages.shares @ routes.load).multiply(routes.us_per_byte(cluster)))
    messages_us = csr_array((stages.counts @ routes.messages).multiply(routes.us_per_message(cluster)))
    link_bytes_us, link_messages_us = bytes_us.sum(axis=0), messages_us.sum(axis=0)

    first_us = _busiest_us(bytes_us, messages_us, stages.alone_us)
    further_us = _busiest_us(csr_array(link_bytes_us[None]), csr_array(link_messages_us[None]), np.zeros(1))
    sliced_us = _sliced_us(first_us, further_us, stages.largest_share)
    name = f"link {cluster.link_name(int(routes.links[link_bytes_us.argmax()]))}"
    round_trip_us = routes.round_trip_us(by_kind(cluster, "hop_us"))
    window_us_per_byte = stages.shares.sum(axis=0) * round_trip_us / routes.window_bytes
    terms = (
        Term(name, KNOT_BYTES, latency_us + sliced_us, float(link_bytes_us.max())),
        Term.line("bytes in flight on the long link", latency_us, float(window_us_per_byte.max())),
    )
    return Curve(0.0, terms, assumed_among(cluster, link_constants(np.unique(routes.paths.kind).tolist())))


def _sends_nothing(schedule: Schedule) -> bool:
    return not schedule.rows or schedule.collective.ranks == 1


def _listed_stages(cluster: Cluster, schedule: Schedule) -> _Stages:
    transfers = route_transfers(cluster, schedule)
    routes = transfers.routes
    hop_us = by_kind(cluster, "hop_us")[routes.paths.kind] + routes.paths.latency_us
    stage, latency_us = _stages(schedule.by_chunk, transfers.of_move, hop_us[transfers.flows].max(axis=0))
    cells = np.tile(stage, len(transfers.flows)), transfers.flows.ravel()
    shares = csr_array((np.tile(transfers.share, len(transfers.flows)), cells))
    counts = csr_array((np.ones(transfers.flows.size), cells))
    return _Stages(
        routes, shares, counts, latency_us, float(transfers.share.max()), np.zeros(shares.shape[0])
    )


@lru_cache(maxsize=1)
def _phased_stages(cluster: Cluster, schedule: PhasedSchedule) -> _Stages:
    """A phase lasts as long as its slowest group, whose every hop is taken to be as slow as its slowest."""
    require_ranks(cluster, schedule.collective.ranks)
    flows, chunks, phases = (
        flows_of(cluster, schedule),
        schedule.collective.buffer_chunks,
        len(schedule.first_steps) - 1,
    )
    ways = [(flows.dst, flows.src) if backwards else (flows.src, flows.dst) for backwards in schedule.passes]
    src, dst = np.concatenate(ways, axis=1)
    first, pair = group_rows(src, dst)
    cells = (flows.phase + phases * np.arange(len(ways))[:, None]).ravel(), pair
    shares, counts = (
        csr_array((np.tile(each, len(ways)), cells), (phases * len(ways), len(first)))
        for each in (flows.chunks / chunks, flows.messages)
    )
    connections = 1.0 if flows.connections is None else np.bincount(pair, flows.connections).astype(float)
    routes = route(cluster, src[first], dst[first], shares.sum(axis=0), connections=connections)

    def along_trees(of_pair: Floats, times: Floats | float = 1.0) -> Floats:
        of_flow, slowest, by_phase = (
            of_pair[pair[: len(flows.src)]],
            np.zeros(len(flows.depth)),
            np.zeros(phases),
        )
        np.maximum.at(slowest, flows.meeting, of_flow)
        of_meeting = (
            np.minimum(slowest * flows.depth, np.bincount(flows.meeting, of_flow, len(slowest))) * times
        )
        np.maximum.at(by_phase, flows.phase, of_meeting[flows.meeting])
        return np.tile(by_phase, len(ways))

    hop_us = by_kind(cluster, "hop_us")[routes.paths.kind] + routes.paths.latency_us
    on_links_us = routes.us_per_byte(cluster)[routes.load.indices]
    on_links_us *= routes.load.data
    byte_us = np.maximum.reduceat(on_links_us, routes.load.indptr[:-1])
    alone_us = along_trees(byte_us, flows.largest / chunks)
    return _Stages(
        routes, shares, counts, float(along_trees(hop_us).sum()), flows.largest.max() / chunks, alone_us
    )


def route_transfers(cluster: Cluster, schedule: Schedule) -> Transfers:
    """Transfers are copied out only if the links' orbits are not those of the schedule's symmetry."""
    require_ranks(cluster, schedule.collective.ranks)
    moves, symmetry = schedule.by_chunk, schedule.symmetry
    home = symmetry.inverse(symmetry.offset(moves.src))
    src, dst = symmetry.apply(home, moves.src), symmetry.apply(home, moves.dst)
    first, of_move = group_rows(moves.step, src, dst, moves.reduces, moves.switched)
    share = np.bincount(of_move, chunk_shares(schedule.collective, moves.chunk)).astype(float)
    fan = switch_fans(schedule, moves[first])
    first_of_pair, pair = group_rows(src[first], dst[first], fan)
    src, dst = src[first][first_of_pair], dst[first][first_of_pair]

    symmetric = symmetry.order > 1 and np.array_equal(symmetry.grid, cluster.symmetry.grid)
    shifts = np.arange(1 if symmetric else symmetry.order)[:, None]
    flow_share = np.tile(np.bincount(pair, share).astype(float), len(shifts))
    src, dst = symmetry.apply(shifts, src).ravel(), symmetry.apply(shifts, dst).ravel()
    routes = route(
        cluster, src, dst, flow_share, symmetric=symmetric, fan=np.tile(fan[first_of_pair], len(shifts))
    )
    return Transfers(of_move, share, shifts * len(first_of_pair) + pair, flow_share, routes)


def switch_fans(schedule: Schedule, moves: Moves) -> Ints:
    """Of each move: the senders of its sum in the switch, minus the receivers of its broadcast, or 0."""
    if not moves.switched.any():
        return np.zeros(len(moves), np.int64)
    others = np.array(
        [len(schedule.switch_groups.get(rank, ())) - 1 for rank in range(schedule.collective.ranks)]
    )
    return np.asarray(others[moves.src] * moves.switched * np.where(moves.reduces, 1, -1))


def chunk_shares(collective: Collective, chunk: Ints) -> Floats:
    if collective.pieces is None:
        return np.full(len(chunk), 1 / collective.buffer_chunks)
    pieces = collective.pieces
    shares: Floats = pieces.length_bytes[chunk] / max(
        np.bincount(pieces.origin, pieces.length_bytes).max(), 1
    )
    return shares


def _stages(moves: Moves, transfer: Ints, hop_us: Floats) -> tuple[Ints, float]:
    """How many hops precede each transfer, and the time of the slowest chain of hops."""
    _, slot = group_rows(np.tile(moves.chunk, 2), np.concatenate([moves.src, moves.dst]))
    source, target = np.split(slot, 2)
    depth, arrival_us = np.zeros(len(slot), np.int64), np.zeros(len(slot))
    move_stage, move_hop_us = np.zeros(len(moves), np.int64), hop_us[transfer]
    for rows in runs(moves.step):
        sources, targets = source[rows], target[rows]
        move_stage[rows] = before = depth[sources]
        np.maximum.at(depth, targets, before + 1)
        np.maximum.at(arrival_us, targets, arrival_us[sources] + move_hop_us[rows])
    stage = np.zeros(len(hop_us), np.int64)
    np.maximum.at(stage, transfer, move_stage)
    return stage, float(arrival_us.max())


def _sliced_us(first_us: Floats, further_us: Floats, largest_share: float) -> Floats:
    """At each knot, with the best number of slices."""
    slices = np.minimum(_SLICES[:, None], np.maximum(KNOT_BYTES * largest_share / _LEAST_SLICE_BYTES, 1))
    time_us = np.interp(KNOT_BYTES / slices, KNOT_BYTES, first_us)
    time_us += (slices - 1) * np.interp(KNOT_BYTES / slices, KNOT_BYTES, further_us)
    return np.maximum.accumulate(time_us.min(axis=0))


def _busiest_us(bytes_us: csr_array, messages_us: csr_array, least_us: Floats) -> Floats:
    """At each knot, the sum over rows of the busiest link: the one with most bytes, or most messages."""
    both = bytes_us + 1j * messages_us
    starts = both.indptr[:-1][np.diff(both.indptr) > 0]
    by_bytes = np.maximum.reduceat(both.data, starts)  # complex numbers compare by their real part first
    by_messages = np.maximum.reduceat(both.data.imag + 1j * both.data.real, starts)
    by_bytes.real = np.maximum(by_bytes.real, least_us[np.diff(both.indptr) > 0])
    lines = np.array([by_bytes.real, by_bytes.imag, by_messages.imag, by_messages.real])[:, :, None]
    return np.array(
        [np.maximum(lines[0] * size + lines[1], lines[2] * size + lines[3]).sum() for size in KNOT_BYTES]
    )
