"""Schedules by ranges for broken and ragged clusters, and their checker against the one for listed moves."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import synth
from synth.costmodel.links import busiest_link
from synth.errors import InfeasibleError, InputError, TopologyError, VerificationError
from synth.kinds import Kind
from synth.schedule.checker import check_schedule
from synth.schedule.ranged import KINDS, RangedSchedule, Spreads
from synth.schedule.stored import encode_schedule, from_document, read_schedule, to_document
from synth.solve.solver import Solver
from synth.solve.tiered.axes import axis_by_axis, mesh_of
from synth.solve.tiered.planning import tiered_schedules

STORED = Path(__file__).parents[1] / "stored" / "schedule-3.json"
FABRICS = "rail-optimized", "rail-only", "fat-tree", "dragonfly"


def cluster_with(folder, node, nodes, faults=(), fabric="rail-optimized"):
    lines = "".join(f'"{name}" = {share}\n' for name, share in dict(faults).items())
    node = f'"{node}"' if "{" not in node else node
    (path := folder / "cluster.toml").write_text(
        f'format = 1\nnode = {node}\nnodes = {nodes}\nfabric.kind = "{fabric}"\n[faults]\n{lines}'
    )
    return synth.cluster(path)


def small_schedules(folder, count):
    """On nodes of three GPUs, with dead and slow NICs and drained GPUs."""
    link = '{ between = ["gpu[0-2]", "nvswitch"], bandwidth = "99 GB/s", kind = "nvlink" }'
    node = f'{{ gpus = 3, nics = 3, nic_bandwidth = "10 GB/s", switches = ["nvswitch"], links = [{link}] }}'
    rng = np.random.default_rng(0)
    while count:
        nodes, kind = int(rng.integers(2, 12)), KINDS[rng.integers(len(KINDS))]
        faults = {}
        for _ in range(rng.integers(5)):
            part, share = [("nic", 0), ("nic", 0.4), ("gpu", 0)][rng.integers(3)]
            faults[f"node{rng.integers(nodes)}/{part}{rng.integers(3)}"] = share
        try:
            cluster = cluster_with(folder, node, nodes, faults, FABRICS[rng.integers(4)])
            root = int(rng.integers(cluster.ranks)) * kind.rooted
            found = list(
                tiered_schedules(
                    cluster, kind, root, 16 * 32 * int(rng.integers(1, 8)), Solver(cluster, kind)._trees_for
                )
            )
        except (InfeasibleError, TopologyError):
            continue
        count -= 1
        yield cluster, found[rng.integers(len(found))]


def passes(schedule):
    try:
        check_schedule(schedule)
    except VerificationError:
        return False
    return True


def damaged(schedule, rng):
    """One spread is dropped, repeated, moved to another phase or tree, or given other chunks."""
    rows, row, how = np.array(schedule.spreads.columns), rng.integers(schedule.rows), rng.integers(7)
    if how == 0:
        rows = np.delete(rows, row, 1)
    elif how == 1:
        rows = np.hstack([rows, rows[:, [row]]])
    elif how < 5:
        rows[0, row] = rng.integers(rows[0].max() + 2)
    elif how == 5:
        sizes = (schedule.parents > -2).sum(1)
        rows[2, row] = rng.choice(np.flatnonzero(sizes == sizes[rows[2, row]]))
    else:
        at, end = [(3, len(schedule.order)), (5, schedule.pieces)][rng.integers(2)]
        rows[at : at + 2, row] = np.sort(rng.choice(end + 1, 2, replace=False))
    parts = schedule.order, schedule.members, schedule.starts, schedule.parents, Spreads(*rows)
    return RangedSchedule(schedule.algorithm, schedule.collective, *parts)


def test_the_checker_agrees_with_the_one_for_listed_moves(tmp_path):
    """It is stricter in two ways: it refuses a needless copy, and one that follows another within a phase."""
    rng, verdicts = np.random.default_rng(1), []
    for cluster, schedule in small_schedules(tmp_path, 125):
        assert passes(schedule) and passes(schedule.expanded)
        assert busiest_link(cluster, schedule)[0] == pytest.approx(
            busiest_link(cluster, schedule.expanded)[0]
        )
        again = from_document(json.loads(json.dumps(to_document(schedule))))
        assert all(map(np.array_equal, again.columns, schedule.columns))
        for other in (damaged(schedule, rng) for _ in range(4)):
            verdicts.append((passes(other), passes(other.expanded)))
    assert (True, False) not in verdicts
    assert min(verdicts.count((True, True)), verdicts.count((False, False))) > 30
    assert verdicts.count((False, True)) < 25


@pytest.mark.parametrize(
    ("node", "nodes", "fabric", "faults", "collective", "share"),
    [
        ("ndv5", 300, "rail-optimized", {"node5/nic3": 0, "node9": 0}, "allgather", 0.95),
        ("ndv5", 300, "rail-only", {"node5/nic3": 0, "node6/nic4": 0.3}, "reducescatter", 0.95),
        ("ndv5", 300, "rail-optimized", {"leaf3": 0, "spine1": 0}, "allgather", 0.9),
        ("ndv5", 300, "rail-optimized", {"node5/nic3": 0, "node5/nic4": 0}, "allreduce", 0.88),
        ("ndv5", 511, "dragonfly", {}, "allgather", 0.9),
        ("ndv5", 252, "dragonfly", {}, "allgather", 0.9),  # two nodes on each router
        ("gb200", 1025, "rail-optimized", {}, "allgather", 0.9),
        ("mi300x", 300, "fat-tree", {"node1/gpu0-gpu1": 0, "node7/nic0": 0}, "allgather", 0.85),
        ("ndv5", 512, "rail-optimized", {}, "broadcast", 0.8),
        ("mi300x", 67, "rail-optimized", {"node9/nic1": 0}, "broadcast", 0.75),
        ("ndv5", 300, "rail-only", {"node5/gpu3-nvswitch": 0}, "allgather", 0.95),
        ("ndv4", 300, "rail-optimized", {"node5/nvswitch": 0}, "allreduce", 0.85),
        ("gb200", 600, "rail-optimized", {"node300/gpu3-nvswitch": 0}, "reducescatter", 0.95),
    ],
)
def test_large_clusters_come_near_their_bound(tmp_path, node, nodes, fabric, faults, collective, share):
    cluster = cluster_with(tmp_path, node, nodes, faults, fabric)
    plan = synth.plan(cluster, collective, "64GB", target="schedule", effort="low")
    assert share < plan.point_to_point_bound_us / plan.time_us <= 1
    plan.write(tmp_path / "plan.json")
    assert synth.verify(tmp_path / "plan.json", cluster=cluster).ok


def test_a_target_that_lists_moves_names_the_true_cause(run, tmp_path):
    result = run("plan", "gb200", "allgather", "--nodes", "1025", "--size", "1G", "--target", "torch")
    assert "part-filled" in result.stderr and "--target schedule" in result.stderr


def test_a_stored_schedule_opens_and_a_damaged_one_is_refused(run, tmp_path):
    assert run("verify", STORED).exit_code == 0
    stored = json.loads(STORED.read_text())
    for key, value, status in (("sizes", [1], 2), ("trees", [[0]], 1), ("order", [0], 1), ("spreads", {}, 2)):
        (tmp_path / "s.json").write_text(json.dumps(stored | {"ranges": stored["ranges"] | {key: value}}))
        assert run("verify", tmp_path / "s.json").exit_code == status


@pytest.mark.parametrize("command", ["cost", "report"])
def test_a_schedule_that_names_a_missing_rank_has_no_time(run, tmp_path, command):
    cluster = cluster_with(tmp_path, "ndv4", 2)
    ranged = to_document(next(tiered_schedules(cluster, Kind.ALLGATHER, 0, 1 << 20, None)))
    listed = to_document(from_document(ranged).expanded)
    ranged["ranges"]["members"][0] = listed["moves"]["src"][0] = 99
    options = ("--size", "1MB") if command == "cost" else ("-o", tmp_path / "page.html")
    for document in (ranged, listed):
        (tmp_path / "s.json").write_text(json.dumps(document))
        assert "has no time" in run(command, tmp_path / "cluster.toml", tmp_path / "s.json", *options).stderr


def test_a_report_leaves_out_the_pictures_of_a_schedule_too_large_to_list(run, tmp_path):
    cluster = cluster_with(tmp_path, "ndv5", 70, {"node3/nic1": 0})
    synth.plan(cluster, "allgather", "64GB", target="schedule", effort="low").write(tmp_path / "s.json")
    result = run("report", tmp_path / "cluster.toml", tmp_path / "s.json", "-o", tmp_path / "page.html")
    assert result.exit_code == 0 and "has no heat maps" in result.output
    assert "Predicted time" in (tmp_path / "page.html").read_text()


def test_nodes_that_share_no_rail_are_left_to_the_other_solvers():
    cluster = synth.cluster("ndv5", nodes=2, ranks="0-3,12-15")
    with pytest.raises(InfeasibleError, match="No rail joins"):
        next(tiered_schedules(cluster, Kind.ALLGATHER, 0, 1 << 30, None))


def test_deep_trees_are_measured_and_too_many_wide_ones_refused():
    stored = json.loads(STORED.read_text())
    stored["ranges"]["trees"] += [list(range(-1, 1023)), [*range(1, 1024), 0]]
    chain, cycle = from_document(stored).depths[-2:]
    assert chain.tolist() == list(range(1024)) and cycle.min() > 1024
    stored["ranges"]["trees"] += [[-1]] * 60_000
    with pytest.raises(InputError, match="times the members of the largest"):
        from_document(stored)


@pytest.mark.parametrize(
    ("fabric", "fault", "collective", "cause"),
    [
        ("dragonfly", "leaf0-leaf1", "allgather", "Dead links leave no path from node"),
        ("rail-only", "node5/gpu3-nvswitch", "alltoall", "Dead links cut node5/gpu3 off"),
    ],
)
def test_a_dead_link_that_tiers_cannot_avoid_is_named(tmp_path, fabric, fault, collective, cause):
    cluster = cluster_with(tmp_path, "ndv5", 300, {fault: 0}, fabric)
    with pytest.raises(InfeasibleError, match=cause):
        synth.plan(cluster, collective, "64GB", target="schedule", effort="low")


def test_running_out_of_memory_is_an_error_like_any_other(run, monkeypatch):
    monkeypatch.setattr("synth.planner.planning._searched", lambda *_: np.empty(1 << 55))
    result = run("plan", "ndv4", Kind.ALLGATHER, "--size", "1MB")
    assert (result.exit_code, result.stderr.startswith("Error: Out of memory")) == (2, True)


def test_the_other_commands_take_a_cluster_that_needs_tiers(run, tmp_path):
    cluster, path, plan = (
        cluster_with(tmp_path, "ndv5", 50, {"node5/nic3": 0}),
        tmp_path / "cluster.toml",
        tmp_path / "p.json",
    )
    synth.plan(cluster, "allgather", "1GB", target="schedule").write(plan)
    assert json.loads(plan.read_text())["format"] == 3
    assert run("cost", path, plan, "--size", "1GB").exit_code == 0
    assert (
        run("lookup", path, "allgather", "--size", "1GB", "--target", "schedule", "--effort", "low").exit_code
        == 0
    )
    assert "can be listed" in run("report", path, plan, "-o", tmp_path / "p.html").stderr


@pytest.mark.parametrize("collective", ["allgather", "reducescatter", "allreduce", "alltoall", "gather"])
def test_a_further_fault_is_repaired_from_the_last_plan(run, tmp_path, collective):
    faults, options = {"node1/nic3": 0}, {"target": "schedule", "effort": "low"}
    last = synth.plan(cluster_with(tmp_path, "ndv5", 3, faults), collective, "96MB", **options)
    last.write(tmp_path / "last.json")
    worse = cluster_with(tmp_path, "ndv5", 3, faults | {"node2/nic6": 0})
    with mock.patch.object(Solver, "_listed", side_effect=AssertionError("a new search")):
        plans = [
            synth.plan(worse, collective, "96MB", previous=each, **options)
            for each in (last, tmp_path / "last.json")
        ]
    assert plans[0].origin == "repair" and plans[0].time_us == plans[1].time_us
    assert plans[0].time_us < 1.15 * synth.plan(worse, collective, "96MB", **options).time_us
    drained = cluster_with(tmp_path, "ndv5", 3, {"node2": 0})
    assert synth.plan(drained, collective, "96MB", previous=last, **options).ranks == 16
    assert (
        run("plan", "ndv5", "broadcast", "--size", "1MB", "--previous", tmp_path / "last.json").exit_code == 2
    )


@pytest.mark.parametrize("name", ["mesh:3x5", "mesh:4x4", "mesh:2x3x4", "mesh:2x3x2x2"])
@pytest.mark.parametrize("kind", [Kind.ALLGATHER, Kind.REDUCESCATTER, Kind.ALLREDUCE])
def test_a_mesh_goes_axis_by_axis_over_its_own_links(name, kind):
    cluster = synth.cluster(name)
    for size_bytes in (64, 1 << 20):
        schedule = axis_by_axis(mesh_of(cluster), kind, size_bytes)
        assert passes(schedule) and passes(schedule.expanded)
        assert cluster.paths(schedule.moves.src, schedule.moves.dst).reachable.all()


def test_a_large_mesh_reaches_its_bound_and_other_graphs_are_no_meshes():
    plan = synth.plan("mesh:20x31", "allgather", "64GB", target="schedule")
    assert 0.97 < plan.point_to_point_bound_us / plan.time_us <= 1
    assert all(mesh_of(synth.cluster(name)) is None for name in ("torus:4x4", "ring:8", "mesh:8", "dgx1"))


def test_an_allreduce_with_faults_fits_xml_past_a_chunk_for_each_rank(tmp_path):
    cluster = cluster_with(tmp_path, "ndv5", 66, {"node5/nic3": 0, "node30/nic1": 0.5, "node49/nic6": 0})
    synth.plan(cluster, "allreduce", "1MB", effort="low").write(tmp_path / "plan.xml")
    assert synth.verify(tmp_path / "plan.xml", cluster=cluster).ok


def test_rings_between_the_groups_of_a_dragonfly_use_enough_of_its_thin_links(tmp_path):
    plan = synth.plan(
        cluster_with(tmp_path, "ndv5", 6143, fabric="dragonfly+"), "allgather", "64GB", target="schedule"
    )
    assert 0.85 < plan.point_to_point_bound_us / plan.time_us <= 1


def test_paths_come_in_batches_up_to_a_limit(monkeypatch):
    cluster, (src, dst) = (
        synth.cluster("ndv5", nodes=9, fabric="dragonfly"),
        np.divmod(np.arange(72 * 72), 72),
    )
    whole = cluster.paths(src, dst).shares
    monkeypatch.setattr("synth.topology.machine._PAIRS_AT_ONCE", 1000)
    assert (cluster.paths(src, dst).shares != whole).nnz == 0
    monkeypatch.setattr("synth.topology.machine.MAX_PATH_LINKS", whole.nnz - 1)
    with pytest.raises(synth.errors.LimitError, match="smaller group"):
        cluster.paths(src, dst)


def test_a_long_schedule_is_read_and_checked_in_parts(monkeypatch, tmp_path):
    monkeypatch.setattr("synth.schedule.stored._TEXT_AT_ONCE", 7)
    monkeypatch.setattr("synth.schedule.checker._MOVES_AT_ONCE", 10)
    whole = axis_by_axis(mesh_of(synth.cluster("mesh:2x3")), Kind.ALLREDUCE, 1 << 8).expanded
    (tmp_path / "s.json").write_bytes(encode_schedule(whole))
    again = read_schedule(tmp_path / "s.json")
    assert all(map(np.array_equal, again.columns, whole.columns)) and passes(again)
    rows = np.arange(whole.rows)
    assert not any(passes(replace(whole, moves=whole.moves[rows != row])) for row in rows[::7])
