"""The cables of an InfiniBand fabric, as `ibnetdiscover` lists them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from synth.importers.topology.facts import NetworkFacts, Plug, Trunk
from synth.importers.topology.text import Text, some
from synth.topology.hostlists import natural_order
from synth.units import counted

_RECORD = re.compile(r'[ \t]*(Switch|Ca|Hca|Rt)[ \t]+[0-9]+[ \t]+"([^"\n]+)"(?:[ \t]*#[ \t]*"(.*)")?')
_PORT = re.compile(r'\s*\[[0-9]+\][^"]*"([^"]+)"\[[0-9]+\]')
_SPEED = re.compile(r"\b(1|2|4|8|12)x([A-Z]DR(?:10)?)\b")
_LANE_GBPS = {
    "SDR": 2, "DDR": 4, "QDR": 8, "FDR10": 10, "FDR": 14, "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200,
}  # fmt: skip
IN_A_SWITCH = re.compile(r"(?i)aggregation node")
_NO_HOST_NAME = re.compile(
    r"(?i)MT[0-9]{4,}|Mellanox|NVIDIA$|ConnectX|BlueField|localhost|ubuntu$|\(none\)|$"
)
_RECOPY = "Is the file cut off? Save the tool's whole output."

_Value = TypeVar("_Value", bound=Hashable)


@dataclass(frozen=True)
class Record:
    kind: str
    description: str
    line: int
    ports: list[tuple[str, float, int]] = field(default_factory=list)  # the peer, GB/s or 0, and the line


@dataclass(frozen=True)
class _Port:
    device: str
    leaf: str
    rate_gbs: float


def recognizes(text: Text) -> bool:
    return bool(re.search(rf"(?m)^(?:{_RECORD.pattern}|[ \t]*(?:switchguid|caguid)=)", text.content))


def read(text: Text) -> NetworkFacts:
    return facts_of(text, _records(text))


def rate_in(words: str) -> float:
    """In GB/s, from a width and a speed such as 4xNDR; 0 if there is none."""
    speed = _SPEED.search(words)
    return int(speed[1]) * _LANE_GBPS.get(speed[2], 0) / 8 if speed else 0


def facts_of(text: Text, records: dict[str, Record]) -> NetworkFacts:
    """Each cable is listed from both ends, which shows whether the file is whole."""
    if not records:
        raise text.error(text.line_at(len(text.content.rstrip())), f"no switch is listed. {_RECOPY}")
    ends = {(guid, peer) for guid, listed in records.items() for peer, _, _ in listed.ports}
    for guid, listed in records.items():
        for peer, _, number in listed.ports:
            if (peer, guid) not in ends:
                raise text.error(number, f"the other end of this cable, {peer[:40]}, is missing. {_RECOPY}")
    switches = _switch_names(records)
    adapters = {
        guid: record
        for guid, record in records.items()
        if record.kind in ("Ca", "Hca") and not IN_A_SWITCH.search(record.description)
    }
    hosts, assumptions = _hosts(adapters, switches)
    if not hosts:
        raise text.error(1, "no adapter is cabled to a switch. Describe the fabric in a cluster file.")
    width = _usual(len(ports) for ports in hosts.values())
    namings = Counter(tuple(port.device for port in ports) for ports in hosts.values() if len(ports) == width)
    usual_namings = [naming for naming, _ in namings.most_common(16)]
    plugs = [
        Plug(host, port.leaf, nic, port.rate_gbs or None)
        for host, ports in hosts.items()
        for nic, port in _numbered(ports, usual_namings)
    ]
    if short := [host for host, ports in hosts.items() if len(ports) < width]:
        assumptions.append(
            f"A node has {counted(width, 'NIC')}, and those not listed are unplugged on: {some(short)}."
        )
    if long := [host for host, ports in hosts.items() if len(ports) > width]:
        assumptions.append(f"A node has {counted(width, 'NIC')}, and any more are left out on: {some(long)}.")
    cables = Counter(
        (switches[guid], switches[peer], rate_gbs)
        for guid in switches
        for peer, rate_gbs, _ in records[guid].ports
        if peer in switches and natural_order(switches[guid]) < natural_order(switches[peer])
    )
    return NetworkFacts(
        hosts=tuple(hosts),
        plugs=tuple(plugs),
        trunks=tuple(Trunk(a, b, count, rate or None) for (a, b, rate), count in sorted(cables.items())),
        devices=usual_namings[0],
        rate_gbs=_usual(plug.rate_gbs for plug in plugs),
        network="infiniband",
        adapters=sum(len(adapter.ports) for adapter in adapters.values()),
        assumptions=tuple(assumptions),
    )


def _records(text: Text) -> dict[str, Record]:
    """By GUID. An aggregation node is part of its switch, whether or not it has a record."""
    records: dict[str, Record] = {}
    record = None
    for number, line in enumerate(text.lines, 1):
        if head := _RECORD.match(line):
            record = records[head[2]] = Record(head[1], (head[3] or "").strip(), number)
        elif (port := _PORT.match(line)) and record:
            if not IN_A_SWITCH.search(line + record.description):
                record.ports.append((port[1], rate_in(line.rpartition('"')[2]), number))
        elif re.match(r"\s*\[[0-9]+\]", line):
            raise text.error(number, f"cannot read this port. {_RECOPY}")
    return records


def _switch_names(records: dict[str, Record]) -> dict[str, str]:
    """`leaf-01` for `MF0;leaf-01:MQM9701/U1`. Switches that share a description go by their GUIDs."""
    names = {
        guid: record.description.split(";")[-1].split(":")[0].strip()
        for guid, record in records.items()
        if record.kind == "Switch"
    }
    uses = Counter(names.values())
    return {guid: name if name and uses[name] == 1 else guid for guid, name in names.items()}


def _hosts(adapters: dict[str, Record], switches: dict[str, str]) -> tuple[dict[str, list[_Port]], list[str]]:
    """The nodes, each with its ports in order. A booted host describes its adapters as `HOST DEVICE`."""
    named = {}
    for guid, adapter in adapters.items():
        host, _, device = adapter.description.partition(" ")
        if re.fullmatch(r"[\w.-]+", host) and not _NO_HOST_NAME.match(host):
            named[guid] = host, device.strip()
    nameless = len(adapters) - len(named)
    assumptions = [f"{nameless} adapters carry no host's name, and are left out."] if nameless else []
    if not named:
        assumptions = ["No adapter carries a host's name (rdma-ndd sets them), so each is a node of its own."]
        named = {guid: (re.sub(r"[^\w.-]", "_", guid), "") for guid in adapters}
    hosts: dict[str, list[_Port]] = {}
    for guid, (host, device) in named.items():
        for peer, rate_gbs, _ in adapters[guid].ports:
            if peer in switches:
                hosts.setdefault(host, []).append(_Port(device, switches[peer], rate_gbs))
    if not hosts:
        return {}, assumptions
    # Managers, login and storage hosts have few NICs, and names unlike those of the nodes.
    width = _usual(len(ports) for ports in hosts.values() for _ in ports)
    family = {host: re.sub("^H-[0-9a-f]{16}$|[0-9]+", "0", host) for host in hosts}
    families = {family[host] for host, ports in hosts.items() if 2 * len(ports) > width}
    nodes = [host for host in hosts if family[host] in families]
    if others := sorted(hosts.keys() - set(nodes)):
        assumptions.append(
            f"With at most half of a node's {counted(width, 'NIC')}, these are no nodes: {some(others)}."
        )
    return {
        host: sorted(hosts[host], key=lambda port: natural_order(port.device))
        for host in sorted(nodes, key=natural_order)
    }, assumptions


def _numbered(ports: list[_Port], namings: list[tuple[str, ...]]) -> list[tuple[int, _Port]]:
    """A host with too few or too many NICs is matched by their names with the hosts that have them all."""
    present = {port.device for port in ports}
    naming = max(namings, key=lambda naming: len(present & set(naming)))
    matched = [(naming.index(port.device), port) for port in ports if port.device in naming]
    if len({nic for nic, _ in matched}) == len(matched) == min(len(ports), len(naming)):
        return matched
    return list(enumerate(ports[: len(naming)]))


def _usual(values: Iterable[_Value]) -> _Value:
    return Counter(values).most_common(1)[0][0]
