"""Traces of PyTorch's profiler, read a few megabytes at a time."""

from __future__ import annotations

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from synth import files
from synth.arrays import Floats
from synth.files import StrPath
from synth.importers.traces import calls
from synth.importers.traces.calls import RECEIVE, SEND, Signature, Trace
from synth.kinds import Kind
from synth.topology.schema import MAX_GPUS
from synth.units import ELEMENT_BYTES, counted

_Arguments = dict[str, Any]

_PIECE = 1 << 22  # characters
_MAX_PIECE = 1 << 26
_BETWEEN_OBJECTS = re.compile(r"\}\s*,(?=\s*\{)")
_STEP_MARKS = "ProfilerStep#", "Optimizer.step#"
_OWN_KERNELS = re.compile(r"(?!c10d|_c10d)\w+::\w*(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all)\w*")


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    ts: float = 0.0
    dur: float = 0.0
    args: msgspec.Raw = msgspec.Raw(b"{}")


class _Document(msgspec.Struct, rename="camel"):
    trace_events: list[_Event] = []
    distributed_info: _Arguments = {}


_decode = msgspec.json.Decoder(_Document, strict=False).decode


def read_profile(path: StrPath) -> Trace:
    reader = _Reader()
    for document in _pieces(path):
        reader.learn(document.distributed_info)
        for event in document.trace_events:
            if event.ph == "X" and event.cat not in (
                "python_function",
                "cuda_runtime",
                "gpu_user_annotation",
            ):
                reader.add(event)
    return reader.trace()


