"""The engine of the target `mscclpp`: plans run by MSCCL++'s executor, through its Python module.

Its plans keep to the executor's own scratch, and peers never address the caller's tensors. So it does not
matter where in its allocation a tensor lies, nor which ranks have seen that allocation before.
"""

from __future__ import annotations

import base64
import importlib
import importlib.util
import io
import tempfile
import weakref
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from synth.errors import InfeasibleError, LimitError, SynthError, TopologyError, VerificationError
from synth.kinds import TUNED_KINDS, Kind
from synth.schedule.stored import from_document
from synth.targets.call import Call
from synth.targets.mscclpp import limits
from synth.targets.mscclpp.program import write_plan
from synth.targets.registry import target_for
from synth.topology.model import Cluster
from synth.torch.peers import Peers, is_capturing
from synth.torch.reduction import Reduction
from synth.torch.settings import Settings, cluster_of_group, current, resolve
from synth.torch.signature import Signature
from synth.torch.tensors import is_plain, overlap, type_name
from synth.tuning.choices import StoredPlan, class_range
from synth.tuning.tables import planned

TARGET = "mscclpp"


class _File(msgspec.Struct, frozen=True):
    """A verified plan, on its way from the group's first rank to all."""

    name: str
    scratch: str  # plans with the same may share an executor
    text: str  # compressed


@dataclass(eq=False)
class _Link:
    """A group's communicator, and what has been loaded on it."""

    communicator: Any
    executors: dict[str, Any] = field(default_factory=dict)
    plans: dict[str, Any] = field(default_factory=dict)  # by name: only the first of a name is ever connected
    folder: tempfile.TemporaryDirectory[str] = field(default_factory=tempfile.TemporaryDirectory)
    kept: list[Tensor] = field(default_factory=list)  # an executor registers the first buffers that it sees
    stream: Any = None  # of the last call outside a graph
    was_captured: bool = False  # the last call, which so turned the halves of scratch without running


_links: dict[weakref.ref[Peers], _Link] = {}
"""One at most: MSCCL++ keeps a packet's flag and the address of its semaphores once for the process."""


def _is_taken(peers: Peers) -> bool:
    return any(owner() is not peers for owner in _links)


