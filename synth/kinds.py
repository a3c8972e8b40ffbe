"""The names of the collectives, and the sizes that their calls have. Free of numpy, for quick lookups."""

from __future__ import annotations

import re
from enum import StrEnum

from synth.errors import InputError, unknown_name
from synth.units import counted


class Kind(StrEnum):
    ALLGATHER = "allgather"
    REDUCESCATTER = "reducescatter"
    ALLREDUCE = "allreduce"
    ALLTOALL = "alltoall"
    ALLTOALLV = "alltoallv"
    BROADCAST = "broadcast"
    REDUCE = "reduce"
    GATHER = "gather"
    SCATTER = "scatter"

    @staticmethod
    def parse(name: str) -> Kind:
        """The collective of that name. Case, `_` and `-` do not matter."""
        try:
            return Kind(re.sub(r"[-_\s]", "", str(name).lower()))
        except ValueError:
            raise unknown_name("collective", str(name), [kind.value for kind in Kind]) from None

    @property
    def reduces(self) -> bool:
        return self in (Kind.REDUCESCATTER, Kind.ALLREDUCE, Kind.REDUCE)

    @property
    def rooted(self) -> bool:
        return self in (Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER)

    @property
    def shared_out(self) -> bool:
        """Whether the message is one equal share per rank, so that the call's count is size / ranks."""
        return self not in (Kind.ALLREDUCE, Kind.BROADCAST, Kind.REDUCE, Kind.ALLTOALLV)

    def buffer_lengths(self, length: int, ranks: int) -> tuple[int, int]:
        """Of a rank's input and output, if the larger has this length."""
        inputs = length // ranks if self in (Kind.ALLGATHER, Kind.GATHER) else length
        return inputs, length // ranks if self in (Kind.REDUCESCATTER, Kind.SCATTER) else length

    def call_size(self, size_bytes: int, ranks: int, element_bytes: int) -> int:
        """The size that nccl-tests runs when asked for `size_bytes`: shares are rounded down to 16 bytes."""
        unit = 16 * ranks if self.shared_out else element_bytes
        if size_bytes < unit:
            least = "16 bytes for each rank" if self.shared_out else "one element"
            raise InputError(
                f"{counted(size_bytes, 'byte')} is less than {least}. Ask for at least {unit} bytes."
            )
        if size_bytes % unit and not self.shared_out:
            raise InputError(
                f"{size_bytes} bytes is not a whole number of {unit}-byte elements. "
                f"Ask for {size_bytes - size_bytes % unit} bytes, or another data type."
            )
        return size_bytes - size_bytes % unit


TUNED_KINDS = (Kind.ALLGATHER, Kind.REDUCESCATTER, Kind.ALLREDUCE, Kind.ALLTOALL)
