import pytest

import synth
from synth.topology.launchers import Job, job_from_environment
from tests.importers import helpers

H100 = helpers.smi(8, lambda a, b: "NV18", [helpers.beside(gpu, of=8) for gpu in range(8)])


@pytest.mark.parametrize(
    ("environ", "job"),
    [
        ({}, None),
        (
            {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "RANK": "9", "SLURM_NNODES": "4"},
            ("torchrun", 16, 2, 8, 9),
        ),
        (
            {"WORLD_SIZE": "9", "LOCAL_WORLD_SIZE": "1", "GROUP_WORLD_SIZE": "2"},
            ("torchrun", 9, 2, None, None),
        ),
        ({"WORLD_SIZE": "16", "SLURM_NNODES": "2"}, ("torchrun", 16, 2, 8, None)),
        ({"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, ("Open MPI", 8, 2, 4, None)),
        ({"SLURM_JOB_NUM_NODES": "4", "SLURM_STEP_NUM_NODES": "3"}, ("Slurm", None, 3, None, None)),
    ],
)
def test_the_innermost_launcher_gives_the_job(environ, job):
    assert job_from_environment(environ) == (job and Job(*job))


def test_a_malformed_variable_is_named():
    with pytest.raises(synth.InputError, match="WORLD_SIZE"):
        job_from_environment({"WORLD_SIZE": "eight"})


@pytest.mark.parametrize(("maker", "name"), [("Microsoft Corporation", "ndv5"), ("NVIDIA", "dgx-h100")])
def test_matching_devices_give_a_catalogue_node(machine, maker, name):
    sysfs = {"class/dmi/id/sys_vendor": maker}
    machine(
        "nvidia-smi", H100, "GPU 0: NVIDIA H100 80GB", sysfs, SLURM_NNODES="2", SLURM_JOB_NODELIST="a[7-8]"
    )
    cluster = synth.cluster("auto")
    assert (cluster.description.node, cluster.ranks, list(cluster.hosts)) == (name, 16, ["a7", "a8"])


def test_slower_nics_than_the_catalogue_has_are_kept(machine):
    rates = {f"class/infiniband/mlx5_{nic}/ports/1/rate": "200 Gb/sec (4X HDR)" for nic in range(8)}
    machine("nvidia-smi", H100, "GPU 0: NVIDIA H100 80GB", rates)
    node = synth.cluster("auto").description.node
    assert (node.gpu, node.nic_bandwidth) == ("h100", "200 Gb/s")


def test_amd_nics_come_from_sysfs(machine):
    rates = {f"class/infiniband/bnxt_re{nic}/ports/1/rate": "400 Gb/sec" for nic in range(2)}
    machine("amd-smi", helpers.AMD_SMI, "MARKET_NAME: AMD Instinct MI300X", rates)
    node = synth.cluster("auto").description.node
    assert (node.gpu, node.network, node.gpu_nics) == ("mi300x", "roce", ((0,), (1,)))


def test_the_product_name_serves_without_tools(machine):
    machine(sysfs={"class/dmi/id/product_name": "p4d.24xlarge"}, WORLD_SIZE="8", LOCAL_WORLD_SIZE="4")
    cluster = synth.cluster("auto")
    assert (cluster.description.node, cluster.gpu_of_rank.tolist()) == ("p4d", [0, 1, 2, 3, 8, 9, 10, 11])


def test_nccl_topo_file_and_visible_devices_are_read(machine, tmp_path):
    machine(
        sysfs={"tree.xml": helpers.PCI_TREE},
        NCCL_TOPO_FILE=str(tmp_path / "tree.xml"),
        CUDA_VISIBLE_DEVICES="1,0",
    )
    assert synth.cluster("auto").gpu_of_rank.tolist() == [1, 0]


def test_an_unknown_machine_is_refused_with_a_remedy(machine):
    machine("nvidia-smi", "NVIDIA-SMI has failed")
    with pytest.raises(synth.InputError, match=r"nvidia-smi topo -m.*Name the cluster"):
        synth.cluster("auto")
