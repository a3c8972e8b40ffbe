"""The time of each of the stock library's algorithms, in closed form, at every knot.

For n ranks in m domains of k, with bytes counted for each byte of the message:

- A ring takes n - 1 hops in every loop, and puts (n - 1) / n across every cut. An allreduce doubles both.
- A tree takes 2 (k - 1 + log m) hops and the fill of its pipeline. It sends 2 from each GPU and each domain,
  and 1 between two domains.
- NVLS and its tree take `nccl.nvls_us` and 2 log m hops, and send 1 + 1 / k from each GPU at
  `nccl.nvls_efficiency`.
- PAT, with one rank in each domain, takes log n hops, and a ring's bytes at three quarters of its rate.
- Direct sends with PXN take `nccl.p2p_us`, a hop to the destination's rail and one along it. Each piece
  travels once, at `nccl.p2p_share` of a scale-up link. On one node, pieces up to 16 KiB use LL. Eight
  messages form a batch, in which each after the first costs `nccl.batch_share`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from synth.arrays import Floats
from synth.costmodel.curve import KNOT_BYTES, Term
from synth.costmodel.features import Features
from synth.costmodel.rates import US_PER_BYTE_AT_1_GBS, Rates, message_us
from synth.kinds import Kind
from synth.protocols import FIFO_DEPTH, Protocol
from synth.topology.model import Cluster, LinkKind

_CHANNEL_BYTES = {Protocol.LL: 4 << 10, Protocol.LL128: 5 << 10, Protocol.SIMPLE: 32 << 10}
"""A call takes a further channel only if each then has this much."""

_SLOT_BYTES = 512 << 10  # the most that a tree or a direct send moves at once
_NETWORK_SLOT_BYTES = 128 << 10  # and a direct send, once the network is involved
_NVLS_HOPS = 3  # scatter, sum and gather
_PXN_BATCH = 8
_PAT_SHARE = 0.75  # of a ring's rate

_Parts = dict[str, Floats]
"""The time that each thing would take if nothing else held the call back."""


@dataclass(frozen=True, eq=False)
class Run:
    """One protocol on one cluster."""

    cluster: Cluster
    features: Features
    rates: Rates
    queue_pairs: int

    @property
    def block_us_per_byte(self) -> float:
        """Of a block that receives and sends on, and either sums or keeps a copy."""
        return self.rates.send_us_per_byte * (1 + self.rates.operand_cost)

    @property
    def rail_us_per_byte(self) -> float:
        return self.us_per_byte(LinkKind.NETWORK) * self.features.rails / self.features.far_gbs

    def us_per_byte(self, kind: int) -> float:
        """On a link of this kind whose data sheet says 1 GB/s."""
        efficiency = self.cluster.constant(f"{LinkKind(kind).name.lower()}.efficiency")
        return US_PER_BYTE_AT_1_GBS / (efficiency * self.rates.efficiency)

    def latency_us(self, near_hops: int, far_hops: int, longest_hops: int = 0) -> float:
        """`longest_hops` of the far ones take the longest way between two domains, the rest the mean."""
        features, rates = self.features, self.rates
        mean_us, longest_us = features.far_latencies_us
        near_us = near_hops * (
            rates.hop_us[features.near_kind] + features.near_latency_us + rates.transfer_us
        )
        far_us = far_hops * (rates.hop_us[LinkKind.NETWORK] + mean_us + rates.transfer_us)
        return float(near_us + far_us + longest_hops * (longest_us - mean_us))

    def channels(self, shares: int = 1) -> Floats:
        wanted = KNOT_BYTES / (_CHANNEL_BYTES[self.rates.protocol] * shares)
        channels: Floats = np.clip(wanted, 1, self.features.channels)
        return channels

    def near_us(self, volume: float) -> Floats:
        """When every GPU sends `volume` times the message to its neighbours in the domain."""
        return volume * KNOT_BYTES * self.us_per_byte(self.features.near_kind) / self.features.near_gbs

    def far_us(self, volume: float, channels: Floats, transfers: float) -> Floats:
        """When every domain sends `volume` times the message, in at least so many transfers on each channel.

        The rails carry bytes and messages, and each channel has only so much in flight over its round trip.
        """
        features, rates = self.features, self.rates
        if features.domains == 1:
            return np.zeros_like(KNOT_BYTES)
        channel_bytes = volume * KNOT_BYTES / channels
        count = np.maximum(channel_bytes / rates.payload_bytes, transfers)
        channel_us = channel_bytes * self.rail_us_per_byte + count * self.message_us
        windows = np.maximum(count / FIFO_DEPTH[rates.protocol], channel_bytes / features.window_bytes)
        round_trip_us = features.round_trip_us + 2 * rates.hop_us[LinkKind.NETWORK]
        rail_us = channel_us * np.maximum(channels / features.rails, 1)
        time_us: Floats = np.maximum(rail_us, (windows - 1) * round_trip_us)
        return time_us

    @property
    def message_us(self) -> float:
        return float(message_us(self.cluster, self.queue_pairs)[LinkKind.NETWORK])

    def crossing_us_per_byte(self, channels: Floats) -> Floats:
        """Of one slice's way to the next domain. A rail's channels start together, and so take turns."""
        turns = np.maximum(channels / self.features.rails, 1)
        return self.block_us_per_byte + turns * self.rail_us_per_byte

    def fill_us(self, channels: Floats, near_hops: int, far_hops: int) -> Floats:
        """The first slice's way through a pipeline. Slices shrink until there are two for each hop."""
        least_bytes, channel_bytes = _CHANNEL_BYTES[self.rates.protocol], KNOT_BYTES / channels
        wanted_bytes = np.maximum(channel_bytes / max(2 * (near_hops + far_hops), 1), least_bytes)
        slot_bytes = np.minimum(
            np.minimum(wanted_bytes, channel_bytes), min(_SLOT_BYTES, self.rates.payload_bytes)
        )
        simple = self.rates.protocol is Protocol.SIMPLE
        near_us = (
            near_hops
            * (slot_bytes if simple else np.minimum(slot_bytes, least_bytes))
            * self.block_us_per_byte
        )
        far_us = far_hops * slot_bytes * self.crossing_us_per_byte(channels)
        time_us: Floats = near_us + far_us
        return time_us


