"""The matrix that `nvidia-smi topo -m` prints.

Copying turns tabs into spaces, wraps lines and eats separators, so cells are found by their spelling.
"""

from __future__ import annotations

import itertools
import re

from synth.importers.topology import devices
from synth.importers.topology.facts import (
    MAX_GPUS_PER_NODE,
    MAX_NICS_PER_NODE,
    Distance,
    Nic,
    NodeFacts,
    Wiring,
)
from synth.importers.topology.text import Text, table_lines

_DISTANCES = {
    "PIX": Distance.SWITCH, "PXB": Distance.TREE, "PHB": Distance.BRIDGE, "C2C": Distance.BRIDGE,
    "NODE": Distance.SOCKET, "SYS": Distance.SYSTEM, "SOC": Distance.SYSTEM,
}  # fmt: skip
_CELL = re.compile(rf"\s*(X|NV[1-9][0-9]?|{'|'.join(_DISTANCES)})")
_LABEL = re.compile(r"GPU[0-9]+|NIC[0-9]+|mlx[0-9]_(?:bond_)?[0-9]+(?=mlx|\s|$)|\S+")
_FIRST_ROW = re.compile(r"GPU0\s*X(?!GMI)\s*(?:$|[0-9]|N/A|NV|NODE|P[IXH]|S[YO]|C2C)")
_AFTER_LABELS = re.compile(r"CPU\s*Affinity|NUMA\s*Affinity|GPU\s*NUMA")
_RECOPY = "Copy the whole output of `nvidia-smi topo -m` again."


def recognizes(text: Text) -> bool:
    return any(
        _FIRST_ROW.match(line) or (line.startswith("GPU0") and _AFTER_LABELS.search(line))
        for line in table_lines(text)
    )


def read(text: Text) -> NodeFacts:
    labels, rows, tails = _matrix(text)
    gpus = sum(label.startswith("GPU") for label in labels)
    pairs = list(itertools.combinations(range(gpus), 2))
    lanes = {(a, b): min(_lanes(rows[a][b]), _lanes(rows[b][a])) for a, b in pairs}
    lanes = {pair: count for pair, count in lanes.items() if count}
    distances = {(a, b): _DISTANCES[rows[a][b]] for a, b in pairs if rows[a][b] in _DISTANCES}
    for a, b in lanes:  # an NVLink cell hides the PCIe path, but the CPU affinity shows the socket
        if tails[a] and tails[b]:
            distances[a, b] = Distance.SOCKET if tails[a] == tails[b] else Distance.SYSTEM
    assumptions = []
    if any(rows[a][b] != rows[b][a] for a, b in itertools.combinations(range(len(labels)), 2)):
        assumptions.append("The matrix is not symmetric: the GPUs' rows and the fewer NVLinks count.")
    if len({line for line in table_lines(text) if _FIRST_ROW.match(line)}) > 1:
        assumptions.append("The file holds matrices that differ, and every node is like the first.")
    wiring = Wiring(direct=lanes).within(max(model.lanes for model in devices.models().values()))
    return NodeFacts(
        gpus=gpus,
        vendor="nvidia",
        wiring=None if gpus > 1 and not lanes and _hides_nvlink(text) else wiring,
        distances=distances,
        nics=_nics(text, labels, rows, gpus),
        gpu=devices.gpu_named_in(text.content, max(lanes.values(), default=0)),
        assumptions=tuple(assumptions),
    )


def _matrix(text: Text) -> tuple[list[str], list[list[str]], list[str]]:
    """The labels, the cells of each row, and the CPU affinity that follows them."""
    lines = table_lines(text)
    first = next((i for i, line in enumerate(lines) if _FIRST_ROW.match(line)), None)
    if first is None:
        raise text.error(len(text.content.rstrip().split("\n")), f"the matrix has no rows. {_RECOPY}")
    header = next((i for i in reversed(range(first)) if lines[i].startswith("GPU0")), None)
    if header is None:
        raise text.error(first + 1, f"the matrix has no header. {_RECOPY}")
    heading = " ".join(line for line in lines[header:first] if line.strip("-: \t"))
    labels = _LABEL.findall(_AFTER_LABELS.split(heading)[0])
    gpus = sum(label.startswith("GPU") for label in labels)
    if gpus > MAX_GPUS_PER_NODE or len(labels) - gpus > MAX_NICS_PER_NODE:
        raise text.error(
            header + 1, f"past the limit of {MAX_GPUS_PER_NODE} GPUs and {MAX_NICS_PER_NODE} NICs."
        )
    if labels[:gpus] != [f"GPU{gpu}" for gpu in range(gpus)] or len(set(labels)) < len(labels):
        raise text.error(header + 1, f"the header does not list GPU0, GPU1, ... and then each NIC. {_RECOPY}")
    rows, tails, at = [], [], first
    for index, label in enumerate(labels):
        start = re.compile(rf"{re.escape(label)}(?![0-9])")
        found = next((i for i in range(at, min(at + 6, len(lines))) if start.match(lines[i])), None)
        if found is None:
            raise text.error(min(at + 1, len(lines)), f"the row of {label[:40]} is missing. {_RECOPY}")
        cells, tail = _cells(" ".join(lines[found : found + 6])[len(label) :], len(labels))
        if len(cells) != len(labels) or [i for i, cell in enumerate(cells) if cell == "X"] != [index]:
            raise text.error(
                found + 1, f"the row of {label[:40]} needs {len(labels)} cells, with X in its own. {_RECOPY}"
            )
        rows.append(cells)
        tails.append(tail)
        at = found + 1
    return labels, rows, tails


def _cells(row: str, expected: int) -> tuple[list[str], str]:
    cells: list[str] = []
    at = 0
    while len(cells) <= expected and (match := _CELL.match(row, at)):
        cells.append(match[1])
        at = match.end()
    affinity = re.match(r"\s*([0-9][0-9,-]*)", row[at:])
    return cells, affinity[1] if affinity else ""


def _lanes(cell: str) -> int:
    return int(cell[2:]) if cell.startswith("NV") else 0


def _hides_nvlink(text: Text) -> bool:
    """`topo -mp` shows PCIe alone. The prompt may say so, and its legend stops before NV#."""
    legend = re.search(r"\bPIX\s*=", text.content) and "NV#" not in text.content
    return bool(legend or re.search(r"\btopo\s+(-mp|--matrix_pci)\b", text.content))


def _nics(text: Text, labels: list[str], rows: list[list[str]], gpus: int) -> tuple[Nic, ...]:
    legend = dict(re.findall(r"\b(NIC[0-9]+):[ \t]*([\w.:-]+)", text.content))
    nics = []
    for index in range(gpus, len(labels)):
        name = legend.get(labels[index], labels[index])
        distances = tuple(_DISTANCES.get(rows[gpu][index], Distance.SWITCH) for gpu in range(gpus))
        shares_card = "PIX" in rows[index][gpus:]
        nics.append(Nic(name, distances, network=devices.network_of(name), shares_card=shares_card))
    return tuple(nics)
