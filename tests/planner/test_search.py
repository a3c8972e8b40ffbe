"""What the search promises: one judge, no loss from more effort, and a solver that needs no templates."""

import json

import pytest

import synth
from synth.kinds import TUNED_KINDS
from synth.solve.linear import Linear
from tests.solve.graphs import from_text, with_faults


@pytest.mark.parametrize(
    ("machine", "collective", "size"),
    [("dgx1", "allreduce", "256K"), ("dgx1", "alltoall", "256K"), ("mi250", "allgather", "1M")],
)
def test_cp_sat_finds_what_rounding_and_local_search_miss(monkeypatch, machine, collective, size):
    options = {"target": "schedule", "effort": "low"}
    plan = synth.plan(machine, collective, size, templates=False, **options)
    monkeypatch.setattr(Linear, "improve", lambda *_: (None, 0.0))
    assert plan.time_us < 0.97 * synth.plan(machine, collective, size, templates=False, **options).time_us


@pytest.mark.parametrize("size", ["1M", "1G"])
@pytest.mark.parametrize("kind", TUNED_KINDS)
def test_the_solver_alone_reaches_the_templates(kind, size):
    cluster, options = synth.cluster("ndv5", nodes=4), {"target": "schedule", "effort": "low"}
    alone = synth.plan(cluster, kind, size, templates=False, **options)
    assert alone.origin == "solver"
    assert alone.time_us <= 1.03 * synth.plan(cluster, kind, size, **options).time_us


def test_a_plan_names_its_origin(run, tmp_path):
    def origin(*arguments):
        result = run("plan", *arguments, "--size", "64M", "--target", "schedule", "--effort", "low", "--json")
        return json.loads(result.stdout)["origin"]

    with_faults(tmp_path, 4, "rail-only", {"node1/nic3": 0})
    assert origin(tmp_path / "cluster.toml", "allgather") == "repair"
    assert origin("ndv4", "allgather") == origin("ndv4", "allgather", "--algorithm", "ring") == "template"
    assert origin("ndv4", "allgather", "--no-templates") == "solver"


def test_more_effort_is_never_slower(tmp_path):
    faults = '[faults]\n"node5/nic3" = 0\n"node2/nic6" = 0.5'
    cluster = from_text(tmp_path, f'node = "ndv5"\nnodes = 8\n{faults}')
    low, normal = (
        synth.plan(cluster, "allreduce", "256M", target="torch", effort=e) for e in ("low", "normal")
    )
    assert normal.time_us <= low.time_us < 4500
    shapes = [{(each.algorithm, each.links_us) for each in plan.candidates} for plan in (low, normal)]
    assert shapes[0] <= shapes[1]


def test_a_size_that_the_rails_do_not_divide_is_no_slower_than_twice_as_much():
    cluster = synth.cluster("ndv4", nodes=2)
    odd, double = (
        synth.plan(cluster, "allreduce", size, dtype="float32", effort="low") for size in (66000, 132000)
    )
    assert odd.time_us <= 1.02 * double.time_us


def test_a_small_message_takes_the_short_way_round_a_dead_nic(tmp_path):
    dead = 'node = "mi300x"\nnodes = 3\n[faults]\n"node1/nic3" = 0'
    better, worse = (
        synth.plan(from_text(tmp_path, text), "alltoall", 2304, effort="low")
        for text in (dead, f'{dead}\n"node0/nic0" = 0.5')
    )
    assert better.time_us <= 1.02 * worse.time_us


@pytest.mark.parametrize("kind", TUNED_KINDS)
def test_a_plan_is_no_slower_than_the_shipped_table(kind):
    config = synth.lookup("ndv4", kind, nodes=2, size="32K")
    assert config.algorithm != "nccl"
    assert synth.plan("ndv4", kind, "32K", nodes=2, effort="low").time_us <= 1.001 * config.time_us


def test_the_objective_is_time_unless_links_are_asked_for():
    def plan(**options):
        return synth.plan("dgx1", "allgather", "64M", target="torch", ideal=True, effort="low", **options)

    quickest, lightest = plan(objective="time"), plan(objective="links")
    assert quickest.time_us < lightest.time_us == plan().time_us
    assert lightest.busiest_link_us < quickest.busiest_link_us
    options = {"mix": "allgather:64M", "target": "torch", "ideal": True, "effort": "low"}
    assert synth.compare(["dgx1", "ndv4"], **options)[0].time_us == quickest.time_us
    with pytest.raises(synth.InputError, match="Did you mean 'links'"):
        plan(objective="link")
