"""Reads the tables, CSV or JSON of nccl-tests and rccl-tests, from among whatever else was printed.

It takes old and new columns, further ones (-I, -S) and several runs in a file, and passes over runs that are
no collective. Launcher prefixes, colours and `NCCL INFO` inside a row are removed. A timing that failed its
check is dropped and counted. The collective comes from the test's name, else the columns, else the file's
name, else the caller.
"""

from __future__ import annotations

import csv
import json
import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from synth.errors import InputError
from synth.files import StrPath, read_text
from synth.importers.topology.devices import gpu_named_in
from synth.importers.topology.text import without_escapes
from synth.kinds import Kind
from synth.units import MAX_SIZE_BYTES, counted

_ELEMENT_BYTES = {
    "int8": 1, "uint8": 1, "char": 1, "f8e4m3": 1, "f8e5m2": 1, "fp8_e4m3": 1, "fp8_e5m2": 1,
    "half": 2, "bfloat16": 2, "int": 4, "int32": 4, "uint32": 4, "float": 4,
    "int64": 8, "uint64": 8, "double": 8,
}  # fmt: skip
_TOLERANCE = {"half": 1e-2, "bfloat16": 1e-2, "float": 1e-5, "double": 1e-12}  # per rank, in old versions

_MAX_LINE = 1000  # characters that are looked at
_TIME, _RATE = r"\d{1,12}(?:\.\d{1,9})?(?:e\+\d\d)?", r"\d{1,9}\.\d+"
_TIMING = rf"({_TIME})\s+({_RATE})\s+({_RATE})\s+(N/A|\d+(?:\.\d+)?(?:e[-+]\d+)?\*?)"
_TIMINGS = re.compile(rf"\s+{_TIMING}")
_ROW = re.compile(
    rf"(?<![\w.-])(\d{{1,15}})\s+(\d{{1,15}})\s+({'|'.join(_ELEMENT_BYTES)})\b"
    r"(?:\s+(sum|prod|max|min|avg|mulsum|none))?"
    rf"(?:\s+(-1|\d{{1,7}}(?=\s+{_TIMING}|$|[A-Za-z])))?"
)
_REST_OF_ROW = re.compile(rf"(?:^|(?<=[:\]\w]))(?:\s+{_TIMING}){{1,2}}\s*$")
_RANK = re.compile(r"#\s*Rank\s+(\d{1,7})\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)")
_TEST = re.compile(r"(?<![a-z_])([a-z_]{1,30})_perf(?:_mpi)?\b")
_VARIABLE, _VALUE = r"\bNCCL_(ALGO|PROTO|MAX_NCHANNELS|NVLS_ENABLE)", r"([\w^,:;]{1,200})"
_SETTING = re.compile(rf"{_VARIABLE} set by environment to {_VALUE}\.?\s*$")
_ASSIGNMENT = re.compile(rf"{_VARIABLE}=['\"]?{_VALUE}")
_BLOCK = ("time", "algbw", "busbw", "#wrong")
_OTHER_NAMES = {"cputime": "time", "error": "#wrong"}


@dataclass(frozen=True)
class Row:
    size_bytes: int
    in_place: bool
    time_us: float


@dataclass(frozen=True)
class Log:
    """One run of one test."""

    path: str
    kind: Kind
    ranks: int
    hosts: int  # 0 unless it lists all its devices
    rows: tuple[Row, ...]
    dropped: int  # timings that failed their check
    launch: str
    algorithm: str | None  # what NCCL_ALGO says of this collective: `tree`, `ring,tree` or `^nvls`
    protocol: str | None
    max_channels: int | None
    gpu: str | None = None  # the model that its devices are; as the log names it, if it is unknown
    nvls: bool = True  # False under NCCL_NVLS_ENABLE=0


@dataclass
class _Run:
    """What has been read of one run so far."""

    test: str | None = None
    launch: str = "stream"
    placements: tuple[bool, ...] = (False, True)
    ranks: int | None = None
    hosts: set[str] = field(default_factory=set)
    gpu: str | None = None
    columns: list[str] = field(default_factory=list)  # from the first time on, if any are unusual
    settings: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    dropped: int = 0
    shares: list[int] = field(default_factory=list)  # each row's size over the call's count
    bus_factors: list[float] = field(default_factory=list)
    sums: bool | None = None
    rooted: bool | None = None
    checked: set[bool] = field(default_factory=set)  # the placements whose results were checked

    @property
    def has_timings(self) -> bool:
        return bool(self.rows or self.dropped)

    def add(self, size_bytes: int, in_place: bool, time_us: float, check: str, dtype: str) -> None:
        if not (0 < size_bytes <= MAX_SIZE_BYTES and 0 < time_us < math.inf):
            self.dropped += size_bytes != 0
            return
        if check.upper() not in ("N/A", ""):
            self.checked.add(in_place)
            is_old_error = "e" in check and not check.startswith("1e+")
            tolerance = _TOLERANCE.get(dtype, 0) * (self.ranks or 64) if is_old_error else 0
            if check.endswith("*") or not float(check) <= min(tolerance, 0.999):
                self.dropped += 1
                return
        self.rows.append(Row(size_bytes, in_place, time_us))


