"""The executor's limits, its traps in addressing, and the balance of signals and waits."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from synth.kinds import Kind
from synth.targets.call import Finding
from synth.targets.mscclpp import limits
from synth.targets.mscclpp.actions import Action, Do, Line, Script
from synth.targets.mscclpp.program import UNBOUNDED, ChannelTypes, ExecutionPlan, Gpu

_MOST_MULTIPROCESSORS = 304  # of any GPU, for want of a cluster


def check_limits(plan: ExecutionPlan, multiprocessors: int | None, size_bytes: int | None) -> list[Finding]:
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
    inputs = length // plan.ranks if kind in (Kind.ALLGATHER, Kind.GATHER) else length
    outputs = length // plan.ranks if kind in (Kind.REDUCESCATTER, Kind.SCATTER) else length
    if not length or (kind.shared_out and length % plan.ranks):
        yield Finding("limit", f"{length} chunks cannot be shared among {plan.ranks} ranks.")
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
    for rank, gpu in enumerate(plan.gpus):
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
        yield "operations in a block", len(block.ops), limits.OPS_PER_BLOCK, place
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
        for step, op in enumerate(block.ops):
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
    if any(op.reduce_op != "sum" for gpu in plan.gpus for block in gpu.threadblocks for op in block.ops):
        yield "the executor ignores reduce_op and always sums."


def check_addresses(plan: ExecutionPlan, scripts: list[Script]) -> list[Finding]:
    """Remote addresses and port sources are right for any caller only in scratch."""
    smaller = {Kind.ALLGATHER: "i", Kind.GATHER: "i", Kind.REDUCESCATTER: "o", Kind.SCATTER: "o"}.get(
        plan.kind
    )
    found: dict[str, Finding] = {}
    for script in scripts:
        for action in script.actions:
            for span in action.sources + action.targets:
                if span.rank == script.rank and not action.line:
                    continue
                warning = False
                if span.buffer == "s":
                    if not plan.use_double_scratch_buffer:
                        continue
                    problem = "only packet operations follow use_double_scratch_buffer to the other half."
                elif plan.reuse_resources:
                    problem = "under reuse_resources, remote addresses and port sources must be in scratch."
                elif plan.inplace and span.buffer == smaller:
                    problem = (
                        f"in place, remote addresses and port sources of a {plan.kind} cannot name {smaller}."
                    )
                else:
                    problem = (
                        "it addresses the caller's buffer from the start of its allocation, which is wrong "
                        "for buffers inside a caching allocator's blocks. Stage the data through scratch."
                    )
                    warning = True
                found.setdefault(problem, script.finding(action, "address", problem, warning))
    return list(found.values())


def check_lines(scripts: list[Script], stuck: dict[Script, Action]) -> list[Finding]:
    """Counters persist, so each call must take exactly the signals that it gives."""
    uses: dict[Line, dict[Do, list[tuple[Script, Action]]]] = defaultdict(
        lambda: {Do.SIGNAL: [], Do.WAIT: []}
    )
    for script in scripts:
        for action in script.actions:
            if action.line and action.do in (Do.SIGNAL, Do.WAIT):
                uses[action.line][action.do].append((script, action))
    for line, use in uses.items():
        signals, waits = use[Do.SIGNAL], use[Do.WAIT]
        script, action = max(signals, waits, key=len)[-1]
        if len(signals) != len(waits):
            outcome = (
                "A wait never ends" if len(signals) < len(waits) else "The next call's waits end too early"
            )
            message = f"{_name(line)} has {len(signals)} signals and {len(waits)} waits in a call. {outcome}."
            return [script.finding(action, "matching", message)]
        if len({script for script, _ in waits}) > 1:
            message = f"two blocks wait on {_name(line)}, and either may take the other's signal."
            return [waits[-1][0].finding(waits[-1][1], "matching", message)]
    return [
        script.finding(
            action, "deadlock", f"it waits on {_name(action.line)}, whose signal is held up by waits."
        )
        for script, action in [*stuck.items()][:1]
        if action.line
    ]


def _name(line: Line) -> str:
    if line.type in ChannelTypes:
        return f"{line.type} channel {line.number} from rank {line.src} to rank {line.dst}"
    return f"semaphore {line.number}" if line.type == "semaphore" else "its barrier"
