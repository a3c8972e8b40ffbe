"""What gives a program a meaning: spans that exist, whole groups, and as many signals as waits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from synth.kinds import Kind
from synth.targets.call import Finding
from synth.targets.onesided.execution import Event, Line, events, incoming, outgoing, signalled
from synth.targets.onesided.program import SWITCH, Buffer, Move, Program, Send, Span, Sync, Wait
from synth.units import counted

Steps = Callable[[int, int, int], int]
"""The number that a file gives to a rank's block's step."""


@dataclass(frozen=True)
class Reporter:
    steps: Steps | None

    def step(self, event: Event) -> int:
        return self.steps(event.runner.rank, event.runner.block, event.step) if self.steps else event.step

    def __call__(self, event: Event, check: str, message: str, warning: bool = False) -> Finding:
        return Finding(check, message, event.runner.rank, event.runner.block, self.step(event), warning)


def name(span: Span) -> str:
    owner = "the switch" if span.rank == SWITCH else f"rank {span.rank}"
    return f"{'iosp'[span.buffer]}[{span.start}:{span.start + span.size}] of {owner}"


def malformed(program: Program, report: Reporter) -> Iterator[Finding]:
    kind, length, ranks = program.kind, program.buffer_chunks, len(program.ranks)
    inputs, outputs = kind.buffer_lengths(length, max(ranks, 1))
    if not ranks or length < 1 or (kind.shared_out and length % ranks) or kind is Kind.ALLTOALLV:
        yield Finding("limit", f"{counted(length, 'chunk')} cannot be shared among {ranks} ranks.")
    if (program.input_chunks, program.output_chunks) != (inputs, outputs):
        yield Finding("limit", f"a {kind} needs {inputs} input and {outputs} output chunks here.")
    if (
        min(program.scratch_chunks, program.packet_chunks, program.slots, program.root or 0) < 0
        or (program.root or 0) >= ranks
    ):
        yield Finding("limit", "one of its counts is negative, or its root is no rank.")
    if program.pipelined and program.packet_chunks:
        yield Finding("packets", "the rounds of a pipeline share one flag, so they cannot use packets.")
    for rank, own in enumerate(program.ranks):
        if not own.blocks:
            yield Finding("limit", "it has no thread block, and an empty launch is an error.", rank)
        whole = all(0 <= member < ranks and program.ranks[member].group == own.group for member in own.group)
        if own.group and not (whole and rank in own.group and sorted(set(own.group)) == list(own.group)):
            yield Finding("switch", "its group must hold it, and all members must name the same group.", rank)
    for script in events(program, 1):
        for event in script:
            if problem := _problem(program, event):
                yield report(event, "operation", f"{problem}.")


def _problem(program: Program, event: Event) -> str | None:
    rank, op = event.runner.rank, event.op
    if not isinstance(op, Move | Sync):
        if any(
            not 0 <= each.peer < len(program.ranks) or (each.port and each.peer == rank)
            for each in op.channels
        ):
            return "one of its channels leads nowhere"
        if isinstance(op, Wait) and len(set(op.channels)) < len(op.channels):
            return "two of its threads wait on one channel"
    if not isinstance(op, Move | Send):
        return None
    if event.round:
        return "it moves data outside the pipeline"
    for span in op.sources + op.targets:
        if span.rank == SWITCH and not program.ranks[rank].group:
            return "it uses the switch, but its rank is in no group"
        inside = span.start >= 0 and 0 < span.size <= program.chunks(span.buffer) - span.start
        if not inside or not SWITCH <= span.rank < len(program.ranks):
            return f"{name(span)} is out of bounds"
    if any(span.buffer is Buffer.PACKETS and span.rank != rank for span in op.sources):
        return "it reads packets that are not its rank's"
    if isinstance(op, Send):
        ends = [(rank, span.rank, span.size, span.buffer is Buffer.PACKETS, True) for span in op.targets]
        starts = zip(op.sources, op.channels, strict=False)
        if len(op.sources) != len(op.channels) or ends != [
            (span.rank, each.peer, span.size, span.buffer is Buffer.PACKETS, each.port)
            for span, each in starts
        ]:
            return "each destination needs a local source like it, and a port that leads to its rank"
    elif not op.sources or not op.targets or len({span.size for span in op.sources + op.targets}) > 1:
        return "it needs sources and destinations, all of one size"
    elif len(op.sources) > 1 and any(span.rank == SWITCH for span in op.sources):
        return "a sum in the switch takes no further source"
    return None


def unmatched(program: Program, rounds: int, stuck: list[Event], report: Reporter) -> Finding | None:
    """Counters persist, so each call must take exactly the signals that it gives."""
    uses: dict[Line, tuple[list[Event], list[Event]]] = defaultdict(lambda: ([], []))
    for script in events(program, rounds):
        for event in script:
            for channel in signalled(event.op):
                uses[outgoing(event.runner.rank, channel)][0].append(event)
            for channel in event.op.channels if isinstance(event.op, Wait) else ():
                uses[incoming(event.runner.rank, channel)][1].append(event)
    for line, (signals, waits) in uses.items():
        if len(signals) != len(waits):
            outcome = (
                "A wait never ends" if len(signals) < len(waits) else "The next call's waits end too early"
            )
            message = f"{_name(line)} has {len(signals)} signals and {len(waits)} waits in a call. {outcome}."
            return report(max(signals, waits, key=len)[-1], "matching", message)
        if len({event.runner for event in waits}) > 1:
            message = f"two blocks wait on {_name(line)}, and either may take the other's signal."
            return report(waits[-1], "matching", message)
    for event in stuck:
        if isinstance(event.op, Wait):
            lines = " and ".join(_name(incoming(event.runner.rank, each)) for each in event.op.channels[:2])
            return report(event, "deadlock", f"it waits on {lines}, whose signal is held up by waits.")
        return report(
            event, "deadlock", "it waits for packets that this call never writes, or only after it."
        )
    return None


def _name(line: Line) -> str:
    src, dst, number, port = line
    kind = "port" if port else "memory"
    return f"semaphore {number}" if src == dst else f"{kind} channel {number} from rank {src} to rank {dst}"
