"""Makes the shipped tables again: `python -m synth.tuning.regenerate --help`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

import click
import msgspec
from msgspec.structs import replace

from synth.errors import SynthError
from synth.files import write_text
from synth.importers import loading
from synth.kinds import TUNED_KINDS
from synth.planner import shipped
from synth.planner.shipped import Place
from synth.table import ANY_DTYPE, Table
from synth.targets.registry import runtime_for
from synth.topology import catalogue
from synth.tuning.measured import Correction
from synth.tuning.sweep import sweep
from synth.tuning.workers import Workers, connected

_WORK = {"nccl": 0, "kernel": 1}  # of each GPU, where the other targets have 3


@dataclass(frozen=True)
class Task:
    """Places of one family. Without `known` tables to take plans from, the first is solved."""

    places: Sequence[Place]
    known: Sequence[Table] | None

    @property
    def work(self) -> float:
        """Good only for an order."""
        node, nodes, target = self.places[0]
        gpus = nodes * catalogue.node(node).gpus
        return gpus * _WORK.get(target, 3) * (0.1 * len(self.places) + (self.known is None))


def make(task: Task) -> list[tuple[Place, str, str, float]]:
    """For each place, the texts of its rows and of its schedules, and the CPU seconds. It uses no cache."""
    known, made = task.known, []
    for place in task.places:
        start_s, tables = time.process_time(), []
        cluster = loading.cluster(place.node, nodes=place.nodes)
        for kind in TUNED_KINDS:
            requests = runtime_for(place.target).requests([kind], ANY_DTYPE, shipped.EFFORT)
            tables += sweep(cluster, dict.fromkeys(requests, Correction()), known=known)
        known = tables if known is None else known
        made.append((place, *_texts(place, cluster.digest(), tables), time.process_time() - start_s))
    return made


def _texts(place: Place, cluster: str, tables: Sequence[Table]) -> tuple[str, str]:
    """With a line for each table, row and schedule, for readable diffs."""
    bare = tuple(replace(table, schedules={}) for table in tables)
    inputs = shipped.inputs_digest(place.node, place.nodes)
    rows = _json(shipped.Shelf(shipped.FORMAT, place.node, place.nodes, inputs, cluster, bare))
    for start in ('{"request"', '{"min_bytes"'):
        rows = rows.replace(start, f"\n{start}")
    schedules = {name: schedule for table in tables for name, schedule in table.schedules.items()}
    lines = ",\n".join(f"{_json(name)}:{_json(schedules[name])}" for name in sorted(schedules))
    return rows + "\n", f"{{\n{lines}\n}}\n" if lines else ""


def _task(head: Place, wanted: list[Place], *, reprice: bool) -> Task:
    """A family's first is solved whenever it is wanted, or has no plans to lend."""
    shelf = head.read() if reprice or head not in wanted else None
    if shelf is None:
        return Task(list(dict.fromkeys([head, *wanted])), None)
    return Task(wanted, [shelf.with_schedules(table) for table in shelf.tables])


_PLACES = [place for family in shipped.families() for place in family]
_NODES, _SCALES, _TARGETS = (click.Choice(sorted(set(column))) for column in zip(*_PLACES, strict=True))


@click.command()
@click.argument("node_types", nargs=-1, type=_NODES, metavar="[NODE]...")
@click.option("--nodes", "scales", multiple=True, type=_SCALES, help="Only this scale.")
@click.option("--target", "targets", multiple=True, type=_TARGETS, help="Only this target.")
@click.option("--stale", is_flag=True, help="Only tables that are missing, or whose data files have changed.")
@click.option(
    "--reprice", is_flag=True, help="Where there is a table, choose among its plans without a search."
)
@click.option("--cores", type=click.IntRange(1), help="Use at most so many.")
@click.option("--scheduler", metavar="ADDRESS", help="Work on this Dask cluster.")
def command(
    node_types: Sequence[str],
    scales: Sequence[int],
    targets: Sequence[str],
    stale: bool,
    reprice: bool,
    cores: int | None,
    scheduler: str | None,
) -> None:
    """Regenerate algorithms/tables/, or a part. The cheapest come first, and are written as they are done."""

    def is_wanted(place: Place) -> bool:
        chosen = zip(place, (node_types, scales, targets), strict=True)
        return all(not some or own in some for own, some in chosen) and not (
            stale and shipped.shelf_for(*place)
        )

    try:
        tasks = [
            _task(family[0], wanted, reprice=reprice)
            for family in shipped.families()
            if (wanted := list(filter(is_wanted, family)))
        ]
        tasks.sort(key=lambda task: task.work)
        with connected(scheduler) as executor:
            for made in Workers(executor, most_processes=cores).map("Regenerating", make, tasks):
                for place, rows, schedules, cpu_s in made:
                    _write(place, rows, schedules)
                    click.echo(f"{place.rows_path}: {cpu_s:.0f} s of CPU")
    except SynthError as error:
        raise click.ClickException(str(error)) from error


def _write(place: Place, rows: str, schedules: str) -> None:
    place.rows_path.parent.mkdir(parents=True, exist_ok=True)
    if schedules:
        write_text(place.schedules_path, schedules)
    else:
        place.schedules_path.unlink(missing_ok=True)
    write_text(place.rows_path, rows)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


if __name__ == "__main__":
    from synth.tuning import regenerate  # so that workers find its functions by name

    regenerate.command()
