"""Makes the shipped tables again: `python -m synth.tuning.regenerate [NODE]... [--nodes N]...`."""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import product

import click
import msgspec
from msgspec.structs import replace

from synth.files import write_text
from synth.importers import loading
from synth.kinds import TUNED_KINDS
from synth.planner import shipped
from synth.table import ANY_DTYPE
from synth.targets.registry import runtime_for
from synth.tuning.measured import Correction
from synth.tuning.sweep import sweep
from synth.tuning.workers import Workers


def regenerate(node_and_scale: tuple[str, int]) -> str:
    """Solve one node type at one scale, whatever the cache holds, and replace its two files. Says so."""
    (node, nodes), start_s = node_and_scale, time.process_time()
    cluster, tables = loading.cluster(node, nodes=nodes), []
    runtime, inputs = runtime_for(None, cluster.gpu.vendor), shipped.inputs_digest(node, nodes)
    for kind in TUNED_KINDS:
        requests = runtime.requests([kind], ANY_DTYPE, shipped.EFFORT)
        tables += sweep(cluster, dict.fromkeys(requests, Correction()))
    schedules = {name: schedule for table in tables for name, schedule in table.schedules.items()}
    bare = tuple(replace(table, schedules={}) for table in tables)
    shelf = _json(shipped.Shelf(shipped.FORMAT, node, nodes, inputs, cluster.digest(), bare))
    shipped.rows_path(node, nodes).parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f"{_json(name)}:{_json(schedules[name])}" for name in sorted(schedules))
    write_text(shipped.schedules_path(node, nodes), f"{{\n{lines}\n}}\n")
    for start in ('{"request"', '{"min_bytes"'):  # a line for each table and row, for readable diffs
        shelf = shelf.replace(start, f"\n{start}")
    write_text(shipped.rows_path(node, nodes), shelf + "\n")
    return f"{shipped.rows_path(node, nodes)}: {time.process_time() - start_s:.0f} s of CPU"


@click.command()
@click.argument("node_types", nargs=-1, type=click.Choice(shipped.NODES))
@click.option("--nodes", "scales", multiple=True, type=click.Choice(shipped.SCALES), help="Only this scale.")
@click.option("--stale", is_flag=True, help="Only tables that are missing, or whose data files have changed.")
def command(node_types: Iterable[str], scales: Iterable[int], stale: bool) -> None:
    """Regenerate algorithms/tables/: all of it, or some node types and scales."""
    wanted = product(scales or shipped.SCALES, node_types or shipped.NODES)
    tasks = [(node, nodes) for nodes, node in wanted if not (stale and shipped.shelf_for(node, nodes))]
    for line in Workers().map("Regenerating", regenerate, tasks):
        click.echo(line)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


if __name__ == "__main__":
    command()
