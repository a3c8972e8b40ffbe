import json
import subprocess
from pathlib import Path

import pytest

import synth
from synth.compiling import compiler_for

STORED = Path(__file__).parents[2] / "stored" / "kernel-1.json"


def test_a_small_allreduce_is_packets_without_a_signal(run, tmp_path):
    words = "plan", "dgx-h100", "allreduce", "--size", "16K", "--target", "kernel", "--effort", "low"
    made = json.loads(run(*words, "--launch", "graph", "-o", tmp_path / "k.json", "--json").stdout)
    assert (made["protocol"], made["multiple_of_elements"]) == ("LL", 1)
    assert "signal" not in (tmp_path / "k.json").read_text()
    assert run("verify", tmp_path / "k.json", "--cluster", "dgx-h100").exit_code == 0
    assert run(*words, "-o", tmp_path / "k.cu").exit_code == 0
    subprocess.run(
        [*compiler_for("k.cpp"), "-std=c++17", "-fsyntax-only", "-xc++", tmp_path / "k.cu"], check=True
    )


def test_scratch_is_bounded_whatever_the_size():
    usual, small = (
        synth.plan("dgx-a100", "allgather", "4GB", target="kernel", effort="low", max_scratch=limit)
        for limit in (None, "1MB")
    )
    assert small.scratch_bytes <= 1 << 20 < usual.scratch_bytes <= 64 << 20
    assert small.time_us > usual.time_us


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["allreduce", "--nodes", "2"], "one peer-to-peer domain"),
        (["gather"], "has no gather"),
        (["allreduce", "--protocol", "LL128"], "no LL128"),
        (["allreduce", "--max-scratch", "100"], "Raise --max-scratch"),
    ],
)
def test_what_it_cannot_do_is_refused(run, words, cause):
    result = run("plan", "ndv4", *words, "--size", "1MB", "--target", "kernel", "--effort", "low")
    assert result.exit_code != 0 and cause in result.stderr


def test_a_stored_program_opens(run):
    assert run("verify", STORED, "--cluster", "ring:3").exit_code == 0
    assert run("cost", "ring:3", STORED, "--size", "1MB").exit_code == 0


@pytest.mark.parametrize(
    ("old", "new", "status", "cause"),
    [
        ('"format":1', '"format":2', 2, "Upgrade synth"),
        ('"lanes":', '"lines":', 2, "damaged"),
        ('"window_bytes":', '"window_bytes":9999999', 1, "a window of at most"),
        ('"type":"wait"', '"type":"signal"', 1, "signal"),
        ('"double_buffered":true', '"double_buffered":false', 1, "race"),
    ],
)
def test_a_damaged_program_is_refused(run, tmp_path, old, new, status, cause):
    assert old in STORED.read_text()
    (path := tmp_path / "k.json").write_text(STORED.read_text().replace(old, new, 1))
    result = run("verify", path)
    assert (result.exit_code, cause in result.output) == (status, True), result.output
    assert run("cost", "ring:3", path, "--size", "1MB").exit_code != 0


def test_a_rank_without_a_block_has_no_cost(run, tmp_path):
    document = json.loads(STORED.read_text())
    document["program"]["ranks"][0]["blocks"] = []
    (path := tmp_path / "k.json").write_text(json.dumps(document))
    assert "The plan is faulty" in run("cost", "ring:3", path, "--size", "1MB").output
