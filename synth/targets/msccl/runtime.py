"""How the XML runtimes are pointed at plans, and how to tell that they took them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from synth.errors import InputError
from synth.kinds import Kind
from synth.table import Request, Table, usual_placement
from synth.targets.libraries import contains, installed_library
from synth.targets.msccl.libraries import library_warnings, loads_xml
from synth.targets.msccl.limits import LIMITS
from synth.targets.runtime import Runtime, planned_kinds, queue_pair_settings
from synth.units import ELEMENT_BYTES

if TYPE_CHECKING:
    from synth.topology.model import Cluster

LEGACY_SCRATCH_BYTES = 512 << 20
"""The legacy runtime allocates each plan's scratch for its largest size, for every communicator."""

_FOLDER = "plans"
_PROOFS = {
    "msccl": 'NCCL_DEBUG=INFO logs "MSCCL: Setup Kernel finished" when a plan runs',
    "rccl": 'NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL logs "Setup Kernel finished" when a plan runs',
    "msccl-legacy": 'NCCL_DEBUG=INFO logs "Parsed MSCCL Algorithm" for each plan that it loads',
}
_SWITCHES = {"rccl": {"RCCL_MSCCL_FORCE_ENABLE": "1"}, "msccl-legacy": {"NCCL_ALGO": "MSCCL,RING,TREE"}}
_ENABLERS = {"msccl": "NCCL_MSCCL_ENABLE", "rccl": "RCCL_MSCCL_ENABLE"}  # on by default
# The plans were verified and priced without these.
_UPSETTING = (
    "NCCL_BUFFSIZE",
    "NCCL_LL_BUFFSIZE",
    "NCCL_LL128_BUFFSIZE",
    "NCCL_MAX_NCHANNELS",
    "MSCCL_CONFIG",
)


class XmlRuntime(Runtime):
    plan_file = f"{_FOLDER}/{{}}.xml"
    in_nccl = scans_folder = True

    def __init__(self, name: str) -> None:
        self.name, self.limits, self.proof = name, LIMITS[name], _PROOFS[name]
        self.max_plans = self.limits.loaded_plans
        self.max_scratch_bytes = LEGACY_SCRATCH_BYTES if self.limits.legacy else None

    def requests(self, kinds: Sequence[Kind], dtype: str, effort: str) -> list[Request]:
        """It chooses among plans by placement too."""
        return [
            Request(kind, in_place, self.name, dtype, effort)
            for kind in kinds
            for in_place in (usual_placement(kind), not usual_placement(kind))
            if self.takes(kind, in_place)
        ]

    def takes(self, kind: Kind, in_place: bool) -> bool:
        return not (self.limits.legacy and kind is Kind.ALLTOALL and in_place)

    def selects(self, table: Table, size_bytes: int) -> bool:
        request, row = table.request, table.row_at(size_bytes)
        return row.min_bytes <= size_bytes <= row.max_bytes and self.limits.divides(
            request.collective,
            table.ranks,
            row.multiple_of_elements,
            size_bytes,
            ELEMENT_BYTES[request.dtype],
        )

    def settings(self, table: Table) -> dict[str, str]:
        return _SWITCHES.get(self.name, {}) | queue_pair_settings(table)

    def environment(self, table: Table, folder: Path, plans: Sequence[str]) -> dict[str, str]:
        if not plans:  # an empty folder would only hide the library's own
            return queue_pair_settings(table)
        if self.limits.legacy:
            return self.settings(table) | {"MSCCL_XML_FILES": ":".join(str(folder / plan) for plan in plans)}
        return self.settings(table) | {"MSCCL_ALGO_DIR": str(folder / _FOLDER)}

    def withheld(self, environ: Mapping[str, str]) -> dict[str, str]:
        library = installed_library("libnccl.so", environ) if self.limits.legacy else None
        if library is None or contains(library, b"MSCCL_XML_FILES"):
            return {}
        return {"NCCL_ALGO": f"{library} is not the legacy runtime, and NCCL stops at the word MSCCL"}

    def own_plans(
        self, cluster: Cluster, tables: Sequence[Table], environ: Mapping[str, str]
    ) -> tuple[list[bytes], list[str]]:
        if self.name != "rccl" or not planned_kinds(tables):
            return [], []
        from synth.targets.msccl.own_plans import own_plans  # imports numpy

        return own_plans(installed_library("librccl.so", environ), cluster, tables)

    def check_folder(self, folder: Path) -> None:
        if self.limits.legacy and ":" in str(folder):
            raise InputError(
                f"{self.name} splits its paths at colons, and {folder} has one. Use another folder."
            )

    def is_installed(self, environ: Mapping[str, str]) -> bool | None:
        return environ.get(_ENABLERS.get(self.name, "")) != "0" and loads_xml(self.name, environ)

    def problems(self, environ: Mapping[str, str]) -> list[str]:
        problems = library_warnings(self.name, environ)
        if upsetting := ", ".join(name for name in _UPSETTING if name in environ):
            problems.append(f"The plans were verified and priced without your {upsetting}. Unset it.")
        if environ.get(enabler := _ENABLERS.get(self.name, "")) == "0":
            problems.append(f"Your {enabler}=0 turns all plans off. Unset it.")
        return problems + ([] if self.limits.legacy else _folder_problems(environ.get("MSCCL_ALGO_DIR")))

    def caveats(self, tables: Sequence[Table]) -> list[str]:
        notes = super().caveats(tables)
        if Kind.ALLTOALL in planned_kinds(tables):
            notes.append(
                "All-to-all plans are reached only through ncclAllToAll. Grouped ncclSend and ncclRecv, "
                "which PyTorch issues, miss them."
            )
        if self.name == "msccl" and planned_kinds(tables):
            notes.append(
                "Destroying any communicator unloads all of Azure's plans in that process. If only some "
                "ranks destroy a subgroup, the job then hangs: keep every group until the end."
            )
        return notes


def _folder_problems(folder: str | None) -> list[str]:
    if folder is None:
        return []
    if not (folder and os.access(folder, os.R_OK) and Path(folder).is_dir()):
        return [f"Your MSCCL_ALGO_DIR ({folder!r}) is missing, which crashes the runtime. Unset it."]
    if not any(path.is_file() for path in Path(folder).iterdir()):
        return [f"Your MSCCL_ALGO_DIR ({folder!r}) is empty, so no plan will run. Unset it."]
    return []
