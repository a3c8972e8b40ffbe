"""The all-to-all by rails, against the same schedule with every move listed."""

import json
from pathlib import Path

import numpy as np
import pytest

import synth
from synth.collective import Collective
from synth.costmodel.dense import flows_of
from synth.costmodel.links import analyse_schedule, busiest_link
from synth.errors import InfeasibleError, TopologyError, VerificationError
from synth.kinds import Kind
from synth.schedule.checker import check_schedule
from synth.schedule.railed import RailedSchedule, Shares
from synth.schedule.stored import from_document, to_document
from synth.solve.tiered.exchange import railed_schedule

PAIRS = ", ".join(
    f'{{ between = ["gpu{a}", "gpu{b}"], bandwidth = "99 GB/s", kind = "nvlink" }}'
    for a, b in ((0, 1), (1, 2), (0, 2))
)
NODE = f'{{ gpus = 3, nics = 3, nic_bandwidth = "10 GB/s", links = [{PAIRS}] }}'
FABRICS = (
    'kind = "rail-optimized"',
    'kind = "rail-optimized"\nnodes_per_leaf = 2\nnodes_per_pod = 6\nplanes = 2',
    'kind = "rail-only"\nnodes_per_leaf = 3',
    'kind = "fat-tree"\nnodes_per_leaf = 1\noversubscription = 2',
    'kind = "dragonfly"\nnodes_per_leaf = 2\nnodes_per_pod = 6',
    'kind = "dragonfly+"\nnodes_per_leaf = 2\nnodes_per_pod = 4',
    'nodes_per_region = 5\nnodes_per_leaf = 2\nlong_link = { bandwidth = "40 GB/s", latency = "1 ms" }',
    'kind = "custom"\nlinks = [{ between = ["a,b", "top"], bandwidth = "30 GB/s" }]\nswitches = ['
    '{ name = "a", hosts = "node[0-3]" }, { name = "b", hosts = "node[3-LAST]" }, { name = "top" }]',
)
FAULTS = (
    *(("node{node}/nic{rail}", share) for share in (0, 0.4)),
    *((part, 0) for part in ("node{node}/gpu{rail}", "node{node}/gpu0-gpu1", "node{node}")),
    *((part, 0) for part in ("leaf{node}-spine0", "leaf{rail}-spine1", "plane{rail}/leaf{node}")),
    ("leaf{rail}", 0.5),
)


def cluster_with(folder, node, nodes, faults, fabric):
    lines = "".join(f'"{name}" = {share}\n' for name, share in faults.items())
    node, fabric = node if "{" in node else f'"{node}"', fabric.replace("LAST", str(nodes - 1))
    (path := folder / "cluster.toml").write_text(
        f"format = 1\nnode = {node}\nnodes = {nodes}\n[fabric]\n{fabric}\n[faults]\n{lines}"
    )
    return synth.cluster(path)


def small_schedules(folder, rounds):
    rng = np.random.default_rng(0)
    for fabric in FABRICS * rounds:
        while True:
            nodes = int(rng.integers(6, 14))
            faults = {
                part.format(node=rng.integers(nodes), rail=rng.integers(3)): share
                for part, share in (FAULTS[rng.integers(len(FAULTS))] for _ in range(rng.integers(5)))
            }
            try:
                cluster = cluster_with(folder, NODE, nodes, faults, fabric)
                yield cluster, railed_schedule(cluster, cluster.ranks * 16 * int(rng.integers(1, 5)))
                break
            except (InfeasibleError, TopologyError):
                continue


def passes(schedule, listed=False):
    try:
        check_schedule(schedule.expanded if listed else schedule)
    except VerificationError:
        return False
    return True


def damaged(schedule, rng):
    """A share is dropped or repeated, or takes another rail or range; or a tree has another edge."""
    rows, parents, how = np.array(schedule.shares.columns), schedule.parents.copy(), rng.integers(5)
    row = rng.integers(rows.shape[1])
    if how == 0:
        rows = np.delete(rows, row, 1)
    elif how == 1:
        rows = np.hstack([rows, rows[:, [row]]])
    elif how == 2:
        rows[2, row] = rng.integers(3)
    elif how == 3:
        slots = schedule.present[rows[1, row]].sum() * schedule.collective.split
        rows[3:, row] = np.sort(rng.choice(slots + 1, 2, replace=False))
    else:
        parents[tuple(rng.choice(np.argwhere(parents >= 0)))] = rng.integers(3)
    return RailedSchedule("", schedule.collective, schedule.rank, schedule.pattern, parents, Shares(*rows))


def test_a_few_flows_load_every_link_as_all_the_moves_do(tmp_path):
    for cluster, schedule in small_schedules(tmp_path, 6):
        flows, moves = flows_of(cluster, schedule), schedule.moves
        paths = cluster.paths(moves.src, moves.dst)
        assert paths.reachable.all()
        assert flows.chunks @ cluster.paths(flows.src, flows.dst).shares == pytest.approx(paths.shares.sum(0))
        crossing = moves[moves.step == schedule.first_steps[1]]
        senders = crossing.src[crossing.transfers()[0]]
        assert np.bincount(flows.src, flows.messages * (flows.phase == 1), cluster.ranks) == pytest.approx(
            np.bincount(senders, minlength=cluster.ranks)
        )


