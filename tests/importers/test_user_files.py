"""Files as people have them. Each stands for a kind of fault."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

import synth
from synth.importers.loading import build
from synth.importers.logs import read_logs
from synth.importers.matrices import read_traffic
from tests.importers.helpers import imported, mutated
from tests.importers.test_formats import SAVINGS, rate_gbs

FOLDER = Path(__file__).parent / "user-files"
LOGS = ["per-iteration-columns.log", "tests-json.json"]
LOADS = ["moe-long-csv.csv", "moe-layers-as-ranks.json"]
TOPOLOGIES = sorted(path.name for suffix in ("*.xml", "*.txt", "amd*") for path in FOLDER.glob(suffix))


def text_of(name):
    return (FOLDER / name).read_text()


def saved(tmp_path, content, name="saved"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def machine(tmp_path, name):
    cluster = build(imported(tmp_path, text_of(name)).description)
    return cluster, " ".join(cluster.assumptions)


@pytest.mark.parametrize("name", LOGS)
def test_columns_are_taken_by_name(name):
    (log,) = read_logs(FOLDER / name, 8)
    assert (log.kind, len(log.rows), log.dropped, log.gpu) == ("allreduce", 22, 0, "h100")
    assert [row.time_us for row in log.rows[:2]] == pytest.approx([24, 23.76], abs=0.01)


def test_rccl_tests_json_reads_as_a_list_or_as_lines(tmp_path):
    row = {"name": "AllGather", "ranks": 8, "size": 4096, "inPlace": 1, "time": 9.5, "algBw": 0.4}
    rows = [row | {"wrong": "0"}, row | {"wrong": "3"}]
    for text in (json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))):
        (log,) = read_logs(saved(tmp_path, text), 8)
        assert (log.kind, [each.time_us for each in log.rows], log.dropped) == ("allgather", [9.5], 1)


@pytest.mark.parametrize(
    "setting", ["allreduce:tree", "Ring;AllReduce:Tree;broadcast:ring", "^Ring,NVLSTree"]
)
def test_the_algorithm_is_the_one_set_for_this_collective(tmp_path, setting):
    cluster, log = synth.cluster("ndv5", nodes=2), text_of("algo-per-collective.log")
    told = synth.calibrate(cluster, FOLDER / "algo-per-collective.log", algorithm="tree")
    assert (
        synth.calibrate(cluster, saved(tmp_path, log.replace("allreduce:tree", setting))).fitted
        == told.fitted
    )


def test_a_calibration_from_another_gpu_warns_in_every_plan(tmp_path):
    calibration = synth.calibrate("ndv5", FOLDER / "other-gpu-in-log.log")
    calibration.write(tmp_path / "ours.toml")
    plan = synth.plan(tmp_path / "ours.toml", "allgather", "1MB", effort="low")
    for warnings in (calibration.warnings, plan.warnings):
        assert any("ran on a100 GPUs" in warning for warning in warnings)


def test_no_nic_outruns_its_pcie_link(tmp_path):
    cluster, notes = machine(tmp_path, "nic-speed-unit.xml")
    assert cluster.node.nic_bandwidth == "200 Gb/s" and "200,000 Gb/s" in notes
    faster = imported(tmp_path, text_of("nic-speed-unit.xml").replace("200000000", "400000"))
    assert faster.description.node.nic_bandwidth == "248 Gb/s"


def test_each_pcie_link_has_its_own_rate(tmp_path):
    cluster, _ = machine(tmp_path, "pcie-width.xml")
    assert [rate_gbs(cluster, 0, gpu) for gpu in (1, 2, 3)] == [63, 15.75, 63]


def test_every_host_is_read(tmp_path):
    assert "Rank 6 (node1/gpu2)" in machine(tmp_path, "later-host-ignored.xml")[1]


def test_nvlink_cells_do_not_merge_sockets(tmp_path):
    cluster, notes = machine(tmp_path, "sockets-merged.txt")
    assert {"cpu0", "cpu1"} < set(cluster.node.switches) and "gpu5: no NVLink" in notes


def test_a_list_of_devices_and_the_links_outrank_prose(tmp_path):
    assert machine(tmp_path, "stray-gpu-name.txt")[0].gpu.name == "h100"
    listed = imported(tmp_path, f"# Was an NVIDIA H100\n{text_of('named-pcie-gpu.txt')}")
    cluster = build(listed.description)
    assert (cluster.gpu.name, rate_gbs(cluster, 0, 1)) == ("rtx-pro-6000", 63)


def test_both_amd_tools_print_json(tmp_path):
    cluster, _ = machine(tmp_path, "amd-json.json")
    assert (cluster.ranks, cluster.gpu.vendor, rate_gbs(cluster, 0, 3)) == (4, "amd", 64)
    cells = {"Weight": "15", "Hops": "1", "Link type": "XGMI"}
    pairs = [(0, 1), (0, 2), (1, 2)]
    system = {
        f"(Topology) {k} between DRM devices {a} and {b}": v for a, b in pairs for k, v in cells.items()
    }
    assert imported(tmp_path, json.dumps({"card0": {}, "system": system})).gpus == 3


@pytest.mark.parametrize("name", ["iblinkinfo.txt", "ib-ports.txt", "ib-aggregation-node.txt"])
def test_every_listing_of_a_fabric_gives_the_same_cluster(tmp_path, name):
    result = imported(tmp_path, text_of(name))
    assert (result.nodes, result.nics, rate_gbs(build(result.description), 0, 8)) == (2, 4, 50)
    assert result == imported(tmp_path, text_of("ib-ports.txt"))


@pytest.mark.parametrize(("name", "total"), [(LOADS[0], 10984), (LOADS[1], 7007)])
def test_loads_by_layer_need_a_layer(name, total):
    with pytest.raises(synth.InputError, match=r"layer.*not of senders. Give --layer"):
        read_traffic(FOLDER / name, 8, 14336)
    with pytest.raises(synth.InputError, match="no layer 9"):
        read_traffic(FOLDER / name, 8, 14336, layer=9)
    counts, _ = read_traffic(FOLDER / name, 8, 14336, layer=7)
    assert counts.sum() == total and (counts.max(axis=0) - counts.min(axis=0)).max() <= 2


def test_rows_of_source_destination_and_tokens_are_a_matrix(tmp_path):
    path = saved(tmp_path, "tokens;Destination;source_rank\n5;1;0\n7;0;2\n1;1;0\n")
    assert read_traffic(path, 3, 64)[0].tolist() == [[0, 6, 0], [0, 0, 0], [7, 0, 0]]


def test_a_placement_reads_under_either_name_and_by_layer(run):
    slots = json.loads(text_of("sglang-placement.json"))["physical_to_logical_map"][0]
    tokens = FOLDER / "tokens-4x8.csv"
    expected = read_traffic(tokens, 4, 64, {"phy2log": slots})[0]
    assert (read_traffic(tokens, 4, 64, FOLDER / "sglang-placement.json")[0] == expected).all()
    assert (read_traffic(tokens, 4, 64, {"phy2log": [slots[::-1], slots]}, 1)[0] == expected).all()
    words = ["plan", "ndv5", "alltoallv", "--token-bytes", "14336", "--layer", "7", "--matrix"]
    assert run(*words, FOLDER / "moe-long-csv.csv").exit_code == 0


def read(tmp_path, name, content):
    if name in LOGS:
        return read_logs(saved(tmp_path, content), 8)
    if name in LOADS:
        return read_traffic(saved(tmp_path, content), 8, 64, layer=7)[0].tolist()
    return build(imported(tmp_path, content).description).digest()


@pytest.mark.parametrize("name", [*TOPOLOGIES, *LOGS, *LOADS])
def test_a_file_as_people_save_it_reads_the_same_and_a_damaged_one_is_read_or_refused(tmp_path, name):
    clean = read(tmp_path, name, text_of(name))
    for how in ("windows", "powershell", "indented") if name in LOADS else SAVINGS:
        assert read(tmp_path, name, SAVINGS[how](text_of(name))) == clean, how
    for seed in range(40):
        with suppress(synth.SynthError):
            read(tmp_path, name, mutated(text_of(name), seed))
