"""Ranks as threads of one process, or as streams of one GPU, and what they should compute."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

import synth
from synth.kinds import Kind
from synth.targets.kernel import builds, launching
from synth.targets.kernel.program import kernel_of
from synth.targets.kernel.rules import verify_kernel
from synth.targets.kernel.source import source_of
from synth.tuning.cache import compiled_folder
from tests.targets.onesided.helpers import one_shot, two_shot

PULL = {"pull_sums": True, "pull_copies": True}
PROGRAMS = {
    "packets": lambda: (one_shot(3), {"packets": True}),
    "packets in two shots": lambda: (two_shot(4), {"packets": True}),
    "writes": lambda: (two_shot(3), {}),
    "reads": lambda: (two_shot(3), PULL),
    "switch": lambda: (two_shot(4, switched=True), {}),
    "ring": lambda: (solved("ring:3", "allreduce", algorithm="ring"), {}),
    "allgather": lambda: (solved("ring:5", "allgather"), {}),
    "reducescatter": lambda: (solved("mesh:2x3", "reducescatter"), PULL),
    "alltoall": lambda: (solved("ring:4", "alltoall"), {"packets": True}),
    "broadcast": lambda: (solved("ring:4", "broadcast", root=2), {}),
}
"""Between them, they have every operation."""


def solved(cluster, collective, **options):
    return synth.plan(cluster, collective, "3MB", target="kernel", effort="low", **options)._compiled.schedule


@cache
def kernel_named(name, lanes=2, window_bytes=256):
    schedule, lowering = PROGRAMS[name]()
    return verified(schedule, lanes=lanes, window_bytes=window_bytes, **lowering)


def verified(schedule, **lowering):
    kernel = kernel_of(schedule, lowering, not schedule.collective.kind.shared_out)
    assert verify_kernel(kernel, same_bits=True) == []
    return kernel


class Ranks:
    """Calls follow each other on the same arenas."""

    def __init__(self, kernel, device="cpu", instructions=None, timeout_s=60):
        self.kernel, self.device, self.timeout_s = kernel, device, timeout_s
        self.instructions = instructions or torch.backends.cpu.get_cpu_capability()
        self.source, self.count = source_of(kernel.program), len(kernel.program.ranks)
        self.arenas = [
            torch.zeros(kernel.arena_bytes, dtype=torch.uint8, device=device) for _ in range(self.count)
        ]

    def __call__(self, inputs, operator="SUM", absent=()):
        """Each rank's output. It lies unaligned between guards, which must stay as they are."""
        kind, ranks, like = self.kernel.program.kind, self.count, inputs[0]
        share = len(like) // (ranks if kind in (Kind.REDUCESCATTER, Kind.ALLTOALL) else 1)
        length = share * (ranks if kind in (Kind.ALLGATHER, Kind.ALLTOALL) else 1)
        guard = 16 + length % 2
        guarded = [like.new_full((length + 2 * guard,), 77, device=self.device) for _ in inputs]
        outputs, sources = [each[guard:-guard] for each in guarded], [each.to(self.device) for each in inputs]
        if self.kernel.program.in_place:
            sources = [output.copy_(input) for output, input in zip(outputs, inputs, strict=True)]
        calls = []
        for rank in sorted({*range(ranks)} - {*absent}):
            addresses = [arena.data_ptr() for arena in self.arenas]
            calls.append(
                launching.arguments_for(
                    addresses, rank, share * like.itemsize, self.kernel.window_bytes, self.timeout_s
                )
            )
            calls[-1].input, calls[-1].output = sources[rank].data_ptr(), outputs[rank].data_ptr()
        macros = builds.macros(str(like.dtype).removeprefix("torch."), operator) if kind.reduces else []
        self.failures = (self._on_host if self.device == "cpu" else self._on_gpu)(calls, macros)
        assert all((each[:guard] == 77).all() and (each[-guard:] == 77).all() for each in guarded)
        return [output.cpu() for output in outputs]

    def _on_host(self, calls, macros):
        function = launching.host_function(
            builds.host_library(self.source, macros, self.instructions, compiled_folder())
        )
        lanes = [
            (ctypes.addressof(call), lane, self.kernel.lanes)
            for call in calls
            for lane in range(self.kernel.lanes)
        ]
        with ThreadPoolExecutor(len(lanes)) as threads:
            return set(threads.map(lambda lane: function(*lane), lanes))

    def _on_gpu(self, calls, macros):
        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
        function = launching.DeviceFunction(
            builds.device_binary(self.source, macros, architecture, compiled_folder())
        )
        streams = [torch.cuda.Stream() for _ in calls]
        torch.cuda.synchronize()
        for call, stream in zip(calls, streams, strict=True):
            function(call, self.kernel.lanes, stream.cuda_stream)
        torch.cuda.synchronize()
        return {0}


def samples(kind, ranks, share, dtype, seed=0):
    """Small whole numbers, which every type sums exactly."""
    length = share * (ranks if kind in (Kind.REDUCESCATTER, Kind.ALLTOALL) else 1)
    generator = torch.Generator().manual_seed(seed)
    return list(
        torch.randint(-9 * (dtype != torch.uint8), 10, (ranks, length), generator=generator).to(dtype)
    )


def expected(kind, inputs, operator="SUM", root=0):
    """By torch, for each rank."""
    stack, ranks = torch.stack(inputs), len(inputs)
    if kind.reduces:
        wide = stack.double() if stack.is_floating_point() else stack.long()
        whole = {"MIN": wide.amin, "MAX": wide.amax}.get(operator, wide.sum)(0)
        if operator == "AVG":
            whole = whole.div(ranks, rounding_mode=None if stack.is_floating_point() else "trunc")
        whole = whole.to(stack.dtype)
        return list(whole.chunk(ranks)) if kind is Kind.REDUCESCATTER else [whole] * ranks
    if kind is Kind.ALLTOALL:
        return list(stack.view(ranks, ranks, -1).transpose(0, 1).flatten(1))
    return [stack.flatten() if kind is Kind.ALLGATHER else stack[root]] * ranks


def assert_right(ranks, share, dtype=torch.float32, operator="SUM"):
    program = ranks.kernel.program
    inputs = samples(program.kind, ranks.count, share, dtype, seed=share)
    outputs = ranks(inputs, operator)
    assert ranks.failures == {0}
    tolerance = 8 * torch.finfo(dtype).eps if operator == "AVG" and dtype.is_floating_point else 0
    wanted = expected(program.kind, inputs, operator, program.root)
    torch.testing.assert_close(outputs, wanted, rtol=tolerance, atol=tolerance)
    assert program.kind is not Kind.ALLREDUCE or all(torch.equal(each, outputs[0]) for each in outputs)
