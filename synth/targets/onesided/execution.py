"""An order in which one call's operations can run. The verifier and the formula both follow it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from synth.targets.onesided.program import Buffer, Channel, Move, Op, Program, Send, Signal, Span, Wait

Line = tuple[int, int, int, bool]
"""One counter: the rank that raises it, the rank that lowers it, and the channel's number and kind."""

Packet = tuple[int, int]
"""A rank, and a chunk of its packets."""


@dataclass(frozen=True, eq=False, slots=True)
class Runner:
    """One thread block."""

    rank: int
    block: int


class Event(NamedTuple):
    runner: Runner
    step: int
    round: int  # -1 in the prologue, and the number of rounds in the epilogue
    op: Op


def outgoing(rank: int, channel: Channel) -> Line:
    return rank, channel.peer, channel.number, channel.port


def incoming(rank: int, channel: Channel) -> Line:
    return channel.peer, rank, channel.number, channel.port


def signalled(op: Op) -> tuple[Channel, ...]:
    return op.channels if isinstance(op, Signal) or (isinstance(op, Send) and op.signals) else ()


def packets(program: Program, rank: int, spans: tuple[Span, ...]) -> list[Packet]:
    return [
        (owner, chunk)
        for span in spans
        if span.buffer is Buffer.PACKETS
        for owner in program.owners(rank, span)
        for chunk in range(span.start, span.start + span.size)
    ]


def initial_counts(program: Program) -> Counter[Line]:
    return Counter(
        {
            (rank, rank, number, False): count
            for rank, own in enumerate(program.ranks)
            for number, count in enumerate(own.semaphores)
        }
    )


def events(program: Program, rounds: int) -> Iterator[list[Event]]:
    """Of each block."""
    for rank, own in enumerate(program.ranks):
        for number, block in enumerate(own.blocks):
            runner, body, end = Runner(rank, number), len(block.prologue), len(block.prologue + block.body)
            parts = [(0, -1, block.prologue), *((body, each, block.body) for each in range(rounds))]
            yield [
                Event(runner, step, turn, op)
                for first, turn, ops in (*parts, (end, rounds, block.epilogue))
                for step, op in enumerate(ops, first)
            ]


def run(program: Program, rounds: int = 1) -> tuple[list[Event], list[Event]]:
    """The operations that run, in order; and in each block that hangs, the one at which it does."""
    counts, written, order = initial_counts(program), set[Packet](), []
    ready = [script[::-1] for script in events(program, rounds)][::-1]
    waiting: dict[Line | Packet, list[list[Event]]] = defaultdict(list)
    while ready:
        script = ready.pop()
        while script:
            rank, op = script[-1].runner.rank, script[-1].op
            lacking: list[Line] | list[Packet] = []
            if isinstance(op, Wait):
                lines = [incoming(rank, channel) for channel in op.channels]
                if not (lacking := [line for line in lines if counts.get(line, 0) < 1]):
                    for line in lines:
                        counts[line] -= 1
            elif program.packet_chunks and isinstance(op, Move | Send):
                lacking = [each for each in packets(program, rank, op.sources) if each not in written]
                for packet in () if lacking else packets(program, rank, op.targets):
                    written.add(packet)
                    ready += waiting.pop(packet, ())
            if lacking:
                waiting[lacking[-1]].append(script)
                break
            for channel in signalled(op):
                line = outgoing(rank, channel)
                counts[line] = counts.get(line, 0) + 1
                ready += waiting.pop(line, ())
            order.append(script.pop())
    stuck = [script[-1] for scripts in waiting.values() for script in scripts]
    return order, sorted(stuck, key=lambda event: (event.runner.rank, event.runner.block))
