"""A bundle's `choices.json`: what serves a call of one size on given groups, and what was measured of it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from synth.errors import InputError
from synth.files import read_text
from synth.kinds import Kind
from synth.table import digest
from synth.tuning.folders import MARK

FORMAT = 1
CHOICES_FILE = "choices.json"

_MAX_FILE_BYTES = 1 << 30


class StoredPlan(msgspec.Struct, frozen=True, omit_defaults=True):
    """A plan for a target that serves a job's own calls."""

    target: str
    algorithm: str
    schedule: Any  # as `schedule.stored` writes it; in the file, a key of its `schedules`
    lowering: dict[str, int | str | bool] = {}
    time_us: float | None = None  # predicted
    parts: tuple[StoredPlan, ...] = ()  # without a schedule: plans for smaller groups, which its engine joins


class Choice(msgspec.Struct, frozen=True, omit_defaults=True):
    """It holds for every size of the same `size_class`. Without a plan, torch serves."""

    collective: Kind
    groups: tuple[str, ...]  # the job's ranks in each, such as "0-127:8"
    size_bytes: int
    plan: StoredPlan | None = None
    root: int = 0
    measured_us: float | None = None
    baseline_measured_us: float | None = None


class Choices(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    note: str = MARK
    software: str | None = None  # what the measurements were taken with
    choices: tuple[Choice, ...] = ()
    schedules: dict[str, Any] = {}


def size_class(size_bytes: int) -> int:
    """The exponent of the nearest power of two."""
    return (max(size_bytes, 1) ** 2).bit_length() // 2


def class_range(size_bytes: int) -> range:
    """All sizes of the same class."""
    square = 4 ** size_class(size_bytes)
    return range(math.isqrt(square // 2) + 1, math.isqrt(2 * square) + 1)


def encode_choices(choices: Iterable[Choice], software: str | None = None) -> bytes:
    schedules, named = {}, []
    for choice in choices:
        if plan := choice.plan:
            schedules[name := digest(plan.schedule)] = plan.schedule
            choice = replace(choice, plan=replace(plan, schedule=name))
        named.append(choice)
    return msgspec.json.encode(Choices(software=software, choices=tuple(named), schedules=schedules)) + b"\n"


def read_choices(folder: Path) -> Choices:
    """With each plan's schedule in its place. A bundle without the file has none."""
    path = folder / CHOICES_FILE
    if not path.exists():
        return Choices()
    try:
        stored = msgspec.json.decode(read_text(path, _MAX_FILE_BYTES), type=Choices)
        if stored.format != FORMAT:
            raise InputError(
                f"{path} has format {stored.format}, which this release cannot read. Upgrade synth."
            )
        return replace(stored, choices=tuple(_whole(choice, stored) for choice in stored.choices))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Write the bundle again.") from error


def _whole(choice: Choice, stored: Choices) -> Choice:
    if choice.plan is None:
        return choice
    schedule = stored.schedules.get(str(choice.plan.schedule))
    if digest(schedule) != choice.plan.schedule:
        raise ValueError("a schedule is missing or altered")
    return replace(choice, plan=replace(choice.plan, schedule=schedule))
