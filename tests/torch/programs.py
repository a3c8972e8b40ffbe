"""Programs as people write them, for four ranks. They know nothing of synth, and return what they compute."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANKS, WIDTH = 4, 32


def _blocks(device):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH)) for _ in range(2))
    return nn.Sequential(*blocks).to(device)


def _losses(model, device, seed, loss_of=None):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    torch.manual_seed(seed)
    for _ in range(3):
        batch = torch.randn(8, WIDTH, device=device)
        loss = loss_of(batch) if loss_of else (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def ddp(device):
    model = nn.parallel.DistributedDataParallel(_blocks(device), bucket_cap_mb=0.01)
    return _losses(model, device, dist.get_rank())


def fsdp1(device):
    model = FullyShardedDataParallel(_blocks(device), device_id=torch.device(device), use_orig_params=True)
    return _losses(model, device, dist.get_rank())


def fsdp2(device):
    model, mesh = _blocks(device), init_device_mesh(torch.device(device).type, (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return _losses(model, device, dist.get_rank())


def fsdp2_with_tensor_parallel(device):
    model, mesh = (
        _blocks(device),
        init_device_mesh(torch.device(device).type, (2, 2), mesh_dim_names=("dp", "tp")),
    )
    for block in model:
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for module in (*model, model):
        fully_shard(module, mesh=mesh["dp"])
    return _losses(model, device, mesh["dp"].get_local_rank())


def llama(device):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64, hidden_size=WIDTH, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4
    )
    model, mesh = LlamaForCausalLM(config).to(device), init_device_mesh(torch.device(device).type, (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    def loss_of(batch):
        tokens = (batch.abs() * 20).long() % 64
        return model(tokens, labels=tokens).loss

    return _losses(model, device, dist.get_rank(), loss_of)


def mixture_of_experts(device):
    """One expert on each rank, and a router that favours the first."""
    torch.manual_seed(dist.get_rank())
    expert = nn.Linear(WIDTH, WIDTH).to(device)

    def loss_of(batch):
        chosen, order = (batch[:, :RANKS] + torch.eye(RANKS, device=device)[0]).argmax(1).sort()
        sent = torch.bincount(chosen, minlength=RANKS)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        sent, received = sent.tolist(), received.tolist()
        arrived = funcol.all_to_all_single_autograd(batch[order], received, sent, dist.group.WORLD)
        back = funcol.all_to_all_single_autograd(expert(arrived), sent, received, dist.group.WORLD)
        return (back - batch[order]).square().mean()

    return _losses(expert, device, dist.get_rank(), loss_of)


def compiled(device):
    @torch.compile(fullgraph=True)
    def traced(x):
        gathered = funcol.all_gather_tensor(x, 0, dist.group.WORLD)
        return funcol.all_reduce(
            funcol.reduce_scatter_tensor(gathered @ x, "sum", 0, dist.group.WORLD), "max", dist.group.WORLD
        )

    @torch.compile(backend="eager")
    def with_a_break(x):
        x = x + 1
        dist.all_reduce(x, async_op=True).wait()
        return x * 2

    torch.manual_seed(dist.get_rank())
    with torch.inference_mode():
        return with_a_break(traced(torch.randn(8, 8, device=device))).flatten().tolist()


def eager(device):
    """Every form of every collective."""
    rank, results = dist.get_rank(), []
    torch.manual_seed(rank)

    def some(*shape):
        results.append(torch.randn(shape, device=device))
        return results[-1]

    def shares(*shape):
        return [some(*shape) for _ in range(RANKS)]

    dist.all_reduce(some(5, 3), dist.ReduceOp.MAX)
    assert dist.all_reduce(some(15), dist.ReduceOp.AVG, async_op=True).wait(timedelta(seconds=100))
    dist.all_gather(shares(3, 2), some(3, 2))
    dist.reduce_scatter(some(3, 2), shares(3, 2))
    dist.all_to_all(shares(3, 2), shares(3, 2))
    dist.broadcast(some(7), 2)
    dist.reduce(some(7) if rank == 1 else torch.ones(7, device=device), 1)
    dist.gather(some(6), shares(6) if rank == 3 else None, 3)
    dist.scatter(some(6), shares(6) if rank == 0 else None, 0)
    for function, lengths in (
        (dist.all_reduce, [(3,), (11,)]),
        (dist.all_gather_into_tensor, [(12, 3), (4, 1)]),
        (dist.reduce_scatter_tensor, [(3, 12), (1, 4)]),
    ):
        with dist._coalescing_manager(async_ops=True) as batch:
            for some_lengths in lengths:
                function(*map(some, some_lengths))
        batch.wait()
    dist.all_gather_object(ranks := [None] * RANKS, rank)
    dist.barrier()
    return torch.cat([result.flatten() for result in results]).tolist() + ranks
