"""When the thread blocks of a program work, for drawing."""

from __future__ import annotations

import math

import numpy as np

from synth.costmodel.rates import protocol_rates
from synth.targets.msccl.pricing.formula import program_launch_us
from synth.targets.msccl.pricing.layout import lay_out
from synth.targets.msccl.pricing.simulator import simulate
from synth.targets.msccl.pricing.walk import first_iteration, step_costs
from synth.targets.msccl.pricing.work import durations
from synth.targets.msccl.program import NONE, SENDS, Program
from synth.targets.target import Timeline
from synth.topology.model import Cluster

_ACTIVITY = np.array([0, 1, 2, 3, 4, 4, 5, 5, NONE])  # of each `Op`


def timeline_of(cluster: Cluster, program: Program, size_bytes: int, max_transfers: int) -> Timeline:
    layout, rates = lay_out(cluster, program), protocol_rates(cluster, program.protocol)
    work, launch_us = layout.work, program_launch_us(cluster, program, "stream")
    iterations = math.ceil(size_bytes / program.buffer_length / work.payload_bytes)
    chunk_bytes = np.array([min(size_bytes / program.buffer_length, work.payload_bytes)])
    took = durations(work, rates, chunk_bytes)
    if simulated := bool(iterations * np.maximum(took.transfers, 1)[work.shape].sum() <= max_transfers):
        run = simulate(cluster, program, size_bytes)
        block, op = program.steps.block[run.step], program.steps.op[run.step]
        start_us, end_us = run.start_us, run.end_us
    else:
        clocks = first_iteration(layout, step_costs(cluster, layout, rates, took, chunk_bytes))
        start_us, end_us = (times[:-1, 0] + launch_us for times in (clocks.departed, clocks.sent))
        block, op = layout.block[SENDS[work.shapes.op[layout.shape]]], work.shapes.op[layout.send_shape]
    rank = int(program.blocks.rank[block[end_us.argmax()]])
    own = program.blocks.rank[block] == rank
    blocks, row = np.unique(block[own], return_inverse=True)
    names = [f"block {program.blocks.id[at]}: {program.blocks.peers_text(at) or 'local'}" for at in blocks]
    spans = start_us[own], end_us[own]
    return Timeline(rank, names, row, _ACTIVITY[op[own]], *spans, launch_us, iterations, simulated)
