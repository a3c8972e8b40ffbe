"""The solver's schedules, lowered in the order of their price on links, and judged by the cost model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from synth.costmodel.links import analyse_schedule, busiest_link
from synth.errors import LimitError, VerificationError
from synth.kinds import Kind
from synth.schedule import Schedule
from synth.solve.budget import Effort, Stop
from synth.solve.sketch import Sketch
from synth.solve.solver import Solver
from synth.targets.call import Call
from synth.targets.registry import target_for
from synth.targets.target import Compiled
from synth.topology.model import Cluster

Progress = Callable[[str, float | None], None]
"""Told what is going on and, if known, the share of the work that is done."""

_MOVES_PER_LOWERING = 60_000  # a larger schedule uses up more than one of the effort's lowerings
_BYTES_DOMINATE = 0.85  # of the price on links alone
_EQUALLY_LIGHT = 1.015
_NEAR = 1.1  # a lowering within this of the best time may yet win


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


@dataclass(frozen=True, eq=False)
class Outcome:
    winner: Compiled
    candidates: list[Candidate]
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class _Trial:
    schedule: Schedule
    links_us: float
    compiled: Compiled | None = None
    time_us: float = math.inf
    reason: str | LimitError = ""  # why it was not compiled

    def lowered(self, compiled: Compiled, call: Call) -> _Trial:
        return replace(self, compiled=compiled, time_us=float(compiled.curve.time_us(call.size_bytes)))


class Search:
    """Plans for one collective on one cluster. It remembers the solver's work from call to call.

    The quickest prediction wins. With `links_first`, which is for comparing with a machine's optimum, a
    large message takes the quickest among the plans whose busiest link is lightest.
    """

    def __init__(
        self,
        cluster: Cluster,
        kind: Kind,
        *,
        root: int = 0,
        effort: str = "normal",
        sketch: Sketch | None = None,
        time_limit_s: float | None = None,
        links_first: bool = False,
        progress: Progress = lambda _what, _share: None,
    ) -> None:
        self.cluster, self.effort, self.progress = cluster, Effort.named(effort), progress
        self.stop, self.links_first = Stop(time_limit_s), links_first
        self.solver = Solver(cluster, kind, root, self.effort, sketch, self.stop)

    @property
    def stopped(self) -> bool:
        """Whether the clock or Ctrl-C cut any work short, so that another run may give another plan."""
        return self.stop.cut_short

    def schedules(self, call: Call) -> list[Schedule]:
        target = target_for(call.target)
        max_peers = target.max_peers(self.cluster, call)
        self.progress("Routing", None)
        return self.solver.schedules(call.size_bytes, partial(target.fits, call=call), max_peers)

    def candidates(self, call: Call, under_us: float = math.inf) -> list[Compiled]:
        """All that `best` would compare, unverified, except those that links alone put over `under_us`."""
        trials = self._trials(self.schedules(call), call, under_us)
        return [trial.compiled for trial in trials if trial.compiled]

    def best(self, call: Call) -> Compiled:
        """The quickest plan, verified."""
        return self.solve(call).winner

    def solve(self, call: Call) -> Outcome:
        """The outcome of the solver's schedules or, if the target can take none, of its frugal ones."""
        schedules = self.schedules(call)
        try:
            return self.run(call, schedules)
        except LimitError:
            with suppress(LimitError):
                if frugal := self.solver.frugal_schedules(partial(target_for(call.target).fits, call=call)):
                    return self.run(call, frugal)
            raise

    def run(self, call: Call, schedules: Sequence[Schedule]) -> Outcome:
        """The quickest verified plan of these schedules, and what became of the others."""
        trials = self._trials(schedules, call, math.inf)
        standing, warnings = [trial for trial in trials if trial.compiled], []
        if not standing:
            raise next(trial.reason for trial in trials if isinstance(trial.reason, LimitError))
        self.progress("Verifying", None)
        while standing:
            winner = self._quickest(standing, call)
            assert winner.compiled
            findings = winner.compiled.verify()
            faults = [finding for finding in findings if not finding.warning]
            if not faults:
                warnings += [finding.message[0].upper() + finding.message[1:] for finding in findings]
                candidates = [_candidate(trial, winner, standing, call) for trial in trials]
                candidates.sort(key=lambda c: (not c.outcome.startswith("chosen"), c.time_us or math.inf))
                return Outcome(winner.compiled, candidates, warnings)
            standing.remove(winner)
            warnings.append(f"A faulty candidate was dropped, which is a bug in synth: {faults[0]}")
        raise VerificationError(warnings[0])

    def _trials(self, schedules: Sequence[Schedule], call: Call, under_us: float) -> list[_Trial]:
        """Lower each schedule once, then the promising ones in further ways, and then refine the best."""
        trials, further = self._first(schedules, call, under_us)
        spent = sum(trial.compiled.work for trial in trials if trial.compiled)
        trials += self._further(further, call, self.effort.exploration - spent)
        refinable = [trial for trial in trials if trial.compiled and trial.compiled.refinements]
        return [*trials, *self._refined(refinable, call, under_us)]

    def _first(
        self, schedules: Sequence[Schedule], call: Call, under_us: float
    ) -> tuple[list[_Trial], dict[_Trial, Iterator[Compiled]]]:
        """A trial of each schedule, and the further lowerings that the budget allows after it."""
        target, effort = target_for(call.target), self.effort
        trials, further = [], {}
        priced = self._priced(schedules, call)
        lowered, budget, best_us = 0, float(effort.schedules * effort.lowerings), math.inf
        for schedule, links_us in priced:
            weight = max(1, len(schedule.moves) * schedule.symmetry.order / _MOVES_PER_LOWERING)
            if links_us >= min(under_us, best_us):
                trials.append(_Trial(schedule, links_us, reason="slower on links alone"))
                continue
            if lowered and (lowered >= effort.schedules or budget < weight or self.stop.due()):
                trials.append(_Trial(schedule, links_us, reason="not tried at this effort"))
                continue
            self.progress(f"Lowering {schedule.algorithm}", lowered / min(len(priced), effort.schedules))
            tries = max(1, min(effort.lowerings, int(budget / weight / 2)))
            try:
                candidates = target.candidates(self.cluster, schedule, call, tries)
                trial = _Trial(schedule, links_us).lowered(next(candidates), call)
            except LimitError as error:
                trials.append(_Trial(schedule, links_us, reason=error.with_traceback(None)))
                continue
            lowered, budget, best_us = lowered + 1, budget - tries * weight, min(best_us, trial.time_us)
            trials.append(trial)
            if tries > 1:
                further[trial] = candidates
        return trials, further

    def _further(
        self, further: dict[_Trial, Iterator[Compiled]], call: Call, budget: float
    ) -> Iterator[_Trial]:
        """The schedule that began best goes first, since large programs soon use up the budget."""
        for first in sorted(further, key=lambda trial: trial.time_us):
            others, last = further.pop(first), first.compiled
            self.progress(f"Lowering {first.schedule.algorithm} in other ways", None)
            while last and budget >= last.work and not self.stop.due() and (last := next(others, None)):
                budget -= last.work
                yield first.lowered(last, call)

    def _refined(self, standing: list[_Trial], call: Call, under_us: float) -> Iterator[_Trial]:
        """Search around the winner, and then around the best of each schedule that comes near it."""
        budget = float(self.effort.refinement)
        while standing:
            leader = self._quickest(standing, call)
            standing = [trial for trial in standing if trial.schedule is not leader.schedule]
            best = leader.compiled
            assert best
            assert best.refinements
            if leader.time_us > _NEAR * under_us:
                return
            self.progress(f"Refining {leader.schedule.algorithm}", 1 - budget / self.effort.refinement)
            tries = best.refinements(best)
            while budget >= best.work and not self.stop.due() and (tried := next(tries, None)):
                best, budget = tried, budget - tried.work
            refined = leader.lowered(best, call)
            under_us = min(under_us, refined.time_us)
            if refined.time_us < leader.time_us:
                yield refined

    def _priced(self, schedules: Sequence[Schedule], call: Call) -> list[tuple[Schedule, float]]:
        prices = [float(analyse_schedule(self.cluster, each).time_us(call.size_bytes)) for each in schedules]
        return sorted(zip(schedules, prices, strict=True), key=lambda pair: pair[1])

    def _quickest(self, trials: list[_Trial], call: Call) -> _Trial:
        if self.links_first:
            schedules = {trial.schedule for trial in trials}
            load_us = {each: busiest_link(self.cluster, each)[0] * call.size_bytes for each in schedules}
            lightest_us = min(load_us.values())
            if lightest_us > _BYTES_DOMINATE * min(trial.links_us for trial in trials):
                trials = [
                    trial for trial in trials if load_us[trial.schedule] <= lightest_us * _EQUALLY_LIGHT
                ]
        return min(trials, key=lambda trial: trial.time_us)


def _candidate(trial: _Trial, winner: _Trial, standing: list[_Trial], call: Call) -> Candidate:
    schedule, compiled = trial.schedule, trial.compiled
    if compiled is None:
        outcome = str(trial.reason)
    elif trial is winner:
        outcome = f"chosen; held back by {compiled.curve.bottleneck(call.size_bytes)}"
    elif trial not in standing:
        outcome = "faulty"
    elif trial.time_us < winner.time_us:
        quicker = 1 - trial.time_us / winner.time_us
        outcome = f"{quicker:.1%} quicker, but --ideal asks for the lightest busiest link"
    else:
        slower = trial.time_us / winner.time_us - 1
        outcome = f"{slower:.1%} slower; held back by {compiled.curve.bottleneck(call.size_bytes)}"
    return Candidate(
        schedule.algorithm,
        schedule.collective.buffer_chunks,
        schedule.hops,
        " ".join(f"{name}={value}" for name, value in compiled.lowering.items()) if compiled else "",
        trial.time_us if compiled else None,
        trial.links_us,
        outcome,
    )
