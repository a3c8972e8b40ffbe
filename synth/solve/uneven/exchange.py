"""The plan for one matrix: spread over the lanes, cross the network in stages, deliver.

A *tile* is all that one domain sends to another. In step s, the domains spread the tiles of stage s
over their lanes, send those of stage s - 1, and deliver those of stage s - 2. What stays inside a domain
fills the time that its scale-up links have left.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import Floats, Ints
from synth.schedule import Schedule
from synth.solve.uneven.lanes import Lanes
from synth.solve.uneven.pieces import LARGE_STAGES, Stages, direct_schedule, reverse, staged_schedule
from synth.solve.uneven.stages import busiest_us, one_to_one, taper

_FINEST = 1 / 1000  # of the whole time: no stage is spent on less, however large the message
_MARGIN = 1.05  # for what the estimate of a staged exchange leaves out
_HEAVY, _HEAVY_INSIDE = 6, 0.35  # times a tile's mean pair, and times the whole; tuned on Zipf matrices


@dataclass(frozen=True, eq=False)
class Exchange:
    """Every rank that plans the same counts gets the same exchange."""

    lanes: Lanes
    counts: Ints  # [origin, destination], in units
    unit_bytes: int
    stages: Stages | None  # None: the direct exchange
    backward: bool = False

    def reversed(self) -> Exchange:
        """The combine step: all goes back the way it came."""
        return replace(self, backward=not self.backward)

    def fingerprint(self) -> bytes:
        """On one cluster, exchanges with equal fingerprints have equal schedules."""
        columns = (
            self.counts,
            self.unit_bytes,
            self.backward,
            *(vars(self.stages).values() if self.stages else ()),
        )
        return b"".join(np.asarray(column).tobytes() for column in columns)

    def schedule(self, rank: int | None = None) -> Schedule:
        """The whole schedule or, much sooner, a part of it with all that `rank` sends and receives.

        The part has every piece of the pairs that it covers. It numbers them differently, but in the
        same order.
        """
        if self.stages is None:
            schedule = direct_schedule(self.lanes, self.counts, self.unit_bytes)
        else:
            schedule = staged_schedule(self.lanes, self.counts, self.unit_bytes, self.stages, rank)
        if not self.backward:
            return schedule
        last_step = len(self.lanes.direct_us_per_byte) - 1  # a part cannot tell it from its own moves
        if self.stages is not None:
            last_step += len(self.stages.target) + 2 * self.lanes.domain_hops
        return reverse(schedule, last_step)


def plan_exchange(
    lanes: Lanes,
    counts: Ints,
    unit_bytes: int = 1,
    *,
    force: bool = False,
    coarseness: float = 1,
    setup_us: float = 0,
) -> Exchange:
    """The staged exchange or, if that seems no slower and `force` is not set, the direct one.

    `counts[origin, destination]` are in units, such as tokens, that are never cut. A higher
    `coarseness` gives fewer and longer stages. `setup_us` is what the caller spends on a staged
    exchange alone.
    """
    direct = Exchange(lanes, counts, unit_bytes, None)
    if len(lanes.members) == 1 or not (work := _work(lanes, counts, unit_bytes)).tile_us.any():
        return direct
    cuts_us = lanes.members.shape[1] * lanes.message_us  # each stage cuts some parts in two
    waste_us = max(lanes.stage_us + cuts_us / 4, _FINEST * busiest_us(work.tile_us))
    stages, links_us = _stages(work, coarseness * waste_us)
    if force:
        return replace(direct, stages=stages)
    talks = counts > 0
    host_us = (talks.sum(axis=0) + talks.sum(axis=1) - 2 * talks.diagonal()).max() * lanes.message_us
    flat_bytes, hops = counts.ravel() * float(unit_bytes), lanes.direct_us_per_byte
    direct_us = _overlapped(lanes, len(hops), host_us, sum((hop @ flat_bytes).max() for hop in hops))
    steps = len(stages.target) + 2 * lanes.domain_hops
    staged_us = _overlapped(lanes, steps, 2 * host_us + steps * cuts_us, _MARGIN * links_us)
    return direct if direct_us <= staged_us + setup_us else replace(direct, stages=stages)


def _overlapped(lanes: Lanes, steps: int, host_us: float, links_us: float) -> float:
    """The host posts one step's messages while the links carry those of the step before."""
    return steps * lanes.stage_us + max(host_us, links_us) + min(host_us, links_us) / steps


@dataclass(frozen=True, eq=False)
class _Work:
    """Busy times. A GPU's port into its domain has two directions: out, then in."""

    tile_us: Floats  # [from domain, to domain]: of the tile's busiest lane or port
    spread_us: Floats  # [from domain, to domain, direction, place]
    deliver_us: Floats
    inside_us: Floats  # [domain, direction, place]
    cap: Ints  # as in `Stages`


