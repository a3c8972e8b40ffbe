"""Predicted times of our MSCCL++ plans over NCCL's: from the best of each collective's sizes to the worst."""

import sys

from measure import print_table

import synth
from synth.kinds import TUNED_KINDS
from synth.units import format_size

SKUS = ("dgx-h100", "dgx-b200", "mi300x")
NEAR_SIZES = [1 << power for power in range(10, 31, 4)]
FAR_SIZES = [1 << power for power in (10, 24, 30)]


def row(sku, nodes, sizes):
    cluster, cells = synth.cluster(sku, nodes=nodes), []
    for kind in TUNED_KINDS:
        plans = [synth.plan(cluster, kind, max(size, 16 * cluster.ranks), target="mscclpp") for size in sizes]
        ratios = [plan.time_us / plan.baseline_us for plan in plans]
        cells.append(f"{min(ratios):.2f}-{max(ratios):.2f}")
        print(sku, nodes, kind, *(f"{ratio:.2f}" for ratio in ratios), file=sys.stderr)
    return sku, nodes, *cells


def main():
    header = ["SKU", "Nodes", *TUNED_KINDS]
    print_table("One node, 1 KiB to 1 GiB in steps of 16", header, (row(sku, 1, NEAR_SIZES) for sku in SKUS))
    clusters = [("gb200", 18), *((sku, nodes) for nodes in (2, 8) for sku in SKUS)]
    rows = sorted(row(*each, FAR_SIZES) for each in clusters)
    print_table(f"Several nodes, at {', '.join(map(format_size, FAR_SIZES))}", header, rows)


if __name__ == "__main__":
    main()
