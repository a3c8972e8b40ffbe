"""`auto`: this machine from its own tools and files alone, and the job from its launcher."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from synth import files
from synth.errors import InputError
from synth.importers.topology import devices
from synth.importers.topology.affinity import nics_of_gpus
from synth.importers.topology.combining import combine
from synth.importers.topology.facts import Distance, Nic, NodeFacts
from synth.importers.topology.formats import read_facts
from synth.importers.topology.node_links import wiring_of
from synth.importers.topology.node_table import nic_gbs
from synth.topology import catalogue
from synth.topology.hostlists import compress_hosts, natural_order, ranks_text
from synth.topology.launchers import Job, hosts_of, job_from_environment
from synth.topology.schema import Description
from synth.units import counted

SYSFS = Path("/sys")

# Each tool's arguments for its topology, and for the name of its GPUs.
_TOOLS = {
    "nvidia-smi": (["topo", "-m"], ["-L"]),
    "rocm-smi": (["--showtopo", "--shownodesbw"], ["--showproductname"]),
    "amd-smi": (["topology"], ["static", "--asic"]),
}
_TOOL_TIMEOUT_S = 60
_CLOUD_OF_MAKER = {"Microsoft": "Azure", "Amazon": "AWS", "Google": "Google"}


def describe_this_machine(like: str | None = None, nodes: int | None = None) -> Description:
    """Every node is taken to be like this one. A catalogue node is preferred, for its fitted constants."""
    job = job_from_environment(os.environ)
    count = nodes or (job.nodes if job else None)
    facts, complaint = local_facts()
    notes = []
    if name := None if like else _catalogue_node(facts):
        notes.append(f"This machine is a {name}, judging by its {'devices' if facts else 'product name'}.")
    if not facts and not name and not like:
        raise InputError(
            f"Cannot tell what this machine is: {complaint}. "
            "Name the cluster in place of `auto`, or set NCCL_TOPO_FILE."
        )
    if not count and facts and job and job.world_size and job.world_size > facts.gpus:
        count = -(-job.world_size // facts.gpus)
        notes.append(f"{job.launcher} does not give the nodes; {job.world_size} ranks fill {count}.")
    elif not count:
        notes.append("No launcher gives the number of nodes, so there is one.")
    imported = combine([("auto", facts)] if facts and not name else [], name or like, count or 1)
    gpus = (imported.gpus or 0) // imported.nodes
    hosts = hosts_of(imported.nodes, os.environ) or ()
    return msgspec.structs.replace(
        imported.description,
        hosts=tuple(compress_hosts(hosts)) if len(set(hosts)) == len(hosts) else (),
        ranks=_ranks(job, gpus, imported.nodes, os.environ, notes),
        assumptions=(*notes, *imported.description.assumptions),
    )


def local_facts() -> tuple[NodeFacts | None, str]:
    """The first description that can be had, or why there is none."""
    complaints = []
    for tool, (topology, product) in _TOOLS.items():
        if shutil.which(tool):
            try:
                facts = read_facts(f"`{tool} {' '.join(topology)}`", _output(tool, topology))
            except InputError as error:
                complaints.append(str(error).split(". ")[0])
                continue
            if isinstance(facts, NodeFacts):
                with suppress(InputError):
                    facts = replace(facts, gpu=devices.gpu_named_in(_output(tool, product)))
                return _with_sysfs(facts), ""
    if path := os.environ.get("NCCL_TOPO_FILE"):
        facts = read_facts(path, files.read_text(path))
        if isinstance(facts, NodeFacts):
            named = catalogue.resolve(re.sub(r"[-_]?topo.*", "", Path(path).stem))
            return _with_sysfs(replace(facts, like=named, nodes=1)), ""
    return None, "; ".join(complaints) or f"found none of {', '.join(_TOOLS)}"


def _output(tool: str, arguments: list[str]) -> str:
    try:
        done = subprocess.run(
            [tool, *arguments],
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=_TOOL_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise InputError(f"`{tool} {' '.join(arguments)}` failed") from error
    return files.decode_text(done.stdout)


def _with_sysfs(facts: NodeFacts) -> NodeFacts:
    """With each NIC's rate and network. AMD's tools list no NICs, so they come from here too."""
    folder = SYSFS / "class/infiniband"
    names = sorted((path.name for path in folder.glob("*")), key=natural_order)
    nics = []
    for nic in facts.nics or [Nic(name, (Distance.SOCKET,) * facts.gpus) for name in names]:
        rate = re.match(r"[1-9][0-9]{0,4}(\.[0-9])?", _sysfs(folder / nic.name / "ports/1/rate"))
        layer = {"InfiniBand": "infiniband", "Ethernet": "roce"}.get(
            _sysfs(folder / nic.name / "ports/1/link_layer")
        )
        network = layer or nic.network or devices.network_of(nic.name)
        nics.append(replace(nic, rate_gbs=float(rate[0]) / 8 if rate else nic.rate_gbs, network=network))
    return replace(facts, nics=tuple(nics)) if nics else facts


def _catalogue_node(facts: NodeFacts | None) -> str | None:
    """One that contradicts no fact: the one that the machine names, or else one of its maker's."""
    product = _sysfs(SYSFS / "class/dmi/id/product_name")
    named = (catalogue.resolve(product) if product else None) or (facts.like if facts else None)
    if not facts:
        return named
    maker = _sysfs(SYSFS / "class/dmi/id/sys_vendor").partition(" ")[0]
    maker = _CLOUD_OF_MAKER.get(maker, maker)
    fitting = [name for name in catalogue.names() if _fits(facts, name, is_named=name == named)]
    return min(fitting, key=lambda n: (n != named, maker not in catalogue.node(n).summary), default=None)


