import json

import pytest

import synth
from synth.targets.call import Protocol
from synth.targets.msccl.writer import write_program
from tests.costmodel.helpers import ring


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
    assert synth.cost("mi300x", "nccl:allgather", "1G")[0].assumed == ()
    assert "uncalibrated" in run("cost", "ndv4", plan, "--size", "1M", "--queue-pairs", 4).stderr
    assert "LL128 may corrupt" in run("cost", "mi300x", plan, "--size", "1M").stderr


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
        ("ndv4 nccl:allreduce:nvls", 2, "Let it choose"),
        ("ndv4 nccl:allreduce --simulate", 2, "only MSCCL XML"),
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
