"""Copies a lane for each slice of the chunks, and makes the file's header."""

from __future__ import annotations

import hashlib
import re

import msgspec
from msgspec.structs import replace

from synth.schedule import Schedule
from synth.targets.call import Call
from synth.targets.mscclpp import limits
from synth.targets.mscclpp.program import Block, ExecutionPlan, Gpu, Op, Range


def replicate(schedule: Schedule, call: Call, lane: tuple[Gpu, ...], lanes: int) -> ExecutionPlan:
    """The plan for a call. Lanes share nothing, and each has one stretch of every rank's share."""
    plan = header(schedule, call, tuple(_gpu(gpu, schedule.collective.split, lanes) for gpu in lane))
    # The executor caches by name, so two different plans must never have the same.
    return replace(plan, name=f"{plan.name}_{hashlib.sha256(msgspec.json.encode(plan)).hexdigest()[:16]}")


def header(schedule: Schedule, call: Call, gpus: tuple[Gpu, ...]) -> ExecutionPlan:
    kind, algorithm = schedule.collective.kind, re.sub(r"\W+", "_", schedule.algorithm, flags=re.ASCII)
    name = f"{kind}_{len(gpus)}_{algorithm[:40]}"
    plan = ExecutionPlan(
        name=name, collective=kind.value, protocol="Simple", inplace=call.in_place, gpus=gpus
    )
    scratch_bytes = gpus[0].scratch_chunks * (call.max_bytes // plan.buffer_length)
    return replace(
        plan,
        min_message_size=min(-(-call.min_bytes // plan.size_ratio), limits.MIN_SIZE_BYTES),
        max_message_size=call.max_bytes // plan.size_ratio,
        # One context for all buffers: the plan then survives when only some ranks' allocations change.
        reuse_resources=scratch_bytes <= limits.REUSED_SCRATCH_BYTES,
    )


def _gpu(gpu: Gpu, split: int, lanes: int) -> Gpu:
    return replace(
        gpu,
        input_chunks=gpu.input_chunks * lanes,
        output_chunks=gpu.output_chunks * lanes,
        scratch_chunks=gpu.scratch_chunks * lanes,
        channels=tuple(replace(each, connected_to=each.connected_to * lanes) for each in gpu.channels),
        semaphores=gpu.semaphores * lanes,
        threadblocks=tuple(
            _block(gpu, block, split, lanes, lane) for lane in range(lanes) for block in gpu.threadblocks
        ),
    )


def _block(gpu: Gpu, block: Block, split: int, lanes: int, lane: int) -> Block:
    def moved(chunks: Range) -> Range:
        if chunks.type in ("i", "o"):
            share, piece = divmod(chunks.index, split)
            return replace(chunks, index=(share * lanes + lane) * split + piece)
        return replace(chunks, index=chunks.index + lane * gpu.scratch_chunks)

    def copied(op: Op) -> Op:
        if op.semaphore_ids:
            return replace(op, semaphore_ids=_shifted(op.semaphore_ids, lane * len(gpu.semaphores)))
        if op.src_buff:
            return replace(
                op, src_buff=tuple(map(moved, op.src_buff)), dst_buff=tuple(map(moved, op.dst_buff))
            )
        return op

    channels = (
        replace(own, channel_ids=_shifted(own.channel_ids, lane * len(gpu.peers(own.channel_type))))
        for own in block.channels
    )
    number = lane * len(gpu.threadblocks) + block.id
    return replace(block, id=number, channels=tuple(channels), ops=tuple(map(copied, block.ops)))


def _shifted(ids: tuple[int, ...], shift: int) -> tuple[int, ...]:
    return tuple(each + shift for each in ids)
