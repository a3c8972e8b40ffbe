"""Source routes: a plane and a spine for each connection that crosses the network.

A connection has one *stream* in each plane that both of its NICs reach, and splits its bytes over them by
rate. Streams between the same leaves with the same bytes are alike, so they form one *demand*, and the
choice is how many of a demand take each route. A greedy pass makes it, and CP-SAT lowers the busiest lane.
"""

from __future__ import annotations

import json
from dataclasses import dataclass

import numpy as np
from ortools.sat.python import cp_model
from scipy.sparse import csc_array

from synth import files
from synth.arrays import Floats, Ints, group_rows, positions_within
from synth.errors import InfeasibleError, InputError, LimitError
from synth.files import StrPath
from synth.schedule import Schedule
from synth.topology.model import Cluster, LinkKind
from synth.topology.network import Lane, Network, Route, Streams

FORMAT = 1
MAX_CONNECTIONS = 1 << 20
MAX_ROUTES = 1 << 18
_MAX_SOLVED_ROUTES = 20_000
_SOLVER_SECONDS = 0.5  # of deterministic time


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
    machine, network = cluster.machine, cluster.machine.network
    src, dst, weight = _connections(cluster, schedule)
    if network is None or not len(src):
        return Pinning(cluster, src[:0], dst[:0], weight[:0], ())
    streams = network.streams(machine.port_of_rank[src], machine.port_of_rank[dst])
    ways, way = _ways(network, streams)
    gbs = streams.gbs.min(axis=0) * np.array([len(routes) > 0 for routes in ways])[way]
    total_gbs = np.bincount(streams.pair, gbs, len(src))
    if not total_gbs.all():
        ends = " to ".join(cluster.rank_name(end[np.argmin(total_gbs)]) for end in (src, dst))
        raise InfeasibleError(f"No live source route leads from {ends}. Mend a fault, or drain one of them.")
    live = np.flatnonzero(gbs)
    pair, way = streams.pair[live], way[live]
    share = gbs[live] / total_gbs[pair]
    load = weight[pair] * share
    routes, lanes, lane_time = _assign(ways, way, load)

    busiest = np.zeros(len(cluster.links.tail))
    inside = busiest[machine.first_network_link :]
    np.maximum.at(inside, np.array([lane.link for lane in lanes], np.int64), lane_time)
    for end, (cable, lane_gbs) in enumerate(zip(streams.cable[:, live], streams.gbs[:, live], strict=True)):
        first, lane = group_rows(cable, streams.lane[live])
        np.maximum.at(inside, 2 * cable[first] + end, np.bincount(lane, load / lane_gbs))
    slowed = cluster.slowed(_slowdown(cluster, busiest, cluster.paths(src, dst).shares.T @ weight))
    return Pinning(slowed, src[pair], dst[pair], share, routes)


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


def _assign(ways: list[list[Route]], way: Ints, load: Floats) -> tuple[tuple[Route, ...], list[Lane], Floats]:
    """The route of each stream; then the lanes, and how long each is busy."""
    first, demand = group_rows(np.rint(load / load.max() * -1000).astype(np.int64), way)  # heaviest first
    counts = np.bincount(demand)
    offers = [ways[number] for number in way[first].tolist()]
    starts = np.cumsum([0, *map(len, offers)])
    options = [route for routes in offers for route in routes]
    row_of: dict[Lane, int] = {}
    rows = np.array([row_of.setdefault(lane, len(row_of)) for r in options for lane in r.lanes], np.int64)
    columns = np.arange(len(options)).repeat([len(route.lanes) for route in options])
    lane_gbs = np.array([lane.gbs for lane in row_of])
    option_load = (np.bincount(demand, load) / counts).repeat(np.diff(starts))
    times = csc_array((option_load[columns] / lane_gbs[rows], (rows, columns)), (len(row_of), len(options)))
    taken = _greedy(times, lane_gbs, starts, counts)
    if len(counts) < len(options) <= _MAX_SOLVED_ROUTES:
        taken = _improved(times, starts, counts, taken)
    option = np.empty(len(load), np.int64)
    dealt = np.arange(len(options)).repeat(taken)
    turn = (positions_within(taken) + 0.5) / taken[dealt]  # neighbours in a demand take different routes
    option[np.argsort(demand, kind="stable")] = dealt[np.lexsort((turn, np.sort(demand)))]
    return tuple(options[number] for number in option.tolist()), list(row_of), times @ taken


