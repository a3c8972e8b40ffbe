"""Which lowerings of a schedule to try: a few plausible starts, and a local search from each.

An estimate only chooses where to start. Every lowering is made, and the cost model prices it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from synth.arrays import Ints, group_rows
from synth.budget import Budget
from synth.costmodel.links import busiest_link
from synth.costmodel.rates import protocol_rates
from synth.errors import LimitError
from synth.kinds import Kind
from synth.protocols import FIFO_DEPTH, Protocol
from synth.targets.msccl.compiling import Compiler, crosses_network
from synth.targets.msccl.lowering import Parameters, Sharing
from synth.targets.msccl.lowering.parameters import TAPERED_THICKNESS
from synth.targets.target import Compiled
from synth.topology.model import LinkKind
from synth.units import ELEMENT_BYTES

_GAIN = 0.999  # a change is kept if it brings the time under this share
_VECTOR_BYTES = 16  # the kernels' widest access; chunks that it does not divide take a slower path
_MOST_SLICES = 256
_MOST_PACED_RANKS = 64  # pacing takes a pass over the waiting jobs for each tick
_TRIES = 3  # of a start that does not fit, each with half the slices


def candidates(compiler: Compiler, budget: Budget, near: Compiled | None) -> Iterator[Compiled]:
    search = _Search(compiler, budget)
    if len(compiler.schedule.moves):
        for starts in search.starts(near):
            known = len(search.tried)
            for start in starts:
                yield from search.start_at(start)
            if new := list(search.tried)[known:]:
                yield from search.descend(min(new, key=lambda each: search.tried[each].time_us))
    for start in search.fallbacks():
        if not search.has_plan:
            yield from search.start_at(start)
    if not search.has_plan:
        raise search.refusals[0]


class _Try(NamedTuple):
    time_us: float = math.inf
    blocks: int = 0
    channels: int = 0
    widest: int = 0  # the most chunks of the schedule in one step
    elements: int = 0  # of the XML, on the busiest rank


class _Search:
    def __init__(self, compiler: Compiler, budget: Budget) -> None:
        self.compiler, self.budget, self.limits = compiler, budget, compiler.limits
        self.tried: dict[Parameters, _Try] = {}
        self.refusals: list[LimitError] = []
        schedule, self.collective = compiler.schedule, compiler.schedule.collective
        moves, sums = schedule.by_sender, schedule.by_chunk[schedule.by_chunk.reduces]
        first, transfer = moves.transfers()
        chunks, src, dst = np.bincount(transfer), moves.src[first], moves.dst[first]
        far = crosses_network(compiler.cluster, src, dst)
        self.chunk_bytes = self.limits.call.size_bytes // self.collective.buffer_chunks
        self.sent, self.far_transfers = _most(moves.src), _most(src[far])  # by one rank
        self.visits = _most(src, dst)  # steps in which one pair talks
        self.operands = _most(sums.step, sums.dst, sums.chunk)
        self.gathers = bool((chunks[far] > 1).any())

    @property
    def has_plan(self) -> bool:
        return len(self.tried) > len(self.refusals)

    def starts(self, near: Compiled | None) -> list[list[Parameters]]:
        """For latency, a pipeline, a ring, and without scratch. The best of each group is searched from."""
        limits, hops, kind = self.limits, self.compiler.schedule.hops, self.collective.kind
        split = max(1, self.collective.split // (self.collective.ranks if kind is Kind.ALLREDUCE else 1))
        protocol, slices = self._scale()
        is_small = protocol is not Protocol.SIMPLE or slices < 2
        lean = Parameters(protocol, slices, limits.blocks, lag=3)
        plain = replace(lean, buffered=True, parts=4 if is_small and self.operands > 2 else 1)
        plain = replace(plain, packed=is_small and (split == 1 or kind is Kind.ALLTOALL))
        quick = replace(plain, sharing=Sharing.ALL, helpers=False)
        piped = replace(plain, blocks=limits.blocks * 5 // 8)
        if split > 1 and not plain.packed:
            piped = replace(plain, count=1, slices=round(slices / split**0.5), lag=1, paced=True)
        elif kind is Kind.ALLREDUCE and not is_small:
            piped = replace(plain, count=1, slices=slices // 2)
        stages = -(-self.visits // (limits.runtime.steps - 4))  # with fewer, one slice would overfill a block
        ring = replace(lean, sharing=Sharing.RELAYS, lag=0, stages=stages)
        starts = [quick, piped] if slices < 3 and split == 1 else [piped, quick]
        starts.append(replace(lean, stages=4, count=1, slices=slices // 4))
        is_ring = self.compiler.peers < 3 and hops > 1
        starts = [ring, *starts] if is_ring else [*starts, *[ring] * (hops > 2)]
        first, second, *others = starts
        if is_ring or slices < 6:
            return [[first, *self._like(near), second], *([start] for start in others)]
        return [[*self._like(near), first], *([start] for start in (second, *others))]

    def _scale(self) -> tuple[Protocol, int]:
        """The protocol that suits the size, and as many slices as balance a pipeline's fill and overhead."""
        compiler, cluster, limits = self.compiler, self.compiler.cluster, self.limits
        wire_us = busiest_link(cluster, compiler.schedule)[0] * limits.call.size_bytes
        transfer_bytes, options = self.sent / compiler.transfers * self.chunk_bytes, []
        for protocol in compiler.protocols:
            rates = protocol_rates(cluster, protocol)
            send_us = transfer_bytes * rates.send_us_per_byte
            slice_us = rates.transfer_us + self.far_transfers * cluster.constant("network.message_us")
            slices = max(
                1, min(math.sqrt(send_us / slice_us), limits.runtime.elements / 3 / compiler.transfers)
            )
            time_us = max(wire_us / rates.efficiency, send_us * 2 * compiler.transfers / limits.blocks)
            time_us += compiler.schedule.hops * (rates.transfer_us + send_us / slices) + slices * slice_us
            time_us += bool(self.far_transfers) * rates.hop_us[LinkKind.NETWORK]
            options.append((time_us, protocol, round(slices)))
        return min(options)[1:]

    def _like(self, near: Compiled | None) -> Iterator[Parameters]:
        """The lowering of another plan, with slices of the same size."""
        if near:
            parameters = msgspec.convert(dict(near.lowering), Parameters)
            finer = self.collective.buffer_chunks / near.schedule.collective.buffer_chunks
            yield replace(parameters, slices=max(1, round(parameters.slices / finer)))

    def fallbacks(self) -> Iterator[Parameters]:
        """Those with the fewest steps, blocks or scratch."""
        protocols = self.compiler.protocols
        slices = 16 if self.collective.ranks == 1 else 1
        plain = Parameters(protocols[-1], slices, self.limits.blocks, sharing=Sharing.ALL, helpers=False)
        yield from (plain, replace(plain, sharing=Sharing.NONE), replace(plain, count=1))
        yield replace(plain, count=1, sharing=Sharing.RELAYS, lag=0)
        yield replace(plain, count=FIFO_DEPTH[protocols[0]], protocol=protocols[0])

    def start_at(self, start: Parameters) -> Iterator[Compiled]:
        for _ in range(_TRIES):
            yield from self._try(start := self._valid(start))
            if self.tried[start].time_us < math.inf:
                return
            start = replace(start, slices=start.slices // 2, parts=start.parts // 2, count=2 * start.count)

    def descend(self, best: Parameters) -> Iterator[Compiled]:
        """Make each change in turn, and again while it gains, until none does."""
        turn = last_gain = 0
        while self.tried[best].blocks and turn < last_gain + len(changes := self._changes(best)):
            yield from self._try(changed := self._valid(changes[turn % len(changes)]))
            if self.tried[changed].time_us < _GAIN * self.tried[best].time_us:
                best, last_gain = changed, turn
            else:
                turn += 1

    def _changes(self, now: Parameters) -> list[Parameters]:
        """Those that gain most come first, since the budget may end."""
        (_, blocks, channels, count, elements), protocols = self.tried[now], self.compiler.protocols
        finer = now.slices * (2 if 2 * elements - blocks < 1.1 * self.limits.runtime.elements else 1)
        place, change = protocols.index(now.protocol), partial(replace, now)
        other = change(sharing=Sharing.ALL if now.sharing is Sharing.NONE else Sharing.NONE, lag=now.lag or 1)
        repacked = change(packed=not now.packed, count=Parameters.count)
        return [
            change(slices=finer),
            change(slices=now.slices // 2),
            repacked if now.slices < 8 else now,
            other,
            change(count=count // 2) if count > 1 else now,
            change(protocol=protocols[min(place + 1, len(protocols) - 1)]),
            change(protocol=protocols[max(place - 1, 0)]),
            change(blocks=blocks * 5 // 8),
            change(taper=4),
            change(parts=now.parts * 2),
            change(parts=now.parts // 2),
            change(helpers=not now.helpers),
            change(paced=not now.paced, lag=3 if now.paced else 1),
            change(stages=now.stages * 2),
            change(stages=now.stages // 2),
            change(blocks=self.limits.blocks),
            change(count=now.count * 4),
            repacked,
            change(buffered=not now.buffered),
            change(far_lanes=2 if now.far_lanes > 2 else Parameters.far_lanes) if channels > 2 else now,
            replace(other, helpers=other.sharing is Sharing.NONE, slices=finer),
            change(taper=6),
            change(taper=2),
            change(blocks=blocks * 7 // 8),
            change(blocks=now.blocks * 5 // 4) if now.blocks < 2 * blocks else now,
            change(slices=now.slices * 2, parts=now.parts // 2, blocks=self.limits.blocks),
            change(slices=now.slices // 2, count=count // 2) if count > 1 else now,
            change(slices=now.slices * 2, count=now.count * 2),
            change(slices=now.slices // 2, parts=now.parts * 2),
            change(lag=now.lag * 2),
            change(lag=now.lag // 2),
            change(taper=int(not now.taper)),
            change(parts=now.parts * 3 // 2),  # doubling passes over a count near that of the peers
        ]

    def _try(self, parameters: Parameters) -> Iterator[Compiled]:
        if parameters not in self.tried:
            self.tried[parameters] = _Try()
            try:
                made = self.compiler.compile(parameters, self.budget)
            except LimitError as refusal:
                self.refusals.append(refusal.with_traceback(None))
                return
            program, time_us = made.program, made.time_us(self.limits.call.size_bytes)
            widest = program.steps.count.max(initial=1) // (parameters.parts * parameters.thickness.max())
            elements = np.bincount(program.blocks.rank[program.steps.block]).max(initial=0) + made.blocks
            self.tried[parameters] = _Try(time_us, made.blocks, made.channels, int(widest), int(elements))
            yield made

    def _valid(self, wanted: Parameters) -> Parameters:
        """The nearest that divides the message. What cannot matter gets its default, to be tried once."""
        runtime, protocols = self.limits.runtime, self.compiler.protocols
        buffered = wanted.buffered and self.operands > 1 and runtime.fuses
        packed = wanted.packed and self.gathers
        lands = bool(self.operands) and (buffered or packed or not runtime.fuses)
        parts = self._divisor(self.chunk_bytes, min(wanted.parts, 64)) if lands else 1
        tapers = (
            wanted.taper
            and wanted.slices > 2
            and self.chunk_bytes // parts % (TAPERED_THICKNESS * _VECTOR_BYTES) == 0
        )
        slices = self._divisor(
            self.chunk_bytes // parts // (TAPERED_THICKNESS if tapers else 1), wanted.slices
        )
        stages = max(1, min(wanted.stages, self.visits))
        interleaves = stages < self.visits or wanted.sharing is not Sharing.NONE  # steps share a block
        return replace(
            wanted,
            protocol=wanted.protocol if wanted.protocol in protocols else protocols[-1],
            slices=slices,
            blocks=max(1, min(wanted.blocks, self.limits.blocks)),
            far_lanes=wanted.far_lanes if self.far_transfers else Parameters.far_lanes,
            stages=stages,
            lag=min(wanted.lag, 64 if slices > 2 else 1) if interleaves else 1,
            count=min(wanted.count, runtime.count),
            parts=parts,
            buffered=buffered,
            packed=packed,
            helpers=wanted.helpers or not (lands or packed or not self.limits.call.in_place),
            paced=wanted.paced and self.visits > 1 and self.collective.ranks <= _MOST_PACED_RANKS,
            taper=wanted.taper if tapers and slices > 2 else 0,
        )

    def _divisor(self, size_bytes: int, wanted: int) -> int:
        """The nearest count of equal parts. One that keeps whole vectors is taken if it is at all near."""
        counts = np.arange(1, _MOST_SLICES + 1)
        counts = counts[size_bytes % (counts * ELEMENT_BYTES[self.limits.call.dtype]) == 0]
        distance = np.abs(np.log2(counts / max(wanted, 1))) + 1.5 * (
            size_bytes % (counts * _VECTOR_BYTES) > 0
        )
        return int(counts[distance.argmin()])


def _most(*columns: Ints) -> int:
    """How often the commonest row occurs."""
    return int(np.bincount(group_rows(*columns)[1]).max(initial=0))
