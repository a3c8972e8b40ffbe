"""A rough time for each of thousands of lowerings at once.

It decides only what is tried first: every time that is reported comes from the cost model. Its few bare
factors were chosen so that it ranks lowerings as that model does.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Floats
from synth.costmodel.rates import Rates
from synth.protocols import FIFO_DEPTH
from synth.targets.msccl.search.outline import Outline
from synth.targets.msccl.search.shapes import Shapes
from synth.topology.model import LinkKind


@dataclass(frozen=True, eq=False)
class _Links:
    """What the busiest link of each kind needs in one iteration."""

    wave_us: Floats  # for one message on every lane
    step_us: Floats
    total_us: Floats


@dataclass(frozen=True, eq=False)
class _Message:
    crossing_us: Floats  # until it is of use
    round_us: Floats  # that it occupies its lane
    local_us: Floats  # of its copy, or of the pass over its sum


def rough_us(rows: Outline, shapes: Shapes, rates: Rates, slice_bytes: Floats) -> Floats:
    """Of each candidate, without the launch."""
    grid, cuts, lanes = shapes.grid, shapes.cuts, shapes.lanes
    chunk_bytes = np.minimum(slice_bytes, rates.payload_bytes)
    iterations = slice_bytes / chunk_bytes
    transfers = np.ceil(cuts.count / np.floor(rates.payload_bytes / chunk_bytes))

    wire_bytes = chunk_bytes * grid.slices / rates.efficiency
    ports_us = rows.port_us * cuts.items * transfers
    step_us = rows.wire_us * wire_bytes + ports_us
    waves = np.maximum(cuts.items / lanes.width, 1)
    competing = np.minimum(lanes.groups, waves * iterations)
    total_us = rows.total_wire_us * wire_bytes + (rows.repeats * ports_us).sum(axis=0)
    links = _Links(step_us / waves * competing, step_us, total_us)

    message = _message(rows, shapes, rates, cuts.count * chunk_bytes, transfers, links.wave_us)
    first_us, period_us = _iteration_us(rows, shapes, message, links)
    held_up = (grid.lag + grid.paced == 0) & (rows.peers.max() > 2)  # a relay stalls those that fan out
    idle = (grid.stages > 1) & (iterations < 8)  # a stage's blocks have no work at the start or the end
    time_us: Floats = (first_us + (iterations - 1) * period_us) * (1 + 0.1 * held_up + 0.05 * idle)
    return time_us


def _message(
    rows: Outline, shapes: Shapes, rates: Rates, size_bytes: Floats, transfers: Floats, wave_us: Floats
) -> _Message:
    cuts, lanes, helpers = shapes.cuts, shapes.lanes, shapes.grid.helpers
    far, operand = rows.kind == LinkKind.NETWORK, np.float32(rates.operand_cost)
    slivers = (rates.slice_bytes(size_bytes / transfers, network=network) for network in (True, False))
    sliver = np.where(far, *slivers) / size_bytes
    adds, copies = (rows.operands > 0) & ~cuts.lands, cuts.copies > 0
    hop_us = rates.hop_us[rows.kind].astype(np.float32) + rows.latency_us
    fixed_us = transfers * rates.transfer_us
    copy_us = size_bytes * rates.copy_us_per_byte
    store_us = size_bytes * rates.send_us_per_byte * (1 + operand * lanes.fused)

    # Within a node a block stores straight across the link. The network drains a buffer behind it.
    send_us = np.maximum(fixed_us + store_us, ~far * (rates.transfer_us + wave_us))
    sent_us = np.maximum(send_us, rates.transfer_us + wave_us) + far * sliver * np.minimum(wave_us, store_us)
    receive_us = (fixed_us + copy_us * (1 + operand * adds)) * ~lanes.fused
    local_us = copies * (rates.local_us + copy_us * (1 + operand * rows.operands) / shapes.grid.parts)
    local_us /= np.where(cuts.lands, 1, np.maximum(cuts.copies * helpers, 1))
    hosted_us = (1 - helpers) * local_us * np.ceil(shapes.grid.parts / np.maximum(rows.operands, 1))
    busy_us = receive_us + lanes.shared * send_us

    arrived_us = np.maximum(sent_us + rates.transfer_us + sliver * copy_us, busy_us) + rates.wait_us
    arrived_us = np.where(lanes.fused, rates.transfer_us + sliver * sent_us, arrived_us) + hop_us
    acknowledged_us = 0.7 * (arrived_us + transfers * hop_us) / FIFO_DEPTH[rates.protocol]
    arrived_us += 1.3 * (adds * (rows.operands - 1)) * (receive_us + rates.wait_us)
    stalled_us = arrived_us * (lanes.shared & ~lanes.fused) / (1 + np.float32(0.5) * lanes.patient)
    round_us = np.maximum(np.maximum(busy_us + hosted_us, stalled_us), np.maximum(send_us, acknowledged_us))
    crossing_us = (
        arrived_us + local_us + hosted_us * (lanes.width < cuts.items) + copies * np.float32(rates.wait_us)
    )
    present = rows.peers > 0
    return _Message(crossing_us * present, round_us * present, local_us * present)


def _iteration_us(rows: Outline, shapes: Shapes, message: _Message, links: _Links) -> tuple[Floats, Floats]:
    """The first iteration and each further one.

    The first is one message's way through all steps, and then what the busiest lane or link has left to do.
    """
    grid, cuts, lanes = shapes.grid, shapes.cuts, shapes.lanes
    longest_us = message.crossing_us.max(axis=1, keepdims=True)
    chain_us = (rows.repeats * longest_us).sum(axis=(0, 1))
    lane_us = lanes.rounds * message.round_us
    helper_us = lanes.helper_rounds * message.local_us
    period_us = np.maximum(np.maximum(lane_us, helper_us).max(axis=(0, 1)), links.total_us.max(axis=0))

    # A lane that serves several steps of one chain must wait for its own messages to come round.
    coupled = (lanes.groups < rows.visits) & (rows.laps > 1) & (rows.peers > 0)
    waves = np.clip(cuts.items / lanes.width, 1, grid.slices)
    lap_us = (chain_us - longest_us.min(axis=(0, 1))) / np.maximum(rows.repeats.sum() - 1, 1)
    lag = grid.lag * (np.float32(1) + (cuts.copies > 0).any(axis=(0, 1)))
    wave_us = np.where(lag > 0, 1.5 * lap_us / np.maximum(lag, 1), chain_us / lanes.groups)
    waiting_us = (coupled & (grid.paced == 0)) * (waves - 1) * wave_us
    in_chain = np.where(coupled, np.minimum(rows.visits / lanes.groups, rows.laps), np.float32(1))
    lane_rest_us = np.maximum(
        lane_us - np.minimum(message.round_us, message.crossing_us) * in_chain, helper_us - message.local_us
    )
    rest_us = np.maximum(lane_rest_us, waiting_us).max(axis=(0, 1))

    # Steps act partly as barriers, and each lasts as long as its own busiest link.
    uneven_us = (rows.repeats * links.step_us).sum(axis=0) - links.total_us
    barriers = np.where(grid.paced > 0, 0.2, 1 / waves.max(axis=0))
    done_us = (
        rows.repeats * np.minimum(links.wave_us, longest_us) * (message.crossing_us == longest_us)
    ).sum(axis=0)
    rest_us = np.maximum(rest_us, (links.total_us + uneven_us * barriers - done_us).max(axis=0))
    copying_steps = (rows.repeats * (cuts.copies > 0).any(axis=1, keepdims=True)).sum(axis=0)
    # Such a lane drains between iterations, and so does a helper that serves several steps.
    coupled |= copying_steps > grid.stages
    drained_us = (coupled * (chain_us / lanes.groups + rest_us)).max(axis=(0, 1))
    return np.maximum(chain_us + rest_us, period_us), np.maximum(period_us, drained_us)
