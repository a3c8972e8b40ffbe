"""What a protocol costs on a cluster: the constants, as the formulas use them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from synth.arrays import Floats
from synth.protocols import Protocol, transfer_bytes
from synth.topology.model import Cluster, LinkKind

US_PER_BYTE_AT_1_GBS = 1e-3

_LEAST_SIMPLE_SLICE_BYTES = 32 << 10


@dataclass(frozen=True, eq=False)
class Rates:
    """Times of one thread block and of one hop. Bytes are data, without the protocol's flags."""

    protocol: Protocol
    payload_bytes: int  # of a full transfer, in the library of these GPUs' vendor
    efficiency: float  # data bytes per byte on a link
    send_us_per_byte: float
    copy_us_per_byte: float
    operand_cost: float  # of each operand and result beyond one of each, as a share of the above
    memory_us_per_byte: float  # of the whole GPU
    local_us: float  # of a step that neither sends nor receives
    transfer_us: float
    wait_us: float
    hop_us: Floats  # by `LinkKind`, without the wires

    def slice_bytes(self, transfer_bytes: Floats, *, network: bool) -> Floats:
        """How much of a transfer must arrive before the receiver starts on it.

        Simple cuts a transfer in two. LL and LL128 stream it, but a NIC takes only whole ones.
        """
        if self.protocol is Protocol.SIMPLE:
            return np.minimum(transfer_bytes, np.maximum(transfer_bytes / 2, _LEAST_SIMPLE_SLICE_BYTES))
        return transfer_bytes if network else np.minimum(transfer_bytes, self.payload_bytes / 8)


def protocol_rates(cluster: Cluster, protocol: Protocol) -> Rates:
    constant, name = cluster.constant, protocol.lower()
    simple = protocol is Protocol.SIMPLE
    block_share = 1.0 if simple else constant(f"{name}.block_share")
    hop_us = by_kind(cluster, "hop_us")
    if simple:
        hop_us[LinkKind.NETWORK] += constant("network.flush_us")
    return Rates(
        protocol,
        payload_bytes=transfer_bytes(cluster.gpu.vendor, constant("nccl.buffer_bytes"))[protocol],
        efficiency=1.0 if simple else constant(f"{name}.efficiency"),
        send_us_per_byte=US_PER_BYTE_AT_1_GBS / (constant("block.send_gbs") * block_share),
        copy_us_per_byte=US_PER_BYTE_AT_1_GBS / (constant("block.copy_gbs") * block_share),
        operand_cost=constant("block.operand_cost"),
        memory_us_per_byte=US_PER_BYTE_AT_1_GBS / (constant("memory.gbs") * constant("memory.efficiency")),
        local_us=constant("block.step_us"),
        transfer_us=constant("block.step_us")
        + (0 if protocol is Protocol.LL else constant(f"{name}.step_us")),
        wait_us=constant("block.wait_us"),
        hop_us=hop_us,
    )


def by_kind(cluster: Cluster, name: str) -> Floats:
    """The constant `<kind>.<name>` of each `LinkKind`."""
    return np.array([cluster.constant(f"{kind.name.lower()}.{name}") for kind in LinkKind], float)


def message_us(cluster: Cluster, queue_pairs: int) -> Floats:
    """How long a message occupies the sender's port beyond its bytes, by `LinkKind`."""
    time_us = by_kind(cluster, "message_us")
    time_us[LinkKind.NETWORK] += (queue_pairs - 1) * cluster.constant("network.queue_pair_us")
    return time_us


def link_constants(kinds: Iterable[int], queue_pairs: int = 1) -> list[str]:
    """The names of the constants that price traffic on these kinds of link."""
    names = [
        f"{LinkKind(kind).name.lower()}.{name}"
        for kind in kinds
        for name in ("efficiency", "hop_us", "message_us")
    ]
    return names + ["network.queue_pair_us"] * (queue_pairs > 1 and "network.hop_us" in names)


def kernel_constants(protocol: Protocol, launch: str) -> list[str]:
    """The names of the constants that price a kernel's own work."""
    own = {
        Protocol.LL: ["ll.block_share"],
        Protocol.LL128: ["ll128.block_share", "ll128.step_us"],
        Protocol.SIMPLE: ["simple.step_us"],
    }
    launches = ["launch.graph_us", "launch.stream_us"] if launch == "stream" else ["launch.graph_us"]
    return [*launches, "block.send_gbs", "block.copy_gbs", "block.step_us", *own[protocol]]
