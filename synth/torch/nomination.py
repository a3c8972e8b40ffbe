"""Which plans may serve a call. A group's first rank finds them, so that only it looks up or solves."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from synth.costmodel.stock import stock_curve
from synth.errors import InfeasibleError, InputError, TopologyError
from synth.schedule import Schedule
from synth.schedule.checker import check_schedule
from synth.schedule.stored import from_document
from synth.targets.serving import is_disabled
from synth.targets.torch.pricing import gloo_time_us
from synth.topology.assembly import listed_gpus
from synth.topology.model import Cluster
from synth.topology.schema import MAX_GPUS
from synth.torch.engines import engine_for
from synth.torch.peers import Peers, Place
from synth.torch.settings import Settings, cluster_of_group
from synth.torch.signature import Signature
from synth.torch.staged import paced
from synth.tuning.cache import key_for, users_cache
from synth.tuning.choices import Choice, StoredPlan, size_class

_MOST_UNFINISHED = 2  # trials, after which a restarted job tries no more


class Nomination(msgspec.Struct, frozen=True):
    """Without plans, torch serves. Unless they need a trial, the first does."""

    plans: tuple[StoredPlan, ...] = ()
    needs_trial: bool = False
    stock_runs: bool = True
    warning: str | None = None


class _Verdict(msgspec.Struct, frozen=True):
    """What the cache knows of a trial."""

    plan: StoredPlan | None = None
    unfinished: int = 0


@dataclass(frozen=True, eq=False)
class Nominator:
    peers: Peers
    signature: Signature
    settings: Settings
    places: Sequence[Place]

    def nominate(self, given: Schedule | None, force: bool) -> Nomination:
        kind, size_bytes = self.signature[:2]
        given = given or self.settings.plans.get((kind, self.peers.ranks))
        try:
            cluster = self.cluster
        except TopologyError as error:
            if given is None:
                return self._unplanned(error)
            cluster = None
        if given:
            return Nomination((paced(cluster, given, size_bytes, self.settings.slices),))
        if cluster is None:
            without_cluster(self.settings)
            return Nomination()
        try:
            return self._tuned(cluster, force)
        except (InfeasibleError, TopologyError) as error:
            return self._unplanned(error)

    def nominate_all(self) -> Nomination:
        """For a trial of each engine's best plan, whatever is predicted or known."""
        assert self.cluster is not None
        try:
            return Nomination(self._plans(self.cluster, math.inf), True, self._stock_runs)
        except (InfeasibleError, TopologyError) as error:
            return Nomination((), True, self._stock_runs, self._unplanned(error).warning)

    def begin_trial(self) -> None:
        """Leaves a mark that only its end removes, so that a trial cannot stop every restart of a job."""
        earlier = users_cache().get(self._key, _Verdict) or _Verdict()
        users_cache().put(self._key, _Verdict(None, earlier.unfinished + 1))

    def end_trial(self, winner: StoredPlan | None) -> None:
        users_cache().put(self._key, _Verdict(winner))

    @cached_property
    def cluster(self) -> Cluster | None:
        return self.settings.cluster and cluster_of_group(self.settings.cluster, self.peers, self.places)

    def _tuned(self, cluster: Cluster, force: bool) -> Nomination:
        settings, choice = self.settings, self._bundled()
        plans = self._checked(cluster, choice.plan) if choice else ()
        if force:
            return Nomination(plans or self._plans(cluster, math.inf))
        is_measured = choice and (choice.measured_us or choice.baseline_measured_us)
        software = {software for _, _, software in self.places}
        if choice and (not settings.trial or (is_measured and software == {settings.choices.software})):
            return Nomination(plans, stock_runs=self._stock_runs)
        if settings.trial and (verdict := users_cache().get(self._key, _Verdict)):
            if verdict.unfinished >= _MOST_UNFINISHED:
                cause = "its trial ended the job twice. `synth bench`, or an empty cache, tries it again."
                return Nomination(warning=f"torch serves {self._what}, since {cause}")
            if not verdict.unfinished:
                return Nomination((verdict.plan,) if verdict.plan else (), stock_runs=self._stock_runs)
        plans = plans or self._plans(cluster, self._stock_us)
        return Nomination(plans, settings.trial and bool(plans), self._stock_runs)

    def _plans(self, cluster: Cluster, rival_us: float) -> tuple[StoredPlan, ...]:
        """Those that are predicted to beat the rival, the quickest first."""
        engines = map(engine_for, self.settings.targets)
        plans = [
            each.nominate(cluster, self.peers, self.signature, self.settings, rival_us) for each in engines
        ]
        quicker = (plan for plan in plans if plan and (plan.time_us or 0) < rival_us)
        return tuple(sorted(quicker, key=lambda plan: plan.time_us or 0))

    def _bundled(self) -> Choice | None:
        kind, size_bytes, _, root = self.signature
        for choice in self.settings.choices.choices:
            if (choice.collective, size_class(choice.size_bytes), choice.root) == (
                kind,
                size_class(size_bytes),
                root,
            ):
                groups = (tuple(listed_gpus(group, MAX_GPUS).tolist()) for group in choice.groups)
                if self.peers.members in groups and (
                    not choice.plan or choice.plan.target in self.settings.targets
                ):
                    return choice
        return None

    def _checked(self, cluster: Cluster, plan: StoredPlan | None) -> tuple[StoredPlan, ...]:
        if plan is None:
            return ()
        for part in plan.parts or (plan,):
            check_schedule(schedule := from_document(part.schedule))
        own, (kind, _, _, root) = schedule.collective, self.signature
        if not plan.parts and (own.kind, own.ranks, own.root) != (kind, cluster.ranks, root):
            raise InputError(
                f"The bundle's plan for {self._what} is for another call. Write the bundle again."
            )
        return (engine_for(plan.target).completed(cluster, plan, self.signature, self.settings),)

    def _unplanned(self, error: Exception) -> Nomination:
        return Nomination(
            warning=f"torch serves the group of ranks {self.peers.name}, which has no plan: {error}"
        )

    @cached_property
    def _stock_us(self) -> float:
        """Infinite where links that it needs are missing."""
        assert self.cluster is not None
        kind, size_bytes, _, root = self.signature
        if self.peers.backend_name == "gloo":
            return gloo_time_us(self.cluster, kind, size_bytes)
        curve = stock_curve(self.cluster, kind, root=root)
        return float(curve.time_us(size_bytes)) if curve else math.inf

    @property
    def _stock_runs(self) -> bool:
        """gloo has connected all pairs by now, whatever the cluster says."""
        return self.peers.backend_name == "gloo" or self._stock_us < math.inf

    @property
    def _what(self) -> str:
        return self.signature.describe(self.peers.ranks)

    @cached_property
    def _key(self) -> str:
        assert self.cluster is not None
        kind, size_bytes, dtype, root = self.signature
        call = kind, size_class(size_bytes), str(dtype) * kind.reduces, root
        options = self.settings.targets, self.settings.effort, self.settings.slices
        return key_for("trial", self.cluster.digest(), self.places, call, options)


def without_cluster(settings: Settings) -> None:
    """Says that torch's own collective must serve, or refuses if a schedule is to be forced."""
    remedy = 'Call synth.init(..., target="torch") or synth.torch.configure(cluster), or use synth run.'
    if settings.force:
        raise InputError(f"There is no cluster to plan for. {remedy}")
    if not is_disabled():
        warnings.warn(f"synth.torch knows no cluster, so torch's own collective runs. {remedy}", stacklevel=1)
