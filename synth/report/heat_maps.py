"""Heat maps of a plan's traffic: who sends to whom in each stage, and how busy each link is."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import NullLocator

from synth.arrays import Bools, Floats, Ints, group_rows
from synth.report.drawing import INK, RED, WIDTH_INCHES, label, picture
from synth.report.traffic import PlanTraffic
from synth.topology.model import Cluster, LinkKind
from synth.units import counted, format_size

_BLUES = ListedColormap(colormaps["Blues"](np.linspace(0.25, 1, 128)))
_HEAT = colormaps["YlGnBu"].with_extremes(bad="white")
_MAX_ROWS, _MAX_COLUMNS = 32, 128
_NUMBERED = 16  # a heat map with at most so many rows and columns has its values written in it


@dataclass(frozen=True, eq=False)
class _Side:
    """The rows, or the columns, of a map of cables. Neighbours share a cell where there are too many."""

    cell: Ints  # of each cable
    names: list[str]


@picture
def stages_picture(traffic: PlanTraffic, ranks: int) -> Figure:
    phases = traffic.phases
    columns = 4 if len(phases) in (4, 7, 8) or len(phases) > 9 else 3
    rows = -(-len(phases) // columns)
    figure = Figure((WIDTH_INCHES, rows * 8.8 / columns + 0.3))
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    most = max(phase.matrix_bytes.max() for phase in phases)
    least = min(phase.matrix_bytes[phase.matrix_bytes > 0].min(initial=most / 4) for phase in phases)
    low, high = math.floor(math.log2(least)), math.ceil(math.log2(most))
    norm, end = LogNorm(2**low, 2**high), len(phases[0].matrix_bytes) * traffic.ranks_per_cell - 0.5
    for axes, phase in zip(panels, phases, strict=False):
        image = axes.imshow(
            phase.matrix_bytes,
            _BLUES,
            norm,
            aspect="auto",
            interpolation="none",
            extent=(-0.5, end, end, -0.5),
        )
        axes.set_title(f"Stage{'s' * (phase.last_stage > phase.first_stage)} {phase.stages}")
        axes.spines[:].set_visible(True)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(range(0, ranks, 1 if ranks <= 8 else 1 << (ranks - 1).bit_length() - 2))
    for axes in panels[len(phases) :]:
        axes.set_axis_off()
    panels[0].set(xlabel="Receiving rank", ylabel="Sending rank")
    bar = figure.colorbar(image, ax=panels[: min(len(phases), columns)], aspect=18, shrink=0.9)
    ticks = [2**power for power in range(high, low - 1, (low - high) // 4)]
    bar.set_ticks(ticks, labels=[format_size(tick) for tick in ticks])
    bar.ax.yaxis.set_minor_locator(NullLocator())
    return figure


@picture
def links_picture(cluster: Cluster, busy: Floats) -> Figure:
    """A map for each tier and kind of link. `busy` is each link's share of the plan's time."""
    cables, machine = cluster.machine.cables, cluster.machine
    in_host = np.minimum(cables.a, cables.b) < machine.first_switch
    first, sort = group_rows(~in_host, cables.tier, cables.kind)
    groups = [np.flatnonzero(sort == index) for index in range(len(first))]
    sides = [_sides(cluster, group) for group in groups]
    heights = [0.1 + min(0.24 * len(rows.names), 4.0) for rows, _ in sides]
    figure = Figure((WIDTH_INCHES, sum(heights) + 0.6 * len(groups) + 0.9))
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    percent = 100 * busy.reshape(-1, 2).max(axis=1)
    for axes, group, (rows, columns) in zip(panels, groups, sides, strict=True):
        image = _draw_links(axes, rows, columns, percent[group], cables.gbs[group] == 0, percent.max())
        name = LinkKind(cables.kind[group[0]]).name.lower()
        if not in_host[group[0]]:
            name += ", between switches"
        ends = dict.fromkeys(f"{end:.0f}%" for end in (percent[group].min(), percent[group].max()))
        axes.set_title(f"{name}: {counted(len(group), 'link')}, busy {' to '.join(ends)}")
    bar = figure.colorbar(
        image, ax=panels, location="bottom", pad=0.1 / len(groups), aspect=40, shrink=0.5, format="{x:g}%"
    )
    bar.set_label("Predicted share of the plan's time that the link is busy; darkest is the busiest")
    return figure


def _sides(cluster: Cluster, group: Ints) -> tuple[_Side, _Side]:
    """Nodes against the places in a node; for other cables, one end against the other."""
    machine, parts = cluster.machine, cluster.machine.node.names
    both = np.array([machine.cables.a[group], machine.cables.b[group]])
    place = np.where(both < machine.first_switch, both % len(parts), both)  # a domain's switch is in one node
    near, far = np.take_along_axis(both, place.argsort(axis=0, kind="stable"), axis=0)
    if len(machine.hosts) == 1 or near[0] >= machine.first_switch:
        ends = (np.unique(end, return_inverse=True) for end in (far, near))
        rows, columns = (([machine.vertex_name(v) for v in kept.tolist()], at) for kept, at in ends)
        return _pooled(*rows, _MAX_ROWS), _pooled(*columns, _MAX_COLUMNS)
    host, part = np.divmod(near, len(parts))
    other = np.where(far < machine.first_switch, far % len(parts), -1)
    first, row = group_rows(other, part)
    places = [parts[part[at]] + (f" \u2013 {parts[other[at]]}" if other[at] >= 0 else "") for at in first]
    return _pooled(places, row, _MAX_ROWS), _pooled(list(machine.hosts), host, _MAX_COLUMNS)


def _pooled(names: list[str], position: Ints, most: int) -> _Side:
    per_cell = -(-len(names) // most)
    return _Side(position // per_cell, [label(name, 20) for name in names[::per_cell]])


def _draw_links(
    axes: Axes, rows: _Side, columns: _Side, percent: Floats, dead: Bools, most: float
) -> AxesImage:
    grid = np.full((len(rows.names), len(columns.names)), np.nan)
    np.fmax.at(grid, (rows.cell[~dead], columns.cell[~dead]), percent[~dead])
    image = axes.imshow(grid, _HEAT, vmin=0, vmax=most, aspect="auto", interpolation="none")
    axes.plot(columns.cell[dead], rows.cell[dead], "X", color=RED, markeredgecolor="white", markersize=8)
    if max(grid.shape) <= _NUMBERED:
        for row, column in np.argwhere(~np.isnan(grid)):
            colour = "white" if grid[row, column] > most / 2 else INK
            axes.text(column, row, f"{grid[row, column]:.0f}", ha="center", va="center", color=colour, size=8)
    across = 90 // (2 + max(map(len, columns.names)))
    for axis, side, most in ((axes.xaxis, columns, across), (axes.yaxis, rows, 16)):
        step = -(-len(side.names) // most)
        axis.set_ticks(range(0, len(side.names), step), side.names[::step], size=8)
    axes.spines[:].set_visible(True)
    return image
