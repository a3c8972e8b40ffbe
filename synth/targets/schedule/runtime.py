"""A bundle of schedules, for other tools to read."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from synth.table import Table
from synth.targets.runtime import JSON_PLAN_FILE, Runtime


class Files(Runtime):
    plan_file = JSON_PLAN_FILE
    refusal = 'No runtime runs the target "schedule". Choose "torch", which has the same format.'

    def environment(self, table: Table, folder: Path, plans: Sequence[str]) -> dict[str, str]:
        return {"SYNTH_PLAN_DIR": str(folder / self.plan_folder)}
