"""A bundle's shell scripts. Every value is quoted, so that a path or a name stays text."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from synth.kinds import Kind
from synth.table import MAX_BYTES, MIN_BYTES, Table
from synth.targets.runtime import Runtime
from synth.tuning.folders import MARK
from synth.tuning.measured import TUNED_MARK

ENV_FILE = "env.sh"
CHECK_FILE = "check.sh"

_PROGRAMS = {
    Kind.ALLGATHER: "all_gather_perf",
    Kind.REDUCESCATTER: "reduce_scatter_perf",
    Kind.ALLREDUCE: "all_reduce_perf",
    Kind.ALLTOALL: "alltoall_perf",
}
_TYPES = {
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "float8_e4m3": "f8e4m3",
    "float8_e5m2": "f8e5m2",
}


def env_script(runtime: Runtime, env: Mapping[str, str]) -> str:
    lines = [
        f"# {MARK}",
        "# Source it on every node. Its paths are absolute: all nodes need the bundle there.",
    ]
    lines += [f"# {runtime.proof}."] if runtime.proof else []
    lines += [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
    return "\n".join(lines) + "\n"


def check_command(table: Table, variables: Sequence[str] = ()) -> str:
    """Runs nccl-tests over the table's sizes. Shares are powers of two, which the plans divide."""
    kind, first_bytes = table.request.collective, MIN_BYTES
    if kind.shared_out:
        first_bytes = 16 * table.ranks
        while first_bytes < MIN_BYTES:
            first_bytes *= 2
    exports = "".join(f"-x {name} " for name in variables)
    dtype = _TYPES.get(table.request.dtype, table.request.dtype)
    test = f"{_PROGRAMS[kind]} -b {first_bytes} -e {MAX_BYTES >> 30}G -f 2 -g 1 -c 1 -d {dtype}"
    return f"mpirun -np {table.ranks} -N {-(-table.ranks // table.nodes)} {exports}{test}"


def check_script(folder: Path, tables: Sequence[Table], variables: Sequence[str]) -> str:
    """From one table per collective."""
    mark = f"echo {shlex.quote(TUNED_MARK)}"
    lines = [
        f"# {MARK}",
        "# Checks the bundle on real hardware, with nccl-tests on the PATH. Run it in a shell that has not",
        "# sourced env.sh. `#wrong` must be 0 in every log. Then give the logs to `synth tune --measured`.",
        "set -e",
        *(f"{check_command(table)} > stock-{table.request.collective}.log" for table in tables),
        f". {shlex.quote(str(folder / ENV_FILE))}",
        *(f"({mark}; {check_command(t, variables)}) > tuned-{t.request.collective}.log" for t in tables),
    ]
    return "\n".join(lines) + "\n"


def commands_script(commands: Sequence[str]) -> str:
    lines = [
        f"# {MARK}",
        "# Runs each plan on real hardware, and stops at the first that fails.",
        "set -e",
        *commands,
    ]
    return "\n".join(lines) + "\n"
