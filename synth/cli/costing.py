"""`synth cost`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from synth.cli import options
from synth.cli.output import print_json, print_table, progress, warn
from synth.units import format_interval, format_size, format_time


@click.command("cost")
@options.cluster
@click.argument("what")
@options.size(required=True, multiple=True, help="Message size, such as 64K or 16MB. May be repeated.")
@options.nodes
@options.fabric
@options.ranks
@options.ideal
@options.plan_target("The runtime of a plan file.  [default: the file's; else msccl, or rccl on AMD GPUs]")
@options.launch
@click.option(
    "--queue-pairs", type=int, default=1, show_default=True, metavar="N", help="Per connection. Uncalibrated."
)
@click.option("--simulate", is_flag=True, help="Also run an MSCCL plan in the simulator.")
@click.option(
    "--trace", metavar="FILE", type=click.Path(readable=False), help="Write the simulated run for Perfetto."
)
@options.bound
@options.as_json
def command(
    cluster: str,
    what: str,
    size: tuple[str, ...],
    nodes: int | None,
    fabric: str | None,
    ranks: str | None,
    ideal: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Predict the time of a plan file or of the stock library.

    WHAT is a plan file, or nccl:COLLECTIVE[:ALGORITHM[:PROTOCOL]]. What it leaves open, NCCL chooses.

    \b
    Examples:
      synth cost ndv5 nccl:allreduce --nodes 2 --size 1MB --size 1GB
      synth cost ndv4 a2a.xml --nodes 4 --size 1MB --simulate --trace a2a.json
    """
    from synth.importers import loading
    from synth.planner.costing import cost

    with progress(f"Pricing {what}"):
        machine = loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks)
        predictions = cost(machine.ideal() if ideal else machine, what, size, **settings)
    for warning in dict.fromkeys(warning for each in predictions for warning in each.warnings):
        warn(warning)
    if as_json:
        print_json([dataclasses.asdict(prediction) for prediction in predictions])
        return
    simulated = ["simulated"] if predictions[0].simulated_us is not None else []
    bound = ["lower bound"] * settings["bound"]
    rows = (
        (
            format_size(each.size_bytes),
            *(format_time(time_us) for time_us in (each.time_us, each.simulated_us) if time_us is not None),
            format_interval(each.time_low_us, each.time_high_us),
            *([] if each.bound_us is None else [format_time(each.bound_us)]),
            _rate(each.size_bytes / each.time_us / 1e3) if each.time_us else "",
            each.bottleneck,
        )
        for each in predictions
    )
    print_table(rows, ["size", "predicted", *simulated, "80% interval", *bound, "size/time", "bottleneck"])
    if assumed := predictions[0].assumed:
        click.echo(f"This rests on assumed constants: {', '.join(assumed)}. See `synth calibrate`.")


def _rate(rate_gbs: float) -> str:
    return f"{rate_gbs:.1f} GB/s" if rate_gbs >= 0.9995 else f"{rate_gbs * 1e3:.3g} MB/s"
