from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import synth
from synth.costmodel.channels import trees, with_borrowed_nics
from synth.costmodel.stock import stock, stock_curve
from synth.files import data_folder
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.solve.bound import bound
from synth.topology import catalogue
from synth.topology.schema import Description
from tests.costmodel.helpers import GIB, SIZES, on_fabric, random_links, with_values

EVEN_KINDS = [kind for kind in Kind if kind is not Kind.ALLTOALLV]
EXAMPLES = sorted((data_folder("topologies") / "examples").glob("*.toml"))


def assert_above_the_bound(cluster, kinds=EVEN_KINDS):
    for kind in kinds:
        if curve := stock_curve(with_values(cluster, nccl__nvls=0), kind):
            times_us = curve.time_us(SIZES)
            assert np.all(np.isfinite(times_us))
            assert np.all(times_us >= bound(cluster, kind) * SIZES * (1 - 1e-6)), kind


@pytest.mark.parametrize("name", catalogue.names())
def test_every_machine_runs_every_collective_and_none_beats_the_bound(name):
    cluster = synth.cluster(name, nodes=2)
    assert all(stock_curve(cluster, kind) for kind in EVEN_KINDS)
    assert_above_the_bound(cluster, [Kind.ALLGATHER, Kind.ALLREDUCE, Kind.ALLTOALL])


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_no_fabric_lets_it_beat_the_bound(path):
    assert_above_the_bound(synth.cluster(path), [Kind.ALLGATHER, Kind.ALLREDUCE, Kind.ALLTOALL])


@pytest.mark.parametrize("seed", range(12))
def test_no_list_of_links_lets_it_beat_the_bound(seed):
    assert_above_the_bound(random_links(seed))


@pytest.mark.parametrize("kind", [Kind.ALLGATHER, Kind.ALLREDUCE, Kind.ALLTOALL])
@pytest.mark.parametrize("fabric", ["rail-optimized", "rail-only"])
def test_it_is_no_straw_man(kind, fabric):
    cluster = synth.cluster("ndv4", nodes=8, fabric=fabric)
    assert stock_curve(cluster, kind).time_us(8 * GIB) < 1.25 * bound(cluster, kind) * 8 * GIB


@pytest.mark.parametrize(
    ("name", "nodes", "kind", "size", "choice"),
    [
        ("ndv4", 1, "allreduce", 1024, ("ring", "LL")),
        ("ndv4", 1, "allreduce", GIB, ("ring", "Simple")),
        ("ndv4", 16, "allreduce", 1024, ("tree", "LL")),
        ("ndv5", 1, "allreduce", GIB, ("nvls", "Simple")),
        ("ndv5", 2, "allreduce", GIB, ("nvls_tree", "Simple")),
        ("ndv5", 2, "alltoall", GIB, ("p2p", "Simple")),
    ],
)
def test_it_chooses_as_nccl_does(name, nodes, kind, size, choice):
    cluster = synth.cluster(name, nodes=nodes)
    forced = stock_curve(cluster, Kind(kind), algorithm=choice[0], protocol=Protocol(choice[1]))
    assert stock(cluster, Kind(kind)).choice(cluster, size) == choice
    assert stock_curve(cluster, Kind(kind)).time_us(size) == forced.time_us(size)


def test_pat_serves_one_rank_per_node():
    cluster = synth.cluster("ndv5", nodes=64, ranks=range(0, 512, 8))
    assert stock(cluster, Kind.ALLGATHER).choice(cluster, 1 << 20)[0] == "pat"
    assert stock_curve(synth.cluster("ndv5", nodes=2), Kind.ALLGATHER, algorithm="pat") is None


def test_only_a_sum_in_the_switch_beats_the_bound():
    cluster = synth.cluster("ndv5")
    bounds_us = [bound(each, Kind.ALLREDUCE) * GIB for each in (cluster, with_values(cluster, nccl__nvls=0))]
    assert bounds_us[0] < stock_curve(cluster, Kind.ALLREDUCE).time_us(GIB) < bounds_us[1]


