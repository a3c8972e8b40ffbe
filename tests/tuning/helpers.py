"""Small tunings, and what tests ask of any table or bundle."""

import itertools
from functools import cache

import synth
from synth.kinds import Kind
from synth.table import MAX_BYTES, MIN_BYTES
from synth.targets.msccl.limits import LIMITS
from synth.targets.msccl.reader import read_program
from synth.targets.registry import runtime_for
from synth.tuning.measured import Correction
from synth.tuning.sweep import sweep

QUICK = {"effort": "low"}
"""With `FOUR_GPUS` or a fabric, it keeps clear of the shipped tables."""

FOUR_GPUS = {"ranks": "0-3", **QUICK}


@cache
def swept(node, kind, target="msccl", **shape):
    """The tables of both placements."""
    requests = runtime_for(target).requests([Kind(kind)], "float16", "low")
    return sweep(synth.cluster(node, **shape), dict.fromkeys(requests, Correction()))


def assert_sound(table):
    """Rows cover the range exactly, and a plan runs only where it is more than 10% quicker."""
    assert (table.rows[0].min_bytes, table.rows[-1].max_bytes) == (MIN_BYTES, MAX_BYTES)
    assert all(row.max_bytes + 1 == after.min_bytes for row, after in itertools.pairwise(table.rows))
    for row in table.rows:
        assert (row.samples[0][0], row.samples[-1][0]) == (row.min_bytes, row.max_bytes)
        for _, time_us, baseline_us in row.samples:
            assert time_us < 0.9001 * (baseline_us or 1e99) if row.schedule else time_us == baseline_us


def assert_disjoint(paths, target):
    """At each boundary, and a byte to either side, at most one plan's header matches a call."""
    programs = [read_program(path, target) for path in paths]
    assert len(programs) <= LIMITS[target].loaded_plans
    edges = {end + step for p in programs for end in (p.min_bytes, p.max_bytes) for step in (-1, 0, 1)}
    for size, kind, placement in itertools.product(edges, Kind, ("in_place", "out_of_place")):
        alike = [p for p in programs if p.kind is kind and getattr(p, placement)]
        assert sum(p.min_bytes <= size <= p.max_bytes for p in alike) <= 1
    return programs


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_log(path, program, ranks, times_us, first_line=""):
    """nccl-tests output with these times, by size, in both placements."""
    lines = [first_line, f"# Collective test starting: {program}"]
    lines += [f"#  Rank {rank} Group 0 Pid 7 on node0 device {rank} [0x07] A100" for rank in range(ranks)]
    for size, time_us in times_us.items():
        rate = size / time_us / 1e3
        timing = f"{time_us:.2f} {rate:.2f} {rate * (ranks - 1) / ranks:.2f} 0"
        lines.append(f"{size} {size // 2 // ranks} half none -1 {timing} {timing}")
    path.write_text("\n".join(lines) + "\n")
    return path
