import json
import random

import numpy as np
import pytest

import synth
from synth.jobs.flows import stock_flows
from synth.jobs.groups import shapes_of
from synth.jobs.layout import Layout
from synth.kinds import Kind
from tests.jobs.helpers import LLAMA_70B, job_file, make, saved

TREE = {"kind": "fat-tree", "nodes_per_leaf": 4, "oversubscription": 4}
STOCK = {"target": "nccl", "keep_order": True}


@pytest.fixture
def job(tmp_path):
    """Plans a job of these calls."""

    def planned(cluster, *calls, layout=None, **options):
        return synth.job(cluster, job_file(tmp_path / "job.toml", *calls, **(layout or {})), **options)

    return planned


@pytest.mark.parametrize("collective", ["allreduce", "allgather", "alltoall"])
def test_groups_that_share_nics_take_twice_as_long(job, collective):
    p4d, own = make("p4d", 4), make("ndv4", 4)
    alone = job(p4d, (collective, ["0-31:8"], "1GB"), **STOCK)
    together = job(p4d, (collective, "dp", "1GB"), tp=8, **STOCK)
    assert (
        alone.baseline_us
        == synth.cost(synth.cluster(p4d, ranks="0-31:8"), f"nccl:{collective}", "1GB")[0].time_us
    )
    assert together.baseline_us == pytest.approx(2 * alone.baseline_us, rel=0.03)
    assert together.bandwidth_bound_us == pytest.approx(2 * alone.bandwidth_bound_us)
    assert "shared" in together.calls[0].bottleneck
    (call,) = job(own, (collective, "dp", "1GB"), tp=8, **STOCK).calls
    assert call.time_us == call.alone_us


def test_groups_that_share_uplinks_wait_for_them(job):
    found = job(make(**TREE), ("alltoall", "dp", "1GB"), tp=8, ideal=True, **STOCK)
    crossing_bytes = 8 * 4 * 4 / 8 * (1 << 30)
    assert found.bandwidth_bound_us == pytest.approx(crossing_bytes / (4 * 8 * 50 / 4) / 1e3)
    assert found.bound_us < found.time_us < 1.1 * found.bound_us


def test_a_step_is_the_sum_of_its_busiest_ranks_calls(job):
    calls = ("allreduce", "world", "1MB", 3), ("allgather", ["0-7"], "1GB", 2), ("allgather", ["8-15"], "1MB")
    found = job(make(nodes=2), *calls, **STOCK)
    assert found.baseline_us == pytest.approx(3 * found.calls[0].baseline_us + 2 * found.calls[1].baseline_us)


def test_like_groups_are_one_shape_and_a_fault_makes_another():
    groups = Layout.of({"tp": 8, "pp": 2}, 64).groups("dp")
    assert len(shapes_of(make(), groups)) == 1
    assert sorted(len(shape.rows) for shape in shapes_of(make(faults={"node1/nic3": 0.5}), groups)) == [1, 15]
    assert len(shapes_of(make("dgx1", 1), np.array([[0, 1], [0, 2], [4, 5]]))) == 3
    assert len(shapes_of(make("p4d", 2), np.array([[0, 1, 8, 9], [1, 2, 9, 10], [2, 3, 10, 11]]))) == 2


@pytest.mark.parametrize("seed", range(6))
def test_groups_of_one_shape_have_one_price(seed):
    rng = random.Random(seed)
    faults = {f"node{rng.randrange(8)}/nic{rng.randrange(4)}": 0.5, f"leaf{rng.randrange(2)}-spine0": 0.5}
    fabric = TREE | {"kind": rng.choice(["fat-tree", "rail-optimized"]), "nodes_per_leaf": 2}
    cluster = make(rng.choice(["ndv4", "p4d", "mi300x"]), 8, faults, **fabric)
    ranks = (8 * np.array(rng.sample(range(8), 8))[:, None] + np.arange(8)).ravel()
    groups = ranks[Layout.of({"tp": rng.choice([4, 8]), "pp": 2}, 64).groups("dp")]
    for shape in shapes_of(cluster, groups):
        seen = (synth.cluster(cluster, ranks=members.tolist()) for members in groups[shape.rows[[0, -1]]])
        first, last = (synth.cost(each, "nccl:allgather", "64MB")[0].time_us for each in seen)
        assert first == pytest.approx(last)


def test_a_sample_of_a_large_exchange_loads_the_nics_as_all_of_it_does():
    cluster = make(nodes=128, kind="rail-only").ideal()
    flows = stock_flows(cluster, Kind.ALLTOALL, np.arange(1024)[None])
    assert len(flows.src) < 1024**2 / 4
    assert flows.routed(cluster)[1].max() == pytest.approx((1 - 8 / 1024) / 50e3, rel=0.01)


