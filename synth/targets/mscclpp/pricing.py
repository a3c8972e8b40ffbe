"""The predicted time of an MSCCL++ plan. No measurement stands behind it: its own constants are assumed.

It is the longest path through the plan's actions. A stage holds the writes with equally many signals
before them; they share the links, and none is announced before the stage's busiest link is done.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.sparse import csr_array

from synth.arrays import Floats, group_rows
from synth.costmodel.curve import KNOT_BYTES, Curve, Term, assumed_among, launch_us
from synth.costmodel.rates import by_kind, link_constants, protocol_rates
from synth.costmodel.traffic import require_ranks, route
from synth.errors import VerificationError
from synth.protocols import Protocol
from synth.targets.mscclpp.actions import Action, Do, Line, Script, run, scripts_of
from synth.targets.mscclpp.program import ChannelTypes, ExecutionPlan, without_collector
from synth.targets.mscclpp.verifier.rules import check_shape
from synth.topology.model import Cluster

UNCALIBRATED = "The time of an MSCCL++ plan is uncalibrated: there is no public data for its executor."

_CONSTANTS = ("mscclpp.op_us", "mscclpp.signal_us", "mscclpp.block_share", "block.send_gbs", "block.copy_gbs")

_Stage = tuple[int, bool]
"""The signals between ranks that precede an action, and whether it goes through a port."""

Message = tuple[int, bool, int, int, int]
"""Its stage, and then its sender, receiver and chunks."""


@dataclass(frozen=True, eq=False)
class _Traffic:
    stages: dict[_Stage, tuple[float, float]]  # the busiest link's time per byte of message, and for messages
    hop_us: dict[tuple[int, int], float]
    busiest: Term
    kinds: list[int]


def analyse(cluster: Cluster, plan: ExecutionPlan, *, launch: str = "stream", queue_pairs: int = 1) -> Curve:
    return analyse_lanes(cluster, plan, [1], launch=launch, queue_pairs=queue_pairs)[0]


@without_collector()
def analyse_lanes(
    cluster: Cluster,
    plan: ExecutionPlan,
    lanes: Sequence[int],
    *,
    launch: str = "stream",
    queue_pairs: int = 1,
) -> list[Curve]:
    """For each number of lanes, the curve of so many copies of the plan that share the message."""
    require_ranks(cluster, plan.ranks)
    order, stuck = run(plan, scripts_of(plan)) if not check_shape(plan) else ([], True)
    if stuck:
        raise VerificationError("The plan is malformed or hangs, so it has no time. See synth verify.")
    stages = _stages(order)
    traffic = _traffic(cluster, plan, order, stages, queue_pairs)
    times_us = _Clock(cluster, plan, traffic, np.array(lanes)[:, None]).longest_path_us(order, stages)
    assumed = assumed_among(cluster, [*_CONSTANTS, *link_constants(traffic.kinds, queue_pairs)])
    blocks, curves = max(len(gpu.threadblocks) for gpu in plan.gpus), []
    for copies, time_us in zip(lanes, times_us, strict=True):
        us_per_byte = float((time_us[-1] - time_us[-2]) / (KNOT_BYTES[-1] - KNOT_BYTES[-2]))
        name = traffic.busiest.name if 2 * traffic.busiest.us_per_byte > us_per_byte else "thread blocks"
        start_us = launch_us(cluster, launch) + copies * blocks * cluster.constant("launch.block_us")
        curves.append(
            Curve(start_us, (Term(name, KNOT_BYTES, time_us, us_per_byte), traffic.busiest), assumed)
        )
    return curves


@without_collector()
def messages(plan: ExecutionPlan) -> list[Message]:
    """All that passes between ranks in a plan that can be priced. A signal has no chunks."""
    order, _ = run(plan, scripts_of(plan))
    return _messages(order, _stages(order))


def _stages(order: list[tuple[Script, Action]]) -> list[_Stage]:
    reached: Counter[Script] = Counter()
    signals: dict[Line | None, deque[int]] = defaultdict(deque)
    stages = []
    for script, action in order:
        line = action.line
        if line and action.do is Do.SIGNAL:
            signals[line].append(reached[script] + (line.src != line.dst))
        elif action.do is Do.WAIT and signals[line]:
            reached[script] = max(reached[script], signals[line].popleft())
        stages.append((reached[script], line is not None and line.type == "port"))
    return stages


def _messages(order: list[tuple[Script, Action]], stages: list[_Stage]) -> list[Message]:
    return [
        (*stage, *flow)
        for (script, action), stage in zip(order, stages, strict=True)
        for flow in _flows(script.rank, action)
    ]


def _traffic(
    cluster: Cluster,
    plan: ExecutionPlan,
    order: list[tuple[Script, Action]],
    stages: list[_Stage],
    queue_pairs: int,
) -> _Traffic:
    if not (rows := _messages(order, stages)):
        return _Traffic({}, {}, Term.line("nothing to send", 0.0, 0.0), [])
    depth, port, src, dst, chunks = np.array(rows, np.int64).T
    (leader, stage), (first, flow) = group_rows(depth, port), group_rows(src, dst)
    shares = csr_array((chunks / plan.buffer_length, (stage, flow)))
    counts = csr_array((np.ones(len(rows)), (stage, flow)))
    routes = route(cluster, src[first], dst[first], shares.sum(axis=0), queue_pairs=queue_pairs)
    bytes_us = csr_array((shares @ routes.load).multiply(routes.us_per_byte(cluster)))
    messages_us = csr_array((counts @ routes.messages).multiply(routes.us_per_message(cluster)))
    slope_us, fixed_us = (each.max(axis=1).toarray().ravel() for each in (bytes_us, messages_us))
    hop_us = by_kind(cluster, "hop_us")[routes.paths.kind] + routes.paths.latency_us
    link_us = bytes_us.sum(axis=0)
    name = f"link {cluster.link_name(int(routes.links[link_us.argmax()]))}"
    return _Traffic(
        {rows[row][:2]: (slope_us[i], fixed_us[i]) for i, row in enumerate(leader)},
        {rows[row][2:4]: hop_us[i] for i, row in enumerate(first)},
        Term.line(name, 0.0, float(link_us.max())),
        np.unique(routes.paths.kind).tolist(),
    )


def _flows(rank: int, action: Action) -> Iterator[tuple[int, int, int]]:
    """The sender, receiver and chunks of each message that an action makes."""
    yield from ((span.rank, rank, span.size) for span in action.sources if span.rank != rank)
    yield from ((rank, span.rank, span.size) for span in action.targets if span.rank != rank)
    if action.do is Do.SIGNAL and action.line and action.line.type in ChannelTypes:
        yield rank, action.line.dst, 0


class _Clock:
    """Times are arrays over the numbers of lanes and the sizes in `KNOT_BYTES`."""

    def __init__(self, cluster: Cluster, plan: ExecutionPlan, traffic: _Traffic, lanes: Floats) -> None:
        self.rates = rates = protocol_rates(cluster, Protocol.SIMPLE)
        self.op_us, self.signal_us = cluster.constant("mscclpp.op_us"), cluster.constant("mscclpp.signal_us")
        self.hop_us, self.zero = traffic.hop_us, 0.0 * lanes * KNOT_BYTES
        speed, chunk_bytes = lanes * cluster.constant("mscclpp.block_share"), KNOT_BYTES / plan.buffer_length
        self.send_us = chunk_bytes * rates.send_us_per_byte / speed
        self.copy_us = chunk_bytes * np.maximum(rates.copy_us_per_byte / speed, 2 * rates.memory_us_per_byte)
        self.stage_us = {
            stage: KNOT_BYTES * us_per_byte + lanes * messages_us
            for stage, (us_per_byte, messages_us) in traffic.stages.items()
        }

    def longest_path_us(self, order: list[tuple[Script, Action]], stages: list[_Stage]) -> Floats:
        now: dict[Script, Floats] = defaultdict(lambda: self.zero)
        signals: dict[Line | None, deque[Floats]] = defaultdict(deque)
        drained: dict[tuple[int, _Stage], Floats] = {}  # when all that a rank writes in a stage has left
        last = None
        for (script, action), stage in zip(order, stages, strict=True):
            line, time_us = action.line, now[script]
            if action.do in (Do.MOVE, Do.SIGNAL) and last != (script, action.op):  # once for each operation
                last = script, action.op
                time_us = time_us + (self.signal_us if line and line.type == "memory" else self.op_us)
            if action.do is Do.MOVE:
                remote = any(span.rank != script.rank for span in action.sources + action.targets)
                if remote and (script.rank, stage) not in drained:
                    drained[script.rank, stage] = time_us + self.stage_us[stage]
                if not line:
                    further = len(action.sources) + len(action.targets) - 2
                    chunks = action.targets[0].size * (1 + further * self.rates.operand_cost)
                    time_us = time_us + chunks * (self.send_us if remote else self.copy_us)
            elif action.do is Do.WAIT:
                time_us = np.maximum(time_us, signals[line].popleft()) if signals[line] else time_us
            elif line:
                left_us = np.maximum(time_us, drained.get((script.rank, stage), time_us))
                if action.do is Do.SIGNAL:
                    signals[line].append(left_us + self.hop_us.get((line.src, line.dst), self.rates.wait_us))
                if action.do is Do.FLUSH or line.type != "port":  # a port works on while its block does
                    time_us = left_us
            now[script] = time_us
        return np.asarray(reduce(np.maximum, now.values(), self.zero))
