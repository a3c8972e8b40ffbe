"""torch's own collectives, for all the tensors that a schedule takes, whichever of the two a size gets."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor

from synth.kinds import Kind
from synth.torch.agreement import Peers, all_gather_single, reduce_scatter_single
from synth.torch.executor import as_bytes, overlap, write_back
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
    memory = target = as_bytes(output)
    source = target if input is output else as_bytes(input)
    share_offset = {Kind.ALLGATHER: -source.numel(), Kind.REDUCESCATTER: target.numel()}.get(kind)
    in_place = share_offset is not None and target.data_ptr() - source.data_ptr() == share_offset * peers.rank
    if kind is not Kind.ALLREDUCE and overlap(source, target) and not in_place:
        source = source.clone()
    work: dist.Work | None
    if reduction is not None:
        target, source = target.view(reduction.dtype), source.view(reduction.dtype)
        if kind is Kind.ALLREDUCE:
            work = dist.all_reduce(target, reduction.op, peers.group, async_op)
        else:
            work = reduce_scatter_single(target, source, reduction.op, peers.group, async_op)
    elif kind is Kind.ALLGATHER:
        work = all_gather_single(target, source, peers.group, async_op)
    else:
        received, sent = splits or (None, None)
        work = dist.all_to_all_single(target, source, received, sent, peers.group, async_op)
    write_back(output, memory)
    return work
