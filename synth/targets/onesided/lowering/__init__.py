"""From a schedule to a one-sided program.

1. `placement` gives every value a place, and one task that makes it and hands it to all who need it.
2. `tasks` cuts those to what the runtime can do, finds what each must follow, and joins neighbouring chunks.
3. `blocks` deals the tasks out to thread blocks, and makes each dependency a `Sync`, or a signal and a wait.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from synth.arrays import Bools, Ints
from synth.errors import LimitError
from synth.schedule import Schedule
from synth.targets.onesided.lowering.blocks import assemble
from synth.targets.onesided.lowering.options import Abilities, Parameters
from synth.targets.onesided.lowering.placement import Placement
from synth.targets.onesided.lowering.tasks import ordered_tasks
from synth.targets.onesided.program import Program, without_collector

__all__ = ["Abilities", "Parameters", "lower"]

Far = Callable[[Ints, Ints], Bools]
"""Which pairs of ranks cannot map each other's memory."""


@without_collector()
def lower(
    schedule: Schedule, abilities: Abilities, parameters: Parameters, in_place: bool, far: Far | None = None
) -> Program:
    """One lane, or a `LimitError`. Without a switch or with packets, switched moves go from peer to peer."""
    if schedule.collective.pieces is not None:
        raise LimitError("One-sided plans have equal chunks. Use --target torch for an uneven all-to-all.")
    moves = schedule.expanded.moves
    first, transfer = moves.transfers()
    port = far(moves.src[first], moves.dst[first])[transfer] if far else np.zeros(len(moves), bool)
    abilities.require(parameters, ports=bool(port.any()))
    placement = Placement(schedule, abilities, parameters, in_place, port)
    tasks, frame = ordered_tasks(placement)
    return assemble(frame, tasks, abilities, parameters)
