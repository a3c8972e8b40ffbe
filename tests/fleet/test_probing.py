import csv
import json
import subprocess
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import synth
from synth.fleet import probe_files
from synth.fleet.diagnosis import diagnose
from synth.fleet.probe_rounds import plan_probes
from synth.importers.loading import build
from synth.topology.schema import Description, Fabric
from tests.importers.helpers import SAMPLES, imported, mutated

FABRICS = {
    "rails": Fabric(nodes_per_leaf=4),
    "rail-only": Fabric(kind="rail-only", nodes_per_leaf=5),
    "fat-tree": Fabric(kind="fat-tree", nodes_per_leaf=1, routing="ecmp"),
    "dragonfly": Fabric(kind="dragonfly", nodes_per_leaf=2, nodes_per_pod=4),
    "pinned": Fabric(nodes_per_leaf=4, spines=2, routing="pinned"),
    "pinned pods": Fabric(kind="fat-tree", nodes_per_leaf=2, nodes_per_pod=6, spines=2, routing="pinned"),
    "pinned planes": Fabric(kind="rail-only", nodes_per_leaf=6, spines=2, planes=2, routing="pinned"),
}


def make(fabric, nodes=12, **faults):
    return build(Description(node="p4d", nodes=nodes, fabric=fabric, faults=faults))


def flat(cluster):
    return [probe for probes in plan_probes(cluster) for probe in probes]


def simulate(probes, planted, seed=0):
    """A test runs at the rate of its worst part, with 5% noise."""
    noise = np.random.default_rng(seed).normal(1, 0.05, len(probes))
    shares = [min(planted.get(p.name, 1) for p in probe.headroom) for probe in probes]
    return [(test, probe.expected_gbs * shares[test] * noise[test]) for test, probe in enumerate(probes)]


def accused(diagnosis):
    return {name: fault.share for fault in diagnosis.faults for name in (fault.label, *fault.alternatives)}


@pytest.mark.parametrize("name", FABRICS)
def test_rounds_share_no_link_and_cover_every_nic(name):
    cluster = make(FABRICS[name])
    rounds = plan_probes(cluster)
    for probes in rounds:
        links = [link for probe in probes for link in probe.links]
        assert len(set(links)) == len(links)
        if cluster.routing != "pinned":  # judged by the cluster's own paths too
            ends = [[int(end.host[4:]) * 8 + end.nic * 2 for end in (p.src, p.dst)] for p in probes]
            assert (cluster.paths(*np.array(ends).T).shares > 0).sum(axis=0).max() == 1
    tested = [end.name for probes in rounds for probe in probes for end in (probe.src, probe.dst)]
    assert all(tested.count(f"node{node}/nic{nic}") >= 3 for node in range(12) for nic in range(4))


def test_pinned_tests_cover_every_uplink():
    links = {link for probe in flat(make(FABRICS["pinned pods"])) for link in probe.links}
    assert links >= {f"leaf{leaf}-spine{leaf // 3 * 2 + spine}" for leaf in range(6) for spine in (0, 1)}
    assert links >= {f"spine{spine}-core" for spine in range(4)}


def test_known_faults_lower_the_expected_rate_and_are_kept():
    cluster = make(FABRICS["rails"], **{"node1/nic0": 0, "node2/nic1": 0.5})
    probes = flat(cluster)
    assert not any("node1/nic0" in probe.links for probe in probes)
    slow = {probe.expected_gbs for probe in probes if "node2/nic1" in probe.links}
    assert slow == {6.25 * cluster.constant("network.efficiency")}
    assert diagnose(cluster, probes, simulate(probes, {})).description == cluster.description


@pytest.mark.parametrize(
    ("name", "planted"),
    [
        ("rails", {}),
        ("rails", {"node3/nic1": 0.7, "node7": 0.4, "leaf2": 0.6}),
        ("rails", {"node0/nic0": 0, "node0/nic1": 0, "node0/nic2": 0}),
        ("rail-only", {"node10/nic0": 0.7, "node1/nic0": 0, "node2/nic0": 0.3}),
        ("rail-only", {"leaf1": 0, "leaf2": 0, "node3": 0.7}),
        ("fat-tree", {"node4/nic2": 0.5}),
        ("pinned", {"leaf5-spine1": 0.7, "leaf6-spine1": 0, "node2/nic2": 0.6}),
        ("pinned", {"spine0": 0.5}),
        ("pinned pods", {"spine3-core": 0.6}),
        ("pinned planes", {"plane1/leaf0-spine1": 0.7, "node3/nic2/plane0": 0}),
    ],
)
def test_planted_faults_are_found_and_nothing_else(name, planted):
    cluster = make(FABRICS[name])
    probes = flat(cluster)
    diagnosis = diagnose(cluster, probes, simulate(probes, planted))
    assert accused(diagnosis) == pytest.approx(planted, abs=0.06)
    assert build(diagnosis.description).description.faults == pytest.approx(planted, abs=0.06)
    assert not diagnosis.warnings


def test_random_faults_on_64_nodes_are_found():
    cluster = synth.cluster("ndv4", nodes=64)
    probes = flat(cluster)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        planted = {
            f"node{rng.integers(64)}/nic{rng.integers(8)}": rng.choice([0, 0.4, 0.7]) for _ in range(3)
        }
        assert accused(diagnose(cluster, probes, simulate(probes, planted, seed))).keys() == planted.keys()


