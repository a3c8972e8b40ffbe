"""Where LL and LL128 are safe. Both send a flag beside the data, and corrupt it if the flag arrives first."""

from __future__ import annotations

import numpy as np

from synth.protocols import Protocol
from synth.topology.model import Cluster, LinkKind


def unsafe_protocols(cluster: Cluster) -> dict[Protocol, str]:
    """Those that no plan may use on this cluster, each with the reason."""
    unsafe = unsafe_on_network(cluster)
    members = np.flatnonzero(cluster.node_of_rank == np.bincount(cluster.node_of_rank).argmax())[:64]
    paths = cluster.paths(members[:, None], members)
    if not cluster.constant("ll128.safe"):
        unsafe.setdefault(Protocol.LL128, f"it can corrupt data on {cluster.gpu.name} GPUs")
    elif np.any(paths.kind[paths.reachable] == LinkKind.PCIE):
        unsafe.setdefault(Protocol.LL128, f"it can corrupt data across the PCIe links of {cluster.name}")
    return unsafe


def unsafe_on_network(cluster: Cluster) -> dict[Protocol, str]:
    """Those that the network rules out, if any two ranks need it."""
    reason = f"it can corrupt data across the network of {cluster.name} ({cluster.node.network})"
    unsafe = {
        protocol: reason
        for protocol in (Protocol.LL, Protocol.LL128)
        if not cluster.constant(f"network.{protocol.lower()}_safe")
    }
    return unsafe if unsafe and _uses_network(cluster) else {}


def _uses_network(cluster: Cluster) -> bool:
    """The nodes of one scale-up domain do not, unless a fault cuts one of their GPUs off from it."""
    if cluster.nodes == 1:
        return False
    machine = cluster.machine
    if np.ptp(machine.domain_of_node[machine.host_of_rank]):
        return True
    paths = cluster.paths(np.zeros(1, np.int64), np.arange(cluster.ranks))
    return bool(np.any(~paths.reachable | (paths.kind == LinkKind.NETWORK)))
