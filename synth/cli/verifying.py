"""`synth verify`."""

from __future__ import annotations

import click

from synth.cli import options
from synth.cli.output import print_json, progress, warn
from synth.errors import InputError


@click.command("verify")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False))
@options.plan_target("The runtime.  [default: the file's; else msccl, or rccl on AMD GPUs]")
@click.option("--cluster", metavar="CLUSTER", help="Also check that the plan fits this cluster.")
@options.nodes
@options.fabric
@options.ranks
@options.size(help="Check this size only, such as 64MB.  [default: the plan's declared range]")
@click.option("--max-channels", type=int, metavar="N", help="Also check that it needs no more channels.")
@options.as_json
def command(
    files: tuple[str, ...],
    target: str | None,
    cluster: str | None,
    nodes: int | None,
    fabric: str | None,
    ranks: str | None,
    size: str | None,
    max_channels: int | None,
    as_json: bool,
) -> None:
    """Check anyone's plan files for hangs, races and wrong results.

    Reads MSCCL XML, MSCCL++ JSON and schedules, gzipped or not. The exit status is 0 if every plan is
    sound, 1 if one is faulty, and 2 if a file is no plan.

    \b
    Examples:
      synth verify allreduce.xml
      synth verify plans/*.xml --target rccl --cluster mi300x --size 64MB
    """
    from synth.planner.verifying import verify

    if cluster is None and (nodes, fabric, ranks) != (None, None, None):
        raise InputError("--nodes, --fabric and --ranks describe a cluster. Name one with --cluster.")
    machine = None
    if cluster is not None:
        from synth.importers import loading

        machine = loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks)
    verdicts = []
    for file in files:
        with progress(f"Verifying {file}"):
            verdict = verify(file, target=target, cluster=machine, size=size, max_channels=max_channels)
        verdicts.append(
            {
                "file": file,
                "ok": verdict.ok,
                "faults": verdict.faults,
                "warnings": verdict.warnings,
                "channels": verdict.channels,
            }
        )
        if not as_json:
            click.echo("\n  ".join([f"{file}: {'ok' if verdict.ok else 'faulty'}", *verdict.faults]))
        for warning in verdict.warnings:
            warn(f"{file}: {warning}")
    if as_json:
        print_json(verdicts)
    if not all(verdict["ok"] for verdict in verdicts):
        raise click.exceptions.Exit(1)
