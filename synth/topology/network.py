"""What generated and custom fabrics have in common."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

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


class Lane(NamedTuple):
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
    column: int  # the same for all routes that go by one spine, or by its like in other pods and planes


@dataclass(frozen=True, eq=False)
class Streams:
    """The ways in and out of the network for some pairs of ports: one for each plane, or pair of leaves."""

    pair: Ints
    lane: Ints  # the plane, where a NIC is split over several; otherwise 0
    cable: Ints  # [end, stream]: from the source's port, and from the destination's, to its leaf
    gbs: Floats  # [end, stream]: the rate of that cable's lane


class Network(Protocol):
    """Its links are numbered from 0. Its first cables each join a port (`a`) to a leaf (`b`)."""

    @property
    def ports(self) -> Ports: ...

    @property
    def cables(self) -> Cables: ...

    @property
    def switches(self) -> tuple[str, ...]:
        """The names of its own vertices."""

    @property
    def outage(self) -> Ints:
        """Of each cable: a number for which of its lanes are dead, and 0 if none is."""

    def streams(self, src: Ints, dst: Ints) -> Streams:
        """From port to port, for pairs that have a path."""

    def loads(self, src: Ints, dst: Ints) -> Loads:
        """From port to port. A pair without a path has no rows, or has a dead link among them."""

    def routes(self, src_leaf: int, dst_leaf: int, lane: int | None = None) -> list[Route]:
        """The live shortest routes between two of its vertices: all, or those of one lane of the NICs."""

    def ancestors(self) -> list[tuple[Ints, bool]]:
        """From the leaves up: the vertex above each port, and whether siblings are linked in pairs."""

    def switches_and_ports(self) -> tuple[int, int]:
        """How many switches it takes, and how many of their ports are in use."""


def no_such_part(name: str, examples: str) -> WordError:
    return WordError(
        f"The fault {name[:80]!r} names no part of this cluster. Name one such as {examples}.", name
    )
