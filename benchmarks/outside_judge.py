"""The price of groups that share a fabric, against SimGrid's replay of the same schedules.

Needs Debian's python3-simgrid. Both sides leave out all software: only rates and the wires' latency count.
"""

from __future__ import annotations

import json
import random
import statistics
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from measure import print_table

import synth
from synth.importers.loading import build
from synth.jobs.arrangement import Arrangement
from synth.jobs.joint import Fabric as Jobs
from synth.jobs.layout import Layout
from synth.jobs.model import Call, Job
from synth.jobs.options import Workshop
from synth.jobs.sharing import ALONE
from synth.topology.schema import Description, Fabric

REPLAY = ["/usr/bin/python3", Path(__file__).with_name("_replay.py")]
NO_SOFTWARE = {f"{kind}.{cost}": 0.0 for kind in ("nvlink", "network") for cost in ("hop_us", "message_us")}
SLICES = 16


def shared_fabric(rng):
    fabric = Fabric(
        kind=rng.choice(["fat-tree", "rail-optimized", "dragonfly+"]),
        nodes_per_leaf=2,
        nodes_per_pod=4,
        leaf_oversubscription=rng.choice([1, 2, 4]),
        oversubscription=rng.choice([1, 2, 4]),
    )
    faults = {f"node{rng.randrange(8)}/nic{rng.randrange(4)}": 0.5} if rng.random() < 0.3 else {}
    node = rng.choice(["ndv4", "ndv5", "p4d"])
    return build(Description(node=node, nodes=8, fabric=fabric, faults=faults, constants=NO_SOFTWARE))


def planned(rng, cluster, hosts):
    """All data-parallel groups of a job on these hosts, each with the solver's schedule."""
    ranks = (8 * np.array(hosts)[:, None] + np.arange(8)).ravel()
    kind = rng.choice(["allgather", "reducescatter", "allreduce", "alltoall"])
    groups = Layout.of({"tp": rng.choice([4, 8])}, len(ranks)).groups("dp")
    call = Call(kind, groups, 16 << rng.choice([20, 22, 24]))
    job = Arrangement(
        Workshop(("schedule",), "low", lambda *_: None), Job("", len(ranks), (call,)), cluster, ranks
    )
    siblings = job.siblings(call)
    options = siblings.plan_options(*call.priced_as, call.dtype, ALONE)
    best = min(options, key=lambda option: siblings.price(option, *call.priced_as, ALONE).time_us)
    return replace(job, options=(best,))


def transfers(job):
    """Each with the earlier transfers that bring its chunks to its sender."""
    (call,), listed = job.job.calls, []
    for shape, plan in job.options[0].plans.items():
        schedule = plan._compiled.schedule.expanded
        moves, chunk_bytes = schedule.moves, call.size_bytes / schedule.collective.buffer_chunks
        first, transfer = moves.transfers()
        bringing, earlier = defaultdict(list), [set() for _ in first]
        for step, src, dst, chunk, own in np.column_stack([*moves.columns[:4], transfer]).tolist():
            earlier[own] |= {other for when, other in bringing[src, chunk] if when < step}
            bringing[dst, chunk].append((step, own))
        for members in job.ranks[call.groups[shape.rows]]:
            names, start = [job.cluster.rank_name(rank) for rank in members], len(listed)
            for row, chunks, before in zip(first, np.bincount(transfer), earlier, strict=True):
                ends = names[moves.src[row]], names[moves.dst[row]]
                listed.append([*ends, chunks * chunk_bytes, [start + other for other in before]])
    return {"slices": SLICES, "transfers": listed}


def errors(seed, count, folder):
    """For each job: how far from SimGrid our price is, and how far it would be for one group alone."""
    rng = random.Random(seed)
    cluster, hosts = shared_fabric(rng), rng.sample(range(8), 8)
    jobs = Jobs([planned(rng, cluster, hosts[start::count]) for start in range(count)])
    synth.export(cluster, folder / "platform.xml")
    given = json.dumps([transfers(job) for job in jobs.jobs])
    replayed = subprocess.run(
        [*REPLAY, folder / "platform.xml"], input=given, capture_output=True, text=True, check=True
    )
    prices = [job.prices(load)[0] for job, load in zip(jobs.jobs, jobs.loads, strict=True)]
    return [
        (abs(price.time_us / time_us - 1), abs(price.alone_us / time_us - 1))
        for price, time_us in zip(prices, json.loads(replayed.stdout), strict=True)
    ]


def row(name, fabrics, jobs, folder):
    shared, alone = zip(
        *(each for seed in range(fabrics) for each in errors(seed, jobs, folder)), strict=True
    )
    figures = (
        statistics.median(shared),
        statistics.quantiles(shared, n=10)[-1],
        max(shared),
        statistics.median(alone),
    )
    return [name, fabrics, *(f"{figure:.1%}" for figure in figures)]


def main():
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            "Predicted link times against SimGrid, 64 GPUs, 16 to 256 MiB",
            [
                "Sharing",
                "Fabrics",
                "Median difference",
                "9 in 10 within",
                "Largest",
                "Median, were sharing ignored",
            ],
            (row(*case, Path(folder)) for case in (("Sibling groups", 50, 1), ("Those of two jobs", 20, 2))),
        )


if __name__ == "__main__":
    main()
