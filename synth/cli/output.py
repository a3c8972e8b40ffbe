"""Printing: results on standard output, progress and warnings on standard error."""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from synth.planner.search import Progress


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Plain aligned columns, which read the same in a terminal and in a pipe."""
    lines = [[str(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)


@contextmanager
def progress(description: str) -> Iterator[Progress]:
    """A progress bar that appears after a second, on a terminal only, and leaves no trace."""
    if not sys.stderr.isatty():
        yield lambda _what, _share: None
        return
    from rich import console
    from rich import progress as bars

    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TimeElapsedColumn()
    bar = bars.Progress(*columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(description, total=None)
    timer = threading.Timer(1, bar.start)
    timer.start()
    try:
        yield lambda what, share: bar.update(
            task, description=what, completed=share, total=None if share is None else 1
        )
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
