"""What a launch chooses by itself, when it says "in effect", and launching a bundle."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

import synth
from synth.launch import effect, installed
from synth.targets.serving import Serving
from synth.tuning.choices import class_range, read_choices, size_class
from tests.tuning.helpers import files_of

STORED = Path(__file__).parents[1] / "stored"
QUICK = {"collectives": "alltoall", "effort": "low"}


@pytest.fixture(autouse=True)
def launched(_own_cache, solved_once, monkeypatch):
    """`launched(run, *words)` gives what `synth run` said, and the variables that it would hand to `true`."""
    monkeypatch.setattr(effect, "_exported", {})
    monkeypatch.setattr(signal, "signal", mock.Mock())
    kept = {name: os.environ[name] for name in ("PATH", "SYNTH_CACHE_DIR")}

    def launched(run, *words, command="true"):
        handed = {}
        monkeypatch.setattr(os, "execvp", lambda *_: handed.update(os.environ))
        with mock.patch.dict(os.environ):
            return run("run", *words, "--", command).stderr, handed

    with mock.patch.dict(
        os.environ, kept | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "0"}, clear=True
    ):
        yield launched


def install_nccl(folder, content):
    (folder / "libnccl.so.2").write_bytes(content)
    os.environ["LD_LIBRARY_PATH"] = str(folder)


@pytest.mark.parametrize(
    ("library", "target", "chosen"),
    [
        (None, None, "msccl"),
        (None, "auto", "torch"),
        (b"stock", None, "torch"),
        (b"MSCCL_ALGO_DIR", None, "msccl"),
        (b"MSCCL_ALGO_DIR", "AUTO", "msccl"),
        (b"MSCCL_XML_FILES", None, "msccl-legacy"),
        (b"stock", "msccl", "msccl"),
    ],
)
def test_the_target_follows_what_is_installed(tmp_path, library, target, chosen):
    if library:
        install_nccl(tmp_path, library)
    assert installed.chosen_runtime(target, synth.cluster("ndv4"), os.environ, serves=False).name == chosen


def test_without_torch_auto_tunes_nccl_but_does_not_displace_awss_tuner(monkeypatch):
    monkeypatch.setattr(installed.importlib.util, "find_spec", lambda name: None)
    chosen = [
        installed.chosen_runtime("auto", synth.cluster(name), {}, False).name for name in ("ndv4", "p4d")
    ]
    assert chosen == ["nccl", "torch"]


def test_stock_nccl_is_written_no_xml(run, launched, tmp_path):
    install_nccl(tmp_path, b"stock")
    _, variables = launched(run, "ndv5")
    assert Serving.decode(variables["SYNTH_TORCH"]).trial and variables["SYNTH_INTERCEPT"]
    assert [Path(name).name for name in files_of(Path(os.environ["SYNTH_CACHE_DIR"]))] == ["cluster.toml"]


@pytest.mark.parametrize(("library", "holds"), [(None, False), (b"stock", False), (b"MSCCL_ALGO_DIR", True)])
def test_xml_is_in_effect_only_with_a_library_that_loads_it(tmp_path, capsys, library, holds):
    if library:
        install_nccl(tmp_path, library)
    said_before = []

    def provide(*arguments, provide=effect.provide):
        said_before.append(capsys.readouterr().err)
        return provide(*arguments)

    with mock.patch.object(effect, "provide", provide):
        assert ("in effect" in synth.init("ndv4", target="msccl", **QUICK).message) == holds
    assert ("cannot use XML" in said_before[0]) == (library == b"stock")


def test_a_python_that_would_not_be_intercepted_is_named(run, launched, tmp_path):
    python, script = tmp_path / "python3", tmp_path / "launcher"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    script.write_text(f"#!{python}\n")
    for path in (python, script):
        path.chmod(0o755)
    said, variables = launched(run, "ndv4", "--target", "torch", command=script)
    assert f"{python} cannot import torch" in said and "in effect" not in said
    assert "SYNTH_INTERCEPT" not in variables
    assert "ready" in launched(run, "ndv4", "--target", "torch")[0]


def test_options_reach_the_job(run, launched, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said, variables = launched(
        run, "ndv4", "--no-trial", "--no-intercept", "--force", "--record", "calls.json"
    )
    serving = Serving.decode(variables["SYNTH_TORCH"])
    assert (serving.trial, serving.force, serving.record) == (False, True, str(tmp_path / "calls.json"))
    assert "SYNTH_INTERCEPT" not in variables and "in effect" not in said
    _, variables = launched(run, "ndv4", "--target", "nccl", "--record", "calls.json")
    assert Serving.decode(variables["SYNTH_TORCH"]).targets == () and "NCCL_TUNER_PLUGIN" in variables
    assert "Leave out --force" in launched(run, "ndv4", "--target", "nccl", "--force")[0]
    assert "folder does not exist" in launched(run, "ndv4", "--record", "missing/calls.json")[0]


@pytest.mark.parametrize(("target", "variable"), [("msccl", "MSCCL_ALGO_DIR"), ("nccl", "NCCL_TUNER_PLUGIN")])
def test_a_bundle_is_launched_from_wherever_it_lies(run, launched, tmp_path, target, variable):
    synth.tune("ndv4", "allgather", ranks="0-1", target=target, effort="low", output=tmp_path / "old")
    folder = (tmp_path / "old").rename(tmp_path / "new")
    said, variables = launched(run, folder)
    assert Path(variables[variable]).parent == folder and "source: bundle" in said
    assert "not rccl" in launched(run, folder, "--target", "rccl")[0]
    if target == "nccl":  # as the first release wrote it
        Path(variables[variable]).unlink()
        assert Path(launched(run, folder)[1][variable]).is_file()
        (folder / "nccl_tuner.conf").write_text("# cut short")
    else:
        next((folder / "plans").iterdir()).write_text("<algo/>")
    assert "Write the bundle again" in launched(run, folder)[0]


def test_a_bundle_draws_its_runtimes_warnings_and_one_for_an_unsafe_protocol(run, launched, tmp_path):
    folder = tmp_path / "bundle"
    synth.tune("ndv4", "allreduce", nodes=2, target="msccl", effort="low", output=folder)
    said = launched(run, folder)[0]
    assert "unloads all of Azure's plans" in said and "corrupt" not in said and "cannot run" not in said
    listing = json.loads((folder / "table.json").read_text())
    (folder / "table.json").write_text(json.dumps(listing | {"warnings": ["Of one plan."]}))
    assert "Warning: Of one plan." in launched(run, folder)[0]
    del listing["warnings"], listing["checksums"]
    (folder / "table.json").write_text(json.dumps(listing | {"cluster": "p4d"}))  # as the first release did
    assert "uses LL, and it can corrupt data across the network of p4d" in launched(run, folder)[0]


def test_a_bundles_measurements_hold_only_for_its_own_ranks(run, launched, tmp_path):
    folder = shutil.copytree(STORED / "bench-bundle-1", tmp_path / "bundle")
    os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE="2")
    assert Serving.decode(launched(run, folder)[1]["SYNTH_TORCH"]).bundle == str(folder)
    os.environ.update(WORLD_SIZE="6")
    said, variables = launched(run, folder)
    assert Serving.decode(variables["SYNTH_TORCH"]).bundle is None and "tried anew" in said


def test_stored_choices_open_and_damaged_ones_are_refused(run, launched, tmp_path):
    folder = shutil.copytree(STORED / "bench-bundle-1", tmp_path / "bundle")
    small, large = read_choices(folder).choices
    assert (small.size_bytes, small.plan.schedule["collective"], large.plan) == (512 << 10, "allgather", None)
    stored = json.loads((folder / "choices.json").read_text())
    for damage, complaint in (
        ({"schedules": {}}, "missing or altered"),
        ({"format": 9}, "Upgrade"),
        ({"choices": 1}, "damaged"),
    ):
        (folder / "choices.json").write_text(json.dumps(stored | damage))
        assert complaint in launched(run, folder)[0]
    assert "no bundle" in launched(run, tmp_path)[0]


def test_a_class_of_sizes_lies_around_a_power_of_two():
    for exponent in range(1, 40):
        sizes = class_range(1 << exponent)
        edges = sizes[0] - 1, sizes[0], sizes[-1], sizes[-1] + 1
        assert [size_class(size) - exponent for size in edges] == [-1, 0, 0, 1]
