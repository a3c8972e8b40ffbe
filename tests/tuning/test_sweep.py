import numpy as np
import pytest
from msgspec.structs import replace

import synth
from synth.costmodel.stock import stock_curve
from synth.importers.loading import build
from synth.kinds import Kind
from synth.planner.search import Search
from synth.schedule.checker import check_schedule
from synth.solve.templates.baselines import BASELINES
from synth.table import Request, Row
from synth.targets.call import Call
from synth.targets.msccl.runtime import LEGACY_SCRATCH_BYTES
from synth.targets.registry import runtime_for, target_for
from synth.topology.schema import Description, Fabric
from synth.tuning.crossovers import STOCK_RUNS, Candidate, choose, rows_of, size_grid
from synth.tuning.measured import Correction
from synth.tuning.stock import best_queue_pairs
from synth.tuning.sweep import sweep
from synth.tuning.tables import tuned_schedule
from tests.tuning.helpers import FOUR_GPUS, assert_sound, swept

REQUEST = Request(Kind.ALLREDUCE, True, "msccl", "float16", "low")
SIZES = size_grid(REQUEST)


def line(name, fixed_us, us_per_byte, multiple=1):
    return Candidate(
        Row(algorithm=name, multiple_of_elements=multiple), float(fixed_us) + us_per_byte * SIZES
    )


def rows_for(candidates, baseline_us):
    return rows_of(REQUEST, candidates, choose(candidates, baseline_us, 0.04), baseline_us)


def test_rows_change_where_the_lines_cross():
    rows = rows_for([line("quick", 10, 4e-5), line("wide", 40, 1e-5)], 100 + 1e-5 * SIZES)
    assert [row.algorithm for row in rows] == ["quick", "wide", "nccl"]
    assert rows[1].min_bytes == pytest.approx(1e6, rel=0.07)
    assert 0.93 * 5e7 < rows[1].max_bytes < 5e7  # where 40 + x = 0.9 (100 + x)
    assert rows[1].times_us(3_000_000) == pytest.approx((70, 130), rel=1e-4)


def test_a_plan_that_gains_only_nine_percent_is_not_kept():
    assert (choose([line("plan", 91, 0.91e-5)], 100 + 1e-5 * SIZES, 0.04) == STOCK_RUNS).all()


def test_near_ties_make_no_slivers_and_go_to_the_coarser_plan():
    noisy = line("noisy", 50, 0, multiple=4096)
    noisy.time_us[::2] *= 0.99
    (row,) = rows_for([noisy, line("coarse", 50, 0, multiple=8)], np.full(SIZES.shape, 100.0))
    assert row.algorithm == "coarse"


def test_a_row_that_no_call_would_select_is_left_to_nccl():
    chosen = np.where((SIZES[:, 0] > 1024) & (SIZES[:, 1] < 2048), 0, STOCK_RUNS)
    (row,) = rows_of(REQUEST, [line("fine", 1, 0, multiple=512)], chosen, np.full(SIZES.shape, 9.0))
    assert row.algorithm == "nccl"


def test_plans_for_three_ranks_divide_the_sizes_that_nccl_tests_runs():
    for table in swept("ndv4", "allgather", ranks="0-2"):
        assert_sound(table)
        sizes = [Kind.ALLGATHER.call_size(1 << power, 3, 2) for power in range(11, 35)]
        assert any(table.row_at(size).schedule for size in sizes)
        assert all(runtime_for(table.request.target).selects(table, size) for size in sizes)


def test_baselines_between_samples_follow_the_model():
    table, _ = swept("ndv4", "allgather", ranks="0-2")
    sizes = size_grid(table.request)[:, 0]
    expected = stock_curve(synth.cluster("ndv4", ranks="0-2"), Kind.ALLGATHER).time_us(sizes)
    assert [table.row_at(size).times_us(size)[1] for size in sizes] == pytest.approx(expected, rel=0.006)


def test_a_table_is_the_same_alone_and_beside_the_other_placement():
    _, other = swept("ndv4", "allgather", ranks="0-2")
    assert sweep(synth.cluster("ndv4", ranks="0-2"), {other.request: Correction()}) == [other]


def test_the_legacy_runtime_gets_bounded_scratch_and_no_alltoall_in_place():
    (table,) = swept("ndv4", "alltoall", "msccl-legacy", nodes=2, ranks="0,1,8,9")
    assert_sound(table)
    assert not table.request.in_place
    assert all(row.scratch_bytes <= LEGACY_SCRATCH_BYTES for row in table.rows)


def test_the_largest_size_is_searched_with_scratch_for_all_above_it(monkeypatch):
    calls = []
    monkeypatch.setattr(Search, "run", lambda search: calls.append(search.call) or iter(()))
    monkeypatch.setattr(Search, "winner", lambda *_: None)
    sweep(synth.cluster("ring:4"), {replace(REQUEST, forced=True): Correction()})
    assert max((call.size_bytes, call.max_bytes) for call in calls) == (8 << 30, 16 << 30)
    assert (calls[-1].size_bytes, calls[-1].max_bytes) == (4 << 30, 8 << 30)  # since it found nothing


def test_a_row_is_priced_as_the_program_that_it_expands_to(monkeypatch):
    """Blocks that are shared for small messages must be parted for large ones."""
    cluster, backend = synth.cluster("ndv4", ranks="0-3"), target_for("msccl")
    schedule = BASELINES["ring"](cluster, Kind.ALLGATHER)
    lowering = {"protocol": "Simple", "sharing": "relays", "parts": 2}

    def run(search):
        if search.call.size_bytes == 1024:
            yield backend.compile(cluster, schedule, search.call, lowering)

    monkeypatch.setattr(Search, "run", run)
    (table,) = sweep(cluster, {replace(REQUEST, collective=Kind.ALLGATHER, forced=True): Correction()})
    for row in table.rows:
        curve = backend.compile(cluster, schedule, Call("msccl", 1024, 1024, row.max_bytes), lowering).curve
        assert [curve.time_us(size) for size, *_ in row.samples] == pytest.approx(
            [time_us for _, time_us, _ in row.samples], rel=1e-4
        )


def test_past_the_runtimes_limit_the_table_says_why():
    config = synth.lookup("ndv4", "allgather", nodes=129, size="1G")
    assert config.algorithm == "nccl"
    assert "1024" in config.reason


def test_mscclpp_plans_end_where_its_integers_do_and_fp8_is_refused():
    (table,) = swept("ndv4", "allgather", "mscclpp", nodes=2, ranks="0,1,8,9")
    assert_sound(table)
    assert all(row.max_bytes < 1 << 31 for row in table.rows if row.schedule)
    config = synth.lookup("ndv4", "allreduce", size="1M", target="mscclpp", dtype="fp8", **FOUR_GPUS)
    assert config.algorithm == "nccl"
    assert "cannot sum" in config.reason


def test_only_hashed_routing_gets_more_queue_pairs():
    def on(routing):
        fabric = Fabric(kind="fat-tree", nodes_per_leaf=2, routing=routing)
        return best_queue_pairs(build(Description(node="ndv4", nodes=16, fabric=fabric)))

    assert on("spray") == 1 < on("ecmp")


def test_torch_gets_a_schedule_only_where_it_wins_unless_forced():
    cluster = synth.cluster("ndv4", ranks="0-2")
    assert tuned_schedule(cluster, Kind.ALLREDUCE, 7, effort="low") is None
    schedule = tuned_schedule(cluster, Kind.ALLREDUCE, 7, effort="low", force=True)
    check_schedule(schedule)
    assert (schedule.collective.kind, schedule.collective.ranks) == (Kind.ALLREDUCE, 3)
