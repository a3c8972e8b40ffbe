"""Choosing the pair tests, and packing them into rounds in which no two share a link.

Every part is tested three times, with different partners where there are any. One slow test then has many
suspects, but only the guilty one is slow in all of its tests.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from synth.arrays import Bools, Ints
from synth.errors import TopologyError
from synth.fleet.probes import End, Probe, cable_count, ends, hashed_probes, network_of, pinned_probe
from synth.topology.model import Cluster
from synth.topology.network import Route

REPEATS = 3
MAX_NICS = 1 << 16
MAX_LEAVES = 2048

_Leaf = tuple[int, int | None]  # its vertex and its plane
_Leaves = dict[_Leaf, list[End]]


def plan_probes(cluster: Cluster) -> list[list[Probe]]:
    """The rounds. Parts that the cluster's faults call dead are left out, and slow ones expect less."""
    if cluster.nics > MAX_NICS:
        raise TopologyError(
            f"{cluster.nics:,} NICs are past the limit of {MAX_NICS:,}. Test a part: --ranks."
        )
    leaves: _Leaves = defaultdict(list)
    for end in ends(cluster):
        leaves[end.leaf, end.plane].append(end)
    peers = _peer_leaves(cluster, leaves)
    pairs = [pair for turn in range(REPEATS) for own in leaves.values() for pair in _matching(own, turn)]
    if cluster.routing == "pinned":
        probes = _pinned(cluster, pairs) + list(_uplink_probes(cluster, leaves, peers))
        probes += _hairpins(cluster, leaves, probes)
        probes += _pinned(cluster, _top_up(leaves, peers, [(probe.src, probe.dst) for probe in probes]))
    else:
        pairs += _between_leaves(leaves, peers)
        probes = hashed_probes(cluster, pairs + _top_up(leaves, peers, pairs))
    return _rounds(probes)


