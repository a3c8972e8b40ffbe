import itertools
import json
import random

import numpy as np
import pytest

import synth
from synth import place
from synth.importers.loading import build
from synth.jobs import host_orders
from synth.jobs.loading import read_hosts
from synth.topology.schema import Description, Fabric
from tests.importers.helpers import TREE, mutated

PODS = Fabric(
    kind="fat-tree", nodes_per_leaf=4, nodes_per_pod=16, oversubscription=4, leaf_oversubscription=2
)


def make(fabric=PODS, node="ndv5", nodes=64, **faults):
    return build(Description(node=node, nodes=nodes, fabric=fabric, faults=faults))


def spread(hosts, pipeline, expert):
    """With a node to each tensor group: the leaves of expert groups, then pipeline steps between leaves."""
    nodes = [int(host[4:]) for host in hosts]
    groups, stage = [nodes[i : i + expert] for i in range(0, len(nodes), expert)], len(nodes) // pipeline
    return (
        sum(len({node // 4 for node in group}) for group in groups),
        sum(a // 4 != b // 4 for a, b in zip(nodes, nodes[stage:], strict=False)),
    )


@pytest.mark.parametrize("enumerated", [True, False])
@pytest.mark.parametrize(("pipeline", "expert"), [(1, 3), (3, 2), (2, 3), (2, 1), (6, 1)])
def test_small_cases_match_exhaustive_search(monkeypatch, enumerated, pipeline, expert):
    if not enumerated:
        monkeypatch.setattr(host_orders, "_MAX_ENUMERATED", 0)
    cluster = make(Fabric(kind="fat-tree", nodes_per_leaf=4, oversubscription=2))
    for seed in range(3):
        hosts = [f"node{node}" for node in random.Random(seed).sample(range(10, 24), 6)]
        found = place(cluster, hosts, tp=8, pp=pipeline, ep=expert)
        best = min(spread(order, pipeline, expert) for order in itertools.permutations(hosts))
        assert spread(found.hosts, pipeline, expert) == best


@pytest.mark.parametrize(("tensor", "pipeline", "expert"), [(8, 4, 4), (1, 2, 32), (4, 8, 1), (16, 3, 2)])
def test_a_shuffled_list_is_never_worse_than_the_sorted_one(tensor, pipeline, expert):
    cluster, nodes = make(), random.Random(1).sample(range(64), 48)
    sizes = {"tp": tensor, "pp": pipeline, "ep": expert}
    found = place(cluster, [f"node{node}" for node in nodes], **sizes)
    in_order = place(cluster, [f"node{node}" for node in sorted(nodes)], **sizes)
    assert sorted(found.hosts) == sorted(in_order.hosts)
    assert found.time_us <= in_order.given_time_us < found.given_time_us


def test_tensor_groups_stay_inside_domains_that_stride():
    domains = tuple(",".join(f"node{node}" for node in range(first, 24, 3)) for first in range(3))
    found = place(make(Fabric(domains=domains), "gb200", 24), tp=16, pp=2)
    tensor = found.groups[0]
    assert (tensor.given_spans["domain"], tensor.spans["domain"]) == (3, 1)
    assert tensor.time_us < tensor.given_time_us / 2


def test_times_follow_from_the_links():
    cluster, size_bytes = make(Fabric(), nodes=4).ideal(), 1 << 30
    times = {each.group: each.time_us for each in place(cluster, tp=8, pp=2, ep=2, size=size_bytes).groups}
    seconds_per_byte = {
        "tensor": 2 * 7 / 8 / 450e9,
        "expert": 1 / 2 / 50e9,
        "pipeline": 1 / 50e9,
        "data": 1 / 50e9,
    }
    assert times == pytest.approx(
        {kind: 1e6 * size_bytes * s for kind, s in seconds_per_byte.items()}, rel=0.01
    )


@pytest.mark.parametrize("node", ["ndv4", "dgx1", "mi250"])
def test_pairs_that_cannot_talk_are_priced_with_relays(node):
    healthy, hurt = (make(Fabric(kind="rail-only"), node, 4, **faults) for faults in ({}, {"node1/nic0": 0}))
    times = [place(cluster, ep=16).groups[-1].time_us for cluster in (healthy, hurt)]
    assert 0 < times[0] <= times[1] < np.inf


def test_the_host_file_has_a_line_for_each_rank(run, tmp_path):
    (tmp_path / "topology.conf").write_text(TREE)
    arguments = "place", tmp_path / "topology.conf", "--tp", 8, "--ep", 2, "-o", tmp_path / "hosts"
    result = json.loads(run(*arguments, "--hosts", "n[01-04]", "--json").stdout)
    assert {frozenset(result["hosts"][i : i + 2]) for i in (0, 2)} == {
        frozenset({"n01", "n03"}),
        frozenset({"n02", "n04"}),
    }
    assert (tmp_path / "hosts").read_text().split() == [host for host in result["hosts"] for _ in range(8)]
    assert "leaf 1 -> 1" in run(*arguments, "--hosts", tmp_path / "hosts").stdout


def test_hosts_that_are_alike_come_in_the_order_of_their_names():
    hosts = [f"node{number}" for number in (7, 2, 5, 0, 3, 6, 1, 4)]
    placed = place(make(nodes=8), hosts, tp=8, ep=4).hosts
    assert placed == tuple(sorted(hosts))


@pytest.mark.parametrize(
    "command",
    [["place"], ["probe", "plan"], ["compare", "ndv4", "--nodes", 1, "--mix", "allgather:1MB"]],
    ids=lambda command: command[0],
)
def test_what_a_foreign_file_leaves_open_is_said(run, tmp_path, command):
    (tmp_path / "topology.conf").write_text(TREE)
    assert "Assumed: No file describes a node" in run(*command, tmp_path / "topology.conf").stderr


def test_host_files_of_other_launchers_are_read(tmp_path):
    text = "# mine\r\na1 slots=8 max-slots=8\r\n\r\nb[1-2]:4\r\na1\r\n"
    (tmp_path / "hosts").write_bytes(text.encode("utf-8-sig"))
    assert read_hosts(str(tmp_path / "hosts")) == ("a1", "b1", "b2")
    for seed in range(100):
        (tmp_path / "hosts").write_text(mutated(text, seed))
        try:
            assert all(read_hosts(str(tmp_path / "hosts")))
        except synth.SynthError as error:
            assert "line" in str(error)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tp", 5], "do not divide"),
        (["--tp", 8, "--ep", 3], "do not divide"),
        (["--tp", 8, "--dp", 2], "do not divide"),
        (["--pp", 0], "not positive"),
        (["--hosts", "node1,node1"], "twice"),
        (["--hosts", "nod3"], "Did you mean 'node3'"),
        (["--hosts", "node[1-99999999]"], "past the limit"),
        (["--hosts", ""], "0 hosts"),
    ],
)
def test_bad_requests_are_refused(run, arguments, cause):
    result = run("place", "ndv5", "--nodes", 4, *arguments)
    assert result.exit_code == 2 and cause in result.stderr


def test_drained_hosts_take_no_ranks():
    cluster = make(nodes=5, node2=0)
    assert "node2" not in place(cluster, tp=8, pp=2).hosts
    with pytest.raises(synth.InputError, match="drained"):
        place(cluster, ["node1", "node2"])
