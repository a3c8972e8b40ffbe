"""What the attributes of `<algo>` must satisfy for the runtime to load the plan and select it."""

from __future__ import annotations

from collections.abc import Iterator

from synth.kinds import Kind
from synth.protocols import Protocol
from synth.targets.call import Finding
from synth.targets.msccl.limits import Limits
from synth.targets.msccl.program import Buffer, Program
from synth.units import counted, format_size

_LARGE_BYTES = 64 << 30  # about the memory of one GPU


def check_header(program: Program, size_bytes: int | None) -> list[Finding]:
    limits = program.limits
    faults = [Finding("limit", message) for message in _faults(program, limits, size_bytes)]
    return faults or [
        Finding("selection", text, warning=True) for text in _warnings(program, limits, size_bytes)
    ]


def _faults(program: Program, limits: Limits, size_bytes: int | None) -> Iterator[str]:
    kind, length = program.kind, program.buffer_length
    if kind not in limits.collectives:
        yield f"{limits.target} loads no {kind} plans."
    if not 1 <= program.ranks <= limits.ranks:
        yield f"{program.ranks} ranks; the limit is {limits.ranks}."
    if not 1 <= program.channels <= limits.channels:
        yield f"{program.channels} channels; the limit is {limits.channels}."
    if not (program.in_place or program.out_of_place):
        yield "neither inplace nor outofplace is set, so no call selects the plan."
    if min(program.ranks, length) < 1 or (kind.shared_out and length % program.ranks):
        yield f"{counted(program.chunks, 'chunk')} cannot be shared among {program.ranks} ranks."
        return
    if length > limits.offset + limits.count:
        yield f"a buffer has {length} chunks, but the limit for an offset is {limits.offset}."
    high = program.max_bytes
    if high is not None and high - high % length < max(program.min_bytes, 1):
        yield f"no size from {program.min_bytes} to {high} bytes divides into {length} chunks."
    if (size_bytes or high or 0) > _largest_bytes(program, limits):
        yield _iterations(program, limits)
    if limits.legacy:
        yield from _legacy_faults(program)


def _legacy_faults(program: Program) -> Iterator[str]:
    if program.max_bytes is None:
        yield "msccl-legacy needs an upper size bound."
    if program.in_place and program.out_of_place:
        yield "msccl-legacy takes one placement per plan."
    if program.kind is Kind.ALLTOALL and program.in_place:
        yield "msccl-legacy refuses all-to-all in place."
    if program.kind is Kind.ALLTOALL and program.name == "2D":
        yield "msccl-legacy runs its own routine for an all-to-all named 2D. Rename it."


def _warnings(program: Program, limits: Limits, size_bytes: int | None) -> Iterator[str]:
    if size_bytes is not None and (reason := program.refusal(size_bytes, 1, program.in_place)):
        yield f"the runtime would run its stock algorithm: {reason}."
    if size_bytes is None and program.max_bytes is None and _largest_bytes(program, limits) < _LARGE_BYTES:
        yield f"the plan has no upper size bound, but {_iterations(program, limits)}"
    if program.kind.rooted:
        yield "the runtime ignores the call's root and runs this plan, with its own root, for every root."
    if program.kind in limits.uncalled:
        yield f"{limits.target} loads {program.kind} plans but has no call that runs them. RCCL has one."
    if hangs_across_nodes(program):
        yield f"{program.kind} with Simple hangs across nodes. Use LL or LL128 there."
    scratch = int(program.buffer_chunks[:, Buffer.SCRATCH].max()) * (program.max_bytes or 0) // program.chunks
    if limits.legacy and scratch >= _LARGE_BYTES:
        yield f"msccl-legacy allocates {format_size(scratch)} of scratch at the start. Lower maxBytes."


def hangs_across_nodes(program: Program) -> bool:
    """For these plans the network proxy and the kernel count different numbers of FIFO steps."""
    return program.kind in (Kind.BROADCAST, Kind.REDUCE) and program.protocol is Protocol.SIMPLE


def _largest_bytes(program: Program, limits: Limits) -> int:
    return limits.iterations * limits.payload_bytes[program.protocol] * program.buffer_length


def _iterations(program: Program, limits: Limits) -> str:
    largest = format_size(_largest_bytes(program, limits))
    return f"above {largest} it passes the limit of {limits.iterations} iterations and hangs. Lower maxBytes."
