import os
import signal
import threading
import time

import pytest
from click.testing import CliRunner

import synth
from synth.planner import shipped
from synth.tuning import regenerate, workers
from tests.tuning.helpers import files_of

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def dask():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, **options) as cluster:
        yield cluster


def test_a_killed_worker_changes_no_byte_of_a_bundle(dask, run, tmp_path, monkeypatch):
    killed = []

    def kill_a_busy_one():
        for _ in range(3000):
            if busy := [each for each in list(dask.scheduler.workers.values()) if each.processing]:
                killed.append(dask.workers[busy[0].name].pid)
                return os.kill(killed[0], signal.SIGKILL)
            time.sleep(0.01)
        return None

    words = ["tune", "ndv4", "allgather", "alltoall", "--ranks", "0-3", "--effort", "low", "-o"]
    killer = threading.Thread(target=kill_a_busy_one)
    killer.start()
    assert run(*words, tmp_path / "bundle", "--scheduler", dask.scheduler_address).exit_code == 0
    killer.join()
    there = files_of(tmp_path / "bundle")
    monkeypatch.setenv("SYNTH_CACHE_DIR", str(tmp_path / "cache"))
    assert run(*words, tmp_path / "bundle").exit_code == 0
    assert killed and there == files_of(tmp_path / "bundle")


def test_tables_are_made_there_and_written_here(dask, tmp_path, monkeypatch):
    for folder, more in (("there", ["--scheduler", dask.scheduler_address]), ("here", [])):
        monkeypatch.setattr(shipped, "FOLDER", tmp_path / folder)
        assert (
            not CliRunner()
            .invoke(regenerate.command, [*["gb300", "--nodes", "2", "--target", "nccl"], *more])
            .exit_code
        )
    assert files_of(tmp_path / "there") == files_of(tmp_path / "here") != {}


def test_a_scheduler_without_workers_or_one_that_is_gone_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_S", 1)
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as empty:
        address = empty.scheduler_address
        with pytest.raises(synth.InputError, match="needs workers"):
            synth.tune("ndv4", output=tmp_path, scheduler=address)
    with pytest.raises(synth.InputError, match="Cannot reach"):
        synth.tune("ndv4", output=tmp_path, scheduler=address)
