import csv
import json
import textwrap
from contextlib import suppress

import numpy as np
import pytest
import yaml

import synth
from synth.importers.loading import build
from tests.importers import helpers
from tests.importers.helpers import SAMPLES, beside, ibnetdiscover, imported, rail_cables, rocm, smi

SAVINGS = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "indented": lambda text: textwrap.indent(text, "    "),
    "prompts": lambda text: f"(base) [me@login ~]$ cat it\n{text}\n(base) [me@login ~]$ ",
    "fenced": lambda text: f"```\n{text}\n```\n",
    "web": lambda text: text.expandtabs().replace("  ", " \u00a0"),
    "double-spaced": lambda text: text.replace("\\\n", "").replace("\n", "\n\n"),
}


def rate_gbs(cluster, src, dst):
    shares = cluster.paths(np.array([src]), np.array([dst])).shares
    return (cluster.links.nominal_gbs[shares.indices] / shares.data).min() if shares.nnz else 0


def notes(result):
    return " ".join(result.description.assumptions)


@pytest.mark.parametrize("name", SAMPLES)
def test_files_read_the_same_however_they_were_saved(tmp_path, name):
    clean = imported(tmp_path, SAMPLES[name])
    for saving, save in SAVINGS.items():
        assert imported(tmp_path, save(SAMPLES[name])) == clean, saving


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_files_end_in_a_cluster_or_a_refusal(tmp_path, name):
    for seed in range(60):
        with suppress(synth.SynthError):
            assert build(imported(tmp_path, helpers.mutated(SAMPLES[name], seed)).description).ranks


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.replace("\tGPU0", "\x1b[4mGPU0", 1).replace(
            "NUMA Affinity", "NUMA Affinity\x1b[0m"
        ),
        lambda text: text.replace("\tGPU0", "[4mGPU0", 1),
        lambda text: text.replace("PIX\tSYS", "PIXSYS").replace(" X \t", " X "),
        lambda text: text.replace("\tNIC2\t", "\nNIC2\t").replace("NV12\tPIX", "NV12\nPIX"),
        lambda text: textwrap.indent(text.replace("\t", " | "), "> "),
        lambda text: textwrap.indent(text, "node01: "),
    ],
)
def test_a_pasted_matrix_reads_like_the_original(tmp_path, damage):
    assert imported(tmp_path, damage(helpers.SWITCHED)) == imported(tmp_path, helpers.SWITCHED)


@pytest.mark.parametrize(
    ("gpus", "cell", "gpu", "switched", "gbs"),
    [
        (4, "NV4", "a100", False, 100),
        (4, "NV6", "h100", False, 150),
        (4, "NV18", "gb200", True, 900),
        (8, "NV8", "h100", True, 200),
        (16, "NV6", "v100", True, 150),
    ],
)
def test_a_switch_is_told_from_a_mesh(tmp_path, gpus, cell, gpu, switched, gbs):
    result = imported(tmp_path, smi(gpus, lambda a, b: cell))
    cluster = build(result.description)
    assert (cluster.gpu.name, cluster.has_nvswitch, rate_gbs(cluster, 0, 3)) == (gpu, switched, gbs)
    assert f"GPUs are {gpu}" in notes(result)


def test_a_named_gpu_with_fewer_links_than_its_row_is_behind_a_switch(tmp_path):
    matrix = smi(4, lambda a, b: "NV6")
    assert build(imported(tmp_path, "GPU 0: Tesla V100-SXM3-32GB\n" + matrix).description).has_nvswitch
    assert build(imported(tmp_path, matrix, like="dgx2").description).has_nvswitch


def test_an_uneven_mesh_is_of_the_gpus_that_come_in_one(tmp_path):
    cube = rocm(8, weight=lambda a, b: "15" if a ^ b in (1, 2, 4) else "30", kind=lambda a, b: "XGMI")
    assert imported(tmp_path, cube).description.node.gpu == "mi250"
    assert (
        imported(tmp_path, smi(4, lambda a, b: "NV1" if (a + b) % 2 else "NV2")).description.node.gpu
        == "v100"
    )


def test_matrices_that_differ_are_not_dropped_in_silence(tmp_path):
    first, second = (smi(4, lambda a, b, cell=cell: cell) for cell in ("NV4", "NV6"))
    assert "matrices that differ" in notes(imported(tmp_path, first + second))
    assert "matrices that differ" not in notes(imported(tmp_path, first + first))


