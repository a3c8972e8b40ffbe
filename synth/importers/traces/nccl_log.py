"""NCCL's log under NCCL_DEBUG_SUBSYS=COLL. It names no members, so one process stands for all."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial

from synth import files
from synth.files import StrPath
from synth.importers.topology.text import without_escapes
from synth.importers.traces import calls
from synth.importers.traces.calls import RECEIVE, SEND, Signature, Trace
from synth.kinds import Kind
from synth.units import ELEMENT_BYTES

_MAX_LINE = 1 << 16
_CALL = re.compile(
    r"(?:(?P<pid>[\w.-]{1,255}:\d+):\d+ (?P<device>\[\d+\]) )?NCCL INFO (?P<name>\w+): opCount (?P<op>\w+) "
    r"(?:\w+buff \S+ |acc \S+ )*count (?P<count>\d+) datatype (?P<type>\d+) op \d+ root (?P<root>\d+) "
    r"comm (?P<comm>\S+) \[nranks=(?P<ranks>\d+)\]"
)
_TYPES = (
    "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16",
    "float8_e4m3", "float8_e5m2",
)  # fmt: skip


@dataclass
class _Process:
    """An all-to-all shows as sends on one communicator, one to each peer."""

    counts: Counter[Signature] = field(default_factory=Counter)
    batch: tuple[str, str] = ("", "")
    messages: dict[tuple[str, int], Signature] = field(default_factory=dict)  # by direction and peer

    def add(self, call: Signature, batch: tuple[str, str], peer: int) -> None:
        if batch != self.batch or (call.collective, peer) in self.messages:
            self.end_batch()
        self.batch = batch
        if call.collective in (SEND, RECEIVE):
            self.messages[call.collective, peer] = call
        else:
            self.counts[call] += 1

    def end_batch(self) -> None:
        sends = [call for call in self.messages.values() if call.collective == SEND]
        if sends and len(sends) >= min(sends[0].group_size, 3):
            is_even = len(set(sends)) == 1 and len(sends) >= sends[0].group_size - 1
            total_bytes = sum(send.size_bytes for send in sends)
            size_bytes = sends[0].size_bytes * sends[0].group_size if is_even else total_bytes
            collective = Kind.ALLTOALL if is_even else Kind.ALLTOALLV
            self.counts[sends[0]._replace(collective=collective.value, size_bytes=size_bytes)] += 1
        else:
            self.counts.update(self.messages.values())
        self.messages.clear()


def read_log(path: StrPath) -> Trace:
    """The calls of the process that moves most."""
    processes: dict[object, _Process] = defaultdict(_Process)
    with files.streaming(path) as text:
        for line in iter(partial(text.readline, _MAX_LINE), ""):
            for match in _CALL.finditer(without_escapes(" ".join(line.split()))) if "opCount" in line else ():
                if collective := calls.collective_named(match["name"]):
                    call, batch = _signature(collective, match), (match["comm"], match["op"])
                    processes[match["pid"], match["device"]].add(call, batch, int(match["root"]))
    for process in processes.values():
        process.end_batch()
    counts = (process.counts for process in processes.values())
    return Trace(counts=max(counts, key=_bytes_moved, default=Counter()))


def _bytes_moved(counts: Counter[Signature]) -> int:
    return sum(call.size_bytes * count for call, count in counts.items())


def _signature(collective: str, match: re.Match[str]) -> Signature:
    ranks, dtype = int(match["ranks"]), _TYPES[int(match["type"])]
    shares = ranks if collective not in (SEND, RECEIVE) and Kind(collective).shared_out else 1
    return Signature(collective, ranks, None, int(match["count"]) * shares * ELEMENT_BYTES[dtype], dtype)
