"""What the solver and the cost model rely on, on every kind of cluster."""

import numpy as np
import pytest

from synth.importers.loading import cluster
from synth.topology import catalogue
from synth.topology.model import LinkKind
from tests.topology.helpers import EXAMPLES, all_pairs, example, made, random_link_list

CLUSTERS = {
    **{name: lambda name=name: made(name, 2) for name in catalogue.names()},
    **{f"one {name}": lambda name=name: made(name, 1) for name in ("dgx1", "ndv2", "ncv4", "mi250")},
    **{name: lambda name=name: cluster(name) for name in ("ring:7", "mesh:4x3", "mesh:4x4", "torus:2x3x4")},
    **{path.stem: lambda path=path: cluster(path) for path in EXAMPLES},
    **{f"random {seed}": lambda seed=seed: random_link_list(seed) for seed in range(20)},
    "uneven pods": lambda: made(nodes=6, nodes_per_pod=4, nodes_per_leaf=2, oversubscription=2),
    "uneven dragonfly": lambda: made("p4d", 7, kind="dragonfly", nodes_per_pod=3, nodes_per_leaf=1),
    "dead router link": lambda: made(
        "p4d", 6, {"leaf0-leaf1": 0}, kind="dragonfly", nodes_per_pod=3, nodes_per_leaf=1
    ),
    "one dragonfly group": lambda: made(nodes=3, kind="dragonfly"),
    "slow lone GPU": lambda: made("ncv4-1gpu", 3, {"node1": 0.5}),
    "rail-only pods": lambda: made("dgx1", 4, kind="rail-only", nodes_per_pod=2),
    "two planes": lambda: made(nodes=4, planes=2, attachment="nic-per-plane", nodes_per_pod=2),
    "dead rail": lambda: made(faults={"leaf3": 0}),
    "unlike outages": lambda: made(faults={f"leaf{leaf}-spine{leaf // 4}": 0 for leaf in range(8)}),
    "dead links": lambda: made("mi300x", 2, {"node0/gpu0-gpu1": 0, "node1/gpu0-gpu1": 0}),
    "nine": lambda: made(nodes=2, ranks="0-8"),
    "one per node": lambda: made(ranks="1-31:8", kind="rail-only"),
    "halves": lambda: made("dgx1", 3, ranks="20-23,4-7"),
    "two domains": lambda: made("gb200", 6, {"node1/gpu2-nvswitch": 0}, nodes_per_domain=4),
    "custom subset": lambda: cluster(example("custom"), nodes=4),
}


@pytest.fixture(scope="module", params=CLUSTERS)
def case(request):
    machine = CLUSTERS[request.param]()
    return machine, *all_pairs(machine), machine.paths(*all_pairs(machine))


def test_shifts_map_paths_and_links_onto_themselves(case):
    machine, src, dst, paths = case
    symmetry, orbit = machine.symmetry, machine.links.orbit
    assert sorted(symmetry.grid.ravel()) == list(range(machine.ranks))
    weight = np.random.default_rng(0).random(len(src))
    load, total = paths.shares.T @ weight, 0
    for shift in np.arange(symmetry.order):
        moved = symmetry.apply(shift, src) * machine.ranks + symmetry.apply(shift, dst)
        assert np.array_equal(paths.reachable[moved], paths.reachable)
        assert np.allclose(paths.latency_us[moved], paths.latency_us)
        total = total + paths.shares.T @ np.bincount(moved, weight)
    assert np.allclose(total, (np.bincount(orbit, load) * symmetry.order / np.bincount(orbit))[orbit])
    assert np.allclose(machine.rates_gbs, (np.bincount(orbit, machine.rates_gbs) / np.bincount(orbit))[orbit])


def test_the_way_back_is_the_way_there(case):
    machine, src, dst, paths = case
    back = paths.shares[dst * machine.ranks + src][:, np.arange(len(machine.rates_gbs)) ^ 1]
    assert abs(back - paths.shares).max() < 1e-12


def test_paths_use_live_links_and_no_other_gpu(case):
    machine, src, dst, paths = case
    used, links, vertex = paths.shares.tocoo(), machine.links, machine.machine.vertex_of_rank
    assert machine.rates_gbs[used.col].min() > 0
    for ends, rank in ((links.tail, src), (links.head, dst)):
        on_gpu = np.isin(ends[used.col], vertex)
        assert np.array_equal(ends[used.col][on_gpu], vertex[rank[used.row]][on_gpu])
    if machine.machine.network:
        assert not np.any(
            (paths.kind == LinkKind.NETWORK) & (machine.node_of_rank[src] == machine.node_of_rank[dst])
        )


def test_every_byte_leaves_once_and_no_switch_keeps_any(case):
    machine, src, dst, paths = case
    used, links, graph = paths.shares.tocoo(), machine.links, machine.machine
    net = np.zeros((len(src), graph.vertices))
    np.add.at(net, (used.row, links.tail[used.col]), used.data)
    np.add.at(net, (used.row, links.head[used.col]), -used.data)
    assert np.allclose(net.clip(0).sum(axis=1), paths.reachable & (src != dst))
    assert np.allclose(np.delete(net, np.union1d(graph.vertex_of_rank, graph.nic_vertex_of_rank), axis=1), 0)


def test_levels_nest_and_their_capacities_bound_any_traffic(case):
    machine, src, dst, paths = case
    for inner, outer in zip(machine.levels, machine.levels[1:], strict=False):
        assert len(set(zip(inner.group, outer.group, strict=True))) == len(inner.capacity_gbs)
        assert 1 < len(outer.capacity_gbs) < len(inner.capacity_gbs)
    alive = machine.rates_gbs > 0
    for level in machine.levels:
        leaving = (level.group[src] == 0) & (level.group[dst] != 0) & paths.reachable
        time = ((paths.shares.T @ leaving)[alive] / machine.rates_gbs[alive]).max()
        assert leaving.sum() / time <= level.capacity_gbs[0] * (1 + 1e-9)


def test_neighbours_are_the_reachable_ranks(case):
    machine, _, _, paths = case
    assert machine.neighbours(0).tolist() == np.flatnonzero(paths.reachable[: machine.ranks])[1:].tolist()
