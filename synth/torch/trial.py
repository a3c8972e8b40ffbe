"""A trial: plans and torch's own collective run on buffers of their own, and are compared and timed."""

from __future__ import annotations

import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from synth.arrays import Ints
from synth.errors import SynthError
from synth.kinds import Kind
from synth.torch.peers import Peers
from synth.torch.reduction import Reduction
from synth.torch.signature import Signature
from synth.torch.stock import Splits, call_stock, is_in_place
from synth.units import format_size

Contender = Callable[[Tensor, Tensor, Reduction | None], object]
"""A blocking call on an output and an input."""

MARGIN = 0.05  # of the stock library's time, which a plan must save

_ROUND_S, _MOST_REPEATS = 0.02, 50
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 5
_CLEAR_RATIO = 1.5  # needs no further rounds
_PATIENCE_S = 60.0
_TERMS = 16  # in a sum, on average: few enough for bfloat16 to add exactly, in any order


class Timings(msgspec.Struct, frozen=True):
    """The same on every rank. Each time is the median over rounds of the slowest rank's mean."""

    stock_us: float | None  # None: it cannot run here
    plans_us: tuple[float | None, ...]  # None: wrong data

    @property
    def winner(self) -> int | None:
        """The plan that should serve, if any."""
        right = [(time_us, index) for index, time_us in enumerate(self.plans_us) if time_us is not None]
        if not right or (self.stock_us is not None and min(right)[0] > (1 - MARGIN) * self.stock_us):
            return None
        return min(right)[1]


@dataclass(frozen=True, eq=False)
class Trial:
    """Making one is local, and raises if memory is short. Running it takes all ranks."""

    peers: Peers
    signature: Signature
    matrix: Ints | None  # of an uneven all-to-all: the bytes from each rank to each
    input: Tensor
    output: Tensor
    expected: Tensor

    @staticmethod
    def of(peers: Peers, signature: Signature, scratch_bytes: int, matrix: Ints | None = None) -> Trial:
        if not signature.kind.reduces:
            signature = signature._replace(dtype=torch.uint8)
        input_bytes, output_bytes = _buffer_bytes(peers.rank, peers.ranks, signature, matrix)
        require_memory(peers.device, 2 * (input_bytes + output_bytes) + scratch_bytes)
        length = output_bytes // signature.dtype.itemsize
        outputs = torch.empty(2, length, dtype=signature.dtype, device=peers.device).unbind()
        return Trial(peers, signature, matrix, _sample(peers, signature, matrix, peers.rank), *outputs)

    def run(self, plans: Sequence[Contender], stock_runs: bool) -> Timings:
        """Where torch's own collective cannot run, results are compared with ones worked out here."""
        if stock_runs:
            self._run_afresh(self._stock, self.expected)
        else:
            self._work_out()
        checks = [(self._run_afresh(plan, self.output), self._is_right()) for plan in plans]
        patience_s = _PATIENCE_S + 10 * sum(time_s for time_s, _ in checks)
        worst = partial(self._worst, patience_s=patience_s)
        wrong = worst([not is_right for _, is_right in checks])
        contenders = [plan for plan, is_wrong in zip(plans, wrong, strict=True) if not is_wrong]
        times_us = self._timed_us(contenders + [self._stock] * stock_runs, worst)
        plans_us = [None if is_wrong else times_us.pop(0) for is_wrong in wrong]
        again = [(self._run_afresh(plan, self.output), self._is_right()) for plan in contenders]
        for plan, is_wrong in zip(contenders, worst([not is_right for _, is_right in again]), strict=True):
            if is_wrong:  # only after calls back to back
                plans_us[plans.index(plan)] = None
        return Timings(times_us[0] if stock_runs else None, tuple(plans_us))

    def _timed_us(
        self, contenders: list[Contender], worst: Callable[[list[float]], list[float]]
    ) -> list[float]:
        """Contenders take turns, so that a passing disturbance meets them all."""

        def one_round(repeats: list[int]) -> list[float]:
            return [worst([self._mean_s(*turn)])[0] for turn in zip(contenders, repeats, strict=True)]

        rounds = [one_round([1] * len(contenders))]
        repeats = [max(1, min(_MOST_REPEATS, int(_ROUND_S / max(time_s, 1e-9)))) for time_s in rounds[0]]
        if max(repeats, default=1) > 1:  # that round only showed how many calls fill one
            rounds.clear()
        while contenders:
            rounds.append(one_round(repeats))
            medians = sorted(map(statistics.median, zip(*rounds, strict=True)))
            is_clear = len(medians) == 1 or medians[1] > _CLEAR_RATIO * medians[0]
            if len(rounds) >= (_FEWEST_ROUNDS if is_clear else _MOST_ROUNDS):
                break
        return [statistics.median(times_s) * 1e6 for times_s in zip(*rounds, strict=True)]

    def _mean_s(self, contender: Contender, repeats: int) -> float:
        """A first call lines the ranks up, where calls are so short that a late start would count."""
        source = self.output if is_in_place(self.signature.kind) else self.input
        reduction = self._reduction()
        if repeats > 1:
            contender(self.output, source, reduction)
        start = self._now()
        for _ in range(repeats):
            contender(self.output, source, reduction)
        return (self._now() - start) / repeats

    def _run_afresh(self, contender: Contender, output: Tensor) -> float:
        in_place, start = is_in_place(self.signature.kind), self._now()
        if in_place:
            output.copy_(self.input)
        else:
            output.view(torch.uint8).fill_(255)
        contender(output, output if in_place else self.input, self._reduction())
        return self._now() - start

    def _is_right(self) -> bool:
        is_unused = self.signature.kind is Kind.REDUCE and self.peers.rank != self.signature.root
        return is_unused or torch.equal(self.output.view(torch.uint8), self.expected.view(torch.uint8))

    def _work_out(self) -> None:
        kind, rank, ranks = self.signature.kind, self.peers.rank, self.peers.ranks
        self.expected.zero_()
        filled = 0
        for sender in [self.signature.root] if kind in (Kind.BROADCAST, Kind.SCATTER) else range(ranks):
            data = _sample(self.peers, self.signature, self.matrix, sender)
            if self.matrix is not None:
                data = data.split_with_sizes(self.matrix[sender].tolist())[rank]
            elif kind in (Kind.REDUCESCATTER, Kind.ALLTOALL, Kind.SCATTER):
                data = data.chunk(ranks)[rank]
            if kind.reduces:
                self.expected.add_(data)
            elif len(self.expected):
                self.expected[filled : filled + len(data)] = data
                filled += len(data)

    def _stock(self, output: Tensor, input: Tensor, reduction: Reduction | None) -> None:
        splits: Splits = [], []
        if self.matrix is not None:
            splits = self.matrix[:, self.peers.rank].tolist(), self.matrix[self.peers.rank].tolist()
        call_stock(self.peers, self.signature, output, input, reduction, splits=splits)

    def _reduction(self) -> Reduction | None:
        if not self.signature.kind.reduces:
            return None
        return Reduction.of(dist.ReduceOp.SUM, self.signature.dtype, self.peers.ranks)

    def _worst(self, values: Sequence[float], patience_s: float) -> list[float]:
        """Each value's largest over all ranks."""
        conference = self.peers.conference
        largest: list[float] = conference.ask(
            lambda: values,
            lambda rows: [max(column) for column in zip(*rows, strict=True)],
            min(patience_s, conference.timeout_s),
        )
        return largest

    def _now(self) -> float:
        """Waits for this stream alone: another may hold a receive that only a later send can end."""
        if self.peers.device.type == "cuda":
            torch.cuda.current_stream(self.peers.device).synchronize()
        return time.perf_counter()


