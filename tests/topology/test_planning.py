"""Plans on each kind of fabric, and what they make of faults and of narrow links."""

import numpy as np
import pytest
from msgspec.structs import replace

import synth
from synth.topology.schema import Switch
from tests.topology.helpers import EXAMPLES, example, made, rates


def planned(machine, collective):
    return synth.plan(machine, collective, "1GB", target="schedule", ideal=True, effort="low")


def messages_on(machine, plan, link_name):
    """How many times the message crosses a link."""
    schedule = plan._compiled.schedule.expanded
    loads = machine.paths(schedule.moves.src, schedule.moves.dst).shares.sum(axis=0)
    return loads[list(rates(machine)).index(link_name)] / schedule.collective.buffer_chunks


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_gets_a_verified_plan(path):
    plan = synth.plan(path, "allreduce", "64MB", effort="low")
    assert 0 < plan.bound_us <= plan.time_us < np.inf


@pytest.mark.parametrize("transport", ["acknowledged", "one-way"])
@pytest.mark.parametrize(("collective", "least"), [("allgather", 0.5), ("allreduce", 1)])
def test_plans_cross_a_long_link_as_little_as_they_can(transport, collective, least):
    machine = example(f"regions-{transport}")
    assert messages_on(machine, planned(machine, collective), "region0 -> region1") == pytest.approx(least)


def test_waiting_for_acknowledgements_costs_time():
    waiting, streaming = (
        planned(example(f"regions-{name}"), "allreduce") for name in ("acknowledged", "one-way")
    )
    assert streaming.time_us < waiting.time_us


def test_alternating_hosts_put_no_more_on_the_spine_than_hosts_in_order():
    alternating = example("custom")
    halves = Switch(name="left", hosts="gpu-[01-04]"), Switch(name="right", hosts="gpu-[05-08]")
    fabric = replace(alternating.fabric, switches=(*halves, *alternating.fabric.switches[2:]))
    in_order = synth.cluster(replace(alternating.description, fabric=fabric))
    ours, least = (messages_on(m, planned(m, "allreduce"), "left -> spine0") for m in (alternating, in_order))
    assert ours <= least * 1.001


@pytest.mark.parametrize(("kind", "dead"), [("rail-optimized", 1), ("rail-only", 3)])
@pytest.mark.parametrize("collective", ["allgather", "alltoall"])
def test_dead_nics_cost_only_their_share(kind, dead, collective):
    faults = {f"node1/nic{nic}": 0 for nic in range(dead)}
    healthy, hurt = (planned(made(kind=kind, faults=f), collective).busiest_link_us for f in ({}, faults))
    assert healthy / hurt >= 0.95 * (8 - dead) / 8


@pytest.mark.parametrize("ranks", ["0-8", "0,8,16,24"])
def test_a_group_of_gpus_gets_a_plan_of_its_own(ranks):
    machine = made(kind="rail-only", ranks=ranks)
    assert synth.plan(machine, "allgather", "1MB", effort="low").ranks == machine.ranks


def test_hash_collisions_cost_more_than_spraying():
    fabric = {"kind": "fat-tree", "nodes_per_leaf": 1}
    sprayed, hashed = (planned(made(routing=routing, **fabric), "allgather") for routing in ("spray", "ecmp"))
    assert sprayed.time_us < hashed.time_us
