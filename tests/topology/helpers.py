import random

import numpy as np

from synth.files import data_folder
from synth.importers.loading import build, cluster
from synth.topology.schema import Description, Fabric, Link, Node

EXAMPLES = sorted((data_folder("topologies") / "examples").glob("*.toml"))


def example(name):
    return cluster(data_folder("topologies") / "examples" / f"{name}.toml")


def made(node="ndv4", nodes=4, faults=None, ranks=None, **fabric):
    """A cluster at data-sheet rates."""
    description = Description(
        node=node, nodes=nodes, fabric=Fabric(**fabric), faults=faults or {}, ranks=ranks
    )
    return build(description).ideal()


def linked(gpus, links, switches=(), faults=None):
    """A link list from rows of two ends, GB/s and perhaps a kind."""
    rows = [
        Link(between=(a, b), bandwidth=f"{gbs} GB/s", kind=next(iter(kind), None))
        for a, b, gbs, *kind in links
    ]
    return made(Node(gpus=gpus, switches=tuple(switches), links=tuple(rows)), 1, faults)


def random_link_list(seed):
    chance = random.Random(seed)
    gpus, switches = chance.randint(2, 9), [f"s{i}" for i in range(chance.randint(0, 4))]
    parts = [f"gpu{i}" for i in range(gpus)] + switches
    chance.shuffle(parts)
    pairs = [(part, chance.choice(parts[:i])) for i, part in enumerate(parts) if i]
    pairs += [chance.sample(parts, 2) for _ in range(chance.randint(0, 10))]
    kinds = [None, None, "nvlink", "pcie"]
    return linked(
        gpus, [(a, b, chance.choice([10, 25, 25]), chance.choice(kinds)) for a, b in pairs], switches
    )


def all_pairs(cluster):
    return np.divmod(np.arange(cluster.ranks**2), cluster.ranks)


def path(cluster, src, dst):
    """The share of each link, by name."""
    shares = cluster.paths(np.array([src]), np.array([dst])).shares
    return {
        cluster.link_name(link): round(float(s), 6)
        for link, s in zip(shares.indices, shares.data, strict=True)
    }


def rates(cluster):
    return {cluster.link_name(link): round(float(gbs), 6) for link, gbs in enumerate(cluster.rates_gbs)}


def capacities(cluster):
    return {level.name: level.capacity_gbs.round(6).tolist() for level in cluster.levels}
