"""A mesh, axis by axis. Each piece begins with another axis, so that all axes' end links are equally busy."""

from __future__ import annotations

import numpy as np

from synth.arrays import Floats, Ints
from synth.collective import Collective
from synth.kinds import Kind
from synth.schedule.phased import NO_MEMBER, ROOT
from synth.schedule.ranged import RangedSchedule, Spreads
from synth.solve.tiered.stripes import LEAST_PIECE_BYTES, cut
from synth.topology.model import Cluster

_PIECES = 240
_MAX_RANGES = 256  # trees of one line, and ranges that one rank sends along the last axis


def mesh_of(cluster: Cluster) -> Ints | None:
    """The ranks as a grid in row-major order, if each has links to its neighbours there and to no others."""
    strides = np.append(np.sort(cluster.neighbours(0)), cluster.ranks)
    shape, rest = np.divmod(strides[1:], strides[:-1])
    if strides[0] != 1 or rest.any() or len(shape) < 2 or max(shape[0], shape[1:].prod()) > _MAX_RANGES:
        return None
    grid = np.arange(cluster.ranks).reshape(shape[::-1])
    lines = [np.moveaxis(grid, axis, 0) for axis in range(grid.ndim)]
    src, dst = (np.concatenate([each[side].ravel() for each in lines]) for side in (np.s_[:-1], np.s_[1:]))
    is_mesh = len(cluster.rates_gbs) == 2 * len(src) and cluster.paths(src, dst).reachable.all()
    return grid if is_mesh else None


def axis_by_axis(grid: Ints, kind: Kind, size_bytes: int) -> RangedSchedule:
    """In each phase, every rank gives all that it has gathered so far to its line along the next axis."""
    shape, axes = np.array(grid.shape), np.arange(grid.ndim)
    turns = (axes[:, None] + axes) % grid.ndim  # [turn, phase]: an axis
    pieces = int(np.clip(size_bytes // grid.size // LEAST_PIECE_BYTES, 1, _PIECES))
    edges = cut(_weights(shape, turns, both_ways=kind is Kind.ALLREDUCE), pieces)
    edges //= np.gcd.reduce(edges)
    lines = [np.moveaxis(grid, axis, -1).reshape(-1, length) for axis, length in enumerate(shape)]
    first_line, first_tree = (np.cumsum(each) - each for each in (grid.size // shape, shape))
    rows = []
    for turn in np.flatnonzero(np.diff(edges)):
        for phase, axis in enumerate(turns[turn]):
            line, place = np.divmod(np.argsort(lines[axis].ravel()), shape[axis])
            first, length = _gathered(grid, turns[turn, :phase])
            where = phase, first_line[axis] + line[:, None], first_tree[axis] + place[:, None]
            columns = np.broadcast_arrays(*where, first, first + length, *edges[turn : turn + 2])
            rows.append(np.array(columns).reshape(len(columns), -1))
    return RangedSchedule(
        "axis-by-axis",
        Collective(kind, grid.size, int(edges[-1]) * (1 if kind.shared_out else grid.size)),
        grid.ravel(),
        np.concatenate([each.ravel() for each in lines]),
        np.append(0, np.cumsum(shape.repeat(grid.size // shape))),
        np.concatenate([_outwards(length, shape.max()) for length in shape]),
        Spreads(*np.hstack(rows)),
    )


def _weights(shape: Ints, turns: Ints, both_ways: bool) -> Floats:
    """Of each turn. A line's last link carries what all its other members have gathered; both ways, all."""
    lengths, load = shape[turns], np.zeros(turns.shape)
    gathered = np.cumprod(lengths, axis=1) // lengths
    np.put_along_axis(load, turns, gathered * (lengths - (not both_ways)), axis=1)
    return np.asarray(np.linalg.solve(load.T, np.ones(len(shape))).clip(0).round(12))


def _gathered(grid: Ints, done: Ints) -> tuple[Ints, int]:
    """[rank, range]: where the parts begin that a rank has after the axes `done`; and the ranges' length."""
    scattered, length = sorted(done.tolist()), 1
    for axis in range(grid.ndim)[::-1]:
        if axis not in scattered:
            break
        length *= grid.shape[scattered.pop()]
    corner = grid[tuple(slice(1 if axis in done else None) for axis in range(grid.ndim))]
    offsets = grid[tuple(slice(None if axis in scattered else 1) for axis in range(grid.ndim))]
    return np.broadcast_to(corner, grid.shape).reshape(-1, 1) + offsets.ravel(), length


def _outwards(length: int, width: int) -> Ints:
    """[root, member]: trees along a line."""
    root, member = np.ogrid[:length, :width]
    parents = np.where(member == root, ROOT, member + np.sign(root - member))
    return np.where(member < length, parents, NO_MEMBER)
