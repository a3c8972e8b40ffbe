"""The few words that ranks exchange before a plan first runs, so that none goes on alone and hangs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from synth.errors import SynthError, VerificationError

_TEXT_BYTES = 512
_FAILED = "failed: "


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:15]


@dataclass
class Claim:
    """What this rank is about to do, in words that every rank must share."""

    text: str = ""


@dataclass(frozen=True)
class Peers:
    """A process group, as reached from one device."""

    group: dist.ProcessGroup
    device: torch.device  # where messages start and end
    backend: str

    @staticmethod
    def of(group: dist.ProcessGroup, device: torch.device) -> Peers:
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        backend = backends.get(device.type)
        if backend is None:
            raise SynthError(f"The process group has no backend for tensors on {device}. Move the tensors.")
        return Peers(group, torch.device("cpu") if backend == "gloo" else device, backend)

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def ranks(self) -> int:
        return self.group.size()

    def gather(self, row: Tensor) -> Tensor:
        """Every rank's row, on the host."""
        rows = row.new_empty(self.ranks * len(row), device=self.device)
        all_gather_single(rows, row.to(self.device), self.group)
        return rows.cpu().view(self.ranks, -1)

    def broadcast(self, content: bytes) -> bytes:
        """What the group's first rank gave, which must not be empty."""
        first = dist.get_global_rank(self.group, 0)
        length = torch.tensor([len(content)], device=self.device)
        dist.broadcast(length, first, self.group)
        memory = _tensor(content.ljust(int(length))).to(self.device)
        dist.broadcast(memory, first, self.group)
        return memory.cpu().numpy().tobytes()

    @contextmanager
    def agreeing(self) -> Iterator[Claim]:
        """Local work that ends in an error on every rank if it fails on one, or if their claims differ."""
        claim = Claim()
        try:
            yield claim
        except Exception as error:
            self._dissent(f"{_FAILED}{error}")
            raise
        if texts := self._dissent(claim.text):
            raise self._error(texts)

    def _dissent(self, text: str) -> list[str]:
        """Nothing if all ranks say the same, else what each says."""
        digests = self.gather(torch.tensor([int(digest(text.encode()), 16)], device="cpu"))
        if (digests == digests[0]).all():
            return []
        rows = self.gather(_tensor(text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES)))
        return [row.tobytes().decode(errors="replace").rstrip() for row in rows.numpy()]

    def _error(self, texts: list[str]) -> SynthError:
        names = dist.get_process_group_ranks(self.group)
        for name, text in zip(names, texts, strict=True):
            if text.startswith(_FAILED):
                return SynthError(f"No rank runs this collective, because rank {name} {text}")
        other = next((rank for rank, text in enumerate(texts) if text != texts[0]), -1)
        return VerificationError(
            f"Ranks disagree, which would hang. Rank {names[0]}: {texts[0]}. Rank {names[other]}: "
            f"{texts[other]}. Give every rank the same call, cluster, plans and version of synth."
        )


def _tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


# Newer versions of torch have renamed these two, and warn of the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
