"""Ranks thousands of lowerings by a rough formula, so that only the promising ones are made and priced.

The formula decides only what is tried first. Every time that is reported comes from the cost model.
Arrays are [step, kind of link, candidate], or broadcast to that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from synth.arrays import Bools, Floats, Ints
from synth.collective import Collective
from synth.costmodel.rates import Rates, protocol_rates
from synth.planner.msccl_outline import Outline
from synth.targets.call import Protocol
from synth.targets.msccl.limits import FIFO_DEPTH
from synth.targets.msccl.lowering import Parameters, Room, Sharing
from synth.targets.msccl.lowering.lanes import LOCAL_LOAD
from synth.topology.model import Cluster, LinkKind
from synth.units import ELEMENT_BYTES

_MOST_SLICES = 256
_LEAST_SLICE_BYTES = 256
_VECTOR_BYTES = 16  # the kernels' widest access; chunks that it does not divide take a slower path
_PER_STEP = 4e-6  # what a step adds to a guess, as a share: of two equal plans, the smaller is better
_SHARINGS = list(Sharing)
_RELAYS, _ALL = _SHARINGS.index(Sharing.RELAYS), _SHARINGS.index(Sharing.ALL)


@dataclass(frozen=True, eq=False)
class Guess:
    parameters: Parameters
    time_us: float
    steps: float  # per rank


@dataclass(frozen=True, eq=False)
class _Grid:
    """One column for each of `Parameters` but the protocol and the helpers."""

    slices: Floats
    blocks: Floats
    stages: Floats
    lag: Floats
    count: Floats
    sharing: Floats
    buffered: Floats
    packed: Floats

    def __getitem__(self, rows: Ints | Bools) -> _Grid:
        return _Grid(*(getattr(self, field.name)[rows] for field in fields(self)))

    def parameters(self, row: int, protocol: Protocol, helpers: bool) -> Parameters:
        slices, blocks, stages, lag, count, sharing, buffered, packed = (
            int(getattr(self, field.name)[row]) for field in fields(self)
        )
        choices = _SHARINGS[sharing], buffered > 0, packed > 0, helpers
        return Parameters(protocol, slices, blocks, stages, lag, count, *choices)


@dataclass(frozen=True, eq=False)
class _Messages:
    """How a candidate cuts each transfer."""

    count: Floats
    items: Floats  # messages, over all slices
    lands: Bools  # their operands are summed from scratch
    copies: Floats  # local steps for each

    @staticmethod
    def of(rows: Outline, grid: _Grid, room: Room) -> _Messages:
        runs = np.where(grid.slices > 1, rows.sliced_runs, rows.runs)
        packs = (grid.packed > 0) & (rows.kind == LinkKind.NETWORK)
        whole = np.where(packs, np.float32(1), runs)
        messages = whole * np.ceil(rows.chunks / whole / grid.count)
        lands = (rows.operands > 0) & (packs | (not room.limits.fuses) | (grid.buffered * rows.operands > 1))
        copies = lands + (packs & (runs > 1)) * runs / messages
        return _Messages(rows.chunks / messages, messages * grid.slices, lands, copies)


@dataclass(frozen=True, eq=False)
class _Lanes:
    """How a candidate spreads the messages over blocks."""

    groups: Floats  # stages of a connection
    width: Floats
    rounds: Floats  # messages on one lane, of all the steps that it serves
    shared: Bools
    fused: Bools
    helpers: Bools  # these and the rest are per candidate
    blocks: Floats
    steps: Floats
    fits: Bools


def guesses(
    cluster: Cluster,
    collective: Collective,
    rows: Outline,
    room: Room,
    protocols: Sequence[Protocol],
    most: int,
) -> list[Guess]:
    """At `most` so many for each protocol, the quickest first. Those that seem not to fit are left out."""
    grid, found = _grid(collective, rows, room), []
    messages = _Messages.of(rows, grid, room)
    chunk_bytes = room.call.size_bytes / collective.buffer_chunks / grid.slices
    for protocol in protocols:
        lanes = _lanes(collective, rows, grid, messages, room, protocol)
        payload_bytes = room.limits.payload_bytes[protocol]
        time_us = _time_us(
            rows, grid, messages, lanes, protocol_rates(cluster, protocol), chunk_bytes, payload_bytes
        )
        time_us += cluster.constant("launch.graph_us") + cluster.constant("launch.block_us") * lanes.blocks
        time_us *= 1 + _PER_STEP * lanes.steps
        fitting = np.flatnonzero(lanes.fits)
        for row in fitting[np.unique(time_us[fitting], return_index=True)[1][:most]]:
            parameters = grid.parameters(row, protocol, bool(lanes.helpers[row]))
            found.append(Guess(parameters, float(time_us[row]), float(lanes.steps[row])))
    return sorted(found, key=lambda guess: guess.time_us)


def _grid(collective: Collective, rows: Outline, room: Room) -> _Grid:
    """All combinations, without the choices that cannot matter to this schedule or have too many steps."""
    limits, visits = room.limits, int(np.ceil(rows.visits.max()))
    scattered = ((rows.kind == LinkKind.NETWORK) & (rows.sliced_runs > 1)).any()
    longest = (rows.chunks if scattered else rows.chunks / rows.runs).max()
    axes = (
        _slice_counts(room.call.size_bytes // collective.buffer_chunks, ELEMENT_BYTES[room.call.dtype]),
        [max(1, room.blocks * eighths // 8) for eighths in (8, 5, 3, 2)],
        sorted({1, min(visits, 2), min(visits, 8), -(-visits // (limits.steps - 4))}),
        [1, 3, 0],
        [limits.count, *(count for count in (16, 8, 4, 2, 1) if count < longest)],
        range(len(_SHARINGS)),
        range(1 + bool(limits.fuses and (rows.operands > 1).any())),
        range(1 + bool(scattered)),
    )
    grid = _Grid(*(axis.ravel().astype(np.float32) for axis in np.meshgrid(*axes, indexing="ij")))
    relays = grid.sharing == _RELAYS
    kept = np.where(relays, (grid.lag == 0) & _relays(rows).any(), grid.lag > 0)
    kept &= (grid.lag < 2) | (grid.stages < visits) & (grid.slices > 2)
    kept &= grid.slices * collective.buffer_chunks <= limits.offset + 1
    messages = (rows.repeats * rows.peers * rows.chunks).sum() / np.minimum(grid.count, rows.chunks.max())
    return grid[kept & (grid.slices * messages * (2 - relays) < limits.elements)]


def _relays(rows: Outline) -> Bools:
    """Where connections look like those of a ring."""
    relays: Bools = (rows.laps > 1) & (rows.visits > 1.5) & (rows.peers < 3) & (rows.peers > 0)
    return relays


def _slice_counts(chunk_bytes: int, element_bytes: int) -> list[int]:
    """One divisor in each octave: a power of two if possible, since the plan then serves the most sizes."""
    most = max(1, min(_MOST_SLICES, chunk_bytes // _LEAST_SLICE_BYTES))
    counts = [count for count in range(1, most + 1) if chunk_bytes % (count * element_bytes) == 0]
    aligned = [count for count in counts if chunk_bytes % (count * _VECTOR_BYTES) == 0]
    if aligned and aligned[-1] >= min(16, chunk_bytes >> 12):
        counts = aligned
    return sorted({count.bit_length(): count for count in reversed(counts)}.values())


def _lanes(
    collective: Collective, rows: Outline, grid: _Grid, messages: _Messages, room: Room, protocol: Protocol
) -> _Lanes:
    def total(each: Floats) -> Floats:
        summed: Floats = (rows.repeats * rows.peers * each).sum(axis=(0, 1))
        return summed

    limits, call, depth = room.limits, room.call, FIFO_DEPTH[protocol]
    payloads = call.max_bytes / collective.buffer_chunks / limits.payload_bytes[protocol] / grid.slices
    transfers = np.ceil(messages.count / np.maximum(np.floor(1 / payloads), 1))
    relays = _relays(rows) & (grid.sharing == _RELAYS)
    shared = ((grid.sharing == _ALL) | relays) & (transfers <= depth)
    fused = relays & (2 * transfers <= depth) & ~messages.lands & limits.fuses
    steps = total(messages.items * (2 + messages.copies + messages.lands * (rows.operands > 1) - fused))

    groups = np.minimum(grid.stages, rows.visits)
    load = np.where(
        groups < rows.visits, np.maximum(rows.connection_chunks / groups, rows.chunks), rows.chunks
    )
    items, stages = messages.items * load / rows.chunks, groups / rows.visits
    least = np.ceil(items * (np.float32(1) + (shared & ~fused)) / limits.steps - 1e-3)
    ends = np.float32(2) - shared
    needed = total(stages * ends * least)
    helpers = (needed < room.blocks - 1) & ~(relays | (rows.peers == 0)).all(axis=(0, 1))
    helpers |= not call.in_place and not collective.kind.reduces and bool((needed < room.blocks).all())
    ends += np.float32(LOCAL_LOAD) * (helpers & (messages.copies > 0))
    own_copy = LOCAL_LOAD * collective.split * (not call.in_place and not collective.kind.reduces)
    width = np.floor(load * grid.blocks / (total(stages * ends * load) + own_copy))
    width = np.maximum(least, np.minimum(width, np.minimum(messages.items, room.channels // groups)))
    turns = np.ceil(messages.items / width - 1e-3)
    width = np.maximum(least, np.ceil(messages.items / turns - 1e-3))
    blocks = np.minimum(total(stages * ends * width), room.blocks)
    fits = (needed <= room.blocks) & (steps + 1.1 * blocks < limits.elements - collective.ranks - 8)
    fits &= (least * groups <= room.channels).all(axis=(0, 1)) & (payloads <= limits.iterations)
    rounds = np.where(width > messages.items, np.ceil(items / width), turns * load / rows.chunks)
    return _Lanes(groups, width, rounds, shared, fused, helpers, blocks, steps, fits)


def _time_us(
    rows: Outline,
    grid: _Grid,
    messages: _Messages,
    lanes: _Lanes,
    rates: Rates,
    whole_bytes: Floats,
    payload_bytes: int,
) -> Floats:
    """The first message's way through all steps, and then what the busiest lane or link still has to do."""
    chunk_bytes = np.minimum(whole_bytes, payload_bytes)
    transfers = np.ceil(messages.count / np.floor(payload_bytes / chunk_bytes))
    ports_us = rows.port_us * messages.items * transfers
    wire_bytes = chunk_bytes * grid.slices / rates.efficiency
    wave_us = (rows.wire_us * wire_bytes + ports_us) * np.minimum(lanes.width / messages.items, 1)
    crossing_us, round_us = _message_us(rows, messages, lanes, rates, chunk_bytes, transfers, wave_us)

    slowest = crossing_us == crossing_us.max(axis=1, keepdims=True)
    chain_us = (rows.repeats * crossing_us * slowest).sum(axis=(0, 1))
    lane_us = lanes.rounds * round_us
    link_us = rows.total_wire_us * wire_bytes + (rows.repeats * ports_us).sum(axis=0)
    coupled = (lanes.groups < rows.visits) & (rows.laps > 1) & (rows.peers > 0)
    chained_rounds = np.where(coupled, np.minimum(rows.visits / lanes.groups, rows.laps), np.float32(1))
    # A lane that serves several steps of a chain must wait for its own messages to come round.
    turns = coupled * np.maximum(np.minimum(messages.items / lanes.width, grid.slices) - 1, 0)
    waiting_us = turns * chain_us / np.where(grid.lag > 0, grid.lag * rows.repeats.sum(), lanes.groups)
    rest_us = np.maximum(lane_us - round_us * chained_rounds, waiting_us).max(axis=(0, 1))
    rest_us = np.maximum(rest_us, (link_us - (rows.repeats * wave_us * slowest).sum(axis=0)).max(axis=0))
    period_us = np.maximum(lane_us.max(axis=(0, 1)), link_us.max(axis=0))
    first_us = np.maximum(chain_us + rest_us, period_us)
    period_us = np.maximum(period_us, (coupled * (chain_us / lanes.groups + rest_us)).max(axis=(0, 1)))
    time_us: Floats = first_us + (whole_bytes / chunk_bytes - 1) * period_us
    return time_us


