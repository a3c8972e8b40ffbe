"""Recognizes a plan file by its content."""

from __future__ import annotations

import re

import msgspec

from synth.errors import InputError, unknown_name
from synth.files import StrPath, read_bytes
from synth.schedule import Schedule
from synth.schedule.stored import from_document
from synth.targets.call import TARGETS
from synth.targets.msccl.limits import LIMITS
from synth.targets.msccl.program import Program
from synth.targets.msccl.reader import MAX_FILE_BYTES, parse_program
from synth.targets.mscclpp.program import ExecutionPlan, plan_from_document

AnyPlan = Program | ExecutionPlan | Schedule

_JSON = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[{\[]")


def read_plan(path: StrPath, target: str | None = None, *, vendor: str = "nvidia") -> AnyPlan:
    """The plan in a file, which may be gzipped. It is not verified yet.

    Without a `target`, XML is for the runtime that it names, or else for that of the GPUs' `vendor`.
    """
    if target is not None and target not in TARGETS:
        raise unknown_name("target", target, TARGETS)
    content = read_bytes(path, MAX_FILE_BYTES)
    if not _JSON.match(content):
        _require(path, "is not JSON", target, *LIMITS)
        return parse_program(content, str(path), target, "rccl" if vendor == "amd" else "msccl")
    document = _decode_json(content, path)
    if isinstance(document, dict) and "gpus" in document:
        _require(path, "is an MSCCL++ plan", target, "mscclpp")
        return plan_from_document(document, str(path))
    _require(path, "is a schedule", target, "schedule", "torch")
    return from_document(document, str(path))


def _decode_json(content: bytes, path: StrPath) -> object:
    try:
        return msgspec.json.decode(content.decode("utf-16" if content[0] >= 0xFE else "utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Copy or write the file again.") from error


def _require(path: StrPath, fact: str, target: str | None, *targets: str) -> None:
    if target not in (None, *targets):
        raise InputError(
            f"{path} {fact}, so it is no plan for {target}. Name {' or '.join(targets)}, or no target."
        )