def _peer_leaves(cluster: Cluster, leaves: _Leaves) -> dict[_Leaf, list[_Leaf]]:
    """The others that each leaf reaches, starting with the next one."""
    network, peers = network_of(cluster), {}
    for plane in dict.fromkeys(plane for _, plane in leaves):
        own = sorted(leaf for leaf in leaves if leaf[1] == plane)
        if len(own) > MAX_LEAVES:
            raise TopologyError(f"{len(own):,} leaves are past the limit of {MAX_LEAVES:,}. Use --ranks.")
        ports = np.array([leaves[leaf][0].port for leaf in own])
        for at, leaf in enumerate(own):
            others = (at + np.arange(1, len(own))) % len(own)
            loads = network.loads(np.full(len(others), ports[at]), ports[others])
            is_live = loads.routed(len(others))
            is_live[loads.pair[network.cables.gbs[loads.link // 2] == 0]] = False
            peers[leaf] = [own[other] for other in others[is_live].tolist()]
    return peers


def _matching(own: list[End], turn: int) -> list[tuple[End, End]]:
    """Half of a leaf's NICs with the other half. The last turn cuts elsewhere, or one half could hide all."""
    half, cut = len(own) // 2, len(own) // 4 * (turn == REPEATS - 1)
    own = own[cut:] + own[:cut]
    others = own[::-1] if cut else own[half:]
    shift = 0 if cut else turn * max(1, half // REPEATS)
    pairs = [(own[i], others[(i + shift) % half]) for i in range(half)] if turn < half else []
    return [(a, b) if (i + turn) % 2 == 0 else (b, a) for i, (a, b) in enumerate(pairs) if a.host != b.host]


def _between_leaves(leaves: _Leaves, peers: dict[_Leaf, list[_Leaf]]) -> list[tuple[End, End]]:
    """Each leaf with the next ones, from other NICs each time."""
    pairs, turns = [], Counter[_Leaf]()
    for turn, leaf in itertools.product(range(REPEATS), leaves):
        if peers[leaf] and turns[leaf] < REPEATS:
            pairs.append(_next_pair(leaves, leaf, peers[leaf][turn % len(peers[leaf])], turns))
    return pairs


def _next_pair(leaves: _Leaves, ours: _Leaf, theirs: _Leaf, turns: Counter[_Leaf]) -> tuple[End, End]:
    """The NICs whose turn it is, from either half of each leaf in turn, and on two hosts if there are two."""

    def queue(leaf: _Leaf) -> list[End]:
        own, turn = leaves[leaf], turns[leaf]
        turns[leaf] += 1
        at = (turn // 2 + turn % 2 * (len(own) + 1) // 2) % len(own)
        return own[at:] + own[:at]

    src = queue(ours)[0]
    others = [end for end in queue(theirs) if end is not src]
    return src, next((end for end in others if end.host != src.host), others[0])


def _top_up(
    leaves: _Leaves, peers: dict[_Leaf, list[_Leaf]], pairs: list[tuple[End, End]]
) -> list[tuple[End, End]]:
    """More tests for the NICs of small or odd leaves: with a new partner if there is one, and a near one."""
    partners: dict[End, list[End]] = defaultdict(list)
    for a, b in pairs:
        partners[a].append(b)
        partners[b].append(a)
    added = []
    for _, (leaf, own) in itertools.product(range(REPEATS), leaves.items()):
        for end in own:
            if len(set(partners[end])) >= REPEATS:
                continue
            near = [
                other for peer in (leaf, *peers[leaf][:REPEATS]) for other in leaves[peer] if other != end
            ]
            uses = [(partners[end].count(o), o.host == end.host, o.leaf != end.leaf) for o in near]
            if near and (min(uses)[0] == 0 or len(partners[end]) < REPEATS):
                other = near[min(range(len(near)), key=lambda i: (uses[i], len(partners[near[i]])))]
                partners[end].append(other)
                partners[other].append(end)
                added.append((end, other))
    return added


def _pinned(cluster: Cluster, pairs: list[tuple[End, End]]) -> list[Probe]:
    known: dict[tuple[int, int, int | None], list[Route]] = {}
    probes = []
    for turn, (src, dst) in enumerate(pairs):
        key = src.leaf, dst.leaf, src.plane
        if key not in known:
            known[key] = network_of(cluster).routes(*key)
        if routes := known[key]:
            probes.append(pinned_probe(cluster, src, dst, routes[turn % len(routes)], 0))
    return probes


def _uplink_probes(cluster: Cluster, leaves: _Leaves, peers: dict[_Leaf, list[_Leaf]]) -> Iterator[Probe]:
    """Leaves are paired with ever farther ones, for as long as a cable on their way lacks tests."""
    tested: Counter[tuple[str, int]] = Counter()
    turns: Counter[_Leaf] = Counter()
    network = network_of(cluster)
    finished = {plane: np.zeros(len(network.cables), bool) for _, plane in leaves}
    for _, offset in itertools.product(range(REPEATS), range(max(map(len, peers.values()), default=0))):
        pairs = [(leaf, others[offset]) for leaf, others in peers.items() if offset < len(others)]
        ports = np.array([[leaves[leaf][0].port for leaf in pair] for pair in pairs])
        shares = network.loads(*ports.T).matrix(len(pairs), 2 * len(network.cables))
        for (ours, theirs), (start, stop) in zip(pairs, itertools.pairwise(shares.indptr), strict=True):
            if not _has_work(cluster, shares.indices[start:stop] // 2, finished[ours[1]]):
                continue
            lacking, seen = [], []
            for route in network.routes(ours[0], theirs[0], ours[1]):
                counts = [cable_count(cluster, lane) for lane in route.lanes]
                for cable in range(max(counts)):
                    used = [(lane.name, cable % n) for lane, n in zip(route.lanes, counts, strict=True)]
                    if min(tested[key] for key in used) < REPEATS:
                        tested.update(used)
                        yield pinned_probe(cluster, *_next_pair(leaves, ours, theirs, turns), route, cable)
                for lane, count in zip(route.lanes, counts, strict=True):
                    seen.append(lane.link // 2)
                    lacking += [lane.link // 2] * any(tested[lane.name, c] < REPEATS for c in range(count))
            finished[ours[1]][sorted(set(seen) - set(lacking))] = True


def _has_work(cluster: Cluster, way: Ints, finished: Bools) -> bool:
    is_trunk = network_of(cluster).cables.a[way] >= cluster.machine.first_switch
    return bool(np.any(is_trunk & ~finished[way]))


def _hairpins(cluster: Cluster, leaves: _Leaves, probes: list[Probe]) -> list[Probe]:
    """Two links that are only ever tested together are told apart by a route that turns back over one."""
    tests: dict[str, list[int]] = defaultdict(list)
    for number, probe in enumerate(probes):
        for link in probe.links[1:-1]:
            tests[link].append(number)
    alike = Counter(tuple(numbers) for numbers in tests.values())
    added, turns = [], Counter[_Leaf]()
    for link, numbers in tests.items():
        probe = probes[numbers[0]]
        is_near = 2 * probe.links.index(link) < len(probe.links)
        near, far = (probe.src, probe.dst) if is_near else (probe.dst, probe.src)
        leaf = near.leaf, near.plane
        if alike[tuple(numbers)] == 1 or len(leaves[leaf]) == 1:
            continue
        for route in network_of(cluster).routes(near.leaf, far.leaf, near.plane):
            if link in (names := [lane.name for lane in route.lanes]):
                hops = names.index(link) + 1
                lanes, out = route.lanes[:hops], route.switches[: hops + 1]
                hairpin = replace(route, switches=(*out, *out[-2::-1]), lanes=(*lanes, *lanes[::-1]))
                for _, cable in itertools.product(range(REPEATS), range(cable_count(cluster, lanes[-1]))):
                    added.append(
                        pinned_probe(cluster, *_next_pair(leaves, leaf, leaf, turns), hairpin, cable)
                    )
                break
    return added


def _rounds(probes: list[Probe]) -> list[list[Probe]]:
    """Each test goes into the first round that has all its links free, those under one leaf first."""
    busy: dict[str, int] = defaultdict(int)  # a bit for each round
    rounds: list[list[Probe]] = []
    for probe in sorted(probes, key=lambda probe: len(probe.links) > 2):
        taken = 0
        for link in probe.links:
            taken |= busy[link]
        first_free = (~taken & (taken + 1)).bit_length() - 1
        if first_free == len(rounds):
            rounds.append([])
        rounds[first_free].append(probe)
        for link in probe.links:
            busy[link] |= 1 << first_free
    return rounds
