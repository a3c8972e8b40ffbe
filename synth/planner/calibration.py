"""Fits a cluster's constants to its own nccl-tests output."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from scipy.linalg import qr

from synth.arrays import Bools, Floats
from synth.costmodel.curve import Curve
from synth.costmodel.fitting import Factor, Sweep, fit, values_of
from synth.costmodel.rates import kernel_constants, link_constants
from synth.costmodel.stock import Stock, parse_algorithm, stock
from synth.errors import InputError
from synth.files import StrPath
from synth.importers import loading
from synth.importers.logs import Log, read_logs
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.targets.registry import read_plan
from synth.targets.target import Target
from synth.topology.documents import write_cluster_file
from synth.topology.model import Cluster, Constant
from synth.units import counted

_SITE_SPREAD, _GPU_SPREAD = 1.0, 0.25
"""Of a constant's logarithm, before the logs are read. A GPU's own pace varies little from site to site."""

_POINTS = 16  # neighbouring sizes err alike, so a sweep is worth only so many independent points
_DETERMINED = 2.0  # the logs determine a constant if they narrow it by this factor
_GOOD_ENOUGH = 0.01  # the mean error that fitting fewer constants may add
_POOR_FIT = 0.25
_FAR = 4.0  # a constant that moves by this factor more likely hides a wrong description than a slow site


@dataclass(frozen=True, eq=False)
class Calibration:
    """Errors are medians of |predicted / measured - 1| over the points, so 0.1 is 10%."""

    cluster: Cluster
    """With the fitted constants."""
    points: int
    dropped: int
    """Timings that failed their check."""
    error_before: float
    error_after: float
    fitted: Mapping[str, tuple[float, float]]
    """The value before, and after."""
    undetermined: tuple[str, ...]
    """Constants that the logs do not show, or do not tell from others. They keep their values."""
    collectives: tuple[str, ...]
    warnings: tuple[str, ...]
    """Reasons to doubt the logs or the fit."""

    def write(self, path: StrPath) -> None:
        """Write the cluster file, whole or not at all."""
        write_cluster_file(self.cluster.description, path)


def calibrate(
    cluster: Cluster | StrPath,
    logs: StrPath | Iterable[StrPath],
    *,
    collective: str | None = None,
    algorithm: str | None = None,
    protocol: str | None = None,
    plan: StrPath | None = None,
) -> Calibration:
    """Fit the constants that these outputs of nccl-tests or rccl-tests determine.

    The keywords say what the logs do not: the `collective`, the `algorithm` and `protocol` that were
    forced, or the MSCCL `plan` that was loaded. Rows that the plan would not serve count as the library's.
    """
    cluster = loading.cluster(cluster)
    kind = Kind.parse(collective) if collective else None
    paths = [logs] if isinstance(logs, str | os.PathLike) else list(logs)
    if not paths:
        raise InputError("There is no log to fit. Give the output of a test such as all_reduce_perf.")
    runs = [run for path in paths for run in read_logs(path, cluster.ranks, kind)]
    loaded = read_plan(plan, vendor=cluster.gpu.vendor) if plan else None
    if loaded:
        loaded[0].require_priceable(loaded[1])
    if loaded and not any(_served(*loaded, run).any() for run in runs):
        raise InputError(
            f"{plan} serves no row of these logs: it is for another collective, placement or range of sizes. "
            "Give the plan that was loaded, or leave out --plan."
        )
    if (algorithm or protocol) and not any(_forced(cluster, run, algorithm, protocol) for run in runs):
        raise InputError(
            f"The stock library has no {' with '.join(filter(None, (algorithm, protocol)))} for these logs "
            f"on {cluster.name}. Check --algorithm and --protocol, or leave them out."
        )
    sweeps = [sweep for run in runs for sweep in _sweeps(cluster, run, algorithm, protocol, loaded)]
    return _calibration(cluster, runs, sweeps)


def _calibration(cluster: Cluster, runs: list[Log], sweeps: list[Sweep]) -> Calibration:
    names = _candidates(cluster)
    values = _fit_determined(sweeps, names)
    before, after = (float(np.median(_errors(sweeps, constants))) for constants in ({}, values))
    if after > before:
        values, after = {}, before
    source = f"synth calibrate on {', '.join(dict.fromkeys(Path(run.path).name for run in runs))}"[:200]
    fitted = cluster.with_constants(
        {name: Constant(value, "fitted", source) for name, value in values.items()}
    )
    lasting = list(dict.fromkeys(_lasting_doubts(cluster, runs, values)))
    notes = dict.fromkeys([*cluster.assumptions, *(f"The calibration holds. {each}" for each in lasting)])
    return Calibration(
        replace(fitted, description=msgspec.structs.replace(fitted.description, assumptions=tuple(notes))),
        points=sum(len(run.rows) for run in runs),
        dropped=sum(run.dropped for run in runs),
        error_before=before,
        error_after=after,
        fitted={name: (cluster.constant(name), value) for name, value in values.items()},
        undetermined=tuple(name for name in names if name not in values),
        collectives=tuple(dict.fromkeys(str(run.kind) for run in runs)),
        warnings=(*dict.fromkeys(_doubts(cluster, runs, after)), *lasting),
    )


def _doubts(cluster: Cluster, runs: list[Log], error: float) -> Iterator[str]:
    if dropped := sum(run.dropped for run in runs):
        yield f"Dropped {counted(dropped, 'timing')} that failed the test's check."
    for run in runs:
        if run.hosts not in (0, cluster.nodes):
            yield (
                f"{run.path} ran on {counted(run.hosts, 'host')}, but {cluster.name} has {cluster.nodes}, "
                "so the fit may blame the wrong links. Set --nodes and --ranks to match."
            )
    if error > _POOR_FIT:
        yield "The model fits these logs poorly. Check that they come from this cluster, when it was idle."


def _lasting_doubts(cluster: Cluster, runs: list[Log], values: dict[str, float]) -> Iterator[str]:
    """These go into the cluster file, and so into every plan that is made with it."""
    for run in (run for run in runs if run.gpu not in (None, cluster.gpu.name)):
        yield (
            f"{Path(run.path).name} ran on {run.gpu} GPUs, but {cluster.name} has {cluster.gpu.name}. "
            "Calibrate the machine that it ran on."
        )
    if far := [
        name for name, value in values.items() if not 1 / _FAR < value / cluster.constant(name) < _FAR
    ]:
        yield (
            f"These moved more than {_FAR:.0f}-fold: {', '.join(far)}. Check the cluster, and give "
            "--algorithm, --protocol or --plan if the run forced them."
        )


def _served(target: Target[Any], program: object, run: Log) -> Bools:
    """The rows for which the runtime would have selected the plan."""
    same = target.describe(program).kind is run.kind
    return np.array([same and target.selects(program, row.size_bytes, row.in_place) for row in run.rows])


def _forced(cluster: Cluster, run: Log, algorithm: str | None, protocol: str | None) -> Stock | None:
    """What the arguments, or else the log, left the library to choose from."""
    algorithm, protocol = algorithm or run.algorithm, protocol or run.protocol
    one_algorithm, one_protocol = (
        name if name and not re.search("[,^]", name) else None for name in (algorithm, protocol)
    )
    try:
        pair = (
            parse_algorithm(one_algorithm) if one_algorithm else None,
            Protocol.parse(one_protocol) if one_protocol else None,
        )
    except InputError as error:
        raise InputError(f"{run.path}: {error} Say which ran with --algorithm and --protocol.") from error
    if (options := stock(cluster, run.kind, *pair)) is None:
        return None
    kept = [n for n, own in enumerate(options.pairs) if all(map(_allows, (algorithm, protocol), own))]
    expected_us = None if options.expected_us is None else options.expected_us[kept]
    pairs = tuple(options.pairs[n] for n in kept)
    return replace(options, pairs=pairs, expected_us=expected_us) if kept else None


def _allows(names: str | None, name: str) -> bool:
    """As in NCCL_ALGO: any of a list, or after `^` any other."""
    listed = re.sub("[-_^]", "", names or "").lower().split(",")
    return not names or (name.lower().replace("_", "") in listed) != names.startswith("^")


def _sweeps(
    cluster: Cluster,
    run: Log,
    algorithm: str | None,
    protocol: str | None,
    loaded: tuple[Target[Any], Any] | None,
) -> Iterator[Sweep]:
    sizes, times_us = np.array([(row.size_bytes, row.time_us) for row in run.rows]).T
    if run.max_channels:
        channels = min(run.max_channels, cluster.constant("nccl.channels"))
        cluster = cluster.with_constants({"nccl.channels": Constant(channels, "assumed")})
    if not run.nvls:
        cluster = cluster.with_constants({"nccl.nvls": Constant(0, "assumed")})
    if loaded and (served := _served(*loaded, run)).any():
        target, program = loaded
        yield _sweep(cluster, target.pricer(cluster, program, run.launch), sizes[served], times_us[served])
        sizes, times_us = sizes[~served], times_us[~served]
    if len(sizes):
        options = _forced(cluster, run, algorithm, protocol) or stock(cluster, run.kind)
        if options is None:
            raise InputError(
                f"{run.path} measures {run.kind}, which the stock library cannot run on {cluster.name}. "
                "Give the cluster that it ran on."
            )
        yield _sweep(cluster, lambda priced: options.curve(priced, run.launch), sizes, times_us)


def _sweep(cluster: Cluster, curve: Callable[[Cluster], Curve], sizes: Floats, times_us: Floats) -> Sweep:
    weights = np.full(len(sizes), np.sqrt(_POINTS / max(len(sizes), _POINTS)))
    return Sweep(cluster, lambda priced: curve(priced).time_us(sizes), times_us, weights)


def _candidates(cluster: Cluster) -> list[str]:
    """The constants that can bear on this cluster. One that is 0 has been switched off."""
    names = link_constants(np.unique(cluster.links.kind).tolist())
    names += [name for protocol in Protocol for name in kernel_constants(protocol, "stream")]
    names += ["network.flush_us", "nccl.batch_share"] * ("network.hop_us" in names)
    names += ["nccl.p2p_us", "nccl.p2p_share"]
    names += ["nccl.nvls_efficiency", "nccl.nvls_us"] * bool(cluster.constant("nccl.nvls"))
    return [name for name in dict.fromkeys([*names, "block.wait_us"]) if cluster.constant(name) > 0]


def _fit_determined(sweeps: Sequence[Sweep], names: list[str]) -> dict[str, float]:
    """Fit all, keep those that the data tell apart, and add the most moved others until it fits as well."""
    everything, jacobian = _fit(sweeps, names)
    triangle, order = qr(jacobian * [_spread(name) for name in names], mode="r", pivoting=True)
    chosen = [names[column] for column in order[: np.count_nonzero(np.abs(np.diag(triangle)) >= _DETERMINED)]]
    moved = {name: abs(np.log(everything[name] / sweeps[0].cluster.constant(name))) for name in names}
    least_error = _errors(sweeps, everything).mean()
    for name in sorted(set(names) - set(chosen), key=lambda name: (-moved[name], name)):
        values = _fit(sweeps, chosen)[0] if chosen else {}
        if _errors(sweeps, values).mean() <= least_error + _GOOD_ENOUGH:
            return {name: values[name] for name in names if name in values}
        chosen.append(name)
    return everything


def _spread(name: str) -> float:
    return _GPU_SPREAD if name.startswith(("block.", "ll.", "ll128.", "simple.")) else _SITE_SPREAD


def _fit(sweeps: Sequence[Sweep], names: list[str]) -> tuple[dict[str, float], Floats]:
    factors = [Factor(name, frozenset(sweeps), _spread(name)) for name in names]
    logs, jacobian = fit(sweeps, factors)
    values = values_of(sweeps[0], factors, logs)
    return {name: float(f"{value:.4g}") for name, value in values.items()}, jacobian


def _errors(sweeps: Sequence[Sweep], constants: dict[str, float]) -> Floats:
    errors: Floats = np.abs(np.expm1(np.concatenate([sweep.errors(constants) for sweep in sweeps])))
    return errors
