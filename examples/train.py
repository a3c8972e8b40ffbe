"""A small FSDP2 training program that knows nothing of synth. Start it with torchrun, GPUs or not."""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(device: torch.device, width: int, layers: int, steps: int) -> tuple[float, float]:
    """The last loss, and the median time in seconds of the steps after the first."""
    torch.manual_seed(0)
    blocks = [torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.GELU()) for _ in range(layers)]
    model = torch.nn.Sequential(*blocks).to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        batch = torch.randn(8, width, device=device)
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        last_loss = loss.item()
        times.append(time.perf_counter() - start)
    return last_loss, statistics.median(times[1:] or times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--width", 512), ("--layers", 4), ("--steps", 20)):
        parser.add_argument(option, type=int, default=default)
    options = parser.parse_args()
    if has_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpu else "gloo")
    loss, step_s = train(torch.device("cuda" if has_gpu else "cpu"), **vars(options))
    if dist.get_rank() == 0:
        print(f"loss {loss:.4f}, {step_s * 1e3:.1f} ms a step")
    dist.destroy_process_group()
