import subprocess
import sys
from functools import cache

import numpy as np
import pytest

import synth
from synth.schedule.checker import check_schedule
from synth.solve.uneven import Exchange, plan_exchange, prepare
from synth.solve.uneven.bound import bound_us
from synth.solve.uneven.stages import busiest_us, one_to_one
from synth.targets.torch.pricing import analyse_stages
from synth.topology.schema import Description, Fabric
from tests.solve.uneven.helpers import zipf_tokens

TOKEN_BYTES = 14336


def faulty(fabric, nodes, faults, node="ndv5"):
    return synth.cluster(Description(node=node, nodes=nodes, fabric=Fabric(kind=fabric), faults=faults))


CLUSTERS = {
    "rails": lambda: synth.cluster("ndv5", nodes=4),
    "rail-only": lambda: synth.cluster("ndv5", nodes=3, fabric="rail-only"),
    "dead": lambda: faulty("rail-only", 3, {"node1/nic3": 0, "node2/nic5": 0, "node0/nic0": 0.25}),
    "crossed": lambda: faulty("rail-optimized", 3, {"node1/nic3": 0, "node2/nic5": 0}),
    "no common rail": lambda: faulty("rail-only", 3, {f"node{nic // 4}/nic{nic}": 0 for nic in range(8)}),
    "shared nics": lambda: synth.cluster("dgx1", nodes=2),
    "mesh": lambda: synth.cluster("mi300x", nodes=2),
    "broken mesh": lambda: faulty("rail-only", 3, {"node0/gpu0-gpu1": 0, "node1/nic2": 0}, "mi300x"),
    "ragged mesh": lambda: synth.cluster("mi300x", nodes=3, ranks="17,0-5,9,11,20"),
    "ragged": lambda: synth.cluster("ndv4", nodes=3, ranks="17,0-5,9,11,20"),
    "one gpu each": lambda: synth.cluster("ndv4", nodes=3, ranks="0,8,16"),
    "torus": lambda: synth.cluster("torus:3x4"),
}


@cache
def prepared(name):
    cluster = CLUSTERS[name]()
    return cluster, prepare(cluster)


def matrices(ranks):
    generator, hot = np.random.default_rng(1), np.zeros((ranks, ranks), np.int64)
    hot[:, 1] = 50_000
    sparse = generator.integers(0, 3, (ranks, ranks)) * (generator.random((ranks, 1)) < 0.5)
    wild = (2 ** (generator.random((ranks, ranks)) * 24)).astype(np.int64)
    return [zipf_tokens(ranks, 1.2, 1 << 16, shared=False), hot, hot.T, sparse, wild, 0 * hot]


def carried(schedule):
    pieces, totals = schedule.collective.pieces, np.zeros((schedule.collective.ranks,) * 2, np.int64)
    np.add.at(totals, (pieces.origin, pieces.destination), pieces.length_bytes)
    return totals


def seen_by(schedule, rank):
    """Each of a rank's moves with its piece's pair, offset and length, which do not depend on numbering."""
    pieces = schedule.collective.pieces
    pair, starts = (
        pieces.origin * 1000 + pieces.destination,
        np.cumsum(pieces.length_bytes) - pieces.length_bytes,
    )
    offset = starts - starts[np.searchsorted(pair, pair)]
    return [
        np.array(
            [m.step, m.src, m.dst, pair[m.chunk], offset[m.chunk], pieces.length_bytes[m.chunk]]
        ).tolist()
        for m in (schedule.sent_by(rank), schedule.received_by(rank))
    ]


def predicted_us(cluster, exchange):
    schedule = exchange.schedule()
    return analyse_stages(cluster, schedule).time_us(carried(schedule).sum(axis=1).max())


@pytest.mark.parametrize("name", CLUSTERS)
def test_every_token_arrives_whole_both_ways(name):
    cluster, lanes = prepared(name)
    for counts in matrices(cluster.ranks):
        expected = counts * TOKEN_BYTES * ~np.eye(cluster.ranks, dtype=bool)
        for forth in (
            plan_exchange(lanes, counts, TOKEN_BYTES, force=True),
            Exchange(lanes, counts, TOKEN_BYTES, None),
        ):
            for exchange, totals in ((forth, expected), (forth.reversed(), expected.T)):
                schedule = exchange.schedule()
                check_schedule(schedule)
                pieces, moves = schedule.collective.pieces, schedule.moves
                assert (carried(schedule) == totals).all()
                assert not (pieces.length_bytes % TOKEN_BYTES).any()
                assert (np.diff(pieces.origin * cluster.ranks + pieces.destination) >= 0).all()
                assert cluster.paths(moves.src, moves.dst).reachable.all()
                assert len(np.unique(moves.chunk * cluster.ranks + moves.dst)) == len(moves)


