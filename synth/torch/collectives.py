"""The collectives whose sizes every rank knows beforehand."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from synth.collective import Collective
from synth.errors import InputError
from synth.files import StrPath
from synth.kinds import Kind
from synth.planner.result import Plan
from synth.schedule import Moves, Schedule
from synth.schedule.stored import encode_schedule
from synth.targets.torch.layout import Buffer
from synth.torch.agreement import Peers, digest
from synth.torch.choice import Choice, paced, tuned, without_cluster
from synth.torch.reduction import Reduction, name_of
from synth.torch.session import Prepared, Session, announce, cluster_for, member_of, session_of
from synth.torch.settings import Settings, current, resolve, schedule_of

Group = dist.ProcessGroup | None


def all_reduce(
    tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> dist.Work | None:
    """As `torch.distributed.all_reduce`. Every rank ends with the same bits."""
    if tensor.is_sparse:
        work: dist.Work | None = dist.all_reduce(tensor, op, group, async_op)
        return work
    return start(Kind.ALLREDUCE, tensor, tensor, op, group, async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> dist.Work | None:
    """As `torch.distributed.all_gather_into_tensor`."""
    return start(Kind.ALLGATHER, output_tensor, input_tensor, None, group, async_op)


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: Any = dist.ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> dist.Work | None:
    """As `torch.distributed.reduce_scatter_tensor`."""
    return start(Kind.REDUCESCATTER, output, input, op, group, async_op)


def run(
    plan: Plan | StrPath,
    output: Tensor,
    input: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Run one plan or plan file, of any collective, at the size of these tensors.

    A rank that has no input or no output in a rooted collective may pass an empty tensor for it.
    """
    return start(plan, output, input, op, group, async_op)


def start(
    what: Kind | Plan | StrPath, output: Tensor, input: Tensor, op: Any, group: Group, async_op: bool
) -> dist.Work | None:
    """Run a collective or a given plan. Ranks confer only the first time that they make such a call."""
    if (member := member_of(group)) is None:
        return None
    session, peers, settings = session_of(member), Peers.of(member, input.device), current()
    shapes = tuple((tensor.numel(), tensor.dtype, tensor.device) for tensor in (output, input))
    key = what, shapes, name_of(op), settings
    prepared = session.once(key, lambda: _agree(session, peers, settings, what, output, input, op))
    assert prepared is not None
    reduction = Reduction.of(op, input.dtype, peers.ranks) if Kind(prepared.run.collective).reduces else None
    return session.start(peers, prepared, output, input, reduction, async_op)


@dataclass(frozen=True)
class _Request:
    kind: Kind
    size_bytes: int
    reduction: Reduction | None
    schedule: Schedule | None  # if the caller names one


def _agree(
    session: Session,
    peers: Peers,
    unresolved: tuple[Settings, str],
    what: Kind | Plan | StrPath,
    output: Tensor,
    input: Tensor,
    op: Any,
) -> Prepared:
    with peers.agreeing() as claim:
        settings = resolve(*unresolved)
        request = _request(what, output, input, op, peers.ranks)
        claim.text = f"{_describe(request, input)} ({settings.summary})"
    content = b""
    with peers.agreeing():
        if peers.rank == 0:
            content = _choose(request, settings, peers).encode()
    content = peers.broadcast(content)
    with peers.agreeing() as claim:
        prepared = session.prepare(peers, request.kind, request.size_bytes, Choice.decode(content))
        _require_room(prepared, output, input)
        claim.text = f"plan {digest(content)}"
    announce(prepared.run, peers)
    return prepared


def _request(what: Kind | Plan | StrPath, output: Tensor, input: Tensor, op: Any, ranks: int) -> _Request:
    if isinstance(what, Kind):
        kind, schedule = what, None
    else:
        schedule = schedule_of(what)
        kind = schedule.collective.kind
        if schedule.collective.ranks != ranks:
            raise InputError(
                f"The plan is for {schedule.collective.ranks} ranks, not the group's {ranks}. Make another."
            )
    require_alike(output, input)
    if kind is Kind.ALLTOALL and (not input.dim() or len(input) % ranks):
        raise InputError(
            f"An input of shape {list(input.shape)} has no {ranks} equal parts. Give split sizes."
        )
    shares = ranks if kind.shared_out and kind is not Kind.ALLTOALL else 1
    known = output if kind in (Kind.REDUCESCATTER, Kind.SCATTER, Kind.BROADCAST) else input
    reduction = Reduction.of(op, input.dtype, ranks) if kind.reduces else None
    return _Request(kind, known.nbytes * shares, reduction, schedule)


def require_alike(output: Tensor, input: Tensor) -> None:
    if (output.dtype, output.device) != (input.dtype, input.device):
        raise InputError(
            f"The input is {input.dtype} on {input.device}, but the output is {output.dtype} on "
            f"{output.device}. Give both the same type and device."
        )


def _describe(request: _Request, input: Tensor) -> str:
    size = "" if request.kind is Kind.ALLTOALLV else f" of {request.size_bytes} bytes"
    operator = f" by {request.reduction.name}" if request.reduction else ""
    plan = f" with plan {digest(encode_schedule(request.schedule))}" if request.schedule else ""
    return f"{request.kind}{size} of {input.dtype}{operator}{plan}"


def _choose(request: _Request, settings: Settings, peers: Peers) -> Choice:
    kind, size_bytes = request.kind, request.size_bytes
    if request.schedule is None and (peers.ranks == 1 or size_bytes == 0):
        return Choice(Schedule.whole("local", Collective(kind, peers.ranks), Moves.join([])))
    cluster = cluster_for(settings, peers)
    if schedule := request.schedule or settings.plans.get((kind, peers.ranks)):
        return paced(cluster, schedule, size_bytes, settings.slices)
    if cluster is None:
        without_cluster(settings)
        return Choice()
    only_ours = request.reduction is not None and not request.reduction.is_built_into(peers.backend)
    return tuned(cluster, kind, size_bytes, peers.backend, settings, settings.force or only_ours)


def _require_room(prepared: Prepared, output: Tensor, input: Tensor) -> None:
    kind, size_bytes = Kind(prepared.run.collective), prepared.run.size_bytes
    if prepared.program is None:
        needs = (
            input.nbytes if kind is Kind.ALLGATHER else size_bytes,
            output.nbytes if kind is Kind.REDUCESCATTER else size_bytes,
        )
    else:
        needs = prepared.program.buffer_bytes[Buffer.INPUT], prepared.program.buffer_bytes[Buffer.OUTPUT]
    for name, tensor, need_bytes in zip(("input", "output"), (input, output), needs, strict=True):
        if tensor.nbytes != need_bytes and (need_bytes or not kind.rooted):
            raise InputError(
                f"This {kind} needs an {name} of {need_bytes // tensor.element_size()} elements, "
                f"not {tensor.numel()}. Check the tensors' shapes."
            )
