"""Kernels on tensors: one launch runs a whole collective within a peer-to-peer domain."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from synth.errors import LimitError, VerificationError
from synth.kinds import Kind
from synth.schedule.stored import from_document
from synth.targets.kernel import builds, launching
from synth.targets.kernel.program import LINE, Kernel, kernel_of, windows
from synth.targets.kernel.rules import verify_kernel
from synth.targets.kernel.source import source_of
from synth.torch.arenas import Arenas, share
from synth.torch.peers import Peers, is_capturing
from synth.torch.reduction import Reduction
from synth.torch.signature import Signature
from synth.torch.stock import is_in_place
from synth.torch.tensors import flat, is_plain, type_name, write_back
from synth.tuning.cache import compiled_folder
from synth.tuning.choices import StoredPlan

_HOST_ARENA_BYTES = 1 << 20  # so that the windows stay in a core's cache

_arenas: WeakKeyDictionary[Peers, dict[object, Arenas]] = WeakKeyDictionary()
"""Calls of any size and type share them, if the program and its shape are the same."""


def can_run(reduction: Reduction | None) -> bool:
    element = reduction and type_name(reduction.dtype)
    return reduction is None or (element in builds.ELEMENTS and reduction.name in builds.OPERATORS)


def checked(plan: StoredPlan, kind: Kind) -> Kernel:
    """Verified in the very form in which it is built."""
    kernel = kernel_of(from_document(plan.schedule), plan.lowering, is_in_place(kind))
    for finding in verify_kernel(kernel, same_bits=True):
        if not finding.warning:
            raise VerificationError(f"The kernel {plan.algorithm} fails its check ({finding}).")
    return kernel


class Domain:
    """One kernel on some neighbouring ranks. All ranks of the group make theirs together."""

    def __init__(self, plan: StoredPlan, peers: Peers) -> None:
        schedule = from_document(plan.schedule)
        kind, ranks = schedule.collective.kind, schedule.collective.ranks
        self.kernel = kernel_of(schedule, plan.lowering, is_in_place(kind))
        program = self.kernel.program
        self.peers, self.kind, self.source = peers, kind, source_of(program)
        self.ranks = range(first := peers.rank - peers.rank % ranks, first + ranks)
        if peers.device.type == "cpu":
            window_bytes = max(_HOST_ARENA_BYTES // max(windows(program), 1) // LINE, 64) * LINE
            self.kernel = Kernel(lanes=1, window_bytes=window_bytes, program=program)

    def runner(self, size_bytes: int, reduction: Reduction | None) -> Launch:
        peers, key = self.peers, (self.source, self.kernel.lanes, self.kernel.window_bytes)
        known = _arenas.setdefault(peers, {})
        macros = builds.macros(type_name(reduction.dtype), reduction.name) if reduction else []
        if (key, *macros) not in known:
            with peers.conference.agreeing():
                if is_capturing(peers.device):
                    raise LimitError(
                        "A kernel cannot be built during a capture. Make the call once before it."
                    )
                _function(self.source, tuple(macros), peers.device, self.ranks.index(peers.rank))
            known[key] = known[key, *macros] = known.get(key) or share(
                peers, self.ranks, self.kernel.arena_bytes
            )
        function = _function(self.source, tuple(macros), peers.device, self.ranks.index(peers.rank))
        return Launch(self, function, known[key], size_bytes)


@cache
def _function(source: str, macros: tuple[str, ...], device: torch.device, rank: int) -> Any:
    if device.type == "cpu":
        instructions = torch.backends.cpu.get_cpu_capability()
        return launching.host_function(builds.host_library(source, macros, instructions, compiled_folder()))
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # makes the device's context this thread's
        return launching.DeviceFunction(
            builds.device_binary(source, [*macros, f"RANK={rank}"], architecture, compiled_folder())
        )


class Launch:
    """For calls of one size."""

    scratch_bytes, slices, stages = 0, 1, 1

    def __init__(self, domain: Domain, function: Any, arenas: Arenas, size_bytes: int) -> None:
        peers, kind, ranks = domain.peers, domain.kind, len(domain.ranks)
        rank, share_bytes = domain.ranks.index(peers.rank), size_bytes // (ranks if kind.shared_out else 1)
        self._arguments = launching.arguments_for(
            arenas.addresses,
            rank,
            share_bytes,
            domain.kernel.window_bytes,
            peers.timeout_s,
            arenas.multicast,
            arenas.file,
        )
        self._address, self._function, self._arenas = ctypes.addressof(self._arguments), function, arenas
        self._lanes, self._members = domain.kernel.lanes, [peers.members[each] for each in domain.ranks]
        self._gpu = peers.device if peers.device.type == "cuda" else None
        self._is_in_place = is_in_place(kind)
        self._input_bytes, self._output_bytes = Signature(kind, size_bytes, torch.uint8).buffer_bytes(
            0, ranks
        )
        self._own_share = rank * share_bytes if kind is Kind.ALLGATHER else None

    def views_of(self, scratch: Tensor) -> list[Tensor]:
        return []

    def __call__(
        self, output: Tensor, input: Tensor, reduction: Reduction | None, scratch: list[Tensor]
    ) -> None:
        target = output if is_plain(output) else flat(output)
        start = target.data_ptr()
        if self._is_in_place:
            if input is not output and input.numel():
                flat(target).copy_(flat(input))
            source = target
        else:
            source = input if is_plain(input) else flat(input)
            offset = source.data_ptr() - start
            if -self._input_bytes < offset < self._output_bytes and offset != self._own_share:
                source = source.clone()
        arguments = self._arguments
        arguments.input, arguments.output = source.data_ptr(), start
        if self._gpu:
            with torch.cuda.device(self._gpu):
                self._function(arguments, self._lanes, torch.cuda.current_stream().cuda_stream)
        elif failure := self._function(self._address, 0, 1):
            raise launching.failure_of(failure, self._members)
        if target is not output:
            write_back(output, target)
