"""What the planner makes of packets, pipelines and the switch."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import synth
import synth.dsl
from synth.costmodel.stock import stock_curve
from synth.kinds import TUNED_KINDS
from synth.schedule.checker import check_schedule
from synth.schedule.stored import from_document, to_document
from synth.solve.bound import bound
from synth.solve.switching import switched
from synth.targets.registry import read_plan

MIB, GIB = 1 << 20, 1 << 30
HIERARCHICAL = Path(__file__).parents[3] / "algorithms" / "hierarchical_allreduce.py"


def written(folder, cluster, collective, size, **options):
    plan = synth.plan(cluster, collective, size, target="mscclpp", effort="low", **options)
    plan.write(folder / "plan.json")
    return plan, json.loads((folder / "plan.json").read_text())


def ops_of(gpu):
    return [each for block in gpu["threadblocks"] for op in block["ops"] for each in (op, *op.get("ops", ()))]


def names(document):
    return {op["name"] for gpu in document["gpus"] for op in ops_of(gpu)}


def test_a_small_allreduce_is_packets_with_no_signal(tmp_path):
    plan, document = written(tmp_path, "dgx-h100", "allreduce", "4K")
    assert document["protocol"] == "LL" and document["use_double_scratch_buffer"]
    assert "ppkt" in names(document) and not any(
        "signal" in name or "wait" in name for name in names(document)
    )
    assert plan.time_us < plan.baseline_us


def test_a_graph_gets_no_packets(tmp_path):
    plan, document = written(tmp_path, "dgx-h100", "allreduce", "4K", launch="graph")
    assert not any(name.endswith("pkt") for name in names(document))
    assert plan.baseline_us == stock_curve(plan._cluster, TUNED_KINDS[2], launch="graph").time_us(4096)
    with pytest.raises(synth.InputError, match="stale"):
        synth.plan("dgx-h100", "allreduce", "4K", target="mscclpp", launch="graph", protocol="LL")


def test_a_large_allreduce_is_summed_in_the_switch(tmp_path):
    plan, document = written(tmp_path, "dgx-h100", "allreduce", GIB)
    assert names(document) & {"put", "res", "rre", "rres", "gstore", "get"} == set()
    sums = [
        sum(op["src_buff"][0]["size"] for op in ops_of(gpu) if op["name"] == "glres")
        for gpu in document["gpus"]
    ]
    assert (sum(sums) + max(sums)) / document["gpus"][0][
        "input_chunks"
    ] <= 1.15  # every sum's operand, and its own results
    assert plan.bound_us < plan.time_us < min(plan.point_to_point_bound_us, 1.05 * plan.baseline_us)
    assert plan.scratch_bytes == 64 * MIB and document["reuse_resources"]
    target, program = read_plan(tmp_path / "plan.json")
    assert target.price(plan._cluster, program).time_us(GIB) == pytest.approx(plan.time_us, rel=0.01)
    assert synth.verify(tmp_path / "plan.json", cluster="dgx-h100")


def test_a_fault_rules_out_its_own_switch_alone(tmp_path):
    (file := tmp_path / "hurt.toml").write_text(
        'format = 1\nnode = "dgx-h100"\nnodes = 2\nfaults = { "node1/gpu2" = 0.9 }\n'
    )
    algorithm = synth.dsl.Algorithm(synth.cluster(file), "allgather")
    assert algorithm.switches == [list(range(8))]
    with pytest.raises(synth.VerificationError, match="no switch can sum or broadcast for rank 9"):
        algorithm.switch_copy(9, 9)
    healthy = synth.plan(
        synth.cluster("dgx-h100", nodes=2), "allreduce", GIB, algorithm=HIERARCHICAL, target="schedule"
    )
    variant = switched(synth.cluster(file), healthy._compiled.schedule)
    check_schedule(variant)
    assert set(variant.switch_groups) == set(range(8))


def test_the_dsl_composes_the_switch_with_rails(tmp_path):
    def hierarchical(cluster):
        algorithm = synth.dsl.Algorithm(cluster, "allreduce", split=8)
        for chunk, rail in enumerate(zip(*algorithm.switches, strict=True)):
            for rank in rail:
                algorithm.switch_reduce(chunk, rank)
            algorithm.exchange(chunk, rail)
            for rank in rail:
                algorithm.switch_copy(chunk, rank)
        return algorithm

    cluster = synth.cluster("dgx-h100", nodes=2)
    plan, document = written(tmp_path, cluster, "allreduce", "1MB", algorithm=hierarchical, protocol="Simple")
    assert {"glres", "gstore", "pws"} <= names(document)
    assert synth.plan(cluster, "allreduce", "1MB", algorithm=hierarchical, effort="low").target == "msccl"

    stored = to_document(plan._compiled.schedule)
    assert stored["format"] == 2 and from_document(stored).moves.switched.sum() == 2 * 16 * 7
    stored["moves"]["switched"][0] = 0
    with pytest.raises(synth.VerificationError, match="without each member"):
        check_schedule(from_document(stored))


@pytest.mark.parametrize(
    ("node", "nodes"), [("dgx-h100", 1), ("dgx-h100", 2), ("dgx-b200", 4), ("gb200", 18)]
)
def test_nccl_is_never_below_the_bound(node, nodes):
    cluster, sizes = synth.cluster(node, nodes=nodes), 1 << np.arange(10, 35)
    for kind in TUNED_KINDS[:3]:
        assert (stock_curve(cluster, kind).time_us(sizes) >= bound(cluster, kind) * sizes).all()


def test_scratch_is_what_the_loader_allocates(tmp_path):
    """Without reuse_resources it scales the input's allocation, which in place is the whole output."""
    plan, document = written(tmp_path, "dgx-h100", "allgather", "256K", protocol="Simple", max_scratch="32MB")
    gpu = document["gpus"][0]
    assert not document["reuse_resources"]
    assert (
        plan.scratch_bytes
        == plan.size_bytes * gpu["scratch_chunks"] // gpu["input_chunks"]
        >= 7 * plan.size_bytes
    )


def test_registered_buffers_need_no_scratch(tmp_path):
    plan, document = written(tmp_path, "dgx-a100", "allreduce", "4MB", registered=True)
    assert "rres" in names(document) and plan.scratch_bytes == 0 and not document["reuse_resources"]
    assert any("allocation of its own" in warning for warning in plan.warnings)


def test_a_bundle_for_a_graph_has_a_check_of_each_plan(tmp_path):
    options = {"target": "mscclpp", "effort": "low", "launch": "graph"}
    bundle = synth.tune("ring:2", "allgather", output=tmp_path / "it's", **options)
    files = [row["file"] for row in bundle.rows if row["file"]]
    assert files and {row["protocol"] for row in bundle.rows if row["file"]} == {"Simple"}
    script = 'mpirun() { echo "$@"; }; MSCCLPP_SOURCE=/src; . "$0"'
    lines = subprocess.check_output(["sh", "-c", script, bundle.path / "check.sh"], text=True).splitlines()
    assert [line.split(" -path ")[1].split(" --size")[0] for line in lines] == [
        str(bundle.path / each) for each in files
    ]
    size = bundle.rows[0]["min_bytes"]
    in_graph, on_stream = (
        synth.lookup("ring:2", "allgather", size=size, **options | {"launch": each})
        for each in ("graph", "stream")
    )
    assert in_graph.baseline_us < on_stream.baseline_us
