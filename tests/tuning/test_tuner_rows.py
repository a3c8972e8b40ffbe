import pytest

import synth
from synth.costmodel.stock import stock
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.tuning.tuner_rows import common_groups
from tests.costmodel.helpers import on_fabric
from tests.targets.nccl.helpers import COLLECTIVES, Communicator

SIZES = [size << power for power in range(8, 34) for size in (2, 3)]


def tuned(folder, cluster, collectives=(), **options):
    bundle = synth.tune(cluster, collectives, output=folder, target="nccl", **options)
    lines = (folder / "nccl_tuner.conf").read_text().splitlines()
    return bundle, [line.split(",") for line in lines if not line.startswith("#")]


def shapes(rows):
    return {(int(row[6]), int(row[7])) for row in rows}


def speedups(bundle, cluster, group, monkeypatch):
    """Predicted, of each call that the bundle's plugin decides on this group."""
    monkeypatch.setenv("NCCL_TUNER_CONFIG_FILE", bundle.env["NCCL_TUNER_CONFIG_FILE"])
    own = synth.cluster(cluster, ranks=group)
    with Communicator(bundle.env["NCCL_TUNER_PLUGIN"], 6, own.ranks, own.nodes) as communicator:
        for kind in COLLECTIVES:
            options = stock(own, Kind(kind))
            left_alone = options.curve(own)
            for size in SIZES:
                if choice := communicator.choice(kind, size):
                    forced = options.only((choice[0], Protocol.parse(choice[1]))).curve(own)
                    yield left_alone.time_us(size) / forced.time_us(size)


def test_each_usual_group_gains_by_its_rows_and_no_other_call_is_touched(tmp_path, monkeypatch):
    cluster = synth.cluster("ndv4", nodes=8)
    bundle, rows = tuned(tmp_path, cluster)
    assert {(8, 64), (8, 8), (4, 32)} <= shapes(rows) and min(min(shapes(rows))) > 0
    for group in (range(64), range(3, 64, 8), range(32, 64)):
        assert min(speedups(bundle, cluster, group, monkeypatch)) > 1.1
    assert not list(speedups(bundle, cluster, range(24), monkeypatch))
    assert not bundle.warnings and not (tmp_path / "plans").exists()
    assert set(bundle.env) == {"NCCL_TUNER_PLUGIN", "NCCL_TUNER_CONFIG_FILE"}


def test_the_usual_groups():
    groups = {tuple(group) for group in common_groups(synth.cluster("ndv5", nodes=4))}
    assert {(8, 9, 10, 11), (5, 13, 21, 29), (17, 21, 25, 29), (2, 18), tuple(range(16, 32))} <= groups
    assert not list(common_groups(synth.cluster("ndv5", nodes=2, ranks="0-8")))


def test_a_jobs_groups_replace_the_usual_ones(tmp_path):
    _, rows = tuned(tmp_path, "ndv4", "allreduce", nodes=8, groups=["0-23", range(24, 48)])
    assert shapes(rows) == {(3, 24), (8, 64)} and {row[0] for row in rows} == {"allreduce"}
    with pytest.raises(synth.InputError, match="no GPU 64"):
        tuned(tmp_path, "ndv4", nodes=8, groups=["0-64"])


def test_a_row_loses_on_no_group_of_its_shape(tmp_path, monkeypatch):
    cluster, groups = on_fabric("ndv4", 8, {"node1/nic3": 0.1}), ["3-63:8", "4-63:8"]
    for_one, _ = tuned(tmp_path / "one", cluster, groups=groups[:1])
    assert min(speedups(for_one, cluster, groups[1], monkeypatch)) < 0.95
    for_both, _ = tuned(tmp_path / "both", cluster, groups=groups)
    assert all(min(speedups(for_both, cluster, group, monkeypatch), default=1) >= 1 for group in groups)


def test_a_scale_up_domain_is_one_node_to_nccl(tmp_path):
    assert shapes(tuned(tmp_path, "gb200", nodes=36, groups=[])[1]) == {(2, 144)}


def test_on_aws_it_says_what_it_displaces_and_keeps_to_simple_across_the_network(tmp_path):
    bundle, rows = tuned(tmp_path, "p4d", nodes=4)
    assert any("displaces AWS's" in warning for warning in bundle.warnings)
    assert {row[4] for row in rows if row[6] != "1"} == {"simple"}


def test_a_table_without_rows_is_called_useless(tmp_path):
    bundle, rows = tuned(tmp_path, "ndv5", "alltoall", nodes=2)
    assert not rows and "leave the plugin off" in bundle.warnings[0]


def test_without_a_compiler_it_refuses_before_it_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "absent")
    with pytest.raises(synth.InputError, match="A compiler is needed"):
        tuned(tmp_path / "bundle", "ndv5")
    assert not list(tmp_path.iterdir())


def test_the_plugin_goes_with_its_bundle_and_someone_elses_is_kept(tmp_path):
    tuned(tmp_path, "ndv4", "allreduce", groups=[])
    synth.tune("ndv4", "alltoall", output=tmp_path)
    plugin = tmp_path / "libnccl-tuner-synth.so"
    assert not plugin.exists()
    plugin.write_text("mine")
    with pytest.raises(synth.InputError, match="Move it"):
        tuned(tmp_path, "ndv4")
    with pytest.raises(synth.InputError, match="shorter"):
        tuned(tmp_path / ("long" * 60), "ndv4")
