"""A bundle for MSCCL++, whose plans the program loads itself."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from synth.table import Table
from synth.targets.mscclpp import limits
from synth.targets.runtime import Runtime, planned_kinds

if TYPE_CHECKING:
    pass


class Executor(Runtime):
    plan_file = "json-plans/{}.json"
    max_plan_bytes = limits.MIN_SIZE_BYTES  # any size may become the lower end of a plan's range
    max_scratch_bytes = limits.BUFFER_BYTES

    def environment(self, table: Table, folder: Path, plans: Sequence[str]) -> dict[str, str]:
        return {"SYNTH_PLAN_DIR": str(folder / "json-plans")}

    def caveats(self, tables: Sequence[Table]) -> list[str]:
        notes = super().caveats(tables)
        if planned_kinds(tables):
            notes.append(
                "MSCCL++ scans no folder: the program must load the plans in $SYNTH_PLAN_DIR itself."
            )
        return notes
