"""What the targets share whose program is the schedule itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from synth.arrays import Ints, group_rows
from synth.costmodel.dense import flows_of
from synth.costmodel.links import chunk_shares, switch_fans
from synth.errors import VerificationError
from synth.schedule import Schedule
from synth.schedule.checker import check_schedule
from synth.schedule.phased import PhasedSchedule
from synth.schedule.stored import encode_schedule, from_fields
from synth.shifts import Shifts
from synth.targets.call import Finding
from synth.targets.plan_file import PlanFile
from synth.targets.target import Facts, Sends, Target, check_cluster, check_switch
from synth.topology.model import Cluster


class ScheduleFile(Target[Schedule]):
    format = "a schedule"
    uneven = True

    def verify(
        self,
        program: Schedule,
        cluster: Cluster | None,
        size_bytes: int | None = None,
        same_bits: bool = False,
    ) -> list[Finding]:
        try:
            check_schedule(program)
        except VerificationError as error:
            return [Finding("schedule", str(error))]
        if cluster is None:
            return []
        faults = check_cluster(cluster, program.collective.ranks, _pairs(program, cluster))
        return faults or check_switch(cluster, program.switch_groups.values())

    def require_priceable(self, program: Schedule) -> None:
        if not isinstance(program, PhasedSchedule):
            moves, collective = program.moves, program.collective
            has_ranks = (np.maximum(moves.src, moves.dst) < collective.ranks) & (moves.src != moves.dst)
            if (has_ranks & (moves.chunk < collective.chunks)).all():
                return
        if self.verify(program, None):
            raise VerificationError("The plan is faulty, so it has no time. See synth verify.")

    def describe(self, program: Schedule) -> Facts:
        collective, size_bytes = program.collective, None
        if (pieces := collective.pieces) is not None:
            size_bytes = int(np.bincount(pieces.origin, pieces.length_bytes).max(initial=1))
        return Facts(collective.kind, collective.root, size_bytes=size_bytes)

    def sends(self, cluster: Cluster, program: Schedule) -> Sends:
        if np.array_equal(program.symmetry.grid, cluster.symmetry.grid):
            moves, symmetry = program.by_sender, program.symmetry
        else:
            moves, symmetry = program.expanded.moves, Shifts.trivial(cluster.ranks)
        share = chunk_shares(program.collective, moves.chunk) / np.maximum(-switch_fans(program, moves), 1)
        return Sends(moves.step, moves.src, moves.dst, share, moves.reduces, symmetry)

    def write(self, program: Schedule, stream: BinaryIO) -> None:
        stream.write(encode_schedule(program))

    def recognize(self, file: PlanFile) -> str | None:
        return (
            self.name
            if file.has_key("moves") or (file.has_key("format") and not file.has_key("program"))
            else None
        )

    def read(self, file: PlanFile) -> Schedule:
        return from_fields(file.fields, file.path)


def _pairs(schedule: Schedule, cluster: Cluster) -> Iterator[tuple[Ints, Ints]]:
    """The ranks that talk, in batches. If the cluster has the same symmetry, one pair per orbit will do."""
    if isinstance(schedule, PhasedSchedule):
        flows = flows_of(cluster, schedule)
        rows = group_rows(flows.src, flows.dst)[0]
        for some in np.array_split(rows, 1 + (len(rows) >> 16)):
            yield flows.src[some], flows.dst[some]  # paths are the same both ways
        return
    moves, symmetry = schedule.by_sender, schedule.symmetry
    rows = group_rows(moves.src, moves.dst)[0]
    shifts = 1 if np.array_equal(symmetry.grid, cluster.symmetry.grid) else symmetry.order
    for shift in np.array_split(np.arange(shifts)[:, None], 1 + (shifts * len(rows) >> 20)):
        yield symmetry.apply(shift, moves.src[rows]).ravel(), symmetry.apply(shift, moves.dst[rows]).ravel()
