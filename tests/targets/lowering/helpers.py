"""Random schedules, and random ways to lower them."""

import numpy as np

from synth.budget import Budget
from synth.collective import EVERY, Collective
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.schedule import Moves, Schedule
from synth.schedule.checker import check_schedule
from synth.targets.call import Call
from synth.targets.msccl.lowering import CallLimits, Lowerer, Parameters, Sharing

KINDS = [kind for kind in Kind if kind is not Kind.ALLTOALLV]


def chunks_per_chunk(parameters):
    return int(parameters.thickness.sum()) * parameters.parts


def lower(schedule, parameters=None, *, per_node=8, multiprocessors=108, size_bytes=None, **call):
    parameters = parameters or Parameters()
    size_bytes = size_bytes or schedule.collective.buffer_chunks * chunks_per_chunk(parameters) * 1024
    call = {"target": "msccl", "min_bytes": size_bytes, "max_bytes": 2 * size_bytes - 1, **call}
    limits = CallLimits(Call(size_bytes=size_bytes, **call), multiprocessors)
    return Lowerer(schedule, lambda a, b: a // per_node != b // per_node).lower(parameters, limits, Budget())


def schedule_of(kind, ranks, split, rows, root=0):
    moves = Moves.of(*np.array(rows, np.int64).reshape(-1, 5).T)
    schedule = Schedule.whole("test", Collective(kind, ranks, split, root), moves)
    check_schedule(schedule)
    return schedule


def random_parameters(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    return Parameters(
        protocol=pick(*Protocol),
        slices=pick(1, 1, 2, 3, 8),
        blocks=pick(0, 16, 108),
        stages=pick(1, 2, 64),
        lag=pick(0, 1, 3),
        paced=pick(False, True),
        parts=pick(1, 1, 1, 2),
        taper=pick(0, 0, 2, 7),
        far_lanes=pick(1, 32),
        count=pick(1, 2, 71),
        sharing=pick(*Sharing),
        buffered=pick(False, True),
        packed=pick(False, True),
        helpers=pick(False, True),
    )


def random_schedule(rng, kind):
    """Chunks often take the route of the one before, so that transfers have several."""
    ranks, split = int(rng.integers(1, 8)), int(rng.integers(1, 5))
    collective = Collective(kind, ranks, split, int(rng.integers(ranks)) if kind.rooted else 0)
    rows, seed, stickiness = [], 0, rng.choice([0.3, 0.9, 1])
    for chunk in range(collective.chunks):
        seed = seed if chunk and rng.random() < stickiness else rng.integers(1 << 30)
        origin, destination = (
            int(end(np.array(chunk))) for end in (collective.origin, collective.destination)
        )
        route = _route(np.random.default_rng(seed), ranks, origin, destination)
        rows += [(step, src, dst, chunk, reduces) for step, src, dst, reduces in route]
    return schedule_of(kind, ranks, split, rows, collective.root)


def _route(rng, ranks, origin, destination):
    if origin == destination == EVERY:
        return _allreduce(rng, ranks)
    if origin == EVERY:
        return _gather_sum(rng, list(range(ranks)), destination)
    if destination == EVERY:
        moves = _spread(rng, list(range(ranks)), origin, 0)
        if ranks > 1 and rng.random() < 0.2:  # a needless second delivery
            moves.append((ranks * 2, *rng.permutation(ranks)[:2], False))
        return moves
    relays = [rank for rank in rng.permutation(ranks)[: rng.integers(3)] if rank not in (origin, destination)]
    path = [origin, *relays, destination]
    return [
        (step, path[step], path[step + 1], False) for step in range(len(path) - 1) if origin != destination
    ]


def _spread(rng, members, root, start):
    ready, moves, shape = {root: start}, [], rng.integers(3)
    for rank in sorted(members, key=lambda rank: (rank - root) % (max(members) + 1)):
        if rank != root:
            parent = [root, list(ready)[-1], rng.choice(list(ready))][shape]
            step = ready[parent] + (shape == 2 and rng.integers(2))
            moves.append((step, parent, rank, False))
            ready[rank] = step + 1
    return moves


def _gather_sum(rng, members, root):
    moves = _spread(rng, members, root, 0)
    last = max((move[0] for move in moves), default=0)
    return [(last - step, dst, src, True) for step, src, dst, _ in moves]


def _allreduce(rng, ranks):
    """Groups sum onto their leaders, who all exchange their sums and hand the total back."""
    groups = np.array_split(
        rng.permutation(ranks), rng.choice([1, 1, min(2, ranks), ranks, (ranks + 1) // 2])
    )
    groups = [group.tolist() for group in groups]
    moves = [move for group in groups for move in _gather_sum(rng, group, group[0])]
    step = max((move[0] + 1 for move in moves), default=0)
    moves += [(step, a[0], b[0], True) for a in groups for b in groups if a is not b]
    return moves + [move for group in groups for move in _spread(rng, group, group[0], step + 1)]
