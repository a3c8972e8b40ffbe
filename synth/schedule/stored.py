"""A schedule as JSON, compact as it is in memory."""

from __future__ import annotations

import math
from typing import Annotated, Any

import msgspec
import numpy as np

from synth.collective import Collective, Pieces
from synth.errors import InputError
from synth.files import StrPath, read_text
from synth.kinds import Kind
from synth.schedule.model import Moves, Schedule
from synth.shifts import Shifts

FORMAT = 1
SWITCHED_FORMAT = 2
"""With the column `switched`. A schedule that has no such move keeps the older format."""

MAX_FILE_BYTES = 1 << 30

_Index = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]


class _Pieces(msgspec.Struct, forbid_unknown_fields=True):
    origin: list[_Index]
    destination: list[_Index]
    length_bytes: list[_Index]


class _Symmetry(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    axes: Annotated[list[_Count], msgspec.Meta(max_length=30)]
    grid: list[_Index] | None = None  # None: ranks in their own order


class _Moves(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    step: list[_Index]
    src: list[_Index]
    dst: list[_Index]
    chunk: list[_Index]
    reduces: list[Annotated[int, msgspec.Meta(ge=0, le=1)]]
    switched: list[Annotated[int, msgspec.Meta(ge=0, le=1)]] | None = None


class _Document(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: int
    algorithm: str
    collective: Kind
    ranks: _Count
    split: _Count
    symmetry: _Symmetry
    moves: _Moves
    root: _Index = 0
    pieces: _Pieces | None = None


def to_document(schedule: Schedule) -> dict[str, Any]:
    """The schedule in JSON's types."""
    collective, grid = schedule.collective, schedule.symmetry.grid.ravel()
    in_order = np.array_equal(grid, np.arange(collective.ranks))
    pieces, moves = collective.pieces, schedule.moves
    columns = (*moves.columns, moves.switched) if moves.switched.any() else moves.columns
    document = _Document(
        SWITCHED_FORMAT if moves.switched.any() else FORMAT,
        schedule.algorithm,
        collective.kind,
        collective.ranks,
        collective.split,
        _Symmetry(list(schedule.symmetry.axes), None if in_order else grid.tolist()),
        _Moves(*(column.astype(np.int64).tolist() for column in columns)),
        collective.root,
        None if pieces is None else _Pieces(*(column.tolist() for column in vars(pieces).values())),
    )
    return dict(msgspec.to_builtins(document))


def from_document(document: object, source: str = "The schedule") -> Schedule:
    """The schedule that `to_document` gave. It is well formed, but not yet checked."""
    if isinstance(document, dict) and document.get("format", FORMAT) not in (FORMAT, SWITCHED_FORMAT):
        raise InputError(f"{source} has format {document['format']!r}, not 1 or 2. Upgrade synth to read it.")
    try:
        stored = msgspec.convert(document, _Document)
        moves = Moves.of(*_columns(stored.moves))
        return Schedule(stored.algorithm, _collective(stored), moves, _symmetry(stored))
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(
            f"{source} is no valid schedule: {error}. Write it again with synth plan."
        ) from error


def encode_schedule(schedule: Schedule) -> bytes:
    return msgspec.json.encode(to_document(schedule)) + b"\n"


def read_schedule(path: StrPath) -> Schedule:
    try:
        document = msgspec.json.decode(read_text(path, MAX_FILE_BYTES))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Copy or write the file again.") from error
    return from_document(document, str(path))


def _columns(table: _Moves | _Pieces) -> list[Any]:
    columns = [np.array(column, np.int64) for column in msgspec.structs.astuple(table) if column is not None]
    if len({len(column) for column in columns}) > 1:
        raise ValueError("its columns differ in length")
    return columns


def _collective(stored: _Document) -> Collective:
    pieces = None if stored.pieces is None else Pieces(*_columns(stored.pieces))
    if (pieces is None) == (stored.collective is Kind.ALLTOALLV):
        raise ValueError("alltoallv, and nothing else, needs `pieces`")
    if stored.root >= stored.ranks:
        raise ValueError("its root is no rank")
    if pieces and np.maximum(pieces.origin, pieces.destination).max(initial=0) >= stored.ranks:
        raise ValueError("a piece names a rank that does not exist")
    if pieces and (np.diff(pieces.origin * stored.ranks + pieces.destination) < 0).any():
        raise ValueError("its pieces are not sorted by origin and destination")
    return Collective(stored.collective, stored.ranks, stored.split, stored.root, pieces)


def _symmetry(stored: _Document) -> Shifts:
    ranks, axes = np.arange(stored.ranks), stored.symmetry.axes
    grid = ranks if stored.symmetry.grid is None else np.array(stored.symmetry.grid, np.int64)
    if not np.array_equal(np.sort(grid), ranks) or stored.ranks % math.prod(axes):
        raise ValueError("its symmetry is no grid of its ranks")
    return Shifts(grid.reshape(-1, *axes))
