"""torch's own collectives, for all the tensors that a plan takes, whichever of the two a size gets.

They go straight to the backend, past interception and a program's patches of `torch.distributed`.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from synth.kinds import Kind
from synth.torch.peers import Peers
from synth.torch.reduction import Reduction
from synth.torch.signature import Signature
from synth.torch.tensors import flat, overlap, write_back

Splits = tuple[list[int], list[int]]
"""The bytes that a rank receives from each rank, and those that it sends to each."""

_OPTIONS: dict[Kind, Any] = {
    Kind.ALLREDUCE: c10d.AllreduceOptions,
    Kind.ALLGATHER: c10d.AllgatherOptions,
    Kind.REDUCESCATTER: c10d.ReduceScatterOptions,
    Kind.ALLTOALL: c10d.AllToAllOptions,
    Kind.ALLTOALLV: c10d.AllToAllOptions,
    Kind.BROADCAST: c10d.BroadcastOptions,
    Kind.REDUCE: c10d.ReduceOptions,
    Kind.GATHER: c10d.GatherOptions,
    Kind.SCATTER: c10d.ScatterOptions,
}


def call_stock(
    peers: Peers,
    signature: Signature,
    output: Tensor,
    input: Tensor,
    reduction: Reduction | None,
    async_op: bool = False,
    splits: Splits = ([], []),
) -> dist.Work | None:
    """Only a call whose output `is_plain` may be asynchronous. See also `is_in_place`."""
    kind, backend, options = signature.kind, peers.backend, _OPTIONS[signature.kind]()
    if hasattr(options, "asyncOp"):
        options.asyncOp = async_op
    if reduction:
        options.reduceOp = reduction.op
    if kind.rooted:
        options.rootRank = signature.root
    unit = reduction.dtype if reduction else torch.uint8
    target = flat(output, unit)
    source = (
        target if input is output and is_in_place(kind) else _readable(peers, kind, target, flat(input, unit))
    )
    is_root = peers.rank == signature.root
    match kind:
        case Kind.ALLGATHER:
            work = backend._allgather_base(target, source, options)
        case Kind.REDUCESCATTER:
            work = backend._reduce_scatter_base(target, source, options)
        case Kind.ALLTOALL | Kind.ALLTOALLV:
            work = backend.alltoall_base(target, source, *splits, options)
        case Kind.GATHER:
            work = backend.gather([list(target.chunk(peers.ranks))] * is_root, [source], options)
        case Kind.SCATTER:
            work = backend.scatter([target], [list(source.chunk(peers.ranks))] * is_root, options)
        case _:
            work = getattr(backend, kind.value)([target], options)
    if async_op:
        return work  # type: ignore[no-any-return]
    if work is not None:
        work.wait()
    write_back(output, target)
    return None


def is_in_place(kind: Kind) -> bool:
    return kind in (Kind.ALLREDUCE, Kind.BROADCAST, Kind.REDUCE)


def _readable(peers: Peers, kind: Kind, target: Tensor, source: Tensor) -> Tensor:
    """The source, or a copy if it overlaps the target other than in place."""
    share_offset = {Kind.ALLGATHER: -source.nbytes, Kind.REDUCESCATTER: target.nbytes}.get(kind)
    in_place = share_offset is not None and target.data_ptr() - source.data_ptr() == share_offset * peers.rank
    return source.clone() if not in_place and overlap(source, target) else source
