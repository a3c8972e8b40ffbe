"""One collective over all sizes: search at a few of them, and price all that is found at all of them.

Lowering a schedule costs up to seconds, and pricing a size microseconds.

The planner searches at every second power of two (every fourth at low effort, each at high, and half as many
above 128 GPUs), and at 8 GiB. It skips a size where the bound, or the time of the smallest message, leaves no
room. The other placement lowers the winners again, and gets crossovers of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import msgspec
import numpy as np

from synth.arrays import Bools, Floats, Ints
from synth.budget import Budget
from synth.costmodel.curve import launch_us
from synth.errors import InfeasibleError, LimitError
from synth.planner.search import Search
from synth.schedule import Schedule
from synth.schedule.stored import from_document, to_document
from synth.solve.solver import Solver
from synth.table import MIN_BYTES, Request, Row, Table, digest, usual_placement
from synth.targets.call import Call
from synth.targets.registry import runtime_for, target_for
from synth.targets.runtime import Runtime
from synth.targets.target import Compiled
from synth.topology.model import Cluster
from synth.tuning.crossovers import MARGIN, STOCK_RUNS, Candidate, choose, rows_of, size_grid, stretches
from synth.tuning.measured import Correction, factors
from synth.tuning.stock import best_queue_pairs, stock_rows, stock_us
from synth.units import ELEMENT_BYTES

MAX_SCRATCH_BYTES = 4 << 30
"""Per rank. A plan that would need more gives way to the stock library, where that can run."""

_ROW_GAIN = 0.04
_FEW_PLANS, _FEW_PLANS_ROW_GAIN = 8, 0.4  # where a runtime loads so few, each must cover many sizes
_WORTH_FINDING = 0.97  # of the best time so far
_FLAT = 1.03  # sizes whose time is this near to the smallest size's want the same plan
_OCTAVES_APART = {"low": 4, "normal": 2, "high": 1}  # the sizes searched at; twice that on a large cluster
_LARGE_RANKS = 128
_BORROWED_TRIES = 3


@dataclass(frozen=True, eq=False)
class _Find:
    candidate: Candidate
    schedule: Schedule
    call: Call
    latency_us: float  # its time at the smallest size, whether or not it may run there
    alike_bytes: range


@dataclass(frozen=True, eq=False)
class _Sweep:
    """One request, with the times that it has to beat."""

    cluster: Cluster
    request: Request
    queue_pairs: int
    correction: Correction

    @cached_property
    def sizes(self) -> Ints:
        return size_grid(self.request)

    @cached_property
    def baseline_us(self) -> Floats:
        if self.request.forced:
            return np.full(self.sizes.shape, np.inf)
        predicted_us = stock_us(
            self.cluster, self.request.collective, self.sizes, self.queue_pairs, self.request.launch
        )
        return predicted_us * factors(self.correction.stock, self.sizes)

    @cached_property
    def round_sizes(self) -> Ints:
        """For each span, a size not far below it that stands for the calls that people make there."""
        return np.array(
            [_round_size(self.request, self.cluster.ranks, int(size)) for size in self.sizes[:, 0]]
        )

    @cached_property
    def runtime(self) -> Runtime:
        return runtime_for(self.request.target)

    @cached_property
    def max_scratch_bytes(self) -> int | None:
        return self.runtime.max_scratch_bytes or (
            MAX_SCRATCH_BYTES if np.isfinite(self.baseline_us).all() else None
        )

    def call(self, size_bytes: int) -> Call:
        """The two largest round sizes stand for those above them, so their plans have scratch to spare."""
        request, limit_bytes = self.request, self.max_scratch_bytes
        above = np.unique(self.round_sizes[self.round_sizes > size_bytes]).tolist()
        last_bytes = size_bytes if len(above) > 1 else min([*above, request.max_bytes])
        sizes = size_bytes, size_bytes, last_bytes
        return Call(
            request.target,
            *sizes,
            request.dtype,
            request.in_place,
            max_scratch_bytes=limit_bytes,
            launch=request.launch,
        )

    def find(self, compiled: Compiled, call: Call) -> _Find:
        """Drops the program, which can be large."""
        curve, schedule = compiled.curve, compiled.schedule
        if self.queue_pairs > 1 and self.runtime.in_nccl:
            curve = compiled.target.price(self.cluster, compiled.program, call.launch, self.queue_pairs)
        time_us = curve.time_us(self.sizes) * factors(self.correction.tuned, self.sizes)
        row = Row(
            algorithm=schedule.algorithm,
            protocol=compiled.protocol and compiled.protocol.value,
            channels=compiled.channels or None,
            multiple_of_elements=compiled.multiple_of_elements,
            scratch_bytes=compiled.scratch_fixed_bytes,
            lowering=dict(compiled.lowering),
        )
        time_us[self._is_barred(compiled)] = np.inf
        latency_us = float(curve.time_us(MIN_BYTES))
        return _Find(
            Candidate(row, time_us, compiled.scratch_share), schedule, call, latency_us, compiled.alike_bytes
        )

    def chosen(self, finds: Sequence[_Find]) -> Ints:
        row_gain = _FEW_PLANS_ROW_GAIN if 0 < (self.runtime.max_plans or 0) <= _FEW_PLANS else _ROW_GAIN
        return choose([find.candidate for find in finds], self.baseline_us, row_gain)

    def table(self, finds: Sequence[_Find], refusal: str | None, stopped: bool) -> Table:
        chosen, candidates, documents = self.chosen(finds), [find.candidate for find in finds], {}
        for index in np.unique(chosen[chosen != STOCK_RUNS]):
            document = to_document(finds[index].schedule)
            documents[name := digest(document)] = document
            row = msgspec.structs.replace(candidates[index].row, schedule=name)
            candidates[index] = replace(candidates[index], row=row)
        rows = rows_of(self.request, candidates, chosen, self.baseline_us)
        schedules = {row.schedule: documents[row.schedule] for row in rows if row.schedule}
        scale = self.cluster.ranks, self.cluster.nodes
        return Table(self.request, *scale, self.queue_pairs, rows, schedules, refusal, stopped)

    def _is_barred(self, compiled: Compiled) -> Bools:
        """The spans in which the runtime would not select the plan, or could not finish it."""
        multiple, last_bytes = compiled.multiple_of_elements, self.sizes[:, 1]
        shares = self.cluster.ranks if self.request.collective.shared_out else 1
        reliable_bytes = shares * np.gcd(self.round_sizes // shares, 1 << 40)  # without a share's odd factors
        barred: Bools = reliable_bytes % (multiple * ELEMENT_BYTES[self.request.dtype]) != 0
        barred |= self.sizes[:, 0] < compiled.min_bytes
        barred |= last_bytes > min(self.runtime.max_plan_bytes, compiled.max_bytes)
        barred |= compiled.scratch_share * last_bytes > (self.max_scratch_bytes or np.inf)
        return barred


def sweep(
    cluster: Cluster,
    requests: Mapping[Request, Correction],
    time_limit_s: float | None = None,
    known: Sequence[Table] | None = None,
) -> list[Table]:
    """A table for each of these requests, which differ only in their placement.

    The search is always made for the usual placement, and the other lowers its winners again. So a table
    is the same whether or not it is asked for alone. With `known` tables, of any cluster of this shape,
    their plans take the place of the search.
    """
    queue_pairs, first = best_queue_pairs(cluster), next(iter(requests))
    if runtime_for(first.target).plan_file is None:
        rows = {request: stock_rows(cluster, request, queue_pairs, c) for request, c in requests.items()}
        return [Table(request, cluster.ranks, cluster.nodes, queue_pairs, rows[request]) for request in rows]
    usual = msgspec.structs.replace(first, in_place=usual_placement(first.collective))
    scout = _Sweep(cluster, usual, queue_pairs, requests.get(usual, requests[first]))
    solver = Solver(cluster, first.collective, budget=Budget(time_limit_s))
    try:
        found = _explore(scout, solver) if known is None else list(_borrowed(scout, known))
        finds, refusal = _settled(scout, found), None
    except InfeasibleError as error:
        if not np.isfinite(scout.baseline_us).all():
            raise
        finds, refusal = [], str(error)
    tables = []
    for request, correction in requests.items():
        own = scout if request == usual else _Sweep(cluster, request, queue_pairs, correction)
        placed = finds if request == usual else _settled(own, list(_placed_anew(own, finds)))
        tables.append(own.table(placed, refusal, solver.budget.stopped))
    return tables


def _explore(sweep: _Sweep, solver: Solver) -> list[_Find]:
    """Search only where there is room to beat both the stock library and what has been found.

    Nothing beats the bound, nor the quickest time that any plan has for the smallest message.
    """
    anchors = _anchors(sweep)
    target_for(sweep.request.target).max_peers(sweep.cluster, sweep.call(anchors[0]))
    finds: list[_Find] = []
    call = None
    to_beat_us = MARGIN * sweep.baseline_us
    for size_bytes in anchors:
        if finds and not solver.budget.lasts():
            break
        span = np.flatnonzero(sweep.round_sizes == size_bytes)[0]
        under_us = to_beat_us[span, 0] / factors(sweep.correction.tuned, sweep.sizes[span, 0])
        switches = target_for(sweep.request.target).switches
        us_per_byte = solver.bound_us_per_byte if switches else solver.point_to_point_us_per_byte
        bound_us = launch_us(sweep.cluster, sweep.request.launch) + us_per_byte * size_bytes
        if under_us <= max(bound_us, _FLAT * min((find.latency_us for find in finds), default=0)):
            continue
        call = sweep.call(size_bytes)
        search = Search(solver, call, sweep.request.effort, under_us=float(under_us))
        known = len(finds)
        for compiled in search.run():
            finds.append(sweep.find(compiled, call))
            to_beat_us = np.minimum(to_beat_us, _WORTH_FINDING * finds[-1].candidate.time_us)
        if len(finds) == known and size_bytes == sweep.round_sizes[-1]:  # its neighbour needs less scratch
            anchors += [size for size in _searchable(sweep)[-2:-1] if size not in anchors]
    if call and not finds:
        search = Search(solver, call, "low")
        if not next(search.run(), None):
            search.winner()  # the target can lower nothing at all, and this says why
    return finds


def _borrowed(sweep: _Sweep, known: Sequence[Table]) -> Iterator[_Find]:
    """Each plan of these tables as it stands, if this cluster can run it, and lowered anew from there."""
    cluster, target = sweep.cluster, target_for(sweep.request.target)
    for table in (table for table in known if table.request == sweep.request):
        for row in (row for row in table.rows if row.schedule):
            spans = np.flatnonzero(
                (row.min_bytes <= sweep.sizes[:, 0]) & (sweep.sizes[:, 1] <= row.max_bytes)
            )
            call = sweep.call(int(sweep.round_sizes[spans[len(spans) * 3 // 4]]))
            schedule, same = from_document(table.schedules[str(row.schedule)]), None
            with suppress(LimitError):
                same = target.compile(cluster, schedule, call, row.lowering)
                yield sweep.find(same, call)
            with suppress(LimitError):
                for compiled in islice(
                    target.candidates(cluster, schedule, call, Budget(), same), _BORROWED_TRIES
                ):
                    yield sweep.find(compiled, call)


def _searchable(sweep: _Sweep) -> list[int]:
    sizes = sorted(set(sweep.round_sizes.tolist()))
    return [
        size for size in sizes if sweep.request.min_bytes <= size <= sweep.runtime.max_plan_bytes
    ] or sizes[-1:]


def _anchors(sweep: _Sweep) -> list[int]:
    """Far apart first: those then rule out much at the sizes between, and matter most if time runs out."""
    sizes = _searchable(sweep)
    apart = _OCTAVES_APART[sweep.request.effort] * (2 if sweep.cluster.ranks > _LARGE_RANKS else 1)
    below = sizes[:-2] or sizes  # the largest size stands in for its neighbour
    return list(dict.fromkeys(below[:: 4 * apart] + sizes[-1:] + below[:: 2 * apart] + below[::apart]))


def _settled(sweep: _Sweep, finds: list[_Find]) -> list[_Find]:
    """The finds, of which each winner has been priced as the very program that its row expands to."""
    chosen, last_bytes = sweep.chosen(finds), sweep.sizes[:, 1]
    for spans, _, max_bytes in stretches(sweep.sizes, chosen):
        if chosen[spans.start] == STOCK_RUNS or max_bytes in (find := finds[chosen[spans.start]]).alike_bytes:
            continue
        call, target = replace(find.call, max_bytes=max_bytes), target_for(find.call.target)
        with suppress(LimitError):
            lowered = target.compile(sweep.cluster, find.schedule, call, find.candidate.row.lowering)
            finds.append(sweep.find(lowered, call))
            finds[-1].candidate.time_us[last_bytes > max_bytes] = np.inf
        unlike = [int(end) not in find.alike_bytes for end in last_bytes[spans]]
        find.candidate.time_us[spans][unlike] = np.inf
        return _settled(sweep, finds)
    return finds


def _placed_anew(sweep: _Sweep, finds: Sequence[_Find]) -> Iterator[_Find]:
    """The winners in another placement: lowered as before if that fits, or else in the best way that does."""
    request, cluster, chosen = sweep.request, sweep.cluster, sweep.chosen(finds)
    target = target_for(request.target)
    for index in np.unique(chosen[chosen != STOCK_RUNS]):
        find, call = finds[index], sweep.call(finds[index].call.size_bytes)
        try:
            yield sweep.find(target.compile(cluster, find.schedule, call, find.candidate.row.lowering), call)
        except LimitError:
            with suppress(LimitError):
                yield sweep.find(next(target.candidates(cluster, find.schedule, call, Budget())), call)


def _round_size(request: Request, ranks: int, size_bytes: int) -> int:
    """People run powers of two. Where the ranks do not divide those, a share is some multiple of 16 bytes.

    Then a multiple without small factors stands for them all: a plan made for it divides the others too.
    """
    shares = ranks if request.collective.shared_out else 1
    share_bytes = 1 << max(size_bytes // shares, ELEMENT_BYTES[request.dtype]).bit_length() - 1
    if shares.bit_count() == 1 or share_bytes <= 16:
        return shares * share_bytes
    odd = range(share_bytes // 16 - 1, 0, -2)
    return shares * 16 * next(n for n in odd if all(n % factor for factor in range(3, min(n, 257), 2)))
