"""Orders of hosts that keep each kind of group together.

An order's *spread* is a row of numbers, compared from the left, with the groups that matter most first. For
*dense* groups, such as tensor and expert groups, it counts how many more domains, leaves and pods than one
they span. For the others it counts the tiers between neighbours in their rings. Hosts in one place are alike.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synth.arrays import Ints, group_rows

_MAX_ENUMERATED = 40_000
_SEARCH_CELLS = 60_000_000  # the work of the local search, counted so that it repeats on any machine


@dataclass(frozen=True, eq=False)
class HostSpread:
    labels: Ints  # [level, host], innermost first
    slots: Sequence[tuple[Ints, Ints]]  # for each kind: [group, position in the order], and its copies
    is_dense: Sequence[bool]

    @staticmethod
    def of(labels: Ints, groups: Sequence[Ints], is_dense: Sequence[bool], gpus: int) -> HostSpread:
        slots = []
        for ranks in groups:
            copies = Counter(tuple(dict.fromkeys(row)) for row in (ranks // gpus).tolist())
            width = max(map(len, copies))
            padded = [own + own[:1] * (width - len(own)) for own in copies]
            slots.append((np.array(padded), np.array(list(copies.values()))))
        return HostSpread(labels.astype(np.int16), slots, is_dense)

    def spans(self, orders: Ints, kind: int) -> Ints:
        """[level, order, group]: how many domains, leaves or pods the group is in."""
        members = np.sort(self.labels[:, orders][..., self.slots[kind][0]], axis=-1)
        spans: Ints = 1 + (members[..., 1:] != members[..., :-1]).sum(axis=-1)
        return spans

    def rows(self, orders: Ints) -> Ints:
        """[order, number]"""
        columns = [np.zeros(len(orders), np.int64)]
        for kind, (slots, copies) in enumerate(self.slots):
            if slots.shape[1] > 1 and self.is_dense[kind]:
                columns += list((self.spans(orders, kind) - 1) @ copies)
            elif slots.shape[1] > 1:
                members = self.labels[:, orders][..., slots]
                columns.append((members != np.roll(members, 1, axis=-1)).sum(axis=(0, -1)) @ copies)
        return np.stack(columns, axis=1)

    def ranked(self, orders: Ints) -> Ints:
        """The orders from the least spread to the most. Equal ones stay in turn."""
        return orders[np.lexsort(self.rows(orders).T[::-1])]

    def classes(self, orders: Ints) -> list[Ints]:
        """The ranked orders, cut wherever the spread changes."""
        ranked = self.ranked(orders)
        return np.split(ranked, np.flatnonzero(np.diff(self.rows(ranked), axis=0).any(axis=1)) + 1)

    @property
    def cells(self) -> int:
        """The work of judging one order."""
        return max(1, len(self.labels)) * (len(self.labels.T) + sum(s.size for s, _ in self.slots))


def good_orders(spread: HostSpread, starts: Sequence[Ints], units: Sequence[int], stages: int) -> list[Ints]:
    """Sets of candidates with equal spread, the least first. Where there are few orders, all are there.

    `units` are the numbers of hosts in a row that hold whole dense groups. Each divides the next.
    """
    hosts = spread.labels.shape[1]
    place = group_rows(np.zeros(hosts, np.int64), *spread.labels[::-1])[1]
    ways = math.factorial(hosts) // math.prod(map(math.factorial, np.bincount(place).tolist()))
    if ways <= _MAX_ENUMERATED and ways * spread.cells <= _SEARCH_CELLS:
        return spread.classes(np.vstack([*starts, _arrangements(place)]))
    warm_starts = list(starts)
    for pairs_first in (True, False):
        packed: Ints = np.argsort(place, kind="stable")
        for inner, outer in zip([1, *units], units, strict=False):
            packed = _packed(spread.labels, packed.reshape(-1, inner), outer // inner, pairs_first)
        warm_starts += [packed, _along_pipelines(packed, units[-1], stages)]
    ranked = spread.ranked(np.array(warm_starts))
    improved = [_improved(spread, order, units, _SEARCH_CELLS // 2) for order in ranked[:2]]
    return spread.classes(np.vstack([ranked, *improved]))


def _arrangements(place: Ints) -> Ints:
    """Every order that differs in its places."""
    counts = np.bincount(place)
    by_place, firsts = np.argsort(place, kind="stable"), np.cumsum(counts) - counts
    orders, taken = np.zeros((1, 0), np.int64), np.zeros((1, len(counts)), np.int64)
    for _ in place:
        row, chosen = np.nonzero(taken < counts)
        orders = np.column_stack([orders[row], by_place[firsts[chosen] + taken[row, chosen]]])
        taken = taken[row] + np.eye(len(counts), dtype=np.int64)[chosen]
    return orders


def _packed(labels: Ints, items: Ints, size: int, pairs_first: bool) -> Ints:
    """Rows of hosts gathered `size` at a time, each from as few places as can be, and sorted by place.

    What is left over in one leaf is offered to its pod, and so on. With `pairs_first`, two leftovers
    that make up a whole are joined before any is cut, however far apart they are.
    """
    where = np.vstack([labels[:, items[:, 0]], np.zeros(len(items), np.int64)])
    places = [np.flatnonzero(where[0] == label).tolist() for label in np.unique(where[0])]
    pieces = [own[start : start + size] for own in places for start in range(0, len(own), size)]
    full, rests = [p for p in pieces if len(p) == size], [p for p in pieces if len(p) < size]
    passes = [(level, True) for level in range(1, len(where)) if pairs_first]
    for level, whole_only in passes + [(level, False) for level in range(1, len(where))]:
        rests = [
            rest for own in _by_label(rests, where[level]) for rest in _fill(own, size, whole_only, full)
        ]
    full.sort(key=lambda unit: where[::-1, unit].mean(axis=1).tolist())
    return items[[item for unit in full for item in unit]].ravel()


def _by_label(rests: list[list[int]], label: Ints) -> list[list[list[int]]]:
    near: dict[int, list[list[int]]] = {}
    for rest in rests:
        near.setdefault(int(label[rest[0]]), []).append(rest)
    return list(near.values())


def _fill(pieces: list[list[int]], size: int, whole_only: bool, full: list[list[int]]) -> list[list[int]]:
    """Moves units of `size` into `full`, and returns what is left. The largest piece takes the best fit."""
    pieces, left = sorted(pieces, key=len, reverse=True), []
    while sum(map(len, pieces)) >= size:
        unit = pieces.pop(0)
        if whole_only and size - len(unit) not in map(len, pieces):
            left.append(unit)
            continue
        while (need := size - len(unit)) > 0:
            piece = min(pieces, key=lambda piece: (len(piece) < need, abs(len(piece) - need)))
            pieces.remove(piece)
            unit, rest = unit + piece[:need], piece[need:]
            pieces = sorted([*pieces, rest], key=len, reverse=True) if rest else pieces
        full.append(unit)
    return left + pieces


def _along_pipelines(order: Ints, unit: int, stages: int) -> Ints:
    """Neighbouring units become the stages of one pipeline, not replicas of one stage."""
    if len(order) % (unit * stages):
        return order
    return order.reshape(-1, stages, unit).transpose(1, 0, 2).ravel()


def _improved(spread: HostSpread, order: Ints, units: Sequence[int], cells: int) -> Ints:
    """Swaps whole units, and then hosts, for as long as that helps and the budget lasts."""
    is_moving = True
    while is_moving:
        is_moving = False
        for unit in sorted({1, *units}, reverse=True):
            count = len(order) // unit
            for ours in range(count):
                cells -= count * spread.cells
                if cells < 0:
                    return order
                swaps = np.tile(np.arange(count), (count + 1, 1))
                swaps[1 + np.arange(count), np.arange(count)], swaps[1:, ours] = ours, np.arange(count)
                best = spread.ranked(order.reshape(count, unit)[swaps].reshape(count + 1, -1))[0]
                is_moving |= not np.array_equal(best, order)
                order = best
    return order
