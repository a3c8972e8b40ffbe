"""Deals tasks out to lanes, and gives each lane a channel and its thread blocks.

A *stage* is the tasks between two ranks, or within one, in some neighbouring steps. It runs on one or more
*lanes*. A lane between ranks is a connection, with a block at each end; one within a rank is a block.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Floats, Ints, group_rows, positions_within, row_keys, sort_order
from synth.protocols import FIFO_DEPTH
from synth.targets.msccl.lowering.layout import Far
from synth.targets.msccl.lowering.parameters import CallLimits, Parameters, Sharing
from synth.targets.msccl.lowering.tasks import Tasks
from synth.targets.msccl.program import NONE, Blocks


@dataclass(frozen=True, eq=False)
class Stages:
    """One row per stage, sorted by sender, receiver and time."""

    sender: Ints
    receiver: Ints
    when: Ints  # orders stages by their first step and phase, and then by distance
    far: Bools  # it crosses the network
    pair: Ints  # numbers the pairs of ranks
    jobs: Ints
    tasks: Ints
    abreast: Ints  # the most jobs that it has in one step
    load: Floats  # in chunks sent
    longest: Ints  # its largest count
    of_task: Ints
    turn: Ints  # of each task: the place of its job in its stage
    round: Ints  # of each task: the same within its step

    def __len__(self) -> int:
        return len(self.sender)

    @property
    def local(self) -> Bools:
        local: Bools = self.sender == self.receiver
        return local

    @property
    def strands(self) -> Ints:
        """The jobs that are dealt out per slice. Over many steps a slice keeps its lane, as relays expect."""
        return np.where(self.jobs >= 2 * self.abreast, self.abreast, self.jobs)


def find_stages(tasks: Tasks, most: int, ranks: int, far: Far) -> Stages:
    """Group the steps of each pair of ranks into at `most` so many stages."""
    first, moment = group_rows(tasks.sender, tasks.receiver, tasks.step)
    _, pair = group_rows(tasks.sender[first], tasks.receiver[first])
    moments = np.bincount(pair)
    part = positions_within(moments) * np.minimum(moments, most)[pair] // moments[pair]
    opening, stage_of_moment = group_rows(pair, part)
    stage, start = stage_of_moment[moment].astype(np.int32), first[opening]
    jobs_in_moment = np.bincount(moment, tasks.leads).astype(np.int32)
    jobs = np.add.reduceat(jobs_in_moment, opening)
    order = np.argsort(moment, kind="stable")
    job = np.empty(len(tasks), np.int32)
    job[order] = np.cumsum(tasks.leads[order]) - 1
    longest = np.zeros(len(start), np.int32)
    np.maximum.at(longest, stage, tasks.count)
    return Stages(
        tasks.sender[start],
        tasks.receiver[start],
        row_keys(tasks.step[start], tasks.phase[start], (tasks.receiver - tasks.sender)[start] % ranks),
        far(tasks.sender[start], tasks.receiver[start]),
        pair[opening],
        jobs,
        tasks=np.bincount(stage),
        abreast=np.maximum.reduceat(jobs_in_moment, opening),
        load=np.bincount(stage, tasks.load).astype(float),
        longest=longest,
        of_task=stage,
        turn=job - job[start][stage],
        round=job - job[first][moment],
    )


@dataclass(frozen=True, eq=False)
class Mates:
    """Of each stage: which blocks its two ends may share. Ends with the same key can, and NONE cannot."""

    sending: Ints
    receiving: Ints
    fuses: Bools  # its sends may be fused with the receives before them
    patient: Bools  # its receives may be put off until the next message is sent


def find_mates(
    tasks: Tasks, stages: Stages, parameters: Parameters, limits: CallLimits, chunk_bytes: int
) -> Mates:
    """Share blocks only where that cannot hang, with chunks of up to `chunk_bytes`.

    All blocks follow one order, in which a round's sends come before its receives. So a block that also
    receives is safe if each message fits its empty connection, and a step that is fused or put off
    is safe if two messages do.
    """
    longest = stages.longest * parameters.thickness.max()
    transfers = -(-longest // limits.runtime.chunks_per_transfer(parameters.protocol, chunk_bytes))
    depth = FIFO_DEPTH[parameters.protocol]
    safe = (transfers <= depth) & ~stages.local
    anyone = len(stages) if parameters.sharing is Sharing.ALL else NONE
    sending, receiving = np.where(safe, anyone, NONE), np.where(stages.local, NONE, anyone)
    if parameters.sharing is not Sharing.NONE:
        fed = np.flatnonzero(tasks.feeder != NONE)
        outgoing, incoming = stages.of_task[fed], stages.of_task[tasks.feeder[fed]]
        first, link = group_rows(outgoing, incoming)
        outgoing, incoming, relayed = outgoing[first], incoming[first], np.bincount(link)
        most = 2 * relayed >= np.maximum(stages.jobs[outgoing], stages.jobs[incoming])
        best = np.flatnonzero(most & safe[outgoing])
        best = best[sort_order(-relayed[best])]
        for side in (incoming, outgoing):
            best = best[np.sort(np.unique(side[best], return_index=True)[1])]
        sending[outgoing[best]] = receiving[incoming[best]] = incoming[best]
    roomy = (2 * transfers <= depth) & ~stages.local
    fusing = parameters.sharing is Sharing.RELAYS and limits.runtime.fuses
    return Mates(sending, receiving, roomy & fusing, roomy & (parameters.sharing is Sharing.ALL))


@dataclass(frozen=True, eq=False)
class Lanes:
    """How many lanes each stage has, and each lane's block at either end."""

    width: Ints
    sending: Ints
    receiving: Ints
    blocks: Blocks

    @property
    def most_blocks(self) -> int:
        return int(np.bincount(self.blocks.rank).max())


