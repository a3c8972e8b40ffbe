import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import synth
from synth.kinds import Kind
from synth.table import Request, Row, Table
from synth.tuning import contents
from synth.tuning.measured import TUNED_MARK
from tests.tuning.helpers import FOUR_GPUS, assert_disjoint, files_of, write_log

AWKWARD = "a b'c\"d $(touch x) `touch x` $HOME &<"


@pytest.fixture(scope="module")
def solved_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("solved"))


@pytest.fixture(autouse=True)
def _solve_once(_own_cache, solved_cache, monkeypatch):
    monkeypatch.setenv("SYNTH_CACHE_DIR", solved_cache)


class Counting(ThreadPoolExecutor):
    tasks = 0

    def submit(self, *arguments):
        self.tasks += 1
        return super().submit(*arguments)


def tune(folder, collectives="allgather", **options):
    with ThreadPoolExecutor(1) as executor:
        return synth.tune("ndv4", collectives, output=folder, executor=executor, **FOUR_GPUS | options)


def planned(bundle):
    sizes = [1 << power for power in range(10, 35)]
    rows = [row for row in bundle.rows if row["file"] and row["in_place"]]
    return [size for size in sizes if any(row["min_bytes"] <= size <= row["max_bytes"] for row in rows)]


@pytest.mark.parametrize(("target", "kinds"), [("msccl", ""), ("msccl-legacy", "allgather alltoall")])
def test_a_bundle_holds_verified_plans_with_disjoint_ranges(run, tmp_path, target, kinds):
    result = run(*f"tune ndv4 {kinds} --ranks 0-3 --effort low --json --target {target} -o".split(), tmp_path)
    rows, paths = json.loads(result.stdout), sorted((tmp_path / "plans").iterdir())
    assert rows == json.loads((tmp_path / "table.json").read_text())["rows"]
    assert paths == sorted(tmp_path / row["file"] for row in rows if row["file"])
    assert {path.suffix for path in paths} == {".xml"}
    assert run("verify", *paths, "--target", target).exit_code == 0
    programs, env = assert_disjoint(paths, target), (tmp_path / "env.sh").read_text()
    if target == "msccl":
        assert {(p.kind, p.in_place) for p in programs} >= {("allreduce", True), ("allreduce", False)}
    else:
        assert ":".join(str(tmp_path / row["file"]) for row in rows if row["file"]) in env
        assert "NCCL_ALGO=MSCCL,RING,TREE" in env


def test_the_legacy_runtime_gets_the_four_plans_that_gain_most():
    rows = [
        Row(min_bytes=1 << n, max_bytes=(2 << n) - 1, schedule="s", samples=((1 << n, time_us, 10.0),))
        for n, time_us in enumerate([2.0, 8.0, 1.0, 3.0, 7.0, 4.0], 10)
    ]
    table = Table(Request(Kind.ALLREDUCE, True, "msccl-legacy", "float16", "low"), 8, 1, 1, tuple(rows))
    (trimmed,) = contents.loadable([table])
    assert [row.times_us(row.min_bytes)[0] for row in trimmed.rows] == [2, 10, 1, 3, 10, 4]
    assert sum(row.schedule is not None for row in trimmed.rows) == 4


def test_the_executor_gets_the_work_and_changes_no_byte(tmp_path, monkeypatch):
    synth.tune("ndv4", ["allgather", "alltoall"], output=tmp_path / "bundle", **FOUR_GPUS)
    by_processes = files_of(tmp_path / "bundle")
    monkeypatch.setenv("SYNTH_CACHE_DIR", str(tmp_path / "empty"))
    with Counting(2) as executor:
        synth.tune(
            "ndv4", ["alltoall", "allgather"], output=tmp_path / "bundle", executor=executor, **FOUR_GPUS
        )
    assert executor.tasks > 2
    assert files_of(tmp_path / "bundle") == by_processes


def test_an_awkward_path_stays_text_in_both_scripts(tmp_path):
    bundle = tune(tmp_path / AWKWARD)
    (tmp_path / "mpirun").write_text('#!/bin/sh\nprintf "%s\\n" "$MSCCL_ALGO_DIR" "$*"\n')
    (tmp_path / "mpirun").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    subprocess.run(["sh", bundle.path / "check.sh"], cwd=tmp_path, env=env, check=True)
    mark, folder, arguments = (tmp_path / "tuned-allgather.log").read_text().splitlines()
    assert (mark, folder) == (TUNED_MARK, str(tmp_path / AWKWARD / "plans"))
    assert bundle.check == (f"mpirun {arguments}",)
    assert (tmp_path / "stock-allgather.log").read_text().startswith("\n-np 4 ")
    assert not (tmp_path / "x").exists()


