"""How stock NCCL is pointed at our tuner plugin and its table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from synth.errors import InputError
from synth.kinds import Kind
from synth.table import Table, TunerRow
from synth.targets.libraries import contains, installed_library
from synth.targets.nccl import plugin
from synth.targets.runtime import Runtime, queue_pair_settings

if TYPE_CHECKING:
    from synth.topology.model import Cluster

TUNER_FILE = "nccl_tuner.conf"
PLUGIN_FILE = "libnccl-tuner-synth.so"

_PLUGIN, _TABLE = "NCCL_TUNER_PLUGIN", "NCCL_TUNER_CONFIG_FILE"
_MAX_PATH_BYTES = 254  # NCCL cuts a plugin's name off there


class Tuner(Runtime):
    plan_file = None
    proof = 'NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=TUNING logs "Applied config for" when a row is used'
    reads = "NCCL's tuner file"
    kinds: Sequence[Kind] = (Kind.ALLGATHER, Kind.REDUCESCATTER, Kind.ALLREDUCE)
    in_nccl = True
    file_names = (TUNER_FILE, PLUGIN_FILE)

    def settings(self, table: Table) -> dict[str, str]:
        return queue_pair_settings(table)

    def environment(self, table: Table, folder: Path, plans: Sequence[str]) -> dict[str, str]:
        return self.settings(table) | {_PLUGIN: str(folder / PLUGIN_FILE), _TABLE: str(folder / TUNER_FILE)}

    def withheld(self, environ: Mapping[str, str]) -> dict[str, str]:
        theirs = environ.get(_PLUGIN)
        if theirs is None or Path(theirs).name in (PLUGIN_FILE, "synth"):
            return {}
        return {_TABLE: f"your {_PLUGIN} is another plugin, which could misread our table"}

    def files(self, cluster: Cluster, rows: Sequence[TunerRow]) -> dict[str, str]:
        return {TUNER_FILE: plugin.table_text(rows)}

    def libraries(self, cache_folder: Path) -> dict[str, Path]:
        return {PLUGIN_FILE: plugin.compiled(cache_folder)}

    def displaces(self, cluster: Cluster) -> str | None:
        if cluster.node.network != "efa":
            return None
        return (
            "NCCL loads one tuner, so ours displaces AWS's, whose choices the predictions do not know. "
            "Time the job both ways before you keep it."
        )

    def check_folder(self, folder: Path) -> None:
        if len(bytes(folder / PLUGIN_FILE)) > _MAX_PATH_BYTES:
            raise InputError(f"NCCL cannot load a plugin from a path as long as {folder}. Use a shorter one.")

    def is_installed(self, environ: Mapping[str, str]) -> bool | None:
        found = any(installed_library(stem, environ) for stem in ("libnccl.so", "librccl.so"))
        return not self.problems(environ) if found else None

    def problems(self, environ: Mapping[str, str]) -> list[str]:
        problems = []
        library = installed_library("libnccl.so", environ)
        if library and contains(library, b"NCCL version 2.27.3+") and "/" in environ.get(_PLUGIN, "/"):
            problems.append(
                f"{library} is NCCL 2.27.3, which loads no tuner by its path. Use another release, or set "
                f"{_PLUGIN}={PLUGIN_FILE} and put the bundle's folder on LD_LIBRARY_PATH."
            )
        return problems
