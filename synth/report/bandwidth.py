"""Bus bandwidth against message size: our plans, the stock library, the bound, and what was measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import NullLocator

from synth.arrays import Bools, Floats, Ints, runs
from synth.costmodel.curve import Curve
from synth.costmodel.stock import stock_curve
from synth.importers.logs import Log
from synth.intervals import Spread
from synth.kinds import Kind
from synth.planner.bounds import Bound
from synth.report import drawing
from synth.report.drawing import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED, SKY, label, picture
from synth.table import MAX_BYTES, MIN_BYTES, STOCK, Request, Table
from synth.topology.model import Cluster
from synth.tuning.crossovers import size_grid
from synth.units import format_size

SIZES: Ints = size_grid(Request(Kind.ALLREDUCE, True, "", "", "")).ravel()
"""Both ends of every span that a table's row can begin or end with."""

_COLOURS = (BLUE, GREEN, PURPLE, SKY, RED)
_MARKERS = "os^Dv"


@dataclass(frozen=True, eq=False)
class Line:
    """A plan or a table, at each of `SIZES`."""

    name: str
    target: str
    time_us: Floats
    selected: Bools  # where it runs; elsewhere a plan is drawn faintly
    parts: Sequence[str]  # what runs there


@dataclass(frozen=True)
class Stretch:
    """Sizes at which one plan, or the stock library, is the quickest."""

    min_bytes: int
    end_bytes: int  # where the next begins
    name: str
    speedup: float | None  # the most, over the stock library; None for itself, or where it cannot run


@dataclass(frozen=True, eq=False)
class Chart:
    cluster: Cluster
    kind: Kind
    bound: Bound  # of the stock library and all lines
    lines: Sequence[Line]
    logs: Sequence[Log] = ()
    queue_pairs: int = 1
    root: int = 0

    @property
    def library(self) -> str:
        return self.cluster.gpu.library

    @cached_property
    def stock(self) -> Curve | None:
        return stock_curve(self.cluster, self.kind, queue_pairs=self.queue_pairs, root=self.root)

    @cached_property
    def stock_us(self) -> Floats:
        return self.stock.time_us(SIZES) if self.stock else np.full(len(SIZES), np.inf)

    @cached_property
    def winner(self) -> Ints:
        """At each size: 0 for the stock library, or 1 + the quickest line that runs there."""
        ours_us = (np.where(line.selected, line.time_us, np.inf) for line in self.lines)
        winner: Ints = np.argmin([self.stock_us, *ours_us], axis=0)
        return winner

    @property
    def stretches(self) -> list[Stretch]:
        rest = self.library if self.stock else "nothing"
        names = [self.lines[best - 1].parts[at] if best else rest for at, best in enumerate(self.winner)]
        stretches = []
        for span in runs(np.unique(names, return_inverse=True)[1]):
            best, speedup = self.winner[span.start], None
            if best and self.stock:
                speedup = float((self.stock_us / self.lines[best - 1].time_us)[span].max())
            end_bytes = int(SIZES[min(span.stop, len(SIZES) - 1)])
            stretches.append(Stretch(int(SIZES[span.start]), end_bytes, names[span.start], speedup))
        return stretches

    def interval_us(self, target: str, time_us: Floats) -> Floats:
        """[low or high, size]: what holds 80% of measurements, around times at `SIZES`."""
        spread = Spread.of(self.cluster.constants, target, self.cluster.ranks, self.cluster.nodes)
        return np.transpose([spread.around(*each) for each in zip(time_us, SIZES, strict=True)])

    def bus_gbs(self, sizes: Ints | Floats, time_us: Floats) -> Floats:
        """As nccl-tests works it out."""
        others = 1 - 1 / self.cluster.ranks
        factor = 2 * others if self.kind is Kind.ALLREDUCE else others if self.kind.shared_out else 1
        return factor * sizes / time_us / 1e3


def measured_points(log: Log) -> Floats:
    """The sizes, and the times, that lie within a chart."""
    points = [(row.size_bytes, row.time_us) for row in log.rows if MIN_BYTES <= row.size_bytes <= MAX_BYTES]
    return np.array(points, float).reshape(-1, 2).T


def plan_line(name: str, target: str, curve: Curve, min_bytes: int, max_bytes: int) -> Line:
    selected = (min_bytes <= SIZES) & (max_bytes >= SIZES)
    return Line(name, target, curve.time_us(SIZES), selected, [name] * len(SIZES))


def table_line(table: Table) -> Line:
    rows = [table.row_at(size_bytes) for size_bytes in SIZES.tolist()]
    planned = np.array([bool(row.schedule) for row in rows])
    time_us = [row.times_us(size)[0] or np.nan for row, size in zip(rows, SIZES.tolist(), strict=True)]
    parts = [", ".join(filter(None, (row.algorithm, row.protocol))) for row in rows]
    target = table.request.target
    return Line(f"synth, tuned for {target}", target, np.where(planned, time_us, np.nan), planned, parts)


