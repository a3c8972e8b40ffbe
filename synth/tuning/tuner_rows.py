"""The tuner's rows, for each shape of communicator. The plugin learns only its ranks and nodes.

So a row must lose on no group of that shape. Unless the caller names groups, they are all ranks and those of
usual layouts: GPUs side by side in a node, and every t-th GPU of all nodes, of 2, 4 or 8, or of a half, a
quarter or an eighth of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from synth.arrays import Ints
from synth.costmodel.channels import with_borrowed_nics
from synth.costmodel.features import domain_of_rank
from synth.costmodel.stock import stock
from synth.errors import TopologyError
from synth.importers import loading
from synth.table import MAX_BYTES, MIN_BYTES, UNBOUNDED, Request, Row, Table, TunerRow
from synth.topology.model import Cluster
from synth.tuning.crossovers import STOCK_RUNS, Candidate, choose, size_grid, stretches
from synth.tuning.stock import ROW_GAIN

_SPLITS = (2, 4, 8)  # nodes in a small group, and groups of nodes in a job
_MOST_UNLIKE = 12  # groups of one shape that are priced; with more, that shape is left to NCCL


def tuner_rows(
    cluster: Cluster, tables: Sequence[Table], groups: Iterable[Sequence[int] | Ints]
) -> list[TunerRow]:
    """Only where NCCL's own choice is beaten. `tables` serve all ranks, and `groups` lists the others.

    A row must gain on the slowest group of its shape, and lose on none.
    """
    domain = domain_of_rank(cluster)
    rows = [
        _row(table.request, row, int(domain.max()) + 1, cluster.ranks)
        for table in tables
        for row in table.rows
        if row.stock_algorithm and any(own_us != stock_us for _, own_us, stock_us in row.samples)
    ]
    if cluster.gpu.vendor != "nvidia":  # RCCL is taken to choose the quickest
        return rows
    unlike: dict[tuple[int, int], dict[bytes, Ints]] = {}
    for group in map(np.asarray, groups):
        if 1 < len(group) < cluster.ranks:
            shape = len(np.unique(domain[group])), len(group)
            unlike.setdefault(shape, {}).setdefault(_surroundings(cluster, group), group)
    for shape, some in sorted(unlike.items()):
        if clusters := _clusters(cluster, list(some.values())):
            rows += [
                _row(table.request, row, *shape) for table in tables for row in _winners(clusters, table)
            ]
    return rows


def common_groups(cluster: Cluster) -> Iterator[Ints]:
    """Those of usual layouts: neighbours within a node, and every t-th rank of all nodes or of some.

    The first are tensor parallel. The others are what that leaves to data parallelism, on nodes that are
    side by side or evenly spaced, as pipeline stages and groups of experts or replicas divide them.
    """
    counts = np.bincount(cluster.node_of_rank)
    per_node, nodes = int(counts[0]), len(counts)
    if np.ptp(counts):
        return
    ranks = np.arange(cluster.ranks).reshape(nodes, per_node)
    spans = {1, nodes, *(span for split in _SPLITS if nodes % split == 0 for span in (split, nodes // split))}
    for stride in (stride for stride in range(1, per_node + 1) if per_node % stride == 0):
        yield from ranks.reshape(-1, stride)
        for span in sorted(spans):
            for sets in (ranks.reshape(-1, span, per_node), ranks.reshape(span, -1, per_node).swapaxes(0, 1)):
                yield from sets.reshape(len(sets), -1, stride).swapaxes(1, 2).reshape(len(sets) * stride, -1)


def _surroundings(cluster: Cluster, group: Ints) -> bytes:
    """Equal for groups that lie alike in the hierarchy, with as much capacity around them."""
    parts = [] if cluster.has_nvswitch else [cluster.gpu_of_rank[group] % cluster.node.gpus]
    for level in cluster.levels:
        inside = level.group[group]
        parts += [np.diff(inside) != 0, np.sort(level.capacity_gbs[inside].round(6))]
    return np.concatenate(parts).tobytes()


def _clusters(cluster: Cluster, groups: Sequence[Ints]) -> list[Cluster]:
    if len(groups) > _MOST_UNLIKE:
        return []
    try:
        return [loading.cluster(cluster, ranks=with_borrowed_nics(cluster, g).tolist()) for g in groups]
    except TopologyError:  # NCCL would take links that the cluster does not describe
        return []


def _winners(clusters: Sequence[Cluster], table: Table) -> Iterator[Row]:
    sizes = size_grid(table.request)
    options = {
        each: stock(each, table.request.collective, queue_pairs=table.queue_pairs) for each in clusters
    }
    ranked = {each: option for each, option in options.items() if option and len(option.pairs) > 1}
    if len(ranked) < len(clusters):
        return
    baseline_us = np.array([option.curve(each).time_us(sizes) for each, option in ranked.items()])
    pairs = [
        pair for pair in ranked[clusters[0]].pairs if all(pair in each.pairs for each in ranked.values())
    ]
    candidates = []
    for pair in pairs:
        time_us = np.array([option.only(pair).curve(each).time_us(sizes) for each, option in ranked.items()])
        harmless = (time_us <= baseline_us).all(axis=0)
        candidates.append(Candidate(Row(), np.where(harmless, time_us.max(axis=0), np.inf)))
    chosen = choose(candidates, baseline_us.max(axis=0), ROW_GAIN)
    for spans, low, high in stretches(sizes, chosen):
        if chosen[spans.start] != STOCK_RUNS:
            algorithm, protocol = pairs[chosen[spans.start]]
            yield Row(min_bytes=low, max_bytes=high, stock_algorithm=algorithm, protocol=protocol.value)


def _row(request: Request, row: Row, nodes: int, ranks: int) -> TunerRow:
    """What wins at an end of the tuned range goes on beyond it."""
    low = 0 if row.min_bytes == MIN_BYTES else row.min_bytes
    high = UNBOUNDED if row.max_bytes == MAX_BYTES else row.max_bytes
    return TunerRow(request.collective, low, high, str(row.stock_algorithm), str(row.protocol), nodes, ranks)
