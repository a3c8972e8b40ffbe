"""A job from the traces of some of its ranks."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from synth.arrays import Bools, Ints
from synth.errors import InputError
from synth.importers.traces.calls import RECEIVE, SEND, Signature, Trace
from synth.jobs.layout import Layout
from synth.jobs.model import SENDRECV, Call, Job
from synth.kinds import Kind
from synth.topology.schema import MAX_GPUS
from synth.units import counted

_Members = tuple[int, ...]


@dataclass(eq=False)
class _Seen:
    """Like calls on groups of one pattern. Keys are a group and the trace that saw it."""

    counts: Counter[tuple[_Members, Trace, bool]] = field(default_factory=Counter)  # and whether it receives
    times_us: dict[tuple[_Members, Trace], list[float]] = field(default_factory=lambda: defaultdict(list))
    total_bytes: int = 0


def observed(
    name: str, traces: Sequence[Trace], layout: Layout | None, free_ranks: int | None, steps: int | None
) -> Job:
    """`free_ranks` is how many the cluster has left, if that is known. `steps` overrides the traces' own."""
    notes = [note for trace in traces for note in trace.notes][:1]
    ranks = _world_size(name, traces, layout, free_ranks, notes)
    sizes = {call.group_size for trace in traces for call in trace.counts}
    seen: dict[tuple[str, int, str, _Members], _Seen] = defaultdict(_Seen)
    inferred = cache(lambda size, rank: _inferred_group(size, rank, sizes, ranks, layout, notes))
    for trace in traces:
        for call, count in trace.counts.items():
            if call.group_size == 1 or ranks == 1 or not call.size_bytes or not count:
                continue
            members = call.members or inferred(call.group_size, trace.rank or 0)
            collective, members, size_bytes = _completed(call, members, trace.rank or 0)
            like = round(math.log2(size_bytes)) if collective == Kind.ALLTOALLV else size_bytes
            own = seen[collective, like, call.dtype, tuple(np.subtract(members, min(members)).tolist())]
            own.counts[members, trace, call.collective == RECEIVE] += count
            own.times_us[members, trace] += trace.times_us.get(call, ())
            own.total_bytes += count * size_bytes
    traced = np.isin(np.arange(ranks), [trace.rank or 0 for trace in traces])
    if not steps and not all(trace.steps for trace in traces):
        notes.append("Nothing marks the steps, so all the calls count as one step. --steps says otherwise.")
    siblings = cache(lambda groups: _with_siblings(groups, traced, notes))
    calls = [
        _call(collective, dtype, own, siblings(tuple(sorted({key[0] for key in own.counts}))), layout, steps)
        for (collective, _, dtype, _), own in seen.items()
    ]
    if any(call.collective == Kind.ALLTOALLV for call in calls):
        notes.append("An uneven all-to-all is priced as an even one of its mean size.")
    overlaps = [trace.overlap for trace in traces if trace.overlap is not None]
    overlap = statistics.fmean(overlaps) if overlaps else None
    assumptions = tuple(f"{name}: {note}" for note in dict.fromkeys(notes))
    return Job(name, ranks, tuple(calls), layout, overlap=overlap, assumptions=assumptions)


def _world_size(
    name: str, traces: Sequence[Trace], layout: Layout | None, free_ranks: int | None, notes: list[str]
) -> int:
    calls = [call for trace in traces for call in trace.counts]
    named = [max(call.members) + 1 for call in calls if call.members] + [(t.rank or 0) + 1 for t in traces]
    least = max(*named, *(call.group_size for call in calls))
    ranks = max(trace.world_size or 0 for trace in traces)
    if max(least, ranks) > MAX_GPUS or any(min(call.members or [0]) < 0 for call in calls):
        raise InputError(f"{name} has ranks outside 0 to the limit of {MAX_GPUS:,}. Check the file.")
    if layout and (least > layout.ranks or ranks not in (0, layout.ranks)):
        raise InputError(
            f"{name} has {counted(max(least, ranks), 'rank')}, and the layout {layout.ranks}. Change a size."
        )
    if ranks or layout:
        return layout.ranks if layout else max(ranks, least)
    fills = (
        free_ranks and free_ranks >= least and not any(free_ranks % (call.group_size or 1) for call in calls)
    )
    ranks = free_ranks if free_ranks and fills else least
    notes.append(f"It does not say how many ranks the job has. {ranks} are assumed.")
    return ranks


