"""How close plans come to the bound, and what it costs to make them, beside the peers' figures.

Each row is one whole `synth plan` command. Link figures are under `--ideal`. Name sections to run only those.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from graphs import random_graph
from measure import print_details, print_table, run_synth

COLLECTIVES = ("allgather", "reducescatter", "allreduce", "alltoall")
BY_TIME = ("By time: busiest link", "By time: predicted time, as a share")
COST = ("CPU s", "Peak MB")

# Published or measured by others: ForestColl's optimal algbw in GB/s and its seconds.
FORESTCOLL = (
    ("ndv4", 2, 346.667, "8.7"), ("ndv4", 4, 266.667, "53"), ("ndv4", 8, 228.571, "over 120"),
    ("ndv5", 2, 533.333, "6.3"), ("ndv5", 4, 516.129, "not run"), ("ndv5", 8, 457.143, "not run"),
    ("mi250", 1, 342.857, "1.2"), ("mi250", 2, 354.133, "49"),
)  # fmt: skip
# Their time for 10^9 bytes as a share of the bound, and their seconds.
MILP_PEERS = (
    ("TE-CCL", "dgx2", 2, "alltoall", 80_000 / 80_500, 1590),
    ("TE-CCL", "ndv2", 4, "allgather", 60_000 / 65_000, 222),
    ("TACCL", "ndv2", 2, "allgather", 40_000 / 53_767, 7),
    ("TACCL", "ndv2", 2, "alltoall", 320_000 / 320_049, 1215),
)


def plan(cluster, collective, size, *options):
    return run_synth("plan", cluster, collective, "--size", size, "--json", *options)


def link_share(run):
    return run.json["point_to_point_bound_us"] / run.json["busiest_link_us"]


def cost(run):
    return f"{run.cpu_s:.1f}", f"{run.peak_mb:.0f}"


def by_time(run, *request):
    """The same request under `--objective time`: its busiest link, and its time over that of `run`."""
    quickest = plan(*request, "--objective", "time")
    return f"{link_share(quickest):.1%}", f"{quickest.json['time_us'] / run.json['time_us']:.3f}"


def everyday(folder):
    def row(name, nodes):
        cases = [(collective, size) for collective in COLLECTIVES for size in ("64K", "16M", "1G")]
        options = "--nodes", nodes, "-o", folder / "plan.xml"
        runs = [plan(name, *case, *options) for case in cases]
        seconds = statistics.median(run.cpu_s for run in runs), max(run.cpu_s for run in runs)
        return name, nodes, *(f"{each:.1f}" for each in seconds), f"{max(run.peak_mb for run in runs):.0f}"

    rows = (row(name, 8) for name in ("ndv2", "ndv4", "ndv5", "mi300x"))
    header = "Machine", "Nodes", "Median plan, CPU s", "Slowest plan", "Peak MB"
    title = "Four collectives at 64 KiB, 16 MiB and 1 GiB, as verified XML"
    print_table(title, header, rows)


def forestcoll(folder):
    def row(name, nodes, optimum_gbs, seconds):
        request = name, "allgather", "1G", "--nodes", nodes, "--ideal"
        run = plan(*request, "-o", folder / "plan.xml")
        bound_gbs = run.json["size_bytes"] / run.json["point_to_point_bound_us"] / 1e3
        figures = f"{bound_gbs:.3f}", optimum_gbs, f"{link_share(run):.1%}", run.json["steps"]
        return name, nodes, *figures, *cost(run), seconds, *by_time(run, *request)

    header = (
        "Machine",
        "Nodes",
        "Our bound, GB/s",
        "ForestColl's",
        "Busiest link",
        "Hops",
        *COST,
        "ForestColl s",
        *BY_TIME,
    )
    print_table("Allgather of 1 GiB, as verified XML", header, (row(*case) for case in FORESTCOLL))


def milp(folder):
    def row(peer, name, nodes, collective, share, seconds):
        request = name, collective, 10**9, "--nodes", nodes, "--ideal"
        run = plan(*request, "-o", folder / "plan.xml")
        ours = f"{run.json['point_to_point_bound_us']:,.0f}", f"{link_share(run):.1%}", *cost(run)
        theirs = peer, f"{share:.1%}", f"{seconds:,}"
        return f"{nodes} x {name}", collective, *ours, *theirs, *by_time(run, *request)

    header = "Cluster", "Collective", "Bound, us", "Busiest link", *COST, "Peer", "Its share", "Its s"
    print_table("10^9 bytes, as verified XML", header + BY_TIME, (row(*case) for case in MILP_PEERS))


def irregular(folder):
    graphs = [random_graph(folder, seed) for seed in range(20)]

    def row(collective):
        runs = [plan(graph, collective, "1G", "--ideal") for graph in graphs]
        shares, slowest = [link_share(run) for run in runs], max(runs, key=lambda run: run.cpu_s)
        return collective, f"{statistics.median(shares):.1%}", f"{min(shares):.1%}", *cost(slowest)

    header = "Collective", "Busiest link, median", "Worst", "Most CPU s", "Its peak MB"
    print_table("20 random graphs of 5 to 16 GPUs, 1 GiB, as verified XML", header, map(row, COLLECTIVES))


def scale(folder):
    def row(nodes, collective, size, target):
        output = folder / "plan"
        run = plan("ndv4", collective, size, "--nodes", nodes, "--ideal", "--target", target, "-o", output)
        return f"{8 * nodes:,}", collective, size, target, f"{link_share(run):.1%}", *cost(run)

    cases = [(nodes, "alltoall", "1G", "msccl") for nodes in (8, 64, 80)]
    cases += [(128, collective, "1G", "msccl") for collective in COLLECTIVES]
    cases += [(16384, collective, "8G", "schedule") for collective in COLLECTIVES]
    header = "GPUs", "Collective", "Size", "Target", "Busiest link", *COST
    print_table("Large ndv4 clusters, verified and written", header, (row(*case) for case in cases))


def baselines(folder):
    def row(algorithm):
        run = plan("ndv4", "allreduce", "1G", "--nodes", 32, "--target", "schedule", "--algorithm", algorithm)
        return algorithm, run.json["steps"], *cost(run)

    print_details(
        "Allreduce on 256 GPUs, as a schedule", ("Algorithm", "Steps", *COST), map(row, ("ring", "tree"))
    )


SECTIONS = {each.__name__: each for each in (everyday, forestcoll, milp, irregular, scale, baselines)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or SECTIONS:
            SECTIONS[name](Path(scratch))
