"""`synth run`: what the command that it is given says about the job."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from synth.errors import InputError
from synth.launch.setup import set_up
from synth.topology.launchers import Job

_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


def prepare(command: Sequence[str], cluster: str, **options: Any) -> list[str]:
    """`init`, in a process that is about to become `command`. Returns warnings about the command."""
    if shutil.which(command[0]) is None:
        raise InputError(f"Cannot find the command {command[0]!r}. Check its name and the PATH.")
    job = _torchrun_job(command)
    setup, launcher = set_up(job if job and job.nodes else None, cluster, **options), Path(command[0]).name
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
        return [f"The job is elastic, and the plans are for {setup.ranks} ranks. Call synth.init in it."]
    return []


def _torchrun_job(command: Sequence[str]) -> Job | None:
    """The job that a torchrun in the command will start. An elastic one has no number of nodes."""
    start = next((at for at, word in enumerate(command) if Path(word).name in _TORCHRUN), None)
    if start is None:
        return None
    words = " ".join(command[start:])
    nodes = _count(words, r"nn[a-z]*", os.environ.get("PET_NNODES", "1"))
    per_node = _count(words, r"npr[a-z_-]*", os.environ.get("PET_NPROC_PER_NODE", ""))
    return Job("torchrun", nodes and per_node and nodes * per_node, nodes, per_node, None)


def _count(words: str, option: str, default: str) -> int | None:
    """The value of an option, which torchrun lets people shorten; None if it is a range or a word."""
    given = re.search(rf" --{option}[= ](\S+)", words)
    number = re.fullmatch(r"([1-9][0-9]{0,8})(?::\1)?", given[1] if given else default)
    return int(number[1]) if number else None
