import itertools
from contextlib import suppress

import networkx as nx
import numpy as np
import pytest

import synth
from synth.costmodel.features import _least_cut
from synth.kinds import Kind
from synth.solve.bound import bound
from synth.solve.routing.arborescence import cheapest_trees
from synth.solve.routing.cuts import _narrowest_cut_us
from synth.topology.schema import Description
from tests.importers.helpers import mutated
from tests.importers.test_formats import SAVINGS


def ring(graph_type=nx.Graph, **keys):
    graph = graph_type(nx.cycle_graph(4))
    nx.set_node_attributes(graph, "gpu", "kind")
    for *_, own in graph.edges(data=True):
        own.update({"bandwidth": "50 GB/s"} | keys)
    return graph


def random_graph(seed):
    rng, graph = np.random.default_rng(seed), nx.connected_watts_strogatz_graph(9, 4, 0.5, seed=seed)
    nx.set_node_attributes(graph, {node: "gpu" if node < 7 else "switch" for node in graph}, "kind")
    for *_, own in graph.edges(data=True):
        own["capacity"] = int(rng.integers(1, 9)) * 25
        own["bandwidth"] = f"{own['capacity']} GB/s"
    return graph


@pytest.mark.parametrize("graph_type", [nx.Graph, nx.DiGraph, nx.MultiGraph])
def test_a_graph_is_the_machine_that_its_links_list(graph_type):
    assert synth.cluster(ring(graph_type)).digest() == synth.cluster(ring()).digest()
    assert bound(synth.cluster(ring(graph_type)), Kind.ALLGATHER) == bound(
        synth.cluster("ring:4"), Kind.ALLGATHER
    )


@pytest.mark.parametrize(
    "described",
    [
        Description(node="dgx1"),
        Description(node="ndv4", nodes=2, faults={"node1/nic3": 0.5, "node0/nic1": 0}),
        Description(node="p4d", nodes=2, ranks="15,0-8"),
        Description(node="l40s", constants={"pcie.efficiency": 0.6}),
    ],
)
def test_a_cluster_comes_back_from_its_graph_and_its_graphml(described, tmp_path):
    cluster = synth.cluster(described)
    synth.export(cluster, tmp_path / "c.graphml")
    back, stored = synth.cluster(cluster.to_networkx()), synth.cluster(tmp_path / "c.graphml")
    assert (back.ranks, back.nodes, back.gpu) == (cluster.ranks, cluster.nodes, cluster.gpu)
    assert back.digest() == stored.digest()
    for kind in (Kind.ALLGATHER, Kind.ALLTOALL):
        assert bound(back, kind) == pytest.approx(bound(cluster, kind), rel=1e-3)


def test_a_bad_graph_is_refused_with_its_remedy():
    kindless, one_way, apart = ring(), ring(nx.DiGraph), ring()
    kindless.add_node("spine")
    one_way.remove_edge(0, 1)
    apart.add_edge(0, 2)
    cases = {"`kind`": kindless, "equal one back": one_way, "`bandwidth`": apart, "unit": ring(bandwidth=50)}
    for remedy, graph in cases.items():
        with pytest.raises(synth.InputError, match=remedy):
            synth.cluster(graph)


def test_graphml_as_people_save_it_reads_the_same_and_damaged_is_read_or_refused(tmp_path):
    path = tmp_path / "c.graphml"
    synth.export("ncv4", path)
    text, clean = path.read_text(), synth.cluster(path).digest()
    for content in (save(text) for how, save in SAVINGS.items() if how != "web"):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        assert synth.cluster(path).digest() == clean
    for content in (mutated(text, seed) for seed in range(100)):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with suppress(synth.SynthError):
            assert synth.cluster(path).ranks


@pytest.mark.parametrize("seed", range(8))
def test_our_cuts_are_those_of_networkx(seed):
    graph = random_graph(seed)
    least_gbs = min(nx.minimum_cut_value(graph, 0, gpu) for gpu in range(1, 7))
    assert 1e-3 / _narrowest_cut_us(synth.cluster(graph).ideal()) == pytest.approx(least_gbs)
    assert _least_cut(nx.to_numpy_array(graph, weight="capacity")) == nx.stoer_wagner(graph, "capacity")[0]


@pytest.mark.parametrize("seed", range(4))
def test_our_arborescences_cost_what_those_of_networkx_do(seed):
    cost = np.random.default_rng(seed).integers(1, 30, (12, 12)).astype(float)
    for root, parent in enumerate(cheapest_trees(cost, np.arange(12)).ranks):
        arcs = [(a, b, {"weight": cost[a, b]}) for a, b in itertools.permutations(range(12), 2) if b != root]
        theirs = nx.minimum_spanning_arborescence(nx.DiGraph(arcs)).size("weight")
        assert sum(cost[src, dst] for dst, src in enumerate(parent) if src >= 0) == theirs
