"""NCCL's and RCCL's topology XML: a dump of a running job, or the bare PCI tree that a cloud ships."""

from __future__ import annotations

import itertools
import re
import statistics
from dataclasses import dataclass, replace

from lxml import etree

from synth.importers.topology import devices
from synth.importers.topology.facts import (
    MAX_GPUS_PER_NODE,
    MAX_NICS_PER_NODE,
    Distance,
    Nic,
    NodeFacts,
    Pair,
    Wiring,
)
from synth.importers.topology.text import Text, some

_Element = etree._Element

_NVIDIA, _AMD, _MELLANOX, _AMAZON = "0x10de", "0x1002", "0x15b3", "0x1d0f"
_GPU_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200")
_INFINIBAND_CLASSES = ("0x0207", "0x0c06")
_ETHERNET_CLASS, _NVSWITCH_CLASS, _CPU_CLASS = "0x0200", "0x068000", "0x068001"
_SOCKET_INTERFACE = re.compile(r"eth|en|em[0-9]|bond|lo$|docker|veth|br|vlan|cali|flannel|ib[0-9]+$")
_X16_GBS = {2.5: 4, 5: 8, 8: 16, 16: 31, 32: 63, 64: 121}  # by GT/s
_FASTEST_NIC_GBS = 400


@dataclass(frozen=True)
class _Gpu:
    pci: _Element
    details: _Element  # its <gpu>, which is empty in a bare PCI tree


def recognizes(text: Text) -> bool:
    return bool(re.search(r"<system[\s>]", text.content))


def read(text: Text) -> NodeFacts:
    root = _root(text)
    hosts: dict[str | None, list[_Element]] = {}
    for cpu in root.iter("cpu"):
        hosts.setdefault(cpu.get("host_hash"), []).append(cpu)
    gpus_of_hosts = [(gpus, cpus) for cpus in hosts.values() if (gpus := _gpus(cpus))]
    if not gpus_of_hosts:
        raise text.error(_line(root), "no GPU is listed. Dump the topology with NCCL_TOPO_DUMP_FILE.")
    gpus, cpus = max(gpus_of_hosts, key=lambda host: _merit(host[0], _ports(host[1])))
    for others, _ in gpus_of_hosts:
        if len(others) != len(gpus):
            raise text.error(_line(others[0].pci), "the hosts differ in their GPUs. Dump one of them alone.")
    ports = _ports(cpus)
    if len(gpus) > MAX_GPUS_PER_NODE or len(ports) > MAX_NICS_PER_NODE:
        raise text.error(
            _line(root), f"past the limit of {MAX_GPUS_PER_NODE} GPUs and {MAX_NICS_PER_NODE} NICs."
        )
    wiring, assumptions = _wiring(gpus)
    ranks = [_number(gpu.details, "rank") for gpu in gpus]
    if ranks != sorted(ranks):
        assumptions.append("Ranks follow the device numbers (dev), not the ranks of the job that was dumped.")
    for host, (others, their_cpus) in enumerate(gpus_of_hosts):
        assumptions += _differences(host, others, _lanes(gpus), len(ports) - len(_ports(their_cpus)))
        if their_cpus is not cpus and (slower := _slower(others, _ports(their_cpus), gpus, ports)):
            assumptions.append(
                f"node{host} is as fast as the others, though the file shows it slower at {some(slower)}. "
                "If that is so, add it to [faults]."
            )
    pci, details = gpus[0].pci, gpus[0].details
    architecture = details.get("gcn", details.get("sm", "")).split(":")[0]
    is_amd = pci.get("vendor") == _AMD or "gcn" in details.attrib or _is_class(pci, "0x0380", "0x1200")
    pairs = itertools.combinations(range(len(gpus)), 2)
    # Beside a Grace CPU, the PCIe links that the file shows are not those that the data takes.
    link_gbs = {} if details.find("c2c") is not None else _link_rates(gpus, ports)
    nics = [_nic(name, port, ports, gpus) for name, port in ports.items()]
    usual_gbs = [rate for part, rate in link_gbs.items() if part.startswith("gpu")]
    return NodeFacts(
        gpus=len(gpus),
        vendor="amd" if is_amd else "nvidia",
        wiring=wiring,
        distances={(a, b): _distance(gpus[a].pci, gpus[b].pci) for a, b in pairs},
        nics=tuple(_within_link(nic, link_gbs.get(f"nic{n}"), assumptions) for n, nic in enumerate(nics)),
        gpu=devices.gpu_with(
            pci.get("device", ""), architecture + "+c2c" * (details.find("c2c") is not None)
        ),
        pcie_gbs=statistics.median_high(usual_gbs) if usual_gbs else None,
        link_gbs=link_gbs,
        nodes=len(gpus_of_hosts),
        assumptions=tuple(dict.fromkeys(assumptions)),
    )


