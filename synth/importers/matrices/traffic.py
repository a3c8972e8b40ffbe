"""Bytes from rank to rank, or tokens from rank to expert with a placement of the experts."""

from __future__ import annotations

import io
import json
import math
import os
import re
import tokenize
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from synth.arrays import Ints, positions_within
from synth.errors import InputError
from synth.files import StrPath, decode_text, read_bytes
from synth.importers.matrices.layers import (
    is_table,
    key_by_layer,
    layer_loads,
    listed_counts,
    of_layer,
    placed_experts,
)
from synth.importers.matrices.sheets import MAX_COUNT, Sheet, counts_in, is_number, read_sheet, whole_count
from synth.units import MAX_SIZE_BYTES, counted, parse_size

Table = StrPath | ArrayLike

_MAX_FILE_BYTES = 32 << 20
_ALIGNMENT_BYTES = 256
_SLOT_KEYS = ("phy2log", "physical_to_logical_map")


def read_traffic(
    matrix: Table,
    ranks: int,
    token_bytes: int | str | None = None,
    placement: Table | None = None,
    layer: int | None = None,
) -> tuple[Ints, int]:
    """The counts from rank to rank, and the bytes of their unit, which no plan may cut."""
    if token_bytes is None and placement is not None:
        raise InputError("An expert placement needs a matrix of tokens. Give --token-bytes too.")
    name, content = _load(matrix, "The matrix")
    if layer is not None and token_bytes is None:
        raise InputError("A layer's loads are counted in tokens. Give --token-bytes too.")
    if isinstance(content, dict) and (key := key_by_layer(content)):
        content = layer_loads(f"`{key}` in {name}", _plain(content[key]), ranks, layer)
    elif isinstance(content, Sheet) and (
        listed := listed_counts(content, ranks, layer, token_bytes is not None)
    ):
        content = listed
    else:
        if isinstance(content, Sheet):
            content = counts_in(content, ranks, token_bytes is None)
        elif isinstance(content, dict):
            content = _only_table(name, content)
        if layer is not None and (placement is None or _depth(content) > 2):
            rows = of_layer(name, _plain(content), layer)
            content = rows if _depth(rows) > 1 else layer_loads(name, [rows], ranks, 0)
    counts = _counts(name, content)
    if len(counts) != ranks or (token_bytes is None and counts.shape[1] != ranks):
        remedy = "give --token-bytes if the columns are experts" if len(counts) == ranks else "set --nodes"
        raise InputError(
            f"{name} has {counted(len(counts), 'row')} and {counted(counts.shape[1], 'column')}, but the "
            f"cluster has {ranks} ranks. Write a row for each sender and a column for each receiver, or "
            f"{remedy}."
        )
    if token_bytes is None:
        unit_bytes = math.gcd(int(np.gcd.reduce(counts, axis=None)), _ALIGNMENT_BYTES)
        counts = counts // unit_bytes
    else:
        unit_bytes = parse_size(token_bytes)
        counts = _by_rank(counts, *_replicas(placement, counts.shape[1], ranks, layer))
    if int(counts.sum(axis=1).max()) * unit_bytes > MAX_SIZE_BYTES:
        raise InputError(f"{name} has a rank that sends more than the limit of 1 TiB. Check the unit.")
    return counts, unit_bytes


def _load(table: Table, what: str) -> tuple[str, Any]:
    """A name for messages, and a `Sheet`, an array or JSON's types."""
    if not isinstance(table, str | os.PathLike):
        return what, table if isinstance(table, np.ndarray) else _plain(table, depth=0)
    name, content = str(table), read_bytes(table, _MAX_FILE_BYTES)
    if content.startswith(b"\x93NUMPY"):
        return name, _npy(name, content)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x80")):
        raise InputError(f"{name} is a workbook, an archive or a pickle. Save it as CSV, TSV, JSON or .npy.")
    text = decode_text(content)
    if not re.search(r'^\s*[\[{]|\n\s*(\[\s*\[|\{\s*")', text[:4096]):
        return name, read_sheet(text, name)
    try:
        return name, json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}. Mend it.") from error


def _npy(name: str, content: bytes) -> Any:
    """By hand, since `np.load` allocates whatever the header claims."""
    stream, formats = io.BytesIO(content), np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):
            old = formats.read_magic(stream) == (1, 0)
            shape, by_column, dtype = (
                formats.read_array_header_1_0 if old else formats.read_array_header_2_0
            )(stream)
        if dtype.kind not in "iuf":
            raise ValueError(f"it holds {dtype}, not numbers")
        return np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if by_column else "C")
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise InputError(f"{name} is no usable .npy file: {error}. Save an array of integers.") from error


