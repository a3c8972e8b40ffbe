"""From a schedule to a priced plan. The one parameter is the number of lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from synth.arrays import Bools, Ints
from synth.errors import InputError, LimitError
from synth.protocols import Protocol
from synth.schedule import Schedule
from synth.targets.call import Call
from synth.targets.mscclpp import limits
from synth.targets.mscclpp.lowering.lane import lane
from synth.targets.mscclpp.lowering.replication import header, replicate
from synth.targets.mscclpp.lowering.staging import Staging
from synth.targets.mscclpp.pricing import UNCALIBRATED, analyse_lanes
from synth.targets.mscclpp.program import ExecutionPlan, Gpu
from synth.targets.target import Compiled, Lowering, Target
from synth.topology.model import Cluster, LinkKind
from synth.units import ELEMENT_BYTES

_LANES = (2, 4, 8, 16, 32, 48)  # each is lowered to the nearest number that divides the message
_MAX_OPS = 1 << 19  # in the whole file, which every rank reads again for each new size
_MAX_MOVES = 1 << 21
_TIE = 1.02  # fewer lanes serve more sizes, so more must gain this much


def max_peers(cluster: Cluster, call: Call) -> int | None:
    if call.protocol not in (None, Protocol.SIMPLE):
        raise InputError("Plans for mscclpp use the Simple protocol only. Leave --protocol out.")
    if call.size_bytes % limits.ALIGNMENT_BYTES:
        raise LimitError(
            f"MSCCL++ takes only multiples of {limits.ALIGNMENT_BYTES} bytes, its buffer alignment. "
            f"Ask for {call.size_bytes + -call.size_bytes % limits.ALIGNMENT_BYTES} bytes."
        )
    _require("bytes in a buffer", call.max_bytes, limits.BUFFER_BYTES, "Lower --size or --max-size.")
    return min(limits.PORT_BUFFERS, _blocks(cluster, call) * limits.CHANNELS_PER_BLOCK // 2)


def fits(chunks: int, call: Call) -> bool:
    return call.size_bytes % (chunks * limits.ALIGNMENT_BYTES) == 0


def quickest(target: Target[ExecutionPlan], cluster: Cluster, schedule: Schedule, call: Call) -> Compiled:
    subject = _checked_subject(cluster, schedule, call)
    most = subject.most_lanes(subject.sliced, call)
    dividing = [
        n for n in range(1, min(most, _LANES[-1]) + 1) if fits(n * schedule.collective.buffer_chunks, call)
    ]
    several = sorted({max(n for n in dividing if n <= wanted) for wanted in _LANES if dividing} - {1})
    options = subject.compile(target, call, [1]) + subject.compile(target, call, several)
    time_us = {option: option.time_us(call.size_bytes) for option in options}
    return next(option for option in options if time_us[option] <= _TIE * min(time_us.values()))


def compile_plan(
    target: Target[ExecutionPlan], cluster: Cluster, schedule: Schedule, call: Call, lowering: Lowering
) -> Compiled:
    lanes = lowering.get("lanes")
    if not isinstance(lanes, int) or lanes < 1:
        raise InputError("The stored lowering is damaged: it has no number of lanes. Make the plan again.")
    return _checked_subject(cluster, schedule, call).compile(target, call, [lanes])[0]


@dataclass(frozen=True, eq=False)
class _Subject:
    """A schedule on a cluster, with what does not depend on the size."""

    cluster: Cluster
    schedule: Schedule
    in_place: bool

    @cached_property
    def staging(self) -> Staging:
        return Staging(self.schedule, self._far, self.in_place)

    @cached_property
    def whole(self) -> tuple[Gpu, ...]:
        return lane(self.staging, sliced=False) if self.schedule.collective.kind.shared_out else self.sliced

    @cached_property
    def sliced(self) -> tuple[Gpu, ...]:
        return lane(self.staging, sliced=True)

    def needs(self, gpus: tuple[Gpu, ...], call: Call) -> list[tuple[str, int, int]]:
        """What one lane takes, and how much of it there is."""
        ports = max(len(gpu.peers("port")) for gpu in gpus)
        return [
            ("thread blocks", max(len(gpu.threadblocks) for gpu in gpus), _blocks(self.cluster, call)),
            ("port channels", ports, limits.PORT_CHANNELS),
            ("operations", sum(len(block.ops) for gpu in gpus for block in gpu.threadblocks), _MAX_OPS),
            ("lanes", 1, call.max_channels or _MAX_OPS),
        ]

    def most_lanes(self, gpus: tuple[Gpu, ...], call: Call) -> int:
        return min(limit // max(1, needed) for _, needed, limit in self.needs(gpus, call))

    def compile(self, target: Target[ExecutionPlan], call: Call, options: Sequence[int]) -> list[Compiled]:
        """For these numbers of lanes, which are all 1 or all more."""
        if not options:
            return []
        gpus, chunks = self.whole if options[0] == 1 else self.sliced, self.schedule.collective.buffer_chunks
        for what, needed, limit in self.needs(gpus, call):
            _require(what, needed * max(options), limit, "Try another algorithm, or --target torch.")
        if not all(fits(chunks * lanes, call) for lanes in options):
            raise LimitError(
                f"The size is no multiple of {limits.ALIGNMENT_BYTES} bytes for each chunk. Round it."
            )
        curves = analyse_lanes(self.cluster, header(self.schedule, call, gpus), options, launch=call.launch)
        return [
            Compiled(
                target,
                self.cluster,
                self.schedule,
                {"lanes": lanes},
                curve,
                partial(replicate, self.schedule, call, gpus, lanes),
                chunks * lanes * limits.ALIGNMENT_BYTES // ELEMENT_BYTES[call.dtype],
                Protocol.SIMPLE,
                channels=lanes,
                blocks=lanes * max(len(gpu.threadblocks) for gpu in gpus),
                scratch_share=gpus[0].scratch_chunks / chunks,
                warnings=tuple(_warnings(gpus, self.cluster, call)),
            )
            for lanes, curve in zip(options, curves, strict=True)
        ]

    def _far(self, src: Ints, dst: Ints) -> Bools:
        return np.equal(self.cluster.paths(src, dst).kind, LinkKind.NETWORK)


def _warnings(gpus: tuple[Gpu, ...], cluster: Cluster, call: Call) -> Iterator[str]:
    yield UNCALIBRATED
    if call.dtype not in limits.SUMMED_TYPES:
        yield f"The executor has no kernel for {call.dtype}. Pass the buffers to it as uint8."
    if any(gpu.peers("port") for gpu in gpus) and cluster.nics_per_node != cluster.gpus_per_node:
        yield "The executor gives GPU k of a node its NIC k, but these nodes have no NIC for each GPU."


_subject = lru_cache(maxsize=8)(_Subject)


def _checked_subject(cluster: Cluster, schedule: Schedule, call: Call) -> _Subject:
    collective = schedule.collective
    if collective.pieces is not None:
        raise LimitError("MSCCL++ plans have equal chunks. Use --target torch for an uneven all-to-all.")
    if collective.kind.reduces and call.dtype not in limits.SUMMED_TYPES:
        raise LimitError(
            f"MSCCL++ cannot sum {call.dtype}: it has no kernel for fp8, int8 or 64-bit types on every GPU. "
            f"Use one of {', '.join(limits.SUMMED_TYPES)}, or another target."
        )
    max_peers(cluster, call)
    _require("moves", len(schedule.moves) * schedule.symmetry.order, _MAX_MOVES, "Use --target torch.")
    subject = _subject(cluster, schedule, call.in_place)
    scratch_bytes = subject.staging.scratch_chunks * (call.max_bytes // collective.buffer_chunks)
    _require("bytes of scratch", scratch_bytes, limits.BUFFER_BYTES, "Lower --size or --max-size.")
    if call.max_scratch_bytes is not None:
        _require("bytes of scratch", scratch_bytes, call.max_scratch_bytes, "Raise --max-scratch.")
    return subject


def _blocks(cluster: Cluster, call: Call) -> int:
    return min(cluster.gpu.multiprocessors, call.max_blocks or cluster.gpu.multiprocessors)


def _require(what: str, needed: int, limit: int, remedy: str) -> None:
    if needed > limit:
        raise LimitError(
            f"The limit on {what} is {limit} for mscclpp here, and this plan needs {needed}. {remedy}"
        )
