"""Where a table comes from: the shipped ones, then the cache, then the solver."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from synth.errors import InputError
from synth.kinds import Kind
from synth.planner import shipped
from synth.schedule import Schedule
from synth.schedule.stored import from_document, to_document
from synth.table import ANY_DTYPE, MAX_BYTES, MIN_BYTES, Request, Table, parse_effort, usual_placement
from synth.topology.model import Cluster
from synth.tuning.cache import Cache, key_for, users_cache
from synth.tuning.choices import StoredPlan, size_class
from synth.tuning.measured import Correction
from synth.tuning.workers import Workers


@dataclass(frozen=True)
class Supply:
    """The tables of one cluster."""

    cluster: Cluster
    cache: Cache = field(default_factory=users_cache)
    workers: Workers = field(default_factory=Workers)
    time_limit_s: float | None = None  # for each collective

    def __post_init__(self) -> None:
        if self.time_limit_s is not None and not 0 < self.time_limit_s < math.inf:
            raise InputError(f"The time limit {self.time_limit_s} is not positive. Give seconds, such as 10.")

    def tables(self, requests: Sequence[Request]) -> tuple[list[Table], str]:
        """A table for each request, and the furthest source that any needed: table, cache or solved."""
        if known := self.known(requests):
            return known
        with self.cache.turn(key_for(self.cluster.digest(), requests[0].target)):
            found = {
                request: shipped.table_for(self.cluster, request) or self.cached(request)
                for request in requests
            }
            solved = self.solve([request for request, table in found.items() if table is None])
            for table in solved:
                found[table.request] = table
                if not table.stopped:
                    self.cache.put(self._key(table.request), table)
        return [table for table in found.values() if table], "solved" if solved else "cache"

    def known(self, requests: Sequence[Request]) -> tuple[list[Table], str] | None:
        """The same, if nothing has to be solved."""
        from_shelf = {request: shipped.table_for(self.cluster, request) for request in requests}
        tables = [found for request, table in from_shelf.items() if (found := table or self.cached(request))]
        source = "table" if all(from_shelf.values()) else "cache"
        return (tables, source) if len(tables) == len(requests) else None

    def cached(self, request: Request) -> Table | None:
        return self.cache.get(self._key(request), Table)

    def solve(
        self, requests: Sequence[Request], corrections: Mapping[Request, Correction] | None = None
    ) -> list[Table]:
        """Sweep each collective, in all of its placements at once."""
        if not requests:
            return []
        from synth.tuning.sweep import sweep  # imports OR-Tools

        tasks: dict[Kind, dict[Request, Correction]] = {}
        for request in requests:
            tasks.setdefault(request.collective, {})[request] = (corrections or {}).get(request, Correction())
        work = partial(sweep, self.cluster, time_limit_s=self.time_limit_s)
        return [
            table for some in self.workers.map("Sweeping sizes", work, [*tasks.values()]) for table in some
        ]

    def _key(self, request: Request) -> str:
        return key_for(self.cluster.digest(), request)


def tuned_schedule(
    cluster: Cluster,
    kind: Kind,
    size_bytes: int,
    *,
    root: int = 0,
    effort: str = "normal",
    force: bool = False,
) -> Schedule | None:
    """What `synth.torch` should run; None where torch's own collective is faster, unless forced.

    A job waits for the answer, so without a whole table in the cache only this size's octave is solved.
    """
    supply, size_bytes = Supply(cluster), min(max(size_bytes, MIN_BYTES, 16 * cluster.ranks), MAX_BYTES - 1)
    if kind.rooted:  # no table has these, as each root needs its own
        return from_document(planned(cluster, "torch", kind, size_bytes, root, effort).schedule)
    request = partial(Request, kind, usual_placement(kind), "torch", ANY_DTYPE, parse_effort(effort))
    table = None if force else supply.cached(request())
    if table is None:
        low = 1 << size_bytes.bit_length() - 1
        (table,), _ = supply.tables([request(low, 2 * low - 1, force)])
    name = table.row_at(size_bytes).schedule
    return from_document(table.schedules[name]) if name else None


def planned(
    cluster: Cluster, target: str, kind: Kind, size_bytes: int, root: int, effort: str, **options: Any
) -> StoredPlan:
    """One plan for a whole class of sizes, by way of the cache. The options are those of `plan`."""
    from synth.planner.planning import plan

    cache, size_bytes = users_cache(), max(1 << size_class(size_bytes), 16 * cluster.ranks)
    key = key_for(cluster.digest(), target, kind, size_bytes, root, parse_effort(effort), options)
    if known := cache.get(key, StoredPlan):
        return known
    made = plan(
        cluster, kind, size_bytes, root=root if kind.rooted else None, target=target, effort=effort, **options
    )
    if made.stopped:
        raise KeyboardInterrupt
    compiled = made._compiled
    found = StoredPlan(
        target, made.algorithm, to_document(compiled.schedule), {**compiled.lowering}, made.time_us
    )
    cache.put(key, found)
    return found
