"""Whether this machine is what a cluster takes its nodes to be. Only warnings: all nodes keep one plan."""

from __future__ import annotations

import itertools
import socket
from collections.abc import Mapping, Sequence

import numpy as np

from synth.arrays import Floats
from synth.errors import InputError
from synth.importers.topology.facts import NodeFacts, Wiring
from synth.importers.topology.node_links import wiring_of
from synth.importers.topology.this_machine import local_facts
from synth.topology import catalogue
from synth.topology.launchers import local_rank
from synth.topology.model import Cluster, LinkKind
from synth.units import counted

_SEARCH_STEPS = 100_000
_TOLERANCE = 0.02
_PAIRS_NAMED = 3


def machine_warnings(cluster: Cluster, environ: Mapping[str, str]) -> list[str]:
    """From the first process of each node. None where no tool describes this machine."""
    if local_rank(environ):
        return []
    machine, host = cluster.machine, socket.gethostname().partition(".")[0]
    try:
        facts = local_facts()[0]
    except InputError:
        return []
    if facts is None or cluster.nodes > len(machine.hosts):  # a list of links does not say which node this is
        return []
    own = machine.hosts.index(host) if host in cluster.hosts else np.bincount(machine.host_of_rank).argmax()
    used = machine.gpu_of_rank[machine.host_of_rank == own] % machine.node.gpus
    variable = "HIP_VISIBLE_DEVICES" if facts.vendor == "amd" else "CUDA_VISIBLE_DEVICES"
    visible = [word.strip() for word in environ.get(variable, "").split(",") if word.strip()]
    if facts.gpu and facts.gpu != cluster.gpu.name:
        return [f"{host} has {facts.gpu} GPUs, but {cluster.name} has {cluster.gpu.name}. Check the cluster."]
    if facts.gpus < len(used):
        is_bound = len(visible) == 1  # a scheduler shows each task only its own GPU
        return [
            f"{host} has {counted(facts.gpus, 'GPU')}, but {cluster.name} uses {len(used)}. Check it."
        ] * (not is_bound)
    if len(visible) < len(used):
        visible = [str(gpu) for gpu in (used if used.max() < facts.gpus else range(len(used)))]
    if facts.wiring is None or not set(visible) <= set(map(str, range(facts.gpus))):  # they may be UUIDs
        return []
    is_damaged = own in machine.damaged if host in cluster.hosts else bool(machine.damaged)
    expected, actual = _comparable(cluster, facts, facts.wiring)
    fit = _Fit(expected[np.ix_(used, used)], actual, is_damaged)
    devices = [int(gpu) for gpu in visible]
    if not (wrong := fit.differences(devices[: len(used)])):
        return []
    named = ", ".join(f"{a}-{b}" for a, b in wrong[:_PAIRS_NAMED]) + ", ..." * (len(wrong) > _PAIRS_NAMED)
    warning = (
        f"The wiring of {host} differs from {cluster.name}'s between {len(wrong)} pairs of GPUs ({named}), "
        "so plans will be slower than predicted."
    )
    if order := fit.order(sorted(devices)):
        setting = f"{variable}={','.join(map(str, order))}"
        setting += " with CUDA_DEVICE_ORDER=PCI_BUS_ID" * (facts.vendor != "amd")
        return [f"{warning} On this node, {setting} would fit."]
    return [f"{warning} No order of them fits: mend the links, or use `synth topology import`."]


class _Fit:
    """Lays the cluster's local ranks on this machine's GPUs."""

    def __init__(self, expected: Floats, actual: Floats, is_damaged: bool) -> None:
        self.expected, self.actual, self.is_damaged = expected.tolist(), actual.tolist(), is_damaged
        self.steps = 0

    def differences(self, devices: Sequence[int]) -> list[tuple[int, int]]:
        pairs = itertools.combinations(enumerate(devices), 2)
        return [(a, b) for (i, a), (j, b) in pairs if not self._agrees(i, j, a, b)]

    def order(self, free: Sequence[int], taken: Sequence[int] = ()) -> list[int] | None:
        """The lowest that fits, which keeps the first ranks on the first socket."""
        if len(taken) == len(self.expected):
            return list(taken)
        for gpu in free:
            self.steps += 1
            if self.steps > _SEARCH_STEPS or gpu in taken:
                continue
            fits = all(self._agrees(i, len(taken), other, gpu) for i, other in enumerate(taken))
            if fits and (found := self.order(free, [*taken, gpu])):
                return found
        return None

    def _agrees(self, i: int, j: int, a: int, b: int) -> bool:
        """Where the cluster lists a fault inside the node, a narrower link is no news."""
        surplus: float = self.actual[a][b] - self.expected[i][j]
        return surplus <= _TOLERANCE and (self.is_damaged or surplus >= -_TOLERANCE)


def _comparable(cluster: Cluster, facts: NodeFacts, wiring: Wiring) -> tuple[Floats, Floats]:
    """The width between each two GPUs, expected and actual. Only the catalogue counts NVLinks."""
    node = cluster.machine.node
    scale_up = np.isin(node.cables.kind, (LinkKind.NVLINK, LinkKind.XGMI))
    rates_gbs = np.zeros((node.gpus + 1, node.gpus + 1))  # all switches are the last
    ends = np.minimum(node.cables.a, node.gpus), np.minimum(node.cables.b, node.gpus)
    np.add.at(rates_gbs, ends, node.cables.gbs * scale_up)
    lanes = np.zeros((facts.gpus + 1, facts.gpus + 1))
    for pair, count in (*wiring.direct.items(), *(((gpu, -1), n) for gpu, n in wiring.switched.items())):
        lanes[pair] = count
    expected, actual = _between_gpus(rates_gbs), _between_gpus(lanes)
    if cluster.description.node in catalogue.names() and facts.vendor != "amd":
        return expected / (wiring_of(cluster.node).lane_gbs or 1), actual
    return expected / (expected.max() or 1), actual / (actual.max() or 1)


def _between_gpus(links: Floats) -> Floats:
    links = links + links.T
    widths: Floats = links[:-1, :-1] + np.minimum.outer(links[-1, :-1], links[-1, :-1])
    return widths
