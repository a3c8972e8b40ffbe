"""Custom fabrics: any switches and links, as an import from a real network gives them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Ints, group_rows
from synth.topology.cables import Cables, LinkKind, listed, named, with_tiers
from synth.topology.documents import WordError, about, unknown
from synth.topology.hostlists import expand_hosts
from synth.topology.network import Lane, Ports, Route, Streams, no_such_part
from synth.topology.routing import Loads, Router
from synth.topology.schema import MAX_LINKS, MAX_SWITCHES, Fabric

MAX_ROUTES = 256  # between two leaves

_GENERATED_KEYS = (
    "nodes_per_leaf", "nodes_per_pod", "nodes_per_region", "oversubscription", "leaf_oversubscription",
    "spines", "planes", "attachment", "long_link",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Custom:
    ports: Ports
    switches: tuple[str, ...]
    plugs: Cables  # from a port's number to a switch's
    trunks: Cables  # between switches, by their numbers
    plugged_nics: int

    @cached_property
    def cables(self) -> Cables:
        first, plugs, trunks = self.ports.first_switch, self.plugs, self.trunks
        edge = replace(plugs, a=self.ports.vertex[plugs.a], b=first + plugs.b)
        cables = Cables.join([edge, replace(trunks, a=first + trunks.a, b=first + trunks.b)])
        return with_tiers(cables, np.arange(first + len(self.switches)) >= first)

    def switches_and_ports(self) -> tuple[int, int]:
        return len(self.switches), self.plugged_nics + 2 * int(self.trunks.count.sum())

    @property
    def outage(self) -> Ints:
        return np.zeros(len(self.cables), np.int64)

    def ancestors(self) -> list[tuple[Ints, bool]]:
        """A port on several leaves, or on none, stands for itself."""
        above, plugs = self.ports.vertex.copy(), self.plugs
        is_only = np.bincount(plugs.a)[plugs.a] == 1
        above[plugs.a[is_only]] = self.ports.first_switch + plugs.b[is_only]
        return [(above, True)]

    def streams(self, src: Ints, dst: Ints) -> Streams:
        """Over those pairs of the ports' leaves that are the fewest hops apart."""
        live = np.flatnonzero(self.plugs.gbs > 0)
        plugs = Loads.whole(self.plugs.a[live], live).matrix(len(self.ports.vertex), len(self.plugs))
        ours = Loads.of(plugs[src])
        theirs = Loads.of(plugs[dst[ours.pair]])
        pair, cable = ours.pair[theirs.pair], np.array([ours.link[theirs.pair], theirs.link])
        inner, way = self._between_leaves(cable)
        hops = np.rint(inner.sum(axis=1))[way]
        hops[(hops == 0) & (self.plugs.b[cable[0]] != self.plugs.b[cable[1]])] = np.inf
        fewest = np.full(len(src), MAX_SWITCHES, float)
        np.minimum.at(fewest, pair, hops)
        best = hops == fewest[pair]
        return Streams(pair[best], np.zeros_like(pair[best]), cable[:, best], self.plugs.gbs[cable[:, best]])

    def loads(self, src: Ints, dst: Ints) -> Loads:
        streams = self.streams(src, dst)
        pair, gbs = streams.pair, streams.gbs.min(axis=0)
        share = gbs / np.bincount(pair, gbs)[pair]
        inner, way = self._between_leaves(streams.cable)
        middle = Loads.of(inner[way])
        middle = replace(middle, share=middle.share * share[middle.pair]).among(pair, 2 * len(self.plugs))
        edges = Loads(pair, 2 * streams.cable[0], share), Loads(pair, 2 * streams.cable[1] + 1, share)
        return Loads.join([*edges, middle])

    def _between_leaves(self, plug: Ints) -> tuple[csr_array, Ints]:
        """The shares of each distinct way between the leaves of [end, pair] plugs, and each pair's way."""
        src, dst = self.plugs.b[plug]
        first, way = group_rows(src, dst)
        return self._router.loads(src[first], dst[first]).matrix(len(first), 2 * len(self.trunks)), way

    def routes(self, src_leaf: int, dst_leaf: int, lane: int | None = None) -> list[Route]:
        src, dst = src_leaf - self.ports.first_switch, dst_leaf - self.ports.first_switch
        links = np.unique(self._router.loads(np.array([src]), np.array([dst])).link)
        return [self._route(src, way) for way in itertools.islice(self._ways(src, dst, links), MAX_ROUTES)]

    def _ways(self, src: int, dst: int, links: Ints) -> Iterator[list[int]]:
        unfinished: list[tuple[int, list[int]]] = [(src, [])]
        while unfinished:
            at, way = unfinished.pop()
            if at == dst:
                yield way
            onward = links[self.trunks.tail[links] == at].tolist()
            unfinished += [(int(self.trunks.head[link]), [*way, link]) for link in reversed(onward)]

    def _route(self, src: int, links: list[int]) -> Route:
        names, trunks = self.switches, self.trunks
        switches = (names[src], *(names[trunks.head[link]] for link in links))
        lanes = tuple(
            Lane(
                2 * len(self.plugs) + link, f"{names[trunks.a[c]]}-{names[trunks.b[c]]}", float(trunks.gbs[c])
            )
            for link, c in ((link, link // 2) for link in links)
        )
        column = int(trunks.head[links[0]]) if links else 0
        return Route(0, switches[1] if len(switches) > 2 else None, switches, lanes, column)

    @cached_property
    def _router(self) -> Router:
        return Router(self.trunks, np.ones(len(self.trunks), bool), np.ones(len(self.switches), bool))


def customize(fabric: Fabric, ports: Ports, faults: Mapping[str, float]) -> Custom:
    plain = Fabric()
    if stray := [key for key in _GENERATED_KEYS if getattr(fabric, key) != getattr(plain, key)]:
        raise WordError(f"A custom fabric lists its links, so {stray[0]} has no effect. Remove it.", stray[0])
    switches = tuple(dict.fromkeys(switch.name for switch in fabric.switches))
    if not 0 < len(switches) <= MAX_SWITCHES:
        raise WordError(
            f"A custom fabric needs `switches`, from 1 to the limit of {MAX_SWITCHES:,}.", "custom"
        )
    number_of = {name: number for number, name in enumerate(switches)}
    plugs, plugged_nics = _plugs(fabric, ports, number_of)
    trunks = listed(fabric.links, number_of)
    trunks = replace(trunks, kind=np.full_like(trunks.kind, LinkKind.NETWORK))
    for name, share in faults.items():
        if (hit := named(name, trunks, number_of)) is None:
            raise no_such_part(
                name, f"{next(iter(ports.hosts))}/nic0, {switches[0]}, or two linked switches as a-b"
            )
        trunks = trunks.scaled(np.where(hit, share, 1))
        plugs = plugs.scaled(np.where(plugs.b == number_of.get(name, -1), share, 1))
    return Custom(ports, switches, plugs, trunks, plugged_nics)


def _plugs(fabric: Fabric, ports: Ports, number_of: Mapping[str, int]) -> tuple[Cables, int]:
    """The cables from rails to leaves, and how many NICs they serve. A NIC on two leaves is split evenly."""
    node, rows, total = ports.node, [], 0
    for switch in fabric.switches:
        nics = np.arange(len(node.nic_gbs)) if switch.nics is None else np.array(switch.nics, np.int64)
        if nics.max(initial=-1) >= len(node.nic_gbs):
            raise WordError(f"{switch.name} names a NIC that the node lacks. They count from 0.", switch.name)
        hosts = nodes_named(switch.hosts, ports.hosts)
        if (total := total + len(hosts) * len(nics)) > MAX_LINKS:
            raise WordError(
                f"The fabric is past the limit of {MAX_LINKS:,} links. List fewer hosts.", switch.name
            )
        rows.append(np.stack(np.meshgrid(hosts, nics[node.rail_of_nic[nics] >= 0], number_of[switch.name])))
    host, nic, leaf = np.unique(np.hstack([row.reshape(3, -1) for row in rows]), axis=1)
    _, card = group_rows(host, nic)
    gbs = node.nic_gbs[nic] * ports.nic_share[host, nic].mean(1) / np.bincount(card)[card]
    port = host * node.rails + node.rail_of_nic[nic]
    first, plug = group_rows(port, leaf)
    return Cables.of(port[first], leaf[first], LinkKind.NETWORK, np.bincount(plug, gbs)), len(host)


def nodes_named(hostlist: str, hosts: Mapping[str, int]) -> Ints:
    """The numbers of the nodes in a host list."""
    with about(hostlist):
        names = expand_hosts(hostlist, "The host list")
    if stray := [name for name in names if name not in hosts]:
        raise WordError(f"{unknown('host', stray[0], hosts)} List it under `hosts`.", hostlist)
    return np.array([hosts[name] for name in names], np.int64)
