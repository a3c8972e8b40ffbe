"""An emulated cluster of real gloo processes.

Each rank has a network namespace, an unshaped link to its node's bridge, and a link to the bridge
between nodes that `tc tbf` shapes in both directions. The bridges are in this process's own new
namespace. No namespace has a name or a way out, so the kernel removes each with its process, however
that ends. Needs Linux, root and iproute2.
"""

import ctypes
import multiprocessing
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

NODES, PER_NODE = 2, 4
RANKS = NODES * PER_NODE
PAYLOAD_SHARE = 1448 / (1514 + 66 / 2)  # of a frame, and of the acknowledgement that every second one gets
WINDOW = 10  # frames in flight on a connection, so that queues stay short and drop nothing
PROBE_BYTES = 8 << 20
TIMEOUT_S = 300
_CLONE_NEWNET, _PR_SET_PDEATHSIG = 0x40000000, 1

Everywhere = Callable[..., list]


class Host(NamedTuple):
    """What this machine's cores give each rank."""

    stage_us: float
    message_us: float
    link_gbs: float
    memory_gbs: float


def shell(command: str) -> None:
    subprocess.run(command.split(), check=True)


def leave_the_network() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        sys.exit(f"Cannot make a network namespace: {os.strerror(ctypes.get_errno())}. Run this as root.")


def serve(rank: int, pipe) -> None:
    """A rank's process: it does what the pipe says, and dies with its parent."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    leave_the_network()
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(rank, *arguments), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


@contextmanager
def processes() -> Iterator[Everywhere]:
    """Gives a function that calls `function(rank, *arguments)` in every rank and returns the results."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(RANKS)]
    children = [
        context.Process(target=serve, args=(rank, pipes[rank][1]), daemon=True) for rank in range(RANKS)
    ]

    def everywhere(function: Callable, *arguments: object) -> list:
        results = []
        for pipe, _ in pipes:
            pipe.send((function, arguments))
        for rank, (pipe, _) in enumerate(pipes):
            result, error = pipe.recv() if pipe.poll(TIMEOUT_S) else (None, "no answer")
            if error:
                sys.exit(f"Rank {rank} failed in {function.__name__}: {error}")
            results.append(result)
        return results

    try:
        for child in children:
            child.start()
        yield everywhere
    finally:
        for child in children:
            if child.pid is not None:
                child.kill()
                child.join()


def process_id(rank: int) -> int:
    return os.getpid()


def wire(pids: list[int]) -> None:
    for bridge in ("fabric", *(f"node{node}" for node in range(NODES))):
        shell(f"ip link add name {bridge} up type bridge")
    for rank, pid in enumerate(pids):
        for link, bridge in (("near", f"node{rank // PER_NODE}"), ("far", "fabric")):
            peer = f"peer name {link} netns {pid}"
            shell(f"ip link add name {link}{rank} master {bridge} up type veth {peer}")


def join(rank: int, folder: str) -> None:
    """A rank has one address. Routes send what is for another node over the shaped link."""
    node = rank // PER_NODE
    for link in ("lo", "near", "far"):
        shell(f"ip link set {link} up")
    shell(f"ip address add 10.0.{node}.{rank + 1}/24 dev near")
    shell(f"ip route add 10.0.0.0/16 dev far src 10.0.{node}.{rank + 1} congctl reno cwnd lock {WINDOW}")
    os.environ["GLOO_SOCKET_IFNAME"] = "near"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT_S)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=RANKS, rank=rank)


def shape(device: str, mbit: float) -> None:
    shell(f"tc qdisc replace dev {device} root tbf rate {mbit}mbit burst 16kb limit 1mb")


def shape_own_end(rank: int, mbits: list[float]) -> None:
    shape("far", mbits[rank])


def timed_us(call: Callable[[], object], repeats: int) -> list[float]:
    """Of each repeat, from the first rank's start to the last one's end. All ranks share a clock."""
    edges = torch.zeros(repeats, 2, dtype=torch.float64)
    for repeat in range(repeats):
        dist.barrier()
        edges[repeat, 0] = -time.monotonic()
        call()
        edges[repeat, 1] = time.monotonic()
    dist.all_reduce(edges, dist.ReduceOp.MAX)
    return (edges.sum(dim=1) * 1e6).tolist()


def probe(rank: int) -> Host:
    """Times torch's own calls inside the nodes, with all ranks busy at once. No schedule of ours runs."""
    first, memory = rank - rank % PER_NODE, torch.zeros(2, PROBE_BYTES, dtype=torch.uint8)

    def exchange(messages: int, size_bytes: int) -> None:
        batch = [
            dist.P2POp(
                post, buffer[:size_bytes], first + (rank + way * (1 + turn % (PER_NODE - 1))) % PER_NODE
            )
            for post, buffer, way in ((dist.irecv, memory[0], -1), (dist.isend, memory[1], 1))
            for turn in range(messages // 2)
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    def each_us(call: Callable[[], object], rounds: int) -> float:
        return statistics.median(timed_us(lambda: [call() for _ in range(rounds)], 5)) / rounds

    few_us, many_us = each_us(lambda: exchange(6, 16), 20), each_us(lambda: exchange(36, 16), 10)
    message_us = max(many_us - few_us, 0) / 30
    link_gbs = PROBE_BYTES / each_us(lambda: exchange(2, PROBE_BYTES), 3) / 1e3
    memory_gbs = 2 * PROBE_BYTES / each_us(lambda: memory[0].copy_(memory[1]), 10) / 1e3
    return Host(max(few_us - 6 * message_us, 0), message_us, link_gbs, memory_gbs)


def describe(mbit: float, host: Host, fault: str = "") -> str:
    """The cluster file: the shaped rates less the headers, and what `probe` found. Nothing is fitted."""
    return f"""format = 1
nodes = {NODES}
fabric = {{ kind = "fat-tree" }}
faults = {{ {fault} }}

[node]
gpus = {PER_NODE}
nics = {PER_NODE}
network = "ethernet"
nic_bandwidth = "{mbit:g} Mb/s"
switches = ["bridge"]

[[node.links]]
between = ["gpu[0-{PER_NODE - 1}]", "bridge"]
bandwidth = "{host.link_gbs:.3f} GB/s"
kind = "nvlink"

[constants]
"network.efficiency" = {PAYLOAD_SHARE:.4f}
"nvlink.efficiency" = 1
"torch.stage_us" = {host.stage_us:.0f}
"torch.message_us" = {host.message_us:.0f}
"memory.gbs" = {host.memory_gbs:.3f}
"memory.efficiency" = 1
"""


def stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second signal must not cut the cleaning up short
    sys.exit("Stopped.")


@contextmanager
def emulated() -> Iterator[tuple[Everywhere, Path]]:
    """The wired ranks, in one gloo group, and a folder that they share."""
    if sys.platform != "linux" or not (shutil.which("ip") and shutil.which("tc")):
        sys.exit("This benchmark needs Linux, with ip and tc from iproute2.")
    signal.signal(signal.SIGTERM, stop)
    leave_the_network()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SYNTH_CACHE_DIR"] = folder
        with processes() as everywhere:
            wire(everywhere(process_id))
            everywhere(join, folder)
            yield everywhere, Path(folder)


def shape_links(everywhere: Everywhere, mbits: list[float]) -> None:
    """The rate of each rank's link to the other nodes."""
    everywhere(shape_own_end, mbits)
    for rank, mbit in enumerate(mbits):
        shape(f"far{rank}", mbit)


def core_ticks() -> np.ndarray:
    """How long the machine's cores have been idle, and how long they have run."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return np.array([ticks[3] + ticks[4], sum(ticks)])
