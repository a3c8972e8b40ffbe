"""A job: the calls of one step, and the groups of ranks that make them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synth.arrays import Floats, Ints, freeze
from synth.jobs.layout import Layout
from synth.kinds import Kind

SENDRECV = "sendrecv"
"""Pairs of ranks, such as neighbours in a pipeline, each send the other a message of the call's size."""


@dataclass(frozen=True, eq=False)
class Call:
    """One collective, which all of its groups call at once."""

    collective: str  # a `Kind` or `SENDRECV`. The root is a group's first rank.
    groups: Ints  # [group, member]: ranks of the job
    size_bytes: int
    count: float = 1  # in one step
    dtype: str = "float16"
    axis: str | None = None  # what the groups are called, such as "dp"
    measured_us: Floats | None = None  # [group]: the median in a trace, or NaN
    quickest_us: Floats | None = None  # [group]: the least, which has least waiting in it

    def __post_init__(self) -> None:
        freeze(self)

    @property
    def group_size(self) -> int:
        return int(self.groups.shape[1])

    @property
    def priced_as(self) -> tuple[Kind, int]:
        """A collective and its size. An uneven all-to-all is taken to be even."""
        if self.collective in (SENDRECV, Kind.ALLTOALLV):
            return Kind.ALLTOALL, self.size_bytes * (2 if self.collective == SENDRECV else 1)
        return Kind(self.collective), self.size_bytes


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    ranks: int
    calls: tuple[Call, ...]
    layout: Layout | None = None
    hosts: tuple[str, ...] | None = None  # in rank order
    overlap: float | None = None  # the share of its communication that a trace shows behind compute
    assumptions: tuple[str, ...] = ()

    def step_us(self, times_us: Sequence[float]) -> float:
        """From the time of each call: the longest that any rank spends in its own, one after another."""
        spent_us = np.zeros(self.ranks)
        for call, time_us in zip(self.calls, times_us, strict=True):
            spent_us[call.groups.ravel()] += call.count * time_us
        return float(spent_us.max())
