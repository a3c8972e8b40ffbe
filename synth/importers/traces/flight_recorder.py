"""Dumps of PyTorch's Flight Recorder: the last calls of one rank, as a pickle or as JSON."""

from __future__ import annotations

import io
import json
import pickle
import pickletools
import re
from pathlib import Path
from typing import Any, NoReturn

from synth import files
from synth.files import StrPath
from synth.importers.traces import calls
from synth.importers.traces.calls import RECEIVE, SEND, Trace

MAX_DUMP_BYTES = 256 << 20


class _PlainData(pickle.Unpickler):
    """A pickle can call only what it finds by name, so this one can call nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"it asks for the code {module}.{name}, but a dump holds only plain data")


def read_dump(path: StrPath) -> Trace:
    dump = _document(files.read_bytes(path, MAX_DUMP_BYTES))
    groups = {name: calls.ranks_listed(group["ranks"]) for name, group in dump.get("pg_config", {}).items()}
    listed = [set(members) for members in groups.values() if members]
    trace = Trace(_rank(Path(path), listed), max(map(max, listed)) + 1 if listed else None)
    for entry in dump["entries"]:
        name, types = entry["profiling_name"], [*entry["input_dtypes"], *entry["output_dtypes"]]
        if not (collective := calls.collective_named(name)) or not types:
            if types and not trace.notes and not name.endswith(("barrier", "coalesced")):
                trace.notes.append(f"Calls such as {name[:40]!r} are no known collective, and are left out.")
            continue
        members = groups.get(entry["process_group"][0])
        if members and collective in (SEND, RECEIVE) and (ends := re.search(r"(\d+)(?:->|<-)(\d+)", name)):
            members = tuple(sorted(members[int(end)] for end in ends.groups()))
        counts = calls.elements(entry["input_sizes"]), calls.elements(entry["output_sizes"])
        size = len(members or ())
        if not size and collective in ("allgather", "reducescatter") and min(counts) not in (0, max(counts)):
            size = max(counts) // min(counts)
        call = calls.signature(collective, size, members, counts, calls.dtype_named(types[0]))
        trace.counts[call] += 1
        if 0 < float(entry.get("duration_ms") or 0) < 1e12:
            trace.times_us[call].append(1e3 * float(entry["duration_ms"]))
    return trace


def _document(content: bytes) -> Any:
    if not content.startswith(pickle.PROTO):
        return json.loads(files.decode_text(content))
    for opcode, argument, _ in pickletools.genops(content):  # a damaged length or index would take gigabytes
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > len(content):
            raise ValueError("it is damaged")
    try:
        return _PlainData(io.BytesIO(content)).load()
    except pickle.UnpicklingError as error:
        raise ValueError(str(error)) from error


def _rank(path: Path, groups: list[set[int]]) -> int | None:
    """The one rank that is in all the dump's groups, or else the number that ends the file's name."""
    if groups and len(common := set.intersection(*groups)) == 1:
        return min(common)
    numbers = re.findall(r"\d+", path.name)
    return int(numbers[-1]) if numbers else None