def read_logs(path: StrPath, ranks: int, kind: Kind | None = None) -> list[Log]:
    """The runs in one file, which must have been made on `ranks` ranks.

    A run that does not name its collective is recognized by its columns, then by the file's name. `kind`
    settles what these leave open, and passes over other runs; so are tests that are no collective.
    """
    text = read_text(path)
    lines = [without_escapes(line[:_MAX_LINE]) for line in text.split("\n")]
    found = _json_runs(text, path) or list(_csv_runs(lines, path)) or _table_runs(lines)
    runs = [run for run in found if run.has_timings]
    if not runs:
        raise InputError(
            f"{path} has no rows of results. Give the whole output of a test such as all_reduce_perf."
        )
    logs, refusals = [], []
    for run in runs:
        try:
            logs.append(_log(run, str(path), ranks, kind))
        except InputError as refusal:
            refusals.append(refusal)
        if _ranks(run) not in (None, ranks):
            raise InputError(
                f"{path} was measured on {counted(_ranks(run) or 0, 'rank')}, but the cluster has {ranks}. "
                "Set --nodes or --ranks to match, or leave this log out."
            )
    if not logs:
        raise refusals[0]
    return logs


def _table_runs(lines: list[str]) -> Iterator[_Run]:
    run, unfinished = _Run(), None
    for line in lines:
        if "NCCL INFO" in line or "NCCL WARN" in line:
            if setting := _SETTING.search(line):
                run.settings[setting[1]] = setting[2].lower()
            line = _without_message(line, run.hosts)
        if row := _ROW.search(line):
            unfinished = _read_row(run, row, _usual_columns(run, line[row.end() :]), run.placements)
        elif unfinished and (rest := _REST_OF_ROW.search(line)):
            unfinished = _read_row(run, unfinished[0], rest[0], unfinished[1])
        else:
            begins = "nThread" in line or "Using devices" in line or "out-of-place" in line or _test(line)
            assigned = _ASSIGNMENT.findall(line.partition("#")[0]) if _is_command(line) else []
            if (begins or assigned) and run.has_timings:
                yield run
                run = _Run(test=None if assigned or "nThread" in line or _test(line) else run.test)
            run.settings |= {name: value.lower() for name, value in assigned}
            unfinished = None if "#" in line else unfinished
            _read_heading(run, line)
    yield run


def _without_message(line: str, hosts: set[str]) -> str:
    """A message may begin in the middle of a row, with the host's name right after a number."""
    before = re.split(r":\d+:\d+ \[\d+\]|NCCL (?:INFO|WARN)", line, maxsplit=1)[0]
    word = before.rpartition(" ")[2]
    cut = next((start for start in range(len(word)) if word[start:] in hosts), len(word))
    return before[: len(before) - len(word) + cut]


def _is_command(line: str) -> bool:
    """The command that starts a test, or a line of `env`, of a script or of its trace. Prose is neither."""
    return bool(_test(line) or re.match(r"[+$\s]*(export |declare -x )?NCCL_\w+=\S+\s*$", line))


def _test(line: str) -> str | None:
    named = _TEST.search(line) if "_perf" in line and "concluded" not in line else None
    return named[1] if named else None


def _read_heading(run: _Run, line: str) -> None:
    run.test = _test(line) or run.test
    if rank := _RANK.search(line):
        run.hosts.add(rank[3])
        run.gpu = run.gpu or _gpu(line[rank.end() :])
        run.ranks = max(run.ranks or 0, int(rank[1]) + 1) if rank[2] in (None, "0") else run.ranks
    elif "nThread" in line:
        run.launch = "graph" if re.search(r"graph: *[1-9]", line) else "stream"
    elif "#" in line and ("in-place" in line or "out-of-place" in line):
        run.placements = (False,) * ("out-of-place" in line) + (True,) * ("in-place" in line)
    elif "#" in line and "algbw" in line:
        names = [_OTHER_NAMES.get(word, word) for word in line.lower().split()]
        names = names[names.index("time") :] if "time" in names else []
        run.columns = names if set(_BLOCK) < set(names) else []


def _gpu(device: str) -> str | None:
    """Older drivers leave the maker's name out."""
    name = device.rpartition("]")[2].strip()
    unknown = re.fullmatch(r"(?:NVIDIA|Tesla|Quadro|AMD Instinct) ([\w -]{0,40}\d[\w -]{0,40})", name)
    return gpu_named_in(device) or gpu_named_in(f"NVIDIA {name}") or (unknown[1] if unknown else None)


