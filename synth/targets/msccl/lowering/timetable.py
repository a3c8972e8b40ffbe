"""Puts all slices of all tasks in one order that every rank follows, which is why none waits in a circle."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from synth.arrays import Bools, Floats, Ints, positions_within, ranges, row_keys, sort_order
from synth.targets.msccl.lowering.lanes import Stages
from synth.targets.msccl.lowering.parameters import Parameters
from synth.targets.msccl.lowering.tasks import Tasks
from synth.targets.msccl.lowering.values import LAND


@dataclass(frozen=True, eq=False)
class Timetable:
    """Tables of [slice, task]. A job comes after all that it needs, and no two of a stage come at once."""

    time: Ints
    turn: Ints  # the lanes of its stage take turns


def make_timetable(tasks: Tasks, stages: Stages, width: Ints, parameters: Parameters) -> Timetable:
    """With a lag, a lane that serves several steps starts further slices while the first are under way.

    Without one, it takes each slice through all its steps, so that they are neighbours and can fuse.
    """
    slices = np.arange(parameters.slices, dtype=np.int32)[:, None]
    side_by_side = np.minimum(-(-width // stages.abreast), len(slices))
    lag = parameters.lag * int(side_by_side[~stages.local].max(initial=1))
    time = row_keys(_numbered(tasks.step, tasks.phase), stages.round)
    time = (slices + lag * _numbered(tasks.step, tasks.phase >= LAND)) * (int(time.max()) + 1) + time
    if parameters.paced:
        return _paced(tasks, stages, width, time)
    by_round = (stages.strands < stages.jobs) & (width <= stages.strands * len(slices))
    job = np.where(by_round[stages.of_task], stages.round, stages.turn)
    return Timetable(time, job * len(slices) + slices)


def end_times(tasks: Tasks, time: Ints, lane: Ints, patient: Bools) -> tuple[Ints, Ints]:
    """When each task is sent, and when it is received: after the sends of its time, so that they cross.

    A `patient` receive is put off until the next send on its lane, unless its result is needed sooner.
    A block that sends and receives then has one message under way while it stores the next.
    """
    sent = 4 * time  # with room for a receive that was put off, then a prompt one, then a hurried one
    received = (sent + 2).ravel()
    if patient.any():
        order = sort_order(lane[:, patient].ravel(), time[:, patient].ravel())
        rows = np.flatnonzero(np.broadcast_to(patient, time.shape))[order]
        followed = np.diff(lane.ravel()[rows]) == 0
        received[rows[:-1][followed]] = sent.ravel()[rows[1:][followed]] + 1
        needed = np.arange(len(time))[:, None] * len(tasks) + tasks.awaited
        np.minimum.at(received, needed.ravel(), sent[:, tasks.waiter].ravel() - 1)
    return sent, received.reshape(time.shape)


def _numbered(*columns: Ints | Bools) -> Ints:
    """0, 1, ... for the distinct rows of sorted columns."""
    numbers: Ints = np.cumsum(np.diff(row_keys(*columns), prepend=-1) != 0) - 1
    return numbers


def _paced(tasks: Tasks, stages: Stages, width: Ints, urgency: Ints) -> Timetable:
    """List scheduling, for connections that serve many steps of unlike routes.

    A tick is one job on the longest lane. In each, every stage starts an equal part of its load, taking the
    most urgent jobs whose operands should have come. So no lane waits with ready work behind it.
    """
    leaders, job, slices = np.flatnonzero(tasks.leads), np.cumsum(tasks.leads) - 1, len(urgency)
    order = sort_order(np.tile(stages.of_task[leaders], slices), urgency[:, leaders].ravel())
    place = np.argsort(order).reshape(slices, -1)
    stage = stages.of_task[leaders[order % len(leaders)]]
    load = np.add.reduceat(tasks.load, leaders)[order % len(leaders)]
    waiter, awaited = (place[:, job[end]].ravel() for end in (tasks.waiter, tasks.awaited))
    lanes = np.where(width > 0, width, stages.jobs * slices)
    ticks = np.ceil(stages.jobs * slices / lanes).max()
    lane_load = (stages.load * slices / lanes).max() / ticks
    rate = np.where(
        stages.local, lanes * np.maximum(lane_load, stages.load / stages.jobs), stages.load * slices / ticks
    )
    start = _start_ticks(
        stage, load, rate, np.ceil(load / lane_load - 0.01).astype(np.int64), waiter, awaited
    )
    turn = np.empty_like(start)
    turn[sort_order(stage, start)] = positions_within(np.bincount(stage))
    return Timetable(start[place][:, job] * (int(urgency.max()) + 1) + urgency, turn[place][:, job])


def _start_ticks(stage: Ints, load: Floats, rate: Floats, delay: Ints, waiter: Ints, awaited: Ints) -> Ints:
    """Jobs are sorted by stage and urgency. A stage starts `rate` of their load in each tick."""
    waiter = waiter[np.argsort(awaited, kind="stable")]
    waiters, missing = (np.bincount(end, minlength=len(stage)) for end in (awaited, waiter))
    first_waiter = np.cumsum(waiters) - waiters
    start, earliest = np.zeros((2, len(stage)), np.int64)
    queue, credit, tick = np.flatnonzero(missing == 0), np.zeros(len(rate)), 0
    while len(queue):
        credit = np.minimum(credit, 0) + rate
        due = np.flatnonzero(earliest[queue] <= tick)
        ready = queue[due]
        ahead = np.cumsum(load[ready]) - load[ready]
        taken = ahead - ahead[np.searchsorted(stage[ready], stage[ready])] < credit[stage[ready]] - 1e-9
        started = ready[taken]
        start[started] = tick
        credit -= np.bincount(stage[started], load[started], len(rate))
        freed = waiter[ranges(first_waiter[started], waiters[started])]
        np.maximum.at(earliest, freed, np.repeat(tick + np.maximum(delay[started], 1), waiters[started]))
        np.subtract.at(missing, freed, 1)
        queue = np.sort(np.concatenate([np.delete(queue, due[taken]), freed[missing[freed] == 0]]))
        queue, tick = queue[np.diff(queue, prepend=-1) != 0], tick + 1
    return start
