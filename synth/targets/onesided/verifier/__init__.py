"""Proves that a program ends and is right, in calls that follow each other at once, whatever their sizes.

What it assumes of the runtime is listed in `program`. A pipeline is run for one round, and for two more
rounds than it has slots: from there on, each round is ordered as the one before it.

The findings are named:

- `operation`, `switch`: a span out of bounds; a group that not all its members name.
- `matching`: signals and waits that do not balance within a call, or two blocks that wait on one counter.
- `deadlock`: a cycle of waits, or packets that this call never writes.
- `packets`: a packet written twice under one flag.
- `race`: unordered accesses within a call, between the rounds that share a slot, or between calls. Also an
  access to a caller's buffer before its call begins or after it ends.
- `data`, `order of sums`: as for XML. The switch need not sum in the same order for two ranks.
"""

from __future__ import annotations

from synth.targets.call import Finding
from synth.targets.onesided.execution import run
from synth.targets.onesided.program import Program, without_collector
from synth.targets.onesided.verifier import data, races, rules
from synth.targets.onesided.verifier.rules import Reporter, Steps

__all__ = ["Steps", "is_well_formed", "verify"]


def is_well_formed(program: Program) -> bool:
    """Whether it has a meaning, right or wrong, so that it can be priced."""
    return not any(rules.malformed(program, Reporter(None)))


@without_collector()
def verify(program: Program, same_bits: bool = False, steps: Steps | None = None) -> list[Finding]:
    """The first fault, or warnings. With `same_bits`, it is a fault if ranks sum in different orders."""
    report = Reporter(steps)
    if fault := next(rules.malformed(program, report), None):
        return [fault]
    findings = []
    for rounds in (1, program.slots + 2) if program.pipelined else (1,):
        cells = data.Cells(program, rounds)
        order, stuck = run(program, rounds)
        if fault := rules.unmatched(program, rounds, stuck, report) or races.race(cells, order, report):
            return [fault]
        if rounds == 1:
            findings = data.check_data(cells, order, same_bits, report)
    return findings
