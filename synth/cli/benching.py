"""`synth bench`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from synth.cli import options, output
from synth.errors import InputError
from synth.units import ELEMENT_BYTES, counted, parse_dtype

if TYPE_CHECKING:
    from synth.torch.bench import Measurement

_HEADER = (
    f"#{'':32}{'torch':^27}{'plan':^37}\n"
    f"#{'size':>11}{'count':>12}{'type':>9}{'time':>11}{'algbw':>8}{'busbw':>8}"
    f"{'time':>11}{'algbw':>8}{'busbw':>8}{'predicted':>11}{'speed-up':>9}  algorithm\n"
    f"#{'(B)':>11}{'(elements)':>12}{'':9}" + f"{'(us)':>11}{'(GB/s)':>8}{'(GB/s)':>8}" * 2 + f"{'(us)':>11}"
)


@click.command("bench")
@click.argument("words", nargs=-1, metavar="[CLUSTER] [COLLECTIVE]...")
@click.option(
    "--min-size",
    default="1K",
    show_default=True,
    metavar="SIZE",
    help="The first size. Each next is twice as large.",
)
@click.option("--max-size", metavar="SIZE", help="The last.  [default: 1G; 64M without GPUs]")
@options.output("Write a bundle of the winners here.", metavar="DIR")
@options.launcher_nodes
@options.fabric
@options.hosts
@click.option("--target", metavar="NAME", help="Try only this target's plans.  [default: all that run here]")
@click.option("--dtype", default="float32", show_default=True, metavar="TYPE", help="Element type.")
@options.effort
@options.as_json
@click.pass_context
def command(ctx: click.Context, /, words: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Check and time plans beside torch's own collectives. Start it on every rank.

    Without CLUSTER, it looks at this machine. The exit status is 1 if a plan gave wrong data.

    \b
    Example:
      torchrun --nnodes 2 --nproc-per-node 8 -m synth bench ndv5 -o bundle
    """
    try:
        import torch.distributed as dist
    except ImportError as error:
        raise InputError("bench needs PyTorch. Install it, or synth's extra `torch`.") from error
    from synth.kinds import Kind
    from synth.targets.serving import is_first_rank
    from synth.torch.bench import bench

    is_first = dist.get_rank() == 0 if dist.is_initialized() else is_first_rank()
    dtype, shown = parse_dtype(settings["dtype"]), set()

    def show(row: Measurement) -> None:
        if row.collective not in shown:
            shown.add(row.collective)
            click.echo(f"#\n# {row.collective} on {counted(dist.get_world_size(), 'rank')}\n{_HEADER}")
        click.echo(_line(row, dtype, dist.get_world_size()))

    names_cluster = bool(words) and words[0].lower().replace("_", "").replace("-", "") not in list(Kind)
    on_row = show if is_first and not as_json else lambda _row: None
    rows = bench(words[0] if names_cluster else "auto", words[names_cluster:], on_row=on_row, **settings)
    if is_first and as_json:
        output.print_json([asdict(row) for row in rows])
    elif is_first:
        click.echo(
            "#\n# Times are measured, but for the predicted ones. A plan marked * won, and will serve."
        )
        if settings["output"]:
            click.echo(f"# To use the bundle:  synth run {shlex.quote(settings['output'])} -- torchrun ...")
    ctx.exit(not all(row.correct for row in rows))


def _line(row: Measurement, dtype: str, ranks: int) -> str:
    bus_share = (ranks - 1) / ranks * (2 if row.collective == "allreduce" else 1)
    line = f"{row.size_bytes:12}{row.size_bytes // ELEMENT_BYTES[dtype]:12}{dtype:>9}"
    own_us = row.measured_us if row.target else None
    for time_us in (row.baseline_measured_us, own_us):
        if time_us:
            gbs = row.size_bytes / time_us / 1e3
            line += f"{time_us:11.1f}{gbs:8.2f}{gbs * bus_share:8.2f}"
        else:
            line += f"{'-':>11}{'-':>8}{'-':>8}"
    predicted = f"{row.time_us:.1f}" if row.time_us else "-"
    gain = f"{row.baseline_measured_us / own_us:.2f}x" if own_us and row.baseline_measured_us else "-"
    name = f"{row.target}: {row.algorithm}{' *' * row.chosen}" if row.target else "no plan"
    return f"{line}{predicted:>11}{gain if row.correct else 'WRONG':>9}  {name}"
