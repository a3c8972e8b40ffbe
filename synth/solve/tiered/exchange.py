"""An all-to-all by rails. Domains that are alike share a pattern, so the work grows with the faults."""

from __future__ import annotations

import numpy as np
from scipy.sparse.csgraph import shortest_path

from synth.arrays import Bools, Floats, Ints, group_rows
from synth.collective import Collective
from synth.errors import InfeasibleError, LimitError
from synth.kinds import Kind
from synth.schedule.phased import NO_MEMBER, ROOT
from synth.schedule.railed import MAX_INNER_PAIRS, MAX_RULES, RailedSchedule, Shares
from synth.solve.tiered.stripes import LEAST_PIECE_BYTES, Rails
from synth.topology.enclosures import enclosures
from synth.topology.model import Cluster

_PIECES = 256
_RATE_STEPS = 200  # rates closer than one in so many are alike
_ROUNDS = 60


def railed_schedule(cluster: Cluster, size_bytes: int) -> RailedSchedule:
    rails = Rails.of(cluster)
    rank, present = rails.rank, rails.rank >= 0
    if rank.size * rank.shape[1] > MAX_INNER_PAIRS:
        raise LimitError(
            f"Without symmetry, an all-to-all in domains of {rank.shape[1]} GPUs is limited to "
            f"{MAX_INNER_PAIRS // rank.shape[1]:,} GPUs. Plan for a smaller group."
        )
    gbs, outage = _usable(cluster, rails)
    steps = np.ceil(gbs / max(gbs.max(), 1e-300) * _RATE_STEPS - 1e-6).astype(np.int64)
    host = np.where(present, cluster.machine.host_of_rank[rank], -1)
    hurt = np.where(np.isin(host, list(cluster.machine.damaged)), host, -1).max(1)
    first, pattern = group_rows(hurt, *present.T, *steps.T, *outage.T)
    if len(first) ** 2 * rank.shape[1] > MAX_RULES:
        raise LimitError(
            f"The domains are hurt in {len(first):,} different ways, and an all-to-all on {rank.shape[1]} "
            f"rails is limited to {int((MAX_RULES / rank.shape[1]) ** 0.5):,}. Drain some, or plan for fewer."
        )
    is_plain = present.all() and np.ptp(steps) == 0
    split = 1 if is_plain else int(np.clip(size_bytes // cluster.ranks // LEAST_PIECE_BYTES, 1, _PIECES))
    counts, sizes = np.bincount(pattern), present[first].sum(1)
    peers = counts - np.eye(len(first))
    usable = _joined(cluster, rank, pattern, (steps[first] > 0) & present[first]) & (peers > 0)[:, :, None]
    for pair in np.argwhere((usable.sum(2) == 0) & (peers > 0))[:1]:
        ours, theirs = (cluster.machine.hosts[host[pattern == pair[at]][-at].max()] for at in (0, 1))
        raise InfeasibleError(
            f"{ours} and {theirs} have no rail on which they reach each other, which an all-to-all on so "
            "many GPUs needs. Drain one of them."
        )
    weights = _balanced(usable, gbs[first], peers * sizes * sizes[:, None])
    shares = _shares(weights, present[first], split)
    collective = Collective(Kind.ALLTOALL, cluster.ranks, split)
    return RailedSchedule("tiered-rails", collective, rank, pattern, _trees(cluster, rank[first]), shares)


def _usable(cluster: Cluster, rails: Rails) -> tuple[Floats, Ints]:
    """[domain, rail]: its rate, or its part of a narrower switch above it; and which lanes it has lost."""
    domain, rail = np.nonzero(rails.gbs > 0)
    gbs, ranks, tiers = rails.gbs.copy(), rails.rank[domain, rail], enclosures(cluster)
    on_rail = np.bincount(rail)[rail]
    for tier in tiers[1:]:
        switch, group = group_rows(tier.switch[ranks])[1], group_rows(tier.switch[ranks], rail)[1]
        leaving = np.bincount(switch, 1 - np.bincount(group)[group] / on_rail)[switch]
        part_gbs = np.divide(
            tier.exit_gbs[ranks], leaving, out=np.full(len(ranks), np.inf), where=leaving > 0
        )
        gbs[domain, rail] = np.minimum(gbs[domain, rail], part_gbs)
    return gbs, np.where(gbs > 0, tiers[-1].outage[rails.rank], -1)


def _joined(cluster: Cluster, rank: Ints, pattern: Ints, alive: Bools) -> Bools:
    """[pattern, pattern, rail]. Two ends that are alive have a path, unless lanes are dead above them."""
    joined = alive[:, None] & alive[None]
    first, last = group_rows(pattern)[0], len(pattern) - 1 - group_rows(pattern[::-1])[0]
    outage = enclosures(cluster)[-1].outage[rank[first]]
    ours, theirs, rail = np.nonzero(joined)
    some, kind = group_rows(outage[ours, rail], outage[theirs, rail], rail)
    src, dst = rank[first[ours[some]], rail[some]], rank[last[theirs[some]], rail[some]]
    joined[ours, theirs, rail] = cluster.paths(src, dst).reachable[kind]
    return joined


def _balanced(usable: Bools, gbs: Floats, demand: Floats) -> Floats:
    """[pattern, pattern, rail]: shares with which each domain's rails all finish together (Sinkhorn)."""
    pull = gbs / gbs.max()
    for _ in range(_ROUNDS):
        total = np.einsum("abr,ar,br->ab", usable, pull, pull).clip(1e-300)
        load = np.einsum("abr,ab,br->ar", usable, demand / total, pull) * pull
        fair = gbs * (load > 0)
        fair *= (load.sum(1) / fair.sum(1))[:, None]
        pull *= np.sqrt(np.divide(fair, load, out=np.ones_like(load), where=load > 0))
        pull = (pull / pull.max(1, keepdims=True)).clip(1e-6)
    weights = usable * pull[:, None] * pull[None]
    return np.asarray(weights / weights.sum(2, keepdims=True).clip(1e-300))


def _shares(weights: Floats, present: Bools, split: int) -> Shares:
    """A rail keeps what it can of its own member's slots, which then need no last hop."""
    src, dst = np.nonzero(weights.any(2))
    rails, slots = present.shape[1], present[dst] * split
    ends = np.rint(np.cumsum(weights[src, dst], axis=1) * slots.sum(1, keepdims=True)).astype(np.int64)
    quota = np.diff(ends, axis=1, prepend=0)
    kept, start = np.minimum(quota, slots).ravel(), (np.cumsum(slots, axis=1) - slots).ravel()
    given, taken = np.cumsum(slots.ravel() - kept), np.cumsum(quota.ravel() - kept)
    cuts = np.unique(np.concatenate([[0], given, taken]))
    giver, taker = (np.searchsorted(each, cuts[:-1], side="right") for each in (given, taken))
    keeper, dealt = np.flatnonzero(kept), start[giver] + split - given[giver] + cuts[:-1]
    pair, rail = np.divmod(np.append(keeper, taker), rails)
    first = np.append(start[keeper], dealt)
    return Shares(src[pair], dst[pair], rail, first, first + np.append(kept[keeper], np.diff(cuts)))


def _trees(cluster: Cluster, rank: Ints) -> Ints:
    """For each of these domains and each rail: the ways there that take a byte the least time."""
    domain, ours, theirs = np.nonzero((rank >= 0)[:, :, None] & (rank >= 0)[:, None])
    slowness = cluster.paths(rank[domain, ours], rank[domain, theirs]).shares
    slowness.data /= cluster.rates_gbs[slowness.indices]
    cost = np.zeros((*rank.shape, rank.shape[1]))
    cost[domain, ours, theirs] = slowness.max(axis=1).toarray().ravel()
    parents = np.array([shortest_path(each, return_predecessors=True)[1] for each in cost], np.int64)
    if (apart := (parents[domain, ours, theirs] < 0) & (ours != theirs)).any():
        stray = cluster.rank_name(int(np.bincount(rank[domain, ours][apart]).argmax()))
        raise InfeasibleError(
            f"Dead links cut {stray} off from other GPUs of its domain, and an all-to-all on so many GPUs "
            "cannot relay between them. Drain it."
        )
    parents[parents < 0] = NO_MEMBER
    parents[domain, ours, ours] = ROOT
    return parents.reshape(-1, rank.shape[1])
