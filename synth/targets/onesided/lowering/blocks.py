"""Tasks go to thread blocks, which run them level by level. So no cycle of waits can form."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from synth.errors import LimitError
from synth.targets.onesided.lowering.options import Abilities, Parameters
from synth.targets.onesided.lowering.signalling import DraftBlock, Signalling, in_batches
from synth.targets.onesided.lowering.tasks import Task
from synth.targets.onesided.program import (
    Block,
    Move,
    Program,
    Send,
    Sync,
)

_OPS_PER_LEVEL = 6  # the usual waits, signals and meetings


def assemble(frame: Program, tasks: list[Task], abilities: Abilities, parameters: Parameters) -> Program:
    """A block's channels depend on its peers' blocks. So blocks are thinned out until all fit."""
    tasks = _with_relays(tasks, abilities.fan)
    strands = _strands(frame, tasks, parameters)
    for fill in (1, 0.75, 0.5, 0.25, 0):
        block_of = _pack(frame, tasks, strands, abilities, fill)
        program = Signalling(frame, tasks, block_of, abilities.fan).program()
        if program.blocks > abilities.blocks:
            raise LimitError(
                f"The limit on thread blocks is {abilities.blocks} here, and this plan needs "
                f"{program.blocks}. Try another algorithm, or --target torch."
            )
        if all(
            _fits(rank, block, abilities) for rank, own in enumerate(program.ranks) for block in own.blocks
        ):
            return program
    raise LimitError(
        f"One step of this plan needs more than the limit of {abilities.ops_per_block} operations or "
        f"{abilities.channels_per_block} channels in a block. Try another algorithm, or --target torch."
    )


def _with_relays(tasks: list[Task], fan: int) -> list[Task]:
    """A port's signal reaches one block, and no block has channels to very many peers. Relays help out."""
    followers: dict[Task, list[Task]] = defaultdict(list)
    relays = []
    for task in tasks:
        task.level *= 3  # which leaves room for relays on both sides
        for other, by_packets in task.after.items():
            if not by_packets and (other.port or other.rank != task.rank):
                followers[other].append(task)
    for task, waiting in followers.items():
        if task.port:
            rank = task.targets[0].rank
            groups: list[Sequence[Task]] = [waiting] * (len(waiting) > 1 or waiting[0].rank != rank)
        else:
            groups, rank = in_batches(waiting, fan) if len(waiting) > 2 * fan else [], task.rank
        for group in groups:
            relays.append(Task(rank, task.level + 1, after={task: False}))
            for follower in group:
                follower.after[relays[-1]] = follower.after.pop(task)
    for task in tasks:
        awaited = [
            other for other, by_packets in task.after.items() if not by_packets and other.rank != task.rank
        ]
        for group in in_batches(awaited, fan) if len(awaited) > 2 * fan else ():
            relays.append(
                Task(task.rank, task.level - 1, after={other: task.after.pop(other) for other in group})
            )
            task.after[relays[-1]] = False
    return sorted(tasks + relays, key=lambda task: task.level)


def _strands(frame: Program, tasks: list[Task], parameters: Parameters) -> dict[Task, tuple[int, int]]:
    """A strand's tasks share a block if they fit. A rank starts with the next: none is everyone's first."""
    stages: dict[tuple[int, int, bool], list[Task]] = defaultdict(list)
    for task in tasks:
        stages[task.rank, task.level, task.port].append(task)
    work = {
        key: sum(span.size for task in own for span in task.sources + task.targets)
        for key, own in stages.items()
    }
    most, ranks, strands = max(work.values(), default=1), len(frame.ranks), {}
    for (rank, level, port), own in stages.items():
        own.sort(
            key=lambda task: max(
                ((span.rank - rank) % ranks for span in task.sources + task.targets), default=0
            )
        )
        width = parameters.spread
        if frame.pipelined:
            width = 1 if port else max(1, math.ceil(width * work[rank, level, port] / most))
        role = (2 * ((level + 2) // 3) + port) * frame.pipelined
        strands.update(
            {task: (role, (number + port * (width - 1)) % width) for number, task in enumerate(own)}
        )
    return strands


def _pack(
    frame: Program, tasks: list[Task], strands: dict[Task, tuple[int, int]], abilities: Abilities, fill: float
) -> dict[Task, DraftBlock]:
    """Fills one block of a strand after the other, up to this share of its limits."""
    partners: dict[Task, set[object]] = defaultdict(set)
    for task in tasks:
        for other, by_packets in task.after.items():
            if other.rank != task.rank and (other.port or not by_packets or not frame.double_buffered):
                partners[task].add((other.rank, strands[other]))
                partners[other].add((task.rank, strands[task]))
    block_of = {}
    state: dict[object, tuple[DraftBlock, int, set[object], set[object]]] = {}
    for task in sorted(strands, key=lambda task: task.level):
        strand = task.rank, strands[task]
        block, ops, channels, buffers = state.get(strand) or (DraftBlock(task.rank), 0, set(), set())
        remote: set[object] = {span[:2] for span in task.sources + task.targets if span.rank != task.rank}
        own_ops = 1
        if task.port:
            own_ops = len(task.sources) if frame.packet_chunks else 1 + len(task.sources) // abilities.fan
        ops += own_ops + _OPS_PER_LEVEL * (task.level not in block.tasks) * (
            not frame.packet_chunks or task.port
        )
        channels, buffers = channels | partners[task], buffers | remote
        crowded = max(len(channels), len(buffers)) > fill * abilities.channels_per_block
        if block.tasks and (
            crowded or ops + _OPS_PER_LEVEL * (1 + frame.slots) > fill * abilities.ops_per_block
        ):
            block, ops, channels, buffers = (
                DraftBlock(task.rank),
                own_ops + _OPS_PER_LEVEL,
                partners[task],
                remote,
            )
        block.tasks[task.level].append(task)
        block_of[task], state[strand] = block, (block, ops, channels, buffers)
    return block_of


def _fits(rank: int, block: Block, abilities: Abilities) -> bool:
    channels, buffers = set(), set()
    for op in block.ops:
        if isinstance(op, Move | Send):
            buffers |= {
                (isinstance(op, Send), *span[:2])
                for span in op.sources + op.targets
                if 0 <= span.rank != rank
            }
        if not isinstance(op, Move | Sync):
            channels |= {channel for channel in op.channels if channel.peer != rank}
    counts = [
        *Counter(each.port for each in channels).values(),
        *Counter(each[0] for each in buffers).values(),
    ]
    return (
        len(block.ops) <= abilities.ops_per_block and max(counts, default=0) <= abilities.channels_per_block
    )
