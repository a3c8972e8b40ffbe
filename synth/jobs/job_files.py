"""Job files."""

from __future__ import annotations

import re
from typing import Annotated

import numpy as np
from msgspec import Meta, field

from synth.arrays import Ints
from synth.errors import InputError
from synth.jobs.layout import Layout, neighbours
from synth.jobs.model import SENDRECV, Call
from synth.jobs.transformer import Workload
from synth.kinds import Kind
from synth.topology.assembly import listed_gpus
from synth.topology.documents import WordError, about
from synth.topology.schema import MAX_GPUS, Table
from synth.units import parse_dtype, parse_size

MAX_CALLS = 4096
_MAX_LISTED_RANKS = 1 << 22  # in all groups of one call


class CallTable(Table, frozen=True, kw_only=True):
    collective: str
    groups: str | tuple[str | tuple[int, ...], ...] = "world"
    size: int | str
    count: Annotated[float, Meta(ge=0, le=1e9)] = 1
    dtype: str = "float16"


class JobFile(Table, frozen=True, kw_only=True):
    name: str | None = None
    hosts: str | tuple[str, ...] | None = None
    layout: dict[str, int | tuple[str, ...]] = field(default_factory=dict)
    model: Workload | None = None
    calls: Annotated[tuple[CallTable, ...], Meta(max_length=MAX_CALLS)] = ()

    def sizes(self) -> dict[str, int]:
        for name, size in self.layout.items():
            if isinstance(size, int) == (name == "order"):
                raise WordError(f'Cannot read {name!r}. Write tp = 8, or order = ["dp", "tp"].', name)
        return {name: size for name, size in self.layout.items() if isinstance(size, int)}

    def order(self) -> tuple[str, ...]:
        return order if isinstance(order := self.layout.get("order"), tuple) else ()


def read_call(table: CallTable, layout: Layout) -> Call:
    with about(table.collective):
        is_pair = re.sub(r"[-_\s]", "", table.collective.lower()) in (SENDRECV, "send", "p2p")
        collective = SENDRECV if is_pair else Kind.parse(table.collective).value
    with about(table.size):
        size_bytes = parse_size(table.size)
    with about(table.dtype):
        dtype = parse_dtype(table.dtype)
    axis = table.groups if isinstance(table.groups, str) and not table.groups[:1].isdigit() else None
    with about(axis or "groups"):
        groups = layout.groups(axis) if axis else _listed(table.groups)
    count = table.count if table.count % 1 else int(table.count)
    axis = axis or layout.name_of(groups)
    return Call(collective, neighbours(groups) if is_pair else groups, size_bytes, count, dtype, axis)


def _listed(groups: str | tuple[str | tuple[int, ...], ...]) -> Ints:
    rows, total = [], 0
    for group in [groups] if isinstance(groups, str) else groups:
        text = group if isinstance(group, str) else ",".join(map(str, group))
        try:
            rows.append(listed_gpus(text, MAX_GPUS))
        except WordError as error:
            raise InputError(str(error)) from error
        if (total := total + len(rows[-1])) > _MAX_LISTED_RANKS:
            raise InputError(
                f"The groups list more than the limit of {_MAX_LISTED_RANKS:,} ranks. Name an axis."
            )
    if len({len(row) for row in rows}) != 1:
        raise InputError("A call needs one or more groups of equal size. Write a call for each size.")
    return np.array(rows)
