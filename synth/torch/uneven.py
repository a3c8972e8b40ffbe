"""The uneven all-to-all. At each call, every rank plans for itself from one gathered matrix."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from synth.arrays import Ints
from synth.errors import InputError
from synth.kinds import Kind
from synth.solve.uneven import Exchange, plan_exchange, prepare
from synth.solve.uneven.lanes import MAX_RANKS
from synth.targets.torch.pricing import packing_pays
from synth.targets.torch.program import Pace
from synth.torch.agreement import Peers, digest
from synth.torch.choice import Choice, without_cluster
from synth.torch.collectives import require_alike
from synth.torch.session import announce, cluster_for, session_of
from synth.torch.settings import current, resolve

Rows = Sequence[int] | Tensor | None

_MOST_UNIT_BYTES = 256  # pieces are cut at multiples of this, or of what divides every count

_lanes = lru_cache(maxsize=16)(prepare)


@dataclass(frozen=True, eq=False)
class Traffic:
    """The bytes from each rank to each, which all ranks know."""

    peers: Peers
    matrix: Ints
    forward: Traffic | None = None  # if this is the way back

    def reversed(self) -> Traffic:
        return Traffic(self.peers, self.matrix.T, self)

    def new_output(self, input: Tensor) -> Tensor:
        rows = int(self.matrix[:, self.peers.rank].sum()) // max(1, _row_bytes(input))
        return input.new_empty((rows, *input.shape[1:]))

    @cached_property
    def plan(self) -> tuple[Exchange, Pace] | None:
        """None: torch's own collective."""
        if self.forward is not None:
            return self.forward.plan and (self.forward.plan[0].reversed(), self.forward.plan[1])
        settings = resolve(*current())
        if self.peers.ranks == 1 or (self.peers.ranks > MAX_RANKS and not settings.force):
            return None
        if (cluster := cluster_for(settings, self.peers)) is None:
            without_cluster(settings)
            return None
        unit_bytes = math.gcd(int(np.bitwise_or.reduce(self.matrix, axis=None)), _MOST_UNIT_BYTES)
        lanes = _lanes(cluster)
        torch_may_serve = not settings.force and len(lanes.direct_us_per_byte) == 1  # it cannot relay
        setup_us = cluster.constant("torch.setup_us") * cluster.ranks if torch_may_serve else 0
        counts = self.matrix // unit_bytes
        exchange = plan_exchange(lanes, counts, unit_bytes, force=settings.force, setup_us=setup_us)
        if exchange.stages is None and torch_may_serve:
            return None
        mean_bytes = int(self.matrix.sum()) / max(1, int(np.count_nonzero(self.matrix)))
        return exchange, Pace(packed=packing_pays(cluster, mean_bytes))


def gather_traffic(peers: Peers, input: Tensor, rows: Rows, differentiable: bool) -> tuple[Traffic, bool]:
    """Also tells whether any rank wants gradients: then all must send theirs."""

    def agree() -> None:
        with peers.agreeing() as claim:
            claim.text = f"{Kind.ALLTOALLV} ({resolve(*current()).summary})"

    session_of(peers.group).once((Kind.ALLTOALLV, current()), agree)
    row = torch.full((peers.ranks + 1,), -1, device="cpu")
    with suppress(Exception):
        row = torch.tensor([*_split_bytes("input", input, rows, peers.ranks), differentiable], device="cpu")
    gathered = peers.gather(row).numpy()
    if gathered.min() < 0:
        with peers.agreeing():  # the rank that failed does so again, and now the others hear why
            _split_bytes("input", input, rows, peers.ranks)
    return Traffic(peers, gathered[:, :-1]), torch.is_grad_enabled() and bool(gathered[:, -1].any())


def start_uneven(
    traffic: Traffic, output: Tensor, input: Tensor, output_rows: Rows, async_op: bool
) -> dist.Work | None:
    peers, session = traffic.peers, session_of(traffic.peers.group)
    splits = traffic.matrix[:, peers.rank].tolist(), traffic.matrix[peers.rank].tolist()
    with peers.agreeing() as claim:
        require_alike(output, input)
        _require_arrivals(output, output_rows, splits[0])
        choice, claim.text = Choice(), f"{Kind.ALLTOALLV} of {input.dtype}"
        if traffic.plan is not None:
            exchange, pace = traffic.plan
            choice = Choice(exchange.schedule(peers.rank), pace)
            claim.text += f" with plan {digest(exchange.fingerprint())}, {pace}"
        prepared = session.prepare(peers, Kind.ALLTOALLV, input.nbytes, choice, splits)
    session.once((Kind.ALLTOALLV, prepared.run.algorithm), lambda: announce(prepared.run, peers))
    return session.start(peers, prepared, output, input, None, async_op)


def _row_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.element_size()


def _split_bytes(name: str, tensor: Tensor, rows: Rows, ranks: int) -> list[int]:
    length = len(tensor) if tensor.dim() else 0
    listed = rows.tolist() if isinstance(rows, Tensor) else () if rows is None else rows
    counts = [operator.index(count) for count in listed] or [length // ranks] * ranks
    if len(counts) != ranks or min(counts) < 0 or sum(counts) != length or not tensor.dim():
        raise InputError(
            f"The split sizes {reprlib.repr(counts)} do not fit an {name} of shape {list(tensor.shape)}. "
            f"Give {ranks} counts of rows that add up to its length."
        )
    return [count * _row_bytes(tensor) for count in counts]


def _require_arrivals(output: Tensor, rows: Rows, arriving_bytes: list[int]) -> None:
    if rows is not None and len(rows):
        expected_bytes = _split_bytes("output", output, rows, len(arriving_bytes))
        for rank, (expected, arriving) in enumerate(zip(expected_bytes, arriving_bytes, strict=True)):
            if expected != arriving:
                raise InputError(
                    f"output_split_sizes expects {expected} bytes from rank {rank}, which sends {arriving}. "
                    "Correct them, or leave them out."
                )
    if output.nbytes != sum(arriving_bytes):
        raise InputError(
            f"The output holds {output.nbytes} bytes, but {sum(arriving_bytes)} arrive. "
            "Correct its shape, or pass None to have it made."
        )