def _lanes(gpus: list[_Gpu]) -> list[int]:
    return [sum(int(_number(link, "count")) for link in gpu.details.iter("nvlink", "xgmi")) for gpu in gpus]


def _merit(gpus: list[_Gpu], ports: dict[str, _Element]) -> tuple[float, ...]:
    speeds = sum(_number(port, "speed") for port in ports.values())
    return sum(_lanes(gpus)), len(ports), speeds, sum(_link_rates(gpus, ports).values())


def _differences(host: int, gpus: list[_Gpu], usual_lanes: list[int], missing_nics: int) -> list[str]:
    """All nodes are copies of the best one, so what another lacks is a fault."""
    notes = [
        f"Rank {gpu.details.get('rank', '?')[:9]} (node{host}/gpu{number}) has all {usual} NVLink or xGMI "
        f"links, though the file shows {lanes}. If they are down, add that to [faults]."
        for number, (gpu, lanes, usual) in enumerate(zip(gpus, _lanes(gpus), usual_lanes, strict=True))
        if lanes != usual
    ]
    return notes + [f"node{host} has the others' NICs, though the file shows {missing_nics} fewer."] * (
        missing_nics > 0
    )


def _slower(
    gpus: list[_Gpu], ports: dict[str, _Element], usual_gpus: list[_Gpu], usual_ports: dict[str, _Element]
) -> list[str]:
    """The GPUs and NICs of a host whose PCIe links or ports fall short of the usual host's."""
    own, usual = (
        _link_rates(some_gpus, some_ports)
        | {name: _number(port, "speed") for name, port in some_ports.items()}
        for some_gpus, some_ports in ((gpus, ports), (usual_gpus, usual_ports))
    )
    return [part for part, rate in own.items() if 0 < rate < usual.get(part, 0)]


def _link_rates(gpus: list[_Gpu], ports: dict[str, _Element]) -> dict[str, float]:
    links = {f"nic{number}": _card(port) for number, port in enumerate(ports.values())}
    for number, gpu in enumerate(gpus):
        links |= {f"above gpu{number}": switch for switch in gpu.pci.iterancestors("pci")}
        links[f"gpu{number}"] = gpu.pci
    return {part: rate_gbs for part, pci in links.items() if (rate_gbs := _pcie_gbs(pci))}


def _within_link(nic: Nic, link_gbs: float | None, notes: list[str]) -> Nic:
    """No NIC outruns its PCIe link. Some plugins state their speed in kb/s, where NCCL expects Mb/s."""
    stated_gbs = nic.rate_gbs or 0
    rate_gbs = min(stated_gbs / (1000 if stated_gbs > _FASTEST_NIC_GBS else 1), link_gbs or _FASTEST_NIC_GBS)
    if rate_gbs == stated_gbs:
        return nic
    notes.append(
        f"A NIC that states {8 * stated_gbs:,g} Gb/s runs at {8 * rate_gbs:g}: none outruns its PCIe link."
    )
    return replace(nic, rate_gbs=rate_gbs)


def _root(text: Text) -> _Element:
    """Parses <system> alone: prompts may surround it, and NCCL allows `--` in comments, as XML does not."""
    if declaration := re.search(r"<!(DOCTYPE|ENTITY)", text.content):
        raise text.error(text.line_at(declaration.start()), "XML entities are not read. Remove the DOCTYPE.")
    content = re.sub(r"(?s)<!--.*?(?:-->|\Z)", lambda comment: "\n" * comment[0].count("\n"), text.content)
    start, end = max(0, content.find("<system")), content.find("</system>")
    document = "\n" * content.count("\n", 0, start) + content[start : end + 9 if end > start else None]
    parser = etree.XMLParser(resolve_entities=False, no_network=True)
    try:
        return etree.fromstring(document.encode(errors="replace"), parser)
    except etree.XMLSyntaxError as error:
        cause = str(error.msg).split(", line")[0].strip()
        raise text.error(error.lineno or 1, f"broken XML ({cause}). Copy the whole file again.") from error


def _gpus(cpus: list[_Element]) -> list[_Gpu]:
    """In the order of their device numbers, or of their bus ids, as CUDA and HIP count them."""
    gpus = []
    for pci in (pci for cpu in cpus for pci in cpu.iter("pci")):
        gpus += [_Gpu(pci, details) for details in pci.findall("gpu")]
        from_gpu_maker = pci.get("vendor", "").lower() in ("", "0x0000", "0xffff", _NVIDIA, _AMD)
        if pci.find("gpu") is None and _is_class(pci, *_GPU_CLASSES) and from_gpu_maker:
            gpus.append(_Gpu(pci, etree.Element("gpu")))
    if all("dev" in gpu.details.attrib for gpu in gpus):
        return sorted(gpus, key=lambda gpu: _number(gpu.details, "dev"))
    return sorted(gpus, key=lambda gpu: _bus(gpu.pci.get("busid")))


