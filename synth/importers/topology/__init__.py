"""Other tools' descriptions of machines and networks, and of this machine, as cluster files.

A reader for each format gives plain facts. `combining` fills their gaps, and lists what it assumed.
"""

from __future__ import annotations

from collections.abc import Sequence

from synth import files
from synth.errors import InputError
from synth.files import StrPath
from synth.importers.topology.combining import Import, combine
from synth.importers.topology.facts import Facts
from synth.importers.topology.formats import read_facts
from synth.importers.topology.this_machine import describe_this_machine
from synth.topology.schema import Description
from synth.units import counted

__all__ = ["Import", "describe", "describe_this_machine", "import_files"]

_MAX_BYTES = 32 << 20  # ibnetdiscover prints about 500 bytes for each NIC


def import_files(paths: Sequence[StrPath], like: str | None = None, nodes: int | None = None) -> Import:
    """At most one description of a node and one of a network. `like` is a node that fills their gaps."""
    imported = combine([_source(path) for path in paths], like, nodes)
    if nodes not in (None, imported.nodes):
        raise InputError(
            f"The files describe {counted(imported.nodes, 'node')}, not {nodes}. Leave out --nodes."
        )
    return imported


def describe(
    paths: Sequence[StrPath], like: str | None = None, nodes: int | None = None, *, text: str | None = None
) -> Description:
    """`nodes` counts where no file lists hosts. `text` is the only file's, for a pipe reads just once."""
    return combine([_source(path, text) for path in paths], like, nodes).description


def _source(path: StrPath, text: str | None = None) -> tuple[str, Facts]:
    return str(path), read_facts(str(path), files.read_text(path, _MAX_BYTES) if text is None else text)
