import json

import numpy as np
import pytest

import synth
from tests.solve.uneven.helpers import zipf_tokens

HOT = np.outer(np.ones(16, int), np.arange(16) == 11) << 26


@pytest.fixture
def matrix(tmp_path):
    np.savetxt(tmp_path / "hot.csv", HOT, "%d", ",")
    return tmp_path / "hot.csv"


def test_the_command_names_the_hottest_port_and_writes_a_sound_plan(run, matrix, tmp_path):
    arguments = "plan", "ndv5", "alltoallv", "--nodes", 2, "--matrix", matrix, "--target", "torch"
    plan = json.loads(run(*arguments, "--json", "-o", tmp_path / "plan.json").stdout)
    assert plan["hottest_port"] == {
        "name": "leaf3 -> node1/nic3",
        "load_before_bytes": 8 << 26,
        "load_after_bytes": pytest.approx(1 << 26, rel=0.01),
        "senders_before": 8,
        "senders_after": 1,
    }
    assert plan["bound_us"] < plan["time_us"] < plan["baseline_us"] / 3
    assert run("verify", tmp_path / "plan.json").exit_code == 0
    assert "node1/nic3" in run(*arguments).stdout


def test_xml_is_refused_with_the_cost_of_padding(run, matrix):
    result = run("plan", "ndv5", "alltoallv", "--nodes", 2, "--matrix", matrix, "--target", "msccl")
    assert result.exit_code == 1
    assert "--size 1073741824, which moves 16.0x the bytes" in result.stderr


@pytest.mark.parametrize("tokens", [0, 4, 1 << 10, 1 << 16])
def test_the_plan_is_never_above_the_direct_exchange(tokens):
    plan = synth.plan(
        synth.cluster("ndv5", nodes=2), "alltoallv", matrix=zipf_tokens(16, 0.6, tokens), token_bytes="8K"
    )
    assert plan.bound_us <= plan.time_us <= plan.baseline_us
    assert tokens == 1 << 10 or plan.algorithm == ("staged" if tokens > 4 else "direct")


def test_the_combine_step_sends_everything_back():
    plan = synth.plan(synth.cluster("ndv5", nodes=2), "alltoallv", matrix=HOT, combine=True)
    assert plan.size_bytes == 15 << 26
    assert plan.details["hottest_port"]["name"] == "node1/nic3 -> leaf3"


def test_without_scratch_the_exchange_is_direct():
    assert (
        synth.plan(synth.cluster("ndv5", nodes=2), "alltoallv", matrix=HOT, max_scratch=0).algorithm
        == "direct"
    )
