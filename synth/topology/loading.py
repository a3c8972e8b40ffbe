"""From what users type to a `Cluster`."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from synth import files
from synth.errors import InputError, unknown_name
from synth.files import StrPath
from synth.topology import catalogue, grids
from synth.topology.assembly import host_names, node_of
from synth.topology.documents import located, parse_description
from synth.topology.documents import write_cluster_file as write_cluster_file
from synth.topology.model import Cluster
from synth.topology.model import build as build
from synth.topology.schema import FABRICS, MAX_FILE_BYTES, MAX_GPUS, Description

_OWN_FORMAT = re.compile(r"^\s*(format|node|gpus)\s*=\s*[\d\"'{]|^\s*\[node\]", re.MULTILINE)


def cluster(
    spec: StrPath | Cluster | Description,
    *,
    nodes: int | None = None,
    fabric: str | None = None,
    ranks: str | Iterable[int] | None = None,
    like: str | None = None,
) -> Cluster:
    """The cluster with this catalogue name or alias, generated graph (`torus:4x4`) or file, or `auto`.

    `nodes` and `fabric` override what it says. `ranks` lists the GPUs that take part, in rank order.
    `like` names the catalogue node that fills the gaps of another tool's description.
    """
    if isinstance(spec, Cluster):
        description = _overridden(spec.description, nodes, fabric, ranks)
        return spec if description == spec.description else build(description, spec.name)
    if isinstance(spec, Description):
        name = spec.node if isinstance(spec.node, str) else "cluster"
        return build(_overridden(spec, nodes, fabric, ranks), name)
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f"Cannot make a cluster from {spec!r}. Give a name such as 'ndv4', or a file.")
    if isinstance(spec, str):
        if known := spec.strip().lower() if grids.is_grid(spec.strip()) else catalogue.resolve(spec):
            return cluster(Description(node=known), nodes=nodes, fabric=fabric, ranks=ranks)
        if spec.lower() == "auto":
            from synth.topology.importers import describe_this_machine

            return build(_overridden(describe_this_machine(like, nodes), nodes, fabric, ranks), "auto")
        if not re.search(r"/|\.[A-Za-z]", spec) and not os.path.lexists(spec):
            raise InputError(f"{unknown_name('cluster', spec, catalogue.names())} Or give a file, or ring:8.")
    path = Path(spec)
    text = files.read_text(path, MAX_FILE_BYTES if path.suffix == ".toml" else files.MAX_TEXT_BYTES)
    if path.suffix != ".toml" and not _OWN_FORMAT.search(text):
        from synth.topology.importers import describe

        return build(_overridden(describe([path], like, nodes, text=text), nodes, fabric, ranks), path.stem)
    with located(path, text):
        return build(_overridden(parse_description(text, path.parent), nodes, fabric, ranks), path.stem)


def _overridden(
    description: Description, nodes: int | None, fabric: str | None, ranks: str | Iterable[int] | None
) -> Description:
    if fabric is not None:
        description = _with_fabric(description, fabric)
    if not isinstance(ranks, Iterable | None):
        raise InputError(f"Cannot read the ranks {ranks!r}. List the GPUs, as in '0-8' or [0, 8, 16].")
    if ranks is not None:
        description = replace(
            description, ranks=ranks if isinstance(ranks, str) else ",".join(map(str, ranks))
        )
    return description if nodes is None else _with_nodes(description, nodes)


def _with_fabric(description: Description, name: str) -> Description:
    kind = re.sub(r"[_\s]", "-", str(name).strip().lower()).replace("-plus", "+")
    if kind == description.fabric.kind:
        return description
    if kind not in (generated := [known for known in FABRICS if known != "custom"]):
        raise unknown_name("fabric", str(name), generated)
    return replace(description, fabric=replace(description.fabric, kind=kind, switches=(), links=()))


def _with_nodes(description: Description, nodes: int) -> Description:
    if not isinstance(nodes, numbers.Integral) or nodes < 1:
        raise InputError(f"Cannot have {nodes!r} nodes. Give a whole number from 1.")
    if nodes > MAX_GPUS:
        raise InputError(f"{nodes:,} nodes are past the limit of {MAX_GPUS:,} GPUs. Use fewer.")
    is_named = description.fabric.kind == "custom" or description.fabric.domains
    if is_named and nodes < len(host_names(description)):  # the fabric names the other hosts, so they stay
        gpus = nodes * node_of(description).gpus
        return replace(description, ranks=description.ranks or f"0-{gpus - 1}")
    return replace(description, nodes=int(nodes))