def _greedy(times: csc_array, lane_gbs: Floats, starts: Ints, counts: Ints) -> Ints:
    """How many streams take each option. Each goes where it adds least to the lanes' times to the 8th."""
    taken, busy = np.zeros(times.shape[1], np.int64), np.zeros(times.shape[0])
    for start, end, left in zip(starts.tolist(), starts[1:].tolist(), counts.tolist(), strict=False):
        entries = slice(times.indptr[start], times.indptr[end])
        lane, time = times.indices[entries], times.data[entries]
        option = np.arange(end - start).repeat(np.diff(times.indptr[start : end + 1]))
        while left:
            batch = max(1, left // (2 * (end - start)))
            before, after = np.square(np.square(np.square([busy[lane], busy[lane] + batch * time])))
            cost = np.bincount(option, (after - before) * lane_gbs[lane], end - start)
            best = int(np.argmin(cost))
            busy[lane[option == best]] += batch * time[option == best]
            taken[start + best] += batch
            left -= batch
    return taken


def _improved(times: csc_array, starts: Ints, counts: Ints, taken: Ints) -> Ints:
    """A choice that eases the busiest lane, if CP-SAT finds one. Lanes that no route avoids do not count."""
    sizes = np.diff(starts)
    demand = np.arange(len(counts)).repeat(sizes)
    of_demand = csc_array((np.ones(len(demand)), (np.arange(len(demand)), demand)))
    crossing = ((times != 0) @ of_demand).tocoo()  # [lane, demand]: how many of its routes cross the lane
    lanes = times.tocsr()[np.unique(crossing.row[crossing.data < sizes[crossing.col]])]
    lanes.data = np.rint(lanes.data * 1e5 / (lanes @ taken).max(initial=1e-300))
    peak = int((lanes @ taken).max(initial=0))
    model = cp_model.CpModel()
    streams = [model.new_int_var(0, count, "") for count in counts.repeat(sizes).tolist()]
    busiest = model.new_int_var(0, peak, "")
    for start, end, count in zip(starts.tolist(), starts[1:].tolist(), counts.tolist(), strict=False):
        model.add(cp_model.LinearExpr.sum(streams[start:end]) == count)
    for start, end in zip(lanes.indptr.tolist(), lanes.indptr[1:].tolist(), strict=False):
        used = [streams[option] for option in lanes.indices[start:end].tolist()]
        model.add(
            cp_model.LinearExpr.weighted_sum(used, lanes.data[start:end].astype(int).tolist()) <= busiest
        )
    for variable, value in zip([*streams, busiest], [*taken.tolist(), peak], strict=True):
        model.add_hint(variable, value)
    model.minimize(busiest)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers, solver.parameters.max_deterministic_time = 1, _SOLVER_SECONDS
    solver.parameters.relative_gap_limit = 0.01
    if (
        solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE)
        or solver.value(busiest) > 0.99 * peak
    ):
        return taken
    return np.array([solver.value(variable) for variable in streams])


def _slowdown(cluster: Cluster, busiest: Floats, spread_load: Floats) -> Floats:
    """How much longer each link's busiest lane takes than an even spread would: the worst of its orbit."""
    links = cluster.links
    ratio = np.divide(
        busiest * links.nominal_gbs, spread_load, out=np.ones(len(busiest)), where=spread_load > 0
    )
    orbit = links.orbit
    worst = np.ones(len(ratio))
    np.maximum.at(worst, orbit, ratio.round(9))
    return worst[orbit]
