"""The tables that `rocm-smi --showtopo` and `amd-smi topology` print."""

from __future__ import annotations

import itertools
import json
import math
import re
from typing import Any

from synth.importers.topology import devices
from synth.importers.topology.facts import MAX_GPUS_PER_NODE, Distance, NodeFacts, Pair, Wiring
from synth.importers.topology.text import Text, table_lines

# For each table: its title in either tool, and the form of its cells.
_TABLES = {
    "weight": ("Weight between two GPUs|WEIGHT TABLE", r"[0-9]{1,9}|N/A"),
    "hops": ("Hops between two GPUs|HOPS TABLE", r"[0-9]{1,9}|N/A"),
    "type": ("Link Type between two GPUs|LINK TYPE TABLE", r"XGMI|PCIE|SELF|0|N/A|XXXX|UNKNOWN"),
    "bandwidth": ("= Bandwidth =|NUMA BW TABLE", r"[0-9]{1,9}-[0-9]{1,9}|N/A"),
}
_LABEL = re.compile(r"GPU[0-9]+|[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]")
_RECOPY = "Copy the whole output of `rocm-smi --showtopo` or `amd-smi topology`."

_Table = dict[Pair, str]


def recognizes(text: Text) -> bool:
    return bool(
        re.search("between two GPUs|(ACCESS|WEIGHT|HOPS|LINK TYPE) TABLE|ROCm System Man", text.content)
    )


def read(text: Text) -> NodeFacts:
    sizes: dict[str, int] = {}
    tables: dict[str, _Table] = {}
    for name, (title, cell) in _TABLES.items():
        sizes[name], tables[name] = _table(text, title, cell, max(sizes.values(), default=0))
    if not sizes["type"]:
        raise text.error(text.line_at(len(text.content.rstrip())), f"no table of link types. {_RECOPY}")
    sockets = dict(re.findall(r"GPU\[([0-9]+)\]\s*: \(Topology\) Numa Node: (-?[0-9]+)", text.content))
    return _facts(text, sizes["type"], tables, sockets)


def is_json(text: Text) -> bool:
    return '"link_type"' in text.content or "Link type between DRM devices" in text.content


def read_json(text: Text) -> NodeFacts:
    """What either tool prints with --json."""
    start = re.search(r'\[\s*\{|\{\s*"', text.content)
    tables: dict[str, _Table] = {name: {} for name in _TABLES}
    try:
        document = json.JSONDecoder().raw_decode(text.content, start.start() if start else 0)[0]
        cells, sockets = _amd_smi_cells(document) if isinstance(document, list) else _rocm_smi_cells(document)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise text.error(getattr(error, "lineno", 1), f"broken or unknown JSON. {_RECOPY}") from error
    number_of = {gpu: n for n, gpu in enumerate(sorted({gpu for _, a, b, _ in cells for gpu in (a, b)}))}
    for name, a, b, cell in cells:
        if a < b and re.fullmatch(_TABLES[name][1], cell.upper()):
            tables[name][number_of[a], number_of[b]] = cell.upper()
    if not 0 < len(number_of) <= MAX_GPUS_PER_NODE or len(tables["type"]) != math.comb(len(number_of), 2):
        raise text.error(1, f"not every pair of GPUs has a link type. {_RECOPY}")
    return _facts(text, len(number_of), tables, sockets)


def _amd_smi_cells(document: Any) -> tuple[list[tuple[str, int, int, str]], dict[str, str]]:
    keys = {"weight": "weight", "hops": "num_hops", "type": "link_type", "bandwidth": "bandwidth"}
    pairs = [(int(gpu["gpu"]), int(link["gpu"]), link) for gpu in document for link in gpu["links"]]
    return [(name, a, b, str(link.get(key))) for a, b, link in pairs for name, key in keys.items()], {}


