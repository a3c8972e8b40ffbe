import json

import numpy as np
import pytest

import synth
from synth.costmodel.stock import stock_curve
from synth.kinds import Kind
from synth.targets.msccl.pricing.formula import analyse
from synth.targets.msccl.writer import write_program
from synth.topology import catalogue
from tests.costmodel.helpers import ring, table, with_values

CLUSTER = synth.cluster("ndv4", nodes=2)
SIZES = [1 << power for power in range(8, 33)]


def write_log(path, curve, kind, ranks, sizes=SIZES, noise=0.0, **settings):
    times_us = curve.time_us(sizes) * np.exp(np.random.default_rng(0).normal(0, noise, len(sizes)))
    times_us[len(sizes) // 2] *= 1 + 100 * noise
    path.write_text(table(kind, ranks, dict(zip(sizes, times_us, strict=True)), **settings))
    return path


def test_it_finds_a_slower_network_through_noise_and_a_spike(tmp_path):
    truth = with_values(CLUSTER, network__efficiency=0.5, network__hop_us=20.0)
    kinds = Kind.ALLREDUCE, Kind.ALLTOALL
    logs = [write_log(tmp_path / kind, stock_curve(truth, kind), kind, 16, noise=0.03) for kind in kinds]
    result = synth.calibrate(CLUSTER, logs)
    assert result.error_after < 0.04 < 0.3 < result.error_before
    assert result.cluster.constant("network.efficiency") == pytest.approx(0.5, rel=0.05)
    assert result.cluster.constant("network.hop_us") == pytest.approx(20, rel=0.2)


def test_large_sizes_alone_leave_latencies_as_they_were(tmp_path):
    curve = stock_curve(with_values(CLUSTER, network__efficiency=0.6), Kind.ALLGATHER)
    result = synth.calibrate(CLUSTER, write_log(tmp_path / "log", curve, Kind.ALLGATHER, 16, SIZES[-4:]))
    assert list(result.fitted) == ["network.efficiency"]
    assert {"network.hop_us", "launch.graph_us", "block.send_gbs"} <= set(result.undetermined)
    assert all(result.cluster.constants[name] == CLUSTER.constants[name] for name in result.undetermined)


def test_a_run_of_a_plan_shows_the_rate_of_a_block(tmp_path):
    node, plan = synth.cluster("ndv4"), ring(8, 1)
    with (tmp_path / "ring.xml").open("wb") as stream:
        write_program(plan, stream)
    log = write_log(tmp_path / "log", analyse(with_values(node, block__send_gbs=12.0), plan), plan.kind, 8)
    in_place = log.read_text().replace("out-of-place", "")
    log.write_text(in_place)
    result = synth.calibrate(node, log, plan=tmp_path / "ring.xml")
    assert result.cluster.constant("block.send_gbs") == pytest.approx(12, rel=0.05)


def test_the_written_file_predicts_the_log(run, tmp_path):
    curve = stock_curve(with_values(CLUSTER, network__efficiency=0.6), Kind.ALLGATHER)
    log = write_log(tmp_path / "log", curve, Kind.ALLGATHER, 16, wrong=[256])
    done = run("calibrate", "ndv4", log, "--nodes", 2, "-o", tmp_path / "site.toml", "--json")
    report = json.loads(done.stdout)
    assert (report["points"], report["dropped"]) == (49, 1)
    assert report["error_after"] < report["error_before"]
    assert "Dropped 1" in done.stderr
    (prediction,) = synth.cost(tmp_path / "site.toml", "nccl:allgather", "1GB")
    assert prediction.time_us == pytest.approx(curve.time_us(1 << 30), rel=0.02)
    assert "could not determine" in run("calibrate", "ndv4", log, "--nodes", 2).stdout


def test_a_refused_log_writes_nothing(run, tmp_path):
    log = write_log(tmp_path / "log", stock_curve(CLUSTER, Kind.ALLGATHER), Kind.ALLGATHER, 16)
    refused = run("calibrate", "ndv4", log, "-o", tmp_path / "site.toml")
    assert (refused.exit_code, (tmp_path / "site.toml").exists()) == (2, False)
    assert "16 ranks" in refused.stderr


def test_options_that_no_row_can_follow_are_refused(tmp_path):
    log = write_log(tmp_path / "log", stock_curve(CLUSTER, Kind.ALLREDUCE), Kind.ALLREDUCE, 16)
    with (tmp_path / "allgather.xml").open("wb") as stream:
        write_program(ring(16, 1), stream)
    with pytest.raises(synth.SynthError, match="serves no row"):
        synth.calibrate(CLUSTER, log, plan=tmp_path / "allgather.xml")
    with pytest.raises(synth.SynthError, match="has no nvls"):
        synth.calibrate(CLUSTER, log, algorithm="nvls")
    log.write_text("host0:1:1 [0] NCCL INFO NCCL_ALGO set by environment to MSCCL\n" + log.read_text())
    with pytest.raises(synth.SynthError, match=r"log: Unknown algorithm.*--algorithm"):
        synth.calibrate(CLUSTER, log)


def test_it_doubts_a_log_from_other_hosts(tmp_path):
    curve = stock_curve(with_values(CLUSTER, network__efficiency=0.1), Kind.ALLGATHER)
    log = write_log(tmp_path / "log", curve, Kind.ALLGATHER, 16, SIZES[-4:])
    hosts, moved = synth.calibrate("dgx2", log).warnings
    assert "ran on 2 hosts, but dgx2 has 1" in hosts
    assert "4-fold" in moved
    assert not synth.calibrate(with_values(CLUSTER, network__efficiency=0.2), log).warnings


@pytest.mark.parametrize("name", catalogue.names())
def test_every_shipped_constant_has_a_source(name):
    assert all(constant.source for constant in synth.cluster(name).constants.values())


@pytest.mark.parametrize(
    ("name", "nodes", "sweep", "plan"),
    [
        ("dgx-a100", 2, "a100_sophia_2x8_allreduce", None),
        ("ndv5", 1, "h100_aiconfigurator_1x8_allgather", None),
        ("mi250", 2, "mi250_teccl-msccl_2x16_allgather", "mi250_teccl_amd_32"),
        ("mi300x", 1, "mi300x_msccl-ring-simple-4-2_1x8_allgather", "mi300x_ag_ring_simple_4_2"),
    ],
)
def test_the_shipped_constants_predict_published_sweeps(corpus, name, nodes, sweep, plan):
    folder = corpus / "measurements"
    sizes, times_us = np.loadtxt(folder / f"{sweep}.csv", delimiter=",", skiprows=1, usecols=(0, 1)).T
    what = folder / "plans" / f"{plan}.xml.gz" if plan else f"nccl:{sweep.rpartition('_')[2]}"
    predictions = synth.cost(synth.cluster(name, nodes=nodes), what, sizes.astype(int))
    assert np.median(np.abs([each.time_us for each in predictions] / times_us - 1)) < (0.15 if plan else 0.12)
