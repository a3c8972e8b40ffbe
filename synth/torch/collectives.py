"""The functions for collectives whose sizes every rank knows beforehand."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from synth.collective import Collective
from synth.errors import InputError
from synth.files import StrPath
from synth.kinds import Kind
from synth.planner.result import Plan
from synth.schedule import Moves, Schedule
from synth.schedule.stored import encode_schedule
from synth.torch.agreement import digest
from synth.torch.contest import Contest
from synth.torch.executor import Replay
from synth.torch.nomination import Nominator
from synth.torch.peers import is_capturing
from synth.torch.reduction import Reduction, name_of
from synth.torch.session import Prepared, Session, member_of, session_of
from synth.torch.settings import current, resolve, schedule_of
from synth.torch.signature import Signature
from synth.torch.stock import Splits, call_stock
from synth.torch.tensors import is_plain
from synth.units import counted

Group = dist.ProcessGroup | None

_Function = TypeVar("_Function")


def untraced(function: _Function) -> _Function:
    """torch.compile breaks its graph at a call of it."""
    return torch.compiler.disable(function)  # type: ignore[no-untyped-call, no-any-return]


@untraced
def all_reduce(
    tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> dist.Work | None:
    """As `torch.distributed.all_reduce`. Every rank ends with the same bits."""
    if not tensor.is_sparse:
        return start(Kind.ALLREDUCE, tensor, tensor, op, group, async_op)
    if (member := member_of(group)) is None:
        return None
    work = member.allreduce([tensor], op)
    if async_op:
        return work
    work.wait()
    return None


@untraced
def all_gather_single(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> dist.Work | None:
    """As `torch.distributed.all_gather_single`."""
    return start(Kind.ALLGATHER, output_tensor, input_tensor, None, group, async_op)


@untraced
def reduce_scatter_single(
    output: Tensor, input: Tensor, op: Any = dist.ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> dist.Work | None:
    """As `torch.distributed.reduce_scatter_single`."""
    return start(Kind.REDUCESCATTER, output, input, op, group, async_op)


all_gather_into_tensor, reduce_scatter_tensor = all_gather_single, reduce_scatter_single


@untraced
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> dist.Work | None:
    """As `torch.distributed.broadcast`."""
    if (member := member_of(group)) is None:
        return None
    if (src is None) == (group_src is None):
        raise InputError("A broadcast needs one source. Give either `src` or `group_src`.")
    root = dist.get_group_rank(member, src) if src is not None else group_src
    return start(Kind.BROADCAST, tensor, tensor, None, member, async_op, root or 0)


@untraced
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
    what: Kind | Plan | StrPath,
    output: Tensor,
    input: Tensor,
    op: Any,
    group: Group,
    async_op: bool,
    root: int = 0,
) -> dist.Work | None:
    """Run a collective or a given plan. Ranks confer only the first time that they make such a call."""
    if (member := member_of(group)) is None:
        return None
    session = session_of(member, input.device)
    key = (
        what,
        output.nbytes,
        output.dtype,
        output.device,
        input.nbytes,
        input.dtype,
        name_of(op),
        root,
        current(),
    )
    if (agreed := session.memo.get(key)) is None or dist.get_debug_level() == dist.DebugLevel.DETAIL:  # type: ignore[attr-defined]
        *agreed, is_final = _agree(session, what, output, input, op, root)
        if is_final:
            session.memo.keep(key, agreed)
    signature, prepared, reduction = agreed
    if reduction and reduction.name == "PREMUL_SUM":  # each call has a factor of its own
        reduction = Reduction.of(op, input.dtype, session.peers.ranks)
    return serve(session, signature, prepared, output, input, reduction, async_op)


def serve(
    session: Session,
    signature: Signature,
    prepared: Prepared,
    output: Tensor,
    input: Tensor,
    reduction: Reduction | None,
    async_op: bool,
    splits: Splits = ([], []),
) -> dist.Work | None:
    session.count(prepared)
    if prepared.runner:
        return session.run(prepared.runner, output, input, reduction, async_op)
    worker = session.worker
    call = partial(call_stock, session.peers, signature, output, input, reduction, splits=splits)
    if async_op and not (is_plain(output) and output.device.type == "cpu"):
        return worker.submit(call, (output,), (input,), async_op, threaded=False)
    with worker.before_stock(async_op):
        return call(async_op)


def _agree(
    session: Session, what: Kind | Plan | StrPath, output: Tensor, input: Tensor, op: Any, root: int
) -> tuple[Signature, Prepared, Reduction | None, bool]:
    """Also tells whether the answer holds for later calls."""
    peers = session.peers
    with peers.conference.agreeing() as claim:
        settings = resolve(*current())
        schedule = None if isinstance(what, Kind) else _given(what, peers.ranks)
        kind, root = (
            (schedule.collective.kind, schedule.collective.root) if schedule else (Kind(str(what)), root)
        )
        signature = _signature(kind, root, output, input, peers.ranks)
        reduction = Reduction.of(op, input.dtype, peers.ranks) if kind.reduces else None
        claim.text = f"{_describe(signature, reduction, schedule)} ({settings.summary})"
    if schedule is None and (peers.ranks == 1 or signature.size_bytes == 0):
        schedule = Schedule.whole("local", Collective(kind, peers.ranks, root=root), Moves.join([]))
    force = settings.force or bool(reduction and not reduction.is_built_into(peers.backend_name))
    nominate = partial(Nominator.nominate, given=schedule, force=force)
    decision = Contest(session, signature, settings, nominate, reduction=reduction).decide()
    with peers.conference.agreeing():
        prepared = decision.prepare(session, signature, reduction)
        _require_buffers(session, signature, prepared, output, input)
    return signature, session.announce(signature, prepared), reduction, decision.is_final


def _given(plan: Plan | StrPath, ranks: int) -> Schedule:
    schedule = schedule_of(plan)
    if schedule.collective.ranks != ranks:
        raise InputError(
            f"The plan is for {counted(schedule.collective.ranks, 'rank')}, not the group's {ranks}. Make "
            "another."
        )
    return schedule


def _signature(kind: Kind, root: int, output: Tensor, input: Tensor, ranks: int) -> Signature:
    require_alike(output, input)
    if kind is Kind.ALLTOALL and (not input.dim() or len(input) % ranks):
        raise InputError(
            f"An input of shape {list(input.shape)} has no {ranks} equal parts. Give split sizes."
        )
    shares = ranks if kind.shared_out and kind is not Kind.ALLTOALL else 1
    known = output if kind in (Kind.REDUCESCATTER, Kind.SCATTER, Kind.BROADCAST) else input
    return Signature(kind, known.nbytes * shares, input.dtype, root)


def require_alike(output: Tensor, input: Tensor) -> None:
    if (output.dtype, output.device) != (input.dtype, input.device):
        raise InputError(
            f"The input is {input.dtype} on {input.device}, but the output is {output.dtype} on "
            f"{output.device}. Give both the same type and device."
        )


def _describe(signature: Signature, reduction: Reduction | None, schedule: Schedule | None) -> str:
    size = "" if signature.kind is Kind.ALLTOALLV else f" of {signature.size_bytes} bytes"
    root = f" at root {signature.root}" * signature.kind.rooted
    operator = f" by {reduction.name}" if reduction else ""
    plan = f" with plan {digest(encode_schedule(schedule))}" if schedule else ""
    return f"{signature.kind}{size} of {signature.dtype}{root}{operator}{plan}"


def _require_buffers(
    session: Session, signature: Signature, prepared: Prepared, output: Tensor, input: Tensor
) -> None:
    kind, runner, peers = signature.kind, prepared.runner, session.peers
    needs = (
        runner.buffer_bytes if isinstance(runner, Replay) else signature.buffer_bytes(peers.rank, peers.ranks)
    )
    for name, tensor, need_bytes in zip(("input", "output"), (input, output), needs, strict=True):
        if tensor.nbytes != need_bytes and (need_bytes or not kind.rooted):
            raise InputError(
                f"This {kind} needs an {name} of {counted(need_bytes // tensor.element_size(), 'element')}, "
                f"not {tensor.numel()}. Check the tensors' shapes."
            )
    if runner and not is_capturing(peers.device):
        session.worker.scratch_for(runner)