def test_without_pinning_a_slow_uplink_names_its_leaf():
    cluster = make(FABRICS["rails"])
    probes = flat(cluster)
    slow = [any(link.startswith("leaf5-") for link in probe.links) for probe in probes]
    diagnosis = diagnose(cluster, probes, [(i, p.expected_gbs / (1 + slow[i])) for i, p in enumerate(probes)])
    assert accused(diagnosis) == {"leaf5": 0.5}
    assert build(diagnosis.description).description.faults == {"leaf5-spine0": 0.5, "leaf5-spine1": 0.5}


def test_one_bad_cable_takes_its_share_of_the_link():
    cluster = make(FABRICS["pinned"])
    probes = flat(cluster)
    dead = [any(p.name == "leaf1-spine0" and p.cable == 1 for p in probe.headroom) for probe in probes]
    diagnosis = diagnose(cluster, probes, [(i, p.expected_gbs * (not dead[i])) for i, p in enumerate(probes)])
    assert (accused(diagnosis), diagnosis.description.faults) == (
        {"leaf1-spine0@1": 0},
        {"leaf1-spine0": 0.5},
    )


def test_two_nics_that_only_meet_each_other_are_both_suspects():
    cluster = make(Fabric(kind="rail-only"), nodes=2)
    probes = flat(cluster)
    assert accused(diagnose(cluster, probes, simulate(probes, {"node1/nic2": 0}))).keys() == {
        "node0/nic2",
        "node1/nic2",
    }


def test_nodes_under_a_dead_leaf_are_drained(tmp_path):
    cluster = build(
        imported(
            tmp_path, SAMPLES["tree"] + "SwitchName=top Switches=l\nSwitchName=l Nodes=m[1-3]"
        ).description
    )
    probes = flat(cluster)
    diagnosis = diagnose(cluster, probes, simulate(probes, {"leaf.1": 0}))
    assert accused(diagnosis) == {"leaf.1": 0}
    assert not {"n01", "n03"} & set(build(diagnosis.description).hosts)


def test_the_filled_in_table_gives_a_cluster_file(run, tmp_path):
    assert run("probe", "plan", "ndv4", "--nodes", 8, "-o", tmp_path / "tests.csv").exit_code == 0
    rows = list(csv.DictReader((tmp_path / "tests.csv").read_text().splitlines()))
    lines = ["Monday's run", "", "Src;Dst;Measured Gbps"]
    for row in rows:
        gbps = (
            "timeout" if "node5/nic3" in (row["src"], row["dst"]) else f"{float(row['expected_gbs']) * 8:.1f}"
        )
        lines.append(f"{row['src']};{row['dst']};{gbps.replace('.', ',')}")
    (tmp_path / "results.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = run(
        "probe", "judge", "ndv4", tmp_path / "results.csv", "--nodes", 8, "-o", tmp_path / "c.toml", "--json"
    )
    assert len(json.loads(result.stdout)["good"]["nodes"]) == 7
    assert synth.cluster(tmp_path / "c.toml").description.faults == {"node5/nic3": 0}


def test_the_script_prints_results_and_keeps_names_as_text(tmp_path):
    cluster = build(Description(node="ndv2", hosts=("a$(exit)", "b';c"), fabric=Fabric(routing="pinned")))
    tests = probe_files.rows(cluster, plan_probes(cluster))
    fakes = """sleep() { :; }; PIN_ROUTE=pin; pin() { shift; "$@"; }; timeout() { shift; "$@"; }
        ssh() { shift 3; eval "$*"; }
        ib_write_bw() { for last; do :; done; echo "$last" >> called; echo " 1048576 9 0.0 96.0 0.1"; }
"""
    done = subprocess.run(
        ["sh"], input=fakes + probe_files.as_script(tests), cwd=tmp_path, text=True, capture_output=True
    )
    (tmp_path / "results.csv").write_text(done.stdout)
    assert probe_files.read_results(tmp_path / "results.csv", tests) == [(0, 12), (1, 12), (2, 12)]
    assert set((tmp_path / "called").read_text().split()) <= {"--report_gbits", *cluster.hosts}
    assert "\n1,1,'=a," in probe_files.as_csv([replace(tests[0], src="=a")])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2", "line 1: expected a header"),
        ("test,measured_gbs\n1,20\n9999,20", "line 3: the plan has no such test"),
        ("test,src,measured_gbs\n1,node9/nic0,20", "line 2: the plan has no such test"),
        ("test,measured_gbs\n1,-20", "line 2: cannot read the rate"),
        ("test,measured_gbs\n1,20,5", "line 2: more cells"),
        ("test,measured_gbs\n1,", "no results"),
        ("test,measured_gbs\n1,0\n2,0", "every test failed"),
    ],
)
def test_bad_results_are_refused(run, tmp_path, text, cause):
    (tmp_path / "results.csv").write_text(text)
    result = run("probe", "judge", "ndv4", tmp_path / "results.csv", "--nodes", 4)
    assert result.exit_code == 2 and cause in result.stderr


def test_damaged_results_end_in_a_diagnosis_or_a_refusal(tmp_path):
    cluster = make(FABRICS["rails"], nodes=4)
    rounds = plan_probes(cluster)
    tests, probes = probe_files.rows(cluster, rounds), flat(cluster)
    text = "test,src,measured_gbs\n" + "".join(f"{row.test},{row.src},11.5\n" for row in tests)
    for seed in range(150):
        (tmp_path / "results.csv").write_text(mutated(text, seed))
        with suppress(synth.SynthError):
            assert diagnose(cluster, probes, probe_files.read_results(tmp_path / "results.csv", tests)).good
