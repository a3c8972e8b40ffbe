"""What runs for one call. A group's first rank decides, so that only it looks up or solves."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from synth.errors import InputError
from synth.kinds import Kind
from synth.schedule import Schedule
from synth.schedule.stored import from_document, to_document
from synth.targets.torch import pricing as staged
from synth.targets.torch.program import Pace
from synth.topology.model import Cluster
from synth.torch.settings import Settings

_PACK_BELOW_BYTES = 1 << 18  # of a part, where there is no cluster to predict on

_prices = lru_cache(maxsize=64)(staged.price_stages)


@dataclass(frozen=True, eq=False)
class Choice:
    schedule: Schedule | None = None  # None: torch's own collective
    pace: Pace = Pace()  # noqa: RUF009
    time_us: float | None = None

    def encode(self) -> bytes:
        return msgspec.json.encode((self.schedule and to_document(self.schedule), self.pace, self.time_us))

    @staticmethod
    def decode(content: bytes) -> Choice:
        document, pace, time_us = msgspec.json.decode(content, type=tuple[Any, Pace, float | None])
        return Choice(document and from_document(document), pace, time_us)


def tuned(
    cluster: Cluster, kind: Kind, size_bytes: int, backend: str, settings: Settings, force: bool
) -> Choice:
    """The tuned schedule, unless the backend's own collective is predicted to be as fast."""
    from synth.tuning.tables import tuned_schedule

    on_gloo = backend == "gloo"  # the tables compare with NCCL, whose algorithms gloo does not have
    schedule = tuned_schedule(cluster, kind, size_bytes, effort=settings.effort, force=force or on_gloo)
    if schedule is None:
        return Choice()
    choice = paced(cluster, schedule, size_bytes, settings.slices)
    assert choice.time_us is not None
    if on_gloo and not force and staged.gloo_time_us(cluster, kind, size_bytes) <= choice.time_us:
        return Choice()
    return choice


def paced(cluster: Cluster | None, schedule: Schedule, size_bytes: int, slices: int | None) -> Choice:
    """This schedule at the pace that is predicted fastest."""
    if cluster is None:
        part_bytes = size_bytes // (max(1, schedule.collective.buffer_chunks) * (slices or 1))
        return Choice(schedule, Pace(slices or 1, part_bytes < _PACK_BELOW_BYTES))
    best = _prices(cluster, schedule, slices).best(size_bytes)
    return Choice(schedule, best.pace, float(best.time_us(size_bytes)))


def without_cluster(settings: Settings) -> None:
    """Says that torch's own collective must serve, or refuses if a schedule is to be forced."""
    remedy = 'Call synth.init(..., target="torch") or synth.torch.configure(cluster), or use synth run.'
    if settings.force:
        raise InputError(f"There is no cluster to plan for. {remedy}")
    if os.environ.get("SYNTH_DISABLE", "0") in ("", "0"):
        warnings.warn(f"synth.torch knows no cluster, so torch's own collective runs. {remedy}", stacklevel=1)
