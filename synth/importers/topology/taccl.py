"""TACCL's topology JSON, and the JSON files that only give a job's size: TACCL sketches, EPLB placements."""

from __future__ import annotations

import itertools
import json
import re
from typing import Annotated

import msgspec
from msgspec import Meta

from synth.importers.topology.facts import (
    MAX_GPUS_PER_NODE,
    MAX_NICS_PER_NODE,
    Distance,
    Nic,
    NodeFacts,
    SizeFacts,
    Wiring,
)
from synth.importers.topology.text import Text, some
from synth.topology import catalogue
from synth.topology.schema import Count
from synth.units import parse_size

_START = re.compile(r'(?m)^[ \t]*(\{)\s*"')
_Cost = Annotated[float, Meta(ge=0, le=1e9)]


class _Document(msgspec.Struct, frozen=True):
    """Costs are microseconds for one chunk, whose size only the name gives."""

    name: str = ""
    gpus_per_node: Annotated[int, Meta(ge=1, le=MAX_GPUS_PER_NODE)] | None = None
    nics_per_node: Annotated[int, Meta(ge=0, le=MAX_NICS_PER_NODE)] | None = None
    links: list[list[Annotated[int, Meta(ge=0, le=99)]]] | None = None
    betas: list[list[_Cost]] | None = None
    invbws: list[list[_Cost]] | None = None
    node_betas_list: tuple[_Cost, ...] = ()
    node_invbws_list: tuple[_Cost, ...] = ()
    remote_beta: _Cost | None = None
    remote_invbw: _Cost | None = None
    nnodes: Count | None = None
    num_nodes: Count | None = None
    num_gpus: Count | None = None


def recognizes(text: Text) -> bool:
    keys = r'"(gpus_per_node|nics_per_node|node_betas_list|remote_invbw|nnodes|num_nodes)"\s*:'
    return bool(_START.search(text.content) and re.search(keys, text.content))


def read(text: Text) -> NodeFacts | SizeFacts:
    document, line = _document(text)
    if nodes := document.nnodes or document.num_nodes:
        if (document.num_gpus or 0) % nodes:
            raise text.error(line, f"{document.num_gpus} GPUs do not divide among {nodes} nodes. Check both.")
        return SizeFacts(nodes, document.num_gpus)
    like = catalogue.resolve(document.name.split("_")[0]) if document.name else None
    gpus = document.gpus_per_node or (catalogue.node(like).gpus if like else 0)
    if not gpus:
        raise text.error(line, '"gpus_per_node" is missing. Add it.')
    size = re.search(r"(?i)(?<![0-9.])[1-9][0-9]{0,2}[KMG]B", document.name)
    chunk_bytes = parse_size(size[0] if size else "1MB")
    for matrix in (document.links, document.betas or document.invbws):
        if matrix is not None and [len(row) for row in matrix] != [gpus] * gpus:
            raise text.error(line, f"each matrix needs {gpus} rows of {gpus} numbers. Check their shape.")
    # A named machine's costs were measured, and the cost model applies its own efficiencies to data sheets.
    remote_us = None if like else document.remote_beta or document.remote_invbw
    nic_gbs = chunk_bytes / remote_us / 1e3 if remote_us else None
    nics = [
        Nic(f"nic{nic}", (Distance.SOCKET,) * gpus, nic_gbs) for nic in range(document.nics_per_node or 0)
    ]
    if like:
        notes = [f"The name {document.name[:40]!r} means {like}; its rates replace the file's costs."]
    else:
        notes = [f"Costs are for chunks of {size[0] if size else '1MB'}."]
    wiring = None if like else _wiring(document, gpus, chunk_bytes, notes)
    return NodeFacts(
        gpus=gpus,
        vendor="nvidia",
        wiring=wiring,
        distances={},
        nics=None if document.nics_per_node is None else tuple(nics),
        like=like,
        assumptions=tuple(notes),
    )


def _document(text: Text) -> tuple[_Document, int]:
    """The first JSON object, whatever surrounds it, and its line."""
    start = next(_START.finditer(text.content)).start(1)
    try:
        fields, _ = json.JSONDecoder().raw_decode(text.content, start)
        return msgspec.convert(fields, _Document, strict=False), text.line_at(start)
    except json.JSONDecodeError as error:
        raise text.error(error.lineno, f"broken JSON ({error.msg}). Copy the whole file again.") from error
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise text.error(text.line_at(start), f"{error}. Correct that value.") from error


def _wiring(document: _Document, gpus: int, chunk_bytes: int, notes: list[str]) -> Wiring | None:
    """The slowest link is one lane. One cost and no matrix is TACCL's hub and spokes."""
    links, costs = document.links, document.betas or document.invbws
    if not links:
        spoke_us = document.node_betas_list or document.node_invbws_list
        if len(spoke_us) != 1 or not spoke_us[0]:
            return None
        notes.append("The file gives one cost and no links, so all GPUs hang on one switch.")
        return Wiring(switched=dict.fromkeys(range(gpus), 1), lane_gbs=chunk_bytes / spoke_us[0] / 1e3)
    notes.append("No link passes a switch.")
    pairs = list(itertools.combinations(range(gpus), 2))
    if one_way := [f"gpu{a}-gpu{b}" for a, b in pairs if bool(links[a][b]) != bool(links[b][a])]:
        notes.append(f"Links go both ways, so those listed one way only are left out: {some(one_way)}.")
    pairs = [(a, b) for a, b in pairs if links[a][b] and links[b][a]]
    if not costs or not pairs or not all(costs[a][b] for a, b in pairs):
        return Wiring({(a, b): links[a][b] for a, b in pairs})
    slowest_us = max(costs[a][b] for a, b in pairs)
    lanes = {(a, b): links[a][b] * slowest_us / costs[a][b] for a, b in pairs}
    return Wiring(lanes, lane_gbs=chunk_bytes / slowest_us / 1e3)
