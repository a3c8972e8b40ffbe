import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import synth
from synth import LimitError
from synth.costmodel.links import busiest_link
from synth.kinds import TUNED_KINDS, Kind
from synth.schedule.checker import check_schedule
from synth.solve.bound import bound
from synth.solve.routing.demand import anything_fits
from synth.solve.solver import Solver
from synth.solve.templates.baselines import BASELINES
from tests.solve.graphs import connected_links, link_list, with_faults

KINDS = [kind for kind in Kind if kind is not Kind.ALLTOALLV]


def power_of_two(chunks):
    return chunks & (chunks - 1) == 0


def best_gbs(cluster, kind, fits=anything_fits):
    """What the busiest link allows under the solver's best schedule, all of which must be right."""
    schedules = list(Solver(cluster, kind).schedules(1 << 30, fits))
    for schedule in schedules:
        check_schedule(schedule)
        assert fits(schedule.collective.buffer_chunks)
        assert cluster.paths(schedule.expanded.moves.src, schedule.expanded.moves.dst).reachable.all()
    return 1e-3 / min(busiest_link(cluster, schedule)[0] for schedule in schedules)


@pytest.mark.parametrize(
    ("name", "nodes", "kind", "gbs"),
    [
        ("ndv4", 2, Kind.ALLGATHER, 346.667),
        ("ndv4", 4, Kind.REDUCESCATTER, 266.667),
        ("ndv4", 8, Kind.ALLREDUCE, 114.286),
        ("ndv4", 4, Kind.ALLTOALL, 33.333),
        ("ndv4", 4, Kind.BROADCAST, 200),
        ("ndv4", 4, Kind.GATHER, 266.667),
        ("ndv5", 2, Kind.ALLGATHER, 533.333),
        ("ndv2", 4, Kind.ALLGATHER, 16.6667),
        ("dgx2", 2, Kind.ALLTOALL, 12.5),
        ("mi250", 1, Kind.ALLGATHER, 342.857),
        ("ring:8", None, Kind.ALLTOALL, 50),
    ],
)
def test_known_optima_are_proven_and_reached(name, nodes, kind, gbs):
    cluster = synth.cluster(name, nodes=nodes).ideal()
    assert 1e-3 / bound(cluster, kind) == pytest.approx(gbs, rel=1e-4)
    assert 0.98 * gbs <= best_gbs(cluster, kind, power_of_two) <= 1.0001 * gbs


@settings(max_examples=30)
@given(connected_links(), st.sampled_from(KINDS))
def test_any_connected_graph_comes_near_its_bound(tmp_path_factory, graph, kind):
    cluster = link_list(tmp_path_factory.mktemp("graph"), *graph).ideal()
    optimum_gbs = 1e-3 / bound(cluster, kind)
    found_gbs = best_gbs(cluster, kind)
    assert found_gbs <= optimum_gbs * 1.0001
    if kind is Kind.ALLREDUCE:  # its bound need not be reachable, but a reduce-scatter and an allgather are
        optimum_gbs = 1e-3 / bound(cluster, Kind.ALLGATHER) / 2
    assert found_gbs >= 0.95 * optimum_gbs


@pytest.mark.parametrize("fabric", ["rail-only", "rail-optimized"])
@pytest.mark.parametrize("dead", [1, 3])
@pytest.mark.parametrize(("kind", "healthy_gbs"), [(Kind.ALLGATHER, 266.67), (Kind.ALLTOALL, 33.33)])
def test_dead_nics_cost_only_their_share(tmp_path, fabric, dead, kind, healthy_gbs):
    cluster = with_faults(tmp_path, 4, fabric, {f"node1/nic{nic}": 0 for nic in range(dead)}).ideal()
    assert best_gbs(cluster, kind, power_of_two) >= 0.95 * healthy_gbs * (8 - dead) / 8


@pytest.mark.parametrize("kind", KINDS)
def test_nodes_without_a_common_rail_talk_through_a_third(tmp_path, kind):
    faults = {f"node{1 + nic // 2}/nic{nic}": 0 for nic in range(4)}
    cluster = synth.cluster(with_faults(tmp_path, 3, "rail-only", faults), ranks="0-3,8-11,16-19")
    assert best_gbs(cluster, kind) <= 1.0001e-3 / bound(cluster, kind)


def test_an_allreduce_is_dealt_out_when_the_ranks_do_not_divide_it():
    cluster = synth.cluster("ndv4", nodes=3).ideal()
    assert best_gbs(cluster, Kind.ALLREDUCE, power_of_two) >= 0.97 * 150
    assert best_gbs(cluster, Kind.ALLREDUCE, lambda chunks: chunks == 1) == pytest.approx(12.5)


def test_alltoall_takes_a_second_hop_when_peers_outnumber_the_limit():
    cluster = synth.cluster("ndv4", nodes=17).ideal()
    schedule = next(
        each
        for each in Solver(cluster, Kind.ALLTOALL).schedules(1 << 30, anything_fits, max_peers=12)
        if len(np.unique(each.sent_by(5).dst)) <= 12
    )
    check_schedule(schedule)
    assert len(np.unique(schedule.sent_by(5).dst)) == 7 + 2
    assert busiest_link(cluster, schedule)[0] == pytest.approx(bound(cluster, Kind.ALLTOALL))


@pytest.mark.parametrize("kind", TUNED_KINDS)
def test_large_clusters_stay_compact(kind):
    cluster = synth.cluster("ndv4", nodes=512).ideal()
    schedule = next(Solver(cluster, kind).schedules(8 << 30, anything_fits))
    check_schedule(schedule)
    assert len(schedule.moves) <= 2 * cluster.ranks
    assert busiest_link(cluster, schedule)[0] <= 1.01 * bound(cluster, kind)


def test_a_large_cluster_without_symmetry_is_refused(tmp_path):
    with pytest.raises(LimitError, match="2,048 GPUs"):
        best_gbs(with_faults(tmp_path, 1024, "rail-only", {"node1/nic3": 0}), Kind.ALLGATHER)


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize(("machine", "nodes", "ranks"), [("ndv4", 3, "0-2,8-10,16-18"), ("dgx1", 1, None)])
def test_baselines_are_right_where_not_every_pair_can_talk(name, machine, nodes, ranks):
    cluster = synth.cluster(machine, nodes=nodes, fabric="rail-only", ranks=ranks)
    for kind in KINDS:
        schedule = BASELINES[name](cluster, kind, 3 * kind.rooted)
        check_schedule(schedule)
        assert cluster.paths(schedule.moves.src, schedule.moves.dst).reachable.all()


def test_baselines_have_their_textbook_depth():
    cluster = synth.cluster("ndv4", nodes=32)
    depths = {name: make(cluster, Kind.ALLREDUCE).hops for name, make in BASELINES.items()}
    assert depths == {"ring": 510, "tree": 16, "doubling": 8, "allpairs": 2}


def test_a_gpu_with_slow_links_is_reached_through_the_network(tmp_path):
    cluster = with_faults(tmp_path, 10, "rail-optimized", {"node1/gpu2": 0.02})
    assert best_gbs(cluster, Kind.ALLGATHER) >= 0.95e-3 / bound(cluster, Kind.ALLGATHER)
