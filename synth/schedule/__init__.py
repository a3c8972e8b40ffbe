"""The runtime-neutral plan, its checker and its file format."""

from synth.schedule.model import Moves, Schedule

__all__ = ["Moves", "Schedule"]
