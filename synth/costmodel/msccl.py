"""The analytical price of an MSCCL program. docs/cost-model.md gives the formula."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Floats
from synth.costmodel.curve import Curve, Term, assumed_among, launch_us
from synth.costmodel.layout import Layout, lay_out
from synth.costmodel.rates import Rates, kernel_constants, link_constants, protocol_rates
from synth.costmodel.work import Durations, durations
from synth.targets.msccl.limits import FIFO_DEPTH
from synth.targets.msccl.program import NONE, Program
from synth.topology.model import Cluster

_KNOTS = np.array([0, 1 / 64, 1 / 16, 1 / 4, 1])
"""The lengths of a chunk at which one iteration is timed, as shares of a full iteration."""

_NAMED_FROM = 0.85
"""A resource is called the bottleneck if it is busy for this share of an iteration."""


@dataclass(frozen=True, eq=False)
class _Costs:
    """What a walk through the steps adds up. The last axis is the knot."""

    shapes: Floats  # [2, shape]: whole and last in, as in `Durations`
    sends: Floats  # [5, shape]: before the wire starts, then shares of the wire's time; see `_costs`
    wire_us: Floats  # [send]
    hop_us: Floats  # [send]
    acknowledge_us: Floats  # [send]
    wait_us: Floats


@dataclass(frozen=True, eq=False)
class _Clocks:
    """The times at which things happen in one iteration. The last axis is the knot."""

    block_free: Floats
    wire_free: Floats  # of each block's outgoing connection
    departed: Floats  # of each send: its first byte
    sent: Floats  # of each send: its last byte
    received: Floats  # of each send, and of NONE

    @staticmethod
    def at_start(layout: Layout) -> _Clocks:
        of_block = np.zeros((2, len(layout.work.flow), len(_KNOTS)), np.float32)
        of_send = np.full((3, len(layout.credit) + 1, len(_KNOTS)), -np.inf, np.float32)
        return _Clocks(*of_block, *of_send)


@dataclass(frozen=True, eq=False)
class _Busy:
    """The busiest of one kind of resource, and what it needs for one iteration at each knot."""

    name: str
    time_us: Floats


def analyse(cluster: Cluster, program: Program, *, launch: str = "stream", queue_pairs: int = 1) -> Curve:
    """The program's predicted time at every size, whether or not the runtime would select it there."""
    return price(cluster, lay_out(cluster, program, queue_pairs), launch)


def price(cluster: Cluster, layout: Layout, launch: str = "stream") -> Curve:
    """The first iteration's longest chain, and for each further one the slowest resource or cycle."""
    work, program = layout.work, layout.work.program
    rates = protocol_rates(cluster, program.protocol)
    chunk_bytes = _KNOTS * work.payload_bytes
    took = durations(work, rates, chunk_bytes)
    costs = _costs(cluster, layout, rates, took, chunk_bytes)
    cells = layout.send_flow, layout.send_shape
    sent = csr_array((np.ones(len(cells[0])), cells), (len(work.flow_chunks), len(took.transfers)))
    flow_transfers = sent @ took.transfers

    clocks = _Clocks.at_start(layout)
    _walk(layout, costs, clocks)
    link, queued_us = _busiest_link(cluster, layout, rates, took, flow_transfers, clocks)
    memory, (window, window_term) = _memory(layout, rates), _window(layout, rates, flow_transfers)
    first_us = clocks.block_free.max(axis=0, initial=0) + queued_us
    first_us = np.maximum.accumulate(np.maximum(first_us, first_us[0] + memory.time_us))
    second_us, third_us = _further_iterations(layout, costs, clocks)

    resources = [link, memory, window, _busiest_block(layout, took)]
    period_us = max(third_us, *(float(busy.time_us[-1]) for busy in resources))
    named = (busy.name for busy in resources if busy.time_us[-1] >= _NAMED_FROM * period_us)
    full_bytes = work.payload_bytes * program.buffer_length
    chain = Term(
        next(named, "steps that wait for each other"),
        np.append(_KNOTS, 2) * full_bytes,
        np.append(first_us, first_us[-1] + max(second_us, period_us)),
        period_us / full_bytes,
    )
    names = link_constants(np.unique(work.routes.paths.kind).tolist(), work.routes.queue_pairs)
    assumed = assumed_among(cluster, names + kernel_constants(program.protocol, launch))
    return Curve(program_launch_us(cluster, program, launch), (chain, window_term), assumed)


