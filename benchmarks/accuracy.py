"""How well the cost model predicts published sweeps at a site that the fit has not seen, and its intervals.

It also scores the shipped constants, which flatters the sweeps that they were fitted to. `--write`
instead fits the constants to all the sweeps, and writes them into `topologies/`.

Likely causes of the worst cases, beside the sweeps that `_sweeps.py` keeps out of the fit:

- The MI355X's NIC overlaps the cost of small messages with their bytes, and the model adds them.
- Only one site has an MI250.
- One site has all PCIe sweeps, and all of all-to-all within a node. Without it, those constants stay at their
  starts.

The sweeps on EFA are priced under Simple alone, so they fix the sum of `network.hop_us` and
`network.flush_us`, but neither of the two.
"""

import argparse
import itertools
import os
import time
from pathlib import Path

import numpy as np
from _constants import factors_for, ship
from _sweeps import read_published
from measure import print_details, print_table

import synth
from synth.costmodel.fitting import fit, values_of
from synth.costmodel.stock import stock_curve
from synth.importers.topology.devices import models
from synth.intervals import LARGE_BYTES, RATIOS, regime
from synth.kinds import TUNED_KINDS
from synth.targets.msccl.pricing.simulator import simulate
from synth.units import format_size

OWN_CLUSTERS = (("ndv4", 1), ("ndv4", 4), ("ndv5", 2), ("ndv2", 2), ("mi300x", 1), ("mi300x", 2))
OWN_SIZES = (64 << 10, 16 << 20, 256 << 20)
TAILS = (7.5, 92.5)  # the sweeps that are not fitted lie outside, and bring 85% down to about 80%
EVERY_SIZE = 2.0 ** np.linspace(10, 34, 1000)


def left_out(published, factors, logs):
    """Each sweep's predicted over measured times, after a fit without its site."""
    ratios = {}
    for site in dict.fromkeys(each.site for each in published):
        others = [each.sweep for each in published if each.site != site]
        # A factor that only this site bears on goes back to 1 at once; the fit moves the rest.
        start = logs * [any(s in factor.sweeps and s.weights.any() for s in others) for factor in factors]
        refitted = fit(others, factors, start, reuse=0.25)[0]
        for held in (each for each in published if each.site == site):
            ratios[held] = held.ratios(values_of(held.sweep, factors, refitted))
    return ratios


def percentiles(ratios):
    errors = np.abs(np.concatenate([[], *ratios]) - 1)
    shares = (f"{share:.1%}" for share in np.percentile(errors, [50, 90])) if len(errors) else "--"
    return [len(errors), *shares]


def summary(ratios):
    plans = {each: ratio for each, ratio in ratios.items() if each.has_plan}
    stock = {each: ratio for each, ratio in ratios.items() if not each.has_plan and each.in_catalogue}
    elsewhere = [ratio for each, ratio in ratios.items() if not each.has_plan and not each.in_catalogue]
    yield "Known plans", *percentiles(plans.values())
    large = (ratio[each.sizes >= 16 << 20] for each, ratio in stock.items())
    yield "Stock library, catalogue machines, from 16 MiB", *percentiles(large)
    yield "Stock library, catalogue machines, all sizes", *percentiles(stock.values())
    linked = {each: ratio for each, ratio in stock.items() if models()[each.sweep.cluster.gpu.name].lanes}
    large = (ratio[each.sizes >= 16 << 20] for each, ratio in linked.items())
    yield "The same without PCIe servers, from 16 MiB", *percentiles(large)
    yield "The same without PCIe servers, all sizes", *percentiles(linked.values())
    yield "Stock library, other machines", *percentiles(elsewhere)


def print_accuracy(title, ratios, shipped):
    header = ["Sweeps", "Points", "Median error", "90th percentile", "Median as shipped"]
    rows = zip(summary(ratios), summary(shipped), strict=True)
    print_table(title, header, ((*unseen, seen[2]) for unseen, seen in rows))
    right = list(orderings(ratios))
    print(f"\nIt picks the faster of two known plans in {sum(right)} of {len(right)} cases.")


def print_intervals(ratios):
    """A site's intervals come from the errors at the other sites, without the sweeps that are not fitted."""
    points = [
        (
            each.site,
            regime(each.sweep.cluster.nodes, size),
            each.sweep.weights.any(),
            each.has_plan,
            size,
            1 / ratio,
        )
        for each in ratios
        for size, ratio in zip(each.sizes, ratios[each], strict=True)
    ]
    site, kind, is_fitted, has_plan, size, measured = map(np.array, zip(*points, strict=True))
    ends = np.full((2, len(points)), np.nan)
    for own, name in dict.fromkeys(zip(site, kind, strict=True)):
        if len(others := measured[is_fitted & (kind == name) & (site != own)]):
            ends[:, (kind == name) & (site == own)] = np.percentile(others, TAILS)[:, None]
    inside, width = (ends[0] <= measured) & (measured <= ends[1]), ends[1] - ends[0]
    parts = {"All": size > 0, "Known plans": has_plan, "Stock library": ~has_plan}
    parts["Stock library, from 16 MiB"] = ~has_plan & (size >= LARGE_BYTES)
    rows = [
        (name, f"{inside[p].mean():.0%}", f"{np.median(width[p]):.0%}")
        for name, p in parts.items()
        if p.any()
    ]
    print_table("The intervals", ["Points", "Inside", "Median width"], rows)
    rows = [
        (name, "{:.2f} to {:.2f}".format(*np.percentile(some, TAILS)), "{} to {}".format(*RATIOS[name]))
        for name in RATIOS
        if len(some := measured[is_fitted & (kind == name)])
    ]
    print_details("Measured over predicted", ["Regime", "From all sites", "In synth/intervals.py"], rows)


