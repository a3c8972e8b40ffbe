"""The limits and traps that show in the text of a program, before anything runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from synth.arrays import Bools, Ints, group_rows
from synth.targets.call import Finding
from synth.targets.msccl.limits import Limits
from synth.targets.msccl.matching import Matching
from synth.targets.msccl.program import NONE, READS, RECEIVES, SENDS, WRITES, Buffer, Op, Program
from synth.targets.msccl.verifier.memory import at_block, at_step, buffer_lengths, fused, step_name

_Rule = tuple[Bools, str | Callable[[int], str]]
"""The rows that break a rule, and what to say of the first."""

# Without a cluster: the multiprocessors of an A100, and of the largest NVIDIA GPU.
_USUAL_MULTIPROCESSORS, _MOST_MULTIPROCESSORS = 108, 160
_HOPPER_MULTIPROCESSORS = 132


def check_rules(program: Program, multiprocessors: int | None) -> list[Finding]:
    limits = program.limits

    def at_rank(_: Program, rank: int, check: str, message: str) -> Finding:
        return Finding(check, message, rank)

    return [
        *_check_residency(program, limits, multiprocessors),
        *_broken(program, at_rank, "limit", _rank_rules(program, limits)),
        *_broken(program, at_block, "limit", _block_rules(program, limits)),
        *_broken(program, at_step, "limit", _step_rules(program, limits)),
        *_broken(program, at_step, "bounds", _offset_rules(program, limits)),
        *_broken(program, at_step, "wait", _wait_rules(program, limits)),
        *_broken(program, at_step, "fusion", _fusion_rules(program, limits)),
    ]


def check_matching(program: Program, matching: Matching) -> list[Finding]:
    blocks, steps, sender = program.blocks, program.steps, matching.sender
    connections: list[_Rule] = [
        (
            (blocks.send != NONE) & (matching.downstream == NONE),
            lambda b: f"no block of rank {blocks.send[b]} receives from it on channel {blocks.channel[b]}.",
        ),
        (
            (blocks.recv != NONE) & (matching.upstream == NONE),
            lambda b: f"no block of rank {blocks.recv[b]} sends to it on channel {blocks.channel[b]}.",
        ),
    ]
    messages: list[_Rule] = [
        (
            SENDS[steps.op] & (matching.receiver == NONE),
            lambda s: f"it sends what rank {blocks.send[steps.block[s]]} never receives.",
        ),
        (
            RECEIVES[steps.op] & (sender == NONE),
            lambda s: f"it receives what rank {blocks.recv[steps.block[s]]} never sends.",
        ),
        (
            (sender != NONE) & (steps.count != steps.count[sender]),
            lambda s: (
                f"it receives cnt={steps.count[s]}, "
                f"but {step_name(program, sender[s])} sends cnt={steps.count[sender[s]]}."
            ),
        ),
    ]
    never_released: _Rule = (
        (steps.wait_block >= 0) & (matching.releaser == NONE),
        lambda s: (
            f"it waits for block {steps.wait_block[s]} step {steps.wait_step[s]}, which never signals. "
            "That step must exist, have hasdep=1 and be no nop."
        ),
    )
    return [
        *_broken(program, at_block, "matching", connections),
        *_broken(program, at_step, "matching", messages),
        *_broken(program, at_step, "wait", [never_released]),
    ]


def _broken(
    program: Program, place: Callable[[Program, int, str, str], Finding], check: str, rules: Iterable[_Rule]
) -> Iterator[Finding]:
    for wrong, words in rules:
        if times := int(np.count_nonzero(wrong)):
            row = int(wrong.argmax())
            more = f" ({times - 1} more like it)" if times > 1 else ""
            yield place(program, row, check, (words if isinstance(words, str) else words(row)) + more)


def _check_residency(program: Program, limits: Limits, multiprocessors: int | None) -> list[Finding]:
    """All blocks spin, so a block that finds no free multiprocessor hangs the others."""
    blocks = np.diff(program.first_block)
    most = min(limits.blocks, multiprocessors or _MOST_MULTIPROCESSORS)
    clustered = (blocks > (limits.clustered_blocks or most)) & (blocks % 4 == 0)
    for wrong, problem, warning in (
        (blocks > limits.blocks, f"the limit of {limits.target} is {limits.blocks}", False),
        (blocks > most, f"the limit is {most}, the GPU's multiprocessors", False),
        (
            clustered,
            f"an H100 launches them in clusters of 4 and hangs. The limit is {limits.clustered_blocks}",
            multiprocessors != _HOPPER_MULTIPROCESSORS,
        ),
        (blocks > (multiprocessors or _USUAL_MULTIPROCESSORS), "the GPU needs as many multiprocessors", True),
    ):
        if wrong.any():
            rank = int(wrong.argmax())
            return [Finding("limit", f"{blocks[rank]} thread blocks; {problem}.", rank, warning=warning)]
    return []


def _rank_rules(program: Program, limits: Limits) -> Iterator[_Rule]:
    blocks, declared = np.diff(program.first_block), program.buffer_chunks
    elements = 1 + program.ranks + blocks + np.diff(program.first_step[program.first_block])
    yield blocks == 0, "it has no thread block, and an empty launch is an error."
    yield (
        elements > limits.elements,
        lambda r: (
            f"{elements[r]} elements (1 + ranks + its blocks and steps); the limit is {limits.elements}."
        ),
    )
    yield declared.min(axis=1) < 0, "it declares a negative number of chunks."
    if limits.legacy:
        inputs, outputs = buffer_lengths(program)
        wrong = (declared[:, :2] != 0) & (declared[:, :2] != (inputs, outputs))
        yield wrong.any(axis=1), f"msccl-legacy needs i_chunks 0 or {inputs}, and o_chunks 0 or {outputs}."


def _block_rules(program: Program, limits: Limits) -> Iterator[_Rule]:
    blocks, steps = program.blocks, np.diff(program.first_step)
    yield steps > limits.steps, lambda b: f"{steps[b]} steps; the limit is {limits.steps}."
    yield (
        (blocks.channel < 0) | (blocks.channel >= program.channels),
        lambda b: f"chan={blocks.channel[b]} is not below nchannels={program.channels}.",
    )
    for side, peer in (("send", blocks.send), ("recv", blocks.recv)):
        used = peer != NONE
        yield (
            used & ((peer < 0) | (peer >= program.ranks) | (peer == blocks.rank)),
            f"{side} is no other rank.",
        )
        yield (
            used & (_alike(blocks.rank, blocks.channel, peer) > 1),
            f"another block has the same {side} and chan, and both would share one connection.",
        )
        yield (
            used & (_alike(blocks.rank, blocks.channel, used) > limits.peers_per_channel),
            f"its channel has too many {side} peers; the limit is {limits.peers_per_channel}.",
        )


def _alike(*columns: Ints | Bools) -> Ints:
    """How many rows equal each row."""
    group = group_rows(*columns)[1]
    return np.bincount(group)[group]


def _step_rules(program: Program, limits: Limits) -> Iterator[_Rule]:
    blocks, steps = program.blocks, program.steps
    known = np.array([op.name.lower() in limits.ops for op in Op])
    yield (
        ~known[steps.op],
        lambda s: f"{limits.target} cannot run a step of type {Op(steps.op[s]).name.lower()}.",
    )
    yield (
        (steps.op != Op.NOP) & ((steps.count < 1) | (steps.count > limits.count)),
        lambda s: f"cnt={steps.count[s]}; the limits are 1 and {limits.count}.",
    )
    yield SENDS[steps.op] & (blocks.send == NONE)[steps.block], "it sends, but its block has no send peer."
    yield (
        RECEIVES[steps.op] & (blocks.recv == NONE)[steps.block],
        "it receives, but its block has no recv peer.",
    )


def _offset_rules(program: Program, limits: Limits) -> Iterator[_Rule]:
    steps, declared = program.steps, program.buffer_chunks.astype(np.int32)
    real = declared.copy()
    real[:, : Buffer.SCRATCH] = np.minimum(buffer_lengths(program), 1 << 30)
    rank = program.blocks.rank.astype(np.int32)[steps.block]
    for side, used, buffer, offset in (
        ("src", READS[steps.op], steps.src_buffer, steps.src_offset),
        ("dst", WRITES[steps.op], steps.dst_buffer, steps.dst_offset),
    ):
        outside = used & ((offset < 0) | (offset > real[rank, buffer] - steps.count))
        yield outside, f"{side}off and cnt reach outside the buffer."
        yield used & (offset > limits.offset), f"{side}off is past the limit of {limits.offset}."
        yield (
            used & ~outside & (steps.op != Op.RRC) & (offset >= declared[rank, buffer]),
            f"{side}off is past the chunks that its <gpu> declares, so the loader refuses it.",
        )


def _wait_rules(program: Program, limits: Limits) -> Iterator[_Rule]:
    steps = program.steps
    waits, nop = steps.wait_block >= 0, steps.op == Op.NOP
    yield (
        (steps.wait_block > limits.awaited_block) | (steps.wait_block < -128),
        f"depid does not fit; the limit is {limits.awaited_block}.",
    )
    yield waits & (steps.wait_step < 0), "it waits for a negative step."
    yield nop & ~waits, "a nop that waits for nothing makes the later steps signal too low a number."
    yield (
        np.roll(nop, 1) & (steps.index > 0) & ~waits & ~nop,
        "the step after a nop must have a wait of its own.",
    )


def _fusion_rules(program: Program, limits: Limits) -> Iterator[_Rule]:
    steps, joins = program.steps, fused(program)
    yield (
        joins & (steps.count != np.roll(steps.count, 1)),
        "it is fused with the re before it, whose cnt differs.",
    )
    rows = np.flatnonzero(joins)
    beyond = np.zeros_like(joins)
    later = rows[limits.fused_reductions - 1 :]
    beyond[later[later - rows[: len(later)] == limits.fused_reductions - 1]] = True
    yield (
        beyond,
        f"too many re steps fuse; the limit is {limits.fused_reductions}. End the group with hasdep=1.",
    )
