"""Which lanes of a generated fabric a fault such as `spine3` or `plane1/leaf0-spine2` slows."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from synth.arrays import Bools, Floats
from synth.topology.cables import Cables, Tier
from synth.topology.layout import Layout
from synth.topology.network import no_such_part

_PART = r"(?:leaf|spine|pod|region)\d{1,9}|core"
_FAULT = re.compile(rf"(?=.)(?:plane(\d{{1,9}})(?:/(?=.)|$))?(?:({_PART})(?:-({_PART}))?)?", re.ASCII)


def lane_shares(
    layout: Layout, trunks: Cables, faults: Mapping[str, float], host: str
) -> tuple[Floats, Floats]:
    """What is left of each [port, plane] and each [trunk, plane, spine]. `host` is an example for errors."""
    port_share = np.ones((len(layout.leaf_of_port), layout.planes))
    trunk_share = np.ones((len(trunks), layout.planes, layout.spines))
    for name, share in faults.items():
        if not (match := _FAULT.fullmatch(name)):
            raise no_such_part(name, _examples(layout, host))
        leaves, weight, spine = _struck(layout, trunks, match[2], match[3])
        inside, plane = _plane(layout, None if match[1] is None else int(match[1]))
        leaves, weight = leaves & inside[: layout.leaves], weight * inside[trunks.a]
        if not (leaves.any() or weight.any()):
            raise no_such_part(name, _examples(layout, host))
        port_share[leaves[layout.leaf_of_port], plane] *= share
        trunk_share[weight > 0, plane, spine] *= 1 - (1 - share) * weight[weight > 0, None, None]
    return port_share, trunk_share


def _struck(
    layout: Layout, trunks: Cables, part: str | None, peer: str | None
) -> tuple[Bools, Floats, slice]:
    """The leaves that a fault slows, how much of each trunk's lanes it takes, and at which spine."""
    ours, spine = _vertices(layout, part)
    leaves = ours[: layout.leaves]
    if peer:
        theirs, peer_spine = _vertices(layout, peer)
        joining = (ours[trunks.a] & theirs[trunks.b]) | (ours[trunks.b] & theirs[trunks.a])
        return np.zeros_like(leaves), joining.astype(float), peer_spine if "spine" in peer else spine
    weight = (ours[trunks.a] | ours[trunks.b]).astype(float)
    if part and part.startswith("pod"):
        weight *= trunks.tier == Tier.REGION
    elif part and leaves.any() and not layout.has_spines:  # a dragonfly's router has global links too
        group = layout.group_of_leaf[leaves][0]
        its_own = (trunks.a == layout.leaves + group) | (trunks.b == layout.leaves + group)
        weight[its_own] = 1 / np.count_nonzero(layout.group_of_leaf == group)
    return leaves, weight, spine


def _vertices(layout: Layout, part: str | None) -> tuple[Bools, slice]:
    """The vertices that a name such as `spine3` stands for, and its lane among the spines."""
    chosen = np.full(layout.leaves + layout.groups + layout.regions, part is None)
    leaves, groups, cores = np.split(chosen, [layout.leaves, layout.leaves + layout.groups])
    kind = (part or "").rstrip("0123456789")
    number = int((part or "")[len(kind) :] or 0)
    if kind == "spine" and layout.has_spines:
        group, spine = divmod(number, layout.spines)
        groups[group : group + 1] = True
        return chosen, slice(spine, spine + 1)
    if kind == "leaf":
        leaves[number : number + 1] = True
    elif kind == "pod":
        groups[layout.pod_of_group == number] = True
    elif kind in ("region", "core"):
        cores[number : number + 1] = True
    return chosen, slice(None)


def _plane(layout: Layout, plane: int | None) -> tuple[Bools, slice]:
    """The vertices that have a part in this plane, and its lane. Long links belong to no plane."""
    inside = np.full(layout.leaves + layout.groups + layout.regions, plane is None)
    if plane is None:
        return inside, slice(None)
    if layout.fabric.attachment == "split-nic":
        inside[: -layout.regions] = plane < layout.planes
        return inside, slice(plane, plane + 1)
    island = layout.island_of_group[np.append(layout.group_of_leaf, np.arange(layout.groups))]
    inside[: -layout.regions] = island % layout.fabric.planes == plane
    return inside, slice(None)


def _examples(layout: Layout, host: str) -> str:
    counts = {
        "leaf": layout.leaves,
        "spine": layout.groups * layout.spines * layout.has_spines,
        "plane": layout.fabric.planes,
    }
    parts = [f"{part}0 to {part}{count - 1}" for part, count in counts.items() if count > 1]
    return ", ".join([f"{host}/nic0", *parts, *["leaf0-spine0"] * layout.has_spines])
