"""Ranks thousands of lowerings by a rough formula, so that only the promising ones are made and priced.

The formula decides only what is tried first. Every time that is reported comes from the cost model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from synth.arrays import Bools, Floats
from synth.collective import Collective
from synth.costmodel.rates import Rates, protocol_rates
from synth.planner.msccl_outline import Outline
from synth.targets.call import Protocol
from synth.targets.msccl.limits import FIFO_DEPTH
from synth.targets.msccl.lowering import Parameters, Room, Sharing
from synth.topology.model import Cluster, LinkKind
from synth.units import ELEMENT_BYTES

_MOST_SLICES = 256
_VECTOR_BYTES = 16  # the kernels' widest access; chunks that it does not divide take a slower path
_PER_STEP = 4e-6  # what a step adds to a guess, as a share: of two equal plans, the smaller is better


@dataclass(frozen=True, eq=False)
class Guess:
    parameters: Parameters
    time_us: float
    steps: float  # per rank


@dataclass(frozen=True, eq=False)
class _Grid:
    """The numeric parameters, as [candidate, 1], to broadcast against the rows of an outline."""

    slices: Floats
    blocks: Floats
    stages: Floats
    count: Floats
    sharing: Floats  # a position in `Sharing`
    buffered: Floats
    packed: Floats

    def parameters(self, row: int, protocol: Protocol, helpers: bool) -> Parameters:
        slices, blocks, stages, count, sharing, buffered, packed = (
            int(getattr(self, field.name)[row, 0]) for field in fields(self)
        )
        sharings = list(Sharing)
        return Parameters(
            protocol, slices, blocks, stages, count, sharings[sharing], buffered > 0, packed > 0, helpers
        )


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
    for protocol in protocols:
        shape = _shape(collective, rows, grid, room, protocol)
        time_us = _time_us(rows, grid, shape, protocol_rates(cluster, protocol))
        time_us += cluster.constant("launch.graph_us") + cluster.constant("launch.block_us") * shape.blocks
        time_us *= 1 + _PER_STEP * shape.steps
        fitting = np.flatnonzero(shape.fits)
        distinct = fitting[np.unique(time_us[fitting].astype(np.float32), return_index=True)[1]]
        found += [
            Guess(grid.parameters(row, protocol, bool(shape.helpers[row])), time_us[row], shape.steps[row])
            for row in distinct[:most]
        ]
    return sorted(found, key=lambda guess: guess.time_us)


def _grid(collective: Collective, rows: Outline, room: Room) -> _Grid:
    """All combinations, without the choices that cannot matter to this schedule."""
    limits, visits = room.limits, int(np.ceil(rows.visits.max()))
    longest = (rows.chunks / rows.runs).max()
    scattered = (rows.kind == LinkKind.NETWORK) & (rows.sliced_runs > 1)
    axes = (
        _slice_counts(room.call.size_bytes // collective.buffer_chunks, ELEMENT_BYTES[room.call.dtype]),
        sorted({room.blocks, room.blocks // 2, room.blocks // 4}, reverse=True),
        sorted({1, min(visits, 2), min(visits, 4), min(visits, 8), -(-visits // (limits.steps - 4))}),
        [limits.count, *(count for count in (16, 8, 4, 2, 1) if count < longest or scattered.any())],
        [0, 1, 2] if (rows.forwarded > 0).any() else [0, 2],
        [0, 1] if limits.fuses and (rows.operands > 1).any() else [0],
        [0, 1] if scattered.any() else [0],
    )
    return _Grid(*(axis.reshape(-1, 1).astype(np.float32) for axis in np.meshgrid(*axes, indexing="ij")))


def _slice_counts(chunk_bytes: int, element_bytes: int) -> list[int]:
    """One divisor in each octave: a power of two if possible, since the plan then serves the most sizes."""
    counts = [count for count in range(1, _MOST_SLICES + 1) if chunk_bytes % (count * element_bytes) == 0]
    aligned = [count for count in counts if chunk_bytes % (count * _VECTOR_BYTES) == 0]
    if aligned and aligned[-1] >= min(16, chunk_bytes >> 12):
        counts = aligned
    return sorted({count.bit_length(): count for count in reversed(counts)}.values())


@dataclass(frozen=True, eq=False)
class _Shape:
    """What a candidate would look like, as [candidate, row of the outline] or [candidate]."""

    iterations: Floats
    chunk_bytes: Floats  # in one iteration
    count: Floats  # of a message
    items: Floats  # messages per transfer, over all slices
    transfers: Floats  # of the runtime, per message
    lanes: Floats
    crowding: Floats  # the load of the row's lanes over that of the row
    lands: Bools  # operands are summed from scratch
    copies: Floats  # local steps per message
    helper_share: Floats  # local blocks per lane
    shared: Bools
    fused: Bools
    helpers: Bools
    blocks: Floats
    steps: Floats
    fits: Bools


def _shape(collective: Collective, rows: Outline, grid: _Grid, room: Room, protocol: Protocol) -> _Shape:
    limits, call, payload = room.limits, room.call, room.limits.payload_bytes[protocol]
    whole_bytes = call.size_bytes / collective.buffer_chunks / grid.slices
    chunk_bytes = np.minimum(whole_bytes, payload)
    runs = np.where(grid.slices > 1, rows.sliced_runs, rows.runs)
    packs = (grid.packed > 0) & (rows.kind == LinkKind.NETWORK)
    messages = np.where(packs, 1, runs) * np.ceil(rows.chunks / np.where(packs, 1, runs) / grid.count)
    count, items = rows.chunks / messages, messages * grid.slices
    lands = (rows.operands > 0) & (packs | (not limits.fuses) | (grid.buffered > 0) & (rows.operands > 1))
    copies = lands + packs * (runs > 1) * runs / messages

    largest = np.ceil(count / np.clip(payload // (whole_bytes * call.max_bytes / call.size_bytes), 1, None))
    relays = (rows.forwarded > 0) & (rows.visits > 2) & (rows.peers < 3) & (grid.sharing > 0)
    shared = ((grid.sharing == 2) | relays) & (largest <= FIFO_DEPTH[protocol])
    fused = (
        shared & relays & (2 * largest <= FIFO_DEPTH[protocol]) & ~lands & limits.fuses & (grid.sharing == 1)
    )
    groups = np.minimum(grid.stages, rows.visits)
    load = np.where(
        groups < rows.visits, np.maximum(rows.connection_chunks / groups, rows.chunks), rows.chunks
    )
    stages = rows.repeats * rows.peers * groups / rows.visits
    per_message = np.where(fused, 1, 2) + np.where(lands, 2, copies)
    steps = (rows.repeats * rows.peers * items * per_message).sum(axis=1)
    least = np.ceil(items * load / rows.chunks * np.where(shared & ~fused, 2, 1) / limits.steps - 1e-3)
    ends = np.where(shared, 1, 2)
    needed = (stages * ends * least).sum(axis=1)
    helpers = (needed < room.blocks - 1) & ~(shared & relays).all(axis=1)
    helper_share = (copies > 0) * helpers[:, None]
    own_copy = (not call.in_place and not collective.kind.reduces) * collective.split
    level = grid.blocks / ((stages * (ends + helper_share) * load).sum(axis=1, keepdims=True) + own_copy)
    widest = np.minimum(items, np.maximum(1, room.channels // groups))
    lanes = np.maximum(least, np.minimum(widest, np.floor(level * load)))
    blocks = np.minimum((stages * (ends + helper_share) * lanes).sum(axis=1), room.blocks)
    fits = (needed <= room.blocks) & (steps + blocks < limits.elements - collective.ranks)
    fits &= (least * groups <= room.channels).all(axis=1)
    fits &= grid.slices[:, 0] * collective.buffer_chunks <= limits.offset + 1
    fits &= whole_bytes[:, 0] * call.max_bytes / call.size_bytes <= payload * limits.iterations
    return _Shape(
        iterations=whole_bytes[:, 0] / chunk_bytes[:, 0],
        chunk_bytes=chunk_bytes,
        count=count,
        items=items,
        transfers=np.ceil(count / np.maximum(payload // chunk_bytes, 1)),
        lanes=lanes,
        crowding=load / rows.chunks,
        lands=lands,
        copies=copies,
        helper_share=helper_share,
        shared=shared,
        fused=fused,
        helpers=helpers,
        blocks=blocks,
        steps=steps,
        fits=fits,
    )


def _time_us(rows: Outline, grid: _Grid, shape: _Shape, rates: Rates) -> Floats:
    """The first message's way through all steps, and then what the busiest lane or link still has to do."""
    message_bytes, far = shape.count * shape.chunk_bytes, rows.kind == LinkKind.NETWORK
    fixed_us, copy_us = shape.transfers * rates.transfer_us, message_bytes * rates.copy_us_per_byte
    chained = (rows.operands > 0) & ~shape.lands
    send_us = fixed_us + message_bytes * rates.send_us_per_byte * (1 + rates.operand_cost * shape.fused)
    receive_us = (fixed_us + copy_us * (1 + rates.operand_cost * chained)) * ~shape.fused
    pass_us = shape.lands * copy_us * (1 + rates.operand_cost * rows.operands)
    local_us = (shape.copies > 0) * (rates.local_us + rates.wait_us) + np.where(
        shape.lands, pass_us, copy_us * (shape.copies > 0)
    )
    hosted_us = np.where(shape.helper_share > 0, 0, local_us)
    block_us = np.where(
        shape.shared, send_us + receive_us + hosted_us, np.maximum(send_us, receive_us + hosted_us)
    )

    all_bytes = shape.chunk_bytes * grid.slices / rates.efficiency
    ports_us = rows.port_us * shape.items * shape.transfers
    link_us = rows.wire_us * all_bytes + ports_us
    abreast = np.minimum(shape.lanes, shape.items)
    wave_us = link_us * abreast / shape.items
    sliver = (
        np.where(
            far,
            rates.slice_bytes(message_bytes / shape.transfers, network=True),
            rates.slice_bytes(message_bytes / shape.transfers, network=False),
        )
        / message_bytes
    )
    streamed_us = np.maximum(
        np.maximum(send_us, receive_us), wave_us + rates.transfer_us + far * sliver * send_us
    )
    tail_us = rates.transfer_us + sliver * copy_us
    crossing_us = np.where(
        shape.fused, rates.transfer_us + sliver * streamed_us, streamed_us + tail_us + rates.wait_us
    )
    crossing_us = np.where(shape.shared, np.maximum(crossing_us, block_us), crossing_us)
    crossing_us += rates.hop_us[rows.kind.astype(int)] + rows.latency_us + local_us
    crossing_us += chained * (rows.operands - 1) * (receive_us + rates.wait_us)
    chain_us = (rows.repeats * rows.critical * crossing_us).sum(axis=1)

    lane_us = np.ceil(shape.items * shape.crowding / shape.lanes - 1e-3) * block_us
    same_kind = (rows.kind[:, None] == rows.kind) * rows.repeats[:, None]
    links_us = rows.total_wire_us * all_bytes + ports_us @ same_kind
    done_us = (rows.critical * wave_us) @ same_kind
    rest_us = np.maximum(
        lane_us - block_us * np.maximum(shape.crowding * rows.critical, 1), links_us - done_us
    )
    period_us = np.maximum(lane_us, links_us).max(axis=1)
    first_us = np.maximum(chain_us + np.maximum(rest_us.max(axis=1), 0), period_us)
    # A lane that serves several steps starts no iteration before the last one has come round.
    coupled = ((grid.stages < rows.visits) & (rows.forwarded > 0)).any(axis=1)
    time_us: Floats = first_us + (shape.iterations - 1) * np.where(coupled, first_us, period_us)
    return time_us
