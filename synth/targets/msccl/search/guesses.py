"""Which lowering to make next: the formula's favourites, corrected by each price that the model gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from synth.collective import Collective
from synth.costmodel.curve import launch_us
from synth.costmodel.rates import protocol_rates
from synth.errors import LimitError
from synth.protocols import Protocol
from synth.targets.msccl.lowering import Parameters, Room, ScratchError, Sharing
from synth.targets.msccl.search.formula import rough_us
from synth.targets.msccl.search.outline import Outline
from synth.targets.msccl.search.shapes import shapes_for
from synth.topology.model import Cluster

_GUESSES = 96  # for each protocol
_HOPELESS = 2.0  # no guess this much slower than the best is kept
_PER_STEP = 4e-6  # what a step adds to a guess, as a share: of two equal plans, the smaller is better
_USUAL_ERROR = 1.05  # price over guess, where the formula holds
_LIKENESS = 0.5  # of an error, the part that is left after one more parameter has changed
_TEDIUM = 1.02  # counts against a guess near a priced one, so that others get their turn
_WORTH = 1.08  # a guess is tried unless it looks this much slower than the best price


@dataclass(frozen=True, eq=False)
class Guess:
    parameters: Parameters
    time_us: float
    steps: float  # per rank

    def differences(self, other: Guess) -> float:
        """How many parameters differ. Those that only scale the plan count half."""
        theirs = vars(other.parameters)
        changed = [name for name, value in vars(self.parameters).items() if value != theirs[name]]
        return max(1, sum(0.5 if name in ("slices", "blocks", "far_lanes", "lag") else 1 for name in changed))

    def would_share(self, refusal: LimitError, misfit: Guess, misfits: int) -> bool:
        """Whether it should break the same limit. With each misfit, the formula is trusted less."""
        mine, theirs = self.parameters, misfit.parameters
        same_data = (mine.buffered, mine.packed) == (theirs.buffered, theirs.packed)
        if isinstance(refusal, ScratchError):
            return same_data and (mine.sharing is not Sharing.RELAYS or theirs.sharing is Sharing.RELAYS)
        alike = same_data and all(
            vars(mine)[name] == vars(theirs)[name] for name in ("sharing", "stages", "helpers")
        )
        return (alike or misfits > 2) and self.steps >= misfit.steps * (1 - 0.1 * misfits)


def guesses(
    cluster: Cluster, collective: Collective, rows: Outline, room: Room, protocols: Sequence[Protocol]
) -> list[Guess]:
    """The quickest few of each protocol, the quickest first. Those that seem not to fit are left out."""
    found = []
    for protocol, shapes in zip(protocols, shapes_for(collective, rows, room, protocols), strict=True):
        rates = replace(protocol_rates(cluster, protocol), payload_bytes=room.limits.payload_bytes[protocol])
        grid, lanes = shapes.grid, shapes.lanes
        time_us = rough_us(rows, shapes, rates, room.call.size_bytes / collective.buffer_chunks / grid.slices)
        time_us += launch_us(cluster, "stream") + cluster.constant("launch.block_us") * lanes.blocks
        time_us *= 1 + _PER_STEP * lanes.steps
        fitting = np.flatnonzero(lanes.fits)
        for row in fitting[np.unique(time_us[fitting], return_index=True)[1][:_GUESSES]]:
            found.append(Guess(grid.parameters(row, protocol), float(time_us[row]), float(lanes.steps[row])))
    found.sort(key=lambda guess: guess.time_us)
    return [guess for guess in found if guess.time_us < _HOPELESS * found[0].time_us]


def most_promising(waiting: Sequence[Guess], priced: Mapping[Guess, float]) -> Guess | None:
    """The guess to try next, or None if none should beat those that are priced.

    The formula errs alike on like parameters, so each price corrects the guesses near it.
    """
    if not waiting or not priced:
        return waiting[0] if waiting else None
    errors = {guess: time_us / guess.time_us for guess, time_us in priced.items()}
    least = min(*errors.values(), _USUAL_ERROR)

    def hoped_us(guess: Guess) -> float:
        excess = (
            (error * _TEDIUM - least) * _LIKENESS ** int(guess.differences(other) - 1)
            for other, error in errors.items()
        )
        return guess.time_us * (least + max(excess))

    best = min(waiting, key=hoped_us)
    return best if hoped_us(best) < _WORTH * min(priced.values()) else None
