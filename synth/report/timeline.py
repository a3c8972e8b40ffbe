"""When the thread blocks of one rank work and when they wait."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from synth.arrays import Floats, Ints
from synth.costmodel.rates import protocol_rates
from synth.report.drawing import BLUE, GREEN, GREY, ORANGE, PALE, PURPLE, SKY, WIDTH_INCHES, picture
from synth.targets.msccl.pricing.formula import program_launch_us
from synth.targets.msccl.pricing.layout import lay_out
from synth.targets.msccl.pricing.simulator import simulate
from synth.targets.msccl.pricing.walk import first_iteration, step_costs
from synth.targets.msccl.pricing.work import durations
from synth.targets.msccl.program import NONE, SENDS, Op, Program
from synth.topology.model import Cluster

MAX_SIMULATED_TRANSFERS = 150_000  # about ten seconds

_ACTIVITIES = {
    "send": (BLUE, (Op.S,)),
    "receive": (SKY, (Op.R,)),
    "receive and pass on": (GREEN, (Op.RCS,)),
    "receive and reduce": (ORANGE, (Op.RRC,)),
    "reduce and pass on": (PURPLE, (Op.RRS, Op.RRCS)),
    "copy or reduce locally": (GREY, (Op.CPY, Op.RE)),
}
_MAX_OUTLINED = 1500  # more bars than this are drawn as pixels


@dataclass(frozen=True, eq=False)
class Spans:
    """Columns, for all ranks."""

    program: Program
    block: Ints
    op: Ints
    start_us: Floats
    end_us: Floats
    launch_us: float
    iterations: int
    simulated: bool  # if not, these are only the sends of the first iteration, as the formula times them

    @property
    def last_rank(self) -> int:
        return int(self.program.blocks.rank[self.block[self.end_us.argmax()]])


def spans_of(cluster: Cluster, program: Program, size_bytes: int) -> Spans:
    layout, rates = lay_out(cluster, program), protocol_rates(cluster, program.protocol)
    work, launch_us = layout.work, program_launch_us(cluster, program, "stream")
    iterations = math.ceil(size_bytes / program.buffer_length / work.payload_bytes)
    chunk_bytes = np.array([min(size_bytes / program.buffer_length, work.payload_bytes)])
    took = durations(work, rates, chunk_bytes)
    if iterations * np.maximum(took.transfers, 1)[work.shape].sum() <= MAX_SIMULATED_TRANSFERS:
        run = simulate(cluster, program, size_bytes)
        block, op = program.steps.block[run.step], program.steps.op[run.step]
        return Spans(program, block, op, run.start_us, run.end_us, launch_us, iterations, True)
    clocks = first_iteration(layout, step_costs(cluster, layout, rates, took, chunk_bytes))
    start_us, end_us = (times[:-1, 0] + launch_us for times in (clocks.departed, clocks.sent))
    block, op = layout.block[SENDS[work.shapes.op[layout.shape]]], work.shapes.op[layout.send_shape]
    return Spans(program, block, op, start_us, end_us, launch_us, iterations, False)


@picture
def timeline_picture(spans: Spans) -> Figure:
    program, rank = spans.program, spans.last_rank
    own = program.blocks.rank[spans.block] == rank
    blocks = np.unique(spans.block[own])
    figure = Figure((WIDTH_INCHES, 1.2 + min(0.22 * len(blocks), 4.6)))
    axes = figure.subplots()
    axes.axvspan(0, spans.launch_us, color=PALE, label="launch")
    for name, (colour, ops) in _ACTIVITIES.items():
        if len(rows := np.flatnonzero(own & np.isin(spans.op, ops))):
            x = np.array([spans.start_us[rows], spans.end_us[rows]])[[0, 1, 1, 0]]
            y = np.searchsorted(blocks, spans.block[rows]) + np.array([[-0.38], [-0.38], [0.38], [0.38]])
            bars = PolyCollection(list(np.transpose([x, y])), facecolor=colour, label=name)
            is_dense = own.sum() > _MAX_OUTLINED or len(rows) > 100 * len(np.unique(spans.block[rows]))
            bars.set(edgecolor=colour if is_dense else "white", linewidth=0.3, rasterized=is_dense)
            axes.add_collection(bars)
    named = range(0, len(blocks), -(-len(blocks) // 30))
    axes.set_yticks(named, [_block_name(program, blocks[row]) for row in named], size=8)
    axes.set(xlim=(0, 1.01 * spans.end_us[own].max()), ylim=(len(blocks) - 0.4, -0.6))
    axes.set_xlabel("Predicted time (\u00b5s)")
    axes.grid(axis="x")
    figure.legend(loc="outside upper right", ncols=7, handlelength=1, columnspacing=1.2, fontsize=8)
    return figure


def _block_name(program: Program, block: int) -> str:
    peers = (("from", program.blocks.recv[block]), ("to", program.blocks.send[block]))
    ends = " ".join(f"{way} {peer}" for way, peer in peers if peer != NONE)
    return f"block {program.blocks.id[block]}: {ends or 'local'}"