def _pieces(path: StrPath) -> Iterator[_Document]:
    """The file as short documents, cut between events. A cut anywhere else leaves no valid JSON."""
    with files.streaming(path) as stream:
        text = stream.read(_PIECE)
        while more := stream.read(_PIECE):
            for cut in reversed(list(_BETWEEN_OBJECTS.finditer(text, len(text) - _PIECE // 16))[-8:]):
                with suppress(msgspec.DecodeError):
                    document = _decode(text[: cut.start()] + "}]}")
                    text = '{"traceEvents": [' + text[cut.end() :]
                    yield document
                    break
            if len(text := text + more) > _MAX_PIECE:
                break
        yield _decode(text)


class _Reader:
    """A call shows as a CPU operator and as a kernel. Old traces, and gloo's, have only an annotation."""

    def __init__(self) -> None:
        self._trace = Trace()
        self._groups: dict[object, tuple[int, ...] | None] = {}
        self._starts: dict[str, dict[Signature, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._marks: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._busy = {False: array("d"), True: array("d")}  # starts and ends, by whether a kernel is NCCL's
        self._group_sizes: dict[tuple[str, int], int] = {}  # by collective and input elements
        self._bypassing: Counter[str] = Counter()

    def learn(self, info: _Arguments) -> None:
        if "world_size" in info:
            self._trace.rank, self._trace.world_size = int(info.get("rank", 0)), int(info["world_size"])
        for group in info.get("pg_config", ()):
            self._groups[group.get("pg_name")] = calls.ranks_listed(group.get("ranks"))

    def add(self, event: _Event) -> None:
        name, start, is_kernel = event.name, event.ts, event.cat in ("kernel", "Kernel")
        if is_kernel:
            self._busy["nccl" in name[:40].lower()].extend((start, start + event.dur))
        elif name.startswith("aten::"):
            return
        if b'"Collective name"' in bytes(event.args):
            if call := self._described(msgspec.json.decode(event.args)):
                self._starts["kernel" if is_kernel else "operator"][call].append(start)
                if is_kernel and 0 < event.dur < np.inf:
                    self._trace.times_us[call].append(event.dur)
        elif name.startswith(("nccl:", "gloo:")):
            if call := _annotated(name, msgspec.json.decode(event.args)):
                self._starts["annotation"][call].append(start)
        elif name.startswith(_STEP_MARKS):
            self._marks[name[: name.index("#") + 1]].append((start, start + event.dur))
        elif name in ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_"):
            if shapes := msgspec.json.decode(event.args).get("Input Dims"):
                counts = [calls.elements([shape]) for shape in shapes[:2]]
                key = str(calls.collective_named(name)), counts[1]
                self._group_sizes[key] = max(counts) // max(min(counts), 1)
        elif _OWN_KERNELS.fullmatch(name):
            self._bypassing[name] += 1

    def _described(self, arguments: _Arguments) -> Signature | None:
        if not (collective := calls.collective_named(arguments["Collective name"])):
            return None
        size, members = int(arguments["Group size"]), self._members(arguments)
        if members and collective in (SEND, RECEIVE) and self._trace.rank is not None:
            peer = int(arguments.get("Dst Rank" if collective == SEND else "Src Rank", -1))
            if 0 <= peer < len(members):
                size, members = 2, tuple(sorted((self._trace.rank, members[peer])))
        counts = int(arguments["In msg nelems"]), int(arguments["Out msg nelems"])
        call = calls.signature(collective, size, members, counts, calls.dtype_named(arguments["dtype"]))
        is_uneven = len(set(re.findall(r"\d+", str(arguments.get("In split size"))))) > 1
        return (
            call._replace(collective=Kind.ALLTOALLV.value) if is_uneven and collective == "alltoall" else call
        )

    def _members(self, arguments: _Arguments) -> tuple[int, ...] | None:
        size, listed = int(arguments["Group size"]), calls.ranks_listed(arguments.get("Process Group Ranks"))
        first, stride = (int(arguments.get(f"Global rank {key}", -1)) for key in ("start", "stride"))
        name = arguments.get("Process Group Name")
        if listed and len(listed) == size:
            return listed
        if name is not None and not self._groups.get(name) and first >= 0 and stride > 0 and size <= MAX_GPUS:
            self._groups[name] = tuple(range(first, first + size * stride, stride))
        known = self._groups.get(name)
        return known if known and len(known) == size else None

    def trace(self) -> Trace:
        trace = self._trace
        starts = self._starts["operator"] or self._starts["kernel"] or self._sized(self._starts["annotation"])
        steps = self._steps(np.array([start for own in starts.values() for start in own]))
        trace.steps = len(steps) or None
        for call, own in starts.items():
            is_in_step = np.searchsorted(steps.ravel(), own, "right") % 2
            trace.counts[call] = int(is_in_step.sum()) if len(steps) else len(own)
        compute, talk = (np.array(self._busy[is_nccl]).reshape(-1, 2) for is_nccl in (False, True))
        if len(compute) and (talk_us := _covered_us(talk)) > 0:
            both_us = talk_us + _covered_us(compute) - _covered_us(np.vstack([compute, talk]))
            trace.overlap = min(max(both_us / talk_us, 0), 1)
        for name, count in self._bypassing.most_common(1):
            trace.notes.append(
                f"Left out: {counted(count, 'call')} of {name}, which passes torch.distributed by."
            )
        return trace

    def _sized(self, starts: dict[Signature, list[float]]) -> dict[Signature, list[float]]:
        """An annotation has only its input. The operator around it tells the group's size."""
        sized: dict[Signature, list[float]] = defaultdict(list)
        for call, own in starts.items():
            size = self._group_sizes.get((call.collective, call.size_bytes // ELEMENT_BYTES[call.dtype]), 0)
            size_bytes = call.size_bytes * (size if size and call.collective == Kind.ALLGATHER else 1)
            sized[call._replace(group_size=size, size_bytes=size_bytes)] += own
        return sized

    def _steps(self, starts: Floats) -> Floats:
        """[step, end]: those that have calls. Without the profiler's marks, the optimizer's end them."""
        spans, ends = (np.array(sorted(self._marks[mark])).reshape(-1, 2) for mark in _STEP_MARKS)
        if not len(spans):
            spans = np.column_stack([np.append(-np.inf, ends[:, 1])[:-1], ends[:, 1]])
        spans[:-1, 1] = spans[1:, 0]
        edges = np.searchsorted(np.sort(starts), spans)
        steps: Floats = spans[edges[:, 1] > edges[:, 0]]
        return steps


def _annotated(name: str, arguments: _Arguments) -> Signature | None:
    if not (collective := calls.collective_named(name)) or not arguments.get("Input Dims"):
        return None
    count, dtype = calls.elements(arguments["Input Dims"]), arguments["Input type"][0]
    return calls.signature(collective, 0, None, (count, count), calls.dtype_named(dtype)) if dtype else None


def _covered_us(spans: Floats) -> float:
    """The time in which at least one of them is under way."""
    starts, ends = spans[np.argsort(spans[:, 0])].T
    before = np.append(-np.inf, np.maximum.accumulate(ends))[:-1]
    return float(np.maximum(ends - np.maximum(starts, before), 0).sum())
