"""Array types, and the few column operations that numpy lacks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]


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
        keys, span = keys * width + (column.astype(np.int64) - low), span * width
    return keys


def sort_order(*columns: Ints | Bools) -> Ints:
    """The stable order that sorts rows, first column first."""
    return np.argsort(row_keys(*columns), kind="stable")


def group_rows(*columns: Ints | Bools) -> tuple[Ints, Ints]:
    """Equal rows as groups, numbered in sorted order: each group's first row, and each row's group."""
    _, first, group = np.unique(row_keys(*columns), return_index=True, return_inverse=True)
    return first, group


def positions_within(lengths: Ints) -> Ints:
    """0, 1, ... length - 1 for each length, end to end."""
    return np.arange(int(lengths.sum())) - np.repeat(np.cumsum(lengths) - lengths, lengths)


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
