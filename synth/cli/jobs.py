"""`synth job`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from synth.cli import job_options, options
from synth.cli.job_options import time_cell
from synth.cli.output import print_json, print_table, progress, warn
from synth.units import counted, format_interval, format_size, format_time

if TYPE_CHECKING:
    from synth.jobs.result import CallPlan, JobPlan

_SHOWN_CALLS = 24


@click.command("job")
@options.cluster
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@job_options.description
@job_options.hosts
@click.option("--keep-order", is_flag=True, help="Offer no other hosts, and no other order of them.")
@options.nodes
@options.fabric
@job_options.target()
@options.ideal
@options.effort
@options.output("Write a bundle for `synth run` here; for several jobs, a folder of them.", metavar="DIR")
@click.option(
    "--hints", metavar="FILE", help="Write source routes for all connections, under pinned routing."
)
@options.as_json
def command(
    cluster: str, jobs: tuple[str, ...], hosts: tuple[str, ...], as_json: bool, **settings: Any
) -> None:
    """Predict a whole step's communication, and what it can gain.

    A JOB is a job file, a file of `synth run --record`, or traces: a file, or a folder with one for each
    rank, of PyTorch's profiler, its Flight Recorder or NCCL's COLL log. Several jobs share the fabric.

    \b
    Examples:
      synth job ndv5 --nodes 16 --model config.json --tp 8 --seq 8192
      synth job cluster.toml traces/ -o bundle
      synth job cluster.toml a.toml b.toml
    """
    from synth.jobs.planning import job

    with progress("Planning the job") as report:
        found = job(cluster, jobs, hosts=job_options.host_lists(hosts), progress=report, **settings)
    plans = found if isinstance(found, list) else [found]
    for warning in dict.fromkeys(warning for plan in plans for warning in plan.warnings):
        warn(warning)
    if as_json:
        print_json([plan.to_dict() for plan in found] if isinstance(found, list) else found.to_dict())
        return
    for plan in plans:
        if len(plans) > 1:
            click.echo(f"{plan.name}:" if plan is plans[0] else f"\n{plan.name}:")
        _print(plan)


def _print(plan: JobPlan) -> None:
    gain = plan.speedup
    verdict = "" if gain is None else f"{gain:.2f}x as fast" if gain > 1 else "nothing to gain"
    stock = "cannot run" if plan.baseline_us is None else format_time(plan.baseline_us)
    interval = format_interval(plan.time_low_us, plan.time_high_us)
    ranks = counted(plan.ranks, "rank") + (f" ({plan.layout})" if plan.layout else "")
    print_table(
        [
            (f"Stock {plan.library}", stock, f"of communication in one step on {ranks}, predicted"),
            ("With synth", format_time(plan.time_us), f"{verdict} (80% interval: {interval})".strip()),
            ("Lower bound", format_time(plan.bound_us), ""),
        ]
    )
    calls = plan.dearest_calls
    is_traced = any(call.measured_us for call in calls)
    header = (
        "Call",
        "Size",
        "Count",
        "Groups",
        *["Measured"] * is_traced,
        plan.library,
        "synth",
        "Gains by",
        "Held back by",
    )
    if calls:
        click.echo()
        print_table((_row(call, is_traced) for call in calls[:_SHOWN_CALLS]), header)
    if len(calls) > _SHOWN_CALLS:
        click.echo(f"... and {len(calls) - _SHOWN_CALLS} more, which --json lists")
    click.echo("\n".join(["", *plan.advice, *[f"Wrote {plan.path}, for `synth run`."] * bool(plan.path)]))


def _row(call: CallPlan, is_traced: bool) -> list[str]:
    return [
        call.collective,
        format_size(call.size_bytes),
        f"{round(call.count, 2):,}",
        f"{call.groups} x {call.group_size} {call.axis or ''}",
        *[time_cell(call.measured_us)] * is_traced,
        time_cell(call.baseline_us),
        format_time(call.time_us),
        call.gains_by or "-",
        call.bottleneck,
    ]
