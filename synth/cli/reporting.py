"""`synth report`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from synth.cli import job_options, options
from synth.cli.output import print_json, progress, warn


@click.command("report")
@options.cluster
@click.argument("files", nargs=-1, metavar="[FILE]...", type=click.Path(readable=False))
@options.output("The page to write.", required=True, metavar="FILE.html")
@options.nodes
@options.fabric
@options.ranks
@options.ideal
@click.option(
    "--collective",
    metavar="NAME",
    help="What to plan if no FILE is a plan, and what the logs measure.  [default: the logs', or allreduce]",
)
@options.size(
    help="The message size at which plans are drawn.  [default: 16MB, or the nearest in a plan's range]"
)
@job_options.job
@job_options.description
@job_options.hosts
@job_options.target("The runtime.  [default: msccl, or rccl on AMD GPUs; for a job, as in `job`]")
@options.effort
@options.as_json
def command(
    cluster: str,
    files: tuple[str, ...],
    output: str,
    nodes: int | None,
    fabric: str | None,
    ranks: str | None,
    ideal: bool,
    collective: str | None,
    size: str | None,
    target: str | None,
    effort: str,
    job: tuple[str, ...],
    hosts: tuple[str, ...],
    as_json: bool,
    **description: Any,
) -> None:
    """Say what there is to gain, and draw why, on one self-contained HTML page.

    Each FILE is a plan of any target, or the output of nccl-tests. Without a plan or a job, the page shows
    the tuned tables and a plan that is made for it.

    \b
    Examples:
      synth report ndv4 --nodes 2 -o report.html
      synth report ndv4 --nodes 4 a2a.xml alltoall_perf.log -o report.html
      synth report cluster.toml --job job.toml -o report.html
    """
    with progress(f"Reading {cluster}") as tell:
        from synth.importers import loading
        from synth.jobs.loading import sources_of
        from synth.report.page import write_report

        has_job, lists = job or any(description.values()), job_options.host_lists(hosts)
        jobs = sources_of(job, lists, **description) if has_job else []
        own_hosts = None if has_job else lists
        machine = loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks, hosts=own_hosts)
        report = write_report(
            machine.ideal() if ideal else machine,
            files,
            output,
            jobs=jobs,
            collective=collective,
            size=size,
            target=target,
            effort=effort,
            progress=tell,
        )
    for warning in report.warnings:
        warn(warning)
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        click.echo(f"{report.verdict}\nWrote {click.format_filename(report.path)}")
