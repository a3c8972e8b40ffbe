"""Pair tests as commands, as a script and as a table, and their results read back."""

from __future__ import annotations

import csv
import io
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from synth import files
from synth.errors import InputError
from synth.fleet.probes import End, Probe
from synth.topology.model import Cluster
from synth.units import parse_rate

_FIRST_PORT = 18515
_MEASURED = "measured_gbs"
_GBS_PER_UNIT = {
    f"{word}{unit}".lstrip("_"): gbs
    for word in ("measured", "rate", "bandwidth", "")
    for unit, gbs in (("_gbs", 1), ("_gbps", 1 / 8), ("", 1))
    if word or unit
}
_FAILURE = re.compile(r"(?i)fail\w*|error|time[d ]*out|dead|down|0+\.?0* ?[a-z]+(/s|ps)")


@dataclass(frozen=True)
class Row:
    """A test as users see it. Tests and rounds count from 1."""

    test: int
    round: int
    src: str
    dst: str
    via: str
    links: tuple[str, ...]
    expected_gbs: float
    command: str  # prints the test's number and its rate, as a line of the results


def rows(cluster: Cluster, rounds: Sequence[Sequence[Probe]]) -> list[Row]:
    listed = [(number, probe) for number, probes in enumerate(rounds, 1) for probe in probes]
    return [
        Row(test, number, p.src.name, p.dst.name, " ".join(p.via), p.links, round(p.expected_gbs, 3), command)
        for test, (number, p) in enumerate(listed, 1)
        for command in [_command(cluster, p, test)]
    ]


def as_script(tests: Sequence[Row]) -> str:
    lines = ["#!/bin/sh", "# Runs the tests of each round side by side, and prints the results as CSV."]
    if any(row.via for row in tests):
        lines.append(': "${PIN_ROUTE:?must name the program that runs a command over a given route}"')
    lines.append(f"echo test,{_MEASURED}")
    for row, following in zip(tests, [*tests[1:], None], strict=False):
        lines.append(f"({row.command}) &")
        if following is None or following.round != row.round:
            lines.append(f"wait  # round {row.round}")
    return "\n".join(lines) + "\n"


