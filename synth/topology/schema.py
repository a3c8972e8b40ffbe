"""Cluster and node files as values, and the limits on what they may describe."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

FORMAT = 1

MAX_GPUS = 1 << 20
MAX_NODE_GPUS = 4096  # also of a link list, a ring, a mesh or a torus
MAX_SWITCHES = 4096  # of those that are listed by name
MAX_LISTED_LINKS = 1 << 16
MAX_LINKS = 1 << 22
MAX_FILE_BYTES = 8 << 20

FABRICS = ("rail-optimized", "rail-only", "fat-tree", "dragonfly", "dragonfly+", "custom")

Count = Annotated[int, Meta(ge=1, le=MAX_GPUS)]
Index = Annotated[int, Meta(ge=0, le=MAX_NODE_GPUS)]
Ratio = Annotated[float, Meta(ge=1, le=1e6)]


class Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of a TOML file. Change one with `msgspec.structs.replace`."""


class Constant(Table, frozen=True):
    """A number that the cost model uses, and how far to trust it."""

    value: float
    basis: Literal["fitted", "datasheet", "assumed"]
    source: str = ""


class Link(Table, frozen=True, kw_only=True):
    """`count` parallel links, each with this rate in each direction.

    An end may be a range, such as `gpu[0-7]`: then each of its parts is linked to each of the other end.
    """

    between: tuple[str, str]
    bandwidth: str
    count: Count = 1
    latency: str | None = None
    kind: Literal["nvlink", "xgmi", "pcie", "network"] | None = None


class Node(Table, frozen=True, kw_only=True):
    """One kind of node, or a whole machine as a list of links.

    Its parts are `gpu0`..., `nic0`... and the `switches` (NVSwitches, PCIe switches, sockets). A NIC that
    no link names is taken to reach its GPUs at its full rate.
    """

    summary: str = ""
    aliases: tuple[str, ...] = ()
    gpu: str = "a100"
    gpus: Count
    network: str = "infiniband"
    nics: Index = 0
    nic_bandwidth: str | tuple[str, ...] | None = None  # of all, or of each
    nic_names: tuple[str, ...] = ()  # of the devices, such as mlx5_0
    nic_aliases: tuple[str, ...] = ()  # a second name for each, which faults may use
    gpu_nics: tuple[tuple[Index, ...], ...] | None = None  # by default, shared out evenly and in order
    switches: tuple[str, ...] = ()
    domain_switch: str | None = None  # the switch that all nodes of a scale-up domain share
    nodes_per_domain: Count = 1
    links: tuple[Link, ...] = ()
    constants: dict[str, float | Constant] = {}

    def __post_init__(self) -> None:
        for key in ("gpu", "network"):
            msgspec.structs.force_setattr(self, key, getattr(self, key).lower())

    def altered(self, **changes: object) -> Node:
        """A changed catalogue node no longer goes by its names."""
        return msgspec.structs.replace(self, summary="", aliases=(), **changes)


class Switch(Table, frozen=True, kw_only=True):
    """Hosts that hang on a switch of a custom fabric. A switch may have several such entries."""

    name: str
    hosts: str = ""  # a host list, such as "gpu-[001-016],login"
    nics: tuple[Index, ...] | None = None  # which NICs of those hosts; by default all


class LongLink(Table, frozen=True, kw_only=True):
    """What joins each pair of regions."""

    bandwidth: str
    latency: str
    transport: Literal["acknowledged", "one-way"] = "acknowledged"
    window: str | int = "16MB"  # the bytes that one acknowledged connection keeps in flight


class Fabric(Table, frozen=True, kw_only=True):
    """The network between nodes: generated from a few numbers, or, if `custom`, listed switch by switch."""

    kind: str = "rail-optimized"
    nodes_per_leaf: Count | None = None
    nodes_per_pod: Count | None = None
    nodes_per_region: Count | None = None
    nodes_per_domain: Count | None = None  # overrides the node's
    oversubscription: Ratio = 1.0  # between pods; where `nodes_per_pod` is not given, between leaves
    leaf_oversubscription: Ratio | None = None
    spines: Annotated[int, Meta(ge=1, le=MAX_SWITCHES)] | None = None  # in each pod and plane
    radix: Annotated[int, Meta(ge=4, le=MAX_SWITCHES)] = 64
    planes: Annotated[int, Meta(ge=1, le=64)] = 1
    attachment: Literal["split-nic", "nic-per-plane"] = "split-nic"
    routing: Literal["spray", "ecmp", "pinned"] = "spray"
    long_link: LongLink | None = None
    domains: tuple[str, ...] = ()  # a host list for each scale-up domain, where they are irregular
    switches: tuple[Switch, ...] = ()
    links: tuple[Link, ...] = ()


class Description(Table, frozen=True, kw_only=True):
    """A cluster file. A link list or a node file reads as one with a single inline `node`."""

    node: str | Node  # a catalogue name or a generated graph; a node file is read in at once
    nodes: Count | None = None  # by default as many as `hosts`, or 1
    hosts: tuple[str, ...] = ()  # host lists that name the nodes in rank order; by default node0, node1...
    ranks: str | None = None  # the GPUs that take part, such as "0-8"
    assumptions: tuple[str, ...] = ()
    fabric: Fabric = Fabric()
    faults: dict[str, float] = {}
    constants: dict[str, float | Constant] = {}
