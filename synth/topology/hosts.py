"""The part of a shared cluster that a job's hosts make up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from synth.errors import InputError
from synth.topology.assembly import host_names, listed_gpus, node_numbers, node_of
from synth.topology.hostlists import compress_hosts, ranks_text
from synth.topology.model import Cluster, build
from synth.topology.schema import Description, Fabric


def numbers_of_hosts(description: Description, hosts: Sequence[str]) -> list[int] | None:
    """Each host's node, with or without its domain's name on either side. None unless it has them all."""
    numbers = _numbers(description, hosts)
    return None if None in numbers else [number or 0 for number in numbers]


def on_hosts(cluster: Cluster, hosts: Sequence[str]) -> Cluster:
    """The hosts' GPUs in this order, with their own faults and the network's, and their places in the fabric.

    A cluster that says nothing of particular nodes takes the names for its own.
    """
    whole = cluster.description
    if not hosts:
        raise InputError("The list of hosts is empty. Name them, as in gpu-[05-08].")
    if repeated := [host for host, count in Counter(hosts).items() if count > 1]:
        raise InputError(f"The host {repeated[0]!r} is listed twice. Name each once.")
    if (nodes := numbers_of_hosts(whole, hosts)) is None:
        if not (whole.hosts or whole.faults or whole.ranks):
            return build(replace(whole, hosts=tuple(compress_hosts(hosts)), nodes=None), cluster.name)
        stray = hosts[_numbers(whole, hosts).index(None)]
        known = ",".join(compress_hosts(host_names(whole)))
        raise InputError(
            f"{cluster.name} has no host {stray!r}. Choose from {known[:200]}, or add it to `hosts`."
        )
    if len(set(nodes)) < len(nodes):
        raise InputError("Two of the hosts' names mean the same node. Name each once.")
    names, per_node = host_names(whole), node_of(whole).gpus
    taking_part = listed_gpus(whole.ranks or f"0-{len(names) * per_node - 1}", len(names) * per_node)
    gpus = [taking_part[taking_part // per_node == node] for node in nodes]
    for host, own in zip(hosts, gpus, strict=True):
        if not np.isin(own, cluster.gpu_of_rank).any():
            raise InputError(
                f"{cluster.name} has drained {host} or leaves it out. Mend its file, or use other hosts."
            )
    number_of, chosen = node_numbers(names), set(nodes)
    of_hosts, of_network = {}, {}
    for name, share in whole.faults.items():
        host, slash, part = name.partition("/")
        if host not in number_of:
            of_network[name] = share
        elif number_of[host] in chosen:
            of_hosts[names[number_of[host]] + slash + part] = share
    ranks = ranks_text(np.concatenate(gpus).tolist())
    in_place = build(replace(whole, ranks=ranks, faults=of_hosts | of_network), cluster.name)
    if of_network or whole.ranks or not _is_flat(in_place):
        return in_place
    own_names = tuple(compress_hosts(names[node] for node in nodes))
    return build(replace(whole, hosts=own_names, nodes=None, faults=of_hosts), cluster.name)


def _is_flat(cluster: Cluster) -> bool:
    """Whether its nodes share the leaves of a plain fabric. Then it is a smaller cluster of the same kind."""
    if cluster.fabric != Fabric(kind=cluster.fabric.kind) or cluster.node.nodes_per_domain > 1:
        return False
    healthy, (_, firsts) = cluster.healthy(), np.unique(cluster.node_of_rank, return_index=True)
    paths, links = healthy.paths(firsts[:1], firsts), healthy.links
    is_trunk = np.minimum(links.tail, links.head) >= healthy.machine.first_switch
    return bool(paths.reachable.all() and not is_trunk[paths.shares.indices].any())


def _numbers(description: Description, hosts: Sequence[str]) -> list[int | None]:
    names = host_names(description)
    short = Counter(name.partition(".")[0] for name in names)
    known = {name.partition(".")[0]: n for n, name in enumerate(names) if short[name.partition(".")[0]] == 1}
    known |= {name: number for number, name in enumerate(names)}
    return [known.get(host, known.get(host.partition(".")[0])) for host in hosts]
