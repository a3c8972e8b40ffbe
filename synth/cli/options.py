"""Options that several commands share, so that they are spelled and explained alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from synth.kinds import Kind
from synth.targets.registry import REGISTRY

_Command = TypeVar("_Command", bound=Callable[..., Any])
_THE_RUNTIME = "The runtime.  [default: msccl; rccl on AMD GPUs]"


def _clusters(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Catalogue names that start so, or else files."""
    from synth.topology.catalogue import names

    matches = [CompletionItem(name) for name in names() if name.startswith(typed.lower())]
    return matches or [CompletionItem(typed, type="file")]


def _collectives(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    return [kind.value for kind in Kind if kind.startswith(typed.lower())]


cluster = click.argument("cluster", shell_complete=_clusters)
collective = click.argument("collective", shell_complete=_collectives)
nodes = click.option(
    "--nodes", type=int, metavar="N", help="Number of nodes.  [default: the cluster's, or 1]"
)
fabric = click.option(
    "--fabric", metavar="KIND", help="rail-optimized, rail-only, fat-tree, dragonfly or dragonfly+."
)
ranks = click.option("--ranks", metavar="LIST", help="Use only these GPUs, such as 0-8 or 0,8,16.")
hosts = click.option(
    "--hosts",
    metavar="LIST",
    help="The job's hosts out of a larger cluster, in rank order, such as gpu-[05-08].",
)
launch = click.option(
    "--launch",
    type=click.Choice(["stream", "graph"], case_sensitive=False),
    default="stream",
    show_default=True,
    help="How the kernel is started.",
)
launcher_nodes = click.option(
    "--nodes", type=int, metavar="N", help="Number of nodes.  [default: the launcher's]"
)
ideal = click.option("--ideal", is_flag=True, help="Use data-sheet link rates, not fitted ones.")
dtype = click.option("--dtype", default="float16", show_default=True, metavar="TYPE", help="Element type.")
placement = click.option(
    "--in-place/--out-of-place",
    default=None,
    help="Whether input and output share memory.  [default: in place, but for all-to-all]",
)
effort = click.option(
    "--effort",
    type=click.Choice(["low", "normal", "high"], case_sensitive=False),
    default="normal",
    show_default=True,
    help="How long to search.",
)
bound = click.option("--bound", is_flag=True, help="Also work out the lower bound, which takes the solver.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")


class _Target(click.Choice[str]):
    """Offers those that suit the command. The library says where to go with any other."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value).lower() if str(value).lower() in REGISTRY else super().convert(value, param, ctx)


target = click.option(
    "--target", type=_Target([name for name, entry in REGISTRY.items() if entry.runtime]), help=_THE_RUNTIME
)


def plan_target(help: str = _THE_RUNTIME, **settings: Any) -> Callable[[_Command], _Command]:
    """`--target`, where a plan is meant."""
    names = [name for name, entry in REGISTRY.items() if entry.target]
    return click.option("--target", type=_Target(names), help=help, **settings)


def serving_target(help: str) -> Callable[[_Command], _Command]:
    """`--target`, where a job's calls are meant."""
    return click.option("--target", type=_Target(["auto", *REGISTRY], case_sensitive=False), help=help)


def size(**settings: Any) -> Callable[[_Command], _Command]:
    """`--size`, with click's settings such as `required` or `multiple`."""
    settings.setdefault("help", "Message size as in nccl-tests, such as 64K or 16MB.")
    return click.option("--size", metavar="SIZE", **settings)


def output(help: str, **settings: Any) -> Callable[[_Command], _Command]:
    """`-o`, with what the command writes there."""
    settings.setdefault("metavar", "FILE")
    return click.option("-o", "--output", type=click.Path(readable=False), help=help, **settings)
