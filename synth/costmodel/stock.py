"""The baseline: what stock NCCL, or RCCL on AMD GPUs, is predicted to take, at the same rates as a plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import Floats, runs
from synth.costmodel.choice import expected_us
from synth.costmodel.curve import KNOT_BYTES, Curve, Term, assumed_among, launch_us
from synth.costmodel.outline import Outline, outline
from synth.costmodel.rates import (
    US_PER_BYTE_AT_1_GBS,
    Rates,
    kernel_constants,
    link_constants,
    message_us,
    protocol_rates,
)
from synth.costmodel.traffic import require_queue_pairs
from synth.errors import unknown_name
from synth.kinds import Kind
from synth.targets.call import Protocol
from synth.targets.msccl.limits import FIFO_DEPTH, LIMITS
from synth.topology.model import Cluster, LinkKind

ALGORITHMS = ("ring", "tree", "nvls", "nvls_tree", "pat", "p2p")

_DIRECT_KINDS = (Kind.ALLTOALL, Kind.ALLTOALLV, Kind.GATHER, Kind.SCATTER)
_CHANNEL_BYTES = {Protocol.LL: 4 << 10, Protocol.LL128: 5 << 10, Protocol.SIMPLE: 32 << 10}
"""A call takes a further channel only if each then has this much."""
_SLOT_BYTES = 512 << 10  # the most that a tree or a direct send moves at once


@dataclass(frozen=True, eq=False)
class _Run:
    """One protocol on one cluster. Its methods price parts of a call at every knot."""

    cluster: Cluster
    shape: Outline
    rates: Rates
    queue_pairs: int

    @property
    def near_hop_us(self) -> float:
        return (
            float(self.rates.hop_us[self.shape.near_kind])
            + self.shape.near_latency_us
            + self.rates.transfer_us
        )

    @property
    def far_hop_us(self) -> float:
        return (
            float(self.rates.hop_us[LinkKind.NETWORK])
            + self.shape.far_latencies_us[0]
            + self.rates.transfer_us
        )

    @property
    def longest_extra_us(self) -> float:
        """What the longest way between two domains adds to the mean."""
        return self.shape.far_latencies_us[1] - self.shape.far_latencies_us[0]

    @property
    def payload_bytes(self) -> int:
        return LIMITS["rccl" if self.cluster.gpu.vendor == "amd" else "msccl"].payload_bytes[
            self.rates.protocol
        ]

    @property
    def block_us_per_byte(self) -> float:
        """Of a block that receives and sends on, and either sums or keeps a copy."""
        return self.rates.send_us_per_byte * (1 + self.rates.operand_cost)

    def channels(self, least_share: int = 1) -> Floats:
        wanted = KNOT_BYTES / (_CHANNEL_BYTES[self.rates.protocol] * least_share)
        return np.clip(wanted, 1, self.shape.channels(self.cluster))

    def efficiency(self, kind: int) -> float:
        return self.cluster.constant(f"{LinkKind(kind).name.lower()}.efficiency") * self.rates.efficiency

    def near_us(self, volume: float) -> Floats:
        """When every GPU sends `volume` times the message to its neighbours in the domain."""
        rate_gbs = self.shape.near_gbs * self.efficiency(self.shape.near_kind)
        return volume * KNOT_BYTES * US_PER_BYTE_AT_1_GBS / rate_gbs

    def far_us(self, volume: float, channels: Floats) -> Floats:
        """When every domain sends `volume` times the message, in full transfers."""
        shape, sent_bytes = self.shape, volume * KNOT_BYTES
        if shape.domains == 1:
            return np.zeros_like(KNOT_BYTES)
        rails = np.minimum(channels, shape.rails)
        wire_us = sent_bytes * US_PER_BYTE_AT_1_GBS / (shape.far_gbs * self.efficiency(LinkKind.NETWORK))
        wire_us = wire_us * shape.rails / rails + self.messages_us(sent_bytes / rails / self.payload_bytes)
        window_bytes = min(FIFO_DEPTH[self.rates.protocol] * self.payload_bytes, shape.window_bytes)
        round_trip_us = shape.round_trip_us + 2 * self.rates.hop_us[LinkKind.NETWORK]
        return np.maximum(wire_us, (sent_bytes / channels / window_bytes - 1) * round_trip_us)

    def messages_us(self, count: Floats | float) -> Floats:
        each_us = message_us(self.cluster, self.queue_pairs)[LinkKind.NETWORK]
        time_us: Floats = count * each_us * (self.shape.domains > 1)
        return time_us


_Parts = dict[str, Floats]
"""At each knot, the time that each thing would take if nothing else held the call back."""


def _ring(run: _Run, kind: Kind) -> _Parts:
    shape, passes = run.shape, 2 if kind is Kind.ALLREDUCE else 1
    steps, far_steps = passes * (shape.ranks - 1), passes * (shape.domains - 1)
    volume, shares = (1, 1) if kind.rooted else (steps / shape.ranks, shape.ranks)
    channels = run.channels(shares if run.rates.protocol is Protocol.LL else 1)
    chunk_bytes = KNOT_BYTES / channels / shares
    latency_us = (steps - far_steps) * run.near_hop_us + far_steps * run.far_hop_us
    block_us = volume * KNOT_BYTES / channels * run.block_us_per_byte
    further_loops = np.maximum(chunk_bytes / run.payload_bytes - 1, 0)
    if kind.rooted:  # a chain: slices follow each other through it
        first_us = latency_us + _fill_us(run, chunk_bytes, steps, far_steps)
        loops_us, messages = further_loops * run.rates.transfer_us, 1
    else:
        first_us, loops_us, messages = latency_us + np.zeros(1), further_loops * latency_us, steps
    small_us = run.messages_us(messages * np.maximum(channels / shape.rails, 1) / (1 + further_loops))
    small_us = small_us * np.maximum(1 - chunk_bytes / run.payload_bytes, 0)
    return {
        "scale-up links": first_us + run.near_us(volume),
        "network": np.maximum(first_us, run.far_hop_us * (far_steps > 0) + small_us)
        + run.far_us(volume, channels),
        "thread blocks": first_us + block_us + loops_us,
    }


def _tree(run: _Run, kind: Kind) -> _Parts:
    """A chain within each domain, and two binary trees between them; up, and then down."""
    shape, channels = run.shape, run.channels()
    near_hops, far_hops = 2 * (shape.per_domain - 1), 2 * math.floor(math.log2(shape.domains))
    latency_us = near_hops * run.near_hop_us + far_hops * run.far_hop_us + 2 * run.longest_extra_us
    first_us = latency_us + _fill_us(run, KNOT_BYTES / channels, near_hops + far_hops, far_hops)
    near_volume, far_volume = min(shape.per_domain - 1, 2), min(shape.domains - 1, 2)
    small_us = run.messages_us(far_volume * np.maximum(channels / shape.rails - 1, 0))
    return {
        "scale-up links": first_us + run.near_us(near_volume),
        "network": first_us + small_us + run.far_us(far_volume, channels),
        "thread blocks": first_us
        + max(near_volume, far_volume) * KNOT_BYTES / channels * run.block_us_per_byte,
    }


def _nvls(run: _Run, kind: Kind) -> _Parts:
    """The switch sums and multicasts. Between domains, the sums climb two binary trees."""
    shape, channels, constant = run.shape, run.channels(), run.cluster.constant
    far_hops = 2 * math.floor(math.log2(shape.domains))
    first_us = constant("nccl.nvls_us") + far_hops * run.far_hop_us + 2 * run.longest_extra_us
    fill_us = _fill_us(run, KNOT_BYTES / channels, 2 * far_hops, far_hops)
    volume = 1 + 1 / shape.per_domain if kind is Kind.ALLREDUCE else 1
    switch_us = (
        volume * KNOT_BYTES * US_PER_BYTE_AT_1_GBS / (shape.near_gbs * constant("nccl.nvls_efficiency"))
    )
    return {
        "scale-up switch": first_us + fill_us + np.maximum(switch_us, run.near_us(volume)),
        "network": first_us + fill_us + run.far_us(min(shape.domains - 1, 2), channels),
    }


def _pat(run: _Run, kind: Kind) -> _Parts:
    """Binomial trees, all at once: a ring's bytes in logarithmically many hops."""
    shape, channels = run.shape, run.channels()
    hops, volume = math.ceil(math.log2(shape.ranks)), 1 - 1 / shape.ranks
    first_us = hops * run.far_hop_us + run.longest_extra_us + shape.ranks * run.rates.transfer_us
    return {
        "network": first_us + run.messages_us(hops * channels) + run.far_us(volume, channels) / 0.75,
        "thread blocks": first_us + volume * KNOT_BYTES / channels * run.block_us_per_byte,
    }


