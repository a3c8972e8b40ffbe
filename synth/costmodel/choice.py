"""How NCCL 2.30 ranks its algorithms. These numbers are the library's own: they choose, and never predict."""

from __future__ import annotations

import math

import numpy as np

from synth.arrays import Floats
from synth.costmodel.features import Features
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.topology.model import Cluster, LinkKind

# Triples are LL, LL128, Simple.
_BASE_US = {"ring": (6.6, 14.0, 8.4), "tree": (6.8, 14.0, 8.4)}
_NVLINK_US = {"ring": (0.6, 1.9, 3.4), "tree": (0.6, 1.25, 4.0)}
_PCIE_US = {"ring": (1.0, 2.5, 5.7), "tree": (1.0, 1.9, 4.0)}
_NETWORK_US = {"ring": (2.7, 4.0, 14.0), "tree": (5.0, 8.5, 14.0)}

# In tenths, for each power of two from 512 B to 256 MiB.
_TREE_SHARE = (
    (10, 9, 8, 7, 7, 7, 7, 6, 5, 4, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10),
    (10, 10, 9, 8, 8, 8, 7, 6, 6, 6, 6, 6, 6, 8, 9, 9, 9, 9, 10, 10),
    (9, 9, 9, 9, 8, 7, 6, 6, 5, 5, 5, 5, 6, 7, 8, 7, 7, 8, 9, 9),
)

_NEAR_SHARE, _FAR_SHARE = 0.8, 0.96  # of the data sheet's rate, as its topology search counts links
_P2P_LL_BYTES = 16 << 10

# By generation: the fastest channel that its search tries for NVLS, and the share of that which it expects.
_NVLS = {"hopper": (60.0, 0.85), "blackwell": (90.0, 0.74)}


def expected_us(
    cluster: Cluster, features: Features, kind: Kind, algorithm: str, protocol: Protocol, sizes: Floats
) -> Floats:
    """The time that NCCL expects; it runs the pair with the least."""
    column = list(Protocol).index(protocol)
    if algorithm == "p2p":  # a threshold, not a model
        return np.where((sizes / features.ranks <= _P2P_LL_BYTES) == (protocol is Protocol.LL), 0.0, 1.0)
    if algorithm == "ring":
        return _ring_us(cluster, features, kind, column, sizes)
    if algorithm == "tree":
        return _tree_us(cluster, features, column, sizes)
    depth = math.floor(math.log2(features.domains))
    if algorithm == "pat":
        return 8 + depth * 14 / 3.5 + 2.8 * features.ranks + sizes / (750 * _ring_gbs(features))
    # Each GPU heads one channel, and its links carry all channels once and its own twice.
    fastest_gbs, share = _NVLS.get(cluster.gpu.generation, _NVLS["blackwell"])
    channel_gbs = min(features.near_gbs * _NEAR_SHARE / (features.per_domain + 1), fastest_gbs)
    bus_gbs = channel_gbs * share * (features.per_domain - 1)
    if kind is not Kind.ALLREDUCE:
        return 25 + sizes / (1000 * bus_gbs * (1 - 1 / features.per_domain))
    bus_gbs = min(2 * bus_gbs, features.nics_gbs * _FAR_SHARE * (2 if features.domains == 2 else 1))
    return 25 + 2 * depth * 20.9 + sizes * 2 * (1 - 1 / features.ranks) / (1000 * bus_gbs)


def _ring_us(cluster: Cluster, features: Features, kind: Kind, column: int, sizes: Floats) -> Floats:
    passes, simple = (2 if kind is Kind.ALLREDUCE else 1), column == 2
    steps, far_steps = passes * (features.ranks - 1), passes * (features.domains - 1)
    near_us = (_PCIE_US if features.near_kind == LinkKind.PCIE else _NVLINK_US)["ring"][column]
    if features.domains > 1:
        near_us = max(near_us, 3 if simple else 1)
    far_us = _NETWORK_US["tree" if features.per_domain == 1 else "ring"][column]
    latency_us = _BASE_US["ring"][column] + (steps - far_steps) * near_us + far_steps * far_us
    if simple and kind is Kind.ALLREDUCE and features.domains > 1:
        latency_us *= 1.4
    rate_gbs = _ring_gbs(features)
    bus_gbs = (min(rate_gbs / 2, _ll_gbs(cluster, features)), 0.92 * rate_gbs, rate_gbs)[column]
    return latency_us + sizes * (1 if kind.rooted else steps / features.ranks) / (1000 * bus_gbs)


def _tree_us(cluster: Cluster, features: Features, column: int, sizes: Floats) -> Floats:
    near_us = (_PCIE_US if features.near_kind == LinkKind.PCIE else _NVLINK_US)["tree"][column]
    depth = math.floor(math.log2(features.domains))
    hops_us = (features.per_domain - 1) * near_us + depth * _NETWORK_US["tree"][column]
    far_gbs = features.nics_gbs * _FAR_SHARE * (2 if features.domains == 2 else 1)
    rate_gbs = 0.92 * min(features.near_gbs * _NEAR_SHARE, far_gbs)
    ll128_gbs = rate_gbs * (7 / 9 if features.domains == 1 else 15 / 16)
    bus_gbs = (min(rate_gbs / 3.8, _ll_gbs(cluster, features)), ll128_gbs, rate_gbs)[column]
    power = np.frexp(sizes)[1] - 1
    share = np.append(_TREE_SHARE[column], 10)[np.clip(power - 9, 0, len(_TREE_SHARE[column]))] / 10
    time_us: Floats = _BASE_US["tree"][column] + 2 * hops_us + 2 * sizes / (1000 * bus_gbs * share)
    return time_us


def _ring_gbs(features: Features) -> float:
    return min(features.near_gbs * _NEAR_SHARE, features.nics_gbs * _FAR_SHARE)


def _ll_gbs(cluster: Cluster, features: Features) -> float:
    return (
        cluster.constant("nccl.ll_gbs") if features.domains == 1 else 39.0 if features.domains == 2 else 20.4
    )
