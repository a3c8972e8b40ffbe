"""What generated and custom fabrics have in common."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from synth.arrays import Floats, Ints
from synth.topology.cables import Cables
from synth.topology.documents import WordError
from synth.topology.nodes import NodeGraph
from synth.topology.routing import Loads


@dataclass(frozen=True, eq=False)
class Ports:
    """What a network is plugged into: the rails of all nodes, numbered node x rails + rail."""

    node: NodeGraph
    hosts: Mapping[str, int]
    vertex: Ints  # of each port
    first_switch: int  # the first vertex that is the network's own
    nic_share: Floats  # [node, nic, plane]: what faults have left

    @property
    def nodes(self) -> int:
        return len(self.nic_share)


@dataclass(frozen=True)
class Lane:
    """The part of a link's bundle that lies in one plane and leads to one spine."""

    link: int
    name: str  # as in [faults]
    gbs: float  # the data sheet's rate, times the share that faults have left


@dataclass(frozen=True)
class Route:
    """One source route from leaf to leaf."""

    plane: int
    spine: str | None  # the first one on the way, as in [faults]; None where the route meets none
    switches: tuple[str, ...]
    lanes: tuple[Lane, ...]


class Network(Protocol):
    """Its links are numbered from 0. Its first cables each join a port (`a`) to a leaf (`b`)."""

    @property
    def cables(self) -> Cables: ...

    @property
    def switches(self) -> tuple[str, ...]:
        """The names of its own vertices."""

    @property
    def ties(self) -> tuple[Ints, Ints]:
        """Pairs of vertices that belong to one pod, although no link joins them."""

    def loads(self, src: Ints, dst: Ints) -> Loads:
        """From port to port. A pair without a path has no rows, or has a dead link among them."""

    def routes(self, src_leaf: int, dst_leaf: int) -> list[Route]:
        """The live shortest routes between two of its vertices."""

    def switches_and_ports(self) -> tuple[int, int]:
        """How many switches it takes, and how many of their ports are in use."""


def no_such_part(name: str, examples: str) -> WordError:
    return WordError(
        f"The fault {name[:80]!r} names no part of this cluster. Name one such as {examples}.", name
    )
