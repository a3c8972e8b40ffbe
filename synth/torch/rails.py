"""A group of several domains: kernels within each, and the stock library between the ranks of one rail."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from synth.kinds import Kind
from synth.torch.kernels import Domain
from synth.torch.reduction import Reduction
from synth.torch.signature import Signature
from synth.torch.stock import call_stock
from synth.torch.tensors import flat, write_back

WITHIN = {Kind.ALLREDUCE: (Kind.REDUCESCATTER, Kind.ALLGATHER)}
"""The kernels of a collective, where that is not the collective itself."""

_ALIGNMENT = 16  # elements in a share of an allreduce, and so at least as many bytes


class Rails:
    """Domains are equally large and hold neighbouring ranks. A rail has the same place in each."""

    slices = 1

    def __init__(self, domains: Sequence[Domain], signature: Signature, reduction: Reduction | None) -> None:
        peers, width = domains[0].peers, len(domains[0].ranks)
        self._signature, self._rail, self._width = signature, peers.rail(width), width
        self._place, self._reduction = peers.rank % width, reduction
        self._unit = reduction.dtype if reduction else torch.uint8
        is_mean = reduction and reduction.name == "AVG"  # `Reduction` scales and finishes it
        self._combine = Reduction.of(dist.ReduceOp.SUM, self._unit, peers.ranks) if is_mean else reduction
        size_bytes = signature.size_bytes
        if signature.kind is Kind.ALLREDUCE:
            size_bytes += -size_bytes % (width * _ALIGNMENT * self._unit.itemsize)
        self._launches = [
            each.runner(size_bytes, self._combine if each.kind.reduces else None) for each in domains
        ]
        self._size_bytes, self.stages = size_bytes, len(domains) + 1
        self.scratch_bytes = {Kind.BROADCAST: 0, Kind.ALLTOALL: 2 * size_bytes}.get(
            signature.kind, size_bytes + size_bytes // width
        )

    def views_of(self, scratch: Tensor) -> list[Tensor]:
        """A whole message, and what a rail carries."""
        parts = scratch[: self._size_bytes], scratch[self._size_bytes : self.scratch_bytes]
        return [part.view(self._unit) for part in parts] if self.scratch_bytes else []

    @torch.inference_mode()
    def __call__(
        self, output: Tensor, input: Tensor, reduction: Reduction | None, scratch: list[Tensor]
    ) -> None:
        target = flat(output, self._unit)
        source = target if input is output else flat(input, self._unit)
        source = reduction.scaled(source) if reduction else source
        getattr(self, f"_{self._signature.kind}")(target, source, *scratch)
        write_back(output, target)

    def _allreduce(self, target: Tensor, source: Tensor, whole: Tensor, part: Tensor) -> None:
        is_padded = len(whole) > len(source)
        if is_padded:
            whole[: len(source)] = source
        self._within(part, whole if is_padded else source)
        self._between(part, part)
        self._within(whole if is_padded else target, part, 1)
        if is_padded:
            target.copy_(whole[: len(target)])

    def _allgather(self, target: Tensor, source: Tensor, whole: Tensor, part: Tensor) -> None:
        self._between(part, source)
        self._within(whole, part)
        _transpose(target, whole, self._width, self._rail.ranks)

    def _reducescatter(self, target: Tensor, source: Tensor, whole: Tensor, part: Tensor) -> None:
        _transpose(whole, source, self._rail.ranks, self._width)
        self._within(part, whole)
        self._between(target, part)

    def _alltoall(self, target: Tensor, source: Tensor, whole: Tensor, other: Tensor) -> None:
        _transpose(whole, source, self._rail.ranks, self._width)
        self._within(other, whole)
        _transpose(whole, other, self._width, self._rail.ranks)
        self._between(target, whole)

    def _broadcast(self, target: Tensor, source: Tensor) -> None:
        if source is not target and len(source):
            target.copy_(source)
        if self._place == self._signature.root % self._width:
            self._between(target, target)
        self._within(target, target)

    def _within(self, output: Tensor, input: Tensor, number: int = 0) -> None:
        self._launches[number](output, input, None, [])

    def _between(self, output: Tensor, input: Tensor) -> None:
        signature = self._signature._replace(root=self._signature.root // self._width)
        call_stock(self._rail, signature, output, input, self._combine)
        if self._reduction:
            self._reduction.finish(output)


def _transpose(target: Tensor, source: Tensor, rows: int, columns: int) -> None:
    """Of the shares, which stay whole. It copies the widest words that divide them."""
    share_bytes = source.nbytes // (rows * columns)
    is_wide = not (
        share_bytes % 8
        or target.storage_offset() * target.itemsize % 8
        or source.storage_offset() * source.itemsize % 8
    )
    if is_wide:
        target, source = target.view(torch.int64), source.view(torch.int64)
    target.view(columns, rows, -1).copy_(source.view(rows, columns, -1).transpose(0, 1))