def _p2p(run: _Run, kind: Kind) -> _Parts:
    """Every piece goes straight to its rank. With PXN, it first moves to that rank's rail, and joins a batch."""
    shape, most = run.shape, run.shape.channels(run.cluster)
    assert shape.direct_us_per_byte is not None
    near_us_per_byte, far_us_per_byte = shape.direct_us_per_byte
    piece_bytes = KNOT_BYTES / shape.ranks
    slot_bytes = np.minimum(piece_bytes / max(most / shape.ranks, 1), _SLOT_BYTES)
    first_us = run.rates.transfer_us + slot_bytes * run.rates.copy_us_per_byte
    first_us += (shape.per_domain > 1) * run.near_hop_us
    first_us += (shape.domains > 1) * (run.far_hop_us + run.longest_extra_us)
    pieces = (shape.ranks - shape.per_domain) * (1 if kind.rooted else shape.per_domain / shape.rails)
    batch = min(shape.per_domain, 8) if shape.rails > 1 and not kind.rooted else 1
    batched = pieces * (1 + (batch - 1) * run.cluster.constant("nccl.batch_share")) / batch
    messages_us = run.messages_us(np.maximum(batched, pieces * piece_bytes / run.payload_bytes))
    wire_us = KNOT_BYTES * far_us_per_byte / run.efficiency(LinkKind.NETWORK)
    window_bytes = min(FIFO_DEPTH[Protocol.SIMPLE] * run.payload_bytes, shape.window_bytes)
    return {
        "scale-up links": first_us + KNOT_BYTES * near_us_per_byte / run.efficiency(shape.near_kind),
        "network": first_us
        + np.maximum(messages_us + wire_us, (piece_bytes / window_bytes - 1) * shape.round_trip_us),
        "thread blocks": first_us + (KNOT_BYTES - piece_bytes) / most * run.rates.send_us_per_byte,
    }


