from dataclasses import replace

import msgspec
import numpy as np
import pytest

from synth.errors import LimitError
from synth.kinds import Kind
from synth.targets.onesided.lowering import Parameters, lower
from synth.targets.onesided.program import SWITCH, Buffer, Move, Program, Signal, Wait
from tests.targets.lowering.helpers import KINDS, random_schedule
from tests.targets.onesided.helpers import (
    ANYTHING,
    NARROW,
    faults,
    nodes_of,
    one_shot,
    random_parameters,
    two_shot,
)


def ops(program):
    return [op for rank in program.ranks for block in rank.blocks for op in block.ops]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("abilities", [ANYTHING, NARROW], ids=["anything", "narrow"])
def test_any_schedule_lowers_in_any_way(kind, abilities):
    lowered = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        schedule, parameters = random_schedule(rng, kind), random_parameters(rng, abilities.any_move)
        runtime, far = replace(abilities, direct=seed % 3 == 0), nodes_of(rng.choice([1, 2, 3, 8]))
        try:
            program = lower(schedule, runtime, parameters, seed % 2 == 0, far)
        except LimitError:
            assert not abilities.any_move
            assert parameters.pull_sums or runtime.direct
        else:
            lowered += 1
            assert not faults(program)
    assert lowered > 20


@pytest.mark.parametrize("kind", [Kind.ALLREDUCE, Kind.ALLGATHER, Kind.REDUCESCATTER])
@pytest.mark.parametrize("abilities", [ANYTHING, replace(ANYTHING, direct=True), NARROW])
@pytest.mark.parametrize("parameters", [Parameters(), Parameters(spread=2, pipelined=True, slots=2)])
def test_switched_moves_go_through_the_switch(kind, abilities, parameters):
    program = lower(two_shot(5, True, kind), abilities, parameters, True)
    assert not faults(program)
    spans = [span for op in ops(program) if isinstance(op, Move) for span in op.sources + op.targets]
    assert any(span.rank == SWITCH for span in spans)
    assert bool(program.scratch_chunks) != abilities.direct


def test_without_a_switch_they_go_from_peer_to_peer():
    assert lower(two_shot(4, True), replace(ANYTHING, switch=False), Parameters(), True) == lower(
        two_shot(4), ANYTHING, Parameters(), True
    )


def test_relays_carry_the_signals_of_a_wide_switch():
    assert not faults(lower(two_shot(40, True), NARROW, Parameters(spread=8, pipelined=True, slots=2), True))


@pytest.mark.parametrize("schedule", [one_shot(8), two_shot(8), one_shot(23)])
@pytest.mark.parametrize("abilities", [ANYTHING, NARROW])
def test_packets_need_no_signal(schedule, abilities):
    program = lower(schedule, abilities, Parameters(packets=True), False)
    assert not faults(program)
    assert not any(
        isinstance(op, Signal | Wait) and op.channels[0].peer != rank
        for rank, own in enumerate(program.ranks)
        for block in own.blocks
        for op in block.ops
    )


def test_a_direct_allreduce_is_one_fused_move():
    program = lower(two_shot(4), replace(ANYTHING, direct=True), Parameters(pull_sums=True), True)
    (move,) = (op for op in program.ranks[1].blocks[0].ops if isinstance(op, Move))
    assert {span[:2] for span in move.sources} == {(rank, Buffer.INPUT) for rank in range(4)}
    assert {span[:2] for span in move.targets} == {(rank, Buffer.OUTPUT) for rank in range(4)}


def test_a_program_survives_json():
    program = lower(two_shot(4), NARROW, Parameters(pipelined=True, slots=2), True, nodes_of(2))
    assert msgspec.json.decode(msgspec.json.encode(program), type=Program) == program