@pytest.mark.parametrize("kind", ["rail-optimized", "rail-only"])
def test_a_gpu_with_a_dead_nic_borrows_its_neighbours(job, kind):
    healthy, hurt = (
        job(make(nodes=4, faults=faults, kind=kind), ("allgather", "dp", "1GB"), tp=8, **STOCK)
        for faults in ({}, {"node1/nic5": 0})
    )
    assert hurt.baseline_us == pytest.approx(2 * healthy.baseline_us, rel=0.05)
    assert any("node1/gpu5 that of node1/gpu4" in sentence for sentence in hurt.advice)
    assert any("NCCL_IB_HCA" in sentence for sentence in hurt.advice) == (kind == "rail-only")


def test_a_group_with_other_nics_in_the_node_borrows_none(job):
    found = job(make(nodes=4, faults={"node1/nic0": 0}), ("allgather", "dp", "1GB"), tp=2, **STOCK)
    assert found.calls[0].time_us == found.calls[0].alone_us and "borrows" not in "".join(found.advice)


def test_turning_a_very_slow_nic_off_is_a_setting(job):
    found = job(make(nodes=4, faults={"node1/nic5": 0.1}), ("allgather", "dp", "1GB"), tp=8, **STOCK)
    assert found.calls[0].means == ("setting",) and found.baseline_us > 4 * found.time_us
    assert found.variables == {"node1": {"NCCL_IB_HCA": "^=mlx5_5"}} and "NCCL_IB_HCA" in found.advice[0]


def test_more_queue_pairs_are_a_setting_under_hashed_routing(job):
    found = job(make(routing="ecmp", **TREE), ("allgather", "dp", "1GB"), tp=8, **STOCK)
    assert int(found.variables["*"]["NCCL_IB_QPS_PER_CONNECTION"]) > 1 and found.time_us < found.baseline_us


def test_hosts_that_alternate_between_leaves_are_put_in_order(job):
    cluster, hosts = make(**TREE), "node[0,4,1,5,2,6,3,7]"
    found = job(cluster, ("allgather", "dp", "1GB"), tp=8, hosts=hosts, target="nccl")
    again = job(cluster, ("allgather", "dp", "1GB"), tp=8, hosts=found.hosts, **STOCK)
    assert found.calls[0].means == ("host order",) and found.time_us == again.baseline_us
    assert found.baseline_us == pytest.approx(4 * found.time_us, rel=0.05)


def test_a_plan_serves_where_it_wins(job):
    found = job(make(nodes=64), ("allgather", "dp", "16MB", 10), ("allgather", "tp", "1GB"), tp=8)
    small, large = found.calls
    assert (small.means, small.target, large.means, large.algorithm) == (("plan",), "torch", (), "nccl")
    assert found.bound_us < found.time_us < found.baseline_us


def test_a_tuner_row_serves_where_the_library_chooses_badly(job):
    cluster = make(nodes=4)
    found = job(cluster, *(("allreduce", "world", 1 << power) for power in range(16, 30)), **STOCK)
    tuned = [call for call in found.calls if call.means == ("tuner row",)]
    for call in tuned:
        forced = synth.cost(cluster, f"nccl:allreduce:{call.nccl_algorithm}:{call.protocol}", call.size_bytes)
        assert call.time_us == forced[0].time_us < call.baseline_us
    assert tuned


def test_plans_relay_where_the_stock_library_cannot_run(job):
    found = job("ring:8", ("alltoall", "world", "1MB"))
    assert (found.baseline_us, found.calls[0].means) == (None, ("plan",))
    with pytest.raises(synth.InfeasibleError, match="cannot run alltoall"):
        job("ring:8", ("alltoall", "world", "1MB"), target="nccl")


def pair(folder, hosts, calls=(("allreduce", "dp", "256MB"),) * 2):
    return [job_file(folder / f"{n}.toml", calls[n], hosts=hosts[n], tp=8, dp=4) for n in (0, 1)]


def test_jobs_slow_each_other_only_on_links_that_they_share(tmp_path):
    apart = synth.job(make(**TREE), pair(tmp_path, ["node[0-3]", "node[4-7]"]), **STOCK)
    mixed = synth.job(make(**TREE), pair(tmp_path, ["node[0,1,4,5]", "node[2,3,6,7]"]), **STOCK)
    assert [each.time_us for each in apart] == [each.alone_us for each in apart]
    assert all(1.8 < each.time_us / each.alone_us <= 2 for each in mixed)


def test_jobs_without_hosts_get_leaves_of_their_own(tmp_path):
    cluster = make(nodes=12, faults={"node0": 0, "node1": 0}, **TREE)
    first, second = synth.job(cluster, pair(tmp_path, [None, None], [("alltoall", "dp", "256MB")] * 2))
    assert {first.hosts[0], second.hosts[0]} == {"node4", "node8"}
    assert first.time_us == first.alone_us < first.separate_us / 2


def test_a_leaf_is_left_half_empty_if_that_keeps_jobs_apart(tmp_path):
    jobs = [job_file(tmp_path / f"{name}.toml", ("alltoall", "dp", "256MB"), tp=8, dp=3) for name in "ab"]
    first, second = synth.job(make(**TREE | {"nodes_per_leaf": 2}), jobs, target="nccl")
    assert set(second.hosts) == {"node4", "node5", "node6"}
    assert first.time_us == first.alone_us < first.separate_us / 1.8


