"""The `torch` target: the schedule itself, priced as `synth.torch` runs it.

It has no parameters. The pace follows from the cluster, the schedule and the size of each call.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from synth.arrays import group_rows, row_keys
from synth.budget import Budget
from synth.collective import EVERY
from synth.costmodel.curve import Curve
from synth.costmodel.links import chunk_shares
from synth.errors import InputError, LimitError
from synth.schedule import Schedule
from synth.targets.call import Call
from synth.targets.schedule_file import ScheduleFile
from synth.targets.target import Compiled, Lowering
from synth.targets.torch.alignment import align
from synth.targets.torch.pricing import analyse_stages, price_stages
from synth.targets.torch.program import Pace
from synth.topology.model import Cluster
from synth.units import format_size


class Torch(ScheduleFile):
    def max_peers(self, cluster: Cluster, call: Call) -> int | None:
        if call.protocol is not None:
            raise InputError("The torch target leaves the protocol to its backend. Leave --protocol out.")
        return None

    def fits(self, chunks: int, call: Call) -> bool:
        return True

    def candidates(
        self, cluster: Cluster, schedule: Schedule, call: Call, budget: Budget, near: Compiled | None = None
    ) -> Iterator[Compiled]:
        """The schedule with its own steps, or with its slowest moves gathered into few: the quicker."""
        options = [self.compile(cluster, each, call, {}) for each in _stagings(cluster, schedule)]
        budget.spend(len(options) * (15 + len(schedule.moves) / 700))
        limit_bytes = math.inf if call.max_scratch_bytes is None else call.max_scratch_bytes
        if (scratch_bytes := min(each.scratch_share for each in options) * call.max_bytes) > limit_bytes:
            raise LimitError(
                f"The plan needs {format_size(scratch_bytes)} of scratch memory per rank, and the limit is "
                f"{format_size(limit_bytes)}. Raise --max-scratch."
            )
        fitting = [each for each in options if each.scratch_share * call.max_bytes <= limit_bytes]
        yield min(fitting, key=lambda each: each.time_us(call.size_bytes))

    def compile(self, cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Compiled:
        prices = price_stages(cluster, schedule)
        scratch = _scratch_share(schedule, prices.best(call.max_bytes).pace)
        return Compiled(self, cluster, schedule, {}, prices.curve(), lambda: schedule, scratch_share=scratch)

    def launch_us(self, cluster: Cluster, launch: str) -> float:
        return cluster.constant("torch.stage_us")

    def price(
        self, cluster: Cluster, program: Schedule, launch: str = "stream", queue_pairs: int = 1
    ) -> Curve:
        return analyse_stages(cluster, program)


def _stagings(cluster: Cluster, schedule: Schedule) -> Iterator[Schedule]:
    yield schedule
    moves = schedule.by_chunk
    if len(moves) and schedule.collective.pieces is None:
        first, pair = group_rows(moves.src, moves.dst)
        kind = cluster.paths(moves.src[first], moves.dst[first]).kind
        if kind.min() < kind.max():
            aligned = align(schedule, (kind == kind.max())[pair])
            if not np.array_equal(aligned.moves.step, moves.step):
                yield aligned


def _scratch_share(schedule: Schedule, pace: Pace) -> float:
    """What a rank relays, and its fullest inbox and outbox. A stage holds one slice each of several steps."""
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
        (moves.src, pace.packed),
        (moves.dst, pace.packed | moves.reduces | np.isin(arriving, leaving)),
    ):
        first, box = group_rows(moves.step, orbit(rank))
        fullest = np.zeros(orbits)
        np.maximum.at(fullest, orbit(rank[first]), np.bincount(box, share * boxed))
        needs += np.minimum(fullest, np.bincount(orbit(rank), share * boxed, orbits) / pace.slices)
    return float(needs.max())
