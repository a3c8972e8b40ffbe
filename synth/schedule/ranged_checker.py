"""Checks a schedule by ranges without listing its moves.

If every rank gets every chunk exactly once, from a rank that holds it by then, each chunk follows a spanning
tree. That makes the spreads right, and as sums when they run backwards. "Exactly once" is checked on
fingerprints: each part and piece has a random 64-bit number, and a chunk the product of its two. "Holds it by
then" counts chunks.
"""

from __future__ import annotations

import numpy as np

from synth.arrays import Bools, Ints, group_rows, positions_within, random_words, sort_order
from synth.errors import LimitError, VerificationError
from synth.schedule.phased import NO_MEMBER, ROOT
from synth.schedule.ranged import KINDS, RangedSchedule

_AT_ONCE = 1 << 21  # pairs of ranges that are compared
_MAX_PAIRS = 1 << 30


def check_ranged(schedule: RangedSchedule) -> None:
    _check_form(schedule)
    _check_arrivals(schedule)
    _check_senders(schedule)


def _check_form(schedule: RangedSchedule) -> None:
    collective, spreads, parents = schedule.collective, schedule.spreads, schedule.parents
    parts, sizes = len(schedule.order), np.diff(schedule.starts)
    group = np.arange(len(sizes)).repeat(sizes)
    if collective.kind not in KINDS or (parts != collective.ranks and not collective.kind.rooted):
        raise VerificationError(f"A {collective.kind} on {collective.ranks} ranks cannot have {parts} parts.")
    if not np.array_equal(np.sort(schedule.order), np.arange(parts)) or collective.buffer_chunks % parts:
        raise VerificationError("The parts are not each listed once, with equally many pieces.")
    if schedule.members.max(initial=0) >= collective.ranks or len(
        group_rows(group, schedule.members)[0]
    ) < len(group):
        raise VerificationError("A group names a rank twice, or one that does not exist.")
    widths = (parents != NO_MEMBER).sum(1)
    is_member = np.arange(parents.shape[1]) < widths[:, None]
    if (((parents != NO_MEMBER) != is_member) | (parents >= widths[:, None])).any():
        raise VerificationError("A tree names a member that it does not have.")
    if ((parents == ROOT).sum(1) != 1).any() or (schedule.depths >= parents.shape[1]).any():
        raise VerificationError("A tree does not lead from one root to all its members.")
    _refuse((spreads.group >= len(sizes)) | (spreads.tree >= len(parents)), "names no group or no tree")
    _refuse(sizes[spreads.group] != widths[spreads.tree], "has a tree of another size than its group")
    _refuse((spreads.first_part >= spreads.end_part) | (spreads.end_part > parts), "has no range of parts")
    _refuse(
        (spreads.first_piece >= spreads.end_piece) | (spreads.end_piece > schedule.pieces),
        "has no range of pieces",
    )


def _check_arrivals(schedule: RangedSchedule) -> None:
    spreads, parts, ranks = schedule.spreads, len(schedule.order), schedule.collective.ranks
    words = random_words(parts + schedule.pieces) | np.uint64(1)
    by_part, by_piece = (np.cumsum(np.append(np.uint64(0), some)) for some in np.split(words, [parts]))
    sent = (by_part[spreads.end_part] - by_part[spreads.first_part]) * (
        by_piece[spreads.end_piece] - by_piece[spreads.first_piece]
    )
    in_group, held = np.zeros(len(schedule.starts) - 1, np.uint64), np.zeros(ranks, np.uint64)
    np.add.at(in_group, spreads.group, sent)
    np.add.at(held, schedule.members, in_group.repeat(np.diff(schedule.starts)))
    np.subtract.at(held, schedule.senders, sent)
    np.add.at(held, _owners(schedule), words[:parts] * by_piece[-1:])
    for rank in np.flatnonzero(held != by_part[-1:] * by_piece[-1:])[:1]:
        raise VerificationError(f"Rank {rank} misses a chunk, or gets one twice.")


def _check_senders(schedule: RangedSchedule) -> None:
    """A rank holds its own, and all that its groups spread in earlier phases but for what it sent."""
    spreads, senders = schedule.spreads, schedule.senders
    ranges = np.array(spreads.columns[3:])
    first, meeting = group_rows(spreads.phase, spreads.group)
    whole = _merged(_merged(np.vstack([meeting, ranges]), 1), 3)
    group = spreads.group[first][whole[0]]
    sizes = np.diff(schedule.starts)[group]
    _require_few(int(sizes.sum()) * 16)
    row = np.arange(len(group)).repeat(sizes)
    member = schedule.members[schedule.starts[group][row] + positions_within(sizes)]
    part = np.arange(len(schedule.order))
    own = _merged(np.array([_owners(schedule), part, part + 1, 0 * part, 0 * part + schedule.pieces]), 1)
    held = _overlaps(schedule, own[0], np.full(own.shape[1], -1), own[1:], np.arange(own.shape[1]))
    held += _overlaps(schedule, member, spreads.phase[first][whole[0]][row], whole[1:], row)
    held -= _overlaps(schedule, senders, spreads.phase, ranges, np.arange(len(senders)))
    _refuse(held != spreads.chunks, "sends chunks that its root does not hold yet")


def _overlaps(schedule: RangedSchedule, rank: Ints, phase: Ints, ranges: Ints, row: Ints) -> Ints:
    """For each spread: its chunks in those `ranges[:, row]` that are its sender's, from earlier phases."""
    spreads, phases = schedule.spreads, len(schedule.first_steps)
    order = sort_order(rank, phase)
    keys, row, wanted = (rank * phases + phase + 1)[order], row[order], schedule.senders * phases
    start = np.searchsorted(keys, wanted)
    counts = np.searchsorted(keys, wanted + spreads.phase + 1) - start
    _require_few(int(counts.sum()))
    shared, columns = np.zeros(len(counts), np.int64), spreads.columns[3:]
    for some in np.split(np.arange(len(counts)), np.flatnonzero(np.diff(np.cumsum(counts) // _AT_ONCE)) + 1):
        ours = some.repeat(counts[some])
        theirs = row[start[ours] + positions_within(counts[some])]
        parts, pieces = (
            np.minimum(columns[at + 1][ours], ranges[at + 1][theirs])
            - np.maximum(columns[at][ours], ranges[at][theirs])
            for at in (0, 2)
        )
        np.add.at(shared, ours, parts.clip(0) * pieces.clip(0))
    return shared


def _merged(ranges: Ints, at: int) -> Ints:
    """Columns of a key and two ranges. Those that continue each other in the range at row `at` join."""
    others = [0, 4 - at, 5 - at]
    ranges = ranges[:, sort_order(*ranges[others], ranges[at])]
    continues = (ranges[others, 1:] == ranges[others, :-1]).all(0) & (ranges[at, 1:] == ranges[at + 1, :-1])
    merged = ranges[:, np.append(True, ~continues)[: ranges.shape[1]]]
    merged[at + 1] = ranges[at + 1, np.append(~continues, True)[: ranges.shape[1]]]
    return merged


def _owners(schedule: RangedSchedule) -> Ints:
    collective = schedule.collective
    return np.full_like(schedule.order, collective.root) if collective.kind.rooted else schedule.order


def _require_few(pairs: int) -> None:
    if pairs > _MAX_PAIRS:
        raise LimitError(f"Its ranges are so scattered that checking them takes over {_MAX_PAIRS:,} steps.")


def _refuse(wrong: Bools, problem: str) -> None:
    if wrong.any():
        raise VerificationError(f"Spread {int(wrong.argmax())} {problem}.")
