"""The switches above each rank, tier by tier, for traffic that is too dense to route pair by pair."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Floats, Ints, group_rows, random_words
from synth.topology.model import Cluster


@dataclass(frozen=True, eq=False)
class Enclosure:
    """One tier. Its columns have a row for each rank.

    Two ranks whose switches first agree at the next tier have a path in three parts: up to the first's
    switch here, across, and down from the second's. The ends do not depend on each other.
    """

    switch: Ints
    meshed: bool  # switches with the same parent are linked in pairs, so the way across depends on both
    outage: Ints  # the same for ranks that have lost the same lanes, up to and including their switch's
    exit_gbs: Floats  # of the switch, to all that is not below it


def enclosures(cluster: Cluster) -> list[Enclosure]:
    """From the NICs upwards, for a cluster with a network."""
    machine, links = cluster.machine, cluster.links
    assert machine.network is not None
    dead = np.append(np.zeros(machine.first_network_link, np.int64), machine.network.outage.repeat(2))
    hit = np.flatnonzero(dead)
    is_plug = links.tail[hit] < machine.first_switch  # whose leaf is known from the next tier
    first, loss = group_rows(np.where(is_plug, 0, links.head[hit]), dead[hit])
    words = random_words(len(first))[loss] * (links.head[hit] >= machine.first_switch)
    lost = np.zeros(machine.vertices, np.uint64)
    np.add.at(lost, links.tail[hit], words)

    tiers = [(machine.nic_vertex_of_rank, False)]
    tiers += [(vertex[machine.port_of_rank], meshed) for vertex, meshed in machine.network.ancestors()]
    is_below = np.arange(machine.vertices) < machine.first_switch
    outage: Ints = np.zeros(cluster.ranks, np.int64)
    found = []
    for switch, meshed in tiers:
        outage = group_rows(outage, np.unique(lost[switch], return_inverse=True)[1])[1]
        exit_gbs = np.bincount(links.tail, cluster.rates_gbs * ~is_below[links.head], machine.vertices)
        found.append(Enclosure(switch, meshed, outage, exit_gbs[switch].astype(float)))
        is_below[switch] = True
    return found
