"""How long a lookup and a tuning take, and whether every shipped recipe expands into a verified plan."""

import argparse
import os
import statistics
import tempfile
import time
import timeit

from measure import print_details, print_table, run_synth

import synth
from synth.planner import shipped
from synth.tuning.recipes import Recipe, expand


def lookup_rows(nodes):
    sizes = [1 << power for power in range(10, 35)]
    assert synth.lookup("ndv5", "allreduce", nodes=nodes, size="4MB").source == "table"
    for label, given in (("bytes", sizes), ("text", [f"{size >> 10}K" for size in sizes])):

        def sweep(given=given):
            for size in given:
                synth.lookup("ndv5", "allreduce", nodes=nodes, size=size)

        seconds = timeit.repeat(sweep, timer=time.process_time, number=40, repeat=9)
        yield (
            f"`synth.lookup`, size as {label}",
            f"{1e6 * statistics.median(seconds) / 40 / len(given):.1f} us",
        )
    runs = [run_synth("lookup", "ndv5", "allreduce", "--nodes", nodes, "--size", "4MB") for _ in range(9)]
    wall_s, cpu_s = (statistics.median(getattr(run, key) for run in runs) for key in ("wall_s", "cpu_s"))
    yield "`synth lookup`, whole command", f"{wall_s:.3f} s ({cpu_s:.3f} s of CPU)"


def tune_rows():
    """No table is shipped for a rail-only fabric, so those runs solve everything."""
    for node, fabric in (("ndv4", "rail-only"), ("ndv5", "rail-only"), ("ndv5", "rail-optimized")):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SYNTH_CACHE_DIR"] = f"{folder}/cache"
            run = run_synth(
                "tune", node, "--nodes", 8, "--fabric", fabric, "-o", f"{folder}/bundle", "--json"
            )
        source = "table" if fabric == shipped.FABRIC and shipped.shelf_for(node, 8) else "solved"
        plans = sum(row["file"] is not None for row in run.json)
        yield f"8 {node}, {fabric}", source, plans, f"{run.wall_s:.0f} s", f"{run.cpu_s:.0f} s"


def recipe_rows(most_nodes):
    for node in shipped.NODES:
        for nodes in shipped.SCALES:
            if nodes <= most_nodes and (shelf := shipped.shelf_for(node, nodes)):
                cluster, start = synth.cluster(node, nodes=nodes), time.process_time()
                tables = map(shelf.with_schedules, shelf.tables)
                recipes = [Recipe.of(table, row) for table in tables for row in table.rows if row.schedule]
                for recipe in recipes:
                    expand(cluster, recipe)
                yield node, nodes, len(recipes), f"{time.process_time() - start:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="lookup, tune or recipes; by default all")
    parser.add_argument("--most-nodes", type=int, default=8, help="the largest tables to use (up to 64)")
    arguments = parser.parse_args()
    parts = arguments.parts or ["lookup", "tune", "recipes"]
    if "lookup" in parts:
        print_table("Table lookup, median", ["Case", "Measured"], lookup_rows(arguments.most_nodes))
    if "tune" in parts:
        header = ["Cluster", "Source", "Plans", "Wall time", "CPU time"]
        print_table("`synth tune`: four collectives, 64 GPUs, empty cache", header, tune_rows())
    if "recipes" in parts:
        header = ["Node", "Nodes", "Plans", "CPU time"]
        print_details("Shipped recipes, expanded and verified", header, recipe_rows(arguments.most_nodes))


if __name__ == "__main__":
    main()
