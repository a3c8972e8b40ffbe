import numpy as np
import pytest

import synth
from synth.costmodel.curve import Curve, Term
from synth.protocols import Protocol
from synth.targets.msccl.pricing.formula import analyse
from synth.targets.msccl.pricing.simulator import simulate
from synth.targets.msccl.program import NONE
from synth.topology.schema import LongLink
from tests.costmodel.helpers import (
    GIB,
    MIB,
    SIZES,
    all_pairs,
    exchange,
    on_fabric,
    program,
    ring,
    with_values,
)

NODE = synth.cluster("ndv4")
PAIR = synth.cluster("ndv4", nodes=2, ranks=[0, 8])


def time_us(cluster, plan, size, **settings):
    return float(analyse(cluster, plan, **settings).time_us(size))


def link_us(cluster, size):
    return size * 7 / 8 / cluster.rates_gbs.max() / 1e3


def one_way(send, receive, chunks=1, protocol=Protocol.SIMPLE):
    ends = [(1, NONE, 0, send)], [(NONE, 0, 0, receive)]
    return program(2, chunks, ends.__getitem__, protocol)


def test_a_curve_is_the_launch_and_its_slowest_term():
    curve = Curve(5.0, (Term.line("hops", 20.0, 0.0), Term("link", np.array([0, 10]), np.array([0, 1]), 2.0)))
    assert curve.time_us([0, 10, 110]).tolist() == [25, 25, 206]
    assert (curve.bottleneck(10), curve.bottleneck(110)) == ("latency", "link")


def test_the_smallest_message_costs_a_launch_two_steps_and_a_hop():
    constant = PAIR.constant
    hop_us = constant("network.hop_us") + 2 * constant("network.latency_us") + constant("network.message_us")
    expected_us = constant("launch.graph_us") + constant("launch.block_us") + 2 * constant("block.step_us")
    plan = one_way("s", "r", protocol=Protocol.LL)
    assert time_us(PAIR, plan, 0, launch="graph") == pytest.approx(expected_us + hop_us)
    assert time_us(PAIR, plan, 0) == pytest.approx(expected_us + hop_us + constant("launch.stream_us"))


def test_one_block_is_the_bottleneck_until_there_are_enough():
    few, enough = analyse(NODE, ring(8, 1)), analyse(NODE, ring(8, 32))
    assert few.bottleneck(GIB).startswith("thread block")
    assert few.time_us(GIB) > GIB * 7 / 8 / NODE.constant("block.send_gbs") / 1e3
    assert enough.bottleneck(GIB) == "link gpu0 -> nvswitch"
    assert 1 < enough.time_us(GIB) / link_us(NODE, GIB) < 1.1


@pytest.mark.parametrize(("protocol", "efficiency"), [("LL", 1 / 2), ("LL128", 15 / 16), ("Simple", 1)])
def test_a_protocols_flags_take_their_share_of_the_link(protocol, efficiency):
    plan = all_pairs(8, 7, Protocol(protocol))
    assert 1 < time_us(NODE, plan, GIB) * efficiency / link_us(NODE, GIB) < 1.1


def test_ll_wins_small_messages():
    assert time_us(NODE, ring(8, 1, Protocol.LL), 1024) < 0.6 * time_us(NODE, ring(8, 1), 1024)


def test_stages_overlap_only_in_blocks_of_their_own():
    together = program(2, 2, lambda rank: [(1 - rank, 1 - rank, 0, "s r")])
    apart = exchange(2, lambda rank: [1 - rank])
    cluster = with_values(synth.cluster("ndv4", ranks=[0, 1]), simple__step_us=0)
    send_us, copy_us = (GIB / 2 / cluster.constant(f"block.{name}_gbs") / 1e3 for name in ("send", "copy"))
    assert time_us(cluster, together, GIB) == pytest.approx(send_us + copy_us, rel=0.05)
    assert time_us(cluster, apart, GIB) == pytest.approx(max(send_us, copy_us), rel=0.05)


def test_a_wait_for_another_block_costs_its_signal():
    def plan(wait):
        blocks = [(1, NONE, 0, "s")], [(NONE, 0, 0, "r"), (NONE, NONE, 0, f"cpy{wait}")]
        return program(2, 1, blocks.__getitem__)

    added_us = time_us(PAIR, plan("@0.0"), 0) - time_us(PAIR, plan(""), 0)
    assert added_us == pytest.approx(
        PAIR.constant("block.wait_us") + PAIR.constant("block.step_us"), rel=1e-3
    )


