"""A schedule as JSON, compact as it is in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Annotated, Any

import msgspec
import numpy as np

from synth.collective import Collective, Pieces
from synth.errors import InputError
from synth.files import StrPath, read_text
from synth.kinds import Kind
from synth.schedule.model import Moves, Schedule
from synth.schedule.phased import NO_MEMBER, Columns, PhasedSchedule
from synth.schedule.railed import MAX_INNER_PAIRS, MAX_RULES, RailedSchedule, Shares
from synth.schedule.ranged import RangedSchedule, Spreads
from synth.shifts import Shifts

FORMAT = 1
SWITCHED_FORMAT = 2
"""With the column `switched`. A schedule that has no such move keeps the older format."""

RANGED_FORMAT = 3
"""With `ranges` or `rails` in place of `moves`."""

MAX_FILE_BYTES = 1 << 30

_TEXT_AT_ONCE = 1 << 22
_MAX_TREE_CELLS = 1 << 23  # 65,536 trees of 128 members

_Index = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]
_Flag = Annotated[int, msgspec.Meta(ge=0, le=1)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
_Small = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]
_Row = Annotated[
    list[Annotated[int, msgspec.Meta(ge=NO_MEMBER, le=1 << 20)]],
    msgspec.Meta(min_length=1, max_length=1 << 10),
]


class _Pieces(msgspec.Struct, forbid_unknown_fields=True):
    origin: list[_Index]
    destination: list[_Index]
    length_bytes: list[_Index]


class _Symmetry(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    axes: Annotated[list[_Count], msgspec.Meta(max_length=30)]
    grid: list[_Index] | None = None  # None: ranks in their own order


class _Moves(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Columns of `_Index`. A file's come as JSON text, and are decoded one at a time to save memory."""

    step: Any
    src: Any
    dst: Any
    chunk: Any
    reduces: Any
    switched: Any = None


class _Ranges(msgspec.Struct, forbid_unknown_fields=True):
    order: list[_Index]
    members: list[_Index]
    sizes: list[_Count]
    trees: Annotated[
        list[
            Annotated[list[Annotated[int, msgspec.Meta(ge=-1, le=1 << 10)]], msgspec.Meta(max_length=1 << 10)]
        ],
        msgspec.Meta(min_length=1, max_length=1 << 16),
    ]
    spreads: dict[str, list[_Small]]


class _Rails(msgspec.Struct, forbid_unknown_fields=True):
    domains: Annotated[list[_Row], msgspec.Meta(min_length=1)]
    patterns: list[_Small]
    trees: Annotated[list[_Row], msgspec.Meta(min_length=1)]
    shares: dict[str, list[_Small]]


class _Document(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: int
    algorithm: str
    collective: Kind
    ranks: _Count
    split: Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]
    symmetry: _Symmetry
    moves: _Moves | None = None
    root: _Index = 0
    pieces: _Pieces | None = None
    ranges: _Ranges | None = None
    rails: _Rails | None = None


def to_document(schedule: Schedule) -> dict[str, Any]:
    """The schedule in JSON's types."""
    if isinstance(schedule, PhasedSchedule):
        return _phased_document(schedule)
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


def _phased_document(schedule: PhasedSchedule) -> dict[str, Any]:
    collective = schedule.collective
    head = schedule.algorithm, collective.kind, collective.ranks, collective.split, _Symmetry([])
    document = _Document(RANGED_FORMAT, *head, root=collective.root)
    if isinstance(schedule, RangedSchedule):
        order, members, sizes = (
            each.tolist() for each in (schedule.order, schedule.members, np.diff(schedule.starts))
        )
        trees = [row[row != NO_MEMBER].tolist() for row in schedule.parents]
        document.ranges = _Ranges(order, members, sizes, trees, _lists(schedule.spreads))
    elif isinstance(schedule, RailedSchedule):
        domains, patterns, trees = (each.tolist() for each in schedule.columns[:3])
        document.rails = _Rails(domains, patterns, trees, _lists(schedule.shares))
    return dict(msgspec.to_builtins(document))


def _lists(table: Columns) -> dict[str, list[int]]:
    return {name: column.tolist() for name, column in vars(table).items()}


def from_document(document: object, source: str = "The schedule") -> Schedule:
    """The schedule that `to_document` gave. It is well formed, but not yet checked."""
    if isinstance(document, dict) and document.get("format", FORMAT) not in (
        FORMAT,
        SWITCHED_FORMAT,
        RANGED_FORMAT,
    ):
        raise InputError(f"{source} has format {document['format']!r}, not 1 to 3. Upgrade synth to read it.")
    try:
        stored = msgspec.convert(document, _Document)
        if [stored.moves, stored.ranges, stored.rails].count(None) != 2:
            raise ValueError("it needs one of `moves`, `ranges` and `rails`")
        if stored.ranges:
            return _ranged(stored, stored.ranges)
        if stored.split > 1 << 20:
            raise ValueError("its `split` is over 2**20")
        if stored.rails:
            return _railed(stored, stored.rails)
        assert stored.moves
        return Schedule(stored.algorithm, _collective(stored), _moves(stored.moves), _symmetry(stored))
    except (msgspec.DecodeError, ValueError) as error:
        raise InputError(
            f"{source} is no valid schedule: {error}. Write it again with synth plan."
        ) from error


