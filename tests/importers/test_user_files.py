"""Files as people have them. Each stands for a kind of fault."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

import synth
from synth.importers.loading import build
from synth.importers.logs import read_logs
from synth.importers.matrices import read_traffic
from tests.importers.helpers import DUMP, imported, mutated, smi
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


@pytest.mark.parametrize(
    "said",
    [
        "$ mpirun -x NCCL_ALGO=Tree -np 16 ./build/all_reduce_perf -b 1K",
        "+ export NCCL_ALGO=allreduce:tree",
        'declare -x NCCL_ALGO="Tree"',
    ],
)
def test_a_setting_that_only_the_shell_shows_holds_for_the_run_below_it(tmp_path, said):
    log = text_of("per-iteration-columns.log")
    prose = "# export NCCL_ALGO=Ring\nNext we might try NCCL_ALGO=Ring\n"
    logs = read_logs(saved(tmp_path, f"{prose}{log}{said}\n{log}"), 8)
    assert [each.algorithm for each in logs] == [None, "tree"]


def test_a_run_without_the_switch_fits_none_of_its_constants(tmp_path):
    log = text_of("algo-per-collective.log")
    log = log.replace("ALGO set by environment to allreduce:tree", "NVLS_ENABLE set by environment to 0.")
    fitted = synth.calibrate(synth.cluster("ndv5", nodes=2), saved(tmp_path, log)).fitted
    assert fitted and not any("nvls" in name for name in fitted)


def test_a_gpu_that_the_catalogue_lacks_is_another_gpu_too(tmp_path):
    log = saved(tmp_path, text_of("per-iteration-columns.log").replace("H100 80GB HBM3", "RTX A4000"))
    bundle = synth.tune("ndv5", "allreduce", target="nccl", measured=log, output=tmp_path / "bundle")
    for warnings in (synth.calibrate("ndv5", log).warnings, bundle.warnings):
        assert any("ran on RTX A4000 GPUs" in warning for warning in warnings)


@pytest.mark.parametrize(
    "text",
    [
        "time,size\n1234.5,65536\n",
        'Size (B),Time (us),notes\n"65,536","1,234.5"\n',
        "time_us;size_bytes\n1234,5;65.536\n",
        "size\ttime\n65 536\t1234.5\n",
    ],
)
def test_a_sheet_of_timings_is_read_by_its_header(tmp_path, text):
    (log,) = read_logs(saved(tmp_path, text, "allreduce.csv"), 8)
    assert [(row.size_bytes, row.time_us) for row in log.rows] == [(65536, 1234.5)]


@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_nic_of_any_host_is_named(tmp_path, slow):
    cpu = DUMP[DUMP.index("<cpu") : DUMP.index("</system>")]
    hosts = [
        cpu.replace('"0x1"', f'"0x{n}"').replace("400000", "100000" if n == slow else "400000")
        for n in (0, 1)
    ]
    description = imported(tmp_path, f"<system>{''.join(hosts)}</system>").description
    assert description.node.nic_bandwidth == "200 Gb/s"
    assert any(note.startswith(f"node{slow} ") and "mlx5_0" in note for note in description.assumptions)


def test_a_narrow_pcie_link_beside_nvlink_is_named(tmp_path):
    text = DUMP.replace('device="0x20b0"', 'device="0x20b0" link_speed="16 GT/s" link_width="16"')
    notes = imported(tmp_path, text.replace('width="16"', 'width="4"', 1)).description.assumptions
    assert any(note.startswith("gpu1:") and "PCIe" in note for note in notes)


@pytest.mark.parametrize("listed", ["", "GPU 0: NVIDIA RTX A6000\n", "GPU 0: NVIDIA GeForce RTX 3090\n"])
def test_a_bridge_of_four_links_is_a_pcie_cards(tmp_path, listed):
    matrix = smi(4, lambda a, b: "NV4" if a // 2 == b // 2 else "SYS")
    cluster = build(imported(tmp_path, listed + matrix).description)
    assert (cluster.gpu.name, rate_gbs(cluster, 0, 1)) == ("a40", pytest.approx(56.24))


@pytest.mark.parametrize(
    "text",
    [
        "layer,expert,hits\n0,0,1\n0,1,1\n1,0,4\n1,1,6\n",
        "model,data,layer,expert,count\nm,d,layer_1,e0,4\nm,d,layer_1,e1,6\nm,d,layer_0,e0,1\n",
        ",e0,e1\nlayer0,1,1\nlayer1,4,6\n",
        "Layer 1,4,6\nLayer 2,1,1\n",
        '{"tokens_per_layer": [[1, 1], [4, 6]]}',
    ],
)
def test_layers_are_never_taken_for_senders(tmp_path, text):
    with pytest.raises(synth.InputError, match="Give --layer"):
        read_traffic(saved(tmp_path, text), 2, 64)
    assert read_traffic(saved(tmp_path, text), 2, 64, layer=1)[0].tolist() == [[2, 3], [2, 3]]


def test_a_layer_picks_a_row_of_a_bare_sheet(tmp_path):
    assert read_traffic(saved(tmp_path, "1,1\n4,6\n"), 2, 64, layer=1)[0].tolist() == [[2, 3], [2, 3]]


def test_pairs_may_name_their_ranks_and_end_in_a_total(tmp_path):
    path = saved(tmp_path, "from,to,sent\ngpu0,gpu1,5\ngpu1,gpu0,7\nTotal,,12\n")
    assert read_traffic(path, 2, 64)[0].tolist() == [[0, 5], [7, 0]]


@pytest.mark.parametrize(
    ("text", "token_bytes", "remedy"),
    [
        ("src,dst,tokens\n0,1,5\n", None, "counts tokens. Give --token-bytes"),
        ("src,dst,bytes\n0,1,5\n", 64, "counts bytes. Leave out --token-bytes"),
        ("src,dst,a,b\n0,1,5,6\n1,0,5,6\n", 64, "Name one `count`"),
        ("src,dst,tokens\n", 64, "has no counts"),
        ("```json\n[[0, 1], [1, 0]]\n```", 64, "not valid JSON"),
    ],
)
def test_doubtful_counts_are_refused_with_their_cause(tmp_path, text, token_bytes, remedy):
    with pytest.raises(synth.InputError, match=remedy):
        read_traffic(saved(tmp_path, text), 2, token_bytes)


def test_a_sheet_of_placements_is_read_by_its_header(tmp_path):
    path = saved(tmp_path, "note,gpu,layer,expert_id\na,0,0,0\nb,1,0,1\nc,1,1,0\nd,0,1,1\n")
    assert read_traffic([[1, 2], [3, 4]], 2, 64, path, 1)[0].tolist() == [[2, 1], [4, 3]]


def test_an_infinite_number_in_json_is_refused(tmp_path):
    with pytest.raises(synth.InputError, match="broken or unknown JSON"):
        imported(tmp_path, text_of("amd-json.json").replace('"gpu": 0', '"gpu": Infinity', 1))
