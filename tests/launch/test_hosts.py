"""Which GPU of which host each rank of a job is."""

import json

import numpy as np
import pytest

import synth
from synth.launch.commands import _torchrun_job
from synth.launch.scale import job_cluster, scale_warnings
from synth.topology.launchers import job_from_environment


@pytest.fixture
def shared(tmp_path):
    """`node1` is gpu-02 by its number."""
    path = tmp_path / "shared.toml"
    faults = '"node1/nic3" = 0.5\n"gpu-05/nic1" = 0.25\n"gpu-03" = 0\n'
    path.write_text(f'format = 1\nnode = "ndv5"\nhosts = ["gpu-[01-08]"]\n[faults]\n{faults}')
    return path


def slurm(hosts, nodes, tasks, **more):
    return {"SLURM_JOB_NODELIST": hosts, "SLURM_NNODES": str(nodes), "SLURM_NTASKS": str(tasks), **more}


def names(cluster):
    return [cluster.rank_name(rank) for rank in range(cluster.ranks)]


@pytest.mark.parametrize("nodes", [None, 4])
def test_a_job_gets_the_faults_of_its_own_hosts(shared, nodes):
    job = job_from_environment(slurm("gpu-[05-08]", 4, 32))
    cluster = job_cluster(shared, nodes, None, job)
    assert cluster.hosts == ("gpu-05", "gpu-06", "gpu-07", "gpu-08")
    assert cluster.description.faults == {"gpu-05/nic1": 0.25}
    assert not scale_warnings(cluster, job)


def test_hosts_come_in_the_order_given_and_outrank_the_launchers(shared):
    job = job_from_environment(slurm("gpu-[06-07]", 2, 4))
    cluster = job_cluster(shared, None, None, job, "gpu-07.site.example,gpu-02")
    assert names(cluster) == ["gpu-07/gpu0", "gpu-07/gpu1", "gpu-02/gpu0", "gpu-02/gpu1"]
    assert cluster.description.faults == {"gpu-02/nic3": 0.5}
    assert "runs on gpu-[06-07]" in scale_warnings(cluster, job)[0]


def test_healthy_hosts_under_one_leaf_are_served_by_the_shipped_tables(shared, run):
    result = run("lookup", shared, "allreduce", "--size", "4MB", "--hosts", "gpu-[06,08]", "--json")
    assert json.loads(result.stdout)["source"] == "table"


def test_plan_and_tune_take_hosts(shared, run, tmp_path):
    def stock_us(hosts):
        words = (
            "plan",
            shared,
            "allgather",
            "--size",
            "1G",
            "--target",
            "schedule",
            "--effort",
            "low",
            "--json",
        )
        return json.loads(run(*words, "--hosts", hosts).stdout)["baseline_us"]

    assert stock_us("gpu-[05-06]") > 2 * stock_us("gpu-[07-08]")
    synth.tune(shared, "alltoall", hosts="gpu-05", target="torch", effort="low", output=tmp_path / "bundle")
    assert synth.cluster(tmp_path / "bundle/cluster.toml").description.faults == {"gpu-05/nic1": 0.25}


def test_hosts_keep_their_places_in_the_fabric(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text(
        'format = 1\nnode = "ndv4"\nhosts = ["n[0-7]"]\n[fabric]\nnodes_per_leaf = 4\noversubscription = 4\n'
    )
    near, far = (synth.cluster(path, hosts=hosts) for hosts in ("n[0-1]", "n[3-4]"))
    pair = np.array([0]), np.array([8])
    assert near.paths(*pair).latency_us < far.paths(*pair).latency_us
    assert names(synth.cluster(path, hosts="n[3-4]", ranks="0,9")) == ["n3/gpu0", "n4/gpu1"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"hosts": "gpu-[08-09]"}, "no host 'gpu-09'"),
        ({"hosts": "gpu-[03-04]"}, "drained gpu-03"),
        ({"hosts": "gpu-01,gpu-01"}, "twice"),
        ({"hosts": "gpu-01,gpu-01.site"}, "same node"),
        ({"hosts": ""}, "empty"),
        ({"hosts": "gpu-[01-02]", "nodes": 3}, "2 hosts, not 3"),
    ],
)
def test_wrong_hosts_are_refused(shared, options, complaint):
    with pytest.raises(synth.InputError, match=complaint):
        synth.cluster(shared, **options)


