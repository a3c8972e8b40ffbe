"""Proves that an execution plan fits the executor, ends, and is right in calls that follow each other."""

from __future__ import annotations

from synth.targets.call import Finding
from synth.targets.mscclpp.actions import OperationError, run, scripts_of
from synth.targets.mscclpp.program import ExecutionPlan, without_collector
from synth.targets.mscclpp.verifier import data, races, rules


@without_collector()
def verify_plan(
    plan: ExecutionPlan,
    *,
    multiprocessors: int | None = None,
    size_bytes: int | None = None,
    same_bits: bool = False,
) -> list[Finding]:
    """Faults and warnings, as `verify_program` gives them for XML. A step is an operation."""
    findings = rules.check_limits(plan, multiprocessors, size_bytes)
    if not all(finding.warning for finding in findings):
        return findings
    try:
        scripts = scripts_of(plan)
    except OperationError as error:
        return [*findings, error.finding]
    findings += rules.check_addresses(plan, scripts)
    order, stuck = run(plan, scripts)
    if faults := rules.check_lines(scripts, stuck):
        return findings + faults
    cells = data.Cells(plan, scripts)
    return findings + (
        races.check_races(plan, cells, scripts, order) or data.check_data(plan, cells, order, same_bits)
    )
