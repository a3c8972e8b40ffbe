"""From a schedule to a program for an MSCCL runtime. `passes` lists the passes."""

from synth.targets.msccl.lowering.parameters import Parameters, Room, ScratchError, Sharing
from synth.targets.msccl.lowering.passes import Lowerer, is_small

__all__ = ["Lowerer", "Parameters", "Room", "ScratchError", "Sharing", "is_small"]
