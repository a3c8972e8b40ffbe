"""What can be done today about a faulty or badly ordered cluster, without leaving the stock library."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from synth.arrays import Bools, Floats, Ints
from synth.costmodel.channels import channels_of
from synth.costmodel.features import domain_of_rank
from synth.errors import TopologyError
from synth.importers import loading
from synth.topology.hostlists import compress_hosts
from synth.topology.model import Cluster, LinkKind
from synth.units import counted

_VERBS_NETWORKS = ("infiniband", "roce")  # whose NICs NCCL_IB_HCA names
_THRESHOLDS = 3  # with many degrees of slowness, so many are tried as the line between kept and not


@dataclass(frozen=True, eq=False)
class Remedy:
    """A change to how a job is started, and the cluster that the job then has."""

    action: str  # with the exact setting, to follow "If you"
    cluster: Cluster
    variables: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by host; "*" is every host


def remedies(cluster: Cluster) -> list[Remedy]:
    """Every change that is worth pricing, the simplest first. Those that drain nodes have fewer ranks."""
    found = [each for each in _for_faults(cluster) if not (each.variables and required(each.cluster))]
    if reordered := _reordered(cluster):
        found.append(reordered)
        found += [
            Remedy(f"{each.action}, and {also.action}", also.cluster, each.variables)
            for each in found[:-1]
            if (also := _reordered(each.cluster))
        ]
    return found


def required(cluster: Cluster) -> Remedy | None:
    """Without this, the library would pair NICs whose rails are not joined. Its price assumes it."""
    channels = channels_of(cluster, domain_of_rank(cluster))
    if not (channels and channels.needs_rails_off and channels.sender.size):
        return None
    if cluster.node.network not in _VERBS_NETWORKS:
        return None
    off = ~np.isin(np.arange(cluster.machine.node.rails), cluster.rail_of_rank[channels.sender])
    setting, variables = _setting(cluster, {"*": off})
    return Remedy(f"turn off {_rails(off)} on all nodes, with {setting}", cluster, variables)


def _for_faults(cluster: Cluster) -> Iterator[Remedy]:
    if cluster.healthy() is cluster or cluster.machine.network is None:
        return
    port_share, host_share = _shares_left(cluster)
    for threshold in _thresholds(port_share) if cluster.node.network in _VERBS_NETWORKS else ():
        off = port_share <= threshold
        with suppress(TopologyError):  # it may leave a node no NIC
            if (slow := off & (port_share > 0)).any():
                yield _nics_off(cluster, slow)
        with suppress(TopologyError):
            if not (rails := off.sum(axis=0) > 0).all():
                yield _rails_off(cluster, rails)
    for threshold in _thresholds(host_share):
        with suppress(TopologyError):
            if np.count_nonzero(host_share[cluster.machine.host_of_rank] > threshold) > 1:
                yield _drained(cluster, host_share <= threshold)


def _shares_left(cluster: Cluster) -> tuple[Floats, Floats]:
    """The share of its rate that each [host, rail] has left, and each host's worst part. 1 without ranks."""
    machine, links = cluster.machine, cluster.links
    cells, shape = links.tail * len(LinkKind) + links.kind, (machine.vertices, len(LinkKind))
    left_gbs, whole_gbs = (
        np.bincount(cells, each.links.nominal_gbs, shape[0] * shape[1])
        for each in (cluster, cluster.healthy())
    )
    share = np.divide(left_gbs, whole_gbs, out=np.ones(len(left_gbs)), where=whole_gbs > 0).round(6)
    vertex_share = share.reshape(shape).min(axis=1)
    port_share, host_share = np.ones(len(machine.hosts) * machine.node.rails), np.ones(len(machine.hosts))
    has_nic = machine.port_of_rank >= 0
    port_share[machine.port_of_rank[has_nic]] = vertex_share[machine.nic_vertex_of_rank[has_nic]]
    for vertex in (machine.vertex_of_rank, machine.nic_vertex_of_rank):
        np.minimum.at(host_share, machine.host_of_rank, vertex_share[vertex])
    return port_share.reshape(len(machine.hosts), -1), host_share


