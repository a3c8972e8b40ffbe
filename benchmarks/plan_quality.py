"""Predicted times of our MSCCL plans: against the bound, and against others' hand-tuned plans."""

import argparse
import csv
import os
from functools import cache
from pathlib import Path

import numpy as np
from measure import print_details, print_table

import synth
from synth.kinds import TUNED_KINDS
from synth.targets.msccl.program import RECEIVES, SENDS
from synth.targets.msccl.reader import read_program
from synth.units import format_size

GIB = 1 << 30
BLOCK_GBS = 25
SMALLEST, LARGEST = 1 << 10, GIB  # where a plan declares no bound
HAND_TUNED = {
    "plans/sound/azure_ncv4_*": ("ncv4", "msccl"),
    "plans/sound/azure_ndv4_*": ("ndv4", "msccl"),
    "measurements/plans/ndv5_ag*": ("ndv5", "msccl"),
    "plans/sound/rccl_*": ("mi300x", "rccl"),
    "measurements/plans/mi300x_*": ("mi300x", "rccl"),
    "measurements/plans/mi250_*": ("mi250", "rccl"),
}


def against_the_bound():
    for sku in ("ndv4", "ndv5"):
        for nodes in (2, 3, 4, 8):
            plans = [synth.plan(synth.cluster(sku, nodes=nodes), kind, GIB) for kind in TUNED_KINDS]
            yield sku, nodes, *(f"{plan.time_us / plan.point_to_point_bound_us - 1:.1%}" for plan in plans)


def block_loads():
    for nodes in (2, 4, 8):
        plans = [
            synth.plan(synth.cluster("ndv4", nodes=nodes), kind, GIB, ideal=True) for kind in TUNED_KINDS
        ]
        yield nodes, *(f"{busiest_block_bytes(plan) / plan.bandwidth_bound_us / 1e3:.1f}" for plan in plans)


def busiest_block_bytes(plan):
    program = plan._compiled.program
    steps = program.steps
    chunks = np.bincount(steps.block, steps.count * (SENDS | RECEIVES)[steps.op])
    return chunks.max() * plan.size_bytes / program.buffer_length


def against_hand_tuned(data):
    for pattern, (sku, target) in HAND_TUNED.items():
        for path in sorted(data.glob(pattern)):
            theirs = read_program(path, target)
            nodes = theirs.ranks // synth.cluster(sku).ranks
            sizes = sizes_of(theirs)
            predictions = synth.cost(synth.cluster(sku, nodes=nodes), path, sizes, target=target)
            ours = [ours_us(sku, nodes, target, theirs.kind, theirs.in_place, size) for size in sizes]
            ratios = np.divide(ours, [prediction.time_us for prediction in predictions])
            span = f"{format_size(sizes[0])} to {format_size(sizes[-1])}"
            worst = f"{max(ratios):.3f} at {format_size(sizes[int(np.argmax(ratios))])}"
            yield path.name.removesuffix(".xml.gz"), span, worst, f"{min(ratios):.3f}"


def against_measured(data):
    """The model overprices Azure's allreduce plans, so ours are set against their published times."""
    cluster = synth.cluster("ndv5")
    with (data / "measurements" / "h100_ndv5-msccl_1x8_allreduce.csv").open() as rows:
        for row in csv.DictReader(rows):
            size_bytes, theirs_us = int(row["size_bytes"]), float(row["time_us"])
            ours = synth.plan(cluster, "allreduce", size_bytes)._compiled
            time_us = float(ours.target.price(cluster, ours.program, "graph").time_us(size_bytes))
            yield format_size(size_bytes), f"{time_us:.2f}", f"{theirs_us:.2f}", f"{time_us / theirs_us:.2f}"


def summary(plans, sizes):
    cases = {
        "Hand-tuned plans, predicted": [(float(worst.split()[0]), float(best)) for *_, worst, best in plans],
        "Azure's `ndv5` allreduce at each size, as published": [(float(ratio),) * 2 for *_, ratio in sizes],
    }
    for name, ratios in cases.items():
        worst, best = np.transpose(ratios)
        yield name, len(ratios), (worst <= 1).sum(), f"{worst.max():.3f}", f"{best.min():.3f}"


def sizes_of(program):
    """Both ends of its range, as far as it can be selected there, and every power of four between."""
    unit = 16 * program.chunks
    low = -(-max(program.min_bytes, SMALLEST) // unit) * unit
    high = min(program.max_bytes or LARGEST, LARGEST) // unit * unit
    return sorted({low, high, *(4**power for power in range(16) if low < 4**power < high)})


@cache
def ours_us(sku, nodes, target, kind, in_place, size_bytes):
    cluster = synth.cluster(sku, nodes=nodes)
    return synth.plan(cluster, kind, size_bytes, target=target, in_place=in_place).time_us


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SYNTH_CORPUS"), help="the public plans")
    data = parser.parse_args().data
    title = "Predicted time above the point-to-point bound, at 1 GiB with fitted rates"
    print_table(title, ["SKU", "Nodes", *TUNED_KINDS], against_the_bound())
    title = (
        f"GB/s of the busiest thread block in the optimal time, `ndv4 --ideal`, 1 GiB (at most {BLOCK_GBS})"
    )
    print_details(title, ["Nodes", *TUNED_KINDS], block_loads())
    if data:
        title = "Our predicted time over that of a hand-tuned plan, by the same model"
        print_details(
            title, ["Their plan", "Sizes", "Worst", "Best"], plans := list(against_hand_tuned(data))
        )
        title = "Allreduce on one `ndv5` node, launched from a graph, against Azure's plans as measured"
        header = ["Size", "Ours, predicted us", "Theirs, measured us", "Ratio"]
        print_details(title, header, sizes := list(against_measured(data)))
        header = ["Against", "Cases", "Ours no slower", "Worst", "Best"]
        print_table("Our predicted time over that of others' plans", header, summary(plans, sizes))


if __name__ == "__main__":
    main()
