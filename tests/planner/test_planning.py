import json
import os
import signal
import subprocess
import sys
import xml.etree.ElementTree as ET
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import synth
from synth.files import data_folder
from synth.kinds import TUNED_KINDS
from synth.schedule.stored import read_schedule
from tests.solve.graphs import connected_links, from_text, link_list, with_faults

EXAMPLE = "plan", "ndv4", "alltoall", "--nodes", 4, "--fabric", "rail-only", "--size", "1MB"


def network_messages(plan, folder):
    """The chunks in each message between nodes of 8, by pair, as the file has them."""
    plan.write(folder / "plan.xml")
    messages = defaultdict(list)
    for gpu in ET.parse(folder / "plan.xml").getroot():
        for block in gpu:
            src, dst = int(gpu.get("id")), int(block.get("send"))
            for step in block:
                if step.get("type") in ("s", "rcs", "rrs", "rrcs") and src // 8 != dst // 8:
                    messages[src, dst].append(int(step.get("cnt")))
    return messages


def test_the_command_writes_a_sound_plan_and_reports_it(run, tmp_path):
    result = run(*EXAMPLE, "-o", tmp_path / "a2a.xml", "--explain", "--effort", "low")
    assert (result.exit_code, result.stderr) == (0, "")
    for words in (
        "over nvlink",
        "over network",
        "Predicted time",
        "Lower bound",
        "NCCL, predicted",
        "chosen",
    ):
        assert words in result.stdout
    assert run("verify", tmp_path / "a2a.xml").exit_code == 0


def test_json_has_the_documented_keys(run):
    document = json.loads(
        run("plan", "NDv4", "All_Gather", "--nodes", 3, "--size", "64K", "--effort", "low", "--json").stdout
    )
    assert (document["size_bytes"], document["min_bytes"], document["max_bytes"]) == (65280, 65280, 130559)
    assert 65280 // 2 % document["multiple_of_elements"] == 0
    assert 0 < document["bound_us"] < document["time_us"]
    assert document["path"] is None
    assert {"algorithm", "protocol", "steps", "baseline_us", "bottleneck", "scratch_bytes"} <= set(document)


@pytest.mark.parametrize("fabric", ["rail-only", "rail-optimized"])
def test_the_solver_alone_coalesces_an_alltoall_along_the_rails(tmp_path, fabric):
    plan = synth.plan("ndv4", "alltoall", "1MB", nodes=4, fabric=fabric, templates=False, effort="low")
    assert (plan.origin, plan.steps) == ("solver", 2)
    messages = network_messages(plan, tmp_path)
    assert set(messages) == {(a, b) for a in range(32) for b in range(a % 8, 32, 8) if a != b}
    assert all(len(counts) <= 4 <= sum(counts) / len(counts) for counts in messages.values())  # of 8 shares


def test_coalescing_comes_from_the_cost_of_a_message(tmp_path):
    costly = network_messages(synth.plan("ndv4", "alltoall", "1MB", nodes=8, effort="low"), tmp_path)
    assert len(costly) == 64 * 7 and min(map(min, costly.values())) >= 4  # of 8 shares
    cluster = from_text(tmp_path, 'node = "ndv4"\nnodes = 8\n[constants]\n"network.message_us" = 0')
    assert len(network_messages(synth.plan(cluster, "alltoall", "1MB", effort="low"), tmp_path)) == 64 * 56


def test_a_dead_nic_is_routed_around(tmp_path):
    cluster = with_faults(tmp_path, 4, "rail-only", {"node1/nic3": 0})
    plan = synth.plan(cluster, "alltoall", "1MB", effort="low")
    assert all(11 not in pair and pair[0] % 8 == pair[1] % 8 for pair in network_messages(plan, tmp_path))


@settings(max_examples=25)
@given(
    connected_links(max_gpus=6),
    st.sampled_from(["allgather", "reducescatter", "allreduce", "alltoall", "broadcast", "reduce"]),
    st.sampled_from(["msccl", "rccl", "msccl-legacy"]),
    st.sampled_from(["6K", "3M", "1G"]),
    st.booleans(),
)
def test_any_connected_graph_gets_a_plan_that_verifies(
    tmp_path_factory, graph, collective, target, size, in_place
):
    folder = tmp_path_factory.mktemp("plan")
    cluster = link_list(folder, *graph)
    in_place &= (collective, target) != ("alltoall", "msccl-legacy")
    plan = synth.plan(cluster, collective, size, target=target, in_place=in_place, effort="low")
    plan.write(folder / "plan.xml")
    assert synth.verify(folder / "plan.xml", target=target, cluster=cluster).ok
    assert plan.time_us >= plan.busiest_link_us >= plan.bandwidth_bound_us * 0.9999
    assert not any("bug" in warning for warning in plan.warnings)


@pytest.mark.parametrize("kind", TUNED_KINDS)
def test_one_gpu_needs_no_transfer(kind):
    plan = synth.plan(synth.cluster("ndv4", ranks="0"), kind, "1M", in_place=False)
    assert (plan.steps, plan.bound_us, plan.gap) == (0, 0, None)


def test_ideal_plans_come_near_the_optimum():
    plan = synth.plan(synth.cluster("ndv5", nodes=2), "allgather", "1G", ideal=True, effort="low")
    assert plan.size_bytes / plan.busiest_link_us / 1e3 >= 0.98 * 533.33


def test_a_rooted_plan_warns_that_the_runtime_ignores_the_root():
    options = {"root": 3, "effort": "low"}
    assert "ignores the call's root" in synth.plan("ndv4", "broadcast", "1M", **options).warnings[0]
    assert not synth.plan("ndv4", "broadcast", "1M", target="schedule", **options).warnings


