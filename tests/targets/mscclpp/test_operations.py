"""Packets, pipelines and the switch: on a model of the executor, and under mutation."""

import copy
import random

import numpy as np
import pytest

import synth
from synth.kinds import TUNED_KINDS, Kind
from synth.targets.onesided.lowering import Parameters
from tests.targets.lowering.helpers import random_schedule
from tests.targets.mscclpp.executor import WrongError, run_calls, slot_bytes
from tests.targets.mscclpp.helpers import faults, lower
from tests.targets.onesided.helpers import one_shot, two_shot

PACKETS, RING = Parameters(packets=True), Parameters(pipelined=True, slots=2)
LONG = Parameters(pipelined=True)
KINDS_OF_PLAN = {
    "one-shot packets": (one_shot(3), {"parameters": PACKETS}),
    "two-shot packets": (two_shot(3), {"parameters": PACKETS, "lanes": 2}),
    "packets on ports": (two_shot(4), {"parameters": PACKETS, "per_node": 2, "in_place": False}),
    "fused pull": (two_shot(3), {"parameters": Parameters(pull_sums=True)}),
    "direct": (two_shot(3), {"parameters": Parameters(pull_sums=True), "registered": True}),
    "switch": (two_shot(3, True), {}),
    "switch broadcast": (two_shot(3, True, Kind.ALLGATHER), {"lanes": 2}),
    "ring": (two_shot(3), {"parameters": RING}),
    "ring in the switch": (two_shot(3, True), {"parameters": RING, "lanes": 2}),
    "ring on ports": (two_shot(4), {"parameters": RING, "per_node": 2}),
    "long pipeline": (two_shot(4), {"parameters": LONG, "per_node": 2}),
}


def lowered(schedule, parameters=None, **options):
    """The plan, the chunk lengths of some calls, and their grain. A ring is long enough to wrap round."""
    if parameters and parameters.slots:
        plan = lower(schedule, parameters=parameters, chunk_bytes=1 << 26, window=0, **options)
    else:
        plan = lower(
            schedule,
            parameters=parameters,
            chunk_bytes=32,
            most=1 << 15 if parameters == LONG else 48,
            **options,
        )
    loops = [
        op["iter_context"]
        for gpu in plan["gpus"]
        for b in gpu["threadblocks"]
        for op in b["ops"]
        if "ops" in op
    ]
    grain = loops[0]["unit_size"] if loops else 16
    assert not (loops and parameters.slots) or 2 * grain == slot_bytes(plan, plan["gpus"][0])
    return plan, [grain * n for n in ((4, 1, 3) if loops else (3, 2, 2, 3))], grain


def goes_wrong(plan, sizes, grain, seeds=6):
    try:
        for seed in range(seeds):
            run_calls(plan, sizes, seed, grain)
    except WrongError:
        return True
    return False


@pytest.mark.parametrize("kind", TUNED_KINDS)
def test_any_plan_is_right_on_a_model_of_the_executor(kind):
    ways = [PACKETS, Parameters(True, spread=3), Parameters(spread=2), RING, LONG]
    for seed in range(15):
        rng = np.random.default_rng(seed)
        options = {"per_node": rng.choice([1, 2, 8]), "in_place": seed % 2 == 0, "lanes": 1 + seed % 3 // 2}
        plan, sizes, grain = lowered(random_schedule(rng, kind), ways[seed % 5], **options)
        assert not faults(plan)
        run_calls(plan, sizes[:3], seed, grain)


def mutated(plan, draw):
    plan = copy.deepcopy(plan)
    gpu = draw.choice(plan["gpus"])
    blocks = gpu["threadblocks"]
    lists = [
        ops for block in blocks for ops in (block["ops"], *(op["ops"] for op in block["ops"] if "ops" in op))
    ]
    ops = draw.choice(lists)
    op = ops[at := draw.randrange(len(ops))]
    ranges = op.get(draw.choice(["src_buff", "dst_buff"]), [])
    groups = [group["ranks"] for each in gpu["channels"] for group in each.get("rank_groups", ())]
    how = draw.randrange(8)
    if how == 0 and groups:
        groups[0].pop()
    elif how == 0:
        plan["use_double_scratch_buffer"] = False
    elif how == 1:  # a signal and its wait, everywhere, so that they still balance
        names = draw.choice(
            [("signal", "wait"), ("sem_release", "sem_acquire"), ("rlxsignal", "rlxwait"), ("flush",)]
        )
        for block in (block for each in plan["gpus"] for block in each["threadblocks"]):
            for some in (block["ops"], *(each["ops"] for each in block["ops"] if "ops" in each)):
                some[:] = [each for each in some if each["name"] not in names]
    elif how == 2 and at:
        ops[at - 1 : at + 1] = op, ops[at - 1]
    elif how == 3:
        ops.insert(at, op)
    elif how == 4 and len(ranges) > 1:
        ranges.pop()
    elif how in (5, 6) and ranges:
        chunks = draw.choice(ranges)
        chunks["index"] = abs(chunks["index"] + draw.choice([-1, 1]))
    else:
        del ops[at]
    return plan


@pytest.mark.parametrize("name", KINDS_OF_PLAN)
def test_every_mutation_that_changes_a_result_is_caught(name):
    schedule, options = KINDS_OF_PLAN[name]
    plan, sizes, grain = lowered(schedule, **options)
    assert not faults(plan)
    assert not goes_wrong(plan, sizes, grain, seeds=3)
    draw, caught = random.Random(name), 0
    for _ in range(40):
        mutant = mutated(plan, draw)
        try:
            is_caught = bool(faults(mutant))
        except synth.InputError:  # it is not passed either
            is_caught = True
        caught += is_caught
        assert is_caught or mutant == plan or not goes_wrong(mutant, sizes, grain)
    assert caught > 15


def test_without_two_halves_a_flag_is_overwritten_before_it_is_read():
    plan, sizes, grain = lowered(one_shot(3), PACKETS)
    plan["use_double_scratch_buffer"] = False
    assert "in the call before" in faults(plan)
    assert goes_wrong(plan, sizes, grain, seeds=30)


def test_a_ring_needs_its_credits():
    plan, sizes, grain = lowered(two_shot(3), RING)
    for block in (block for gpu in plan["gpus"] for block in gpu["threadblocks"]):  # twice as many as slots
        at = next(k for k, op in enumerate(block["ops"]) if op["name"] == "pipeline")
        block["ops"] = 2 * block["ops"][:at] + block["ops"][at : at + 1] + 2 * block["ops"][at + 1 :]
    assert "in another round" in faults(plan)
    assert goes_wrong(plan, sizes, grain, seeds=30)


def test_a_switch_operation_needs_all_its_members():
    plan = lower(two_shot(4, True))
    plan["gpus"][3]["channels"] = [
        each for each in plan["gpus"][3]["channels"] if each["channel_type"] != "switch"
    ]
    assert "all members" in faults(plan)
    plan = lower(two_shot(8, True))
    assert not faults(plan, cluster=synth.cluster("dgx-h100"))
    assert "no switch can sum" in faults(plan, cluster=synth.cluster("dgx-a100"))
