"""`synth lookup`."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import click

from synth.cli import options, output
from synth.units import format_interval, format_size, format_time


@click.command("lookup")
@options.cluster
@options.collective
@options.size(required=True)
@options.nodes
@options.fabric
@options.ranks
@options.hosts
@options.target
@options.dtype
@options.placement
@options.effort
@options.launch
@click.option("--time-limit", type=float, metavar="SECONDS", help="If it has to solve, stop searching then.")
@options.output("Write the plan here, if one runs at this size.")
@options.bound
@options.as_json
def command(cluster: str, collective: str, as_json: bool, **settings: Any) -> None:
    """Show what runs at one size: a tuned plan, or NCCL where that is as good.

    The answer comes from a shipped table, else from the cache, else from the solver.

    \b
    Example:
      synth lookup ndv5 allreduce --nodes 2 --size 4MB
    """
    from synth.files import require_writable
    from synth.tuning.lookups import lookup

    if (path := settings.pop("output")) is not None:
        require_writable(path)
    with output.progress("Looking up"):
        config = lookup(cluster, collective, **settings)
        if path is not None and config.algorithm == "nccl":
            output.warn(
                f"{path} is not written, as no plan runs at this size. `synth plan` always makes one."
            )
            path = None
        elif path is not None:
            config.write(path)
    for warning in config.warnings:
        output.warn(warning)
    if as_json:
        output.print_json(
            {f.name: getattr(config, f.name) for f in fields(config) if f.repr} | {"path": path}
        )
        return
    lines = {
        "size": format_size(config.size_bytes),
        "algorithm": config.algorithm,
        "reason": config.reason,
        "protocol": config.protocol,
        "channels": config.channels,
        "predicted": config.time_us and format_time(config.time_us),
        "80% interval": config.time_low_us and format_interval(config.time_low_us, config.time_high_us or 0),
        "lower bound": config.bound_us and format_time(config.bound_us),
        f"{config.library}, predicted": config.baseline_us and format_time(config.baseline_us),
        "variables": " ".join(f"{name}={value}" for name, value in config.env.items()),
        "source": config.source,
        "written to": path,
    }
    output.print_table((name, value) for name, value in lines.items() if value)