def open_lanes(
    stages: Stages, mates: Mates, least: Ints, parameters: Parameters, limits: CallLimits, ranks: int
) -> Lanes:
    """At `least` so many lanes for each stage, and more for the busiest, as far as blocks and channels go."""
    group, groups = _channel_groups(stages, limits, ranks)
    channels = np.bincount(stages.pair, least * ~stages.local).max(initial=0) * groups
    limits.require("channels", channels, limits.channels)
    allowed = budget = min(parameters.blocks, limits.blocks)
    while True:
        width = _widths(stages, mates, least, parameters, budget, limits.channels // groups)
        lanes = _assign_blocks(stages, mates, width, group, groups, ranks)
        if lanes.most_blocks <= allowed or np.array_equal(width, least):
            limits.require("thread blocks per GPU", lanes.most_blocks, limits.blocks)
            return lanes
        budget = min(budget - 1, budget * allowed // lanes.most_blocks)


def _channel_groups(stages: Stages, limits: CallLimits, ranks: int) -> tuple[Ints, int]:
    """A channel serves few peers, so stages are divided among groups of channels, by distance."""
    distance = np.unique((stages.receiver - stages.sender) % ranks, return_inverse=True)[1]
    pairs = np.flatnonzero((np.diff(stages.pair, prepend=-1) != 0) & ~stages.local)
    groups = 1
    while limits.runtime.peers_per_channel < max(
        np.bincount(end[pairs] * groups + distance[pairs] % groups).max(initial=0)
        for end in (stages.sender, stages.receiver)
    ):
        groups += 1
    return distance % groups, groups


def _widths(
    stages: Stages, mates: Mates, least: Ints, parameters: Parameters, blocks: int, channels: int
) -> Ints:
    """The lanes of each stage that make the busiest lane as light as these blocks and channels allow."""
    slices = parameters.slices
    items, most = stages.strands * slices, np.where(least > 0, stages.abreast * slices, 0)
    most = np.where(stages.far, np.minimum(most, min(parameters.far_lanes, channels)), most)
    ranks = int(max(stages.sender.max(), stages.receiver.max())) + 1
    per_item, remote = stages.load / stages.strands, ~stages.local
    connections = np.bincount(stages.pair, stages.load)[stages.pair]
    spare = channels - np.bincount(stages.pair, least)[stages.pair]
    most = np.where(remote, np.minimum(most, least + spare * stages.load // connections), most)

    def carrying(eighths: int) -> Ints:
        per_lane = np.maximum(1, eighths / 8 // per_item)
        width: Ints = np.maximum(least, np.minimum(most, np.ceil(items / per_lane))).astype(np.int64)
        return width

    def fits(width: Ints) -> bool:
        def total(rank: Ints, counted: Bools) -> Ints:
            return np.bincount(rank, width * counted, ranks)

        sends, receives = mates.sending != NONE, mates.receiving != NONE
        shared = np.maximum(total(stages.sender, sends), total(stages.receiver, receives))
        alone = total(stages.sender, remote & ~sends) + total(stages.receiver, ~receives)
        return bool((shared + alone).max() <= blocks)

    low, high = 0, int(8 * stages.load.max()) * slices + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(carrying(middle)) else (middle, high)
    return carrying(high)


def _assign_blocks(stages: Stages, mates: Mates, width: Ints, group: Ints, groups: int, ranks: int) -> Lanes:
    """Pair the ends that may share, on each rank and channel, in the order in which they start."""
    stage = np.repeat(np.arange(len(stages)), width)
    remote = ~stages.local[stage]
    pair, sender, receiver = stages.pair[stage], stages.sender[stage], stages.receiver[stage]
    channel = ((np.arange(len(stage)) - np.searchsorted(pair, pair)) * groups + group[stage]) * remote
    rank, channel = np.concatenate([receiver, sender[remote]]), np.concatenate([channel, channel[remote]])
    key = np.concatenate([mates.receiving[stage], mates.sending[stage[remote]]])
    sends = np.arange(len(rank)) >= len(stage)
    key = np.where(key == NONE, len(stages) + 1 + np.arange(len(key)), key)
    stage = np.concatenate([stage, stage[remote]])
    _, side = group_rows(rank, channel, key, sends)
    order = sort_order(side, stages.when[stage])
    place = np.empty_like(order)
    place[order] = positions_within(np.bincount(side))
    idle = np.setdiff1d(np.arange(ranks), rank)  # the runtime cannot launch a rank without a block
    rank, channel = np.concatenate([rank, idle]), np.concatenate([channel, 0 * idle])
    first, block = group_rows(rank, channel, np.concatenate([key, idle]), np.concatenate([place, idle]))
    receiving, sending = block[: len(remote)], block[: len(remote)].copy()
    sending[remote] = block[len(remote) : len(key)]
    send, recv = np.full((2, len(first)), NONE, np.int32)
    send[sending[remote]], recv[receiving[remote]] = receiver[remote], sender[remote]
    return Lanes(width, sending, receiving, Blocks(rank[first], send, recv, channel[first]))
