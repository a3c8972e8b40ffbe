"""The plans that come with RCCL. MSCCL_ALGO_DIR replaces their folder, so a bundle takes them in."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from synth.costmodel.protocols import unsafe_on_network
from synth.files import read_bytes
from synth.table import UNBOUNDED, Table
from synth.topology.model import Cluster

_FOLDERS = ("msccl-algorithms", "../share/rccl/msccl-algorithms")  # from the library's; the first that exists
_HEADER = re.compile(rb"<algo\s[^>]*>")
_RANGE = re.compile(rb'\s(?:min|max)Bytes="[^"]*"')


def own_plans(
    library: Path | None, cluster: Cluster, tables: Sequence[Table]
) -> tuple[list[bytes], list[str]]:
    """Each as it is, but without the sizes at which the tables have a plan: RCCL needs disjoint ranges.

    Our plans need MSCCL forced on, which lets these serve groups of 8 ranks across nodes too.
    """
    places = (library, library.resolve()) if library else ()
    folder = next(filter(Path.is_dir, (path.parent / name for path in places for name in _FOLDERS)), None)
    if folder is None:
        return [], [
            "MSCCL_ALGO_DIR hides RCCL's own plans for 8 GPUs, and none were found here to keep. If your "
            "RCCL has some, put it on the library path first."
        ]
    contents = [read_bytes(path) for path in sorted(folder.iterdir()) if path.is_file()]
    warnings = []
    for protocol, reason in unsafe_on_network(cluster).items():
        if unsafe := [content for content in contents if f'proto="{protocol}"'.encode() in content]:
            contents = [content for content in contents if content not in unsafe]
            warnings.append(f"RCCL's own plans with {protocol} are left out: {reason}.")
    return [part for content in contents for part in _beside(content, tables)], warnings


def _beside(content: bytes, tables: Sequence[Table]) -> Iterator[bytes]:
    if not (header := _HEADER.search(content)):
        return
    stated = dict(re.findall(r'(\w+)="([^"]*)"', header[0].decode(errors="replace")))
    numbers = {name: int(value) for name, value in stated.items() if value.isdecimal()}
    whole = numbers.get("minBytes", 0), numbers.get("maxBytes") or UNBOUNDED
    taken = sorted(
        (row.min_bytes, row.max_bytes)
        for table in tables
        if table.ranks == numbers.get("ngpus")
        and table.request.collective == stated.get("coll", "").replace("_", "")
        and numbers.get("inplace" if table.request.in_place else "outofplace")
        for row in table.rows
        if row.schedule
    )
    for low, high in _gaps(*whole, taken):
        tag = _RANGE.sub(b"", header[0][:-1]) + f' minBytes="{low}" maxBytes="{high}">'.encode()
        yield content if (low, high) == whole else content.replace(header[0], tag, 1)


def _gaps(low: int, high: int, taken: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for first, last in (*taken, (high + 1, high + 1)):
        if low < first and low <= high:
            yield low, min(first - 1, high)
        low = max(low, last + 1)
