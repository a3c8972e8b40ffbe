"""What the planner asks of a target."""

from __future__ import annotations

import importlib
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import BinaryIO

from synth.costmodel.curve import Curve
from synth.protocols import Protocol
from synth.schedule import Schedule
from synth.targets.call import Call, Finding
from synth.topology.model import Cluster

Lowering = Mapping[str, int | str | bool]
"""A target's own parameters, in JSON's types. With a schedule they fix the program."""


@dataclass(frozen=True, eq=False)
class Realization:
    """One schedule, lowered one way and priced. It is not verified yet."""

    schedule: Schedule
    lowering: Lowering
    curve: Curve
    protocol: Protocol | None
    channels: int
    blocks: int  # on the busiest rank
    multiple_of_elements: int  # the runtime takes the plan only if this divides the message's elements
    scratch_share: float  # scratch bytes on the busiest rank, per byte of message
    program: object  # the target's own type
    verify: Callable[[], list[Finding]]  # over the call's whole size range
    write: Callable[[BinaryIO], None]
    work: float = 1.0  # spent on it and on the failed tries just before it, in the units of `Effort`
    refinements: Callable[[Realization], Iterator[Realization]] | None = None
    """Given itself, tries lowerings near it: after each try, it yields the best so far."""


class Backend(typing.Protocol):
    """A module of these functions serves one or more targets."""

    def max_peers(self, cluster: Cluster, call: Call) -> int | None:
        """How many ranks one rank can send to, if that is limited. Refuses a call that nothing can serve."""

    def fits(self, chunks: int, call: Call) -> bool:
        """Whether the runtime takes a plan for this call that cuts the message into so many chunks."""

    def realizations(
        self, cluster: Cluster, schedule: Schedule, call: Call, tries: int
    ) -> Iterator[Realization]:
        """Up to `tries` lowerings that suit the call, the most promising first.

        Raises `LimitError`, with the limit's name and number, if there is none.
        """

    def realize(self, cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Realization:
        """The realization with these parameters, without search or solver."""


_MODULES = {
    "msccl": "for_msccl",
    "rccl": "for_msccl",
    "msccl-legacy": "for_msccl",
    "mscclpp": "for_mscclpp",
    "schedule": "for_schedule",
    "torch": "for_torch",
}


def backend_for(target: str) -> Backend:
    return typing.cast(Backend, importlib.import_module(f"synth.planner.{_MODULES[target]}"))
