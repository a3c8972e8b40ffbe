"""From the stages of an exchange to pieces and their moves, in whole units."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import Bools, Floats, Ints, positions_within
from synth.collective import Collective, Pieces
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.solve.uneven.lanes import Lanes

LARGE_STAGES = 4
"""In a mesh, a transfer that holds one link for so many launches is worth the messages of cutting it."""


@dataclass(frozen=True, eq=False)
class Stages:
    target: Ints  # [stage, domain]: the domain that it sends to
    part: Floats  # [stage, domain]: how much of that tile
    inside_part: Floats  # [step, domain]: how much of the traffic inside the domain
    cap: Ints  # [from domain, to domain]: a pair of ranks that sends more units uses all lanes


def direct_schedule(lanes: Lanes, counts: Ints, unit_bytes: int) -> Schedule:
    """All at once, with a relay only where two ranks have no path."""
    origin, destination = np.nonzero(counts * ~np.eye(lanes.ranks, dtype=bool))
    pieces = Pieces(origin, destination, counts[origin, destination] * unit_bytes)
    return _schedule("direct", lanes, pieces, [(destination, np.zeros_like(origin))])


def staged_schedule(
    lanes: Lanes, counts: Ints, unit_bytes: int, stages: Stages, rank: int | None
) -> Schedule:
    """The tiles from and to the domain of `rank`, or all of them."""
    domains, places = lanes.members.shape
    covered = np.ones((domains, domains), bool)
    if rank is not None:
        home = (lanes.members == rank).any(axis=1)
        covered = home | home[:, None] | ~lanes.rate.any(axis=2) & ~np.eye(domains, dtype=bool)
    source, target = np.nonzero(covered)
    src, dst = lanes.members[source][:, :, None], lanes.members[target][:, None, :]
    tiles = counts[src, dst] * ((src != dst) & (src >= 0) & (dst >= 0))
    rate, large_units = lanes.rate[source, target], np.inf
    if lanes.is_mesh:
        heavy = tiles * (tiles > stages.cap[source, target, None, None])
        others = (dst >= 0) & (src != dst)
        relays = np.where((source == target)[:, None, None], others, rate[:, None]).reshape(-1, places)
        parts = np.hstack([_share_lanes(tiles - heavy, rate), _over_all_lanes(heavy, relays)])
        cell, lane, units = parts[:, np.argsort(parts[0], kind="stable")]
        large_units = LARGE_STAGES * lanes.stage_us * lanes.pair_rate / unit_bytes
    else:
        cell, lane, units = _share_lanes(tiles, rate)
    tile = cell // places**2
    part, step, units = _share_steps(
        (source * domains + target)[tile], lane, cell % places, units, stages, large_units
    )

    origin, destination = src.ravel()[cell // places], dst.ravel()[tile * places + cell % places]
    receiver = lanes.receiver[source, target].ravel()[tile * places + lane]
    sender = src.ravel()[tile * places + lane]
    receiver = np.where(receiver < 0, sender, receiver)
    order = np.argsort((origin * lanes.ranks + destination)[part], kind="stable")
    part, step = part[order], step[order]
    pieces = Pieces(origin[part], destination[part], units[order] * unit_bytes)
    lag = (source != target)[tile[part]] * lanes.domain_hops
    legs = [(sender[part], step), (receiver[part], step + lag), (pieces.destination, step + lag)]
    return _schedule("staged", lanes, pieces, legs)


def reverse(schedule: Schedule, last_step: int) -> Schedule:
    """Each piece goes back the way it came, to the place that it had."""
    pieces, moves = schedule.collective.pieces, schedule.moves
    assert pieces is not None
    order = np.argsort(pieces.destination, kind="stable")
    chunk = np.empty_like(order)
    chunk[order] = np.arange(len(order))
    back = Pieces(pieces.destination[order], pieces.origin[order], pieces.length_bytes[order])
    moves = Moves(last_step - moves.step, moves.dst, moves.src, chunk[moves.chunk], moves.reduces)
    return replace(schedule, collective=replace(schedule.collective, pieces=back), moves=moves)


def _share_lanes(tiles: Ints, rate: Floats) -> tuple[Ints, Ints, Ints]:
    """Cuts the cells of `tiles[tile, origin, destination]` so that each lane carries its share by rate.

    An origin keeps what its own lane can take. All cells lie end to end on one axis, as do the origins'
    surpluses and the lanes' needs on another, so each cut is a merge of two sorted lists.
    Returns each part's cell, the place of its lane, and its units.
    """
    places, sent = tiles.shape[1], np.einsum("tod->to", tiles)
    reach = np.cumsum(rate, axis=1)
    bounds = (reach / np.where(reach[:, -1:] > 0, reach[:, -1:], 1) * sent.sum(axis=1, keepdims=True)).astype(
        np.int64
    )
    bounds[:, 1:] -= bounds[:, :-1].copy()
    quota = np.where(reach[:, -1:] > 0, bounds, sent).ravel()
    kept = np.minimum(sent.ravel(), quota)
    giver, taker, given = _merge(sent.ravel() - kept, quota - kept)
    everyone = np.arange(len(kept))
    order = np.argsort(np.concatenate([everyone, giver]), kind="stable")
    cell, stretch, units = _merge(tiles.ravel(), np.concatenate([kept, given])[order])
    return cell, np.concatenate([everyone, taker])[order][stretch] % places, units


def _over_all_lanes(tiles: Ints, rate: Floats) -> tuple[Ints, Ints, Ints]:
    """Like `_share_lanes`, but each cell is cut by its origin's row of `rate`, and so takes all its links."""
    cell = np.flatnonzero(tiles)
    reach = np.cumsum(rate[cell // rate.shape[1]], axis=1)
    ends = (reach / reach[:, -1:] * tiles.ravel()[cell, None]).astype(np.int64)
    row, lane = np.nonzero(units := np.diff(ends, axis=1, prepend=0))
    return cell[row], lane, units[row, lane]


def _merge(first: Ints, second: Ints) -> tuple[Ints, Ints, Ints]:
    """The overlaps of two rows of lengths with the same sum: the index in each row, and the length."""
    ends = np.concatenate([np.cumsum(first), np.cumsum(second)])
    order = np.argsort(ends, kind="stable")
    lengths = ends[order]
    lengths[1:] -= lengths[:-1].copy()
    at = np.flatnonzero(lengths)
    in_first: Ints = np.cumsum(order < len(first))[at] - (order[at] < len(first))
    return in_first, at - in_first, lengths[at]


def _share_steps(
    tile: Ints, lane: Ints, place: Ints, units: Ints, stages: Stages, large_units: float
) -> tuple[Ints, Ints, Ints]:
    """Cuts each lane's load as its tile is cut. Returns each piece's part, its first step, and its units.

    Every piece costs a message, so small parts queue up and go whole, each lane starting with another
    destination. A large part goes into every step, or it would crowd its destination in some.
    """
    places = int(max(lane.max(initial=0), place.max(initial=0))) + 1
    line = np.cumsum(_changes(tile)) * places + lane
    inside = tile % (stages.target.shape[1] + 1) == 0
    large = inside | (units > large_units) | (3 * units > np.bincount(line, units)[line])
    queue = line * (places + 1) + large * (place + 1)
    order = np.argsort(queue * 2 + (place < lane), kind="stable")
    starts = np.flatnonzero(_changes(queue[order]))
    first, length = order[starts], np.add.reduceat(units[order], starts)

    turns, turn_step, done = _turns(stages)
    row, nth = np.repeat(first, turns[tile[first]]), positions_within(turns[tile[first]])
    turn = (np.cumsum(turns) - turns)[tile[row]] + nth
    dither = (tile[row] + 97 * lane[row] + 41 * place[row]) % 251 / 256  # or all would round the same way
    cut = (np.repeat(length, turns[tile[first]]) * done[turn] + dither).astype(np.int64)
    cut[1:] -= cut[:-1] * (nth[1:] > 0)
    part, piece, units = _merge(units[order], cut)
    return order[part], turn_step[turn[piece]], units


def _changes(values: Ints) -> Bools:
    """Where a value differs from the one before; several times as quick as `np.diff` on short rows."""
    changes = np.ones(len(values), np.bool_)
    changes[1:] = values[1:] != values[:-1]
    return changes


def _turns(stages: Stages) -> tuple[Ints, Ints, Floats]:
    """How many steps each tile has; and tile by tile, each such step and the share done by its end."""
    domains = stages.target.shape[1]
    own = np.broadcast_to(np.arange(domains), stages.inside_part.shape)
    target, part = np.vstack([stages.target, own]), np.vstack([stages.part, stages.inside_part])
    row, domain = np.nonzero(part)
    tile = domain * domains + target[row, domain]
    order, turns = np.argsort(tile, kind="stable"), np.bincount(tile, minlength=domains**2)
    weight = np.ceil(part[row, domain][order] * 2**30)  # whole numbers, so that each tile ends at exactly 1
    total = np.bincount(tile[order], weight, domains**2)
    done = (np.cumsum(weight) - np.repeat(np.cumsum(total) - total, turns)) / np.repeat(total, turns)
    return turns, np.where(row < len(stages.part), row, row - len(stages.part))[order], done


def _schedule(algorithm: str, lanes: Lanes, pieces: Pieces, legs: list[tuple[Ints, Ints]]) -> Schedule:
    """Takes the pieces along their legs. A leg is the rank to reach, and the first step to leave for it."""
    at, ready = pieces.origin.copy(), np.zeros_like(pieces.origin)
    parts = [(ready[:0],) * 4]
    for goal, start in legs:
        ready = np.maximum(ready, start)
        chunk = np.flatnonzero(at != goal)
        while len(chunk):
            src, step, end = at[chunk], ready[chunk], goal[chunk]
            dst = lanes.next_hop.ravel()[src * lanes.ranks + end]
            parts.append((step, src, dst, chunk))
            at[chunk], ready[chunk] = dst, step + 1
            chunk = chunk[dst != end]
    step, src, dst, chunk = map(np.concatenate, zip(*parts, strict=True))
    moves = Moves(step, src, dst, chunk, np.zeros(len(step), np.bool_))
    return Schedule.whole(algorithm, Collective(Kind.ALLTOALLV, lanes.ranks, pieces=pieces), moves)
