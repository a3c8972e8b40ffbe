"""Synthesize verified collective communication plans for GPU clusters.

Names are imported on first use, so that `import synth` and a table lookup stay quick.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from synth.errors import InfeasibleError, InputError, LimitError, SynthError, TopologyError, VerificationError
from synth.version import __version__ as __version__

if TYPE_CHECKING:
    from synth.fleet.comparison import Column, compare
    from synth.fleet.exports import export
    from synth.fleet.placement import Placement, place
    from synth.importers.loading import cluster
    from synth.jobs.planning import job
    from synth.jobs.result import JobPlan
    from synth.launch.setup import Setup, init
    from synth.planner.calibration import Calibration, calibrate
    from synth.planner.costing import Prediction, cost
    from synth.planner.planning import plan
    from synth.planner.result import Plan
    from synth.planner.verifying import Verdict, verify
    from synth.topology.model import Cluster
    from synth.torch.bench import Measurement as Measurement
    from synth.torch.bench import bench as bench
    from synth.tuning.bundle import Bundle, tune
    from synth.tuning.lookups import Config, lookup

_HOMES = {
    "cluster": "synth.importers.loading",
    "Cluster": "synth.topology.model",
    "plan": "synth.planner.planning",
    "Plan": "synth.planner.result",
    "verify": "synth.planner.verifying",
    "Verdict": "synth.planner.verifying",
    "cost": "synth.planner.costing",
    "Prediction": "synth.planner.costing",
    "calibrate": "synth.planner.calibration",
    "Calibration": "synth.planner.calibration",
    "tune": "synth.tuning.bundle",
    "Bundle": "synth.tuning.bundle",
    "lookup": "synth.tuning.lookups",
    "Config": "synth.tuning.lookups",
    "bench": "synth.torch.bench",
    "Measurement": "synth.torch.bench",
    "init": "synth.launch.setup",
    "Setup": "synth.launch.setup",
    "job": "synth.jobs.planning",
    "JobPlan": "synth.jobs.result",
    "place": "synth.fleet.placement",
    "Placement": "synth.fleet.placement",
    "compare": "synth.fleet.comparison",
    "Column": "synth.fleet.comparison",
    "export": "synth.fleet.exports",
}

__all__ = [
    "Bundle",
    "Calibration",
    "Cluster",
    "Column",
    "Config",
    "InfeasibleError",
    "InputError",
    "JobPlan",
    "LimitError",
    "Placement",
    "Plan",
    "Prediction",
    "Setup",
    "SynthError",
    "TopologyError",
    "Verdict",
    "VerificationError",
    "calibrate",
    "cluster",
    "compare",
    "cost",
    "export",
    "init",
    "job",
    "lookup",
    "place",
    "plan",
    "tune",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("dsl", "torch"):
            return importlib.import_module(f"synth.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'synth' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "Measurement", "bench", "dsl", "torch", "__version__"]
