"""Which ranks can map each other's memory."""

from __future__ import annotations

import numpy as np

from synth.arrays import Ints
from synth.topology.cables import LinkKind, components
from synth.topology.model import Cluster


def peer_domains(cluster: Cluster) -> Ints:
    """Each rank's peer-to-peer domain, named by its first rank: a node, or all that share NVLink switches."""
    machine, cables = cluster.machine, cluster.machine.cables
    near = cables.kind != LinkKind.NETWORK
    part = components(machine.vertices, cables.a[near], cables.b[near])[machine.vertex_of_rank]
    _, first, domain = np.unique(part, return_index=True, return_inverse=True)
    return first[domain]
