"""Tuning the stock library itself: its queue pairs, and the algorithm and protocol at each size."""

from __future__ import annotations

import numpy as np

from synth.arrays import Floats, Ints
from synth.costmodel.curve import KNOT_BYTES
from synth.costmodel.stock import Stock, stock, stock_curve
from synth.kinds import TUNED_KINDS, Kind
from synth.table import MAX_BYTES, MIN_BYTES, Request, Row
from synth.targets.registry import runtime_for
from synth.topology.model import Cluster
from synth.tuning.crossovers import STOCK_RUNS, Candidate, choose, rows_of, size_grid
from synth.tuning.measured import Correction, factors

QUEUE_PAIRS = (1, 2, 4, 8, 16)

_QUEUE_PAIR_GAIN = 0.02  # what doubling them must save, over all sizes: the term is uncalibrated
ROW_GAIN = 0.02


def best_queue_pairs(cluster: Cluster) -> int:
    """One number for the whole process, so it depends on the cluster alone.

    The stock library stands for all traffic here. It runs wherever no plan does, and plans cross the
    same network.
    """
    sizes = 1 << np.arange(MIN_BYTES.bit_length() - 1, MAX_BYTES.bit_length())
    best, best_cost = 1, np.inf
    for queue_pairs in QUEUE_PAIRS if cluster.nodes > 1 else ():
        times_us = np.array([stock_us(cluster, kind, sizes, queue_pairs) for kind in TUNED_KINDS])
        runs = np.isfinite(times_us)
        if not runs.any() or (cost := np.log(times_us[runs]).mean()) > best_cost - _QUEUE_PAIR_GAIN:
            break
        best, best_cost = queue_pairs, cost
    return best


def stock_us(cluster: Cluster, kind: Kind, sizes: Ints, queue_pairs: int, launch: str = "stream") -> Floats:
    """The time of NCCL's own choice; infinite if it cannot run on this cluster."""
    curve = stock_curve(cluster, kind, queue_pairs=queue_pairs, launch=launch)
    return curve.time_us(sizes) if curve else np.full(sizes.shape, np.inf)


def stock_rows(
    cluster: Cluster, request: Request, queue_pairs: int, correction: Correction
) -> tuple[Row, ...]:
    """Another algorithm or protocol where one clearly wins, and elsewhere NCCL's own choice by name."""
    kind, sizes = request.collective, size_grid(request)
    predicted_us = stock_us(cluster, kind, sizes, queue_pairs, request.launch)
    baseline_us = predicted_us * factors(correction.stock, sizes)
    options = stock(cluster, kind, queue_pairs=queue_pairs)
    if options is None or kind not in runtime_for(request.target).kinds:
        return rows_of(request, [], np.full(len(sizes), STOCK_RUNS), baseline_us)
    own = _own_choices(cluster, options, sizes[:, 0])
    rows = [Row(stock_algorithm=name, protocol=protocol.value) for name, protocol in options.pairs]
    others = []
    for index, pair in enumerate(options.pairs):
        time_us = options.only(pair).curve(cluster, request.launch).time_us(sizes)
        time_us *= factors(correction.tuned or correction.stock, sizes)
        others.append(Candidate(rows[index], np.where((own == index)[:, None], np.inf, time_us)))
    chosen = choose(others, baseline_us, ROW_GAIN)
    candidates = others + [Candidate(row, baseline_us) for row in rows]
    return rows_of(request, candidates, np.where(chosen == STOCK_RUNS, len(rows) + own, chosen), baseline_us)


def _own_choices(cluster: Cluster, options: Stock, sizes: Ints) -> Ints:
    """Positions in `options.pairs`. The model's choice changes only at its knots."""
    _, first, knot = np.unique(
        np.searchsorted(KNOT_BYTES, sizes, "right"), return_index=True, return_inverse=True
    )
    return np.array([options.pairs.index(options.choice(cluster, size)) for size in sizes[first]])[knot]
