"""Where the chunks of a message lie in one rank's input and output."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from synth.arrays import Ints
from synth.collective import EVERY, Collective, Pieces
from synth.kinds import Kind

_GRAIN_BYTES = 16  # holds whole elements of any type, and lets GPUs use their widest loads


class Buffer(IntEnum):
    INPUT = 0
    OUTPUT = 1
    RELAY = 2  # parts that this rank passes on, and partial sums
    OUTBOX = 3  # reused by every stage
    INBOX = 4  # likewise


class Span(NamedTuple):
    buffer: Buffer
    start: int
    stop: int


class EvenLayout:
    """A share of any length is padded to whole grains and cut evenly. The padding never travels."""

    def __init__(self, collective: Collective, rank: int, size_bytes: int) -> None:
        self.collective, kind, split = collective, collective.kind, collective.split
        self.share_bytes = share_bytes = size_bytes // (collective.ranks if kind.shared_out else 1)
        shares = np.arange(collective.buffer_chunks // split)
        if kind is Kind.ALLTOALL:  # those from this rank, and those to it
            shares = np.concatenate([shares + rank * len(shares), shares * len(shares) + rank])
        chunk = shares * split
        starts = np.isin(collective.origin(chunk), (rank, EVERY))
        ends = np.isin(collective.destination(chunk), (rank, EVERY))
        self.input_bytes = share_bytes * (collective.input_chunks // split) * bool(starts.any())
        self.output_bytes = share_bytes * (collective.output_chunks // split) * bool(ends.any())
        own = chunk[starts & ends][:1]
        source, target = (int(start.sum()) for start in self.place(own)[:2])
        stays = len(own) and (not kind.reduces or collective.ranks == 1)
        self.kept = _kept(source, target, share_bytes if stays else 0)
        self.in_place_offset = None if kind is Kind.ALLTOALL else source - target

    def place(self, chunk: Ints) -> tuple[Ints, Ints, Ints]:
        """Each chunk's start in its origin's input and in its destination's output, and its length."""
        collective, split = self.collective, self.collective.split
        start, stop = cut(np.array(self.share_bytes), chunk % split, split)
        source = collective.input_index(chunk) // split * self.share_bytes + start
        return source, collective.output_index(chunk) // split * self.share_bytes + start, stop - start


class UnevenLayout:
    """For an uneven all-to-all, whose pieces need not list what a rank keeps."""

    in_place_offset = None

    def __init__(self, pieces: Pieces, rank: int, input_bytes: int) -> None:
        self.pieces = pieces
        sent = pieces.length_bytes * ((pieces.origin == rank) & (pieces.destination != rank))
        received = pieces.length_bytes * ((pieces.origin != rank) & (pieces.destination == rank))
        own_bytes = max(0, input_bytes - int(sent.sum()))
        self.source = np.cumsum(sent) - sent + own_bytes * (pieces.destination > rank)
        self.target = np.cumsum(received) - received + own_bytes * (pieces.origin > rank)
        self.input_bytes, self.output_bytes = int(sent.sum()) + own_bytes, int(received.sum()) + own_bytes
        before = sent[pieces.destination < rank].sum(), received[pieces.origin < rank].sum()
        self.kept = _kept(int(before[0]), int(before[1]), own_bytes)

    def place(self, chunk: Ints) -> tuple[Ints, Ints, Ints]:
        return self.source[chunk], self.target[chunk], self.pieces.length_bytes[chunk]


def _kept(source: int, target: int, length: int) -> tuple[Span, Span]:
    return Span(Buffer.INPUT, source, source + length), Span(Buffer.OUTPUT, target, target + length)


def cut(length_bytes: Ints, number: Ints, count: int) -> tuple[Ints, Ints]:
    """Start and stop of each numbered one of `count` nearly equal stretches."""
    grains = -(-length_bytes // _GRAIN_BYTES)
    start, stop = (
        np.minimum(edge * grains // count * _GRAIN_BYTES, length_bytes) for edge in (number, number + 1)
    )
    return start, stop
