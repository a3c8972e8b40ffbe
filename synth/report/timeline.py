"""When the thread blocks of one rank work and when they wait."""

from __future__ import annotations

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from synth.report.drawing import BLUE, GREEN, GREY, ORANGE, PALE, PURPLE, SKY, WIDTH_INCHES, picture
from synth.targets.target import ACTIVITIES, Timeline

MAX_SIMULATED_TRANSFERS = 150_000  # about ten seconds

_COLOURS = dict(zip(ACTIVITIES, (BLUE, SKY, GREEN, ORANGE, PURPLE, GREY), strict=True))
_MAX_OUTLINED = 1500  # more bars than this are drawn as pixels


@picture
def timeline_picture(spans: Timeline) -> Figure:
    blocks = spans.blocks
    figure = Figure((WIDTH_INCHES, 1.2 + min(0.22 * len(blocks), 4.6)))
    axes = figure.subplots()
    axes.axvspan(0, spans.launch_us, color=PALE, label="launch")
    for activity, (name, colour) in enumerate(_COLOURS.items()):
        if len(rows := np.flatnonzero(spans.activity == activity)):
            x = np.array([spans.start_us[rows], spans.end_us[rows]])[[0, 1, 1, 0]]
            y = spans.block[rows] + np.array([[-0.38], [-0.38], [0.38], [0.38]])
            bars = PolyCollection(list(np.transpose([x, y])), facecolor=colour, label=name)
            is_dense = len(spans.block) > _MAX_OUTLINED or len(rows) > 100 * len(np.unique(spans.block[rows]))
            bars.set(edgecolor=colour if is_dense else "white", linewidth=0.3, rasterized=is_dense)
            axes.add_collection(bars)
    named = range(0, len(blocks), -(-len(blocks) // 30))
    axes.set_yticks(named, [blocks[row] for row in named], size=8)
    axes.set(xlim=(0, 1.01 * spans.end_us.max()), ylim=(len(blocks) - 0.4, -0.6))
    axes.set_xlabel("Predicted time (\u00b5s)")
    axes.grid(axis="x")
    figure.legend(loc="outside upper right", ncols=7, handlelength=1, columnspacing=1.2, fontsize=8)
    return figure
