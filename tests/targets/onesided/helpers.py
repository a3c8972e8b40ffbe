"""Runtimes and parameters, drawn at random."""

import numpy as np

from synth.collective import Collective
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.targets.onesided.lowering import Abilities, Parameters
from synth.targets.onesided.verifier import verify

ANYTHING = Abilities(1000, ports=True, switch=True)
NARROW = Abilities(
    1000,
    ports=True,
    switch=True,
    double_buffers=False,
    any_move=False,
    ops_per_block=64,
    channels_per_block=16,
    fan=8,
)


def faults(program):
    return "\n".join(str(finding) for finding in verify(program, same_bits=True))


def nodes_of(per_node):
    return lambda a, b: a // per_node != b // per_node


def random_parameters(rng, any_move):
    def pick(*options):
        return options[rng.integers(len(options))]

    if rng.random() < 0.3:
        return Parameters(packets=True, spread=pick(1, 1, 2, 5))
    pipelined = pick(False, True)
    pulls = pick(False, True), any_move and pick(False, True)
    return Parameters(False, *pulls, pick(1, 1, 2, 5), pipelined, pick(0, 1, 2, 3) * pipelined)


def two_shot(ranks, switched=False, kind=Kind.ALLREDUCE):
    """Every rank sums one chunk, and hands it to all; or one half of that."""
    owner, other = np.nonzero(~np.eye(ranks, dtype=bool))
    sums, copies = (
        Moves.of(0, other, owner, owner, True, switched),
        Moves.of(1, owner, other, owner, False, switched),
    )
    parts = {Kind.ALLREDUCE: [sums, copies], Kind.REDUCESCATTER: [sums], Kind.ALLGATHER: [copies]}[kind]
    return Schedule.whole(
        "two-shot", Collective(kind, ranks, ranks if kind is Kind.ALLREDUCE else 1), Moves.join(parts)
    )


def one_shot(ranks):
    src, dst = np.nonzero(~np.eye(ranks, dtype=bool))
    return Schedule.whole("one-shot", Collective(Kind.ALLREDUCE, ranks), Moves.of(0, src, dst, 0, True))
