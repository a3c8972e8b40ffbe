"""`synth tune`."""

from __future__ import annotations

import shlex
from typing import Any

import click

from synth.cli import options, output
from synth.table import STOCK
from synth.units import format_size, format_time

_HEADER = ("collective", "placement", "from", "to", "algorithm", "protocol", "channels", "at", "time")


class _SpreadLogs(click.Command):
    """Lets `--measured` take all the words up to the next option, as a shell's `*.log` gives them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            if spread[-2:-1] == ["--measured"] and not word.startswith("-"):
                spread.append("--measured")
            spread.append(word)
        return super().parse_args(ctx, spread)


@click.command("tune", cls=_SpreadLogs)
@options.cluster
@click.argument("collectives", nargs=-1, metavar="[COLLECTIVE]...")
@options.output("The bundle's folder.", metavar="DIR", required=True)
@options.nodes
@options.fabric
@options.ranks
@options.hosts
@options.target
@options.dtype
@options.effort
@options.launch
@click.option(
    "--measured", multiple=True, metavar="LOG...", help="nccl-tests logs whose timings overrule predictions."
)
@click.option("--time-limit", type=float, metavar="SECONDS", help="Stop each collective's search then.")
@click.option("--scheduler", metavar="ADDRESS", help="Work on this Dask cluster.")
@options.as_json
def command(cluster: str, collectives: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Write a bundle: plans for the sizes from 1 KiB to 16 GiB at which they beat NCCL by over 10%.

    By default it covers allgather, reducescatter, allreduce and alltoall.

    \b
    Example:
      synth tune ndv4 --nodes 2 -o bundle && . bundle/env.sh
    """
    from synth.tuning.bundle import tune

    with output.progress("Tuning") as progress:
        bundle = tune(cluster, collectives, progress=progress, **settings)
    for warning in bundle.warnings:
        output.warn(warning)
    if as_json:
        output.print_json(bundle.rows)
        return
    output.print_table(map(_cells, bundle.rows), (*_HEADER, bundle.library))
    basis = "predicted, and corrected by the logs" if settings["measured"] else "predicted"
    click.echo(f"\nTimes are {basis}.")
    if all(row["algorithm"] == STOCK and row["time_us"] == row["baseline_us"] for row in bundle.rows):
        click.echo("There is nothing to gain: the stock library runs at every size.")
    click.echo(f"To use the bundle:  . {shlex.quote(str(bundle.path / 'env.sh'))}")
    if bundle.check:
        click.echo(f"To check it on GPUs:  sh {shlex.quote(str(bundle.path / 'check.sh'))}")


def _cells(row: dict[str, Any]) -> tuple[object, ...]:
    return (
        row["collective"],
        "in place" if row["in_place"] else "out of place",
        format_size(row["min_bytes"]),
        format_size(row["max_bytes"]),
        ":".join(filter(None, (row["algorithm"], row["nccl_algorithm"]))),
        row["protocol"] or "-",
        row["channels"] or "-",
        format_size(row["size_bytes"]),
        *(format_time(row[key]) if row[key] else "-" for key in ("time_us", "baseline_us")),
    )
