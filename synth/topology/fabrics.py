"""Generated fabrics, whose paths follow from their layout without any search.

One link stands for a whole bundle, such as all uplinks of a leaf in all planes, and one vertex for all
spines of a group. Faults and source routes still see each plane and spine, as a *lane* of the bundle.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.arrays import Floats, Ints, positions_within
from synth.topology.cables import Cables, LinkKind
from synth.topology.documents import WordError, about
from synth.topology.layout import Layout, lay_out
from synth.topology.network import Lane, Ports, Route, no_such_part
from synth.topology.routing import Loads
from synth.topology.schema import MAX_LINKS, Fabric
from synth.units import parse_rate, parse_time

LEAF_TIER, POD_TIER, CORE_TIER, LONG_TIER = 1, 2, 3, 4

_FAULT = re.compile(
    r"(?:plane(?P<plane>\d{1,9})(?:/(?=.)|$))?"
    r"(?:(?P<part>leaf|spine|pod|region)(?P<number>\d{1,9})"
    r"(?:-(?P<peer>leaf|spine|pod|region|core)(?P<peer_number>\d{0,9}))?)?",
    re.ASCII,
)


@dataclass(frozen=True, eq=False)
class Generated:
    """Its vertices are the leaves, the groups and the regions' cores. *Trunks* are the cables among them."""

    layout: Layout
    ports: Ports
    trunks: Cables  # healthy, between vertices that count from the first leaf
    port_share: Floats  # [port, plane]: what faults in the network have left
    trunk_share: Floats  # [trunk, plane, spine]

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
        return Cables.join([Cables.of(*edge, self.layout.planes, tier=LEAF_TIER), inner])

    @cached_property
    def switches(self) -> tuple[str, ...]:
        layout = self.layout
        starts = range(0, layout.groups * layout.spines, layout.spines)
        spines = [f"spine[{s}-{s + layout.spines - 1}]" for s in starts]
        return (
            *(f"leaf{leaf}" for leaf in range(layout.leaves)),
            *(spines if layout.has_spines else (f"pod{pod}" for pod in layout.pod_of_group)),
            *(f"region{region}" if layout.regions > 1 else "core" for region in range(layout.regions)),
        )

    @property
    def ties(self) -> tuple[Ints, Ints]:
        layout, first = self.layout, self.ports.first_switch
        return first + np.arange(layout.leaves), first + layout.leaves + layout.group_of_leaf

    def switches_and_ports(self) -> tuple[int, int]:
        return self.layout.switches_and_ports(self.ports.nodes * int(self.ports.node.nics_in_rail.sum()))

    def loads(self, src: Ints, dst: Ints) -> Loads:
        layout = self.layout
        island = layout.island_of_group[layout.group_of_leaf[layout.leaf_of_port]]
        pairs = np.flatnonzero(island[src] == island[dst])
        src, dst = src[pairs], dst[pairs]
        inner = self._trunk_loads(layout.leaf_of_port[src], layout.leaf_of_port[dst])
        edges = Loads.whole(pairs, 2 * src), Loads.whole(pairs, 2 * dst + 1)
        return Loads.join([*edges, inner.among(pairs, 2 * len(island))])

    def routes(self, src_leaf: int, dst_leaf: int) -> list[Route]:
        layout, ends = self.layout, np.array([src_leaf, dst_leaf]) - self.ports.first_switch
        if len(set(layout.island_of_group[layout.group_of_leaf[ends]])) > 1:
            return []
        links = self._trunk_loads(ends[:1], ends[1:], transit=False).link.tolist()
        spines = range(layout.spines if links else 1)
        routes = [
            self._route(ends, links, *choice) for choice in itertools.product(range(layout.planes), spines)
        ]
        return [route for route in routes if all(lane.gbs > 0 for lane in route.lanes)]

    def _trunk_loads(self, src: Ints, dst: Ints, *, transit: bool = True) -> Loads:
        """From leaf to leaf: up the tree, over a direct link or a common parent, and down again."""
        layout = self.layout
        parent = np.append(layout.group_of_leaf, layout.groups + layout.region_of_group) + layout.leaves
        pairs = np.flatnonzero(src != dst)
        up, down = [], []
        while len(pairs):
            direct = self.trunks.between(src[pairs], dst[pairs])
            up.append(Loads.whole(pairs[direct >= 0], direct[direct >= 0]))
            pairs = pairs[direct < 0]
            for side, at in ((up, src[pairs]), (down, dst[pairs])):
                if layout.has_spines:
                    side.append(Loads.whole(pairs, self.trunks.between(at, parent[at])))
                elif transit:
                    side.append(self._to_global_links(at).among(pairs))
            src, dst = (parent[np.minimum(at, len(parent) - 1)] for at in (src, dst))
            pairs = pairs[src[pairs] != dst[pairs]]
        return Loads.join([*up, *(loads.reversed() for loads in reversed(down))])

    def _to_global_links(self, router: Ints) -> Loads:
        """A dragonfly group's global links are spread over its routers, and so is the traffic for them."""
        local = np.flatnonzero((self.trunks.tier == POD_TIER).repeat(2))
        weight = self.trunk_share.mean((1, 2))[local // 2]
        local, weight = local[weight > 0], weight[weight > 0]
        tail, leaves = self.trunks.tail[local], self.layout.leaves
        spread = Loads(tail, local, weight / (1 + np.bincount(tail, weight, leaves))[tail])
        return Loads.of(spread.matrix(leaves, 2 * len(self.trunks))[router])

    def _route(self, ends: Ints, links: list[int], plane: int, spine: int) -> Route:
        layout, trunks = self.layout, self.trunks
        prefix = f"plane{plane}/" if layout.planes > 1 else ""

        def name(vertex: int) -> str:
            is_spine = layout.has_spines and 0 <= vertex - layout.leaves < layout.groups
            return (
                f"spine{(vertex - layout.leaves) * layout.spines + spine}"
                if is_spine
                else self.switches[vertex]
            )

        lanes = []
        for link in links:
            trunk, first_link = link // 2, 2 * len(self.port_share)
            label = f"{name(trunks.a[trunk])}-{name(trunks.b[trunk])}"
            if trunks.tier[trunk] != LONG_TIER:  # a long link is one lane, whatever the route
                share = self.trunk_share[trunk, plane, spine] / (layout.planes * layout.spines)
                lanes.append(Lane(first_link + link, prefix + label, float(trunks.gbs[trunk] * share)))
            else:
                lanes.append(Lane(first_link + link, label, float(self.cables.gbs[first_link // 2 + trunk])))
        vertices = [ends[0], *(end[link] for link in links for end in (trunks.tail, trunks.head)), ends[1]]
        switches = tuple(dict.fromkeys(prefix + name(vertex) for vertex in vertices))
        island = int(layout.island_of_group[layout.group_of_leaf[ends[0]]])
        in_plane = plane if layout.fabric.attachment == "split-nic" else island % layout.fabric.planes
        return Route(in_plane, switches[1] if links and layout.has_spines else None, switches, tuple(lanes))


def generate(fabric: Fabric, ports: Ports, faults: Mapping[str, float]) -> Generated:
    layout = lay_out(fabric, ports.nodes, ports.node)
    trunks = Cables.join(_trunks(layout))
    if len(trunks) * layout.planes * layout.spines > 8 * MAX_LINKS:
        raise WordError(
            f"The fabric is past the limit of {8 * MAX_LINKS:,} lanes. Give it smaller pods.", "fabric"
        )
    port_share = np.ones((len(ports.vertex), layout.planes))
    trunk_share = np.ones((len(trunks), layout.planes, layout.spines))
    for name, share in faults.items():
        hit = _struck(layout, trunks, name)
        if hit is None or not (hit.ports.any() or hit.trunks.any()):
            examples = f"node0/nic0 or leaf0 to leaf{layout.leaves - 1}"
            if layout.has_spines:
                examples += (
                    f", spine0 to spine{layout.groups * layout.spines - 1}, or the uplink leaf0-spine0"
                )
            raise no_such_part(name, examples)
        port_share[hit.ports, hit.plane] *= share
        trunk_share[hit.trunks > 0, hit.plane, hit.spine] *= (
            1 - (1 - share) * hit.trunks[hit.trunks > 0, None, None]
        )
    return Generated(layout, ports, trunks, port_share, trunk_share)


def _trunks(layout: Layout) -> Iterator[Cables]:
    kind, planes, nic_gbs = LinkKind.NETWORK, layout.planes, layout.leaf_gbs / layout.leaf_nics
    group = layout.leaves + np.arange(layout.groups)
    core = layout.leaves + layout.groups + np.arange(layout.regions)
    if layout.has_spines:
        ends = np.arange(layout.leaves), group[layout.group_of_leaf]
        yield Cables.of(
            *ends, kind, layout.leaf_gbs / layout.leaf_ratio, layout.uplinks * planes, tier=POD_TIER
        )
    else:
        count = layout.local_links
        yield Cables.of(
            *_all_pairs(layout.group_of_leaf), kind, count * nic_gbs, count * planes, tier=POD_TIER
        )
    if layout.has_core:
        ends = group, core[layout.region_of_group]
        yield Cables.of(*ends, kind, layout.group_gbs, layout.group_uplinks * planes, tier=CORE_TIER)
    elif layout.pods > 1:
        a, b = _all_pairs(layout.island_of_group)
        gbs, count = layout.group_gbs / (layout.pods - 1), max(1, layout.group_uplinks // (layout.pods - 1))
        yield Cables.of(group[a], group[b], kind, gbs, count * planes, tier=CORE_TIER)
    if long := layout.fabric.long_link:
        a, b = _all_pairs(np.zeros(layout.regions, np.int64))
        with about("long_link"):
            gbs, latency_us = parse_rate(long.bandwidth), parse_time(long.latency)
        yield Cables.of(core[a], core[b], kind, gbs, 1, latency_us, LONG_TIER)


def _all_pairs(label: Ints) -> tuple[Ints, Ints]:
    """Each pair of positions with the same label, once."""
    order, sizes = np.argsort(label, kind="stable"), np.bincount(label)
    earlier = positions_within(sizes)
    if earlier.sum() > MAX_LINKS:
        raise WordError(f"The fabric is past the limit of {MAX_LINKS:,} links. Balance its pods.", "fabric")
    later = np.arange(len(label)).repeat(earlier)
    return order[later - 1 - positions_within(earlier)], order[later]


@dataclass(frozen=True, eq=False)
class _Hit:
    ports: np.ndarray
    trunks: Floats  # how much of each trunk's lanes the part makes up
    plane: slice
    spine: slice


def _struck(layout: Layout, trunks: Cables, name: str) -> _Hit | None:
    """What the fault with this name slows."""
    match = _FAULT.fullmatch(name)
    if not match or not name or int(match["plane"] or 0) >= layout.fabric.planes:
        return None
    part, number, peer = match["part"], int(match["number"] or 0), match["peer"]
    ours, spine = _vertices(layout, part, number)
    leaves, touched = ours[: layout.leaves], (ours[trunks.a] | ours[trunks.b]) & (trunks.tier != LONG_TIER)
    if peer:
        theirs, peer_spine = _vertices(layout, peer, int(match["peer_number"] or 0))
        touched = (ours[trunks.a] & theirs[trunks.b]) | (ours[trunks.b] & theirs[trunks.a])
        leaves, spine = np.zeros_like(leaves), peer_spine if peer == "spine" else spine
    elif part == "pod":
        touched &= trunks.tier == CORE_TIER
    weight = touched.astype(float)
    if part == "leaf" and not peer and not layout.has_spines and leaves.any():
        group = layout.group_of_leaf[number]  # a dragonfly's router takes its global links with it
        own = (trunks.a == layout.leaves + group) | (trunks.b == layout.leaves + group)
        weight[own] = 1 / np.count_nonzero(layout.group_of_leaf == group)
    plane = slice(None)
    if match["plane"] and layout.fabric.attachment == "split-nic":
        plane = slice(int(match["plane"]), int(match["plane"]) + 1)
    elif match["plane"]:
        island = layout.island_of_group[np.append(layout.group_of_leaf, np.arange(layout.groups))]
        inside = np.append(
            island % layout.fabric.planes == int(match["plane"]), np.zeros(layout.regions, bool)
        )
        leaves, weight = leaves & inside[: layout.leaves], weight * inside[trunks.a]
    return _Hit(leaves[layout.leaf_of_port], weight, plane, spine)


def _vertices(layout: Layout, part: str | None, number: int) -> tuple[np.ndarray, slice]:
    """The vertices that a name such as `spine3` stands for, and its lane among the spines."""
    chosen = np.full(layout.leaves + layout.groups + layout.regions, part is None)
    leaves, groups, cores = np.split(chosen, [layout.leaves, layout.leaves + layout.groups])
    if part == "leaf":
        leaves[number : number + 1] = True
    elif part == "spine" and layout.has_spines:
        group, spine = divmod(number, layout.spines)
        groups[group : group + 1] = True
        return chosen, slice(spine, spine + 1)
    elif part == "pod":
        groups[layout.pod_of_group == number] = True
    elif part == "region":
        cores[number : number + 1] = True
    elif part == "core":
        cores[:] = True
    return chosen, slice(None)
