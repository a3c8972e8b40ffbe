"""The `schedule` target: the plan as it is, priced on links alone and checked in compact form."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from synth.costmodel.links import analyse_schedule
from synth.errors import VerificationError
from synth.planner.backend import Lowering, Realization
from synth.schedule import Schedule
from synth.schedule.checker import check_schedule
from synth.schedule.stored import encode_schedule
from synth.targets.call import Call, Finding
from synth.topology.model import Cluster


def max_peers(cluster: Cluster, call: Call) -> int | None:
    return None


def fits(chunks: int, call: Call) -> bool:
    return chunks <= call.elements


def realizations(cluster: Cluster, schedule: Schedule, call: Call, tries: int) -> Iterator[Realization]:
    yield realize(cluster, schedule, call, {})


def realize(cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Realization:
    return Realization(
        schedule=schedule,
        lowering={},
        curve=analyse_schedule(cluster, schedule),
        protocol=None,
        channels=0,
        blocks=0,
        multiple_of_elements=schedule.collective.buffer_chunks,
        scratch_share=0.0,
        program=schedule,
        verify=partial(schedule_findings, schedule),
        write=partial(write_schedule, schedule),
    )


def schedule_findings(schedule: Schedule) -> list[Finding]:
    try:
        check_schedule(schedule)
    except VerificationError as error:
        return [Finding("data", str(error))]
    return []


def write_schedule(schedule: Schedule, stream: BinaryIO) -> None:
    stream.write(encode_schedule(schedule))
