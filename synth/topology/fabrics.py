"""Generated fabrics, whose paths follow from their layout without any search.

One link stands for a whole bundle, such as all uplinks of a leaf in all planes, and one vertex for all
spines of a group. Faults and source routes still see each plane and spine, as a *lane* of the bundle.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Bools, Floats, Ints, group_rows, positions_within
from synth.topology.cables import Cables, LinkKind, Tier
from synth.topology.documents import WordError, about
from synth.topology.layout import Layout, lay_out
from synth.topology.network import Lane, Ports, Route, Streams
from synth.topology.outages import lane_shares
from synth.topology.routing import Loads
from synth.topology.schema import MAX_LINKS, Fabric
from synth.units import parse_rate, parse_time


@dataclass(frozen=True, eq=False)
class Generated:
    """Its vertices are the leaves, the groups and the regions' cores. *Trunks* are the cables among them."""

    layout: Layout
    ports: Ports
    trunks: Cables  # healthy, between vertices that count from the first leaf
    port_share: Floats  # [port, plane]: what faults in the network have left
    trunk_share: Floats  # [trunk, plane, spine]
    _known_hops: dict[tuple[int, int], list[tuple[Lane, str, str]]] = field(default_factory=dict)

    @cached_property
    def port_gbs(self) -> Floats:
        """[port, plane]"""
        node, planes = self.ports.node, self.layout.planes
        rail_gbs = np.einsum("knp,n,nr->krp", self.ports.nic_share, node.nic_gbs, node.nics_in_rail)
        gbs: Floats = rail_gbs.reshape(-1, planes) * self.port_share / planes
        return gbs

    @cached_property
    def cables(self) -> Cables:
        first, trunks = self.ports.first_switch, self.trunks.scaled(self.trunk_share.mean((1, 2)))
        edge = self.ports.vertex, first + self.layout.leaf_of_port, LinkKind.NETWORK, self.port_gbs.sum(1)
        inner = Cables.of(first + trunks.a, first + trunks.b, *trunks.columns[2:])
        return Cables.join([Cables.of(*edge, self.layout.planes, tier=Tier.LEAF), inner])

    @cached_property
    def switches(self) -> tuple[str, ...]:
        layout = self.layout
        starts = range(0, layout.groups * layout.spines, layout.spines)
        spines = [f"spine[{s}-{s + layout.spines - 1}]" if layout.spines > 1 else f"spine{s}" for s in starts]
        return (
            *(f"leaf{leaf}" for leaf in range(layout.leaves)),
            *(spines if layout.has_spines else (f"pod{pod}" for pod in layout.pod_of_group)),
            *(f"region{region}" if layout.regions > 1 else "core" for region in range(layout.regions)),
        )

    def switches_and_ports(self) -> tuple[int, int]:
        return self.layout.switches_and_ports(self.ports.nodes * int(self.ports.node.nics_in_rail.sum()))

    def ancestors(self) -> list[tuple[Ints, bool]]:
        layout, first = self.layout, self.ports.first_switch
        group = layout.group_of_leaf[layout.leaf_of_port]
        return [
            (first + layout.leaf_of_port, not layout.has_spines),
            (first + layout.leaves + group, not layout.has_core),
            (first + layout.leaves + layout.groups + layout.region_of_group[group], True),
        ]

    def loads(self, src: Ints, dst: Ints) -> Loads:
        layout = self.layout
        island = layout.island_of_group[layout.group_of_leaf[layout.leaf_of_port]]
        pairs = np.flatnonzero(island[src] == island[dst])
        src, dst = src[pairs], dst[pairs]
        inner = self._trunk_loads(layout.leaf_of_port[src], layout.leaf_of_port[dst])
        edges = Loads.whole(pairs, 2 * src), Loads.whole(pairs, 2 * dst + 1)
        loads = Loads.join([*edges, inner.among(pairs, 2 * len(island))])
        return self._with_a_lane(loads) if self.outage.any() else loads

    def streams(self, src: Ints, dst: Ints) -> Streams:
        gbs = np.minimum(self.port_gbs[src], self.port_gbs[dst])
        pair, plane = np.nonzero(gbs)
        ends = np.array([src[pair], dst[pair]])
        return Streams(pair, plane, ends, self.port_gbs[ends, plane])

    @cached_property
    def outage(self) -> Ints:
        return self._outages[1]

    @cached_property
    def _outages(self) -> tuple[Bools, Ints]:
        """Each pattern of dead [plane, spine] lanes, the first without any, and the pattern of each cable."""
        lanes = self.layout.planes, self.layout.spines
        patterns, outage = [np.zeros((1, *lanes), bool)], []
        for dead in ((self.port_gbs == 0)[:, :, None], self.trunk_share == 0):
            rows = np.flatnonzero(dead.any((1, 2)))
            distinct, pattern = np.unique(dead[rows], axis=0, return_inverse=True)
            outage.append(np.zeros(len(dead), np.int64))
            outage[-1][rows] = sum(map(len, patterns)) + pattern.ravel()
            patterns.append(np.broadcast_to(distinct, (len(distinct), *lanes)))
        return np.concatenate(patterns), np.concatenate(outage)

    def _with_a_lane(self, loads: Loads) -> Loads:
        """Without the pairs whose links are each alive, but in no plane and at no spine all at once."""
        patterns, outage = self._outages
        hit = loads[(outage[loads.link // 2] > 0) & (loads.share == 1)]
        first, _ = group_rows(hit.pair, outage[hit.link // 2])
        pair, pattern = hit.pair[first], outage[hit.link[first] // 2]
        doubtful = np.bincount(pair, patterns.mean((1, 2))[pattern])[pair] > 0.999
        pair, pattern = pair[doubtful], pattern[doubtful]
        starts = np.flatnonzero(np.diff(pair, prepend=-1))
        live = np.packbits(~patterns.reshape(len(patterns), -1), axis=1)[pattern]
        has_lane = np.bitwise_and.reduceat(live, starts).any(axis=1)
        return loads[~np.isin(loads.pair, pair[starts[~has_lane]])]

    def routes(self, src_leaf: int, dst_leaf: int, lane: int | None = None) -> list[Route]:
        layout, ends = self.layout, np.array([src_leaf, dst_leaf]) - self.ports.first_switch
        if len(set(layout.island_of_group[layout.group_of_leaf[ends]])) > 1:
            return []
        links = self._trunk_loads(ends[:1], ends[1:], transit=False).link.tolist()
        island = int(layout.island_of_group[layout.group_of_leaf[ends[0]]])
        routes = []
        for plane in range(layout.planes) if lane is None else [lane]:
            number = plane if layout.fabric.attachment == "split-nic" else island % layout.fabric.planes
            first, last = (self._name(int(leaf), plane, 0) for leaf in ends)
            hops = [self._hops(link, plane) for link in links]
            for spine in range(layout.spines if links else 1):
                lanes = tuple(hop[spine][0] for hop in hops)
                switches = tuple(dict.fromkeys([first, *(n for hop in hops for n in hop[spine][1:]), last]))
                if all(part.gbs > 0 for part in lanes):
                    first_spine = switches[1] if links and layout.has_spines else None
                    routes.append(Route(number, first_spine, switches, lanes, spine))
        return routes

    def _hops(self, link: int, plane: int) -> list[tuple[Lane, str, str]]:
        """For each spine: a trunk's lane in this plane, and the switches that it leads from and to."""
        if (link, plane) not in self._known_hops:
            layout, trunks, trunk = self.layout, self.trunks, link // 2
            gbs = trunks.gbs[trunk] * self.trunk_share[trunk, plane] / (layout.planes * layout.spines)
            if trunks.tier[trunk] == Tier.WORLD:  # a long link is one lane, whatever the route
                gbs = np.full(layout.spines, trunks.gbs[trunk] * self.trunk_share[trunk].mean())
            hops = self._known_hops[link, plane] = []
            for spine in range(layout.spines):
                a, b = (self._name(int(end[trunk]), plane, spine) for end in (trunks.a, trunks.b))
                name = f"{a}-{b.rpartition('/')[2]}"
                lane = Lane(2 * len(self.port_share) + link, name, float(gbs[spine]))
                hops.append((lane, b, a) if link % 2 else (lane, a, b))
        return self._known_hops[link, plane]

    def _name(self, vertex: int, plane: int, spine: int) -> str:
        """Of one switch, as in [faults]."""
        layout, group = self.layout, vertex - self.layout.leaves
        name = self.switches[vertex]
        if layout.has_spines and 0 <= group < layout.groups:
            name = f"spine{group * layout.spines + spine}"
        return f"plane{plane}/{name}" if layout.planes > 1 and not name.startswith("region") else name

    def _trunk_loads(self, src: Ints, dst: Ints, *, transit: bool = True) -> Loads:
        """From leaf to leaf: up the tree, over a direct link or a common parent, and down again."""
        layout = self.layout
        parent = np.append(layout.group_of_leaf, layout.groups + layout.region_of_group) + layout.leaves
        pairs = np.flatnonzero(src != dst)
        up: list[Loads] = []
        down: list[Loads] = []
        while len(pairs):
            direct = self.trunks.between(src[pairs], dst[pairs])
            up.append(Loads.whole(pairs[direct >= 0], direct[direct >= 0]))
            pairs = pairs[direct < 0]
            for side, at in ((up, src[pairs]), (down, dst[pairs])):
                if layout.has_spines:
                    side.append(Loads.whole(pairs, self.trunks.between(at, parent[at])))
                elif transit and len(pairs):
                    side.append(Loads.of(self._to_global_links[at]).among(pairs))
            src, dst = (parent[np.minimum(at, len(parent) - 1)] for at in (src, dst))
            pairs = pairs[src[pairs] != dst[pairs]]
        return Loads.join([*up, *(loads.reversed() for loads in reversed(down))])

    @cached_property
    def _to_global_links(self) -> csr_array:
        """[router, link] in a dragonfly. Every router of a group has a part of its global links."""
        trunks, routers = self.trunks, np.arange(self.layout.leaves)
        health = self.trunk_share.mean((1, 2)).repeat(2)
        exit_link = trunks.between(routers, len(routers) + self.layout.group_of_leaf)
        local = np.flatnonzero((trunks.tail < len(routers)) & (trunks.head < len(routers)))
        router, onward = trunks.tail[local], exit_link[trunks.head[local]]
        weight = np.minimum(health[local], health[onward])
        others = np.bincount(router, weight, len(routers))
        own = np.where(others > 0, health[exit_link], 1)
        share = weight / (own + others)[router]
        own_exit = Loads(routers, exit_link, own / (own + others))
        loads = Loads.join([own_exit, Loads(router, local, share), Loads(router, onward, share)])
        return loads[loads.share > 0].matrix(len(routers), 2 * len(trunks))


def generate(fabric: Fabric, ports: Ports, faults: Mapping[str, float]) -> Generated:
    layout = lay_out(fabric, ports.nodes, ports.node)
    trunks = Cables.join(_trunks(layout))
    if len(trunks) * layout.planes * layout.spines > 8 * MAX_LINKS:
        raise WordError(
            f"The fabric is past the limit of {8 * MAX_LINKS:,} lanes. Give it smaller pods.", "fabric"
        )
    return Generated(layout, ports, trunks, *lane_shares(layout, trunks, faults, next(iter(ports.hosts))))


def _trunks(layout: Layout) -> Iterator[Cables]:
    def bundles(a: Ints, b: Ints, tier: Tier, gbs: Floats | float, count: int, us: float = np.nan) -> Cables:
        return Cables.of(a, b, LinkKind.NETWORK, gbs, max(1, count) * layout.planes, us, tier)

    leaf, group = np.arange(layout.leaves), layout.leaves + np.arange(layout.groups)
    core, above = layout.leaves + layout.groups + np.arange(layout.regions), group[layout.group_of_leaf]
    if layout.has_spines:
        yield bundles(leaf, above, Tier.POD, layout.leaf_gbs / layout.leaf_ratio, layout.uplinks)
    else:
        local_gbs = layout.local_links * layout.leaf_gbs / layout.leaf_nics
        yield bundles(*_all_pairs(layout.group_of_leaf), Tier.POD, local_gbs, layout.local_links)
    if layout.has_core:
        yield bundles(
            group, core[layout.region_of_group], Tier.REGION, layout.group_gbs, layout.group_uplinks
        )
    elif layout.pods > 1:
        if not layout.has_spines:  # each router's part of the global links, which is no hop of its own
            own_gbs = layout.group_gbs / np.bincount(layout.group_of_leaf)[layout.group_of_leaf]
            yield bundles(leaf, above, Tier.POD, own_gbs, layout.group_uplinks // layout.group_leaves, 0)
        (a, b), peers = _all_pairs(layout.island_of_group), layout.pods - 1
        yield bundles(
            group[a], group[b], Tier.REGION, layout.group_gbs / peers, layout.group_uplinks // peers
        )
    if long := layout.fabric.long_link:
        a, b = _all_pairs(np.zeros(layout.regions, np.int64))
        with about("long_link"):
            gbs, latency_us = parse_rate(long.bandwidth), parse_time(long.latency)
        yield Cables.of(core[a], core[b], LinkKind.NETWORK, gbs, 1, latency_us, Tier.WORLD)


def _all_pairs(label: Ints) -> tuple[Ints, Ints]:
    """Each pair of positions with the same label, once."""
    order, sizes = np.argsort(label, kind="stable"), np.bincount(label)
    earlier = positions_within(sizes)
    if earlier.sum() > MAX_LINKS:
        raise WordError(f"The fabric is past the limit of {MAX_LINKS:,} links. Balance its pods.", "fabric")
    later = np.arange(len(label)).repeat(earlier)
    return order[later - 1 - positions_within(earlier)], order[later]
