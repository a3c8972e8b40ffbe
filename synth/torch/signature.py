"""What all ranks know of a call, whatever its tensors."""

from __future__ import annotations

from typing import NamedTuple

import torch

from synth.kinds import Kind
from synth.units import counted, format_size


class Signature(NamedTuple):
    kind: Kind
    size_bytes: int  # as in nccl-tests
    dtype: torch.dtype
    root: int = 0

    def describe(self, ranks: int) -> str:
        return f"{self.kind} of {format_size(self.size_bytes)} on {counted(ranks, 'rank')}"

    def buffer_bytes(self, rank: int, ranks: int) -> tuple[int, int]:
        """Of one rank's input and output; 0 where a rooted collective has none there."""
        whole, share, is_root = self.size_bytes, self.size_bytes // ranks, rank == self.root
        return {
            Kind.ALLGATHER: (share, whole),
            Kind.REDUCESCATTER: (whole, share),
            Kind.BROADCAST: (whole * is_root, whole),
            Kind.REDUCE: (whole, whole * is_root),
            Kind.GATHER: (share, whole * is_root),
            Kind.SCATTER: (whole * is_root, share),
        }.get(self.kind, (whole, whole))
