import msgspec
import pytest

import synth
from synth.costmodel.protocols import unsafe_protocols
from synth.costmodel.stock import stock
from synth.kinds import Kind
from synth.topology.model import Constant
from tests.targets.msccl.helpers import pair


def with_constants(cluster, **values):
    return cluster.with_constants({k.replace("_", ".", 1): Constant(v, "assumed") for k, v in values.items()})


@pytest.mark.parametrize(
    ("name", "nodes", "unsafe"),
    [
        ("ndv4", 2, set()),
        ("a3-ultra", 2, set()),
        ("ncv4", 1, {"LL128"}),
        ("ncv4-2gpu", 1, set()),
        ("ncv4-2gpu", 2, {"LL128"}),
        ("mi300x", 1, {"LL128"}),
        ("p4d", 1, set()),
        ("p4d", 2, {"LL", "LL128"}),
        ("p5", 2, {"LL", "LL128"}),
    ],
)
def test_the_gpu_and_the_network_must_both_allow_a_protocol(name, nodes, unsafe):
    assert set(unsafe_protocols(synth.cluster(name, nodes=nodes))) == unsafe


def test_a_scale_up_domain_needs_nothing_of_the_network():
    def unsafe(nodes):
        return set(unsafe_protocols(with_constants(synth.cluster("gb200", nodes=nodes), network_ll_safe=0)))

    assert (unsafe(18), unsafe(19)) == (set(), {"LL"})


@pytest.mark.parametrize("size", ["64KB", "4MB"])
def test_plans_across_efa_are_simple(size):
    assert synth.plan("p4d", "allreduce", size, nodes=2, effort="low").protocol == "Simple"


def test_an_unsafe_protocol_is_refused_by_name():
    with pytest.raises(synth.LimitError, match=r"LL cannot be used: .* network of p4d .* Use Simple"):
        synth.plan("p4d", "allreduce", "64KB", nodes=2, protocol="LL")


def test_a_broadcast_across_efa_has_no_protocol_left():
    with pytest.raises(synth.LimitError, match="No protocol serves"):
        synth.plan("p4d", "broadcast", "1MB", nodes=2, effort="low")


def test_the_stock_library_runs_simple_across_efa_unless_told_otherwise():
    cluster = synth.cluster("p4d", nodes=2)
    assert {protocol for _, protocol in stock(cluster, Kind.ALLREDUCE).pairs} == {"Simple"}
    vouched = with_constants(cluster, network_ll_safe=1)
    assert {protocol for _, protocol in stock(vouched, Kind.ALLREDUCE).pairs} == {"LL", "Simple"}


def test_no_row_of_a_bundle_uses_flags_across_efa(tmp_path):
    bundle = synth.tune("p4d", ["allgather"], nodes=2, effort="low", output=tmp_path)
    rows = msgspec.json.decode((tmp_path / "table.json").read_bytes())["rows"]
    assert {row["protocol"] for row in rows} - {None} == {"Simple"}
    lines = (bundle.path / "nccl_tuner.conf").read_text().splitlines()
    assert {line.split(",")[4] for line in lines if not line.startswith("#")} <= {"simple"}


@pytest.mark.parametrize("protocol", ["LL", "LL128"])
def test_verify_finds_a_plan_from_another_network(tmp_path, protocol):
    path = tmp_path / "plan.xml"
    synth.plan("ndv4", "allgather", "1MB", nodes=2, protocol=protocol, effort="low").write(path)
    assert synth.verify(path, cluster=synth.cluster("ndv4", nodes=2)).ok
    (fault,) = synth.verify(path, cluster=synth.cluster("p4d", nodes=2)).faults
    assert fault.startswith(f"protocol: {protocol} is unsafe")


def test_verify_uses_the_machines_buffer_size(tmp_path):
    """Three chunks before the first receive are two transfers while a chunk fits a transfer twice."""
    steps = "s i0 x3; r >s0 x3; re s0 >i0 x3"
    path = tmp_path / "plan.xml"
    path.write_text(pair("allreduce", 3, [(True, True, 0, steps)], maxBytes=6 << 20))
    assert "hangs above 3 MiB" in synth.verify(path, cluster=synth.cluster("ndv4", ranks="0-1")).faults[0]
    on_aws = synth.verify(path, cluster=synth.cluster("p4d", ranks="0-1"))
    assert on_aws.ok
    assert "without NCCL_BUFFSIZE=8388608" in on_aws.warnings[0]


def test_plans_fit_a_smaller_buffer():
    cluster = with_constants(synth.cluster("ndv4"), nccl_buffer_bytes=64 << 10)
    plan = synth.plan(cluster, "alltoall", "4MB", protocol="Simple", effort="low")
    assert synth.verify(plan, cluster=cluster).ok