def _only_table(name: str, document: dict[str, Any]) -> Any:
    tables = [key for key, value in document.items() if is_table(value)]
    if "matrix" not in document and len(tables) != 1:
        raise InputError(
            f'{name} has no single table. Write a list of rows, alone or under the key "matrix".'
        )
    return document["matrix" if "matrix" in document else tables[0]]


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list | tuple) and value:
        depth, value = depth + 1, value[0]
    return depth + int(getattr(value, "ndim", 0))


def _counts(name: str, rows: Any) -> Ints:
    whole = isinstance(rows, np.ndarray) and rows.ndim == 2 and rows.size and rows.dtype.kind in "iu"
    if whole and rows.min() >= 0 and int(rows.max()) <= MAX_COUNT:
        return np.array(rows, np.int64)
    rows = _plain(rows)
    if not isinstance(rows, list) or not rows or not all(isinstance(row, list) and row for row in rows):
        raise InputError(f"{name} is no table. Give a list of rows, each a list of counts.")
    width = max(map(len, rows))
    for number, row in enumerate(rows, 1):
        for column, cell in enumerate([*row, None][:width], 1):
            if type(cell) is not int or not 0 <= cell <= MAX_COUNT:
                whole_count(cell, f"{name}, row {number}, column {column}")
    return np.array(rows).astype(np.int64)


def _plain(value: Any, depth: int = 2) -> Any:
    """Arrays and tuples as lists, and numpy's numbers as Python's."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(item, depth - 1) for item in value] if depth and isinstance(value, list | tuple) else value


def _replicas(placement: Table | None, experts: int, ranks: int, layer: int | None) -> tuple[Ints, Ints]:
    """The expert and the rank of each replica. By default, experts fill the ranks in order."""
    if placement is None:
        return np.arange(experts), np.arange(experts) * ranks // experts
    name, content = _load(placement, "The placement")
    pairs = (
        placed_experts(content, layer) or _sheet_pairs(content)
        if isinstance(content, Sheet)
        else _listed_pairs(name, _plain(content), ranks, layer)
    )
    for expert, rank in pairs:
        if expert >= experts or rank >= ranks:
            raise InputError(
                f"{name} puts expert {expert} on rank {rank}, but the matrix has experts 0 to {experts - 1} "
                f"and the cluster ranks 0 to {ranks - 1}. Correct it."
            )
    if missing := set(range(experts)) - {expert for expert, _ in pairs}:
        raise InputError(f"{name} has no rank for expert {min(missing)}. Place all {experts} experts.")
    expert_column, rank_column = np.array(sorted(pairs)).T
    return expert_column, rank_column


def _sheet_pairs(sheet: Sheet) -> list[tuple[int, int]]:
    """One row or one column of ranks, or rows of expert and rank."""
    titled = not any(map(is_number, sheet.rows[0]))
    rows, width = range(titled, len(sheet.rows)), len(sheet.rows[0])
    if len(rows) == 1 or width == 1:
        return list(enumerate(sheet.count(row, column) for row in rows for column in range(width)))
    if width > 2:
        raise InputError(f"{sheet.source} has {width} columns. Write an expert and its rank in each row.")
    swapped = titled and "expert" in sheet.rows[0][1].lower() and "expert" not in sheet.rows[0][0].lower()
    return [(sheet.count(row, swapped), sheet.count(row, not swapped)) for row in rows]


def _listed_pairs(name: str, content: Any, ranks: int, layer: int | None) -> list[tuple[int, int]]:
    """For each expert its rank or ranks; or EPLB's `phy2log`, the expert in each of the ranks' slots."""
    keys = [key for key in _SLOT_KEYS if key in content] if isinstance(content, dict) else []
    if keys and isinstance(slots := _plain(content[keys[0]]), list) and slots:
        if _depth(slots) > 1 and (layer is not None or len(slots) == 1):
            slots = of_layer(name, slots, layer if len(slots) > 1 else 0)
        if _depth(slots) != 1 or len(slots) % ranks:
            raise InputError(
                f"{name}: give one layer of `{keys[0]}`, or --layer, with as many slots on all {ranks} ranks."
            )
        return [(whole_count(e, f"{name}, slot {n}"), n * ranks // len(slots)) for n, e in enumerate(slots)]
    if not isinstance(content, list):
        raise InputError(f"{name} is no placement. List each expert's rank, or its ranks if it has replicas.")
    return [
        (expert, whole_count(rank, f"{name}, expert {expert}"))
        for expert, homes in enumerate(content)
        for rank in (homes if isinstance(homes, list) else [homes])
    ]


def _by_rank(tokens: Ints, expert: Ints, rank: Ints) -> Ints:
    """Replicas share an expert's tokens evenly, and take turns at the remainders."""
    replicas, ranks = np.bincount(expert), len(tokens)
    turn = (positions_within(replicas) + np.arange(ranks)[:, None]) % replicas[expert]
    counts = np.zeros((ranks, ranks), np.int64)
    np.add.at(counts.T, rank, ((tokens[:, expert] + turn) // replicas[expert]).T)
    return counts