class Plans:
    prepares_each_size = True  # the executor reads the file again
    device_type: ClassVar[str] = "cuda"

    @staticmethod
    def nominate(
        cluster: Cluster, peers: Peers, signature: Signature, settings: Settings, rival_us: float
    ) -> StoredPlan | None:
        kind, size_bytes, dtype, _ = signature
        if peers.device.type != Plans.device_type or not importlib.util.find_spec(TARGET) or settings.slices:
            return None
        if kind not in TUNED_KINDS or (kind.reduces and type_name(dtype) not in limits.SUMMED_TYPES):
            return None
        if rival_us <= cluster.constant("launch.graph_us") or _is_taken(peers):
            return None
        sizes = class_range(max(size_bytes, limits.ALIGNMENT_BYTES * cluster.ranks))
        try:
            return planned(
                cluster,
                TARGET,
                kind,
                sizes[0],
                0,
                settings.effort,
                in_place=kind is Kind.ALLREDUCE,
                min_size=sizes[0],
                max_size=sizes[-1],
                max_scratch=limits.REUSED_SCRATCH_BYTES,
            )
        except (InfeasibleError, TopologyError):
            return None

    @staticmethod
    def completed(cluster: Cluster, plan: StoredPlan, signature: Signature, settings: Settings) -> StoredPlan:
        return plan

    def __init__(self, plan: StoredPlan, peers: Peers) -> None:
        self.module: Any = importlib.import_module(TARGET)
        self.peers, self._plan, self._schedule = peers, plan, from_document(plan.schedule)
        self._unit_bytes = (
            self._schedule.collective.buffer_chunks * int(plan.lowering["lanes"]) * limits.ALIGNMENT_BYTES
        )
        # An executor and its plan; and a last one that a graph may hold.
        self.loaded: list[tuple[Any, Any]] = []

    def runner(self, signature: Signature, reduction: Reduction | None) -> _Runner | None:
        """The executor always sums, skips a type that it has no kernel for, and throws on other lengths."""
        dtype = type_name(reduction.dtype) if reduction else "uint8"
        if (reduction and reduction.name != "SUM") or dtype not in limits.SUMMED_TYPES:
            return None
        if signature.size_bytes % self._unit_bytes or (
            reduction and dtype == "uint8" and self._schedule.switch_groups
        ):
            return None
        if not self.loaded:
            self._load(signature)
        return _Runner(self, signature.kind, getattr(self.module.DataType, dtype), self._schedule.hops)

    def _load(self, signature: Signature) -> None:
        """Every rank learns of a failure before any enters a step of MSCCL++'s that would wait for it."""
        peers, module, sizes = self.peers, self.module, class_range(signature.size_bytes)
        owner = weakref.ref(peers)

        def word() -> object:
            if _is_taken(peers):
                raise LimitError("MSCCL++ serves one group of a process, and another came first.")
            if self._schedule.switch_groups and not module.is_nvls_supported():
                raise LimitError("The plan uses the switch, but MSCCL++ finds no NVLS on this machine.")
            return peers.place

        def answer(places: list[Any]) -> object:
            settings = resolve(*current())
            assert settings.cluster is not None
            files = self._files(
                cluster_of_group(settings.cluster, peers, [tuple(each) for each in places]), sizes
            )
            is_new = owner not in _links
            return files, module.TcpBootstrap.create_unique_id().__getstate__().hex() if is_new else ""

        files, address = msgspec.convert(peers.conference.ask(word, answer), tuple[list[_File], str])
        if address:
            id_type = module._mscclpp.CppUniqueId
            bootstrap = module.TcpBootstrap.create(peers.rank, peers.ranks)
            unique_id = id_type.__new__(id_type)  # its binding refuses a state once it is initialized
            unique_id.__setstate__(bytes.fromhex(address))
            bootstrap.initialize(unique_id, int(peers.timeout_s))
            _links[owner] = _Link(module.Communicator(bootstrap))
        link = self.link = _links[owner]
        with peers.conference.agreeing():
            executors, plans = dict(link.executors), dict(link.plans)  # kept only if all ranks succeed
            for file in files:
                if file.scratch not in executors:
                    executors[file.scratch] = module.Executor(link.communicator)
                if file.name not in plans:
                    path = Path(link.folder.name) / f"{file.name}.json"
                    path.write_bytes(zlib.decompress(base64.b64decode(file.text)))
                    plans[file.name] = module.ExecutionPlan(str(path), peers.rank)
            least_bytes = signature.size_bytes if files[0].scratch else self._unit_bytes
            input_bytes, output_bytes = signature._replace(size_bytes=least_bytes).buffer_bytes(
                peers.rank, peers.ranks
            )
            output = torch.zeros(output_bytes, dtype=torch.uint8, device=peers.device)
            input = output if signature.kind is Kind.ALLREDUCE else output.new_zeros(input_bytes)
            link.kept += [output, input]
        link.executors, link.plans = executors, plans
        loaded = [(executors[file.scratch], plans[file.name]) for file in files]
        for each in reversed(loaded):  # first calls connect the ranks; packets must not follow a capture
            self.execute(each, output, input, module.DataType.int32)
        self.loaded = loaded

    def _files(self, cluster: Cluster, sizes: range) -> list[_File]:
        """A graph would replay a packet's flag, so a plan with packets comes with one that has none."""
        kind, lowering = self._schedule.collective.kind, self._plan.lowering
        size_bytes = -(-sizes[0] // self._unit_bytes) * self._unit_bytes
        call = Call(TARGET, size_bytes, 0, sizes[-1], in_place=kind is Kind.ALLREDUCE)
        variants = [(call, {**lowering, "packets": False})]
        if lowering.get("packets"):
            variants.insert(0, (replace(call, min_bytes=sizes[0]), lowering))
        files = []
        for variant, parameters in variants:
            compiled = target_for(TARGET).compile(cluster, self._schedule, variant, parameters)
            if faults := [finding for finding in compiled.verify() if not finding.warning]:
                raise VerificationError(f"The plan {self._plan.algorithm} is faulty: {faults[0]}")
            plan, stream = compiled.program, io.BytesIO()
            if plan.protocol != "LL" and not plan.reuse_resources:
                raise SynthError(f"The plan {self._plan.algorithm} needs more than the executor's scratch.")
            # Plain data could pass for a flag. So packets get an executor that no other plan's data reaches.
            scratch = "" if plan.protocol != "LL" else plan.name if compiled.min_bytes else "packets"
            write_plan(msgspec.structs.replace(plan, reuse_resources=True), stream)
            files.append(
                _File(plan.name, scratch, base64.b64encode(zlib.compress(stream.getvalue())).decode())
            )
        return files

    def execute(self, loaded: tuple[Any, Any], output: Tensor, input: Tensor, dtype: Any) -> None:
        """Plans share scratch, so a call follows the last one, whatever stream that ran on."""
        (executor, plan), link, device = loaded, self.link, self.peers.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        link.was_captured = is_capturing(device)
        if stream is not None and not link.was_captured:
            if link.stream is not None and link.stream != stream:
                stream.wait_stream(link.stream)
            link.stream = stream
        buffers = input.data_ptr(), output.data_ptr(), input.nbytes, output.nbytes
        executor.execute(self.peers.rank, *buffers, dtype, plan, stream.cuda_stream if stream else 0)


@dataclass(eq=False)
class _Runner:
    engine: Plans
    kind: Kind
    dtype: Any
    stages: int
    scratch_bytes: int = 0
    slices: int = 1

    def views_of(self, scratch: Tensor) -> list[Tensor]:
        return []

    def __call__(
        self, output: Tensor, input: Tensor, reduction: Reduction | None, scratch: list[Tensor]
    ) -> None:
        """An allreduce runs in place, and all else between tensors that lie apart."""
        engine, output, input = self.engine, output.detach(), input.detach()
        result = (
            output if _is_aligned(output) else torch.empty_like(output, memory_format=torch.contiguous_format)
        )
        if self.kind is Kind.ALLREDUCE:
            input = (
                result if result.data_ptr() == input.data_ptr() else result.copy_(input.reshape(result.shape))
            )
        elif not _is_aligned(input):
            input = input.clone(memory_format=torch.contiguous_format)
        elif overlap(input, result):
            input, result = (
                (input.clone(), result)
                if input.nbytes <= result.nbytes
                else (input, torch.empty_like(result))
            )
        without_packets = engine.link.was_captured or is_capturing(output.device)
        engine.execute(engine.loaded[-1 if without_packets else 0], result, input, self.dtype)
        if result is not output:
            output.copy_(result)


def _is_aligned(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.data_ptr() % limits.ALIGNMENT_BYTES == 0