def test_a_matrix_in_a_log_reads_like_the_original(tmp_path):
    logged = textwrap.indent(helpers.SWITCHED, "2025-05-01T10:00:00.123Z ")
    assert imported(tmp_path, logged) == imported(tmp_path, helpers.SWITCHED)


def test_half_a_node_gets_half_the_nics_of_like(tmp_path):
    result = imported(tmp_path, smi(4, lambda a, b: "NV18"), like="ndv5")
    assert result.nics == 4
    assert "4 in all" in notes(result)


def test_yaml_reads_the_same_with_sorted_keys_and_the_default_wins_a_tie(tmp_path):
    flat = {"topology": "flat", "tree": {"switches": [{"switch": "one", "nodes": "n[01-05]"}]}}
    wide = yaml.safe_load(helpers.YAML)[0]
    blocks = {"block": {"blocks": [{"block": "a", "nodes": "n[01-05]"}]}, "topology": "blocks"}
    result = imported(tmp_path, yaml.safe_dump([blocks, flat, wide]), like="ndv4")
    assert result.description.fabric == imported(tmp_path, helpers.YAML, like="ndv4").description.fabric


def test_a_leaf_may_have_no_nodes_but_a_file_may_not_end_so(tmp_path):
    assert imported(tmp_path, "SwitchName=idle Nodes=\n" + helpers.TREE).nodes == 5
    with pytest.raises(synth.SynthError, match="cut off"):
        imported(tmp_path, helpers.TREE + "SwitchName=idle Nodes=\n")


def test_adapters_without_host_names_are_a_node_each(tmp_path):
    cables = [(f"MT4123 ConnectX6 {adapter}", "leaf", "4xHDR") for adapter in range(12)]
    result = imported(tmp_path, ibnetdiscover(cables))
    assert (result.nodes, result.nics, build(result.description).nodes) == (12, 12, 12)
    assert "a node of its own" in notes(result)


def test_taccl_hubs_and_one_way_links_are_accounted_for(tmp_path):
    hub = imported(tmp_path, '{"gpus_per_node": 4, "nics_per_node": 1, "node_betas_list": [8]}')
    assert rate_gbs(build(hub.description), 0, 3) == pytest.approx(2**20 / 8e3, rel=1e-3)
    assert "gpu0-gpu2" in notes(imported(tmp_path, helpers.TACCL.replace("[0, 1, 1]", "[0, 1, 0]")))


