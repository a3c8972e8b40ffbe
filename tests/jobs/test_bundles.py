import json
import os

import pytest

import synth
from synth.launch.setup import Options, set_up
from synth.tuning.choices import read_choices
from tests.jobs.helpers import job_file, make

SUMS = [("allreduce", "world", 1 << power) for power in range(16, 30)]


@pytest.fixture
def launched(monkeypatch):
    """The variables that a bundle puts in effect for a command."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return lambda folder: set_up(Options(folder, command=("true",)))


def test_a_bundle_has_a_plan_for_exactly_the_groups_and_size_that_gain(tmp_path, launched):
    path = job_file(tmp_path / "j.toml", ("allgather", "dp", "16MB"), ("allgather", "tp", "1GB"), tp=8, dp=64)
    found = synth.job("ndv5", path, output=tmp_path / "bundle")
    planned, left = read_choices(tmp_path / "bundle").choices
    assert (planned.groups[::7], planned.size_bytes) == (("0-504:8", "7-511:8"), 16 << 20)
    assert (planned.plan.algorithm, left.plan, len(left.groups)) == (found.calls[0].algorithm, None, 64)
    assert json.loads(launched(found.path).env["SYNTH_TORCH"])["bundle"] == found.path


def test_tuner_rows_and_settings_reach_the_job(tmp_path, launched):
    cluster = make(nodes=8, kind="fat-tree", nodes_per_leaf=2, oversubscription=4, routing="ecmp")
    path = job_file(tmp_path / "j.toml", *SUMS[::3])
    found = synth.job(cluster, path, output=tmp_path / "bundle", effort="low")
    rows = [line.split(",") for line in (tmp_path / "bundle" / "nccl_tuner.conf").read_text().splitlines()]
    for call in found.calls:
        own = [
            row[3:] for row in rows if row[0] == "allreduce" and int(row[1]) <= call.size_bytes <= int(row[2])
        ]
        assert own == [[call.nccl_algorithm, call.protocol.lower(), "0", "8", "64"]] * (
            "tuner row" in call.means
        )
    env = launched(found.path).env
    assert found.variables["*"].items() <= env.items() and {"NCCL_TUNER_PLUGIN", "SYNTH_TORCH"} <= env.keys()


def test_on_aws_the_tuner_is_used_only_if_asked(tmp_path):
    path = job_file(tmp_path / "j.toml", *SUMS[-2:])
    usual, asked = (synth.job(make("p5", 4), path, target=target, effort="low") for target in (None, "nccl"))
    assert [any("tuner row" in call.means for call in each.calls) for each in (usual, asked)] == [False, True]


def test_a_bundle_knows_its_jobs_hosts_in_their_new_order(tmp_path):
    cluster = make(kind="fat-tree", nodes_per_leaf=2, oversubscription=4)
    jobs = [
        job_file(tmp_path / f"{name}.toml", ("broadcast", "dp", "1GB"), hosts=hosts, tp=8)
        for name, hosts in (("a", "node[0,2,1,3]"), ("b", "node[4-5]"))
    ]
    first, second = synth.job(cluster, jobs, output=tmp_path / "bundles")
    assert (first.path, second.path) == (str(tmp_path / "bundles" / "a"), str(tmp_path / "bundles" / "b"))
    assert first.hosts == ("node0", "node1", "node2", "node3")
    assert synth.cluster(tmp_path / "bundles" / "b" / "cluster.toml").hosts == ("node4", "node5")


def test_an_xml_bundle_leaves_out_what_another_group_would_load(tmp_path, launched):
    calls = ("allreduce", "tp", "32KB"), ("allreduce", "dp", "32KB"), ("allreduce", "tp", "64KB")
    path = job_file(tmp_path / "j.toml", *calls, tp=8, dp=8)
    found = synth.job("ndv4", path, target="msccl", effort="low", output=tmp_path / "bundle")
    (plan,) = (tmp_path / "bundle" / "plans").iterdir()
    assert 'minBytes="65536" maxBytes="65536"' in plan.read_text() and synth.verify(plan).ok
    assert any("32 KiB on 8 ranks is left out" in warning for warning in found.warnings)
    assert launched(found.path).env["MSCCL_ALGO_DIR"] == str(plan.parent)


def test_a_folder_with_other_files_is_refused_and_kept(run, tmp_path):
    (tmp_path / "env.sh").write_text("mine")
    result = run("job", "ndv5", job_file(tmp_path / "j.toml", *SUMS), "-o", tmp_path)
    assert result.exit_code == 2 and (tmp_path / "env.sh").read_text() == "mine"
