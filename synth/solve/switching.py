"""Hands to the switch whatever a schedule sums from, or copies to, a whole domain at once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from synth.arrays import group_rows
from synth.costmodel.switches import NO_SWITCH, switch_domains
from synth.schedule import Schedule
from synth.topology.model import Cluster


def with_switched(
    cluster: Cluster, schedules: Iterable[Schedule], lone_sums: bool = True
) -> Iterator[Schedule]:
    """Each schedule, and then the same through the switch, if that can take any of its moves."""
    for schedule in schedules:
        yield schedule
        if (variant := switched(cluster, schedule, lone_sums)) is not None:
            yield variant


def switched(cluster: Cluster, schedule: Schedule, lone_sums: bool = True) -> Schedule | None:
    """Moves between domains, and those in a domain whose switch a fault rules out, stay as they are.

    Without `lone_sums`, the switch hands each sum to all members: a waste, if it must first cross the rails.
    """
    domain, moves = switch_domains(cluster), schedule.by_chunk
    if domain.max() == NO_SWITCH or not len(moves):
        return None
    hub = np.where(moves.reduces, moves.dst, moves.src)
    inside = (domain[moves.src] == domain[moves.dst]) & (domain[hub] != NO_SWITCH)
    _, fan = group_rows(moves.step, moves.chunk, hub, moves.reduces)
    whole = np.bincount(fan, inside)[fan] == np.bincount(domain + 1)[domain[hub] + 1] - 1
    marked = inside & whole & (~moves.reduces | (np.bincount(fan, ~inside)[fan] == 0))
    if schedule.collective.kind.reduces and not _sums_once(schedule):
        marked &= ~moves.reduces  # the switch might sum in another order for each rank
    if not lone_sums and len(cluster.levels) > 1:
        marked &= ~moves.reduces
    if not marked.any():
        return None
    return replace(
        schedule, algorithm=f"{schedule.algorithm}-in-switch", moves=replace(moves, switched=marked)
    )


def _sums_once(schedule: Schedule) -> bool:
    collective, sums = schedule.collective, int(schedule.moves.reduces.sum()) * schedule.symmetry.order
    return sums == collective.chunks * (collective.ranks - 1)
