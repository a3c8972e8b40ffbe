import numpy as np

from synth.importers import loading
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.targets.msccl.program import NONE, Blocks, Op, Program, Steps
from synth.topology.schema import Constant, Description, Fabric, Link, Node

MIB = 1 << 20
GIB = 1 << 30
SIZES = 2.0 ** np.linspace(8, 35, 109)


def program(ranks, chunks, blocks_of, protocol=Protocol.SIMPLE):
    """Only its timing means anything. `blocks_of(rank)` lists (send, recv, channel, steps).

    A step is "s", "s*4" for four chunks, or "s@2.0" to wait for step 0 of block 2.
    """
    blocks, steps = [], []
    for rank in range(ranks):
        for send, recv, channel, text in blocks_of(rank):
            for step in text.split():
                head, _, wait = step.partition("@")
                op, _, count = head.partition("*")
                waits = map(int, wait.split(".")) if wait else (NONE, NONE)
                steps.append((len(blocks), Op[op.upper()], 0, 0, 0, 0, int(count or 1), *waits))
            blocks.append((rank, send, recv, channel))
    columns = np.array(steps).reshape(-1, 9).T
    return Program(
        "test", "msccl", Kind.ALLGATHER, protocol, ranks, 32, chunks, True, False, 0, None,
        np.full((ranks, 3), chunks), Blocks(*np.array(blocks).T), Steps(*columns, columns[1] == Op.R),
    )  # fmt: skip


def ring(ranks, channels, protocol=Protocol.SIMPLE):
    steps = " ".join(["s", *["rcs"] * (ranks - 2), "r"])

    def blocks(rank):
        return [((rank + 1) % ranks, (rank - 1) % ranks, channel, steps) for channel in range(channels)]

    return program(ranks, ranks * channels, blocks, protocol)


def exchange(ranks, peers_of, channels=1, chunks=None, protocol=Protocol.SIMPLE, count=1):
    """Each rank sends to its peers, and receives from them, in blocks of their own."""

    def blocks(rank):
        ends = [(peer, channel) for peer in peers_of(rank) for channel in range(channels)]
        sends = [(peer, NONE, channel, f"s*{count}") for peer, channel in ends]
        return sends + [(NONE, peer, channel, f"r*{count}") for peer, channel in ends]

    return program(ranks, chunks or ranks * channels, blocks, protocol)


def all_pairs(ranks, channels=1, protocol=Protocol.SIMPLE):
    return exchange(ranks, lambda rank: set(range(ranks)) - {rank}, channels, protocol=protocol)


def with_values(cluster, **values):
    """`network__hop_us=1` sets `network.hop_us`."""
    return cluster.with_constants({k.replace("__", "."): Constant(v, "assumed") for k, v in values.items()})


def on_fabric(node, nodes, faults=None, **fabric):
    return loading.cluster(Description(node=node, nodes=nodes, fabric=Fabric(**fabric), faults=faults or {}))


def random_links(seed):
    """A connected list of links between a few GPUs and two switches."""
    random = np.random.default_rng(seed)
    gpus = int(random.integers(3, 9))
    parts = [*(f"gpu{gpu}" for gpu in range(gpus)), "left", "right"]
    pairs = {(int(random.integers(part)), part) for part in range(1, len(parts))}
    pairs |= {tuple(sorted(random.choice(len(parts), 2, replace=False).tolist())) for _ in range(gpus)}
    links = tuple(
        Link(between=(parts[a], parts[b]), bandwidth=f"{random.choice([10, 25, 50, 100])} GB/s")
        for a, b in sorted(pairs)
    )
    return loading.cluster(Description(node=Node(gpus=gpus, switches=("left", "right"), links=links)))


def table(kind, ranks, times_us, *, named=True, wrong=(), graph=0):
    """What nccl-tests prints for these {size: time}."""
    lines = [f"# Collective test starting: {kind}_perf"] * named
    lines += [
        f"# nThread 1 nGpus 1 minBytes 8 step: 2(factor) validation: 1 graph: {graph}",
        "# Using devices",
    ]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid 7 on host{rank // 8} device 0 [0x01] GPU" for rank in range(ranks)
    ]
    lines += ["#              out-of-place              in-place", "#  size  count  type  redop  root  time"]
    factor = (ranks - 1) / ranks * (2 if kind is Kind.ALLREDUCE else 1)
    for size, time_us in times_us.items():
        count, rate = size // 4 // (ranks if kind.shared_out else 1), size / time_us / 1e3
        timing = f"  {time_us:7.2f}  {rate:6.2f}  {rate * factor:6.2f}"
        checks = 7 * (size in wrong), "N/A" if kind is Kind.ALLTOALL else 0
        head = (
            f"{size:12}  {count:12}  float  {'sum' if kind.reduces else 'none'}  {0 if kind.rooted else -1:4}"
        )
        lines.append(f"{head}{timing}  {checks[0]:5}{timing}  {checks[1]:>5}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", ""])
