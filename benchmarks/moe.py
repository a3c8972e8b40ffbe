"""The uneven all-to-all: predicted time against the LP bound, and the fast path's own time."""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import numpy as np
from measure import print_table

import synth
from synth.importers.matrices import read_traffic
from synth.solve.uneven import plan_exchange, prepare
from synth.targets.torch.pricing import analyse_stages

TOKEN_BYTES = 16384
SIZES = {"256 MiB": 1 << 14, "1 GiB": 1 << 16, "4 GiB": 1 << 18}  # tokens that a rank sends, on average


def zipf(ranks, exponent, over, tokens):
    """Zipf's law over receivers that all senders rank alike, that each ranks its own way, or over pairs."""
    generator = np.random.default_rng(0)
    weights = generator.permutation(np.arange(1.0, ranks ** (2 if over == "pairs" else 1) + 1) ** -exponent)
    weights /= weights.sum()
    if over == "pairs":
        return generator.multinomial(tokens * ranks, weights).reshape(ranks, ranks)
    rows = (weights if over == "receivers" else generator.permutation(weights) for _ in range(ranks))
    return np.array([generator.multinomial(tokens, row) for row in rows])


def real_counts(folder, ranks):
    """OLMoE's eight slices take turns as senders. EPLB's replicas are repeated until they fill the ranks."""
    olmoe = np.loadtxt(folder / "olmoe-layer0-8x64.csv", int, delimiter=",", skiprows=1)[:, 1:]
    yield "OLMoE, layer 0", np.tile(olmoe, (ranks // 8, 1)), None
    eplb = json.loads((folder / "eplb-readme-2x12.json").read_text())
    for layer, (weight, slots) in enumerate(zip(eplb["weight"], eplb["phy2log"], strict=True)):
        yield f"EPLB, layer {layer}", np.tile(weight, (ranks, 1)), {"phy2log": slots * (ranks // 16)}


def matrices(data, ranks, tokens):
    for exponent in (0, 0.3, 0.6, 0.9, 1.2):
        yield f"Zipf {exponent} over receivers", zipf(ranks, exponent, "receivers", tokens)
    for over in ("each sender's receivers", "pairs"):
        for exponent in (0.6, 1.2):
            yield f"Zipf {exponent} over {over}", zipf(ranks, exponent, over, tokens)
    yield "One hot receiver", np.outer(np.full(ranks, tokens), np.arange(ranks) == 3)
    for name, counts, placement in real_counts(data / "topologies/moe-load", ranks) if data else ():
        yield name, read_traffic(counts * tokens * ranks // counts.sum(), ranks, TOKEN_BYTES, placement)[0]


def quality_rows(data, node, nodes):
    cluster = synth.cluster(node, nodes=nodes)
    lanes = prepare(cluster)
    for cases in zip(*(matrices(data, cluster.ranks, tokens) for tokens in SIZES.values()), strict=True):
        cells = []
        for _, counts in cases:
            plan = synth.plan(cluster, "alltoallv", matrix=counts, token_bytes=TOKEN_BYTES)
            fast = analyse_stages(cluster, plan_exchange(lanes, counts, TOKEN_BYTES).schedule())
            times_us = plan.time_us, fast.time_us(plan.size_bytes), plan.details["direct_us"]
            cells.append(" / ".join(f"{time_us / plan.bandwidth_bound_us:.2f}" for time_us in times_us))
        yield cases[0][0], *cells


def median_ms(function, *arguments, repeats=9):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function(*arguments)
        times.append(time.process_time() - start)
    return f"{1e3 * statistics.median(times):.2f}"


def plan_and_expand(lanes, counts, rank):
    return plan_exchange(lanes, counts, TOKEN_BYTES).schedule(rank)


def speed_rows():
    for nodes in (8, 64):
        cluster = synth.cluster("ndv5", nodes=nodes)
        prepare_ms, lanes = median_ms(prepare, cluster, repeats=1), prepare(cluster)
        for over in ("receivers", "each sender's receivers", "pairs"):
            counts = zipf(cluster.ranks, 0.9, over, SIZES["1 GiB"])
            expanded = (median_ms(plan_and_expand, lanes, counts, rank) for rank in (0, None))
            stages_ms = median_ms(plan_exchange, lanes, counts, TOKEN_BYTES)
            yield cluster.ranks, over, prepare_ms, stages_ms, *expanded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SYNTH_CORPUS"), help="the public data")
    data = parser.parse_args().data
    for node, nodes in (("ndv5", 8), ("mi300x", 4)):
        title = f"Uneven all-to-all, {nodes} {node} nodes: predicted time over the LP bound"
        header = "Matrix", *(f"{size} a rank: plan / fast path / direct" for size in SIZES)
        print_table(title, header, quality_rows(data, node, nodes))
    header = "GPUs", "Zipf 0.9 over", "Prepare, once", "Stages", "With one rank's moves", "With all moves"
    print_table("The fast path, in CPU milliseconds (FAST reports 0.22 for 64 GPUs)", header, speed_rows())


if __name__ == "__main__":
    main()
