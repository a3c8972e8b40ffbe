"""Gives every version a place in memory, and spells out the copies and sums that make it.

A place is written twice only where the data itself orders the writes: see `_linear`. So no step ever
waits for a send to finish reading, which RCCL under LL cannot promise, and waits follow from operands.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from synth.arrays import Bools, Ints, group_rows, positions_within, sort_order
from synth.kinds import Kind
from synth.targets.msccl.program import NONE, Buffer
from synth.targets.versions import Versions

BUFFER_SPAN = 1 << 16
"""An address is `buffer * BUFFER_SPAN + offset`. Scratch comes last, so its offsets may be larger."""
OUTPUT, SCRATCH = Buffer.OUTPUT * BUFFER_SPAN, Buffer.SCRATCH * BUFFER_SPAN

# The phases of a step. Messages that add to each other's results count up from SEND, and passes from SUM.
STAGE, RESTAGE, SEND, LAND, SUM = 0, 1, 2, 2048, 2049


@dataclass(frozen=True, eq=False)
class Values:
    """One row per chunk that is written: `source + onto`, or `source` alone, or else an input.

    It takes a message if `source` is on another rank. Operands come from earlier steps or phases, but
    for the operands of one pass over a sum, which `position` orders.
    """

    rank: Ints
    chunk: Ints
    address: Ints
    step: Ints
    phase: Ints
    position: Ints
    source: Ints
    onto: Ints
    after: Ints  # the value that moved this address's earlier content away, or NONE
    ordered: Bools  # it belongs to a sum that other ranks form too

    def __len__(self) -> int:
        return len(self.rank)

    def __getitem__(self, rows: Ints) -> Values:
        return Values(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, more: Values) -> Values:
        columns = ((getattr(self, field.name), getattr(more, field.name)) for field in fields(self))
        return Values(*(np.concatenate(pair) for pair in columns))

    def but(self, **columns: Any) -> Values:
        """The same rows with other columns. A scalar fills its column."""
        filled: dict[str, Any] = {
            name: np.full(len(self), column, np.int32) for name, column in columns.items()
        }
        return replace(self, **filled)

    def setting(self, rows: Ints, new: Values) -> Values:
        """With these rows replaced."""
        changed = self[np.arange(len(self))]
        for field in fields(self):
            getattr(changed, field.name)[rows] = getattr(new, field.name)
        return changed

    def copies(self, rows: Ints) -> Values:
        """Rows to append: a copy of each of these values, in a scratch cell of its own."""
        cell = SCRATCH + len(self) + np.arange(len(rows))
        return self[rows].but(address=cell, phase=STAGE, position=0, source=rows, onto=NONE, after=NONE)


def place(versions: Versions, in_place: bool) -> tuple[Values, Ints]:
    """The inputs and copies, with room for the sums; and for each version, the row that readers use.

    The first rows are the versions themselves. Scratch cells are named by a row until they are laid out.
    """
    row = np.arange(len(versions), dtype=np.int32)
    given, home = _homes(versions, in_place)
    initial, linear = versions.step == 0, _linear(versions)
    first = np.searchsorted(versions.slot, versions.slot)
    address = SCRATCH + np.where(linear & (versions.operands > 0), first, row)
    address = np.where((home != NONE) & (versions.final | linear), home, address)
    address = np.where(initial, given, address).astype(np.int32)
    none = np.full(len(row), NONE, np.int32)
    source = none.copy()
    source[versions.target] = versions.source

    # An input that something else will overwrite is moved away first, and read from there.
    cell = versions.rank.astype(np.int64) * SCRATCH + address
    overwriting = np.flatnonzero(versions.final & ~initial & ~linear & in_place)
    inputs = np.flatnonzero(initial & in_place)
    _, moved, writer = np.intersect1d(cell[inputs], cell[overwriting], True, return_indices=True)
    read_at, after = row.copy(), none.copy()
    read_at[inputs[moved]] = after[overwriting[writer]] = len(row) + np.arange(len(moved))
    values = Values(
        versions.rank,
        versions.chunk,
        address,
        versions.step,
        phase=np.full_like(row, SEND),
        position=np.zeros_like(row),
        source=np.where(initial, NONE, read_at[source]),
        onto=none,
        after=after,
        ordered=versions.ordered,
    )
    values += values.copies(inputs[moved])
    own = np.flatnonzero(initial & versions.final & (address != home))
    return values + values.copies(own).but(address=home[own], step=1, phase=LAND), read_at


def _homes(versions: Versions, in_place: bool) -> tuple[Ints, Ints]:
    """Where each version's chunk would be as an input, and where as an output (NONE if it is none here)."""
    collective, chunk = versions.collective, versions.chunk
    delivered = np.bincount(versions.slot, versions.final)[versions.slot] > 0
    given, home = collective.input_index(chunk), OUTPUT + collective.output_index(chunk)
    if in_place and collective.kind in (Kind.REDUCESCATTER, Kind.SCATTER):
        home = np.where((versions.rank == collective.root) | collective.kind.reduces, given, home)
    elif in_place and collective.kind is Kind.ALLTOALL:
        given = OUTPUT + given
    elif in_place:
        given = np.where(delivered, home, given)
    return given, np.where(delivered, home, NONE)