@pytest.mark.parametrize(
    ("name", "gpus", "algorithm"),
    [("ndv5", 4, "ring"), ("ndv5", 8, "nvls"), ("gb200", 4, "ring"), ("dgx-b200", 8, "nvls")],
)
def test_four_gpus_are_too_few_heads_for_the_switch(name, gpus, algorithm):
    cluster = synth.cluster(name, ranks=range(gpus))
    assert stock(cluster, Kind.ALLREDUCE).choice(cluster, GIB)[0] == algorithm


def test_small_direct_sends_use_ll_within_a_node_only():
    for nodes, size_bytes, protocol in ((1, 64 << 10, "LL"), (1, 1 << 20, "Simple"), (2, 64 << 10, "Simple")):
        cluster = synth.cluster("ndv5", nodes=nodes)
        assert stock(cluster, Kind.ALLTOALL).choice(cluster, size_bytes) == ("p2p", protocol)


def test_equal_channels_wait_for_a_slow_nic_and_skip_a_dead_one():
    healthy_us, slow_us, dead_us = (
        stock_curve(on_fabric("ndv4", 4, {"node1/nic3": share}), Kind.ALLGATHER).time_us(8 * GIB)
        for share in (1, 0.5, 0)
    )
    assert slow_us / healthy_us == pytest.approx(2, rel=0.05)
    assert dead_us / healthy_us == pytest.approx(8 / 7, rel=0.05)


def large_us(cluster, kind=Kind.ALLGATHER, **options):
    return float(stock_curve(cluster, kind, **options).time_us(8 * GIB))


def test_its_rings_and_trees_follow_the_order_of_the_hosts():
    alternating = synth.cluster(Path(__file__).with_name("nccl-ring-host-order.toml"))
    by_leaf = synth.cluster(alternating, ranks="0-7:2,1-7:2")
    times_us = [
        stock_curve(each, Kind.ALLGATHER, algorithm="ring").time_us(GIB / 4)
        for each in (alternating, by_leaf)
    ]
    assert times_us == pytest.approx([537e3, 135e3], rel=0.01)
    for kind, algorithm in ((Kind.ALLREDUCE, "tree"), (Kind.ALLGATHER, "pat")):
        assert large_us(alternating, kind, algorithm=algorithm) > 1.2 * large_us(
            by_leaf, kind, algorithm=algorithm
        )


def test_the_two_trees_are_nccls():
    pattern = trees(6)
    up = list(zip(pattern.src.tolist(), pattern.dst.tolist(), strict=True))[:10]
    assert up == [(1, 2), (2, 4), (3, 2), (4, 0), (5, 4), (4, 3), (3, 1), (2, 3), (1, 5), (0, 1)]
    assert all(trees(count).leaving(np.arange(count)).max() <= 1 for count in range(2, 40))


def test_it_ranks_its_choices_without_knowing_the_fabric():
    free, narrow = (on_fabric("ndv4", 8, nodes_per_leaf=2, oversubscription=ratio) for ratio in (1, 16))
    assert large_us(narrow) > 4 * large_us(free)
    assert np.array_equal(*(stock(each, Kind.ALLREDUCE).expected_us for each in (free, narrow)))


def test_all_nodes_keep_as_many_channels_as_the_poorest():
    both = on_fabric("ndv4", 4, {"node1/nic3": 0, "node2/nic5": 0.5})
    assert large_us(both) / large_us(on_fabric("ndv4", 4)) == pytest.approx(2 * 8 / 7, rel=0.05)


def test_separate_rails_serve_only_where_every_node_has_them():
    dead = {"node1/nic3": 0, "node2/nic5": 0}
    joined, apart = (
        large_us(on_fabric("ndv4", 4, dead, kind=kind)) for kind in ("rail-optimized", "rail-only")
    )
    assert apart / joined == pytest.approx(7 / 6, rel=0.02)


def test_nics_that_are_slower_by_design_get_fewer_channels():
    def with_nics(*rates):
        node = replace(catalogue.node("ndv4"), nic_bandwidth=tuple(f"{rate} Gb/s" for rate in rates))
        return large_us(synth.cluster(Description(node=node, nodes=4)))

    even_us = with_nics(*[200] * 8)
    assert with_nics(*[200] * 4, *[100] * 4) / even_us == pytest.approx(8 / 6, rel=0.05)
    assert with_nics(*[200] * 7, 25) / even_us == pytest.approx(8 / 7, rel=0.05)