def orderings(ratios):
    """Wherever two plans for one call on one machine differ by over 15%: is their order right?"""
    for first, second in itertools.combinations([each for each in ratios if each.has_plan], 2):
        if len({(each.kind, each.sweep.cluster.digest()) for each in (first, second)}) == 1:
            _, ours, theirs = np.intersect1d(first.sizes, second.sizes, return_indices=True)
            measured = first.sweep.measured_us[ours] / second.sweep.measured_us[theirs]
            predicted = measured * ratios[first][ours] / ratios[second][theirs]
            yield from ((predicted > 1) == (measured > 1))[np.maximum(measured, 1 / measured) > 1.15]


def worst(ratios):
    for each in sorted(ratios, key=lambda each: -np.median(np.abs(ratios[each] - 1)))[:10]:
        errors = ratios[each] - 1
        point = np.abs(errors).argmax()
        yield (
            each.name,
            f"{np.median(np.abs(errors)):.0%}",
            f"{errors[point]:+.0%} at {format_size(each.sizes[point])}",
        )


def own_plans():
    """Predicted over simulated; predictions below the bound; and the time to price 1,000 sizes."""
    ratios, below, slowest_s = [], 0, 0.0
    for (name, nodes), kind, size in itertools.product(OWN_CLUSTERS, TUNED_KINDS, OWN_SIZES):
        cluster = synth.cluster(name, nodes=nodes)
        plan = synth.plan(cluster, kind, size=size, effort="low")
        curve, program = plan._compiled.curve, plan._compiled.program
        ratios.append(plan.time_us / simulate(cluster, program, plan.size_bytes).time_us)
        bound_us = EVERY_SIZE * plan.bandwidth_bound_us / plan.size_bytes
        rival = stock_curve(cluster, kind, algorithm="p2p" if kind == "alltoall" else "ring")
        below += sum(int(np.sum(each.time_us(EVERY_SIZE) < bound_us)) for each in (curve, rival))
        start = time.process_time()
        curve.time_us(EVERY_SIZE)
        slowest_s = max(slowest_s, time.process_time() - start)
    count, median, high = percentiles([ratios])
    yield f"Model against simulator, {count} plans: median, 90th percentile", f"{median}, {high}"
    yield "The furthest apart", f"{min(ratios) - 1:+.0%}, {max(ratios) - 1:+.0%}"
    yield f"Predictions below the bound, of {2 * count * len(EVERY_SIZE):,}", below
    yield "Pricing an analysed plan at 1,000 sizes, at most", f"{slowest_s * 1e3:.2f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SYNTH_CORPUS"), help="the public data")
    parser.add_argument("--write", action="store_true", help="ship the fit to all sweeps")
    parser.add_argument("--sweeps-only", action="store_true", help="leave out the product's own plans")
    arguments = parser.parse_args()
    folders = [arguments.data, arguments.data / "measurements"] if arguments.data else []
    folder = next((folder for folder in folders if (folder / "index.csv").is_file()), None)
    if folder is None:
        parser.error("give the folder of the measurements with --data, or set SYNTH_CORPUS")
    published, skipped = read_published(folder)
    if skipped:
        print_table("Skipped", ["Sweep", "Why"], skipped)
    if not published:
        parser.error(f"{folder} has no sweep that can be predicted")
    factors = factors_for({each.sweep: each.site for each in published})
    logs, jacobian = fit([each.sweep for each in published], list(factors.values()), reuse=0.05)
    if arguments.write:
        ship(factors, logs, jacobian)
        return
    ratios = left_out(published, list(factors.values()), logs)
    shipped = {each: each.ratios(each.shipped) for each in published}
    sites = len({each.site for each in published})
    print_accuracy(
        f"{len(published)} sweeps of {sites} sites, each site left out of the fit", ratios, shipped
    )
    print_intervals(ratios)
    print_details("The worst sweeps", ["Sweep", "Median error", "Worst point"], worst(ratios))
    if not arguments.sweeps_only:
        print_table("The product's own plans", ["Check", "Result"], own_plans())


if __name__ == "__main__":
    main()
