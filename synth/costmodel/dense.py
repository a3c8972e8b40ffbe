"""The flows of a schedule in phases. Where all domains talk to all others, a few flows stand for them.

Within one tier, a path is a way up, a way across and a way down. So flows load every link as the real ones do
if they agree with those in what each rank sends, what each receives, and what passes between two switches.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from synth.arrays import Floats, Ints, group_rows, positions_within
from synth.errors import LimitError
from synth.schedule.phased import Flows, PhasedSchedule
from synth.schedule.railed import CROSS, RailedSchedule
from synth.schedule.ranged import RangedSchedule
from synth.topology.domains import peer_domains
from synth.topology.enclosures import Enclosure, enclosures
from synth.topology.model import Cluster

MAX_SWITCH_PAIRS = 1 << 22

_DIGIT_BITS = 3  # so many of a switch's children are paired at once, where no link joins them
_AT_ONCE = 1 << 14


@lru_cache(maxsize=1)
def flows_of(cluster: Cluster, schedule: PhasedSchedule) -> Flows:
    """Of a pass forwards. If the flows all have paths, so have all pairs that the schedule uses."""
    if isinstance(schedule, RangedSchedule):
        return schedule.flows
    assert isinstance(schedule, RailedSchedule)
    inner = schedule.inner_flows
    src, dst, chunks, connections = _crossing(cluster, schedule)
    return Flows(
        np.append(inner.phase, np.full(len(src), CROSS)),
        np.append(inner.src, src).astype(np.int64),
        np.append(inner.dst, dst).astype(np.int64),
        np.append(inner.chunks, chunks),
        np.append(inner.messages, connections),
        np.append(inner.meeting, np.full(len(src), len(inner.depth))),
        np.append(inner.depth, 1),
        np.append(inner.largest, int(schedule.crossing.max())),
        np.append(np.ones(len(inner.src)), connections),
    )


def _crossing(cluster: Cluster, schedule: RailedSchedule) -> Floats:
    """Rows of senders, receivers, chunks and connections."""
    found, pairs = [np.zeros((4, 0))], 0
    tiers = enclosures(cluster) if cluster.machine.network else []
    near = peer_domains(cluster)
    for rank, crossing in zip(schedule.rank.T, schedule.crossing, strict=True):
        domains = np.flatnonzero(rank >= 0)
        is_far = len(np.unique(near[rank[domains]])) == len(domains)  # or some pairs bypass the switches
        for parent, child, outage in _splits(tiers if is_far else [], rank[domains]):
            first, node = group_rows(parent, child, outage)
            sizes = np.bincount(parent[first])
            if (pairs := pairs + int(sizes @ sizes)) > MAX_SWITCH_PAIRS:
                raise LimitError(
                    f"Pricing this all-to-all takes over {MAX_SWITCH_PAIRS:,} pairs of switches. "
                    "Plan for a smaller group."
                )
            src, dst, *rest = _between(crossing, schedule.pattern[domains], node, sizes, child[first])
            found.append(np.array([rank[domains[src]], rank[domains[dst]], *rest]))
    return np.hstack(found)


def _splits(tiers: list[Enclosure], ranks: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Of each rank: a parent, its child, and an outage. Any two ranks part once, as children of one parent.

    The lowest tier parts all ranks, even two that share a NIC.
    """
    parent: Ints = np.zeros(len(ranks), np.int64)
    alone = np.arange(len(ranks))
    labels = [(tier.switch[ranks], tier.meshed, tier.outage[ranks]) for tier in tiers[::-1]]
    for switch, meshed, outage in [*labels, (alone, True, alone)]:
        first, own = group_rows(parent, switch)
        place = positions_within(np.bincount(parent[first]))[own]
        for shift in range(0, int(place.max(initial=0)).bit_length(), 64 if meshed else _DIGIT_BITS)[::-1]:
            child = group_rows(parent, place >> shift)[1]
            yield parent, child, outage
            parent = child


def _between(
    crossing: Floats, pattern: Ints, node: Ints, sizes: Ints, child: Ints
) -> tuple[Ints, Ints, Floats, Floats]:
    """Flows between the members of nodes that have the same parent and different children.

    Nodes are numbered by parent, and `sizes` counts each parent's. `pattern` and `node` are of each member.
    """
    counts = np.zeros((len(child), len(crossing)))
    np.add.at(counts, (node, pattern), 1)
    parent = np.arange(len(sizes)).repeat(sizes)
    ours = np.arange(len(child)).repeat(sizes[parent])
    theirs = (np.cumsum(sizes) - sizes)[parent[ours]] + positions_within(sizes[parent])
    ours, theirs = np.array([ours, theirs])[:, child[ours] != child[theirs]]
    sent = counts @ crossing
    batches = np.array_split(np.arange(len(ours)), 1 + len(ours) // _AT_ONCE)
    total = np.concatenate(
        [np.einsum("ij,ij->i", sent[ours[each]], counts[theirs[each]]) for each in batches]
    )

    def within(label: Ints) -> Floats:
        sums = np.zeros((int(label.max()) + 1, len(crossing)))
        np.add.at(sums, (label[node], pattern), 1)
        return sums[label]

    others = (within(parent) - within(child))[node]
    out, into, peers = (
        np.einsum("ij,ij->i", others, each[pattern]) for each in (crossing, crossing.T, crossing > 0)
    )
    members, by_receiver = np.argsort(node, kind="stable"), np.argsort(theirs, kind="stable")
    _, src, src_chunks = _paired(total, out[members])
    pair, dst, dst_chunks = _paired(total[by_receiver], into[members])
    by_pair = np.argsort(by_receiver[pair], kind="stable")
    at_src, at_dst, chunks = _paired(src_chunks, dst_chunks[by_pair])
    src, dst = members[src[at_src]], members[dst[by_pair][at_dst]]
    return src, dst, chunks, chunks * peers[src] / out[src]


def _paired(ours: Floats, theirs: Floats) -> tuple[Ints, Ints, Floats]:
    """Two rows of whole lengths with the same sum, laid side by side: which overlap, and by how much."""
    ends = np.cumsum(ours), np.cumsum(theirs)
    cuts = np.unique(np.concatenate([[0], *ends]))
    first, second = (np.searchsorted(each, cuts[:-1], side="right") for each in ends)
    return first, second, np.diff(cuts)
