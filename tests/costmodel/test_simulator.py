import itertools
import json

import numpy as np
import pytest

import synth
from synth.costmodel.sharing import Wires
from synth.costmodel.traffic import route
from synth.protocols import Protocol
from synth.targets.msccl.pricing.formula import analyse
from synth.targets.msccl.pricing.simulator import simulate
from synth.targets.msccl.pricing.trace import write_trace
from synth.targets.msccl.program import NONE
from tests.costmodel.helpers import GIB, MIB, all_pairs, program, ring

NODE = synth.cluster("ndv4")
PAIR = synth.cluster("ndv4", nodes=2, ranks=[0, 8])
MANY_SMALL_STEPS = program(2, 20, [[(1, NONE, 0, "s " * 20)], [(NONE, 0, 0, "r " * 20)]].__getitem__)


@pytest.mark.parametrize(
    ("cluster", "plan", "size"),
    [
        (NODE, ring(8, 2), 1024),
        (NODE, ring(8, 16), GIB),
        (NODE, ring(8, 2, Protocol.LL), 2 * MIB),
        (NODE, all_pairs(8, 4, Protocol.LL128), 16 * MIB),
        (synth.cluster("ndv4", nodes=2), all_pairs(16), 128 * MIB),
        (PAIR, MANY_SMALL_STEPS, 64 << 10),
    ],
)
def test_the_formula_agrees_with_the_simulator(cluster, plan, size):
    assert analyse(cluster, plan).time_us(size) == pytest.approx(
        simulate(cluster, plan, size).time_us, rel=0.1
    )


def test_it_agrees_on_the_planners_own_plans():
    cluster = synth.cluster("ndv4", nodes=2, fabric="rail-only")
    for kind in ("allreduce", "alltoall"):
        plan = synth.plan(cluster, kind, size="1MB", effort="low")
        (prediction,) = synth.cost(cluster, plan, "1MB", simulate=True)
        assert prediction.time_us == pytest.approx(plan.time_us)
        assert prediction.time_us == pytest.approx(prediction.simulated_us, rel=0.15)


def test_a_capped_flow_leaves_its_share_to_the_others():
    wires = Wires(NODE, route(NODE, np.zeros(3, int), np.arange(1, 4), np.ones(3)))
    bytes_per_us = NODE.rates_gbs[0] * 1e3
    wires.start(0, 0.2 * bytes_per_us, 1, least_us=1.0)
    wires.start(1, 0.4 * bytes_per_us, 1, least_us=0.0)
    wires.start(2, 0.9 * bytes_per_us, 1, least_us=0.0)
    assert wires.next_end_us() == pytest.approx(1)
    assert wires.advance(1, 1e-6).tolist() == [0, 1]
    assert wires.next_end_us() == pytest.approx(0.5)


def test_a_plan_hangs_only_where_its_steps_overfill_the_connection():
    plan = program(2, 3, lambda rank: [(1 - rank, 1 - rank, 0, "s*3 r*3")])
    assert simulate(PAIR, plan, 3 * MIB).time_us > 0
    with pytest.raises(synth.VerificationError, match="hang"):
        simulate(PAIR, plan, 6 * MIB)


def test_a_run_past_the_limit_is_refused_at_once():
    with pytest.raises(synth.InputError, match="limit of 2,000,000"):
        simulate(NODE, ring(8, 1, Protocol.LL), 64 * GIB)


def test_a_trace_has_every_step_once_and_in_order(tmp_path):
    timeline = simulate(NODE, ring(8, 2), 64 * MIB)
    write_trace(timeline, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    steps = [event for event in events if event["ph"] == "X" and event["name"] != "launch"]
    assert len(steps) == 8 * 2 * 8 * 2
    assert max(step["ts"] + step["dur"] for step in steps) == pytest.approx(timeline.time_us, abs=0.01)
    block = [step for step in steps if step["tid"] == 1]
    assert [step["name"] for step in block] == ["s", *["rcs"] * 6, "r"] * 2
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(block))
    assert {"rank 7", "block 1 from 7 to 1"} <= {
        event["args"]["name"] for event in events if event["ph"] == "M"
    }
