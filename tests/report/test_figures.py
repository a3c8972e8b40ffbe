"""The numbers behind the pictures, against cases known by hand."""

import numpy as np
import pytest

import synth
from synth.costmodel.curve import Curve, Term
from synth.costmodel.links import busiest_link
from synth.files import data_folder
from synth.kinds import Kind
from synth.planner.bounds import Bound
from synth.report.bandwidth import Chart, plan_line
from synth.report.heat_maps import links_picture, stages_picture
from synth.report.traffic import MAX_PHASES, traffic_of
from synth.report.wiring import network_picture, node_picture
from synth.solve.templates.baselines import BASELINES
from synth.targets.registry import read_plan, target_for
from tests.report.helpers import Page


def schedule_traffic(cluster, schedule, size_bytes):
    return traffic_of(cluster, target_for("schedule").sends(cluster, schedule), size_bytes)


@pytest.mark.parametrize("target", ["msccl", "mscclpp", "schedule"])
def test_a_ring_has_the_same_traffic_in_every_format(tmp_path, target):
    cluster = synth.cluster("ndv4", ranks="0-3")
    synth.plan(cluster, "allgather", "4MB", algorithm="ring", target=target, effort="low").write(
        tmp_path / "p"
    )
    owner, program = read_plan(tmp_path / "p")
    traffic = traffic_of(cluster, owner.sends(cluster, program), 4 << 20)
    matrix = sum(phase.matrix_bytes for phase in traffic.phases)
    assert matrix.sum(axis=0).tolist() == matrix.sum(axis=1).tolist() == [3 << 20] * 4
    assert {phase.action for phase in traffic.phases} == {"send over nvlink"}
    assert len(traffic.phases) >= 3
    used = traffic.link_us > 0
    assert traffic.link_us[used] * cluster.rates_gbs[used] * 1e3 == pytest.approx([3 << 20] * 8)


def test_a_compact_schedule_loads_the_links_as_its_expansion_does():
    cluster = synth.cluster("ndv4", nodes=4)
    schedule = synth.plan(cluster, "allgather", "1MB", target="schedule", effort="low")._compiled.schedule
    assert schedule.symmetry.order > 1
    compact, whole = (schedule_traffic(cluster, each, 1 << 20) for each in (schedule, schedule.expanded))
    assert compact.link_us == pytest.approx(whole.link_us)
    assert compact.link_us.max() == pytest.approx(busiest_link(cluster, schedule)[0] * (1 << 20))
    for ours, theirs in zip(compact.phases, whole.phases, strict=True):
        assert ours.matrix_bytes == pytest.approx(theirs.matrix_bytes)
        assert (ours.action, ours.peers) == (theirs.action, theirs.peers)


def test_a_thousand_gpus_fit_in_small_pictures():
    cluster = synth.cluster("ndv5", nodes=128)
    traffic = schedule_traffic(cluster, BASELINES["doubling"](cluster, Kind.ALLGATHER), 1 << 30)
    assert len(traffic.phases) <= MAX_PHASES
    assert sum(phase.matrix_bytes.sum() for phase in traffic.phases) == pytest.approx(1023 << 30)
    busy = traffic.link_us / traffic.link_us.max()
    pictures = stages_picture(traffic, 1024), links_picture(cluster, busy), network_picture(cluster)
    assert sum(map(len, pictures)) < 600_000


def test_many_like_stages_become_one_phase():
    cluster = synth.cluster("ring:16")
    phases = schedule_traffic(cluster, BASELINES["ring"](cluster, Kind.ALLREDUCE), 1 << 20).phases
    assert [(each.first_stage, each.last_stage, each.action.split()[0]) for each in phases] == [
        (1, 15, "reduce"),
        (16, 30, "send"),
    ]


def test_the_crossover_is_where_the_curves_meet():
    line = plan_line("quick to start", "msccl", Curve(0.1, (Term.line("link", 0, 1e-4),)), 0, 1 << 40)
    chart = Chart(synth.cluster("ndv4"), Kind.ALLREDUCE, Bound(0, 0, 1e-6), [line])
    ours, theirs = chart.stretches
    assert (ours.name, ours.min_bytes, theirs.name, theirs.speedup) == ("quick to start", 1024, "NCCL", None)
    assert ours.end_bytes * 1e-4 == pytest.approx(chart.stock.time_us(theirs.min_bytes), rel=0.07)
    assert chart.bus_gbs(1e9, 1e4) == pytest.approx(100 * 2 * 7 / 8)


def test_the_formula_draws_the_sends_that_the_simulator_would():
    cluster = synth.cluster("ndv4")
    program = synth.plan(cluster, "allgather", "1MB", algorithm="ring", effort="low")._compiled.program
    simulated, walked = (target_for("msccl").timeline(cluster, program, 1 << 20, most) for most in (10**6, 0))
    assert (simulated.simulated, walked.simulated) == (True, False)
    assert len(walked.block) == np.isin(simulated.activity, (0, 2)).sum()
    assert walked.end_us.max() == pytest.approx(simulated.end_us.max(), rel=0.2)


@pytest.mark.parametrize("name", ["ndv4", "dgx1", "dgx2", "ndv2", "mi300x", "l40s"])
def test_the_gpus_of_a_node_stand_in_order(name):
    cluster = synth.cluster(name, nodes=2)
    places = {
        text.get_text(): text.get_position() for text in node_picture.__wrapped__(cluster).axes[0].texts
    }
    across, up = np.transpose([places[f"gpu{gpu}"] for gpu in range(cluster.ranks // 2)])
    assert np.all(np.diff(across) > 0) and not up.any()
    assert len(set(places.values())) == len(places)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("example", ["link-list", "nvl72", "dragonfly"])
def test_other_shapes_of_cluster_are_drawn_with_their_names(example):
    cluster = synth.cluster(data_folder("topologies") / "examples" / f"{example}.toml")
    assert "gpu2" in Page(node_picture(cluster)).texts
    assert not cluster.machine.network or "node0" in Page(network_picture(cluster)).texts
    assert "busy 50%" in Page(links_picture(cluster, np.full(len(cluster.rates_gbs), 0.5))).text
