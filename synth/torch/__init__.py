"""Collectives for stock `torch.distributed`, on gloo or NCCL, that run synth's schedules.

The functions take torch's own arguments. Each runs the plan for the cluster in effect and the call's size
once that has won its trial, and else torch's own collective. They are imported on first use, since
interception imports this package in the middle of `import torch`.
"""

import importlib.util
from typing import TYPE_CHECKING

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "synth.torch needs PyTorch. Install it, or synth's extra `torch`.", name="torch"
    )

if TYPE_CHECKING:
    from synth.torch.collectives import (
        all_gather_into_tensor,
        all_gather_single,
        all_reduce,
        broadcast,
        reduce_scatter_single,
        reduce_scatter_tensor,
        run,
    )
    from synth.torch.ddp import allreduce_hook
    from synth.torch.exchange import all_to_all_single
    from synth.torch.session import Run, last_run
    from synth.torch.settings import configure

__all__ = [
    "Run",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_to_all_single",
    "allreduce_hook",
    "broadcast",
    "configure",
    "last_run",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "run",
]

if not TYPE_CHECKING:
    from torch import compiler as _compiler

    # torch.compile must not trace the import, should a name's first use be in compiled code.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'synth.torch' has no attribute {name!r}")
        _compiler.disable(_import_all)()
        return globals()[name]

    def _import_all() -> None:
        for home in ("collectives", "ddp", "exchange", "session", "settings"):
            names = vars(importlib.import_module(f"synth.torch.{home}"))
            globals().update({name: names[name] for name in __all__ if name in names})

    def __dir__() -> list[str]:
        return __all__
