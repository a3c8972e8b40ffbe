"""The tables in `algorithms/tables/`. Reading their rows needs no numpy.

`<node>/<nodes>.<target>.json` has the rows of every collective and placement, and `.schedules.json` beside it
the schedules that those rows name. For the XML runtime of a node's vendor, the name leaves the target out.
"""

from __future__ import annotations

from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from synth.errors import InputError
from synth.files import data_folder, read_bytes
from synth.table import ANY_DTYPE, EFFORTS, Request, Table, digest
from synth.targets.registry import parse_target, runtime_for
from synth.topology import catalogue

if TYPE_CHECKING:
    from synth.topology.model import Cluster

FORMAT = 1
FOLDER = data_folder("algorithms") / "tables"
NODES = ("ndv2", "ndv4", "ndv5", "mi300x")  # those with tables of XML plans
SCALES = (1, 2, 4, 8, 16, 32, 64)
FABRIC = "rail-optimized"
EFFORT = "normal"

_HOPPER = ("ndv5", "ndv5-h200", "a3-ultra", "p5", "p5en")
_BLACKWELL = ("dgx-b200", "a4", "p6-b200", "dgx-b300", "p6-b300")
FAMILIES = (
    (*_HOPPER, *_BLACKWELL),
    ("gb200", "gb300"),
    ("mi300x", "mi355x"),
)
"""The machines with tables for the other targets. A family has one shape, so it can share plans."""

MOST_NODES = {"nccl": 64, "mscclpp": 8, "kernel": None}  # None: one scale-up domain

_Content = TypeVar("_Content")


class Place(NamedTuple):
    """What one file of tables is for."""

    node: str
    nodes: int
    target: str

    @property
    def rows_path(self) -> Path:
        suffix = "" if self.target == _xml_target(self.node) else f".{self.target}"
        return FOLDER / self.node / f"{self.nodes}{suffix}.json"

    @property
    def schedules_path(self) -> Path:
        return self.rows_path.with_suffix(".schedules.json")

    def read(self) -> Shelf | None:
        """Whatever inputs it was made from."""
        return _read(self.rows_path, Shelf) if self.rows_path.is_file() else None


class Shelf(msgspec.Struct, frozen=True):
    """The tables of one place, without their schedules."""

    format: int
    node: str
    nodes: int
    inputs: str  # `inputs_digest` when they were made
    cluster: str  # the cluster's own digest
    tables: tuple[Table, ...]

    def find(self, request: Request) -> Table | None:
        if EFFORTS.index(request.effort) > EFFORTS.index(EFFORT):
            return None
        wanted = replace(request, dtype=ANY_DTYPE, effort=EFFORT)
        table = next((table for table in self.tables if table.request == wanted), None)
        return table and runtime_for(request.target).adapted(table, request)

    def with_schedules(self, table: Table) -> Table:
        if not (names := [row.schedule for row in table.rows if row.schedule]):
            return table
        path = Place(self.node, self.nodes, table.request.target).schedules_path
        stored = _read(path, dict[str, Any])
        schedules = {name: stored.get(name) for name in names}
        if any(digest(schedule) != name for name, schedule in schedules.items()):
            raise _damaged(path, "a schedule is missing or altered")
        return replace(table, schedules=schedules)


@cache
def families() -> list[list[Place]]:
    """All that is shipped. The first place of each list is solved, and the others start from its plans."""
    found = [[Place(node, nodes, _xml_target(node))] for node in NODES for nodes in SCALES]
    for family in FAMILIES:
        domain = catalogue.node(family[0]).nodes_per_domain
        for target, most in MOST_NODES.items():
            scales = [nodes for nodes in sorted({*SCALES, domain}) if nodes <= (most or domain)]
            for nodes in scales:  # without a network, the GPU's generation decides which plans win
                parts = (_HOPPER, _BLACKWELL) if nodes == 1 and family == FAMILIES[0] else (family,)
                found += [[Place(node, nodes, target) for node in part] for part in parts]
    return found


def inputs_digest(node: str, nodes: int) -> str:
    """Covers the data and the options that tables are made from. Equal machines have the same."""
    return digest([FORMAT, catalogue.digest(node), nodes, FABRIC, ANY_DTYPE, EFFORT])


@lru_cache(maxsize=256)
def shelf_for(node: str, nodes: int, target: str | None = None) -> Shelf | None:
    """The node's own, or an equal machine's. None if none is shipped, or its data has been edited since."""
    inputs = inputs_digest(node, nodes)
    shelves = (
        place.read() for place in _places(catalogue.node(node).gpu, nodes, target or _xml_target(node))
    )
    return next((shelf for shelf in shelves if shelf and shelf.inputs == inputs), None)


def table_for(cluster: Cluster, request: Request) -> Table | None:
    """With its schedules, if this very cluster is shipped."""
    for place in _places(cluster.gpu.name, cluster.nodes, request.target):
        shelf = shelf_for(*place)
        if shelf and shelf.cluster == cluster.digest() and (table := shelf.find(request)):
            return shelf.with_schedules(table)
    return None


def _places(gpu: str, nodes: int, target: str) -> list[Place]:
    places = (place for family in families() for place in family if place[1:] == (nodes, target))
    return [place for place in places if catalogue.node(place.node).gpu == gpu]


def _xml_target(node: str) -> str:
    return parse_target(None, catalogue.gpu(catalogue.node(node).gpu).vendor)


def _read(path: Path, content_type: type[_Content]) -> _Content:
    try:
        return msgspec.json.decode(read_bytes(path), type=content_type)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from error


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"The shipped table {path} is damaged: {cause}. Install synth again.")