def _message_us(
    rows: Outline,
    messages: _Messages,
    lanes: _Lanes,
    rates: Rates,
    chunk_bytes: Floats,
    transfers: Floats,
    wave_us: Floats,
) -> tuple[Floats, Floats]:
    """How long one message takes to be of use, and how long it occupies its lane.

    `wave_us` is the link's time for one message on every lane.
    """
    size_bytes, far = messages.count * chunk_bytes, rows.kind == LinkKind.NETWORK
    operand = np.float32(rates.operand_cost)
    sliver = np.where(
        far, *(rates.slice_bytes(size_bytes / transfers, network=each) for each in (True, False))
    )
    sliver /= size_bytes
    fixed_us, copy_us = transfers * rates.transfer_us, size_bytes * rates.copy_us_per_byte
    adds = (rows.operands > 0) & ~messages.lands
    store_us = size_bytes * rates.send_us_per_byte * (1 + operand * lanes.fused)
    send_us = np.maximum(fixed_us + store_us, ~far * (rates.transfer_us + wave_us))
    sent_us = np.maximum(
        send_us + far * sliver * wave_us, rates.transfer_us + far * sliver * store_us + wave_us
    )
    receive_us = (fixed_us + copy_us * (1 + operand * adds)) * ~lanes.fused
    hop_us = rates.hop_us[rows.kind].astype(np.float32) + rows.latency_us
    local_us = (messages.copies > 0) * (rates.local_us + copy_us * (1 + operand * rows.operands))
    queue_us = adds * (rows.operands - 1) * (receive_us + rates.wait_us)

    arrived_us = np.maximum(sent_us + rates.transfer_us + sliver * copy_us, receive_us)
    arrived_us = np.where(
        lanes.shared, np.maximum(arrived_us, send_us + receive_us), arrived_us + rates.wait_us
    )
    arrived_us = np.where(lanes.fused, rates.transfer_us + sliver * sent_us, arrived_us) + hop_us + queue_us
    crossing_us = arrived_us + local_us + (lanes.helpers & (messages.copies > 0)) * np.float32(rates.wait_us)
    hosted_us = ~lanes.helpers * local_us / np.maximum(rows.operands, 1)
    round_us = np.where(lanes.shared & ~lanes.fused, arrived_us, receive_us) + hosted_us
    return crossing_us * (rows.peers > 0), np.maximum(round_us, send_us) * (rows.peers > 0)
