"""A transformer's shape, from the `config.json` of Hugging Face."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from synth import files
from synth.errors import InputError
from synth.files import StrPath

MAX_LAYERS = 4096

_UNGATED = (
    "gpt2", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "falcon", "phi", "starcoder2", "nemotron",
)  # fmt: skip
_TIED_BY_DEFAULT = ("gpt2", "gpt_bigcode", "opt", "bloom", "falcon", "starcoder2", "gemma", "cohere")


class Weight(NamedTuple):
    elements: int
    is_split: bool = True  # over a tensor-parallel group
    is_expert: bool = False


@dataclass(frozen=True)
class Model:
    """Biases and the like, which are a thousandth of a model, are left out."""

    hidden: int
    heads: int
    vocabulary: int
    is_tied: bool  # whether the output layer is the embedding
    is_gated: bool  # whether two matrices read the input of a feed-forward block
    cached: int  # the elements of one token's keys and values in one layer
    experts: int
    experts_per_token: int
    layers: tuple[tuple[Weight, ...], ...]

    @property
    def parameters(self) -> int:
        ends = self.hidden * (1 + self.vocabulary * (1 if self.is_tied else 2))
        return ends + sum(weight.elements for layer in self.layers for weight in layer)


class _Config:
    def __init__(self, path: Path) -> None:
        try:
            document = json.loads(files.read_text(path))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}. Give a model's config.json.") from error
        if not isinstance(document, dict):
            raise InputError(f"{path} holds no JSON object. Give a model's config.json.")
        text = document.get("text_config")  # the language model of one that also sees or hears
        self.path, self.keys = path, document | (text if isinstance(text, dict) else {})

    def number(self, *names: str, default: int | None = None) -> int:
        """By the first of these names that the file has. 0 counts as not given."""
        for name in names:
            value: Any = self.keys.get(name) or 0
            if type(value) not in (int, float) or not 0 <= value < 1 << 31 or value % 1:
                raise InputError(f"{self.path}: {name} is {str(value)[:40]!r}. Write a whole number.")
            if value:
                return int(value)
        if default is None:
            raise InputError(f"{self.path} has no {names[0]}. Give the config.json of a transformer.")
        return default


def read_model(path: StrPath) -> Model:
    """From the file, or from the folder that holds it."""
    config = _Config(Path(path) / "config.json" if Path(path).is_dir() else Path(path))
    number, family = config.number, str(config.keys.get("model_type"))
    hidden, heads = number("hidden_size", "n_embd", "d_model"), number("num_attention_heads", "n_head")
    if (depth := number("num_hidden_layers", "n_layer")) > MAX_LAYERS:
        raise InputError(f"{path} has {depth:,} layers, past the limit of {MAX_LAYERS:,}. Check the file.")
    if config.keys.get("is_encoder_decoder"):
        raise InputError(f"{path} has an encoder and a decoder. Record its calls with `synth run --record`.")
    attention, cached = _attention(config, hidden, heads)
    common = (*attention, Weight(hidden, is_split=False), Weight(hidden, is_split=False))
    matrices = 2 if family in _UNGATED else 3
    width = number("intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    dense = (*common, *[Weight(hidden * width)] * matrices)
    experts = number("num_local_experts", "n_routed_experts", "num_experts", default=1)
    sparse = (*common, *_experts(config, hidden, experts, matrices)) if experts > 1 else dense
    return Model(
        hidden,
        heads,
        number("vocab_size"),
        bool(config.keys.get("tie_word_embeddings", family.startswith(_TIED_BY_DEFAULT))),
        matrices == 3,
        cached,
        experts,
        number("num_experts_per_tok", "experts_per_token", "moe_topk") if experts > 1 else 0,
        tuple(sparse if _has_experts(config, layer) else dense for layer in range(depth)),
    )


def _attention(config: _Config, hidden: int, heads: int) -> tuple[list[Weight], int]:
    """Its weights, and the elements of a token's keys and values."""
    number = config.number
    if latent := number("kv_lora_rank", default=0):  # DeepSeek's latent attention
        rotary, plain, value = number("qk_rope_head_dim"), number("qk_nope_head_dim"), number("v_head_dim")
        query = number("q_lora_rank", default=0)
        down = [Weight(hidden * (query + latent + rotary), is_split=False)]
        up = (query or hidden) * (plain + rotary), latent * (plain + value), value * hidden
        return down + [Weight(heads * each) for each in up], heads * (plain + rotary + value)
    width = number("head_dim", default=hidden // heads)
    shared = number("num_key_value_heads", default=1 if config.keys.get("multi_query") else heads)
    return [Weight(hidden * width * count) for count in (heads, shared, shared, heads)], 2 * shared * width


def _experts(config: _Config, hidden: int, experts: int, matrices: int) -> list[Weight]:
    width = config.number("moe_intermediate_size", "intermediate_size")
    always = config.number("n_shared_experts", default=int("intermediate_size_mlp" in config.keys))
    shared = config.number("shared_expert_intermediate_size", default=always * width)
    weights = [Weight(experts * hidden * width, is_expert=True), Weight(hidden * shared)] * matrices
    return [Weight(experts * hidden, is_split=False), *(weight for weight in weights if weight.elements)]


def _has_experts(config: _Config, layer: int) -> bool:
    period = config.number("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    listed = config.keys.get("mlp_only_layers")
    is_dense = layer < config.number("first_k_dense_replace", default=0) or (layer + 1) % period
    return not is_dense and not (isinstance(listed, list) and layer in listed)
