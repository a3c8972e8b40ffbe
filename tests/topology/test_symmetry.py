import itertools
import random

import pytest

from synth.importers.loading import cluster
from tests.topology.helpers import example, linked, made


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({}, (1, 4, 8)),
        ({"kind": "rail-only"}, (1, 4, 8)),
        ({"nodes": 6, "nodes_per_pod": 3}, (1, 2, 3, 8)),
        ({"nodes": 6, "nodes_per_pod": 4}, (3, 2, 8)),
        ({"node": "p4d"}, (1, 4, 4, 2)),
        ({"node": "dgx1", "nodes": 3}, (2, 3, 2, 2)),
        ({"node": "mi250", "nodes": 1}, (4, 2, 2)),
        ({"node": "gb200", "nodes": 36}, (1, 2, 18, 4)),
        ({"faults": {"node1/nic3": 0}}, (32,)),
        ({"faults": {"node1": 0}}, (1, 3, 8)),
        ({"faults": {"leaf3": 0}}, (8, 4)),
        ({"faults": {"plane1": 0, "spine0": 0.5}, "planes": 4}, (1, 4, 8)),
        ({"ranks": "0,8,16,24"}, (1, 4)),
        ({"ranks": "0-2,8-10"}, (1, 2, 3)),
        ({"ranks": "0-8"}, (9,)),
    ],
)
def test_generated_clusters_keep_all_the_symmetry_they_have(settings, shape):
    assert made(**settings).symmetry.grid.shape == shape


def test_ranks_of_a_plain_cluster_lie_in_order():
    assert made().symmetry.grid.ravel().tolist() == list(range(32))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ring:6", (1, 6)),
        ("torus:4x3x2", (1, 4, 3, 2)),
        ("mesh:4x6", (6, 2, 2)),
        ("mesh:3x4", (6, 2)),
        ("mesh:3x3", (9,)),
    ],
)
def test_tori_translate_and_meshes_reflect(name, shape):
    assert cluster(name).symmetry.grid.shape == shape


def test_alternating_hosts_shift_within_their_leaves():
    assert example("custom").symmetry.grid[0, :, :, 0].tolist() == [[0, 16, 32, 48], [8, 24, 40, 56]]


def shuffled(gpus, seed):
    return [f"gpu{gpu}" for gpu in random.Random(seed).sample(range(gpus), gpus)]


@pytest.mark.parametrize("seed", range(3))
def test_a_torus_is_found_however_it_is_numbered(seed):
    name = shuffled(24, seed)
    cells = list(itertools.product(range(4), range(6)))
    links = [(name[6 * x + y], name[6 * ((x + 1) % 4) + y], 50) for x, y in cells]
    links += [(name[6 * x + y], name[6 * x + (y + 1) % 6], 25) for x, y in cells]
    assert linked(24, links).symmetry.order == 24


@pytest.mark.parametrize("seed", range(3))
def test_rails_are_found_in_a_link_list_with_nodes_outermost(seed):
    name = shuffled(12, seed)
    links = [(name[g], f"n{g // 4}", 300, "nvlink") for g in range(12)] + [
        (name[g], f"r{g % 4}", 25) for g in range(12)
    ]
    machine = linked(12, links, ["n0", "n1", "n2", "r0", "r1", "r2", "r3"])
    assert (machine.symmetry.order, machine.nodes) == (12, 3)
    assert (
        len(set(machine.node_of_rank[machine.symmetry.grid[0].reshape(-1, machine.symmetry.axes[-1])[:, 0]]))
        == 3
    )


def test_one_slower_link_leaves_only_a_reflection():
    links = [(f"gpu{g}", f"gpu{(g + 1) % 6}", 25 if g else 10) for g in range(6)]
    assert linked(6, links).symmetry.grid.tolist() == [[0, 1], [2, 5], [3, 4]]


def test_a_hundred_thousand_gpus_need_no_table():
    machine = cluster("ndv4", nodes=16384)
    assert machine.symmetry.grid.shape == (1, 16384, 8)
    assert machine.links.orbit.max() == 5
    assert len(machine.neighbours(70_000)) == 131_071