def _work(lanes: Lanes, counts: Ints, unit_bytes: int) -> _Work:
    members, own, port_us = lanes.members, np.arange(len(lanes.members)), unit_bytes / lanes.port_rate
    padded = np.zeros((lanes.ranks + 1,) * 2)  # the last row and column serve the places that are empty
    padded[:-1, :-1] = counts
    np.fill_diagonal(padded, 0)
    tiles = padded[members.ravel()].take(members.ravel(), axis=1).reshape(*members.shape, *members.shape)
    total = np.einsum("aobd->ab", tiles)  # whole numbers, so exact in any order
    rate = lanes.rate.sum(axis=2, keepdims=True)
    rate = np.where(rate > 0, rate, lanes.rate.max())  # a tile without lanes goes through a third domain
    share, lanes_us = lanes.rate / rate, total * unit_bytes / rate[..., 0]
    lanes_us[own, own] = 0
    cap, heavy = total, None
    if lanes.is_mesh:
        cap = _cap(lanes, total, busiest_us(lanes_us), unit_bytes)
        heavy = tiles * (tiles > cap[:, None, :, None])
        tiles = tiles - heavy
    sent, wanted = np.einsum("aobd->abo", tiles), tiles.sum(axis=1)
    inside_us = np.stack([sent[own, own], wanted[own, own]], axis=1) * port_us
    each = sent.sum(axis=2, keepdims=True) * share
    spread_us = np.stack([sent - each, each - sent], axis=2).clip(0) * port_us
    deliver_us = _fanned(share, wanted)[:, :, ::-1] * port_us
    if heavy is not None:
        pair_us, largest = unit_bytes / lanes.pair_rate, tiles.max(axis=1)
        handed_us = np.minimum(spread_us, spread_us.max(axis=3, keepdims=True)[:, :, ::-1])
        spread_us = np.maximum(spread_us, handed_us * (pair_us / port_us))
        delivered = np.minimum(largest, each.max(axis=2, keepdims=True))
        deliver_us[:, :, 1] = np.maximum(deliver_us[:, :, 1], delivered * pair_us)
        inside_us[:, 1] = np.maximum(inside_us[:, 1], largest[own, own] * pair_us)
        share[own, own] = (members >= 0) / (members >= 0).sum(axis=1, keepdims=True)
        out_us = _fanned(share, np.einsum("aobd->abo", heavy)) * port_us
        in_us = _fanned(share, heavy.sum(axis=1))[:, :, ::-1] * port_us
        spread_us, deliver_us = spread_us + out_us, deliver_us + in_us
        inside_us += out_us[own, own] + in_us[own, own]
    spread_us[own, own] = deliver_us[own, own] = 0
    tile_us = np.maximum(lanes_us, np.maximum(spread_us, deliver_us).max(axis=(2, 3)))
    return _Work(tile_us, spread_us, deliver_us, inside_us, cap.astype(np.int64))


def _fanned(share: Floats, units: Floats) -> Floats:
    """[from, to, direction, place]: what leaves and enters ranks that each deal their units to the lanes."""
    return np.stack([(1 - share) * units, share * (units.sum(axis=2, keepdims=True) - units)], axis=2)


def _cap(lanes: Lanes, total: Floats, lanes_us: float, unit_bytes: int) -> Floats:
    """In a mesh, a pair that sends much would hold up its stage, or inside a domain the whole exchange."""
    cap = _HEAVY * total / lanes.members.shape[1] ** 2
    np.fill_diagonal(cap, _HEAVY_INSIDE * lanes_us * lanes.pair_rate / unit_bytes)
    cap = np.ceil(cap.clip(LARGE_STAGES * lanes.stage_us * lanes.pair_rate / unit_bytes))
    can_relay = np.eye(len(cap), dtype=bool) & (lanes.domain_hops == 1)
    return np.where(lanes.rate.any(axis=2) | can_relay, cap, total)


def _stages(work: _Work, waste_us: float) -> tuple[Stages, float]:
    """The stages, and about how long the links need for them."""
    own = np.arange(len(work.tile_us))

    def on_ports(target: Ints, busy_us: Floats) -> tuple[Floats, Floats, Floats]:
        part = busy_us / np.where(busy_us > 0, work.tile_us[own, target], 1)
        each = part[..., None, None]
        return part, work.spread_us[own, target] * each, work.deliver_us[own, target] * each

    target, busy_us = one_to_one(work.tile_us, waste_us)
    length_us = np.maximum(busy_us.max(axis=1), busy_us.max() / 4)  # a short stage can expose little
    beside = work.inside_us.max(axis=(0, 2)) / busiest_us(work.tile_us)
    ends_us = np.array(on_ports(target, busy_us)[1:]).max(axis=(2, 3, 4))
    target, busy_us = taper(target, busy_us, waste_us, ((ends_us / length_us).max(axis=1) + beside).tolist())

    part, spread_us, deliver_us = on_ports(target, busy_us)
    ports_us = np.zeros((len(target) + 2, *work.inside_us.shape))
    ports_us[np.arange(len(target))[:, None] + 2, target] = deliver_us
    ports_us[:-2] += spread_us
    step_us = ports_us.max(axis=(1, 2, 3))
    step_us[1:-1] = np.maximum(step_us[1:-1], busy_us.max(axis=1))
    inside_part, overrun_us = _fill(step_us, ports_us, work.inside_us)
    return Stages(target, part, inside_part, work.cap), float(step_us.sum()) + overrun_us


def _fill(step_us: Floats, ports_us: Floats, inside_us: Floats) -> tuple[Floats, float]:
    """[step, domain]: the part of the traffic inside a domain that each step takes; and what does not fit."""
    room = ((step_us[:, None, None, None] - ports_us + 1e-9) / (inside_us + 1e-12)).min(axis=(2, 3))
    filled = np.cumsum(room, axis=0)
    overrun_us = ((1 - filled[-1]).clip(0) * inside_us.max(axis=(1, 2))).max()
    filled = (filled / np.minimum(filled[-1], 2)).clip(max=1)  # where it can, it leaves half the room
    filled[1:] -= filled[:-1].copy()
    return filled, float(overrun_us)
