"""What the search promises, over seeded requests; and the solver without templates. All times are predicted.

released_times.json is what `_requests.py 200` prints under release 32f4f6e.
Each broken promise goes to stderr.
"""

import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from _requests import COLLECTIVES, request
from measure import print_details, print_table

import synth
from synth.planner import shipped

RELEASED_US = json.loads(Path(__file__).with_name("released_times.json").read_text())
SELDOM = 40  # high effort and a sweep of all sizes are slow, so only one request in so many gets them
ALLOWED = {
    "Normal effort over low": 1,
    "High effort over normal": 1,
    "`plan` over `lookup`, from a shipped table": 1.001,  # a table's times are rounded and interpolated
    "`plan` over `lookup`, from a new sweep": 1.001,
    "A size over twice that size": 1 / 0.98,
    "A cluster over one with a link at half its rate": 1 / 0.98,
}
RELEASE = "This source over the release"


def ratios(seed):
    """Even seeds are planned again at twice the size, and odd ones with a slower link."""
    low, high, table, sweep, larger, slower = ALLOWED
    asked = request(seed)
    cluster, time_us = asked.cluster(), asked.plan().time_us
    others_us = {RELEASE: RELEASED_US[seed], low: asked.plan(effort="low").time_us}
    others_us[slower if seed % 2 else larger] = (
        (asked.slower() if seed % 2 else asked.larger()).plan().time_us
    )
    shelf = asked.node in shipped.NODES and shipped.shelf_for(asked.node, asked.nodes)
    is_shipped = shelf and shelf.cluster == cluster.digest() and asked.target is None
    if is_shipped or (seed % (SELDOM // 4) == 1 and asked.target != "schedule"):
        config = synth.lookup(cluster, asked.collective, size=asked.size_bytes, target=asked.target)
        if config.algorithm != "nccl":
            others_us[table if is_shipped else sweep] = config.time_us
    found = {name: time_us / other_us for name, other_us in others_us.items()}
    if seed % SELDOM == 0:
        found[high] = asked.plan(effort="high").time_us / time_us
    for name, ratio in found.items():
        if ratio > ALLOWED.get(name, 1.05):
            print(f"{name}: {ratio:.3f} for seed {seed}, {asked}", file=sys.stderr)
    return found


def promises(pool):
    found = defaultdict(list)
    for each in pool.map(ratios, range(len(RELEASED_US))):
        for name, ratio in each.items():
            found[name].append(ratio)

    def row(name):
        broken = sum(ratio > ALLOWED[name] for ratio in found[name]) if name in ALLOWED else ""
        figures = statistics.mean(found[name]), min(found[name]), max(found[name])
        return name, len(found[name]), broken, *(f"{each:.3f}" for each in figures)

    header = "Ratio of predicted times", "Requests", "Promise broken", "Mean", "Least", "Most"
    rows = (row(name) for name in (*ALLOWED, RELEASE) if found[name])
    print_table(f"{len(RELEASED_US)} seeded requests", header, rows)


def without_templates(case):
    sku, nodes, size = case
    cluster = synth.cluster(sku, nodes=nodes)
    times_us = [
        [synth.plan(cluster, c, size, templates=t).time_us for t in (False, True)] for c in COLLECTIVES
    ]
    return *case, *(f"{alone_us / usual_us:.3f}" for alone_us, usual_us in times_us)


def templates(pool):
    cases = [
        (sku, nodes, size) for sku in ("ndv4", "ndv5") for nodes in (2, 4, 8) for size in ("1MiB", "1GiB")
    ]
    title = "Predicted time with `--no-templates`, over that with them"
    rows = list(pool.map(without_templates, cases))
    print_details(title, ("SKU", "Nodes", "Size", *COLLECTIVES), rows)
    ratios = [float(ratio) for row in rows for ratio in row[3:]]
    figures = sum(ratio <= 1.03 for ratio in ratios), f"{statistics.median(ratios):.3f}", f"{max(ratios):.3f}"
    print_table(title, ("Cases", "Within 3%", "Median", "Most"), [(len(ratios), *figures)])


if __name__ == "__main__":
    sections = {each.__name__: each for each in (promises, templates)}
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(2) as workers:
        os.environ["SYNTH_CACHE_DIR"] = cache
        for section in sys.argv[1:] or sections:
            sections[section](workers)
