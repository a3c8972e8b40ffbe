"""The engine of the target `torch`: a schedule's steps as batches of sends and receives."""

from __future__ import annotations

from dataclasses import asdict
from functools import lru_cache

import torch

from synth.schedule import Schedule
from synth.schedule.stored import from_document, to_document
from synth.targets.torch.pricing import price_stages
from synth.targets.torch.program import Pace, rank_program
from synth.topology.model import Cluster
from synth.torch.executor import Replay
from synth.torch.peers import Peers
from synth.torch.reduction import Reduction
from synth.torch.settings import Settings
from synth.torch.signature import Signature
from synth.tuning.choices import StoredPlan

_PACK_BELOW_BYTES = 1 << 18  # of a part, where there is no cluster to predict on

_prices = lru_cache(maxsize=64)(price_stages)


class Stages:
    prepares_each_size = True

    @staticmethod
    def nominate(
        cluster: Cluster, peers: Peers, signature: Signature, settings: Settings, rival_us: float
    ) -> StoredPlan | None:
        from synth.tuning.tables import tuned_schedule

        if rival_us <= cluster.constant("torch.stage_us"):
            return None
        # Tables compare with NCCL, whose algorithms gloo does not have.
        force = rival_us == float("inf") or peers.backend_name == "gloo"
        kind, size_bytes, _, root = signature
        schedule = tuned_schedule(cluster, kind, size_bytes, root=root, effort=settings.effort, force=force)
        return paced(cluster, schedule, size_bytes, settings.slices) if schedule else None

    @staticmethod
    def completed(cluster: Cluster, plan: StoredPlan, signature: Signature, settings: Settings) -> StoredPlan:
        if plan.lowering:
            return plan
        return paced(cluster, from_document(plan.schedule), signature.size_bytes, settings.slices)

    def __init__(self, plan: StoredPlan, peers: Peers) -> None:
        self._schedule, self._peers = from_document(plan.schedule), peers
        self._pace = Pace(int(plan.lowering["slices"]), bool(plan.lowering["packed"]))

    def runner(self, signature: Signature, reduction: Reduction | None) -> Replay:
        unit = reduction.dtype if reduction and reduction.is_native else torch.uint8
        return replay(self._schedule, self._pace, self._peers, signature.size_bytes, unit)


def replay(schedule: Schedule, pace: Pace, peers: Peers, size_bytes: int, unit: torch.dtype) -> Replay:
    return Replay(rank_program(schedule, peers.rank, size_bytes, pace), pace.slices, peers, unit)


def paced(cluster: Cluster | None, schedule: Schedule, size_bytes: int, slices: int | None) -> StoredPlan:
    """This schedule at the pace that is predicted fastest."""
    if cluster is None:
        part_bytes = size_bytes // (max(1, schedule.collective.buffer_chunks) * (slices or 1))
        pace, time_us = Pace(slices or 1, part_bytes < _PACK_BELOW_BYTES), None
    else:
        best = _prices(cluster, schedule, slices).best(size_bytes)
        pace, time_us = best.pace, float(best.time_us(size_bytes))
    return StoredPlan("torch", schedule.algorithm, to_document(schedule), asdict(pace), time_us)
