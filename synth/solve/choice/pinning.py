"""Source routes: a plane and a spine for each connection that crosses the network.

A connection has one *stream* in each plane that both of its NICs reach, and splits its bytes over them by
rate.
"""

from __future__ import annotations

import json
from dataclasses import dataclass

import numpy as np

from synth import files
from synth.arrays import Floats, Ints, group_rows
from synth.errors import InfeasibleError, InputError, LimitError
from synth.files import StrPath
from synth.schedule import Schedule
from synth.solve.choice.balancing import balance
from synth.topology.model import Cluster, LinkKind
from synth.topology.network import Network, Route, Streams

FORMAT = 1
MAX_CONNECTIONS = 1 << 20
MAX_ROUTES = 1 << 19


@dataclass(frozen=True, eq=False)
class Pinning:
    """One row for each stream."""

    cluster: Cluster  # with each link slowed to what its busiest lane allows under these routes
    src: Ints
    dst: Ints
    share: Floats  # of the connection's bytes
    routes: tuple[Route, ...]

    def write(self, path: StrPath) -> None:
        """The hints file: JSON with one stream on each line."""
        columns = self.src.tolist(), self.dst.tolist(), self.share.round(6).tolist(), self.routes
        lines = ",".join(f"\n  {_hint(*row)}" for row in zip(*columns, strict=True))
        files.write_text(
            path, f'{{"format": {FORMAT}, "ranks": {self.cluster.ranks}, "connections": [{lines}\n]}}\n'
        )


def _hint(src: int, dst: int, share: float, route: Route) -> str:
    switches = [name.removeprefix(f"plane{route.plane}/") for name in route.switches]
    spine = route.spine and switches[1]
    return json.dumps(
        {"src": src, "dst": dst, "share": share, "plane": route.plane, "spine": spine, "via": switches}
    )


def require_pinned(cluster: Cluster) -> None:
    """Refuse now a cluster whose switches choose the routes themselves."""
    if cluster.routing != "pinned":
        raise InputError(
            f"Hints are source routes, but {cluster.name} uses {cluster.routing} routing. "
            'Give a cluster file with routing = "pinned" under [fabric].'
        )


def pin(cluster: Cluster, schedule: Schedule) -> Pinning:
    """Routes that avoid dead parts and balance the schedule's bytes. Raises `LimitError` past the limits."""
    return pin_connections(cluster, *_connections(cluster, schedule))


def pin_connections(cluster: Cluster, src: Ints, dst: Ints, weight: Floats) -> Pinning:
    """Likewise, for pairs of ranks that talk over the network, with bytes in proportion to `weight`."""
    machine, network = cluster.machine, cluster.machine.network
    if network is None or not len(src):
        return Pinning(cluster, src[:0], dst[:0], weight[:0], ())
    streams = network.streams(machine.port_of_rank[src], machine.port_of_rank[dst])
    ways, way = _ways(network, streams)
    way_gbs = np.array([sum(min((lane.gbs for lane in r.lanes), default=1) for r in own) for own in ways])
    if not (total_gbs := np.bincount(streams.pair, way_gbs[way], len(src))).all():
        ends = " to ".join(cluster.rank_name(end[np.argmin(total_gbs)]) for end in (src, dst))
        raise InfeasibleError(f"No live source route leads from {ends}. Mend a fault, or drain one of them.")
    live = np.flatnonzero(way_gbs[way])
    streams = Streams(streams.pair[live], streams.lane[live], streams.cable[:, live], streams.gbs[:, live])
    pair, way = streams.pair, way[live]
    splits = _splits(streams, way_gbs[way])
    tried = [(*_routed(cluster, streams, ways, way, weight[pair] * share), share) for share in splits]
    routes, lane_time, share = min(tried, key=lambda outcome: outcome[1].max())
    slowed = cluster.slowed(_slowdown(cluster, lane_time, cluster.paths(src, dst).shares.T @ weight))
    return Pinning(slowed, src[pair], dst[pair], share, tuple(routes))


def _splits(streams: Streams, way_gbs: Floats) -> list[Floats]:
    """Each stream's share of its connection: by the NICs' rates, and by the uplinks' too if they differ."""
    gbs = streams.gbs.min(axis=0)
    by_nics, by_both = (own / np.bincount(streams.pair, own)[streams.pair] for own in (gbs, gbs * way_gbs))
    return [by_nics] if np.allclose(by_nics, by_both) else [by_nics, by_both]


def _routed(
    cluster: Cluster, streams: Streams, ways: list[list[Route]], way: Ints, load: Floats
) -> tuple[list[Route], Floats]:
    """The route of each stream, and for each link how long its busiest lane then takes."""
    routes, lane_times = balance(ways, way, load)
    busiest = np.zeros(len(cluster.links.tail))
    inside = busiest[cluster.machine.first_network_link :]
    np.maximum.at(inside, np.array([lane.link for lane in lane_times], np.int64), list(lane_times.values()))
    for end, (cable, lane_gbs) in enumerate(zip(streams.cable, streams.gbs, strict=True)):
        first, lane = group_rows(cable, streams.lane)
        np.maximum.at(inside, 2 * cable[first] + end, np.bincount(lane, load / lane_gbs))
    return routes, busiest


def _connections(cluster: Cluster, schedule: Schedule) -> tuple[Ints, Ints, Floats]:
    """The pairs of ranks that talk over the network, in order, and their bytes in any one unit."""
    moves, symmetry, pieces = schedule.by_sender, schedule.symmetry, schedule.collective.pieces
    first, pair = group_rows(moves.src, moves.dst)
    weight = np.bincount(pair, None if pieces is None else pieces.length_bytes[moves.chunk]).astype(float)
    far = (cluster.paths(moves.src[first], moves.dst[first]).kind == LinkKind.NETWORK) & (weight > 0)
    if (count := np.count_nonzero(far) * symmetry.order) > MAX_CONNECTIONS:
        raise LimitError(
            f"{count:,} connections are past the limit of {MAX_CONNECTIONS:,} that can be pinned."
        )
    shifts = np.arange(symmetry.order)[:, None]
    src, dst = (symmetry.apply(shifts, end[first[far]]).ravel() for end in (moves.src, moves.dst))
    order = np.lexsort((dst, src))
    return src[order], dst[order], np.tile(weight[far], symmetry.order)[order]


def _ways(network: Network, streams: Streams) -> tuple[list[list[Route]], Ints]:
    """The routes for each distinct pair of leaves and plane, and which of those each stream has."""
    src, dst = network.cables.b[streams.cable]
    first, way = group_rows(src, dst, streams.lane)
    ways, total = [], 0
    for row in first.tolist():
        ways.append(network.routes(int(src[row]), int(dst[row]), int(streams.lane[row])))
        if (total := total + len(ways[-1])) > MAX_ROUTES:
            raise LimitError(
                f"The connections have more routes than the limit of {MAX_ROUTES:,} to pin among."
            )
    return ways, way


def _slowdown(cluster: Cluster, lane_time: Floats, spread_load: Floats) -> Floats:
    """Of each link: how much longer the busiest lane of its orbit takes than under an even spread."""
    links = cluster.links
    pinned, spread = np.zeros((2, len(lane_time)))
    np.maximum.at(pinned, links.orbit, lane_time)
    np.maximum.at(spread, links.orbit, spread_load / np.where(spread_load > 0, links.nominal_gbs, 1))
    slowdown: Floats = np.divide(pinned, spread, out=np.ones_like(pinned), where=spread > 0)
    return slowdown.round(9).clip(1)[links.orbit]
