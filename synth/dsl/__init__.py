"""Write an algorithm by copying and reducing chunks in plain Python."""

from synth.dsl.algorithm import Algorithm
from synth.dsl.loading import load

__all__ = ["Algorithm", "load"]
