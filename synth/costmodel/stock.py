"""The baseline: what stock NCCL, or RCCL on AMD GPUs, is predicted to take, at the same rates as a plan."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import Floats, Ints, runs
from synth.costmodel.algorithms import ALGORITHMS as ALGORITHMS
from synth.costmodel.algorithms import Run, algorithm_term
from synth.costmodel.choice import expected_us
from synth.costmodel.curve import KNOT_BYTES, Curve, Term, assumed_among, launch_us
from synth.costmodel.features import DIRECT_KINDS, Features, features_of
from synth.costmodel.protocols import unsafe_on_network
from synth.costmodel.rates import kernel_constants, link_constants, protocol_rates
from synth.costmodel.traffic import require_queue_pairs
from synth.errors import unknown_name
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.topology.model import Cluster, LinkKind


@dataclass(frozen=True, eq=False)
class Stock:
    """The pairs of algorithm and protocol that one call may use, and how the library ranks them."""

    kind: Kind
    features: Features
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
        kinds = [self.features.near_kind] * (self.features.per_domain > 1)
        kinds += [LinkKind.NETWORK] * (self.features.domains > 1)
        names = ["nccl.channels", *link_constants(kinds, self.queue_pairs)]
        for algorithm, protocol in (self.pairs[pick] for pick in np.unique(picks)):
            names += kernel_constants(protocol, launch)
            names += ["nccl.nvls_us", "nccl.nvls_efficiency"] if algorithm.startswith("nvls") else []
            names += ["nccl.p2p_us", "nccl.p2p_share"] if algorithm == "p2p" else []
            names += ["nccl.batch_share"] if algorithm == "p2p" and self.features.domains > 1 else []
        return Curve(launch_us(cluster, launch), picked, assumed_among(cluster, names))

    def only(self, pair: tuple[str, Protocol]) -> Stock:
        """As a tuner row leaves it."""
        return replace(self, pairs=(pair,), expected_us=None)

    def choice(self, cluster: Cluster, size_bytes: float) -> tuple[str, Protocol]:
        knot = np.searchsorted(KNOT_BYTES, size_bytes, side="right") - 1
        return self.pairs[int(self._picks(self._terms(cluster))[knot])]

    def _picks(self, terms: list[Term]) -> Ints:
        ranking = np.array([term.knot_us for term in terms]) if self.expected_us is None else self.expected_us
        picks: Ints = ranking.argmin(axis=0)
        return picks

    def _terms(self, cluster: Cluster) -> list[Term]:
        rates = {protocol: protocol_rates(cluster, protocol) for _, protocol in self.pairs}
        return [
            algorithm_term(
                algorithm,
                Run(cluster, self.features.under(algorithm), rates[protocol], self.queue_pairs),
                self.kind,
            )
            for algorithm, protocol in self.pairs
        ]


def stock(
    cluster: Cluster,
    kind: Kind,
    algorithm: str | None = None,
    protocol: Protocol | None = None,
    queue_pairs: int = 1,
    root: int = 0,
) -> Stock | None:
    """None where the library cannot run. A named protocol skips its safety checks, as NCCL_PROTO does."""
    require_queue_pairs(queue_pairs)
    features = features_of(cluster, kind, queue_pairs, root)
    unsafe = set(unsafe_on_network(cluster))
    if not cluster.constant("ll128.safe") or features.near_kind == LinkKind.PCIE:
        unsafe.add(Protocol.LL128)
    protocols = [protocol] if protocol else [each for each in Protocol if each not in unsafe]
    near_only = [("p2p", Protocol.LL)] * (features.domains == 1)
    pairs = tuple(
        (name, each)
        for name in _algorithms(cluster, features, kind)
        for each in protocols
        if algorithm in (None, name)
        and (each is Protocol.SIMPLE or name in ("ring", "tree") or (name, each) in near_only)
    )
    if not pairs:
        return None
    ranked = len(pairs) > 1 and cluster.gpu.vendor == "nvidia" and cluster.ranks > 1
    expected = (
        np.array([expected_us(cluster, features, kind, *pair, KNOT_BYTES) for pair in pairs])
        if ranked
        else None
    )
    return Stock(kind, features, queue_pairs, pairs, expected)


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


def parse_algorithm(name: str) -> str:
    """One of `ALGORITHMS`. Case, `_` and `-` do not matter."""
    known = {algorithm.replace("_", ""): algorithm for algorithm in ALGORITHMS}
    if (plain := name.lower().replace("_", "").replace("-", "")) not in known:
        raise unknown_name("algorithm of the stock library", name, ALGORITHMS)
    return known[plain]


def _algorithms(cluster: Cluster, features: Features, kind: Kind) -> list[str]:
    if kind in DIRECT_KINDS:
        return ["p2p"] if features.direct_gbs else []
    if not features.near_gbs or (features.domains > 1 and not features.far_gbs):  # no ring closes
        return []
    in_switch = bool(cluster.constant("nccl.nvls")) and cluster.has_nvswitch and features.per_domain > 2
    available = {
        "ring": True,
        "tree": kind is Kind.ALLREDUCE,
        "nvls": in_switch and features.domains == 1 and not kind.rooted,
        "nvls_tree": in_switch and features.domains > 1 and kind is Kind.ALLREDUCE,
        "pat": features.per_domain == 1 < features.domains and kind in (Kind.ALLGATHER, Kind.REDUCESCATTER),
    }
    return [name for name in available if available[name]]
