"""What an execution plan must keep to beyond being a right program: the executor's limits and its traps.

Here and in `reader`, the findings are named:

- `limit`: the executor's limits, chunk counts that do not suit the collective, ids out of order, or windows
  that do not tile the reused scratch.
- `operation`: an index out of range, or an operation that does not do what it seems to: `pws` on a memory
  channel, a memory `put` from several buffers, a `get` with unequal indices, or a sum whose sources do not
  wrap round in the reused scratch.
- `address`: a remote address or a port's source outside scratch, where that is always wrong. Elsewhere it is
  a warning, because it is wrong only inside a caching allocator's blocks.
- `matching`, `switch`: channels that do not pair up; members of a group that list different switch channels.
- `packets`: plain data on the bytes of a packet. It is a warning if that takes calls of different sizes.

A finding's step is the operation's position in its block, where a pipeline comes before the operations in it.
Only `nop` and `barrier` order the operations of a block. A port writes later, in the order of its requests,
and its source is free only once a flush or a signal from the receiver says so.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np

from synth.targets.call import Finding
from synth.targets.mscclpp import limits
from synth.targets.mscclpp.program import BUFFERS, UNBOUNDED, ChannelTypes, ExecutionPlan, Gpu
from synth.targets.mscclpp.reader import OperationError, Reading, read_program
from synth.targets.onesided.program import Buffer, Move, Program, Send, Span, without_collector
from synth.targets.onesided.verifier import verify
from synth.targets.target import check_cluster, check_switch
from synth.topology.model import Cluster, LinkKind
from synth.units import counted

_MOST_MULTIPROCESSORS = 304  # of any GPU, for want of a cluster


@without_collector()
def verify_plan(
    plan: ExecutionPlan,
    cluster: Cluster | None = None,
    *,
    size_bytes: int | None = None,
    same_bits: bool = False,
    sample: ExecutionPlan | None = None,
) -> list[Finding]:
    """Faults and warnings. A `sample` with fewer lanes stands in for the plan in all but its limits."""
    findings = _check_limits(plan, cluster.gpu.multiprocessors if cluster else None, size_bytes)
    if all(finding.warning for finding in findings):
        try:
            reading = read_program(sample or plan)
            findings += [*_check_addresses(sample or plan, reading), *_check_scratch(sample or plan, reading)]
            findings += verify(reading.program, same_bits, reading.step)
        except OperationError as error:
            findings.append(error.finding)
    return findings + (_check_cluster(plan, cluster) if cluster else [])


def _check_limits(plan: ExecutionPlan, multiprocessors: int | None, size_bytes: int | None) -> list[Finding]:
    """The first breach of each limit."""
    if faults := check_shape(plan):
        return faults
    found: dict[str, Finding] = {}
    for what, number, limit, place in _amounts(plan, multiprocessors or _MOST_MULTIPROCESSORS, size_bytes):
        if number > limit:
            found.setdefault(what, Finding("limit", f"{number} {what}; the limit is {limit}.", *place))  # type: ignore[arg-type]
    return [
        *found.values(),
        *(Finding("selection", text, warning=True) for text in _warnings(plan, size_bytes)),
    ]


def check_shape(plan: ExecutionPlan) -> list[Finding]:
    """The first fault that leaves the plan without a meaning."""
    return [*islice(_shape_faults(plan), 1)]


def _shape_faults(plan: ExecutionPlan) -> Iterator[Finding]:
    kind, length = plan.kind, plan.buffer_length
    inputs, outputs = kind.buffer_lengths(length, plan.ranks)
    if not length or (kind.shared_out and length % plan.ranks):
        yield Finding("limit", f"{counted(length, 'chunk')} cannot be shared among {plan.ranks} ranks.")
    if not plan.buffer_alignment or plan.buffer_alignment % limits.ALIGNMENT_BYTES:
        yield Finding("limit", f"buffer_alignment must be a multiple of {limits.ALIGNMENT_BYTES}.")
    unit = max(1, plan.buffer_alignment * length // plan.size_ratio)
    if plan.max_message_size // unit * unit < max(1, plan.min_message_size):
        yield Finding("limit", f"no size in the plan's range is a multiple of {unit} bytes.")
    ends = Counter(
        (t, rank, peer) for rank, gpu in enumerate(plan.gpus) for t in ChannelTypes for peer in gpu.peers(t)
    )
    for (channel_type, rank, peer), number in ends.items():
        if rank == peer or ends[channel_type, peer, rank] != number:
            yield Finding("matching", f"its {channel_type} channels to rank {peer} do not pair up.", rank)
    bound = [
        [(each.buffer_type, group.ranks) for each in gpu.channels for group in each.rank_groups]
        for gpu in plan.gpus
    ]
    for rank, gpu in enumerate(plan.gpus):
        if any(
            member >= plan.ranks or bound[member] != bound[rank]
            for _, group in bound[rank]
            for member in group
        ):
            yield Finding("switch", "all members of its group must list the same switch channels.", rank)
        if gpu.id != rank or any(block.id != number for number, block in enumerate(gpu.threadblocks)):
            yield Finding(
                "limit", "its id, and the id of each of its blocks, must equal their position.", rank
            )
        if (gpu.input_chunks, gpu.output_chunks) != (inputs, outputs):
            yield Finding("limit", f"a {kind} needs {inputs} input and {outputs} output chunks here.", rank)
        if not gpu.threadblocks:
            yield Finding("limit", "it has no thread block, and an empty launch is an error.", rank)
        if any(buffer.rank == rank or buffer.rank >= plan.ranks for buffer in gpu.remote_buffers):
            yield Finding("limit", "one of its remote buffers is on no other rank.", rank)


def _amounts(
    plan: ExecutionPlan, multiprocessors: int, size_bytes: int | None
) -> Iterator[tuple[str, int, int, tuple[int, ...]]]:
    """What is counted, how many there are, the limit, and the place."""
    yield "threads in a block", plan.num_threads_per_block, limits.THREADS, ()
    yield "bytes as min_message_size", plan.min_message_size, limits.MIN_SIZE_BYTES, ()
    if size_bytes or plan.max_message_size != UNBOUNDED:
        chunk_bytes = (size_bytes or plan.max_message_size * plan.size_ratio) // plan.buffer_length
        scratch = max(gpu.scratch_chunks for gpu in plan.gpus)
        scratch <<= (plan.protocol == "LL") + plan.use_double_scratch_buffer
        loops = (op.iter_context for gpu in plan.gpus for block in gpu.threadblocks for op in block.ops)
        if window_bytes := min((loop.unit_size for loop in loops if loop), default=0):
            yield "rounds of a pipeline", -(-chunk_bytes // window_bytes), limits.ROUNDS, ()
            scratch *= not plan.reuse_resources  # its windows wrap round
        yield "bytes in a buffer", max(scratch, plan.buffer_length) * chunk_bytes, limits.BUFFER_BYTES, ()
        if plan.reuse_resources:
            yield (
                "bytes of scratch under reuse_resources",
                scratch * chunk_bytes,
                limits.REUSED_SCRATCH_BYTES,
                (),
            )
    for rank, gpu in enumerate(plan.gpus):
        ported = sum("port" in buffer.access_channel_types for buffer in gpu.remote_buffers)
        yield "thread blocks", len(gpu.threadblocks), multiprocessors, (rank,)
        yield "port channels", len(gpu.peers("port")), limits.PORT_CHANNELS, (rank,)
        yield "remote buffers on port channels", ported, limits.PORT_BUFFERS, (rank,)
        yield from _block_amounts(rank, gpu)


def _block_amounts(rank: int, gpu: Gpu) -> Iterator[tuple[str, int, int, tuple[int, ...]]]:
    for block in gpu.threadblocks:
        place = rank, block.id
        yield "operations in a block", len(block.steps), limits.OPS_PER_BLOCK, place
        for channels in block.channels:
            yield (
                "channels of one type in a block",
                len(channels.channel_ids),
                limits.CHANNELS_PER_BLOCK,
                place,
            )
        for buffers in block.remote_buffer_refs:
            yield (
                "remote buffers of one type",
                len(buffers.remote_buffer_ids),
                limits.CHANNELS_PER_BLOCK,
                place,
            )
        for step, op in enumerate(block.steps):
            if op.name != "nop":
                here, ranges = (*place, step), max(len(op.src_buff), len(op.dst_buff))
                yield "channels in an operation", len(op.channel_ids), limits.CHANNELS_PER_OP, here
                yield "sources or destinations in an operation", ranges, limits.RANGES_PER_OP, here
                yield "semaphores in an operation", len(op.semaphore_ids), limits.SEMAPHORES_PER_OP, here


def _warnings(plan: ExecutionPlan, size_bytes: int | None) -> Iterator[str]:
    unit = plan.buffer_alignment * plan.buffer_length
    if size_bytes is None and plan.max_message_size == UNBOUNDED:
        yield "the plan has no max_message_size, but offsets end at 4 GiB and scratch is sized by it."
    if size_bytes and (
        size_bytes % unit
        or not plan.min_message_size <= size_bytes // plan.size_ratio <= plan.max_message_size
    ):
        yield f"the executor refuses {size_bytes} bytes: it takes multiples of {unit} in the plan's range."
    if plan.ranks > 1 and not plan.reuse_resources:
        yield "without reuse_resources, a call hangs if only some ranks pass buffers in new allocations."
    if plan.kind.rooted:
        yield "the executor knows no root: it runs this plan with the root that is built into it."
    if any(op.reduce_op != "sum" for gpu in plan.gpus for block in gpu.threadblocks for op in block.steps):
        yield "the executor ignores reduce_op and always sums."


def exposed(program: Program) -> Iterator[tuple[tuple[int, int, int], Span]]:
    """The spans that the executor addresses through a registration, each with its rank, block and step."""
    for rank, own in enumerate(program.ranks):
        for number, block in enumerate(own.blocks):
            for step, op in enumerate(block.ops):
                for span in op.sources + op.targets if isinstance(op, Move | Send) else ():
                    if span.rank != rank or isinstance(op, Send):
                        yield (rank, number, step), span


def _check_addresses(plan: ExecutionPlan, reading: Reading) -> list[Finding]:
    """Remote addresses and port sources are right for any caller only in scratch."""
    found: dict[str, Finding] = {}
    for place, span in exposed(reading.program):
        warning = False
        if span.buffer is Buffer.PACKETS or (
            span.buffer is Buffer.SCRATCH and not plan.use_double_scratch_buffer
        ):
            continue
        if span.buffer is Buffer.SCRATCH:
            problem = "only packet operations follow use_double_scratch_buffer to the other half."
        elif plan.reuse_resources:
            problem = "under reuse_resources, remote addresses and port sources must be in scratch."
        elif plan.inplace and reading.program.chunks(span.buffer) < plan.buffer_length:
            problem = f"in place, remote addresses and port sources cannot name {BUFFERS[span.buffer]} here."
        else:
            problem = (
                "it addresses the caller's buffer from the start of its allocation, which may be wrong "
                "for buffers inside a caching allocator's blocks. Give each buffer an allocation of its own."
            )
            warning = True
        found.setdefault(problem, Finding("address", problem, *place[:2], reading.step(*place), warning))
    return list(found.values())


def _check_scratch(plan: ExecutionPlan, reading: Reading) -> Iterator[Finding]:
    """A pipeline's windows must tile their slots, and no plain data may ever lie where a flag is awaited."""
    program, unit = reading.program, plan.buffer_alignment
    slots = {limits.slot_bytes(gpu.scratch_chunks, unit, plan.use_double_scratch_buffer) for gpu in plan.gpus}
    if reading.window_bytes % limits.ALIGNMENT_BYTES:
        yield Finding("limit", f"a pipeline's unit_size must be a multiple of {limits.ALIGNMENT_BYTES}.")
    if reading.wraps and (len(slots) > 1 or min(slots) % reading.window_bytes):
        yield Finding(
            "limit",
            f"unit_size must divide a chunk's part of the reused scratch, {min(slots)} bytes on every rank.",
        )
    if not program.packet_chunks:
        return
    yield Finding(
        "selection",
        "a packet's flag counts all calls of the process, and a graph would replay it: every rank must make "
        "the same calls, on a stream."
        + " It needs an Executor that runs only packets."
        * plan.reuse_resources,
        warning=True,
    )
    chunks: dict[Buffer, set[int]] = defaultdict(set)
    for op in (op for rank in program.ranks for block in rank.blocks for op in block.body):
        for span in op.targets if isinstance(op, Move | Send) else ():
            chunks[span.buffer].update(range(span.start, span.start + span.size))
    plain, packed = chunks[Buffer.SCRATCH], chunks[Buffer.PACKETS]
    if any(chunk // 2 in packed for chunk in plain):
        yield Finding(
            "packets",
            "plain data and packets share bytes of scratch: packet chunk k covers chunks 2k and 2k + 1.",
        )
    elif plain and packed:
        least, most = max(plan.min_message_size, unit * plan.buffer_length), plan.max_message_size
        if (max(plain) + 1) * most > 2 * min(packed) * least and 2 * (max(packed) + 1) * most > min(
            plain
        ) * least:
            problem = (
                "plain data of one call may lie where a call of another size awaits a flag. Use one size."
            )
            yield Finding("packets", problem, warning=True)


def _check_cluster(plan: ExecutionPlan, cluster: Cluster) -> list[Finding]:
    """Ports reach wherever the cluster has a path, and mapped memory only where that needs no network."""
    ends = [
        (rank, peer, kind == "memory")
        for rank, gpu in enumerate(plan.gpus)
        for kind in ChannelTypes
        for peer in sorted(
            {
                *gpu.peers(kind),
                *(each.rank for each in gpu.remote_buffers if kind in each.access_channel_types),
            }
        )
        if peer < plan.ranks
    ]
    src, dst, memory = np.array(ends, np.int64).reshape(-1, 3).T
    if faults := check_cluster(cluster, plan.ranks, [(src, dst)]):
        return faults
    for pair in np.flatnonzero(memory & (cluster.paths(src, dst).kind == LinkKind.NETWORK)):
        message = f"its memory channel to rank {dst[pair]} would cross the network. Use a port channel."
        return [Finding("cluster", message, int(src[pair]))]
    if plan.protocol == "LL" and not memory.all() and not cluster.constant("network.ll_safe"):
        return [Finding("cluster", "this network may show a packet's flag before its data. Use Simple.")]
    groups = (group.ranks for gpu in plan.gpus for each in gpu.channels for group in each.rank_groups)
    return check_switch(cluster, (group for group in groups if max(group, default=0) < plan.ranks))
