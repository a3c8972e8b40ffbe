"""Large clusters with faults or part-filled racks, as checked schedules of 64 GiB."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from measure import print_table, run_synth

FABRICS = "rail-optimized", "rail-only", "fat-tree", "dragonfly", "dragonfly+"
SUMS_AND_GATHERS = "allgather", "reducescatter", "allreduce"


def nic_faults(rng, nodes, count):
    return {
        f"node{rng.integers(nodes)}/nic{rng.integers(8)}": rng.choice([0, 0, 0.25, 0.5]) for _ in range(count)
    }


def mixed_faults(rng, nodes, count):
    """Seven in ten are NICs. The others are drained nodes, slow NVLinks, and links from a leaf to a spine."""
    faults = nic_faults(rng, nodes, count - 3 * (count // 10))
    for node, other, rail in rng.integers([nodes, nodes, 8], size=(count // 10, 3)):
        faults |= {f"node{node}": 0, f"node{other}/gpu{rail}-nvswitch": 0.9, f"leaf{rail}-spine{node % 2}": 0}
    return faults


def planned(folder, node, nodes, fabric, faults, collective):
    """The share of the bound or None, and the run."""
    lines = "".join(f'"{name}" = {share}\n' for name, share in faults.items())
    path = folder / "cluster.toml"
    path.write_text(
        f'format = 1\nnode = "{node}"\nnodes = {nodes}\nfabric.kind = "{fabric}"\n[faults]\n{lines}'
    )
    words = (
        "plan",
        path,
        collective,
        "--size",
        "64G",
        "--target",
        "schedule",
        "-o",
        folder / "plan.json",
        "--json",
    )
    run = run_synth(*words, check=False)
    return None if run.status else run.json["point_to_point_bound_us"] / run.json["time_us"], run


def cases():
    rng, usual = np.random.default_rng(0), FABRICS[0]
    yield "ndv5", 16384, usual, mixed_faults(rng, 16384, 100), SUMS_AND_GATHERS
    yield "ndv5", 16384, usual, mixed_faults(rng, 16384, 1000), ["allgather"]
    yield "ndv5", 1638, usual, mixed_faults(rng, 1638, 100), ["allgather"]
    yield "ndv5", 2048, usual, {"node5/nic3": 0}, ["allgather", "alltoall"]
    yield "ndv5", 2048, usual, {"node5": 0}, ["allgather"]
    yield "ndv5", 128, usual, nic_faults(rng, 128, 50), SUMS_AND_GATHERS
    yield "ndv5", 2047, "dragonfly", {}, ["allgather"]
    yield "gb200", 1000, usual, {}, ["allgather"]
    yield "gb200", 1025, usual, {}, ["allgather"]
    yield "ndv5", 4096, usual, {}, ["broadcast"]


def rows(folder):
    for node, nodes, fabric, faults, collectives in cases():
        for collective in collectives:
            share, run = planned(folder, node, nodes, fabric, faults, collective)
            outcome = "refused" if share is None else f"{share:.1%}"
            yield (
                f"{nodes:,} {node}, {fabric}",
                len(faults),
                collective,
                outcome,
                f"{run.cpu_s:.1f}",
                f"{run.peak_mb:,.0f}",
            )


def healthy_rows(folder, count):
    rng = np.random.default_rng(0)
    for fabric in FABRICS:
        counts = np.exp(rng.uniform(np.log(9), np.log(32768), count // len(FABRICS))).astype(int)
        shares, runs = zip(
            *(planned(folder, "ndv5", each, fabric, {}, "allgather") for each in counts), strict=True
        )
        shares, cpu_s = [share or 0 for share in shares], [run.cpu_s for run in runs]
        reached = f"{sum(share >= 0.9 for share in shares)} of {len(shares)}", f"{min(shares):.0%}"
        yield fabric, f"{max(counts):,}", *reached, f"{statistics.median(cpu_s):.1f}", f"{max(cpu_s):.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", type=int, default=200, help="how many seeded node counts (200)")
    count = parser.parse_args().healthy
    with tempfile.TemporaryDirectory() as scratch:
        header = "Nodes", "Faults", "Collective", "Of the bound, predicted", "CPU s", "MB"
        print_table("Broken and ragged clusters", header, rows(Path(scratch)))
        header = "Fabric", "Most nodes", "At 90% of the bound", "Least", "Median CPU s", "Most"
        if count:
            print_table(
                "Allgather on seeded numbers of healthy ndv5 nodes",
                header,
                healthy_rows(Path(scratch), count),
            )
