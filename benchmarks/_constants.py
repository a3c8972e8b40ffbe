"""Which constants are fitted to the published sweeps, which sweeps share them, and how they are shipped.

Most constants vary by GPU generation, vendor or network, and each such variation is pulled towards the common
value. Some also vary by site, so that one site's set-up is not taken for a property of its hardware. A sweep
with a plan weighs double. Each refit without a site starts from the fit to all sweeps.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import numpy as np

from synth.arrays import Floats
from synth.costmodel.fitting import Factor, Sweep, bounded
from synth.files import data_folder, write_text
from synth.importers.topology.devices import models
from synth.topology import catalogue
from synth.topology.model import Cluster, Constant

# Where each fit starts, and how widely its logarithm may vary: over all machines, then by each grouping.
# A `trend` is the exponent of the generation's memory rate. A `card` has PCIe alone, through the CPUs.
# What varies by `site` is that site's own, and is not shipped.
# Scale-up links start at what NCCL and RCCL expect of them.
# A machine with no sweep of its own gets the value of its vendor, or of all.
FITTED: dict[str, tuple[float, dict[str, float]]] = {
    "launch.graph_us": (4.0, {"all": 1.0, "generation": 0.3, "site": 0.2}),
    "launch.stream_us": (1.0, {"all": 1.0}),
    "block.send_gbs": (20.0, {"vendor": 1.0, "trend": 1.0, "generation": 0.15}),
    "block.copy_gbs": (25.0, {"all": 0.2, "vendor": 0.2, "generation": 0.2}),
    "block.operand_cost": (0.3, {"all": 0.5}),
    "block.step_us": (0.3, {"all": 0.5}),
    "ll.block_share": (0.25, {"all": 0.5, "vendor": 0.5}),
    "ll128.block_share": (0.7, {"all": 0.3, "vendor": 0.5}),
    "ll128.step_us": (1.0, {"all": 1.0}),
    "simple.step_us": (2.0, {"all": 1.0, "vendor": 0.4, "generation": 0.2, "site": 0.15}),
    "nvlink.efficiency": (0.8, {"all": 0.03, "generation": 0.03}),
    "nvlink.hop_us": (0.3, {"all": 1.0, "generation": 0.7}),
    "xgmi.efficiency": (0.75, {"all": 0.03}),
    "xgmi.hop_us": (1.0, {"all": 1.0, "generation": 0.5}),
    "pcie.efficiency": (0.5, {"card": 0.5}),
    "pcie.hop_us": (1.0, {"card": 1.0}),
    "nccl.p2p_us": (2.0, {"all": 0.2}),
    "nccl.p2p_share": (0.9, {"all": 0.2}),
    "nccl.nvls_efficiency": (0.6, {"all": 0.3, "generation": 0.2}),
    "nccl.batch_share": (0.4, {"all": 0.3}),
    "nccl.nvls_us": (25.0, {"all": 1.0}),
    "network.efficiency": (0.9, {"all": 0.1, "network": 0.03, "node": 0.1, "site": 0.05}),
    "network.hop_us": (4.0, {"all": 0.5, "transport": 1.0, "network": 0.1, "node": 0.7, "site": 0.3}),
    "network.message_us": (1.0, {"all": 0.2, "network": 0.15, "node": 0.5}),
    "network.flush_us": (5.0, {"all": 1.0, "transport": 0.7, "network": 0.1, "site": 0.3}),
}
# Every NVIDIA sweep runs on enough blocks to fill its links, so none shows the rate of one block.
_NOT_FITTED = {"amd": ("nvlink.",), "nvidia": ("xgmi.", "block.send_gbs")}
_OWN_NIC = ("p4d", "mi355x")  # another make or age of NIC than the other machines on their network have
_USUAL_GBS = 4000
_SHOWN = 2.5  # a constant is marked as fitted if, given the others, the sweeps fix it to within 1 in this

Key = tuple[str, str, str]
"""A constant, a grouping and a group."""


def at_start(cluster: Cluster) -> Cluster:
    """Without any fitted value, so that nothing of an earlier fit leaks into the next."""
    starts = {name: Constant(start, "assumed") for name, (start, _) in FITTED.items() if _uses(cluster, name)}
    return cluster.with_constants(starts)


def _gpu_groups(name: str) -> dict[str, str]:
    gpu = catalogue.gpu(name)
    groups = {"vendor": gpu.vendor, "trend": gpu.vendor, "generation": gpu.generation}
    return groups if models()[name].lanes else groups | {"card": "card"}


def _network_groups(name: str) -> dict[str, str]:
    return {"transport": "verbs" if name in ("infiniband", "roce") else name, "network": name}


@cache
def _power(grouping: str, gpu: str) -> float:
    if grouping != "trend":
        return 1.0
    return math.log(catalogue.gpu(catalogue.gpu(gpu).like or gpu).constants["memory.gbs"].value / _USUAL_GBS)


def groups_of(cluster: Cluster) -> dict[str, str | None]:
    node = cluster.description.node if isinstance(cluster.description.node, str) else cluster.gpu.name
    return {
        "all": "all",
        **_gpu_groups(cluster.gpu.name),
        **_network_groups(cluster.node.network),
        "node": node if node in _OWN_NIC else None,
    }


def factors_for(site_of: Mapping[Sweep, str]) -> dict[Key, Factor]:
    members: dict[Key, set[Sweep]] = {}
    for name, (_, spreads) in FITTED.items():
        for sweep in (sweep for sweep in site_of if _uses(sweep.cluster, name)):
            for grouping, group in (groups_of(sweep.cluster) | {"site": site_of[sweep]}).items():
                if group and grouping in spreads:
                    members.setdefault((name, grouping, group), set()).add(sweep)
    return {
        (name, by, group): Factor(
            name, frozenset(among), FITTED[name][1][by], lambda cluster, by=by: _power(by, cluster.gpu.name)
        )
        for (name, by, group), among in members.items()
    }


def _uses(cluster: Cluster, name: str) -> bool:
    absent = [*_NOT_FITTED[cluster.gpu.vendor], *["network."] * (cluster.nodes == 1)]
    absent.append("nvlink." if "card" in _gpu_groups(cluster.gpu.name) else "pcie.")
    return not name.startswith((*absent, *["nccl.nvls"] * (not cluster.constant("nccl.nvls"))))


def ship(factors: dict[Key, Factor], logs: Floats, jacobian: Floats) -> None:
    """Write the fit into the data files. Each gets the constants that vary by what it describes."""
    log_of = dict(zip(factors, logs, strict=True))
    shown = {key for key, slope in zip(factors, jacobian.T, strict=True) if np.linalg.norm(slope) >= _SHOWN}
    for path, groups in _data_files():
        text = path.read_text()
        for name, (start, spreads) in FITTED.items():
            keys = [(name, grouping, groups[grouping]) for grouping in spreads if grouping in groups]
            is_own = keys and keys[-1] in factors and (keys[-1][1] == "all") == (len(groups) == 1)
            if is_own and ("node" not in groups or "node" in spreads):
                value = start * math.exp(sum(log_of[key] * _power(key[1], path.stem) for key in keys))
                is_fitted = keys[-1] in shown and (len(groups) > 1 or len(spreads) == 1)
                text = _with_constant(text, name, bounded(name, value), is_fitted, describes=len(groups) == 1)
        write_text(path, text)


def _data_files() -> Iterator[tuple[Path, dict[str, str]]]:
    folder, everywhere = data_folder("topologies"), {"all": "all"}
    yield folder / "defaults.toml", everywhere
    for name in catalogue.gpus():
        if not catalogue.gpu(name).like:
            yield folder / f"gpus/{name}.toml", everywhere | _gpu_groups(name)
    for name in catalogue.networks():
        yield folder / f"networks/{name}.toml", everywhere | _network_groups(name)
    for name in sorted(set(_OWN_NIC) & set(catalogue.names())):
        yield (
            folder / f"nodes/{name}.toml",
            everywhere | _network_groups(catalogue.node(name).network) | {"node": name},
        )


def _with_constant(text: str, name: str, value: float, is_fitted: bool, describes: bool) -> str:
    """Where a file `describes` its constants, their `source` stays."""
    old = re.search(rf'^"{re.escape(name)}" = .*source = "(.*)" }}$', text, re.MULTILINE)
    basis, source = ("fitted", "published sweeps") if is_fitted else ("assumed", "as on similar machines")
    source = old[1] if old and describes else source
    line = f'"{name}" = {{ value = {float(f"{value:.3g}")}, basis = "{basis}", source = "{source}" }}'
    if old:
        return text.replace(old[0], line)
    return text + ("" if "[constants]" in text else "\n[constants]\n") + line + "\n"
