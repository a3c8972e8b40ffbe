"""How far a measurement at an unseen site may lie from a prediction. Free of numpy, for quick lookups."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from synth.topology.schema import Constant

TOO_CLOSE = "too close to call: measure it"

LEAST_SPEEDUP = 1.005  # less is printed as 1.00x, and called no gain
LARGE_BYTES = 16 << 20
RATIOS = {"one node": (0.83, 1.28), "network, small": (0.73, 2.49), "network, large": (0.86, 1.55)}
"""Measured over predicted times, with each site left out of the fit. `benchmarks/accuracy.py` prints them."""

# No data can show these two. Each adds to the power to which the ratios are raised.
_ASSUMED = 0.5
_EACH_DOUBLING = 0.1
_MOST_RANKS = 72  # in any published sweep


def regime(nodes: int, size_bytes: float) -> str:
    return "one node" if nodes == 1 else "network, large" if size_bytes >= LARGE_BYTES else "network, small"


@dataclass(frozen=True, slots=True)
class Spread:
    """Of the predictions for one target on one cluster."""

    nodes: int
    power: float

    @staticmethod
    def of(constants: Mapping[str, Constant], target: str, ranks: int, nodes: int) -> Spread:
        """Wider if nothing was fitted for the GPU, the network or the target, and beyond the data."""
        prefixes = ["launch.graph_us", f"{target}.", *["network."] * (nodes > 1)]
        bases = ({each.basis for name, each in constants.items() if name.startswith(p)} for p in prefixes)
        unfitted = sum(bool(some) and "fitted" not in some for some in bases)
        doublings = max(math.log2(ranks / _MOST_RANKS), 0)
        return Spread(nodes, 1 + _ASSUMED * unfitted + _EACH_DOUBLING * doublings)

    def around(self, time_us: float, size_bytes: float) -> tuple[float, float]:
        """The interval that holds 80% of measurements."""
        low, high = RATIOS[regime(self.nodes, size_bytes)]
        return time_us * low**self.power, time_us * high**self.power


def is_too_close(time_us: float, time_high_us: float, baseline_us: float | None) -> bool:
    """Whether a gain is predicted, but the interval includes none."""
    return baseline_us is not None and 0 < LEAST_SPEEDUP * time_us <= baseline_us <= time_high_us
