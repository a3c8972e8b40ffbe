import numpy as np
import pytest

import synth
from synth.collective import Collective, Pieces
from synth.costmodel.links import analyse_schedule, busiest_link
from synth.costmodel.traffic import fullest_lane
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from tests.costmodel.helpers import GIB, MIB, SIZES, on_fabric, with_values


def all_to_all(cluster, coalesced):
    """From rank 0, and so from every rank: straight, or first to the destination's rail."""
    peer, symmetry = np.arange(1, cluster.ranks), cluster.healthy().symmetry
    rail, moves = peer % 8, Moves.of(0, 0, peer, peer)
    if coalesced:
        moves = Moves.join([Moves.of(0, 0, rail, peer)[rail > 0], Moves.of(1, rail, peer, peer)[peer > 7]])
    return Schedule("test", Collective(Kind.ALLTOALL, cluster.ranks), moves, symmetry)


def test_coalescing_wins_because_messages_cost():
    cluster = synth.cluster("ndv4", nodes=8)
    for priced, wins in ((cluster, True), (with_values(cluster, network__message_us=0), False)):
        staged_us, direct_us = (
            analyse_schedule(priced, all_to_all(cluster, how)).time_us(MIB) for how in (1, 0)
        )
        assert (staged_us < direct_us) == wins


def test_slices_bring_stages_down_to_the_busiest_link():
    cluster = synth.cluster("ndv4", nodes=4).ideal()
    schedule = all_to_all(cluster, coalesced=True)
    us_per_byte, link = busiest_link(cluster, schedule)
    times_us = analyse_schedule(cluster, schedule).time_us(SIZES)
    assert us_per_byte == pytest.approx(24 / 32 / 25e3)
    assert "nic" in cluster.link_name(link)
    assert np.all(times_us > us_per_byte * SIZES)
    assert np.all(np.diff(times_us) >= 0)
    assert analyse_schedule(cluster, schedule).time_us(GIB) < 1.02 * us_per_byte * GIB


@pytest.mark.parametrize(
    "cluster",
    [
        on_fabric("ndv4", 4),
        on_fabric("ndv4", 4, {"node1/nic3": 0.5}),
        on_fabric("ndv4", 8, nodes_per_leaf=4, oversubscription=2, routing="ecmp"),
    ],
)
def test_the_compact_form_costs_what_the_expanded_one_does(cluster):
    schedule = all_to_all(cluster, coalesced=True)
    compact_us, whole_us = (
        analyse_schedule(cluster, form).time_us(SIZES) for form in (schedule, schedule.expanded)
    )
    assert schedule.symmetry.order > 1
    assert compact_us == pytest.approx(whole_us)


def test_an_uneven_size_is_the_most_that_one_rank_sends():
    cluster = synth.cluster("ndv4", ranks=[0, 1, 2]).ideal()
    pieces = Pieces(np.array([0, 1]), np.array([2, 2]), np.array([400, 200]))
    moves = Moves.of(0, [0, 1], 2, [0, 1])
    schedule = Schedule.whole("test", Collective(Kind.ALLTOALLV, 3, pieces=pieces), moves)
    assert busiest_link(cluster, schedule)[0] == pytest.approx(1.5 / 300e3)


@pytest.mark.parametrize(("lanes", "flows"), [(8, 8), (32, 32), (32, 256), (256, 1024)])
def test_the_fullest_lane_is_as_when_flows_are_drawn(lanes, flows):
    drawn = np.random.default_rng(0).multinomial(flows, np.full(lanes, 1 / lanes), 2000).max(axis=1).mean()
    assert fullest_lane(np.array(flows / lanes), lanes) == pytest.approx(drawn, rel=0.05)
