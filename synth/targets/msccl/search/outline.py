"""A schedule boiled down to a few numbers per step: enough to guess at a lowering without making it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Bools, Floats, Ints, group_rows, runs
from synth.collective import EVERY, Collective
from synth.costmodel.rates import message_us
from synth.costmodel.traffic import route
from synth.schedule import Moves, Schedule
from synth.topology.model import Cluster


@dataclass(frozen=True, eq=False)
class Outline:
    """Tables of [step, kind of link, 1]. Like steps are listed once, and the last axis is for candidates.

    Counts are those of the busiest rank, and of its average transfer. Where a step has no transfer
    of a kind, it has no peers.
    """

    repeats: Floats  # [step, 1, 1]
    kind: Ints  # [kind, 1]
    laps: Floats  # [kind, 1]: the most hops of this kind in one chain
    total_wire_us: Floats  # [kind, 1]: as `wire_us`, over all steps
    peers: Floats
    operands: Floats  # the most that arrive for one sum; 0 for copies
    latency_us: Floats
    wire_us: Floats  # of the busiest link, per byte of a chunk
    port_us: Floats  # of the busiest port, if each transfer is one message
    chunks: Floats
    runs: Floats  # stretches that are contiguous at both ends
    sliced_runs: Floats  # the same once chunks are sliced
    visits: Floats  # in how many steps the connection is used
    connection_chunks: Floats  # what it carries in all of them


def outline(cluster: Cluster, schedule: Schedule) -> Outline:
    """Works on the compact form, if the cluster has the schedule's symmetry."""
    symmetric = np.array_equal(schedule.symmetry.grid, cluster.symmetry.grid)
    moves = schedule.by_sender if symmetric else schedule.expanded.moves
    first, transfer = moves.transfers()
    src, dst, chunks = moves.src[first], moves.dst[first], np.bincount(transfer)
    lead, pair = group_rows(src, dst)
    carried = np.bincount(pair, chunks).astype(float)
    routes = route(cluster, src[lead], dst[lead], carried, symmetric=symmetric)
    steps, step = np.unique(moves.step[first], return_inverse=True)
    kinds, kind = np.unique(routes.paths.kind[pair], return_inverse=True)
    cell, cells = step * len(kinds) + kind, len(steps) * len(kinds)

    def mean(column: Floats | Ints) -> Floats:
        return np.bincount(cell, column, cells) / np.maximum(np.bincount(cell, minlength=cells), 1)

    def busiest(group: Ints, groups: int, weight: Ints, onto: csr_array, cost: Floats) -> Floats:
        load = csr_array((weight * 1.0, (group, pair)), (groups, len(lead))) @ onto * cost
        return np.ravel(load.max(axis=1).toarray())

    wire_us, port_us = routes.us_per_byte(cluster), message_us(cluster, 1)[cluster.links.kind[routes.links]]
    chain = schedule.by_chunk
    hop = np.searchsorted(kinds, link_kinds(cluster, chain.src, chain.dst))
    summed = (np.searchsorted(steps, chain.step) * len(kinds) + hop, chain.dst, chain.chunk)
    breaks = (_breaks(schedule.collective, moves, transfer, sliced) for sliced in (False, True))
    stretches = (np.bincount(transfer, each) for each in breaks)
    counts = (chunks, *stretches, np.bincount(pair)[pair], carried[pair])
    columns = (
        _commonest(cells, cell, src),
        _commonest(cells, *(column[chain.reduces] for column in summed)),
        mean(routes.paths.latency_us[pair]),
        busiest(cell, cells, chunks, routes.load, wire_us),
        busiest(cell, cells, np.ones_like(cell), routes.messages, port_us),
        *(np.maximum(mean(count), 1) for count in counts),
    )
    table, repeats = np.unique(np.column_stack(columns).reshape(len(steps), -1), axis=0, return_counts=True)
    return Outline(
        repeats.reshape(-1, 1, 1).astype(np.float32),
        kinds[:, None],
        _laps(chain, hop[:, None] == np.arange(len(kinds)))[:, None],
        busiest(kind, len(kinds), chunks, routes.load, wire_us)[:, None].astype(np.float32),
        *np.moveaxis(table.reshape(len(table), len(kinds), -1, 1).astype(np.float32), 2, 0),
    )


def link_kinds(cluster: Cluster, src: Ints, dst: Ints) -> Ints:
    """The farthest `LinkKind` between each pair of ranks."""
    first, pair = group_rows(src, dst)
    return cluster.paths(src[first], dst[first]).kind[pair]


def _commonest(groups: int, group: Ints, *columns: Ints) -> Ints:
    """Of each group, how often its commonest row occurs."""
    first, same = group_rows(group, *columns)
    most = np.zeros(groups, np.int64)
    np.maximum.at(most, group[first], np.bincount(same))
    return most


def _laps(moves: Moves, counted: Bools) -> Floats:
    """For each column of `counted`, the most of those moves in one chain."""
    _, slot = group_rows(np.tile(moves.chunk, 2), np.concatenate([moves.src, moves.dst]))
    source, target = np.split(slot, 2)
    depth = np.zeros((counted.shape[1], int(slot.max()) + 1), np.float32)
    for rows in runs(moves.step):
        for kind, reached in enumerate(depth):
            np.maximum.at(reached, target[rows], reached[source[rows]] + counted[rows, kind])
    laps: Floats = depth.max(axis=1)
    return laps


def _breaks(collective: Collective, moves: Moves, transfer: Ints, sliced: bool) -> Bools:
    """Whether each move starts a run. A relay keeps chunks in scratch, where they can lie as needed."""
    origin, destination = collective.origin(moves.chunk), collective.destination(moves.chunk)
    breaks: Bools = np.diff(transfer, prepend=-1) != 0
    for fixed, index in (
        ((origin == EVERY) | (destination == EVERY), moves.chunk),
        (origin == moves.src, collective.input_index(moves.chunk)),
        (destination == moves.dst, collective.output_index(moves.chunk)),
    ):
        apart = np.diff(index, prepend=-1) != 1
        apart |= (index % collective.split == 0) & (sliced and collective.kind.shared_out)
        breaks |= fixed & apart | (fixed != np.roll(fixed, 1))
    return breaks
