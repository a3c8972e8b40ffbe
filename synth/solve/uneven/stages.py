"""Stages in which each domain sends to one domain and receives from one.

The busiest sender or receiver needs the sum of its row or column, and by Birkhoff's theorem stages can
meet that. An exact decomposition has very many short ones, though, and each costs a launch. So every
stage here may waste about as much as a launch, and is otherwise as long as can be.
"""

from __future__ import annotations

import math

import numpy as np

from synth.arrays import Bools, Floats, Ints


def busiest_us(work_us: Floats) -> float:
    """The time of the busiest sender or receiver, which no stages can beat."""
    return float(max(work_us.sum(axis=0).max(), work_us.sum(axis=1).max()))


def one_to_one(work_us: Floats, waste_us: float) -> tuple[Ints, Floats]:
    """[stage, domain]: where each domain sends, and for how long. `work_us` is [from, to]."""
    domains = np.arange(len(work_us))
    turns = (domains[1:, None] + domains) % len(domains)
    turns_us = work_us[domains, turns]
    busy = turns_us.any(axis=1)
    if turns_us.max(axis=1).sum() <= busiest_us(work_us) + waste_us * np.count_nonzero(work_us, axis=1).max():
        return turns[busy], turns_us[busy]  # taking turns is enough where all domains like the same experts
    tick_us = math.ldexp(1, math.frexp(work_us.max())[1] - 30)  # in whole ticks, all sums below are exact
    left, targets, lengths = np.ceil(work_us / tick_us, order="C") * tick_us, [], []
    sending, receiving, row_starts = left.sum(axis=1), left.sum(axis=0), domains * len(domains)
    while horizon_us := max(sending.tolist() + receiving.tolist()):
        affordable = left + (horizon_us - np.maximum.outer(sending, receiving))
        longest_us = min(affordable.max(axis=0).tolist() + affordable.max(axis=1).tolist())
        target = np.array(_match(left, affordable, longest_us))
        cells = row_starts + target
        length_us = min(affordable.take(cells).tolist()) + math.ceil(waste_us / tick_us) * tick_us
        sent = np.minimum(left.take(cells), length_us)
        left.ravel()[cells] -= sent
        sending -= sent
        receiving[target] -= sent
        targets.append(target)
        lengths.append(sent)
    return np.array(targets), np.array(lengths)


def taper(target: Ints, busy_us: Floats, waste_us: float, shares: list[float]) -> tuple[Ints, Floats]:
    """The stages, cut and sorted so that they grow from a short first one and shrink to a short last one.

    Nothing hides the first spread or the last delivery, which take these `shares` of their stage's time.
    """
    order = np.argsort(-busy_us.max(axis=1), kind="stable")
    target, busy_us = target[order], busy_us[order]
    edges_us = np.concatenate([[0], np.cumsum(busy_us.max(axis=1))])
    rising_us, falling_us = _marks_us(float(edges_us[-1]), waste_us, shares)
    marks_us = np.array([*rising_us, *falling_us])
    after = np.searchsorted(edges_us, marks_us)
    worth_it = np.minimum(marks_us - edges_us[after - 1], edges_us[after] - marks_us) > waste_us
    starts_us = np.sort(np.concatenate([edges_us[:-1], marks_us[worth_it]]))
    stage = np.searchsorted(edges_us, starts_us, side="right") - 1
    left_us = (busy_us[stage] - (starts_us - edges_us[stage])[:, None]).clip(0)
    left_us[:-1] -= left_us[1:] * (stage[1:] == stage[:-1])[:, None]
    rises = starts_us < max(rising_us, default=0)
    order = np.lexsort((np.where(rises, 1, -1) * left_us.max(axis=1), ~rises))
    return target[stage[order]], left_us[order]


def _marks_us(total_us: float, waste_us: float, shares: list[float]) -> tuple[list[float], list[float]]:
    """Where to cut, from either end: each stage is as long as its outer neighbour can hide the share of."""
    shares, lengths_us = [min(max(share, 1e-6), 1) for share in shares], []
    for share in shares:  # a shorter end would save less than its further stages cost
        growth_us = total_us * (1 / share - 1) / 2
        best_us = math.sqrt(growth_us * growth_us + waste_us * total_us / share) - growth_us
        lengths_us.append(max(best_us, waste_us / share))
    marks_us = [0.0], [total_us]
    while marks_us[1][-1] - marks_us[0][-1] > 1.5 * min(lengths_us):
        end = int(lengths_us[1] <= lengths_us[0])
        marks_us[end].append(marks_us[end][-1] + (1 - 2 * end) * lengths_us[end])
        lengths_us[end] /= shares[end]
    return marks_us[0][1:], marks_us[1][1:]


def _match(left: Floats, affordable: Floats, length_us: float) -> list[int]:
    """A column for each row, such that a stage of nearly `length_us` is affordable. Busy pairs come first."""
    rows = len(left)
    allowed = _bit_rows(affordable >= length_us)
    column, row_of, free = [-1] * rows, {}, (1 << rows) - 1
    for preferred in (_bit_rows(left >= length_us), _bit_rows(left > 0)):
        for row in range(rows):
            if column[row] < 0 and (choices := preferred[row] & allowed[row] & free):
                column[row] = choices.bit_length() - 1
                row_of[column[row]] = row
                free ^= 1 << column[row]
    for row in range(rows):
        while column[row] < 0:
            if (taken := _augment(row, allowed, column, row_of, free)) >= 0:
                free ^= 1 << taken
            else:
                length_us *= 0.8
                allowed = _bit_rows(affordable >= length_us)
    return column


def _augment(start: int, allowed: list[int], column: list[int], row_of: dict[int, int], free: int) -> int:
    """Gives `start` a column by moving other rows on. Returns the free column that this takes, or -1."""
    queue, came_from, seen = [start], {start: -1}, 0
    for row in queue:
        if choices := allowed[row] & free:
            taken = given = choices.bit_length() - 1
            while row >= 0:
                row_of[given] = row
                column[row], given, row = given, column[row], came_from[row]
            return taken
        choices, seen = allowed[row] & ~seen, seen | allowed[row]
        while choices:
            other = choices.bit_length() - 1
            choices ^= 1 << other
            came_from[row_of[other]] = row
            queue.append(row_of[other])
    return -1


def _bit_rows(matrix: Bools) -> list[int]:
    packed = np.packbits(matrix, axis=1, bitorder="little")
    content, width = packed.tobytes(), packed.shape[1]
    return [int.from_bytes(content[at : at + width], "little") for at in range(0, len(content), width)]
