import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import synth
from synth.launch import effect
from synth.launch.scale import job_cluster, scale_warnings
from synth.targets.msccl.libraries import library_warnings
from synth.topology.launchers import job_from_environment
from synth.tuning.folders import Draft
from tests.tuning.helpers import files_of

QUICK = {"collectives": "alltoall", "effort": "low"}


def torchrun(nodes, per_node, rank=0):
    values = {"WORLD_SIZE": nodes * per_node, "LOCAL_WORLD_SIZE": per_node, "RANK": rank}
    return {name: str(value) for name, value in values.items()}


@pytest.fixture(autouse=True)
def _own_environment(_own_cache, solved_once, tmp_path, monkeypatch):
    """A job of two ranks, whose variables and temporary files end with the test."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(effect, "_exported", {})
    kept = {name: os.environ[name] for name in ("PATH", "SYNTH_CACHE_DIR")}
    with mock.patch.dict(os.environ, kept | torchrun(1, 2), clear=True):
        yield


def init(**options):
    return synth.init("ndv4", **QUICK | options)


@pytest.mark.parametrize(
    ("environ", "nodes", "ranks"),
    [
        ({}, 1, 8),
        (torchrun(4, 8), 4, 32),
        (torchrun(2, 4), 2, 8),
        (torchrun(1, 16), 2, 16),
        ({"SLURM_NNODES": "3", "SLURM_NTASKS": "24", "SLURM_PROCID": "5"}, 3, 24),
        ({"SLURM_NNODES": "8", "SLURM_NTASKS": "8"}, 8, 64),
        ({"SLURM_JOB_NUM_NODES": "2"}, 2, 16),
        ({"OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 2, 16),
    ],
)
def test_the_scale_comes_from_the_launcher(environ, nodes, ranks):
    job = job_from_environment(environ)
    cluster = job_cluster("ndv4", None, None, job)
    assert (cluster.nodes, cluster.ranks) == (nodes, ranks)
    assert not scale_warnings(cluster, job)


def test_what_the_user_states_outranks_the_launcher(tmp_path):
    job = job_from_environment(torchrun(4, 8))
    (warning,) = scale_warnings(job_cluster("ndv4", 2, None, job), job)
    assert "other communicators of the same size" in warning
    (tmp_path / "a.toml").write_text('format = 1\nnode = "ndv4"\nnodes = 8\n[faults]\n"node7/nic0" = 0\n')
    (warning,) = scale_warnings(job_cluster(tmp_path / "a.toml", None, None, job), job)
    assert "will never run" in warning
    assert job_cluster("ring:6", None, None, job).ranks == 6


def test_a_partly_used_node_does_not_guess_how_many_there_are():
    """Beside a node with 8 of the 12 ranks, which finds no plans for 12, it would hang the job."""
    os.environ.update(torchrun(3, 4))
    with pytest.raises(synth.InputError, match="number of nodes"):
        init(target="nccl")
    assert init(target="nccl", nodes=3).ranks == 12
    assert synth.init(synth.cluster("ndv4"), target="nccl").ranks == 8
    os.environ["GROUP_WORLD_SIZE"] = "2"
    assert init(target="nccl").nodes == 2


def test_init_sets_the_variables_and_says_so_once(capsys):
    setup = init()
    assert os.environ["MSCCL_ALGO_DIR"] == str(setup.path / "plans") == setup.env["MSCCL_ALGO_DIR"]
    assert "LD_PRELOAD" not in os.environ
    out, err = capsys.readouterr()
    line, *warnings = err.splitlines()
    assert not out and line == setup.message
    assert "ready in" in line and "Setup Kernel finished" in line
    assert any("ncclAllToAll" in warning for warning in warnings)
    os.environ["RANK"] = "1"
    assert (init().env, init().source, capsys.readouterr().err) == (setup.env, "cache", "")


def test_the_users_variables_are_kept_and_our_own_are_replaced():
    os.environ["MSCCL_ALGO_DIR"] = "/theirs"
    setup = init()
    assert os.environ["MSCCL_ALGO_DIR"] == "/theirs"
    assert "MSCCL_ALGO_DIR" in setup.message and "in effect" not in setup.message
    init(target="torch")
    assert synth.cluster(json.loads(os.environ["SYNTH_TORCH"])["spec"]).ranks == 2
    assert Path(init(target="nccl").env["NCCL_TUNER_CONFIG_FILE"]).is_file()
    assert "SYNTH_TORCH" not in os.environ


def test_what_a_cluster_file_assumes_is_repeated(run, tmp_path):
    path = tmp_path / "a.toml"
    path.write_text('format = 1\nnode = "ndv4"\nassumptions = ["a guess"]\n')
    for command, *words in (["lookup", "allreduce", "--size", "1M"], ["tune", "-o", tmp_path / "bundle"]):
        assert "Assumed: a guess" in run(command, path, *words, "--target", "nccl").stderr
    assert "Assumed: a guess" in synth.init(path, target="nccl").warnings


def test_disabled_it_changes_nothing():
    os.environ.update(SYNTH_DISABLE="1", WORLD_SIZE="many")
    before = dict(os.environ)
    assert synth.init("no such cluster").path is None
    assert os.environ == before
    assert not files_of(Path(os.environ["SYNTH_CACHE_DIR"]))


@pytest.mark.parametrize(
    ("content", "target", "complaint"),
    [
        (b"..MSCCL_ALGO_DIR..", "msccl", None),
        (b"..NCCL_ALGO..", "msccl", "cannot use XML"),
        (b"", "msccl", "cannot use XML"),
        (b"..MSCCL_ALGO_DIR..", "msccl-legacy", "cannot use XML"),
    ],
)
def test_the_installed_library_is_read(tmp_path, content, target, complaint):
    (tmp_path / "libnccl.so.2").write_bytes(content)
    warnings = library_warnings(target, {"LD_PRELOAD": str(tmp_path / "libnccl.so.2")})
    assert [complaint in warning for warning in warnings] == ([True] if complaint else [])


@pytest.mark.parametrize("damage", ["truncate", "remove", "add", "remove all"])
def test_a_damaged_bundle_is_made_again(damage):
    folder = init().path
    right, plan = files_of(folder), next((folder / "plans").iterdir())
    {
        "truncate": lambda: plan.write_bytes(plan.read_bytes()[:100]),
        "remove": plan.unlink,
        "add": plan.with_name("stray").touch,
        "remove all": lambda: shutil.rmtree(folder),
    }[damage]()
    assert files_of(init().path) == right


def test_after_a_process_is_killed_while_it_writes():
    script = (
        "import os, synth; from synth.tuning.folders import Draft;"
        "Draft.add = lambda draft, name, content: "
        "((draft.aside / 'new').write_bytes(content[:99]), os.kill(os.getpid(), 9));"
        f"synth.init('ndv4', **{QUICK})"
    )
    shutil.rmtree(init().path)  # the tables stay, so that it goes straight to writing
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == -signal.SIGKILL
    mended = files_of(init().path)
    os.environ["SYNTH_CACHE_DIR"] += "-clean"
    assert mended == files_of(init().path)


def test_a_cache_that_cannot_be_written_gives_way_to_a_spare(tmp_path):
    right = files_of(init().path)
    (tmp_path / "file").touch()
    os.environ["SYNTH_CACHE_DIR"] = str(tmp_path / "file" / "cache")
    setup = init()
    assert setup.path.is_relative_to(tmp_path)
    assert files_of(setup.path) == right


def test_a_rank_that_cannot_have_the_plans_raises(monkeypatch):
    monkeypatch.setattr(Draft, "add", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    before = dict(os.environ)
    with pytest.raises(synth.SynthError, match="no space left"):
        init()
    assert os.environ == before


def test_sixteen_ranks_under_torchrun_get_the_same_bytes_and_one_solves(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "16", "--standalone"]
    command += ["--local-addr", "127.0.0.1", Path(__file__).with_name("worker.py"), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("synth: ") == 1
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(16)]
    assert sorted(report.pop("source") for report in reports) == ["cache"] * 15 + ["solved"]
    assert reports[0]["ranks"] == 16 and reports[0]["plans"]
    assert all(report == reports[0] for report in reports)

    shared = Path(os.environ["SYNTH_CACHE_DIR"])
    os.environ.update(torchrun(2, 8), SYNTH_CACHE_DIR=str(tmp_path / "other"))
    init(fabric="rail-only")
    assert files_of(tmp_path / "other") == files_of(shared)


def test_run_becomes_the_command():
    script = 'printf "%s|" "${NCCL_TUNER_PLUGIN##*/}" "$@"; exit 7'
    command = [sys.executable, "-m", "synth", "run", "ndv4", "--target", "nccl"]
    command += ["--", "sh", "-c", script, "sh", "--", "a $b"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (7, "libnccl-tuner-synth.so|--|a $b|")
    assert "Applied config for" in done.stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--nnodes=3", "3 nodes, 24 ranks"),
        ("--nnodes 2 --nproc-per-node 4", "2 nodes, 8 ranks"),
        ("--nnode=2:2 --nproc_per_node=gpu", "2 nodes, 16 ranks"),
        ("--standalone --nproc=3", "1 node, 3 ranks"),
        ("--nnodes 1:4", "elastic"),
    ],
)
def test_run_plans_for_the_job_that_torchrun_will_start(run, tmp_path, monkeypatch, options, said):
    monkeypatch.setattr(os, "execvp", mock.Mock())
    monkeypatch.setattr(signal, "signal", mock.Mock())
    (tmp_path / "torchrun").touch(0o755)
    result = run("run", "ndv4", "--target", "nccl", "--", tmp_path / "torchrun", *options.split(), "train.py")
    assert said in result.stderr and "will never run" not in result.stderr


def test_run_refuses_what_would_hang(run, tmp_path):
    (tmp_path / "mpirun").touch(0o755)
    for words, complaint in (
        (["--", tmp_path / "mpirun", "train"], "hangs"),
        (["--", "no-such-program"], "Cannot find"),
        ([], "no command"),
    ):
        result = run("run", "ndv4", "--nodes", "2", "--target", "nccl", *words)
        assert result.exit_code == 2
        assert complaint in result.stderr
