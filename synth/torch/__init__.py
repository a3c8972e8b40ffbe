"""Collectives for stock `torch.distributed`, on gloo or NCCL, that run synth's schedules.

The functions take torch's own arguments. Each runs the schedule tuned for the cluster in effect and
the call's size, or torch's own collective where that is predicted to be faster.
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "synth.torch needs PyTorch. Install it, or synth's extra `torch`.", name="torch"
    )

from synth.torch.collectives import all_gather_into_tensor, all_reduce, reduce_scatter_tensor, run
from synth.torch.ddp import allreduce_hook
from synth.torch.exchange import all_to_all_single
from synth.torch.session import Run, last_run
from synth.torch.settings import configure

__all__ = [
    "Run",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "allreduce_hook",
    "configure",
    "last_run",
    "reduce_scatter_tensor",
    "run",
]
