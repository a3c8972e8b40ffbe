"""The `torch` target: the schedule itself, priced as `synth.torch` runs it.

It has no parameters. The pace follows from the cluster, the schedule and the size of each call.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from synth.arrays import group_rows, row_keys
from synth.collective import EVERY
from synth.costmodel.links import chunk_shares
from synth.costmodel.staged import price_stages
from synth.errors import InputError, LimitError
from synth.planner.backend import Lowering, Realization
from synth.planner.for_schedule import schedule_findings, write_schedule
from synth.schedule import Schedule
from synth.targets.call import Call
from synth.topology.model import Cluster
from synth.units import format_size


def max_peers(cluster: Cluster, call: Call) -> int | None:
    if call.protocol is not None:
        raise InputError("The torch target leaves the protocol to its backend. Leave --protocol out.")
    return None


def fits(chunks: int, call: Call) -> bool:
    return True


def realizations(cluster: Cluster, schedule: Schedule, call: Call, tries: int) -> Iterator[Realization]:
    realization = realize(cluster, schedule, call, {})
    scratch_bytes = realization.scratch_share * call.max_bytes
    if call.max_scratch_bytes is not None and scratch_bytes > call.max_scratch_bytes:
        raise LimitError(
            f"The plan needs {format_size(scratch_bytes)} of scratch memory per rank, and the limit is "
            f"{format_size(call.max_scratch_bytes)}. Raise --max-scratch."
        )
    yield realization


def realize(cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Realization:
    prices = price_stages(cluster, schedule)
    scratch_share = _scratch_share(schedule, prices.best(call.max_bytes).pace.packed)
    return Realization(
        schedule=schedule,
        lowering={},
        curve=prices.curve(),
        protocol=None,
        channels=0,
        blocks=0,
        multiple_of_elements=1,
        scratch_share=scratch_share,
        program=schedule,
        verify=partial(schedule_findings, schedule),
        write=partial(write_schedule, schedule),
    )


def _scratch_share(schedule: Schedule, packed: bool) -> float:
    """What a rank relays, and its fullest inbox and outbox. With slices, the last two can only be smaller."""
    moves, collective, orbit = schedule.by_chunk, schedule.collective, schedule.symmetry.orbit
    if not len(moves):
        return 0.0
    share, orbits = chunk_shares(collective, moves.chunk), len(schedule.symmetry.grid)
    first, _ = group_rows(moves.chunk, moves.dst)
    destination = collective.destination(moves.chunk[first])
    relayed = first[(destination != EVERY) & (destination != moves.dst[first])]
    needs = np.bincount(orbit(moves.dst[relayed]), share[relayed], orbits).astype(float)
    ends = np.concatenate([moves.src, moves.dst])
    leaving, arriving = np.split(row_keys(np.tile(moves.step, 2), np.tile(moves.chunk, 2), ends), 2)
    for rank, boxed in (
        (moves.src, packed),
        (moves.dst, packed | moves.reduces | np.isin(arriving, leaving)),
    ):
        first, box = group_rows(moves.step, orbit(rank))
        fullest = np.zeros(orbits)
        np.maximum.at(fullest, orbit(rank[first]), np.bincount(box, share * boxed))
        needs += fullest
    return float(needs.max())
