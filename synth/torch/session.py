"""What this process remembers about each process group."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from synth.torch.peers import Peers, is_capturing
from synth.torch.record import STOCK, Tally, tally_for
from synth.torch.reduction import Reduction
from synth.torch.signature import Signature
from synth.torch.worker import Pending, Runner, StreamWorker, Worker

MAX_REMEMBERED_CALLS = 4096

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Run:
    """What served a call on this rank."""

    collective: str
    size_bytes: int
    algorithm: str  # the schedule's name, or "torch" for torch's own collective
    slices: int
    stages: int  # batches of messages that this rank posts; 0 for torch's own collective
    time_us: float | None  # of the schedule, as predicted; None where nothing was predicted


@dataclass(frozen=True, eq=False, slots=True)
class Prepared:
    """All that a call needs, once the ranks agree on it."""

    run: Run
    tally: Tally
    runner: Runner | None  # None: torch's own collective


class Memo(dict[Any, _Value]):
    """Ranks make the same calls, so they remember and forget alike."""

    def keep(self, key: object, value: _Value) -> _Value:
        if len(self) >= MAX_REMEMBERED_CALLS:
            del self[next(iter(self))]
        self[key] = value
        return value


@dataclass(eq=False, slots=True)
class Declined:
    """A kind of intercepted call that goes to torch without further thought."""

    prepared: Prepared | None  # None: each call is counted by its own size
    left: int = -1  # how many more such calls do; negative: all


@dataclass(eq=False, slots=True)
class Group:
    """It holds no reference to torch's group, and goes with it."""

    sessions: dict[torch.device, Session] = field(default_factory=dict)
    last_run: Run | None = None
    declined: Memo[Declined] = field(default_factory=Memo)
    repeats: Memo[Callable[[Any], Any]] = field(default_factory=Memo)  # each gives the work, or None
    has_served: bool = False  # so that torch's own calls must keep their place among ours
    is_coalescing: bool = False  # the program holds a batch of the backend open


class Session:
    """One group, for the tensors of one device."""

    def __init__(self, group: Group, peers: Peers) -> None:
        self.group, self.peers = group, peers
        self.worker = (
            StreamWorker(peers.device) if peers.wire.type == "cuda" else Worker(peers.device, peers.wire)
        )
        self.memo: Memo[Any] = Memo()
        self.said: set[str] = set()
        self._is_connected = False

    def once(self, key: object, agree: Callable[[], _Value]) -> _Value:
        value: _Value = self.memo[key] if key in self.memo else self.memo.keep(key, agree())
        return value

    def connect(self) -> None:
        """All ranks call this before a plan first runs."""
        if not (self._is_connected or is_capturing(self.peers.device)):
            self.peers.connect()
            self._is_connected = True
        self.group.has_served = True

    def prepared(
        self,
        signature: Signature,
        runner: Runner | None = None,
        algorithm: str = STOCK,
        time_us: float | None = None,
    ) -> Prepared:
        slices, stages = (runner.slices, runner.stages) if runner else (1, 0)
        run = Run(str(signature.kind), signature.size_bytes, algorithm, slices, stages, time_us)
        return Prepared(run, tally_for(self.peers.members, signature, algorithm), runner)

    def count(self, prepared: Prepared) -> None:
        self.group.last_run = prepared.run
        prepared.tally.count += 1

    def run(
        self,
        runner: Runner,
        output: Tensor,
        input: Tensor,
        reduction: Reduction | None,
        async_op: bool = False,
    ) -> Pending | None:
        scratch = self.worker.scratch_for(runner)
        return self.worker.submit(
            lambda: runner(output, input, reduction, scratch), (output,), (input,), async_op
        )

    def announce(self, signature: Signature, prepared: Prepared) -> Prepared:
        self.log(f"{signature.describe(self.peers.ranks)} runs {prepared.run.algorithm}")
        return prepared

    def log(self, text: str) -> None:
        if self.peers.rank == 0 and os.environ.get("SYNTH_TORCH_LOG", "0") not in ("", "0"):
            print(f"synth.torch: {text}", file=sys.stderr)

    def warn(self, text: str) -> None:
        """Once, from the group's first rank. It must not raise there alone, if warnings are errors."""
        if self.peers.rank == 0 and text not in self.said:
            self.said.add(text)
            try:
                warnings.warn(f"synth: {text}", stacklevel=1)
            except UserWarning as warning:
                print(warning, file=sys.stderr)


groups: dict[int, Group] = {}
"""By the `id` of torch's group: every intercepted call looks here, and a weak dictionary is slower."""


def group_of(group: dist.ProcessGroup) -> Group:
    if id(group) not in groups:
        groups[id(group)] = Group()
        weakref.finalize(group, _drop, id(group)).atexit = False
    return groups[id(group)]


def _drop(key: int) -> None:
    """Breaks the cycles: a store that outlived its group would give stale addresses to the next one."""
    groups[key].repeats.clear()
    sessions = groups.pop(key).sessions
    while sessions:
        sessions.popitem()[1].memo.clear()


def session_of(group: dist.ProcessGroup, device: torch.device) -> Session:
    known = group_of(group)
    if (session := known.sessions.get(device)) is None:
        session = known.sessions[device] = Session(known, Peers.of(group, device))
    return session


def forget_decisions() -> None:
    """For new settings."""
    for group in list(groups.values()):
        group.declined.clear()
        group.repeats.clear()
        for session in group.sessions.values():
            session.memo.clear()
            session.said.clear()


def member_of(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The group that a call names, or None if this rank is not in it, and so has nothing to do."""
    return None if dist.get_rank(group) < 0 else group or dist.group.WORLD


def last_run(group: dist.ProcessGroup | None = None) -> Run | None:
    """What served this rank's latest call on the group; None before the first."""
    member = member_of(group)
    return None if member is None else group_of(member).last_run
