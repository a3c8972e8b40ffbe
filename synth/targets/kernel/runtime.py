"""How a job comes to run kernels: as it does the torch target's plans, if it can build them."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping

from synth.compiling import CompilerError, compiler_for
from synth.targets.served import Served

NOT_ON_AMD = "The kernel is CUDA, so no job can run it on AMD GPUs. Use --target torch or mscclpp there."


class KernelRuntime(Served):
    reads = "synth.torch's kernels"

    def unsupported(self, vendor: str) -> str | None:
        return NOT_ON_AMD if vendor == "amd" else None

    def is_installed(self, environ: Mapping[str, str]) -> bool:
        return not self.problems(environ)

    def problems(self, environ: Mapping[str, str]) -> list[str]:
        try:
            has_nvrtc() or compiler_for("kernel.cpp")
        except CompilerError as error:
            return [f"No kernel can be built. For GPUs, install the extra `cuda`. For CPUs: {error}"]
        return []


def has_nvrtc() -> bool:
    return bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.core"))
