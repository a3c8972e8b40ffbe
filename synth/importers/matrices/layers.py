"""Counts that are listed one in each row, and loads of experts by layer."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from synth.errors import InputError
from synth.importers.matrices.sheets import Sheet, is_number, is_total, whole_count

_BY_LAYER = ("logical_count", "expert_load", "expert_loads", "weight")
"""The keys under which SGLang, vLLM and EPLB keep a row of loads for each layer."""

_ROLES = {
    "layer": r"(moe_)?layer",
    "sender": r"(src|source|sender|from)(_(rank|gpu))?|(ep_)?rank|gpu",
    "receiver": r"(dst|dest|destination|receiver|target|to)(_(rank|gpu))?",
    "expert": r"((dst|to|logical)_)?expert",
    "count": r"((num|n)_)?(counts?|tokens?|bytes|load|size)(_(count|bytes))?",
}
_LAYER_LABEL = re.compile(r"(?i)(moe_)?layers?[_ .]?[0-9]+")
_MAX_EXPERTS = 1 << 12


def listed_counts(sheet: Sheet, ranks: int, layer: int | None, in_tokens: bool) -> list[list[int]] | None:
    """The matrix of a sheet with a row for each pair, or for each layer. None for any other sheet."""
    roles = _roles(sheet)
    is_long = bool(roles.keys() & {"expert", "receiver"}) and (len(roles) > 1 or len(sheet.rows[0]) == 2)
    if not is_long and "layer" not in roles:
        return None
    rows = [
        row for row, cells in enumerate(sheet.rows) if any(map(is_number, cells)) and not is_total(cells[0])
    ]
    rows = [row for row in rows if row or _LAYER_LABEL.fullmatch(sheet.rows[0][0])]
    if not rows:
        raise InputError(f"{sheet.source} has no counts. Write them below the header.")
    if "layer" in roles:
        layers = [_index(sheet, row, roles["layer"]) for row in rows]
        chosen = _chosen(sheet.source, layers, layer, ", ".join(roles) if is_long else "layers")
        rows = [row for row, own in zip(rows, layers, strict=True) if own == chosen]
    elif layer is not None:
        raise InputError(f"{sheet.source} has no column of layers. Leave out --layer.")
    others = [column for column in range(len(sheet.rows[0])) if column not in roles.values()]
    if is_long:
        return _from_pairs(
            sheet, rows, roles | {"count": _count_column(sheet, roles, others, in_tokens)}, ranks
        )
    counts = {row: [sheet.count(row, column) for column in others] for row in rows}
    if "sender" in roles:
        return [counts[row] for row in sorted(rows, key=lambda row: _index(sheet, row, roles["sender"]))]
    return from_all(sheet.source, [sum(loads) for loads in zip(*counts.values(), strict=True)], ranks)


def _roles(sheet: Sheet) -> dict[str, int]:
    """The column of each thing that the header names. Rows that are labelled as layers need no header."""
    names = [re.sub(r"_?(id|idx|index)$", "", re.sub(r"\W+", "_", cell.lower())) for cell in sheet.rows[0]]
    roles = {role: n for n, name in enumerate(names) for role in _ROLES if re.fullmatch(_ROLES[role], name)}
    return roles | ({"layer": 0} if any(_LAYER_LABEL.fullmatch(row[0]) for row in sheet.rows[1:2]) else {})


def _index(sheet: Sheet, row: int, column: int) -> int:
    """A rank, an expert or a layer: `3`, or `gpu3`."""
    label = re.fullmatch(r"[A-Za-z][A-Za-z_ .]*([0-9]{1,9})", sheet.rows[row][column])
    return int(label[1]) if label else sheet.count(row, column)


def _count_column(sheet: Sheet, roles: dict[str, int], others: list[int], in_tokens: bool) -> int:
    """The one that is named as a count, or else the only one left. Its name must not gainsay its unit."""
    if "count" not in roles and len(others) != 1:
        raise InputError(f"{sheet.source} has columns of {', '.join(roles)}, and no count. Name one `count`.")
    column = roles["count"] if "count" in roles else others[0]
    if (unit := "bytes" if in_tokens else "token") in sheet.rows[0][column].lower():
        remedy = "Leave out --token-bytes" if in_tokens else "Give --token-bytes"
        raise InputError(f"{sheet.source} counts {unit.removesuffix('s')}s. {remedy}.")
    return column


def _from_pairs(sheet: Sheet, rows: list[int], roles: dict[str, int], ranks: int) -> list[list[int]]:
    """Repeated pairs, as of several steps, are summed."""
    column, most = (roles["expert"], _MAX_EXPERTS) if "expert" in roles else (roles["receiver"], ranks)
    sent: Counter[tuple[int, int]] = Counter()
    for row in rows:
        sender, to = (
            _index(sheet, row, roles["sender"]) if "sender" in roles else 0,
            _index(sheet, row, column),
        )
        if sender >= ranks or to >= most:
            raise InputError(
                f"{sheet.source}, row {sheet.lines[row]}: ranks count from 0 to {ranks - 1}, and experts to "
                f"at most {_MAX_EXPERTS - 1}. Correct it, or set --nodes."
            )
        sent[sender, to] += sheet.count(row, roles["count"])
    width = 1 + max(to for _, to in sent) if "expert" in roles else ranks
    counts = [[sent[sender, to] for to in range(width)] for sender in range(ranks)]
    return counts if "sender" in roles else from_all(sheet.source, counts[0], ranks)


def placed_experts(sheet: Sheet, layer: int | None) -> list[tuple[int, int]] | None:
    """Each expert with its rank, if the header names both."""
    roles = _roles(sheet)
    if "expert" not in roles or (column := roles.get("receiver", roles.get("sender"))) is None:
        return None
    rows = list(range(1, len(sheet.rows)))
    if "layer" in roles and len(set(layers := [_index(sheet, row, roles["layer"]) for row in rows])) > 1:
        chosen = _chosen(sheet.source, layers, layer, "layers")
        rows = [row for row, own in zip(rows, layers, strict=True) if own == chosen]
    return [(_index(sheet, row, roles["expert"]), _index(sheet, row, column)) for row in rows]


def key_by_layer(document: dict[str, Any]) -> str | None:
    """The key of a table with a row of loads for each layer: a known one, or one that says so."""
    keys = [key for key in _BY_LAYER if key in document]
    if "matrix" not in document:
        keys += [key for key, value in document.items() if "layer" in str(key).lower() and is_table(value)]
    return keys[0] if keys else None


def is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], list)


def of_layer(name: str, layers: Any, layer: int | None) -> Any:
    if not isinstance(layers, list):
        raise InputError(f"{name} has no list of layers. Leave out --layer.")
    return layers[_chosen(name, list(range(len(layers))), layer, "layers")]


def layer_loads(name: str, table: Any, ranks: int, layer: int | None) -> list[list[int]]:
    """Of a row of loads for each layer, or of one such table for each step, which are summed."""
    is_steps = isinstance(table, list) and all(map(is_table, table))
    rows = [of_layer(name, step, layer) for step in (table if is_steps else [table])]
    if not all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
        raise InputError(f"{name} is no table. Give a row of the experts' loads for each layer.")
    return from_all(name, [sum(whole_count(n, name) for n in own) for own in zip(*rows, strict=True)], ranks)


def from_all(name: str, loads: list[int], ranks: int) -> list[list[int]]:
    """A load does not say who sent it, so all ranks send alike, and take turns at the remainders."""
    if len(loads) > _MAX_EXPERTS:
        raise InputError(f"{name} is past the limit of {_MAX_EXPERTS:,} experts. Check its rows.")
    return [[(load + (rank + n) % ranks) // ranks for n, load in enumerate(loads)] for rank in range(ranks)]


def _chosen(name: str, layers: list[int], layer: int | None, rows: str) -> int:
    if layer is None or layer not in layers:
        known = f", from {min(layers)} to {max(layers)}" if layers else ""
        cause = f"rows of {rows}, not of senders" if layer is None else f"no layer {layer}"
        raise InputError(f"{name} has {cause}. Give --layer N{known}.")
    return layer
