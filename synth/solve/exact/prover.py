"""Verdicts on points of the step model, and the frontier that they add up to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import count

from synth.collective import Collective
from synth.errors import InputError
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.schedule.checker import check_schedule
from synth.shifts import Shifts
from synth.solve.exact.graph import step_graph
from synth.solve.exact.step_model import StepModel, least_rounds, least_steps
from synth.solve.linear import Status
from synth.topology.model import Cluster
from synth.units import counted

MAX_VARIABLES = 2_000_000

_FIRST_BUDGET = 0.25
_GLANCE_BUDGET = 0.1  # for a point, once one with as many steps and fewer chunks has stayed unknown
_POINT_SHARE = 0.2  # of what is left, for any other point of a frontier

_REVERSE_OF = {Kind.REDUCESCATTER: Kind.ALLGATHER, Kind.REDUCE: Kind.BROADCAST}

# Clause learning alone is quickest on chunks that spread; counted chunks need the LP, and so do proofs.
_CLAUSES = {
    "linearization_level": 0,
    "cp_model_probing_level": 0,
    "symmetry_level": 0,
    "max_presolve_iterations": 1,
    "permute_variable_randomly": True,  # or every seed starts alike, and the GPUs' numbers decide the time
}
_EVERYTHING: dict[str, int] = {}


@dataclass(frozen=True)
class Point:
    """A verdict, what it rests on, and the schedule if there is one."""

    chunks: int
    steps: int
    rounds: int
    status: Status
    reason: str
    schedule: Schedule | None = None


class Prover:
    """Decides points for one collective on one cluster, all within one `budget` of deterministic time."""

    def __init__(
        self, cluster: Cluster, kind: Kind, root: int, budget: float, progress: Callable[[str], None]
    ) -> None:
        if kind in (Kind.ALLREDUCE, Kind.ALLTOALLV):
            instead = "reducescatter and allgather, and add the two" if kind.reduces else "alltoall"
            raise InputError(f"The step model has no {kind}. Ask for {instead}.")
        self.kind, self.left, self.progress = kind, budget, progress
        self.graph = step_graph(cluster).reversed() if kind.reduces else step_graph(cluster)
        self.collective = Collective(_REVERSE_OF.get(kind, kind), cluster.ranks, 1, root)
        self.symmetries = [Shifts.trivial(cluster.ranks)]
        if cluster.symmetry.order > 1 and not kind.rooted:
            self.symmetries.insert(0, cluster.symmetry)
        self.least_steps = least_steps(self.graph, self.collective)

    @cached_property
    def rounds_per_chunk(self) -> float:
        """The bandwidth bound."""
        return least_rounds(self.graph, self.collective, self.symmetries[0])

    def least_rounds(self, chunks: int) -> int:
        return math.ceil(chunks * self.rounds_per_chunk * (1 - 1e-6))

    def decide(self, chunks: int, steps: int, rounds: int, budget: float) -> Point:
        self.progress(f"{counted(chunks, 'chunk')}, {counted(steps, 'step')}, {counted(rounds, 'round')}")
        refuted = Point(chunks, steps, rounds, Status.INFEASIBLE, "the full model has no solution")
        if rounds < steps:
            return replace(refuted, reason="each step lasts at least one round")
        if steps < self.least_steps:
            return replace(refuted, reason=f"a chunk must travel {counted(self.least_steps, 'hop')}")
        if rounds < self.least_rounds(chunks):
            return replace(refuted, reason=f"the links need {chunks * self.rounds_per_chunk:.4g} rounds")
        collective = replace(self.collective, split=chunks)
        for model, status, moves in self._attempts(collective, steps, rounds, budget):
            if status is Status.FEASIBLE:
                schedule = self._schedule(collective, moves, model.symmetry, steps, rounds)
                return Point(chunks, steps, rounds, status, "a checked schedule", schedule)
            if status is Status.INFEASIBLE and model.symmetry.order == 1:
                return refuted
        return replace(refuted, status=Status.UNKNOWN, reason="its share of the budget ran out")

    def frontier(self, chunk_counts: range, only_steps: int | None, only_rounds: int | None) -> list[Point]:
        """For each number of steps that pays, the fewest rounds per chunk, and the verdicts on all better."""
        points: list[Point] = []
        best: Fraction | None = None
        for steps in [only_steps] if only_steps else count(self.least_steps):
            winners: list[Point] = []
            losers: list[Point] = []
            for chunks in chunk_counts:
                if self.left <= 0:
                    rounds = only_rounds or max(steps, self.least_rounds(chunks))
                    end = Point(chunks, steps, rounds, Status.UNKNOWN, "the whole budget ran out here")
                    return [*points, *winners, *losers, end]
                is_hard = any(point.status is Status.UNKNOWN for point in losers)
                for point in self._descent(chunks, steps, best, only_rounds, is_hard):
                    if point.status is Status.FEASIBLE:
                        winners, best = [point], Fraction(point.rounds, chunks)
                    else:
                        losers.append(point)
            points += winners + losers
            hopes = (Fraction(only_rounds or max(steps + 1, self.least_rounds(c)), c) for c in chunk_counts)
            if steps >= (only_rounds or math.inf) or (best and best <= min(hopes)):
                break
        return points

    def _descent(
        self, chunks: int, steps: int, best: Fraction | None, only: int | None, is_hard: bool
    ) -> Iterator[Point]:
        """Points that would beat `best`: feasible ones with ever fewer rounds, then the first that is not."""

        def decide(rounds: int) -> Point:
            budget = max(_GLANCE_BUDGET, 0 if is_hard else self.left * _POINT_SHARE)
            return self.decide(chunks, steps, rounds, budget)

        low = max(steps, self.least_rounds(chunks))
        high = math.ceil(best * chunks) - 1 if best else math.inf
        if only or steps < self.least_steps:
            if not best or low <= (only or low) <= high:
                yield decide(only or low)
            return
        failed = None
        rounds = int(high) if best else low
        while low <= rounds <= min(high, 64 * chunks * steps * math.ceil(self.rounds_per_chunk)):
            point = decide(rounds)
            if point.status is Status.FEASIBLE:
                high = rounds - 1
                yield point
            else:
                failed, low = point, rounds + 1
            rounds = 2 * rounds if high == math.inf else (low + int(high)) // 2
        if failed:
            yield failed

    def _attempts(
        self, collective: Collective, steps: int, rounds: int, budget: float
    ) -> Iterator[tuple[StepModel, Status, Moves]]:
        """Restarts with growing budgets, since the time to a solution varies wildly with the seed."""
        spreads = collective.kind in (Kind.ALLGATHER, Kind.BROADCAST)
        commodities = collective.chunks if spreads else collective.ranks
        if (size := steps * commodities * len(self.graph.src)) > MAX_VARIABLES:
            raise InputError(
                f"This point needs {size:,} variables, past the limit of {MAX_VARIABLES:,}. "
                "Ask for fewer chunks or steps."
            )
        styles = [_CLAUSES, _CLAUSES, _EVERYTHING] if spreads else [_EVERYTHING, _CLAUSES]
        models: dict[Shifts, StepModel] = {}
        open_symmetries, floor = list(self.symmetries), self.left - budget
        for seed in count():
            for symmetry in list(open_symmetries):
                if symmetry not in models:
                    models[symmetry] = StepModel(self.graph, collective, symmetry, steps, rounds)
                limit = min(self.left - floor, _FIRST_BUDGET * 2 ** (seed // len(styles)))
                style = styles[seed % len(styles)]
                status, moves, spent = models[symmetry].solve(limit, random_seed=seed, **style)
                self.left -= max(spent, limit) if status is Status.UNKNOWN else spent
                yield models[symmetry], status, moves
                if status is Status.INFEASIBLE:
                    open_symmetries.remove(symmetry)
                if self.left <= floor:
                    return

    def _schedule(
        self, collective: Collective, moves: Moves, symmetry: Shifts, steps: int, rounds: int
    ) -> Schedule:
        if self.kind.reduces:
            moves = Moves.of(steps - 1 - moves.step, moves.dst, moves.src, moves.chunk, True)
        name = f"exact-{collective.split}-{steps}-{rounds}"
        schedule = Schedule(name, replace(collective, kind=self.kind), moves.sorted(), symmetry)
        check_schedule(schedule)
        return schedule
