"""Times one iteration of a program along its longest chains, for several chunk lengths (knots) at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Floats
from synth.costmodel.rates import Rates
from synth.protocols import FIFO_DEPTH
from synth.targets.msccl.pricing.layout import Layout
from synth.targets.msccl.pricing.work import Durations
from synth.targets.msccl.program import NONE
from synth.topology.model import Cluster


@dataclass(frozen=True, eq=False)
class Costs:
    """What a walk adds up. The last axis is the knot, or has length 1."""

    in_block: Floats  # [2, shape]: `whole_us` and `last_in_us` of `Durations`
    on_wire: Floats  # [5, shape]: see `step_costs`
    wire_us: Floats  # [send]: with its crowd
    hop_us: Floats  # [send]
    acknowledge_us: Floats  # [send]
    wait_us: Floats


@dataclass(frozen=True, eq=False)
class Clocks:
    """When things last happened. The last axis is the knot."""

    block_free: Floats
    wire_free: Floats  # of each block's outgoing connection
    departed: Floats  # of each send: its first byte
    sent: Floats  # of each send: its last byte
    received: Floats  # of each send, and then of NONE


def step_costs(cluster: Cluster, layout: Layout, rates: Rates, took: Durations, chunk_bytes: Floats) -> Costs:
    """Within a node a block stores straight across the link. The network drains a buffer behind it."""
    crowds, routes = layout.crowds, layout.work.routes
    bytes_us = crowds.chunks * routes.us_per_byte(cluster)[crowds.link] / rates.efficiency
    messages_us = crowds.messages @ took.transfers * routes.us_per_message(cluster)[crowds.link, None]
    crowd_us = _narrow(bytes_us[:, None] * chunk_bytes + messages_us)
    hop_us = rates.hop_us[routes.paths.kind] + routes.paths.latency_us
    buffered = layout.work.shapes.to_network[:, None]
    on_wire = (
        np.where(buffered, took.first_out_us, rates.transfer_us),  # before the wire starts
        took.first_out_us,
        took.slice_share,  # shares of the wire's time: until the first slice is across,
        took.slice_share * buffered,  # after the block has stored the last,
        FIFO_DEPTH[rates.protocol] / np.maximum(took.transfers, 1) * buffered,  # and the block's lead
    )
    return Costs(
        _narrow([took.whole_us, took.last_in_us]),
        _narrow(on_wire),
        wire_us=np.maximum(
            crowd_us.take(crowds.of_send[0], axis=0), crowd_us.take(crowds.of_send[1], axis=0)
        ),
        hop_us=_narrow(hop_us)[layout.send_flow, None],
        acknowledge_us=_narrow(routes.round_trip_us(rates.hop_us) - hop_us)[layout.send_flow, None],
        wait_us=_narrow([rates.wait_us]),
    )


def first_iteration(layout: Layout, costs: Costs) -> Clocks:
    knots = costs.wire_us.shape[1]
    of_block = np.zeros((2, len(layout.work.flow), knots), np.float32)
    of_send = np.full((3, len(layout.credit) + 1, knots), -np.inf, np.float32)
    clocks = Clocks(*of_block, *of_send)
    _walk(layout, costs, clocks)
    return clocks


def further_iterations(layout: Layout, costs: Costs, first: Clocks) -> Floats:
    """What a second and a third full iteration add. Blocks that wait for each other in a cycle show here."""
    costs = Costs(*(times[..., -1:].copy() for times in vars(costs).values()))
    clocks = Clocks(*(times[..., -1:].copy() for times in vars(first).values()))
    ends = [clocks.block_free.max(initial=0)]
    for _ in range(2):
        _walk(layout, costs, clocks)
        ends.append(clocks.block_free.max(initial=0))
    return np.diff(ends).astype(float)


def _walk(layout: Layout, costs: Costs, clocks: Clocks) -> None:
    """Advance the clocks through one iteration, wave by wave. Each array's last row stands for NONE."""
    knots = clocks.block_free.shape[1]
    released = np.zeros((len(layout.block) + 1, knots), np.float32)
    first_in, last_in = np.full((2, len(layout.credit) + 1, knots), -np.inf, np.float32)
    for steps, sends in layout.waves:
        block, sender, count = layout.block[steps], layout.sender[steps], sends.stop - sends.start
        whole_us, last_in_us = costs.in_block.take(layout.shape[steps], axis=1)
        begin = np.maximum(first_in.take(sender, axis=0), released.take(layout.releaser[steps], axis=0))
        np.maximum(begin, clocks.block_free.take(block, axis=0), out=begin)
        if count:
            room = clocks.received.take(layout.credit[sends], axis=0) + costs.acknowledge_us[sends]
            np.maximum(begin[-count:], room, out=begin[-count:])
        end = np.maximum(begin + whole_us, last_in.take(sender, axis=0) + last_in_us)
        if count:
            lead_us, first_out_us, first, last, ahead = costs.on_wire.take(layout.send_shape[sends], axis=1)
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


def _narrow(values: object) -> Floats:
    """Single precision halves the memory of a plan with millions of steps."""
    return np.asarray(values, np.float32)
