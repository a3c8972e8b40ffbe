import os
import re

import pytest

import synth
from synth.importers.topology.checking import machine_warnings
from tests.costmodel.helpers import on_fabric
from tests.importers import helpers

DOUBLE, SINGLE = "03 04 12 15 23 47 56 67", "01 02 13 26 37 45 46 57"  # a DGX-1, as nvidia-smi numbers it


def dgx1(double=DOUBLE, single=SINGLE):
    return helpers.smi(
        8, lambda a, b: "NV2" if f"{a}{b}" in double else "NV1" if f"{a}{b}" in single else "SYS"
    )


def warnings(cluster, **options):
    return machine_warnings(synth.cluster(cluster, **options), os.environ)


def test_the_catalogues_dgx1_is_the_real_one(machine, corpus):
    machine("nvidia-smi", (corpus / "topologies/nvidia-smi/dgx1-v100-tabs.txt").read_text())
    assert warnings("dgx1") == []


@pytest.mark.parametrize(
    ("cluster", "options", "topology"),
    [
        ("dgx1", {"nodes": 2}, dgx1()),
        ("dgx1", {"ranks": "4-7"}, dgx1()),
        ("auto", {}, dgx1(DOUBLE[3:])),
        ("ndv5", {"nodes": 4}, helpers.smi(8, lambda a, b: "NV18")),
        ("ndv4", {"ranks": "0-1"}, helpers.smi(2, lambda a, b: "NV12")),
        ("gb200", {"nodes": 2}, helpers.smi(4, lambda a, b: "NV18")),
        ("ncv4", {}, helpers.smi(4, lambda a, b: "NV12" if a ^ b == 1 else "SYS")),
    ],
)
def test_a_machine_that_fits_draws_no_warning(machine, cluster, options, topology):
    machine("nvidia-smi", topology)
    assert warnings(cluster, **options) == []


def test_amd_links_are_compared_too(machine):
    machine("rocm-smi", helpers.rocm(8, weight=lambda a, b: "15", kind=lambda a, b: "XGMI"))
    assert warnings("mi300x") == []
    machine(
        "rocm-smi", helpers.rocm(8, weight=lambda a, b: "15", kind=lambda a, b: "XGMI" if a * b else "PCIE")
    )
    assert "between 7 pairs" in warnings("mi300x")[0]


def test_another_numbering_gets_the_order_that_fits(machine):
    machine("nvidia-smi", dgx1())
    [warning] = warnings("ndv2", nodes=2)
    assert "between 10 pairs" in warning
    order = re.search(r"CUDA_VISIBLE_DEVICES=(\S+)", warning)[1]
    assert sorted(order.split(",")[:4]) == list("0123")  # those beside the NIC
    machine("nvidia-smi", dgx1(), CUDA_VISIBLE_DEVICES=order)
    assert warnings("ndv2", nodes=2) == []
    assert "CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 " in warnings("dgx1")[0]


def test_a_lost_link_is_named_unless_the_cluster_lists_it(machine):
    machine("nvidia-smi", dgx1(DOUBLE[3:], SINGLE + " 03"))
    assert re.search(r"\(0-3\).*No order of them fits", warnings("dgx1")[0])
    assert warnings(on_fabric("dgx1", 2, {"node1/gpu0-gpu3": 0.5})) == []


def test_other_gpus_and_fewer_gpus_are_named(machine):
    machine("nvidia-smi", helpers.smi(8, lambda a, b: "NV18"), "GPU 0: NVIDIA H100 80GB HBM3")
    assert "has h100 GPUs, but ndv4 has a100" in warnings("ndv4")[0]
    machine("nvidia-smi", helpers.smi(8, lambda a, b: "NV8"))
    assert "No order" in warnings("ndv5")[0]
    machine("nvidia-smi", helpers.smi(4, lambda a, b: "NV18"))
    assert "has 4 GPUs, but ndv5 uses 8" in warnings("ndv5")[0]


def test_what_cannot_be_told_draws_no_warning(machine):
    machine()
    assert warnings("ndv2") == []
    machine("nvidia-smi", "Failed to initialize NVML")
    assert warnings("ndv2") == []
    machine("nvidia-smi", dgx1(), CUDA_VISIBLE_DEVICES=",".join(f"GPU-{gpu}a" for gpu in range(8)))
    assert warnings("ndv2") == []
    machine("nvidia-smi", helpers.smi(1, None), CUDA_VISIBLE_DEVICES="0")
    assert warnings("ndv2") == []
