"""The predicted time of a one-sided program: the launch, and the longest path through its `Graph`.

Each further round of a pipeline takes as long as the slowest of these: the busiest link, the memory, a block,
and the way from a slot's first write to its last read, divided by the slots.

A target has its own `op_us`, the fixed cost of a move or send; `signal_us`, the fence before a signal to a
peer's memory; and `block_share`, its blocks' rate over an MSCCL block's. A notice arrives one hop later, and
a read of a peer takes two. The switch runs at `nccl.nvls_efficiency`, as NCCL's own sums do. Lanes are taken
to run in step, so only a pipeline overlaps stages.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from synth.arrays import Floats, Ints, group_rows, runs, sort_order
from synth.costmodel.curve import KNOT_BYTES, Curve, Term, assumed_among, launch_us
from synth.costmodel.rates import by_kind, link_constants, protocol_rates
from synth.costmodel.traffic import require_ranks, route
from synth.protocols import Protocol
from synth.shifts import Shifts
from synth.targets.onesided.graph import Graph
from synth.targets.onesided.program import Program, without_collector
from synth.targets.target import Sends
from synth.topology.model import Cluster

_MOST_TIMES = 1 << 23  # that are worked out at once


@dataclass(frozen=True)
class Constants:
    """A runtime's own. All others are the cluster's."""

    start_us: float  # of a kernel that a graph replays
    op_us: float  # the fixed cost of a move or a send
    signal_us: float  # the fence before a signal to a peer's memory
    block_share: float  # its blocks' rate, over `block.send_gbs` and `block.copy_gbs`
    names: tuple[str, ...] = ()

    @staticmethod
    def of(cluster: Cluster, prefix: str) -> Constants:
        """A runtime without a `launch_us` of its own starts as the stock library's kernels do."""
        start = f"{prefix}.launch_us" if f"{prefix}.launch_us" in cluster.constants else "launch.graph_us"
        names = start, f"{prefix}.op_us", f"{prefix}.signal_us", f"{prefix}.block_share"
        start_us, op_us, signal_us, block_share = map(cluster.constant, names)
        return Constants(start_us, op_us, signal_us, block_share, names)

    def launch_us(self, cluster: Cluster, launch: str) -> float:
        return launch_us(cluster, launch) - cluster.constant("launch.graph_us") + self.start_us


def _columns(rows: Iterable[tuple[int, ...]], width: int) -> Ints:
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, width).T


def sends(program: Program) -> Sends:
    """Data between ranks. A sum or broadcast in the switch appears as its members' shares of one copy."""
    stage, _, src, dst, fan, chunks, _ = (
        np.array([f for f in Graph(program).flows if f.chunks], np.int64).reshape(-1, 7).T
    )
    share = chunks / program.buffer_chunks / np.maximum(-fan, 1)
    return Sends(stage, src, dst, share, fan > 0, Shifts.trivial(len(program.ranks)))


