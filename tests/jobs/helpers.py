import json

from synth.importers.loading import build
from synth.jobs.loading import sources_of
from synth.topology.schema import Description, Fabric

LLAMA_70B = {
    "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
    "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": False,
}  # fmt: skip
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3", "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
    "num_attention_heads": 128, "vocab_size": 129280, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "n_routed_experts": 256,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3, "tie_word_embeddings": False,
}  # fmt: skip


def make(node="ndv5", nodes=8, faults=None, **fabric):
    return build(Description(node=node, nodes=nodes, fabric=Fabric(**fabric), faults=faults or {}), node)


def saved(path, document):
    path.write_text(json.dumps(document))
    return path


def job_file(path, *calls, hosts=None, **layout):
    """Each call is a collective, its groups, its size and perhaps its count."""
    lines = ["format = 1", f"hosts = {json.dumps(hosts)}" if hosts else ""]
    lines += ["[layout]"] * bool(layout) + [f"{axis} = {json.dumps(size)}" for axis, size in layout.items()]
    for call in calls:
        keys = "collective", "groups", "size", "count"
        lines += [
            "[[calls]]",
            *(f"{key} = {json.dumps(value)}" for key, value in zip(keys, call, strict=False)),
        ]
    path.write_text("\n".join(lines) + "\n")
    return path


def loaded(path=(), free_ranks=None, **options):
    return sources_of(path, **options)[0].job(free_ranks)


def summary(job):
    """The count of each collective, group size and size."""
    return {(call.collective, call.group_size, call.size_bytes): call.count for call in job.calls}
