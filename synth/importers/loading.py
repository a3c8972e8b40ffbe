"""From what users type to a `Cluster`."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from synth import files
from synth.errors import InputError, unknown_name
from synth.files import StrPath
from synth.topology import catalogue, grids
from synth.topology.assembly import host_names, listed_gpus, node_numbers, node_of
from synth.topology.documents import located, parse_description
from synth.topology.documents import write_cluster_file as write_cluster_file
from synth.topology.hostlists import expand_hosts
from synth.topology.hosts import on_hosts
from synth.topology.model import Cluster
from synth.topology.model import build as build
from synth.topology.schema import FABRICS, MAX_FILE_BYTES, MAX_GPUS, Description
from synth.units import counted

if TYPE_CHECKING:
    import networkx

_OWN_FORMAT = re.compile(r"^\s*(format|node|gpus)\s*=\s*[\d\"'{]|^\s*\[node\]", re.MULTILINE)


def cluster(
    spec: StrPath | Cluster | Description | networkx.Graph,
    *,
    nodes: int | None = None,
    fabric: str | None = None,
    ranks: str | Iterable[int] | None = None,
    like: str | None = None,
    hosts: str | Iterable[str] | None = None,
) -> Cluster:
    """The cluster with this catalogue name or alias, generated graph (`torus:4x4`) or file, or `auto`.

    A networkx graph or a GraphML file is read as a list of links.
    `nodes` and `fabric` override what it says. `ranks` lists the GPUs that take part, in rank order.
    `like` names the catalogue node that fills the gaps of another tool's description. `hosts` picks a job's
    nodes out of it, in rank order; `ranks` then counts among their GPUs.
    """
    if hosts is not None:
        return _of_hosts(cluster(spec, fabric=fabric, like=like), hosts, nodes, ranks)
    if isinstance(spec, Cluster):
        description = _overridden(spec.description, nodes, fabric, ranks)
        return spec if description == spec.description else build(description, spec.name)
    if isinstance(spec, Description):
        name = spec.node if isinstance(spec.node, str) else "cluster"
        return build(_overridden(spec, nodes, fabric, ranks), name)
    if hasattr(spec, "is_multigraph"):
        from synth.topology.graphs import from_graph

        return cluster(from_graph(spec), nodes=nodes, fabric=fabric, ranks=ranks)
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f"Cannot make a cluster from {spec!r}. Give a name such as 'ndv4', or a file.")
    if isinstance(spec, str):
        if known := spec.strip().lower() if grids.is_grid(spec.strip()) else catalogue.resolve(spec):
            return cluster(Description(node=known), nodes=nodes, fabric=fabric, ranks=ranks)
        if spec.lower() == "auto":
            from synth.importers.topology import describe_this_machine

            return build(_overridden(describe_this_machine(like, nodes), nodes, fabric, ranks), "auto")
        if not re.search(r"/|\.[A-Za-z]", spec) and not os.path.lexists(spec):
            raise InputError(f"{catalogue.unknown_machine('cluster', spec)} Or give a file, or ring:8.")
    path = Path(spec)
    text = files.read_text(path, MAX_FILE_BYTES if path.suffix == ".toml" else files.MAX_TEXT_BYTES)
    if path.suffix != ".toml" and "<graphml" in text:
        from synth.topology.graphs import from_graphml

        with located(path, ""):
            return build(_overridden(from_graphml(text), nodes, fabric, ranks), path.stem)
    if path.suffix != ".toml" and not _OWN_FORMAT.search(text):
        from synth.importers.topology import describe

        return build(_overridden(describe([path], like, nodes, text=text), nodes, fabric, ranks), path.stem)
    with located(path, text):
        return build(_overridden(parse_description(text, path.parent), nodes, fabric, ranks), path.stem)


def _of_hosts(
    whole: Cluster, hosts: str | Iterable[str], nodes: int | None, ranks: str | Iterable[int] | None
) -> Cluster:
    names = expand_hosts(hosts if isinstance(hosts, str) else ",".join(map(str, hosts)), "hosts")
    if nodes not in (None, len(names)):
        raise InputError(f"The list has {counted(len(names), 'host')}, not {nodes}. Leave out --nodes.")
    part = on_hosts(whole, names)
    if ranks is None:
        return part
    return cluster(part, ranks=part.gpu_of_rank[listed_gpus(_ranks_text(ranks), part.ranks)].tolist())


def _ranks_text(ranks: str | Iterable[int]) -> str:
    if not isinstance(ranks, Iterable):
        raise InputError(f"Cannot read the ranks {ranks!r}. List the GPUs, as in '0-8' or [0, 8, 16].")
    return ranks if isinstance(ranks, str) else ",".join(map(str, ranks))


def _overridden(
    description: Description, nodes: int | None, fabric: str | None, ranks: str | Iterable[int] | None
) -> Description:
    if fabric is not None:
        description = _with_fabric(description, fabric)
    if nodes is not None:
        description = _with_nodes(description, nodes)
    if ranks is None:
        return description
    text = _ranks_text(ranks)
    if nodes is not None:  # a custom fabric keeps its other nodes, which the ranks must not name
        listed_gpus(text, nodes * node_of(description).gpus)
    return replace(description, ranks=text)


def _with_fabric(description: Description, name: str) -> Description:
    kind = re.sub(r"[_\s]", "-", str(name).strip().lower()).replace("-plus", "+")
    if kind == description.fabric.kind:
        return description
    if kind not in (generated := [known for known in FABRICS if known != "custom"]):
        raise unknown_name("fabric", str(name), generated)
    return replace(description, fabric=replace(description.fabric, kind=kind, switches=(), links=()))


def _with_nodes(description: Description, nodes: int) -> Description:
    """With fewer than it has: the first ones, without the ranks and the faults of the others."""
    if not isinstance(nodes, numbers.Integral) or nodes < 1:
        raise InputError(f"Cannot have {nodes!r} nodes. Give a whole number from 1.")
    if nodes > MAX_GPUS:
        raise InputError(f"{nodes:,} nodes are past the limit of {MAX_GPUS:,} GPUs. Use fewer.")
    names, gpus = host_names(description), node_of(description).gpus
    if nodes >= len(names):
        return replace(description, nodes=int(nodes))
    ranks = description.ranks
    if ranks is not None:
        ranks = ",".join(str(gpu) for gpu in listed_gpus(ranks, len(names) * gpus) if gpu < nodes * gpus)
    if ranks == "":
        raise InputError(
            f"The cluster's `ranks` are all past its first {counted(nodes, 'node')}. Leave out --nodes."
        )
    if description.fabric.kind == "custom" or description.fabric.domains:  # it names the other hosts too
        return replace(description, ranks=f"0-{nodes * gpus - 1}" if ranks is None else ranks)
    number_of = node_numbers(names)
    faults = {
        f: share for f, share in description.faults.items() if number_of.get(f.split("/")[0], 0) < nodes
    }
    return replace(description, nodes=int(nodes), ranks=ranks, faults=faults)
