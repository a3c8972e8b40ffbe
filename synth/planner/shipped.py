"""The tables in `algorithms/tables/`. Reading their rows needs no numpy.

`<node>/<nodes>.json` has the rows of every collective and placement, and `<nodes>.schedules.json`
has the schedules that those rows name.
"""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec.structs import replace

from synth.errors import InputError
from synth.files import data_folder, read_bytes
from synth.table import ANY_DTYPE, EFFORTS, Request, Table, digest
from synth.topology import catalogue

if TYPE_CHECKING:
    from synth.topology.model import Cluster

FORMAT = 1
FOLDER = data_folder("algorithms") / "tables"
NODES = ("ndv2", "ndv4", "ndv5", "mi300x")
SCALES = (1, 2, 4, 8, 16, 32, 64)
FABRIC = "rail-optimized"
EFFORT = "normal"

_Content = TypeVar("_Content")


class Shelf(msgspec.Struct, frozen=True):
    """The tables of one node type at one scale, without their schedules."""

    format: int
    node: str
    nodes: int
    inputs: str  # `inputs_digest` when they were made
    cluster: str  # the cluster's own digest
    tables: tuple[Table, ...]

    def find(self, request: Request) -> Table | None:
        """A runtime runs one plan on every data type, so a table serves them all."""
        if EFFORTS.index(request.effort) > EFFORTS.index(EFFORT):
            return None
        wanted = replace(request, dtype=ANY_DTYPE, effort=EFFORT)
        return next(
            (replace(table, request=request) for table in self.tables if table.request == wanted), None
        )

    def with_schedules(self, table: Table) -> Table:
        path = schedules_path(self.node, self.nodes)
        stored = _read(path, dict[str, Any])
        schedules = {row.schedule: stored.get(row.schedule) for row in table.rows if row.schedule}
        if any(digest(schedule) != name for name, schedule in schedules.items()):
            raise _damaged(path, "a schedule is missing or altered")
        return replace(table, schedules=schedules)


def rows_path(node: str, nodes: int) -> Path:
    return FOLDER / node / f"{nodes}.json"


def schedules_path(node: str, nodes: int) -> Path:
    return FOLDER / node / f"{nodes}.schedules.json"


def inputs_digest(node: str, nodes: int) -> str:
    """Covers the data files and the options that tables are made from."""
    return digest([FORMAT, catalogue.digest(node), nodes, FABRIC, ANY_DTYPE, EFFORT])


@lru_cache(maxsize=256)
def shelf_for(node: str, nodes: int) -> Shelf | None:
    """None if this scale is not shipped, or if the node's data files have been edited since."""
    if not rows_path(node, nodes).is_file():
        return None
    shelf = _read(rows_path(node, nodes), Shelf)
    return shelf if shelf.inputs == inputs_digest(node, nodes) else None


def table_for(cluster: Cluster, request: Request) -> Table | None:
    """With its schedules, if this very cluster is shipped."""
    for node in NODES:
        shelf = shelf_for(node, cluster.nodes)
        if shelf and shelf.cluster == cluster.digest() and (table := shelf.find(request)):
            return shelf.with_schedules(table)
    return None


def _read(path: Path, content_type: type[_Content]) -> _Content:
    try:
        return msgspec.json.decode(read_bytes(path), type=content_type)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from error


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"The shipped table {path} is damaged: {cause}. Install synth again.")
