"""What must end up where: for each chunk, who starts with it and who ends with it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Ints, freeze
from synth.kinds import Kind
from synth.shifts import Shifts

EVERY = -1
"""As an origin: every rank contributes to the chunk's sum. As a destination: every rank needs it."""


@dataclass(frozen=True, eq=False)
class Pieces:
    """The chunks of an uneven all-to-all, sorted by origin and then destination.

    The chunks of one pair lie end to end, in this order, in what the origin sends to the destination.
    """

    origin: Ints
    destination: Ints
    length_bytes: Ints

    def __post_init__(self) -> None:
        freeze(self)


@dataclass(frozen=True)
class Collective:
    """A collective on `ranks` ranks, cut into chunks.

    `split` counts the chunks in one rank's share or, where the message has no shares (allreduce,
    broadcast, reduce), in the whole message. A chunk's number is its place in the larger buffer;
    in an all-to-all it is `(origin * ranks + destination) * split + piece`. Chunks are equally long,
    except in an uneven all-to-all, which lists its `pieces`.
    """

    kind: Kind
    ranks: int
    split: int = 1
    root: int = 0
    pieces: Pieces | None = None

    @property
    def buffer_chunks(self) -> int:
        """Chunks in the larger buffer of a rank: a chunk is the message size divided by this."""
        return self.split * self.ranks if self.kind.shared_out else self.split

    @property
    def input_chunks(self) -> int:
        return self.split if self.kind in (Kind.ALLGATHER, Kind.GATHER) else self.buffer_chunks

    @property
    def output_chunks(self) -> int:
        return self.split if self.kind in (Kind.REDUCESCATTER, Kind.SCATTER) else self.buffer_chunks

    @property
    def chunks(self) -> int:
        """How many chunk numbers there are."""
        if self.pieces is not None:
            return len(self.pieces.origin)
        return self.buffer_chunks * (self.ranks if self.kind is Kind.ALLTOALL else 1)

    def origin(self, chunk: Ints) -> Ints:
        """The rank that starts with each chunk, or `EVERY`."""
        if self.pieces is not None:
            return self.pieces.origin[chunk]
        if self.kind in (Kind.ALLGATHER, Kind.GATHER, Kind.ALLTOALL):
            return chunk // self.input_chunks
        return np.full_like(chunk, EVERY if self.kind.reduces else self.root)

    def destination(self, chunk: Ints) -> Ints:
        """The rank that must end with each chunk, or `EVERY`."""
        if self.pieces is not None:
            return self.pieces.destination[chunk]
        if self.kind in (Kind.REDUCESCATTER, Kind.SCATTER, Kind.ALLTOALL):
            return chunk // self.split % self.ranks
        return np.full_like(chunk, self.root if self.kind in (Kind.REDUCE, Kind.GATHER) else EVERY)

    def input_index(self, chunk: Ints) -> Ints:
        """Each chunk's place in the input buffer of its origin."""
        return chunk % self.input_chunks

    def output_index(self, chunk: Ints) -> Ints:
        """Each chunk's place in the output buffer of its destination."""
        if self.kind is Kind.ALLTOALL:
            return self.origin(chunk) * self.split + chunk % self.split
        return chunk % self.output_chunks

    def admits(self, symmetry: Shifts) -> bool:
        """Whether every shift maps this collective onto itself."""
        if symmetry.ranks != self.ranks:
            return False
        if self.kind is Kind.ALLREDUCE:
            return self.split % symmetry.order == 0
        return symmetry.order == 1 or not (self.kind.rooted or self.kind is Kind.ALLTOALLV)

    def representative_chunks(self, symmetry: Shifts) -> Ints:
        """One chunk of each orbit, in ascending order."""
        if symmetry.order == 1 or self.kind is Kind.ALLREDUCE:
            return np.arange(0, self.chunks, symmetry.order)
        per_rank = self.chunks // self.ranks
        return (np.sort(symmetry.representatives)[:, None] * per_rank + np.arange(per_rank)).ravel()

    def chunk_offset(self, symmetry: Shifts, chunk: Ints) -> Ints:
        """The shift that takes a chunk's representative to the chunk."""
        if symmetry.order == 1:
            return np.zeros_like(chunk)
        if self.kind is Kind.ALLREDUCE:
            return _innermost_first(symmetry)[chunk % symmetry.order]
        return symmetry.offset(chunk // (self.chunks // self.ranks))

    def shift_chunks(self, symmetry: Shifts, shift: Ints, chunk: Ints) -> Ints:
        """Where each shift takes each chunk. The arguments broadcast."""
        if symmetry.order == 1:
            return chunk + shift
        if self.kind is Kind.ALLREDUCE:
            moved = symmetry.add(shift, self.chunk_offset(symmetry, chunk))
            return chunk - chunk % symmetry.order + np.argsort(_innermost_first(symmetry))[moved]
        share, piece = np.divmod(chunk, self.split)
        moved = symmetry.apply(shift, share % self.ranks)
        if self.kind is Kind.ALLTOALL:
            moved = symmetry.apply(shift, share // self.ranks) * self.ranks + moved
        shifted: Ints = moved * self.split + piece
        return shifted


def _innermost_first(symmetry: Shifts) -> Ints:
    """The shift of each chunk in an allreduce's orbit: the chunks of one rail are then contiguous."""
    return np.arange(symmetry.order).reshape(symmetry.axes).T.ravel()
