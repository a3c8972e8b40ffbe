"""Where a generated fabric puts its leaves, spines and cores, and how many switches that takes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from synth.arrays import Ints, group_rows
from synth.topology.documents import WordError
from synth.topology.nodes import NodeGraph
from synth.topology.schema import Fabric


@dataclass(frozen=True, eq=False)
class Layout:
    """A fabric as a tree. Ports are numbered node x rails + rail.

    An *island* is a set of rails that nothing joins to the others. A *group* is one island of one pod: its
    leaves, and the spines above them or, in a dragonfly, the links among them.
    """

    fabric: Fabric
    leaf_of_port: Ints
    group_of_leaf: Ints
    island_of_group: Ints
    pod_of_group: Ints
    region_of_group: Ints
    leaf_nics: int  # under a full leaf
    leaf_gbs: float  # of those NICs together
    leaf_ratio: float  # of a leaf's capacity down to its capacity up
    pod_ratio: float

    @property
    def leaves(self) -> int:
        return len(self.group_of_leaf)

    @property
    def groups(self) -> int:
        return len(self.pod_of_group)

    @property
    def pods(self) -> int:
        return int(self.pod_of_group[-1]) + 1

    @property
    def regions(self) -> int:
        return int(self.region_of_group[-1]) + 1

    @property
    def group_leaves(self) -> int:
        """In a full group."""
        return int(np.bincount(self.group_of_leaf).max())

    @property
    def planes(self) -> int:
        """Those that each NIC has a port in."""
        return self.fabric.planes if self.fabric.attachment == "split-nic" else 1

    @property
    def has_spines(self) -> bool:
        return self.fabric.kind != "dragonfly" and (self.pods > 1 or self.group_leaves > 1)

    @property
    def has_core(self) -> bool:
        return self.pods > 1 and not self.fabric.kind.startswith("dragonfly")

    @property
    def uplinks(self) -> int:
        """Of a leaf, in each plane."""
        return max(math.ceil(self.leaf_nics / self.leaf_ratio), self.fabric.spines or 1) * self.has_spines

    @property
    def spines(self) -> int:
        """Of a group, in each plane: as few as have the ports, but two so that one may fail."""
        ports = self.fabric.radix // (2 if self.pods > 1 else 1)
        needed = max(2, math.ceil(self.group_leaves * self.uplinks / ports))
        return (self.fabric.spines or min(needed, self.uplinks)) if self.has_spines else 1

    @property
    def group_gbs(self) -> float:
        """What a group can send to all other pods together."""
        return self.group_leaves * self.leaf_gbs / max(self.leaf_ratio, self.pod_ratio)

    @property
    def group_uplinks(self) -> int:
        return math.ceil(self.group_leaves * self.leaf_nics / max(self.leaf_ratio, self.pod_ratio))

    @property
    def local_links(self) -> int:
        """Between two routers of a dragonfly group. The balanced design has two for each NIC."""
        balanced = min(self.leaf_nics, 2 * self.leaf_nics / max(1, self.group_leaves - 1))
        return max(1, round(balanced / self.leaf_ratio))

    def switches_and_ports(self, nics: int) -> tuple[int, int]:
        """What it takes to build this for so many NICs. A tier too wide for one switch is a Clos network."""
        half, up = self.fabric.radix // 2, self.leaves * self.uplinks
        leaf_ports = nics * (2 * _tiers(self.leaf_nics, half, not self.has_spines) - 1) + up
        out = self.groups * self.group_uplinks * (self.pods > 1)
        if self.fabric.kind == "dragonfly":
            sizes = np.bincount(self.group_of_leaf)
            leaf_ports += int(sizes @ (sizes - 1)) * self.local_links + out
        spine_ports = (up * (2 * _tiers(self.group_leaves, half, self.pods == 1) - 1) + out) * self.has_spines
        core_ports = out * (2 * _tiers(self.pods // self.regions, half, True) - 1) * self.has_core
        least = self.leaves, self.groups * self.spines * self.has_spines, self.regions * self.has_core
        ports = leaf_ports, spine_ports, core_ports
        switches = sum(max(n, math.ceil(p / self.fabric.radix)) for n, p in zip(least, ports, strict=True))
        return switches * self.planes, sum(ports) * self.planes


def _tiers(children: int, half_radix: int, is_top: bool) -> int:
    tiers = 1
    while half_radix**tiers * (2 if is_top else 1) < children:
        tiers += 1
    return tiers


def lay_out(fabric: Fabric, nodes: int, node: NodeGraph) -> Layout:
    _require_consistent(fabric, node.rails)
    by_rail = fabric.kind.startswith("rail")
    rail = np.arange(node.rails)
    islands = node.rails if fabric.kind == "rail-only" else 1
    island = rail % max(islands, fabric.planes if fabric.attachment == "nic-per-plane" else 1)
    column = rail if by_rail else island  # the rails of a node that share a leaf
    node_nics = int(np.bincount(column, node.nics_in_rail.sum(0)).max())
    node_gbs = float(np.bincount(column, node.nic_gbs @ node.nics_in_rail).max())

    region_nodes = min(nodes, fabric.nodes_per_region or nodes)
    pod_nodes, leaf_nodes = _sizes(fabric, region_nodes, node_nics)
    region, rest = np.divmod(np.arange(nodes).repeat(node.rails), region_nodes)
    pod, rest = np.divmod(rest, pod_nodes)
    pod += region * math.ceil(region_nodes / pod_nodes)
    island = np.tile(island, nodes)
    leaf_port, leaf_of_port = group_rows(pod, rest // leaf_nodes, np.tile(column, nodes))
    group_leaf, group_of_leaf = group_rows(pod[leaf_port], island[leaf_port])
    port = leaf_port[group_leaf]

    has_pods = fabric.nodes_per_pod is not None or fabric.kind.startswith("dragonfly")
    leaf_ratio = fabric.leaf_oversubscription or (1 if has_pods else fabric.oversubscription)
    return Layout(
        *(fabric, leaf_of_port, group_of_leaf, island[port], pod[port], region[port]),
        leaf_nics=leaf_nodes * node_nics,
        leaf_gbs=leaf_nodes * node_gbs,
        leaf_ratio=leaf_ratio,
        pod_ratio=fabric.oversubscription if has_pods else 1,
    )


def _sizes(fabric: Fabric, region_nodes: int, node_nics: int) -> tuple[int, int]:
    """Nodes in a pod and under a leaf. What the file leaves open follows the switches' radix."""
    pod_nodes = min(region_nodes, fabric.nodes_per_pod or region_nodes)
    leaf_nodes = fabric.nodes_per_leaf or pod_nodes
    if not fabric.nodes_per_leaf and not fabric.kind.startswith("rail"):
        fit = max(1, fabric.radix // (4 if fabric.kind == "dragonfly" else 2) // node_nics)
        leaf_nodes = max(count for count in range(1, fit + 1) if pod_nodes % count == 0)
    if not fabric.nodes_per_pod and fabric.kind.startswith("dragonfly"):
        pod_nodes = min(pod_nodes, leaf_nodes * (fabric.radix // 2))
    return pod_nodes, min(leaf_nodes, pod_nodes)


def _require_consistent(fabric: Fabric, rails: int) -> None:
    if fabric.switches or fabric.links:
        raise WordError('Only a custom fabric lists switches and links. Write kind = "custom".', "switches")
    if fabric.nodes_per_region and not fabric.long_link:
        raise WordError("Nothing joins the regions. Add a [fabric.long_link] table.", "nodes_per_region")
    if fabric.long_link and not fabric.nodes_per_region:
        raise WordError("A long link joins regions. Give nodes_per_region under [fabric].", "long_link")
    if fabric.nodes_per_region and fabric.kind.startswith("dragonfly"):
        raise WordError("A dragonfly has no regions. Remove them, or choose a tree.", "nodes_per_region")
    if fabric.attachment == "nic-per-plane" and fabric.planes > rails:
        raise WordError(
            f"{fabric.planes} planes need as many rails, and a node has {rails}. Use fewer.", "planes"
        )