def _fits(facts: NodeFacts, name: str, *, is_named: bool) -> bool:
    """A node that the machine names may leave facts open; any other must be borne out."""
    node = catalogue.node(name)
    if node.gpus != facts.gpus or (facts.gpu != node.gpu and (facts.gpu or not is_named)):
        return False
    wiring = wiring_of(node)
    if facts.wiring and (facts.wiring.direct, facts.wiring.switched) != (wiring.direct, wiring.switched):
        return False
    if not facts.nics:
        return is_named or node.network == "ethernet"
    used = [facts.nics[nic] for nic in {nic for own in nics_of_gpus(facts.nics, facts.gpus) for nic in own}]
    return (is_named or (len(used) == node.nics and not node.domain_switch)) and all(
        nic.rate_gbs in (None, nic_gbs(node)) and nic.network in (None, node.network) for nic in used
    )


def _ranks(
    job: Job | None, gpus: int, nodes: int, environ: Mapping[str, str], notes: list[str]
) -> str | None:
    """The GPUs that the job uses, if not all. A lone task on a node is taken to start the ranks itself."""
    each = job.ranks_per_node if job and (job.ranks_per_node != 1 or job.launcher == "torchrun") else None
    if each and each > gpus:
        notes.append(
            f"The launcher starts {each} processes on a node, which has {counted(gpus, 'GPU')}; each GPU is "
            "one rank."
        )
    local = list(range(min(each or gpus, gpus)))
    # On several nodes the variable may differ from one to the next, and all ranks must come to one answer.
    visible = environ.get("CUDA_VISIBLE_DEVICES") or environ.get("HIP_VISIBLE_DEVICES", "")
    if nodes == 1 and re.fullmatch(r"[0-9]{1,3}(,[0-9]{1,3})+", visible):
        listed = [int(gpu) for gpu in dict.fromkeys(visible.split(","))][: each or gpus]
        local = listed if max(listed) < gpus and len(listed) == (each or len(listed)) else local
    if local == list(range(gpus)):
        return None
    notes.append(f"The job uses GPUs {','.join(map(str, local))} of each node.")
    return ranks_text(node * gpus + gpu for node in range(nodes) for gpu in local)


def _sysfs(path: Path) -> str:
    try:
        return files.read_text(path).strip()
    except InputError:
        return ""
