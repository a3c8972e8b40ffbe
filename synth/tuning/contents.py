"""What a bundle holds: plan files, the table that lists them, and what its runtime reads."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from synth.table import Row, Table, usual_placement
from synth.targets.registry import runtime_for
from synth.topology.model import Cluster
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


def add_plans(draft: Draft, cluster: Cluster, tables: Sequence[Table], workers: Workers) -> list[ListedRow]:
    """Expand and verify every plan. Returns all rows, each with its file if it has one."""
    recipes = [Recipe.of(table, row) for table in tables for row in table.rows if row.schedule]
    contents = workers.map("Writing and verifying plans", partial(expand, cluster), recipes)
    files = [draft.add_plan(r.request, r.row, content) for r, content in zip(recipes, contents, strict=True)]
    if (runtime := runtime_for(tables[0].request.target)).scans_folder:
        (draft.folder / runtime.plan_folder).mkdir(exist_ok=True)
    return [
        _listed(table, row, files.pop(0) if row.schedule else None) for table in tables for row in table.rows
    ]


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
        **more,
        "rows": rows,
    }
    draft.add(TABLE_FILE, json.dumps(document, indent=2).encode() + b"\n")


def add_files(draft: Draft, cluster: Cluster, tables: Sequence[Table]) -> None:
    """What the tables' runtime reads besides plans."""
    for name, text in runtime_for(tables[0].request.target).files(cluster, tables).items():
        draft.add(name, f"# {MARK}\n{text}".encode())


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