class Formula:
    """One well-formed program on one cluster, at any size and with any lanes and windows.

    A window is the bytes of each chunk that one lane takes in one round.
    """

    @without_collector()
    def __init__(
        self,
        cluster: Cluster,
        program: Program,
        constants: Constants,
        launch: str = "stream",
        queue_pairs: int = 1,
    ) -> None:
        require_ranks(cluster, len(program.ranks))
        self.cluster, self.program, self.graph = cluster, program, Graph(program)
        self.start_us = constants.launch_us(cluster, launch)
        self.rates = protocol_rates(cluster, Protocol.SIMPLE)
        self.names = [*constants.names, "block.send_gbs", "block.copy_gbs"]
        self.names += ["ll.block_share"] * bool(program.packet_chunks)
        # Of each node: a fixed time; and one for each byte of a window, of all lanes' windows, and each lane.
        self.node_us = np.zeros((len(self.graph.depth), 4))
        self._price_blocks(constants)
        self._price_links(queue_pairs)
        node, self.before, src, dst = _columns(self.graph.edges, 4)
        depth = np.array(self.graph.depth)[node]
        order = sort_order(depth, node)
        self.before, self.delay_us = self.before[order], self._hops_us(src, dst)[order]
        self.layers = [
            (rows, *np.unique(node[order[rows]], return_index=True)) for rows in runs(depth[order])
        ]

    def time_us(self, size_bytes: ArrayLike, lanes: ArrayLike, window_bytes: ArrayLike = math.inf) -> Floats:
        """With the launch. The arguments broadcast."""
        size, copies, window = np.broadcast_arrays(size_bytes, lanes, window_bytes)
        cases = np.array([size.ravel(), copies.ravel(), window.ravel()], float)
        parts = np.array_split(
            cases, min(size.size, 1 + size.size * len(self.node_us) // _MOST_TIMES), axis=1
        )
        time_us = np.concatenate([self._running_us(*part) for part in parts]).reshape(size.shape)
        return np.asarray(time_us + self._launch_us(copies))

    def curve(self, lanes: int, window_bytes: float = math.inf) -> Curve:
        start_us = float(self._launch_us(np.array(lanes)))
        time_us = self.time_us(KNOT_BYTES, lanes, window_bytes) - start_us
        us_per_byte = float((time_us[-1] - time_us[-2]) / (KNOT_BYTES[-1] - KNOT_BYTES[-2]))
        busiest = Term.line(self.busiest, 0.0, float(self.link_us[:, 0].max()) / self.program.buffer_chunks)
        name = busiest.name if 2 * busiest.us_per_byte > us_per_byte else "thread blocks"
        terms = Term(name, KNOT_BYTES, time_us, us_per_byte), busiest
        return Curve(start_us, terms, assumed_among(self.cluster, self.names))

    def _launch_us(self, lanes: Floats) -> Floats:
        return np.asarray(
            self.start_us + lanes * self.program.blocks * self.cluster.constant("launch.block_us")
        )

    def _price_blocks(self, constants: Constants) -> None:
        node, ops, fences, chunks, spans, remote, packs = _columns(self.graph.work, 7)
        rates = self.rates
        share = np.where(packs, self.cluster.constant("ll.block_share"), 1) * constants.block_share
        copy_us = (1 + (spans - 2) * rates.operand_cost) * rates.copy_us_per_byte
        self.node_us[node, 0] = ops * constants.op_us + fences * constants.signal_us
        self.node_us[node, 1] = chunks * np.maximum(copy_us, remote * rates.send_us_per_byte) / share

    def _price_links(self, queue_pairs: int) -> None:
        """`link_us` has the time of each link and the memory in a round, for each byte and each lane."""
        cluster, graph = self.cluster, self.graph
        node, stage, port = _columns(graph.drains, 3)
        flows = _columns(graph.flows, 7)
        touched = (
            np.array([(*key, chunks) for key, chunks in graph.memory.items()], np.int64).reshape(-1, 3).T
        )
        stages = 2 * int(max(stage.max(initial=0), flows[0].max(initial=0))) + 2
        stage_us, memory_us = np.zeros((stages, 2)), touched[2] * self.rates.memory_us_per_byte
        np.maximum.at(stage_us[:, 0], 2 * touched[0], memory_us)
        self.link_us = np.array([[np.bincount(touched[1], memory_us).max(initial=0), 0]])
        self.busiest = "device memory"
        if flows.size:
            row, (src, dst, fan), chunks = 2 * flows[0] + flows[1], flows[2:5], flows[5] << flows[6]
            first, flow = group_rows(src, dst, fan)
            shape = stages, len(first)
            volumes, counts = (
                csr_array((each, (row, flow)), shape) for each in (1.0 * chunks, np.ones(len(row)))
            )
            routes = route(
                cluster, src[first], dst[first], volumes.sum(axis=0), queue_pairs=queue_pairs, fan=fan[first]
            )
            times_us = [
                csr_array((volumes @ routes.load).multiply(routes.us_per_byte(cluster))),
                csr_array((counts @ routes.messages).multiply(routes.us_per_message(cluster))),
            ]
            stage_us = np.maximum(
                stage_us, np.array([each.max(axis=1).toarray().ravel() for each in times_us]).T
            )
            self.link_us = np.vstack([self.link_us, np.array([each.sum(axis=0) for each in times_us]).T])
            if busiest := int(self.link_us[:, 0].argmax()):
                self.busiest = f"link {cluster.link_name(int(routes.links[busiest - 1]))}"
            self.names += link_constants(np.unique(routes.paths.kind).tolist(), queue_pairs)
            self.names += ["nccl.nvls_efficiency"] * bool(fan.any())
        self.link_us = np.unique(self.link_us, axis=0)
        self.node_us[node, 2:] = stage_us[2 * stage + port]

    def _hops_us(self, src: Ints, dst: Ints) -> Floats:
        first, pair = group_rows(src, dst)
        src, dst = src[first], dst[first]
        hop_us = np.where(src < 0, 0, self.rates.wait_us)
        if (apart := src != dst).any():
            paths = self.cluster.paths(src[apart], dst[apart])
            hop_us[apart] = by_kind(self.cluster, "hop_us")[paths.kind] + paths.latency_us
        return np.asarray(hop_us[pair])

    def _running_us(self, size_bytes: Floats, lanes: Floats, window_bytes: Floats) -> Floats:
        slice_bytes = size_bytes / self.program.buffer_chunks / lanes
        window = np.where(window_bytes > 0, np.minimum(slice_bytes, window_bytes), slice_bytes)
        ends_us = self.node_us @ np.array([np.ones(len(window)), window, window * lanes, lanes])
        for rows, nodes, starts in self.layers:
            ends_us[nodes] += np.maximum.reduceat(
                ends_us[self.before[rows]] + self.delay_us[rows, None], starts
            )
        links_us = (self.link_us @ np.array([window * lanes, lanes])).max(axis=0)
        first_us: Floats = np.maximum(ends_us[self.graph.final], links_us)
        further: Floats = np.maximum(slice_bytes / np.maximum(window, 1e-9) - 1, 0)
        if not self.program.pipelined:  # each window is then a call of its own
            return np.asarray(first_us * (1 + further))
        first, end = _columns(self.graph.bodies, 2)
        round_us = np.maximum(links_us, (ends_us[end] - ends_us[first]).max(axis=0, initial=0))
        if self.program.slots and self.graph.credits:
            given, src, dst, taken = np.array([(*edge, node) for edge, node in self.graph.credits]).T
            cycles_us = ends_us[given] + self._hops_us(src, dst)[:, None] - ends_us[taken]
            round_us = np.maximum(round_us, cycles_us.max(axis=0) / self.program.slots)
        return np.asarray(first_us + further * round_us)
