"""All-to-all, even or uneven, with autograd."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from synth.errors import InputError
from synth.kinds import Kind
from synth.torch.collectives import Group, require_alike, serve, start, untraced
from synth.torch.session import member_of, session_of
from synth.torch.settings import current
from synth.torch.signature import Signature
from synth.torch.uneven import Exchanger, Rows, Traffic, require_arrivals, split_bytes


@untraced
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
        traffic, work = None, start(Kind.ALLTOALL, output, input, None, member, async_op)
    else:
        session = session_of(member, input.device)
        exchanger = session.once((Exchanger, current()), lambda: Exchanger.of(session))
        sent_bytes = partial(split_bytes, "input", input, input_split_sizes, session.peers.ranks)
        # If one rank wants gradients, all send theirs.
        traffic, differentiable = exchanger.gather(sent_bytes, differentiable)
        differentiable &= torch.is_grad_enabled()
        output = traffic.new_output(input) if output is None else output
        work = _start_uneven(traffic, output, input, output_split_sizes, async_op)
    if differentiable:
        _record(output, input, member, traffic)
    return work if async_op else output


def _start_uneven(
    traffic: Traffic, output: Tensor, input: Tensor, output_rows: Rows, async_op: bool
) -> dist.Work | None:
    session, arriving_bytes = traffic.exchanger.session, traffic.splits[0]

    def check() -> None:
        require_alike(output, input)
        if output_rows is not None and len(output_rows):
            require_arrivals(split_bytes("output", output, output_rows, len(arriving_bytes)), arriving_bytes)
        if output.nbytes != sum(arriving_bytes):
            raise InputError(
                f"The output holds {output.nbytes} bytes, but {sum(arriving_bytes)} arrive. "
                "Correct its shape, or pass None to have it made."
            )

    prepared = traffic.prepare(input.dtype, check)
    signature = Signature(Kind.ALLTOALLV, input.nbytes, input.dtype)
    return serve(session, signature, prepared, output, input, None, async_op, traffic.splits)


def _record(output: Tensor, input: Tensor, group: dist.ProcessGroup, traffic: Traffic | None) -> None:
    """Tie an output that is already on its way to its input.

    A tensor that always wants a gradient keeps a rank in the backward pass even if its input wants none.
    """
    if output is not input and output._base is None:
        output.detach_()  # a buffer that is used again must not lead back into its last step's graph
    anchor = torch.empty(0, requires_grad=True)
    _Exchanged.apply(output, input, anchor, (input.shape, group, traffic))  # type: ignore[no-untyped-call]


class _Exchanged(torch.autograd.Function):
    """The gradient goes back the way that the values came."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, _input: Tensor, _anchor: Tensor, way: object) -> Tensor:
        ctx.mark_dirty(output)
        ctx.way = way
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (shape, group, traffic), gradient = ctx.way, gradients[0]
        returned = gradient.new_empty(shape)
        if traffic is None:
            start(Kind.ALLTOALL, returned, gradient, None, group, async_op=False)
        else:
            traffic = traffic.reversed()
            _start_uneven(traffic, returned, gradient, None, async_op=False)
        if torch.is_grad_enabled():
            _record(returned, gradient, group, traffic)
        overwritten = torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None
        return overwritten, returned, None, None
