"""`synth calibrate`."""

from __future__ import annotations

import click

from synth.cli import options
from synth.cli.output import print_json, print_table, progress, warn
from synth.files import require_writable
from synth.units import counted


@click.command("calibrate")
@options.cluster
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=click.Path(readable=False))
@options.output("Write the cluster file with the fitted constants.  [default: only report]")
@options.nodes
@options.fabric
@options.ranks
@click.option("--collective", metavar="NAME", help="What was measured, where a log does not show it.")
@click.option("--algorithm", metavar="NAME", help="The NCCL_ALGO that was forced, such as ring.")
@click.option("--protocol", metavar="NAME", help="The NCCL_PROTO that was forced, such as simple.")
@click.option("--plan", metavar="FILE", type=click.Path(readable=False), help="The XML plan that was loaded.")
@options.as_json
def command(
    cluster: str,
    logs: tuple[str, ...],
    output: str | None,
    nodes: int | None,
    fabric: str | None,
    ranks: str | None,
    as_json: bool,
    **stated: str | None,
) -> None:
    """Fit the cost model to the output of nccl-tests or rccl-tests, and write a cluster file.

    Sweep from a few bytes to a gigabyte. Constants that the logs do not determine keep their values.

    A log may be text, CSV or JSON. Its lines `graph: N`, NCCL_ALGO, NCCL_PROTO and NCCL_MAX_NCHANNELS are
    heeded. With --plan, rows that the plan would not serve count as the library's.

    Logs of another number of ranks are refused. Another number of hosts, or an error still over 25%, draws a
    warning. So does another GPU or a constant that moves over 4-fold, and every plan for that file repeats
    it.

    \b
    Example:
      synth calibrate ndv5 allreduce.log alltoall.log --nodes 2 -o ours.toml
    """
    from synth.importers import loading
    from synth.planner.calibration import calibrate

    if output is not None:
        require_writable(output)
    with progress("Fitting"):
        result = calibrate(loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks), logs, **stated)
    if output is not None:
        result.write(output)
    for warning in result.warnings:
        warn(warning)
    if as_json:
        keys = ("points", "dropped", "collectives", "error_before", "error_after", "undetermined", "warnings")
        fitted = {name: after for name, (_, after) in result.fitted.items()}
        print_json({**{key: getattr(result, key) for key in keys}, "fitted": fitted, "path": output})
        return
    click.echo(
        f"{counted(result.points, 'point')} of {', '.join(result.collectives)}. "
        f"Median error: {result.error_before:.1%} before, {result.error_after:.1%} after."
    )
    if result.fitted:
        rows = ((name, f"{before:.3g}", f"{after:.3g}") for name, (before, after) in result.fitted.items())
        print_table(rows, ["constant", "before", "fitted"])
    if result.undetermined:
        click.echo(f"The logs could not determine: {', '.join(result.undetermined)}.")
    if output is not None:
        click.echo(f"Wrote {output}.")
