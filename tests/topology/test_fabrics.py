import numpy as np
import pytest

from synth.errors import TopologyError
from synth.importers.loading import cluster
from synth.topology.model import LinkKind
from synth.topology.summary import switches_and_ports
from tests.topology.helpers import capacities, example, made, path, rates


def test_rail_optimized_crosses_one_three_or_five_switches():
    machine = example("rail-optimized")
    assert [len(path(machine, 0, dst)) - 1 for dst in (8, 9, 16, 32)] == [1, 3, 3, 5]
    found = capacities(machine.ideal())
    assert (found["leaf"], found["pod"]) == ([800] * 4, [800] * 2)


@pytest.mark.parametrize("name", ["rail-only", "planes-nic-per-plane"])
def test_nothing_joins_separate_rails(name):
    machine = example(name)
    assert machine.neighbours(3).tolist() == [0, 1, 2, 4, 5, 6, 7, 11, 19, 27]


def test_oversubscription_without_pods_is_that_of_the_leaves():
    assert capacities(example("fat-tree").ideal())["leaf"] == [100, 100]
    assert rates(made(nodes=2, nodes_per_pod=32, oversubscription=4))["leaf0 -> spine[0-1]"] == 50


def test_a_bundle_knows_its_width():
    machine = made(planes=4)
    width = {machine.link_name(link): width for link, width in enumerate(machine.links.width)}
    assert [width[name] for name in path(machine, 0, 9)] == [4, 4, 16, 16]
    assert width["node0/gpu0 -> node0/nvswitch"] == 1


def test_a_dragonfly_route_is_local_global_local():
    machine = example("dragonfly")
    assert list(path(machine, 0, 8))[2:] == ["leaf0 -> leaf1"]
    far = path(machine, 0, 24)
    assert [far[name] for name in ("leaf0 -> leaf1", "pod0 -> pod1", "leaf2 -> leaf3")] == [0.5, 1, 0.5]
    assert "spine[0-1] -> spine[2-3]" in path(example("dragonfly-plus"), 0, 16)


def test_a_domain_spans_the_trays_of_a_rack():
    machine = example("nvl72")
    assert machine.paths(np.zeros(2, int), np.array([71, 72])).kind.tolist() == [
        LinkKind.NVLINK,
        LinkKind.NETWORK,
    ]
    assert [level.name for level in machine.levels] == ["gpu", "domain"]


def test_long_links_carry_their_transport():
    pairs = np.zeros(2, int), np.array([8, 16])
    acknowledged, one_way = (example(f"regions-{name}").paths(*pairs) for name in ("acknowledged", "one-way"))
    assert (acknowledged.window_bytes.tolist(), acknowledged.one_way.tolist()) == (
        [np.inf, 16 << 20],
        [False] * 2,
    )
    assert (one_way.window_bytes.tolist(), one_way.one_way.tolist()) == ([np.inf] * 2, [False, True])
    assert one_way.latency_us[0] < 100 < 5000 < one_way.latency_us[1]
    assert capacities(example("regions-one-way").ideal())["region"] == [50, 50]


def test_a_custom_fabric_spreads_over_its_spines():
    machine = example("custom")
    assert len(path(machine, 0, 17)) == 2
    assert path(machine, 0, 8)["left -> spine1"] == 0.5
    assert machine.hosts[:2] == ("gpu-01", "gpu-02")


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"nodes": 128, "nodes_per_leaf": 32}, (32 + 16, 3 * 1024)),  # NVIDIA's SuperPOD
        ({"nodes": 512, "nodes_per_leaf": 32, "nodes_per_pod": 128}, (128 + 128 + 64, 5 * 4096)),
        ({"nodes": 64, "kind": "rail-only"}, (8, 512)),
        ({"nodes": 1024, "kind": "rail-only"}, (8 * 48, 3 * 8192)),
        ({"nodes": 1024}, (640, 5 * 8192)),
        ({"nodes": 16384, "kind": "fat-tree", "radix": 512, "planes": 8}, (8 * 768, 8 * 3 * 131072)),  # MRC
    ],
)
def test_switch_and_port_counts(settings, counts):
    assert switches_and_ports(made("dgx-h100", **settings)) == counts


