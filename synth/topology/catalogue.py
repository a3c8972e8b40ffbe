"""The node types, GPUs and networks in `topologies/`. Importing this does not import numpy."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import json
from msgspec.structs import replace

from synth.files import data_folder
from synth.topology.documents import WordError, read_node, read_table, unknown
from synth.topology.schema import Constant, Node, Table

_FOLDER = data_folder("topologies")


class Layer(Table, frozen=True, kw_only=True):
    """A file of constants: the defaults, a network or a GPU."""

    like: str = ""  # a similar GPU, which has all that this file leaves out
    vendor: str = ""
    generation: str = ""
    multiprocessors: int = 0
    constants: dict[str, float | Constant] = {}  # noqa: RUF012


def names() -> list[str]:
    return _stems("nodes")


def gpus() -> list[str]:
    return _stems("gpus")


def networks() -> list[str]:
    return _stems("networks")


def resolve(name: str) -> str | None:
    """The catalogue name for a name or an alias, in any letter case and with any of `-`, `_` and spaces."""
    wanted = _spelling(name).removeprefix("ml.")  # as SageMaker names an instance
    for known in names():
        if _spelling(known) == wanted:
            return known
    return next((known for known in names() if wanted in map(_spelling, node(known).aliases)), None)


@cache
def node(name: str) -> Node:
    """The node with this name or alias."""
    if (known := resolve(name)) is None:
        raise unknown_machine("node", name)
    return read_node(_FOLDER / "nodes" / f"{known}.toml")


def unknown_machine(what: str, name: str) -> WordError:
    """The error for a name that does not resolve. A GPU's name gets the machines that have it."""
    wanted = re.sub("^(nvidia|amd)(instinct)?", "", _spelling(name))
    if having := [known for known in names() if _spelling(node(known).gpu) == wanted]:
        return WordError(f"{name!r} is a GPU. Name a machine that has it: {', '.join(having)}.", name)
    if wanted in map(_spelling, gpus()):
        return WordError(f"{name!r} is a GPU that no listed machine has. Use `synth topology import`.", name)
    if len(family := [known for known in names() if wanted and _spelling(known).startswith(wanted)]) > 1:
        return WordError(f"Unknown {what} {name!r}. Choose from: {', '.join(family)}.", name)
    return unknown(what, name, names())


def listing() -> list[dict[str, Any]]:
    """One row for each node type, in JSON's types."""
    keys = "summary", "aliases", "gpu", "gpus", "network", "nics"
    return [{"name": name} | {key: getattr(node(name), key) for key in keys} for name in names()]


def gpu(name: str) -> Layer:
    own = _layer(_file("gpus", "GPU", name))
    if not own.like:
        return own
    base = gpu(own.like)
    return replace(
        base,
        like=own.like,
        generation=own.generation or base.generation,
        multiprocessors=own.multiprocessors or base.multiprocessors,
        constants=base.constants | own.constants,
    )


def digest(name: str) -> str:
    """Covers all that a plan for this catalogue node depends on. Names and comments do not count."""
    own, chip = node(name), gpu(node(name).gpu)
    bare = replace(own, summary="", aliases=(), nic_names=(), nic_aliases=(), constants={})
    values = sorted((key, float(constant.value)) for key, constant in constants(own, {}).items())
    return hashlib.sha256(json.encode([bare, replace(chip, constants={}), values])).hexdigest()


def constants(of: Node, own: Mapping[str, float | Constant]) -> dict[str, Constant]:
    """The defaults, overridden by the GPU's, the network's, the node's and the cluster's `own`."""
    layers = [*(_layer(path).constants for path in _layer_files(of)), of.constants, own]
    merged = {}
    for layer in layers:
        for name, given in layer.items():
            if name not in layers[0]:
                raise unknown("constant", name, layers[0])
            merged[name] = (
                given if isinstance(given, Constant) else Constant(given, "assumed", "given by hand")
            )
            _require_sane(name, merged[name].value)
    return merged


def _require_sane(name: str, value: float) -> None:
    divides = name.endswith(("efficiency", "gbs", "share", "bytes"))
    if not (math.isfinite(value) and (1e-9 if divides else 0) <= value <= 1e15):
        wanted = "above 0" if divides else "of 0 or more"
        raise WordError(f"The constant {name!r} cannot be {value}. Give a number {wanted}.", name)


def _layer_files(of: Node) -> list[Path]:
    chips = (_file("gpus", "GPU", name) for name in (gpu(of.gpu).like, of.gpu) if name)
    return [_FOLDER / "defaults.toml", *chips, _file("networks", "network", of.network)]


def _file(folder: str, what: str, name: str) -> Path:
    if name.lower() not in _stems(folder):
        raise unknown(what, name, _stems(folder))
    return _FOLDER / folder / f"{name.lower()}.toml"


@cache
def _layer(path: Path) -> Layer:
    return read_table(path, Layer)


@cache
def _stems(folder: str) -> list[str]:
    return sorted(path.stem for path in (_FOLDER / folder).glob("*.toml"))


def _spelling(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())
