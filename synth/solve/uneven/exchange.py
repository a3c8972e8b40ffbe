"""The plan for one matrix: spread over the lanes, cross the network in stages, deliver.

A *tile* is all that one domain sends to another. In step s, the domains spread the tiles of stage s
over their lanes, send those of stage s - 1, and deliver those of stage s - 2. What stays inside a domain
fills the time that its scale-up links have left.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import Floats, Ints, positions_within
from synth.schedule import Schedule
from synth.solve.uneven.lanes import Lanes
from synth.solve.uneven.pieces import Stages, direct_schedule, reverse, staged_schedule
from synth.solve.uneven.stages import one_to_one

_FINEST = 1 / 1000  # of the whole time: no stage is spent on less, however large the message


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
    lanes: Lanes, counts: Ints, unit_bytes: int = 1, *, force: bool = False, coarseness: float = 1
) -> Exchange:
    """The staged exchange or, if that seems no slower and `force` is not set, the direct one.

    `counts[origin, destination]` are in units, such as tokens, that are never cut. A higher
    `coarseness` gives fewer and longer stages.
    """
    direct = Exchange(lanes, counts, unit_bytes, None)
    if len(lanes.members) == 1:
        return direct
    sent, wanted, inside = _sums(lanes, counts)
    total = sent.sum(axis=2, keepdims=True)
    if not total.any():
        return direct
    rate = lanes.rate.sum(axis=2, keepdims=True)
    share = lanes.rate / np.where(rate > 0, rate, 1)
    port_us = unit_bytes / lanes.port_rate
    spread_us = np.stack([sent - share * total, share * total - sent], axis=2).clip(0) * port_us
    deliver_us = np.stack([share * (total - wanted), (1 - share) * wanted], axis=2) * port_us
    work_us = (total * unit_bytes / np.where(rate > 0, rate, _relayed_rate(lanes)))[..., 0]
    ends_us = spread_us.max(axis=(2, 3)), deliver_us.max(axis=(2, 3))
    work_us = np.maximum(work_us, np.maximum(*ends_us))

    launch_us = lanes.stage_us + 1.5 * lanes.members.shape[1] * lanes.message_us
    least_us = max(work_us.sum(axis=0).max(), work_us.sum(axis=1).max())
    waste_us = coarseness * max(launch_us, _FINEST * least_us)
    target, busy_us = one_to_one(work_us, waste_us)
    exposed = (ends_us[0].sum(axis=1).max() + ends_us[1].sum(axis=0).max()) / least_us
    target, busy_us = _shorten(target, busy_us, math.sqrt(waste_us * least_us / max(exposed, 1e-9)))

    domains = np.arange(len(work_us))
    part = busy_us / np.where(busy_us > 0, work_us[domains, target], 1)
    ports_us = np.zeros((len(target) + 2, len(domains), *inside.shape[1:]))
    ports_us[np.arange(len(target))[:, None] + 2, target] = (
        deliver_us[domains, target] * part[..., None, None]
    )
    ports_us[:-2] += spread_us[domains, target] * part[..., None, None]
    step_us = ports_us.max(axis=(1, 2, 3))
    step_us[1:-1] = np.maximum(step_us[1:-1], busy_us.max(axis=1))
    inside_part, overrun_us = _fill(step_us, ports_us, inside * port_us)
    staged_us = step_us.sum() + overrun_us + len(target) * launch_us + 2 * lanes.stage_us
    if not force and _direct_us(lanes, counts, unit_bytes) <= staged_us:
        return direct
    return replace(direct, stages=Stages(target, part, inside_part))


def _sums(lanes: Lanes, counts: Ints) -> tuple[Floats, Floats, Floats]:
    """Of each tile: what each place sends, and what each wants. Of each domain: [out or in, place] inside."""
    members, own = lanes.members, np.arange(len(lanes.members))
    padded = np.zeros((lanes.ranks + 1,) * 2)
    padded[:-1, :-1] = counts
    np.fill_diagonal(padded, 0)
    tiles = padded[members.ravel()].take(members.ravel(), axis=1).reshape(*members.shape, *members.shape)
    sent, wanted = np.einsum("aobd->abo", tiles), tiles.sum(axis=1)  # whole numbers, so exact in any order
    inside = np.stack([sent[own, own], wanted[own, own]], axis=1)
    sent[own, own] = wanted[own, own] = 0
    return sent, wanted, inside


def _relayed_rate(lanes: Lanes) -> float:
    """For a tile without lanes, which goes through a third domain."""
    return float(lanes.rate.max())


def _shorten(target: Ints, busy_us: Floats, longest_us: float) -> tuple[Ints, Floats]:
    """The stages, cut to about `longest_us` and sorted: nothing hides the first spread or the last delivery."""
    length_us = busy_us.max(axis=1)
    cuts = np.maximum(np.rint(length_us / longest_us), 1).astype(np.int64)
    order = np.argsort(-length_us / cuts, kind="stable")
    stage = np.repeat(order, cuts[order])
    each_us = (length_us / cuts)[stage, None]
    before_us = positions_within(cuts[order])[:, None] * each_us
    return target[stage], (busy_us[stage] - before_us).clip(0, each_us)


def _fill(step_us: Floats, ports_us: Floats, inside_us: Floats) -> tuple[Floats, float]:
    """[step, domain]: the part of the traffic inside a domain that each step takes; and what does not fit."""
    room = ((step_us[:, None, None, None] - ports_us + 1e-9) / (inside_us + 1e-12)).min(axis=(2, 3))
    filled = np.cumsum(room, axis=0)
    overrun_us = ((1 - filled[-1]).clip(0) * inside_us.max(axis=(1, 2))).max()
    filled = (filled / np.minimum(filled[-1], 1)).clip(max=1)
    filled[1:] -= filled[:-1].copy()
    return filled, float(overrun_us)


def _direct_us(lanes: Lanes, counts: Ints, unit_bytes: int) -> float:
    talks = counts > 0
    ends = int((talks.sum(axis=0) + talks.sum(axis=1) - 2 * talks.diagonal()).max())
    flat = counts.ravel().astype(float)
    return sum(
        float((hop @ flat).max()) * unit_bytes + lanes.stage_us + ends * lanes.message_us
        for hop in lanes.direct_us_per_byte
    )
