"""The published sweeps: on which cluster each ran, and how the model predicts it."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from _constants import at_start
from msgspec.structs import replace

from synth.arrays import Floats
from synth.costmodel.fitting import Sweep
from synth.costmodel.layout import lay_out
from synth.costmodel.msccl import price
from synth.costmodel.stock import parse_algorithm, stock
from synth.kinds import Kind
from synth.targets.call import Protocol
from synth.targets.msccl.reader import read_program
from synth.topology import catalogue, loading
from synth.topology.model import Cluster
from synth.topology.schema import Description, Link, Node


def _mesh(gpu: str, gpus: int, rate: str, kind: str, network: str, nics: int, nic_rate: str) -> Node:
    ends = [(f"gpu{a}", f"gpu{b}") for a in range(gpus) for b in range(a)]
    links = tuple(Link(between=pair, bandwidth=rate, kind=kind) for pair in ends)  # type: ignore[arg-type]
    return Node(gpu=gpu, gpus=gpus, network=network, nics=nics, nic_bandwidth=nic_rate, links=links)


def _with_host(name: str) -> Node:
    """The catalogue leaves PCIe out of this node, but a published plan sends across it."""
    node = catalogue.node(name)
    host = Link(between=(f"gpu[0-{node.gpus - 1}]", "cpu"), bandwidth="16 GB/s", kind="pcie")
    return replace(node, switches=(*node.switches, "cpu"), links=(*node.links, host))


# The first pattern that is found in a sweep's GPU, SKU and library gives its node.
_NODES: dict[str, str | Node] = {
    "Polaris": _mesh("a100", 4, "100 GB/s", "nvlink", "slingshot", 2, "200 Gb/s"),
    "GH200": _mesh("h200", 4, "150 GB/s", "nvlink", "slingshot", 4, "200 Gb/s"),
    "MI355X": _mesh("mi355x", 8, "76.8 GB/s", "xgmi", "roce", 8, "400 Gb/s"),
    "MI250.*MSCCL": _with_host("mi250"),
    "MI250": "mi250",
    "MI300X": "mi300x",
    "p4d": "p4d",
    "p5": "p5",
    "a3-ultra": "a3-ultra",
    "ND A100": "ndv4",
    "ND H100": "ndv5",
    "GB200": "gb200",
    "B200": "dgx-b200",
    "H200": "ndv5-h200",
    "H100": "dgx-h100",
    "A100": "dgx-a100",
    "V100": "dgx1",
}

# Scored like the others, but no evidence about the constants. docs/cost-model.md gives the reasons.
_NOT_FITTED = ("h100_ndv5-msccl_1x8_allreduce.csv", "h100_dgx_2x8_allreduce.csv")


@dataclass(frozen=True, eq=False)
class Published:
    name: str
    kind: Kind
    has_plan: bool
    in_catalogue: bool
    sizes: Floats
    sweep: Sweep

    def errors(self, constants: dict[str, float]) -> Floats:
        """At each size: predicted over measured, less 1."""
        return np.expm1(self.sweep.errors(constants))[: len(self.sizes)]


def read_published(folder: Path) -> list[Published]:
    """The sweeps that `index.csv` lists."""
    with (folder / "index.csv").open(newline="", encoding="utf-8-sig") as index:
        return [_published(folder, entry) for entry in csv.DictReader(index)]


def _published(folder: Path, entry: dict[str, str]) -> Published:
    with (folder / entry["file"]).open(newline="", encoding="utf-8-sig") as file:
        sizes, times_us = np.array(
            [(row["size_bytes"], row["time_us"]) for row in csv.DictReader(file)], float
        ).T
    cluster = at_start(_cluster(entry))
    kind, launch = (
        Kind.parse(entry["collective"]),
        "graph" if "graph launch (" in entry["notes"] else "stream",
    )
    if entry["plan"]:
        predict_us = _by_plans(
            cluster, [folder / "plans" / name for name in entry["plan"].split(";")], sizes, launch
        )
    else:
        algorithm = parse_algorithm(entry["algo"]) if entry["algo"] else None
        options = stock(cluster, kind, algorithm, Protocol.parse(entry["proto"]) if entry["proto"] else None)
        assert options is not None
        predict_us = lambda priced: options.curve(priced, launch).time_us(sizes)  # noqa: E731
    trust = 0 if entry["file"] in _NOT_FITTED else 2 if entry["plan"] else 1
    sweep = _weighted(cluster, predict_us, sizes, times_us, trust)
    in_catalogue = isinstance(cluster.description.node, str)
    return Published(Path(entry["file"]).stem, kind, bool(entry["plan"]), in_catalogue, sizes, sweep)


def _weighted(
    cluster: Cluster, predict_us: Callable[[Cluster], Floats], sizes: Floats, times_us: Floats, trust: float
) -> Sweep:
    """A sweep counts alike whatever its number of points.

    It gets two more, which count heavily, because link rates also set the lower bound. One is the time
    that its largest size adds to the one before. On one node, the other objects if at that rate the
    largest size could not have run as fast as it did.
    """
    weights = np.full(len(sizes), np.sqrt(trust * 8 / max(len(sizes), 8)))
    if sizes.max() < 256 << 20 or len(sizes) < 3:
        return Sweep(cluster, predict_us, times_us, weights)
    last, before = (sizes == size for size in np.unique(sizes)[[-1, -2]])
    added, least_us = last / last.sum() - before / before.sum(), times_us[last].min()

    def with_rate(priced: Cluster) -> Floats:
        predicted_us = predict_us(priced)
        at_rate_us = added @ predicted_us * sizes.max() / (added @ sizes)
        return np.append(predicted_us, [added @ predicted_us, max(at_rate_us, least_us)])

    measured_us = np.append(times_us, [added @ times_us, least_us])
    return Sweep(
        cluster,
        with_rate,
        measured_us,
        np.append(weights, np.sqrt(trust) * np.array([3, 8 * (cluster.nodes == 1)])),
    )


def _cluster(entry: dict[str, str]) -> Cluster:
    facts = " ".join(entry[column] for column in ("gpu", "sku", "library"))
    node = next((node for pattern, node in _NODES.items() if re.search(pattern, facts)), None)
    if node is None:
        raise SystemExit(f"{entry['file']} ran on an unknown machine. Add it to {Path(__file__).name}.")
    channels = re.search(r"(?:NCHANNELS=|at most )(\d+)", entry["notes"])
    constants = {"nccl.channels": float(channels[1])} if channels else {}
    nodes, used = int(entry["nodes"]), int(entry["gpus_per_node"])
    gpus = (catalogue.node(node) if isinstance(node, str) else node).gpus
    ranks = [index * gpus + gpu for index in range(nodes) for gpu in range(used)] if used < gpus else None
    return loading.cluster(Description(node=node, nodes=nodes, constants=constants), ranks=ranks)


def _by_plans(cluster: Cluster, paths: list[Path], sizes: Floats, launch: str) -> Callable[[Cluster], Floats]:
    programs = [read_program(path, "rccl" if cluster.gpu.vendor == "amd" else "msccl") for path in paths]
    covered = [(each.min_bytes <= sizes) & (sizes <= (each.max_bytes or np.inf)) for each in programs]
    layouts = [lay_out(cluster, program) for program in programs]
    return lambda priced: np.select(covered, [price(priced, each, launch).time_us(sizes) for each in layouts])
