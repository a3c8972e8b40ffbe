"""The call that a plan must serve, and what a verifier can say against it."""

from __future__ import annotations

from dataclasses import dataclass

from synth.errors import unknown_name
from synth.protocols import Protocol
from synth.units import ELEMENT_BYTES

PLAN_TARGETS = ("msccl", "rccl", "msccl-legacy", "mscclpp", "schedule", "torch")
TARGETS = (*PLAN_TARGETS, "nccl")
NCCL_LOADS_NO_PLANS = "Stock NCCL loads no plans. Use `synth tune --target nccl` for its tuner file."


def parse_target(target: str | None, vendor: str) -> str:
    """The target's own spelling, or the default for this vendor's GPUs."""
    if target is None:
        return "rccl" if vendor == "amd" else "msccl"
    if str(target).lower() not in TARGETS:
        raise unknown_name("target", str(target), TARGETS)
    return target.lower()


@dataclass(frozen=True)
class Call:
    """What a plan is made for. Sizes are nccl-tests sizes, and both ends of the range are inclusive."""

    target: str
    size_bytes: int
    min_bytes: int
    max_bytes: int
    dtype: str = "float16"
    in_place: bool = True
    protocol: Protocol | None = None  # None: whichever is predicted fastest
    max_scratch_bytes: int | None = None  # per rank, at `max_bytes`
    max_blocks: int | None = None
    max_channels: int | None = None

    @property
    def elements(self) -> int:
        return self.size_bytes // ELEMENT_BYTES[self.dtype]


@dataclass(frozen=True)
class Finding:
    """Something wrong with a plan, and where. A warning does not make the plan fail."""

    check: str
    message: str
    rank: int | None = None
    block: int | None = None
    step: int | None = None
    warning: bool = False

    def __str__(self) -> str:
        place = (("rank", self.rank), ("block", self.block), ("step", self.step))
        where = " ".join(f"{name} {number}" for name, number in place if number is not None)
        return f"{self.check}: {where}: {self.message}" if where else f"{self.check}: {self.message}"
