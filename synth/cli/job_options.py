"""The options that describe a job, which `job`, `place` and `compare` share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from synth.cli.options import serving_target
from synth.units import format_time

_Command = TypeVar("_Command", bound=Callable[..., Any])
_SERVING = "Whose plans may serve a job's calls.  [default: those that serve an unchanged PyTorch program]"


def _number(name: str, help: str) -> Callable[[_Command], _Command]:
    return click.option(name, type=int, metavar="N", help=help)


_DESCRIPTION: list[Callable[[Any], Any]] = [
    click.option(
        "--model", metavar="FILE", help="A Hugging Face config.json, from which the calls are derived."
    ),
    _number("--tp", "Tensor-parallel size.  [default: 1]"),
    _number("--cp", "Context-parallel size.  [default: 1]"),
    _number("--pp", "Pipeline-parallel size.  [default: 1]"),
    _number("--ep", "Expert-parallel size, out of the data-parallel ranks.  [default: 1]"),
    _number("--dp", "Data-parallel size.  [default: what is left]"),
    _number("--batch", "Sequences in one microbatch of one replica.  [default: 1]"),
    _number("--seq", "Tokens in a sequence.  [default: 4096]"),
    _number("--microbatches", "In one step.  [default: as many as pipeline stages]"),
    click.option(
        "--sharding",
        type=click.Choice(["fsdp", "ddp", "zero1"], case_sensitive=False),
        help="How data-parallel ranks share the model.  [default: fsdp]",
    ),
    click.option("--sp", is_flag=True, help="Sequence parallel, within each tensor group."),
    click.option(
        "--unfused", is_flag=True, help="Each projection sums its own gradient, as in a plain tp_plan."
    ),
    click.option(
        "--recompute", is_flag=True, help="Each layer's forward pass runs again in the backward pass."
    ),
    click.option("--decode", is_flag=True, help="A step decodes one token, and does not train."),
    click.option(
        "--dtype", metavar="TYPE", help="Of the model's weights and activations.  [default: bfloat16]"
    ),
    click.option("--grad-dtype", metavar="TYPE", help="In which gradients are summed.  [default: --dtype]"),
    _number("--steps", "How many steps a trace or a record covers.  [default: as it is marked, or 1]"),
]

job = click.option(
    "--job", metavar="JOB", multiple=True, help="A job file, a --record file or traces. May be repeated."
)
hosts = click.option(
    "--hosts",
    metavar="LIST",
    multiple=True,
    help="The job's hosts in rank order, such as gpu[01-16], or a file. Once for each job.  [default: all]",
)


def target(help: str = _SERVING) -> Callable[[_Command], _Command]:
    return serving_target(help)


def description(command: _Command) -> _Command:
    for option in reversed(_DESCRIPTION):
        command = option(command)
    return command


def host_lists(given: tuple[str, ...]) -> str | tuple[str, ...] | None:
    return given[0] if len(given) == 1 else given or None


def time_cell(time_us: float | None) -> str:
    return "-" if time_us is None else format_time(time_us)
