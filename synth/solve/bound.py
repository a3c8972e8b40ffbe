"""The bandwidth bound on its own, for callers that make no plan."""

from __future__ import annotations

from synth.kinds import Kind
from synth.solve.solver import Solver
from synth.topology.model import Cluster


def bound(cluster: Cluster, kind: Kind, root: int = 0) -> float:
    """Microseconds for each byte of the message, below which no plan can go."""
    return Solver(cluster, kind, root).bound_us_per_byte
