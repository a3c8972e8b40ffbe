"""`synth plan`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from synth.cli import options
from synth.cli.output import print_json, print_table, progress, warn
from synth.files import require_writable
from synth.intervals import LEAST_SPEEDUP
from synth.targets.registry import LINKS_ONLY
from synth.units import counted, format_interval, format_size, format_time

if TYPE_CHECKING:
    from synth.planner.result import Plan

_STAGES_SHOWN = 12


@click.command("plan")
@options.cluster
@options.collective
@options.size()
@options.output("Where to write the plan. Without it, the command only reports.")
@options.nodes
@options.fabric
@options.ranks
@options.hosts
@options.plan_target()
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
    "--previous", metavar="FILE", help="After a further fault: repair this schedule, with no new search."
)
@click.option(
    "--min-size", metavar="SIZE", help="The smallest size that the plan serves.  [default: its size]"
)
@click.option("--max-size", metavar="SIZE", help="The largest.  [default: just under twice its size]")
@click.option("--max-scratch", metavar="SIZE", help="The most scratch memory that a GPU may need.")
@options.launch
@click.option(
    "--registered", is_flag=True, help="For one-sided targets: peers may read and write the caller's buffers."
)
@click.option("--hints", metavar="FILE", help="Under pinned routing: where to write each connection's route.")
@click.option(
    "--matrix", metavar="FILE", help="For alltoallv: bytes from rank to rank, as CSV, TSV, JSON or .npy."
)
@click.option(
    "--token-bytes", metavar="SIZE", help="The matrix counts tokens of this size, from rank to expert."
)
@click.option(
    "--expert-placement", metavar="FILE", help="The rank of each expert.  [default: in equal blocks]"
)
@click.option("--layer", type=int, metavar="N", help="Of a matrix or a placement that has several.")
@click.option("--combine", is_flag=True, help="Plan the way back of the matrix.")
@options.ideal
@click.option(
    "--objective",
    metavar="NAME",
    help="time, or links: the lightest busiest link first.  [default: time; links under --ideal]",
)
@click.option(
    "--templates/--no-templates", default=True, help="Without them, the LP and CP-SAT find every route."
)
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
    hints: str | None,
    explain: bool,
    as_json: bool,
    **request: Any,
) -> None:
    """Make the best verified plan for COLLECTIVE on CLUSTER at one message size.

    \b
    Example:
      synth plan ndv4 alltoall --nodes 4 --fabric rail-only --size 1MB -o a2a.xml
    """
    for path in (output, hints):
        if path is not None:
            require_writable(path)
    with progress("Planning") as report:
        import synth
        from synth.solve.choice.pinning import require_pinned

        machine = synth.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks, hosts=request.pop("hosts"))
        if hints is not None:
            require_pinned(machine)
        plan = synth.plan(machine, collective, progress=report, **request)
        if hints is not None:
            plan.write_hints(hints)
        if output is not None:
            report("Writing", None)
            plan.write(output)
        report("Pricing alternatives", None)
        advice = plan.advice
    for warning in plan.warnings:
        warn(warning)
    if as_json:
        print_json(plan.to_dict(explain=explain) | {"path": output})
        return
    placement = "in place" if plan.in_place else "out of place"
    size = format_size(plan.size_bytes)
    click.echo(f"{plan.collective} of {size} on {machine.name}, {counted(plan.ranks, 'GPU')}, {placement}\n")
    written = f", and written to {output}" if output else ""
    verified = "Verified", f"for {plan.target}{written}"
    print_table([*_shape(plan), *_times(plan, machine.gpu.library), *_conditions(plan), verified])
    for sentence in advice:
        click.echo(f"\nAdvice: {sentence}")
    if explain:
        _print_candidates(plan)


def _shape(plan: Plan) -> Iterator[tuple[str, str]]:
    blocks = plan.thread_blocks and counted(plan.thread_blocks, "thread block")
    hops, steps = counted(plan.steps, "hop"), max((stage.last_step + 1 for stage in plan.stages), default=0)
    if steps != plan.steps:
        hops = f"{counted(steps, 'step')} (at most {hops} for a chunk)"
    yield "Algorithm", ", ".join(part for part in (plan.algorithm, hops, plan.protocol, blocks) if part)
    yield "Origin", plan.origin
    for place, stage in enumerate(plan.stages[:_STAGES_SHOWN]):
        yield "" if place else "Stages", str(stage)
    if len(plan.stages) > _STAGES_SHOWN:
        yield "", f"and {len(plan.stages) - _STAGES_SHOWN} more"
    if port := plan.details.get("hottest_port"):
        yield "Hottest port", port["name"]
        for when in ("before", "after"):
            senders = port[f"senders_{when}"]
            load = format_size(port[f"load_{when}_bytes"])
            yield "", f"{when}: {load} from {counted(senders, 'sender')} at once"


def _times(plan: Plan, library: str) -> Iterator[tuple[str, str]]:
    if not plan.time_us:
        yield "Predicted time", "none, as there is nothing to send"
        return
    yield "Predicted time", f"{format_time(plan.time_us)}, held back by {plan.bottleneck}"
    yield "80% interval", format_interval(plan.time_low_us, plan.time_high_us)
    if plan.bound_us:
        yield "Lower bound", f"{format_time(plan.bound_us)} (the plan {_gap(plan.time_us / plan.bound_us)})"
    if plan.point_to_point_bound_us > 1.01 * plan.bound_us:
        without = "for the bytes alone, without sums and broadcasts in the switch"
        yield "", f"{format_time(plan.point_to_point_bound_us)} {without}"
    if "direct_us" in plan.details:
        direct_us, setup_us = plan.details["direct_us"], plan.details["setup_us"]
        yield "Direct, predicted", format_time(direct_us)
        if setup_us:
            speed_up = direct_us / (plan.time_us + setup_us)
            verdict = f"the plan is {speed_up:.2f}x as fast" if speed_up > 1 else "the direct exchange wins"
            yield "Set-up of each call", f"{format_time(setup_us)} on the host; with that, {verdict}"
    else:
        yield f"{library}, predicted", _against_baseline(plan, library)


def _gap(ratio: float) -> str:
    return f"is {max(ratio - 1, 0):.0%} above it" if ratio < 1.995 else f"takes {ratio:,.1f}x as long"


def _conditions(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.thread_blocks:
        sizes = f"{plan.min_bytes} to {plan.max_bytes} bytes"
        multiple = plan.multiple_of_elements
        yield "Serves", sizes if multiple == 1 else f"{sizes}, in multiples of {multiple} elements"
    if plan.scratch_bytes:
        yield "Scratch", f"{format_size(plan.scratch_bytes)} on each GPU"
    if plan.assumed:
        yield "Assumed constants", ", ".join(plan.assumed)
    if plan.stopped:
        yield "Search", "stopped early: this is the best plan so far"


def _against_baseline(plan: Plan, library: str) -> str:
    if plan.baseline_us is None:
        return "it cannot run on this cluster"
    if plan.baseline_us < LEAST_SPEEDUP * plan.time_us:
        return f"{format_time(plan.baseline_us)}: no slower than the plan, so use {library} at this size"
    gain = f"the plan is {plan.baseline_us / plan.time_us:.2f}x as fast"
    return f"{format_time(plan.baseline_us)} ({gain}{', on links alone' * (plan.target == LINKS_ONLY)})"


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
