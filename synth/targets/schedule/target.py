"""The `schedule` target: priced on links alone, and checked in compact form."""

from __future__ import annotations

from synth.costmodel.curve import Curve
from synth.costmodel.links import analyse_schedule
from synth.schedule import Schedule
from synth.targets.call import Call
from synth.targets.schedule_file import ScheduleFile
from synth.targets.target import Compiled, Lowering
from synth.topology.model import Cluster


class Links(ScheduleFile):
    ranged = True

    def fits(self, chunks: int, call: Call) -> bool:
        return chunks <= call.elements

    def compile(self, cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Compiled:
        curve, chunks = self.price(cluster, schedule), schedule.collective.buffer_chunks
        return Compiled(self, cluster, schedule, {}, curve, lambda: schedule, chunks)

    def price(
        self, cluster: Cluster, program: Schedule, launch: str = "stream", queue_pairs: int = 1
    ) -> Curve:
        return analyse_schedule(cluster, program)
