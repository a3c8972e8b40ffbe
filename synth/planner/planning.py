"""`synth.plan`: check the request, search, and put the result beside its bound and its baseline."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from synth import dsl
from synth.budget import Budget
from synth.costmodel.stock import stock_curve
from synth.errors import InfeasibleError, InputError, LimitError, unknown_name
from synth.files import StrPath
from synth.importers import loading
from synth.importers.matrices import Table
from synth.kinds import Kind
from synth.planner import shipped
from synth.planner.advice import plan_advice
from synth.planner.result import Plan, plan_of
from synth.planner.search import OBJECTIVES, Progress, Search
from synth.planner.uneven import plan_uneven
from synth.protocols import Protocol
from synth.schedule import Schedule
from synth.schedule.checker import check_schedule
from synth.schedule.stored import from_document, read_schedule
from synth.solve.choice.pinning import pin
from synth.solve.sketch import Sketch, read_sketch
from synth.solve.solver import Solver, origin_of
from synth.solve.templates.baselines import BASELINES
from synth.table import Request, parse_effort, parse_launch
from synth.targets.call import Call
from synth.targets.registry import ON_STOCK_TORCH, target_for
from synth.targets.target import Compiled
from synth.topology.model import Cluster
from synth.units import ELEMENT_BYTES, counted, parse_dtype, parse_size

if TYPE_CHECKING:
    from synth.dsl.loading import Source


def plan(
    cluster: Cluster | StrPath,
    collective: str,
    size: int | str | None = None,
    *,
    nodes: int | None = None,
    fabric: str | None = None,
    ranks: str | Iterable[int] | None = None,
    hosts: str | Iterable[str] | None = None,
    target: str | None = None,
    dtype: object = "float16",
    in_place: bool | None = None,
    root: int | None = None,
    algorithm: Source | None = None,
    protocol: str | None = None,
    sketch: StrPath | None = None,
    previous: Plan | StrPath | None = None,
    min_size: int | str | None = None,
    max_size: int | str | None = None,
    max_scratch: int | str | None = None,
    launch: str = "stream",
    registered: bool = False,
    matrix: Table | None = None,
    token_bytes: int | str | None = None,
    expert_placement: Table | None = None,
    layer: int | None = None,
    combine: bool = False,
    ideal: bool = False,
    objective: str | None = None,
    templates: bool = True,
    effort: str = "normal",
    time_limit: float | None = None,
    progress: Progress = lambda _what, _share: None,
) -> Plan:
    """The best verified plan for one size, even where the stock library would win.

    The arguments are the options of `synth plan`; `time_limit` is in seconds. The same arguments always
    give the same plan, unless the time limit or Ctrl-C ends the search: then it is the best so far.
    """
    machine, kind = (
        loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks, hosts=hosts),
        Kind.parse(collective),
    )
    machine = machine.ideal() if ideal else machine
    max_scratch_bytes = None if max_scratch is None else parse_size(max_scratch, allow_zero=True)
    uneven: dict[str, Any] = {
        "matrix": matrix,
        "token_bytes": token_bytes,
        "expert_placement": expert_placement,
        "layer": layer,
    }
    if kind is Kind.ALLTOALLV:
        _refuse(kind, size=size, root=root, algorithm=algorithm, protocol=protocol, sketch=sketch)
        _refuse(kind, min_size=min_size, max_size=max_size, in_place=in_place or None)
        _refuse(kind, previous=previous, objective=objective, no_templates=not templates or None)
        _refuse(
            kind, launch=None if parse_launch(launch) == "stream" else launch, registered=registered or None
        )
        uneven |= {"target": target_for(target or ON_STOCK_TORCH).name, "effort": parse_effort(effort)}
        return plan_uneven(machine, combine=combine, max_scratch_bytes=max_scratch_bytes, **uneven)
    _refuse(kind, combine=combine or None, **uneven)
    objective = ("links" if ideal else "time") if objective is None else str(objective).lower()
    if objective not in OBJECTIVES:
        raise unknown_name("objective", objective, OBJECTIVES)
    call = Call(
        target_for(target, machine.gpu.vendor).name,
        *_sizes(machine, kind, parse_dtype(dtype), size, min_size, max_size),
        dtype=parse_dtype(dtype),
        in_place=kind is not Kind.ALLTOALL if in_place is None else in_place,
        protocol=None if protocol is None else Protocol.parse(protocol),
        max_scratch_bytes=max_scratch_bytes,
        launch=parse_launch(launch),
        registered=registered,
    )
    root, limits = _checked_root(machine, kind, root), None if sketch is None else read_sketch(sketch)
    if limits:
        limits.check(machine, kind, root)
        call = replace(call, max_blocks=limits.max_blocks, max_channels=limits.max_channels)
    if previous is not None and (limits or algorithm is not None):
        raise InputError("--previous repairs a plan by itself. Leave out --sketch and --algorithm.")
    solver = Solver(
        machine, kind, root, limits, Budget(time_limit), templates, previous=_earlier(previous, kind, root)
    )
    with solver.budget.on_interrupt():
        found = _searched(Search(solver, call, parse_effort(effort), objective, progress), algorithm)
    alike: dict[str, Any] = {"target": call.target, "dtype": dtype, "in_place": in_place}
    alike |= {"root": root if kind.rooted else None, "sketch": sketch, "max_scratch": max_scratch}
    alike |= {"protocol": protocol, "objective": objective, "templates": templates}
    alike |= {"launch": launch, "registered": registered}
    replan = partial(plan, machine, kind, effort="low", **alike)
    may_search = algorithm is None and time_limit is None and not found.stopped
    return replace(found, _advise=partial(plan_advice, machine, call, root, replan if may_search else None))


def _earlier(previous: Plan | StrPath | None, kind: Kind, root: int) -> Schedule | None:
    if previous is None:
        return None
    schedule = previous._compiled.schedule if isinstance(previous, Plan) else read_schedule(previous)
    if (schedule.collective.kind, schedule.collective.root) != (kind, root):
        raise InputError(
            f"The previous plan is for another collective or root than this {kind}. Give its own."
        )
    check_schedule(schedule)
    return schedule


def _searched(search: Search, algorithm: Source | None) -> Plan:
    solver, call, cluster = search.solver, search.call, search.solver.cluster
    given, origin = (None, None) if algorithm is None else _given(solver, call, algorithm)
    if given is None and solver.templates and solver.sketch is None:
        _add_shipped(search)
    try:
        for _ in search.run(None if given is None else [given]):
            pass
        winner, notes = search.winner()
    except LimitError as error:
        raise _blamed_on(solver.sketch, error) from None
    warnings = [*cluster.warnings, *(solver.sketch.warnings if solver.sketch else ()), *notes]
    if cluster.routing == "pinned":
        try:
            winner = _priced_as_pinned(cluster, call, winner)
        except LimitError as error:
            warnings.append(f"{error} The prediction assumes that they are spread evenly.")
    baseline = stock_curve(cluster, solver.kind, root=solver.root, launch=call.launch)
    return plan_of(
        cluster,
        call,
        winner,
        bound_us=solver.bound_us_per_byte * call.size_bytes,
        point_to_point_bound_us=solver.point_to_point_us_per_byte * call.size_bytes,
        baseline_us=None if baseline is None else float(baseline.time_us(call.size_bytes)),
        warnings=warnings,
        candidates=search.candidates(),
        stopped=solver.budget.stopped,
        origin=origin or origin_of(winner.schedule.algorithm),
    )


def _add_shipped(search: Search) -> None:
    """What a lookup would answer is a candidate too; but not from the cache, which some ranks may lack."""
    cluster, call = search.solver.cluster, search.call
    request = Request(search.solver.kind, call.in_place, call.target, call.dtype, shipped.EFFORT)
    table = shipped.table_for(cluster, request)
    if table and (row := table.row_at(call.size_bytes)).schedule and call.protocol in (None, row.protocol):
        schedule = from_document(table.schedules[row.schedule])
        with suppress(LimitError):
            search.add(target_for(call.target).compile(cluster, schedule, call, row.lowering))


def _blamed_on(sketch: Sketch | None, error: LimitError) -> LimitError:
    """The error, with the key named if the limit that it states is one of the sketch's budgets."""
    if sketch is not None:
        for key, limit in (
            ("max_blocks", f"thread blocks per GPU is {sketch.max_blocks} "),
            ("max_channels", f"channels is {sketch.max_channels} "),
        ):
            if limit in str(error):
                return LimitError(f"No plan was found that follows `{key}` in {sketch.source}. {error}")
    return error


