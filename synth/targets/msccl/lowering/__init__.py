"""From a schedule to a program for an MSCCL runtime. `passes` lists the passes."""

from synth.targets.msccl.lowering.parameters import CallLimits, Parameters, Sharing
from synth.targets.msccl.lowering.passes import Lowerer

__all__ = ["CallLimits", "Lowerer", "Parameters", "Sharing"]
