"""Runs one rank's stages on tensors."""

from __future__ import annotations

from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from synth.targets.torch.layout import Buffer, Span
from synth.targets.torch.program import RankProgram, Stage
from synth.torch.reduction import Reduction

_TAG = 0x53594E  # keeps gloo from matching our messages with the caller's own
_ALIGNMENT_BYTES = 256


def scratch_bytes(program: RankProgram) -> int:
    return _scratch_edges(program)[-1]


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's elements in order as flat bytes: its own memory if it `is_plain`, else a copy."""
    dense = tensor.data if is_plain(tensor) else tensor.data.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    start = max(first.data_ptr(), second.data_ptr())
    return start < min(first.data_ptr() + first.nbytes, second.data_ptr() + second.nbytes)


def write_back(output: Tensor, memory: Tensor) -> None:
    """Put into `output` the bytes that were written to `memory` in its stead."""
    if output.numel() and not (is_plain(output) and memory.data_ptr() == output.data_ptr()):
        output.data.copy_(memory.view(output.dtype).view(output.shape))


@torch.inference_mode()
def execute(
    program: RankProgram,
    output: Tensor,
    input: Tensor,
    reduction: Reduction | None,
    group: dist.ProcessGroup,
    scratch: Tensor,
) -> None:
    """Run the program. Messages travel from and to the device of `scratch`."""
    target = as_bytes(output).to(scratch.device)
    source = target if input is output else as_bytes(input).to(scratch.device)
    source = reduction.scaled(source) if reduction else source
    if overlap(source, target) and target.data_ptr() - source.data_ptr() != program.in_place_offset:
        source = source.clone()
    buffers = [source, target, *scratch.tensor_split(_scratch_edges(program))]
    kept, place = _views(buffers, *program.kept)
    if kept.data_ptr() != place.data_ptr():
        place.copy_(kept)
    for stage in program.stages:
        _exchange(stage, buffers, group)
        for result, operands in stage.sums:
            assert reduction is not None
            spare = next(span for span in operands if span.buffer is Buffer.INBOX)
            reduction.combine(_views(buffers, *operands), *_views(buffers, result, spare))
    if program.buffer_bytes[Buffer.OUTPUT]:
        if reduction:
            reduction.finish(target)
        write_back(output, target)


def _exchange(stage: Stage, buffers: list[Tensor], group: dist.ProcessGroup) -> None:
    if parts := _views(buffers, *stage.pack):
        torch.cat(parts, out=buffers[Buffer.OUTBOX][: sum(part.numel() for part in parts)])
    # Receives go first: gloo tells the sender of each, and that word must not queue behind our own data.
    batch = [
        dist.P2POp(post, _views(buffers, span)[0], dist.get_global_rank(group, peer), group, _TAG)
        for post, messages in ((dist.irecv, stage.receives), (dist.isend, stage.sends))
        for peer, span in messages
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    if parts := _views(buffers, *stage.unpack):
        lengths = [part.numel() for part in parts]
        torch.split_with_sizes_copy(buffers[Buffer.INBOX][: sum(lengths)], lengths, out=parts)


def _views(buffers: list[Tensor], *spans: Span) -> list[Tensor]:
    return [buffers[buffer][start:stop] for buffer, start, stop in spans]


def _scratch_edges(program: RankProgram) -> list[int]:
    sizes = program.buffer_bytes[Buffer.RELAY :]
    return list(accumulate(size + -size % _ALIGNMENT_BYTES for size in sizes))