def _priced_as_pinned(cluster: Cluster, call: Call, winner: Compiled) -> Compiled:
    """Whole connections on single routes spread less evenly than the search assumed."""
    pinned = pin(cluster, winner.schedule).cluster
    if (pinned.rates_gbs == cluster.rates_gbs).all():
        return winner
    again = target_for(call.target).compile(pinned, winner.schedule, call, winner.lowering)
    return replace(winner, curve=again.curve)


def _given(solver: Solver, call: Call, algorithm: Source) -> tuple[Schedule, str]:
    """A baseline by its name, or an algorithm in the DSL; and its origin."""
    cluster, target, origin = solver.cluster, target_for(call.target), "template"
    target.max_peers(cluster, call)
    if isinstance(algorithm, str) and not algorithm.endswith(".py"):
        name = algorithm.lower().replace("-", "").replace("_", "").removeprefix("recursive")
        if name not in BASELINES:
            raise unknown_name("algorithm", algorithm, [*BASELINES, "FILE.py"])
        schedule = BASELINES[name](cluster, solver.kind, solver.root, partial(target.fits, call=call))
    else:
        schedule, origin = dsl.load(algorithm, cluster, solver.kind, solver.root), "dsl"
    if not target.fits(chunks := schedule.collective.buffer_chunks, call):
        raise InfeasibleError(
            f"The algorithm's {chunks} chunks do not divide the message's "
            f"{counted(call.elements, 'element')}, so the runtime would not select it. Choose another size "
            "or chunk count."
        )
    if solver.sketch and (key := solver.sketch.key_broken_by(cluster, schedule)):
        raise InfeasibleError(
            f"The algorithm does not follow `{key}` in {solver.sketch.source}. Drop one of the two."
        )
    return schedule, origin