def test_a_gpu_with_a_dead_nic_reaches_only_its_node():
    machine = made(faults={"node1/nic3": 0})
    assert machine.neighbours(11).tolist() == [8, 9, 10, 12, 13, 14, 15]
    assert capacities(machine)["node"] == [200, 175, 200, 200]
    assert machine.healthy().digest() == made().digest() != machine.digest()


@pytest.mark.parametrize(
    ("fault", "changed"),
    [
        ("node1/nic2", {"node1/nic2 -> leaf2": 0}),
        ("node1/nic2/plane1", {"node1/nic2 -> leaf2": 12.5}),
        ("leaf2-spine1", {"leaf2 -> spine[0-1]": 25}),
        ("plane0/spine1-leaf2", {"leaf2 -> spine[0-1]": 37.5}),
        ("spine0", {f"leaf{leaf} -> spine[0-1]": 25 for leaf in range(8)}),
        (
            "plane1/leaf2",
            {"leaf2 -> spine[0-1]": 25, "node0/nic2 -> leaf2": 12.5, "node1/nic2 -> leaf2": 12.5},
        ),
        ("node0/nvswitch-gpu1", {"node0/gpu1 -> node0/nvswitch": 0}),
    ],
)
def test_a_fault_slows_just_its_part(fault, changed):
    before, after = rates(made(nodes=2, planes=2)), rates(made(nodes=2, planes=2, faults={fault: 0}))
    assert {name: after[name] for name in list(after)[::2] if after[name] != before[name]} == changed


def test_a_dead_plane_takes_its_share_or_its_rail():
    assert capacities(made(planes=8, faults={"plane5": 0}))["gpu"] == [300 + 25 * 7 / 8] * 32
    machine = made(planes=8, attachment="nic-per-plane", faults={"plane5": 0})
    assert capacities(machine)["gpu"][:8] == [325] * 5 + [300] + [325] * 2


def test_nics_with_no_live_plane_in_common_cannot_talk():
    machine = made(planes=2, faults={"node0/nic0/plane0": 0, "node1/nic0/plane1": 0})
    assert machine.paths(np.zeros(2, int), np.array([8, 16])).reachable.tolist() == [False, True]


def test_a_dead_gpu_link_falls_back_to_pcie_or_to_a_relay():
    assert path(made("ndv2", 1, {"gpu0-gpu1": 0}), 0, 1) == {"gpu0 -> cpu0": 1, "cpu0 -> gpu1": 1}
    assert path(made("mi300x", 2, {"node1/gpu0-gpu1": 0}), 8, 9) == {}


def test_drained_nodes_and_ranks_renumber():
    machine = made(faults={"node1": 0})
    assert (machine.ranks, machine.hosts, machine.rank_name(8)) == (
        24,
        ("node0", "node2", "node3"),
        "node2/gpu0",
    )
    assert machine.healthy() is machine
    assert cluster("ndv4", nodes=2, ranks=[9, 0]).gpu_of_rank.tolist() == [9, 0]
    assert capacities(made(ranks="0-8")) == {"gpu": [325] * 9, "node": [200, 25]}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"ranks": "0,9", "kind": "rail-only"}, r"Rank 1 \(node1/gpu1\).* rank 0 \(node0/gpu0\)"),
        ({"node": "dgx1", "ranks": "0,5"}, r"node0/gpu0.*node0/gpu5"),
        ({"node": "ndv2", "faults": {"node2/nic0": 0}}, r"Rank 16 \(node2/gpu0\)"),
        ({"nodes": 1, "faults": {"gpu3-nvswitch": 0}}, r"Rank 3 \(gpu3\)"),
        ({"nodes_per_pod": 2, "faults": {"pod1": 0}}, r"Rank 16 "),
    ],
)
def test_a_pair_that_cannot_talk_is_named(settings, named):
    with pytest.raises(TopologyError, match=named):
        made(**settings)


def test_members_relay_for_each_other():
    assert made(ranks="0,1,9", kind="rail-only").neighbours(2).tolist() == [1]
