"""Many schedules race for one budget. The cost model is the only judge.

The search never knows its effort: it only gets one allowance after another. So more effort does all that less
effort did, and then goes on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from synth.costmodel.links import analyse_schedule, busiest_link
from synth.errors import LimitError, VerificationError
from synth.schedule import Schedule
from synth.solve.solver import Solver
from synth.solve.switching import with_switched
from synth.table import EFFORTS, parse_effort
from synth.targets.call import Call
from synth.targets.registry import target_for
from synth.targets.target import Compiled

Progress = Callable[[str, float | None], None]
"""Told what is going on and, if known, the share of the work that is done."""

ALLOWANCES = (600, 2400, 25_000)
"""The work that is done by the end of each effort. Past 64 GPUs, it grows with their fourth root."""

OBJECTIVES = ("time", "links")

_SOLVER_SHARE = {"time": 0.4, "links": 0.7}  # of an allowance, while there are lowerings to try
_THOROUGH = 10  # the last allowance also runs a solver that may work so much harder
_BYTES_DOMINATE = 0.85  # of the price on links alone
_EQUALLY_LIGHT = 1.015
_LITTLE_LEFT = 1.045  # times the best price on links alone
_PATIENCE = 0.15  # of an allowance: so long may a plan with little left to gain go without gaining
_GAIN = 0.998  # a try gains if it brings the time under this share
_NEAR = 1.1  # a schedule that cannot hope for this multiple of the best time gets no more tries


@dataclass(frozen=True)
class Candidate:
    """One line of `plan --explain`."""

    algorithm: str
    chunks: int
    steps: int
    lowering: str
    time_us: float | None  # predicted; None if it was not lowered
    links_us: float  # predicted on links alone
    outcome: str


@dataclass(eq=False)
class _Entrant:
    """A schedule, and how its lowerings have fared."""

    schedule: Schedule
    links_us: float
    load_us: float  # of its busiest link
    lowerings: Iterator[Compiled] | None = None
    best: Compiled | None = None
    time_us: float = math.inf
    tries: int = 0
    stale: int = 0  # tries since the last gain
    work: float = 0.0
    ended: bool = False
    refusal: LimitError | None = None

    def hope_us(self, leader: _Entrant, begun: list[str]) -> float:
        """Decides whose turn it is, never who wins. Lowerings shrink only what is added to the links' time.

        Hope fades with each try. A new schedule has less of it for each that was `begun`, and much less for
        each of its own algorithm, so that near-duplicates wait. The factors were tuned on seeded requests.
        """
        if self.best:
            added_us, share = self.time_us - self.links_us, 4 / (4 + self.tries + self.work / 100)
        else:
            crowd = 3 * begun.count(self.schedule.algorithm) + 0.4 * len(begun)
            added_us, share = leader.time_us - leader.links_us, 0.85 / (1 + crowd)
        return (self.links_us + added_us * (1 - share)) * (1 + 0.003 * self.stale)


@dataclass(eq=False)
class Search:
    """The plans for one call."""

    solver: Solver
    call: Call
    effort: str = "normal"
    objective: str = "time"
    progress: Progress = lambda _what, _share: None
    under_us: float = math.inf  # slower plans are of no use
    entrants: dict[object, _Entrant] = field(default_factory=dict)
    _idle_work: float = 0.0  # on lowerings, since the best plan last gained

    def run(self, given: Iterable[Schedule] | None = None) -> Iterator[Compiled]:
        """Each lowering that it tries, of the solver's schedules or of the `given` ones."""
        solver, call, budget = self.solver, self.call, self.solver.budget
        target, start, solved = target_for(call.target), budget.spent, 0.0
        fits, max_peers = partial(target.fits, call=call), target.max_peers(solver.cluster, call)

        def solved_by(solver: Solver) -> Iterator[Schedule]:
            found = solver.schedules(call.size_bytes, fits, max_peers, target.ranged)
            return with_switched(solver.cluster, found, target.lone_sums) if target.switches else found

        coming = solved_by(solver) if given is None else iter(given)
        scale, more = (min(max(solver.cluster.ranks, 64), 1024) / 64) ** 0.25, True
        allowances = [work * scale for work in ALLOWANCES[: 1 + EFFORTS.index(parse_effort(self.effort))]]
        self.progress("Routing", None)
        for level, allowance in enumerate(allowances):
            if level == 2 and given is None:
                thorough = replace(solver, thoroughness=_THOROUGH)
                coming, more = chain(coming, solved_by(thorough)), True
            while not self._has_answer or budget.lasts(start + allowance):
                entrant, before = self._next(start + allowance - budget.spent, allowance), budget.spent
                is_solvers_turn = solved < _SOLVER_SHARE[self.objective] * allowance
                if more and (entrant is None or (is_solvers_turn and budget.lasts())):
                    if more := (schedule := next(coming, None)) is not None:
                        self._enter(schedule)
                    solved += budget.spent - before
                elif entrant:
                    done = min(1, (before - start) / allowances[-1])
                    self.progress(f"Lowering {entrant.schedule.algorithm}", done)
                    yield from self._try(entrant)
                else:
                    break
        if given is None and not self._has_answer:
            for schedule in solver.fallback(fits):
                yield from self.run([schedule])

    def add(self, compiled: Compiled) -> None:
        """A plan that is known already."""
        entrant = self._enter(compiled.schedule)
        if (time_us := compiled.time_us(self.call.size_bytes)) < entrant.time_us:
            entrant.best, entrant.time_us = compiled, time_us

    def winner(self) -> tuple[Compiled, list[str]]:
        """The best plan that passes its verifier, and the warnings about it."""
        warnings: list[str] = []
        self.progress("Verifying", None)
        while (leader := self._leader) and leader.best:
            findings = leader.best.verify()
            if not (faults := [finding for finding in findings if not finding.warning]):
                return leader.best, warnings + [
                    each.message[0].upper() + each.message[1:] for each in findings
                ]
            leader.best, leader.refusal = None, LimitError("faulty")
            warnings.append(f"A faulty candidate was dropped, which is a bug in synth: {faults[0]}")
        if warnings:
            raise VerificationError(warnings[0])
        refused = min(self.entrants.values(), key=lambda entrant: (not entrant.refusal, entrant.links_us))
        raise refused.refusal or LimitError()

    def candidates(self) -> list[Candidate]:
        leader = self._leader
        ranked = sorted(
            self.entrants.values(), key=lambda each: (each is not leader, each.time_us, each.links_us)
        )
        return [self._candidate(entrant, ranked[0]) for entrant in ranked]

    @property
    def _has_answer(self) -> bool:
        return any(entrant.best or entrant.links_us >= self.under_us for entrant in self.entrants.values())

    @property
    def _leader(self) -> _Entrant | None:
        return min(
            self._eligible(each for each in self.entrants.values() if each.best),
            key=lambda each: each.time_us,
            default=None,
        )

    def _eligible(self, entrants: Iterable[_Entrant]) -> list[_Entrant]:
        """Under the objective `links`, a message whose bytes dominate takes only the lightest schedules."""
        entrants = list(entrants)
        if self.objective == "links" and entrants:
            lightest_us = min(each.load_us for each in entrants)
            if lightest_us > _BYTES_DOMINATE * min(each.links_us for each in entrants):
                return [each for each in entrants if each.load_us <= lightest_us * _EQUALLY_LIGHT]
        return entrants

    def _enter(self, schedule: Schedule) -> _Entrant:
        cluster, size_bytes = self.solver.cluster, self.call.size_bytes
        schedule = schedule if target_for(self.call.target).switches else schedule.without_switch()
        key = schedule.collective.split, *(hash(column.tobytes()) for column in schedule.columns)
        if key not in self.entrants:
            self.solver.budget.spend(5 + schedule.rows / 1000)
            load_us = busiest_link(cluster, schedule)[0] * size_bytes if self.objective == "links" else 0.0
            self.entrants[key] = _Entrant(
                schedule, float(analyse_schedule(cluster, schedule).time_us(size_bytes)), load_us
            )
        return self.entrants[key]

    def _next(self, work: float, allowance: float) -> _Entrant | None:
        """The one that may yet become quickest, among those whose next try the work would cover."""
        standing = self._eligible(each for each in self.entrants.values() if not each.refusal)
        leader = min(standing, key=lambda each: (each.time_us, each.links_us), default=None)
        if leader is None or leader.best is None:
            return leader if leader and leader.links_us < self.under_us else None
        is_near = leader.time_us < _LITTLE_LEFT * min(each.links_us for each in standing)
        if is_near and self._idle_work > _PATIENCE * allowance:
            return None
        begun = [each.schedule.algorithm for each in standing if each.tries]
        to_beat_us, usual_work = min(leader.time_us, self.under_us), leader.work / max(leader.tries, 1)
        hopes_us = {
            each: each.hope_us(leader, begun)
            for each in standing
            if not each.ended and each.links_us < to_beat_us
            if (each.work / each.tries if each.tries else usual_work) <= work
        }
        best = min(hopes_us, key=hopes_us.__getitem__, default=None)
        return best if best and hopes_us[best] < _NEAR * to_beat_us else None

    def _try(self, entrant: _Entrant) -> Iterator[Compiled]:
        solver, before, leader = self.solver, self.solver.budget.spent, self._leader
        try:
            if entrant.lowerings is None:
                near = entrant.best or (leader.best if leader else None)
                entrant.lowerings = target_for(self.call.target).candidates(
                    solver.cluster, entrant.schedule, self.call, solver.budget, near
                )
            compiled = next(entrant.lowerings, None)
        except LimitError as refusal:
            compiled, entrant.refusal = None, None if entrant.best else refusal.with_traceback(None)
        entrant.tries, entrant.work = entrant.tries + 1, entrant.work + solver.budget.spent - before
        entrant.ended = compiled is None
        self._idle_work += solver.budget.spent - before
        if compiled:
            time_us = compiled.time_us(self.call.size_bytes)
            if leader is None or time_us < _GAIN * leader.time_us:
                self._idle_work = 0.0
            entrant.stale = 0 if time_us < _GAIN * entrant.time_us else entrant.stale + 1
            if time_us < entrant.time_us:
                entrant.best, entrant.time_us = compiled, time_us
            yield compiled

    def _candidate(self, entrant: _Entrant, winner: _Entrant) -> Candidate:
        schedule, best = entrant.schedule, entrant.best
        if best is None:
            untried = (
                "slower on links alone" if entrant.links_us >= winner.time_us else "not tried at this effort"
            )
            outcome = str(entrant.refusal or untried)
        elif entrant.time_us < winner.time_us:
            outcome = f"{1 - entrant.time_us / winner.time_us:.1%} quicker, but the objective is links"
        else:
            verdict = "chosen" if entrant is winner else f"{entrant.time_us / winner.time_us - 1:.1%} slower"
            outcome = f"{verdict}; held back by {best.curve.bottleneck(self.call.size_bytes)}"
        lowering = " ".join(f"{name}={value}" for name, value in best.lowering.items()) if best else ""
        shape = schedule.algorithm, schedule.collective.buffer_chunks, schedule.hops
        return Candidate(*shape, lowering, entrant.time_us if best else None, entrant.links_us, outcome)
