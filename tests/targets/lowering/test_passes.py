from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from synth.errors import LimitError
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.targets.msccl.lowering import Parameters, Sharing
from synth.targets.msccl.program import SENDS, Buffer, Op
from synth.targets.msccl.verifier import verify_program
from tests.targets.lowering.helpers import (
    KINDS,
    chunks_per_chunk,
    lower,
    random_parameters,
    random_schedule,
    schedule_of,
)

MIB = 1 << 20


def sound(schedule, parameters=None, **call):
    program = lower(schedule, parameters, **call)
    findings = verify_program(program, multiprocessors=108, same_bits=True)
    assert [str(finding) for finding in findings if not finding.warning] == []
    return program


def ops(program, rank=0):
    steps = program.steps
    return Counter(Op(op).name.lower() for op in steps.op[program.blocks.rank[steps.block] == rank])


def sent(program):
    """The sender, the receiver and the count of each message."""
    sends = SENDS[program.steps.op]
    block = program.steps.block[sends]
    return program.blocks.rank[block], program.blocks.send[block], program.steps.count[sends]


def pairs(ranks):
    return [(a, b) for a in range(ranks) for b in range(ranks) if a != b]


def direct(kind, ranks, split=1):
    chunk = {
        Kind.ALLGATHER: lambda a, b: a,
        Kind.REDUCESCATTER: lambda a, b: b,
        Kind.ALLTOALL: lambda a, b: a * ranks + b,
    }[kind]
    rows = [(0, a, b, chunk(a, b) * split + k, kind.reduces) for a, b in pairs(ranks) for k in range(split)]
    return schedule_of(kind, ranks, split, rows)


def ring(kind, ranks):
    steps = range(2 * ranks - 2 if kind is Kind.ALLREDUCE else ranks - 1)
    rows = [
        (step, (chunk + step + 1) % ranks, (chunk + step + 2) % ranks, chunk, step < ranks - 1)
        for chunk in range(ranks)
        for step in steps
    ]
    return schedule_of(kind, ranks, ranks if kind is Kind.ALLREDUCE else 1, rows)


def shuffled_alltoall(nodes):
    rows = []
    for a, b in pairs(nodes * 8):
        relay, chunk = a // 8 * 8 + b % 8, a * nodes * 8 + b
        rows += [
            (step, *hop, chunk, False)
            for step, hop in enumerate([(a, relay), (relay, b)])
            if hop[0] != hop[1]
        ]
    return schedule_of(Kind.ALLTOALL, nodes * 8, 1, rows)


