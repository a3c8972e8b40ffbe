import json

import pytest

import synth
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.solve.bound import bound
from synth.targets.msccl.writer import write_program
from synth.topology.schema import Description
from tests.costmodel.helpers import GIB, on_fabric, ring


@pytest.fixture
def plan(tmp_path):
    with (tmp_path / "ring.xml").open("wb") as stream:
        write_program(ring(8, 2, Protocol.LL128), stream)
    return tmp_path / "ring.xml"


def test_json_has_a_row_for_each_size(run):
    done = run("cost", "ndv5", "nccl:AllReduce:Ring:simple", "--size", "1K", "--size", "1 GiB", "--json")
    small, large = json.loads(done.stdout)
    assert (small["size_bytes"], small["bottleneck"], large["size_bytes"]) == (1024, "latency", 1 << 30)
    assert large["time_us"] == synth.cost("ndv5", "nccl:allreduce:ring:simple", 1 << 30)[0].time_us


def test_a_graph_launches_sooner_and_data_sheets_promise_more(run):
    def time_us(*options):
        return json.loads(run("cost", "ndv4", "nccl:allgather", "--json", *options).stdout)[0]["time_us"]

    assert time_us("--size", "1K", "--launch", "graph") < time_us("--size", "1K")
    assert time_us("--size", "1G", "--ideal") < time_us("--size", "1G")


def test_it_says_what_it_assumes(run, plan):
    assert "pcie.efficiency" in run("cost", "ncv4", "nccl:allreduce", "--size", "1M").stdout
    assert synth.cost("mi300x", "nccl:allgather", "1G")[0].assumed == ("nccl.channels",)
    assert "uncalibrated" in run("cost", "ndv4", plan, "--size", "1M", "--queue-pairs", 4).stderr
    assert "LL128 may corrupt" in run("cost", "mi300x", plan, "--size", "1M").stderr


def test_it_repeats_what_an_import_assumed():
    cluster = synth.cluster(Description(node="ndv4", assumptions=("NICs are as on ndv4",)))
    assert synth.cost(cluster, "nccl:allreduce", "1M")[0].warnings == ("Assumed: NICs are as on ndv4",)


def test_shares_are_rounded_as_in_nccl_tests(plan):
    def sizes(what, nodes):
        return [each.size_bytes for each in synth.cost(synth.cluster("ndv4", nodes=nodes), what, [64, 65537])]

    assert sizes("nccl:allgather", 3) == [64, 65280]
    assert sizes("nccl:allreduce", 3) == [64, 65537]
    assert sizes(plan, 1) == [64, 65536]


def test_xgmi_forwards_between_dies_without_a_link(tmp_path):
    with (tmp_path / "ring.xml").open("wb") as stream:
        write_program(ring(16, 32), stream)
    (ran,) = synth.cost("mi250", tmp_path / "ring.xml", GIB // 16, simulate=True)
    assert "xGMI is assumed to forward" in ran.warnings[0]
    assert ran.time_us > bound(synth.cluster("mi250"), Kind.ALLGATHER) * ran.size_bytes
    assert ran.time_us == pytest.approx(ran.simulated_us, rel=0.15)


def test_xgmi_does_not_route_round_a_dead_link(plan):
    with pytest.raises(synth.SynthError, match="rank 0 to rank 1"):
        synth.cost(on_fabric("mi300x", 1, {"node0/gpu0-gpu1": 0}), plan, "1M")


def test_simulate_and_trace(run, plan, tmp_path):
    done = run("cost", "ndv4", plan, "--size", "1M", "--simulate", "--trace", tmp_path / "trace.json")
    assert "simulated" in done.stdout
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize("target", ["schedule", "torch", "mscclpp"])
def test_a_plan_of_any_target_costs_what_the_planner_said(target):
    plan = synth.plan("ndv4", "allgather", size="1MB", target=target, effort="low")
    assert synth.cost("ndv4", plan, plan.size_bytes)[0].time_us == pytest.approx(plan.time_us, rel=0.03)


@pytest.mark.parametrize(
    ("arguments", "status", "reason"),
    [
        ("ndv4 nccl:allredcue", 2, "Did you mean 'allreduce'"),
        ("ndv4 nccl:allreduce:rign", 2, "Did you mean 'ring'"),
        ("ndv4 nccl:allreduce:ring:fast", 2, "Unknown protocol"),
        ("ndv4 nccl:allreduce:ring:ll:x", 2, "Write nccl:COLLECTIVE"),
        ("ndv4 nccl:allreduce:nvls", 2, "one of ring:ll, ring:ll128"),
        ("ndv4 nccl:allreduce --simulate", 2, "no simulator"),
        ("ndv4 nccl:allreduce --queue-pairs 0", 2, "1 to 128"),
        ("ndv4 missing.xml", 2, "Cannot read"),
        ("ndv4 PLAN --nodes 2", 2, "for 8 ranks, but ndv4 has 16"),
        ("ndv4 PLAN --size 2M --trace PLAN.json", 2, "exactly one size"),
        ("mesh:2x4 PLAN", 2, "cannot talk"),
        ("ring:8 nccl:alltoall", 1, "cannot run"),
    ],
)
def test_refusals(run, plan, arguments, status, reason):
    refused = run("cost", *arguments.replace("PLAN", str(plan)).split(), "--size", "1M")
    assert (refused.exit_code, refused.stdout) == (status, "")
    assert reason in refused.stderr
