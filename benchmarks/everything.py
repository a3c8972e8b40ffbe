"""Runs every benchmark, one at a time, and rewrites their sections of docs/benchmarks.md.

Name benchmarks to rerun only those. The public data is read from the folder in SYNTH_CORPUS.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "benchmarks.md"
SECTION = re.compile(r"(<!-- (\w+\.py)([^>]*) -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def rerun(script, arguments):
    command = [sys.executable, FOLDER / script, *arguments.split()]
    print(script, arguments, file=sys.stderr)
    result = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    return None if result.returncode else f"\n{result.stdout.strip()}\n\n"


def main(names):
    if "SYNTH_CORPUS" not in os.environ:
        sys.exit("Set SYNTH_CORPUS to the folder of public measurements, plans and topologies.")
    failed = []
    for marker, script, arguments, _, end in SECTION.findall(PAGE.read_text()):
        if names and script.removesuffix(".py") not in names:
            continue
        if (tables := rerun(script, arguments)) is None:
            failed.append(script)
            continue
        before, rest = PAGE.read_text().split(marker)
        PAGE.write_text(before + marker + tables + rest[rest.index(end) :])
    if failed:
        sys.exit(f"These failed, and keep their old figures: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