@pytest.mark.parametrize("target", ["msccl", "rccl", "msccl-legacy"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_schedule_lowered_any_way_verifies(kind, target):
    if target == "msccl-legacy" and kind in (Kind.GATHER, Kind.SCATTER):
        target = "msccl"
    rng = np.random.default_rng([len(target), *kind.encode()])
    for _ in range(40 if kind.reduces else 15):
        schedule, parameters = random_schedule(rng, kind), random_parameters(rng)
        chunk_bytes = int(rng.choice([64, 8192, MIB // 2, 4 * MIB]))
        sound(
            schedule,
            parameters,
            target=target,
            in_place=bool(rng.integers(2)) and (kind, target) != (Kind.ALLTOALL, "msccl-legacy"),
            per_node=int(rng.integers(1, 4)),
            size_bytes=schedule.collective.buffer_chunks * chunks_per_chunk(parameters) * chunk_bytes,
        )


def test_a_ring_fuses_its_steps():
    program = sound(ring(Kind.ALLREDUCE, 8), Parameters(slices=4, blocks=2, lag=0, sharing=Sharing.RELAYS))
    assert ops(program) == {"s": 4, "rrs": 24, "rrcs": 4, "rcs": 24, "r": 4}
    assert len(program.blocks) == 16


def test_a_fused_reduce_scatter_needs_no_scratch():
    program = sound(ring(Kind.REDUCESCATTER, 8), Parameters(sharing=Sharing.RELAYS), max_scratch_bytes=0)
    assert not program.buffer_chunks[:, Buffer.SCRATCH].any()


def test_rccl_gets_no_fused_steps():
    program = sound(ring(Kind.ALLREDUCE, 8), Parameters(sharing=Sharing.RELAYS, helpers=False), target="rccl")
    assert ops(program) == {"s": 14, "r": 14, "re": 7}


def test_a_long_ring_spreads_over_channels():
    program = sound(ring(Kind.ALLREDUCE, 80))
    assert program.channels == 3
    assert np.bincount(program.steps.block).max() <= 64


def test_blocks_are_shared_only_while_a_message_fits_its_connection():
    schedule, parameters = direct(Kind.ALLGATHER, 2, split=3), Parameters(sharing=Sharing.ALL)
    assert len(sound(schedule, parameters, size_bytes=6 * MIB // 2).blocks) == 2
    assert len(sound(schedule, parameters, size_bytes=6 * 2 * MIB).blocks) == 4


@pytest.mark.parametrize("target", ["msccl", "rccl"])
def test_63_peers_fit(target):
    program = sound(direct(Kind.ALLTOALL, 64), Parameters(sharing=Sharing.ALL), target=target, in_place=False)
    assert len(program.blocks) == 64 * 64


@pytest.mark.parametrize("slices", [1, 2])
def test_packing_makes_one_message_of_each_network_transfer(slices):
    program = sound(shuffled_alltoall(3), Parameters(slices=slices, packed=True), in_place=False)
    src, dst, count = sent(program)
    assert count[src // 8 != dst // 8].tolist() == [8] * 24 * 2 * slices
    assert ops(program)["cpy"] == (3 if slices == 1 else 2 * (3 + 16))


def test_lanes_follow_the_load():
    rows = [(0, 0, 1, chunk, False) for chunk in range(8, 32)] + [
        (0, 0, 2, chunk, False) for chunk in range(8)
    ]
    rows += [(1, 1, 2, chunk, False) for chunk in range(8, 32)] + [
        (1, 2, 1, chunk, False) for chunk in range(8)
    ]
    program = sound(schedule_of(Kind.BROADCAST, 3, 32, rows), Parameters(slices=12, blocks=14))
    assert Counter(program.blocks.send[program.blocks.rank == 0].tolist()) == {1: 6, 2: 2}


@pytest.mark.parametrize("ranks", [8, 40])
@pytest.mark.parametrize("protocol", list(Protocol))
def test_a_sum_that_every_rank_forms_has_the_same_bits(ranks, protocol):
    schedule = schedule_of(Kind.ALLREDUCE, ranks, 1, [(0, a, b, 0, True) for a, b in pairs(ranks)])
    for in_place in (False, True):
        sound(schedule, Parameters(protocol), in_place=in_place)


def test_tapered_slices_are_thin_at_both_ends():
    program = sound(direct(Kind.ALLGATHER, 2), Parameters(slices=8, taper=4))
    assert sent(program)[2].tolist() == [2, 3, 5, 6, 6, 5, 3, 2] * 2


def test_parts_spread_a_sum_but_not_its_messages():
    program = sound(direct(Kind.REDUCESCATTER, 8), Parameters(parts=4, buffered=True, helpers=False))
    assert set(sent(program)[2].tolist()) == {4}
    assert len(set(program.steps.block[program.steps.op == Op.RE].tolist())) == 8 * 4


def test_reduce_scatter_in_place_leaves_the_other_shares_alone():
    program = sound(ring(Kind.REDUCESCATTER, 4))
    steps = program.steps
    into_input = (steps.op == Op.RRC) & (steps.dst_buffer == Buffer.INPUT)
    assert steps.dst_offset[into_input].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("parameters", "call", "message"),
    [
        (Parameters(), {"max_blocks": 13}, "thread blocks per GPU is 13 .* needs 14"),
        (Parameters(stages=1, slices=128), {"max_channels": 1}, "channels is 1 .* needs 2"),
        (Parameters(buffered=True), {"max_scratch_bytes": 100}, "scratch bytes is 100"),
        (Parameters(slices=3), {"size_bytes": MIB}, "24 chunks divide"),
        (Parameters(slices=8192), {}, "chunks in a buffer is 32768"),
        (Parameters(slices=300), {}, "XML elements per GPU .* is 4095"),
        (Parameters(Protocol.LL), {"max_bytes": 1 << 40}, "iterations is 65536"),
    ],
)
def test_a_refusal_names_its_limit(parameters, call, message):
    with pytest.raises(LimitError, match=message):
        lower(direct(Kind.REDUCESCATTER, 8), parameters, **call)


@pytest.mark.parametrize(("seed", "target"), [(0, "msccl"), (33, "rccl"), (159, "rccl"), (531, "rccl")])
def test_sums_keep_their_bits_where_the_runtime_would_regroup_them(seed, target):
    """With these seeds a block's 16th `re` falls inside a pass, or short passes differ in their counts."""
    rng = np.random.default_rng(seed)
    schedule = random_schedule(rng, Kind.ALLREDUCE)
    sound(schedule, replace(random_parameters(rng), protocol=Protocol.SIMPLE), target=target, per_node=3)
