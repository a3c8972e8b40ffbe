"""What `synth run --record` writes: the calls of rank 0 over a whole run."""

from __future__ import annotations

from typing import Annotated

import msgspec

from synth import files
from synth.errors import InputError
from synth.files import StrPath
from synth.importers.traces import calls
from synth.importers.traces.calls import Signature, Trace
from synth.kinds import Kind

FORMAT = 1

_Whole = Annotated[int, msgspec.Meta(ge=0)]


class _Call(msgspec.Struct):
    collective: str
    ranks: tuple[_Whole, ...]
    size_bytes: _Whole
    dtype: str = "float16"
    count: _Whole = 1


class _Record(msgspec.Struct):
    calls: list[_Call]
    format: int = FORMAT
    world_size: _Whole | None = None
    steps: _Whole | None = None


def read_record(path: StrPath) -> Trace:
    record = msgspec.json.decode(files.read_text(path), type=_Record)
    if record.format != FORMAT:
        raise InputError(f"{path} has format {record.format}, and synth reads {FORMAT}. Upgrade synth.")
    trace = Trace(0, record.world_size or None, record.steps or None)
    for call in record.calls:
        name = (
            call.collective if call.collective == Kind.ALLTOALLV else calls.collective_named(call.collective)
        )
        if name is None and call.collective != "barrier":
            raise ValueError(f"the collective {call.collective[:40]!r} is unknown")
        if name:
            dtype = calls.dtype_named(call.dtype)
            trace.counts[Signature(name, len(call.ranks), call.ranks, call.size_bytes, dtype)] += call.count
    return trace
