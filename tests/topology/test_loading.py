import json
import pickle
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from synth.errors import InputError, SynthError
from synth.importers.loading import cluster, write_cluster_file
from synth.topology.model import Constant
from tests.topology.helpers import EXAMPLES, example, made

STORED = Path(__file__).parents[1] / "stored"
NDV4 = 'format = 1\nnode = "ndv4"\nnodes = 2\n'
LIST = 'format = 1\ngpus = 2\nlinks = [\n{ between = ["gpu0", "gpu1"], bandwidth = "50 GB/s" },\n]\n'


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_a_written_file_reads_back_the_same(path, tmp_path):
    machine = cluster(path).with_constants({"nvlink.efficiency": Constant(0.5, "fitted", 'a "log"\n\x7f')})
    write_cluster_file(machine.description, tmp_path / "again.toml")
    again = cluster(tmp_path / "again.toml")
    assert (again.description, again.digest()) == (machine.description, machine.digest())


def test_stored_files_still_open():
    assert cluster(STORED / "cluster.toml").ranks == 6
    assert cluster(STORED / "link-list.toml").neighbours(1).tolist() == [0, 2]


def test_options_override_a_file():
    machine = cluster(example("rail-optimized"), nodes=4, fabric="Rail_Only", ranks="0-15")
    assert (machine.ranks, machine.fabric.kind, machine.fabric.nodes_per_leaf) == (16, "rail-only", 2)
    assert cluster(example("custom"), nodes=3).hosts == ("gpu-01", "gpu-02", "gpu-03")


def test_fewer_nodes_leave_out_the_faults_and_ranks_of_the_others():
    machine = cluster(made(faults={"node1/nic0": 0, "node3/nic0": 0, "node2": 0}, ranks="0-31:4"), nodes=2)
    assert (machine.description.faults, machine.ranks) == ({"node1/nic0": 0}, 4)
    assert cluster(cluster(example("custom"), nodes=4), nodes=2).ranks == 16
    with pytest.raises(InputError, match="There is no GPU 31"):
        cluster(example("custom"), nodes=2, ranks="0-31")
    with pytest.raises(InputError, match="past its first 2 nodes"):
        cluster(made(ranks="16-31"), nodes=2)


