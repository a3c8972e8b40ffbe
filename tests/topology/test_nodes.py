import numpy as np
import pytest

import synth
from synth.errors import InputError
from synth.importers.loading import cluster
from synth.topology import catalogue
from synth.topology.model import LinkKind
from synth.topology.schema import Description, Link, Node
from tests.topology.helpers import capacities, example, linked, made, path


def test_the_catalogue_is_complete():
    wanted = "ndv2 ndv4 ndv5 ndv5-h200 mi300x ncv4 gb200 mi250 p4d p5 a3-ultra"
    wanted += " dgx1 dgx2 dgx-a100 dgx-h100 dgx-b200"
    wanted += " dgx-b300 gb300 mi325x mi355x p5en p6-b200 p6-b300 a4 h20 h800 l40s rtx-pro-6000"
    assert set(wanted.split()) <= set(catalogue.names())


def test_every_alias_leads_to_its_own_node_in_any_case():
    for name in catalogue.names():
        assert {catalogue.resolve(alias.upper()) for alias in (name, *catalogue.node(name).aliases)} == {name}
    assert cluster("standard_nd96asr_v4").name == "ndv4"
    assert catalogue.resolve("p5.48xlarge") == "p5"
    assert catalogue.resolve("ndv9") is None


def test_a_gpu_name_suggests_its_machines():
    with pytest.raises(InputError, match=r"is a GPU.*a4, dgx-b200, p6-b200"):
        cluster("B200")


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("ndv5", "mlx5_3"),
        ("ndv5", "mlx5_ib3"),
        ("dgx-h100", "mlx5_5"),
        ("a4", "gpu3rdma0"),
        ("p4d", "rdmap160s27"),
    ],
)
def test_a_fault_may_name_a_nic_as_its_cloud_does(name, device):
    by_device, by_number = (
        cluster(Description(node=name, hosts=("gpu-[04-05]",), faults={f"gpu-05/{nic}": 0.5}))
        for nic in (device, "nic3")
    )
    assert list(by_device.rates_gbs) == list(by_number.rates_gbs) != list(by_device.healthy().rates_gbs)


def test_a_node_table_starts_from_the_node_that_it_is_like(tmp_path):
    path = tmp_path / "cluster.toml"
    path.write_text('nodes = 2\n[node]\nlike = "Standard_ND96isr_H100_v5"')
    assert cluster(path).digest() == cluster("ndv5", nodes=2).digest()
    path.write_text('nodes = 2\n[node]\nlike = "p4d"\nnics = 2\nconstants = { network.hop_us = 3 }')
    fewer = cluster(path)
    assert (fewer.ranks, fewer.nics_per_node, fewer.node.nic_names) == (16, 2, ())
    assert fewer.constant("network.hop_us") == 3
    path.write_text('nodes = 2\n[node]\nlike = "h200"')
    with pytest.raises(InputError, match="line 3: 'h200' is a GPU"):
        cluster(path)


@pytest.mark.parametrize(
    ("name", "gpu_gbs", "node_gbs"),
    [
        ("ndv4", 325, 200),
        ("ndv5", 500, 400),
        ("mi250", 366, 256),
        ("dgx2", 162.5, 100),
        ("ndv2", 178.5, 12.5),
        ("p5", 500, 400),
        ("p5en", 500, 400),
        ("p6-b300", 1000, 800),
        ("h800", 250, 400),
    ],
)
def test_data_sheet_rates(name, gpu_gbs, node_gbs):
    found = capacities(made(name, 2))
    assert (set(found["gpu"]), set(found["node"])) == ({gpu_gbs}, {node_gbs})


def test_dgx1_has_double_and_single_links():
    machine = cluster("dgx1")
    links, ours = machine.links, machine.links.tail == 0
    assert dict(zip(links.head[ours], links.nominal_gbs[ours], strict=True)) == {1: 25, 2: 25, 3: 50, 4: 50}
    assert machine.neighbours(0).tolist() == [1, 2, 3, 4]


def test_pairs_without_nvlink_use_pcie():
    machine = made("ndv2", 1)
    assert path(machine, 0, 1) == {"gpu0 -> gpu1": 1}
    assert path(machine, 0, 5) == {"gpu0 -> cpu0": 1, "cpu0 -> cpu1": 1, "cpu1 -> gpu5": 1}
    assert machine.paths(np.array([0, 0]), np.array([1, 5])).kind.tolist() == [LinkKind.NVLINK, LinkKind.PCIE]


