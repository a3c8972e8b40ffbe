"""torch's `c10d` operators, through which every collective of a program passes, as calls of one form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from synth.kinds import Kind
from synth.torch.call import Call, Tensors, total_bytes


def _are_equal(shares: Tensors) -> bool:
    return len({share.numel() for share in shares}) <= 1


def _first(lists: Sequence[Tensors]) -> Tensors:
    return lists[0] if lists else ()


def _in_proportion(wholes: Tensors, shares: Tensors) -> bool:
    total, part = total_bytes(wholes), total_bytes(shares)
    return len(wholes) == len(shares) and all(
        w.nbytes * part == s.nbytes * total for w, s in zip(wholes, shares, strict=True)
    )


# Each has the parameters of the operator whose name it bears. `Any` stands for what is not read.


def allreduce_(
    tensors: Tensors,
    process_group: Any,
    reduce_op: Any,
    sparse_indices: Any,
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    return Call(
        Kind.ALLREDUCE, tensors, tensors, async_op, reduce_op, 0, len(tensors) == 1 and sparse_indices is None
    )


def allreduce_coalesced_(
    tensors: Tensors, process_group: Any, reduce_op: Any, async_op: bool = True, timeout: Any = -1
) -> Call:
    return Call(Kind.ALLREDUCE, tensors, tensors, async_op, reduce_op)


def _allgather_base_(
    output_tensor: Tensor, input_tensor: Tensor, process_group: Any, async_op: bool = True, timeout: Any = -1
) -> Call:
    return Call(Kind.ALLGATHER, (output_tensor,), (input_tensor,), async_op)


def allgather_(
    output_tensors: Sequence[Tensors],
    input_tensors: Tensors,
    process_group: Any,
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    shares = _first(output_tensors)
    return Call(
        Kind.ALLGATHER,
        shares,
        input_tensors,
        async_op,
        is_regular=len(input_tensors) == 1 and _are_equal(shares),
    )


def allgather_coalesced_(
    output_lists: Sequence[Tensors], input_list: Tensors, process_group: Any, async_op: bool = True
) -> Call:
    lengths = [tensor.numel() for tensor in input_list]
    is_regular = all([tensor.numel() for tensor in share] == lengths for share in output_lists)
    outputs = [tensor for share in output_lists for tensor in share]
    return Call(Kind.ALLGATHER, outputs, input_list, async_op, is_regular=is_regular)


def allgather_into_tensor_coalesced_(
    outputs: Tensors, inputs: Tensors, process_group: Any, async_op: bool = True
) -> Call:
    return Call(Kind.ALLGATHER, outputs, inputs, async_op, None, 0, _in_proportion(outputs, inputs), True)


def _reduce_scatter_base_(
    output_tensor: Tensor,
    input_tensor: Tensor,
    process_group: Any,
    reduce_op: Any,
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    return Call(Kind.REDUCESCATTER, (output_tensor,), (input_tensor,), async_op, reduce_op)


def reduce_scatter_(
    output_tensors: Tensors,
    input_tensors: Sequence[Tensors],
    process_group: Any,
    reduce_op: Any,
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    shares = _first(input_tensors)
    return Call(
        Kind.REDUCESCATTER,
        output_tensors,
        shares,
        async_op,
        reduce_op,
        0,
        len(output_tensors) == 1 and _are_equal(shares),
    )


def reduce_scatter_tensor_coalesced_(
    outputs: Tensors,
    inputs: Tensors,
    process_group: Any,
    reduce_op: Any,
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    return Call(
        Kind.REDUCESCATTER, outputs, inputs, async_op, reduce_op, 0, _in_proportion(inputs, outputs), True
    )


def alltoall_base_(
    output: Tensor,
    input: Tensor,
    process_group: Any,
    output_split_sizes: Sequence[int],
    input_split_sizes: Sequence[int],
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    if not (output_split_sizes or input_split_sizes):
        return Call(Kind.ALLTOALL, (output,), (input,), async_op)
    return Call(Kind.ALLTOALLV, (output,), (input,), async_op, splits=(output_split_sizes, input_split_sizes))


def alltoall_(
    output_tensors: Tensors,
    input_tensors: Tensors,
    process_group: Any,
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    """No rank can tell from its own tensors that the others' are of one size."""
    return Call(Kind.ALLTOALLV, output_tensors, input_tensors, async_op)


def broadcast_(
    tensors: Tensors,
    process_group: Any,
    root_rank: int,
    root_tensor: Any,
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    return Call(Kind.BROADCAST, tensors, tensors, async_op, None, root_rank, len(tensors) == 1)


def reduce_(
    tensors: Tensors,
    process_group: Any,
    reduce_op: Any,
    root_rank: int,
    root_tensor: Any,
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    return Call(Kind.REDUCE, tensors, tensors, async_op, reduce_op, root_rank, len(tensors) == 1)


def gather_(
    output_tensors: Sequence[Tensors],
    input_tensors: Tensors,
    process_group: Any,
    root_rank: int,
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    shares = _first(output_tensors)
    return Call(
        Kind.GATHER,
        shares,
        input_tensors,
        async_op,
        None,
        root_rank,
        len(input_tensors) == 1 and _are_equal(shares),
    )


def scatter_(
    output_tensors: Tensors,
    input_tensors: Sequence[Tensors],
    process_group: Any,
    root_rank: int,
    async_op: bool = True,
    timeout: Any = -1,
) -> Call:
    shares = _first(input_tensors)
    return Call(
        Kind.SCATTER,
        output_tensors,
        shares,
        async_op,
        None,
        root_rank,
        len(output_tensors) == 1 and _are_equal(shares),
    )


Key = Callable[[tuple[Any, ...]], object]
"""From an operator's arguments, as little as tells which of its calls one is: it runs for every call."""


def _of_tensor(at: int) -> Key:
    return lambda arguments: ((tensor := arguments[at]).nbytes, tensor.dtype)


def _of_list(at: int, root_at: int | None = None) -> Key:
    def key(arguments: tuple[Any, ...]) -> object:
        tensors, root = arguments[at], root_at and arguments[root_at]
        if len(tensors) == 1:
            return tensors[0].nbytes, tensors[0].dtype, root
        return *((tensor.nbytes, tensor.dtype) for tensor in tensors), root

    return key


def _of_alltoall(arguments: tuple[Any, ...]) -> object:
    """Ranks must agree on the key, and the sizes of an uneven one differ."""
    input = arguments[1]
    return input.dtype if arguments[3] or arguments[4] else (input.nbytes, input.dtype)


OPERATORS: dict[Callable[..., Call], Key] = {
    allreduce_: _of_list(0),
    allreduce_coalesced_: _of_list(0),
    _allgather_base_: _of_tensor(1),
    allgather_: _of_list(1),
    allgather_coalesced_: _of_list(1),
    allgather_into_tensor_coalesced_: _of_list(1),
    _reduce_scatter_base_: _of_tensor(1),
    reduce_scatter_: _of_list(0),
    reduce_scatter_tensor_coalesced_: _of_list(1),
    alltoall_base_: _of_alltoall,
    alltoall_: lambda _: None,
    broadcast_: _of_list(0, root_at=2),
    reduce_: _of_list(0, root_at=3),
    gather_: _of_list(1, root_at=3),
    scatter_: _of_list(0, root_at=3),
}
