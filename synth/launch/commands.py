"""`synth run`: what the command that it is given says about the job."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from synth.errors import InputError
from synth.launch.setup import Options, set_up
from synth.topology.launchers import Job, hosts_of
from synth.units import counted

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_FLAGS = ("standalone", "module", "no-python", "run-path", "use-env", "virtual-local-rank", "help")


def prepare(command: Sequence[str], cluster: str, **options: Any) -> list[str]:
    """`init`, in a process that is about to become `command`. Returns warnings about the command."""
    if shutil.which(command[0]) is None:
        raise InputError(f"Cannot find the command {command[0]!r}. Check its name and the PATH.")
    job = _torchrun_job(command)
    setup = set_up(
        Options(cluster, command=tuple(command), coming=job if job and job.nodes else None, **options)
    )
    launcher = Path(command[0]).name
    if setup.path is None:
        return []
    if launcher in ("mpirun", "mpiexec", "srun"):
        remedy = f"Put it first: {launcher} ... synth run ... -- PROGRAM."
        if launcher != "srun" and setup.nodes != 1:  # srun passes all variables on
            raise InputError(
                f"{launcher} would start other nodes without the plans, which hangs the job. {remedy}"
            )
        return [f"Any other node that {launcher} uses needs {setup.path} and the variables. {remedy}"]
    if job and not job.nodes:
        return [
            f"The job is elastic, and the plans are for {counted(setup.ranks or 0, 'rank')}. Call "
            "synth.init in it."
        ]
    return []


def _torchrun_job(command: Sequence[str]) -> Job | None:
    """The job that a torchrun in the command will start. An elastic one has no number of nodes."""
    before_script = list(itertools.takewhile(lambda word: not word.endswith(".py"), command))
    start = next((at for at, word in enumerate(before_script) if Path(word).name in _TORCHRUN), None)
    if start is None:
        return None
    given = _own_options(command[start + 1 :])
    nodes = _count(given, "nnodes", os.environ.get("PET_NNODES", "1"))
    per_node = _count(given, "nproc-per-node", os.environ.get("PET_NPROC_PER_NODE", ""))
    return Job(
        "torchrun",
        nodes and per_node and nodes * per_node,
        nodes,
        per_node,
        None,
        hosts_of(nodes, os.environ),
    )


def _own_options(words: Sequence[str]) -> list[tuple[str, str]]:
    """torchrun's, with their values. They end at the script, and what follows that is the script's."""
    options, rest = [], iter(words)
    while (word := next(rest, "")).startswith("-") and word != "--":
        name, equals, value = word.partition("=")
        name = name.lstrip("-").replace("_", "-")
        is_flag = name == "m" or (word.startswith("--") and any(flag.startswith(name) for flag in _FLAGS))
        options.append((name, value if equals or is_flag else next(rest, "")))
    return options


def _count(given: Sequence[tuple[str, str]], option: str, default: str) -> int | None:
    """The last value of an option, which torchrun lets people shorten; None if it is a range or a word."""
    values = [value for name, value in given if len(name) > 1 and option.startswith(name)]
    number = re.fullmatch(r"([1-9][0-9]{0,8})(?::\1)?", values[-1] if values else default)
    return int(number[1]) if number else None
