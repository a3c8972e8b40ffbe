"""Stages in which each domain sends to one domain and receives from one.

The busiest sender or receiver needs the sum of its row or column, and by Birkhoff's theorem stages can
meet that. An exact decomposition has very many short ones, though, and each costs a launch. So every
stage here may waste about as much as a launch, and is otherwise as long as can be.
"""

from __future__ import annotations

import numpy as np

from synth.arrays import Bools, Floats, Ints


def one_to_one(work_us: Floats, waste_us: float) -> tuple[Ints, Floats]:
    """[stage, domain]: where each domain sends, and for how long. `work_us` is [from, to]."""
    domains = np.arange(len(work_us))
    turns = (domains[1:, None] + domains) % len(domains)
    turns_us = work_us[domains, turns]
    busy = turns_us.any(axis=1)
    least_us = max(work_us.sum(axis=0).max(), work_us.sum(axis=1).max())
    if turns_us.max(axis=1).sum() <= least_us + waste_us * np.count_nonzero(work_us, axis=1).max():
        return turns[busy], turns_us[busy]  # taking turns is enough where all domains like the same experts
    left, targets, lengths = work_us.copy(), [], []
    while length_us := left.max():
        sending, receiving = left.sum(axis=1), left.sum(axis=0)
        horizon_us = max(sending.max(), receiving.max()) + waste_us
        affordable = left + (horizon_us - np.maximum(sending[:, None], receiving))
        length_us = min(length_us, affordable.max(axis=0).min(), affordable.max(axis=1).min())
        target = np.array(_match(left, affordable, length_us))
        sent = np.minimum(left[domains, target], affordable[domains, target].min())
        left[domains, target] -= sent
        targets.append(target)
        lengths.append(sent)
    return np.array(targets), np.array(lengths)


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
