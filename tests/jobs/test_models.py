import json

import pytest

import synth
from synth.importers.models import read_model
from tests.importers.helpers import mutated
from tests.jobs.helpers import DEEPSEEK_V3, LLAMA_70B, loaded, saved, summary

ACTIVATIONS = 4096 * 8192 * 2
LAYER = 2 * (2 * 8192 * 8192 + 2 * 8192 * 1024 + 3 * 8192 * 28672)


@pytest.fixture
def llama(tmp_path):
    return saved(tmp_path / "config.json", LLAMA_70B)


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text",
     "gemma2", "gpt2", "gpt_neox", "phi3", "olmoe"],
)  # fmt: skip
def test_parameters_are_counted_as_transformers_builds_them(tmp_path, family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=4)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config)
    learnt = sum(weight.numel() for name, weight in built.named_parameters() if "wpe" not in name)
    assert read_model(tmp_path).parameters == pytest.approx(learnt, rel=0.002)


def test_the_published_sizes(llama, tmp_path):
    assert read_model(llama).parameters == 70_553_706_496
    assert round(read_model(saved(tmp_path / "v3.json", DEEPSEEK_V3)).parameters / 1e9) == 671


def test_fsdp_gathers_each_layer_twice_and_tensor_groups_sum_four_times(llama):
    calls, layer = summary(loaded(llama, tp=8, dp=16)), LAYER // 8 + 2 * 2 * 8192
    assert calls["allreduce", 8, ACTIVATIONS] == 4 * 80 + 2
    assert (calls["allgather", 16, layer], calls["reducescatter", 16, layer]) == (160, 80)


def test_sequence_parallel_and_recomputation(llama):
    calls = summary(loaded(llama, tp=8, sp=True, recompute=True))
    assert calls["allgather", 8, ACTIVATIONS] == calls["reducescatter", 8, ACTIVATIONS] == 6 * 80 + 2


def test_context_parallel_gathers_keys_and_values_and_shares_the_weights(llama):
    calls = summary(loaded(llama, cp=4, dp=2, seq=8192))
    assert (calls["allgather", 4, 8192 * 2048 * 2], calls["reducescatter", 4, 8192 * 2048 * 2]) == (160, 80)
    assert calls["reducescatter", 8, LAYER + 2 * 2 * 8192] == 80


def test_a_pipeline_passes_each_microbatch_and_sums_gradients_once(llama):
    job = loaded(llama, pp=4, dp=2, microbatches=16)
    assert summary(job)["sendrecv", 2, ACTIVATIONS] == 16
    assert summary(job)["reducescatter", 2, LAYER + 2 * 2 * 8192] == 20
    embedding = next(call for call in job.calls if call.size_bytes == 128256 * 8192 * 2)
    assert embedding.groups.tolist() == [[0, 1]]


@pytest.mark.parametrize("sharding", ["ddp", "zero1"])
def test_buckets_hold_every_gradient_once(llama, sharding):
    job = loaded(llama, dp=4, sharding=sharding, grad_dtype="fp32")
    summed = sum(call.count * call.size_bytes for call in job.calls if call.collective != "allgather")
    assert summed == 4 * read_model(llama).parameters


def test_experts_exchange_tokens_and_only_their_replicas_share_weights(tmp_path):
    calls = summary(loaded(saved(tmp_path / "v3.json", DEEPSEEK_V3), ep=64, dp=128))
    assert calls["alltoall", 64, 4096 * 8 * 7168 * 2] == 4 * 58
    assert calls["reducescatter", 2, 4 * 3 * 7168 * 2048 * 2] == 58


def test_decoding_has_no_gradients(llama):
    calls = summary(loaded(llama, tp=8, dp=2, decode=True, batch=32))
    assert calls == {("allreduce", 8, 32 * 8192 * 2): 161, ("allgather", 8, 32 * 128256 * 2): 1}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tp": 7}, "64 attention heads do not divide by tp 7"),
        ({"ep": 2}, "lack of experts"),
        ({"pp": 128}, "only 80 layers"),
        ({"batch": 0}, "--batch"),
        ({"dtype": "bf17"}, "data type"),
        ({"sqe": 1}, "Did you mean 'seq'"),
        ({"tp": 8, "batch": 1 << 20}, "limit of 1 TiB"),
    ],
)
def test_what_cannot_run_is_refused(llama, options, cause):
    with pytest.raises(synth.InputError, match=cause):
        loaded(model=llama, **options)


def test_damaged_configs_are_read_or_refused(tmp_path):
    for seed in range(200):
        (tmp_path / "v3.json").write_text(mutated(json.dumps(DEEPSEEK_V3, indent=1), seed))
        try:
            assert read_model(tmp_path / "v3.json").parameters > 0
        except synth.InputError as error:
            assert "v3.json" in str(error)
