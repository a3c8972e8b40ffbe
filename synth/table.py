"""A table: for one collective and placement, what runs at each size. Free of numpy, for quick lookups."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterable
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import msgspec

from synth.errors import InputError, unknown_name
from synth.kinds import TUNED_KINDS, Kind

MIN_BYTES = 1 << 10
MAX_BYTES = 16 << 30
UNBOUNDED = (1 << 63) - 1
EFFORTS = ("low", "normal", "high")
LAUNCHES = ("stream", "graph")
STOCK = "nccl"
ANY_DTYPE = "float16"  # what a table that serves every data type is made for

Sample = tuple[int, float | None, float | None]
"""A size, the time of what runs there, and the stock library's time. None: it cannot run."""


class Request(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a table depends on, besides the cluster."""

    collective: Kind
    in_place: bool
    target: str
    dtype: str
    effort: str
    min_bytes: int = MIN_BYTES
    max_bytes: int = MAX_BYTES
    forced: bool = False  # our best plan, even where the stock library wins
    launch: str = "stream"


class Row(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What runs from `min_bytes` to `max_bytes`, both included.

    A plan is held as its recipe: a schedule and the parameters of its lowering.
    """

    min_bytes: int = 0
    max_bytes: int = 0
    algorithm: str = STOCK
    protocol: str | None = None
    channels: int | None = None
    multiple_of_elements: int = 1
    scratch_bytes: int = 0  # on the busiest rank, at `max_bytes`
    schedule: str | None = None  # a key of the table's `schedules`
    lowering: dict[str, int | str | bool] = {}
    stock_algorithm: str | None = None  # what NCCL runs: by a tuner row if that gains, else by itself
    samples: tuple[Sample, ...] = ()  # both ends, and enough between them to draw straight lines

    def times_us(self, size_bytes: int) -> tuple[float | None, float | None]:
        """The row's time and the stock library's. Past its last sample, both grow with the size."""
        after = bisect_right(self.samples, size_bytes, key=itemgetter(0))
        low_bytes, time_us, baseline_us = self.samples[max(after - 1, 0)]
        if after == 0:
            return time_us, baseline_us
        if after == len(self.samples):
            growth = size_bytes / low_bytes
            return time_us and time_us * growth, baseline_us and baseline_us * growth
        high_bytes, next_us, next_baseline_us = self.samples[after]
        share = (size_bytes - low_bytes) / (high_bytes - low_bytes)
        return _between(time_us, next_us, share), _between(baseline_us, next_baseline_us, share)


class Table(msgspec.Struct, frozen=True, omit_defaults=True):
    """Rows that cover the request's sizes in ascending order, without gap or overlap."""

    request: Request
    ranks: int
    nodes: int
    queue_pairs: int
    rows: tuple[Row, ...]
    schedules: dict[str, Any] = {}  # as `schedule.stored` writes them, by digest
    refusal: str | None = None  # why the target has no plan at any size
    stopped: bool = False  # the clock cut the search short, so another run may find other plans

    def row_at(self, size_bytes: int) -> Row:
        """The row that holds this size, or else the nearest."""
        return self.rows[max(bisect_right(self.rows, size_bytes, key=attrgetter("min_bytes")) - 1, 0)]


class TunerRow(NamedTuple):
    """What NCCL should run from `min_bytes` to `max_bytes`, both included, on communicators of one shape."""

    collective: Kind
    min_bytes: int
    max_bytes: int
    algorithm: str
    protocol: str
    nodes: int  # as NCCL counts them: a scale-up domain is one
    ranks: int


def tuned_kind(collective: str) -> Kind:
    kind = Kind.parse(collective)
    if kind not in TUNED_KINDS:
        why = "the runtimes ignore its root" if kind.rooted else "its plan depends on the traffic"
        raise InputError(
            f"Cannot tune {kind}: {why}. Choose from {', '.join(TUNED_KINDS)}, or use `synth plan`."
        )
    return kind


def tuned_kinds(collectives: str | Iterable[str]) -> list[Kind]:
    """In their usual order; all four if none is named."""
    kinds = {tuned_kind(name) for name in ([collectives] if isinstance(collectives, str) else collectives)}
    return [kind for kind in TUNED_KINDS if kind in kinds or not kinds]


def parse_effort(effort: str) -> str:
    if str(effort).lower() not in EFFORTS:
        raise unknown_name("effort", str(effort), EFFORTS)
    return effort.lower()


def parse_launch(launch: str) -> str:
    if str(launch).lower() not in LAUNCHES:
        raise unknown_name("launch mode", str(launch), LAUNCHES)
    return launch.lower()


def usual_placement(kind: Kind) -> bool:
    """Whether frameworks call this collective in place."""
    return kind is not Kind.ALLTOALL


def digest(value: object) -> str:
    """Names a value by its content."""
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:32]


def _between(low: float | None, high: float | None, share: float) -> float | None:
    return None if low is None or high is None else low + (high - low) * share
