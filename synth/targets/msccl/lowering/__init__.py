"""From a schedule to a program for an MSCCL runtime. `passes` lists the passes."""

from synth.targets.msccl.lowering.parameters import Parameters, Room, Sharing
from synth.targets.msccl.lowering.passes import Lowerer

__all__ = ["Lowerer", "Parameters", "Room", "Sharing"]
