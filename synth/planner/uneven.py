"""The plan for an uneven all-to-all: the fast path's exchanges, priced exactly beside the direct one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Ints, group_rows
from synth.costmodel.links import analyse_schedule
from synth.costmodel.stock import stock_curve
from synth.errors import InfeasibleError, InputError, VerificationError
from synth.importers.matrices import Table, read_traffic
from synth.kinds import Kind
from synth.planner.result import Plan, plan_of
from synth.planner.search import Candidate
from synth.schedule import Schedule
from synth.solve.bound import bound
from synth.solve.uneven import Exchange, plan_exchange, prepare
from synth.solve.uneven.bound import bound_us
from synth.targets.call import Call
from synth.targets.registry import target_for
from synth.targets.target import Compiled
from synth.topology.model import Cluster, LinkKind
from synth.units import counted, format_size, format_time

_COARSENESS = {"low": (1,), "normal": (1, 0.25, 0.5, 2, 4), "high": (1, 0.1, 0.25, 0.5, 0.7, 1.5, 2, 3, 4, 8)}
_MAX_RANKS_AT_NORMAL_EFFORT = 128


def plan_uneven(
    cluster: Cluster,
    matrix: Table | None,
    *,
    target: str,
    token_bytes: int | str | None = None,
    expert_placement: Table | None = None,
    layer: int | None = None,
    combine: bool = False,
    max_scratch_bytes: int | None = None,
    effort: str = "normal",
) -> Plan:
    """The dispatch of `matrix` or, with `combine`, its way back. The size is the most that one rank sends."""
    if matrix is None:
        raise InputError("alltoallv needs to know who sends how much to whom. Give --matrix FILE.")
    lanes = prepare(cluster)
    counts, unit_bytes = read_traffic(matrix, cluster.ranks, token_bytes, expert_placement, layer)
    sent_bytes = (counts.T if combine else counts) * unit_bytes * ~np.eye(cluster.ranks, dtype=bool)
    least_us = bound_us(cluster, sent_bytes)
    if not target_for(target).uneven:
        raise _cost_of_padding(cluster, target, sent_bytes, least_us)
    size_bytes = int(sent_bytes.sum(axis=1).max())
    call = Call(target, size_bytes, size_bytes, size_bytes, "uint8", in_place=False)

    exchanges = [Exchange(lanes, counts, unit_bytes, None, combine)]
    hurried = effort == "normal" and cluster.ranks > _MAX_RANKS_AT_NORMAL_EFFORT
    for coarseness in _COARSENESS["low" if hurried else effort]:
        staged = plan_exchange(lanes, counts, unit_bytes, force=True, coarseness=coarseness)
        exchanges += [replace(staged, backward=combine)] if staged.stages else []
    priced = [target_for(target).compile(cluster, exchange.schedule(), call, {}) for exchange in exchanges]
    winner, direct = _quickest(priced, size_bytes, max_scratch_bytes), priced[0]
    for finding in winner.verify():
        raise VerificationError(f"{finding} This is a fault in synth: please report it with the matrix.")
    direct_us = float(direct.curve.time_us(size_bytes))
    return plan_of(
        cluster,
        call,
        winner,
        origin="template" if winner is direct else "solver",
        bound_us=least_us,
        baseline_us=direct_us if stock_curve(cluster, Kind.ALLTOALL) else None,
        candidates=[_candidate(cluster, each, winner, size_bytes) for each in priced],
        details={
            "direct_us": direct_us,
            "setup_us": 0.0 if winner is direct else cluster.constant("torch.setup_us") * cluster.ranks,
            "hottest_port": hottest_port(cluster, direct.schedule, winner.schedule),
        },
    )


def hottest_port(cluster: Cluster, before: Schedule, after: Schedule) -> dict[str, str | int] | None:
    """The link that is busy for longest `before`, one of the network's if any is used, under both schedules.

    Senders are the most ranks that send over it in one step.
    """
    (load_bytes, senders), (new_load_bytes, new_senders) = _ports(cluster, before), _ports(cluster, after)
    if not load_bytes.any():
        return None
    busy = load_bytes / np.maximum(cluster.rates_gbs, 1e-9)
    link = int(np.lexsort((senders, busy, (cluster.links.kind == LinkKind.NETWORK) & (busy > 0)))[-1])
    return {
        "name": cluster.link_name(link),
        "load_before_bytes": int(load_bytes[link]),
        "load_after_bytes": int(new_load_bytes[link]),
        "senders_before": int(senders[link]),
        "senders_after": int(new_senders[link]),
    }


def _ports(cluster: Cluster, schedule: Schedule) -> tuple[Ints, Ints]:
    moves, pieces = schedule.moves, schedule.collective.pieces
    assert pieces is not None
    if not len(moves):
        return np.zeros(len(cluster.rates_gbs), np.int64), np.zeros(len(cluster.rates_gbs), np.int64)
    first, pair = group_rows(moves.src, moves.dst)
    shares = cluster.paths(moves.src[first], moves.dst[first]).shares
    load_bytes = np.rint(np.bincount(pair, pieces.length_bytes[moves.chunk]) @ shares).astype(np.int64)
    first, sender = group_rows(moves.step, moves.src)
    uses = csr_array((np.ones(len(moves)), (sender, pair))) @ shares > 0
    steps = csr_array((np.ones(len(first)), (moves.step[first], np.arange(len(first)))))
    return load_bytes, (steps @ uses).max(axis=0).toarray().ravel().astype(np.int64)


def _quickest(priced: list[Compiled], size_bytes: int, max_scratch_bytes: int | None) -> Compiled:
    least_bytes = min(each.scratch_share for each in priced) * size_bytes
    if max_scratch_bytes is not None and least_bytes > max_scratch_bytes:
        raise InfeasibleError(f"The relays need {format_size(least_bytes)} of scratch. Raise --max-scratch.")
    fitting = [
        e for e in priced if max_scratch_bytes is None or e.scratch_share * size_bytes <= max_scratch_bytes
    ]
    return min(fitting, key=lambda each: float(each.curve.time_us(size_bytes)))


def _candidate(cluster: Cluster, each: Compiled, winner: Compiled, size_bytes: int) -> Candidate:
    schedule, time_us = each.schedule, float(each.curve.time_us(size_bytes))
    slower = time_us >= winner.curve.time_us(size_bytes)
    return Candidate(
        schedule.algorithm,
        schedule.collective.chunks,
        schedule.hops,
        counted(len(np.unique(schedule.moves.step)), "stage"),
        time_us,
        float(analyse_schedule(cluster, schedule).time_us(size_bytes)),
        "chosen" if each is winner else "no quicker" if slower else "needs too much scratch",
    )


def _cost_of_padding(cluster: Cluster, target: str, sent_bytes: Ints, least_us: float) -> InfeasibleError:
    largest_bytes, ranks = int(sent_bytes.max()), cluster.ranks
    growth = largest_bytes * ranks * (ranks - 1) / max(int(sent_bytes.sum()), 1)
    padded_us = bound(cluster, Kind.ALLTOALL) * largest_bytes * ranks
    return InfeasibleError(
        f"A plan for {target} cannot express alltoallv: use --target torch. Padding every pair to "
        f"{format_size(largest_bytes)} would make an alltoall of --size {largest_bytes * ranks}, which moves "
        f"{growth:.1f}x the bytes and takes at least {format_time(padded_us)}, "
        f"against {format_time(least_us)}."
    )
