"""The wheel holds all that a checkout does: the C and C++ sources, the catalogue and the tables."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_every_file_and_works_away_from_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
        shipped = {name.removeprefix("synth/") for name in wheel.namelist()}
    ours = {
        path.relative_to(ROOT).as_posix().removeprefix("synth/")
        for folder in ("synth", "topologies", "algorithms")
        for path in (ROOT / folder).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert {"targets/nccl/tuner.c", "targets/kernel/operations.h"} <= ours
    assert not ours - shipped
    assert "_synth_autoload.py" in shipped
    script = "import synth; print(synth.__file__, synth.lookup('ndv5', 'allreduce', size='4MB').source)"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == f"{tmp_path / 'synth' / '__init__.py'} table\n"
