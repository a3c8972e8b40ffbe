"""Proves that a program loads, ends, and computes its collective under any timing.

Each check relies on those before it. The findings are named:

- `lexer`: an XML declaration, a byte order mark, UTF-16, tabs, single quotes, a line break in a tag, spaces
  beside `=`, text, more than 16 attributes and surplus spaces, a value over 255 characters, or a comment with
  `=` in its first word.
- `loader`: a missing attribute, a word that this runtime does not know, a number that is no plain decimal, a
  child of `step`, missing or repeated ids, or steps numbered otherwise than they stand.
- `limit`: the runtime's limits and step types, `chan` not below `nchannels`, two blocks on one connection, a
  rank without blocks, or a size range that no call can hit.
- `bounds`: a range outside the real buffer, or an offset past the declared chunks.
- `wait`: a wait that nothing releases, a `nop` without a wait, or a step after a `nop` without one.
- `fusion`: neighbouring `re` steps that the loader merges although their counts differ, or more than 15.
- `matching`: a connection declared at one end only, a send or a receive without its partner, or partners with
  different counts.
- `deadlock` and `race`: see their modules.
- `data`, in any declared placement: a wrong output, a contribution missing or summed twice, a read of
  unwritten memory, a source that partly overlaps its destination, a write to the caller's input, or a buffer
  that only the root has.
- `order of sums`: ranks that add in different orders.
"""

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
