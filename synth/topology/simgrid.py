"""A cluster as a platform file of the SimGrid simulator."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import BinaryIO
from xml.sax.saxutils import quoteattr

import numpy as np

from synth.errors import InputError
from synth.topology.model import Cluster

MAX_GPUS = 1024  # every pair's route is listed, or SimGrid would route through GPUs

# Flows share links fairly, with none of the corrections that SimGrid makes for TCP.
_HEAD = """<?xml version="1.0"?>
<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">
<platform version="4.1">
  <config>
    <prop id="network/model" value="CM02"/>
    <prop id="network/TCP-gamma" value="0"/>
    <prop id="network/crosstraffic" value="0"/>
  </config>
"""


def write_simgrid(cluster: Cluster, stream: BinaryIO) -> None:
    """A host for each rank, a link for each live cable, and a route for each pair that needs no relay."""
    if cluster.ranks > MAX_GPUS:
        raise InputError(
            f"{cluster.ranks:,} GPUs are past the limit of {MAX_GPUS:,} in a SimGrid platform. "
            "Export a part, with --nodes or --ranks."
        )
    stream.writelines(line.encode("ascii", "xmlcharrefreplace") for line in _lines(cluster))


def _lines(cluster: Cluster) -> Iterator[str]:
    yield f'{_HEAD}  <zone id={quoteattr(f"cluster {cluster.name}")} routing="Full">\n'
    hosts = [quoteattr(cluster.rank_name(rank)) for rank in range(cluster.ranks)]
    for rank, host in enumerate(hosts):
        yield f'    <host id={host} speed="1Gf"><prop id="rank" value="{rank}"/></host>\n'
    uses = {}
    for link in (2 * np.flatnonzero(cluster.rates_gbs[::2])).tolist():
        name = quoteattr(f"{link // 2}: {cluster.link_name(link).replace(' -> ', ' to ')}")
        figures = (
            f'bandwidth="{cluster.rates_gbs[link]:.9g}GBps" latency="{cluster.links.latency_us[link]:g}us"'
        )
        yield f'    <link id={name} {figures} sharing_policy="SPLITDUPLEX"/>\n'
        uses[link], uses[link + 1] = (f'<link_ctn id={name} direction="{way}"/>' for way in ("UP", "DOWN"))
    for src, dst, links in _routes(cluster):
        way = "".join(uses[link] for link in links)
        yield f"    <route src={hosts[src]} dst={hosts[dst]}>{way}</route>\n"
    yield "  </zone>\n</platform>\n"


def _routes(cluster: Cluster) -> Iterator[tuple[int, int, list[int]]]:
    """SimGrid takes one path for a pair, so where traffic would split, a seeded draw picks by the shares."""
    tail, head, draw = cluster.links.tail.tolist(), cluster.links.head.tolist(), random.Random(0)
    for src in range(cluster.ranks - 1):
        shares = cluster.paths(np.array(src), np.arange(src + 1, cluster.ranks)).shares
        ends, links, parts = shares.indptr.tolist(), shares.indices.tolist(), shares.data.tolist()
        for row in np.flatnonzero(np.diff(ends)).tolist():
            onward: dict[int, list[int]] = {}
            for entry in range(ends[row], ends[row + 1]):
                onward.setdefault(tail[links[entry]], []).append(entry)
            at, path = min(onward.keys() - {head[link] for link in links[ends[row] : ends[row + 1]]}), []
            while choices := onward.pop(at, None):
                entry = draw.choices(choices, [parts[c] for c in choices])[0] if choices[1:] else choices[0]
                path.append(links[entry])
                at = head[links[entry]]
            yield src, src + 1 + row, path
