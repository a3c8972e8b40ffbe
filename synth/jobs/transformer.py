"""The calls of one step of a transformer, as PyTorch's DDP, FSDP2 and tensor parallel make them.

- FSDP makes two allgathers and a reduce-scatter for each layer and microbatch. A pipeline keeps its weights,
  and has one of each in a step.
- DDP makes an allreduce for each bucket of 25 MiB, and ZeRO-1 a reduce-scatter and an allgather.
- Tensor parallel makes four allreduces for each layer, or seven if unfused. Sequence parallel makes an
  allgather and a reduce-scatter in place of each. Experts are split too, and the embedding and the loss by
  vocabulary.
- Context parallel gathers keys and values in both passes.
- Each layer with experts makes four even all-to-alls.
- Pipeline neighbours send a message each way for each microbatch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from synth.errors import InputError
from synth.importers.models import Model, Weight
from synth.jobs.layout import Layout, neighbours
from synth.jobs.model import SENDRECV, Call, Job
from synth.kinds import Kind
from synth.topology.schema import Table
from synth.units import ELEMENT_BYTES, MAX_SIZE_BYTES, counted, parse_dtype

_BUCKET_BYTES = 1 << 20, 25 << 20  # DDP's first bucket, and the others

_Count = Annotated[int, Meta(ge=1, le=1 << 26)]
_Made = tuple[str, str, int, str, int]  # collective, axis, elements, data type, count


class Workload(Table, frozen=True, kw_only=True):
    """How a model is run. It is also the `[model]` table of a job file."""

    config: str = "config.json"
    batch: _Count = 1  # sequences in one microbatch of one replica
    seq: _Count = 4096
    microbatches: _Count | None = None  # by default 1, or as many as a pipeline has stages
    sharding: Literal["fsdp", "ddp", "zero1"] = "fsdp"
    sp: bool = False
    unfused: bool = False
    recompute: bool = False
    decode: bool = False
    dtype: str = "bfloat16"
    grad_dtype: str | None = None


def derive(name: str, model: Model, layout: Layout, workload: Workload) -> Job:
    """Stages that make the same call make it at once, and as often as the one that makes it most."""
    _require_fit(model, layout, workload)
    step, stages = _Step(model, layout, workload), layout.size("pp")
    counts: dict[tuple[str, str, int, str], Counter[int]] = {}
    for stage, layers in enumerate(np.array_split(np.arange(len(model.layers)), stages)):
        made = step.of_stage([model.layers[layer] for layer in layers], stage == 0, stage == stages - 1)
        for collective, axis, elements, dtype, count in made:
            counts.setdefault((collective, axis, elements, dtype), Counter())[stage] += count
    stage_of_rank = np.argsort(layout.groups("pp").ravel()) % stages
    calls = []
    for (collective, axis, elements, dtype), by_stage in counts.items():
        if (members := layout.size(axis)) == 1 or not max(by_stage.values()):
            continue
        groups = layout.groups(axis)
        if collective == SENDRECV:
            groups = neighbours(groups)
        else:
            groups = groups[np.isin(stage_of_rank[groups[:, 0]], list(by_stage))]
            elements += -elements % members if Kind(collective).shared_out else 0
        if (size_bytes := elements * ELEMENT_BYTES[dtype]) > MAX_SIZE_BYTES:
            raise InputError(f"A call of {name} is past the limit of 1 TiB. Lower --batch or --seq.")
        label = "+".join(part for part in axis.split("+") if layout.size(part) > 1)
        calls.append(Call(collective, groups, size_bytes, max(by_stage.values()), dtype, label))
    return Job(name, layout.ranks, tuple(calls), layout, assumptions=tuple(step.assumptions()))


def _require_fit(model: Model, layout: Layout, workload: Workload) -> None:
    for axis, count, what in (("tp", model.heads, "attention heads"), ("ep", model.experts, "experts")):
        if count % layout.size(axis):
            has = f"{count} {what} do not divide by" if count > 1 else f"lack of {what} rules out"
            raise InputError(f"The model's {has} {axis} {layout.size(axis)}. Change --{axis}.")
    if layout.size("pp") > len(model.layers):
        raise InputError(f"The model has only {counted(len(model.layers), 'layer')}. Lower --pp.")
    if workload.decode and (workload.sp or workload.recompute):
        raise InputError("Decoding has neither --sp nor --recompute. Leave them out.")


@dataclass(frozen=True)
class _Step:
    model: Model
    layout: Layout
    workload: Workload

    @property
    def dtype(self) -> str:
        return parse_dtype(self.workload.dtype)

    @property
    def microbatches(self) -> int:
        return self.workload.microbatches or (1 if self.workload.decode else self.layout.size("pp"))

    @property
    def tokens(self) -> int:
        """That a tensor-parallel group works on at once."""
        return self.workload.batch * (
            1 if self.workload.decode else -(-self.workload.seq // self.layout.size("cp"))
        )

    @property
    def own_tokens(self) -> int:
        """That a rank holds between layers."""
        return -(-self.tokens // (self.layout.size("tp") if self.workload.sp else 1))

    def assumptions(self) -> Iterator[str]:
        work, size = self.workload, f"{self.model.parameters / 1e9:.3g} billion parameters in {self.dtype}"
        if work.decode:
            yield f"A step decodes one token of --batch {work.batch} sequences, with {size}."
        else:
            sharding = f", --sharding {work.sharding}" if self.layout.size("dp+cp") > 1 else ""
            yield (
                f"A step trains {size}, with --batch {work.batch}, --seq {work.seq}, "
                f"--microbatches {self.microbatches}{sharding}."
            )
        if self.layout.size("ep") > 1:
            yield "Tokens spread evenly over the experts, and each goes once to each of its experts."

    def of_stage(self, layers: list[tuple[Weight, ...]], is_first: bool, is_last: bool) -> Iterator[_Made]:
        activations = [made for layer in layers for made in self._layer(layer)]
        for *call, count in (*activations, *self._ends(is_first, is_last)):
            yield *call, count * self.microbatches  # type: ignore[misc]
        if not self.workload.decode:
            model = self.model
            table = [Weight(model.vocabulary * model.hidden)]
            output = [Weight(model.hidden, is_split=False), *table * (not (model.is_tied and is_first))]
            yield from self._gradients(table * is_first, layers, output * is_last)

    def _layer(self, weights: tuple[Weight, ...]) -> Iterator[_Made]:
        model, work, size = self.model, self.workload, self.layout.size
        forward, backward = 1 + work.recompute, int(not work.decode)
        is_routed = size("ep") > 1 and any(weight.is_expert for weight in weights)
        copies = model.experts_per_token if is_routed and work.sp else 1  # they are gathered after dispatch
        is_gated = model.is_gated and not any(weight.is_expert for weight in weights)
        inputs = (3, 1 + is_gated) if work.unfused else (1, 1)  # whose gradients are summed one by one
        for tokens, count in zip((self.tokens, self.tokens * copies), inputs, strict=True):
            yield from self._summed(tokens * model.hidden, forward + backward * count)
        if is_routed:
            routed = self.own_tokens * model.experts_per_token * model.hidden
            yield Kind.ALLTOALL, "ep", routed, self.dtype, 2 * (forward + backward)
        if work.decode:  # each rank attends to its part of the cache, and the partial results are gathered
            yield Kind.ALLGATHER, "cp", self.tokens * model.hidden // size("tp") * size("cp"), self.dtype, 1
        else:  # keys and values are gathered for both passes, and their gradients summed
            cached = self.tokens * size("cp") * model.cached // size("tp")
            yield Kind.ALLGATHER, "cp", cached, self.dtype, forward + backward
            yield Kind.REDUCESCATTER, "cp", cached, self.dtype, backward

    def _summed(self, elements: int, count: int) -> Iterator[_Made]:
        for kind in (Kind.ALLGATHER, Kind.REDUCESCATTER) if self.workload.sp else (Kind.ALLREDUCE,):
            yield kind, "tp", elements, self.dtype, count

    def _ends(self, is_first: bool, is_last: bool) -> Iterator[_Made]:
        """The embedding, the output layer and the loss are split by vocabulary."""
        model, trains = self.model, not self.workload.decode
        if count := is_first + (is_last and trains):
            yield from self._summed(self.tokens * model.hidden, count)
        if is_last and trains:
            yield Kind.ALLREDUCE, "tp", self.tokens, "float32", 3
        elif is_last:
            yield Kind.ALLGATHER, "tp", self.tokens * model.vocabulary, self.dtype, 1
        yield SENDRECV, "pp", self.own_tokens * model.hidden, self.dtype, 1

    def _gradients(
        self, embedding: list[Weight], layers: list[tuple[Weight, ...]], output: list[Weight]
    ) -> Iterator[_Made]:
        work, size = self.workload, self.layout.size
        summed_in = parse_dtype(work.grad_dtype or work.dtype)
        for axis, of_experts in (("dp+cp", False), ("edp+cp", True)):
            root = self._shards([*embedding, *output], of_experts)
            units = [self._shards(layer, of_experts) for layer in layers]
            if (
                work.sharding == "fsdp"
            ):  # a pipeline keeps its weights for the whole step, and so does the root
                times, is_kept = (1, True) if size("pp") > 1 else (self.microbatches, False)
                for unit in filter(None, [root, *units]):
                    gathers = 1 if is_kept or unit is root else 2
                    yield Kind.ALLGATHER, axis, sum(unit), self.dtype, times * gathers
                    yield Kind.REDUCESCATTER, axis, sum(unit), summed_in, times
                continue
            every = self._shards(
                [*embedding, *(weight for layer in layers for weight in layer), *output], of_experts
            )
            for bucket in _buckets(reversed(every), ELEMENT_BYTES[summed_in]):
                if work.sharding == "ddp":
                    yield Kind.ALLREDUCE, axis, bucket, summed_in, 1
                else:
                    yield Kind.REDUCESCATTER, axis, bucket, summed_in, 1
                    yield Kind.ALLGATHER, axis, bucket, self.dtype, 1

    def _shards(self, weights: Iterable[Weight], of_experts: bool) -> list[int]:
        """The elements that a rank holds: of the experts that are shared out, or of all other weights."""
        tensor, expert = self.layout.size("tp"), self.layout.size("ep")
        return [
            -(-weight.elements // ((tensor if weight.is_split else 1) * (expert if of_experts else 1)))
            for weight in weights
            if (weight.is_expert and expert > 1) == of_experts
        ]


def _buckets(gradients: Iterable[int], element_bytes: int) -> Iterator[int]:
    """A bucket takes whole gradients until it is full."""
    held, limit_bytes = 0, _BUCKET_BYTES[0]
    for elements in gradients:
        held += elements
        if held * element_bytes >= limit_bytes:
            yield held
            held, limit_bytes = 0, _BUCKET_BYTES[1]
    if held:
        yield held
