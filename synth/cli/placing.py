"""`synth place`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from synth.cli import job_options, options
from synth.cli.output import print_json, print_table, progress, warn
from synth.units import format_size, format_time

if TYPE_CHECKING:
    from synth.fleet.placement import Placement


@click.command("place")
@options.cluster
@job_options.job
@job_options.description
@job_options.hosts
@options.nodes
@options.fabric
@options.size(
    default="64MB", show_default=True, help="Without a job: the message that times are predicted for."
)
@job_options.target()
@options.effort
@options.output("Write a host file for srun and mpirun here.")
@options.as_json
def command(cluster: str, hosts: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Choose which host takes which ranks.

    With --job or --model, by the job's own calls. Otherwise it keeps tensor groups inside a scale-up domain,
    then expert groups under few leaves, then pipeline neighbours close. Ranks count through tensor, context,
    expert and data, and pipeline indices.

    \b
    Examples:
      synth place cluster.toml --tp 8 --pp 4 --ep 8 --hosts "$SLURM_JOB_NODELIST" -o hosts
      synth place cluster.toml --job job.toml -o hosts
      SLURM_HOSTFILE=hosts srun --distribution=arbitrary ...
    """
    from synth.fleet.placement import place

    with progress("Placing") as report:
        found = place(cluster, job_options.host_lists(hosts), progress=report, **settings)
    placements = found if isinstance(found, list) else [found]
    for warning in dict.fromkeys(warning for each in placements for warning in each.warnings):
        warn(warning)
    if as_json:
        print_json([each.to_dict() for each in found] if isinstance(found, list) else found.to_dict())
    else:
        for placement in placements:
            _print(placement)


def _print(found: Placement) -> None:
    from synth.topology.hostlists import compress_hosts

    def cells(each: Any) -> list[str]:
        stock = [job_options.time_cell(each.given_baseline_us), job_options.time_cell(each.baseline_us)]
        gain = f"{each.given_time_us / each.time_us:.2f}x" if each.time_us else "-"
        return [*stock * bool(found.name), format_time(each.given_time_us), format_time(each.time_us), gain]

    rows = []
    for group in found.groups:
        spans = [f"{level} {group.given_spans[level]} -> {most}" for level, most in group.spans.items()]
        rows.append([group.group, group.size, *cells(group), ", ".join(spans[1:]) or "-"])
    if found.size_bytes is None:
        click.echo(f"Predicted for one step of {found.name}:")
        header = [
            f"{who}, {order}" for who in (found.library, "synth") for order in ("given order", "placed")
        ]
        rows.append(["step", "", *cells(found), ""])
    else:
        click.echo(f"Predicted for one message of {format_size(found.size_bytes)}:")
        header = ["given order", "placed"]
    print_table(rows, ("group", "size", *header, "gain", "widest span"))
    click.echo(f"Hosts in rank order: {','.join(compress_hosts(found.hosts))}")
    if found.path:
        click.echo(f"Wrote {found.path}.")
