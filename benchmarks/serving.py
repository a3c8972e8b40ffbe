"""Fits the kernel's constants to published times of vLLM's allreduce, and compares our plans with those.

Those times cannot tell a launch from a barrier, so they cannot show what packets would save. The fit
therefore takes our quickest plan of one or two shots to be as quick as that kernel. With --ship,
it is written into the data files.
"""

import csv
import math
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
from _constants import _with_constant
from measure import print_details, print_table

import synth
from synth.collective import Collective
from synth.costmodel.fitting import Factor, Sweep, fit, values_of
from synth.files import data_folder, write_text
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.targets.kernel.program import abilities_for
from synth.targets.onesided.formula import Constants, Formula
from synth.targets.onesided.lowering import Parameters, lower
from synth.topology.model import Constant
from synth.units import format_size

MACHINES = {"a100": "dgx-a100", "h100": "dgx-h100", "b200": "dgx-b200", "gb200": "gb200"}
STARTS = {"kernel.launch_us": 2.5, "kernel.op_us": 0.4, "kernel.signal_us": 1.0}
SPREAD, SPREAD_BY_GPU = 0.7, 0.3  # of a logarithm; only the launch varies by GPU
MAX_BYTES, LANES, SHOWN_BYTES = (
    1 << 20,
    np.array([[1], [2], [4], [8], [16], [32], [64]]),
    (8 << 10, 128 << 10, 1 << 20),
)


def usual_programs(ranks):
    src, dst = np.nonzero(~np.eye(ranks, dtype=bool))
    two_shots = Moves.join([Moves.of(0, src, dst, dst, True), Moves.of(1, src, dst, src)])
    return [
        lower(schedule, abilities_for(schedule), parameters, in_place=True)
        for split, moves in ((1, Moves.of(0, src, dst, 0, True)), (ranks, two_shots))
        for schedule in [Schedule.whole("", Collective(Kind.ALLREDUCE, ranks, split), moves)]
        for parameters in (Parameters(), Parameters(packets=True))
    ]


def quickest_us(programs, sizes, cluster):
    formulas = (Formula(cluster, program, Constants.of(cluster, "kernel"), "graph") for program in programs)
    return np.min([formula.time_us(sizes, LANES).min(axis=0) for formula in formulas], axis=0)


def read_sweeps():
    """Each with its GPU and its sizes. No fitted value of an earlier run is left in its cluster."""
    for path in sorted(Path(os.environ["SYNTH_CORPUS"], "measurements", "kernels").glob("*_allreduce.csv")):
        gpu, _, shape, _ = path.stem.split("_")
        rows = [
            row
            for row in csv.DictReader(path.read_text().splitlines())
            if int(row["size_bytes"]) <= MAX_BYTES
        ]
        sizes, times_us = (np.array([float(row[key]) for row in rows]) for key in ("size_bytes", "time_us"))
        cluster = synth.cluster(MACHINES[gpu], nodes=1, ranks=range(ranks := int(shape.split("x")[1])))
        predict_us = partial(quickest_us, usual_programs(ranks), sizes)
        yield Sweep(fitted(cluster, STARTS), predict_us, times_us, np.ones(len(sizes))), (gpu, sizes)


def fitted(cluster, values):
    return cluster.with_constants({name: Constant(value, "fitted") for name, value in values.items()})


def fit_to(gpus, sweeps):
    """The constants of a GPU that the fit has not seen, and those of each of these."""
    among = {gpu: frozenset(sweep for sweep, (own, _) in sweeps.items() if own == gpu) for gpu in gpus}
    seen = [sweep for sweep, (gpu, _) in sweeps.items() if gpu in gpus]
    factors = [Factor(name, frozenset(seen), SPREAD) for name in STARTS]
    factors += [Factor("kernel.launch_us", some, SPREAD_BY_GPU) for some in among.values()]
    logs, _ = fit(seen, factors)
    common = {name: start * math.exp(log) for (name, start), log in zip(STARTS.items(), logs, strict=False)}
    return common, {gpu: values_of(next(iter(some)), factors, logs) for gpu, some in among.items()}


def ours_us(cluster, size_bytes):
    return synth.plan(
        cluster, "allreduce", int(size_bytes), target="kernel", launch="graph", effort="low"
    ).time_us


def ship(common, by_gpu):
    files = {"defaults": common} | {
        f"gpus/{gpu}": {"kernel.launch_us": own["kernel.launch_us"]} for gpu, own in by_gpu.items()
    }
    for name, values in files.items():
        text = (path := data_folder("topologies") / f"{name}.toml").read_text()
        for constant, value in values.items():
            is_fitted = (constant == "kernel.launch_us") == (name != "defaults")
            text = _with_constant(text, constant, value, is_fitted, describes=name == "defaults")
        write_text(path, text)


def main():
    sweeps = dict(read_sweeps())
    common, by_gpu = fit_to(MACHINES, sweeps)
    if "--ship" in sys.argv:
        ship(common, by_gpu)
        return
    unseen = {gpu: fit_to([each for each in MACHINES if each != gpu], sweeps)[0] for gpu in MACHINES}
    errors, gains = [], []
    for sweep, (gpu, sizes) in sweeps.items():
        name, blind = f"{sweep.cluster.ranks} {gpu}", fitted(sweep.cluster, unseen[gpu])
        error = np.array([ours_us(blind, size) for size in sizes]) / sweep.measured_us - 1
        errors.append(
            [
                name,
                f"{np.median(error):+.0%}",
                f"{max(error, key=abs):+.0%}",
                f"{(abs(error) <= 0.25).sum()} of {len(sizes)}",
            ]
        )
        cluster, measured_us = (
            fitted(sweep.cluster, by_gpu[gpu]),
            dict(zip(sizes, sweep.measured_us, strict=True)),
        )
        gains.append(
            [name, *(f"{ours_us(cluster, size):.1f} / {measured_us[size]:.1f}" for size in SHOWN_BYTES)]
        )
    header = "GPUs", "Median", "Worst", "Sizes within 25%"
    print_table(
        "The planner's prediction against each sweep up to 1 MiB, with its GPU model left out of the fit",
        header,
        errors,
    )
    print_details(
        "Allreduce in a graph, in us: ours, predicted / vLLM's, as published",
        ["GPUs", *map(format_size, SHOWN_BYTES)],
        gains,
    )


if __name__ == "__main__":
    main()
