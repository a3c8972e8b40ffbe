"""`synth compare`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from synth.cli import job_options, options
from synth.cli.output import print_json, print_table, progress, warn
from synth.units import format_size, format_time

if TYPE_CHECKING:
    from synth.fleet.comparison import Column, Timing


@click.command("compare")
@click.argument("clusters", metavar="CLUSTER...", nargs=-1, required=True)
@options.nodes
@click.option(
    "--fabric",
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
@job_options.job
@job_options.description
@job_options.hosts
@job_options.target(
    "The runtime.  [default: for a mix, schedule, which is priced on links alone; else as in `job`]"
)
@options.ideal
@options.effort
@options.as_json
def command(clusters: tuple[str, ...], hosts: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Put clusters side by side: switches, ports, and the predicted times of a job or a mix.

    Percentages are against the first column.

    \b
    Examples:
      synth compare ndv5 --nodes 64 --fabric rail-optimized --fabric rail-only
      synth compare a.toml b.toml --mix allreduce:1GB,alltoall:16MB:40
      synth compare a.toml b.toml --job job.toml
    """
    from synth.fleet.comparison import compare

    with progress("Comparing") as report:
        columns = compare(clusters, hosts=job_options.host_lists(hosts), progress=report, **settings)
    for assumption in dict.fromkeys(note for column in columns for note in column.assumptions):
        warn(f"Assumed: {assumption}")
    if len({column.gpus for column in columns}) > 1:
        warn("The clusters have different numbers of GPUs, so their times are not those of the same job.")
    if as_json:
        print_json([column.to_dict() for column in columns])
    else:
        _print_columns(columns)


def _print_columns(columns: list[Column]) -> None:
    """For a job, each cluster has a column for synth and one for the stock library."""
    of_job = bool(columns[0].jobs)

    def beside(ours: Sequence[str], theirs: Sequence[str] = ()) -> list[str]:
        pairs = zip(ours, theirs or [""] * len(ours), strict=True)
        return [cell for pair in pairs for cell in pair[: 1 + of_job]]

    def times(label: str, timed: Sequence[Timing | Column], calls: float = 1) -> list[str]:
        stock_us = [each.baseline_us and calls * each.baseline_us for each in timed]
        ours = _against_first([calls * each.time_us for each in timed], format_time)
        return [label, *beside(ours, _against_first(stock_us, format_time))]

    rows = [
        ["Fabric", *beside([column.fabric or "none" for column in columns])],
        ["GPUs", *beside([f"{column.gpus:,}" for column in columns])],
        ["Switches", *beside(_against_first([column.switches for column in columns], "{:,}".format))],
        ["Switch ports", *beside(_against_first([column.ports for column in columns], "{:,}".format))],
        *[["", *beside(["synth"] * len(columns), [column.library for column in columns])]] * of_job,
    ]
    labels = [[_label(timing, of_job) for timing in column.collectives] for column in columns]
    if all(len(own) == len(labels[0]) for own in labels):
        for label, *timings in zip(labels[0], *(column.collectives for column in columns), strict=True):
            rows.append(times(label, timings, timings[0].calls))
    rows.append(times("One step" if of_job else "Whole mix", columns))
    print_table(rows, ["", *beside([column.name for column in columns])])
    click.echo("\nTimes are predicted." + " Overlap with compute is not counted." * of_job)


def _label(timing: Timing, of_job: bool) -> str:
    calls = f" x {timing.calls:g}" if timing.calls != 1 else ""
    groups = f", {timing.axis or 'groups of'} {timing.group_size}" if of_job else ""
    return f"{timing.collective} {format_size(timing.size_bytes)}{calls}{groups}"


def _against_first(values: Sequence[float | None], written: Callable[[float], str]) -> list[str]:
    first = values[0]
    changes = [
        "",
        *(f" ({round(100 * (v / first - 1)):+}%)" if first and v is not None else "" for v in values[1:]),
    ]
    return ["-" if v is None else written(v) + change for v, change in zip(values, changes, strict=True)]
