"""The one list of targets. A target's code is imported on first use, so that a lookup stays quick."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from synth.errors import InputError, unknown_name

if TYPE_CHECKING:
    from synth.files import StrPath
    from synth.targets.runtime import Runtime
    from synth.targets.target import Target


@dataclass(frozen=True)
class Entry:
    """Classes, as `module:name`. Each is called with the target's name."""

    target: str | None  # None: it loads no plans
    runtime: str | None  # None: its plans are not tuned


_XML = Entry("synth.targets.msccl.target:XmlTarget", "synth.targets.msccl.runtime:XmlRuntime")

REGISTRY = {
    "msccl": _XML,
    "rccl": _XML,
    "msccl-legacy": _XML,
    "mscclpp": Entry("synth.targets.mscclpp.target:Mscclpp", "synth.targets.mscclpp.runtime:Executor"),
    "kernel": Entry("synth.targets.kernel.target:Kernels", "synth.targets.kernel.runtime:KernelRuntime"),
    "schedule": Entry("synth.targets.schedule.target:Links", "synth.targets.schedule.runtime:Files"),
    "torch": Entry("synth.targets.torch.target:Torch", "synth.targets.torch.runtime:TorchRuntime"),
    "nccl": Entry(None, "synth.targets.nccl.runtime:Tuner"),
}
LINKS_ONLY = "schedule"
"""The target without any limit."""
ON_STOCK_TORCH = "torch"
"""The target that needs nothing but PyTorch, and the default for an uneven all-to-all."""


def parse_target(name: str | None, vendor: str = "nvidia") -> str:
    """The target's own spelling, or the default for this vendor's GPUs."""
    if name is None:
        return "rccl" if vendor == "amd" else "msccl"
    if str(name).lower() not in REGISTRY:
        raise unknown_name("target", str(name), REGISTRY)
    return name.lower()


def target_for(name: str | None, vendor: str = "nvidia") -> Target[Any]:
    name = parse_target(name, vendor)
    if (home := REGISTRY[name].target) is None:
        raise InputError(f"The target {name} loads no plans. Use `synth tune --target {name}` to tune it.")
    target: Target[Any] = _load(home, name)
    return target


def runtime_for(name: str | None, vendor: str = "nvidia") -> Runtime:
    name = parse_target(name, vendor)
    if (home := REGISTRY[name].runtime) is None:
        raise InputError(
            f"The target {name} has no runtime to tune for. Use `synth plan`, one size at a time."
        )
    runtime: Runtime = _load(home, name)
    return runtime


@cache
def _load(home: str, name: str) -> Any:
    return resolve_name(home)(name)


def targets() -> Iterator[Target[Any]]:
    return (target_for(name) for name, entry in REGISTRY.items() if entry.target)


def runtimes() -> Iterator[Runtime]:
    return (runtime_for(name) for name, entry in REGISTRY.items() if entry.runtime)


def read_plan(path: StrPath, name: str | None = None, *, vendor: str = "nvidia") -> tuple[Target[Any], Any]:
    """The target of a file, which may be gzipped, and its program. That is not verified yet.

    Without a `name`, the target is the one that the file names, or else the first that knows its format.
    """
    from synth.targets.plan_file import PlanFile

    target, file = target_for(name, vendor), PlanFile.read(path)
    if owner := target.recognize(file):
        target = target if name else target_for(owner)
        return target, target.read(file)
    owners = (each for each in targets() if each.recognize(file))
    if (first := next(owners, None)) is None:
        formats = ", nor ".join(dict.fromkeys(each.format for each in targets()))
        raise InputError(f"{path} holds no plan: it is not {formats}. Check the path.")
    if name:
        names = " or ".join(each.name for each in (first, *owners))
        raise InputError(
            f"{path} is {first.format}, so it is no plan for {name}. Name {names}, or no target."
        )
    return first, first.read(file)
