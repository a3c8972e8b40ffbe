import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from synth.collective import Collective
from synth.errors import InputError
from synth.importers.loading import build
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.solve.choice.pinning import pin, require_pinned
from tests.topology.helpers import EXAMPLES, all_pairs, example, made


def sending(machine, src, dst):
    """One chunk for each time that a pair is listed."""
    collective = Collective(Kind.ALLTOALL, machine.ranks)
    return Schedule.whole("test", collective, Moves.of(0, src, dst, np.asarray(src) * machine.ranks + dst))


def tree(**settings):
    return made(**{"kind": "fat-tree", "nodes_per_leaf": 1, "routing": "pinned"} | settings)


def lane_loads(pinning):
    loads = Counter()
    for share, route in zip(pinning.share, pinning.routes, strict=True):
        loads.update(dict.fromkeys(route.lanes, share))
    return loads


@pytest.mark.parametrize("seed", range(2))
def test_a_permutation_gets_an_uplink_for_each_connection(seed):
    machine = tree(nodes=32, nodes_per_leaf=4, spines=32)
    pinning = pin(machine, sending(machine, np.arange(256), np.random.default_rng(seed).permutation(256)))
    assert max(lane_loads(pinning).values()) == 1


def test_unequal_connections_are_packed_exactly():
    machine, chunks = tree(nodes=2, spines=2), [3, 3, 2, 2, 2]
    pinning = pin(machine, sending(machine, np.arange(5).repeat(chunks), np.arange(8, 13).repeat(chunks)))
    assert np.bincount([route.column for route in pinning.routes], chunks).tolist() == [6, 6]


def test_an_even_exchange_costs_nothing_over_spraying():
    machine = tree(spines=4, planes=2)
    pinning = pin(machine, sending(machine, *all_pairs(machine)))
    assert len(pinning.routes) == 32 * 24 * 2
    assert np.allclose(pinning.cluster.rates_gbs, machine.rates_gbs)


def test_one_connection_gets_one_uplink_of_the_bundle():
    machine = tree(spines=8, oversubscription=4)
    pinning = pin(machine, sending(machine, [0], [8]))
    assert (
        pinning.cluster.rates_gbs[machine.paths(np.array([0]), np.array([8])).shares.indices].min() == 50 / 8
    )


def test_a_plane_with_a_dead_uplink_takes_less_of_each_connection():
    machine = tree(nodes=2, spines=2, planes=2, faults={"plane0/leaf0-spine0": 0})
    pinning = pin(machine, sending(machine, *all_pairs(machine)))
    shares = {(route.plane, round(s, 3)) for route, s in zip(pinning.routes, pinning.share, strict=True)}
    assert shares == {(0, 0.333), (1, 0.667)}


def test_routes_avoid_dead_parts_and_favour_fast_ones():
    faults = {"plane0": 0, "spine1": 0, "leaf0-spine2": 0.5, "node1/nic0/plane2": 0}
    machine = tree(nodes=2, spines=3, planes=3, faults=faults)
    pinning = pin(machine, sending(machine, *all_pairs(machine)))
    assert {route.plane for route, dst in zip(pinning.routes, pinning.dst, strict=True) if dst == 8} == {1}
    assert np.allclose(np.bincount(pinning.src, pinning.share), 8)
    assert {route.spine.split("/")[1] for route in pinning.routes} == {"spine0", "spine2"}
    busiest = max(load / lane.gbs for lane, load in lane_loads(pinning).items())
    assert busiest == pytest.approx(36 / (1.5 * 200 / 9))  # plane 1 takes 36 chunks over a lane and a half


@pytest.mark.parametrize(
    "name", ["custom", "dragonfly", "dragonfly-plus", "rail-optimized", "regions-one-way"]
)
def test_every_fabric_can_be_pinned(name):
    description = example(name).description
    machine = build(replace(description, fabric=replace(description.fabric, routing="pinned")))
    pinning = pin(machine, sending(machine, *all_pairs(machine)))
    assert len(pinning.routes) == machine.ranks * (machine.ranks - 8)
    assert np.allclose(pinning.cluster.rates_gbs, machine.rates_gbs, rtol=0.1)


def test_hints_are_written_as_stored(tmp_path):
    machine = example("pinned")
    pin(machine, sending(machine, [0, 0, 0], [1, 8, 16])).write(tmp_path / "hints.json")
    stored = Path(__file__).parents[1] / "stored" / "hints.json"
    ours, theirs = (
        json.loads(re.sub(r"spine\d", "spine", p.read_text())) for p in (tmp_path / "hints.json", stored)
    )
    assert ours == theirs


def test_hints_need_pinned_routing():
    with pytest.raises(InputError, match='routing = "pinned"'):
        require_pinned(made())


def test_plan_writes_hints_that_avoid_the_dead_spine(run, tmp_path):
    file = EXAMPLES[0].with_name("pinned.toml")
    assert run("plan", file, "alltoall", "--size", "1GB", "--hints", tmp_path / "hints.json").exit_code == 0
    used = {
        (row["plane"], row["spine"])
        for row in json.loads((tmp_path / "hints.json").read_text())["connections"]
    }
    assert (0, "spine2") in used
    assert (1, "spine2") not in used
