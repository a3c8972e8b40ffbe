"""Rings of rings along each rail, from the outermost tier inwards, so that a part enters each group once.

Domains are cells of a grid with an axis for each tier. Parts are sorted by their cell's innermost place
first, which makes all that one member of a ring holds a single range. Where a cell has no carrier, another
member of its group stands in. It sends only a little more, since a ring's members pass everything on anyway.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Ints, group_rows, positions_within, sort_order


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]  # outermost tier first
    cell: Ints  # of each domain

    @staticmethod
    def of(groups: list[Ints], domains: int, radices: tuple[int, int]) -> Grid:
        """`groups` give each domain's, innermost first. `radices` size the inner and the other rings."""
        member: Ints = np.arange(domains)
        digits: list[Ints] = []
        for group in [*groups, np.zeros(domains, np.int64)]:
            first, own = group_rows(group, member)
            place = positions_within(np.bincount(group[first]))[own]
            count = np.bincount(group[first])[group]
            while place.any():  # rings of like sizes, since a lone member would stand in for too many
                rings = (
                    -(-count // radices[1])
                    if digits
                    else np.maximum(1, (count + radices[0] // 2) // radices[0])
                )
                ring = place * rings // count
                digits.append(place + ring * count // -rings)
                place, count = ring, rings
            member = group
        shape = tuple(int(digit.max()) + 1 for digit in digits[::-1])
        return Grid(shape, np.asarray(np.ravel_multi_index(digits[::-1], shape)))

    def sorting_key(self, cell: Ints) -> Ints:
        return np.asarray(np.ravel_multi_index(np.unravel_index(cell, self.shape)[::-1], self.shape[::-1]))


@dataclass(frozen=True, eq=False)
class Tier:
    """Rings, as their members end to end; and for each range of parts, its ring and its holder's place."""

    sizes: Ints
    domains: Ints
    rail: Ints  # of each ring
    ring: Ints
    place: Ints
    first_part: Ints
    end_part: Ints


def holders(grid: Grid, carries: Bools) -> list[Ints]:
    """Each is [rail, *grid.shape]. In the kth, domains stand in along the k innermost axes, or -1."""
    held = np.full((carries.shape[1], math.prod(grid.shape)), -1)
    held[:, grid.cell] = np.where(carries.T, np.arange(len(carries)), -1)
    found = [held.reshape(-1, *grid.shape)]
    for axis in range(len(grid.shape), 0, -1):
        cells = _around(found[-1], axis)
        found.append(
            np.take_along_axis(cells, _stand_ins(cells[:, :, 0] >= 0)[:, :, None], 1).reshape(found[0].shape)
        )
    return found


def tiers(grid: Grid, held: list[Ints], keys: Ints, scatters: bool, leaf: Ints) -> Iterator[Tier]:
    """`keys` are the parts' sorting keys, ascending.

    Outer rings visit their groups in different orders, to use all links between those. If it `scatters`, so
    do the innermost. Domains with the same `leaf` stay neighbours.
    """
    for axis, cells in enumerate((_around(each, axis) for axis, each in enumerate(held[-2::-1], 1)), 1):
        (outer, width, inner), below = cells.shape, math.prod(grid.shape[: axis - 1])
        exists = cells[:, :, 0] >= 0
        key = grid.sorting_key(np.arange(width * inner)).reshape(width, inner)
        first_part, end_part = np.searchsorted(keys, key), np.searchsorted(keys, key + below)
        group, column = np.nonzero((exists.sum(1) > 1)[:, None] & (end_part > first_part).any(0))
        ring, child = np.nonzero(exists[group])
        sizes = np.bincount(ring, minlength=len(group))
        rail, position = group // (outer // len(held[0])), positions_within(sizes)
        if inner > 1 or scatters:
            turn = (rail + column * len(held[0]))[ring]
            child = child[_by_leaves(ring, leaf[cells[group[ring], child, column[ring]]], turn)]
        place = np.full((len(group), width), -1)
        place[ring, child] = position
        domains = cells[group[ring], child, column[ring]]
        ring, child = np.nonzero((end_part > first_part).T[column])
        cell = child, column[ring]
        holder = place[ring, _stand_ins(exists)[group[ring], child]]
        yield Tier(sizes, domains, rail, ring, holder, first_part[cell], end_part[cell])


def _around(cells: Ints, axis: int) -> Ints:
    """As [all outer axes, this one, all inner ones]."""
    return cells.reshape(math.prod(cells.shape[:axis]), cells.shape[axis], -1)


def _stand_ins(exists: Bools) -> Ints:
    """For each place: itself, or one that exists. Those take turns, each row beginning elsewhere."""
    turn = (np.cumsum(~exists, axis=1) + np.arange(len(exists))[:, None]) % exists.sum(1, keepdims=True).clip(
        1
    )
    others = np.take_along_axis(np.argsort(~exists, axis=1, kind="stable"), turn, 1)
    return np.where(exists, np.arange(exists.shape[1]), others)


def _by_leaves(ring: Ints, leaf: Ints, turn: Ints) -> Ints:
    """An order for the members of rings, which zigzags over each ring's runs of one leaf."""
    begins = (np.diff(ring, prepend=-1) != 0) | (np.diff(leaf, prepend=-1) != 0)
    runs = np.bincount(ring[begins])
    position = positions_within(runs)
    visited = np.arange(len(position)) - position + _zigzag(position, runs[ring[begins]], turn[begins])
    return sort_order(np.argsort(visited)[np.cumsum(begins) - 1])


def _zigzag(position: Ints, size: Ints, turn: Ints) -> Ints:
    """The member at each position of a ring. As in Walecki's construction, turns share hardly a pair."""
    position = np.where(turn % 2, -position % size, position)  # each ring is also run the other way round
    swing = (position // 2) * np.where(position % 2, -1, 1)
    return np.where(position == 0, size - 1, (turn // 2 + swing) % np.maximum(size - 1, 1))
