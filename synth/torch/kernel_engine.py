"""The engine of the target `kernel`: which kernels a group gets, alone or joined by the stock library."""

from __future__ import annotations

import math
import sys

import numpy as np
import torch
from msgspec.structs import replace

from synth.arrays import Ints
from synth.costmodel.curve import launch_us
from synth.costmodel.rates import protocol_rates
from synth.costmodel.stock import stock_curve
from synth.errors import InfeasibleError, InputError, LimitError, TopologyError
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.schedule.stored import from_document
from synth.targets.kernel.program import KINDS, MAX_RANKS
from synth.targets.kernel.runtime import has_nvrtc
from synth.targets.registry import target_for
from synth.topology.domains import peer_domains
from synth.topology.model import Cluster
from synth.torch.kernels import Domain, can_run, checked
from synth.torch.peers import Peers
from synth.torch.rails import WITHIN, Rails
from synth.torch.reduction import Reduction
from synth.torch.settings import Settings, cluster_on
from synth.torch.signature import Signature
from synth.torch.stock import is_in_place
from synth.torch.worker import Runner
from synth.tuning.choices import StoredPlan
from synth.tuning.tables import planned

TARGET = "kernel"


class Kernels:
    prepares_each_size = False

    @staticmethod
    def nominate(
        cluster: Cluster, peers: Peers, signature: Signature, settings: Settings, rival_us: float
    ) -> StoredPlan | None:
        """The model knows GPUs, so a plan for the host has no predicted time, and always gets its trial."""
        kind, size_bytes, _, root = signature
        is_host, width = peers.device.type == "cpu", _width(cluster)
        if not (kind in KINDS and width and _has_kernels(peers)) or settings.slices:
            return None
        if not is_host and rival_us <= cluster.constant("kernel.launch_us"):
            return None
        gpus, rails_us = cluster.gpu_of_rank.reshape(-1, width), 0.0
        if len(gpus) > 1 and (rails_us := _rails_us(cluster, gpus, signature)) >= (
            math.inf if is_host else rival_us
        ):
            return None
        protocol = "Simple" if is_host else None  # on the host, packets cannot be moved as vectors
        try:
            parts = tuple(
                planned(
                    cluster_on(cluster, tuple(gpus[0].tolist())),
                    TARGET,
                    each,
                    size_bytes,
                    root % width,
                    settings.effort,
                    in_place=is_in_place(each),
                    protocol=protocol,
                )
                for each in (WITHIN.get(kind, (kind,)) if len(gpus) > 1 else (kind,))
            )
            plan = (
                parts[0]
                if len(gpus) == 1
                else StoredPlan(TARGET, f"{parts[0].algorithm}-and-rails", None, parts=parts)
            )
            Kernels.completed(cluster, plan, signature, settings)
        except (InfeasibleError, LimitError, TopologyError):
            return None
        return replace(plan, time_us=None if is_host else rails_us + sum(part.time_us or 0 for part in parts))

    @staticmethod
    def completed(cluster: Cluster, plan: StoredPlan, signature: Signature, settings: Settings) -> StoredPlan:
        """Every domain must have the links that the first one's kernels use."""
        width, kind = _width(cluster), signature.kind
        kinds = WITHIN.get(kind, (kind,)) if plan.parts else (kind,)
        calls = [from_document(part.schedule).collective for part in plan.parts or (plan,)]
        if not width or [(each.kind, each.ranks, each.root) for each in calls] != [
            (each, width, signature.root % width) for each in kinds
        ]:
            raise InputError(
                f"The kernel {plan.algorithm} is for another call or cluster. Write the bundle again."
            )
        for part, each in zip(plan.parts or (plan,), kinds, strict=True):
            sends = target_for(TARGET).sends(cluster, checked(part, each))
            firsts = np.arange(0, cluster.ranks, width)[:, None]
            src, dst = np.unique([sends.src, sends.dst], axis=1)
            if not cluster.paths(firsts + src, firsts + dst).reachable.all():
                raise LimitError(f"The kernel {plan.algorithm} needs a link that one of the domains lacks.")
        return plan

    def __init__(self, plan: StoredPlan, peers: Peers) -> None:
        self._domains = [Domain(part, peers) for part in plan.parts or (plan,)]
        self._has_rails = bool(plan.parts)

    def runner(self, signature: Signature, reduction: Reduction | None) -> Runner | None:
        if not can_run(reduction):
            return None
        if self._has_rails:
            return Rails(self._domains, signature, reduction)
        return self._domains[0].runner(signature.size_bytes, reduction)


def _has_kernels(peers: Peers) -> bool:
    if peers.device.type == "cpu":
        return sys.platform == "linux"
    return peers.backend_name == "nccl" and torch.version.hip is None and has_nvrtc()


def _width(cluster: Cluster) -> int:
    """The ranks in each domain, if those are equally many and neighbours. Else 0, as for lone ranks."""
    domains = peer_domains(cluster)
    width = int((domains == 0).sum())
    is_regular = cluster.ranks % width == 0 and np.array_equal(
        domains, np.arange(cluster.ranks) // width * width
    )
    return width * (is_regular and 1 < width <= MAX_RANKS)


def _rails_us(cluster: Cluster, gpus: Ints, signature: Signature) -> float:
    """The slowest rail, with the bytes of all that share its NIC, and the copies that reorder the shares."""
    kind, size_bytes, _, root = signature
    width = gpus.shape[1]
    rail_bytes = size_bytes if kind in (Kind.ALLTOALL, Kind.BROADCAST) else size_bytes / width
    sharing = (
        1
        if kind is Kind.BROADCAST
        else int(np.bincount(cluster.rail_of_rank[: min(width, cluster.gpus_per_node)]).max())
    )
    times_us = []
    for rail in gpus.T[[root % width]] if kind is Kind.BROADCAST else gpus.T:
        try:
            curve = stock_curve(cluster_on(cluster, tuple(rail.tolist())), kind, root=root // width)
        except TopologyError:
            return math.inf
        times_us.append(float(curve.time_us(rail_bytes * sharing)) if curve else math.inf)
    copies = {Kind.ALLGATHER: 1, Kind.REDUCESCATTER: 1, Kind.ALLTOALL: 2}.get(kind, 0)
    memory_us = 2 * size_bytes * protocol_rates(cluster, Protocol.SIMPLE).memory_us_per_byte
    return max(times_us) + copies * (launch_us(cluster, "stream") + memory_us)
