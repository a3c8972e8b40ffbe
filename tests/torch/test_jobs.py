"""`synth job` against real gloo runs."""

import json
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import synth
from synth.torch import record
from tests.jobs.helpers import job_file, loaded
from tests.torch.helpers import intercepted, write_cluster
from tests.torch.test_kernels import launches

SMALL = {
    "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 8,
    "num_key_value_heads": 4, "vocab_size": 512, "tie_word_embeddings": False,
}  # fmt: skip
MODELS = {
    "llama": SMALL | {"model_type": "llama"},
    "moe": SMALL | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
}
MODES = {
    "ddp": {"dp": 4, "sharding": "ddp"},
    "fsdp": {"dp": 4},
    "tp": {"tp": 4},
    "unfused": {"tp": 4, "unfused": True},
}


def _recorded(rank, folder, mode):
    from tests.torch import training

    with intercepted("ring:4", trial=False, collectives="alltoall", record=folder / "record.json"):
        training.train(folder, mode)
        record.report_once()
    return training.BATCH, training.SEQ


def bytes_by_collective(job):
    totals = Counter()
    for call in job.calls:
        totals[call.collective, call.group_size] += call.count * call.size_bytes
    return totals


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", MODELS)
def test_the_calls_derived_from_a_config_are_those_of_a_real_run(small_job, tmp_path, model, mode):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(MODELS[model]))
    batch, seq = small_job(_recorded, tmp_path, mode)[0]
    seen = bytes_by_collective(loaded(tmp_path / "record.json"))
    derived = loaded(model=tmp_path, batch=batch, seq=seq, dtype="float32", **MODES[mode])
    unmatched = (seen - bytes_by_collective(derived)) + (bytes_by_collective(derived) - seen)
    assert unmatched.total() < 0.001 * seen.total()  # DDP broadcasts the order of its buckets, once


def _served_by(rank, bundle):
    groups = [dist.new_group(ranks) for ranks in ([0, 1, 2, 3], [4, 5, 6, 7])]
    everyone = torch.full((1 << 16,), float(rank))
    with intercepted(bundle, trial=False) as calls:
        dist.all_reduce(everyone)
        dist.all_reduce(torch.ones(1 << 16), group=groups[rank // 4])
    assert everyone.unique().tolist() == [28]
    return calls


def test_a_jobs_bundle_serves_its_calls(job, tmp_path):
    cluster = write_cluster(tmp_path, "healthy")
    path = job_file(tmp_path / "j.toml", ("allreduce", "world", "256KB"), ("allreduce", "tp", "256KB"), tp=4)
    found = synth.job(cluster, path, output=tmp_path / "bundle", target="torch", effort="low")
    planned, left = found.calls
    assert "plan" in planned.means and "plan" not in left.means
    assert job(_served_by, found.path)[0] == {("allreduce", planned.algorithm): 1, ("allreduce", "torch"): 1}


def _by_kernel(rank, bundle):
    groups = [dist.new_group(ranks) for ranks in ([0, 1, 2, 3], [4, 5, 6, 7])]
    with intercepted(bundle, target="auto", trial=False), launches() as launch:
        dist.all_reduce(data := torch.ones(1 << 16), group=groups[rank // 4])
    return launch.called, data.unique().tolist()


def test_within_a_node_a_job_gets_the_kernel(job, tmp_path):
    path = job_file(tmp_path / "j.toml", ("allreduce", "tp", "256KB"), tp=4)
    found = synth.job(write_cluster(tmp_path, "healthy"), path, output=tmp_path / "bundle", effort="low")
    assert "plan" in found.calls[0].means
    assert job(_by_kernel, found.path) == [(True, [4])] * 8
