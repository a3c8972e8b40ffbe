"""Predicts the time of a plan of any format, or of the stock library."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from synth.costmodel.curve import Curve, launch_us
from synth.costmodel.forwarding import FORWARDED, with_forwarding
from synth.costmodel.links import analyse_schedule
from synth.costmodel.protocols import unsafe_protocols
from synth.costmodel.stock import parse_algorithm, stock, stock_curve
from synth.costmodel.traffic import require_queue_pairs
from synth.errors import InfeasibleError, InputError, TopologyError
from synth.files import StrPath, require_writable
from synth.importers import loading
from synth.kinds import Kind
from synth.planner.plan_files import AnyPlan, read_plan
from synth.protocols import Protocol
from synth.schedule import Schedule
from synth.targets.msccl.pricing import simulator
from synth.targets.msccl.pricing.formula import analyse
from synth.targets.msccl.pricing.trace import write_trace
from synth.targets.msccl.program import Program
from synth.targets.mscclpp import pricing as mscclpp
from synth.targets.mscclpp.program import ExecutionPlan
from synth.targets.torch.pricing import analyse_stages
from synth.topology.model import Cluster
from synth.units import format_size, parse_size

if TYPE_CHECKING:
    from synth.planner.result import Plan

_STOCK = ("nccl:", "rccl:")


@dataclass(frozen=True)
class Prediction:
    """The model's time for one size. Nothing in it is measured."""

    size_bytes: int
    time_us: float
    bottleneck: str
    assumed: tuple[str, ...]  # the constants under it that neither a fit nor a data sheet stands behind
    warnings: tuple[str, ...]
    simulated_us: float | None = None


@dataclass(frozen=True, eq=False)
class _Priced:
    cluster: Cluster
    kind: Kind
    curve: Curve
    plan: AnyPlan | None = None  # None for the stock library
    warnings: tuple[str, ...] = ()


def cost(
    cluster: Cluster | StrPath,
    what: StrPath | Plan,
    size: int | str | Iterable[int | str],
    *,
    target: str | None = None,
    launch: str = "stream",
    queue_pairs: int = 1,
    simulate: bool = False,
    trace: StrPath | None = None,
) -> list[Prediction]:
    """Predict a plan file, a `Plan`, or the stock library, at one size or several.

    The stock library is named like `nccl:allreduce`, `nccl:allreduce:ring` or `nccl:allreduce:ring:simple`.
    `simulate` also runs an MSCCL plan in the simulator, and `trace` writes that run for Perfetto.
    """
    cluster = loading.cluster(cluster)
    several = size if isinstance(size, Iterable) and not isinstance(size, str) else [size]
    sizes = [parse_size(each) for each in several]
    launch_us(cluster, launch)
    require_queue_pairs(queue_pairs)
    if trace is not None:
        require_writable(trace)
        if len(sizes) != 1:
            raise InputError("A trace shows one run. Give exactly one size with --trace.")
    if isinstance(what, str) and what.lower().startswith(_STOCK):
        priced = _stock(cluster, what, launch, queue_pairs)
    else:
        priced = _planned(cluster, *_read(cluster, what, target), launch, queue_pairs)
    simulate, program, curve = simulate or trace is not None, priced.plan, priced.curve
    if simulate and not isinstance(program, Program):
        raise InputError("The simulator runs only MSCCL XML. Give such a plan, or leave out --simulate.")
    predictions = []
    for size_bytes in (_as_run(priced.kind, cluster.ranks, each) for each in sizes):
        simulated_us = None
        if simulate and isinstance(program, Program):
            run = simulator.simulate(
                priced.cluster, program, size_bytes, launch=launch, queue_pairs=queue_pairs
            )
            simulated_us = run.time_us
            if trace is not None:
                write_trace(run, trace)
        warnings = (*priced.warnings, *_warnings(cluster, program, size_bytes, queue_pairs))
        time_us, bottleneck = float(curve.time_us(size_bytes)), curve.bottleneck(size_bytes)
        predictions.append(Prediction(size_bytes, time_us, bottleneck, curve.assumed, warnings, simulated_us))
    return predictions


