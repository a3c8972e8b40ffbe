"""A program's steps in waves, and which of its sends share a link. No constant enters here."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Floats, Ints, group_rows
from synth.protocols import FIFO_DEPTH
from synth.targets.msccl.execution import execute
from synth.targets.msccl.pricing.work import Work, hangs, work_of
from synth.targets.msccl.program import NONE, SENDS, Program
from synth.topology.model import Cluster


@dataclass(frozen=True, eq=False)
class Crowds:
    """The sends of one stage on one link are a crowd: they share the link, and end together.

    A send's stage is the most sends that must precede it. Each send is counted on two links: its port,
    and the busiest other link of its path.
    """

    of_send: Ints  # [2, send]
    link: Ints  # of each crowd: a position in `routes.links`
    chunks: Floats
    messages: csr_array  # [crowd, shape]: the steps whose transfers leave through the link


@dataclass(frozen=True, eq=False)
class Layout:
    """Steps sorted by wave: each depends only on earlier waves. In a wave, those that send come last."""

    work: Work
    waves: list[tuple[slice, slice]]  # each wave's steps, and its sends
    block: Ints
    shape: Ints
    releaser: Ints  # a step, or NONE
    sender: Ints  # a send, or NONE
    credit: Ints  # of each send: the send that must be received to make room for it, or NONE
    send_flow: Ints
    send_shape: Ints
    send_stage: Ints
    crowds: Crowds


def lay_out(cluster: Cluster, program: Program, queue_pairs: int = 1) -> Layout:
    work = work_of(cluster, program, queue_pairs)
    depth = FIFO_DEPTH[program.protocol]
    wave = execute(program, work.matching, depth=depth).wave
    if np.any(wave < 0):
        raise hangs("its steps wait for each other in a circle")
    sends = SENDS[program.steps.op]
    key = 2 * wave.astype(np.int32) + sends
    order = np.argsort(key.astype(np.uint16) if key.max(initial=0) < 1 << 16 else key, kind="stable")
    counts = np.bincount(key, minlength=2 * int(wave.max(initial=0)) + 2).reshape(-1, 2)
    spans = list(zip(_slices(counts.sum(axis=1)), _slices(counts[:, 1]), strict=True))

    sending = order[sends[order]]
    step_place, send_place = np.full((2, len(order) + 1), NONE, np.int32)
    step_place[order], send_place[sending] = np.arange(len(order)), np.arange(len(sending))
    block, shape = program.steps.block[order], work.shape[order].astype(np.int32)
    releaser = step_place[work.matching.releaser[order]]
    sender = send_place[work.matching.sender[order]]
    flow, send_shape = work.flow[program.steps.block[sending]], work.shape[sending]
    stage = _stages(spans, block, releaser, sender, len(program.blocks))
    crowds = _crowds(cluster, work, stage, flow, send_shape)
    credit = send_place[_credits(program, depth)[sending]]
    return Layout(work, spans, block, shape, releaser, sender, credit, flow, send_shape, stage, crowds)


def _credits(program: Program, depth: int) -> Ints:
    """Of each step that sends: the send `depth` before it. A block's first look to the iteration before."""
    sends = np.flatnonzero(SENDS[program.steps.op])
    first = np.searchsorted(sends, program.first_step)
    block = program.steps.block[sends]
    start, count = first[block], np.diff(first)[block]
    credit = np.full(len(program.steps), NONE, np.int32)
    credit[sends] = np.where(
        count >= depth, sends[start + (np.arange(len(sends)) - start - depth) % count], NONE
    )
    return credit


def _slices(lengths: Ints) -> list[slice]:
    ends = np.cumsum(lengths).tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _stages(spans: list[tuple[slice, slice]], block: Ints, releaser: Ints, sender: Ints, blocks: int) -> Ints:
    """Of each send."""
    after_block, after_step = np.zeros(blocks, np.int32), np.zeros(len(block) + 1, np.int32)
    after_send = np.zeros(spans[-1][1].stop + 1, np.int32)
    for steps, sends in spans:
        before = np.maximum(after_step.take(releaser[steps]), after_send.take(sender[steps]))
        np.maximum(before, after_block.take(block[steps]), out=before)
        sending = before[len(before) - (sends.stop - sends.start) :]
        sending += 1
        after_send[sends] = sending
        after_step[steps] = after_block[block[steps]] = before
    return after_send[:-1] - 1


def _crowds(cluster: Cluster, work: Work, stage: Ints, flow: Ints, shape: Ints) -> Crowds:
    link, load, messages = _tight_links(cluster, work)
    link = link[:, flow]
    first, crowd = group_rows(np.tile(stage, 2), link.ravel())
    chunks = np.bincount(crowd, (load[:, flow] * work.shapes.count[shape]).ravel()).astype(float)
    of_send = crowd.reshape(2, -1).astype(np.int32)
    counted = csr_array((messages[flow], (of_send[0], shape)), (len(first), len(work.shapes.op)))
    return Crowds(of_send, link.ravel()[first], chunks, counted)


def _tight_links(cluster: Cluster, work: Work) -> tuple[Ints, Floats, Floats]:
    """[2, flow]: the busiest port and other link, and the load there. Then the port's messages."""
    load, messages = work.routes.load, work.routes.messages
    if not load.nnz:
        return np.zeros((2, 0), np.int64), np.zeros((2, 0)), np.zeros(0)
    busy = (work.flow_chunks @ load / cluster.rates_gbs[work.routes.links])[load.indices]
    flow = np.repeat(np.arange(load.shape[0]), np.diff(load.indptr))
    last = load.indptr[1:] - 1
    port = np.lexsort((busy, messages.data > 0, flow))[last]
    busy[port] = -1
    other = np.lexsort((busy, flow))[last]
    entries = np.array([port, other])
    return (
        load.indices[entries],
        load.data[entries] * [np.ones(len(port)), other != port],
        messages.data[port],
    )
