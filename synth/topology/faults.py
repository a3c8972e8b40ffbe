"""Sorting the `[faults]` of a cluster file by the parts that they name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Floats
from synth.topology.cables import named
from synth.topology.documents import WordError
from synth.topology.network import no_such_part
from synth.topology.nodes import NodeGraph

_NIC = re.compile(r"nic(\d{1,9}(?:\+\d{1,9})*)(?:/plane(\d{1,9}))?", re.ASCII)


@dataclass(frozen=True, eq=False)
class Damage:
    """The share of its rate that each part has left."""

    nic_share: Floats  # [node, nic, plane]
    cable_share: dict[int, Floats]  # of the nodes with a fault inside
    drained: Bools  # [node, gpu]
    in_network: dict[str, float]  # the faults that name no node, for the fabric to find
    draining: dict[str, float]  # the faults that take GPUs out of the job


def assess(
    faults: Mapping[str, float], node: NodeGraph, hosts: Mapping[str, int], shape: tuple[int, int]
) -> Damage:
    """`shape` is the number of nodes, and of the planes that each NIC has a port in."""
    nodes, planes = shape
    damage = Damage(
        np.ones((nodes, len(node.nic_gbs), planes)), {}, np.zeros((nodes, node.gpus), bool), {}, {}
    )
    vertex_of = {name: vertex for vertex, name in enumerate(node.names)}
    for name, share in faults.items():
        if not 0 <= share <= 1 or 0 < share < 1e-9:
            raise WordError(
                f"The fault {name!r} is {share}. Give the share of its rate left, from 0 to 1.", name
            )
        host, _, part = name.partition("/")
        if not name or name.endswith("/"):
            raise no_such_part(name, f"{host or 'node0'}/gpu0")
        if host not in hosts and nodes > 1:
            damage.in_network[name] = share
            continue
        number, part = (hosts[host], part) if host in hosts else (0, name)
        if share == 0 and (not part or vertex_of.get(part, node.gpus) < node.gpus):
            damage.drained[number, vertex_of[part] if part else slice(None)] = True
            damage.draining[name] = share
        elif not _slow(damage, number, part, share, node, vertex_of):
            raise no_such_part(name, _examples(node, f"{host}/" if host in hosts else ""))
    return damage


def _examples(node: NodeGraph, prefix: str) -> str:
    parts = [f"nic0 to nic{len(node.nic_gbs) - 1}"] if len(node.nic_gbs) else ["gpu0"]
    parts += node.nic_names[:1]
    if len(node.cables):
        parts.append(f"{node.names[node.cables.a[0]]}-{node.names[node.cables.b[0]]}")
    unnamed = len(node.nic_gbs) and not node.nic_names
    return " or ".join(prefix + part for part in parts) + ", or give the node `nic_names`" * bool(unnamed)


def _slow(
    damage: Damage, number: int, part: str, share: float, node: NodeGraph, vertex_of: Mapping[str, int]
) -> bool:
    """Slows a part of a node, or all of it. False if the node has no such part."""
    nic_share = damage.nic_share[number]
    for names in (node.nic_names, node.nic_aliases):
        part = f"nic{names.index(part)}" if part in names else part
    if match := _NIC.fullmatch(part):
        nics = [int(nic) for nic in match[1].split("+")]
        if max(nics) >= nic_share.shape[0] or int(match[2] or 0) >= nic_share.shape[1]:
            return False
        for nic in {*nics}:
            nic_share[nic, int(match[2]) if match[2] else slice(None)] *= share
        return True
    hit = named(part, node.cables, vertex_of) if part else np.ones(len(node.cables), bool)
    if hit is None:
        return False
    nic_share *= 1 if part else share
    damage.cable_share[number] = damage.cable_share.get(number, 1) * np.where(hit, share, 1)
    return True
