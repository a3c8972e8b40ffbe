"""Predicts the time of a plan of any format, or of the stock library."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from synth.costmodel.curve import Curve
from synth.costmodel.forwarding import FORWARDED, with_forwarding
from synth.costmodel.stock import parse_algorithm, stock, stock_curve
from synth.costmodel.traffic import require_queue_pairs
from synth.errors import InfeasibleError, InputError, TopologyError
from synth.files import StrPath, require_writable
from synth.importers import loading
from synth.intervals import Spread
from synth.kinds import Kind
from synth.planner.bounds import lower_bound
from synth.protocols import Protocol
from synth.table import STOCK, parse_launch
from synth.targets.registry import read_plan
from synth.targets.target import NoSimulatorError, Target
from synth.topology.model import Cluster
from synth.units import parse_size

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
    time_low_us: float = 0.0  # with the next: what holds 80% of measurements at an unseen site
    time_high_us: float = math.inf
    bound_us: float | None = None  # if it was asked for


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
    bound: bool = False,
) -> list[Prediction]:
    """Predict a plan file, a `Plan`, or the stock library, at one size or several.

    The stock library is named like `nccl:allreduce`, `nccl:allreduce:ring` or `nccl:allreduce:ring:simple`.
    `simulate` also runs an MSCCL plan in the simulator, and `trace` writes that run for Perfetto.
    `bound` adds the lower bound of `synth.plan`, which takes the solver.
    """
    cluster = loading.cluster(cluster)
    several = size if isinstance(size, Iterable) and not isinstance(size, str) else [size]
    sizes = [parse_size(each) for each in several]
    launch = parse_launch(launch)
    require_queue_pairs(queue_pairs)
    if trace is not None:
        require_writable(trace)
        if len(sizes) != 1:
            raise InputError("A trace shows one run. Give exactly one size with --trace.")
    asked = " and ".join(["--simulate"] * simulate + ["--trace"] * (trace is not None))
    warnings = [*cluster.warnings]
    if queue_pairs > 1 or (cluster.routing == "ecmp" and cluster.nodes > 1):
        warnings.append(
            "The effect of queue pairs and path collisions is uncalibrated: there is no public data."
        )
    owner, program, root = None, None, 0
    if isinstance(what, str) and what.lower().startswith(_STOCK):
        kind, curve = _stock(cluster, what, launch, queue_pairs)
        if asked:
            raise InputError(f"There is no simulator for the stock library. Leave out {asked}.")
    else:
        owner, program = _read(cluster, what, target)
        owner.require_priceable(program)
        kind, root = (facts := owner.describe(program)).kind, facts.root
        try:
            curve = owner.price(cluster, program, launch, queue_pairs)
        except TopologyError:
            cluster, warnings = with_forwarding(cluster), [FORWARDED, *warnings]
            curve = owner.price(cluster, program, launch, queue_pairs)

    predictions = []
    runtime = owner.name if owner else STOCK
    spread = Spread.of(cluster.constants, runtime, cluster.ranks, cluster.nodes)
    if bound and kind is Kind.ALLTOALLV:
        raise InputError("An alltoallv's bound comes from its matrix: see `synth plan`. Leave out --bound.")
    least = lower_bound(cluster, kind, runtime, launch, root) if bound else None
    for size_bytes in (_as_run(kind, cluster.ranks, each) for each in sizes):
        simulated_us = None
        if owner and asked:
            try:
                simulated_us, write_trace = owner.simulate(cluster, program, size_bytes, launch, queue_pairs)
            except NoSimulatorError as error:
                raise InputError(f"{error} Leave out {asked}.") from None
            if trace is not None:
                write_trace(trace)
        notes = *warnings, *(owner.caveats(cluster, program, size_bytes) if owner else ())
        time_us, bottleneck = float(curve.time_us(size_bytes)), curve.bottleneck(size_bytes)
        limits = *spread.around(time_us, size_bytes), float(least.time_us(size_bytes)) if least else None
        predictions.append(
            Prediction(size_bytes, time_us, bottleneck, curve.assumed, notes, simulated_us, *limits)
        )
    return predictions


def _as_run(kind: Kind, ranks: int, size_bytes: int) -> int:
    """Rounded as nccl-tests does. Its older versions ran shares of under 16 bytes, so those stay."""
    return kind.call_size(size_bytes, ranks, 1) if size_bytes >= 16 * ranks else size_bytes


def _read(cluster: Cluster, what: StrPath | Plan, target: str | None) -> tuple[Target[Any], Any]:
    """The target, and the program as its file holds it."""
    if isinstance(what, str | os.PathLike):
        return read_plan(what, target, vendor=cluster.gpu.vendor)
    if not hasattr(what, "write"):
        raise InputError(f"Cannot price a {type(what).__name__}. Give a path, a plan, or 'nccl:allreduce'.")
    with tempfile.TemporaryDirectory() as folder:
        what.write(Path(folder, "plan"))
        return read_plan(Path(folder, "plan"), target or what.target)


def _stock(cluster: Cluster, name: str, launch: str, queue_pairs: int) -> tuple[Kind, Curve]:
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
        return kind, curve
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