def test_many_local_copies_meet_the_memorys_rate():
    curve = analyse(PAIR, program(2, 1, lambda _: [(NONE, NONE, 0, "cpy")] * 100))
    rate_gbs = PAIR.constant("memory.gbs") * PAIR.constant("memory.efficiency")
    assert curve.bottleneck(GIB) == "memory of rank 0"
    assert curve.time_us(GIB) == pytest.approx(200 * GIB / rate_gbs / 1e3, rel=0.01)


def test_merging_chunks_saves_time_only_while_they_fit_one_transfer():
    merged, single = one_way("s*8", "r*8", 8), one_way("s " * 8, "r " * 8, 8)
    assert time_us(PAIR, merged, 8192) < 0.5 * time_us(PAIR, single, 8192)
    assert time_us(PAIR, merged, GIB) == pytest.approx(time_us(PAIR, single, GIB), rel=0.1)


def test_each_message_occupies_the_nic():
    cluster = synth.cluster("ndv4", nodes=8, ranks=range(0, 64, 8))
    dear, free = (with_values(cluster, network__message_us=value) for value in (3.0, 0.0))
    assert time_us(dear, all_pairs(8), MIB) - time_us(free, all_pairs(8), MIB) == pytest.approx(21, rel=0.05)


@pytest.mark.parametrize("transport", ["acknowledged", "one-way"])
def test_only_an_acknowledged_long_link_is_limited_by_its_round_trip(transport):
    link = LongLink(bandwidth="100 Gb/s", latency="5 ms", transport=transport, window="1MB")
    cluster = synth.cluster(on_fabric("ndv4", 2, nodes_per_region=1, long_link=link), ranks=[0, 8])
    curve = analyse(cluster, one_way("s", "r"))
    wire_us = GIB / 12.5e3 / cluster.constant("network.efficiency")
    expected_us = 1024 * 10_000 if transport == "acknowledged" else wire_us + 5000
    assert curve.time_us(GIB) == pytest.approx(expected_us, rel=0.03)
    assert curve.bottleneck(GIB).startswith("bytes in flight" if transport == "acknowledged" else "link")
    assert simulate(cluster, one_way("s", "r"), GIB).time_us == pytest.approx(expected_us, rel=0.03)


def test_queue_pairs_ease_collisions_and_cost_messages():
    plan = exchange(128, lambda rank: [(rank + 64) % 128], channels=2, chunks=2)
    hashed, sprayed = (on_fabric("ndv4", 16, nodes_per_leaf=8, routing=how) for how in ("ecmp", "spray"))
    large_us = [time_us(hashed, plan, GIB, queue_pairs=count) for count in (1, 4, 16)]
    assert large_us[0] > large_us[1] > large_us[2] > time_us(sprayed, plan, GIB)
    assert large_us[0] > 1.8 * time_us(sprayed, plan, GIB)
    assert time_us(hashed, plan, 1024, queue_pairs=16) > time_us(hashed, plan, 1024)
    assert "network.queue_pair_us" in analyse(hashed, plan, queue_pairs=2).assumed


@pytest.mark.parametrize("plan", [ring(8, 4), ring(8, 16, Protocol.LL128), all_pairs(8, 2, Protocol.LL)])
def test_time_grows_steadily_with_size_and_stays_above_the_links(plan):
    times_us = analyse(NODE, plan).time_us(SIZES)
    assert np.all(np.diff(times_us) >= 0)
    assert np.all(times_us[1:] / times_us[:-1] < 1.01 * SIZES[1] / SIZES[0])
    assert np.all(times_us > link_us(NODE, SIZES))


def test_a_plan_that_cannot_run_is_refused():
    with pytest.raises(synth.InputError, match="for 4 ranks, but ndv4 has 8"):
        analyse(NODE, ring(4, 1))
    with pytest.raises(synth.TopologyError, match="rank 7 to rank 8"):
        analyse(synth.cluster("ndv4", nodes=2, fabric="rail-only"), ring(16, 1))
    with pytest.raises(synth.VerificationError, match="no partner"):
        analyse(PAIR, one_way("s s", "r"))
    with pytest.raises(synth.VerificationError, match="in a circle"):
        analyse(PAIR, program(2, 2, lambda rank: [(1 - rank, 1 - rank, 0, "r s")]))
