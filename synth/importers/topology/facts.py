"""What other tools' files say, before any gap is filled. None means that the file does not tell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

MAX_GPUS_PER_NODE = 128
MAX_NICS_PER_NODE = 256

Pair = tuple[int, int]


class Distance(IntEnum):
    """How far apart two devices are on PCIe."""

    SWITCH = 1  # below one switch
    TREE = 2  # below one tree of switches
    BRIDGE = 3  # below one host bridge
    SOCKET = 4
    SYSTEM = 5


@dataclass(frozen=True)
class Wiring:
    """The scale-up links of a node, counted in lanes (one NVLink or one xGMI link). Empty if it has none."""

    direct: Mapping[Pair, float] = field(default_factory=dict)  # the lower GPU first
    switched: Mapping[int, int] = field(default_factory=dict)  # from a GPU into the NVSwitch
    lane_gbs: float | None = None

    def within(self, most_lanes: int) -> Wiring:
        """Behind a switch each peer shows all of a GPU's lanes, which then add up to more than it has."""
        rows: dict[int, list[float]] = {}
        for pair, count in self.direct.items():
            for gpu in pair:
                rows.setdefault(gpu, []).append(count)
        if all(sum(row) <= most_lanes for row in rows.values()):
            return self
        return Wiring(switched={gpu: round(max(row)) for gpu, row in sorted(rows.items())})


@dataclass(frozen=True)
class Nic:
    name: str
    distances: tuple[Distance, ...]  # from each GPU
    rate_gbs: float | None = None
    network: str | None = None
    shares_card: bool = False  # another NIC is its nearest neighbour, as with the ports of one card


@dataclass(frozen=True)
class NodeFacts:
    gpus: int
    vendor: str
    wiring: Wiring | None
    distances: Mapping[Pair, Distance]  # between GPUs, where it is known
    nics: tuple[Nic, ...] | None  # every RDMA device, whatever it is used for
    gpu: str | None = None
    pcie_gbs: float | None = None  # of most GPUs
    link_gbs: Mapping[str, float] = field(default_factory=dict)  # PCIe links: `gpu2`, `nic0`, `above gpu2`
    nodes: int = 1  # more than one only where they share a scale-up domain
    like: str | None = None  # a catalogue node that the file names
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plug:
    """The cable from one NIC of a host, or from all of them, to a switch."""

    host: str
    switch: str
    nic: int | None = None  # counted among the NICs that the network sees
    rate_gbs: float | None = None


@dataclass(frozen=True)
class Trunk:
    """The cables between two switches. Slurm says only that there are some."""

    lower: str
    upper: str
    cables: int | None = None
    rate_gbs: float | None = None


@dataclass(frozen=True)
class NetworkFacts:
    hosts: tuple[str, ...]
    plugs: tuple[Plug, ...] = ()
    trunks: tuple[Trunk, ...] = ()  # without cable counts, a trunk comes after all those below it
    blocks: tuple[tuple[str, ...], ...] = ()
    devices: tuple[str, ...] = ()  # the names of a host's NICs, where cables are seen
    rate_gbs: float | None = None  # of most NICs
    network: str | None = None
    adapters: int | None = None  # all NICs that are listed, on nodes or not
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class SizeFacts:
    """From a file that only says how large the job is."""

    nodes: int
    gpus: int | None = None


Facts = NodeFacts | NetworkFacts | SizeFacts
