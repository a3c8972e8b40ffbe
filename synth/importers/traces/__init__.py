"""Traces of real jobs: PyTorch's profiler and Flight Recorder, NCCL's log, and our own record."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import msgspec

from synth import files
from synth.errors import InputError
from synth.files import StrPath
from synth.importers.traces.calls import Trace
from synth.importers.traces.flight_recorder import read_dump
from synth.importers.traces.nccl_log import read_log
from synth.importers.traces.profiler import read_profile
from synth.importers.traces.records import read_record

_HEAD = 1 << 20
_FORMATS: tuple[tuple[str, str, Callable[[StrPath], Trace]], ...] = (
    ("a Flight Recorder dump", r"\ufffd[\x02-\x05]", read_dump),
    ("a profiler trace", r'\s*\{.*?"(traceEvents|schemaVersion)"\s*:', read_profile),
    ("a Flight Recorder dump", r'\s*\{.*?"(entries|pg_status)"\s*:', read_dump),
    ("a record", r'\s*\{.*?"calls"\s*:', read_record),
    ("NCCL's log", "", read_log),
)
_REMEDY = (
    "Give a job file, a --record file, a profiler trace (of an old PyTorch or of gloo, with "
    "record_shapes=True), a Flight Recorder dump, or a log made with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL."
)


def head_of(path: StrPath) -> str:
    """Enough of a file to tell its format."""
    with files.streaming(path) as text:
        return text.read(_HEAD)


def read_traces(path: StrPath) -> list[Trace]:
    """Of a file, or of each file in a folder that has calls."""
    paths = [Path(path)]
    if paths[0].is_dir():
        paths = sorted(file for file in paths[0].iterdir() if file.is_file() and file.name[0] != ".")
    if not (traces := [trace for trace in map(_read, paths) if trace.counts.total()]):
        raise InputError(f"{path} shows no collective calls. {_REMEDY}")
    return traces


def _read(path: Path) -> Trace:
    head = head_of(path)
    name, _, read = next(each for each in _FORMATS if re.match(each[1], head, re.DOTALL))
    try:
        return read(path)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        is_plain = isinstance(error, ValueError | msgspec.DecodeError)
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error if is_plain else "it is damaged"
        raise InputError(f"Cannot read {path} as {name}: {cause}. Is the file whole?") from error
