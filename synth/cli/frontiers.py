"""`synth frontier`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from synth.cli import options, output

_Command = TypeVar("_Command", bound=Callable[..., Any])
_KEYS = ("chunks", "steps", "rounds", "status", "reason")


def _count(name: str, metavar: str, help: str, most: int = 1024) -> Callable[[_Command], _Command]:
    return click.option(name, type=click.IntRange(1, most), metavar=metavar, help=help)


@click.command("frontier")
@options.cluster
@options.collective
@options.nodes
@options.fabric
@options.ranks
@_count("--chunks", "C", "Chunks per rank; per pair for alltoall; in all for broadcast and reduce.")
@_count("--steps", "S", "Synchronous steps.")
@_count("--rounds", "R", "Rounds in all steps together.", 1 << 20)
@_count("--max-chunks", "C", "The most chunks to try.  [default: what the bound needs, but 6 to 12]")
@click.option("--root", type=int, default=0, show_default=True, metavar="RANK", help="The root, if any.")
@options.effort
@options.output("Write the verified plan of the best feasible point.")
@options.size(help="The message size of that plan.  [default: 1 MiB for each chunk]")
@options.plan_target()
@options.as_json
def command(
    cluster: str,
    collective: str,
    nodes: int | None,
    fabric: str | None,
    ranks: str | None,
    size: str | None,
    target: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Prove the best trade-offs of latency (steps) and bandwidth (rounds per chunk).

    Of --chunks, --steps and --rounds, those given are fixed and the others are searched. The exit
    status is 1 if no point is feasible.

    The effort is a budget of 3, 12 or 240 seconds of the solver's deterministic time, which are two to three
    times as many on a clock. One verdict may use all of it. In a frontier, a point gets a fifth of what is
    left, and only a glance once another with as many steps has stayed unknown.

    The graph has the NVLink and xGMI links, at data-sheet rates. If those leave GPUs apart, PCIe and then the
    network join in. Pairs that share a switch port or a NIC share its capacity.

    \b
    Examples:
      synth frontier dgx1 allgather
      synth frontier dgx1 allgather --chunks 6 --steps 3 --rounds 7 -o allgather.xml
    """
    from synth import files, units
    from synth.importers import loading
    from synth.planner.frontiers import frontier, plan_from

    if path := settings.pop("output"):
        files.require_writable(path)
    if size:
        units.parse_size(size)
    machine = loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks)
    with output.progress("Proving") as progress:
        points = frontier(machine, collective, progress=lambda what: progress(what, None), **settings)
    feasible = any(point.schedule for point in points)
    plan = plan_from(machine, points, size, target) if path and feasible else None
    if plan:
        plan.write(path)
    if as_json:
        output.print_json([{key: getattr(point, key) for key in _KEYS} for point in points])
    else:
        rows = [
            (p.chunks, p.steps, p.rounds, f"{p.rounds / p.chunks:.3f}", p.status, p.reason) for p in points
        ]
        output.print_table(rows, ("chunks", "steps", "rounds", "rounds/chunk", "status", "reason"))
    if any(point.status == "unknown" for point in points):
        output.warn("The budget ran out before all was proven. Raise --effort, or ask for fewer points.")
    if plan:
        for warning in plan.warnings:
            output.warn(warning)
        click.echo(f"Wrote {plan.algorithm} for {units.format_size(plan.size_bytes)} to {path}.", err=as_json)
    if not feasible:
        raise click.exceptions.Exit(1)
