"""Any tensor as flat memory."""

from __future__ import annotations

import torch
from torch import Tensor


def flat(tensor: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """The tensor's elements in order, seen as `dtype`: its own memory if it `is_plain`, else a copy."""
    dense = tensor.data if is_plain(tensor) else tensor.data.resolve_conj().resolve_neg().contiguous()
    dense = dense.as_strided((dense.numel(),), (1,))
    return dense if dense.dtype is dtype else dense.view(dtype)


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    start = max(first.data_ptr(), second.data_ptr())
    return start < min(first.data_ptr() + first.nbytes, second.data_ptr() + second.nbytes)


def write_back(output: Tensor, memory: Tensor) -> None:
    """Put into `output` the bytes that were written to `memory` in its stead."""
    if output.numel() and not (memory.data_ptr() == output.data_ptr() and is_plain(output)):
        output.data.copy_(memory.view(output.dtype).view(output.shape))
