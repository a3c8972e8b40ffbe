"""From the times of some candidates at all sizes to the rows of a table.

Everything is priced at 16 sizes in each octave. The rows are the cheapest path through them, where a further
row must save 4% over an octave.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from synth.arrays import Floats, Ints, runs
from synth.table import Request, Row, Sample
from synth.units import ELEMENT_BYTES

MARGIN = 0.9
"""A candidate runs only where it takes less than this share of the stock library's time."""

SPANS_PER_OCTAVE = 16
STOCK_RUNS = -1

_FINENESS_COST = 0.003  # of halving the chunks: more calls then fall back because their count does not divide
_UNSERVED_COST = 100.0  # of a size that nothing runs, in place of the logarithm of a time
_SAMPLE_ERROR = 0.005


@dataclass(frozen=True, eq=False)
class Candidate:
    """Something that could run in place of the stock library's own choice."""

    row: Row  # all but what depends on its range
    time_us: Floats  # at each size of the grid; infinite where it may not run
    scratch_share: float = 0.0


def size_grid(request: Request) -> Ints:
    """[span, end]: the first and last size of short spans that cover the request's range."""
    octaves = np.arange(request.min_bytes.bit_length() - 1, (request.max_bytes - 1).bit_length())
    steps = SPANS_PER_OCTAVE + np.arange(SPANS_PER_OCTAVE)
    firsts = np.unique((steps << octaves[:, None]) // SPANS_PER_OCTAVE)
    return np.stack([firsts, np.append(firsts[1:] - 1, request.max_bytes)], axis=1)


def choose(candidates: Sequence[Candidate], baseline_us: Floats, row_gain: float) -> Ints:
    """The candidate that runs in each span, or `STOCK_RUNS`.

    It is the cheapest path through the spans, where a span costs the logarithm of its time. A further row
    must save the share `row_gain` over an octave, so that near ties do not cut the table into slivers.
    """
    costs = [np.minimum(np.log(baseline_us).mean(axis=1), _UNSERVED_COST)]
    for candidate in candidates:
        wins = (candidate.time_us < MARGIN * baseline_us).all(axis=1)
        fineness = _FINENESS_COST * candidate.row.multiple_of_elements.bit_length()
        costs.append(np.where(wins, np.log(candidate.time_us).mean(axis=1) + fineness, np.inf))
    # Whole numbers add up alike on every machine.
    cost, switch = np.round(1e4 * np.array(costs)).T, round(1e4 * row_gain * SPANS_PER_OCTAVE)
    total, came_from = cost[0], []
    for span_cost in cost[1:]:
        stays = total <= total.min() + switch
        came_from.append(np.where(stays, np.arange(len(total)), total.argmin()))
        total = np.minimum(total, total.min() + switch) + span_cost
    path = [int(total.argmin())]
    for before in reversed(came_from):
        path.append(int(before[path[-1]]))
    return np.array([state - 1 for state in reversed(path)])


def rows_of(
    request: Request, candidates: Sequence[Candidate], chosen: Ints, baseline_us: Floats
) -> tuple[Row, ...]:
    """One row for each stretch of spans that run the same candidate."""
    sizes, chosen = size_grid(request), chosen.copy()
    for spans, low, high in stretches(sizes, chosen):
        if chosen[spans.start] != STOCK_RUNS:
            unit = candidates[chosen[spans.start]].row.multiple_of_elements * ELEMENT_BYTES[request.dtype]
            if unit > ELEMENT_BYTES[request.dtype] and high - high % unit < low:  # no call would select it
                chosen[spans] = STOCK_RUNS
    stock = Candidate(Row(), baseline_us)
    rows = []
    for spans, low, high in stretches(sizes, chosen):
        candidate = [*candidates, stock][chosen[spans.start]]
        samples = _samples(sizes[spans], candidate.time_us[spans], baseline_us[spans])
        scratch_bytes = candidate.row.scratch_bytes + int(np.ceil(candidate.scratch_share * high))
        rows.append(
            replace(
                candidate.row, min_bytes=low, max_bytes=high, scratch_bytes=scratch_bytes, samples=samples
            )
        )
    return tuple(rows)


def stretches(sizes: Ints, chosen: Ints) -> Iterator[tuple[slice, int, int]]:
    """The neighbouring spans that run the same candidate, with their first and last size."""
    for spans in list(runs(chosen)):
        yield spans, int(sizes[spans][0, 0]), int(sizes[spans][-1, 1])


def _samples(*columns: Ints | Floats) -> tuple[Sample, ...]:
    """Both ends, the powers of two, and any other size that a straight line between those would miss."""
    sizes, *times = (np.append(column[:, 0], column[-1, 1]) for column in columns)
    kept = (sizes & (sizes - 1) == 0) | np.isin(sizes, sizes[[0, -1]])
    for time_us in (time_us for time_us in times if np.isfinite(time_us).all()):
        while (
            error := abs(np.interp(sizes, sizes[kept], time_us[kept]) / time_us - 1)
        ).max() > _SAMPLE_ERROR:
            kept[error.round(6).argmax()] = True
    return tuple((int(sizes[i]), _stored(times[0][i]), _stored(times[1][i])) for i in np.flatnonzero(kept))


def _stored(time_us: float) -> float | None:
    return float(f"{time_us:.6g}") if np.isfinite(time_us) else None