def as_csv(tests: Sequence[Row]) -> str:
    """With an empty column for the results. Names that a spreadsheet would compute get a leading quote."""
    stream = io.StringIO()
    columns = ["test", "round", "src", "dst", "via", "expected_gbs", _MEASURED, "command"]
    writer = csv.DictWriter(stream, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in tests:
        writer.writerow({key: re.sub(r"^(?=[-=+@])", "'", str(value)) for key, value in asdict(row).items()})
    return stream.getvalue()


def read_results(path: files.StrPath, tests: Sequence[Row]) -> list[tuple[int, float]]:
    """Each result as a position in `tests` and GB/s. A test may be missing, left blank, or repeated."""
    by_ends: dict[tuple[str, str], list[Row]] = {}
    for row in tests:
        by_ends.setdefault((row.src, row.dst), []).append(row)
    results = []
    for line, cells in _records(path):
        where = f"{path}, line {line}"
        column = next((name for name in _GBS_PER_UNIT if cells.get(name)), None)
        if column and cells[column].lower() not in ("n/a", "na", "-", "skipped"):
            row = _row_of(cells, tests, by_ends, where)
            results.append((row.test - 1, _rate_gbs(cells[column], _GBS_PER_UNIT[column], where)))
    if not results:
        raise InputError(f"{path} holds no results. Fill in the column {_MEASURED}.")
    return results


def _command(cluster: Cluster, probe: Probe, test: int) -> str:
    """Starts the server, runs the client for five seconds, and turns its Gb/s into GB/s; 0 if it fails."""
    network, port = cluster.node.network, str(_FIRST_PORT + probe.dst.nic)

    def program(end: End) -> list[str]:
        if network in ("ethernet", "slingshot"):
            return [
                "iperf3",
                "-p",
                port,
                *(["-s", "-1"] if end is probe.dst else ["-f", "g", "-t", "5", "-c"]),
            ]
        device = (
            cluster.node.nic_names[end.nic] if end.nic < len(cluster.node.nic_names) else f"mlx5_{end.nic}"
        )
        tool = (
            ["ib_send_bw", "-c", "SRD", "-s", "8192"]
            if network == "efa"
            else ["ib_write_bw", "-s", "1048576"]
        )
        return [*tool, "-d", device, "-p", port, "-D", "5", "-F", "--report_gbits"]

    def remote(end: End, via: Sequence[str], words: list[str]) -> str:
        pin = f'"$PIN_ROUTE" {shlex.quote(shlex.quote(",".join(via)))} ' if via else ""
        return f"ssh -n -- {shlex.quote(end.host)} timeout 30 {pin}{shlex.quote(shlex.join(words))}"

    server = remote(probe.dst, _reversed(probe.via), program(probe.dst))
    client = remote(probe.src, probe.via, [*program(probe.src), probe.dst.host])
    rate = "/receiver/ {r = $7}" if "iperf3" in program(probe.src) else "$1 ~ /^[0-9]+$/ {r = $4}"
    return f"""{server} >/dev/null & sleep 2; {client} | awk '{rate} END {{print "{test}," r / 8}}'; wait"""


def _reversed(via: Sequence[str]) -> list[str]:
    """The way back. A cable's number stands after the switch that it leads to."""
    switches, cables = [hop.partition("@")[0] for hop in via], [hop.partition("@")[2] for hop in via]
    return [f"{s}@{c}" if c else s for s, c in zip(switches[::-1], ["", *cables[::-1]], strict=False)]


def _records(path: files.StrPath) -> list[tuple[int, dict[str, str]]]:
    """The rows below the header, whatever stands above it and whatever separates its cells."""
    lines = files.read_text(path).replace("\0", "").split("\n")
    for start, line in enumerate(lines[:100]):
        delimiter = max(",;\t|", key=line.count)
        header = [
            re.sub(r"[\s-]+", "_", cell.strip(" \t\"'\ufeff").lower()) for cell in line.split(delimiter)
        ]
        if not _GBS_PER_UNIT.keys().isdisjoint(header) and (
            "test" in header or {"src", "dst"} <= set(header)
        ):
            reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
            try:
                body = [(start + 1 + reader.line_num, [cell.strip() for cell in row]) for row in reader]
            except csv.Error as error:
                raise InputError(
                    f"{path}, line {start + 1 + reader.line_num}: {error}. Save it as CSV."
                ) from error
            if long := [line for line, row in body if any(row[len(header) :]) and not row[0].startswith("#")]:
                raise InputError(
                    f"{path}, line {long[0]}: more cells than the header has. Write 23.5, not 23,5."
                )
            return [
                (line, dict(zip(header, row + [""] * len(header), strict=False)))
                for line, row in body
                if any(row) and not row[0].startswith("#") and [cell.lower() for cell in row] != header
            ]
    raise InputError(f"{path}, line 1: expected a header with `test` (or `src` and `dst`) and `{_MEASURED}`.")


def _row_of(
    cells: dict[str, str], tests: Sequence[Row], by_ends: dict[tuple[str, str], list[Row]], where: str
) -> Row:
    src, dst, via = (cells.get(key, "").removeprefix("'") for key in ("src", "dst", "via"))
    if number := re.fullmatch(r"([0-9]{1,9})(?:\.0+)?", cells.get("test", "")):
        options = [row for row in tests[int(number[1]) - 1 : int(number[1])] if src in ("", row.src)]
        options = [row for row in options if dst in ("", row.dst)]
    else:
        options = by_ends.get((src, dst), []) + by_ends.get((dst, src), [])
    options = [row for row in options if via in ("", row.via)]
    if not options:
        raise InputError(
            f"{where}: the plan has no such test. Give the cluster and options that `probe plan` had."
        )
    if len({frozenset(row.links) for row in options}) > 1:
        raise InputError(f"{where}: several tests join {src} and {dst}. Add the column `test`.")
    return options[0]


def _rate_gbs(cell: str, gbs_per_unit: float, where: str) -> float:
    text = re.sub(r"(?<=[0-9]),(?=[0-9])", ".", cell)
    if re.fullmatch(r"\+?(?:[0-9]{1,9}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?0?[0-9])?", text):
        return float(text) * gbs_per_unit
    try:
        return 0.0 if _FAILURE.fullmatch(text) else parse_rate(text)
    except InputError as error:
        raise InputError(
            f"{where}: cannot read the rate {cell[:40]!r}. Write GB/s, or 0 for a failure."
        ) from error