def _fill_us(run: _Run, channel_bytes: Floats, hops: int, far_hops: int) -> Floats:
    """The first slice's way through a pipeline. The library shrinks slices until there are two per hop."""
    least_bytes = _CHANNEL_BYTES[run.rates.protocol]
    slot_bytes = np.clip(channel_bytes / max(2 * hops, 1), least_bytes, min(_SLOT_BYTES, run.payload_bytes))
    slot_bytes = np.minimum(slot_bytes, channel_bytes)
    near_bytes = slot_bytes if run.rates.protocol is Protocol.SIMPLE else np.minimum(slot_bytes, least_bytes)
    wire_us_per_byte = (
        US_PER_BYTE_AT_1_GBS * run.shape.rails / (run.shape.far_gbs * run.efficiency(LinkKind.NETWORK))
    )
    far_us = far_hops * slot_bytes * (run.block_us_per_byte + wire_us_per_byte)
    return max(hops - far_hops - 1, 0) * near_bytes * run.block_us_per_byte + far_us


_FORMULAS: dict[str, Callable[[_Run, Kind], _Parts]] = dict(
    zip(ALGORITHMS, (_ring, _tree, _nvls, _nvls, _pat, _p2p), strict=True)
)


@dataclass(frozen=True, eq=False)
class Stock:
    """The pairs of algorithm and protocol that one call may use, and how the library ranks them."""

    kind: Kind
    shape: Outline
    queue_pairs: int
    pairs: tuple[tuple[str, Protocol], ...]
    expected_us: Floats | None  # [pair, knot]; None if the library's ranking is not known

    def curve(self, cluster: Cluster, launch: str = "stream") -> Curve:
        terms = self._terms(cluster)
        picks = self._picks(terms)
        ends = np.append(KNOT_BYTES, math.inf)
        picked = tuple(
            replace(terms[picks[span.start]], min_bytes=ends[span.start], max_bytes=ends[span.stop])
            for span in runs(picks)
        )
        kinds = [self.shape.near_kind] * (self.shape.per_domain > 1) + [LinkKind.NETWORK] * (
            self.shape.domains > 1
        )
        names = link_constants(kinds, self.queue_pairs)
        for algorithm, protocol in (self.pairs[pick] for pick in np.unique(picks)):
            names += kernel_constants(protocol, launch)
            names += ["nccl.nvls_us", "nccl.nvls_efficiency"] if algorithm.startswith("nvls") else []
            names += ["nccl.batch_share"] if algorithm == "p2p" and self.shape.domains > 1 else []
        return Curve(launch_us(cluster, launch), picked, assumed_among(cluster, names))

    def choice(self, cluster: Cluster, size_bytes: float) -> tuple[str, Protocol]:
        knot = np.searchsorted(KNOT_BYTES, size_bytes, side="right") - 1
        return self.pairs[int(self._picks(self._terms(cluster))[knot])]

    def _picks(self, terms: list[Term]) -> Floats:
        ranking = np.array([term.knot_us for term in terms]) if self.expected_us is None else self.expected_us
        return ranking.argmin(axis=0)

    def _terms(self, cluster: Cluster) -> list[Term]:
        terms, rates = [], {protocol: protocol_rates(cluster, protocol) for _, protocol in self.pairs}
        for algorithm, protocol in self.pairs:
            parts = _FORMULAS[algorithm](
                _Run(cluster, self.shape, rates[protocol], self.queue_pairs), self.kind
            )
            time_us = np.maximum.accumulate(np.max(list(parts.values()), axis=0))
            slowest = max(parts, key=lambda name: float(parts[name][-1]))
            name = f"{slowest} ({algorithm}, {protocol})"
            terms.append(Term(name, KNOT_BYTES, time_us, float(time_us[-1] / KNOT_BYTES[-1])))
        return terms


