import os

import pytest

from synth.importers.topology import this_machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine with only the given tool, files in sysfs and variables."""

    def set_up(tool=None, topology="", product="", sysfs=(), **variables):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(this_machine, "SYSFS", tmp_path)
        variables["PATH"] = str(tmp_path)
        for name, text in dict(sysfs).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        if tool:
            script = f'case "$1" in *topo*) echo "{topology}";; *) echo "{product}";; esac'
            (tmp_path / tool).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / tool).chmod(0o755)

    return set_up