def test_gpus_share_a_nic_or_use_several_as_one():
    assert path(made("ndv2", 2), 7, 9) == {"node0/nic0 -> leaf0": 1, "leaf0 -> node1/nic0": 1}
    assert made("p4d", 2).rail_of_rank[:8].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert capacities(made("p5", 2, {"node0/nic5": 0}))["gpu"][:3] == [500, 487.5, 500]


def test_a_nic_that_links_name_is_reached_over_them():
    links = (
        Link(between=("gpu[0-1],nic0", "bridge"), bandwidth="16 GB/s", kind="pcie"),
        Link(between=("gpu0", "gpu1"), bandwidth="50 GB/s"),
    )
    node = Node(
        gpus=2, nics=2, nic_bandwidth="200 Gb/s", gpu_nics=((0,), (0,)), switches=("bridge",), links=links
    )
    machine = made(node, 2, {"node1/gpu0-bridge": 0})
    assert list(path(machine, 0, 3)) == [
        *("node0/gpu0 -> node0/bridge", "node0/bridge -> node0/nic0"),
        *("node1/bridge -> node1/gpu1", "node1/nic0 -> node1/bridge"),
        *("node0/nic0 -> leaf0", "leaf0 -> node1/nic0"),
    ]
    assert path(machine, 0, 2) == {}
    assert (machine.nics, machine.nics_per_node) == (4, 1)


def test_a_link_list_prefers_the_direct_link_and_never_relays():
    machine = example("link-list")
    assert path(machine, 0, 1) == {"gpu0 -> gpu1": 1}
    assert path(machine, 1, 2) == {"gpu1 -> leaf": 1, "leaf -> gpu2": 1}
    assert path(machine, 0, 2) == {}
    assert machine.paths(np.array([0]), np.array([1])).latency_us.tolist() == [1]
    assert machine.node_of_rank.tolist() == [0, 0, 1]


def test_shortest_paths_are_shared_by_their_narrowest_rate():
    links = [("gpu0", "a", 30), ("a", "gpu1", 90), ("gpu0", "b", 90), ("b", "gpu1", 10)]
    links += [("gpu0", "c", 99), ("c", "d", 99), ("d", "gpu1", 99)]
    found = path(linked(2, links, "abcd"), 0, 1)
    assert found == {"gpu0 -> a": 0.75, "a -> gpu1": 0.75, "gpu0 -> b": 0.25, "b -> gpu1": 0.25}


def test_a_scale_up_switch_comes_before_the_network():
    machine = linked(2, [("gpu[0-1]", "near", 300, "nvlink"), ("gpu[0-1]", "far", 25)], ["near", "far"])
    assert path(machine, 0, 1) == {"gpu0 -> near": 1, "near -> gpu1": 1}


def test_a_link_listed_twice_has_twice_the_rate():
    assert linked(2, [("gpu0", "gpu1", 25), ("gpu1", "gpu0", 25)]).rates_gbs.tolist() == [50, 50]


def test_a_large_link_list_is_routed_on_demand():
    machine = linked(1500, [("gpu[0-1499]", "hub", 25)], ["hub"])
    assert path(machine, 1499, 3) == {"hub -> gpu3": 1, "gpu1499 -> hub": 1}
    assert machine.symmetry.order == 1500


def test_graphs_link_only_neighbours():
    assert cluster("ring:8").neighbours(0).tolist() == [1, 7]
    assert cluster("MESH:4x8").neighbours(0).tolist() == [1, 8]
    assert cluster("torus:4x4x4").neighbours(0).tolist() == [1, 3, 4, 12, 16, 48]


@pytest.mark.parametrize(
    ("name", "advice"), [("p6", "p6-b200, p6-b300"), ("RTX 4090", "no listed machine.*topology import")]
)
def test_a_family_or_a_gpu_without_a_machine_gets_advice(name, advice):
    with pytest.raises(synth.InputError, match=advice):
        synth.cluster(name)


def test_sagemakers_name_for_an_instance_is_known():
    assert synth.cluster("ml.p5en.48xlarge").name == "p5en"


def test_a_changed_node_reads_in_any_case_and_needs_links_for_its_gpus(tmp_path):
    path = tmp_path / "ours.toml"
    path.write_text('[node]\nlike = "ndv5"\nnetwork = "EFA"\n')
    assert synth.cluster(path).node.network == "efa"
    path.write_text('[node]\nlike = "ndv5"\ngpus = 4\n')
    with pytest.raises(synth.InputError, match=r"line 3: .* for 8 GPUs"):
        synth.cluster(path)