def test_one_core_writes_the_same_bytes_as_all(tmp_path):
    def plan(name, seed, pin):
        command = [sys.executable, "-m", "synth", "plan", "dgx1", "allgather", "--size", "64M"]
        command += ["-o", tmp_path / name]
        subprocess.run(
            command,
            check=True,
            capture_output=True,
            env=os.environ | {"PYTHONHASHSEED": seed},
            preexec_fn=pin,
        )
        return (tmp_path / name).read_bytes()

    def one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    assert plan("a.xml", "1", None) == plan("b.xml", "2", one_core if sys.platform == "linux" else None)


def test_the_time_limit_and_ctrl_c_give_the_best_plan_so_far():
    def interrupt(what, _share):
        if what == "Routing":
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    for stop in ({"time_limit": 1e-6}, {"progress": interrupt}):
        plan = synth.plan("mi250", "allgather", "1G", **stop)
        assert plan.stopped
        assert plan.gap > 0
        assert synth.verify(plan).ok
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("ndv9 allgather --size 1M", 2, "ndv"),
        ("ndv4 allgater --size 1M", 2, "Did you mean 'allgather'"),
        ("ndv4 allgather", 2, "needs a message size"),
        ("ndv4 allgather --size 0", 2, "not positive"),
        ("ndv4 allgather --size -4K", 2, "not positive"),
        ("ndv4 allgather --size 1M --nodes 0", 2, "nodes"),
        ("ndv4 allgather --size 1M --root 1", 2, "takes no --root"),
        ("ndv4 alltoallv --objective links", 2, "takes no --objective"),
        ("ndv4 alltoallv --no-templates", 2, "takes no --no-templates"),
        ("ndv4 gather --size 1M --root 8", 2, "0 to 7"),
        ("ndv4 allgather --size 1M --min-size 2M", 2, "outside the range"),
        ("ndv4 allgather --size 1M --algorithm rng", 2, "Did you mean 'ring'"),
        ("ndv4 allgather --size 1M --target nccl", 2, "loads no plans"),
        ("ndv4 allgather --size 1M --target mscl", 2, "'schedule' 'torch'."),
        ("ndv4 allgather --size 1M --time-limit 0", 2, "time limit"),
        ("ndv4 allgather --size 1M --hints hints.json", 2, "pinned"),
        ("ndv4 allgather --size 1M -o missing/folder/plan.xml", 2, "Cannot write"),
        ("ndv4 allgather --size 1G --nodes 129", 1, "1024"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_the_old_file(run, tmp_path, arguments, status, words):
    (tmp_path / "old.xml").write_text("old")
    result = run("plan", "--effort", "low", "-o", tmp_path / "old.xml", *arguments.split())
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr.replace(",", "")
    assert (tmp_path / "old.xml").read_text() == "old"


@pytest.mark.parametrize(("graph", "slots"), [("mesh:8x8", 32), ("torus:8x8", 16)])
def test_meshes_and_tori_fill_every_time_slot(tmp_path, graph, slots):
    sketch = data_folder("algorithms") / "sketches" / "one-chunk.toml"
    synth.plan(graph, "allgather", "1G", target="schedule", sketch=sketch).write(tmp_path / "plan.json")
    moves = read_schedule(tmp_path / "plan.json").expanded.moves
    assert len(moves.transfers()[0]) == len(moves)
    assert moves.step.max() + 1 == slots


def test_a_tight_budget_of_blocks_gets_a_ring_or_is_named(tmp_path):
    sketch, options = tmp_path / "sketch.toml", {"effort": "low", "sketch": tmp_path / "sketch.toml"}
    sketch.write_text("max_blocks = 2")
    assert synth.plan("dgx2", "allreduce", "1M", nodes=2, **options).thread_blocks <= 2
    with pytest.raises(synth.LimitError, match="follows `max_blocks`"):
        synth.plan("ndv4", "allgather", "1M", algorithm="allpairs", **options)


@pytest.mark.parametrize("text", ["", "chunks = 4096"])
def test_routes_with_too_many_hops_are_refused(tmp_path, text):
    (tmp_path / "sketch.toml").write_text(f"format = 1\n{text}")
    with pytest.raises(synth.LimitError, match="hops, past the limit"):
        graph = "mesh:8x8" if text else "mesh:48x48"
        synth.plan(graph, "alltoall", "1G", target="schedule", sketch=tmp_path / "sketch.toml")


def test_stages_are_listed_in_the_order_in_which_they_end():
    stages = synth.plan("ndv4", "alltoall", "1M", nodes=4, fabric="rail-only", target="schedule").stages
    spans = [(stage.first_step, stage.last_step) for stage in stages]
    assert len(spans) > 1
    assert spans == sorted(spans)


def test_an_allreduce_crosses_a_long_link_once_each_way(tmp_path):
    long_link = '[fabric.long_link]\nbandwidth = "800 Gb/s"\nlatency = "10 ms"\ntransport = "one-way"'
    cluster = from_text(tmp_path, f'node = "ndv4"\nnodes = 6\n[fabric]\nnodes_per_region = 3\n{long_link}')
    plan = synth.plan(cluster, "allreduce", "256M", target="schedule", effort="low")
    schedule = plan._compiled.schedule.expanded
    assert (schedule.moves.src // 24 != schedule.moves.dst // 24).sum() == 2 * schedule.collective.split
    assert plan.time_us < 20_000


def test_a_plan_repeats_what_its_cluster_assumes(tmp_path):
    cluster = from_text(tmp_path, 'node = "ndv4"\nassumptions = ["The NICs run at 200 Gb/s."]')
    plan = synth.plan(cluster, "allgather", "1M", target="schedule")
    assert plan.warnings == ("Assumed: The NICs run at 200 Gb/s.",)