def algorithm_term(algorithm: str, run: Run, kind: Kind) -> Term:
    """It is named for what limits the largest calls."""
    parts = (_chain if algorithm == "ring" and kind.rooted else _FORMULAS[algorithm])(run, kind)
    time_us = np.maximum.accumulate(np.max(list(parts.values()), axis=0))
    name = f"{max(parts, key=lambda name: float(parts[name][-1]))} ({algorithm}, {run.rates.protocol})"
    return Term(name, KNOT_BYTES, time_us, float(time_us[-1] / KNOT_BYTES[-1]))


def _ring(run: Run, kind: Kind) -> _Parts:
    """Each channel passes a chunk round, loop after loop. A loop starts when the one before it has ended."""
    features, rates, passes = run.features, run.rates, 2 if kind is Kind.ALLREDUCE else 1
    steps, far_steps = passes * (features.ranks - 1), passes * (features.domains - 1)
    # Under LL a channel is added only when every rank's chunk fills one, but for RCCL within a node.
    sparing = rates.protocol is Protocol.LL and (run.cluster.gpu.vendor != "amd" or features.domains > 1)
    channels, volume = run.channels(features.ranks if sparing else 1), steps / features.ranks
    chunk_bytes = KNOT_BYTES / channels / features.ranks
    transfer_bytes = np.minimum(chunk_bytes, rates.payload_bytes)
    near_bytes, far_bytes = (rates.slice_bytes(transfer_bytes, network=far) for far in (False, True))
    near_steps = steps - far_steps
    ends_us = near_bytes * (rates.send_us_per_byte + rates.copy_us_per_byte)  # the first slice and the last
    latency_us = run.latency_us(near_steps, far_steps)
    loop_us = latency_us + near_steps * near_bytes * run.block_us_per_byte
    loop_us += far_steps * far_bytes * (run.block_us_per_byte + run.rail_us_per_byte)
    far_us = np.maximum(
        latency_us + run.far_us(volume, channels, 0),
        run.latency_us(0, min(far_steps, 1)) + run.far_us(volume, channels, steps),
    )
    return {
        "scale-up links": latency_us + run.near_us(volume) + ends_us,
        "network": far_us + ends_us,
        "thread blocks": latency_us + steps * chunk_bytes * run.block_us_per_byte + ends_us,
        "latency of each loop": loop_us * np.maximum(chunk_bytes / rates.payload_bytes, 1) + ends_us,
    }


def _chain(run: Run, kind: Kind) -> _Parts:
    """A ring that is cut at the root."""
    return _pipeline(run, run.features.ranks - run.features.domains, run.features.domains - 1, 0, (1, 1))


def _tree(run: Run, kind: Kind) -> _Parts:
    """A chain within each domain, and two binary trees between them; up, and then down."""
    features = run.features
    volumes = min(features.per_domain - 1, 2), min(features.domains - 1, 2)
    return _pipeline(
        run, 2 * (features.per_domain - 1), 2 * math.floor(math.log2(features.domains)), 2, volumes
    )


