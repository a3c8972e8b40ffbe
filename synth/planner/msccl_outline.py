"""A schedule boiled down to a few numbers per step: enough to guess at a lowering without making it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Floats, Ints, group_rows
from synth.collective import EVERY, Collective
from synth.costmodel.rates import by_kind
from synth.costmodel.traffic import route
from synth.schedule import Moves, Schedule
from synth.topology.model import Cluster


@dataclass(frozen=True, eq=False)
class Outline:
    """One row for the transfers of a step over one kind of link. Like rows are listed once.

    Counts are those of the busiest rank, and of its average transfer.
    """

    repeats: Floats
    kind: Floats
    peers: Floats
    chunks: Floats
    runs: Floats  # stretches that are contiguous at both ends
    sliced_runs: Floats  # the same once chunks are sliced
    operands: Floats  # the most that arrive for one sum; 0 for copies
    forwarded: Floats  # the share of its chunks that the sender did not start with
    visits: Floats  # in how many steps the connection is used
    connection_chunks: Floats  # what it carries in all of them
    critical: Floats  # 1 for the farthest row of its step, which stands for the step in a chain
    latency_us: Floats
    wire_us: Floats  # of the busiest link, per byte of a chunk
    port_us: Floats  # of the busiest port, if each transfer is one message
    total_wire_us: Floats  # as `wire_us`, over all steps on this kind of link


def outline(cluster: Cluster, schedule: Schedule) -> Outline:
    """Works on the compact form, if the cluster has the schedule's symmetry."""
    symmetric = np.array_equal(schedule.symmetry.grid, cluster.symmetry.grid)
    moves = schedule.by_sender if symmetric else schedule.expanded.moves
    first, transfer = moves.transfers()
    src, dst, chunks = moves.src[first], moves.dst[first], np.bincount(transfer)
    lead, pair = group_rows(src, dst)
    carried = np.bincount(pair, chunks)
    routes = route(cluster, src[lead], dst[lead], carried, symmetric=symmetric)
    kind = routes.paths.kind[pair]
    top, row = group_rows(moves.step[first], kind)

    def mean(column: Floats | Ints) -> Floats:
        return np.bincount(row, column) / np.bincount(row)

    def busiest(group: Ints, weight: Floats | Ints, onto: csr_array, cost: Floats) -> Floats:
        load: Floats = (csr_array((weight * 1.0, (group, pair))) @ onto * cost).max(axis=1).toarray().ravel()
        return load

    wire_us, critical = routes.us_per_byte(cluster), np.diff(moves.step[first[top]], append=-1) != 0
    columns = (
        kind[top],
        _most(row, src),
        mean(chunks),
        *(
            mean(np.bincount(transfer, _breaks(schedule.collective, moves, transfer, cut)))
            for cut in (False, True)
        ),
        _operands(schedule, moves.step[first[top]]) * (np.bincount(row, moves.reduces[first]) > 0),
        mean(np.bincount(transfer, _forwards(schedule.collective, moves)) / chunks),
        mean(np.bincount(pair)[pair]),
        mean(carried[pair]),
        critical,
        mean(routes.paths.latency_us[pair]),
        busiest(row, chunks, routes.load, wire_us),
        busiest(
            row,
            np.ones(len(row)),
            routes.messages,
            by_kind(cluster, "message_us")[cluster.links.kind[routes.links]],
        ),
        busiest(kind, chunks, routes.load, wire_us)[kind[top]],
    )
    table, repeats = np.unique(np.column_stack(columns), axis=0, return_counts=True)
    return Outline(repeats * 1.0, *table.T)


def _most(group: Ints, *columns: Ints) -> Ints:
    """Of each group, how often its commonest row occurs."""
    first, same = group_rows(group, *columns)
    most = np.zeros(int(group.max()) + 1, np.int64)
    np.maximum.at(most, group[first], np.bincount(same))
    return most


def _operands(schedule: Schedule, step: Ints) -> Ints:
    moves = schedule.by_chunk
    steps, place = np.unique(moves.step, return_inverse=True)
    return _most(place, moves.dst, moves.chunk)[np.searchsorted(steps, step)]


def _forwards(collective: Collective, moves: Moves) -> Floats:
    origin = collective.origin(moves.chunk)
    return np.where(origin == EVERY, moves.step > moves.step[0], origin != moves.src) * 1.0


def _breaks(collective: Collective, moves: Moves, transfer: Ints, sliced: bool) -> Floats:
    """Whether each move starts a run. A relay keeps chunks in scratch, where they can lie as needed."""
    origin, destination = collective.origin(moves.chunk), collective.destination(moves.chunk)
    everywhere = (origin == EVERY) | (destination == EVERY)
    breaks = np.diff(transfer, prepend=-1) != 0
    for fixed, index in (
        (everywhere, moves.chunk),
        (origin == moves.src, collective.input_index(moves.chunk)),
        (destination == moves.dst, collective.output_index(moves.chunk)),
    ):
        apart = np.diff(index, prepend=-1) != 1
        apart |= (index % collective.split == 0) & (sliced and collective.kind.shared_out)
        breaks |= fixed & apart | (fixed != np.roll(fixed, 1))
    return breaks * 1.0
