"""The published sweeps: on which cluster each ran, and how the model predicts it."""

from __future__ import annotations

import csv
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from _constants import FITTED, at_start
from msgspec.structs import replace

from synth.arrays import Floats
from synth.costmodel.fitting import Sweep
from synth.costmodel.forwarding import with_forwarding
from synth.costmodel.stock import parse_algorithm, stock
from synth.errors import InputError, SynthError
from synth.files import read_text
from synth.importers import loading
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.targets.msccl.pricing.formula import price
from synth.targets.msccl.pricing.layout import lay_out
from synth.targets.msccl.reader import read_program
from synth.topology import catalogue
from synth.topology.model import Cluster
from synth.topology.schema import Description, Link, Node
from synth.units import format_size


def _mesh(gpu: str, gpus: int, rate: str, kind: str) -> Node:
    ends = [(f"gpu{a}", f"gpu{b}") for a in range(gpus) for b in range(a)]
    links = tuple(Link(between=pair, bandwidth=rate, kind=kind) for pair in ends)  # type: ignore[arg-type]
    return Node(gpu=gpu, gpus=gpus, links=links)


# The first pattern that is found in a sweep's GPU and SKU gives its node.
_NODES: dict[str, str | Node] = {
    "A100-SXM.*direct NVLink": _mesh("a100", 4, "100 GB/s", "nvlink"),
    "GH200": _mesh("h200", 4, "150 GB/s", "nvlink"),
    "MI355X": "mi355x",
    "MI325X": "mi325x",
    "L40S": "l40s",
    "RTX PRO 6000": "rtx-pro-6000",
    "H800": "h800",
    r"\bH20\b": "h20",
    r"\bp5en\b": "p5en",
    "p6-b200": "p6-b200",
    "p6-b300": "p6-b300",
    "a4-high": "a4",
    "GB300": "gb300",
    "B300": "dgx-b300",
    r"MI250\b": "mi250",
    "MI300X": "mi300x",
    r"\bp4de?\b": "p4d",
    r"\bp5\b": "p5",
    "a3-ultra": "a3-ultra",
    "ND A100|NDv4": "ndv4",
    "ND H100|NDv5": "ndv5",
    "NC A100|NCv4": "ncv4",
    "ND40|NDv2": "ndv2",
    "DGX-2": "dgx2",
    "GB200": "gb200",
    "B200": "dgx-b200",
    "H200(?!.NVL)": "ndv5-h200",
    "H100(?!.*PCIe|.NVL\\b)": "dgx-h100",
    "A100(?!.*PCIe)": "dgx-a100",
    "V100(?!.*PCIe)": "dgx1",
}

# Scored like the others, but no evidence about the constants.
# - Azure's allreduce plans chain seven waits, yet small sizes ran within 0.4 us of a plan with none. Without
#   the waits the model comes close, so they seem not to have held in that run.
# - On the DGX H100, one host thread drove eight GPUs, and the sweep has spikes of a millisecond.
# - The L40S server moved 1.3 GB/s, 4% of its links' rate, and erratically.
_NOT_FITTED = ("h100_ndv5-msccl_1x8_allreduce", "h100_dgx_2x8_allreduce", "l40s_aiconfigurator")


@dataclass(frozen=True, eq=False)
class Published:
    name: str
    site: str  # the repository that published it
    kind: Kind
    has_plan: bool
    in_catalogue: bool
    sizes: Floats
    sweep: Sweep
    shipped: dict[str, float]  # the product's values of the fitted constants

    def ratios(self, constants: dict[str, float]) -> Floats:
        """At each size: predicted over measured."""
        return np.exp(self.sweep.errors(constants))[: len(self.sizes)]


def read_published(folder: Path) -> tuple[list[Published], list[tuple[str, str]]]:
    """The sweeps that `index.csv` lists, here and in `more/`, and the files that cannot be predicted."""
    published, skipped = [], []
    for index in filter(Path.is_file, (folder / "index.csv", folder / "more" / "index.csv")):
        for entry in _rows(index):
            try:
                published.append(_published(index.parent, entry))
            except (SynthError, ValueError) as error:
                skipped.append((entry["file"], str(error)))
    return published, skipped


def _rows(path: Path) -> list[dict[str, str]]:
    """A missing cell or column reads as empty."""
    rows = csv.DictReader(read_text(path).splitlines(), restval="")
    return [defaultdict(str, {name: cell.strip() for name, cell in row.items() if name}) for row in rows]


