import gzip
import json
import re

import pytest

import synth
from tests.targets.msccl.helpers import allpairs_allreduce, ring_allreduce


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def test_the_command_gives_a_verdict_for_each_file(run, save):
    sound = save("sound.xml.gz", gzip.compress(ring_allreduce(3).encode()))
    hangs, tabs = save("hangs.xml", ring_allreduce(2, 3)), save("tabs.xml", "\t" + ring_allreduce(3))
    result = run("verify", sound, hangs, tabs, "--json")
    assert result.exit_code == 1
    verdicts = json.loads(result.stdout)
    assert [(v["file"], v["ok"], len(v["faults"])) for v in verdicts] == [
        (str(sound), True, 0),
        (str(hangs), False, 1),
        (str(tabs), False, 1),
    ]
    assert "deadlock: rank 0 block 0 step 0" in run("verify", hangs).stdout
    assert run("verify", sound, hangs, "--size", "6MB").exit_code == 0
    assert run("verify", sound, "--target", "rccl").exit_code == 1


def test_a_size_that_the_runtime_would_not_select_is_a_warning(run, save):
    result = run("verify", save("plan.xml", ring_allreduce(3)), "--size", "1MB")
    assert result.exit_code == 0
    assert "does not divide" in result.stderr


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (ring_allreduce(3)[:400], [], "truncated"),
        ('{"format": 1', [], "not valid JSON"),
        ('{"a":' + "[" * 5000, [], "not valid JSON"),
        ('{"gpus": 3}', [], "no MSCCL++ plan"),
        ("{}", [], "holds no plan"),
        ('{"format": 1}', [], "no valid schedule"),
        ('{"format": 1}', ["--target", "rccl"], "no plan for rccl"),
        (ring_allreduce(3), ["--target", "mscclpp"], "no plan for mscclpp"),
        (ring_allreduce(3), ["--size", "0"], "not positive"),
        (ring_allreduce(3), ["--nodes", "2"], "--cluster"),
    ],
    ids=range(10),
)
def test_bad_input(run, save, content, options, words):
    result = run("verify", save("plan", content), "--json", *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def test_what_is_no_file_or_plan(run, tmp_path):
    assert run("verify", tmp_path / "missing.xml").exit_code == 2
    assert run("verify", tmp_path).exit_code == 2
    with pytest.raises(synth.InputError, match="Give a path"):
        synth.verify(3)


def test_a_cluster_adds_ranks_paths_and_the_runtime(save):
    ring, pairs = save("ring.xml", ring_allreduce(8)), save("pairs.xml", allpairs_allreduce(8))
    assert synth.verify(ring, cluster="ring:8")
    assert "no path" in synth.verify(pairs, cluster="ring:8").faults[0]
    assert "for 8 ranks" in synth.verify(ring, cluster=synth.cluster("ndv4", nodes=2)).faults[0]
    assert "rccl cannot run" in synth.verify(ring, cluster="mi300x").faults[0]
    assert synth.verify(ring, cluster="mi300x", target="msccl")


@pytest.mark.parametrize("target", ["msccl-legacy", "mscclpp", "schedule"])
def test_our_plans_pass_as_objects_and_as_files(tmp_path, target):
    cluster = synth.cluster("ndv4", nodes=2)
    plan = synth.plan(cluster, "reducescatter", "64K", target=target, algorithm="allpairs")
    plan.write(tmp_path / "plan")
    assert synth.verify(plan).ok
    assert synth.verify(tmp_path / "plan", cluster=cluster).ok
    rails = synth.cluster("ndv4", nodes=2, fabric="rail-only")
    assert "no path" in synth.verify(plan, cluster=rails).faults[0]


def test_a_damaged_schedule_is_faulty(tmp_path):
    synth.plan("ring:4", "allgather", "1MB", target="schedule", algorithm="ring").write(tmp_path / "plan")
    document = json.loads((tmp_path / "plan").read_text())
    document["moves"] = {name: column[1:] for name, column in document["moves"].items()}
    (tmp_path / "plan").write_text(json.dumps(document), "utf-16")
    assert synth.verify(tmp_path / "plan").faults[0].startswith("schedule:")


def test_published_sound_plans(corpus):
    files = [*corpus.glob("plans/sound/*"), *corpus.glob("measurements/plans/*")]
    assert len(files) > 30
    for file in files:
        assert synth.verify(file, target="rccl" if re.match("rccl|mi", file.name) else "msccl").faults == ()


@pytest.mark.parametrize(("name", "finishes_mib"), [("x1", 32), ("x2", 64)])
def test_published_plans_hang_where_real_gpus_did(corpus, name, finishes_mib):
    file = corpus / "plans" / "hang" / f"mi300x_allreduce_allpairs_simple_{name}.xml.gz"
    assert f"from {2 * finishes_mib} MiB" in synth.verify(file, target="rccl").faults[0]
    assert synth.verify(file, target="rccl", size=finishes_mib << 20)
    assert not synth.verify(file, target="rccl", size=finishes_mib << 21)


def test_a_plan_with_too_many_channels_is_faulty(run, tmp_path):
    plan = synth.plan("ndv4", "allgather", "64MB", algorithm="ring", effort="low")
    plan.write(tmp_path / "a.xml")
    for most, status in ((plan.channels, 0), (plan.channels - 1, 1)):
        result = run("verify", tmp_path / "a.xml", "--max-channels", most, "--json")
        assert (result.exit_code, json.loads(result.stdout)[0]["channels"]) == (status, plan.channels)
    assert "NCCL_MAX_NCHANNELS" in synth.verify(plan, max_channels=1).faults[0]
    assert run("verify", tmp_path / "a.xml", "--max-channels", 0).exit_code == 2
