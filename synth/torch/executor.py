"""Runs one rank's stages on tensors. Their messages are worked out once, and replayed at each call."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from synth.targets.torch.layout import Buffer, Span
from synth.targets.torch.program import RankProgram, Stage
from synth.torch.peers import Peers
from synth.torch.reduction import Reduction
from synth.torch.tensors import flat, overlap, write_back

_ALIGNMENT_BYTES = 256


class _Stage(NamedTuple):
    """A `Stage` whose spans are positions in one list of views."""

    pack: list[int]
    outbox: int
    posts: list[tuple[bool, int, int]]
    inbox: int
    unpack: list[int]
    sums: list[tuple[list[int], int, int]]  # operands, result, and the operand that may be overwritten


class Replay:
    """A call cuts its input and its output with one operator each. Views of the scratch memory are kept."""

    def __init__(self, program: RankProgram, slices: int, peers: Peers, unit: torch.dtype) -> None:
        """All views have the type `unit`, so that sums need no others."""
        self._program, self._peers, self._unit = program, peers, unit
        self.slices, self.stages = slices, len(program.stages)
        sizes = (size + -size % _ALIGNMENT_BYTES for size in program.buffer_bytes[Buffer.RELAY :])
        *starts, self.scratch_bytes = accumulate(sizes, initial=0)
        spans = sorted({span for stage in program.stages for span in _spans(stage)})
        position: dict[Span, int] = {}
        self._lengths = []
        for buffer in (Buffer.INPUT, Buffer.OUTPUT):  # their spans are parts, of which no two overlap
            ends = (end for span in spans if span.buffer is buffer for end in span[1:])
            pieces = [
                Span(buffer, *edges) for edges in pairwise(sorted({0, program.buffer_bytes[buffer], *ends}))
            ]
            position.update({piece: len(position) + number for number, piece in enumerate(pieces)})
            self._lengths.append([self._length(piece) for piece in pieces])
        in_scratch = [span for span in spans if span.buffer >= Buffer.RELAY]
        position.update({span: len(position) + number for number, span in enumerate(in_scratch)})
        self._in_scratch = [
            ((starts[span.buffer - Buffer.RELAY] + span.start) // unit.itemsize, self._length(span))
            for span in in_scratch
        ]
        self._stages = [self._numbered(stage, position) for stage in program.stages]
        self.buffer_bytes = program.buffer_bytes[Buffer.INPUT], program.buffer_bytes[Buffer.OUTPUT]

    def views_of(self, scratch: Tensor) -> list[Tensor]:
        memory = scratch[: self.scratch_bytes].view(self._unit)
        return [memory[start : start + length] for start, length in self._in_scratch]

    @torch.inference_mode()
    def __call__(
        self, output: Tensor, input: Tensor, reduction: Reduction | None, scratch: list[Tensor]
    ) -> None:
        source, target = self._memory(output, input, reduction)
        views: list[Tensor] = []
        for memory, lengths in zip((source, target), self._lengths, strict=True):
            views += memory.split_with_sizes(lengths) if lengths else ()
        views += scratch
        for pack, outbox, posts, inbox, unpack, sums in self._stages:
            if pack:
                torch.cat([views[part] for part in pack], out=views[outbox])
            self._peers.exchange([(sends, peer, views[span]) for sends, peer, span in posts])
            if unpack:
                parts = [views[part] for part in unpack]
                torch.split_with_sizes_copy(views[inbox], [part.numel() for part in parts], out=parts)
            for operands, result, spare in sums:
                assert reduction is not None
                reduction.combine([views[operand] for operand in operands], views[result], views[spare])
        if self.buffer_bytes[1]:
            if reduction:
                reduction.finish(target)
            write_back(output, target)

    def _memory(self, output: Tensor, input: Tensor, reduction: Reduction | None) -> tuple[Tensor, Tensor]:
        """Input and output as the stages need them, with what stays on this rank in its place."""
        wire, program = self._peers.wire, self._program
        target = flat(output, self._unit).to(wire)
        source = target if input is output else flat(input, self._unit).to(wire)
        source = reduction.scaled(source) if reduction else source
        offset = target.data_ptr() - source.data_ptr()
        if offset != program.in_place_offset and overlap(source, target):
            source = source.clone()
            offset = target.data_ptr() - source.data_ptr()
        kept, place = program.kept
        if kept.stop > kept.start and offset != kept.start - place.start:
            length, width = self._length(kept), self._unit.itemsize
            target.narrow(0, place.start // width, length).copy_(
                source.narrow(0, kept.start // width, length)
            )
        return source, target

    def _numbered(self, stage: Stage, position: dict[Span, int]) -> _Stage:
        posts = [
            (sends, peer, position[span])
            for sends, messages in ((False, stage.receives), (True, stage.sends))
            for peer, span in messages
        ]
        sums = [
            (
                [position[operand] for operand in operands],
                position[result],
                position[next(operand for operand in operands if operand.buffer is Buffer.INBOX)],
            )
            for result, operands in stage.sums
        ]
        outbox, inbox = (position[box] for box in _boxes(stage))
        pack, unpack = ([position[part] for part in parts] for parts in (stage.pack, stage.unpack))
        return _Stage(pack, outbox, self._peers.in_safe_order(posts), inbox, unpack, sums)

    def _length(self, span: Span) -> int:
        return (span.stop - span.start) // self._unit.itemsize


def _boxes(stage: Stage) -> list[Span]:
    """What the stage packs into, and what it unpacks from."""
    boxes = (Buffer.OUTBOX, stage.pack), (Buffer.INBOX, stage.unpack)
    return [Span(box, 0, sum(part.stop - part.start for part in parts)) for box, parts in boxes]


def _spans(stage: Stage) -> list[Span]:
    messages = [message.span for message in (*stage.receives, *stage.sends)]
    summed = [span for result, operands in stage.sums for span in (result, *operands)]
    return [*stage.pack, *stage.unpack, *_boxes(stage), *messages, *summed]
