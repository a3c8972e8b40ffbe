"""The tuned configuration for one call. An answer from a shipped table imports no numpy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from synth.errors import InfeasibleError
from synth.files import StrPath, replacing
from synth.intervals import TOO_CLOSE, Spread, is_too_close
from synth.planner import shipped
from synth.protocols import stock_library
from synth.table import STOCK, Request, Row, Table, parse_effort, parse_launch, tuned_kind, usual_placement
from synth.targets.registry import LINKS_ONLY, parse_target, runtime_for
from synth.topology import catalogue
from synth.units import ELEMENT_BYTES, format_size, parse_dtype, parse_size

if TYPE_CHECKING:
    from synth.topology.model import Cluster, Constant


@dataclass(slots=True)
class Config:
    """What runs for one call: a plan, or the stock library if `algorithm` is "nccl". Times are predicted."""

    algorithm: str
    reason: str
    protocol: str | None
    channels: int | None
    env: dict[str, str]
    time_us: float | None  # None where nothing can run
    baseline_us: float | None  # None where the stock library cannot run
    source: str  # "table", "cache" or "solved"
    target: str
    size_bytes: int
    min_bytes: int  # the row that decided
    max_bytes: int
    multiple_of_elements: int
    warnings: tuple[str, ...]
    _plan_file: Callable[[], bytes] | None = field(repr=False, compare=False)
    time_low_us: float | None = None  # with the next: what holds 80% of measurements at an unseen site
    time_high_us: float | None = None
    bound_us: float | None = None  # if it was asked for
    library: str = "NCCL"  # the stock one, which is RCCL on AMD GPUs

    def write(self, path: StrPath) -> None:
        """Write the plan, verified over its whole range of sizes."""
        if self._plan_file is None:
            raise InfeasibleError(f"There is no plan to write: {self.reason}. `synth plan` always makes one.")
        content = self._plan_file()
        with replacing(path) as stream:
            stream.write(content)


@dataclass(frozen=True)
class _Found:
    table: Table
    source: str
    plan_file: Callable[[Row], bytes]
    spreads: tuple[Spread, Spread]  # of the stock library, and of a plan
    vendor: str
    warnings: tuple[str, ...] = ()

    @property
    def library(self) -> str:
        return stock_library(self.vendor)


def lookup(
    cluster: Cluster | StrPath,
    collective: str,
    *,
    size: int | str,
    nodes: int | None = None,
    fabric: str | None = None,
    ranks: str | None = None,
    hosts: str | Iterable[str] | None = None,
    target: str | None = None,
    dtype: object = "float16",
    in_place: bool | None = None,
    effort: str = "normal",
    launch: str = "stream",
    time_limit: float | None = None,
    bound: bool = False,
) -> Config:
    """The configuration that `tune` and `init` put in effect for this call.

    It comes from a shipped table, else from the cache, else from a sweep of all sizes, which is then
    cached unless `time_limit` (in seconds) cut it short. `bound` adds the lower bound of what runs.
    """
    size_bytes, dtype = _parse_size(size) if isinstance(size, str) else parse_size(size), parse_dtype(dtype)
    is_plain = ranks is None and hosts is None and fabric in (None, shipped.FABRIC)
    if isinstance(cluster, str) and is_plain and parse_launch(launch) == "stream":
        found = _from_table(cluster, collective, nodes, target, dtype, in_place, effort)
        if found:
            config = _config(found, size_bytes)
            return _with_bound(config, collective, launch, cluster, nodes) if bound else config

    from synth.importers import loading
    from synth.tuning.tables import Supply

    model = loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks, hosts=hosts)
    request = _request(collective, in_place, runtime_for(target, model.gpu.vendor).name, dtype, effort)
    request = replace(request, launch=parse_launch(launch))
    (table,), source = Supply(model, time_limit_s=time_limit).tables([request])
    spreads = _spreads(model.constants, table)
    found = _Found(
        table, source, partial(_plan_file, model, table), spreads, model.gpu.vendor, model.warnings
    )
    config = _config(found, size_bytes)
    return _with_bound(config, collective, launch, model) if bound else config


def _with_bound(
    config: Config, collective: str, launch: str, cluster: Cluster | str, nodes: int | None = None
) -> Config:
    from synth.importers import loading
    from synth.planner.bounds import lower_bound

    runtime = STOCK if config.algorithm == STOCK else config.target
    bound = lower_bound(loading.cluster(cluster, nodes=nodes), tuned_kind(collective), runtime, launch)
    config.bound_us = float(bound.time_us(config.size_bytes))
    return config


_parse_size = lru_cache(maxsize=1024)(parse_size)


@lru_cache(maxsize=1024, typed=True)
def _from_table(
    name: str,
    collective: str,
    nodes: int | None,
    target: str | None,
    dtype: str,
    in_place: bool | None,
    effort: str,
) -> _Found | None:
    node = catalogue.resolve(name)
    if node is None or not (nodes is None or type(nodes) is int):
        return None
    vendor = catalogue.gpu(catalogue.node(node).gpu).vendor
    target = parse_target(target, vendor)
    shelf = shipped.shelf_for(node, 1 if nodes is None else nodes, target)
    table = shelf.find(_request(collective, in_place, target, dtype, effort)) if shelf else None
    if shelf is None or table is None:
        return None
    spreads = _spreads(catalogue.constants(catalogue.node(node), {}), table)
    return _Found(table, "table", partial(_shipped_plan_file, shelf, table), spreads, vendor)


def _spreads(constants: Mapping[str, Constant], table: Table) -> tuple[Spread, Spread]:
    stock, own = (
        Spread.of(constants, name, table.ranks, table.nodes) for name in (STOCK, table.request.target)
    )
    return stock, own


def _request(collective: str, in_place: bool | None, target: str, dtype: str, effort: str) -> Request:
    kind = tuned_kind(collective)
    in_place = usual_placement(kind) if in_place is None else bool(in_place)
    return Request(kind, in_place, target, dtype, parse_effort(effort))


def _config(found: _Found, size_bytes: int) -> Config:
    table, request, runtime = found.table, found.table.request, runtime_for(found.table.request.target)
    if request.collective.shared_out and size_bytes >= 16 * table.ranks:
        size_bytes = request.collective.call_size(size_bytes, table.ranks, ELEMENT_BYTES[request.dtype])
    row = table.row_at(size_bytes)
    time_us, baseline_us = row.times_us(size_bytes)
    is_outside = not row.min_bytes <= size_bytes <= row.max_bytes
    refusal = _why_not(table, row, size_bytes) if row.schedule or is_outside else None
    if refusal:
        row, time_us = Row(min_bytes=row.min_bytes, max_bytes=row.max_bytes), baseline_us
    reason = refusal or _why(found, row, time_us, baseline_us)
    low_us = high_us = None
    if time_us:
        low_us, high_us = found.spreads[bool(row.schedule)].around(time_us, size_bytes)
        if is_too_close(time_us, high_us, baseline_us):
            reason = f"{reason}, which is {TOO_CLOSE}"
    return Config(
        row.algorithm,
        reason if time_us else f"{reason}, and {found.library} cannot run on this cluster",
        row.protocol,
        row.channels,
        runtime.settings(table),
        time_us,
        baseline_us,
        found.source,
        request.target,
        size_bytes,
        row.min_bytes,
        row.max_bytes,
        row.multiple_of_elements,
        (*found.warnings, *filter(None, [runtime.unsupported(found.vendor)])),
        partial(found.plan_file, row) if row.schedule else None,
        low_us,
        high_us,
        library=found.library,
    )


def _why_not(table: Table, row: Row, size_bytes: int) -> str | None:
    if runtime_for(table.request.target).selects(table, size_bytes):
        return None
    if not row.min_bytes <= size_bytes <= row.max_bytes:
        low, high = format_size(table.request.min_bytes), format_size(table.request.max_bytes)
        return f"the size is outside the tuned range of {low} to {high}"
    return (
        f"the runtime would not select the plan, as {size_bytes} bytes is no multiple of "
        f"{row.multiple_of_elements} {table.request.dtype} elements"
    )


def _why(found: _Found, row: Row, time_us: float | None, baseline_us: float | None) -> str:
    table, library = found.table, found.library
    if time_us and baseline_us and time_us < baseline_us:
        winner = f"{row.stock_algorithm} with {row.protocol}" if row.algorithm == STOCK else "the plan"
        basis = ", on links alone" * (table.request.target == LINKS_ONLY)
        return f"{winner} is predicted {baseline_us / time_us:.2f}x as fast as {library}'s own choice{basis}"
    if row.schedule:
        return f"{library} cannot run on this cluster"
    if row.stock_algorithm:
        return f"nothing is predicted to beat {library}'s own {row.stock_algorithm} by more than 10%"
    if not runtime_for(table.request.target).takes(table.request.collective, table.request.in_place):
        return f"{table.request.target} runs no such plan in place"
    return table.refusal or (
        f"no plan is predicted to beat {library} by more than 10%" if time_us else "no plan fits"
    )


def _shipped_plan_file(shelf: shipped.Shelf, table: Table, row: Row) -> bytes:
    from synth.importers import loading

    return _plan_file(loading.cluster(shelf.node, nodes=shelf.nodes), shelf.with_schedules(table), row)


def _plan_file(cluster: Cluster, table: Table, row: Row) -> bytes:
    from synth.tuning.recipes import Recipe, expand

    return expand(cluster, Recipe.of(table, row))[0]
