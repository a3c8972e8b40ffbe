"""From a call to the plan that serves it: nomination, trial, and one answer on all ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch.distributed as dist

from synth.errors import SynthError
from synth.torch.engines import Engine, engine_for
from synth.torch.nomination import Nomination, Nominator
from synth.torch.peers import is_capturing
from synth.torch.reduction import Reduction
from synth.torch.session import Prepared, Session
from synth.torch.settings import Settings
from synth.torch.signature import Signature
from synth.torch.trial import Timings, Trial
from synth.torch.worker import Runner
from synth.tuning.choices import StoredPlan
from synth.units import format_time


@dataclass(frozen=True, eq=False)
class Decision:
    """It holds for a whole class of sizes. Without a plan, torch serves."""

    plan: StoredPlan | None = None
    engine: Engine | None = None
    timings: Timings | None = None
    is_final: bool = True  # if not, the trial has yet to be held
    stock_runs: bool = True

    @property
    def must_recur(self) -> bool:
        """Whether torch should serve the first call of each further size: no trial counts its preparation."""
        return self.stock_runs and self.engine is not None and self.engine.prepares_each_size

    def prepare(self, session: Session, signature: Signature, reduction: Reduction | None) -> Prepared:
        runner = self.engine.runner(signature, reduction) if self.engine else None
        if self.plan is None or runner is None:
            return session.prepared(signature)
        return session.prepared(signature, runner, self.plan.algorithm, self.plan.time_us)


class Contest:
    """Making one runs no collective, and raises on all ranks or on none. So a job can go on without it."""

    def __init__(
        self,
        session: Session,
        signature: Signature,
        settings: Settings,
        nominate: Callable[[Nominator], Nomination],
        patience_s: float | None = None,
    ) -> None:
        self._session, self._signature, peers = session, signature, session.peers
        self._nominator: Nominator | None = None

        def answer(places: list[Any]) -> Nomination:
            self._nominator = Nominator(peers, signature, settings, [tuple(place) for place in places])
            return nominate(self._nominator)

        self.nomination = msgspec.convert(
            peers.conference.ask(lambda: peers.place, answer, patience_s), Nomination
        )
        if self.nomination.warning:
            session.warn(self.nomination.warning)
        self._engines: list[Engine] = []
        self._runners: list[Runner] = []
        self._trial: Trial | None = None
        self._must_wait = self.nomination.needs_trial and is_capturing(peers.device)
        if self._must_wait or not (self.nomination.plans or self.nomination.needs_trial):
            return
        try:
            with peers.conference.agreeing():
                self._load()
        except Exception as error:
            if not self.nomination.needs_trial or isinstance(error, dist.DistError):
                raise
            self._engines, self._trial = [], None
            session.warn(f"torch serves {signature.describe(peers.ranks)}, which can have no trial. {error}")

    def decide(self) -> Decision:
        """An error in a trial's collectives leaves the group in no known state, so it must end the job."""
        plans, session = self.nomination.plans, self._session
        if self._engines:
            session.connect()
        if self._trial is None:
            return (
                Decision(plans[0], self._engines[0], stock_runs=self.nomination.stock_runs)
                if self._engines
                else Decision(is_final=not self._must_wait)
            )
        if self._nominator:
            self._nominator.begin_trial()
        timings = hold(
            session,
            self._trial,
            [partial(session.run, runner) for runner in self._runners],
            self.nomination.stock_runs,
        )
        winner = timings.winner
        if self._nominator:
            self._nominator.end_trial(None if winner is None else plans[winner])
        report(session, self._signature, [plan.algorithm for plan in plans], timings)
        return (
            Decision(timings=timings)
            if winner is None
            else Decision(
                plans[winner], self._engines[winner], timings, stock_runs=self.nomination.stock_runs
            )
        )

    def _load(self) -> None:
        peers, signature, nomination = self._session.peers, self._signature, self.nomination
        plans = nomination.plans if nomination.needs_trial else nomination.plans[:1]
        self._engines = [engine_for(plan.target)(plan, peers) for plan in plans]
        if nomination.needs_trial:
            reduction = (
                Reduction.of(dist.ReduceOp.SUM, signature.dtype, peers.ranks)
                if signature.kind.reduces
                else None
            )
            for engine in self._engines:
                runner = engine.runner(signature, reduction)
                assert runner is not None, "an engine nominates only what it can sum"
                self._runners.append(runner)
            self._trial = Trial.of(
                peers, signature, max((runner.scratch_bytes for runner in self._runners), default=0)
            )
            for runner in self._runners:
                self._session.worker.scratch_for(runner)


def hold(session: Session, trial: Trial, contenders: list[Any], stock_runs: bool) -> Timings:
    session.worker.join()
    try:
        timings = trial.run(contenders, stock_runs)
    except (RuntimeError, SynthError) as error:
        what = trial.signature.describe(session.peers.ranks)
        raise SynthError(f"The trial of {what} broke off, as when a rank dies: {error}") from error
    if timings.winner is None:
        session.worker.release()
    return timings


def report(session: Session, signature: Signature, algorithms: list[str], timings: Timings) -> None:
    what = signature.describe(session.peers.ranks)
    stock = (
        f"torch's own takes {format_time(timings.stock_us)}" if timings.stock_us else "torch's own cannot run"
    )
    for algorithm, time_us in zip(algorithms, timings.plans_us, strict=True):
        if time_us is None:
            session.warn(f"The plan {algorithm} gave wrong data in its trial for {what}, and is not used.")
        else:
            session.log(f"trial of {what}: {algorithm} takes {format_time(time_us)}, {stock}")
