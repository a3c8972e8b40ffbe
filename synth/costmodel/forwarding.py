"""xGMI forwards between dies that have no link. `synth` never plans on that, but others' plans do."""

from __future__ import annotations

from dataclasses import fields, replace
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from synth.arrays import Ints
from synth.topology.model import Cluster, LinkKind, Paths

FORWARDED = "The plan sends between GPUs that have no link. xGMI is assumed to forward along a shortest path."


class _Forwarding(Cluster):
    def paths(self, src: Ints, dst: Ints) -> Paths:
        paths = super().paths(src, dst)
        apart = np.flatnonzero(~paths.reachable)
        if not len(apart):
            return paths
        ends = (self.machine.vertex_of_rank[ranks.ravel()[apart]] for ranks in np.broadcast_arrays(src, dst))
        row, link = _shortest_paths(self, *ends)
        added = csr_array((np.ones(len(row)), (apart[row], link)), paths.shares.shape)
        forwarded = np.diff(added.indptr) > 0
        return replace(
            paths,
            reachable=paths.reachable | forwarded,
            kind=np.where(forwarded, LinkKind.XGMI, paths.kind),
            latency_us=paths.latency_us + added @ self.links.latency_us,
            shares=paths.shares + added,
        )


def with_forwarding(cluster: Cluster) -> Cluster:
    """The same cluster, in which such pairs can talk. They use only its links, so its bounds still hold."""
    return _Forwarding(*(getattr(cluster, field.name) for field in fields(cluster)))


def _shortest_paths(cluster: Cluster, tails: Ints, heads: Ints) -> tuple[Ints, Ints]:
    """Each pair of vertices with each link of its path. Routes are fixed: a dead link cuts those it is on."""
    links = cluster.links
    xgmi = np.flatnonzero(links.kind == LinkKind.XGMI)
    link_of = {(links.tail[link], links.head[link]): link for link in xgmi}
    graph = csr_array((np.ones(len(xgmi)), (links.tail[xgmi], links.head[xgmi])), [links.tail.max() + 1] * 2)
    before = {tail: breadth_first_order(graph, tail)[1] for tail in np.unique(tails)}
    entries = []
    for row, (tail, head) in enumerate(zip(tails, heads, strict=True)):
        back = [head]
        while before[tail][back[-1]] >= 0:
            back.append(before[tail][back[-1]])
        path = [link_of[hop] for hop in pairwise(back[::-1])]
        entries += [(row, link) for link in path] if links.nominal_gbs[path].all() else []
    rows, used = np.array(entries, np.int64).reshape(-1, 2).T
    return rows, used