def program_launch_us(cluster: Cluster, program: Program, launch: str) -> float:
    blocks = int(np.diff(program.first_block).max(initial=0))
    return launch_us(cluster, launch) + blocks * cluster.constant("launch.block_us")


def _costs(cluster: Cluster, layout: Layout, rates: Rates, took: Durations, chunk_bytes: Floats) -> _Costs:
    """Within a node a block stores straight across the link. The network drains a buffer behind it."""
    crowds, routes = layout.crowds, layout.work.routes
    bytes_us = crowds.chunks * routes.us_per_byte(cluster)[crowds.link] / rates.efficiency
    messages_us = crowds.messages @ took.transfers * routes.us_per_message(cluster)[crowds.link, None]
    crowd_us = (bytes_us[:, None] * chunk_bytes + messages_us).astype(np.float32)
    wire_us = np.maximum(crowd_us.take(crowds.of_send[0], axis=0), crowd_us.take(crowds.of_send[1], axis=0))
    hop_us = rates.hop_us[routes.paths.kind] + routes.paths.latency_us
    trip_us = np.array([hop_us, routes.round_trip_us(rates.hop_us) - hop_us], np.float32)[
        :, layout.send_flow, None
    ]

    buffered = layout.work.shapes.to_network[:, None]
    depth = FIFO_DEPTH[rates.protocol]
    sends = (
        np.where(buffered, took.first_out_us, rates.transfer_us),
        took.first_out_us,
        took.slice_share,  # of the wire's time: until the first slice is across,
        took.slice_share * buffered,  # after the block has stored the last,
        depth / np.maximum(took.transfers, 1) * buffered,  # and how far the block may run ahead
    )
    shapes = np.array([took.whole_us, took.last_in_us], np.float32)
    return _Costs(
        shapes,
        np.array(sends, np.float32),
        wire_us,
        trip_us[0],
        trip_us[1],
        np.array([rates.wait_us], np.float32),
    )


def _walk(layout: Layout, costs: _Costs, clocks: _Clocks) -> None:
    """Advance the clocks through one iteration, wave by wave. Each array's last row stands for NONE."""
    knots = clocks.block_free.shape[1]
    released = np.zeros((len(layout.block) + 1, knots), np.float32)
    first_in, last_in = np.full((2, len(layout.credit) + 1, knots), -np.inf, np.float32)
    for steps, sends in layout.waves:
        block, sender, count = layout.block[steps], layout.sender[steps], sends.stop - sends.start
        whole_us, last_in_us = costs.shapes.take(layout.shape[steps], axis=1)
        begin = np.maximum(
            clocks.block_free.take(block, axis=0), released.take(layout.releaser[steps], axis=0)
        )
        np.maximum(begin, first_in.take(sender, axis=0), out=begin)
        if count:
            room = clocks.received.take(layout.credit[sends], axis=0) + costs.acknowledge_us[sends]
            np.maximum(begin[-count:], room, out=begin[-count:])
        end = np.maximum(begin + whole_us, last_in.take(sender, axis=0) + last_in_us)
        if count:
            lead_us, first_out_us, first, last, ahead = costs.sends.take(layout.send_shape[sends], axis=1)
            begin, stored, wire_us = begin[-count:], end[-count:], costs.wire_us[sends]
            start = np.maximum(begin + lead_us, clocks.wire_free.take(block[-count:], axis=0))
            sent = clocks.wire_free[block[-count:]] = np.maximum(start + wire_us, stored + last * wire_us)
            first_in[sends] = np.maximum(start + first * wire_us, begin + first_out_us) + costs.hop_us[sends]
            last_in[sends] = sent + costs.hop_us[sends]
            clocks.departed[sends], clocks.sent[sends] = start, sent
            np.maximum(stored, sent - ahead * wire_us, out=stored)
        clocks.block_free[block] = clocks.received[sender] = end
        clocks.received[NONE] = -np.inf
        released[steps] = end + costs.wait_us


def _further_iterations(layout: Layout, costs: _Costs, first: _Clocks) -> Floats:
    """What the second and the third iteration add. Blocks that wait for each other in a cycle show here."""
    costs = _Costs(*(_last_knot(column) for column in vars(costs).values()))
    clocks = _Clocks(*(_last_knot(column) for column in vars(first).values()))
    ends = [clocks.block_free.max(initial=0)]
    for _ in range(2):
        _walk(layout, costs, clocks)
        ends.append(clocks.block_free.max(initial=0))
    return np.diff(ends).astype(float)