@pytest.mark.parametrize("name", CLUSTERS)
def test_a_ranks_own_part_agrees_with_the_whole(name):
    cluster, lanes = prepared(name)
    for counts in matrices(cluster.ranks)[:5]:
        forth = plan_exchange(lanes, counts, TOKEN_BYTES, force=True)
        for exchange in (forth, forth.reversed()):
            whole = exchange.schedule()
            for rank in (1, cluster.ranks - 1):
                assert seen_by(exchange.schedule(rank), rank) == seen_by(whole, rank)


@pytest.mark.parametrize("name", ["rails", "rail-only", "dead", "crossed"])
def test_each_nic_has_one_sender_and_one_receiver_in_a_step(name):
    cluster, lanes = prepared(name)
    for counts in matrices(cluster.ranks):
        moves = plan_exchange(lanes, counts, TOKEN_BYTES, force=True).schedule().moves
        far = moves[moves.src // 8 != moves.dst // 8]
        far = far[far.transfers()[0]]
        assert (
            len(np.unique(far.step * 100 + far.src)) == len(np.unique(far.step * 100 + far.dst)) == len(far)
        )


@pytest.mark.parametrize("exponent", [0.6, 1.2])
def test_in_a_mesh_a_heavy_pair_takes_all_links(exponent):
    cluster = synth.cluster("mi300x", nodes=4)
    counts = zipf_tokens(32, exponent, 1 << 18, shared=False)
    time_us = predicted_us(cluster, plan_exchange(prepare(cluster), counts, TOKEN_BYTES))
    assert 1 <= time_us / bound_us(cluster, counts * TOKEN_BYTES) <= 1.15


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("exponent", [0, 0.6, 1.2])
def test_large_exchanges_are_near_the_bound(exponent, shared):
    cluster, lanes = prepared("rails")
    counts = zipf_tokens(32, exponent, 1 << 17, shared=shared)
    time_us = predicted_us(cluster, plan_exchange(lanes, counts, TOKEN_BYTES))
    assert 1 <= time_us / bound_us(cluster, counts * TOKEN_BYTES) <= 1.1


@pytest.mark.parametrize("name", ["rails", "rail-only", "mesh"])
@pytest.mark.parametrize("tokens", [16, 1 << 10, 1 << 13, 1 << 16])
def test_the_fast_path_is_never_slower_than_the_direct_exchange(name, tokens):
    cluster, lanes = prepared(name)
    for exponent in (0, 0.3, 1.2):
        counts = zipf_tokens(cluster.ranks, exponent, tokens)
        direct = Exchange(lanes, counts, TOKEN_BYTES, None)
        assert predicted_us(cluster, plan_exchange(lanes, counts, TOKEN_BYTES)) <= predicted_us(
            cluster, direct
        )


@pytest.mark.parametrize("waste_us", [0.001, 0.1, 10])
def test_stages_carry_all_and_waste_no_more_than_allowed(waste_us):
    generator = np.random.default_rng(2)
    for size in (2, 3, 5, 9, 70):
        work_us = generator.exponential(size=(size, size)) * (generator.random((size, size)) < 0.6)
        work_us[0, 1], work_us[np.diag_indices(size)] = 1, 0
        target, busy_us = one_to_one(work_us, waste_us)
        done_us = np.zeros_like(work_us)
        np.add.at(done_us, (np.arange(size), target), busy_us)
        assert (np.sort(target) == np.arange(size)).all()
        assert done_us == pytest.approx(work_us, abs=1e-3)
        assert busy_us.max(axis=1).sum() <= busiest_us(done_us) + waste_us * len(target) + 1e-4


def test_the_bound_sees_what_no_cut_of_a_level_does():
    cluster, counts = synth.cluster("ring:8").ideal(), np.full((8, 8), 10**6)
    assert bound_us(cluster, counts) == pytest.approx(8 * 10**3 / cluster.rates_gbs[0])


def test_the_fast_path_does_not_import_the_solver():
    code = "import sys, synth.solve.uneven; sys.exit('ortools' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
