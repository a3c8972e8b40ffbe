"""What a program may rely on since the first release: options, parameters, attributes and JSON keys.

`stored/interface-1.json` is what `interface` gave on that release's source.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import synth
from synth.cli import cli

STORED = Path(__file__).parent / "stored"
COMMANDS = [
    "plan ndv4 allreduce --size 1MB --effort low --explain",
    "plan ring:4 alltoallv --matrix {folder}/matrix.csv",
    "verify {stored}/msccl-1.xml",
    "cost ndv4 nccl:allreduce --size 1MB",
    "lookup ndv4 allreduce --nodes 2 --size 1MB",
    "tune ring:2 allgather --effort low -o {folder}/bundle",
    "frontier ring:4 allgather",
    "topology list",
    "topology show ndv4 --nodes 2",
]


def options(command, path):
    yield path
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{path} {name}" for name in (*parameter.opts, *parameter.secondary_opts))
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from options(command.get_command(None, name), f"{path} {name}")


def names(value, path):
    """A parameter that can be given by position has that position in its name."""
    yield path
    if inspect.isfunction(value):
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            position = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {place}"
            yield f"{path}({parameter.name}{position})"
    elif inspect.isclass(value) and not issubclass(value, Exception) and value is not synth.Cluster:
        own = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for name in (name for name in {*own, *vars(value)} if not name.startswith("_")):
            yield from names(getattr(value, name, None), f"{path}.{name}")


def keys(document, path, depth=2):
    if isinstance(document, list):
        yield from (key for each in document[:1] for key in keys(each, path, depth))
    elif isinstance(document, dict) and depth:
        for key, value in document.items():
            yield f"{path}.{key}"
            yield from keys(value, f"{path}.{key}", (depth - 1) * (key != "env"))  # its variables are data


def interface(folder):
    found = {*options(cli, "synth")}
    for module in (synth, synth.dsl, synth.torch):
        for name in module.__all__:
            found.update(names(getattr(module, name), f"{module.__name__}.{name}"))
    (folder / "matrix.csv").write_text("0,9,9,9\n" * 4)
    for command in COMMANDS:
        words = [word.format(folder=folder, stored=STORED) for word in command.split()]
        result = CliRunner().invoke(cli, [*words, "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        found.update(keys(json.loads(result.stdout), " ".join(command.split()[:3])))
    return found


def test_all_that_was_released_is_still_there(tmp_path):
    pytest.importorskip("torch")
    assert {*json.loads((STORED / "interface-1.json").read_text())} - interface(tmp_path) == set()
