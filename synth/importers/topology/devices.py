"""Telling which GPU and which network a file speaks of."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from pathlib import Path

import msgspec

from synth.importers.topology.facts import NodeFacts, Wiring

_MAKER = r"\b(?:NVIDIA|Tesla|Instinct)[ _-](?:GeForce |HGX |DGX )?"
_LISTED = re.compile(r"(?im)^.{0,40}?(?:GPU ?\[?[0-9]+\]?\s*:|\| +[0-9]+ |product name|market_name).*")
_NETWORK_OF_DEVICE = {
    "efa": "rdmap|efa",
    "slingshot": "cxi|hsn",
    "roce": r"bnxt_re|roce|irdma|ionic|erdma|mlx\d_bond",
    "infiniband": "ib|hfi",
}


class Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One table of devices.toml."""

    vendor: str
    names: tuple[str, ...]
    devices: tuple[str, ...]  # PCI device ids
    lanes: int
    lane_gbs: float
    pcie_gbs: float
    nic_gbs: float  # of the NICs that it usually comes with
    architectures: tuple[str, ...] = ()  # `sm` or `gcn` in NCCL's XML
    cut_lanes: tuple[int, ...] = ()
    uneven_mesh: bool = False  # its boards link some pairs of GPUs better than others
    bridged: bool = False  # a PCIe card, whose links join one pair
    switched_gpus: int | None = None  # the GPUs of a node, where that sets the model apart


@functools.cache
def models() -> dict[str, Model]:
    return msgspec.toml.decode(Path(__file__).with_name("devices.toml").read_bytes(), type=dict[str, Model])


def gpu_named_in(text: str, lanes: int = 0) -> str | None:
    """From a product name such as `NVIDIA H100 80GB HBM3`.

    A list of devices outranks prose, which counts only if the model can have so many `lanes`.
    """
    owner = {name: gpu for gpu, model in models().items() for name in model.names}
    product = re.compile(rf"{_MAKER}({'|'.join(sorted(owner, key=len, reverse=True))})(?![A-Za-z0-9])")
    listed = [owner[name] for line in _LISTED.findall(text) for name in product.findall(line)]
    in_prose = [owner[name] for name in product.findall(text) if models()[owner[name]].lanes >= lanes]
    return next(iter(listed + in_prose), None)


def gpu_with(device: str, architecture: str) -> str | None:
    """From a PCI device id or, failing that, an architecture."""
    by_device = [gpu for gpu, model in models().items() if device.lower() in model.devices]
    by_architecture = [gpu for gpu, model in models().items() if architecture in model.architectures]
    return next(iter(by_device + by_architecture), None)


def likeliest_gpu(facts: NodeFacts) -> str:
    """The model that best explains the node's links, for files that name none."""
    wiring = facts.wiring or Wiring()
    lanes = Counter(wiring.switched)
    for pair, count in wiring.direct.items():
        lanes.update(dict.fromkeys(pair, round(count)))
    most, switched = max(lanes.values(), default=0), len(wiring.switched)
    counts = [round(wiring.direct.get(pair, 0)) for pair in itertools.combinations(range(facts.gpus), 2)]
    is_mesh = 2 * len(wiring.direct) > facts.gpus
    is_uneven = is_mesh and max(Counter(counts).values()) < 0.75 * len(counts)

    def mismatch(gpu: str) -> tuple[float, ...]:
        model = models()[gpu]
        if not most:
            return (abs(model.pcie_gbs - (facts.pcie_gbs or 31)),)
        return (
            model.bridged and (is_mesh or switched > 0 or most > model.lanes),
            not (is_uneven and model.uneven_mesh and most <= model.lanes),
            min(abs(count - most) for count in (model.lanes, *model.cut_lanes)),
            not model.bridged,
            model.switched_gpus not in (None, switched),
            model.switched_gpus != switched,
            (wiring.lane_gbs or 0) > model.lane_gbs,
        )

    linkable = (gpu for gpu, model in models().items() if model.vendor == facts.vendor and model.lanes)
    return min(linkable, key=mismatch)


def network_of(device: str) -> str | None:
    """From the name that a driver gives its devices. `mlx5_0` may be InfiniBand or RoCE."""
    return next((network for network, names in _NETWORK_OF_DEVICE.items() if re.match(names, device)), None)
