"""A local search around a good lowering, for gains that the cost model sees and the formula does not."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from synth.collective import Collective
from synth.errors import LimitError
from synth.targets.msccl.lowering import Parameters, Room, Sharing
from synth.targets.msccl.search.outline import Outline
from synth.targets.msccl.search.shapes import MOST_PACED_RANKS, VECTOR_BYTES
from synth.targets.target import Compiled

_GAIN = 0.998  # a change is kept if it brings the time under this share


def refinements(
    best: Compiled,
    parameters: Parameters,
    rows: Outline,
    room: Room,
    realize: Callable[[Parameters], Compiled],
) -> Iterator[Compiled]:
    """Make each change in turn and keep those that gain, until none does. Yields the best after each try."""
    size_bytes, collective = room.call.size_bytes, best.schedule.collective
    tried, changes = {parameters}, _changes(parameters, best, rows, room)
    turn = last_gain = 0
    while turn < last_gain + len(changes):
        matters, changed = changes[turn % len(changes)]
        turn += 1
        if not matters or changed in tried or not _keeps_vectors(changed, parameters, collective, size_bytes):
            continue
        tried.add(changed)
        try:
            realization = realize(changed)
        except LimitError:
            yield best
            continue
        if realization.curve.time_us(size_bytes) < _GAIN * best.curve.time_us(size_bytes):
            best, parameters, last_gain = realization, changed, turn
            changes = _changes(parameters, best, rows, room)
        yield (best := replace(best, work=realization.work))


def _changes(now: Parameters, made: Compiled, rows: Outline, room: Room) -> list[tuple[bool, Parameters]]:
    """Each with whether it can matter. Those that gain most often come first, since the budget may end."""
    visits, blocks = int(rows.visits.max() + 0.8), max(now.blocks, made.blocks)
    sliced, trimmable = now.slices > 2, made.blocks <= now.blocks  # else its connections need them all
    pipelined, revisits = sliced and bool(rows.repeats.sum() > 1), now.stages < visits
    paceable = revisits and made.schedule.collective.ranks <= MOST_PACED_RANKS
    return [
        (blocks < room.blocks, replace(now, blocks=min(blocks * 5 // 4, room.blocks))),
        (pipelined, replace(now, taper=6)),
        (pipelined and revisits, replace(now, lag=min(2 * now.lag, 64))),
        (trimmable, replace(now, blocks=made.blocks * 7 // 8)),
        (now.slices % 2 == 0, replace(now, slices=now.slices // 2)),
        (pipelined and revisits, replace(now, lag=now.lag * 2 // 3)),
        (pipelined, replace(now, taper=2)),
        (paceable, replace(now, paced=True, lag=1)),
        (blocks < room.blocks, replace(now, blocks=room.blocks)),
        (pipelined, replace(now, taper=4)),
        (made.schedule.collective.kind.reduces, replace(now, parts=min(2 * now.parts, 64))),
        (True, replace(now, sharing=Sharing.ALL if now.sharing is Sharing.NONE else Sharing.NONE)),
        (sliced, replace(now, helpers=not now.helpers)),
        (revisits, replace(now, stages=min(4 * now.stages, visits))),
        (now.stages > 1, replace(now, stages=now.stages // 2)),
        (pipelined, replace(now, taper=1)),
        (now.taper > 0, replace(now, taper=0)),
        (now.parts > 1, replace(now, parts=now.parts // 2)),
        (True, replace(now, far_lanes=room.limits.channels)),
        (trimmable, replace(now, blocks=made.blocks * 5 // 8)),
    ]


def _keeps_vectors(changed: Parameters, before: Parameters, collective: Collective, size_bytes: int) -> bool:
    """The model does not price the slower path of chunks that vectors do not divide, so none may appear."""
    chunks, known = (int(p.thickness.sum()) * p.parts * collective.buffer_chunks for p in (changed, before))
    return known % chunks == 0 or size_bytes % (chunks * VECTOR_BYTES) == 0