def _inferred_group(
    size: int, rank: int, sizes: set[int], ranks: int, layout: Layout | None, notes: list[str]
) -> _Members:
    """The group of a rank, where a trace tells only its size, or with 0 not even that."""
    if size in (0, ranks):
        if not size:
            notes.append("It names no groups, so calls are taken to span all ranks.")
        return tuple(range(ranks))
    if layout and (axis := next((name for name in layout.names() if layout.size(name) == size), None)):
        notes.append(f"It names no members, so groups of {size} are taken to be those of {axis}.")
        groups = layout.groups(axis)
        return tuple(groups[(groups == rank).any(axis=1)][0].tolist())
    other = ranks // size
    stride = other if other * size == ranks and other in sizes and other < size else 1
    how = "ranks in a row" if stride == 1 else f"ranks that are {stride} apart"
    notes.append(
        f"It names no members, so groups of {size} are taken to be {how}. --tp and the like say otherwise."
    )
    first = rank % stride if stride > 1 else min(rank - rank % size, ranks - size)
    return tuple(range(first, first + size * stride, stride))


def _completed(call: Signature, members: _Members, rank: int) -> tuple[str, _Members, int]:
    """The collective, its group and its size. A message whose other end is not told goes to a neighbour."""
    if call.collective in (SEND, RECEIVE):
        place = min(members.index(rank) // 2 * 2 if rank in members else 0, len(members) - 2)
        return SENDRECV, members[place : place + 2], call.size_bytes
    is_share = not call.group_size and call.collective in (Kind.ALLGATHER, Kind.GATHER)
    return call.collective, members, call.size_bytes * (len(members) if is_share else 1)


def _with_siblings(groups: Iterable[_Members], traced: Bools, notes: list[str]) -> Ints:
    """These groups, and then their copies among the ranks that have no trace, if copies tile the job so."""
    seen = np.array(list(groups))
    pattern, free, copies = seen[0] - seen[0].min(), np.ones(len(traced), bool), []
    for first in range(len(traced) - pattern.max()):
        if free[first] and free[first + pattern].all():
            free[first + pattern] = False
            copies.append(first + pattern)
    tiles = np.array(copies)
    if not np.isin(seen.min(axis=1), tiles.min(axis=1)).any():
        return seen
    if len(unseen := tiles[~traced[tiles].any(axis=1) & ~np.isin(tiles.min(axis=1), seen.min(axis=1))]):
        notes.append("Ranks without a trace are taken to make the same calls, in groups of the same pattern.")
    return np.vstack([seen, unseen])


def _call(
    collective: str, dtype: str, seen: _Seen, groups: Ints, layout: Layout | None, steps: int | None
) -> Call:
    """A kernel's time includes its wait for other ranks, so the rank that came last tells a group's time."""
    count = max(count / (steps or trace.steps or 1) for (_, trace, _), count in seen.counts.items())
    row = {members: number for number, members in enumerate(sorted({key[0] for key in seen.counts}))}
    times_us = np.full((2, len(groups)), np.nan)
    for (members, _), own in seen.times_us.items():
        if own:
            times_us[:, row[members]] = np.fmin(times_us[:, row[members]], (statistics.median(own), min(own)))
    measured, quickest = (None, None) if np.isnan(times_us).all() else times_us
    axis = layout.name_of(groups) if layout else None
    size_bytes = seen.total_bytes // seen.counts.total()
    return Call(
        collective, groups, size_bytes, count if count % 1 else int(count), dtype, axis, measured, quickest
    )
