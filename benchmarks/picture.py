"""Draws the README's picture, docs/bandwidth.svg, from the tuned tables. All in it is predicted."""

import argparse
from pathlib import Path

from measure import print_table

import synth
from synth.kinds import Kind
from synth.planner.bounds import lower_bound
from synth.report.bandwidth import Chart, bandwidth_picture, table_line
from synth.targets.registry import runtime_for
from synth.tuning.tables import Supply
from synth.units import format_size

CASES = (("ndv4", 2, Kind.ALLREDUCE), ("ndv2", 2, Kind.ALLGATHER))


def chart_of(node, nodes, kind, effort):
    cluster = synth.cluster(node, nodes=nodes)
    (table,), _ = Supply(cluster).tables(runtime_for("msccl").requests([kind], "float16", effort)[:1])
    bound = lower_bound(cluster, kind, "msccl")
    return Chart(cluster, kind, bound, [table_line(table)], queue_pairs=table.queue_pairs)


def title_of(chart):
    cluster = chart.cluster
    return (
        f"{chart.kind} on {cluster.ranks} {cluster.gpu.name.upper()} GPUs ({cluster.nodes} x {cluster.name})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--effort", default="normal")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path(__file__).parent.parent / "docs/bandwidth.svg"
    )
    arguments = parser.parse_args()
    charts = [chart_of(*case, arguments.effort) for case in CASES]
    svg = bandwidth_picture(charts, [title_of(chart) for chart in charts], height=3.9)
    arguments.output.write_text(svg + "\n", encoding="utf-8")
    rows = (
        (title_of(chart), format_size(each.min_bytes), each.name, f"{each.speedup or 1:.2f}")
        for chart in charts
        for each in chart.stretches
    )
    print_table("The README's picture", ("Case", "From", "Runs", "Most predicted speed-up over NCCL"), rows)


if __name__ == "__main__":
    main()