def _published(folder: Path, entry: dict[str, str]) -> Published:
    points = np.array([(row["size_bytes"], row["time_us"]) for row in _rows(folder / entry["file"])], float)
    if not len(points) or not np.all(np.isfinite(points) & (points > 0)):
        raise InputError("It has no rows, or a size or a time that is not positive.")
    sizes, times_us = points.T
    cluster, kind = _cluster(entry), Kind.parse(entry["collective"])
    launch = "graph" if re.search(r"(?<![Nn]o )(CUDA|HIP) graph|-G [1-9]", entry["notes"]) else "stream"
    if entry["plan"]:
        paths = [folder / "plans" / name for name in entry["plan"].split(";")]
        predict_us = _by_plans(at_start(cluster), paths, sizes, launch)
    else:
        predict_us = _by_stock(at_start(cluster), kind, entry, sizes, launch)
    trust = 0 if entry["file"].startswith(_NOT_FITTED) else 2 if entry["plan"] else 1
    return Published(
        Path(entry["file"]).stem,
        entry["source"].partition(" ")[0],
        kind,
        has_plan=bool(entry["plan"]),
        in_catalogue=isinstance(cluster.description.node, str),
        sizes=sizes,
        sweep=_weighted(at_start(cluster), predict_us, sizes, times_us, trust),
        shipped={name: cluster.constant(name) for name in FITTED},
    )


def _weighted(
    cluster: Cluster, predict_us: Callable[[Cluster], Floats], sizes: Floats, times_us: Floats, trust: float
) -> Sweep:
    """A sweep counts alike whatever its number of points.

    It gets two more, which count heavily, because link rates also set the lower bound. One is the time
    that its largest size adds to the one before. On one node, the other objects if at that rate the
    largest size could not have run as fast as it did.
    """
    weights = np.full(len(sizes), np.sqrt(trust * 8 / max(len(sizes), 8)))
    if sizes.max() < 256 << 20 or len(np.unique(sizes)) < 2 or len(sizes) < 3:
        return Sweep(cluster, predict_us, times_us, weights)
    last, before = (sizes == size for size in np.unique(sizes)[[-1, -2]])
    added, least_us = last / last.sum() - before / before.sum(), times_us[last].min()

    if added @ times_us <= 0:
        return Sweep(cluster, predict_us, times_us, weights)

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
    facts = f"{entry['gpu']} {entry['sku']}"
    node = next((node for pattern, node in _NODES.items() if re.search(pattern, facts, re.IGNORECASE)), None)
    if node is None:
        raise InputError(f"The machine is unknown: {facts}. Add it to {Path(__file__).name}.")
    known = catalogue.node(node) if isinstance(node, str) else node
    nodes, used, gpus = int(entry["nodes"]), int(entry["gpus_per_node"]), known.gpus
    if used > gpus:
        raise InputError(f"It uses {used} GPUs in each node, but the nearest known machine has {gpus}.")
    node = _with_other_nics(known, entry) or node
    channels = re.search(r"(?:NCHANNELS=|at most (?=\d+ channels))(\d+)", entry["notes"])
    constants = {"nccl.channels": float(channels[1])} if channels else {}
    ranks = [index * gpus + gpu for index in range(nodes) for gpu in range(used)] if used < gpus else None
    return loading.cluster(Description(node=node, nodes=nodes, constants=constants), ranks=ranks)


def _with_other_nics(node: Node, entry: dict[str, str]) -> Node | None:
    """The node with the sweep's NICs, unless its own match what the index says of them."""
    network = next((name for name in catalogue.networks() if name in entry["nic"].lower()), None)
    speed = re.search(r"(\d+) ?G", entry["nic"])
    if int(entry["nodes"]) == 1 or not network or not speed:
        return None
    nics, rate = int(entry["nics_per_node"]), f"{speed[1]} Gb/s"
    as_many = nics == node.nics or nics * node.gpus == node.nics * int(entry["gpus_per_node"])
    if as_many and (node.network, node.nic_bandwidth) == (network, rate):
        return None
    return replace(node, network=network, nics=nics, nic_bandwidth=rate, nic_names=(), nic_aliases=())


def _by_stock(
    cluster: Cluster, kind: Kind, entry: dict[str, str], sizes: Floats, launch: str
) -> Callable[[Cluster], Floats]:
    if entry["library"].upper() not in ("NCCL", "RCCL"):
        raise InputError(f"It ran on {entry['library']!r}, which is not the stock library, and has no plan.")
    algorithm = parse_algorithm(entry["algo"]) if entry["algo"] else None
    options = stock(cluster, kind, algorithm, Protocol.parse(entry["proto"]) if entry["proto"] else None)
    if options is None:
        raise InputError("The model of the stock library has no such algorithm on this machine.")
    return lambda priced: options.curve(priced, launch).time_us(sizes)


def _by_plans(cluster: Cluster, paths: list[Path], sizes: Floats, launch: str) -> Callable[[Cluster], Floats]:
    programs = [read_program(path, "rccl" if cluster.gpu.vendor == "amd" else "msccl") for path in paths]
    covered = [(each.min_bytes <= sizes) & (sizes <= (each.max_bytes or np.inf)) for each in programs]
    if len(uncovered := sizes[~np.any(covered, axis=0)]):
        raise InputError(f"None of its plans serves {format_size(int(uncovered[0]))}.")
    layouts = [lay_out(with_forwarding(cluster), program) for program in programs]
    return lambda priced: np.select(covered, [price(priced, each, launch).time_us(sizes) for each in layouts])
