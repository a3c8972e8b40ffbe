"""Array types, and the few column operations that numpy lacks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]

_LONG = 1000  # rows, from which the shortcuts below pay


def row_keys(*columns: Ints | Bools) -> Ints:
    """One integer per row, which sorts and compares as the row does, first column first."""
    keys: Ints = np.zeros(len(columns[0]), np.int64)
    if not len(keys):
        return keys
    span = 1
    for column in columns:
        low = int(column.min())
        width = int(column.max()) - low + 1
        if span * width >= 1 << 62:
            keys, span = np.unique(keys, return_inverse=True)[1], len(keys)
        keys *= width
        keys += np.subtract(column, low, dtype=np.int64, casting="unsafe")
        span *= width
    return keys


def sort_order(*columns: Ints | Bools) -> Ints:
    """The stable order that sorts rows, first column first."""
    keys = row_keys(*columns)
    bits = len(keys).bit_length()
    if len(keys) < _LONG or int(keys.max()).bit_length() + bits > 62:
        return np.argsort(keys, kind="stable")
    keys <<= bits  # with its row's number each key is unique, so numpy's quick, unstable sort will do
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= (1 << bits) - 1
    return keys


def group_rows(*columns: Ints | Bools) -> tuple[Ints, Ints]:
    """Equal rows as groups, numbered in sorted order: each group's first row, and each row's group."""
    keys = row_keys(*columns)
    rows = len(keys)
    if rows < _LONG or (span := int(keys.max()) + 1) > 4 * rows:
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        return first, group
    first = np.full(span, rows)  # keys this dense need no sort
    np.minimum.at(first, keys, np.arange(rows))
    present = first < rows
    return first[present], (np.cumsum(present) - 1)[keys]


def positions_within(lengths: Ints) -> Ints:
    """0, 1, ... length - 1 for each length, end to end."""
    return np.arange(int(lengths.sum())) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def ranges(start: Ints, length: Ints) -> Ints:
    """start, start + 1, ... for each length, end to end."""
    stop = length.cumsum()
    total = int(stop[-1]) if len(stop) else 0
    return np.asarray(np.arange(total) + (start + length - stop).repeat(length))


def runs(values: Ints) -> list[slice]:
    """The stretches of equal neighbours."""
    edges = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    return [slice(edges[i], edges[i + 1]) for i in range(len(edges) - 1)] if len(values) else []


def random_words(count: int) -> NDArray[np.uint64]:
    """Random 64-bit numbers that are the same in every run, and in every version of numpy."""
    return np.asarray(np.random.PCG64(0).random_raw(count), np.uint64)


def freeze(value: object) -> None:
    """Make the array fields of a frozen dataclass read-only."""
    for field in vars(value).values():
        if isinstance(field, np.ndarray):
            field.flags.writeable = False
