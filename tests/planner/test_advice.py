import json
import re
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

import synth
from synth.costmodel.stock import stock_curve
from synth.kinds import Kind
from synth.planner.advice import stock_advice
from synth.planner.remedies import remedies
from synth.topology import catalogue
from synth.topology.hostlists import expand_hosts
from synth.topology.schema import Description
from synth.units import format_time
from tests.costmodel.helpers import MIB, on_fabric

HOST_ORDER = Path(__file__).parents[1] / "costmodel" / "nccl-ring-host-order.toml"


def advice(cluster, kind=Kind.ALLREDUCE, size=256 * MIB, **options):
    return stock_advice(cluster, kind, size, **options)


def stock_time(cluster, kind=Kind.ALLREDUCE):
    return format_time(float(stock_curve(cluster, kind).time_us(256 * MIB)))


def test_a_slow_nic_is_better_off():
    slow, off = (on_fabric("ndv5", 8, {"node1/nic3": share}) for share in (0.5, 0))
    [sentence] = advice(slow)
    assert "NCCL_IB_HCA=^=mlx5_3 on node1" in sentence
    assert f"predicted to take {stock_time(off)} instead of {stock_time(slow)}" in sentence


@pytest.mark.parametrize(
    "cluster",
    [
        ("ndv5", 8, {}),
        ("ndv5", 8, {"node1/nic3": 0.95}),
        ("ndv5", 8, {"node1/nic3": 0}),
        ("ndv5", 1, {"gpu2": 0}),
    ],
)
def test_nothing_is_advised_where_little_is_gained(cluster):
    assert advice(on_fabric(*cluster)) == []


def test_small_messages_do_not_feel_a_slow_nic():
    assert advice(on_fabric("ndv5", 8, {"node1/nic3": 0.5}), size=1024) == []


def test_only_the_nics_that_cost_more_than_they_give_go_off():
    node = replace(catalogue.node("ndv5"), nic_names=tuple(f"ib{nic}" for nic in range(8)))
    faults = {"gpu-02/ib1": 0.25, "gpu-02/ib6": 0.95, "gpu-05/ib1": 0.25, "gpu-03/nic2": 0.25}
    sentence = advice(synth.cluster(Description(node=node, hosts=("gpu-[01-08]",), faults=faults)))[0]
    assert "with NCCL_IB_HCA=^=ib1 on gpu-[02,05] and NCCL_IB_HCA=^=ib2 on gpu-03, NCCL is" in sentence


def test_separate_rails_need_the_rail_off_on_all_nodes():
    slow, dead = (on_fabric("ndv5", 8, {"node1/nic3": share}, kind="rail-only") for share in (0.5, 0))
    assert "turn off rail 3 on all nodes, with NCCL_IB_HCA=^=mlx5_3 (" in advice(slow)[0]
    assert all(set(remedy.variables) <= {"*"} for remedy in remedies(slow))
    assert re.match(r"NCCL would pair .* and fail\. .* turn off rail 3 on all nodes", advice(dead)[0])
    assert advice(dead, Kind.ALLTOALL) == []


def test_narrow_spines_favour_the_whole_rail():
    cluster = on_fabric("ndv5", 8, {"node1/nic3": 0.5}, leaf_oversubscription=32)
    assert "rail 3 on all nodes" in advice(cluster)[0]


@pytest.mark.parametrize(
    ("name", "faults"),
    [("ndv5", {"node2": 0.5}), ("ndv5", {"node2/gpu1-nvswitch": 0.25}), ("p4d", {"node2/nic1": 0.5})],
)
def test_a_node_is_drained_where_no_setting_helps(name, faults):
    [sentence] = advice(on_fabric(name, 8, faults))
    assert "drain node2 and run on 56 GPUs (in Slurm, --exclude=node2)" in sentence


def test_the_root_is_never_drained():
    cluster = on_fabric("ndv5", 8, {"node2": 0.5})
    assert advice(cluster, Kind.BROADCAST, root=16) == [] != advice(cluster, Kind.BROADCAST, root=24)


def test_hosts_are_put_in_the_order_of_their_leaves():
    cluster = synth.cluster(HOST_ORDER)
    [sentence] = advice(cluster, Kind.ALLGATHER)
    hosts = expand_hosts(re.search(r"reorder the hosts as (\S+)", sentence)[1], "advice")
    assert hosts == [f"larch{number}" for number in (1, 3, 5, 7, 2, 4, 6, 8)]
    reordered = synth.cluster(cluster, ranks=[cluster.hosts.index(host) for host in hosts])
    assert f"take {stock_time(reordered, Kind.ALLGATHER)} instead" in sentence
    assert advice(reordered, Kind.ALLGATHER) == []


def test_two_causes_get_one_sentence():
    described = synth.cluster(synth.files.data_folder("topologies") / "examples" / "custom.toml").description
    sentence = advice(synth.cluster(replace(described, faults={"gpu-02/nic1": 0.25})), Kind.ALLGATHER)[0]
    assert (
        "NCCL_IB_HCA" in sentence and ", and reorder the hosts as gpu-[01,03,05,07,02,04,06,08]" in sentence
    )


def test_plan_prints_the_advice(run):
    command = "plan", HOST_ORDER, "allgather", "--size", "256MB", "--algorithm", "ring", "--target", "torch"
    [sentence, *_] = json.loads(run(*command, "--json").stdout)["advice"]
    assert "reorder the hosts" in sentence and f"Advice: {sentence}" in run(*command).stdout


def test_padding_is_advised_where_it_frees_the_plan():
    request = partial(synth.plan, "ndv4", "allreduce", nodes=2, dtype="float32", effort="low")
    awkward = request(4 * 16 * 65537)
    [sentence, *_] = awkward.advice
    padded = request(int(re.search(r"pad the message to (\d+) bytes", sentence)[1]))
    assert awkward.size_bytes < padded.size_bytes < 1.07 * awkward.size_bytes
    assert padded.time_us < 0.9 * awkward.time_us and format_time(padded.time_us) in sentence
    assert "pad" not in "".join(padded.advice + request(awkward.size_bytes, target="torch").advice)
