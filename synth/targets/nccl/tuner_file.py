"""The CSV that NCCL's example tuner plugin reads.

The plugin takes any unknown word for allreduce, ring or simple, so all-to-all never appears and names
are in lower case. A channel count of -1, and a call that no row matches, both get one channel: so every
row says 0, and the last rows match every call.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from itertools import groupby
from operator import attrgetter

from synth.kinds import Kind
from synth.protocols import Protocol
from synth.table import Table

TUNER_KINDS = (Kind.ALLGATHER, Kind.REDUCESCATTER, Kind.ALLREDUCE)

_UNBOUNDED = (1 << 63) - 1  # to the plugin, 0 is a bound like any other
_ANY = -1
_OWN_CHANNELS = 0
# The first row that matches and is available wins, and ring with Simple is always available.
_FALLBACKS = ((256 << 10, Protocol.LL), (16 << 20, Protocol.LL128), (_UNBOUNDED, Protocol.SIMPLE))


def tuner_rows(tables: Iterable[Table], unsafe: Container[Protocol]) -> str:
    """From tables for the target `nccl`."""
    lines = ["# collective, min bytes, max bytes, algorithm, protocol, channels, nodes, ranks"]
    lines += [line for table in tables for line in _lines(table)]
    lines.append("# Any other call. Without these rows it would run on one channel.")
    for kind in (*TUNER_KINDS, Kind.BROADCAST, Kind.REDUCE):
        lines += [
            _line(kind, 0, high, "ring", protocol.lower(), _ANY, _ANY)
            for high, protocol in _FALLBACKS
            if protocol not in unsafe
        ]
    return "\n".join(lines) + "\n"


def _lines(table: Table) -> Iterator[str]:
    for (algorithm, protocol), alike in groupby(table.rows, attrgetter("stock_algorithm", "protocol")):
        rows = list(alike)
        low = 0 if rows[0] is table.rows[0] else rows[0].min_bytes
        high = _UNBOUNDED if rows[-1] is table.rows[-1] else rows[-1].max_bytes
        if algorithm:
            yield _line(
                table.request.collective, low, high, algorithm, protocol.lower(), table.nodes, table.ranks
            )


def _line(kind: Kind, low: int, high: int, algorithm: str, protocol: str, nodes: int, ranks: int) -> str:
    return f"{kind},{low},{high},{algorithm},{protocol},{_OWN_CHANNELS},{nodes},{ranks}"
