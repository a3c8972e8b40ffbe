"""`synth run`."""

from __future__ import annotations

import os
import signal
from typing import Any

import click

from synth.cli import options, output
from synth.errors import InputError


class _WithCommand(click.Command):
    """Keeps what follows `--` from click, which would take its first word for a missing CLUSTER."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


@click.command("run", cls=_WithCommand)
@click.argument("cluster", default="auto", metavar="[CLUSTER | BUNDLE]")
@options.launcher_nodes
@options.fabric
@options.hosts
@options.serving_target(
    "The runtime; auto uses what is installed.  [default: auto if NCCL loads no XML, else as in plan]",
)
@click.option("--force", is_flag=True, help="Serve every call that a plan can, with no comparison or trial.")
@click.option("--trial/--no-trial", default=True, help="Without trials, predictions or the bundle decide.")
@click.option(
    "--intercept/--no-intercept",
    default=True,
    help="Without interception, only synth.torch's functions are served.",
)
@click.option(
    "--record", type=click.Path(readable=False), metavar="FILE", help="At exit, write rank 0's calls here."
)
@options.dtype
@options.effort
@click.pass_context
def command(ctx: click.Context, /, cluster: str, **settings: Any) -> None:
    """Run a job with the tuned plans in effect. Start it on every node.

    Without CLUSTER, it looks at this machine. The exit status is the command's.

    \b
    Example:
      synth run ndv5 --target auto -- torchrun --nnodes 2 --nproc-per-node 8 train.py
    """
    from synth.launch.commands import prepare

    if not (words := ctx.meta["command"]):
        raise InputError("There is no command to run. Put it after `--`: synth run ndv5 -- python train.py")
    with output.progress("Preparing plans") as progress:
        warnings = prepare(words, cluster, progress=progress, **settings)
    for warning in warnings:
        output.warn(warning)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    try:
        os.execvp(words[0], words)
    except OSError as error:
        raise InputError(f"Cannot run {words[0]!r}: {error.strerror}. Check that it is a program.") from error
