"""Which rail carries which pieces of every part, and how a domain does without some of its rails.

Each rail has a *stripe* of the pieces. Where a domain's NIC on that rail is missing or slow, the domain is a
*guest* there: it takes that stripe over whatever its other NICs have to spare, and passes none of it on.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Floats, Ints, group_rows, sort_order
from synth.errors import InfeasibleError
from synth.topology.cables import LinkKind, components
from synth.topology.domains import peer_domains
from synth.topology.model import Cluster

LEAST_PIECE_BYTES = 16

_FULL = 0.97  # of the rail's usual rate, which a NIC needs to carry the stripe
_PROBES = 4  # domains against which each NIC is measured
_FINEST = 64  # pieces for each rail
_SLACK = 1.02


@dataclass(frozen=True, eq=False)
class Rails:
    """Both are [domain, rail], with near domains in neighbouring rows. A rail is a place in a domain."""

    rank: Ints  # -1 where there is none
    gbs: Floats  # to and from the other domains
    collide: bool  # whether some link is too narrow for all rails to go from one domain to the next
    is_stray: Bools  # of each domain: dead links have cut it off from the rest of its node or rack

    @staticmethod
    def of(cluster: Cluster, strays_apart: bool = False) -> Rails:
        machine = cluster.machine
        first, domain = group_rows(*(level.group for level in cluster.levels[:1:-1]), peer_domains(cluster))
        first_host = np.full(len(first), len(machine.hosts))
        np.minimum.at(first_host, domain, machine.host_of_rank)
        rail = np.unique(machine.gpu_of_rank - first_host[domain] * machine.node.gpus, return_inverse=True)[1]
        is_stray = np.zeros(len(first), bool)
        if strays_apart and machine.damaged:
            domain, is_stray = _without_strays(cluster, domain, rail)
        rank = np.full((len(is_stray), rail.max() + 1), -1)
        rank[domain, rail] = np.arange(cluster.ranks)
        gbs, sharing = (
            np.zeros(rank.shape),
            np.bincount(machine.nic_vertex_of_rank)[machine.nic_vertex_of_rank],
        )
        whole = np.flatnonzero(~is_stray)
        for probe in np.unique(whole[np.linspace(0, len(whole) - 1, _PROBES).astype(int)]):
            doubtful = (rank >= 0) & (rank[probe] >= 0) & (rank != rank[probe]) & (gbs <= _FULL * gbs.max())
            src, dst = rank[doubtful], np.broadcast_to(rank[probe], rank.shape)[doubtful]
            slowness = cluster.paths(src, dst).shares
            slowness.data /= cluster.rates_gbs[slowness.indices]
            per_gb = slowness.max(axis=1).toarray().ravel() * sharing[src]
            gbs[doubtful] = np.maximum(gbs[doubtful], np.divide(1, per_gb, out=0 * per_gb, where=per_gb > 0))
        src, dst = rank[:-1][:_PROBES], rank[1:][:_PROBES]
        both_gbs = np.minimum(gbs[:-1], gbs[1:])[:_PROBES]
        load = both_gbs[both_gbs > 0] @ cluster.paths(src[both_gbs > 0], dst[both_gbs > 0]).shares
        return Rails(rank, gbs, bool((load * _FULL > cluster.rates_gbs).any()), is_stray)


def _without_strays(cluster: Cluster, domain: Ints, rail: Ints) -> tuple[Ints, Bools]:
    """Each rank's domain, where only live links join GPUs; and which domains are strays.

    A stray needs its rail on all other members of its ring, so it goes amid the longest row of such domains.
    """
    machine, cables = cluster.machine, cluster.machine.cables
    live = (cables.kind != LinkKind.NETWORK) & (cables.gbs > 0)
    joined = components(machine.vertices, cables.a[live], cables.b[live])[machine.vertex_of_rank]
    first, part = group_rows(domain, joined)
    home, domains = domain[first], int(domain.max()) + 1
    is_stray = np.ones(len(first), bool)
    is_stray[sort_order(home, -np.bincount(part))[group_rows(home)[0]]] = False
    has_rail = np.zeros((rail.max() + 1, domains + 2), bool)
    has_rail[rail, domain + 1] = ~is_stray[part]
    for stray in np.flatnonzero(is_stray):
        gaps = np.flatnonzero(~has_rail[rail[first[stray]]])
        longest = np.diff(gaps).argmax()
        home[stray] = (gaps[longest] + gaps[longest + 1]) // 2 - 1
    order = sort_order(home.clip(0))
    return np.argsort(order)[part], is_stray[order]


@dataclass(frozen=True, eq=False)
class Stripes:
    edges: Ints  # rail r has the pieces from edges[r] to edges[r + 1]
    is_full: Bools  # [domain, rail]: its NIC has the usual rate
    carries: Bools  # [domain, rail]: it is no guest
    guests: Ints  # rows of: domain, the stripe's rail, the rail that it uses instead, first piece, end piece

    @staticmethod
    def of(rails: Rails, passes: int, most_pieces: int, source: int | None) -> Stripes:
        """`passes` is 2 if a stripe also runs backwards. `source` is a domain that has all data already."""
        usual_gbs = np.quantile(rails.gbs[~rails.is_stray], 0.75, axis=0, method="higher")
        if not usual_gbs.any():
            raise InfeasibleError("No rail joins most of the nodes. Choose the same GPUs of each node.")
        gbs = np.minimum(rails.gbs, usual_gbs) / max(usual_gbs.sum(), 1e-300)
        weight = usual_gbs / max(usual_gbs.sum(), 1e-300)
        is_full = (gbs >= _FULL * weight) & (gbs > 0)
        carries = is_full & ~rails.is_stray[:, None]
        if source is not None:
            carries[source] = False
        hurt = np.flatnonzero((~carries & (weight > 0)).any(1))
        is_plain = not len(hurt) and np.ptp(weight[weight > 0]) < 1e-9
        pieces = min(int((weight > 0).sum()) * (1 if is_plain else _FINEST), most_pieces)
        edges = cut(weight, pieces)
        pace = passes * _SLACK / gbs.sum(1).mean()  # what all domains together can keep
        borrowed = np.zeros(len(weight))
        guests: list[Ints] = [np.zeros((0, 5), np.int64)]
        for domain in hurt[np.argsort(gbs[hurt].sum(1), kind="stable")]:
            spare = _spare(carries, domain, gbs[domain], np.diff(edges) / pieces, passes, pace, borrowed)
            borrowed += spare
            guests.append(_guest_ranges(int(domain), edges, ~carries[domain], spare))
        return Stripes(edges, is_full, carries, np.concatenate(guests))


def _spare(
    carries: Bools, domain: int, gbs: Floats, weight: Floats, passes: int, pace: float, borrowed: Floats
) -> Floats:
    """What each NIC adds to its stripe, so that all end together.

    A guest's stripe crosses its NICs once, whatever the passes. So a domain that lags gives up stripes.
    """
    own = carries[domain]
    for rail in np.argsort(borrowed, kind="stable") if passes > 1 else ():
        if (weight * np.where(own, passes, 1)).sum() <= pace * gbs.sum():
            break
        own[rail] &= carries[:, rail].sum() < 2
    load, wanted = passes * weight * own, (weight * ~own).sum()
    if not gbs.any():
        raise InfeasibleError("A node has no NIC left on any rail that most nodes have.")
    busy = gbs > 0
    while (spare := busy * (gbs * (wanted + load[busy].sum()) / gbs[busy].sum() - load)).min() < -1e-12:
        busy &= spare >= 0
    return np.asarray(spare.clip(0))


def _guest_ranges(domain: int, edges: Ints, is_guest: Bools, spare: Floats) -> Ints:
    """The guest stripes, end to end, cut in proportion to `spare`."""
    stripe_ends = np.cumsum(np.diff(edges) * is_guest)
    rail_ends = cut(spare, int(stripe_ends[-1]))[1:]
    cuts = np.unique([0, *stripe_ends, *rail_ends])
    stripe, rail = (np.searchsorted(ends, cuts[:-1], side="right") for ends in (stripe_ends, rail_ends))
    first = edges[stripe + 1] - stripe_ends[stripe] + cuts[:-1]
    return np.stack([0 * first + domain, stripe, rail, first, first + np.diff(cuts)], 1)


def cut(weight: Floats, count: int) -> Ints:
    return np.asarray(np.rint(np.append(0, np.cumsum(weight)) / max(weight.sum(), 1e-300) * count), np.int64)
