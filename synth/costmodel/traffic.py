"""What flows between pairs of ranks put on the links, with the collisions of hashed routing.

Under `ecmp` each queue pair is hashed onto one of a bundle's links, and the bundle runs at the pace of the
fullest. Its expected load is mean + z sqrt(mean) + (z^2 - 1) / 6 flows, where z is the expected maximum of as
many standard normals as there are links. Under `pinned`, links are slowed to what the assignment of paths
achieves.
"""

from __future__ import annotations

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Floats, Ints
from synth.costmodel.rates import US_PER_BYTE_AT_1_GBS, message_us
from synth.costmodel.switches import through_switch
from synth.errors import InputError, TopologyError
from synth.topology.model import Cluster, LinkKind, Paths
from synth.units import counted

MAX_QUEUE_PAIRS = 128


@dataclass(frozen=True, eq=False)
class Routes:
    """Flows over the links that they use. Both matrices are [flow, place in `links`], with like entries."""

    paths: Paths
    links: Ints
    load: csr_array  # bytes on the link's busiest lane, times its lanes, per byte of the flow
    messages: csr_array  # the share of the flow's messages that leave through this link as their port
    queue_pairs: int
    connections: Floats | float  # that each flow stands for

    def us_per_byte(self, cluster: Cluster) -> Floats:
        """Of each of `links`."""
        return US_PER_BYTE_AT_1_GBS / cluster.rates_gbs[self.links]

    def us_per_message(self, cluster: Cluster) -> Floats:
        """Of each of `links`."""
        return message_us(cluster, self.queue_pairs)[cluster.links.kind[self.links]]

    def round_trip_us(self, hop_us: Floats) -> Floats:
        """How long after sending each flow may reuse the space. A one-way transport skips the wires."""
        return 2 * (hop_us[self.paths.kind] + np.where(self.paths.one_way, 0, self.paths.latency_us))

    @property
    def window_bytes(self) -> Floats:
        """What each flow's transport keeps in flight."""
        return self.paths.window_bytes * self.queue_pairs * self.connections


def route(
    cluster: Cluster,
    src: Ints,
    dst: Ints,
    weight: Floats,
    *,
    queue_pairs: int = 1,
    symmetric: bool = False,
    fan: Ints | None = None,
    connections: Floats | float = 1.0,
) -> Routes:
    """Route flows that carry bytes in proportion to `weight`.

    If `symmetric`, each flow stands for all its shifts under the cluster's symmetry, and each link for
    its orbit. `fan` marks the flows that go `through_switch`. A flow may stand for several `connections`.
    """
    require_queue_pairs(queue_pairs)
    paths = cluster.paths(src, dst)
    if not paths.reachable.all():
        first = int(paths.reachable.argmin())
        raise TopologyError(
            f"The plan sends from rank {src[first]} to rank {dst[first]}, but on {cluster.name} these two "
            "cannot talk without a relay. Make a plan for this cluster, check its fabric and faults, or "
            "describe the missing link in a cluster file."
        )
    shares = through_switch(cluster, paths.shares, fan) if fan is not None and fan.any() else paths.shares
    link, lengths, every = shares.indices, np.diff(shares.indptr), cluster.links
    if symmetric:
        _, first_entry, column = np.unique(every.orbit[link], return_index=True, return_inverse=True)
        links = link[first_entry].astype(np.int64)
        copies = cluster.symmetry.order / np.bincount(every.orbit)[every.orbit[links]]
    else:
        is_used = np.zeros(len(every.kind), bool)
        is_used[link] = True
        links, column = np.flatnonzero(is_used), (np.cumsum(is_used, dtype=link.dtype) - 1)[link]
        copies = np.ones(len(links))
    load = shares.data * copies[column] if symmetric else shares.data
    port = np.flatnonzero(every.port[link])
    sender = np.searchsorted(shares.indptr, port, side="right") - 1
    messages = np.zeros(len(load))
    messages[port] = load[port] * (every.kind[link[port]] == paths.kind[sender])
    if cluster.routing == "ecmp":
        chance = np.where(every.kind[link] == LinkKind.NETWORK, shares.data / every.width[link], 1)
        lanes = every.width[links] * (cluster.symmetry.order / copies if symmetric else 1)
        whole, each = (np.repeat(part / queue_pairs, lengths) for part in (weight, weight / connections))
        load = load * _crowding(column, whole, each, chance, copies * queue_pairs, lanes)[column]

    def matrix(values: Floats) -> csr_array:
        entries = csr_array((values, column, shares.indptr), (len(src), len(links)), copy=symmetric)
        entries.sum_duplicates()
        return entries

    return Routes(paths, links, matrix(load), matrix(messages), queue_pairs, connections)


def require_ranks(cluster: Cluster, plan_ranks: int) -> None:
    if plan_ranks != cluster.ranks:
        raise InputError(
            f"The plan is for {counted(plan_ranks, 'rank')}, but {cluster.name} has {cluster.ranks}. "
            "Give the cluster that it was made for, or set --nodes."
        )


def require_queue_pairs(queue_pairs: int) -> None:
    if not 1 <= queue_pairs <= MAX_QUEUE_PAIRS:
        raise InputError(f"A connection cannot have {queue_pairs} queue pairs. Give 1 to {MAX_QUEUE_PAIRS}.")


def fullest_lane(mean: Floats, lanes: float) -> Floats:
    """The expected count on the fullest of so many lanes, when flows are hashed with this mean on each.

    It is the normal law's expected maximum, with Cornish and Fisher's correction for a Poisson's skew.
    """
    deviations = NormalDist().inv_cdf((max(lanes, 1) - 0.375) / (max(lanes, 1) + 0.25))
    return mean + deviations * np.sqrt(mean) + max(deviations**2 - 1, 0) / 6


def _crowding(
    column: Ints, weight: Floats, each: Floats, chance: Floats, copies: Floats, lanes: Floats
) -> Floats:
    """Of each link, the load on the fullest lane over the mean.

    An entry's weight comes in connections of `each`, which pick a lane by `chance`.
    """
    mean = np.bincount(column, weight * chance)
    hashed = (np.bincount(column, chance < 1) > 0) & (mean > 0)
    crowding = np.ones(len(mean))
    if hashed.any():
        typical_weight = np.bincount(column, weight * each * chance)[hashed] / mean[hashed]
        flows = mean[hashed] * copies[hashed] / typical_weight
        fullest = np.maximum(fullest_lane(flows, float(lanes[hashed].sum())), 1)
        crowding[hashed] = np.clip(fullest / flows, 1, np.bincount(column, weight)[hashed] / mean[hashed])
    return crowding