def _wiring(gpus: list[_Gpu]) -> tuple[Wiring | None, list[str]]:
    index = {_bus(gpu.pci.get("busid")): number for number, gpu in enumerate(gpus)}
    direct: dict[Pair, float] = {}
    switched: dict[int, int] = {}
    assumptions = []
    for number, gpu in enumerate(gpus):
        for link in gpu.details.iter("nvlink", "xgmi"):
            lanes, peer = min(int(_number(link, "count")), 99), index.get(_bus(link.get("target")))
            if lanes and link.get("tclass") == _NVSWITCH_CLASS:
                switched[number] = switched.get(number, 0) + lanes
            elif lanes and peer is not None and link.get("tclass") != _CPU_CLASS:
                if peer == number:  # a virtual machine hides the far end
                    peer = number ^ 1
                    assumptions = ["NVLink joins GPUs 0 and 1, 2 and 3, and so on; the file names no peers."]
                if peer < len(gpus):
                    direct[min(number, peer), max(number, peer)] = lanes
    if len(gpus) > 1 and not any(gpu.details.attrib for gpu in gpus) and not direct and not switched:
        return None, []
    return Wiring(dict(sorted(direct.items())), switched), assumptions


def _ports(cpus: list[_Element]) -> dict[str, _Element]:
    """The RDMA devices by name: each a <net>, or a <pci> in a file that has only the tree."""
    nets = sorted((net for cpu in cpus for net in cpu.iter("net")), key=lambda net: _number(net, "dev"))
    ports: dict[str, _Element] = {}
    for position, net in enumerate(nets):
        name = net.get("name", f"net{position}")
        if net.get("gdr") == "1" or not _SOCKET_INTERFACE.match(name):
            for member in name.split("+"):  # NCCL lists fused NICs under one name
                ports.setdefault(member, net)
    bare = [pci for cpu in cpus for pci in cpu.iter("pci") if _is_bare_nic(pci)]
    for position, pci in enumerate(sorted(bare, key=lambda pci: _bus(pci.get("busid")))):
        ports.setdefault(pci.get("busid", f"pci{position}"), pci)
    return ports


def _is_bare_nic(pci: _Element) -> bool:
    """An Ethernet card counts if its maker builds RDMA cards, or if the file puts it beside a GPU."""
    if pci.find("nic/net") is not None or not _is_class(pci, _ETHERNET_CLASS, *_INFINIBAND_CLASSES):
        return False
    switches = list(pci.iterancestors("pci"))
    beside_gpu = bool(switches) and any(_is_class(other, *_GPU_CLASSES) for other in switches[-1].iter("pci"))
    is_efa = pci.get("device", "").lower().startswith("0xefa")
    return _is_class(pci, *_INFINIBAND_CLASSES) or is_efa or pci.get("vendor") == _MELLANOX or beside_gpu


def _nic(name: str, port: _Element, ports: dict[str, _Element], gpus: list[_Gpu]) -> Nic:
    card = _card(port)
    network = devices.network_of(name)
    if _is_class(card, *_INFINIBAND_CLASSES):
        network = "infiniband"
    elif _is_class(card, _ETHERNET_CLASS):
        network = "efa" if card.get("vendor") == _AMAZON else network or "roce"
    return Nic(
        name=name,
        distances=tuple(_distance(gpu.pci, card) for gpu in gpus),
        rate_gbs=_number(port, "speed") / 8e3 / len(port.get("name", "").split("+")) or None,
        network=network,
        shares_card=sum(_card(other) is card for other in ports.values()) > 1,
    )


def _card(port: _Element) -> _Element:
    return port if port.tag == "pci" else next(port.iterancestors("pci"), port)


def _distance(a: _Element, b: _Element) -> Distance:
    above_a = list(a.iterancestors())
    common = next(element for element in b.iterancestors() if element in above_a)
    if common.tag != "pci":
        return Distance.SOCKET if common.tag == "cpu" else Distance.SYSTEM
    return Distance.SWITCH if a.getparent() is b.getparent() else Distance.TREE


def _pcie_gbs(pci: _Element) -> float | None:
    return _X16_GBS.get(_number(pci, "link_speed"), 0) * min(_number(pci, "link_width"), 32) / 16 or None


def _is_class(pci: _Element, *classes: str) -> bool:
    return pci.get("class", "").lower().startswith(classes)


def _bus(busid: str | None) -> str:
    return (busid or "").lower().zfill(16)


def _number(element: _Element, attribute: str) -> float:
    """The number that an attribute starts with; 0 where it is absent or empty, as NCCL reads it."""
    match = re.match(r"[0-9]{1,9}(\.[0-9]{1,3})?", element.get(attribute, "").strip())
    return float(match[0]) if match else 0


def _line(element: _Element) -> int:
    return int(str(element.sourceline or 1))