def require_memory(device: torch.device, needed_bytes: int) -> None:
    """Leaves half of what is free to the job, which may not have reached its peak."""
    free_bytes = None
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    else:
        with suppress(OSError, TypeError, ValueError):
            free_kib = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]  # type: ignore[index]
            free_bytes = int(free_kib) * 1024 // max(1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if free_bytes is not None and 2 * needed_bytes > free_bytes:
        raise SynthError(
            f"Memory is short: it needs {format_size(needed_bytes)}, and {format_size(free_bytes)} "
            "is free. Measure beforehand with `synth bench`."
        )


def _buffer_bytes(rank: int, ranks: int, signature: Signature, matrix: Ints | None) -> tuple[int, int]:
    if matrix is not None:
        return int(matrix[rank].sum()), int(matrix[:, rank].sum())
    if is_in_place(signature.kind):
        return signature.size_bytes, signature.size_bytes
    return signature.buffer_bytes(rank, ranks)


def _sample(peers: Peers, signature: Signature, matrix: Ints | None, rank: int) -> Tensor:
    """A rank's input, from a generator of its own so that the job's random numbers stay as they were."""
    length = _buffer_bytes(rank, peers.ranks, signature, matrix)[0] // signature.dtype.itemsize
    generator = torch.Generator(peers.device).manual_seed(rank)
    if not signature.kind.reduces:
        return torch.empty(length, dtype=torch.uint8, device=peers.device).random_(generator=generator)
    data = torch.empty(length, dtype=torch.int16, device=peers.device)
    zeros = min(7 * max(0, peers.ranks - _TERMS) // _TERMS, 1 << 15)
    return data.random_(1 - zeros, 8, generator=generator).clamp_(min=0).to(signature.dtype)
