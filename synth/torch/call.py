"""One call of any of torch's collectives, with its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from synth.kinds import Kind
from synth.torch.signature import Signature

Tensors = Sequence[Tensor]


class Call(NamedTuple):
    """Each side is one buffer: its tensors end to end or, if `interleaved`, their shares rank by rank."""

    kind: Kind
    outputs: Tensors
    inputs: Tensors
    async_op: bool
    op: Any = None  # a boxed ReduceOp
    root: int = 0
    is_regular: bool = True  # if not, only torch knows what it means
    interleaved: bool = False
    splits: tuple[Sequence[int], Sequence[int]] | None = None  # rows of the output and of the input

    @property
    def is_simple(self) -> bool:
        """It blocks, and has one tensor on each side, of a size that all ranks know."""
        return (
            len(self.outputs) == len(self.inputs) == 1
            and self.is_regular
            and not self.async_op
            and self.kind is not Kind.ALLTOALLV
        )

    def signature(self, ranks: int) -> Signature:
        known = self.outputs if self.kind is Kind.SCATTER else self.inputs
        shares = ranks if self.kind in (Kind.ALLGATHER, Kind.GATHER, Kind.SCATTER) else 1
        return Signature(self.kind, shares * total_bytes(known), known[0].dtype, self.root)

    def fits(self, signature: Signature, rank: int, ranks: int) -> bool:
        """Whether its tensors are what the collective needs. If not, torch has the right error."""
        tensors = (*self.inputs, *self.outputs)
        if (
            not self.is_regular
            or len({(tensor.dtype, tensor.device, tensor.layout) for tensor in tensors}) > 1
        ):
            return False
        if self.kind is Kind.ALLTOALLV or self.inputs is self.outputs:
            return 0 <= self.root < ranks
        if self.kind is Kind.ALLTOALL and any(not tensor.dim() or len(tensor) % ranks for tensor in tensors):
            return False
        return (total_bytes(self.inputs), total_bytes(self.outputs)) == signature.buffer_bytes(rank, ranks)

    def joined(self, ranks: int) -> tuple[Tensor, Tensor]:
        """The output and the input. Those of several tensors are new, so `share_out` must follow."""
        like, rows = (self.inputs or self.outputs)[0], self._rows(Kind.REDUCESCATTER, ranks)
        if len(self.inputs) == 1:
            input = self.inputs[0]
        else:
            parts = [tensor.data.reshape(rows, tensor.numel() // rows) for tensor in self.inputs]
            input = torch.cat(parts, 1) if parts else like.new_empty(0)
        if self.outputs is self.inputs:
            return input, input
        if len(self.outputs) == 1:
            return self.outputs[0], input
        return like.new_empty(sum(tensor.numel() for tensor in self.outputs)), input

    def share_out(self, output: Tensor, ranks: int) -> None:
        if len(self.outputs) > 1:
            rows = self._rows(Kind.ALLGATHER, ranks)
            lengths = [tensor.numel() // rows for tensor in self.outputs]
            for tensor, part in zip(
                self.outputs, output.view(rows, sum(lengths)).split_with_sizes(lengths, 1), strict=True
            ):
                tensor.data.copy_(part.reshape(tensor.shape))

    def _rows(self, kind: Kind, ranks: int) -> int:
        return ranks if self.interleaved and self.kind is kind else 1


def total_bytes(tensors: Tensors) -> int:
    return tensors[0].nbytes if len(tensors) == 1 else sum(tensor.nbytes for tensor in tensors)