def stock(
    cluster: Cluster,
    kind: Kind,
    algorithm: str | None = None,
    protocol: Protocol | None = None,
    queue_pairs: int = 1,
    root: int = 0,
) -> Stock | None:
    """None where the library cannot run. Naming LL128 overrides its hardware check, as NCCL_PROTO does."""
    require_queue_pairs(queue_pairs)
    shape = outline(cluster, kind, queue_pairs, root)
    safe = cluster.constant("ll128.safe") and shape.near_kind != LinkKind.PCIE
    protocols = [protocol] if protocol else [each for each in Protocol if safe or each is not Protocol.LL128]
    pairs = tuple(
        (name, each)
        for name in _algorithms(cluster, shape, kind)
        for each in protocols
        if algorithm in (None, name) and (each is Protocol.SIMPLE or name in ("ring", "tree"))
    )
    if not pairs:
        return None
    ranked = len(pairs) > 1 and cluster.gpu.vendor == "nvidia" and cluster.ranks > 1
    expected = (
        np.array([expected_us(cluster, shape, kind, *pair, KNOT_BYTES) for pair in pairs]) if ranked else None
    )
    return Stock(kind, shape, queue_pairs, pairs, expected)


def stock_curve(
    cluster: Cluster,
    kind: Kind,
    *,
    algorithm: str | None = None,
    protocol: Protocol | None = None,
    launch: str = "stream",
    queue_pairs: int = 1,
    root: int = 0,
) -> Curve | None:
    """At each size, NCCL's own choice among what is left open. RCCL is taken to choose the quickest."""
    options = stock(cluster, kind, algorithm, protocol, queue_pairs, root)
    return options.curve(cluster, launch) if options else None


def stock_choice(cluster: Cluster, kind: Kind, size_bytes: int) -> tuple[str, Protocol] | None:
    """The algorithm and protocol that the library picks when left alone."""
    options = stock(cluster, kind)
    return options.choice(cluster, size_bytes) if options else None


def parse_algorithm(name: str) -> str:
    """One of `ALGORITHMS`. Case, `_` and `-` do not matter."""
    known = {algorithm.replace("_", ""): algorithm for algorithm in ALGORITHMS}
    if (plain := name.lower().replace("_", "").replace("-", "")) not in known:
        raise unknown_name("algorithm of the stock library", name, ALGORITHMS)
    return known[plain]


def _algorithms(cluster: Cluster, shape: Outline, kind: Kind) -> list[str]:
    if kind in _DIRECT_KINDS:
        return ["p2p"] if shape.direct_us_per_byte else []
    in_switch = bool(cluster.constant("nccl.nvls")) and cluster.has_nvswitch and shape.per_domain > 2
    offered = {
        "ring": True,
        "tree": kind is Kind.ALLREDUCE,
        "nvls": in_switch and shape.domains == 1 and not kind.rooted,
        "nvls_tree": in_switch and shape.domains > 1 and kind is Kind.ALLREDUCE,
        "pat": shape.per_domain == 1 < shape.domains and kind in (Kind.ALLGATHER, Kind.REDUCESCATTER),
    }
    return [name for name in offered if offered[name]]
