"""SCCL's points on a DGX-1 and TACOS's allgathers on meshes and tori, as whole commands."""

import json
import math
import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np
from measure import print_details, print_table, run_synth

# The peers' own CPU seconds on one core: microsoft/msccl-tools@030a750 and astra-sim/tacos@1811f1f.
SCCL = [
    ("allgather", (1, 2, 2), "feasible", 0.4),
    ("allgather", (2, 2, 3), "feasible", 0.8),
    ("allgather", (3, 4, 4), "feasible", 1.4),
    ("allgather", (4, 5, 5), "feasible", 3.8),
    ("allgather", (5, 6, 6), "feasible", 9.0),
    ("allgather", (6, 7, 7), "feasible", 29.4),
    ("allgather", (6, 3, 7), "feasible", 25.4),
    ("allgather", (1, 1, 1), "infeasible", 0.4),
    ("allgather", (3, 2, 4), "infeasible", 1.4),
    ("alltoall", (1, 2, 3), "feasible", 6.7),
    ("alltoall", (1, 3, 3), "feasible", 8.3),
    ("alltoall", (3, 2, 8), "unsolved", "over 120"),
    ("alltoall", (3, 8, 8), "unsolved", "over 120"),
    ("alltoall", (1, 2, 2), "infeasible", 3.4),
    ("broadcast", (6, 3, 3), "feasible", 0.4),
    ("broadcast", (12, 4, 4), "feasible", 1.5),
    ("broadcast", (18, 5, 5), "feasible", 21.4),
    ("gather", (6, 3, 7), "feasible", 8.5),
    ("gather", (6, 7, 7), "feasible", 9.0),
]
TACOS = [
    ("mesh:8x8", 32, 0.02),
    ("mesh:16x16", 128, 1.1),
    ("torus:8x8", 17, 0.01),
    ("torus:16x16", 65, 0.8),
    ("torus:32x32", 258, 70),
    ("torus:8x8x4", 43, 0.5),
    ("torus:16x8x8", 171, 57),
]


def sccl_rows():
    for kind, (chunks, steps, rounds), verdict, seconds in SCCL:
        point = "--chunks", chunks, "--steps", steps, "--rounds", rounds
        run = run_synth("frontier", "dgx1", kind, *point, "--json", check=False)
        ours = run.json[0]["status"], f"{run.cpu_s:.2f}", f"{run.peak_mb:.0f}"
        yield kind, f"{chunks}, {steps}, {rounds}", *ours, verdict, seconds


def sccl_summary(points):
    for kind, rows in groupby(points, key=lambda row: row[0]):
        _, _, ours, cpu_s, _, theirs, seconds = zip(*rows, strict=True)
        solved = [at for at, verdict in enumerate(theirs) if verdict != "unsolved"]
        peer = len(solved), sum(ours[at] != theirs[at] for at in solved), max(seconds[at] for at in solved)
        yield kind, len(ours), len(ours) - ours.count("unknown"), max(cpu_s, key=float), *peer


def replay(plan, wraps, shape):
    """The slots that a stored allgather needs, found without any of synth's code."""
    ranks, axes = plan["ranks"], plan["symmetry"]["axes"]
    assert (plan["collective"], plan["split"], ranks) == ("allgather", 1, math.prod(shape))
    grid = np.reshape(plan["symmetry"].get("grid", range(ranks)), (-1, *axes))
    images = np.empty((math.prod(axes), ranks), int)
    for image, shift in zip(images, np.ndindex(*axes), strict=True):
        image[grid] = np.roll(grid, (0, *shift), range(grid.ndim))
    step, held, slots = np.array(plan["moves"]["step"]), np.eye(ranks, dtype=bool), 0
    columns = [np.array(plan["moves"][name]) for name in ("src", "dst", "chunk")]
    for now in np.unique(step):
        src, dst, chunk = (images[:, column[step == now]].ravel() for column in columns)
        apart = abs(np.subtract(np.unravel_index(src, shape), np.unravel_index(dst, shape))).T
        assert (np.minimum(apart, shape - apart if wraps else apart).sum(axis=1) == 1).all(), "no such link"
        assert held[src, chunk].all(), "a chunk leaves before it arrives"
        held[dst, chunk] = True
        slots += np.unique(src * ranks + dst, return_counts=True)[1].max()
    assert held.all(), "a chunk never arrives"
    return slots


def tacos_rows(folder):
    (folder / "sketch.toml").write_text("format = 1\nchunks = 1\n")
    for graph, slots, seconds in TACOS:
        options = "--target", "schedule", "--sketch", folder / "sketch.toml", "-o", folder / "plan.json"
        run = run_synth("plan", graph, "allgather", "--size", "1GiB", "--ideal", *options, "--json")
        wraps, shape = graph.startswith("torus"), np.array(graph.split(":")[1].split("x"), int)
        ours = replay(json.loads((folder / "plan.json").read_text()), wraps, shape)
        bound = math.ceil((shape.prod() - 1) / (len(shape) * (1 + wraps)))
        yield graph, ours, bound, f"{run.cpu_s:.2f}", slots, seconds


def main():
    header = (
        "Collective",
        "Chunks, steps, rounds",
        "Verdict",
        "CPU s",
        "Peak MB",
        "SCCL's verdict",
        "SCCL's s",
    )
    print_details("Each point", header, points := list(sccl_rows()))
    header = (
        "Collective",
        "Points",
        "Decided",
        "Most CPU s",
        "Decided by SCCL",
        "Verdicts that differ",
        "Its most s",
    )
    print_table("Exact points on a DGX-1", header, sccl_summary(points))
    with tempfile.TemporaryDirectory() as folder:
        header = "Graph", "Slots", "Lower bound", "CPU s", "TACOS's slots", "TACOS's s"
        print_table("Allgather in time slots, one chunk per rank", header, tacos_rows(Path(folder)))


if __name__ == "__main__":
    main()