def from_fields(texts: Mapping[str, msgspec.Raw], source: str) -> Schedule:
    """From a file's JSON object, whose values are still text."""
    document = {}
    for name, text in texts.items():
        is_table = name == "moves" and bytes(memoryview(text)[:1]) == b"{"
        document[name] = msgspec.json.decode(text, type=dict[str, msgspec.Raw] if is_table else Any)
    return from_document(document, source)


def encode_schedule(schedule: Schedule) -> bytes:
    return msgspec.json.encode(to_document(schedule)) + b"\n"


def read_schedule(path: StrPath) -> Schedule:
    try:
        return from_fields(
            msgspec.json.decode(read_text(path, MAX_FILE_BYTES), type=dict[str, msgspec.Raw]), str(path)
        )
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Copy or write the file again.") from error


def _moves(table: _Moves) -> Moves:
    columns = []
    for name, given in msgspec.structs.asdict(table).items():
        form, dtype = (list[_Flag], np.bool_) if name in ("reduces", "switched") else (list[_Index], np.int64)
        if isinstance(given, msgspec.Raw):
            lists = (msgspec.json.decode(text, type=form) for text in _shorter_lists(bytes(given)))
            columns.append(np.concatenate([np.array(each, dtype) for each in lists]))
        elif given is not None or name != "switched":
            columns.append(np.array(msgspec.convert(given, form), dtype))
    return Moves(*_alike(columns))


def _shorter_lists(text: bytes) -> Iterator[bytes]:
    """A JSON list of numbers as several, since Python's integers take ten times the room of their text."""
    start = 0
    while (comma := text.find(b",", start + _TEXT_AT_ONCE)) > 0:
        yield b"[" * bool(start) + text[start:comma] + b"]"
        start = comma + 1
    yield b"[" * bool(start) + text[start:]


def _ranged(stored: _Document, ranges: _Ranges) -> RangedSchedule:
    names = [each.name for each in fields(Spreads)]
    if {*ranges.spreads} != {*names} or sum(ranges.sizes) != len(ranges.members) or not ranges.order:
        raise ValueError(
            "its spreads lack a column, it has no parts, or the sizes of its groups do not add up"
        )
    spreads = Spreads(*_alike([np.array(ranges.spreads[name], np.int64) for name in names]))
    if (
        spreads.phase.max(initial=0) >= 1 << 10
        or _collective(stored).buffer_chunks // len(ranges.order) > 1 << 20
    ):
        raise ValueError("it has over 1,024 phases, or over 2**20 pieces in a part")
    width = max(1, *map(len, ranges.trees))
    if len(ranges.trees) * width > _MAX_TREE_CELLS:
        raise ValueError(f"its trees, times the members of the largest, are over {_MAX_TREE_CELLS:,}")
    parents = np.array([tree + [NO_MEMBER] * (width - len(tree)) for tree in ranges.trees], np.int64)
    order, members, starts = (
        np.array(each, np.int64) for each in (ranges.order, ranges.members, [0, *ranges.sizes])
    )
    return RangedSchedule(
        stored.algorithm, _collective(stored), order, members, starts.cumsum(), parents, spreads
    )


def _railed(stored: _Document, rails: _Rails) -> RailedSchedule:
    names = [each.name for each in fields(Shares)]
    if {*rails.shares} != {*names} or len(rails.patterns) != len(rails.domains):
        raise ValueError("its shares lack a column, or its domains a pattern")
    rank, parents = np.split(np.array(_alike(rails.domains + rails.trees), np.int64), [len(rails.domains)])
    if len({*rails.patterns}) ** 2 * rank.shape[1] > MAX_RULES or rank.size * rank.shape[1] > MAX_INNER_PAIRS:
        raise ValueError("it has too many patterns, or too large domains")
    shares = Shares(*_alike([np.array(rails.shares[name], np.int64) for name in names]))
    pattern = np.array(rails.patterns, np.int64)
    return RailedSchedule(stored.algorithm, _collective(stored), rank, pattern, parents, shares)


def _alike(columns: list[Any]) -> list[Any]:
    if len({len(column) for column in columns}) > 1:
        raise ValueError("its columns differ in length")
    return columns


def _collective(stored: _Document) -> Collective:
    pieces = (
        None
        if stored.pieces is None
        else Pieces(*_alike([np.array(each, np.int64) for each in msgspec.structs.astuple(stored.pieces)]))
    )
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
