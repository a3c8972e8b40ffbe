"""`Runtime`: how tuned plans reach a job. It and its subclasses import no numpy, for quick lookups."""

from __future__ import annotations

import typing
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from synth.kinds import Kind
from synth.table import MAX_BYTES, Request, Table, TunerRow, usual_placement
from synth.units import ELEMENT_BYTES

if TYPE_CHECKING:
    from synth.topology.model import Cluster

JSON_PLAN_FILE = "json-plans/{}.json"


class Runtime(typing.Protocol):
    name: str
    plan_file: str | None
    """A plan's path in a bundle, with {} for its name. None if it loads no plans."""
    proof: str | None = None
    """How to tell that the bundle is in effect. None if its variables alone do not put it in effect."""
    reads: str | None = None
    """What a job reads, if that is not the plan files."""
    refusal: str | None = None
    """Why no job can use it."""
    kinds: Sequence[Kind] = ()
    """The collectives that a job needs tables for, whichever it asks for."""
    in_nccl: bool = False
    """It is NCCL or a build of it: it has queue pairs, and nccl-tests can check it."""
    scans_folder: bool = False
    """It loads every file in the plans' folder, and crashes if that is missing."""
    plans_itself: bool = False
    """It looks up its plans in the job, when they are first needed, and not in the bundle's table."""
    has_engine: bool = False
    """Interception can serve calls through it, although it also has plan files for programs to load."""
    file_names: Sequence[str] = ()
    """The keys of `files` and `libraries`."""
    max_plans: int | None = None
    max_plan_bytes: int = MAX_BYTES
    max_scratch_bytes: int | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def plan_folder(self) -> Path:
        return Path(self.plan_file or "").parent

    def requests(self, kinds: Sequence[Kind], dtype: str, effort: str) -> list[Request]:
        """The tables of a bundle."""
        return [Request(kind, usual_placement(kind), self.name, dtype, effort) for kind in kinds]

    def adapted(self, table: Table, request: Request) -> Table | None:
        """A table of `ANY_DTYPE` as the answer to this request; None if its data type needs other plans."""
        return replace(table, request=request)

    def takes(self, kind: Kind, in_place: bool) -> bool:
        """Whether it runs any plan in this placement."""
        return True

    def selects(self, table: Table, size_bytes: int) -> bool:
        """Whether it applies the row for this size to a call of it."""
        row = table.row_at(size_bytes)
        unit_bytes = row.multiple_of_elements * ELEMENT_BYTES[table.request.dtype]
        return row.min_bytes <= size_bytes <= row.max_bytes and size_bytes % unit_bytes == 0

    def settings(self, table: Table) -> dict[str, str]:
        """The variables that the table's times rest on, apart from those that name files."""
        return {}

    @abstractmethod
    def environment(self, table: Table, folder: Path, plans: Sequence[str]) -> dict[str, str]:
        """All that puts the bundle in `folder` in effect, given any of its tables and its plan files."""

    def withheld(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Those of its variables that would do harm on this machine, each with the reason."""
        return {}

    def files(self, cluster: Cluster, rows: Sequence[TunerRow]) -> dict[str, str]:
        """What else it reads from a bundle: texts in which `#` begins a comment."""
        return {}

    def libraries(self, cache_folder: Path) -> dict[str, Path]:
        """What it loads from a bundle, by name. They are compiled for this machine, unless cached."""
        return {}

    def own_plans(
        self, cluster: Cluster, tables: Sequence[Table], environ: Mapping[str, str]
    ) -> tuple[list[bytes], list[str]]:
        """The installed library's plans that stay in effect only if the bundle has them too, and warnings."""
        return [], []

    def displaces(self, cluster: Cluster) -> str | None:
        """A sentence on what it would put out of effect there. If any, use it only where it is asked for."""
        return None

    def unsupported(self, vendor: str) -> str | None:
        """A sentence, if no job can run its plans on this vendor's GPUs."""
        return None

    def check_folder(self, folder: Path) -> None:
        """Refuse a folder that its variables cannot name."""

    def is_installed(self, environ: Mapping[str, str]) -> bool | None:
        """Whether this machine has it, and turned on. None if that cannot be told."""
        return None

    def problems(self, environ: Mapping[str, str]) -> list[str]:
        """Why a bundle would not take effect on this machine, or not as it was verified."""
        return []

    def checks(self, folder: Path, table: Table, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """Shell commands that run the plans of these rows of `table.json`, where nccl-tests cannot."""
        return []

    def caveats(self, tables: Sequence[Table]) -> list[str]:
        """What the user of a bundle with these tables should know."""
        notes = sorted({f"There is no plan. {table.refusal}" for table in tables if table.refusal})
        if unserved := dict.fromkeys(t.request.collective for t in tables if t.rows[0].samples[0][2] is None):
            notes.append(
                f"The stock library cannot run {', '.join(unserved)} here: calls that no plan takes fail."
            )
        if any(table.stopped for table in tables):
            notes.append("The time limit cut the search short, so another run may find other plans.")
        return notes


def queue_pair_settings(table: Table) -> dict[str, str]:
    """For a runtime that sends through NCCL. Exporting the default would override a site's nccl.conf."""
    if table.queue_pairs == 1:
        return {}
    return {"NCCL_IB_QPS_PER_CONNECTION": str(table.queue_pairs), "NCCL_IB_SPLIT_DATA_ON_QPS": "1"}


def planned_kinds(tables: Sequence[Table]) -> set[Kind]:
    return {table.request.collective for table in tables if any(row.schedule for row in table.rows)}
