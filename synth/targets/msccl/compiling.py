"""The backend of the MSCCL runtimes: chooses lowering parameters, and prices the programs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import msgspec
import numpy as np

from synth.arrays import group_rows
from synth.costmodel.protocols import unsafe_protocols
from synth.errors import InputError, LimitError
from synth.kinds import Kind
from synth.protocols import FIFO_DEPTH, Protocol
from synth.schedule import Schedule
from synth.targets.call import Call
from synth.targets.msccl.lowering import Lowerer, Parameters, Room, Sharing, is_small
from synth.targets.msccl.pricing.formula import price
from synth.targets.msccl.pricing.layout import lay_out
from synth.targets.msccl.program import Buffer, Program
from synth.targets.msccl.search.guesses import Guess, guesses, most_promising
from synth.targets.msccl.search.outline import Outline, link_kinds, outline
from synth.targets.msccl.search.refinement import refinements
from synth.targets.target import Compiled, Lowering, Target
from synth.topology.model import Cluster, LinkKind

_MISFITS = 8  # guesses that may turn out not to fit, before the frugal lowerings are tried
_STEPS_OF_A_COSTLY_MISFIT = 200_000  # it ends the search, if there is a lowering to show
_STEPS_OF_A_TRY, _STEPS_OF_OVERHEAD = 8000, 2000
_STEPS_OF_WORK = 50_000  # lowering and pricing so many is one unit
_STEPS_OF_A_START, _STEPS_OF_A_WAVE = 10_000, 200  # what a program and each of its waves cost beyond that
_MISFIT_SHARE = 0.3  # of a lowering's work is done before it turns out not to fit


def candidates(
    target: Target[Program], cluster: Cluster, schedule: Schedule, call: Call, tries: int
) -> Iterator[Compiled]:
    subject, room = _subject(target, cluster, schedule), Room.on(cluster, call)
    protocols = subject.protocols(room)
    subject.check(room)

    def time_us(realization: Compiled) -> float:
        return float(realization.curve.time_us(call.size_bytes))

    attempts = _attempts(subject, room, protocols)
    for done in range(tries):
        if batch := _one_try(attempts):
            yield replace(min(batch, key=time_us), work=sum(each.work for each in batch))
        elif not done:
            yield _frugal(subject, room, protocols)
            return


def compile_program(
    target: Target[Program], cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering
) -> Compiled:
    try:
        parameters = msgspec.convert(dict(lowering), Parameters)
    except msgspec.ValidationError as error:
        raise InputError(f"The stored lowering is damaged: {error}. Make the plan again.") from None
    subject = _subject(target, cluster, schedule)
    room = Room.on(cluster, replace(call, protocol=parameters.protocol))
    subject.protocols(room)
    subject.check(room)
    return subject.realize(parameters, room)


def _attempts(subject: _Subject, room: Room, protocols: list[Protocol]) -> Iterator[Compiled]:
    """The guesses that fit, for as long as one may still beat those before it."""
    if not len(subject.schedule.moves):
        return
    waiting = guesses(subject.cluster, subject.schedule.collective, subject.outline, room, protocols)
    priced: dict[Guess, float] = {}
    misfits, wasted = 0, 0.0
    while misfits < _MISFITS and (guess := most_promising(waiting, priced)):
        waiting.remove(guess)
        try:
            realization = subject.realize(guess.parameters, room)
        except LimitError as refusal:
            misfits += 1
            wasted += _MISFIT_SHARE * guess.steps * subject.cluster.ranks / _STEPS_OF_WORK
            if priced and guess.steps * subject.cluster.ranks > _STEPS_OF_A_COSTLY_MISFIT:
                return
            waiting = [other for other in waiting if not other.would_share(refusal, guess, misfits)]
            continue
        priced[guess] = float(realization.curve.time_us(room.call.size_bytes))
        yield replace(realization, work=realization.work + wasted)
        wasted = 0.0


def _one_try(attempts: Iterator[Compiled]) -> list[Compiled]:
    """Small programs are so quick to make that one try covers several."""
    batch, work = [], 0
    for realization in attempts:
        assert isinstance(realization.program, Program)
        batch.append(realization)
        work += len(realization.program.steps) + _STEPS_OF_OVERHEAD
        if work >= _STEPS_OF_A_TRY:
            break
    return batch


def _refinements(cluster: Cluster, parameters: Parameters, room: Room, start: Compiled) -> Iterator[Compiled]:
    if len(start.schedule.moves):
        subject = _subject(start.target, cluster, start.schedule)
        yield from refinements(start, parameters, subject.outline, room, partial(subject.realize, room=room))


def _frugal(subject: _Subject, room: Room, protocols: list[Protocol]) -> Compiled:
    """The lowerings with the fewest steps, blocks or scratch. If none fits, the first says why."""
    plain = Parameters(protocols[-1], blocks=room.blocks, sharing=Sharing.ALL, helpers=False)
    if subject.schedule.collective.ranks == 1:
        plain = replace(plain, slices=math.gcd(room.call.elements // subject.schedule.collective.split, 16))
    refusals = []
    for parameters in (
        plain,
        replace(plain, sharing=Sharing.NONE),
        replace(plain, count=1),
        replace(plain, count=1, sharing=Sharing.RELAYS, lag=0),
        replace(plain, count=FIFO_DEPTH[protocols[0]], protocol=protocols[0]),
    ):
        try:
            return subject.realize(parameters, room)
        except LimitError as refusal:
            refusals.append(refusal)
    raise refusals[0]


@dataclass(frozen=True, eq=False)
class _Subject:
    """A schedule on a cluster, with what does not depend on the call."""

    target: Target[Program]
    cluster: Cluster
    schedule: Schedule

    @cached_property
    def lowerer(self) -> Lowerer:
        cluster = self.cluster  # a closure over `self` would keep a large schedule's arrays alive
        return Lowerer(self.schedule, lambda src, dst: link_kinds(cluster, src, dst) == LinkKind.NETWORK)

    @cached_property
    def outline(self) -> Outline:
        return outline(self.cluster, self.lowerer.schedule)

    @cached_property
    def busiest(self) -> tuple[int, int]:
        """The most peers that a rank sends to, and the most transfers."""
        moves = self.schedule.by_sender
        firsts = group_rows(moves.src, moves.dst)[0], moves.transfers()[0]
        peers, transfers = (int(np.bincount(moves.src[first]).max(initial=0)) for first in firsts)
        return peers, transfers

    def protocols(self, room: Room) -> list[Protocol]:
        """Those that are safe here, from the lowest latency to the highest rate."""
        cluster, kind, wanted = self.cluster, self.schedule.collective.kind, room.call.protocol
        unsafe = unsafe_protocols(cluster)
        if room.limits.legacy and cluster.gpu.generation not in ("volta", "ampere"):
            unsafe.setdefault(Protocol.LL128, "msccl-legacy enables it on Volta and Ampere only")
        if kind in (Kind.BROADCAST, Kind.REDUCE) and cluster.nodes > 1:
            unsafe[Protocol.SIMPLE] = f"the runtime hangs on {kind} between nodes"
        safe = [protocol for protocol in Protocol if protocol not in unsafe]
        if not safe:
            raise LimitError(
                f"No protocol serves: under Simple {unsafe[Protocol.SIMPLE]}, and under LL "
                f"{unsafe[Protocol.LL]}. Use --target torch."
            )
        if wanted in unsafe:
            raise LimitError(f"{wanted} cannot be used: {unsafe[wanted]}. Use {' or '.join(safe)}.")
        return [wanted] if wanted else safe

    def check(self, room: Room) -> None:
        """Refuse what cannot fit, as far as the compact form shows it."""
        collective, limits = self.schedule.collective, room.limits
        if collective.kind not in limits.collectives:
            raise LimitError(
                f"{limits.target} has no {collective.kind}. Use --target torch or --target schedule."
            )
        if limits.legacy and collective.kind is Kind.ALLTOALL and room.call.in_place:
            raise LimitError("msccl-legacy refuses all-to-all in place. Use --out-of-place.")
        if limits.legacy and collective.kind.reduces and room.call.dtype.startswith("float8"):
            raise LimitError("msccl-legacy cannot sum float8. Use another --dtype, or --target msccl.")
        room.require_ranks(collective.ranks)
        room.require_chunks(collective.buffer_chunks)
        peers, transfers = self.busiest
        room.require("thread blocks per GPU", peers, room.blocks)
        room.require_elements(peers + transfers, collective.ranks)

    def realize(self, parameters: Parameters, room: Room) -> Compiled:
        program = replace(self.lowerer.lower(parameters, room), buffer_bytes=room.buffer_bytes)
        layout = lay_out(self.cluster, program)
        steps = len(program.steps) * (1 + parameters.paced) + _STEPS_OF_A_WAVE * len(layout.waves)
        payload_bytes, chunks = room.limits.payload_bytes[program.protocol], program.buffer_length
        return Compiled(
            self.target,
            self.cluster,
            self.schedule,
            lowering=msgspec.to_builtins(parameters),
            curve=price(self.cluster, layout, room.call.launch),
            build=lambda: program,
            protocol=program.protocol,
            channels=program.channels,
            blocks=int(np.diff(program.first_block).max()),
            multiple_of_elements=program.buffer_length,
            scratch_share=int(program.buffer_chunks[:, Buffer.SCRATCH].max()) / program.buffer_length,
            max_bytes=room.limits.iterations * chunks * payload_bytes,
            alike_bytes=_alike_bytes(parameters, room, chunks),
            work=(steps + _STEPS_OF_A_START) / _STEPS_OF_WORK,
            refinements=partial(_refinements, self.cluster, parameters, room),
        )


def _alike_bytes(parameters: Parameters, room: Room, chunks: int) -> range:
    """Thread blocks are shared only where that cannot hang, which depends on the chunks in a transfer."""
    limits, protocol = room.limits, parameters.protocol
    if parameters.sharing is Sharing.NONE:
        return range(1 << 62)
    count = limits.chunks_per_transfer(protocol, -(-room.call.max_bytes // chunks))
    low, high = (limits.payload_bytes[protocol] // each * chunks + 1 for each in (count + 1, count))
    return range(0 if count == limits.count else low, 1 << 62 if count == 1 else high)


_remembered_subject: Callable[..., _Subject] = lru_cache(maxsize=16)(_Subject)


def _subject(target: Target[Program], cluster: Cluster, schedule: Schedule) -> _Subject:
    """Sweeps over sizes lower the same schedules again and again. Large ones are not worth their memory."""
    return (_remembered_subject if is_small(schedule) else _Subject)(target, cluster, schedule)
