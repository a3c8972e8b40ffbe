"""What each step of an MSCCL program asks of its block and its connection, whatever the constants."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import Bools, Floats, Ints, group_rows
from synth.costmodel.rates import Rates
from synth.costmodel.traffic import Routes, require_ranks, route
from synth.errors import VerificationError
from synth.targets.msccl.matching import Matching, match
from synth.targets.msccl.program import NONE, READS, RECEIVES, REDUCES, SENDS, WRITES, Op, Program
from synth.topology.model import Cluster, LinkKind

# Indexed by `Op`.
_FURTHER_OPERANDS = REDUCES.astype(float) + (SENDS & WRITES)
_MEMORY_PASSES = READS + 2.0 * RECEIVES + WRITES + (np.arange(len(Op)) == Op.RE)


@dataclass(frozen=True, eq=False)
class Shapes:
    """The distinct kinds of step in a program."""

    op: Ints
    count: Ints
    merged: Bools  # a `re` that shares the pass of the one before it
    from_network: Bools
    to_network: Bools

    @property
    def memory_passes(self) -> Floats:
        """Reads and writes of device memory for each chunk. A connection's buffer costs one of each."""
        passes: Floats = np.where(self.merged, 1, _MEMORY_PASSES[self.op] + 2 * self.to_network) * self.count
        return passes


@dataclass(frozen=True, eq=False)
class Work:
    program: Program
    matching: Matching
    shapes: Shapes
    shape: Ints  # of each step
    flow: Ints  # of each block: its outgoing connection among `routes`, or NONE if it sends nothing
    flow_chunks: Floats  # of each connection, in one iteration
    routes: Routes

    @property
    def payload_bytes(self) -> int:
        """The most that a transfer carries, and so the most of a chunk that an iteration covers."""
        return self.program.limits.payload_bytes[self.program.protocol]


@dataclass(frozen=True, eq=False)
class Durations:
    """[shape, size]: what a step takes in one iteration if it never waits."""

    transfers: Floats
    whole_us: Floats
    first_out_us: Floats  # until its first slice is in the outgoing connection
    last_in_us: Floats  # after its last slice has arrived
    slice_share: Floats  # of the step's bytes in one outgoing slice


def work_of(cluster: Cluster, program: Program, queue_pairs: int) -> Work:
    """Refuses a program that cannot run on this cluster."""
    require_ranks(cluster, program.ranks)
    steps, blocks, matching = program.steps, program.blocks, match(program)
    sends, receives = SENDS[steps.op], RECEIVES[steps.op]
    if np.any(sends & (matching.receiver == NONE)) or np.any(receives & (matching.sender == NONE)):
        raise hangs("a send or a receive has no partner")
    senders = np.flatnonzero(np.bincount(steps.block[sends], minlength=len(blocks)))
    flow = np.full(len(blocks), NONE)
    flow[senders] = np.arange(len(senders))
    flow_chunks = np.bincount(steps.block[sends], steps.count[sends], len(blocks))[senders].astype(float)
    routes = route(cluster, blocks.rank[senders], blocks.send[senders], flow_chunks, queue_pairs=queue_pairs)

    over_network = np.zeros(len(blocks) + 1, bool)  # the last stands for NONE
    over_network[senders] = routes.paths.kind == LinkKind.NETWORK
    columns = (
        steps.op,
        np.where(steps.op == Op.NOP, 0, steps.count),
        _merged(program),
        receives & over_network[matching.upstream][steps.block],
        sends & over_network[steps.block],
    )
    first, shape = group_rows(*columns)
    shapes = Shapes(*(column[first] for column in columns))  # type: ignore[arg-type]
    program = replace(program, buffer_bytes=int(cluster.constant("nccl.buffer_bytes")))
    return Work(program, matching, shapes, shape, flow, flow_chunks, routes)


def hangs(reason: str) -> VerificationError:
    return VerificationError(f"The plan would hang, so it has no time: {reason}. Run `synth verify` on it.")


def block_costs(shapes: Shapes, rates: Rates) -> tuple[Floats, Floats]:
    """Of each shape: the block's time for each transfer, and for each byte."""
    op, merged = shapes.op, shapes.merged
    passes = np.where(merged, rates.operand_cost, 1 + rates.operand_cost * _FURTHER_OPERANDS[op])
    fixed_us = np.where(SENDS[op] | RECEIVES[op], rates.transfer_us, rates.local_us * ~merged)
    return fixed_us, passes * np.where(SENDS[op], rates.send_us_per_byte, rates.copy_us_per_byte)


def durations(work: Work, rates: Rates, chunk_bytes: Floats) -> Durations:
    """For iterations that cover so much of each chunk."""
    shapes = work.shapes
    count = shapes.count[:, None]
    allowed = np.clip(work.payload_bytes // np.maximum(chunk_bytes, 1), 1, work.program.limits.count)
    transfers = np.ceil(count / allowed)
    step_bytes = count * chunk_bytes
    transfer_bytes = step_bytes / np.maximum(transfers, 1)

    fixed_us, us_per_byte = (costs[:, None] for costs in block_costs(shapes, rates))
    near, far = (rates.slice_bytes(transfer_bytes, network=network) for network in (False, True))
    slice_out = np.where(shapes.to_network[:, None], far, near)
    return Durations(
        transfers,
        whole_us=transfers * fixed_us + step_bytes * us_per_byte,
        first_out_us=fixed_us + slice_out * us_per_byte,
        last_in_us=fixed_us + np.where(shapes.from_network[:, None], far, near) * us_per_byte,
        slice_share=np.divide(slice_out, step_bytes, out=np.ones_like(step_bytes), where=step_bytes > 0),
    )


def _merged(program: Program) -> Bools:
    """The runtime sums a run of `re` into one destination in a single pass."""
    steps = program.steps
    merged: Bools = (steps.op == Op.RE) & (steps.wait_block < 0)
    later = np.flatnonzero(merged)
    merged[later] = (later > 0) & (steps.op[later - 1] == Op.RE) & ~steps.signals[later - 1]
    for column in (steps.block, steps.dst_buffer, steps.dst_offset, steps.src_buffer):
        merged[later] &= column[later] == column[later - 1]
    return merged
