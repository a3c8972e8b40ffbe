"""Counts that are listed one in each row, and loads of experts by layer."""

from __future__ import annotations

import re
from typing import Any

from synth.errors import InputError
from synth.importers.matrices.sheets import Sheet, is_number, whole_count

BY_LAYER = ("logical_count", "expert_load", "expert_loads", "weight")
"""The keys under which SGLang, vLLM and EPLB keep a row of loads for each layer."""

_ROLES = {
    "layer": r"(moe_)?layer",
    "sender": r"(src|source|sender|from)(_(rank|gpu))?|(ep_)?rank|gpu",
    "receiver": r"(dst|dest|destination|receiver|target|to)(_(rank|gpu))?",
    "expert": r"((dst|to|logical)_)?expert",
    "count": r"((num|n)_)?(counts?|tokens?|bytes|load|size)(_(count|bytes))?",
}
_MAX_EXPERTS = 1 << 12


def roles_in(sheet: Sheet) -> dict[str, int]:
    """The column of each thing that the header names."""
    names = [re.sub(r"_?(id|idx|index)$", "", re.sub(r"\W+", "_", cell.lower())) for cell in sheet.rows[0]]
    return {role: n for n, name in enumerate(names) for role in _ROLES if re.fullmatch(_ROLES[role], name)}


def listed_counts(sheet: Sheet, ranks: int, layer: int | None) -> list[list[int]] | None:
    """The matrix of a sheet with a row for each pair, or for each layer. None for any other sheet."""
    roles = roles_in(sheet)
    column = roles.get("expert", roles.get("receiver"))
    is_long = column is not None and "count" in roles
    if not is_long and "layer" not in roles:
        return None
    rows = [row for row in range(1, len(sheet.rows)) if any(map(is_number, sheet.rows[row][:2]))]
    if "layer" in roles:
        layers = [sheet.count(row, roles["layer"]) for row in rows]
        chosen = _chosen(sheet.source, layers, layer, f"{', '.join(roles)}" if is_long else "layers")
        rows = [row for row, own in zip(rows, layers, strict=True) if own == chosen]
    elif layer is not None:
        raise InputError(f"{sheet.source} has no column of layers. Leave out --layer.")
    if column is None or not is_long:
        others = [n for n in range(len(sheet.rows[0])) if n not in roles.values()]
        counts = [[sheet.count(row, n) for n in others] for row in rows]
        if "sender" in roles:
            return [
                own
                for _, own in sorted(
                    zip((sheet.count(r, roles["sender"]) for r in rows), counts, strict=True)
                )
            ]
        return from_all(sheet.source, [sum(loads) for loads in zip(*counts, strict=True)], ranks)
    ends = [
        (sheet.count(row, roles["sender"]) if "sender" in roles else 0, sheet.count(row, column))
        for row in rows
    ]
    most = _MAX_EXPERTS if "expert" in roles else ranks
    for row, (sender, to) in zip(rows, ends, strict=True):
        if sender >= ranks or to >= most:
            raise InputError(
                f"{sheet.source}, row {sheet.lines[row]}: ranks count from 0 to {ranks - 1}, and experts to "
                f"at most {_MAX_EXPERTS - 1}. Correct it, or set --nodes."
            )
    width = 1 + max((to for _, to in ends), default=0) if "expert" in roles else ranks
    counts = [[0] * width for _ in range(ranks)]
    for row, (sender, to) in zip(rows, ends, strict=True):
        counts[sender][to] += sheet.count(row, roles["count"])
    return counts if "sender" in roles else from_all(sheet.source, counts[0], ranks)


def of_layer(name: str, layers: Any, layer: int | None) -> Any:
    if not isinstance(layers, list):
        raise InputError(f"{name} has no list of layers. Leave out --layer.")
    return layers[_chosen(name, list(range(len(layers))), layer, "layers")]


def layer_loads(name: str, table: Any, ranks: int, layer: int | None) -> list[list[int]]:
    """Of a row of loads for each layer, or of one such table for each step, which are summed."""
    is_steps = isinstance(table, list) and all(
        isinstance(step, list) and step and isinstance(step[0], list) for step in table
    )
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
        known = f"from {min(layers)} to {max(layers)}" if layers else "that it has"
        cause = f"rows of {rows}, not of senders" if layer is None else f"no layer {layer}"
        raise InputError(f"{name} has {cause}. Give --layer N, {known}.")
    return layer
