"""What stock NCCL is predicted to gain by the tuner's rows and by the advice, and what making them costs."""

import os
import tempfile
from pathlib import Path

import numpy as np
from measure import print_table, run_synth
from msgspec.structs import replace

import synth
from synth.costmodel.stock import stock, stock_curve
from synth.files import data_folder
from synth.kinds import Kind
from synth.planner.remedies import remedies
from synth.protocols import Protocol
from synth.tuning.tuner_rows import common_groups

SIZES = 2.0 ** np.arange(10, 34.1, 0.25)
SIZE_BYTES = 256 << 20


def speedups(cluster, group, rows):
    """At each size of each collective that a row decides for this group."""
    own = synth.cluster(cluster, ranks=group.tolist())
    for kind, low, high, algorithm, protocol, _, nodes, ranks in rows:
        if (int(nodes), int(ranks)) == (own.nodes, own.ranks):
            options, sizes = stock(own, Kind(kind)), SIZES[(int(low) <= SIZES) & (int(high) >= SIZES)]
            forced = options.only((algorithm, Protocol.parse(protocol)))
            yield from options.curve(own).time_us(sizes) / forced.curve(own).time_us(sizes)


def tuner():
    for node, nodes in (("ndv4", 8), ("ndv5", 2), ("ndv5", 16), ("p4d", 4)):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SYNTH_CACHE_DIR"] = folder
            run = run_synth("tune", node, "--nodes", nodes, "--target", "nccl", "-o", Path(folder, "bundle"))
            lines = Path(folder, "bundle", "nccl_tuner.conf").read_text().splitlines()
        rows = [line.split(",") for line in lines if not line.startswith("#")]
        cluster = synth.cluster(node, nodes=nodes)
        groups = {group.tobytes(): group for group in common_groups(cluster) if len(group) > 1}.values()
        found = np.array([speedup for group in groups for speedup in speedups(cluster, group, rows)])
        cells = (f"{value:.2f}x" for value in (found.min(), np.median(found), found.max()))
        share = len(found) / (3 * len(groups) * len(SIZES))
        shapes = len({tuple(row[6:]) for row in rows})
        yield f"{node} x {nodes}", len(rows), shapes, f"{share:.0%}", *cells, f"{run.cpu_s:.1f}"


def advice():
    healthy = synth.cluster("ndv5", nodes=8).description
    rail_only = replace(healthy, fabric=replace(healthy.fabric, kind="rail-only"))
    for name, spec in (
        ("ndv5 x 8, one NIC at half rate", replace(healthy, faults={"node1/nic3": 0.5})),
        ("The same, rail-only", replace(rail_only, faults={"node1/nic3": 0.5})),
        ("ndv5 x 8, one GPU's NVLinks at a quarter", replace(healthy, faults={"node1/gpu3-nvswitch": 0.25})),
        ("ndv4 x 8, hosts alternating under a 4:1 spine", data_folder("topologies") / "examples/custom.toml"),
    ):
        cluster = synth.cluster(spec)
        options = {"none": cluster} | {each.action: each.cluster for each in remedies(cluster)}
        cells = []
        for start in ("none", "turn off the slow", "turn off rail", "drain", "reorder"):
            changed = next((each for action, each in options.items() if action.startswith(start)), None)
            cells.append(
                f"{stock_curve(changed, Kind.ALLREDUCE).time_us(SIZE_BYTES) / 1e3:.2f}" if changed else "-"
            )
        yield name, *cells


def main():
    header = "Cluster", "Rows", "Shapes", "Calls decided", "Least speedup", "Median", "Most", "`tune`, CPU s"
    print_table(
        "Tuner rows, over all usual groups and sizes from 1 KiB to 16 GiB (predicted)", header, tuner()
    )
    header = "Cluster", "As it is", "NIC off", "Rail off", "Node drained", "Hosts reordered"
    print_table("NCCL's allreduce of 256 MiB under each remedy, in ms (predicted)", header, advice())


if __name__ == "__main__":
    main()
