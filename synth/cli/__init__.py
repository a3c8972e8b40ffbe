"""The command line: each command parses, makes one library call and prints."""

from __future__ import annotations

import importlib
from typing import Any

import click

from synth.errors import SynthError
from synth.version import __version__

# A command's module is imported only when it runs, and imports the library only inside the command.
_COMMANDS = {
    "plan": ("planning", "Make the best verified plan for one collective and size."),
    "verify": ("verifying", "Check plan files for hangs, races and wrong results."),
    "cost": ("costing", "Predict the time of a plan file or of the stock library."),
    "calibrate": ("calibrating", "Fit the cost model to nccl-tests output."),
    "frontier": ("frontiers", "Prove the best trade-offs of latency and bandwidth."),
    "tune": ("tuning", "Write a bundle of plans that covers every message size."),
    "lookup": ("lookups", "Show the tuned configuration for one size."),
    "bench": ("benching", "Check and time plans beside torch's own collectives."),
    "run": ("running", "Run a job with the tuned plans in effect."),
    "job": ("jobs", "Predict a whole step's communication, and what it can gain."),
    "topology": ("topologies", "List, show, import and export clusters."),
    "probe": ("probing", "Plan link tests, and find faults from their results."),
    "place": ("placing", "Choose which host takes which ranks."),
    "compare": ("comparing", "Put fabrics side by side."),
    "report": ("reporting", "Draw a cluster and its plans on one HTML page."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"synth.cli.{_COMMANDS[cmd_name][0]}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SynthError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_status)
        except MemoryError:
            click.echo(
                "Error: Out of memory. Give synth 4 GB, or ask for a smaller cluster or file.", err=True
            )
            ctx.exit(SynthError.exit_status)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="synth")
def cli() -> None:
    """Synthesize verified collective communication plans for GPU clusters.

    \b
    Example:
      synth plan ndv4 alltoall --nodes 4 --fabric rail-only --size 1MB -o a2a.xml
    """


def main() -> None:
    cli(prog_name="synth")
