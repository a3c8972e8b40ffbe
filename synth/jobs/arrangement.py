"""One job's choices: its hosts, its settings and what serves each call."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import Ints
from synth.errors import InfeasibleError, LimitError, SynthError
from synth.jobs.hosts import by_host, outer_levels
from synth.jobs.model import Call, Job
from synth.jobs.options import LEAST_GAIN, OWN_CHOICE, PLAN_GAIN, Option, Price, Siblings, Workshop
from synth.jobs.ordering import Ordering
from synth.jobs.settings import Setting, settings_for
from synth.jobs.sharing import Load
from synth.kinds import TUNED_KINDS
from synth.topology.model import Cluster
from synth.units import format_size

MAX_PLANNED_CALLS = {"low": 16, "normal": 48, "high": 1024}


@dataclass(frozen=True, eq=False)
class Arrangement:
    workshop: Workshop
    job: Job
    cluster: Cluster
    ranks: Ints  # in the cluster, of each of the job's
    setting: Setting | None = None
    options: tuple[Option, ...] | None = None  # of each call; None leaves all to the stock library

    def siblings(self, call: Call) -> Siblings:
        cluster, queue_pairs = (
            (self.setting.cluster, self.setting.queue_pairs) if self.setting else (self.cluster, 1)
        )
        return self.workshop.siblings(cluster, self.ranks[call.groups], queue_pairs)

    def prices(self, load: Load) -> list[Price | None]:
        """None where the stock library cannot run."""
        options = self.options or [OWN_CHOICE] * len(self.job.calls)
        return [
            self.siblings(call).price(option, *call.priced_as, load)
            for call, option in zip(self.job.calls, options, strict=True)
        ]

    def step_us(self, load: Load) -> float:
        return self.job.step_us([_time_us(price) for price in self.prices(load)])

    def improved(self, load: Load, *, keep_order: bool) -> Arrangement:
        """The best on the same hosts. A change must gain enough to be worth making."""
        plain = replace(self, setting=None, options=None)
        best = plain._served(load)
        for changes in (
            (Arrangement._settings,) if keep_order else (Arrangement._orders, Arrangement._settings)
        ):
            for changed in changes(replace(best, options=None), load):
                with suppress(InfeasibleError):
                    if (served := changed._served(load)).step_us(load) * LEAST_GAIN < best.step_us(load):
                        best = served
        return best

    def _orders(self, load: Load) -> Iterator[Arrangement]:
        rows = by_host(self.cluster, self.ranks)
        if rows is not None and self.job.calls and self._may_depend_on_order(load):
            order = Ordering.of(self.cluster, self.job, rows, load.busy).best()
            if order != tuple(range(len(rows))):
                yield replace(self, ranks=rows[list(order)].ravel())

    def _may_depend_on_order(self, load: Load) -> bool:
        """Not in a fabric whose every part can take all that its hosts send, while no other job is there."""
        levels = [level for level in outer_levels(self.cluster) if np.ptp(level.group[self.ranks])]
        nodes = next((level for level in self.cluster.levels if level.name == "node"), self.cluster.levels[0])
        rank_gbs = (nodes.capacity_gbs / np.bincount(nodes.group))[nodes.group]
        return any(
            level.name == "domain"
            or load.busy is not None
            or self.cluster.routing != "spray"
            or self.cluster.fabric.kind in ("dragonfly", "dragonfly+", "custom")
            or np.any(level.capacity_gbs < 0.999 * np.bincount(level.group, rank_gbs))
            for level in levels
        )

    def _settings(self, load: Load) -> Iterator[Arrangement]:
        """The one under which the stock library gains most or, where it is close, the simplest."""
        best = self
        for setting in settings_for(self.cluster, self.ranks):
            with suppress(SynthError):
                if (changed := replace(self, setting=setting)).step_us(load) * LEAST_GAIN < best.step_us(
                    load
                ):
                    best = changed
        if best is not self:
            yield best

    def _served(self, load: Load) -> Arrangement:
        """With the best option for each call. Plans are made for the calls that take longest."""
        calls, stock_us = self.job.calls, [_time_us(price) for price in self.prices(load)]
        options, budget = [OWN_CHOICE] * len(calls), MAX_PLANNED_CALLS[self.workshop.effort]
        for number in sorted(range(len(calls)), key=lambda n: -calls[n].count * stock_us[n]):
            call, siblings, own_us = calls[number], self.siblings(calls[number]), stock_us[number]
            kind, size_bytes = call.priced_as
            self.workshop.progress(f"{call.collective} of {format_size(call.size_bytes)}", None)
            tried = [(option, LEAST_GAIN) for option in siblings.tuner_options(kind)]
            may_gain = call.collective in TUNED_KINDS and budget > 0
            if own_us == math.inf or (
                may_gain and siblings.bound(kind).us_per_byte * size_bytes * PLAN_GAIN < own_us
            ):
                budget -= 1
                plans = siblings.plan_options(kind, size_bytes, call.dtype, load, own_us / PLAN_GAIN)
                tried += [(option, PLAN_GAIN) for option in plans]
            best_us = own_us
            for option, gain in tried:
                with suppress(LimitError):
                    time_us = _time_us(siblings.price(option, kind, size_bytes, load))
                    if time_us < best_us and time_us * gain < own_us:
                        options[number], best_us = option, time_us
            if best_us == math.inf:
                raise InfeasibleError(
                    f"The stock library cannot run {call.collective} on groups of {call.group_size} here, "
                    "and no plan was found. Change the layout, or the --target."
                )
        return replace(self, options=tuple(options))


def _time_us(price: Price | None) -> float:
    return price.time_us if price else math.inf
