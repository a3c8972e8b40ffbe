"""How each target's runtime is pointed at plans, and how to tell that it took them. Free of numpy."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from synth.errors import InputError
from synth.kinds import Kind
from synth.table import ANY_DTYPE, Request, Table, usual_placement
from synth.targets.msccl.limits import LIMITS
from synth.units import ELEMENT_BYTES

if TYPE_CHECKING:
    from synth.topology.model import Cluster

LEGACY = "msccl-legacy"
TUNER_FILE = "nccl_tuner.conf"
CLUSTER_FILE = "cluster.toml"
XML_FOLDER = "plans"
JSON_FOLDER = "json-plans"

PROOFS = {
    "msccl": 'NCCL_DEBUG=INFO logs "MSCCL: Setup Kernel finished" when a plan runs',
    "rccl": 'NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL logs "Setup Kernel finished" when a plan runs',
    LEGACY: 'NCCL_DEBUG=INFO logs "Parsed MSCCL Algorithm" for each plan that it loads',
    "nccl": 'NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=TUNING logs "Applied config for" when a row is used',
    "torch": 'SYNTH_TORCH_LOG=1 logs "synth.torch: ... runs" for each size',
}

_SWITCHES: Mapping[str, Mapping[str, str]] = {
    "msccl": {"NCCL_MSCCL_ENABLE": "1"},
    "rccl": {"RCCL_MSCCL_ENABLE": "1", "RCCL_MSCCL_FORCE_ENABLE": "1"},
    LEGACY: {"NCCL_ALGO": "MSCCL,RING,TREE"},
    "nccl": {"NCCL_TUNER_PLUGIN": "example"},
}


def requests_for(target: str, kinds: Sequence[Kind], dtype: str, effort: str) -> list[Request]:
    """The tables of a bundle. Only the XML runtimes choose among plans by placement."""
    return [
        Request(kind, in_place, target, ANY_DTYPE if target == "torch" else dtype, effort)
        for kind in kinds
        for in_place in (usual_placement(kind), not usual_placement(kind))
        if in_place == usual_placement(kind) or (target in LIMITS and takes(target, kind, in_place))
    ]


def takes(target: str, kind: Kind, in_place: bool) -> bool:
    """Whether the runtime runs any plan in this placement."""
    return not (target == LEGACY and kind is Kind.ALLTOALL and in_place)


def selects(table: Table, size_bytes: int) -> bool:
    """Whether the runtime applies the row for this size to a call of it."""
    request, row = table.request, table.row_at(size_bytes)
    chunks, element_bytes = row.multiple_of_elements, ELEMENT_BYTES[request.dtype]
    if not row.min_bytes <= size_bytes <= row.max_bytes:
        return False
    if limits := LIMITS.get(request.target):
        return limits.divides(request.collective, table.ranks, chunks, size_bytes, element_bytes)
    return size_bytes % (chunks * element_bytes) == 0


def settings(table: Table) -> dict[str, str]:
    """The variables that the table's times rest on, apart from those that name files."""
    env = dict(_SWITCHES.get(table.request.target, {}))
    if table.nodes > 1 and table.request.target in PROOFS:
        env["NCCL_IB_QPS_PER_CONNECTION"] = str(table.queue_pairs)
        if table.queue_pairs > 1:
            env["NCCL_IB_SPLIT_DATA_ON_QPS"] = "1"
    return env


def variables(table: Table, folder: Path, plans: Sequence[str]) -> dict[str, str]:
    """All that puts the bundle in `folder` in effect, given any of its tables and its plan files."""
    return settings(table) | _location(table.request, folder, plans)


def _location(request: Request, folder: Path, plans: Sequence[str]) -> dict[str, str]:
    if request.target == LEGACY:
        return {"MSCCL_XML_FILES": ":".join(str(folder / plan) for plan in plans)} if plans else {}
    if request.target in LIMITS:
        return {"MSCCL_ALGO_DIR": str(folder / XML_FOLDER)}
    if request.target == "nccl":
        return {"NCCL_TUNER_CONFIG_FILE": str(folder / TUNER_FILE)}
    if request.target == "torch":
        return {"SYNTH_TORCH": json.dumps({"spec": str(folder / CLUSTER_FILE), "effort": request.effort})}
    return {"SYNTH_PLAN_DIR": str(folder / JSON_FOLDER)}


def require_nameable(target: str, folder: Path) -> None:
    if target == LEGACY and ":" in str(folder):
        raise InputError(f"{LEGACY} splits its paths at colons, and {folder} has one. Use another folder.")


def assumed(cluster: Cluster) -> tuple[str, ...]:
    """Warnings for what an imported cluster rests on."""
    return tuple(f"Assumed: {note}" for note in cluster.assumptions)


def caveats(tables: Sequence[Table]) -> list[str]:
    """What the user of a bundle with these tables should know."""
    target = tables[0].request.target
    planned = {table.request.collective for table in tables if any(row.schedule for row in table.rows)}
    notes = sorted({f"There is no plan. {table.refusal}" for table in tables if table.refusal})
    if unserved := dict.fromkeys(t.request.collective for t in tables if t.rows[0].samples[0][2] is None):
        notes.append(f"NCCL cannot run {', '.join(unserved)} on this cluster: calls that no plan takes fail.")
    if any(table.stopped for table in tables):
        notes.append("The time limit cut the search short, so another run may find other plans.")
    if target == "nccl":
        notes.append(
            "NCCL needs its example tuner plugin, libnccl-tuner-example.so, on the library path. "
            "The tuner file also pins ring on communicators of other sizes."
        )
        if all(own_us == stock_us for t in tables for row in t.rows for _, own_us, stock_us in row.samples):
            notes.append("Nothing is predicted to beat NCCL's own choices here: leave the plugin off.")
    if target == "mscclpp" and planned:
        notes.append("MSCCL++ scans no folder: the program must load the plans in $SYNTH_PLAN_DIR itself.")
    if target in LIMITS and Kind.ALLTOALL in planned:
        notes.append(
            "All-to-all plans are reached only through ncclAllToAll. Grouped ncclSend and ncclRecv, "
            "which PyTorch issues, miss them."
        )
    return notes
