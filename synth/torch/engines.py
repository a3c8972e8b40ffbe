"""An engine runs one target's plans inside a job. Its class finds them, and an instance holds one."""

from __future__ import annotations

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar, Protocol

from synth.errors import unknown_name

if TYPE_CHECKING:
    from synth.topology.model import Cluster
    from synth.torch.peers import Peers
    from synth.torch.reduction import Reduction
    from synth.torch.settings import Settings
    from synth.torch.signature import Signature
    from synth.torch.worker import Runner
    from synth.tuning.choices import StoredPlan

ENGINES = {
    "kernel": "synth.torch.kernel_engine:Kernels",
    "mscclpp": "synth.torch.mscclpp_engine:Plans",
    "torch": "synth.torch.staged:Stages",
}


class Engine(Protocol):
    prepares_each_size: ClassVar[bool]
    """Whether `runner` takes so long that a size must recur to be worth it."""

    @staticmethod
    def nominate(
        cluster: Cluster, peers: Peers, signature: Signature, settings: Settings, rival_us: float
    ) -> StoredPlan | None:
        """Its best plan, on the group's first rank. It may stop once it sees that none beats `rival_us`."""

    @staticmethod
    def completed(cluster: Cluster, plan: StoredPlan, signature: Signature, settings: Settings) -> StoredPlan:
        """A bundle's plan, with what its file leaves to the job."""

    def __init__(self, plan: StoredPlan, peers: Peers) -> None:
        """All ranks call this and `runner` together, so both may confer."""

    def runner(self, signature: Signature, reduction: Reduction | None) -> Runner | None:
        """For any size of the plan's class. None, on every rank alike, if it cannot serve such a call."""


@cache
def engine_for(target: str) -> type[Engine]:
    if target not in ENGINES:
        raise unknown_name("target that serves calls", target, ENGINES)
    engine: type[Engine] = resolve_name(ENGINES[target])
    return engine
