"""All-to-all, even or uneven, with autograd. An uneven one is planned at each call from one gathered matrix."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from synth.arrays import Ints
from synth.errors import InputError
from synth.kinds import Kind
from synth.schedule import Schedule
from synth.topology.model import Cluster
from synth.torch.agreement import Peers, digest
from synth.torch.choice import Choice
from synth.torch.collectives import Group, require_alike, start, without_cluster
from synth.torch.session import announce, cluster_for, member_of, session_of
from synth.torch.settings import current, resolve

Rows = Sequence[int] | Tensor | None


def all_to_all_single(
    output: Tensor | None,
    input: Tensor,
    output_split_sizes: Rows = None,
    input_split_sizes: Rows = None,
    group: Group = None,
    async_op: bool = False,
) -> Tensor | dist.Work | None:
    """As `torch.distributed.all_to_all_single`, but gradients flow, and a blocking call returns the output.

    What a rank receives follows from the `input_split_sizes` of all. So `output` may be None, to have it
    made, and `output_split_sizes` is only checked. Give split sizes on every rank, or on none.
    """
    if (member := member_of(group)) is None:
        return None
    if output is None and async_op:
        raise InputError("An asynchronous all-to-all cannot return its output. Pass a tensor for it.")
    differentiable = torch.is_grad_enabled() and input.requires_grad
    if all(rows is None or not len(rows) for rows in (output_split_sizes, input_split_sizes)):
        output = input.new_empty(input.shape) if output is None else output
        matrix, work = None, start(Kind.ALLTOALL, output, input, None, member, async_op)
    else:
        peers = Peers.of(member, input.device)
        matrix, differentiable = _gather_matrix(peers, input, input_split_sizes, differentiable)
        if output is None:
            rows = int(matrix[:, peers.rank].sum()) // max(1, _row_bytes(input))
            output = input.new_empty((rows, *input.shape[1:]))
        work = _start_uneven(peers, matrix, output, input, async_op, output_split_sizes)
    if differentiable:
        _Exchanged.record(output, input, member, matrix)
    return work if async_op else output


def _gather_matrix(peers: Peers, input: Tensor, rows: Rows, differentiable: bool) -> tuple[Ints, bool]:
    """The bytes from each rank to each, and whether any rank wants gradients: then all must send theirs."""
    with peers.agreeing() as claim:
        sent_bytes = _split_bytes("input", input, rows, peers.ranks)
        claim.text = f"{Kind.ALLTOALLV} of {input.dtype} ({resolve(*current()).summary})"
    gathered = peers.gather(torch.tensor([*sent_bytes, differentiable], device="cpu")).numpy()
    return gathered[:, :-1], torch.is_grad_enabled() and bool(gathered[:, -1].any())


def _start_uneven(
    peers: Peers, matrix: Ints, output: Tensor, input: Tensor, async_op: bool, output_rows: Rows = None
) -> dist.Work | None:
    session, splits = session_of(peers.group), (matrix[:, peers.rank].tolist(), matrix[peers.rank].tolist())
    with peers.agreeing() as claim:
        require_alike(output, input)
        _require_arrivals(output, output_rows, splits[0])
        choice = _choose(peers, matrix)
        prepared = session.prepare(peers, Kind.ALLTOALLV, input.nbytes, choice, splits)
        claim.text = f"{Kind.ALLTOALLV} with plan {_digest(choice.schedule)}"
    if session.last_run is None or session.last_run.algorithm != prepared.run.algorithm:
        announce(prepared.run, peers)
    return session.start(peers, prepared, output, input, None, async_op)


def _choose(peers: Peers, matrix: Ints) -> Choice:
    """Every rank plans for itself, which is quicker than to wait for one and then for its broadcast."""
    settings = resolve(*current())
    if peers.ranks == 1 or matrix.sum() == matrix.trace():
        return Choice()
    if (cluster := cluster_for(settings, peers)) is None:
        return without_cluster(settings)
    return Choice(_planner(cluster).schedule(np.ascontiguousarray(matrix), force=settings.force))


@lru_cache(maxsize=16)
def _planner(cluster: Cluster) -> Any:
    from synth.solve.uneven import prepare

    return prepare(cluster)


def _digest(schedule: Schedule | None) -> str:
    if schedule is None or (pieces := schedule.collective.pieces) is None:
        return "none"
    columns = *schedule.moves.columns, pieces.origin, pieces.destination, pieces.length_bytes
    return digest(*(column.tobytes() for column in columns))


def _row_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.element_size()


def _split_bytes(name: str, tensor: Tensor, rows: Rows, ranks: int) -> list[int]:
    length = len(tensor) if tensor.dim() else 0
    listed = rows.tolist() if isinstance(rows, Tensor) else () if rows is None else rows
    counts = [operator.index(count) for count in listed] or [length // ranks] * ranks
    if len(counts) != ranks or min(counts) < 0 or sum(counts) != length or not tensor.dim():
        raise InputError(
            f"The split sizes {reprlib.repr(counts)} do not fit an {name} of shape {list(tensor.shape)}. "
            f"Give {ranks} counts of rows that add up to its length."
        )
    return [count * _row_bytes(tensor) for count in counts]


def _require_arrivals(output: Tensor, rows: Rows, arriving_bytes: list[int]) -> None:
    if rows is not None and len(rows):
        expected_bytes = _split_bytes("output", output, rows, len(arriving_bytes))
        for rank, (expected, arriving) in enumerate(zip(expected_bytes, arriving_bytes, strict=True)):
            if expected != arriving:
                raise InputError(
                    f"output_split_sizes expects {expected} bytes from rank {rank}, which sends {arriving}. "
                    "Correct them, or leave them out."
                )
    if output.nbytes != sum(arriving_bytes):
        raise InputError(
            f"The output holds {output.nbytes} bytes, but {sum(arriving_bytes)} arrive. "
            "Correct its shape, or pass None to have it made."
        )


class _Exchanged(torch.autograd.Function):
    """Ties an output that is already on its way to its input. The gradient takes the opposite way."""

    @staticmethod
    def record(output: Tensor, input: Tensor, group: dist.ProcessGroup, matrix: Ints | None) -> None:
        if output is not input and not output._is_view():
            output.detach_()  # a buffer that is used again must not lead back into its last step's graph
        anchor = torch.empty(
            0, requires_grad=True
        )  # keeps a rank with no gradient to get in the backward pass
        _Exchanged.apply(output, input, anchor, group, matrix)

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        input: Tensor,
        _anchor: Tensor,
        group: dist.ProcessGroup,
        matrix: Ints | None,
    ) -> Tensor:
        ctx.mark_dirty(output)
        ctx.exchange = input.shape, group, matrix
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (shape, group, matrix), gradient = ctx.exchange, gradients[0]
        returned = gradient.new_empty(shape)
        if matrix is None:
            start(Kind.ALLTOALL, returned, gradient, None, group, async_op=False)
        else:
            matrix = matrix.T
            _start_uneven(Peers.of(group, gradient.device), matrix, returned, gradient, async_op=False)
        if torch.is_grad_enabled():
            _Exchanged.record(returned, gradient, group, matrix)
        overwritten = torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None
        return overwritten, returned, None, None, None
