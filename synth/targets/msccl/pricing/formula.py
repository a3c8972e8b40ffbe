"""The analytical price of an MSCCL program.

- The launch costs `launch.graph_us`, plus `launch.stream_us` from a stream, plus `launch.block_us` for each
  block.
- A block runs one step at a time. Each transfer costs `block.step_us`, plus `simple.step_us` or
  `ll128.step_us`. Its bytes go at `block.send_gbs` if it sends, else at `block.copy_gbs`, times the
  protocol's `block_share`. Each further operand or result adds `block.operand_cost` of that.
- A wait ends `block.wait_us` after the awaited step.
- A hop costs `<kind>.hop_us` and the latencies of its links; under Simple over the network,
  `network.flush_us` too. The receiver starts on the first slice: half a transfer under Simple; an eighth of
  an iteration under LL and LL128, but a whole transfer over the network.
- A link carries the bytes over the protocol's `efficiency`, at the data sheet's rate times
  `<kind>.efficiency`. Each transfer also holds the sender's port for `<kind>.message_us`.
- Sends with equally many sends before them share their links and end together. On the busiest link, the
  others queue as well.
- A connection holds 2 transfers under Simple, or else 8, and gets the room back one hop after the receiver is
  done. Within a node the block stores across the link; the network drains the connection behind the block.
- All reads and writes of one GPU share `memory.gbs` times `memory.efficiency`.

One pass over the steps times the first iteration at five chunk lengths, and two more find the cycles. The
bottleneck is the resource that is busy for 85% of the period, or `launch` or `latency` where half the time
does not depend on size.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Floats
from synth.costmodel.curve import Curve, Term, assumed_among, launch_us
from synth.costmodel.rates import Rates, kernel_constants, link_constants, protocol_rates
from synth.protocols import FIFO_DEPTH
from synth.targets.msccl.pricing.layout import Layout, lay_out
from synth.targets.msccl.pricing.walk import Clocks, first_iteration, further_iterations, step_costs
from synth.targets.msccl.pricing.work import Durations, durations
from synth.targets.msccl.program import Program
from synth.topology.model import Cluster

_KNOTS = np.array([0, 1 / 64, 1 / 16, 1 / 4, 1])
"""The lengths of a chunk at which one iteration is timed, as shares of a full iteration."""

_NAMED_FROM = 0.85
"""A resource is called the bottleneck if it is busy for this share of an iteration."""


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
    costs = step_costs(cluster, layout, rates, took, chunk_bytes)
    cells = layout.send_flow, layout.send_shape
    sent = csr_array((np.ones(len(cells[0])), cells), (len(work.flow_chunks), len(took.transfers)))
    flow_transfers = sent @ took.transfers

    clocks = first_iteration(layout, costs)
    link, queued_us = _busiest_link(cluster, layout, rates, took, flow_transfers, clocks)
    memory, (window, window_term) = _memory(layout, rates), _window(layout, rates, flow_transfers)
    first_us = clocks.block_free.max(axis=0, initial=0) + queued_us
    first_us = np.maximum.accumulate(np.maximum(first_us, memory.time_us))
    second_us, third_us = further_iterations(layout, costs, clocks)

    resources = [link, memory, window, _busiest_block(layout, took)]
    period_us = max(third_us, *(float(busy.time_us[-1]) for busy in resources))
    named = (busy.name for busy in resources if busy.time_us[-1] >= _NAMED_FROM * period_us)
    full_bytes = work.payload_bytes * program.buffer_length
    knots, chain_us = _with_corners(first_us, first_us[-1] + max(second_us, period_us), link.time_us)
    name = next(named, "steps that wait for each other")
    chain = Term(name, knots * full_bytes, chain_us, period_us / full_bytes)
    names = link_constants(np.unique(work.routes.paths.kind).tolist(), work.routes.queue_pairs)
    names += ["block.wait_us"] * bool(np.any(layout.releaser >= 0))
    assumed = assumed_among(cluster, names + kernel_constants(program.protocol, launch))
    return Curve(program_launch_us(cluster, program, launch), (chain, window_term), assumed)


def program_launch_us(cluster: Cluster, program: Program, launch: str) -> float:
    blocks = int(np.diff(program.first_block).max(initial=0))
    return launch_us(cluster, launch) + blocks * cluster.constant("launch.block_us")


def _with_corners(first_us: Floats, two_iterations_us: float, link_us: Floats) -> tuple[Floats, Floats]:
    """Knots and times, with one more between each two.

    Where one limit takes over from another, the time has a corner that a straight line would cut. So each
    new knot lies on the higher of the two neighbouring lines, continued.
    """
    knots, times_us = np.append(_KNOTS, 2), np.append(first_us, two_iterations_us)
    slopes, middles = np.diff(times_us) / np.diff(knots), _KNOTS[2:] / 2
    from_left_us = times_us[1:-2] + slopes[:-2] * (middles - knots[1:-2])
    from_right_us = times_us[2:-1] + slopes[2:] * (middles - knots[2:-1])
    corners_us = np.max([from_left_us, from_right_us, np.interp(middles, _KNOTS, link_us)], axis=0)
    corners_us = np.minimum(corners_us, np.interp(middles, knots, times_us))
    places = np.arange(2, len(_KNOTS))
    return np.insert(knots, places, middles), np.insert(times_us, places, corners_us)


def _busiest_link(
    cluster: Cluster, layout: Layout, rates: Rates, took: Durations, flow_transfers: Floats, clocks: Clocks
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
    busy_us = np.bincount(layout.block, took.whole_us[:, -1][layout.shape]).astype(float)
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