@picture
def bandwidth_picture(
    charts: Sequence[Chart], titles: Sequence[str] = (), height: float = 4.8, one_scale: bool = False
) -> Figure:
    """The charts side by side."""
    figure = Figure((drawing.WIDTH_INCHES, height))
    panels = figure.subfigures(1, len(charts), squeeze=False)[0]
    for index, (panel, chart) in enumerate(zip(panels, charts, strict=True)):
        _draw(panel, chart, titles[index] if titles else "", octaves_apart=2 * len(charts))
    for row in zip(*(panel.axes for panel in panels), strict=False) if one_scale else ():
        most = max(axes.get_ylim()[1] for axes in row)
        for axes in row:
            axes.set_ylim(0, most)
    return figure


def _draw(panel: SubFigure, chart: Chart, title: str, octaves_apart: int) -> None:
    """Bandwidth hides what happens to small messages, so the ratio to the stock library stands below it."""
    if chart.stock:
        top, ratio = panel.subplots(2, sharex=True, height_ratios=(3, 1.15))
    else:
        top = ratio = panel.subplots()
    _draw_predictions(top, ratio, chart)
    _draw_measurements(top, ratio, chart)
    top.set(title=title, ylabel="Bus bandwidth (GB/s)", ylim=(0, 1.08 * top.get_ylim()[1]))
    top.legend(loc="upper left", fontsize=8, frameon=True, edgecolor="none")
    ticks = [1 << power for power in range(10, 35, octaves_apart)]
    ratio.set(xscale="log", xlim=(MIN_BYTES, MAX_BYTES), xlabel="Message size")
    ratio.set_xticks(ticks, [format_size(tick) for tick in ticks])
    ratio.xaxis.set_minor_locator(NullLocator())
    for axes in (top, ratio):
        axes.grid(True)
    if chart.stock:
        ratio.set(ylabel=f"Speed-up\nover {chart.library}", ylim=(0, 1.15 * ratio.get_ylim()[1]))
        ratio.yaxis.set_major_formatter("{x:g}x")
    _mark_crossovers(top, ratio, chart)


def _draw_predictions(top: Axes, ratio: Axes, chart: Chart) -> None:
    many = len(chart.lines) > len(_COLOURS)
    for index, line in enumerate(chart.lines):
        name = f"{len(chart.lines)} plans" if many else label(line.name, 36)
        colour, name = _COLOURS[0 if many else index], "" if many and index else f"Predicted: {name}"
        times_us = np.vstack([line.time_us, chart.interval_us(line.target, line.time_us)])
        curves = [(top, chart.bus_gbs(SIZES, times_us)), (ratio, chart.stock_us / times_us)]
        for axes, (values, *interval) in curves[: 2 if chart.stock else 1]:
            if not many:
                _draw_band(axes, np.where(line.selected, interval, np.nan), colour)
            axes.plot(SIZES, values, color=colour, linewidth=1, alpha=0.15 if many else 0.4)
            axes.plot(SIZES, np.where(line.selected, values, np.nan), color=colour, linewidth=2.4, label=name)
            if line.selected.sum() == 1:
                axes.plot(SIZES[line.selected], values[line.selected], "o", color=colour, markersize=5)
    if chart.stock:
        top.plot(SIZES, chart.bus_gbs(SIZES, chart.stock_us), ORANGE, label=f"Predicted: {chart.library}")
        _draw_band(top, chart.bus_gbs(SIZES, chart.interval_us(STOCK, chart.stock_us)), ORANGE)
        ratio.axhline(1, color=ORANGE)
    if chart.bound.us_per_byte:
        bound_gbs = chart.bus_gbs(SIZES, chart.bound.time_us(SIZES))
        top.plot(SIZES, bound_gbs, "--", color=INK, linewidth=1, label=f"Bound: {bound_gbs[-1]:.4g} GB/s")


def _draw_band(axes: Axes, ends: Floats, colour: str) -> None:
    axes.fill_between(SIZES, ends[0], ends[1], color=colour, alpha=0.13, linewidth=0)


def _draw_measurements(top: Axes, ratio: Axes, chart: Chart) -> None:
    many = len(chart.logs) > len(_MARKERS)
    for index, (log, marker) in enumerate(zip(chart.logs, cycle(_MARKERS[:1] if many else _MARKERS))):
        sizes, time_us = measured_points(log)
        name = f"Measured: {len(chart.logs)} runs" if many else f"Measured: {label(Path(log.path).name, 44)}"
        style = {"color": INK, "markersize": 4, "fillstyle": "none", "clip_on": False}
        top.plot(sizes, chart.bus_gbs(sizes, time_us), marker, label="" if many and index else name, **style)  # type: ignore[arg-type]
        if chart.stock:
            ratio.plot(sizes, chart.stock.time_us(sizes) / time_us, marker, **style)  # type: ignore[arg-type]


def _mark_crossovers(top: Axes, ratio: Axes, chart: Chart) -> None:
    """A line wherever the quickest changes, and its size where that is to or from the stock library."""
    stretches, named_bytes = chart.stretches, 0
    for before, after in pairwise(stretches):
        for axes in (top, ratio):
            axes.axvline(after.min_bytes, color=GREY, linestyle=":", linewidth=0.8, zorder=1)
        if bool(before.speedup) != bool(after.speedup) and after.min_bytes >= 6 * named_bytes:
            named_bytes = after.min_bytes
            place = ratio.get_xaxis_transform()
            ratio.text(named_bytes, 1.02, format_size(named_bytes), transform=place, ha="center", size=8)
