"""A verified program as C++: some constants, the header of operations, and each rank's calls to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.resources import files
from itertools import groupby
from typing import NamedTuple

from synth.targets.kernel.contents import Terms, terms_of
from synth.targets.kernel.program import channels
from synth.targets.onesided.program import SWITCH, Buffer, Channel, Move, Program, Signal, Sync, Wait


def source_of(program: Program) -> str:
    """For nvcc, NVRTC or a C++17 compiler. With RANK defined, only that rank's part is built."""
    terms, ranks = terms_of(program), len(program.ranks)
    constants = {
        "RANKS": ranks,
        "SPLIT": program.split,
        "CHANNELS": channels(program),
        "SCRATCH_CHUNKS": program.scratch_chunks,
        "PACKET_CHUNKS": program.packet_chunks,
        "HALVES": 1 + program.double_buffered,
        "USES_SWITCH": int(any(rank.group for rank in program.ranks)),
    }
    lines = [
        f"// {program.kind} on {ranks} ranks, {'in' if program.in_place else 'out of'} place. Made by synth.",
        *(f"[[maybe_unused]] constexpr int {name} = {value};" for name, value in constants.items()),
        "",
        files(__package__).joinpath("operations.h").read_text(),
        "static INLINE void run_rank(const Lane& lane) {",
    ]
    for rank in range(ranks):
        lines += [f"#if !defined(RANK) || RANK == {rank}", f"  if (lane.given.rank == {rank}) {{"]
        lines += [f"    {statement}" for statement in _statements(program, rank, terms)]
        lines += ["  }", "#endif"]
    return "\n".join([*lines, "}", ""])


def _statements(program: Program, rank: int, terms: Terms) -> Iterator[str]:
    counts: Counter[tuple[str, Channel]] = Counter()
    unmet = set[Channel]()  # signalled since the threads last met: another signal might overtake that one
    rows: list[_Row] = []
    for step, op in enumerate(program.ranks[rank].blocks[0].ops):
        if isinstance(op, Move):
            rows += _rows(op, step, terms[rank, step], len(program.ranks))
            continue
        yield from _moves(rows)
        rows.clear()
        if isinstance(op, Sync) or (isinstance(op, Signal) and unmet & {*op.channels}):
            unmet.clear()
            yield "meet();"
        if isinstance(op, Signal | Wait):
            name = type(op).__name__.lower()
            unmet.update(op.channels if isinstance(op, Signal) else ())
            counts.update((name, each) for each in op.channels)
            table = _braced(_braced([each.peer, each.number, counts[name, each]]) for each in op.channels)
            yield f"{{ static const Channel c[] = {table}; {name}(lane, c); }}"
    yield from _moves(rows)


def _moves(rows: list[_Row]) -> Iterator[str]:
    for (shape, _), alike in groupby(rows, lambda row: row[:2]):
        places = [row.places for row in alike]
        yield f"{{ static const Place p[][{shape[0] + shape[1]}] = {_braced(places)};"
        yield f"  move<{', '.join(map(str, shape))}>(lane, p, {len(places)}); }}"


def _braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


class _Row(NamedTuple):
    """One chunk of a move. Neighbours that agree in all but their places run together, in any order."""

    shape: tuple[int, int, str, str]  # the arguments of the template `move`
    step: int | None  # given if it both awaits and sends packets, so that its order may matter to a peer
    places: str


def _rows(op: Move, step: int, terms: list[tuple[int, ...]], ranks: int) -> Iterator[_Row]:
    spans = op.sources + op.targets
    reads, writes = (any(span.buffer is Buffer.PACKETS for span in side) for side in (op.sources, op.targets))
    cares = {
        "READS_PACKETS": reads,
        "WRITES_PACKETS": writes,
        "IN_SWITCH": any(s.rank == SWITCH for s in spans),
    }
    care = " | ".join(name for name, applies in cares.items() if applies) or "0"
    for offset, held in enumerate(terms):
        places = (
            [
                "SWITCH" if span.rank == SWITCH else span.buffer.name,
                int(count > 1),
                max(span.rank, 0),
                span.start + offset,
            ]
            for span, count in zip(spans, held + (0,) * len(op.targets), strict=True)
        )
        shape = len(op.sources), len(op.targets), str(len(held) > 1 and sum(held) == ranks).lower(), care
        yield _Row(shape, step if reads and writes else None, _braced(map(_braced, places)))
