"""What this process remembers about each process group."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from synth.kinds import Kind
from synth.targets.torch.program import RankProgram, rank_program
from synth.topology.model import Cluster
from synth.torch.agreement import Peers
from synth.torch.choice import Choice
from synth.torch.executor import execute, is_plain, scratch_bytes
from synth.torch.reduction import Reduction
from synth.torch.settings import Settings, cluster_of_group
from synth.torch.stock import Splits, call_stock
from synth.torch.worker import Worker
from synth.units import format_size

_MAX_REMEMBERED_CALLS = 4096


@dataclass(frozen=True)
class Run:
    """What served a call on this rank."""

    collective: str
    size_bytes: int
    algorithm: str  # the schedule's name, or "torch" for torch's own collective
    slices: int
    stages: int  # batches of messages that this rank posts; 0 for torch's own collective
    time_us: float | None  # of the schedule, as predicted; None where nothing was predicted


@dataclass(frozen=True, eq=False)
class Prepared:
    """All that a call needs, once the ranks agree on it."""

    run: Run
    program: RankProgram | None  # None: torch's own collective
    splits: Splits | None = None


@dataclass(eq=False)
class Session:
    """It holds no reference to its group, and goes with it."""

    workers: dict[torch.device, Worker] = field(default_factory=dict)
    agreed: dict[object, Prepared | None] = field(default_factory=dict)
    last_run: Run | None = None

    def once(self, key: object, agree: Callable[[], Prepared | None]) -> Prepared | None:
        """What `agree` gave for this key. Ranks make the same calls, so they remember and forget alike."""
        debugging = dist.get_debug_level() == dist.DebugLevel.DETAIL  # type: ignore[attr-defined]
        if debugging or key not in self.agreed:
            if len(self.agreed) >= _MAX_REMEMBERED_CALLS:
                del self.agreed[next(iter(self.agreed))]
            self.agreed[key] = agree()
        return self.agreed[key]

    def worker(self, device: torch.device) -> Worker:
        if device not in self.workers:
            self.workers[device] = Worker(device)
        return self.workers[device]

    def prepare(
        self, peers: Peers, kind: Kind, size_bytes: int, choice: Choice, splits: Splits | None = None
    ) -> Prepared:
        """This rank's part of the choice, with its scratch memory set aside."""
        if choice.schedule is None:
            return Prepared(Run(str(kind), size_bytes, "torch", 1, 0, None), None, splits)
        program = rank_program(choice.schedule, peers.rank, size_bytes, choice.pace)
        self.worker(peers.device).reserve(scratch_bytes(program))
        algorithm, slices = choice.schedule.algorithm, choice.pace.slices
        return Prepared(
            Run(str(kind), size_bytes, algorithm, slices, len(program.stages), choice.time_us), program
        )

    def start(
        self,
        peers: Peers,
        prepared: Prepared,
        output: Tensor,
        input: Tensor,
        reduction: Reduction | None,
        async_op: bool,
    ) -> dist.Work | None:
        self.last_run, program, worker = prepared.run, prepared.program, self.worker(peers.device)
        if program is None:
            if not async_op:
                worker.join()  # calls keep their order, whichever of them get a schedule
            call = Kind(prepared.run.collective), output, input, reduction, prepared.splits, peers
            if is_plain(output) and not (async_op and output.is_cuda):
                return call_stock(*call, async_op=async_op)
            work = worker.submit(lambda _: call_stock(*call, async_op=False), output, input, threaded=False)
        else:
            arguments = program, output, input, reduction, peers.group
            work = worker.submit(
                lambda scratch: execute(*arguments, scratch), output, input, threaded=async_op
            )
        if async_op:
            return work
        work.wait()
        return None


_sessions: WeakKeyDictionary[dist.ProcessGroup, Session] = WeakKeyDictionary()


def session_of(group: dist.ProcessGroup) -> Session:
    if group not in _sessions:
        _sessions[group] = Session()
    return _sessions[group]


def member_of(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The group that a call names, or None if this rank is not in it, and so has nothing to do."""
    return None if dist.get_rank(group) < 0 else group or dist.group.WORLD


def cluster_for(settings: Settings, peers: Peers) -> Cluster | None:
    members = tuple(dist.get_process_group_ranks(peers.group))
    return settings.cluster and cluster_of_group(settings.cluster, members, dist.get_world_size())


def announce(run: Run, peers: Peers) -> None:
    if peers.rank == 0 and os.environ.get("SYNTH_TORCH_LOG", "0") not in ("", "0"):
        what = f"{run.collective} of {format_size(run.size_bytes)} on {peers.ranks} ranks"
        print(f"synth.torch: {what} runs {run.algorithm}", file=sys.stderr)


def last_run(group: dist.ProcessGroup | None = None) -> Run | None:
    """What served this rank's latest call on the group; None before the first."""
    member = member_of(group)
    return None if member is None else session_of(member).last_run
