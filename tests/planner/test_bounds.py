"""The lower bound counts a launch and the unavoidable hops, and nothing is predicted below it."""

import json
import random

import numpy as np
import pytest

import synth
from synth.collective import Collective
from synth.costmodel.stock import stock_curve
from synth.files import data_folder
from synth.kinds import Kind
from synth.planner.bounds import hops_us, lower_bound
from synth.targets.registry import targets

EXAMPLES = data_folder("topologies") / "examples"
SIZES = 2.0 ** np.arange(35)
KINDS = [kind for kind in Kind if kind is not Kind.ALLTOALLV]
CLUSTERS = [
    ("ring:5", {}),
    ("dgx1", {}),
    ("ndv5", {"ranks": "0-3"}),
    ("mi300x", {"ranks": "0-2"}),
    ("ndv2", {"nodes": 2, "ranks": "0,1,8,9"}),
    ("ndv4", {"nodes": 2, "fabric": "rail-only", "ranks": "0,1,8,9"}),
    (EXAMPLES / "link-list.toml", {}),
]


def farthest_us(cluster, kind=Kind.ALLGATHER, root=0):
    return hops_us(cluster, Collective(kind, cluster.ranks, root=root))


def one_hop_us(cluster, kind, src, dst):
    return cluster.constant(f"{kind}.hop_us") + cluster.paths(np.array(src), np.array(dst)).latency_us[0]


def test_the_hops_are_those_known_by_hand():
    ring = synth.cluster("ring:7")
    assert farthest_us(ring) == pytest.approx(3 * one_hop_us(ring, "nvlink", 0, 1))
    line = synth.cluster("mesh:1x5")
    assert farthest_us(line) == pytest.approx(2 * farthest_us(line, Kind.BROADCAST, root=2))
    rails = synth.cluster("ndv4", nodes=2, fabric="rail-only")
    both_us = one_hop_us(rails, "nvlink", 0, 1) + one_hop_us(rails, "network", 1, 9)
    assert farthest_us(rails) == pytest.approx(both_us)


@pytest.mark.parametrize("target", [each.name for each in targets()])
def test_no_plan_of_any_target_is_below_the_bound(target):
    chance, made = random.Random(target), 0
    for name, options in CLUSTERS:
        cluster, kind = synth.cluster(name, **options), chance.choice(KINDS)
        root, launch = chance.randrange(cluster.ranks) * kind.rooted, chance.choice(["stream", "graph"])
        asked = {"target": target, "launch": launch, "root": root if kind.rooted else None, "effort": "low"}
        asked["protocol"] = None if target == "torch" else chance.choice([None, "LL", "Simple"])
        try:
            plan = synth.plan(cluster, kind, chance.choice([3360, 3360 << 12]), in_place=False, **asked)
        except synth.SynthError:
            continue
        bound = lower_bound(cluster, kind, target, launch, root)
        assert plan.bound_us == pytest.approx(bound.time_us(plan.size_bytes))
        assert plan.bound_us >= plan.bandwidth_bound_us > 0
        assert np.all(plan._compiled.curve.time_us(SIZES) >= bound.time_us(SIZES) * (1 - 1e-6)), (name, kind)
        made += 1
    assert made >= 2


@pytest.mark.parametrize("name, options", [*CLUSTERS, (EXAMPLES / "regions-one-way.toml", {})])
def test_the_stock_library_is_not_below_it_either(name, options):
    cluster = synth.cluster(name, **options)
    for kind in KINDS:
        if curve := stock_curve(cluster, kind, launch="graph"):
            assert np.all(curve.time_us(SIZES) >= lower_bound(cluster, kind, "nccl", "graph").time_us(SIZES))


def test_an_uneven_exchange_counts_only_the_pairs_that_talk():
    near, far = np.zeros((2, 6, 6), int)
    near[0, 1] = far[0, 3] = 16
    plans = [synth.plan("ring:6", "alltoallv", matrix=each, target="schedule") for each in (near, far)]
    assert plans[1].time_us >= plans[1].bound_us == pytest.approx(3 * plans[0].bound_us)


def test_all_commands_give_one_bound_for_a_small_message(run, tmp_path):
    call, path, job = ("--size", "1K", "--json"), tmp_path / "plan.xml", tmp_path / "job.toml"
    job.write_text('format = 1\n[[calls]]\ncollective = "allreduce"\ngroups = ["0-7"]\nsize = "1K"\n')
    plan = json.loads(run("plan", "ndv4", "allreduce", "--effort", "low", "-o", path, *call).stdout)
    others = [
        json.loads(run("cost", "ndv4", path, "--bound", *call).stdout)[0],
        json.loads(run("lookup", "ndv4", "allreduce", "--bound", *call).stdout),
        json.loads(run("job", "ndv4", job, "--target", "msccl", "--effort", "low", "--json").stdout),
    ]
    assert [each["bound_us"] for each in others] == pytest.approx([plan["bound_us"]] * 3)
    assert plan["bandwidth_bound_us"] < 0.1 and 0 < plan["gap"] < 2
