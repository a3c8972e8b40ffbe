"""The uneven all-to-all. At each call, every rank plans for itself from one gathered matrix."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from synth.arrays import Ints
from synth.errors import InfeasibleError, InputError, TopologyError
from synth.kinds import Kind
from synth.solve.uneven import Exchange, plan_exchange, prepare
from synth.solve.uneven.lanes import MAX_RANKS, Lanes
from synth.targets.torch.pricing import packing_pays
from synth.targets.torch.program import Pace
from synth.topology.model import Cluster
from synth.torch.agreement import digest
from synth.torch.contest import hold, make_trial, report
from synth.torch.nomination import without_cluster
from synth.torch.peers import is_capturing
from synth.torch.session import Prepared, Session
from synth.torch.settings import Settings, cluster_on, current, gpus_of_group, resolve
from synth.torch.signature import Signature
from synth.torch.staged import replay
from synth.torch.stock import Splits
from synth.tuning.choices import size_class

Rows = Sequence[int] | Tensor | None

_MOST_UNIT_BYTES = 256  # pieces are cut at multiples of this, or of what divides every count

_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Exchanger:
    """A group's uneven all-to-alls. Without `lanes`, torch serves them all."""

    session: Session
    settings: Settings
    cluster: Cluster | None = None
    lanes: Lanes | None = None
    verdicts: dict[int, bool] = field(default_factory=dict)
    """Whether plans won, by class of the largest input."""

    @staticmethod
    def of(session: Session, patience_s: float | None = None) -> Exchanger:
        """Raises on all ranks or on none."""
        peers, conference = session.peers, session.peers.conference
        with conference.agreeing(patience_s) as claim:
            settings = resolve(*current())
            claim.text = f"{Kind.ALLTOALLV} ({settings.summary})"
        if peers.ranks == 1 or (peers.ranks > MAX_RANKS and not settings.force):
            return Exchanger(session, settings)
        if (whole := settings.cluster) is None:
            without_cluster(settings)
            return Exchanger(session, settings)
        gpus = conference.ask(
            lambda: peers.place, lambda places: gpus_of_group(whole, peers, places), patience_s
        )
        with conference.agreeing() as claim:
            try:
                cluster = cluster_on(whole, tuple(gpus))
                return Exchanger(session, settings, cluster, prepare(cluster))
            except (InfeasibleError, TopologyError) as error:
                claim.text = str(error)
        session.warn(f"torch serves the group of ranks {peers.name}, which has no plan: {claim.text}")
        return Exchanger(session, settings)

    @property
    def stock_runs(self) -> bool:
        """It cannot relay."""
        return self.lanes is None or len(self.lanes.direct_us_per_byte) == 1

    def gather(self, split_bytes: Callable[[], list[int]], flag: bool = False) -> tuple[Traffic, bool]:
        """Also tells whether any rank has raised its flag."""
        peers = self.session.peers
        row = torch.full((peers.ranks + 1,), -1, device="cpu")
        with suppress(Exception):
            row = torch.tensor([*split_bytes(), flag], device="cpu")
        gathered = peers.gather(row).numpy()
        if gathered.min() < 0:
            with peers.conference.agreeing():  # the rank that failed does so again, and the others hear why
                split_bytes()
        return Traffic(self, gathered[:, :-1]), bool(gathered[:, -1].any())

    def agreed(self, work: Callable[[], tuple[_Result, str]]) -> _Result:
        """As `Conference.agreeing`, for work that gives a result and a claim. Agreement takes one gather."""
        peers, outcome = self.session.peers, None
        with suppress(Exception):
            outcome = work()
        digests = peers.gather(
            torch.tensor([int(digest(outcome[1].encode()), 16) if outcome else -1], device="cpu")
        )
        if outcome is None or (digests != digests[0]).any():
            with peers.conference.agreeing() as claim:
                outcome = work()
                claim.text = outcome[1]
        return outcome[0]


