"""Ranks thousands of lowerings by a rough formula, so that only the promising ones are made and priced.

The formula decides only what is tried first. Every time that is reported comes from the cost model.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import Floats
from synth.collective import Collective
from synth.costmodel.curve import launch_us
from synth.costmodel.rates import Rates, protocol_rates
from synth.planner.msccl_outline import Outline
from synth.planner.msccl_shapes import Grid, Messages, Spread, grid_for, spread
from synth.targets.call import Protocol
from synth.targets.msccl.lowering import Parameters, Room
from synth.topology.model import Cluster, LinkKind

_GUESSES = 96  # for each protocol
_HOPELESS = 2.0  # no guess this much slower than the best is kept
_USUAL_ERROR = 1.05  # price over guess, where the formula holds
_LIKENESS = 0.5  # of an error, the part that is left after one more parameter has changed
_TEDIUM = 1.02  # counts against a guess near a priced one, so that others get their turn
_WORTH = 1.03  # a guess is tried unless it looks this much slower than the best price
_PER_STEP = 4e-6  # what a step adds to a guess, as a share: of two equal plans, the smaller is better


@dataclass(frozen=True, eq=False)
class Guess:
    parameters: Parameters
    time_us: float
    steps: float  # per rank

    def differences(self, other: Guess) -> float:
        """How many parameters differ. Those that only scale the plan count half."""
        theirs = vars(other.parameters)
        changed = [name for name, value in vars(self.parameters).items() if value != theirs[name]]
        return max(1, sum(0.5 if name in ("slices", "blocks", "lag") else 1 for name in changed))

    def demands_as_much(self, misfit: Guess) -> bool:
        """Whether it should break the same limit."""
        mine, theirs = self.parameters, misfit.parameters
        scaled = replace(
            mine, protocol=theirs.protocol, slices=theirs.slices, blocks=theirs.blocks, lag=theirs.lag
        )
        return (
            replace(scaled, count=theirs.count, paced=theirs.paced) == theirs and self.steps >= misfit.steps
        )


def guesses(
    cluster: Cluster, collective: Collective, rows: Outline, room: Room, protocols: Sequence[Protocol]
) -> list[Guess]:
    """The quickest few of each protocol. Those that seem not to fit are left out."""
    grid, found = grid_for(collective, rows, room), []
    messages = Messages.of(rows, grid, room)
    whole_bytes = room.call.size_bytes / collective.buffer_chunks / grid.slices
    for protocol in protocols:
        lanes = spread(collective, rows, grid, messages, room, protocol)
        payload_bytes = room.limits.payload_bytes[protocol]
        chunk_bytes = np.minimum(whole_bytes, payload_bytes)
        transfers = np.ceil(messages.count / np.floor(payload_bytes / chunk_bytes))
        times = _times(rows, grid, messages, lanes, protocol_rates(cluster, protocol), chunk_bytes, transfers)
        first_us, period_us = _iteration_us(rows, grid, messages, lanes, times)
        time_us = first_us + (whole_bytes / chunk_bytes - 1) * period_us
        time_us += launch_us(cluster, "stream") + cluster.constant("launch.block_us") * lanes.blocks
        time_us *= 1 + _PER_STEP * lanes.steps
        fitting = np.flatnonzero(lanes.fits)
        for row in fitting[np.unique(time_us[fitting], return_index=True)[1][:_GUESSES]]:
            found.append(Guess(grid.parameters(row, protocol), float(time_us[row]), float(lanes.steps[row])))
    found.sort(key=lambda guess: guess.time_us)
    return [guess for guess in found if guess.time_us < _HOPELESS * found[0].time_us]


def most_promising(waiting: Sequence[Guess], priced: Mapping[Guess, float]) -> Guess | None:
    """The guess to try next, or None if none should beat those that are priced.

    The formula errs alike on like parameters, so each price corrects the guesses near it.
    """
    if not waiting or not priced:
        return waiting[0] if waiting else None
    errors = np.array([time_us / guess.time_us for guess, time_us in priced.items()])
    least = min(errors.min(), _USUAL_ERROR)
    differences = np.array([[guess.differences(other) for other in priced] for guess in waiting])
    likeness = _LIKENESS ** (differences - 1)
    hoped_us = np.array([guess.time_us for guess in waiting]) * (
        least + (likeness * (errors * _TEDIUM - least)).max(axis=1)
    )
    best = int(hoped_us.argmin())
    return waiting[best] if hoped_us[best] < _WORTH * min(priced.values()) else None


@dataclass(frozen=True, eq=False)
class _Times:
    """Of one iteration."""

    crossing_us: Floats  # until a message is of use
    round_us: Floats  # that it occupies its lane
    local_us: Floats  # of its copy, or of the pass over its sum
    wave_us: Floats  # of the busiest link, for one message on every lane
    step_us: Floats  # of the busiest link, for the whole step
    link_us: Floats  # of the busiest link of each kind, for all steps


def _times(
    rows: Outline,
    grid: Grid,
    messages: Messages,
    lanes: Spread,
    rates: Rates,
    chunk_bytes: Floats,
    transfers: Floats,
) -> _Times:
    ports_us, wire_bytes = (
        rows.port_us * messages.items * transfers,
        chunk_bytes * grid.slices / rates.efficiency,
    )
    step_us = rows.wire_us * wire_bytes + ports_us
    wave_us = step_us * np.minimum(lanes.width / messages.items, 1)
    size_bytes, far = messages.count * chunk_bytes, rows.kind == LinkKind.NETWORK
    slivers = (rates.slice_bytes(size_bytes / transfers, network=network) for network in (True, False))
    sliver, operand = np.where(far, *slivers) / size_bytes, np.float32(rates.operand_cost)
    fixed_us, copy_us = transfers * rates.transfer_us, size_bytes * rates.copy_us_per_byte
    adds, copies = (rows.operands > 0) & ~messages.lands, messages.copies > 0
    store_us = size_bytes * rates.send_us_per_byte * (1 + operand * lanes.fused)
    send_us = np.maximum(fixed_us + store_us, ~far * (rates.transfer_us + wave_us))
    sent_us = np.maximum(
        send_us + far * sliver * wave_us, rates.transfer_us + far * sliver * store_us + wave_us
    )
    receive_us = (fixed_us + copy_us * (1 + operand * adds)) * ~lanes.fused
    local_us = np.where(messages.lands, 1 + operand * rows.operands, 1 / np.maximum(messages.copies, 1))
    local_us = copies * (rates.local_us + copy_us * local_us)

    arrived_us = np.maximum(sent_us + rates.transfer_us + sliver * copy_us, receive_us)
    arrived_us = np.where(lanes.shared, np.maximum(arrived_us, send_us + receive_us), arrived_us)
    arrived_us = np.where(lanes.fused, rates.transfer_us + sliver * sent_us, arrived_us + rates.wait_us)
    arrived_us += rates.hop_us[rows.kind].astype(np.float32) + rows.latency_us
    arrived_us += adds * (rows.operands - 1) * (receive_us + rates.wait_us)
    hosted_us = local_us * np.where(messages.lands, 1 / np.maximum(rows.operands, 1), messages.copies)
    round_us = receive_us + lanes.shared * send_us + (1 - grid.helpers) * hosted_us
    round_us = np.maximum(
        round_us, arrived_us * (lanes.shared & ~lanes.fused) / (np.float32(1) + lanes.patient)
    )
    local_rounds = np.where(messages.lands, 1, np.maximum(messages.copies * (1 - grid.helpers), 1))
    present = rows.peers > 0
    return _Times(
        crossing_us=(arrived_us + local_us * local_rounds + copies * np.float32(rates.wait_us)) * present,
        round_us=np.maximum(round_us, send_us) * present,
        local_us=local_us * present,
        wave_us=wave_us,
        step_us=step_us,
        link_us=rows.total_wire_us * wire_bytes + (rows.repeats * ports_us).sum(axis=0),
    )


def _iteration_us(
    rows: Outline, grid: Grid, messages: Messages, lanes: Spread, times: _Times
) -> tuple[Floats, Floats]:
    """The first iteration and each further one.

    The first is one message's way through all steps, and then what the busiest lane or link has left to do.
    """
    longest_us = times.crossing_us.max(axis=1, keepdims=True)
    chain_us, steps = (rows.repeats * longest_us).sum(axis=(0, 1)), rows.repeats.sum()
    lane_us, helper_us = lanes.rounds * times.round_us, lanes.helper_rounds * times.local_us
    period_us = np.maximum(np.maximum(lane_us, helper_us).max(axis=(0, 1)), times.link_us.max(axis=0))

    # A lane that serves several steps of one chain must wait for its own messages to come round.
    coupled = (lanes.groups < rows.visits) & (rows.laps > 1) & (rows.peers > 0)
    waves = np.clip(messages.items / lanes.width, 1, grid.slices)
    lap_us = (chain_us - longest_us.min(axis=(0, 1))) / np.maximum(steps - 1, 1)
    lag = grid.lag * (1 + (messages.copies > 0).any(axis=(0, 1))).astype(np.float32)
    waiting_us = (waves - 1) * np.where(lag > 0, lap_us / np.maximum(lag, 1), chain_us / lanes.groups)
    # Unless it is paced, its steps also act as barriers, and each lasts as long as its busiest link.
    uneven_us = (rows.repeats * times.step_us).sum(axis=0) - times.link_us
    unpaced = coupled & (grid.paced == 0)
    chained_rounds = np.where(coupled, np.minimum(rows.visits / lanes.groups, rows.laps), np.float32(1))
    lane_rest_us = np.maximum(lane_us - times.round_us * chained_rounds, unpaced * waiting_us)
    lane_rest_us = np.maximum(lane_rest_us, helper_us - times.local_us).max(axis=(0, 1))
    link_rest_us = times.link_us + uneven_us * np.where(grid.paced > 0, 0.2, 1 / np.sqrt(waves).max(axis=0))
    link_rest_us -= (rows.repeats * times.wave_us * (times.crossing_us == longest_us)).sum(axis=0)
    rest_us = np.maximum(lane_rest_us, link_rest_us.max(axis=0))
    drained_us = (coupled * (chain_us / lanes.groups + rest_us)).max(axis=(0, 1))
    return np.maximum(chain_us + rest_us, period_us), np.maximum(period_us, drained_us)
