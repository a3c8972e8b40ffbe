"""Variables of the stock library that may help a whole job."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from synth.arrays import Ints
from synth.importers import loading
from synth.planner.remedies import remedies, required
from synth.topology.model import Cluster
from synth.tuning.stock import QUEUE_PAIRS


@dataclass(frozen=True, eq=False)
class Setting:
    action: str  # to follow "if you"
    variables: Mapping[str, Mapping[str, str]]  # by host; "*" is every host
    cluster: Cluster  # as the library then sees it
    queue_pairs: int = 1


def settings_for(cluster: Cluster, ranks: Ints) -> Iterator[Setting]:
    """More queue pairs under hashed routing, and those remedies for faults that leave every rank in place."""
    for count in QUEUE_PAIRS[1:] if cluster.routing == "ecmp" and cluster.nodes > 1 else ():
        action = f"spread each connection over more paths, with NCCL_IB_QPS_PER_CONNECTION={count}"
        yield Setting(action, {"*": {"NCCL_IB_QPS_PER_CONNECTION": str(count)}}, cluster, count)
    if cluster.description.faults:
        own = _seen_by(cluster, ranks)
        for remedy in remedies(own):
            if remedy.variables and np.array_equal(remedy.cluster.gpu_of_rank, own.gpu_of_rank):
                description = replace(cluster.description, faults=remedy.cluster.description.faults)
                yield Setting(remedy.action, remedy.variables, loading.build(description, cluster.name))


def required_action(cluster: Cluster, ranks: Ints) -> str | None:
    """What the job must do for the stock library to run at all."""
    remedy = required(_seen_by(cluster, ranks)) if cluster.description.faults else None
    return remedy.action if remedy else None


def _seen_by(cluster: Cluster, ranks: Ints) -> Cluster:
    return loading.cluster(cluster, ranks=cluster.gpu_of_rank[ranks].tolist())