def _usual_columns(run: _Run, text: str) -> str:
    """The timings of a row whose header names further columns, without those."""
    cells = list(zip(run.columns, text.split(), strict=False))
    blocks = zip(*([cell for name, cell in cells if name == wanted] for wanted in _BLOCK), strict=False)
    return "".join(f" {cell}" for block in blocks for cell in block) if run.columns else text


def _json_runs(text: str, path: StrPath) -> list[_Run]:
    """nccl-tests writes a document for each run; rccl-tests a list of rows, or a row on each line."""
    start = re.search(r'(?m)^\s{0,99}(\[\s*)?\{\s*"', text)
    if not start or not re.search(r'"(alg_bw|algBw)"', text):
        return []
    runs, rows, at = [], [], start.start()
    try:
        while following := re.compile(r'(\[\s*)?\{\s*"').search(text, at):
            document, at = json.JSONDecoder().raw_decode(text, following.start())
            if isinstance(document, dict) and "results" in document:
                runs.append(_json_run(document))
            else:
                rows += document if isinstance(document, list) else [document]
        by_test: dict[tuple[str, int], _Run] = {}
        for row in rows:
            key = str(row["name"]), int(row["ranks"]) * int(row.get("gpusPerRank", 1))
            run = by_test.setdefault(key, _Run(test=key[0], ranks=key[1]))
            check = str(row.get("wrong", row.get("#wrong", "")))
            run.add(
                int(row["size"]), bool(int(row["inPlace"])), float(row["time"]), check, str(row.get("type"))
            )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{path} is cut off, or no JSON of nccl-tests or rccl-tests. Save it again."
        ) from error
    return [*runs, *by_test.values()]


def _json_run(document: dict[str, Any]) -> _Run:
    config = document.get("config", {})
    devices = config.get("devices", [])
    run = _Run(
        test=_test(" ".join(document.get("args", ()))[:_MAX_LINE]),
        launch="graph" if int(config.get("graph") or 0) else "stream",
        ranks=sum(not int(device.get("group") or 0) for device in devices) or None,
        hosts={str(device.get("hostname")) for device in devices},
        gpu=_gpu(str(devices[0].get("device_info"))) if devices else None,
    )
    for name, _, value in (str(variable).partition("=") for variable in document.get("env", ())):
        run.settings[name.removeprefix("NCCL_")] = value.lower()
    for row in document["results"]:
        for in_place, timing in ((False, row.get("out_of_place")), (True, row.get("in_place"))):
            if timing:
                check = "" if timing.get("nwrong") is None else f"{float(timing['nwrong']):f}"
                time_us = float(timing["time"] if "time" in timing else timing["cpu_time"])
                run.add(int(row["size"]), in_place, time_us, check, str(row.get("type")))
    return run


def _read_row(
    run: _Run, row: re.Match[str], text: str, placements: tuple[bool, ...]
) -> tuple[re.Match[str], tuple[bool, ...]] | None:
    """Reads the timings at the start of `text`. Returns what is still to come of this row, if anything."""
    size_bytes, count, dtype, position = int(row[1]), int(row[2]), row[3], 0
    run.sums, run.rooted = row[4] not in (None, "none"), row[5] not in (None, "-1")
    if count:
        run.shares.append(size_bytes // (count * _ELEMENT_BYTES[dtype]))
    while placements and (timing := _TIMINGS.match(text, position)):
        run.add(size_bytes, placements[0], float(timing[1]), timing[4], dtype)
        if float(timing[2]) >= 10:
            run.bus_factors.append(float(timing[3]) / float(timing[2]))
        placements, position = placements[1:], timing.end()
    return (row, placements) if placements else None


def _csv_runs(lines: list[str], path: StrPath) -> Iterator[_Run]:
    runs: dict[tuple[str | None, int | None], _Run] = {}
    names: list[str] = []
    delimiter = ","
    for number, line in enumerate(lines, 1):
        mark = max(",;\t", key=line.count)
        heading = _fields(line, mark) if mark in line and "size" in line.lower() else []
        heading = [re.sub(r"[\s_(\[]+(b|bytes|us)\W?$", "", name.lower()) for name in heading]
        if {"size", "time"} <= set(heading):
            names, delimiter = heading, mark
        elif names and (cells := _cells(names, _fields(line, delimiter))):
            try:
                test = cells["collective"].lower() if "collective" in cells else None
                ranks = (
                    _whole(cells["ranks"]) * _whole(cells.get("gpusperrank", "1"))
                    if "ranks" in cells
                    else None
                )
                runs.setdefault((test, ranks), _Run(test=test, ranks=ranks)).add(
                    _whole(cells["size"]),
                    cells.get("inplace", "0").lower() in ("1", "1.0", "1,0", "true"),
                    _decimal(cells["time"], delimiter),
                    cells.get("#wrong", "").replace(",", "."),
                    cells.get("type", ""),
                )
            except (ValueError, OverflowError) as error:
                raise InputError(
                    f"{path}, line {number}: cannot read this row's size, time and check. Mend or remove it."
                ) from error
    yield from runs.values()


def _fields(line: str, delimiter: str) -> list[str]:
    """Without the empty cells that a spreadsheet adds at the end."""
    reader = csv.reader([line.rstrip(f"{delimiter} ")], delimiter=delimiter)
    return [text.strip() for text in next(reader, [])]


def _cells(names: list[str], fields: list[str]) -> dict[str, str]:
    """Of a row of results; empty for any other line. rccl-tests leaves its column of nodes unnamed."""
    if len(fields) >= len(names):
        cells = dict(zip(names, fields[len(fields) - len(names) :], strict=True))
        return cells | {name: fields[at] for at, name in enumerate(names) if name == "collective"}
    cells = dict(zip(names, fields, strict=False))
    return (
        cells
        if "rankspernode" not in names and "time" in cells and cells.get("size", "")[:1].isdigit()
        else {}
    )


def _whole(cell: str) -> int:
    """A mark before three digits parts thousands."""
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}([.,\s]\d{3})+", cell)
    return int(float(re.sub(r"\D", "", cell) if is_grouped else cell.replace(",", ".")))