def _rocm_smi_cells(document: Any) -> tuple[list[tuple[str, int, int, str]], dict[str, str]]:
    cells = [
        (pair[1].lower(), int(pair[2]), int(pair[3]), str(cell))
        for key, cell in document["system"].items()
        if (pair := re.search(r"(Weight|Hops|type) between DRM devices ([0-9]+) and ([0-9]+)", key))
    ]
    numa = "(Topology) Numa Node"
    return cells, {card.removeprefix("card"): str(own[numa]) for card, own in document.items() if numa in own}


def _facts(text: Text, gpus: int, tables: dict[str, _Table], sockets: dict[str, str]) -> NodeFacts:
    distances = {}
    for a, b in tables["type"]:
        if str(a) in sockets and str(b) in sockets:
            distances[a, b] = Distance.SOCKET if sockets[str(a)] == sockets[str(b)] else Distance.SYSTEM
        elif tables["type"][a, b] == "PCIE" and (hops := _number(tables["hops"], (a, b))):
            distances[a, b] = Distance.SOCKET if hops < 3 else Distance.SYSTEM
    wiring = _wiring(tables)
    uncounted = bool(wiring.direct) and wiring.lane_gbs is None
    return NodeFacts(
        gpus=gpus,
        vendor="amd",
        wiring=wiring,
        distances=distances,
        nics=None,
        gpu=devices.gpu_named_in(text.content),
        assumptions=("Each linked pair of GPUs has one xGMI link; no bandwidth table tells.",) * uncounted,
    )


def _table(text: Text, title: str, cell: str, expected: int) -> tuple[int, _Table]:
    """The number of GPUs, and the cell of each pair. An absent table has none."""
    found = re.search(title, text.content)
    if not found:
        return 0, {}
    start = text.line_at(found.start())
    lines = [(n, line.upper().split()) for n, line in enumerate(table_lines(text)[start:], start + 1) if line]
    header, labels = lines[0] if lines else (start, [])
    if not labels or not all(map(_LABEL.fullmatch, labels)) or expected not in (0, len(labels)):
        raise text.error(header, f"the table's header does not list every GPU. {_RECOPY}")
    if len(labels) > MAX_GPUS_PER_NODE:
        raise text.error(header, f"past the limit of {MAX_GPUS_PER_NODE} GPUs in a node.")
    rows = []
    for index, label in enumerate(labels, 1):
        line, words = lines[index] if index < len(lines) else (lines[-1][0], [])
        if words[:1] != [label] or len(words) != len(labels) + 1:
            raise text.error(line, f"expected the row of {label}, with {len(labels)} cells. {_RECOPY}")
        if wrong := [word for word in words[1:] if not re.fullmatch(cell, word)]:
            raise text.error(line, f"cannot read the cell {wrong[0][:40]!r}. {_RECOPY}")
        rows.append(words[1:])
    return len(labels), {(a, b): rows[a][b] for a, b in itertools.combinations(range(len(labels)), 2)}


def _wiring(tables: dict[str, _Table]) -> Wiring:
    """XGMI is also the type of GPUs linked only through others. Those weigh more, or have no rate."""
    pairs = [p for p, kind in tables["type"].items() if kind == "XGMI" and _number(tables["hops"], p) <= 1]
    rates_mbs = {pair: _number(tables["bandwidth"], pair) for pair in pairs}
    if any(rates_mbs.values()):
        lane_mbs = min(int(tables["bandwidth"][p].split("-")[0]) or r for p, r in rates_mbs.items() if r)
        return Wiring({pair: r / lane_mbs for pair, r in rates_mbs.items() if r}, lane_gbs=lane_mbs / 1e3)
    lightest = min((_number(tables["weight"], pair) for pair in pairs), default=0)
    return Wiring({pair: 1 for pair in pairs if _number(tables["weight"], pair) == lightest})


def _number(table: _Table, pair: Pair) -> int:
    """The cell, or the upper end of a range; 0 where there is none."""
    last = table.get(pair, "").split("-")[-1]
    return int(last) if last.isdigit() else 0
