"""Jobs become tasks: operations that the runtime has, on runs of chunks, each with what it must follow."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from synth.targets.onesided.lowering.options import Abilities
from synth.targets.onesided.lowering.placement import Cell, Job, Placement
from synth.targets.onesided.program import SWITCH, Buffer, Program, Rank, Span


@dataclass(eq=False, slots=True)
class Task:
    """A `Move`; the runs of one `Send`; or, without spans, a relay that only waits and signals."""

    rank: int
    level: int  # above that of all which it follows
    sources: list[Span] = field(default_factory=list)
    targets: list[Span] = field(default_factory=list)
    port: bool = False
    after: dict[Task, bool] = field(default_factory=dict)  # True where packets alone keep that order
    overwrites: dict[Task, None] = field(default_factory=dict)  # the last users of scratch that it reuses


def ordered_tasks(placement: Placement) -> tuple[list[Task], Program]:
    """Sorted by level; and the program but for its blocks."""
    collective, parameters, abilities = placement.collective, placement.parameters, placement.abilities
    jobs = _live(placement.jobs)
    _sum_in_place(jobs)
    jobs = [part for job in jobs for part in _legal(job, abilities)]
    chunks = _number_cells(jobs)
    level, after, overwrites = _dependencies(placement, jobs)
    task_of = _joined(jobs, level, 0 if parameters.pipelined else collective.split)
    for job, task in task_of.items():
        for other, by_packets in after[job].items():
            task.after[task_of[other]] = by_packets and task.after.get(task_of[other], True)
        task.overwrites.update(dict.fromkeys(task_of[other] for other in overwrites.get(job, ())))
    alternates = parameters.packets or (abilities.double_buffers and not parameters.pipelined)
    frame = Program(
        kind=collective.kind,
        root=collective.root,
        in_place=placement.in_place,
        input_chunks=collective.input_chunks,
        output_chunks=collective.output_chunks,
        scratch_chunks=chunks[Buffer.SCRATCH],
        packet_chunks=chunks[Buffer.PACKETS],
        double_buffered=alternates and not collective.kind.rooted and any(chunks.values()),
        pipelined=parameters.pipelined,
        slots=parameters.slots * parameters.pipelined,
        ranks=tuple(Rank((), placement.groups.get(rank, ())) for rank in range(collective.ranks)),
    )
    return sorted(dict.fromkeys(task_of.values()), key=lambda task: task.level), frame


def _live(jobs: list[Job]) -> list[Job]:
    """Without the writes that nobody reads."""
    read: set[Cell] = set()
    for job in reversed(jobs):
        needed = [cell.buffer < Buffer.SCRATCH or not read.isdisjoint(cell.places) for cell in job.targets]
        if not all(needed):
            job.targets = [cell for cell, kept in zip(job.targets, needed, strict=True) if kept]
            if job.port:
                job.sources = [cell for cell, kept in zip(job.sources, needed, strict=True) if kept]
        for cell in job.sources if job.targets else ():
            read.update(cell.places)
    return [job for job in jobs if job.targets]


def _sum_in_place(jobs: list[Job]) -> None:
    """A sum in the switch is broadcast over its operands, if nothing else reads those."""
    readers = Counter(cell for job in jobs for cell in job.sources if cell.members)
    moved: dict[Cell, Cell] = {}
    for job in jobs:
        job.sources = [moved.get(cell, cell) for cell in job.sources] if moved else job.sources
        source = job.sources[0]
        if readers[source] == 1 and source.buffer is Buffer.SCRATCH:
            for number, target in enumerate(job.targets):
                if target.members and target.buffer is Buffer.SCRATCH:
                    moved.update(zip(target.members, source.members, strict=True))
                    job.targets[number] = source


def _legal(job: Job, abilities: Abilities) -> Iterator[Job]:
    """The job, or several that do its work."""
    fan, rank, first = abilities.fan, job.rank, job.sources[0]
    remote = [cell for cell in job.targets if cell.rank not in (rank, SWITCH)]
    if job.port or (abilities.any_move and len(remote) <= fan) or (first.members and not abilities.any_move):
        yield job
        return
    remote.sort(key=lambda cell: (cell.rank < rank, cell.rank))
    others, source = [cell for cell in job.targets if cell.rank in (rank, SWITCH)], first
    if len(job.sources) > 1 or first.rank != rank:
        # The other targets are copied from this one: scratch, if there is any, which nothing overwrites.
        plain = [cell for cell in others if cell.rank == rank and cell.buffer is not Buffer.PACKETS]
        source = (
            max(plain, key=lambda cell: cell.buffer) if plain else Cell(rank, Buffer.SCRATCH, key=(job.step,))
        )
        packed = [cell for cell in others if cell.buffer is Buffer.PACKETS][:1]
        last = job.sources[-1]
        fused = fan * (abilities.fuses or last.rank != rank or first.buffer is Buffer.PACKETS)
        yield Job(rank, job.step, job.sources, [source, *packed, *remote[:fused]])
        remote = remote[fused:]
        others = [cell for cell in others if cell is not source and cell not in packed]
    others.sort(key=lambda cell: cell.buffer < Buffer.SCRATCH)  # the output last: it may be the source
    for start in range(0, len(remote), fan):
        yield Job(rank, job.step, [source], remote[start : start + fan])
    for cell in others:
        yield Job(rank, job.step, [source], [cell])


def _number_cells(jobs: list[Job]) -> dict[Buffer, int]:
    """Cells on the switch come first, and every member has them all. Returns the chunks of each buffer."""
    cells: dict[tuple[int, Buffer], list[Cell]] = defaultdict(list)
    for place in dict.fromkeys(place for job in jobs for cell in job.targets for place in cell.places):
        if place.buffer >= Buffer.SCRATCH:
            cells[place.rank, place.buffer].append(place)
    chunks = {Buffer.SCRATCH: 0, Buffer.PACKETS: 0}
    for (_, buffer), own in cells.items():
        for index, cell in enumerate(sorted(own, key=lambda cell: cell.key)):
            cell.index = index
        chunks[buffer] = max(chunks[buffer], len(own))
    return chunks


def _dependencies(
    placement: Placement, jobs: list[Job]
) -> tuple[dict[Job, int], dict[Job, dict[Job, bool]], dict[Job, list[Job]]]:
    level: dict[Job, int] = {}
    after: dict[Job, dict[Job, bool]] = {}
    first: dict[Cell, Job] = {}
    writer: dict[object, Job] = {}
    readers: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        before = after[job] = {}
        for place in (place for cell in job.sources for place in cell.places):
            if other := writer.get(address := placement.address(place)):
                before[other] = place.buffer is Buffer.PACKETS and before.get(other, True)
            readers[address].append(job)
        for place in (place for cell in job.targets for place in cell.places):
            if place.buffer is Buffer.SCRATCH:
                first.setdefault(place, job)
            address = placement.address(place)
            for other in readers.pop(address, None) or filter(None, [writer.get(address)]):
                before[other] = False
            writer[address] = job
        before.pop(job, None)
        level[job] = 1 + max((level[other] for other in before), default=-1)
    overwrites: dict[Job, list[Job]] = defaultdict(list)
    for cell, job in first.items() if placement.parameters.slots else ():
        overwrites[job] += readers.get(cell) or [writer[cell]]
    return level, after, overwrites


def _span(cell: Cell) -> Span:
    return Span(cell.rank, cell.buffer, cell.places[0].index, 1)


def _joined(jobs: list[Job], level: dict[Job, int], share: int) -> dict[Job, Task]:
    """Jobs that do the same to neighbouring chunks are one task. With a `share` of 0, spans stay single."""
    task_of: dict[Job, Task] = {}
    rows: list[tuple[Any, ...]] = []
    for job in jobs:
        spans = [*map(_span, job.sources)], [*map(_span, job.targets)]
        if not job.port:
            start = spans[0][0].start
            shape = [(span.rank, span.buffer, span.start - start) for span in spans[0] + spans[1]]
            rows.append(((job.rank, level[job], len(spans[0]), shape), start, len(rows), job, spans))
            continue
        task = task_of[job] = Task(job.rank, level[job], port=True)
        for source, target in sorted(zip(*spans, strict=True)):
            last = task.sources[-1:] + task.targets[-1:]
            if last and share and _continues(last, [source, target], share):
                task.sources[-1], task.targets[-1] = _longer(last)
            else:
                task.sources.append(source)
                task.targets.append(target)
    previous, task = None, Task(0, 0)
    for key, _, _, job, (sources, targets) in sorted(rows):
        if share and key == previous and _continues(task.sources + task.targets, sources + targets, share):
            task.sources, task.targets = _longer(task.sources), _longer(task.targets)
        else:
            task = Task(job.rank, level[job], sources, targets)
        previous, task_of[job] = key, task
    return task_of


def _continues(spans: list[Span], following: list[Span], share: int) -> bool:
    return all(
        span.start + span.size == then.start and (then.buffer >= Buffer.SCRATCH or then.start % share)
        for span, then in zip(spans, following, strict=True)
    )


def _longer(spans: list[Span]) -> list[Span]:
    return [Span(rank, buffer, start, size + 1) for rank, buffer, start, size in spans]
