"""Hangs: cycles of waits, and connections that fill once steps are cut into many transfers."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from synth.arrays import Ints
from synth.protocols import FIFO_DEPTH
from synth.targets.call import Finding
from synth.targets.msccl.execution import Outcome, execute
from synth.targets.msccl.matching import Matching
from synth.targets.msccl.program import NONE, RECEIVES, SENDS, Program
from synth.targets.msccl.verifier.memory import at_step, step_name
from synth.units import format_size


def check_connections(program: Program, matching: Matching, size_bytes: int | None) -> list[Finding]:
    """Larger messages only add transfers, so a plan that ends at its largest size ends at all of them."""
    limits, depth, length = program.limits, FIFO_DEPTH[program.protocol], program.buffer_length
    largest = size_bytes or program.max_bytes
    fewest = limits.chunks_per_transfer(program.protocol, -(-largest // length)) if largest else 1
    sends = SENDS[program.steps.op]

    def transfers(chunks_per_transfer: int) -> Ints:
        talks = sends | RECEIVES[program.steps.op]
        return np.where(talks, (program.steps.count - 1) // chunks_per_transfer + 1, 1)

    def run(chunks_per_transfer: int) -> Outcome:
        return execute(program, matching, transfers(chunks_per_transfer), depth)

    if np.bincount(program.steps.block[sends], transfers(fewest)[sends]).max(initial=0) <= depth:
        return []
    if not (outcome := run(fewest)).hangs:
        return []
    enough = range(fewest + 1, int(program.steps.count[sends].max()) + 1)
    safe = bisect_left(enough, True, key=lambda chunks: not run(chunks).hangs)
    if safe == len(enough):
        return [explain(program, matching, outcome, "at every size")]
    safe_bytes = limits.payload_bytes[program.protocol] // enough[safe] * length
    first = format_size(1 << safe_bytes.bit_length())
    when = f"above {format_size(safe_bytes)} ({safe_bytes} bytes; among powers of two, from {first})"
    return [explain(program, matching, outcome, when)]


def explain(program: Program, matching: Matching, outcome: Outcome, when: str) -> Finding:
    """Each hung block waits for another, so following them leads into a cycle. Name a step of that."""
    obstacles: dict[int, tuple[int, str]] = {}
    block = int((outcome.position != NONE).argmax())
    while block not in obstacles:
        obstacles[block] = _obstacle(program, matching, outcome, block)
        block = obstacles[block][0]
    other, reason = obstacles[block]
    message = (
        f"hangs {when}: it {reason} a block that is stuck at {step_name(program, outcome.position[other])}."
    )
    return at_step(program, outcome.position[block], "deadlock", message)


def _obstacle(program: Program, matching: Matching, outcome: Outcome, block: int) -> tuple[int, str]:
    step = outcome.position[block]
    releaser, upstream = matching.releaser[step], int(matching.upstream[block])
    if releaser != NONE and outcome.wave[releaser] == NONE:
        return int(program.steps.block[releaser]), "waits for"
    if RECEIVES[program.steps.op[step]] and not outcome.in_flight[upstream]:
        return upstream, "expects a message from"
    downstream = int(matching.downstream[block])
    return downstream, f"has filled its connection ({outcome.in_flight[block]} transfers) to"
