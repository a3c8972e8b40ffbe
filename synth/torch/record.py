"""The count of calls. At exit, rank 0 prints how many were served, and writes `--record`'s file."""

from __future__ import annotations

import json
import multiprocessing.util
import os
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from synth.errors import SynthError
from synth.files import write_text
from synth.kinds import Kind
from synth.targets.serving import VARIABLE, Serving
from synth.torch.signature import Signature
from synth.torch.tensors import type_name

FORMAT = 1
STOCK = "torch"

_KEYS = "collective", "ranks", "size_bytes", "dtype", "algorithm", "count"
_MOST_ROWS = 100_000  # past these, sizes are rounded to 8 binary digits


@dataclass(slots=True)
class Tally:
    count: int = 0


@dataclass
class _Record:
    serving: Serving | None
    rank: int
    world_size: int
    process: int = field(default_factory=os.getpid)
    tallies: dict[tuple[Kind, tuple[int, ...], int, str, str], Tally] = field(default_factory=dict)
    is_reported: bool = False
    steps: Counter[int] = field(default_factory=Counter)  # of each optimizer


_record: _Record | None = None


def tally_for(members: tuple[int, ...], signature: Signature, algorithm: str) -> Tally:
    record = _begin()
    kind, size_bytes, dtype, _ = signature
    if record.rank or not (record.serving and record.serving.record):
        members, size_bytes = (), 0
    elif len(record.tallies) > _MOST_ROWS:
        size_bytes &= -1 << max(size_bytes.bit_length() - 8, 0)
    key = kind, members, size_bytes, type_name(dtype), algorithm
    return record.tallies.get(key) or record.tallies.setdefault(key, Tally())


def _begin() -> _Record:
    """Only a launched job reports. A finalizer also runs where `atexit` does not, in a fork."""
    global _record
    if _record is None or _record.process != os.getpid():
        try:
            serving = Serving.decode(os.environ.get(VARIABLE, ""))
        except SynthError:
            serving = None
        record = _record = _Record(serving, dist.get_rank(), dist.get_world_size())
        if serving and record.rank == 0:
            multiprocessing.util.Finalize(None, report_once, exitpriority=0)
            if serving.record:
                register_optimizer_step_post_hook(lambda optimizer, *_: record.steps.update([id(optimizer)]))
    return _record


def report_once() -> None:
    record = _begin()
    if record.is_reported or record.rank or not record.serving:
        return
    record.is_reported = True
    calls = [
        dict(zip(_KEYS, (*key, tally.count), strict=True))
        for key, tally in record.tallies.items()
        if tally.count
    ]
    total = sum(tally.count for tally in record.tallies.values())
    served = sum(tally.count for key, tally in record.tallies.items() if key[-1] != STOCK)
    line = f"synth: served {served:,} of rank 0's {total:,} collective calls"
    if path := record.serving.record:
        steps = {"steps": max(record.steps.values())} if record.steps else {}
        head = json.dumps({"format": FORMAT, "world_size": record.world_size, **steps})[:-1]
        try:
            write_text(path, head + ', "calls": [\n' + ",\n".join(map(json.dumps, calls)) + "\n]}\n")
            line += f", and recorded them in {path}"
        except SynthError as error:
            line += f". {error}".removesuffix(".")
    print(f"{line}.", file=sys.stderr, flush=True)