def test_bridged_pairs_reach_each_other_over_pcie(tmp_path):
    cluster = build(
        imported(tmp_path, smi(4, lambda a, b: "NV12" if a // 2 == b // 2 else "SYS")).description
    )
    assert (rate_gbs(cluster, 0, 1), rate_gbs(cluster, 1, 2)) == (300, 31)


@pytest.mark.parametrize(
    ("nics", "expected"),
    [
        ([beside(0, 1), beside(0, 1), beside(2, 3), beside(2, 3), beside()], [[0], [1], [2], [3]]),
        ([beside(3), beside(3), beside(2), beside(0), beside(1)], [[3], [4], [2], [0]]),
        ([beside(3), beside(1)], [[1], [1], [0], [0]]),
        ([beside(gpu // 2) for gpu in range(8)], [[0, 1], [2, 3], [4, 5], [6, 7]]),
    ],
)
def test_each_gpu_takes_its_nearest_nics(tmp_path, nics, expected):
    result = imported(tmp_path, smi(4, lambda a, b: "NV12", nics))
    assert result.nics == len(nics)
    assert [list(own) for own in result.description.node.gpu_nics] == expected


def test_hidden_nvlink_is_an_assumption_or_comes_from_like(tmp_path):
    text = "$ nvidia-smi topo -mp\n" + smi(8, lambda a, b: "SYS", legend=False)
    assert "PCIe alone" in notes(imported(tmp_path, text))
    cluster = build(imported(tmp_path, text, like="ndv5").description)
    assert (cluster.gpu.name, rate_gbs(cluster, 0, 7), cluster.nics) == ("h100", 450, 8)


def test_what_the_file_says_beats_like(tmp_path):
    cluster = build(imported(tmp_path, smi(8, lambda a, b: "NV8"), like="ndv5").description)
    assert rate_gbs(cluster, 0, 1) == 200


def test_xgmi_through_another_gpu_is_no_link(tmp_path):
    cluster = build(imported(tmp_path, SAMPLES["rocm-smi"]).description)
    assert cluster.gpu.vendor == "amd"
    assert cluster.neighbours(0).tolist() == [1, 3]


def test_a_bandwidth_table_gives_the_rates(tmp_path):
    rates = {1: "50000-200000", 2: "0-0", 3: "50000-50000"}
    text = rocm(4, kind=lambda a, b: "XGMI", rate=lambda a, b: rates[a ^ b])
    cluster = build(imported(tmp_path, text).description)
    assert [rate_gbs(cluster, 0, peer) for peer in (1, 2, 3)] == [200, 0, 50]
    assert rate_gbs(build(imported(tmp_path, helpers.AMD_SMI).description), 0, 1) == 128


def test_a_bare_pci_tree_is_numbered_by_bus_id(tmp_path):
    result = imported(tmp_path, helpers.PCI_TREE)
    node = result.description.node
    assert (result.gpus, result.nics, node.gpu_nics) == (2, 2, ((0,), (1,)))
    assert rate_gbs(build(result.description), 0, 1) == 15.5


def test_a_dump_gives_rates_and_counts_only_rdma_ports(tmp_path):
    result = imported(tmp_path, helpers.DUMP)
    node = result.description.node
    assert (result.nics, node.nic_bandwidth, node.network, node.gpu) == (2, "200 Gb/s", "roce", "a100")
    assert rate_gbs(build(result.description), 0, 1) == 100


def test_taccl_costs_become_rates(tmp_path):
    cluster = build(imported(tmp_path, helpers.TACCL, '{"nnodes": 2}').description)
    assert [rate_gbs(cluster, 0, peer) for peer in (1, 2, 3)] == pytest.approx(
        [32.768, 16.384, 8.192], rel=1e-3
    )


@pytest.mark.parametrize("name", ["tree", "yaml", "blocks"])
def test_a_node_and_a_network_combine(tmp_path, name):
    result = imported(tmp_path, helpers.SWITCHED, SAMPLES[name])
    cluster = build(result.description)
    assert (result.gpus, result.nodes, result.nics) == (20, 5, 25)
    assert list(cluster.hosts) == ["n01", "n02", "n03", "n04", "n05"]
    assert cluster.levels[-1].group[::4].tolist() == [0, 1, 0, 1, 1]


def test_blocks_are_domains_where_nvlink_spans_nodes(tmp_path):
    cluster = build(imported(tmp_path, helpers.BLOCKS, helpers.TREE, like="gb200").description)
    assert (rate_gbs(cluster, 0, 8), rate_gbs(cluster, 0, 4)) == (900, 50)


def test_a_tree_without_a_root_gets_one_and_says_so(tmp_path):
    result = imported(tmp_path, "SwitchName=a Nodes=n[1-2]\nSwitchName=b Nodes=n[2-3]\n")
    assert (result.gpus, result.nodes) == (None, 3)
    assert "No switch joins a, b" in notes(result) and "kept on the first: n2" in notes(result)
    assert rate_gbs(build(result.description), 0, 16) > 0


def test_scontrol_reads_like_the_file(tmp_path):
    shown = """SwitchName=top Level=1 LinkSpeed=1 Nodes=n[01-05] Switches=leaf.[1-2]
    SwitchName=leaf.1 Level=0 LinkSpeed=1 Nodes=n[01,03]
    SwitchName=leaf.2 Level=0 LinkSpeed=1 Nodes=n[02,04-05]"""
    assert imported(tmp_path, shown) == imported(tmp_path, helpers.TREE)


def test_cables_show_missing_and_slow_nics(tmp_path):
    cables = [cable for cable in rail_cables() if cable[0] not in ("gpu-1 mlx5_1", "gpu-2 mlx5_3")]
    cables += [("gpu-2 mlx5_3", "leaf13", "4xHDR"), ("login mlx5_0", "leaf00", "4xNDR")]
    cables += [("MT4129 ConnectX7 Mellanox", "leaf00", "4xNDR"), ("X Aggregation Node", "spine0", "4xNDR")]
    result = imported(tmp_path, ibnetdiscover(cables))
    assert (result.nodes, result.nics, result.description.faults) == (4, 17, {"gpu-2/nic3": 0.5})
    cluster = build(result.description)
    assert [rate_gbs(cluster, 0, rank) for rank in (4, 5, 6, 11)] == [50, 0, 50, 25]


@pytest.mark.parametrize("nics", [0, 2, 8])
def test_a_node_with_other_nics_than_the_network_still_combines(tmp_path, nics):
    node = smi(8, lambda a, b: "NV12", [beside(nic * 8 // nics, of=8) for nic in range(nics)])
    cluster = build(imported(tmp_path, node, SAMPLES["ibnetdiscover"]).description)
    assert all(rate_gbs(cluster, gpu, 24 + gpu) == 50 for gpu in range(8))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("\n\nhello", 3, "unknown format"),
        ("", 1, "empty"),
        ("\n".join(helpers.SWITCHED.split("\n")[:4]), 4, "row of GPU3 is missing"),
        (helpers.SWITCHED[: helpers.SWITCHED.index("\nGPU2") + 14], 4, "needs 9 cells"),
        (helpers.AMD_SMI[:-12], 9, "row of 0000:22:00.0"),
        (helpers.PCI_TREE[:300], 8, "broken XML"),
        ('<!DOCTYPE s [<!ENTITY a "b">]>\n<system/ >&a;<system >', 1, "entities"),
        ("\nSwitchName=a Nodes=n[1-999999999999]", 2, "past the limit"),
        ("SwitchName=a Nodes=r[1-999]n[1-999]", 1, "past the limit"),
        ("SwitchName=a Nodes=n[1-", 1, "brackets"),
        ("SwitchName=a Nodes=n1\nSwitchNa", 2, "expected SwitchName"),
        ("SwitchName=a Nodes=n1\nSwitchName=t Switches=a,b", 2, "never defined"),
        ("SwitchName=a Nodes=n1 Switches=b\nSwitchName=b Switches=a", 1, "loop"),
        (helpers.YAML.replace("n[01,03]", "n[1-70000]"), 8, "past the limit"),
        ("\n".join(SAMPLES["ibnetdiscover"].split("\n")[:8]), 7, "other end"),
        (helpers.TACCL[:90], 3, "broken JSON"),
    ],
)
def test_bad_input_is_refused_with_file_and_line(run, tmp_path, text, line, cause):
    (tmp_path / "bad.txt").write_text(text)
    result = run("topology", "import", tmp_path / "bad.txt", "-o", tmp_path / "cluster.toml")
    assert result.exit_code == 2
    assert f"bad.txt, line {line}: " in result.stderr and cause in result.stderr
    assert not (tmp_path / "cluster.toml").exists()


def test_two_different_nodes_are_refused(tmp_path):
    with pytest.raises(synth.InputError, match="both describe a node"):
        imported(tmp_path, helpers.SWITCHED, helpers.DUMP)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_written_file_is_the_cluster_that_the_foreign_one_is(run, tmp_path, name):
    (tmp_path / "foreign").write_text(SAMPLES[name])
    assert run("topology", "import", tmp_path / "foreign", "-o", tmp_path / "cluster.toml").exit_code == 0
    written, foreign = synth.cluster(tmp_path / "cluster.toml"), synth.cluster(tmp_path / "foreign")
    assert (written.digest(), written.assumptions) == (foreign.digest(), foreign.assumptions)


@pytest.mark.parametrize("name", ["nvidia-smi", "rocm-smi", "pci-tree", "taccl"])
def test_a_node_description_leads_to_a_plan(run, tmp_path, name):
    (tmp_path / "node").write_text(SAMPLES[name])
    arguments = "allgather", "--nodes", 2, "--size", "1MB", "--effort", "low", "-o", tmp_path / "plan.xml"
    assert run("plan", tmp_path / "node", *arguments).exit_code == 0
    assert run("verify", tmp_path / "plan.xml").exit_code == 0


def test_the_corpus_gives_its_counts(run, corpus):
    with (corpus / "topologies/expected.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if row["gpus"] or row["nodes"]]
    for row in rows:
        totals = json.loads(run("topology", "import", corpus / "topologies" / row["file"], "--json").stdout)
        for key in ("gpus", "nodes", "nics"):
            assert totals[key] == (int(row[key]) if row[key] else None), (row["file"], key)
        assert totals["assumptions"] or row["fabric"] != "unstated"