def _decimal(cell: str, delimiter: str) -> float:
    """A comma is the decimal mark, unless it parts thousands in a file whose cells it parts too."""
    is_grouped = delimiter == "," and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", cell)
    return float(cell.replace(",", "" if is_grouped else "."))


def _ranks(run: _Run) -> int | None:
    """Where the list of devices was cut off, the columns may still tell."""
    shares = statistics.mode(run.shares) if run.shares else 1
    if shares > 1:
        return shares
    factor = statistics.median(run.bus_factors) if run.bus_factors else 1
    if run.ranks is None and run.sums and not run.rooted and 1.01 < factor < 1.92:
        return round(2 / (2 - factor))
    return run.ranks


def _log(run: _Run, path: str, ranks: int, wanted: Kind | None) -> Log:
    kinds = _named(run.test) if run.test else _by_columns(run)
    if not kinds:
        what = f"measures {run.test[:40]!r}" if run.test else "has the columns of a test such as sendrecv"
        raise InputError(f"{path} {what}, an unknown collective. Give a log of one such as all_reduce_perf.")
    if wanted and wanted not in kinds:
        raise InputError(f"{path} measures {' or '.join(kinds)}, not {wanted}. Leave out --collective.")
    stem = re.sub(r"[-_]", "", Path(path).name.lower())
    settled = [wanted] if wanted else sorted((kind for kind in kinds if kind in stem), key=len)[::-1]
    if len(kinds) > 1 and not settled:
        raise InputError(
            f"{path} is of an unknown collective: it could be {' or '.join(kinds)}. "
            "Put the collective's name in the file's, or give --collective."
        )
    if not run.rows:
        raise InputError(f"{path} has no rows that passed their check. Mend the run, then measure again.")
    kind, channels = (settled or kinds)[0], run.settings.get("MAX_NCHANNELS", "")
    return Log(
        path,
        kind,
        ranks,
        len(run.hosts) if run.ranks == ranks else 0,
        tuple(run.rows),
        run.dropped,
        run.launch,
        algorithm=_entry(run.settings.get("ALGO", ""), kind),
        protocol=_entry(run.settings.get("PROTO", ""), kind),
        max_channels=int(channels) if channels.isdecimal() else None,
        gpu=run.gpu,
        nvls=run.settings.get("NVLS_ENABLE") != "0",
    )


def _entry(setting: str, kind: Kind) -> str | None:
    """Of `ring;allreduce:tree`, the last entry that is for this collective or for all."""
    entries = [entry.rpartition(":") for entry in setting.split(";")]
    return next((names for function, _, names in entries[::-1] if names and function in ("", kind)), None)


def _named(test: str) -> list[Kind]:
    name = re.sub(r"[-_\s]", "", test.lower())
    return [kind for kind in Kind if kind == name and kind is not Kind.ALLTOALLV]


def _by_columns(run: _Run) -> list[Kind]:
    """An all-to-all differs from an allgather only in that its in-place result is not checked."""
    kinds: list[Kind] = [kind for kind in Kind if kind is not Kind.ALLTOALLV]
    if not run.shares:
        return kinds
    facts = run.sums, run.rooted, statistics.mode(run.shares) > 1
    ruled_out = Kind.ALLTOALL if True in run.checked else Kind.ALLGATHER if run.checked else None
    return [
        kind for kind in kinds if (kind.reduces, kind.rooted, kind.shared_out) == facts and kind != ruled_out
    ]