def test_a_launcher_on_hosts_that_the_file_lacks_draws_a_warning(shared):
    job = job_from_environment(slurm("other[1-7]", 7, 56))
    (warning,) = scale_warnings(job_cluster(shared, None, None, job), job)
    assert "runs on other[1-7]" in warning


def test_a_catalogue_name_takes_the_hosts_for_its_own():
    assert synth.cluster("ndv4", hosts=["b", "a"]).hosts == ("b", "a")


@pytest.mark.parametrize(
    ("more", "gpus"),
    [
        ({}, [0, 1, 2, 3, 8, 9, 10, 11]),
        ({"SLURM_DISTRIBUTION": "block:cyclic"}, [0, 1, 2, 3, 8, 9, 10, 11]),
        ({"SLURM_DISTRIBUTION": "cyclic"}, [0, 8, 1, 9, 2, 10, 3, 11]),
        ({"SLURM_DISTRIBUTION": "cyclic", "WORLD_SIZE": "8", "RANK": "3"}, [0, 8, 1, 9, 2, 10, 3, 11]),
        ({"SLURM_DISTRIBUTION": "cyclic:block", "PMI_SIZE": "8"}, [0, 8, 1, 9, 2, 10, 3, 11]),
        ({"SLURM_DISTRIBUTION": "plane", "SLURM_DIST_PLANESIZE": "2"}, [0, 1, 8, 9, 2, 3, 10, 11]),
        ({"SLURM_DISTRIBUTION": "plane=3"}, [0, 1, 2, 8, 9, 10, 3, 11]),
        ({"SLURM_DISTRIBUTION": "cyclic", "OMPI_COMM_WORLD_SIZE": "8"}, [0, 1, 2, 3, 8, 9, 10, 11]),
        (
            {"SLURM_DISTRIBUTION": "cyclic", "WORLD_SIZE": "8", "GROUP_WORLD_SIZE": "2"},
            [0, 1, 2, 3, 8, 9, 10, 11],
        ),
    ],
)
def test_ranks_lie_where_slurm_deals_them(more, gpus):
    job = job_from_environment(slurm("a,b", 2, 8, **more))
    assert job_cluster("ndv4", None, None, job).gpu_of_rank.tolist() == gpus


def test_a_cyclic_job_on_a_shared_cluster(shared):
    job = job_from_environment(slurm("gpu-[05-06]", 2, 16, SLURM_DISTRIBUTION="cyclic"))
    assert names(job_cluster(shared, None, None, job))[:3] == ["gpu-05/gpu0", "gpu-06/gpu0", "gpu-05/gpu1"]


@pytest.mark.parametrize("outer", [{}, slurm("a,b,c", 3, 3)])
def test_mpich_says_how_large_the_job_is(outer):
    job = job_from_environment({"PMI_SIZE": "12", "PMI_RANK": "5", "MPI_LOCALNRANKS": "4", **outer})
    cluster = job_cluster("ndv4", None, None, job)
    assert (job.rank, cluster.nodes, cluster.ranks) == (5, 3, 12)


@pytest.mark.parametrize(
    ("command", "shape"),
    [
        ("torchrun --nproc-per-node 8 train.py --nneg 4", (1, 8)),
        ("torchrun --nproc-per-node 8 train.py --nnodes 4 --nproc 2", (1, 8)),
        ("torchrun --standalone --nproc_per_node=2 -m package.train --nnodes 4", (1, 2)),
        ("torchrun --rdzv-id 7 --nnodes 2 -r 3 --no-python ./train --nproc-per-node 2", (2, None)),
        ("python -m torch.distributed.run --nn 3 --nproc 4 train.py", (3, 4)),
        ("python train.py --launcher torchrun --nnodes 2", None),
    ],
)
def test_torchruns_options_end_at_the_script(command, shape):
    job = _torchrun_job(command.split())
    assert (job and (job.nodes, job.ranks_per_node)) == shape
