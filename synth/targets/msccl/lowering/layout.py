"""Lays out scratch so that transfers are contiguous, and packs those over the network."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Ints, group_rows, random_words, sort_order
from synth.targets.msccl.lowering.values import BUFFER_SPAN, LAND, RESTAGE, SCRATCH, STAGE, Values
from synth.targets.msccl.program import NONE

Far = Callable[[Ints, Ints], Bools]
"""Whether each pair of ranks talks over the network."""


def follows(address: Ints, seam: int) -> Bools:
    """Whether each address comes right after the one before it.

    Once chunks are sliced, the shares of the caller's buffers, of `seam` chunks each, no longer touch.
    """
    adjacent: Bools = address == np.roll(address, 1) + 1
    if seam:
        adjacent &= (address >= SCRATCH) | (address % BUFFER_SPAN % seam != 0)
    return adjacent


@dataclass(frozen=True, eq=False)
class _Messages:
    """The values that cross between ranks, sorted by transfer and chunk."""

    row: Ints
    transfer: Ints
    first: Bools
    far: Bools  # it is one of several chunks in a transfer over the network

    @staticmethod
    def of(values: Values, far: Far) -> _Messages:
        row = np.flatnonzero((values.source != NONE) & (values.rank[values.source] != values.rank))
        sender, receiver = values.rank[values.source[row]], values.rank[row]
        columns = values.step[row], values.phase[row], sender, receiver, values.onto[row] != NONE
        leader, transfer = group_rows(*columns)
        crosses = far(sender[leader], receiver[leader]) & (np.bincount(transfer) > 1)
        order = sort_order(transfer, values.chunk[row])
        transfer = transfer[order]
        return _Messages(row[order], transfer, np.diff(transfer, prepend=-1) != 0, crosses[transfer])

    def scattered(self, address: Ints, seam: int) -> Bools:
        """Whether each belongs to a far transfer that these addresses would cut up."""
        cuts = np.bincount(self.transfer, ~(self.first | follows(address, seam)))
        scattered: Bools = self.far & (cuts[self.transfer] > 0)
        return scattered


def lay_out(values: Values, far: Far) -> Values:
    """Number each rank's scratch cells: by the first far transfer that touches them, or else the first."""
    held = np.flatnonzero(values.address >= SCRATCH)
    if not len(held):
        return values
    messages = _Messages.of(values, far)
    priority = np.arange(len(messages.row)) + np.where(messages.far, 0, len(messages.row))
    best = np.full(int(values.address.max()) + 1, 2 * len(priority))
    for touched in (messages.row, values.source[messages.row]):
        np.minimum.at(best, values.address[touched], priority)
    address = values.address[held]
    first, cell = group_rows(values.rank[held], best[address], values.chunk[held], address)
    rank = values.rank[held[first]]
    laid_out = values.address.copy()
    laid_out[held] = SCRATCH + cell - np.searchsorted(rank, rank)[cell]
    return values.but(address=laid_out)


def pack(values: Values, far: Far, seam: int) -> Values:
    """Add the copies after which `lay_out` makes each far transfer contiguous at both ends."""
    messages = _Messages.of(values, far)
    values = _land(values, messages, seam)
    messages = _Messages.of(values, far)
    address = values.address[values.source[messages.row]]
    values = _stage(values, messages, messages.scattered(address, seam) & (address < SCRATCH), STAGE)
    # A cell lies in one place only, so a transfer whose cells others have claimed needs a copy of them all.
    address = lay_out(values, far).address[values.source[messages.row]]
    return _stage(values, messages, messages.scattered(address, seam), RESTAGE)


def _land(values: Values, messages: _Messages, seam: int) -> Values:
    """Receive scattered outputs into scratch. Whoever needs them reads them there, and need not wait."""
    address = values.address[messages.row]
    row = messages.row[messages.scattered(address, seam) & (address < SCRATCH)]
    row = row[values.onto[row] == NONE]
    landed = values.copies(row).but(phase=values.phase[row], source=values.source[row])
    read_at = np.arange(len(values) + len(row))
    read_at[row] = len(values) + np.arange(len(row))
    values = values.setting(row, values[row].but(phase=LAND, source=row)) + landed
    return values.but(source=np.where(values.source == NONE, NONE, read_at[values.source]))


def _stage(values: Values, messages: _Messages, staged: Bools, phase: int) -> Values:
    """Send these from copies in scratch. Transfers of the same values share their copies."""
    if not staged.any():
        return values
    source = values.source[messages.row]
    token = random_words(len(values))[source]
    content = np.unique(np.add.reduceat(token, np.flatnonzero(messages.first)), return_inverse=True)[1]
    row = messages.row[staged]
    first, copy = group_rows(content[messages.transfer[staged]], source[staged])
    copies = values.copies(source[staged][first]).but(step=values.step[row[first]], phase=phase)
    return values.setting(row, values[row].but(source=len(values) + copy)) + copies
