"""torch's own collectives, for all the tensors that a schedule takes, whichever of the two a size gets."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor

from synth.kinds import Kind
from synth.torch.agreement import Peers, all_gather_single, reduce_scatter_single
from synth.torch.executor import as_bytes, is_plain, overlap, write_back
from synth.torch.reduction import Reduction

Splits = tuple[list[int], list[int]]
"""The bytes that a rank receives from each rank, and those that it sends to each."""


def call_stock(
    kind: Kind,
    output: Tensor,
    input: Tensor,
    reduction: Reduction | None,
    splits: Splits | None,
    peers: Peers,
    async_op: bool,
) -> dist.Work | None:
    """Only a call whose output `is_plain` may be asynchronous."""
    work: dist.Work | None
    if kind is Kind.ALLREDUCE and reduction is not None and is_plain(output):
        work = dist.all_reduce(output, reduction.op, peers.group, async_op)
        return work
    target = as_bytes(output)
    source = target if kind is Kind.ALLREDUCE else _readable(kind, target, as_bytes(input), peers.rank)
    if reduction is None and kind is Kind.ALLGATHER:
        work = all_gather_single(target, source, peers.group, async_op)
    elif reduction is None:
        received, sent = splits or (None, None)
        work = dist.all_to_all_single(target, source, received, sent, peers.group, async_op)
    elif kind is Kind.ALLREDUCE:
        work = dist.all_reduce(target.view(reduction.dtype), reduction.op, peers.group, async_op)
    else:
        values = target.view(reduction.dtype), source.view(reduction.dtype)
        work = reduce_scatter_single(*values, reduction.op, peers.group, async_op)
    write_back(output, target)
    return work


def _readable(kind: Kind, target: Tensor, source: Tensor, rank: int) -> Tensor:
    """The source, or a copy if it overlaps the target other than in place."""
    share_offset = {Kind.ALLGATHER: -source.numel(), Kind.REDUCESCATTER: target.numel()}.get(kind)
    in_place = share_offset is not None and target.data_ptr() - source.data_ptr() == share_offset * rank
    return source.clone() if not in_place and overlap(source, target) else source
