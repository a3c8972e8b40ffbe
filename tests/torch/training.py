"""Ordinary training of the model whose config.json is in a folder."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from transformers import AutoConfig, AutoModelForCausalLM

BATCH, SEQ, STEPS = 2, 16, 2


def split_experts(block, mesh):
    """Each rank keeps a slice of every expert, so the block's output and its input's gradient are sums."""
    experts, rank, ranks = block.experts, mesh.get_local_rank(), mesh.size()
    halves = [half.chunk(ranks, 1)[rank] for half in experts.gate_up_proj.detach().chunk(2, 1)]
    experts.gate_up_proj = torch.nn.Parameter(torch.cat(halves, 1))
    experts.down_proj = torch.nn.Parameter(experts.down_proj.detach().chunk(ranks, 2)[rank].clone())
    block.register_forward_pre_hook(
        lambda _, inputs: DTensor.from_local(inputs[0], mesh).to_local(grad_placements=[Partial()])
    )
    block.register_forward_hook(lambda *io: DTensor.from_local(io[2], mesh, [Partial()]).full_tensor())


def split_tensors(model, mesh, is_fused):
    ends = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, mesh, ends, src_data_rank=None)
    for layer in model.model.layers:
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan["self_attn.o_proj"], norms = RowwiseParallel(), ["input_layernorm"]
        if hasattr(layer.mlp, "experts"):
            split_experts(layer.mlp, mesh)
        else:
            plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
            plan["mlp.down_proj"] = RowwiseParallel()
            norms.append("post_attention_layernorm")
        layouts = {"output_layouts": Replicate(), "desired_output_layouts": Replicate()}
        plan |= {norm: PrepareModuleOutput(**layouts, use_local_output=False) for norm in norms * is_fused}
        parallelize_module(layer, mesh, plan, src_data_rank=None)


def train(folder, mode):
    """All ranks make the same weights, so none are sent at the start."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder)
    model, mesh = AutoModelForCausalLM.from_config(config), init_device_mesh("cpu", (dist.get_world_size(),))
    if mode == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False, broadcast_buffers=False)
    elif mode == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    else:
        split_tensors(model, mesh, mode == "tp")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        tokens = torch.randint(config.vocab_size, (BATCH, SEQ))
        logits = model(tokens, use_cache=False).logits
        with loss_parallel():
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
