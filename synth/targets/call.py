"""The call that a plan must serve, and what a verifier can say against it."""

from __future__ import annotations

from dataclasses import dataclass

from synth.errors import LimitError, VerificationError
from synth.protocols import Protocol
from synth.units import ELEMENT_BYTES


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
    launch: str = "stream"
    registered: bool = False  # the caller lets peers read and write its buffers

    @property
    def elements(self) -> int:
        return self.size_bytes // ELEMENT_BYTES[self.dtype]

    def require(self, what: str, needed: float, limit: float, remedy: str) -> None:
        """Refuse a plan that needs more of something than the target has."""
        if needed > limit:
            raise LimitError(
                f"The limit on {what} is {limit:.0f} for {self.target} here, "
                f"and this plan needs {needed:.0f}. {remedy}"
            )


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


class LoaderError(VerificationError):
    """The file is well formed, but the runtime would refuse or misread it."""

    def __init__(self, source: str, finding: Finding) -> None:
        super().__init__(f"{source}: {finding}")
        self.finding = finding
