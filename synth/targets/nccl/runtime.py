"""How stock NCCL is pointed at a tuner file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from synth.kinds import Kind
from synth.table import Table
from synth.targets.nccl.tuner_file import TUNER_KINDS, tuner_rows
from synth.targets.runtime import Runtime, queue_pair_settings

if TYPE_CHECKING:
    from synth.topology.model import Cluster

TUNER_FILE = "nccl_tuner.conf"


class Tuner(Runtime):
    plan_file = None
    proof = 'NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=TUNING logs "Applied config for" when a row is used'
    reads = "NCCL's tuner file"
    kinds: Sequence[Kind] = TUNER_KINDS
    in_nccl = True
    file_names = (TUNER_FILE,)

    def settings(self, table: Table) -> dict[str, str]:
        return {"NCCL_TUNER_PLUGIN": "example"} | queue_pair_settings(table)

    def environment(self, table: Table, folder: Path, plans: Sequence[str]) -> dict[str, str]:
        return self.settings(table) | {"NCCL_TUNER_CONFIG_FILE": str(folder / TUNER_FILE)}

    def files(self, cluster: Cluster, tables: Sequence[Table]) -> dict[str, str]:
        from synth.costmodel.protocols import unsafe_on_network

        return {TUNER_FILE: tuner_rows(tables, unsafe_on_network(cluster))}

    def caveats(self, tables: Sequence[Table]) -> list[str]:
        notes = super().caveats(tables)
        notes.append(
            "NCCL needs its example tuner plugin, libnccl-tuner-example.so, on the library path. "
            "The tuner file also pins ring on communicators of other sizes."
        )
        if all(own_us == stock_us for t in tables for row in t.rows for _, own_us, stock_us in row.samples):
            notes.append("Nothing is predicted to beat NCCL's own choices here: leave the plugin off.")
        return notes
