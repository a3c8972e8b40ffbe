import json

import pytest

import synth
from synth.intervals import TOO_CLOSE, Spread, is_too_close


def width(name, target="nccl", **shape):
    cluster = synth.cluster(name, **shape)
    low_us, high_us = Spread.of(cluster.constants, target, cluster.ranks, cluster.nodes).around(100, 1 << 30)
    assert 0 < low_us < 100 < high_us
    return high_us - low_us


def test_an_interval_widens_with_the_network_the_scale_and_assumed_constants():
    assert width("ndv5") < width("ndv5", nodes=2) == width("ndv5", nodes=8) < width("ndv5", nodes=64)
    assert width("ndv5") == width("ndv5", "kernel") < width("ndv5", "mscclpp")
    assert width("ndv5") < width("l40s")
    assert width("ndv4", nodes=2) < width("ncv4", nodes=2)


def test_a_gain_is_too_close_only_inside_the_interval():
    verdicts = [is_too_close(100, 130, baseline_us) for baseline_us in (None, 90, 120, 140)]
    assert verdicts == [False, False, True, False]


@pytest.mark.parametrize(
    "words",
    [
        "cost ndv5 nccl:allreduce --size 1MB",
        "lookup ndv5 allreduce --nodes 2 --size 4MB",
        "lookup ndv5 allgather --nodes 8 --size 64K",
        "plan ndv5 allgather --size 4MB --effort low",
    ],
)
def test_each_answer_has_its_interval_and_says_when_to_measure(run, words):
    printed = run(*words.split(), "--json").stdout
    answer = json.loads(printed)
    answer = answer[0] if isinstance(answer, list) else answer
    assert answer["time_low_us"] < answer["time_us"] < answer["time_high_us"]
    baseline_us = answer.get("baseline_us") or 0
    assert (TOO_CLOSE in printed) == (answer["time_us"] < baseline_us <= answer["time_high_us"])


def test_a_step_has_the_interval_of_its_calls(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(
        '[layout]\ndp = 16\n[[calls]]\ncollective = "allreduce"\ngroups = "dp"\nsize = "1GB"\ncount = 3'
    )
    step = synth.job(synth.cluster("ndv5", nodes=2), [path], target="nccl")
    (call,) = step.calls
    assert (step.time_low_us, step.time_high_us) == pytest.approx(
        (3 * call.time_low_us, 3 * call.time_high_us)
    )
    assert call.time_low_us < call.time_us < call.time_high_us
