"""What the schedules share that need no symmetry, and yet do not grow with the square of the ranks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.arrays import Floats, Ints, freeze
from synth.errors import LimitError
from synth.kinds import Kind
from synth.schedule.model import Schedule
from synth.shifts import Shifts

MAX_MOVES = 1 << 23  # that are ever listed
ROOT, NO_MEMBER = -1, -2


@dataclass(frozen=True, eq=False)
class Columns:
    """A table whose fields are read-only columns of integers."""

    def __post_init__(self) -> None:
        freeze(self)

    @property
    def columns(self) -> tuple[Ints, ...]:
        return tuple(vars(self).values())


@dataclass(frozen=True, eq=False)
class Flows:
    """What each phase sends between two ranks, as columns, and how deep the trees there are."""

    phase: Ints
    src: Ints
    dst: Ints
    chunks: Floats
    messages: Floats
    meeting: Ints  # flows of one phase and group have the same
    depth: Ints  # of each meeting: its deepest tree
    largest: Ints  # of each meeting: the chunks of its largest transfer
    connections: Floats | None = None  # that each flow stands for; by default, one


class PhasedSchedule(Schedule):
    """Chunks travel in phases, each along trees over small groups of ranks."""

    parents: Ints  # [tree, member]: a member, ROOT, or NO_MEMBER where the groups that use it have none

    def _keep(self, **given: object) -> None:
        vars(self).update(given)
        vars(self).update(symmetry=Shifts.trivial(self.collective.ranks), switch_groups={})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.algorithm!r}, {self.collective})"

    @property
    def first_steps(self) -> Ints:
        """Of each phase of a pass, and the steps of them all."""
        raise NotImplementedError

    @property
    def passes(self) -> list[bool]:
        """Of each pass over the phases: whether it runs backwards, summing."""
        kind = self.collective.kind
        return [True, False] if kind is Kind.ALLREDUCE else [kind.reduces]

    @cached_property
    def depths(self) -> Ints:
        """[tree, member]: its hops from the root. In a cycle, more than there are members."""
        depths, above = (self.parents >= 0).astype(np.int64), self.parents
        for _ in range(self.parents.shape[1].bit_length()):  # each round looks twice as far up
            if (above < 0).all():
                break
            depths += (above >= 0) * np.take_along_axis(depths, above.clip(0), 1)
            above = np.where(above >= 0, np.take_along_axis(above, above.clip(0), 1), ROOT)
        return depths

    @cached_property
    def hops(self) -> int:
        """At most: a phase counts as its deepest tree."""
        return int(self.first_steps[-1]) * len(self.passes)

    @cached_property
    def expanded(self) -> Schedule:
        return Schedule.whole(self.algorithm, self.collective, self.moves.sorted())

    def without_switch(self) -> Schedule:
        return self


def require_listable(moves: int) -> None:
    if moves > MAX_MOVES:
        raise LimitError(
            f"This schedule has some {moves:,} moves, and at most {MAX_MOVES:,} can be listed, "
            "as running or drawing it would need. It can be verified and priced."
        )
