"""Runs an MSCCL program slice by slice in simulated time: a check on the formula, and a timeline.

It shares the formula's constants and nothing of its method. Blocks wait for messages, for each other and
for space in their connections, and connections share links fairly.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from synth.arrays import Floats, Ints
from synth.costmodel.rates import protocol_rates
from synth.costmodel.sharing import Wires
from synth.errors import InputError
from synth.protocols import FIFO_DEPTH
from synth.targets.msccl.pricing.formula import program_launch_us
from synth.targets.msccl.pricing.work import Work, block_costs, hangs, work_of
from synth.targets.msccl.program import NONE, RECEIVES, SENDS, Program
from synth.topology.model import Cluster, LinkKind
from synth.units import format_size

MAX_TRANSFERS = 2_000_000
_SLACK = 2e-4  # events this close, as a share of an iteration's time so far, happen together


@dataclass(frozen=True, eq=False)
class Simulation:
    """One row for each step and iteration: from when the step began to work until it ended."""

    program: Program
    launch_us: float
    time_us: float
    step: Ints  # a row of `program.steps`, which names its block, and so its rank
    iteration: Ints
    start_us: Floats
    end_us: Floats


@dataclass
class _Stamps:
    """The times at which something happened, or will, and the processes that wait for the next."""

    times_us: list[float] = field(default_factory=list)
    waiting: list[_Process] = field(default_factory=list)


_Process = Iterator[float | _Stamps]
"""Yields the time until which it sleeps, or the stamps whose next entry it waits for."""


@dataclass
class _Connection:
    hop_us: float
    acknowledge_us: float
    least_us_per_byte: float  # that the transport's window allows
    depth: int  # the transfers that it holds
    buffered: bool  # a block stores into it at its own pace, and the NIC drains it
    slices: list[tuple[float, float]] = field(default_factory=list)  # stored, as bytes and messages
    stored: _Stamps = field(default_factory=_Stamps)
    crossed: _Stamps = field(default_factory=_Stamps)
    arrived: _Stamps = field(default_factory=_Stamps)
    freed: _Stamps = field(default_factory=_Stamps)  # one for each transfer
    sent_transfers: int = 0
    read_slices: int = 0


def simulate(
    cluster: Cluster, program: Program, size_bytes: int, *, launch: str = "stream", queue_pairs: int = 1
) -> Simulation:
    """Refuses a program that hangs at this size, or has more than `MAX_TRANSFERS` transfers."""
    work = work_of(cluster, program, queue_pairs)
    world = _World(cluster, work, size_bytes / program.buffer_length)
    if world.transfers > MAX_TRANSFERS:
        raise InputError(
            f"At {format_size(size_bytes)} this plan makes {world.transfers:,} transfers, past the limit of "
            f"{MAX_TRANSFERS:,} for a simulation. Choose a smaller size, or leave out --simulate."
        )
    spans = np.array(world.run()).reshape(-1, 4)
    if len(spans) < world.iterations * len(program.steps):
        raise hangs(f"at {format_size(size_bytes)} its blocks wait for each other")
    launch_us = program_launch_us(cluster, program, launch)
    step, iteration = spans[:, :2].T.astype(np.int64)
    start_us, end_us = spans[:, 2:].T + launch_us
    return Simulation(
        program, launch_us, float(end_us.max(initial=launch_us)), step, iteration, start_us, end_us
    )


class _World:
    def __init__(self, cluster: Cluster, work: Work, chunk_bytes: float) -> None:
        self.work, self.chunk_bytes = work, chunk_bytes
        self.rates = protocol_rates(cluster, work.program.protocol)
        self.fixed_us, self.us_per_byte = (costs.tolist() for costs in block_costs(work.shapes, self.rates))
        self.iterations = math.ceil(chunk_bytes / work.payload_bytes)
        self.allowed = work.program.limits.chunks_per_transfer(self.rates.protocol, int(chunk_bytes))
        counts = np.maximum(-(-work.shapes.count // self.allowed), 1)
        self.transfers = self.iterations * int(counts[work.shape].sum())

        self.wires, self.connections = Wires(cluster, work.routes), list(self._connections())
        self.signalled: dict[int, _Stamps] = defaultdict(_Stamps)
        self.spans: list[tuple[int, int, float, float]] = []
        self.sleepers: list[tuple[float, int, _Process]] = []
        self.now_us, self.turns = 0.0, itertools.count()

    def run(self) -> list[tuple[int, int, float, float]]:
        buffered = (flow for flow, connection in enumerate(self.connections) if connection.buffered)
        for process in (*map(self._block, range(len(self.work.flow))), *map(self._nic, buffered)):
            self._wake(process, 0.0)
        while True:
            alarm_us = self.sleepers[0][0] if self.sleepers else math.inf
            until_us = min(alarm_us, self.now_us + self.wires.next_end_us())
            if until_us == math.inf:
                return self.spans
            slack_us = _SLACK * until_us / self.iterations
            crossed = self.wires.advance(until_us - self.now_us, slack_us)
            self.now_us = until_us
            for flow in crossed.tolist():
                self._stamp(self.connections[flow].crossed, until_us)
            while self.sleepers and self.sleepers[0][0] <= until_us + slack_us:
                self._resume(heapq.heappop(self.sleepers)[2])

    def _connections(self) -> Iterator[_Connection]:
        routes = self.work.routes
        hop_us = self.rates.hop_us[routes.paths.kind] + routes.paths.latency_us
        round_trip_us = routes.round_trip_us(self.rates.hop_us)
        depth = np.where(routes.paths.one_way, MAX_TRANSFERS, FIFO_DEPTH[self.rates.protocol])
        columns = hop_us, round_trip_us - hop_us, round_trip_us / routes.window_bytes, depth
        for fields in zip(
            *(column.tolist() for column in (*columns, routes.paths.kind == LinkKind.NETWORK)), strict=True
        ):
            yield _Connection(*fields)

    def _block(self, block: int) -> _Process:
        work, steps = self.work, self.work.program.steps
        rows = range(*work.program.first_step[block : block + 2].tolist())
        for iteration in range(self.iterations):
            part_bytes = min(work.payload_bytes, self.chunk_bytes - iteration * work.payload_bytes)
            for step in rows:
                if (releaser := int(work.matching.releaser[step])) != NONE:
                    yield from self._until(self.signalled[releaser], iteration)
                starts_us: list[float] = []
                count = int(work.shapes.count[work.shape[step]])
                for done in range(0, count, self.allowed):
                    transfer_bytes = min(self.allowed, count - done) * part_bytes
                    yield from self._transfer(block, step, transfer_bytes, starts_us)
                self.spans.append((step, iteration, min(starts_us, default=self.now_us), self.now_us))
                if steps.signals[step]:
                    self._stamp(self.signalled[step], self.now_us + self.rates.wait_us)

    def _transfer(self, block: int, step: int, transfer_bytes: float, starts_us: list[float]) -> _Process:
        work, shape = self.work, self.work.shape[step]
        op, flow = work.shapes.op[shape], int(work.flow[block])
        source = self.connections[work.flow[work.matching.upstream[block]]] if RECEIVES[op] else None
        target = self.connections[flow] if SENDS[op] else None
        slices_in, slices_out = (self._slices(end, transfer_bytes) for end in (source, target))
        if target:
            target.sent_transfers += 1
            yield from self._until(target.freed, target.sent_transfers - 1 - target.depth)
        for index in range(slices_out if target else slices_in):
            share = 1 / (slices_out if target else slices_in)
            if source:
                needed = source.read_slices + math.ceil((index + 1) * share * slices_in - 1e-9)
                yield from self._until(source.arrived, needed - 1)
            if index == 0:
                starts_us.append(self.now_us)
                yield self.now_us + self.fixed_us[shape]
            yield from self._work(
                flow if target else NONE, transfer_bytes * share, share, self.us_per_byte[shape]
            )
        if source:
            source.read_slices += slices_in
            self._stamp(source.freed, self.now_us + source.acknowledge_us)

    def _slices(self, connection: _Connection | None, transfer_bytes: float) -> int:
        if not connection:
            return 1
        slice_bytes = float(self.rates.slice_bytes(np.array(transfer_bytes), network=connection.buffered))
        return math.ceil(transfer_bytes / slice_bytes)

    def _work(self, flow: int, slice_bytes: float, messages: float, us_per_byte: float) -> _Process:
        if flow != NONE and not self.connections[flow].buffered:
            yield from self._cross(flow, slice_bytes, messages, us_per_byte)
            return
        yield self.now_us + slice_bytes * us_per_byte
        if flow != NONE:
            self.connections[flow].slices.append((slice_bytes, messages))
            self._stamp(self.connections[flow].stored, self.now_us)

    def _nic(self, flow: int) -> _Process:
        connection = self.connections[flow]
        for index in itertools.count():
            yield from self._until(connection.stored, index)
            yield from self._cross(flow, *connection.slices[index], 0.0)

    def _cross(self, flow: int, slice_bytes: float, messages: float, block_us_per_byte: float) -> _Process:
        connection, wire_bytes = self.connections[flow], slice_bytes / self.rates.efficiency
        least_us = max(slice_bytes * block_us_per_byte, wire_bytes * connection.least_us_per_byte)
        self.wires.start(flow, wire_bytes, messages, least_us)
        yield connection.crossed
        self._stamp(connection.arrived, self.now_us + connection.hop_us)

    def _until(self, stamps: _Stamps, index: int) -> _Process:
        while index >= len(stamps.times_us):
            yield stamps
        if index >= 0 and stamps.times_us[index] > self.now_us:
            yield stamps.times_us[index]

    def _stamp(self, stamps: _Stamps, time_us: float) -> None:
        stamps.times_us.append(time_us)
        for process in stamps.waiting:
            self._wake(process, time_us)
        stamps.waiting.clear()

    def _wake(self, process: _Process, time_us: float) -> None:
        heapq.heappush(self.sleepers, (time_us, next(self.turns), process))

    def _resume(self, process: _Process) -> None:
        until = next(process, None)
        if isinstance(until, _Stamps):
            until.waiting.append(process)
        elif until is not None:
            self._wake(process, until)
