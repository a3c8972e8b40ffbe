"""A cluster as synth understood it, in plain values for people and scripts to check."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from synth.arrays import group_rows
from synth.topology.model import Cluster, LinkKind


def switches_and_ports(cluster: Cluster) -> tuple[int, int]:
    """How many network switches the cluster has, and how many of their ports are in use."""
    machine = cluster.machine
    if machine.network:
        return machine.network.switches_and_ports()
    far = machine.cables[machine.cables.kind == LinkKind.NETWORK]
    on_switch = machine.node.relays[far.tail]
    return len(np.unique(far.tail[on_switch])), int(far.count.repeat(2)[on_switch].sum())


def summarize(cluster: Cluster) -> dict[str, Any]:
    switches, ports = switches_and_ports(cluster)
    has_fabric = cluster.machine.network is not None
    return {
        "name": cluster.name,
        "gpu": cluster.gpu.name,
        "gpus": cluster.ranks,
        "nodes": cluster.nodes,
        "nics": cluster.nics,
        "network": cluster.node.network,
        "fabric": cluster.fabric.kind if has_fabric else None,
        "routing": cluster.routing if has_fabric else None,
        "planes": cluster.fabric.planes,
        "switches": switches,
        "ports": ports,
        "links": _link_classes(cluster),
        "levels": [
            {
                "name": level.name,
                "groups": len(level.capacity_gbs),
                "least_gbs": float(level.capacity_gbs.min()),
            }
            for level in cluster.ideal().levels
        ],
        "symmetry": list(cluster.symmetry.axes),
        "faults": dict(cluster.description.faults),
        "assumptions": list(cluster.assumptions),
        "constants": msgspec.to_builtins(dict(cluster.constants)),
    }


def _link_classes(cluster: Cluster) -> list[dict[str, Any]]:
    """Links of one kind, tier and rate as one row, counting both directions once."""
    cables = cluster.machine.cables
    first, group = group_rows(cables.tier, cables.kind, np.unique(-cables.gbs, return_inverse=True)[1])
    return [
        {
            "kind": LinkKind(cables.kind[cable]).name.lower(),
            "count": count,
            "rate_gbs": float(cables.gbs[cable]),
            "latency_us": float(cluster.links.latency_us[2 * cable]),
            "example": cluster.link_name(2 * cable).replace(" -> ", " - "),
        }
        for cable, count in zip(first.tolist(), np.bincount(group).tolist(), strict=True)
    ]
