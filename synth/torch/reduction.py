"""torch's reduce operators, as local arithmetic on any type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from synth.errors import InputError

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_BITWISE = ("BAND", "BOR", "BXOR")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def name_of(op: Any) -> str:
    """Such as `SUM`, for a `ReduceOp` or one of its constants."""
    return str(getattr(getattr(op, "op", op), "name", None))


@dataclass(frozen=True, eq=False)
class Reduction:
    """One operator on one real type."""

    op: Any  # as the caller gave it
    name: str
    dtype: torch.dtype
    factor: float | Tensor | None  # of each rank's input
    divisor: int | None  # of the result

    @staticmethod
    def of(op: Any, dtype: torch.dtype, ranks: int) -> Reduction:
        name = name_of(op)
        if name not in _COMBINE:
            raise InputError(f"{op!r} is no reduce operator. Give a torch.distributed.ReduceOp, such as SUM.")
        if (
            (dtype.is_complex and _COMBINE[name] is not torch.add)
            or (dtype.is_floating_point and name in _BITWISE)
            or (dtype == torch.bool and name == "AVG")
            or (name == "PREMUL_SUM" and not (dtype.is_floating_point or dtype.is_complex))
        ):
            raise InputError(f"ReduceOp.{name} is not defined on {dtype}. Use another operator or type.")
        dtype = dtype.to_real()
        if name == "PREMUL_SUM":
            return Reduction(op, name, dtype, op.__getstate__()[1], None)
        if name == "AVG" and dtype.is_floating_point and torch.finfo(dtype).max < 1e6:
            return Reduction(op, name, dtype, 1 / ranks, None)  # the sum would overflow before the mean does
        return Reduction(op, name, dtype, None, ranks if name == "AVG" else None)

    @staticmethod
    def has_native(dtype: torch.dtype) -> bool:
        """Whether every backend sends and sums this type."""
        return dtype in _FLOATS + _INTEGERS

    @cached_property
    def is_native(self) -> bool:
        return self.has_native(self.dtype)

    def is_built_into(self, backend: str) -> bool:
        """Whether torch's own collectives have this reduction, in every supported version."""
        lacking = ("AVG", "PREMUL_SUM") if backend == "gloo" else _BITWISE
        return self.is_native and self.name not in lacking

    def scaled(self, memory: Tensor) -> Tensor:
        """A rank's contribution: its input, or a copy times the factor."""
        if self.factor is None:
            return memory
        return (self._widened(memory) * self.factor).to(self.dtype).view(memory.dtype)

    def combine(self, operands: Sequence[Tensor], result: Tensor, spare: Tensor) -> None:
        """Fold the operands from the left. Partial results go to `spare`, which is one of the first two."""
        total, combine = operands[0], _COMBINE[self.name]
        for place, operand in enumerate(operands[1:], start=2):
            left, total = total, result if place == len(operands) else spare
            if operand.dtype is self.dtype and self.is_native:
                combine(left, operand, out=total)
                continue
            left, right = self._widened(left), self._widened(operand)
            if left.dtype == self.dtype:
                combine(left, right, out=total.view(self.dtype))
            else:
                sign = -(1 << 63) if self.dtype == torch.uint64 and self.name in ("MIN", "MAX") else 0
                wide = combine(left ^ sign, right ^ sign) ^ sign if sign else combine(left, right)
                total.view(self.dtype).copy_(wide)

    def finish(self, memory: Tensor) -> None:
        if self.divisor is not None:
            rounding = None if self.dtype.is_floating_point else "trunc"
            memory.view(self.dtype).copy_(self._widened(memory).div_(self.divisor, rounding_mode=rounding))

    def _widened(self, memory: Tensor) -> Tensor:
        """The values in these bytes, in a type that torch has arithmetic for."""
        values = memory.view(self.dtype)
        if self.dtype in _UNSIGNED:
            return values.long()
        return values.float() if self.dtype.is_floating_point and self.dtype not in _FLOATS else values
