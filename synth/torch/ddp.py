"""A communication hook for DistributedDataParallel.

DDP compares the hook's annotations with its own types, so here they must not be postponed.
"""

import torch
import torch.distributed as dist

from synth.torch.collectives import all_reduce


def allreduce_hook(
    process_group: dist.ProcessGroup | None,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients beside the backward pass: `model.register_comm_hook(None, allreduce_hook)`."""
    gradients = bucket.buffer().div_(dist.get_world_size(process_group))
    work = all_reduce(gradients, group=process_group, async_op=True)
    assert work is not None
    averaged: torch.futures.Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
    return averaged
