"""`probe judge` on simulated faults, and `place` against the sorted list and exhaustive search."""

from __future__ import annotations

import itertools
import random
import time

import numpy as np
from measure import print_details, print_table

from synth.fleet.diagnosis import diagnose
from synth.fleet.placement import place
from synth.fleet.probe_rounds import plan_probes
from synth.importers.loading import build
from synth.topology.schema import Description, Fabric

TRIALS = 100
PROBED = {
    "rail-optimized, spray": Fabric(),
    "rail-only, ecmp": Fabric(kind="rail-only", routing="ecmp"),
    "fat tree, spray": Fabric(kind="fat-tree"),
    "rail-optimized, pinned": Fabric(routing="pinned"),
    "2 pods, pinned": Fabric(nodes_per_leaf=16, nodes_per_pod=32, oversubscription=2, routing="pinned"),
    "4 planes, pinned": Fabric(planes=4, routing="pinned"),
}
PODS = Fabric(nodes_per_leaf=8, nodes_per_pod=32, oversubscription=4, leaf_oversubscription=2)
SIZES = [(8, 4, 8), (8, 16, 1), (1, 4, 64), (2, 8, 16), (16, 4, 4)]


def probe_row(name: str, fabric: Fabric) -> list[object]:
    """0 to 3 faults with 0 to 70% left, in NICs, nodes, leaves, spines or uplinks; normal noise of 5%."""
    cluster, start = build(Description(node="ndv4", nodes=64, fabric=fabric)), time.process_time()
    rounds = plan_probes(cluster)
    plan_s, probes = time.process_time() - start, [probe for own in rounds for probe in own]
    tests: dict[str, dict[str, list[int]]] = {kind: {} for kind in ("nic", "node", "switch", "link")}
    for test, probe in enumerate(probes):
        for part in (part for part in probe.headroom if part.kind in tests):
            tests[part.kind].setdefault(part.name, []).append(test)
    kinds, rng = ["nic", *(kind for kind in tests if tests[kind])], np.random.default_rng(0)
    planted = missed = wrong = 0
    start = time.process_time()
    for trial in range(TRIALS):
        share, faults = np.ones(len(probes)), {}
        while len(faults) < trial % 4:
            own = tests[rng.choice(kinds)]
            part = str(rng.choice(list(own)))
            if not any(set(own[part]) <= other or set(own[part]) >= other for other in faults.values()):
                faults[part] = set(own[part])  # one inside another could not be seen
                share[own[part]] = np.minimum(share[own[part]], rng.choice([0, 0.3, 0.5, 0.7, 0.7]))
        gbs = share * rng.normal(1, 0.05, len(probes)) * [probe.expected_gbs for probe in probes]
        found = diagnose(cluster, probes, list(enumerate(gbs))).faults
        accused = {name for fault in found for name in (fault.part.name, *fault.alternatives)}
        planted += len(faults)
        missed, wrong = missed + len(faults.keys() - accused), wrong + len(accused - faults.keys())
    judge_s = (time.process_time() - start) / TRIALS
    return [name, len(probes), len(rounds), f"{plan_s:.2f}", f"{judge_s:.2f}", planted, missed, wrong]


def place_row(nodes: int, tensor: int, pipeline: int, expert: int) -> list[object]:
    """128 shuffled hosts out of `nodes` in 4 pods."""
    fabric = PODS if nodes == 128 else Fabric(nodes_per_leaf=12, nodes_per_pod=48, oversubscription=4)
    cluster = build(Description(node="ndv5", nodes=nodes, fabric=fabric))
    chosen = random.Random(0).sample(range(nodes), 128)
    sizes, start = {"tp": tensor, "pp": pipeline, "ep": expert}, time.process_time()
    found = place(cluster, [f"node{node}" for node in chosen], **sizes)
    cpu_s = time.process_time() - start
    in_order = place(cluster, [f"node{node}" for node in sorted(chosen)], **sizes)
    gains = [f"{other.given_time_us / found.time_us:.2f}x" for other in (found, in_order)]
    return [f"128 of {nodes}", tensor, pipeline, expert, f"{cpu_s:.2f}", *gains]


def exhaustive_row(pipeline: int, expert: int, trials: int = 20) -> list[object]:
    """8 hosts out of 16 under 4 leaves, against all 40,320 orders."""
    fabric = Fabric(kind="fat-tree", nodes_per_leaf=4, oversubscription=2)
    cluster = build(Description(node="ndv5", nodes=16, fabric=fabric))
    orders, matches = np.array(list(itertools.permutations(range(8)))), 0

    def spread(leaves: np.ndarray) -> np.ndarray:
        groups, stage = np.sort(leaves.reshape(len(leaves), -1, expert)), 8 // pipeline
        apart = (leaves[:, stage:] != leaves[:, :-stage]).sum(axis=1)
        return 100 * (np.diff(groups) != 0).sum(axis=(1, 2)) + apart

    for seed in range(trials):
        chosen = np.array(random.Random(seed).sample(range(16), 8))
        hosts = place(cluster, [f"node{n}" for n in chosen], tp=8, pp=pipeline, ep=expert).hosts
        placed = np.array([[int(host.removeprefix("node")) for host in hosts]])
        matches += int(spread(placed // 4)[0] == spread(chosen[orders] // 4).min())
    return [pipeline, expert, f"{matches} of {trials}"]


def main() -> None:
    print_table(
        f"probe judge: {TRIALS} simulated runs on 64 ndv4 nodes, with 5% noise and up to three faults",
        ["Fabric", "Tests", "Rounds", "Plan, CPU s", "Judge, CPU s", "Planted", "Missed", "Wrongly accused"],
        (probe_row(name, fabric) for name, fabric in PROBED.items()),
    )
    for nodes, show in ((128, print_table), (192, print_details)):
        show(
            "place: 128 shuffled ndv5 hosts in 4 pods",
            ["Hosts", "tp", "pp", "ep", "CPU s", "Predicted gain on the shuffled list", "On the sorted list"],
            (place_row(nodes, *sizes) for sizes in SIZES),
        )
    print_details(
        "place: 8 hosts against exhaustive search",
        ["pp", "ep", "As few leaves, and as close, as the best order"],
        (exhaustive_row(*sizes) for sizes in ((2, 2), (2, 4), (4, 2), (4, 1), (1, 4))),
    )


if __name__ == "__main__":
    main()
