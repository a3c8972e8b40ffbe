"""`synth.export`: a cluster in another tool's format."""

from __future__ import annotations

from pathlib import Path

from synth import files
from synth.errors import InputError
from synth.files import StrPath
from synth.importers import loading
from synth.topology.graphs import write_graphml
from synth.topology.model import Cluster
from synth.topology.simgrid import write_simgrid

_FORMATS = {".xml": ("SimGrid", write_simgrid), ".graphml": ("GraphML", write_graphml)}


def export(
    cluster: Cluster | StrPath,
    output: StrPath,
    *,
    nodes: int | None = None,
    fabric: str | None = None,
    ranks: str | None = None,
    ideal: bool = False,
) -> str:
    """Write the cluster in the format that the file's suffix names. Returns the format's name."""
    if (suffix := Path(output).suffix.lower()) not in _FORMATS:
        known = ", ".join(f"{ending} for {name}" for ending, (name, _) in _FORMATS.items())
        raise InputError(f"The name {output} tells no format. End it in {known}.")
    built, (name, write) = loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks), _FORMATS[suffix]
    with files.replacing(output) as stream:
        write(built.ideal() if ideal else built, stream)
    return name
