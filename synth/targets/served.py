"""What the targets share that synth itself runs inside a job: it is told its cluster, and plans there."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from synth.kinds import Kind
from synth.table import ANY_DTYPE, Request, Table, TunerRow
from synth.targets.runtime import JSON_PLAN_FILE, Runtime, queue_pair_settings
from synth.targets.serving import CLUSTER_FILE, INTERCEPT, VARIABLE, Serving

if TYPE_CHECKING:
    from synth.topology.model import Cluster


class Served(Runtime):
    plan_file = JSON_PLAN_FILE
    proof = 'SYNTH_TORCH_LOG=1 logs "synth.torch: ... runs" for each size'
    plans_itself = True
    file_names = (CLUSTER_FILE,)

    def requests(self, kinds: Sequence[Kind], dtype: str, effort: str) -> list[Request]:
        return super().requests(kinds, ANY_DTYPE, effort)

    def selects(self, table: Table, size_bytes: int) -> bool:
        """It pads, and takes the nearest row."""
        return True

    def settings(self, table: Table) -> dict[str, str]:
        return queue_pair_settings(table)

    def environment(self, table: Table, folder: Path, plans: Sequence[str]) -> dict[str, str]:
        serving = Serving(
            str(folder / CLUSTER_FILE), effort=table.request.effort, targets=(self.name,), bundle=str(folder)
        )
        return self.settings(table) | {VARIABLE: serving.encode(), INTERCEPT: "1"}

    def files(self, cluster: Cluster, rows: Sequence[TunerRow]) -> dict[str, str]:
        from synth.topology.documents import format_description

        return {CLUSTER_FILE: format_description(cluster.description)}