def _refuse(kind: Kind, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{kind} takes no --{name.replace('_', '-')}. Leave it out.")


def _checked_root(cluster: Cluster, kind: Kind, root: int | None) -> int:
    if not kind.rooted:
        _refuse(kind, root=root)
    if root is not None and root not in range(cluster.ranks):
        raise InputError(f"The root {root!r} is no rank. Choose one from 0 to {cluster.ranks - 1}.")
    return int(root or 0)


def _sizes(
    cluster: Cluster,
    kind: Kind,
    dtype: str,
    size: int | str | None,
    low: int | str | None,
    high: int | str | None,
) -> tuple[int, int, int]:
    """The call's size, and the ends of the range that the plan declares."""
    if size is None:
        raise InputError(f"A plan for {kind} needs a message size. Give one, such as --size 16MB.")
    asked_bytes = parse_size(size)
    size_bytes = kind.call_size(asked_bytes, cluster.ranks, ELEMENT_BYTES[dtype])
    min_bytes = size_bytes if low is None else parse_size(low, allow_zero=True)
    max_bytes = 2 * size_bytes - 1 if high is None else parse_size(high)
    if min_bytes > asked_bytes or max_bytes < size_bytes:
        raise InputError(
            f"The size of {size_bytes} bytes is outside the range from {min_bytes} to {max_bytes}, so the "
            "plan would not be selected at it. Widen the range."
        )
    return size_bytes, min(min_bytes, size_bytes), max_bytes