def _last_knot(times: Floats) -> Floats:
    return times[..., -1:].copy()


def _busiest_link(
    cluster: Cluster, layout: Layout, rates: Rates, took: Durations, flow_transfers: Floats, clocks: _Clocks
) -> tuple[_Busy, Floats]:
    """Also how much later than in the walk it ends, because sends of different stages queue on it."""
    work, routes = layout.work, layout.work.routes
    if not len(routes.links):
        return _Busy("", np.zeros(len(_KNOTS))), np.zeros(len(_KNOTS))
    chunk_us = np.outer(routes.us_per_byte(cluster) / rates.efficiency, _KNOTS * work.payload_bytes)
    message_us = routes.us_per_message(cluster)
    busy_us = (work.flow_chunks @ routes.load)[:, None] * chunk_us
    busy_us += routes.messages.T @ flow_transfers * message_us[:, None]
    busiest, queued_us = busy_us.argmax(axis=0), np.zeros(len(_KNOTS))
    for link in np.unique(busiest):
        only = np.arange(len(routes.links)) == link
        load, messages = routes.load @ only, routes.messages @ only
        sends = np.flatnonzero((load > 0)[layout.send_flow])
        for knot in np.flatnonzero(busiest == link):
            queue = sends[np.argsort(-clocks.departed[sends, knot], kind="stable")]
            flow, shape = layout.send_flow[queue], layout.send_shape[queue]
            own_us = load[flow] * work.shapes.count[shape] * chunk_us[link, knot]
            own_us += messages[flow] * took.transfers[shape, knot] * message_us[link]
            end_us = np.max(clocks.departed[queue, knot] + np.cumsum(own_us))
            queued_us[knot] = max(end_us - clocks.sent[queue, knot].max(), 0)
    return _Busy(f"link {cluster.link_name(int(routes.links[busiest[-1]]))}", busy_us.max(axis=0)), queued_us


def _memory(layout: Layout, rates: Rates) -> _Busy:
    work, program = layout.work, layout.work.program
    of_block = np.bincount(layout.block, work.shapes.memory_passes[layout.shape], len(program.blocks))
    passes = np.bincount(program.blocks.rank, of_block, program.ranks)
    full_us = passes.max() * work.payload_bytes * rates.memory_us_per_byte
    return _Busy(f"memory of rank {passes.argmax()}", full_us * _KNOTS)


def _busiest_block(layout: Layout, took: Durations) -> _Busy:
    blocks = layout.work.program.blocks
    if not len(layout.block):
        return _Busy("", np.zeros(1))
    busy_us = np.bincount(layout.block, took.whole_us[:, -1][layout.shape])
    block = busy_us.argmax()
    return _Busy(f"thread block {blocks.id[block]} of rank {blocks.rank[block]}", busy_us[block, None])


def _window(layout: Layout, rates: Rates, flow_transfers: Floats) -> tuple[_Busy, Term]:
    """A connection holds only so much, and gets its space back after a round trip."""
    work, routes = layout.work, layout.work.routes
    if not len(routes.links):
        return _Busy("", np.zeros(1)), Term.line("", 0.0, 0.0)
    full_windows = work.flow_chunks * work.payload_bytes / rates.efficiency / routes.window_bytes
    windows = np.maximum(flow_transfers / FIFO_DEPTH[rates.protocol], np.outer(full_windows, _KNOTS))
    round_trip_us = routes.round_trip_us(rates.hop_us)
    flow = (windows[:, -1] * round_trip_us).argmax()
    block, blocks = np.flatnonzero(work.flow == flow)[0], work.program.blocks
    name = f"bytes in flight from rank {blocks.rank[block]} to rank {blocks.send[block]}"

    iterations = np.append(_KNOTS, 2 ** np.arange(1, 7))
    rounds = np.append(windows[flow], windows[flow, -1] * iterations[len(_KNOTS) :])
    time_us = (np.maximum(rounds, 1) - 0.5) * round_trip_us[flow]
    busy_us = windows[flow] * round_trip_us[flow]
    full_bytes = work.payload_bytes * work.program.buffer_length
    return _Busy(name, busy_us), Term(name, iterations * full_bytes, time_us, busy_us[-1] / full_bytes)
