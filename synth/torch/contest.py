"""From a call to the plan that serves it: nomination, trial, and one answer on all ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch.distributed as dist

from synth.arrays import Ints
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
        reduction: Reduction | None = None,
    ) -> None:
        """`reduction` is the only one that the decision is for, if there is such a one."""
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
        self._loaded: list[tuple[StoredPlan, Engine, Runner]] = []
        self._trial: Trial | None = None
        self._must_wait = self.nomination.needs_trial and is_capturing(peers.device)
        if self._must_wait:
            return
        self._load(reduction)
        if self.nomination.needs_trial and (self._loaded or not self.nomination.plans):
            self._trial = make_trial(session, signature, [runner for _, _, runner in self._loaded])
            if self._trial is None:
                self._loaded = []

    @property
    def plans(self) -> list[StoredPlan]:
        """Those of the nominated that every rank can run."""
        return [plan for plan, _, _ in self._loaded]

    def decide(self) -> Decision:
        """An error in a trial's collectives leaves the group in no known state, so it must end the job."""
        session, stock_runs, timings = self._session, self.nomination.stock_runs, None
        if self._loaded:
            session.connect()
        winner = 0 if self._loaded else None
        if self._trial:
            if self._nominator:
                self._nominator.begin_trial()
            contenders = [partial(session.run, runner) for _, _, runner in self._loaded]
            timings = hold(session, self._trial, contenders, stock_runs)
            winner = timings.winner
            if self._nominator:
                self._nominator.end_trial(None if winner is None else self.plans[winner])
            report(session, self._signature, [plan.algorithm for plan in self.plans], timings)
        if winner is None:
            return Decision(timings=timings, is_final=not self._must_wait)
        return Decision(*self._loaded[winner][:2], timings, stock_runs=stock_runs)

    def _load(self, reduction: Reduction | None) -> None:
        """All for a trial, and else the first that loads. It is an error if that leaves nothing to serve."""
        peers, signature, nomination = self._session.peers, self._signature, self.nomination
        if signature.kind.reduces and (nomination.needs_trial or not reduction):
            reduction = Reduction.of(dist.ReduceOp.SUM, signature.dtype, peers.ranks)
        for plan in nomination.plans:
            try:
                with peers.conference.agreeing():
                    engine = engine_for(plan.target)(plan, peers)
                    runner = engine.runner(signature, reduction)
            except Exception as error:
                is_last_hope = plan is nomination.plans[-1] and not nomination.needs_trial
                if is_last_hope or isinstance(error, dist.DistError):
                    raise
                self._session.warn(f"No {plan.target} plan serves the ranks {peers.name}. {error}")
                continue
            self._loaded += [(plan, engine, runner)] if runner else []
            if self._loaded and not nomination.needs_trial:
                return


def make_trial(
    session: Session, signature: Signature, runners: Sequence[Runner] = (), matrix: Ints | None = None
) -> Trial | None:
    """With the runners' scratch. None on all ranks, and a warning, if one of them lacks the memory."""
    peers = session.peers
    try:
        with peers.conference.agreeing():
            scratch_bytes = max((runner.scratch_bytes for runner in runners), default=0)
            trial = Trial.of(peers, signature, scratch_bytes, matrix)
            for runner in runners:
                session.worker.scratch_for(runner)
    except dist.DistError:
        raise
    except Exception as error:
        session.warn(f"torch serves {signature.describe(peers.ranks)}, which can have no trial. {error}")
        return None
    return trial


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
