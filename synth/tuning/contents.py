"""What a bundle holds: plan files, the table that lists them, and what its runtime reads."""

from __future__ import annotations

import json
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from synth.table import Row, Table, TunerRow, usual_placement
from synth.targets.registry import runtime_for
from synth.targets.runtime import Runtime
from synth.topology.model import Cluster
from synth.tuning.cache import compiled_folder
from synth.tuning.folders import MARK, Draft
from synth.tuning.recipes import Recipe, expand
from synth.tuning.workers import Workers

FORMAT = 1
TABLE_FILE = "table.json"

ListedRow = dict[str, Any]
"""A row as `table.json` lists it."""

_RARE_PLACEMENT_WEIGHT = 0.25
_UNSERVED_SPEEDUP = 1e6  # where the stock library cannot run


def loadable(tables: Sequence[Table]) -> list[Table]:
    """The tables with only as many plans as the runtime loads: those that gain most, over most sizes."""
    most = runtime_for(tables[0].request.target).max_plans
    plans = [(table, row) for table in tables for row in table.rows if row.schedule]
    plans.sort(key=lambda plan: -_gain(*plan))
    dropped = plans[most:] if most else []
    return [
        replace(table, rows=tuple(_stock(row) if (table, row) in dropped else row for row in table.rows))
        for table in tables
    ]


def add_plans(
    draft: Draft, cluster: Cluster, tables: Sequence[Table], workers: Workers
) -> tuple[list[ListedRow], list[str]]:
    """Expand and verify every plan. Returns all rows, each with its file if it has one, and the warnings."""
    runtime = runtime_for(tables[0].request.target)
    recipes = [Recipe.of(table, row) for table in tables for row in table.rows if row.schedule]
    expanded = workers.map("Writing and verifying plans", partial(expand, cluster), recipes)
    own_plans, warnings = runtime.own_plans(cluster, tables, os.environ)
    files = []
    for recipe, (content, of_plan) in zip(recipes, expanded, strict=True):
        files.append(draft.add_plan(runtime.name, _label(recipe), content))
        warnings += [warning for warning in of_plan if warning not in warnings]
    for content in own_plans:
        draft.add_plan(runtime.name, f"{runtime.name}-own", content)
    if runtime.scans_folder:
        draft.add_folder(runtime.plan_folder)
    if recipes and cluster.routing == "pinned":
        warnings.append("A bundle pins no routes. Its predictions assume that connections are spread evenly.")
    rows = [_listed(t, row, files.pop(0) if row.schedule else None) for t in tables for row in t.rows]
    return rows, warnings


def add_table(draft: Draft, table: Table, rows: Sequence[ListedRow], **more: object) -> None:
    """`table` is any of the bundle's: all have the same settings."""
    document = {
        "format": FORMAT,
        "note": MARK,
        "target": table.request.target,
        "ranks": table.ranks,
        "nodes": table.nodes,
        "dtype": table.request.dtype,
        "queue_pairs": table.queue_pairs,
        "launch": table.request.launch,
        **more,
        "rows": rows,
    }
    draft.add(TABLE_FILE, json.dumps(document, indent=2).encode() + b"\n")


def add_files(draft: Draft, runtime: Runtime, cluster: Cluster, rows: Sequence[TunerRow] = ()) -> None:
    """The texts that the runtime reads besides plans."""
    for name, text in runtime.files(cluster, rows).items():
        draft.add(name, f"# {MARK}\n{text}".encode())


def compile_libraries(runtime: Runtime) -> dict[str, bytes]:
    """By their names in a bundle. Call it before any long work: it refuses if there is no compiler."""
    paths = runtime.libraries(compiled_folder())
    return {name: path.read_bytes() + MARK.encode() for name, path in paths.items()}


def variables(
    runtime: Runtime, table: Table, folder: Path, plans: Sequence[str], environ: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Those that put the bundle in effect and do no harm here, and a warning for each that would."""
    wanted = runtime.environment(table, folder, plans)
    withheld = {name: reason for name, reason in runtime.withheld(environ).items() if name in wanted}
    env = {name: value for name, value in wanted.items() if name not in withheld}
    return env, [f"{name}={wanted[name]} is not set: {reason}." for name, reason in withheld.items()]


def tuner_warnings(runtime: Runtime, cluster: Cluster, rows: Sequence[TunerRow]) -> list[str]:
    """For a bundle that turns the tuner on."""
    useless = f"Nothing is predicted to beat {cluster.gpu.library}'s own choices here: leave the plugin off."
    return [warning for warning in (runtime.displaces(cluster), None if rows else useless) if warning]


def _label(recipe: Recipe) -> str:
    placement = "in-place" if recipe.request.in_place else "out-of-place"
    return f"{recipe.request.collective}-{placement}-{recipe.row.min_bytes:011}"


def _listed(table: Table, row: Row, file: str | None) -> ListedRow:
    """Times are given at the power of two nearest to the row's middle."""
    middle = math.sqrt(row.min_bytes * row.max_bytes)
    size_bytes, time_us, baseline_us = min(
        row.samples, key=lambda sample: (sample[0].bit_count() > 1, abs(math.log(sample[0] / middle)))
    )
    return {
        "collective": table.request.collective.value,
        "in_place": table.request.in_place,
        "min_bytes": row.min_bytes,
        "max_bytes": row.max_bytes,
        "algorithm": row.algorithm,
        "nccl_algorithm": row.stock_algorithm,
        "protocol": row.protocol,
        "channels": row.channels,
        "multiple_of_elements": row.multiple_of_elements,
        "scratch_bytes": row.scratch_bytes,
        "size_bytes": size_bytes,
        "time_us": time_us,
        "baseline_us": baseline_us,
        "file": file,
    }


def _gain(table: Table, row: Row) -> float:
    speedups = [stock / own if own and stock else _UNSERVED_SPEEDUP for _, own, stock in row.samples]
    usual = table.request.in_place == usual_placement(table.request.collective)
    octaves = math.log2((row.max_bytes + 1) / row.min_bytes)
    return round(octaves * statistics.fmean(map(math.log, speedups)) * (usual or _RARE_PLACEMENT_WEIGHT), 6)


def _stock(row: Row) -> Row:
    samples = tuple((size_bytes, stock_us, stock_us) for size_bytes, _, stock_us in row.samples)
    return Row(min_bytes=row.min_bytes, max_bytes=row.max_bytes, samples=samples)
