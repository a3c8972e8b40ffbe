"""Two jobs on the emulated cluster, rewired as a 4:1 fat tree: planned apart, and together."""

import os
import statistics

import torch
import torch.distributed as dist
from _emulation import (
    PAYLOAD_SHARE,
    PER_NODE,
    RANKS,
    WINDOW,
    core_ticks,
    emulated,
    shape,
    shape_links,
    shell,
    timed_us,
)
from measure import print_table

import synth
from synth.units import format_size, format_time

MBIT, PER_LEAF, OVERSUBSCRIPTION = 32, 2, 4
JOB_HOSTS, SIZE_BYTES, REPEATS = 3, 3 << 20, 3

CLUSTER = f"""format = 1
nodes = {RANKS}
node = {{ gpus = 1, nics = 1, network = "ethernet", nic_bandwidth = "{MBIT} Mb/s" }}
fabric = {{ kind = "fat-tree", nodes_per_leaf = {PER_LEAF}, oversubscription = {OVERSUBSCRIPTION} }}
constants = {{ "network.efficiency" = {PAYLOAD_SHARE:.4f} }}
"""
JOB = f"""format = 1
layout = {{ dp = {JOB_HOSTS} }}
calls = [{{ collective = "alltoall", groups = "dp", size = {SIZE_BYTES} }}]
"""


def become_a_host(rank):
    """All that it sends now takes its shaped link."""
    subnet = f"10.0.{rank // PER_NODE}"
    shell(f"ip route replace {subnet}.0/24 dev far src {subnet}.{rank + 1} congctl reno cwnd lock {WINDOW}")


def wire_leaves(everywhere):
    for leaf in range(RANKS // PER_LEAF):
        shell(f"ip link add name leaf{leaf} up type bridge")
        shell(f"ip link add name up{leaf} master leaf{leaf} up type veth peer name down{leaf}")
        shell(f"ip link set down{leaf} master fabric up")
        for end in ("up", "down"):
            shape(f"{end}{leaf}", MBIT * PER_LEAF / OVERSUBSCRIPTION)
    for rank in range(RANKS):
        shell(f"ip link set far{rank} master leaf{rank // PER_LEAF}")
    shape_links(everywhere, [MBIT] * RANKS)
    everywhere(become_a_host)


def step_us(rank, jobs):
    """The jobs, each a list of ranks, start at once. Each makes a direct exchange, as NCCL would.

    Receives are posted first: gloo announces them on the connection that carries the data.
    """
    groups = [(dist.new_group(ranks), ranks) for ranks in jobs]  # new connections take the new routes
    peers = [(peer, group) for group, ranks in groups if rank in ranks for peer in ranks if peer != rank]
    buffers = torch.zeros(2, RANKS, SIZE_BYTES // JOB_HOSTS, dtype=torch.uint8)

    def exchange():
        ways = zip((dist.irecv, dist.isend), buffers, strict=True)
        for work in [post(own[peer], peer, group) for post, own in ways for peer, group in peers]:
            work.wait()

    return statistics.median(timed_us(exchange, REPEATS))


def rows(everywhere, folder):
    cluster, jobs = folder / "cluster.toml", [folder / "a.toml", folder / "b.toml"]
    for path, text in zip((cluster, *jobs), (CLUSTER, JOB, JOB), strict=True):
        path.write_text(text)
    apart, together = (synth.job(cluster, jobs, target="nccl", keep_order=keep) for keep in (True, False))
    for name, plans, predicted_us in (
        ("One job alone", apart[:1], apart[0].alone_us),
        ("Two, planned apart", apart, max(plan.separate_us for plan in together)),
        ("Two, planned together", together, max(plan.time_us for plan in together)),
    ):
        ranks = [[int(host.removeprefix("node")) for host in plan.hosts] for plan in plans]
        measured_us = everywhere(step_us, ranks)[0]
        hosts = " and ".join(",".join(map(str, own)) for own in ranks)
        times = map(format_time, (measured_us, predicted_us))
        yield name, hosts, *times, f"{predicted_us / measured_us - 1:+.0%}"


def main():
    with emulated() as (everywhere, folder):
        wire_leaves(everywhere)
        before = core_ticks()
        print_table(
            f"All-to-alls of {format_size(SIZE_BYTES)} on hosts of {MBIT} Mb/s",
            ["Jobs", "Hosts", "Measured", "Predicted", "Error"],
            rows(everywhere, folder),
        )
        idle, total = core_ticks() - before
        print(f"\nThe {os.cpu_count()} cores were idle {idle / total:.0%} of the time.")


if __name__ == "__main__":
    main()
