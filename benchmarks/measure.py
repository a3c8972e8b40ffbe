"""What the benchmarks share: running a whole command, and printing a table."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    status: int
    stdout: str
    stderr: str
    wall_s: float
    cpu_s: float
    peak_mb: float

    @property
    def json(self):
        return json.loads(self.stdout)


def run_synth(*arguments, check=True):
    """Run `synth` in a process of its own, start-up included."""
    command = [sys.executable, "-m", "synth", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        cpu_s = usage.ru_utime + usage.ru_stime
        run = Run(process.returncode, stdout.read(), stderr.read(), wall_s, cpu_s, usage.ru_maxrss / 1024)
    if check and run.status:
        raise RuntimeError(f"synth {' '.join(command[3:])} failed:\n{run.stderr}")
    return run


def print_table(title, header, rows, file=None):
    """A Markdown table under its heading. Rows are printed as they come."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", file=file)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", file=file, flush=True)


def print_details(title, header, rows):
    """A table on standard error, which docs/benchmarks.md leaves out."""
    print_table(title, header, rows, sys.stderr)
