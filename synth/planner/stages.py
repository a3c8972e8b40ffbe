"""A schedule in a few lines: what happens over which links, in which order."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from synth.arrays import group_rows
from synth.costmodel.dense import flows_of
from synth.schedule import Schedule
from synth.schedule.phased import PhasedSchedule
from synth.topology.model import Cluster, LinkKind
from synth.units import counted

_SAMPLE = 256  # pairs that tell what kind of link a phase uses


@dataclass(frozen=True)
class Stage:
    """Successive steps that do the same over one kind of link. Counts are the most of any rank and step."""

    first_step: int
    last_step: int
    link: str
    reduces: bool
    peers: int
    chunks_per_transfer: int

    def __str__(self) -> str:
        steps = f"step {self.first_step + 1}"
        if self.last_step > self.first_step:
            steps = f"steps {self.first_step + 1}-{self.last_step + 1}"
        peers = counted(self.peers, "peer")
        chunks = f"up to {self.chunks_per_transfer} chunks" if self.chunks_per_transfer > 1 else "1 chunk"
        return f"{steps}: {'reduce' if self.reduces else 'send'} over {self.link} to {peers}, {chunks} each"


def stages_of(cluster: Cluster, schedule: Schedule) -> tuple[Stage, ...]:
    if isinstance(schedule, PhasedSchedule):
        return _phases_of(cluster, schedule)
    moves = schedule.by_sender
    if not len(moves):
        return ()
    first, transfer = moves.transfers()
    moves, chunks = moves[first], np.bincount(transfer)
    pairs, pair = group_rows(moves.src, moves.dst)
    kind = cluster.paths(moves.src[pairs], moves.dst[pairs]).kind[pair]
    step = np.unique(moves.step, return_inverse=True)[1]
    heads, stage = group_rows(step, kind, moves.reduces)
    sender = group_rows(stage, moves.src)[1]
    peers, largest = np.zeros((2, len(heads)), np.int64)
    np.maximum.at(peers, stage, np.bincount(sender)[sender])
    np.maximum.at(largest, stage, chunks)
    columns = step[heads], kind[heads], moves.reduces[heads], peers, largest
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return _merged([Stage(at, at, LinkKind(link).name.lower(), *rest) for at, link, *rest in rows])


def _phases_of(cluster: Cluster, schedule: PhasedSchedule) -> tuple[Stage, ...]:
    flows, steps = flows_of(cluster, schedule), schedule.first_steps.tolist()
    stages = []
    for turn, backwards in enumerate(schedule.passes):
        for phase in np.unique(flows.phase).tolist():
            src, dst = flows.src[flows.phase == phase], flows.dst[flows.phase == phase]
            link = LinkKind(int(cluster.paths(src[:_SAMPLE], dst[:_SAMPLE]).kind.max())).name.lower()
            first, end = (
                (steps[-1] - steps[phase + 1], steps[-1] - steps[phase])
                if backwards
                else (turn * steps[-1] + each for each in steps[phase : phase + 2])
            )
            connections = None if flows.connections is None else flows.connections[flows.phase == phase]
            peers = np.rint(np.bincount(dst if backwards else src, connections).max())
            largest = flows.largest[flows.meeting[flows.phase == phase]].max()
            stages.append(Stage(first, end - 1, link, backwards, int(peers), int(largest)))
    return _merged(sorted(stages, key=lambda stage: stage.first_step))


def _merged(stages: list[Stage]) -> tuple[Stage, ...]:
    merged: list[Stage] = []
    latest: dict[tuple[str, bool], int] = {}
    for stage in stages:
        place = latest.get((stage.link, stage.reduces))
        if place is not None and (earlier := merged[place]).last_step + 1 == stage.first_step:
            merged[place] = replace(
                earlier,
                last_step=stage.last_step,
                peers=max(earlier.peers, stage.peers),
                chunks_per_transfer=max(earlier.chunks_per_transfer, stage.chunks_per_transfer),
            )
        else:
            latest[stage.link, stage.reduces] = len(merged)
            merged.append(stage)
    return tuple(sorted(merged, key=lambda stage: (stage.first_step, stage.last_step)))
