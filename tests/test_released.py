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
    "calibrate ndv4 {folder}/allreduce.log -o {folder}/fitted.toml",
    "compare ring:2 ring:4 --mix allgather:1MB --effort low",
    "place ndv4 --nodes 2 --tp 8",
    "probe plan ndv4 --nodes 2",
    "probe judge ndv4 {stored}/probes-1.csv --nodes 2",
    "report ring:2 --collective allgather --effort low -o {folder}/report.html",
    "topology import {folder}/topology.conf --like ndv4 -o {folder}/imported.toml",
    "topology list",
    "topology show ndv4 --nodes 2",
]
KEYED_BY_DATA = "env", "fitted", "faults"
CLUSTER_ATTRIBUTES = "name", "ranks", "nodes", "nics", "gpus_per_node", "hosts", "assumptions", "ideal"


def options(command, path):
    yield path
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{path} {name}" for name in (*parameter.opts, *parameter.secondary_opts))
            yield from (
                f"{path} {parameter.opts[-1]} {each}" for each in getattr(parameter.type, "choices", ())
            )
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
            yield from keys(value, f"{path}.{key}", (depth - 1) * (key not in KEYED_BY_DATA))


def interface(folder):
    found = {*options(cli, "synth")}
    for module in (synth, synth.dsl, synth.torch):
        for name in module.__all__:
            found.update(names(getattr(module, name), f"{module.__name__}.{name}"))
    found.update(
        f"synth.Cluster.{name}" for name in CLUSTER_ATTRIBUTES if hasattr(synth.cluster("ndv4"), name)
    )
    rows = (
        f"{4**n} {4**n // 4} float sum -1" + f" {20 + 4**n / 1e5:.2f} 1.00 1.00 0" * 2 for n in range(5, 15)
    )
    (folder / "allreduce.log").write_text(
        "\n".join(["# Collective test starting: all_reduce_perf", *rows, ""])
    )
    (folder / "topology.conf").write_text("SwitchName=leaf0 Nodes=gpu[1-2]\n")
    (folder / "matrix.csv").write_text("0,9,9,9\n" * 4)
    for command in COMMANDS:
        words = [word.format(folder=folder, stored=STORED) for word in command.split()]
        result = CliRunner().invoke(cli, [*words, "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        found.update(keys(json.loads(result.stdout), " ".join(command.split()[:3])))
    return found


def test_all_that_was_released_is_still_there(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    assert {*json.loads((STORED / "interface-1.json").read_text())} - interface(tmp_path) == set()
