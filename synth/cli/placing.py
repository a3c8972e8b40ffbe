"""`synth place`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from synth.cli import options
from synth.cli.output import print_json, print_table, progress, warn
from synth.units import format_size, format_time, parse_size

if TYPE_CHECKING:
    from synth.fleet.placement import Placement


@click.command("place")
@options.cluster
@click.option("--tp", default=1, show_default=True, metavar="T", help="Tensor-parallel size.")
@click.option("--pp", default=1, show_default=True, metavar="P", help="Pipeline-parallel size.")
@click.option("--ep", default=1, show_default=True, metavar="E", help="Expert-parallel size.")
@click.option("--dp", type=int, metavar="D", help="Data-parallel size.  [default: what is left]")
@click.option(
    "--hosts", metavar="LIST", help="The job's hosts, such as gpu[01-16], or a file.  [default: all]"
)
@options.nodes
@options.fabric
@options.size(default="64MB", show_default=True, help="The message that times are predicted for.")
@options.output("Write a host file for srun and mpirun here.")
@options.as_json
def command(
    cluster: str,
    tp: int,
    pp: int,
    ep: int,
    dp: int | None,
    hosts: str | None,
    nodes: int | None,
    fabric: str | None,
    size: str,
    output: str | None,
    as_json: bool,
) -> None:
    """Choose which host takes which ranks.

    Keeps tensor groups inside a scale-up domain, then expert groups under few leaves, then pipeline
    neighbours close. Ranks count through tensor, then expert and data, then pipeline indices.

    \b
    Example:
      synth place cluster.toml --tp 8 --pp 4 --ep 8 --hosts "$SLURM_JOB_NODELIST" -o hosts
      SLURM_HOSTFILE=hosts srun --distribution=arbitrary ...
    """
    from synth import files
    from synth.fleet.placement import place, read_hosts
    from synth.importers import loading

    size_bytes, names = parse_size(size), None if hosts is None else read_hosts(hosts)
    with progress("Placing"):
        built = loading.cluster(cluster, nodes=nodes, fabric=fabric)
        found = place(built, names, tensor=tp, pipeline=pp, expert=ep, data=dp, size_bytes=size_bytes)
    for assumption in built.assumptions:
        warn(f"Assumed: {assumption}")
    if output:
        files.write_text(output, found.host_file())
    if (tensor := found.placed.get("tensor")) and tensor.spans.get("domain", tensor.spans["node"]) > 1:
        warn("Some tensor groups do not fit in one scale-up domain. A smaller --tp would be much faster.")
    if as_json:
        print_json(_document(found) | {"size_bytes": size_bytes, "path": output})
    else:
        _print(found, size_bytes, output)


def _document(found: Placement) -> dict[str, object]:
    from synth.fleet.placement import step_us

    groups = [
        {"group": kind, "size": getattr(found.parallelism, kind), **asdict(outcome)}
        | {f"given_{key}": value for key, value in asdict(found.given[kind]).items()}
        for kind, outcome in found.placed.items()
    ]
    times = {"time_us": step_us(found.placed), "given_time_us": step_us(found.given)}
    return {"hosts": found.hosts, "groups": groups, **times}


def _print(found: Placement, size_bytes: int, output: str | None) -> None:
    from synth.topology.hostlists import compress_hosts

    rows = []
    for kind, placed in found.placed.items():
        given = found.given[kind]
        spans = [f"{level} {given.spans[level]} -> {most}" for level, most in placed.spans.items()]
        times = (
            format_time(given.time_us),
            format_time(placed.time_us),
            f"{given.time_us / placed.time_us:.2f}x",
        )
        rows.append((kind, getattr(found.parallelism, kind), *times, ", ".join(spans[1:]) or "-"))
    click.echo(f"Predicted for one message of {format_size(size_bytes)}:")
    print_table(rows, ("group", "size", "given order", "placed", "gain", "widest span"))
    click.echo(f"Hosts in rank order: {','.join(compress_hosts(found.hosts))}")
    if output:
        click.echo(f"Wrote {output}.")
