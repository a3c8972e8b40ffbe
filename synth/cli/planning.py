"""`synth plan`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from synth.cli import options
from synth.cli.output import print_json, print_table, progress, warn
from synth.files import require_writable
from synth.units import format_size, format_time

if TYPE_CHECKING:
    from synth.planner.result import Plan


@click.command("plan")
@options.cluster
@options.collective
@options.size()
@options.output("Where to write the plan. Without it, the command only reports.")
@options.nodes
@options.fabric
@options.ranks
@options.target
@options.dtype
@options.placement
@click.option(
    "--root", type=int, metavar="RANK", help="Of broadcast, reduce, gather and scatter.  [default: 0]"
)
@click.option(
    "--algorithm", metavar="NAME", help="Skip the solver: ring, tree, doubling, allpairs or FILE.py."
)
@click.option("--protocol", metavar="NAME", help="LL, LL128 or Simple.  [default: the quickest]")
@click.option("--sketch", metavar="FILE", help="Constraints on the search, in TOML or TACCL's JSON.")
@click.option(
    "--min-size", metavar="SIZE", help="The smallest size that the plan serves.  [default: its size]"
)
@click.option("--max-size", metavar="SIZE", help="The largest.  [default: just under twice its size]")
@click.option("--max-scratch", metavar="SIZE", help="The most scratch memory that a GPU may need.")
@options.ideal
@options.effort
@click.option(
    "--time-limit", type=float, metavar="SECONDS", help="Then take the best plan so far, as Ctrl-C does."
)
@click.option("--explain", is_flag=True, help="Show the candidates, their times and why the winner won.")
@options.as_json
def command(
    cluster: str,
    collective: str,
    output: str | None,
    nodes: int | None,
    fabric: str | None,
    ranks: str | None,
    explain: bool,
    as_json: bool,
    **request: Any,
) -> None:
    """Make the best verified plan for COLLECTIVE on CLUSTER at one message size.

    \b
    Example:
      synth plan ndv4 alltoall --nodes 4 --fabric rail-only --size 1MB -o a2a.xml
    """
    if output is not None:
        require_writable(output)
    with progress("Planning") as report:
        import synth

        machine = synth.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks)
        plan = synth.plan(machine, collective, progress=report, **request)
        if output is not None:
            report("Writing", None)
            plan.write(output)
    for warning in plan.warnings:
        warn(warning)
    if as_json:
        print_json(plan.to_dict(explain=explain) | {"path": output})
        return
    _print_plan(plan, machine.name, "RCCL" if machine.gpu.vendor == "amd" else "NCCL", output)
    if explain:
        _print_candidates(plan)


def _print_plan(plan: Plan, cluster: str, library: str, output: str | None) -> None:
    placement = "in place" if plan.in_place else "out of place"
    click.echo(
        f"{plan.collective} of {format_size(plan.size_bytes)} on {cluster}, {plan.ranks} GPUs, {placement}\n"
    )
    shape = [plan.algorithm, f"{plan.steps} hop{'s' * (plan.steps != 1)}", plan.protocol]
    shape += [f"{plan.thread_blocks} thread blocks"] if plan.thread_blocks else []
    gap = "" if plan.gap is None else f" (the plan is {plan.gap:.0%} above it)"
    rows = [("Algorithm", ", ".join(filter(None, shape)))]
    rows += [("" if place else "Stages", str(stage)) for place, stage in enumerate(plan.stages[:12])]
    rows += [("", f"and {len(plan.stages) - 12} more")] if len(plan.stages) > 12 else []
    rows += [
        ("Predicted time", f"{format_time(plan.time_us)}, held back by {plan.bottleneck}"),
        ("Lower bound", format_time(plan.bound_us) + gap),
        (f"{library}, predicted", _against_baseline(plan, library)),
        (
            "Serves",
            f"{plan.min_bytes} to {plan.max_bytes} bytes, in multiples of {plan.multiple_of_elements} elements",
        ),
    ]
    rows += [("Scratch", f"{format_size(plan.scratch_bytes)} on each GPU")] if plan.scratch_bytes else []
    rows += [("Assumed", ", ".join(plan.assumed))] if plan.assumed else []
    rows += [("Search", "stopped early: this is the best plan so far")] if plan.stopped else []
    rows += [("Verified", f"for {plan.target}" + (f", and written to {output}" if output else ""))]
    print_table(rows)


def _against_baseline(plan: Plan, library: str) -> str:
    if plan.baseline_us is None:
        return "it cannot run on this cluster"
    if plan.baseline_us <= plan.time_us:
        return f"{format_time(plan.baseline_us)}: no slower than the plan, so use {library} at this size"
    return f"{format_time(plan.baseline_us)} (the plan is {plan.baseline_us / plan.time_us:.2f}x as fast)"


def _print_candidates(plan: Plan) -> None:
    click.echo()
    rows = [
        (
            each.algorithm,
            each.chunks,
            each.steps,
            format_time(each.links_us),
            "-" if each.time_us is None else format_time(each.time_us),
            each.outcome + (f" [{each.lowering}]" if each.lowering else ""),
        )
        for each in plan.candidates
    ]
    print_table(rows, ("Candidate", "Chunks", "Hops", "Links alone", "Predicted", "Outcome"))