def _thresholds(share: Floats) -> list[float]:
    degrees = np.unique(share[share < 1])
    return [degrees[int(at)] for at in np.linspace(0, len(degrees) - 1, min(len(degrees), _THRESHOLDS))]


def _nics_off(cluster: Cluster, off: Bools) -> Remedy:
    by_host = {cluster.machine.hosts[host]: off[host] for host in np.flatnonzero(off.any(axis=1))}
    setting, variables = _setting(cluster, by_host)
    what = "the slow NIC" + "s" * (sum(len(_nics(cluster, rails)) for rails in by_host.values()) > 1)
    return Remedy(f"turn off {what}, with {setting}", _without(cluster, by_host), variables)


def _rails_off(cluster: Cluster, rails: Bools) -> Remedy:
    setting, variables = _setting(cluster, {"*": rails})
    changed = _without(cluster, dict.fromkeys(cluster.hosts, rails))
    return Remedy(f"turn off {_rails(rails)} on all nodes, with {setting}", changed, variables)


def _drained(cluster: Cluster, hosts: Bools) -> Remedy:
    names = [cluster.machine.hosts[host] for host in np.flatnonzero(hosts)]
    changed = _with_dead(cluster, names)
    setting = f"in Slurm, --exclude={','.join(compress_hosts(names))}"
    return Remedy(
        f"drain {', '.join(compress_hosts(names))} and run on {counted(changed.ranks, 'GPU')} ({setting})",
        changed,
    )


def _reordered(cluster: Cluster) -> Remedy | None:
    """With the hosts of each leaf, pod and region side by side."""
    machine = cluster.machine
    if machine.network is None or len(cluster.levels) < 2:
        return None
    order = np.lexsort([level.group for level in cluster.levels if level.name != "gpu"])
    hosts = list(dict.fromkeys(machine.host_of_rank[order].tolist()))
    if hosts == list(dict.fromkeys(machine.host_of_rank.tolist())):
        return None
    listed = ",".join(compress_hosts(machine.hosts[host] for host in hosts))
    how = "in a hostfile; Slurm keeps such an order only under --distribution=arbitrary"
    changed = loading.cluster(cluster, ranks=cluster.gpu_of_rank[order].tolist())
    return Remedy(f"reorder the hosts as {listed} ({how})", changed)


def _setting(cluster: Cluster, rails_by_host: Mapping[str, Bools]) -> tuple[str, dict[str, dict[str, str]]]:
    """`^` excludes, and `=` keeps mlx5_1 from matching mlx5_10 too."""
    names = cluster.machine.node.nic_names
    variables: dict[str, dict[str, str]] = {}
    hosts_by_value: dict[str, list[str]] = {}
    for host, rails in rails_by_host.items():
        value = "^=" + ",".join(names[nic] if names else f"mlx5_{nic}" for nic in _nics(cluster, rails))
        variables[host] = {"NCCL_IB_HCA": value}
        hosts_by_value.setdefault(value, []).append(host)
    setting = " and ".join(
        f"NCCL_IB_HCA={value}" + f" on {','.join(compress_hosts(hosts))}" * (hosts != ["*"])
        for value, hosts in hosts_by_value.items()
    )
    if names and not isinstance(cluster.description.node, str):
        return setting, variables
    doubt = "by the usual device names of such nodes" if names else "taking nicN to be mlx5_N"
    return f"{setting} ({doubt}: see nvidia-smi topo -m)", variables


def _rails(rails: Bools) -> str:
    return f"rail{'s' * (int(rails.sum()) > 1)} {', '.join(map(str, np.flatnonzero(rails)))}"


def _nics(cluster: Cluster, rails: Bools) -> Ints:
    return np.flatnonzero(cluster.machine.node.nics_in_rail @ rails)


def _without(cluster: Cluster, rails_by_host: Mapping[str, Bools]) -> Cluster:
    nics = (f"{host}/nic{nic}" for host, rails in rails_by_host.items() for nic in _nics(cluster, rails))
    return _with_dead(cluster, nics)


def _with_dead(cluster: Cluster, parts: Iterable[str]) -> Cluster:
    faults = cluster.description.faults | dict.fromkeys(parts, 0.0)
    return loading.build(replace(cluster.description, faults=faults), cluster.name)
