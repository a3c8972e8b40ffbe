"""MSCCL++ in a job: interception serves calls through it, and a program may load a bundle's plans itself."""

from __future__ import annotations

import importlib.util
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from synth.table import Request, Table
from synth.targets.mscclpp import limits
from synth.targets.runtime import JSON_PLAN_FILE, Runtime, planned_kinds
from synth.units import ELEMENT_BYTES

_DRIVER = '"${MSCCLPP_SOURCE:?Set it to the checkout of MSCCL++}/python/test/executor_test.py"'


class Executor(Runtime):
    plan_file = JSON_PLAN_FILE
    has_engine = True
    max_plan_bytes = limits.MIN_SIZE_BYTES  # any size may become the lower end of a plan's range
    max_scratch_bytes = limits.BUFFER_BYTES

    def adapted(self, table: Table, request: Request) -> Table | None:
        """Its sizes are multiples of bytes. Sums of single bytes are lowered in another way."""
        width, made_for = (ELEMENT_BYTES[each.dtype] for each in (request, table.request))
        if request.dtype not in limits.SUMMED_TYPES or width < made_for:
            return None
        rows = tuple(
            replace(row, multiple_of_elements=max(row.multiple_of_elements * made_for // width, 1))
            for row in table.rows
        )
        return replace(table, request=request, rows=rows)

    def environment(self, table: Table, folder: Path, plans: Sequence[str]) -> dict[str, str]:
        return {"SYNTH_PLAN_DIR": str(folder / self.plan_folder)}

    def is_installed(self, environ: Mapping[str, str]) -> bool | None:
        return importlib.util.find_spec(self.name) is not None

    def problems(self, environ: Mapping[str, str]) -> list[str]:
        remedy = f"Build MSCCL++ {limits.VERSION}, with its Python module."
        return [f"This Python cannot import mscclpp, so torch serves its own calls. {remedy}"] * (
            not self.is_installed(environ)
        )

    def checks(self, folder: Path, table: Table, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """MSCCL++'s own driver runs each plan at the smallest size that it takes, and checks the result."""
        commands = []
        for row in (row for row in rows if row["file"]):
            unit_bytes = row["multiple_of_elements"] * ELEMENT_BYTES[table.request.dtype]
            launcher = f"mpirun -np {table.ranks} -N {-(-table.ranks // table.nodes)} python3 {_DRIVER}"
            options = (
                f"--size {-(-row['min_bytes'] // unit_bytes) * unit_bytes} --dtype int32"
                + " --in_place" * row["in_place"]
            )
            commands.append(f"{launcher} -path {shlex.quote(str(folder / row['file']))} {options}")
        return commands

    def caveats(self, tables: Sequence[Table]) -> list[str]:
        notes = super().caveats(tables)
        if planned_kinds(tables):
            notes.append(
                "MSCCL++ scans no folder: a program that calls it must load the plans in $SYNTH_PLAN_DIR."
            )
        return notes