@pytest.mark.parametrize("seed", range(4))
def test_planning_together_is_never_worse_than_planning_apart(tmp_path, seed):
    rng = random.Random(seed)
    hosts = [f"node{number}" for number in rng.sample(range(8), 8)]
    calls = [
        (rng.choice(["allreduce", "allgather", "alltoall"]), "dp", rng.choice(["8MB", "256MB"])) for _ in "ab"
    ]
    cluster = make(routing=("spray", "pinned")[seed % 2], **TREE | {"nodes_per_leaf": 2})
    for each in synth.job(cluster, pair(tmp_path, [hosts[:4], hosts[4:]], calls), effort="low"):
        assert each.bound_us <= each.alone_us <= each.time_us <= each.separate_us


def test_pinned_jobs_take_different_spines(tmp_path):
    cluster = make("ncv4-1gpu", 4, kind="fat-tree", nodes_per_leaf=2, spines=2, routing="pinned")
    jobs = [
        job_file(tmp_path / f"{n}.toml", ("allgather", "world", "1GB"), hosts=f"node[{n},{n + 2}]")
        for n in (0, 1)
    ]
    synth.job(cluster, jobs, hints=tmp_path / "hints.json")
    spines = {
        (c["src"], c["dst"]): c["spine"]
        for c in json.loads((tmp_path / "hints.json").read_text())["connections"]
    }
    assert spines[0, 2] != spines[1, 3] and spines[2, 0] != spines[3, 1]


def test_the_answer_starts_with_three_lines(run, tmp_path):
    arguments = "job", "ndv5", "--model", saved(tmp_path / "config.json", LLAMA_70B), "--tp", 8, "--dp", 2
    arguments += "--effort", "low"
    result, document = run(*arguments), json.loads(run(*arguments, "--json").stdout)
    stock, ours, bound, empty, *rest = result.stdout.splitlines()
    assert (stock[:10], ours[:10], bound[:11], empty) == ("Stock NCCL", "With synth", "Lower bound", "")
    assert "nothing to gain" in ours and "Overlap with compute is not counted" in rest[-1]
    assert document["time_us"] == pytest.approx(sum(c["count"] * c["time_us"] for c in document["calls"]))
    assert (document["hosts"], document["calls"][0]["measured_us"]) == (["node0", "node1"], None)
    assert "--seq 4096" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give 1 to 64 jobs"),
        (["missing.toml"], "Cannot read missing.toml"),
        (["0.toml", "--nodes", 2], "has 32 ranks, but ndv5 has 16"),
        (["0.toml", "--nodes", 4, "--hosts", "node[0-2]"], "do not divide"),
        (["0.toml", "1.toml", "--nodes", 8, "--hosts", "node[0-3]"], "1 host list to 2 jobs"),
        (["0.toml", "1.toml", "--nodes", 8, "--hosts", "node[0-3]", "--hosts", "node[3-6]"], "both run on"),
        (["0.toml", "--hints", "h.json"], "pinned"),
        (["0.toml", "--tp", 0], "not positive"),
    ],
)
def test_bad_requests_are_refused(run, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    pair(tmp_path, [None, None])
    result = run("job", "ndv5", *arguments)
    assert result.exit_code == 2 and cause in result.stderr


def test_place_and_compare_have_the_prices_of_job(run, tmp_path):
    path = job_file(
        tmp_path / "moe.toml", ("alltoall", "ep", "64MB", 8), ("allreduce", "edp", "8MB"), tp=8, ep=4
    )
    shape = {"nodes_per_leaf": 2, "nodes_per_pod": 4, "oversubscription": 4}
    clusters = make(kind="rail-only"), make(kind="dragonfly", **shape)
    hosts = "node[0,4,1,5,2,6,3,7]"
    columns = synth.compare(clusters, job=path, hosts=hosts)
    for cluster, column in zip(clusters, columns, strict=True):
        whole, placed = synth.job(cluster, path, hosts=hosts), synth.place(cluster, hosts, job=path)
        assert (column.time_us, column.baseline_us) == (whole.time_us, whole.baseline_us)
        assert (placed.time_us, placed.given_baseline_us, placed.hosts) == (
            whole.time_us,
            whole.baseline_us,
            whole.hosts,
        )
    assert (
        columns[1].baseline_us > 2 * columns[0].baseline_us and placed.baseline_us < placed.given_baseline_us
    )
    arguments = "ndv5", "--nodes", 8, "--job", path
    assert "NCCL, placed" in run("place", *arguments).stdout
    assert "alltoall 64 MiB x 8, ep 4" in run("compare", "ndv4", *arguments).stdout


def test_a_catalogue_machine_takes_the_jobs_own_hosts(tmp_path):
    found = synth.job("ndv5", pair(tmp_path, ["gpu-[01-04]", "gpu-[11-14]"]), **STOCK)
    assert [each.hosts[0] for each in found] == ["gpu-01", "gpu-11"]
