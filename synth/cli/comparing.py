"""`synth compare`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from synth.cli import options
from synth.cli.output import print_json, print_table, progress, warn
from synth.units import format_size, format_time

if TYPE_CHECKING:
    from synth.fleet.comparison import Column


@click.command("compare")
@click.argument("clusters", metavar="CLUSTER...", nargs=-1, required=True)
@options.nodes
@click.option(
    "--fabric",
    "fabrics",
    metavar="KIND",
    multiple=True,
    help="Give each cluster this fabric. May be repeated.",
)
@options.ranks
@click.option(
    "--mix",
    metavar="LIST",
    multiple=True,
    help="COLLECTIVE[:SIZE[:CALLS]],...  [default: allgather, reducescatter, allreduce, alltoall]",
)
@options.size(
    multiple=True, help="For entries of the mix without a size. May be repeated.  [default: 16MB and 1GB]"
)
@options.plan_target("The runtime.  [default: schedule, which is priced on links alone]", default="schedule")
@options.ideal
@options.effort
@options.as_json
def command(clusters: tuple[str, ...], size: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Put clusters side by side: switches, ports, and the predicted times of the best plans.

    Percentages are against the first column.

    \b
    Examples:
      synth compare ndv5 --nodes 64 --fabric rail-optimized --fabric rail-only
      synth compare a.toml b.toml --mix allreduce:1GB,alltoall:16MB:40
    """
    from synth.fleet.comparison import compare

    with progress("Comparing") as report:
        columns = compare(clusters, sizes=size, progress=report, **settings)
    for assumption in dict.fromkeys(note for column in columns for note in column.assumptions):
        warn(f"Assumed: {assumption}")
    if len({column.gpus for column in columns}) > 1:
        warn("The clusters have different numbers of GPUs, so their times are not those of the same job.")
    if as_json:
        print_json([asdict(column) for column in columns])
    else:
        _print_columns(columns)


def _print_columns(columns: list[Column]) -> None:
    rows = [
        ["Fabric", *(column.fabric or "none" for column in columns)],
        ["GPUs", *(f"{column.gpus:,}" for column in columns)],
        ["Switches", *_against_first([column.switches for column in columns])],
        ["Switch ports", *_against_first([column.ports for column in columns])],
    ]
    for timings in zip(*(column.collectives for column in columns), strict=True):
        first = timings[0]
        calls = f" x {first.calls}" if first.calls > 1 else ""
        label = f"{first.collective} {format_size(first.size_bytes)}{calls}"
        rows.append([label, *_against_first([t.calls * t.time_us for t in timings], is_time=True)])
    rows.append(["Whole mix", *_against_first([column.time_us for column in columns], is_time=True)])
    print_table(rows, ["", *(column.name for column in columns)])
    click.echo("\nTimes are predicted.")


def _against_first(values: list[float], *, is_time: bool = False) -> list[str]:
    cells = [format_time(value) if is_time else f"{value:,}" for value in values]
    changes = (f" ({round(100 * (value / values[0] - 1)):+}%)" if values[0] else "" for value in values[1:])
    return [cells[0], *(cell + change for cell, change in zip(cells[1:], changes, strict=True))]