def test_tuning_again_removes_its_own_plans_and_nothing_else(tmp_path):
    first = tune(tmp_path)
    theirs = {"notes.txt": b"mine", "plans/mine.xml": (tmp_path / first.rows[0]["file"]).read_bytes()}
    for name, content in theirs.items():
        (tmp_path / name).write_bytes(content)
    second = tune(tmp_path, "alltoall")
    files = files_of(tmp_path)
    assert theirs.items() <= files.items()
    assert not any("allgather" in name for name in files)
    assert "mine.xml" in second.warnings[0]


@pytest.mark.parametrize("name", ["env.sh", "table.json", "plans/README", "an edited plan"])
def test_a_file_in_the_way_is_refused_and_left_alone(tmp_path, name):
    plan = tune(tmp_path).rows[0]["file"]
    (tmp_path / (plan if " " in name else name)).write_text("mine")
    before = files_of(tmp_path)
    with pytest.raises(synth.InputError, match="Move it"):
        tune(tmp_path)
    assert files_of(tmp_path) == before


def test_a_failure_midway_leaves_the_old_bundle_whole(tmp_path, monkeypatch):
    tune(tmp_path)
    before = files_of(tmp_path)
    monkeypatch.setattr(contents, "add_table", lambda *_, **__: Path("/dev/full").write_text("x"))
    with pytest.raises(synth.InputError, match="Cannot write"):
        tune(tmp_path, "alltoall")
    assert files_of(tmp_path) == before


def test_measured_timings_overrule_predictions(run, tmp_path):
    predicted = tune(tmp_path / "bundle")
    small, large = [1 << 14, 1 << 15], [1 << 28, 1 << 29, 1 << 30]
    assert {*small, 1 << 12} <= set(planned(predicted)) and not set(large) & set(planned(predicted))

    def with_log(times_us, first_line=""):
        log = write_log(tmp_path / "a.log", "all_gather_perf", 4, times_us, first_line)
        return set(planned(tune(tmp_path / "bundle", measured=log)))

    quick_nccl = with_log(dict.fromkeys(small, 2.0))
    assert 1 << 12 in quick_nccl and not quick_nccl & set(small)
    assert with_log({size: size / 5e4 for size in large}) >= set(large)
    assert not with_log(dict.fromkeys(small, 500.0), TUNED_MARK) & set(small)
    assert tune(tmp_path / "bundle").rows == predicted.rows

    wrong = write_log(tmp_path / "b.log", "all_gather_perf", 8, {1024: 9.0})
    result = run(
        "tune",
        "ndv4",
        "allgather",
        "--ranks",
        "0-3",
        "--measured",
        tmp_path / "a.log",
        wrong,
        "-o",
        tmp_path,
    )
    assert result.exit_code == 2
    assert "b.log was measured on 8 ranks" in result.stderr


def test_a_torch_bundle_names_a_file_of_the_same_cluster(tmp_path):
    bundle = tune(tmp_path, target="torch")
    spec = json.loads(bundle.env["SYNTH_TORCH"])["spec"]
    assert synth.cluster(spec).digest() == synth.cluster("ndv4", ranks="0-3").digest()


def test_a_stored_bundle_is_still_known_as_our_own(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "bundle-table-1.json"
    (tmp_path / "table.json").write_bytes(stored.read_bytes())
    tune(tmp_path)
    old, new = (json.loads(path.read_text()) for path in (stored, tmp_path / "table.json"))
    assert set(old) <= set(new) and set(old["rows"][0]) <= set(new["rows"][0])


def test_a_refused_request_leaves_no_folder(tmp_path):
    with pytest.raises(synth.InputError, match="colons"):
        tune(tmp_path / "a:b", target="msccl-legacy")
    with pytest.raises(synth.InputError, match="root"):
        tune(tmp_path / "bundle", "reduce")
    assert not list(tmp_path.iterdir())
