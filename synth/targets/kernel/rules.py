"""What the kernel demands of a program, beyond the proof that it is right."""

from __future__ import annotations

from collections.abc import Iterator

from synth.errors import LimitError
from synth.targets.call import Finding
from synth.targets.kernel import program as limits
from synth.targets.kernel.contents import terms_of
from synth.targets.kernel.program import Kernel
from synth.targets.onesided.program import SWITCH, Buffer, Flush, Move, Op, Send
from synth.targets.onesided.verifier import verify


def verify_kernel(kernel: Kernel, same_bits: bool) -> list[Finding]:
    if fault := next(_faults(kernel), None):
        return [fault]
    findings = verify(kernel.program, same_bits)
    if all(finding.warning for finding in findings):
        try:
            terms_of(kernel.program)
        except LimitError as error:
            return [Finding("limit", str(error))]
    return findings


def _faults(kernel: Kernel) -> Iterator[Finding]:
    program, ranks = kernel.program, len(kernel.program.ranks)
    for is_met, demand in (
        (program.kind in limits.KINDS and program.root is not None, f"one of {', '.join(limits.KINDS)}"),
        (1 <= ranks <= limits.MAX_RANKS, f"1 to {limits.MAX_RANKS} ranks"),
        (1 <= kernel.lanes <= limits.MAX_LANES, f"1 to {limits.MAX_LANES} lanes"),
        (
            kernel.window_bytes in range(limits.LINE, limits.MAX_WINDOW_BYTES + 1, limits.LINE),
            f"a window of at most {limits.MAX_WINDOW_BYTES} bytes, in multiples of {limits.LINE}",
        ),
        (not program.pipelined, "no pipeline"),
    ):
        if not is_met:
            yield Finding("limit", f"the kernel takes {demand}.")
    for rank, own in enumerate(program.ranks):
        if len(own.blocks) != 1 or len(own.blocks[0].ops) > limits.MAX_STEPS or own.semaphores:
            yield Finding("limit", f"the kernel takes one block of at most {limits.MAX_STEPS} steps.", rank)
        if len(own.group) not in (0, ranks):
            yield Finding("limit", "the kernel's switch has all ranks as members.", rank)
        for step, op in enumerate(own.blocks[0].ops):
            if not _can_run(op, rank):
                yield Finding(
                    "limit", "the kernel reaches only a peer's scratch, and by no port.", rank, 0, step
                )


def _can_run(op: Op, rank: int) -> bool:
    if isinstance(op, Move):
        return all(
            span.rank == rank
            or span.buffer is Buffer.SCRATCH
            or (span.buffer is Buffer.PACKETS and span.rank != SWITCH)
            for span in op.sources + op.targets
        )
    return not isinstance(op, Send | Flush) and not any(each.port for each in getattr(op, "channels", ()))