def _as_run(kind: Kind, ranks: int, size_bytes: int) -> int:
    """Rounded as nccl-tests does. Its older versions ran shares of under 16 bytes, so those stay."""
    return kind.call_size(size_bytes, ranks, 1) if size_bytes >= 16 * ranks else size_bytes


def _planned(cluster: Cluster, plan: AnyPlan, target: str | None, launch: str, queue_pairs: int) -> _Priced:
    kind = plan.collective.kind if isinstance(plan, Schedule) else plan.kind
    try:
        return _Priced(cluster, kind, curve_of(cluster, plan, target, launch, queue_pairs), plan)
    except TopologyError:
        cluster = with_forwarding(cluster)
    return _Priced(cluster, kind, curve_of(cluster, plan, target, launch, queue_pairs), plan, (FORWARDED,))


def _read(cluster: Cluster, what: StrPath | Plan, target: str | None) -> tuple[AnyPlan, str | None]:
    """The plan as its file holds it, and its target where that is known."""
    if isinstance(what, str | os.PathLike):
        return read_plan(what, target, vendor=cluster.gpu.vendor), target
    if not hasattr(what, "write"):
        raise InputError(f"Cannot price a {type(what).__name__}. Give a path, a plan, or 'nccl:allreduce'.")
    with tempfile.TemporaryDirectory() as folder:
        what.write(Path(folder, "plan"))
        return read_plan(Path(folder, "plan"), target or what.target), target or what.target


def curve_of(
    cluster: Cluster, plan: AnyPlan, target: str | None = None, launch: str = "stream", queue_pairs: int = 1
) -> Curve:
    """The price of a plan that was read from a file, by the model of its format."""
    if isinstance(plan, Schedule):
        return (analyse_stages if target == "torch" else analyse_schedule)(cluster, plan)
    if isinstance(plan, ExecutionPlan):
        return mscclpp.analyse(cluster, plan, launch=launch, queue_pairs=queue_pairs)
    return analyse(cluster, plan, launch=launch, queue_pairs=queue_pairs)


def _stock(cluster: Cluster, name: str, launch: str, queue_pairs: int) -> _Priced:
    _, collective, algorithm, protocol, *rest = [*name.split(":"), "", ""]
    kind = Kind.parse(collective)
    if any(rest) or kind is Kind.ALLTOALLV:
        raise InputError(
            f"Cannot price {name!r}. Write nccl:COLLECTIVE[:ALGORITHM[:PROTOCOL]] with an even collective, "
            "such as nccl:allreduce:ring:simple."
        )
    curve = stock_curve(
        cluster,
        kind,
        algorithm=parse_algorithm(algorithm) if algorithm else None,
        protocol=Protocol.parse(protocol) if protocol else None,
        launch=launch,
        queue_pairs=queue_pairs,
    )
    if curve is not None:
        return _Priced(cluster, kind, curve)
    if options := stock(cluster, kind):
        offered = ", ".join(f"{algorithm}:{protocol.lower()}" for algorithm, protocol in options.pairs)
        raise InputError(
            f"The stock library has no {name} on {cluster.name}. Let it choose with nccl:{kind}, "
            f"or add one of {offered}."
        )
    raise InfeasibleError(
        f"The stock library cannot run {kind} on {cluster.name}: some GPUs are too far apart. "
        "Use `synth plan`, which relays."
    )


def _warnings(cluster: Cluster, plan: AnyPlan | None, size_bytes: int, queue_pairs: int) -> tuple[str, ...]:
    warnings = [f"Assumed: {note}" for note in cluster.assumptions]
    if isinstance(plan, ExecutionPlan):
        warnings.append(mscclpp.UNCALIBRATED)
    if queue_pairs > 1 or (cluster.routing == "ecmp" and cluster.nodes > 1):
        warnings.append(
            "The effect of queue pairs and path collisions is uncalibrated: there is no public data."
        )
    if isinstance(plan, Program):
        if not plan.min_bytes <= size_bytes <= (plan.max_bytes or size_bytes):
            warnings.append(f"The runtime would not select this plan at {format_size(size_bytes)}.")
        if plan.protocol in unsafe_protocols(cluster):
            warnings.append(f"{plan.protocol} may corrupt data on {cluster.name}.")
    return tuple(warnings)
