"""Proves that a program loads, ends, and computes its collective under any timing."""

from __future__ import annotations

from synth.targets.call import Finding
from synth.targets.msccl.execution import execute
from synth.targets.msccl.matching import match
from synth.targets.msccl.program import Program
from synth.targets.msccl.verifier import data, deadlock, header, races, rules
from synth.targets.msccl.verifier.memory import Memory


def verify_program(
    program: Program,
    *,
    multiprocessors: int | None = None,
    size_bytes: int | None = None,
    same_bits: bool = False,
) -> list[Finding]:
    """Faults and warnings, over the declared size range or at `size_bytes`.

    With `same_bits`, ranks that sum in different orders are a fault and not a warning. Each stage
    relies on those before it, so mending one fault may bring others to light.
    """
    findings = header.check_header(program, size_bytes) + rules.check_rules(program, multiprocessors)
    if not all(finding.warning for finding in findings):
        return findings
    matching = match(program)
    if faults := rules.check_matching(program, matching):
        return findings + faults
    unbounded = execute(program, matching)
    if unbounded.hangs:
        return [*findings, deadlock.explain(program, matching, unbounded, "at every size")]
    findings += deadlock.check_connections(program, matching, size_bytes)
    for in_place in [True] * program.in_place + [False] * program.out_of_place:
        memory = Memory(program, matching, unbounded.wave, in_place)
        wrong = data.check_data(memory)
        faults = races.check_races(memory, data_is_right=not wrong) + wrong
        findings += faults or data.check_order_of_sums(memory, same_bits)
    return list(dict.fromkeys(findings))