def _pipeline(run: Run, near_hops: int, far_hops: int, longest_hops: int, volumes: tuple[int, int]) -> _Parts:
    channels = run.channels()
    first_us = run.latency_us(near_hops, far_hops, longest_hops)
    fill_us = first_us + run.fill_us(channels, max(near_hops - 1, 0), far_hops)
    return {
        "scale-up links": fill_us + run.near_us(volumes[0]),
        "network": fill_us + run.far_us(volumes[1], channels, volumes[1]),
        "thread blocks": fill_us + max(volumes) * KNOT_BYTES / channels * run.block_us_per_byte,
    }


def _nvls(run: Run, kind: Kind) -> _Parts:
    """The switch sums and multicasts. Between domains, the sums climb two binary trees."""
    features, channels, constant = run.features, run.channels(), run.cluster.constant
    far_hops = 2 * math.floor(math.log2(features.domains))
    first_us = constant("nccl.nvls_us") + run.latency_us(0, far_hops, 2)
    fill_us = first_us + run.fill_us(channels, _NVLS_HOPS, far_hops)
    volume = 1 + 1 / features.per_domain if kind is Kind.ALLREDUCE else 1
    switch_us = (
        volume * KNOT_BYTES * US_PER_BYTE_AT_1_GBS / (features.near_gbs * constant("nccl.nvls_efficiency"))
    )
    return {
        "scale-up switch": fill_us + np.maximum(switch_us, run.near_us(volume)),
        "network": fill_us + run.far_us(min(features.domains - 1, 2), channels, 1),
    }


def _pat(run: Run, kind: Kind) -> _Parts:
    """Binomial trees, all at once: a ring's bytes in logarithmically many hops."""
    ranks, channels = run.features.ranks, run.channels()
    hops, volume = math.ceil(math.log2(ranks)), 1 - 1 / ranks
    first_us = run.latency_us(0, hops, 1) + ranks * run.rates.transfer_us
    return {
        "network": first_us + run.far_us(volume / _PAT_SHARE, channels, hops),
        "thread blocks": first_us + volume * KNOT_BYTES / channels * run.block_us_per_byte,
    }


def _p2p(run: Run, kind: Kind) -> _Parts:
    """Each piece goes straight to its rank. With PXN it first moves to that rail, and joins a batch."""
    features, rates, most = run.features, run.rates, run.cluster.constant("nccl.channels")
    assert features.direct_gbs is not None
    near_gbs, far_gbs = features.direct_gbs
    is_far, piece_bytes = features.domains > 1, KNOT_BYTES / features.ranks
    slot_bytes = np.minimum(
        piece_bytes / max(most / features.ranks, 1), _NETWORK_SLOT_BYTES if is_far else _SLOT_BYTES
    )
    first_us = run.latency_us(features.per_domain > 1, is_far, 1) + rates.transfer_us
    first_us += run.cluster.constant("nccl.p2p_us")
    fill_us = first_us + slot_bytes * (rates.copy_us_per_byte + is_far * rates.send_us_per_byte)

    pieces = (features.ranks - features.per_domain) * (
        1 if kind.rooted else features.per_domain / features.rails
    )
    batch = min(features.per_domain, _PXN_BATCH) if features.rails > 1 and not kind.rooted else 1
    batched = (1 + (batch - 1) * run.cluster.constant("nccl.batch_share")) / batch
    messages_us = pieces * np.maximum(batched, piece_bytes / rates.payload_bytes) * run.message_us
    near_us = KNOT_BYTES * run.us_per_byte(features.near_kind) / near_gbs
    wire_us = KNOT_BYTES * run.us_per_byte(LinkKind.NETWORK) / far_gbs
    window_bytes = min(FIFO_DEPTH[rates.protocol] * rates.payload_bytes, features.window_bytes)
    return {
        "scale-up links": fill_us + near_us / run.cluster.constant("nccl.p2p_share"),
        "network": fill_us + messages_us + wire_us,
        "bytes in flight": fill_us + (piece_bytes / window_bytes - 1) * features.round_trip_us,
        "thread blocks": fill_us + (KNOT_BYTES - piece_bytes) / most * rates.send_us_per_byte,
    }


_FORMULAS = {"ring": _ring, "tree": _tree, "nvls": _nvls, "nvls_tree": _nvls, "pat": _pat, "p2p": _p2p}
ALGORITHMS = tuple(_FORMULAS)
