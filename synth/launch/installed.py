"""What is installed here: which target `auto` means, and whether a command's Python can be intercepted."""

from __future__ import annotations

import importlib.util
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from synth.errors import InputError
from synth.table import STOCK
from synth.targets.registry import ON_STOCK_TORCH, runtime_for, runtimes
from synth.targets.runtime import Runtime
from synth.topology.model import Cluster

AUTO = "auto"

_PROBE = "import sys, torch; print(sys.modules['synth.torch.interception'].is_installed())"
_PROBE_TIMEOUT_S = 300


def chosen_runtime(target: str | None, cluster: Cluster, environ: Mapping[str, str], serves: bool) -> Runtime:
    """The default gives way to `auto` if its library is known not to load plans, or if the job `serves`."""
    if not _is_auto(target):
        return runtime_for(target)
    usual = runtime_for(None, cluster.gpu.vendor)
    if not serves:
        if target is None and usual.is_installed(environ) is not False:
            return usual
        if loader := next(
            (
                each
                for each in (usual, *runtimes())
                if each.plan_file and each.in_nccl and each.is_installed(environ)
            ),
            None,
        ):
            return loader
        if not importlib.util.find_spec("torch") and not runtime_for(STOCK).displaces(cluster):
            return runtime_for(STOCK)
    return runtime_for(ON_STOCK_TORCH)


def serving_targets(target: str | None, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Those whose plans may serve a job's own calls."""
    able = [each for each in runtimes() if each.plans_itself or each.has_engine]
    if _is_auto(target):
        return tuple(each.name for each in able if each.is_installed(environ) is not False)
    if (runtime := runtime_for(target)) not in able:
        names = " or ".join(each.name for each in able)
        raise InputError(f"The target {runtime.name} does not serve torch's calls. Choose {names}.")
    return (runtime.name,)


def _is_auto(target: str | None) -> bool:
    return target is None or str(target).lower() == AUTO


def interception_in(command: Sequence[str], environ: Mapping[str, str]) -> bool | str:
    """True if the command's Python takes it up, or why it does not. False if the command names no Python."""
    if not (python := _python_of(command[0])):
        return False
    try:
        done = subprocess.run(
            [*python, "-c", _PROBE],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    if done.stdout.split()[-1:] == ["True"]:
        return True
    if said := re.search(r"^synth: not in effect, since (.*)", done.stderr, re.MULTILINE):
        return said[1]
    if "KeyError" not in done.stderr:
        return f"{python[-1]} cannot import torch. Install PyTorch there, or choose another target."
    if environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "TORCH_DEVICE_BACKEND_AUTOLOAD keeps torch from loading synth. Unset it, or call synth.init."
    return f"the torch of {python[-1]} does not load synth. Install synth beside it, with torch 2.13."


def _python_of(program: str) -> list[str]:
    """The program itself, or the interpreter that its first line names."""
    path = Path(shutil.which(program) or program)
    if path.name.startswith("python"):
        return [str(path)]
    try:
        with path.open("rb") as stream:
            line = stream.readline(512).decode(errors="replace")
    except OSError:
        return []
    words = line.removeprefix("#!").split() if line.startswith("#!") else []
    last = next((at for at, word in enumerate(words) if Path(word).name.startswith("python")), -1)
    return words[: last + 1]
