"""An all-to-all by rails: one rule for each pair of patterns, where a pattern is a kind of domain."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.arrays import Floats, Ints, group_rows, positions_within
from synth.collective import Collective
from synth.errors import VerificationError
from synth.kinds import Kind
from synth.schedule.model import Moves
from synth.schedule.phased import NO_MEMBER, ROOT, Columns, Flows, PhasedSchedule, require_listable

MAX_INNER_PAIRS = 1 << 21  # of ranks that share a domain
MAX_RULES = 1 << 22  # pairs of patterns, times rails

GATHER, CROSS, SCATTER = range(3)


@dataclass(frozen=True, eq=False)
class Shares(Columns):
    """In each row: from the domains of one pattern to those of another, a range of slots takes a rail."""

    src: Ints
    dst: Ints
    rail: Ints
    first_slot: Ints
    end_slot: Ints


class RailedSchedule(PhasedSchedule):
    """All healthy domains have one pattern, and each way of being hurt or part-filled is another.

    What one rank sends to a domain is numbered as *slots*: member by member, each with `split` pieces. A slot
    goes up a tree to the sender's neighbour on its rail, crosses in one message with all that these two
    domains exchange there, and goes down a tree to its member. Within a domain, it only goes up a tree.
    """

    rank: Ints  # [domain, rail]: -1 where there is none
    pattern: Ints  # of each domain
    shares: Shares

    def __init__(
        self, algorithm: str, collective: Collective, rank: Ints, pattern: Ints, parents: Ints, shares: Shares
    ) -> None:
        """`parents` has a tree for each pattern and rail, rooted there. Its members are the rails."""
        self._keep(
            algorithm=algorithm,
            collective=collective,
            rank=rank,
            pattern=pattern,
            parents=parents,
            shares=shares,
        )

    @property
    def rows(self) -> int:
        return len(self.shares.rail) + self.rank.size

    @property
    def columns(self) -> tuple[Ints, ...]:
        return self.rank, self.pattern, self.parents, *self.shares.columns

    @property
    def rails(self) -> int:
        return int(self.rank.shape[1])

    @cached_property
    def present(self) -> Ints:
        """[pattern, rail]: 1 where its domains have a member."""
        return (self.rank[group_rows(self.pattern)[0]] >= 0).astype(np.int64)

    @cached_property
    def first_steps(self) -> Ints:
        depth = int(self.depths.max())
        return np.array([0, depth, depth + 1, depth + 1 + depth * (self.inner_flows.phase == SCATTER).any()])

    @cached_property
    def crossing(self) -> Floats:
        """[rail, pattern, pattern]: the chunks that one domain sends to another."""
        shares, crossing = self.shares, np.zeros((self.rails, len(self.present), len(self.present)))
        chunks = (shares.end_slot - shares.first_slot) * self.present.sum(1)[shares.src]
        np.add.at(crossing, (shares.rail, shares.src, shares.dst), chunks)
        return crossing

    @cached_property
    def inner_flows(self) -> Flows:
        """Of the phases within domains. All that takes one link in a phase is one transfer."""
        shares, present, split, rails = self.shares, self.present, self.collective.split, self.rails
        counts, sizes = np.bincount(self.pattern), present.sum(1)
        peers = counts - np.eye(len(counts))  # [pattern, pattern]: other domains
        gathered = np.einsum("rab,ab->ar", self.crossing, peers) / sizes[:, None] + split
        up = gathered[:, :, None] * present[:, :, None] * present[:, None]
        row, member, _, length = self._by_member()
        senders = (peers[shares.dst, shares.src] * sizes[shares.src])[row]
        cell = (shares.dst[row] * rails + shares.rail[row]) * rails + member
        down = np.bincount(cell, senders * length, up.size)

        sent = np.zeros((2, len(counts), rails, rails))
        for phase, chunks in zip((0, 1), (up.ravel(), down), strict=True):
            for at, near, far, _ in self._hops(*np.divmod(np.arange(up.size), rails)):
                np.add.at(sent[phase], (at // rails**2, *((near, far) if phase else (far, near))), chunks[at])
        pattern, way, src, dst = np.nonzero(sent.swapaxes(0, 1))
        domain, row = _matches(self.pattern, pattern)
        depth = self.depths.reshape(len(counts), -1).max(1)
        return Flows(
            np.where(way[row], SCATTER, GATHER),
            self.rank[domain, src[row]],
            self.rank[domain, dst[row]],
            sent[way, pattern, src, dst][row],
            np.ones(len(row)),
            2 * domain + way[row],
            depth[self.pattern].repeat(2),
            sent.max((2, 3)).T[self.pattern].ravel().astype(np.int64),
        )

    @cached_property
    def moves(self) -> Moves:
        """All of them, if they are few enough."""
        ranks, split, rails = self.collective.ranks, self.collective.split, self.rails
        require_listable(2 * self.collective.chunks)
        shares, (row, member, first_piece, length) = self.shares, self._by_member()
        row, member = row.repeat(length), member.repeat(length)
        piece, rank = first_piece.repeat(length) + positions_within(length), self.rank
        here, there = np.nonzero(1 - np.eye(len(rank)))
        pair, at = _matches(
            self.pattern[here] * len(rank) + self.pattern[there], (shares.src * len(rank) + shares.dst)[row]
        )
        far = np.array([here[pair], there[pair], shares.rail[row[at]], member[at], piece[at]])
        domain, goal, piece = np.nonzero((rank >= 0)[:, :, None].repeat(split, 2))
        slots = np.hstack([far, [domain, domain, goal, goal, piece]])
        slot, origin = np.nonzero(rank[slots[0]] >= 0)
        here, there, rail, goal, piece = slots[:, slot]
        chunk = (rank[here, origin] * ranks + rank[there, goal]) * split + piece

        cross = int(self.first_steps[CROSS])
        parts = [Moves.of(cross, rank[here, rail], rank[there, rail], chunk)[here != there]]
        for at, near, far, depth in self._hops(self.pattern[here] * rails + rail, origin):
            parts.append(Moves.of(cross - depth, rank[here[at], far], rank[here[at], near], chunk[at]))
        for at, near, far, depth in self._hops(self.pattern[there] * rails + rail, goal):
            parts.append(Moves.of(cross + depth, rank[there[at], near], rank[there[at], far], chunk[at]))
        return Moves.join(parts)

    def _by_member(self) -> tuple[Ints, Ints, Ints, Ints]:
        """The shares, cut where a member's slots end: row, the member's rail, first piece, and pieces."""
        shares, split = self.shares, self.collective.split
        first = shares.first_slot // split
        count = (shares.end_slot - 1) // split - first + 1
        row = np.arange(len(count)).repeat(count)
        start = (first[row] + positions_within(count)) * split
        low, high = (shares.first_slot[row] - start).clip(0), (shares.end_slot[row] - start).clip(0, split)
        member = np.argsort(1 - self.present, axis=1, kind="stable")[shares.dst[row], start // split]
        return row, member, low, high - low

    def _hops(self, tree: Ints, member: Ints) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
        """Each hop from members to roots: positions in the arguments, parents, children, their depths."""
        at = np.arange(len(tree))
        for _ in range(min(int(self.depths.max()), self.rails)):
            more = self.parents[tree[at], member] >= 0
            at, member = at[more], member[more]
            yield at, (parent := self.parents[tree[at], member]), member, self.depths[tree[at], member]
            member = parent


def _matches(ours: Ints, theirs: Ints) -> tuple[Ints, Ints]:
    """All pairs of positions that hold equal keys."""
    order = np.argsort(theirs, kind="stable")
    start, end = (np.searchsorted(theirs[order], ours, side) for side in ("left", "right"))
    at = np.arange(len(ours)).repeat(end - start)
    return at, order[start[at] + positions_within(end - start)]


def check_railed(schedule: RailedSchedule) -> None:
    """Every chunk arrives if each has one rail that both its domains have, and each tree spans its domain."""
    collective, rank, pattern, shares = schedule.collective, schedule.rank, schedule.pattern, schedule.shares
    if collective.kind is not Kind.ALLTOALL:
        raise VerificationError(f"Only an all-to-all goes by rails, and this is a {collective.kind}.")
    if not np.array_equal(np.sort(rank[rank >= 0]), np.arange(collective.ranks)) or (rank.max(1) < 0).any():
        raise VerificationError("The domains do not hold each rank once.")
    present, rails = schedule.present > 0, schedule.rails
    if pattern.max() >= len(present) or (present[pattern] != (rank >= 0)).any():
        raise VerificationError("A pattern has no domain, or domains with different rails.")

    is_member = (present[:, :, None] & present[:, None]).reshape(-1, rails)
    is_root = is_member & np.tile(np.eye(rails, dtype=bool), (len(present), 1))
    parents = schedule.parents
    if (
        parents.shape != is_member.shape
        or parents.max() >= rails
        or ((parents != NO_MEMBER) != is_member).any()
        or ((parents == ROOT) != is_root).any()
        or not np.take_along_axis(is_member, parents.clip(0), 1)[parents >= 0].all()
        or schedule.depths.max() >= rails
    ):
        raise VerificationError("A tree does not lead from its rail to all members of its domains.")

    if max(shares.src.max(initial=0), shares.dst.max(initial=0)) >= len(present):
        raise VerificationError("A share names a pattern that does not exist.")
    rail = shares.rail.clip(0, rails - 1)
    if not ((shares.rail < rails) & present[shares.src, rail] & present[shares.dst, rail]).all():
        raise VerificationError("A share takes a rail that one of its patterns lacks.")
    slots = present.sum(1) * collective.split
    slots = (slots * (np.bincount(pattern) - np.eye(len(slots), dtype=np.int64) > 0)).ravel()
    pair, start = shares.src * len(present) + shares.dst, np.cumsum(slots) - slots
    order = np.argsort(start[pair] + shares.first_slot, kind="stable")
    first, end = ((start[pair] + slot)[order] for slot in (shares.first_slot, shares.end_slot))
    is_inside = (shares.first_slot < shares.end_slot) & (shares.end_slot <= slots[pair])
    if not is_inside.all() or not np.array_equal(np.append(first, slots.sum()), np.append(0, end)):
        raise VerificationError("The shares do not give one rail to each slot between two domains.")
