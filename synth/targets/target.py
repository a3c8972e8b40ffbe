"""`Target`: how a schedule becomes one runtime's program, and what can be asked about such a program."""

from __future__ import annotations

import math
import typing
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import numpy as np

from synth.costmodel.switches import unserved
from synth.errors import InputError
from synth.targets.call import Call, Finding
from synth.units import MAX_SIZE_BYTES, counted

if TYPE_CHECKING:
    from synth.arrays import Bools, Floats, Ints
    from synth.budget import Budget
    from synth.costmodel.curve import Curve
    from synth.files import StrPath
    from synth.kinds import Kind
    from synth.protocols import Protocol
    from synth.schedule import Schedule
    from synth.shifts import Shifts
    from synth.targets.plan_file import PlanFile
    from synth.topology.model import Cluster

Program = TypeVar("Program")

Lowering = Mapping[str, int | str | bool]
"""A target's own parameters, in JSON's types. With a schedule they fix the program."""


class NoSimulatorError(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(f"There is no simulator for {what}.")


class Target(typing.Protocol[Program]):
    """The methods with a body are optional. They state no limit, or refuse what the target cannot do."""

    name: str
    format: str
    """Completes "the file is ..."."""
    uneven: bool = False
    """Whether it takes an uneven all-to-all."""
    ranged: bool = False
    """Whether it takes a schedule by ranges as it is, without listing its moves."""
    switches: bool = False
    """Whether it can sum and broadcast in the switch. If not, it makes switched moves one by one."""
    lone_sums: bool = True
    """Whether one rank alone can take a sum from the switch."""

    def __init__(self, name: str) -> None:
        self.name = name

    def max_peers(self, cluster: Cluster, call: Call) -> int | None:
        """How many ranks one rank can send to, if that is limited. Refuses a call that nothing can serve."""
        return None

    @abstractmethod
    def fits(self, chunks: int, call: Call) -> bool:
        """Whether the runtime takes a plan for this call that cuts the message into so many chunks."""

    @abstractmethod
    def compile(self, cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering) -> Compiled:
        """Lower and price, without any search. A `LimitError` has the limit's name and number."""

    def candidates(
        self, cluster: Cluster, schedule: Schedule, call: Call, budget: Budget, near: Compiled | None = None
    ) -> Iterator[Compiled]:
        """Lowerings that suit the call, one try after another, or else a `LimitError`.

        It spends its work from the budget, and the planner stops asking. `near` is the best plan so far.
        """
        budget.spend(2 + schedule.rows / 1000)
        yield self.compile(cluster, schedule, call, {})

    def launch_us(self, cluster: Cluster, launch: str) -> float:
        """What every plan that sends anything pays before its first hop. The lower bound counts it."""
        return 0.0

    @abstractmethod
    def price(
        self, cluster: Cluster, program: Program, launch: str = "stream", queue_pairs: int = 1
    ) -> Curve: ...

    @abstractmethod
    def verify(
        self,
        program: Program,
        cluster: Cluster | None,
        size_bytes: int | None = None,
        same_bits: bool = False,
    ) -> list[Finding]:
        """Over the declared range, or at one size. With `same_bits`, all ranks must sum in one order."""

    def require_priceable(self, program: Program) -> None:
        """Refuses a file's program if it is so faulty that `price` cannot follow it."""
        return

    @abstractmethod
    def describe(self, program: Program) -> Facts: ...

    @abstractmethod
    def sends(self, cluster: Cluster, program: Program) -> Sends: ...

    @abstractmethod
    def write(self, program: Program, stream: BinaryIO) -> None: ...

    @abstractmethod
    def recognize(self, file: PlanFile) -> str | None:
        """If the file is in this format: the target that it names, or else this one."""

    @abstractmethod
    def read(self, file: PlanFile) -> Program:
        """Raises `LoaderError` if the file is well formed, but the runtime would refuse or misread it."""

    def export(self, program: Program, suffix: str) -> bytes | None:
        """The program in another form than `write` gives, if a file's suffix asks for one."""
        return None

    def channels(self, program: Program) -> int | None:
        """How many of an NCCL communicator's it needs, if it runs on those. The program may be faulty."""
        return None

    def caveats(self, cluster: Cluster, program: Program, size_bytes: int) -> list[str]:
        """What to know beside its price at this size."""
        return []

    def simulate(
        self, cluster: Cluster, program: Program, size_bytes: int, launch: str, queue_pairs: int
    ) -> tuple[float, Callable[[StrPath], None]]:
        """The simulated time, and a function that writes the run as a trace."""
        raise NoSimulatorError(self.format)

    def timeline(self, cluster: Cluster, program: Program, size_bytes: int, max_transfers: int) -> Timeline:
        """Simulated, unless that takes more than `max_transfers`."""
        raise NoSimulatorError(self.format)

    def selects(self, program: Program, size_bytes: int, in_place: bool) -> bool:
        """Whether nccl-tests runs it for a call of 4-byte elements."""
        raise InputError(f"nccl-tests cannot load {self.format}. Give the plan that was loaded.")

    def pricer(self, cluster: Cluster, program: Program, launch: str) -> Callable[[Cluster], Curve]:
        """The price on this cluster under other constants, for fitting them."""
        return lambda fitted: self.price(fitted, program, launch)


@dataclass(frozen=True, eq=False)
class Compiled:
    """One schedule, lowered one way and priced. It is not verified yet."""

    target: Target[Any]
    cluster: Cluster
    schedule: Schedule
    lowering: Lowering
    curve: Curve
    build: Callable[[], Any]  # the program: most candidates are only priced, and may never need it
    multiple_of_elements: int = 1  # the runtime takes the plan only if this divides the message's elements
    protocol: Protocol | None = None
    channels: int = 0
    blocks: int = 0  # on the busiest rank
    scratch_share: float = 0.0  # scratch bytes on the busiest rank, per byte of message
    max_bytes: float = math.inf  # of the largest message that it can finish
    alike_bytes: range = range(1 << 62)  # the lowering gives this very program if its range ends within these
    warnings: tuple[str, ...] = ()
    scratch_fixed_bytes: int = 0  # beside `scratch_share`
    min_bytes: int = 0  # of the smallest message that its range may hold

    @cached_property
    def program(self) -> Any:
        return self.build()

    def time_us(self, size_bytes: float) -> float:
        return float(self.curve.time_us(size_bytes))

    def verify(self) -> list[Finding]:
        """Over the call's whole size range."""
        findings = self.target.verify(self.program, self.cluster, same_bits=True)
        return findings + [Finding("target", text, warning=True) for text in self.warnings]

    def write(self, stream: BinaryIO) -> None:
        self.target.write(self.program, stream)


@dataclass(frozen=True)
class Facts:
    """What a program says of itself."""

    kind: Kind
    root: int = 0
    min_bytes: int = 0
    max_bytes: int = MAX_SIZE_BYTES
    size_bytes: int | None = None  # if it serves only one, as an uneven all-to-all does
    summary: str = ""


@dataclass(frozen=True, eq=False)
class Sends:
    """All that passes between ranks, as columns. Each row stands for all its shifts under `symmetry`."""

    stage: Ints
    src: Ints
    dst: Ints
    share: Floats  # of the message
    reduces: Bools
    symmetry: Shifts


@dataclass(frozen=True, eq=False)
class Timeline:
    """When the thread blocks of the rank that ends last are at work, as columns."""

    rank: int
    blocks: list[str]  # their names
    block: Ints
    activity: Ints  # a position in `ACTIVITIES`
    start_us: Floats
    end_us: Floats
    launch_us: float
    iterations: int
    simulated: bool  # if not, these are only the sends of the first iteration, as the formula times them


ACTIVITIES = (
    "send",
    "receive",
    "receive and pass on",
    "receive and reduce",
    "reduce and pass on",
    "copy or reduce locally",
)


def check_switch(cluster: Cluster, groups: Iterable[tuple[int, ...]]) -> list[Finding]:
    """That one switch can sum for each of these groups of ranks."""
    if (rank := unserved(cluster, groups)) is None:
        return []
    problem = f"on {cluster.name} no switch can sum for its group. Plan for this cluster."
    return [Finding("cluster", problem, rank)]


def check_cluster(cluster: Cluster, ranks: int, pairs: Iterable[tuple[Ints, Ints]]) -> list[Finding]:
    """That the cluster has a plan's ranks, and a path for each of its pairs, which come in batches."""
    if ranks != cluster.ranks:
        return [
            Finding(
                "cluster",
                f"the plan is for {counted(ranks, 'rank')}, but {cluster.name} has {cluster.ranks}.",
            )
        ]
    for src, dst in pairs:
        for pair in np.flatnonzero(~cluster.paths(src.astype(np.int64), dst.astype(np.int64)).reachable):
            message = f"it sends to rank {dst[pair]}, but {cluster.name} has no path between the two."
            return [Finding("cluster", message, int(src[pair]))]
    return []