@dataclass(frozen=True, eq=False)
class Traffic:
    """The bytes from each rank to each, which all ranks know."""

    exchanger: Exchanger
    matrix: Ints
    forward: Traffic | None = None  # if this is the way back

    def reversed(self) -> Traffic:
        return Traffic(self.exchanger, self.matrix.T, self)

    @property
    def splits(self) -> Splits:
        rank = self.exchanger.session.peers.rank
        return self.matrix[:, rank].tolist(), self.matrix[rank].tolist()

    def new_output(self, input: Tensor) -> Tensor:
        return input.new_empty((sum(self.splits[0]) // max(1, _row_bytes(input)), *input.shape[1:]))

    def prepare(self, dtype: torch.dtype, check: Callable[[], None]) -> Prepared:
        """What serves it. A failed `check` of this rank's tensors raises on all ranks."""
        session, signature = self.exchanger.session, Signature(Kind.ALLTOALLV, sum(self.splits[1]), dtype)
        prepared = self._tried(signature, check)
        session.once(
            (Kind.ALLTOALLV, prepared.run.algorithm), lambda: session.announce(signature, prepared).run
        )
        return prepared

    def _tried(self, signature: Signature, check: Callable[[], None]) -> Prepared:
        exchanger, session = self.exchanger, self.exchanger.session
        verdict = exchanger.verdicts.get(self._size_class)

        def checked() -> tuple[Prepared, str]:
            check()
            return self._prepared(signature, may_plan=verdict is not False)

        prepared = exchanger.agreed(checked)
        if prepared.runner is None:
            return prepared
        session.connect()
        if verdict or exchanger.settings.force or not exchanger.settings.trial:
            return prepared
        if not is_capturing(session.peers.device):
            verdict = exchanger.verdicts[self._size_class] = self._wins(signature, prepared)
        return prepared if verdict else session.prepared(signature)

    def _prepared(self, signature: Signature, may_plan: bool) -> tuple[Prepared, str]:
        session, claim = self.exchanger.session, f"{Kind.ALLTOALLV} of {signature.dtype}"
        if not may_plan or self._plan is None:
            return session.prepared(signature), claim
        exchange, pace = self._plan
        schedule = exchange.schedule(session.peers.rank)
        runner = replay(schedule, pace, session.peers, signature.size_bytes, torch.uint8)
        if not is_capturing(session.peers.device):
            session.worker.scratch_for(runner)
        claim += f" with plan {digest(exchange.fingerprint())}, {pace}"
        return session.prepared(signature, runner, schedule.algorithm), claim

    def _wins(self, signature: Signature, prepared: Prepared) -> bool:
        """The time of a plan includes the gathering and the planning, which every call repeats."""
        exchanger, session, peers = self.exchanger, self.exchanger.session, self.exchanger.session.peers

        def whole_call(output: Tensor, input: Tensor, _reduction: None) -> None:
            traffic = Traffic(exchanger, exchanger.gather(lambda: self.splits[1])[0].matrix, self.forward)
            runner = exchanger.agreed(lambda: traffic._prepared(signature, True)).runner
            assert runner is not None
            session.run(runner, output, input, None)

        if (trial := make_trial(session, signature, matrix=self.matrix)) is None:
            return False
        timings = hold(session, trial, [whole_call], exchanger.stock_runs or peers.backend_name == "gloo")
        report(session, signature, [prepared.run.algorithm], timings)
        return timings.winner is not None

    @property
    def _size_class(self) -> int:
        return size_class(int(self.matrix.sum(axis=1).max()))

    @cached_property
    def _plan(self) -> tuple[Exchange, Pace] | None:
        """None: torch's own collective."""
        if self.forward is not None:
            return self.forward._plan and (self.forward._plan[0].reversed(), self.forward._plan[1])
        cluster, lanes, force = self.exchanger.cluster, self.exchanger.lanes, self.exchanger.settings.force
        if cluster is None or lanes is None:
            return None
        unit_bytes = math.gcd(int(np.bitwise_or.reduce(self.matrix, axis=None)), _MOST_UNIT_BYTES)
        torch_may_serve = not force and self.exchanger.stock_runs
        setup_us = cluster.constant("torch.setup_us") * cluster.ranks if torch_may_serve else 0
        exchange = plan_exchange(lanes, self.matrix // unit_bytes, unit_bytes, force=force, setup_us=setup_us)
        if exchange.stages is None and torch_may_serve:
            return None
        mean_bytes = int(self.matrix.sum()) / max(1, int(np.count_nonzero(self.matrix)))
        return exchange, Pace(packed=packing_pays(cluster, mean_bytes))


def _row_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.element_size()


def split_bytes(name: str, tensor: Tensor, rows: Rows, ranks: int) -> list[int]:
    length = len(tensor) if tensor.dim() else 0
    listed: Any = rows.tolist() if isinstance(rows, Tensor) else () if rows is None else rows
    counts = [operator.index(count) for count in listed] or [length // ranks] * ranks
    if len(counts) != ranks or min(counts) < 0 or sum(counts) != length or not tensor.dim():
        raise InputError(
            f"The split sizes {reprlib.repr(counts)} do not fit an {name} of shape {list(tensor.shape)}. "
            f"Give {ranks} counts of rows that add up to its length."
        )
    return [count * _row_bytes(tensor) for count in counts]


def require_arrivals(expected_bytes: list[int], arriving_bytes: list[int]) -> None:
    for rank, (expected, arriving) in enumerate(zip(expected_bytes, arriving_bytes, strict=True)):
        if expected != arriving:
            raise InputError(
                f"output_split_sizes expects {expected} bytes from rank {rank}, which sends {arriving}. "
                "Correct them, or leave them out."
            )
