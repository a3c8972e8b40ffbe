"""The lowerings worth a thought for one schedule, and roughly what each would look like.

Arrays are [step, kind of link, candidate], as in an `Outline`, or broadcast to that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from synth.arrays import Bools, Floats
from synth.collective import Collective
from synth.protocols import FIFO_DEPTH, Protocol
from synth.targets.msccl.lowering import Parameters, Room, Sharing
from synth.targets.msccl.lowering.tasks import LOCAL_LOAD
from synth.targets.msccl.search.outline import Outline
from synth.topology.model import LinkKind
from synth.units import ELEMENT_BYTES

_MOST_SLICES = 256
_LEAST_SLICE_BYTES = 256
VECTOR_BYTES = 16  # the kernels' widest access; chunks that it does not divide take a slower path
_WHOLE_BYTES = 256 << 10  # a network transfer of up to about a NIC's bytes in flight is never cut up
MOST_PACED_RANKS = 64  # pacing takes a pass over the waiting jobs for each tick
_MOST_PARTED_MOVES = 32  # per rank; with more, whole sums keep the blocks busy
_MOST_PARTED_BYTES = 64 << 10  # larger slices gain more from being cut into further slices
_NIC_LANES = 3  # about as many blocks as keep a NIC busy
_SHARINGS = list(Sharing)
_NONE, _RELAYS, _ALL = (_SHARINGS.index(each) for each in (Sharing.NONE, Sharing.RELAYS, Sharing.ALL))


@dataclass(frozen=True, eq=False)
class Grid:
    """One column for each of `Parameters` but the protocol and the taper."""

    slices: Floats
    blocks: Floats
    far_lanes: Floats
    stages: Floats
    lag: Floats
    count: Floats
    parts: Floats
    sharing: Floats
    buffered: Floats
    packed: Floats
    helpers: Floats
    paced: Floats

    def __getitem__(self, rows: Bools) -> Grid:
        return Grid(*(getattr(self, field.name)[rows] for field in fields(self)))

    def parameters(self, row: int, protocol: Protocol) -> Parameters:
        values: dict[str, Any] = {name: int(column[row]) for name, column in vars(self).items()}
        values |= {name: bool(values[name]) for name in ("buffered", "packed", "helpers", "paced")}
        values["sharing"] = _SHARINGS[values["sharing"]]
        return Parameters(protocol, **values)


@dataclass(frozen=True, eq=False)
class Cuts:
    """How a candidate cuts each transfer into messages."""

    count: Floats
    items: Floats  # messages, over all slices
    lands: Bools  # their operands are summed from scratch
    copies: Floats  # local steps for each, with their `nop`


@dataclass(frozen=True, eq=False)
class Spread:
    """How a candidate spreads the messages over blocks."""

    groups: Floats  # stages of a connection
    width: Floats
    rounds: Floats  # messages on one lane, of all the steps that it serves
    helper_rounds: Floats  # copies or passes on one block of their own
    shared: Bools
    patient: Bools
    fused: Bools
    blocks: Floats  # this and the rest are per candidate
    steps: Floats
    fits: Bools


@dataclass(frozen=True, eq=False)
class Shapes:
    grid: Grid
    cuts: Cuts
    lanes: Spread


def shapes_for(
    collective: Collective, rows: Outline, room: Room, protocols: Sequence[Protocol]
) -> Iterator[Shapes]:
    """For each protocol."""
    grid = _combinations(collective, rows, room)
    grid = grid[_sensible(collective, rows, room, grid)]
    cuts = _cuts(rows, grid, room)
    for protocol in protocols:
        yield Shapes(grid, cuts, _spread(collective, rows, grid, cuts, room, protocol))


def _combinations(collective: Collective, rows: Outline, room: Room) -> Grid:
    """Without the choices that cannot matter to this schedule."""
    limits, visits = room.limits, int(np.ceil(rows.visits.max()))
    longest = (rows.chunks / np.where(_scattered(rows), 1, rows.runs)).max()
    far_peers = int((rows.peers * (rows.kind == LinkKind.NETWORK)).max())
    woven = (rows.visits > 1.2) & (rows.peers > 1) & (collective.kind.reduces | (rows.laps > 1))
    axes = (
        _slice_counts(room.call.size_bytes // collective.buffer_chunks, ELEMENT_BYTES[room.call.dtype]),
        [max(1, room.blocks * eighths // 8) for eighths in (8, 5, 3)],
        [limits.channels, *([-(-_NIC_LANES // far_peers)] if far_peers else [])],
        sorted({1, min(visits, 2), min(visits, 8), _least_stages(rows, room)}),
        [3, 1, 0],
        [limits.count, *(count for count in (8, 4, 2, 1) if count < longest)],
        [1, 4, 8] if (rows.operands > 3).any() and _total(rows, rows.chunks) <= _MOST_PARTED_MOVES else [1],
        range(len(_SHARINGS)),
        range(1 + bool(limits.fuses and (rows.operands > 1).any())),
        range(1 + bool(_scattered(rows).any())),
        [1, 0],
        range(1 + bool(woven.any() and collective.ranks <= MOST_PACED_RANKS)),
    )
    columns = np.meshgrid(*(np.array(axis, np.float32) for axis in axes), indexing="ij")
    return Grid(*(column.ravel() for column in columns))


def _sensible(collective: Collective, rows: Outline, room: Room, grid: Grid) -> Bools:
    """The combinations that go together, and are not plainly too large."""
    limits, relays, paced = room.limits, grid.sharing == _RELAYS, grid.paced > 0
    kept: Bools = np.where(relays, (grid.lag == 0) & _relaying(rows).any() & ~paced, (grid.lag > 0) | paced)
    kept &= (grid.lag < 2) | (grid.stages < rows.visits.max()) & (grid.slices > 2) & ~paced
    kept &= ~paced | (grid.stages < 3)
    kept &= (grid.far_lanes == limits.channels) | (grid.slices > 2) & (grid.sharing == _NONE)
    kept &= ~relays | (grid.stages == _least_stages(rows, room))
    copies = (grid.buffered + grid.packed > 0) | (collective.kind.reduces and not limits.fuses)
    kept &= (grid.helpers > 0) | copies | (grid.sharing == _ALL)
    gathered_bytes = (rows.chunks * _scattered(rows)).max() * room.call.size_bytes / collective.buffer_chunks
    if 0 < gathered_bytes <= _WHOLE_BYTES and room.call.max_scratch_bytes != 0:
        kept &= (grid.packed > 0) & (grid.slices == 1) & (grid.count == limits.count)
    chunks = (grid.slices * grid.parts).astype(np.int64) * collective.buffer_chunks
    parted = ((grid.buffered > 0) | (not limits.fuses)) & (grid.slices <= 8) & (grid.stages == 1) & ~paced
    parted &= room.call.size_bytes / collective.buffer_chunks / grid.slices <= _MOST_PARTED_BYTES
    kept &= (grid.parts == 1) | parted & (room.call.size_bytes % (chunks * VECTOR_BYTES) == 0)
    kept &= chunks <= limits.offset + 1
    runs = np.where(_scattered(rows) & (grid.packed[kept] > 0), np.float32(1), rows.runs)
    messages = _total(rows, np.maximum(runs, rows.chunks / grid.count[kept])) * grid.slices[kept]
    kept[kept] = messages * (2 - relays[kept]) < limits.elements
    return kept


def _least_stages(rows: Outline, room: Room) -> int:
    """With fewer, the steps of one slice would overfill a block that relays them."""
    return int(np.ceil(rows.visits.max() / (room.limits.steps - 4)))


def _scattered(rows: Outline) -> Bools:
    """Where a transfer over the network gathers chunks that do not lie together."""
    scattered: Bools = (rows.kind == LinkKind.NETWORK) & (rows.sliced_runs > 1)
    return scattered


def _relaying(rows: Outline) -> Bools:
    """Where connections are few enough that each may mostly forward what one other delivers."""
    narrow = rows.repeats.sum() > 1 and rows.peers.max() < 3
    rings: Bools = (narrow | (rows.laps > 1) & (rows.visits > 1.5)) & (rows.peers < 3) & (rows.peers > 0)
    return rings


def _total(rows: Outline, each: Floats) -> Floats:
    """Over all the transfers of a rank."""
    total: Floats = (rows.repeats * rows.peers * each).sum(axis=(0, 1))
    return total


def _slice_counts(chunk_bytes: int, element_bytes: int) -> list[int]:
    """One divisor in each octave: a power of two if possible, since the plan then serves the most sizes."""
    most = max(1, min(_MOST_SLICES, chunk_bytes // _LEAST_SLICE_BYTES))
    counts = [count for count in range(1, most + 1) if chunk_bytes % (count * element_bytes) == 0]
    aligned = [count for count in counts if chunk_bytes % (count * VECTOR_BYTES) == 0]
    if aligned and aligned[-1] >= min(16, chunk_bytes >> 12):
        counts = aligned
    return sorted({count.bit_length(): count for count in reversed(counts)}.values())


def _cuts(rows: Outline, grid: Grid, room: Room) -> Cuts:
    runs = np.where(grid.slices > 1, rows.sliced_runs, rows.runs)
    packs = (grid.packed > 0) & (rows.kind == LinkKind.NETWORK)
    whole = np.where(packs, np.float32(1), runs)
    messages = whole * np.ceil(rows.chunks / whole / grid.count)
    lands = (rows.operands > 0) & (packs | (not room.limits.fuses) | (grid.buffered * rows.operands > 1))
    copies = (
        lands * (2 - 1 / np.maximum(rows.operands, 1)) * grid.parts + (packs & (runs > 1)) * runs / messages
    )
    return Cuts(rows.chunks / messages, messages * grid.slices, lands, copies)


def _spread(
    collective: Collective, rows: Outline, grid: Grid, cuts: Cuts, room: Room, protocol: Protocol
) -> Spread:
    """Follows what `lowering.lanes` does, for the average transfer of each step."""
    limits, call, depth, one = room.limits, room.call, FIFO_DEPTH[protocol], np.float32(1)
    payloads = call.max_bytes / collective.buffer_chunks / limits.payload_bytes[protocol] / grid.slices
    transfers = np.ceil(cuts.count / np.maximum(np.floor(1 / payloads), 1))
    relays, roomy = _relaying(rows) & (grid.sharing == _RELAYS), 2 * transfers <= depth
    shared = ((grid.sharing == _ALL) | relays) & (transfers <= depth)
    fused = relays & roomy & ~cuts.lands & limits.fuses
    steps = _total(rows, cuts.items * (2 + cuts.copies - fused))

    groups = np.minimum(grid.stages, rows.visits)
    crowding = np.maximum(rows.connection_chunks / rows.chunks / groups * (groups < rows.visits), 1)
    ends, load = (one + ~shared) * groups / rows.visits, crowding * rows.chunks
    per_message = one + (shared & ~fused) + (1 - grid.helpers) * cuts.copies
    least = np.ceil(cuts.items * crowding * per_message / limits.steps - 1e-3)
    helping = grid.helpers * (cuts.copies > 0) * rows.chunks * LOCAL_LOAD
    own = grid.helpers * (not call.in_place and not collective.kind.reduces)
    least_helpers = np.ceil(_total(rows, grid.helpers * cuts.items * cuts.copies) / limits.steps) + own
    level = grid.blocks / (_total(rows, ends * load + helping) + own * LOCAL_LOAD * collective.split)
    level = np.minimum(level, (grid.blocks - least_helpers) / _total(rows, ends * load))
    width = np.minimum(np.floor(level * load), np.minimum(cuts.items, room.channels // groups))
    width = np.where(rows.kind == LinkKind.NETWORK, np.minimum(width, grid.far_lanes), width)
    turns = np.ceil(cuts.items / np.maximum(width, least) - 1e-3)
    width = np.maximum(least, np.ceil(cuts.items / turns - 1e-3))
    rounds = np.where(width > cuts.items, np.ceil(cuts.items * crowding / width), turns * crowding)

    jobs = (
        rows.peers * cuts.items * np.where(cuts.lands, grid.parts / np.maximum(rows.operands, 1), cuts.copies)
    )
    helpers = np.clip(np.floor(level * rows.peers * helping), 1, np.maximum(jobs, 1)) * (helping > 0)
    helper_rounds = np.ceil(jobs / np.maximum(helpers, 1) - 1e-3) * grid.helpers
    blocks = _total(rows, ends * width) + np.maximum((rows.repeats * helpers).sum(axis=(0, 1)), least_helpers)
    blocks = np.minimum(blocks, room.blocks)
    fits = (_total(rows, ends * least) + least_helpers < room.blocks + 0.5) & (payloads <= limits.iterations)
    fits &= (least * groups <= room.channels).all(axis=(0, 1))
    fits &= steps + 1.1 * blocks < limits.elements - collective.ranks - 8
    return Spread(
        groups, width, rounds, helper_rounds, shared, shared & roomy & ~relays, fused, blocks, steps, fits
    )
