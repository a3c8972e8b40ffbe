"""From a user's file, function or finished algorithm to a checked schedule."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from synth.dsl.algorithm import Algorithm
from synth.errors import InputError, SynthError
from synth.files import StrPath, read_text
from synth.kinds import Kind
from synth.schedule import Schedule
from synth.topology.model import Cluster
from synth.units import counted

Source = StrPath | Schedule | Algorithm | Callable[..., Algorithm]


def load(source: Source, cluster: Cluster, collective: str, root: int = 0) -> Schedule:
    """The schedule of an algorithm, of a function that returns one, or of a file of such functions.

    In a file, the function has the name of its collective. It is given the cluster and, where the
    collective has one, the root. The file is a Python program and is run as one. A finished schedule is
    given back as it is.
    """
    kind, name = Kind.parse(collective), "dsl"
    arguments = (cluster, root) if kind.rooted else (cluster,)
    algorithm: object = source
    if callable(source):
        algorithm, name = source(*arguments), getattr(source, "__name__", name)
    elif isinstance(source, str | os.PathLike):
        with _running(str(source)):
            algorithm, name = _function_in(source, kind)(*arguments), Path(source).stem
    if not isinstance(algorithm, Algorithm | Schedule):
        raise InputError(f"{name} gave {algorithm!r:.40}. End its function with `return` and the Algorithm.")
    made = algorithm.collective if isinstance(algorithm, Schedule) else algorithm._collective
    if (made.kind, made.ranks, made.root * kind.rooted) != (kind, cluster.ranks, root * kind.rooted):
        roots = [f" with root {rank}" * kind.rooted for rank in (made.root, root)]
        raise InputError(
            f"{name} is for {made.kind} on {counted(made.ranks, 'rank')}{roots[0]}, not {kind} on "
            f"{cluster.ranks} ranks{roots[1]}. Build it for the cluster and the collective that are planned."
        )
    return algorithm if isinstance(algorithm, Schedule) else algorithm._schedule(cluster, name)


def _function_in(path: StrPath, kind: Kind) -> Any:
    # Not "__main__", so a script's own block stays out; but a loaded module's name, which dataclasses need.
    names: dict[str, Any] = {"__name__": "builtins", "__file__": str(path)}
    exec(compile(read_text(path, 1 << 20), str(path), "exec", dont_inherit=True), names)
    for name, function in names.items():
        if name.replace("_", "").lower() == kind and callable(function):
            return function
    parameters = "cluster, root" if kind.rooted else "cluster"
    raise InputError(f"{path} has no {kind}. Define `{kind}({parameters})` in it, returning an Algorithm.")


@contextmanager
def _running(path: str) -> Iterator[None]:
    """Reports the file's own mistakes by line, and keeps what it prints out of our results."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except SynthError:
        raise
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path
        ]
        line, reason = (error.lineno, error.msg) if isinstance(error, SyntaxError) else (None, str(error))
        line = lines[-1] if lines else line
        where = f"{path}, line {line}" if line else path
        raise InputError(f"{where}: {type(error).__name__}: {reason}. Mend the program.") from error