def test_igraph_can_still_plot_after_a_search_for_symmetry():
    pytest.importorskip("matplotlib")
    code = (
        "import synth; synth.cluster('dgx1').symmetry;"
        "from igraph.drawing.matplotlib.graph import mpl; assert mpl.__name__ == 'matplotlib'"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_constants_are_layered_and_ideal_is_the_data_sheet(tmp_path):
    (tmp_path / "c.toml").write_text(
        NDV4 + '[constants]\n"network.efficiency" = 0.5\nnetwork.latency_us = 7\n'
    )
    machine = cluster(tmp_path / "c.toml")
    assert (machine.rates_gbs[-1], machine.ideal().rates_gbs[-1], machine.links.latency_us[-1]) == (25, 50, 7)
    assert machine.constants["network.efficiency"].basis == "assumed"


def test_the_digest_follows_what_matters_and_survives_pickling():
    plain = made()
    others = [
        made(nodes=2),
        made(routing="ecmp"),
        made(ranks="1,0,2-31"),
        cluster("ndv4", nodes=4),
        made("ndv5"),
    ]
    assert len({machine.digest() for machine in (plain, *others)}) == 6
    assert pickle.loads(pickle.dumps(plain)).digest() == plain.digest()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding, tmp_path):
    (tmp_path / "cluster.txt").write_bytes(NDV4.replace("\n", "\r\n").encode(encoding))
    assert cluster(tmp_path / "cluster.txt").digest() == cluster("ndv4", nodes=2).digest()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NDV4.replace("nodes", "noddes"), "line 3: Unknown key 'noddes'. Did you mean 'nodes'"),
        (NDV4 + "[fabric]\noversubscribtion = 2", "line 5: .* Did you mean 'oversubscription'"),
        (NDV4 + '[fabric]\nkind = "rail_onyl"', "line 5: .* Did you mean 'rail-only'"),
        (NDV4 + '[fabric]\nrouting = "sprey"', "line 5: .* Did you mean 'spray'"),
        (NDV4 + '[fabric]\nkind = "custom"\nplanes = 2', "line 6: .*planes has no effect"),
        (
            NDV4 + '[fabric]\nkind = "custom"\nswitches = [{ name = "a", hosts = "n1" }]',
            "line 6: Unknown host",
        ),
        (NDV4 + "[fabric]\nplanes = 0", "line 5: .*planes.* >= 1"),
        (NDV4 + "[fabric]\nnodes_per_region = 1", "line 5: Nothing joins the regions"),
        (NDV4 + '[faults]\n"node1/nic3" = 0\n"node1/nic8" = 0', "line 6: .*names no part.*nic0 to nic7"),
        (NDV4 + '[faults]\n"node2/nic0" = 0', "line 5: .*names no part"),
        (NDV4 + 'hosts = ["node[1-2]"]\n[faults]\nnode0 = 0', "line 6: .*names no part.*node1/nic0"),
        (NDV4 + '[faults]\n"node1/" = 0', "line 5: .*names no part"),
        (NDV4 + '[faults]\n"node1/nic3" = "50%"', "line 5: Cannot read the fault"),
        (NDV4 + '[faults]\n"leaf8" = 0', "line 5: .*leaf0 to leaf7"),
        (NDV4 + '[faults]\n"node0/nic0" = 1.5', "line 5: .*from 0 to 1"),
        (NDV4 + '[faults]\n"node0/nic0" = nan', "line 5: .*from 0 to 1"),
        (NDV4 + "[faults]\nnode0 = 0\nnode1 = 0", "Every GPU is drained"),
        (NDV4 + '[constants]\n"nvlink.eficiency" = 1', "line 5: .* Did you mean 'nvlink.efficiency'"),
        (NDV4 + '[constants]\n"nvlink.efficiency" = 0', "line 5: .*above 0"),
        (NDV4 + 'hosts = ["n[1-99999999]"]', "line 4: .*past the limit"),
        (NDV4 + 'hosts = ["a", "a"]', "line 4: .*twice"),
        (NDV4.replace("2", "200000"), "line 3: .*past the limit of 1,048,576 GPUs"),
        (NDV4.replace("ndv4", "ndv44"), "line 2: .* Did you mean 'ndv4'"),
        (NDV4.replace("1", "2", 1), "line 1: Cannot read format 2"),
        (NDV4[:20], "not valid TOML"),
        ("", "'node' is missing"),
        (LIST.replace("50 GB/s", "0 GB/s"), "line 4: .*not positive"),
        (LIST.replace("50 GB/s", "-5 GB/s"), "line 4: .*not positive"),
        (LIST.replace('"50 GB/s"', "50"), "line 4: .*with its unit"),
        (LIST.replace("bandwidth", "bandwith"), "line 4: .* Did you mean 'bandwidth'"),
        (LIST.replace("gpu1", "gpu2"), "line 4: Unknown end of a link 'gpu2'"),
        (LIST.replace("gpu1", "gpu0"), "line 4: .*to itself"),
        (LIST.replace("gpus = 2", "gpus = 3"), r"Rank 2 \(gpu2\) is cut off"),
        (LIST.replace("gpus = 2", "gpus = 5000"), "line 2: .*limit of 4,096"),
        (
            LIST.replace("2", "4000").replace('"gpu0", "gpu1"', '"gpu[0-3999]", "gpu[0-3999]"'),
            "limit of 65,536",
        ),
        (LIST + 'gpu = "a1000"', "line 6: .* Did you mean 'a100'"),
        (LIST + "nodes = 2", "has no NICs"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=message) as refusal:
        cluster(tmp_path / "bad.toml")
    assert "bad.toml" in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ndv44"], "Did you mean 'ndv4'"),
        (["missing.toml"], "Cannot read missing.toml"),
        (["ring:0"], "Write ring:8"),
        (["ring:4x4"], "Write ring:8"),
        (["torus:999x999"], "limit of 4,096"),
        (["ndv4", "--nodes", "0"], "whole number from 1"),
        (["ndv4", "--nodes", "99999999999999999999"], "past the limit"),
        (["ndv4", "--fabric", "rails-only"], "Did you mean 'rail-only'"),
        (["ndv4", "--ranks", "0-8"], "from 0 to 7"),
        (["ndv4", "--ranks", "1,1"], "twice"),
        (["ndv4", "--ranks", "one"], "Write 0-8"),
    ],
)
def test_bad_arguments_exit_with_status_2(arguments, message, run):
    result = run("topology", "show", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_mutated_files_end_in_a_cluster_or_a_refusal(tmp_path):
    chance, outcomes = random.Random(0), set()
    texts = [path.read_text() for path in (*EXAMPLES, STORED / "node.toml")]
    words = sorted({word for text in texts for word in re.findall(r'"[^"]*"|\w+', re.sub("#.*", "", text))})
    values = [
        "0",
        "1",
        "3",
        "5",
        "-1",
        "1.5",
        "inf",
        "true",
        "[]",
        "{}",
        '""',
        "[[0]]",
        "9" * 30,
        "2020-01-01",
    ]
    for _ in range(600):
        tokens = re.findall(r'"[^"]*"|[\w.]+|.|\n', re.sub("#.*", "", chance.choice(texts)))
        for _ in range(chance.randint(1, 2)):
            at = chance.choice(
                [i for i, token in enumerate(tokens) if len(token) > 1 or token.isdigit()] or [0]
            )
            tokens[at] = chance.choice(values if tokens[at][0].isdigit() or chance.random() < 0.3 else words)
        (tmp_path / "mutant.toml").write_text("".join(tokens))
        try:
            machine = cluster(tmp_path / "mutant.toml")
            outcomes.add(machine.symmetry.ranks == len(machine.levels[0].group))
        except SynthError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_list_and_show(run):
    listed = json.loads(run("topology", "list", "--json").stdout)
    assert {row["name"]: row["nics"] for row in listed}["p5"] == 32
    assert "Standard_ND96asr_v4" in run("topology", "list").stdout
    shown = json.loads(run("topology", "show", "p4d", "--nodes", 3, "--json").stdout)
    assert [shown[key] for key in ("gpus", "nodes", "nics", "assumptions")] == [24, 3, 12, []]
    assert "node1/nic3 is out" in run("topology", "show", EXAMPLES[0].with_name("faults.toml")).stdout


def test_the_catalogue_needs_no_numpy():
    code = "import sys; from synth.topology.catalogue import digest, resolve; digest(resolve('NDv4'))"
    code += "; print('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
