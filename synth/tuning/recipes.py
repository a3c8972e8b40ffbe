"""From a row's recipe to its plan file, without a solver."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

from synth.errors import VerificationError
from synth.protocols import Protocol
from synth.schedule.stored import from_document
from synth.table import Request, Row, Table
from synth.targets.call import Call
from synth.targets.registry import target_for
from synth.topology.model import Cluster
from synth.units import ELEMENT_BYTES, format_size


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to make one plan file."""

    request: Request
    row: Row
    schedule: dict[str, Any]

    @staticmethod
    def of(table: Table, row: Row) -> Recipe:
        assert row.schedule is not None
        return Recipe(table.request, row, table.schedules[row.schedule])


def expand(cluster: Cluster, recipe: Recipe) -> tuple[bytes, list[str]]:
    """The plan file, which declares the row's range and is verified over all of it, and its warnings."""
    request, row = recipe.request, recipe.row
    unit_bytes = row.multiple_of_elements * ELEMENT_BYTES[request.dtype]
    call = Call(
        request.target,
        -(-row.min_bytes // unit_bytes) * unit_bytes,
        row.min_bytes,
        row.max_bytes,
        request.dtype,
        request.in_place,
        Protocol(row.protocol) if row.protocol else None,
        launch=request.launch,
    )
    schedule = from_document(recipe.schedule)
    compiled = target_for(request.target).compile(cluster, schedule, call, row.lowering)
    findings = compiled.verify()
    if faults := [finding for finding in findings if not finding.warning]:
        raise VerificationError(
            f"The tuned {request.collective} from {format_size(row.min_bytes)} fails its check "
            f"({faults[0]}). This is a bug in synth: report it, and set SYNTH_DISABLE=1 meanwhile."
        )
    stream = io.BytesIO()
    compiled.write(stream)
    return stream.getvalue(), [finding.message[0].upper() + finding.message[1:] for finding in findings]
