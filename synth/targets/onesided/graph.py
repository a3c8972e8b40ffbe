"""One round of a program as a graph, whose nodes take their time once all before them have ended.

A stage holds the moves that have equally many before them. Beside a block's moves of one stage runs a node
that drains the stage's busiest link: no data has arrived before that ends.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from synth.errors import VerificationError
from synth.targets.onesided.execution import (
    Event,
    Line,
    Packet,
    Runner,
    incoming,
    outgoing,
    packets,
    run,
    signalled,
)
from synth.targets.onesided.program import (
    SWITCH,
    Buffer,
    Flush,
    Move,
    Program,
    Send,
    Signal,
    Span,
    Sync,
    Wait,
    without_collector,
)

Edge = tuple[int, int, int]
"""A node that must have ended, and the two ranks between which the news of that travels, or -1 twice."""


class Work(NamedTuple):
    node: int
    ops: int
    fences: int = 0
    chunks: int = 0  # of each span
    spans: int = 0
    remote: int = 0  # of the spans
    packs: bool = False


class Flow(NamedTuple):
    stage: int
    port: bool
    src: int
    dst: int
    fan: int  # through the switch: the senders of a sum, or minus the receivers of a broadcast
    chunks: int  # none for a signal
    packed: bool = False


@dataclass(eq=False, slots=True)
class Thread:
    """Where one block has got to."""

    last: list[Edge] = field(default_factory=lambda: [(0, -1, -1)])  # what its next node follows
    stage: int = 0  # of its next move
    worked: int = 0  # the same, after the next `Sync`
    drains: dict[tuple[int, bool], int] = field(default_factory=dict)  # by stage, and whether through ports
    draining: list[Edge] = field(default_factory=list)  # what its stores still wait for
    sent: Edge | None = None  # the drain of its last send, and where that went
    sources: tuple[Span, ...] = ()  # of its last move, which are still in the cache
    first: int = 0  # the node at which its body begins to work
    ending: list[Edge] = field(default_factory=list)  # what the end of its body follows


class Graph:
    @without_collector()
    def __init__(self, program: Program) -> None:
        order, stuck = run(program)
        if stuck:
            raise VerificationError("The plan hangs, so it has no time. See synth verify.")
        self.program = program
        self.operations = len(order)
        self.depth = [0]  # of each node
        self.edges: list[tuple[int, int, int, int]] = []  # a node, and one `Edge` of it
        self.work: list[Work] = []
        self.drains: list[tuple[int, int, bool]] = []  # node, stage, port
        self.flows: list[Flow] = []
        self.memory: dict[tuple[int, int], int] = defaultdict(int)  # chunks touched, by stage and rank
        self.threads: dict[Runner, Thread] = defaultdict(Thread)
        self.credits: list[tuple[Edge, int]] = []  # a signal for a later round, and the node that awaits it
        self._packed: dict[Packet, tuple[list[Edge], int]] = {}
        self._signals: dict[Line, deque[tuple[list[Edge], int, int]]] = defaultdict(deque)
        for event in order:
            self._add(event, self.threads[event.runner])
        self.bodies = [(each.first, self._node(each.ending)) for each in self.threads.values() if each.ending]
        ends = (edge for thread in self.threads.values() for edge in thread.last + thread.draining)
        self.final = self._node([(0, -1, -1), *ends])

    def _add(self, event: Event, thread: Thread) -> None:
        rank, op = event.runner.rank, event.op
        if isinstance(op, Sync):
            thread.stage, thread.last, thread.draining = thread.worked, thread.last + thread.draining, []
            return
        if isinstance(op, Wait):
            for queue in filter(None, (self._signals[incoming(rank, channel)] for channel in op.channels)):
                edges, stage, turn = queue.popleft()
                thread.last, thread.worked = thread.last + edges, max(thread.worked, stage)
                if turn == 0 < event.round:
                    self.credits.append((edges[0], thread.first))
        elif isinstance(op, Flush):
            thread.last = [*thread.last, thread.sent] if thread.sent else thread.last
        elif isinstance(op, Signal):
            ports = [each.peer for each in op.channels if each.port]
            fences = not (op.relaxed or ports) and any(each.peer != rank for each in op.channels)
            self.work.append(Work(self._next(thread), bool(ports), fences))
            self.flows += [Flow(thread.stage, True, rank, peer, 0, 0) for peer in ports if event.round == 0]
        else:
            self._move(rank, thread, op)
        for channel in signalled(op):
            nodes = [thread.last[0][0], *([thread.sent[0]] if channel.port and thread.sent else [])]
            edges = [(node, rank, channel.peer) for node in nodes]
            self._signals[outgoing(rank, channel)].append(
                (edges, thread.stage + isinstance(op, Send), event.round)
            )
        if self.program.pipelined and event.round == 0 and thread.first:
            thread.ending = thread.last + thread.draining

    def _node(self, edges: list[Edge]) -> int:
        node, depth = len(self.depth), self.depth
        depth.append(1 + max([depth[edge[0]] for edge in edges]))
        self.edges += [(node, *edge) for edge in edges]
        return node

    def _next(self, thread: Thread) -> int:
        thread.last = [(self._node(thread.last), -1, -1)]
        return thread.last[0][0]

    def _move(self, rank: int, thread: Thread, op: Move | Send) -> None:
        program, port, stage = self.program, isinstance(op, Send), thread.stage
        spans = op.sources + op.targets
        if packs := any(span.buffer is Buffer.PACKETS for span in spans):
            awaited = [self._packed[packet] for packet in packets(program, rank, op.sources)]
            thread.last = [*dict.fromkeys(thread.last + [edge for edges, _ in awaited for edge in edges])]
            stage = max([stage, *(written + 1 for _, written in awaited)])
        thread.first, thread.worked = thread.first or self._next(thread), max(thread.worked, stage + 1)
        if not (drain := thread.drains.get((stage, port))):
            drain = thread.drains[stage, port] = self._node(thread.last)
            self.drains.append((drain, stage, port))
            thread.draining += [(drain, -1, -1)] * (not port)
        farthest = None
        for number, span in enumerate(spans):
            packed, reads = span.buffer is Buffer.PACKETS, number < len(op.sources)
            owners = program.owners(rank, span)
            fan = (len(owners) - 1) * (1 if reads else -1) * (span.rank == SWITCH)
            for owner in owners:
                self.memory[stage, owner] += span.size << packed
                if owner != rank:
                    self.flows.append(
                        Flow(
                            stage, port, *((owner, rank) if reads else (rank, owner)), fan, span.size, packed
                        )
                    )
                    farthest = owner if reads else farthest
        if farthest is not None:  # a read is a round trip
            thread.last = [(self._node([(self._next(thread), rank, farthest)]), farthest, rank)]
        node = self._next(thread)
        if port:
            self.work.append(Work(node, 1))
            thread.sent = (drain, rank, op.targets[0].rank) if op.targets else thread.sent
        else:
            remote = sum(span.rank != rank for span in spans)
            self.work.append(
                Work(node, op.sources != thread.sources, 0, spans[0].size, len(spans), remote, packs)
            )
            thread.sources = op.sources
        for span in op.targets if packs else ():
            for packet in packets(program, rank, (span,)):
                self._packed[packet] = [(node, rank, packet[0]), (drain, rank, packet[0])], stage
