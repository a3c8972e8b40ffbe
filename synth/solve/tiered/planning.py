"""The phases of a tiered schedule.

1. Each domain spreads its own parts within itself.
2. Guests hand theirs to the domains that stand in for them, which spread them within themselves.
3. Each rail's rings spread its stripe among the domains that carry it.
4. Those spread it within themselves.
5. Many of them each give a little of it to every guest, which spreads it within itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np

from synth.arrays import Ints, sort_order
from synth.collective import Collective
from synth.costmodel.dense import flows_of
from synth.costmodel.links import busiest_link
from synth.errors import InfeasibleError, TopologyError
from synth.kinds import Kind
from synth.schedule.phased import PhasedSchedule
from synth.schedule.ranged import KINDS
from synth.solve.tiered.building import Builder, SolveDomain
from synth.solve.tiered.exchange import railed_schedule
from synth.solve.tiered.rings import Grid, holders, tiers
from synth.solve.tiered.stripes import LEAST_PIECE_BYTES, Rails, Stripes
from synth.topology.domains import peer_domains
from synth.topology.enclosures import enclosures
from synth.topology.model import Cluster

TIERED_KINDS = (*KINDS, Kind.ALLTOALL)

_RADIX = 32  # a stand-in sends a ring's share more; and every member of a ring adds a hop
_QUICK_RADICES, _QUICK_RANKS = (8, 2), 1 << 13  # for small messages, on clusters that afford more tries
_WIDEST = 128
_HELPERS = 48  # for one whole stripe of a guest
_ROOT_PARTS = 4 * _RADIX  # more would share the outer rings better, but cost the root more messages


def tiered_schedules(
    cluster: Cluster, kind: Kind, root: int, size_bytes: int, solve_domain: SolveDomain
) -> Iterator[PhasedSchedule]:
    """Rings that keep to the pods and regions, or that ignore them; then shorter ones."""
    if kind is Kind.ALLTOALL:
        _require_paths(cluster, railed := railed_schedule(cluster, size_bytes))
        yield railed
        return
    rails = Rails.of(cluster, strays_apart=True)
    domains, some_rank = len(rails.rank), rails.rank.max(1)
    far = [level.group[some_rank] for level in cluster.levels[2:] if level.name != "leaf"]
    is_roomy = bool(far) and np.bincount(far[0]).max() >= _RADIX / 2
    layouts = [far, []] if is_roomy else [[], far] if far else [[]]
    radices = (
        _RADIX,
        *(radix for radix in _QUICK_RADICES if radix < domains and cluster.ranks <= _QUICK_RANKS),
    )
    source = int(np.nonzero(rails.rank == root)[0][0]) if kind.rooted else None
    most_pieces = max(1, size_bytes // (_ROOT_PARTS if kind.rooted else cluster.ranks) // LEAST_PIECE_BYTES)
    stripes = Stripes.of(rails, 2 if kind is Kind.ALLREDUCE else 1, most_pieces, source)
    outer_radix = 2 if kind is Kind.ALLREDUCE else 4  # few messages, or few phases to work out
    outer_radix = max(outer_radix, _peers_needed(cluster))
    solve_once = cache(lambda members: solve_domain(np.array(members)))
    refusals = []
    for radix, groups in product(radices, layouts):
        builder = Builder(cluster, rails.rank, lambda members: solve_once(tuple(members.tolist())))
        phases = _Phases(builder, rails, stripes, Grid.of(groups, domains, (radix, outer_radix)), source)
        try:
            order = phases.build(root, loads_both_ways=kind is Kind.ALLREDUCE)
            split = int(stripes.edges[-1]) * (1 if kind.shared_out else len(order))
            collective = Collective(kind, cluster.ranks, split, root)
            schedule = builder.schedule(f"tiered-rings{radix}", collective, order)
            _require_paths(cluster, schedule)
        except InfeasibleError as refusal:
            refusals.append(refusal)
        else:
            yield schedule
    if len(refusals) == len(radices) * len(layouts):
        raise refusals[0]


def _require_paths(cluster: Cluster, schedule: PhasedSchedule) -> None:
    """Tiers are laid out by the rates of NICs, and may miss a dead link between switches."""
    try:
        busiest_link(cluster, schedule)  # keeps its routes for pricing
    except TopologyError as error:
        flows = flows_of(cluster, schedule)
        at = cluster.paths(flows.src, flows.dst).reachable.argmin()
        raise InfeasibleError(
            f"Dead links leave no path from {cluster.rank_name(int(flows.src[at]))} to "
            f"{cluster.rank_name(int(flows.dst[at]))}, and a plan for so many GPUs cannot relay between "
            "them. Mend the links, or drain the nodes behind them."
        ) from error


def _peers_needed(cluster: Cluster) -> int:
    """Where groups are linked in pairs: a size for rings of groups whose links keep up with a domain."""
    nics, _, *groups = enclosures(cluster)
    if not groups or not groups[0].meshed or not (exit_gbs := np.median(groups[0].exit_gbs)):
        return 0
    domain_gbs = np.median(nics.exit_gbs) * np.bincount(peer_domains(cluster)).max()
    return int(min(3 * domain_gbs * len(np.unique(groups[0].switch)) / exit_gbs, _WIDEST))


class _Phases:
    def __init__(
        self, builder: Builder, rails: Rails, stripes: Stripes, grid: Grid, source: int | None
    ) -> None:
        """The parts of a root's message start in the first cells."""
        self.builder, self.rails, self.stripes, self.grid, self.source = builder, rails, stripes, grid, source
        self.domain, self.rail = np.nonzero(rails.rank >= 0)
        cell = (
            grid.cell[self.domain] if source is None else np.arange(min(math.prod(grid.shape), _ROOT_PARTS))
        )
        self.order = sort_order(grid.sorting_key(cell))
        self.keys, self.parts = grid.sorting_key(cell)[self.order], len(cell)
        self.own = np.array(
            [np.searchsorted(self.keys, grid.sorting_key(grid.cell) + side) for side in (0, 1)]
        ) * (source is None)
        if not stripes.carries[:, np.diff(stripes.edges) > 0].any(0).all():
            raise InfeasibleError("A rail has no healthy NIC outside the root's node.")

    def build(self, root: int, loads_both_ways: bool) -> Ints:
        """Returns the order of the parts."""
        builder, rank, edges = self.builder, self.rails.rank, self.stripes.edges
        if self.source is None:
            part = np.argsort(self.order)
            builder.within(self.domain, self.rail, (part, part + 1, 0, edges[-1]))
        else:
            builder.from_root(root, self.parts, int(edges[-1]))
        held = holders(self.grid, self.stripes.carries & (np.diff(edges) > 0))
        early = self._hand_over(held[-1].reshape(len(held[-1]), -1))
        leaves = (level.group[rank.max(1)] for level in builder.cluster.levels if level.name == "leaf")
        leaf = next(leaves, np.arange(len(rank)))
        for tier in tiers(self.grid, held, self.keys, self.rails.collide, leaf):
            members, rail = rank[tier.domains, tier.rail.repeat(tier.sizes)], tier.rail[tier.ring]
            builder.around(
                members,
                tier.sizes,
                tier.ring,
                tier.place,
                (tier.first_part, tier.end_part, edges[rail], edges[rail + 1]),
            )
        self._spread_stripes(early)
        self._feed_guests(loads_both_ways)
        return self.order if self.source is not None else rank[self.domain, self.rail][self.order]

    def _hand_over(self, stand_in: Ints) -> Ints:
        """Returns what that leaves with the stand-ins, as rows of domain, rail, first part and end part."""
        guests, rank = self.stripes.guests, self.rails.rank
        if self.source is None:
            cell, (first, end) = self.grid.cell[guests[:, 0]], self.own[:, guests[:, 0]]
        else:
            guests = guests[guests[:, 0] == self.source].repeat(self.parts, axis=0)
            first = np.arange(len(guests)) % self.parts
            cell, end = self.order[first], first + 1
        guest, stripe, rail, first_piece, end_piece = guests.T.copy()
        host = stand_in[stripe, cell]
        for row in np.flatnonzero(~self.stripes.is_full[host, rail]):
            shared_gbs = self.rails.gbs[guest[row]] * self.stripes.is_full[host[row]]
            if not shared_gbs.any():
                ours, theirs = (self._name(domain[row]) for domain in (guest, host))
                raise InfeasibleError(
                    f"The domains of {ours} and {theirs} have no healthy rail in common, which a plan for so "
                    "many GPUs needs. Drain one of them."
                )
            rail[row] = np.roll(np.flatnonzero(shared_gbs == shared_gbs.max()), row)[0]
        ranges = first, end, first_piece, end_piece
        self.builder.between(rank[guest, rail], rank[host, rail], ranges)
        self.builder.within(host, rail, ranges)
        return np.unique([host, stripe, first, end], axis=1)

    def _name(self, domain: int) -> str:
        return self.builder.cluster.rank_name(int(self.rails.rank[domain].max()))

    def _spread_stripes(self, early: Ints) -> None:
        """All parts but those that the domain has."""
        domain, rail = np.nonzero(self.stripes.carries)
        none = 0 * domain
        known = np.hstack(
            [
                early,
                [domain, rail, *self.own[:, domain]],
                [domain, rail, none, none],
                [domain, rail, none + self.parts, none + self.parts],
            ]
        )
        domain, rail, first, end = known[:, sort_order(*known)]
        edges = self.stripes.edges
        self.builder.within(domain[1:], rail[1:], (end[:-1], first[1:], edges[rail[1:]], edges[rail[1:] + 1]))

    def _feed_guests(self, loads_both_ways: bool) -> None:
        """The least loaded carriers help, and among those the nearest."""
        stripes, rank = self.stripes, self.rails.rank
        guests = stripes.guests[stripes.guests[:, 0] != self.source]
        load, widest = np.zeros(rank.shape[::-1]), np.diff(stripes.edges).max()
        np.add.at(load, (guests[:, 2], guests[:, 0]), (guests[:, 4] - guests[:, 3]) * loads_both_ways)
        load += widest * (1 + loads_both_ways) * stripes.carries.T
        can_help, is_full, rows = (
            stripes.carries.T.copy(),
            stripes.is_full.T.copy(),
            [np.zeros((4, 0), np.int64)],
        )
        for number in np.argsort(guests[:, 3] - guests[:, 4], kind="stable"):
            guest, stripe, rail, first_piece, end_piece = guests[number].tolist()
            able = np.flatnonzero(can_help[stripe] & is_full[rail])
            if not len(able):
                raise InfeasibleError("No node has both a rail that another lacks and one that it has.")
            count = min(len(able), math.ceil(_HELPERS * (end_piece - first_piece) / widest))
            badness = load[rail, able] + np.abs(able - guest - 0.25) / len(rank) / 1024
            helpers = np.sort(able[np.argpartition(badness, count - 1)[:count]])
            load[rail, helpers] += (end_piece - first_piece) / count
            cuts = np.arange(count + 1) * self.parts // count
            rows.append(np.array([0 * helpers + number, helpers, cuts[:-1], cuts[1:]]))
        number, helper, first, end = np.hstack(rows)
        guest, _, rail, first_piece, end_piece = guests[number].T
        ranges = *self._without_own(guest, first, end), np.tile(first_piece, 2), np.tile(end_piece, 2)
        self.builder.between(np.tile(rank[helper, rail], 2), np.tile(rank[guest, rail], 2), ranges)
        guest, _, rail, first_piece, end_piece = np.tile(guests.T, 2)
        self.builder.within(
            guest, rail, (*self._without_own(guests[:, 0], 0, self.parts), first_piece, end_piece)
        )

    def _without_own(self, domain: Ints, first: Ints | int, end: Ints | int) -> tuple[Ints, Ints]:
        """The ranges before each domain's own parts, and then those after them."""
        low, high = self.own[:, domain]
        return np.append(first + 0 * low, np.maximum(first, high)), np.append(
            np.minimum(end, low), end + 0 * low
        )