def test_gpus_that_share_a_nic_get_all_of_it():
    cluster = synth.cluster("ncv4", nodes=2)
    assert large_us(cluster) < 1.05 * 7 / 8 * 8 * GIB / (1e4 * cluster.constant("network.efficiency"))


@pytest.mark.parametrize("kind", [Kind.ALLGATHER, Kind.ALLTOALL])
def test_a_group_waits_only_for_its_own_nics_and_borrows_for_a_dead_one(kind):
    def group_us(faults):
        cluster = on_fabric("ndv5", 4, faults)
        return large_us(synth.cluster(cluster, ranks=with_borrowed_nics(cluster, range(3, 32, 8))), kind)

    assert group_us({"node1/nic4": 0.5}) == group_us({})
    assert group_us({"node1/nic3": 0}) == pytest.approx(group_us({}), rel=0.01)
    assert group_us({"node1/nic3": 0, "node1/nic2": 0.5}) == pytest.approx(2 * group_us({}), rel=0.05)
    assert with_borrowed_nics(on_fabric("ndv5", 2, {"node1/nic3": 0}), [3, 11, 12]).tolist() == [3, 11, 12]


def test_it_suffers_from_hashed_routing_too():
    hashed, sprayed = (on_fabric("ndv4", 16, nodes_per_leaf=4, routing=how) for how in ("ecmp", "spray"))
    times_us = [stock_curve(hashed, Kind.ALLTOALL, queue_pairs=count).time_us(GIB) for count in (1, 4)]
    assert times_us[0] > times_us[1] > stock_curve(sprayed, Kind.ALLTOALL).time_us(GIB)


def test_direct_sends_cross_at_most_one_gpu():
    assert stock_curve(synth.cluster("dgx1"), Kind.ALLTOALL)
    assert stock_curve(synth.cluster("ring:8"), Kind.ALLTOALL) is None
    assert stock_curve(synth.cluster("ring:8"), Kind.ALLGATHER)


def test_direct_sends_prefer_a_scale_up_relay_to_pcie():
    with_pcie, without = (stock_curve(synth.cluster(name), Kind.ALLTOALL) for name in ("ndv2", "dgx1"))
    assert with_pcie.time_us(GIB) == pytest.approx(without.time_us(GIB), rel=0.01)


@pytest.mark.parametrize("name", ["dgx1", "mi250"])
def test_a_relay_within_a_node_never_takes_the_network(name):
    cluster = synth.cluster(name, nodes=2)
    assert stock_curve(cluster, Kind.ALLTOALL).time_us(GIB) < 1.1 * bound(cluster, Kind.ALLTOALL) * GIB


@pytest.mark.parametrize("nodes", [2, 4, 8])
def test_a_scatter_leaves_on_every_rail(nodes):
    cluster = synth.cluster("ndv4", nodes=nodes)
    assert 1 <= stock_curve(cluster, Kind.SCATTER).time_us(GIB) / (bound(cluster, Kind.SCATTER) * GIB) < 1.25


@pytest.mark.parametrize("nodes", [2, 8])
def test_a_gather_waits_only_for_nics_on_the_rail_of_its_root(nodes):
    healthy_us, elsewhere_us, own_us = (
        stock_curve(on_fabric("ndv4", nodes, faults), Kind.GATHER).time_us(GIB)
        for faults in ({}, {"node1/nic3": 0.5}, {"node0/nic0": 0.5})
    )
    assert elsewhere_us == pytest.approx(healthy_us, rel=0.01)
    assert own_us == pytest.approx(2 * healthy_us, rel=0.05)


@pytest.mark.parametrize("kind", EVEN_KINDS)
def test_a_node_whose_ranks_have_no_link_between_them_has_no_rings(kind):
    cluster = synth.cluster("mi250", nodes=3, ranks="10,15,16,20,34,35,41,43")
    assert stock_curve(cluster, kind) is None