def _linear(versions: Versions) -> Bools:
    """Whether each version's slot can do with one cell: each version has one reader, and then is spent.

    That reader is the next sum. Or it is a send, and then the rank's contribution exists only in that
    message, so the complete sum cannot come back before the message has left.
    """
    sums = versions.operands > 0
    last = np.diff(versions.slot, append=-1) != 0
    readers = np.bincount(versions.source, minlength=len(versions)) + np.roll(sums, -1)
    spoils = versions.ordered | (~last & ((readers != 1) | ~(sums | (versions.step == 0))))
    linear: Bools = (
        np.bincount(versions.slot, spoils)[versions.slot] == 0
    ) & versions.collective.kind.reduces
    return linear


def add_chained_sums(values: Values, versions: Versions, read_at: Ints, sums: Bools) -> Values:
    """Form these sums message by message, each added as it arrives.

    A rank starts with the next rank's message, so that no sender is everyone's first.
    """
    target, source = (column[sums[versions.target]] for column in (versions.target, versions.source))
    if not len(target):
        return values
    rank = versions.rank[target]
    distance = (versions.rank[source] - rank) % versions.collective.ranks
    first, turn = group_rows(rank, versions.step[target], distance)
    receiver = group_rows(rank[first], versions.step[target[first]])[1]
    turn = turn - np.searchsorted(receiver, receiver)[turn]
    order = sort_order(target, turn)
    target = target[order]
    links = values[target].but(phase=SEND + turn[order], source=read_at[source[order]])
    return _chain(values, target, links, read_at[target - 1])


def add_buffered_sums(values: Values, versions: Versions, read_at: Ints, sums: Bools, most: int) -> Values:
    """Form these sums from operands that have landed, at `most` so many in one pass.

    The first operand lands where the sum will be. An ordered sum takes its operands by rank and all from
    scratch: the runtime then groups them alike on every rank, whatever order it keeps within a pass.
    """
    total, moves = np.flatnonzero(sums), sums[versions.target]
    if not len(total):
        return values
    target = np.concatenate([versions.target[moves], total])
    source = read_at[np.concatenate([versions.source[moves], total - 1])]
    own = values.rank[source] == values.rank[target]
    there = own & (values.address[source] == values.address[target])
    ordered = versions.ordered[target]
    order = sort_order(target, np.where(own & ~ordered, np.where(there, -1, 1 << 20), values.rank[source]))
    target, source, own, ordered = target[order], source[order], own[order], ordered[order]
    position = positions_within(versions.operands[total] + 1)
    head = position == 0

    lands = np.flatnonzero(~own | (ordered & (head | (values.address[source] < SCRATCH))))
    landed = values.copies(target[lands])
    landed = landed.but(
        address=np.where(head[lands], values.address[target[lands]], landed.address),
        phase=np.where(own[lands], STAGE, SEND),
        source=source[lands],
        after=np.where(head[lands], values.after[target[lands]], NONE),
    )
    source[lands] = len(values) + np.arange(len(lands))
    passes, position = np.divmod(position[~head] - 1, most)
    links = values[target[~head]].but(phase=SUM + passes, position=position, source=source[~head], after=NONE)
    return _chain(values + landed, target[~head], links, np.repeat(source[head], versions.operands[total]))


def _chain(values: Values, target: Ints, links: Values, start: Ints) -> Values:
    """Each link adds onto the one before it, or onto `start`. The last of each target becomes that row."""
    first, last = np.diff(target, prepend=-1) != 0, np.diff(target, append=-1) != 0
    row = np.where(last, target, len(values) + np.cumsum(~last) - 1)
    links = links.but(onto=np.where(first, start, np.roll(row, 1)), after=np.where(first, links.after, NONE))
    return values.setting(target[last], links[np.flatnonzero(last)]) + links[np.flatnonzero(~last)]
