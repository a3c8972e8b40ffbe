"""The torch target without processes: its stages, their price, and its plans."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import synth
from synth.budget import Budget
from synth.collective import Collective
from synth.costmodel.rates import protocol_rates
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.schedule import Moves, Schedule
from synth.schedule.checker import check_schedule
from synth.schedule.stored import read_schedule
from synth.solve.templates.baselines import BASELINES
from synth.targets.call import Call
from synth.targets.registry import target_for
from synth.targets.torch.alignment import align
from synth.targets.torch.layout import Buffer
from synth.targets.torch.pricing import gloo_time_us, price_stages
from synth.targets.torch.program import Pace, rank_program
from tests.torch.helpers import write_cluster

SIZE = 3 * 5 << 20  # every part of it is equally long


def programs_of(schedule, pace):
    return [rank_program(schedule, rank, SIZE, pace) for rank in range(schedule.collective.ranks)]


@pytest.mark.parametrize("pace", [Pace(1, False), Pace(1, True), Pace(4, False), Pace(3, True)])
@pytest.mark.parametrize("kind", ["allgather", "allreduce", "alltoall"])
def test_the_price_counts_what_the_programs_do(kind, pace):
    """Under full symmetry every rank has every stage, so rank 0 stands for all."""
    cluster = synth.cluster("ndv4")
    schedule = BASELINES["doubling"](cluster, Kind(kind))
    stages = rank_program(schedule, 0, SIZE, pace).stages
    (price,) = (each for each in price_stages(cluster, schedule, pace.slices).paces if each.pace == pace)
    assert price.stages == len(stages)

    def length(spans):
        return sum(span.stop - span.start for span in spans)

    messages = sum(len(stage.sends + stage.receives) for stage in stages)
    copies = [span for stage in stages for span in stage.pack + stage.unpack]
    operands = [span for stage in stages for each in stage.sums for span in each.operands[1:]]
    counts = {"message": messages, "piece": len(copies), "sum": len(operands)}
    assert price.host_us == pytest.approx(
        sum(n * cluster.constant(f"torch.{name}_us") for name, n in counts.items())
    )
    link_us = length(span for stage in stages for _, span in stage.sends) * 1e-3 / cluster.rates_gbs.max()
    memory_us = (2 * length(copies) + 3 * length(operands)) * protocol_rates(
        cluster, Protocol.SIMPLE
    ).memory_us_per_byte
    assert price.us_per_byte * SIZE == pytest.approx(link_us + memory_us)


def test_small_messages_are_packed_and_large_ones_are_sliced_in_place():
    cluster = synth.cluster("ndv4", nodes=2)
    plan = synth.plan(cluster, "allgather", "1GB", target="torch", effort="low")
    prices = price_stages(cluster, plan._compiled.schedule)
    assert prices.best(1 << 10).pace.slices == 1
    assert prices.best(1 << 34).pace.slices > 4
    assert not prices.best(1 << 34).pace.packed
    assert price_stages(cluster, BASELINES["doubling"](cluster, Kind.ALLGATHER)).best(1 << 10).pace.packed
    for size_bytes in (1000, 5_000_000, 7 << 30):
        best_us = prices.best(size_bytes).time_us(size_bytes)
        assert prices.curve().time_us(size_bytes) == pytest.approx(best_us, rel=0.02)


def test_gloo_is_a_ring_in_rank_order(tmp_path):
    cluster = synth.cluster(write_cluster(tmp_path, "healthy")).ideal()
    link_us = SIZE / 12.5
    for kind, share in (
        ("allgather", 7 / 8),
        ("reducescatter", 7 / 4),
        ("allreduce", 7 / 4),
        ("alltoall", 1 / 2),
    ):
        assert gloo_time_us(cluster, Kind(kind), SIZE) == pytest.approx(share * link_us, rel=0.01)
    assert gloo_time_us(synth.cluster(write_cluster(tmp_path, "rail-only")), Kind.ALLGATHER, SIZE) == np.inf


def final_values(schedule):
    """Of each rank and chunk, as an expression that keeps the order of sums."""
    moves, values = schedule.expanded.moves, {}
    for step in np.unique(moves.step):
        before, sums = dict(values), {}
        for _, src, dst, chunk, reduces in zip(*moves[moves.step == step].columns, strict=True):
            values[dst, chunk] = before.get((src, chunk), src)
            if reduces:
                sums.setdefault((dst, chunk), {dst: before.get((dst, chunk), dst)})[src] = values[dst, chunk]
        values |= {
            slot: tuple(operands[rank] for rank in sorted(operands)) for slot, operands in sums.items()
        }
    return values


@settings(max_examples=200)
@given(
    st.lists(st.tuples(*(st.integers(0, n) for n in (5, 3, 2, 1)), st.booleans()), min_size=1, max_size=25)
)
def test_alignment_changes_no_value_and_no_order_of_sums(rows):
    step, src, hop, chunk, slow = np.array(list({row[:4]: row for row in rows}.values())).T
    dst = (src + hop + 1) % 4
    reduces = (step + dst) % 3 > 0
    keep = reduces | np.isin(
        np.arange(len(step)), np.unique([step, dst, chunk], axis=1, return_index=True)[1]
    )
    moves = Moves.of(step, src, dst, chunk, reduces)[keep]
    schedule = Schedule.whole("random", Collective(Kind.ALLREDUCE, 4, 2), moves)
    assert final_values(align(schedule, slow[keep] > 0)) == final_values(schedule)


def test_a_plan_gathers_its_network_moves_and_states_enough_scratch(tmp_path):
    cluster = synth.cluster(write_cluster(tmp_path, "faulty"))
    for kind in ("allgather", "reducescatter", "alltoall"):
        plan = synth.plan(cluster, kind, SIZE, target="torch", effort="low", max_size=SIZE)
        schedule = plan._compiled.schedule
        check_schedule(schedule)
        assert plan.bandwidth_bound_us <= plan.time_us <= 1.15 * plan.bandwidth_bound_us
        programs = programs_of(schedule, price_stages(cluster, schedule).best(SIZE).pace)
        scratch_bytes = max(sum(program.buffer_bytes[Buffer.RELAY :]) for program in programs)
        assert 0.5 * plan.scratch_bytes <= scratch_bytes <= 1.001 * plan.scratch_bytes


def test_scratch_past_the_limit_is_refused():
    cluster = synth.cluster("ndv4")
    call = Call("torch", SIZE, SIZE, SIZE, max_scratch_bytes=1024)
    with pytest.raises(synth.LimitError, match="limit is 1 KiB"):
        next(
            target_for("torch").candidates(
                cluster, BASELINES["ring"](cluster, Kind.REDUCESCATTER), call, Budget()
            )
        )


def test_the_command_writes_the_schedule_and_charges_for_its_stages(run, tmp_path):
    arguments = (
        "plan",
        "ndv4",
        "allreduce",
        "--nodes",
        2,
        "--size",
        "64K",
        "--effort",
        "low",
        "--json",
        "--target",
    )
    plan = json.loads(run(*arguments, "torch", "-o", tmp_path / "plan.json").stdout)
    check_schedule(read_schedule(tmp_path / "plan.json"))
    assert plan["multiple_of_elements"] == 1
    assert plan["time_us"] >= plan["steps"] * synth.cluster("ndv4").constant("torch.stage_us")
    assert plan["time_us"] > plan["baseline_us"]
    assert "leaves the protocol" in run(*arguments, "torch", "--protocol", "LL").stderr
