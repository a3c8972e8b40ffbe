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


def cluster_file(folder, node, nodes, fabric, faults):
    lines = "".join(f'"{name}" = {share}\n' for name, share in faults.items())
    path = folder / "cluster.toml"
    path.write_text(
        f'format = 1\nnode = "{node}"\nnodes = {nodes}\nfabric.kind = "{fabric}"\n[faults]\n{lines}'
    )
    return path


def planned(folder, cluster, collective, *options):
    """The share of the bound or None, and the run."""
    usual = "--size", "64G", "--target", "schedule", "-o", folder / "plan.json", "--json"
    run = run_synth("plan", cluster, collective, *usual, *options, check=False)
    return None if run.status else run.json["point_to_point_bound_us"] / run.json["time_us"], run


def row(name, faults, work, share, run):
    outcome = "refused" if run.status else f"{share:.1%}" if share else "-"
    return name, faults, work, outcome, f"{run.cpu_s:.1f}", f"{run.peak_mb:,.0f}"


def write_ring(path, ranks):
    """An allgather with every move listed, a step at a time so that this process stays small."""
    src = np.arange(ranks)
    columns = {"step": (0, 1), "src": (1, 0), "dst": (1, 0), "chunk": (1, -1), "reduces": (0, 0)}
    with path.open("w") as file:
        file.write(f'{{"format":1,"algorithm":"ring","collective":"allgather","ranks":{ranks},"split":1,')
        file.write('"symmetry":{"axes":[]},"moves":')
        for name, (by_rank, by_step) in columns.items():
            file.write(f'{"{" if name == "step" else "],"}"{name}":[')
            for step in range(ranks - 1):
                values = (by_rank * src + by_step * step + (name == "dst")) % ranks
                file.write("," * bool(step) + ",".join(map(str, values.tolist())))
        file.write("]}}")


def cases():
    rng, usual = np.random.default_rng(0), FABRICS[0]
    yield "ndv5", 16384, usual, mixed_faults(rng, 16384, 100), SUMS_AND_GATHERS
    yield "ndv5", 16384, usual, mixed_faults(rng, 16384, 1000), ["allgather"]
    yield "ndv5", 1638, usual, mixed_faults(rng, 1638, 100), ["allgather"]
    yield "ndv5", 2048, usual, mixed_faults(rng, 2048, 100), ["alltoall"]
    yield "ndv5", 2048, usual, {"node5/nic3": 0}, ["allgather"]
    yield "ndv5", 256, usual, {"node5/nic3": 0}, ["alltoall"]
    yield "ndv5", 2048, usual, {"node5": 0}, ["allgather"]
    yield "ndv5", 128, usual, nic_faults(rng, 128, 50), SUMS_AND_GATHERS
    yield "ndv5", 2047, "dragonfly", {}, ["allgather"]
    yield "gb200", 1000, usual, {}, ["allgather"]
    yield "gb200", 1025, usual, {}, ["allgather"]
    yield "ndv5", 4096, usual, {}, ["broadcast"]


def rows(folder):
    for node, nodes, fabric, faults, collectives in cases():
        cluster, name = cluster_file(folder, node, nodes, fabric, faults), f"{nodes:,} {node}, {fabric}"
        for collective in collectives:
            yield row(name, len(faults), collective, *planned(folder, cluster, collective))
    yield row("mesh:64x64", 0, "allgather", *planned(folder, "mesh:64x64", "allgather"))
    for nodes, count in ((8, 1), (16384, 100)):
        faults = mixed_faults(np.random.default_rng(0), nodes, count)
        planned(folder, cluster_file(folder, "ndv5", nodes, FABRICS[0], faults), "allgather")
        cluster = cluster_file(folder, "ndv5", nodes, FABRICS[0], faults | {"node2/nic1": 0})
        result = planned(folder, cluster, "allgather", "--previous", folder / "plan.json")
        yield row(f"{nodes:,} ndv5, {FABRICS[0]}", len(faults) + 1, "allgather, `--previous`", *result)
    write_ring(path := folder / "ring.json", 4704)
    work = f"`verify` of {path.stat().st_size / 1e6:.0f} MB"
    yield row("A ring of 4,704 GPUs", 0, work, None, run_synth("verify", path))


def healthy_rows(folder, count):
    rng = np.random.default_rng(0)
    for fabric in FABRICS:
        counts = np.exp(rng.uniform(np.log(9), np.log(32768), count // len(FABRICS))).astype(int)
        shares, runs = zip(
            *(
                planned(folder, cluster_file(folder, "ndv5", each, fabric, {}), "allgather")
                for each in counts
            ),
            strict=True,
        )
        shares, cpu_s = [share or 0 for share in shares], [run.cpu_s for run in runs]
        reached = f"{sum(share >= 0.9 for share in shares)} of {len(shares)}", f"{min(shares):.0%}"
        times = f"{statistics.median(cpu_s):.1f}", f"{max(cpu_s):.1f}", sum(each > 10 for each in cpu_s)
        yield fabric, f"{max(counts):,}", *reached, *times, f"{max(run.peak_mb for run in runs):,.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", type=int, default=200, help="how many seeded node counts (200)")
    count = parser.parse_args().healthy
    with tempfile.TemporaryDirectory() as scratch:
        header = "Nodes", "Faults", "Work", "Of the bound, predicted", "CPU s", "MB"
        print_table("Broken and ragged clusters", header, rows(Path(scratch)))
        header = (
            "Fabric",
            "Most nodes",
            "At 90% of the bound",
            "Least",
            "Median CPU s",
            "Most",
            "Over 10",
            "MB",
        )
        if count:
            print_table(
                "Allgather on seeded numbers of healthy ndv5 nodes",
                header,
                healthy_rows(Path(scratch), count),
            )