@pytest.mark.parametrize("routing", ["spray", "ecmp"])
def test_the_price_is_that_of_the_listed_moves(tmp_path, routing):
    fabric = f'nodes_per_leaf = 4\noversubscription = 2\nrouting = "{routing}"'
    cluster = cluster_with(tmp_path, NODE, 24, {"node1/nic0": 0}, fabric)
    schedule = railed_schedule(cluster, cluster.ranks * 16 * 4)
    ours, listed = (
        analyse_schedule(cluster, each).time_us(1 << 32) for each in (schedule, schedule.expanded)
    )
    assert ours == pytest.approx(listed, rel=0.03)


@pytest.mark.parametrize(("name", "ranks"), [("gb200", 144), ("ndv4", 16), ("ndv4", 1)])
def test_domains_that_are_not_the_clusters_are_priced_as_their_moves(name, ranks):
    cluster = synth.cluster(name, nodes=ranks // 4 + 1, ranks=f"0-{ranks - 1}")
    alone = np.arange(ranks)[:, None]
    shares = Shares(*np.array([[0], [0], [0], [0], [1]])[:, : ranks - 1])
    collective = Collective(Kind.ALLTOALL, ranks)
    schedule = RailedSchedule("", collective, alone, 0 * alone.ravel(), np.array([[-1]]), shares)
    check_schedule(schedule)
    assert busiest_link(cluster, schedule)[0] == pytest.approx(busiest_link(cluster, schedule.expanded)[0])


def test_the_checker_agrees_with_the_one_for_listed_moves(tmp_path):
    """It is stricter in two ways: it refuses a needless copy, and a broken tree that no chunk takes."""
    rng, verdicts = np.random.default_rng(1), []
    for _, schedule in small_schedules(tmp_path, 6):
        assert passes(schedule) and passes(schedule, listed=True)
        again = from_document(json.loads(json.dumps(to_document(schedule))))
        assert all(map(np.array_equal, again.columns, schedule.columns))
        for other in (damaged(schedule, rng) for _ in range(4)):
            verdicts.append((passes(other), passes(other, listed=True)))
            if verdicts[-1] == (False, True):
                ours, theirs = (
                    (each.shares.end_slot - each.shares.first_slot).sum() for each in (schedule, other)
                )
                assert theirs > ours or (other.parents != schedule.parents).any()
    assert (True, False) not in verdicts
    assert min(verdicts.count((True, True)), verdicts.count((False, False))) > 20


@pytest.mark.parametrize(
    ("node", "nodes", "fabric", "faults"),
    [
        ("ndv5", 300, FABRICS[0], {"node5/nic3": 0, "node9": 0, "node7/nic1": 0.9}),
        ("ndv5", 300, "nodes_per_leaf = 32", {"leaf3-spine0": 0, "leaf3-spine1": 0, "node9/nic0": 0.5}),
        ("mi300x", 300, 'kind = "fat-tree"', {"node1/gpu0-gpu1": 0, "node7/nic0": 0}),
        ("gb200", 1025, FABRICS[0], {}),
    ],
)
def test_large_clusters_come_near_their_bound(tmp_path, node, nodes, fabric, faults):
    cluster = cluster_with(tmp_path, node, nodes, faults, fabric)
    plan = synth.plan(cluster, "alltoall", "64GB", target="schedule")
    assert 0.9 < plan.point_to_point_bound_us / plan.time_us <= 1
    plan.write(tmp_path / "plan.json")
    assert synth.verify(tmp_path / "plan.json", cluster=cluster).ok
    worse = cluster_with(tmp_path, node, nodes, faults | {"node200/nic1": 0}, fabric)
    assert not synth.verify(tmp_path / "plan.json", cluster=worse).ok


def test_nodes_without_a_common_rail_are_named(tmp_path):
    faults = {f"node{5 + nic // 4}/nic{nic}": 0 for nic in range(8)}
    with pytest.raises(InfeasibleError, match=r"node[56] and node[56] have no rail"):
        synth.plan(
            cluster_with(tmp_path, "ndv5", 300, faults, FABRICS[0]), "alltoall", "1GB", target="schedule"
        )


def test_a_stored_schedule_opens_and_a_damaged_one_is_refused(run, tmp_path):
    path = Path(__file__).parents[1] / "stored" / "schedule-3-rails.json"
    assert run("verify", path).exit_code == 0
    stored = json.loads(path.read_text())
    for key, value, status in (
        ("patterns", [0], 2),
        ("patterns", [0, 0, 0, 9], 1),
        ("trees", [[0, 0, 0]], 1),
        ("domains", [[0, 0, 0]] * 4, 1),
        ("domains", [[0]] * 4, 2),
        ("shares", {}, 2),
    ):
        (tmp_path / "s.json").write_text(json.dumps(stored | {"rails": stored["rails"] | {key: value}}))
        assert run("verify", tmp_path / "s.json").exit_code == status
