"""What a job is given, and what it is warned of."""

import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import synth
from synth.launch import effect
from synth.targets.msccl.own_plans import own_plans
from synth.targets.registry import runtime_for
from tests.costmodel.helpers import with_values
from tests.importers.test_checking import dgx1
from tests.tuning.helpers import assert_disjoint

TWO = {"ranks": "0-1"}
QUICK = {"collectives": "alltoall", "effort": "low"}


@pytest.fixture(scope="module")
def solved_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("solved"))


@pytest.fixture(autouse=True)
def _own_environment(_own_cache, solved_once, solved_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(effect, "_exported", {})
    with mock.patch.dict(
        os.environ, {"PATH": os.environ["PATH"], "SYNTH_CACHE_DIR": solved_cache}, clear=True
    ):
        yield


def init(target, node="ndv4", **options):
    return synth.init(synth.cluster(node, **options or TWO), target=target, **QUICK)


def install(tmp_path, name, content):
    (tmp_path / "lib").mkdir(exist_ok=True)
    (tmp_path / "lib" / name).write_bytes(content)
    os.environ["LD_PRELOAD"] = str(tmp_path / "lib" / name)
    return tmp_path / "lib" / name


def said(result, words):
    return any(words in warning for warning in result.warnings)


def test_no_variable_is_set_to_its_default():
    assert set(init("msccl").env) == {"MSCCL_ALGO_DIR"}
    assert synth.lookup("ndv5", "allreduce", nodes=2, size="4MB").env == {}
    assert synth.lookup("mi300x", "allreduce", nodes=2, size="4MB").env == {"RCCL_MSCCL_FORCE_ENABLE": "1"}


@pytest.mark.parametrize("target", ["msccl", "rccl", "msccl-legacy"])
def test_without_plans_the_library_is_left_as_it_is(target):
    table = mock.Mock(queue_pairs=1)
    assert runtime_for(target).environment(table, Path("/bundle"), []) == {}
    table.queue_pairs = 4
    assert runtime_for(target).environment(table, Path("/bundle"), [])["NCCL_IB_QPS_PER_CONNECTION"] == "4"


def test_stock_nccl_never_sees_the_word_msccl(tmp_path):
    install(tmp_path, "libnccl.so.2", b"..MSCCL_XML_FILES..")
    assert init("msccl-legacy").env["NCCL_ALGO"] == "MSCCL,RING,TREE"
    install(tmp_path, "libnccl.so.2", b"..NCCL_ALGO..")
    assert (
        said(init("msccl-legacy"), "NCCL_ALGO=MSCCL,RING,TREE is not set") and "NCCL_ALGO" not in os.environ
    )
    bundle = synth.tune("ndv4", output=tmp_path / "bundle", target="msccl-legacy", **TWO, **QUICK)
    assert said(bundle, "is not set") and "NCCL_ALGO" not in (bundle.path / "env.sh").read_text()


def test_a_users_folder_of_plans_is_looked_at(tmp_path):
    os.environ["MSCCL_ALGO_DIR"] = str(tmp_path / "theirs")
    assert said(init("msccl"), "is missing")
    (tmp_path / "theirs").mkdir()
    assert said(init("msccl"), "is empty")
    (tmp_path / "theirs/a.xml").touch()
    assert not said(init("msccl"), "Your MSCCL_ALGO_DIR")


def test_azures_runtime_draws_a_word_on_subgroups():
    assert said(init("msccl"), "destroy a subgroup") and not said(init("rccl"), "subgroup")


def test_the_warnings_of_plan_come_from_tune_and_from_every_run(tmp_path):
    cluster = synth.cluster("ndv4", **TWO)
    plan = synth.plan(cluster, "alltoall", "1MB", target="mscclpp", dtype="int64", effort="low")
    options = {"target": "mscclpp", "dtype": "int64", **QUICK}
    results = [
        synth.tune(cluster, output=tmp_path, **options),
        *(synth.init(cluster, **options) for _ in "12"),
    ]
    assert len(plan.warnings) == 2 and all(set(plan.warnings) <= set(each.warnings) for each in results)


def rccl_with_plans(tmp_path):
    """Its one plan serves all-to-all out of place on 8 GPUs, up to 256 MiB."""
    (folder := tmp_path / "share/rccl/msccl-algorithms").mkdir(parents=True)
    options = {"algorithm": "allpairs", "protocol": "LL", "min_size": 0, "max_size": "256MB"}
    synth.plan("mi300x", "alltoall", "1MB", effort="low", **options).write(folder / "theirs.xml")
    return install(tmp_path, "librccl.so.1", b"..MSCCL_ALGO_DIR.."), (folder / "theirs.xml").read_bytes()


def test_rccls_own_plans_stay_beside_ours(tmp_path):
    assert said(init("rccl", "mi300x"), "none were found here")
    _, theirs = rccl_with_plans(tmp_path)
    setup, bundle = init("rccl", "mi300x"), synth.tune("mi300x", output=tmp_path / "bundle", **TWO, **QUICK)
    for result in (setup, bundle):
        assert theirs in [path.read_bytes() for path in Path(result.env["MSCCL_ALGO_DIR"]).iterdir()]
        assert not said(result, "RCCL's own")
    synth.tune("ndv4", output=bundle.path, **TWO, **QUICK)
    assert not list(bundle.path.glob("plans/*-own-*"))


def test_on_eight_gpus_they_fill_the_gaps_between_ours(tmp_path):
    rccl_with_plans(tmp_path)
    bundle = synth.tune("mi300x", "alltoall", output=tmp_path / "bundle")
    programs = assert_disjoint(sorted(bundle.path.glob("plans/*")), "rccl")
    assert 0 < sum(bool(row["file"]) for row in bundle.rows) < len(programs)
    for size in (1, *(1 << power for power in range(10, 29))):
        assert any(p.out_of_place and p.min_bytes <= size <= p.max_bytes for p in programs)


def test_they_are_left_out_where_they_could_corrupt_data(tmp_path):
    library, _ = rccl_with_plans(tmp_path)
    plans, [warning] = own_plans(
        library, with_values(synth.cluster("mi300x", nodes=2), network__ll_safe=0), []
    )
    assert not plans and "with LL are left out" in warning


def test_another_tuner_plugin_never_gets_our_table():
    assert Path(init("nccl").env["NCCL_TUNER_PLUGIN"]).is_file()
    os.environ["NCCL_TUNER_PLUGIN"] = "example"
    assert said(init("nccl"), "could misread") and "NCCL_TUNER_CONFIG_FILE" not in os.environ


def test_the_release_that_takes_no_path_is_named(tmp_path):
    install(tmp_path, "libnccl.so.2", b"..NCCL version 2.27.3+cuda12.9..")
    assert said(init("nccl"), "loads no tuner by its path")
    os.environ["NCCL_TUNER_PLUGIN"] = "libnccl-tuner-synth.so"
    assert not said(init("nccl"), "by its path") and "NCCL_TUNER_CONFIG_FILE" in os.environ


def test_a_node_that_cannot_have_the_plugin_raises(tmp_path):
    init("nccl")
    os.environ["CC"] = "absent"
    assert init("nccl").env  # from the cache
    with (
        mock.patch("ctypes.CDLL", side_effect=OSError("it")),
        pytest.raises(synth.InputError, match="noexec"),
    ):
        init("nccl")
    os.environ["SYNTH_CACHE_DIR"] = str(tmp_path)
    with pytest.raises(synth.InputError, match="A compiler is needed"):
        init("nccl")


@pytest.mark.parametrize(("rank", "warns"), [(0, True), (8, True), (9, False)])
def test_each_node_says_once_that_its_wiring_differs(tmp_path, capsys, rank, warns):
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "{dgx1()}"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    os.environ.update(PATH=f"{tmp_path}:{os.environ['PATH']}", RANK=str(rank), LOCAL_RANK=str(rank % 8))
    os.environ.update(WORLD_SIZE="16", LOCAL_WORLD_SIZE="8")
    init("nccl", "ndv2", nodes=2)
    assert len(re.findall("CUDA_VISIBLE_DEVICES=", capsys.readouterr().err)) == warns
