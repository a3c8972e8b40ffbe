"""Schedules that the solver makes for the cluster in effect, on real gloo processes."""

import contextlib
import io
import os
import warnings

import pytest
import torch
import torch.distributed as dist

import synth.torch
from synth.kinds import TUNED_KINDS
from synth.torch.peers import Peers
from tests.torch.helpers import (
    assert_ours_ran,
    compare_training,
    compare_with_torch,
    numbers,
    put_in_effect,
    write_cluster,
)


def _every_collective(rank, cluster):
    """Returns the bits of the float sums."""
    put_in_effect(cluster, force=True)
    peers, exchange = set(), Peers.exchange
    Peers.exchange = lambda own, posts: (peers.update(peer for _, peer, _ in posts), exchange(own, posts))[1]
    sums = []
    for kind in TUNED_KINDS:
        for count in (1, 40_009):
            compare_with_torch(rank, kind, count)
        sums.append(compare_with_torch(rank, kind, 2 * 40_009 + 1, torch.float32))
    Peers.exchange = exchange
    assert peers
    assert peers <= set(synth.cluster(cluster).neighbours(rank).tolist())
    return sums[TUNED_KINDS.index("allreduce")]


@pytest.mark.parametrize("name", ["rail-only", "faulty", "irregular"])
def test_every_collective_equals_torch_and_uses_only_links_that_exist(job, tmp_path, name):
    assert len(set(job(_every_collective, write_cluster(tmp_path, name)))) == 1


def _train(rank, cluster):
    put_in_effect(cluster, force=True)
    return compare_training(rank)


def test_the_hook_trains_the_same_weights_on_every_rank(job, tmp_path):
    assert len(set(job(_train, write_cluster(tmp_path, "faulty")))) == 1


def _in_groups(rank, cluster):
    put_in_effect(cluster, force=True)
    for members in ([0, 1, 5], [7, 2, 3, 6], [4]):
        group = dist.new_group(members, sort_ranks=False)
        data = numbers(rank, (5,))
        if rank not in members or len(members) == 1:
            synth.torch.all_reduce(data, group=group)
            assert torch.equal(data, numbers(rank, (5,)))
        else:
            for kind in TUNED_KINDS:
                compare_with_torch(rank, kind, 1001, group=group)
    apart = dist.new_group([0, 5])
    if rank in (0, 5):
        with warnings.catch_warnings(record=True, action="always") as said:
            synth.torch.all_reduce(data, group=apart)
        assert torch.equal(data, numbers(0, (5,)) + numbers(5, (5,)))
        assert synth.torch.last_run(apart).algorithm == "torch"
        assert ["ranks 0, 5, which has no plan" in str(each.message) for each in said] == [True] * (rank == 0)


def test_a_group_is_planned_on_its_own_ranks(job, tmp_path):
    """On rails alone, ranks 0 and 5 need rank 1 to relay, so by themselves they have no plan."""
    job(_in_groups, write_cluster(tmp_path, "rail-only"))


def _unforced(rank, cluster):
    put_in_effect(cluster, trial=False)
    os.environ["SYNTH_TORCH_LOG"] = "1"
    with contextlib.redirect_stderr(io.StringIO()) as log:
        compare_with_torch(rank, "allgather", 40_009)
        compare_with_torch(rank, "allgather", 40_009)
        synth.torch.all_to_all_single(torch.empty(8), torch.ones(8))
    del os.environ["SYNTH_TORCH_LOG"]
    assert synth.torch.last_run().algorithm == "torch"
    synth.torch.all_reduce(torch.ones(1, dtype=torch.int16))  # which gloo cannot sum, however fast
    assert_ours_ran("allreduce")
    return log.getvalue().splitlines()


def test_torch_serves_what_it_is_faster_at_and_the_first_rank_says_so(job, tmp_path):
    first, *others = job(_unforced, write_cluster(tmp_path, "healthy"))
    assert len(first) == 2
    assert first[1] == "synth.torch: alltoall of 32 B on 8 ranks runs torch"
    assert not any(others)


def _after_init(rank, cluster):
    environment = dict(os.environ)
    synth.init(cluster, target="torch", trial=False, intercept=False)
    compare_with_torch(rank, "allgather", 40_009)
    os.environ.clear()
    os.environ.update(environment)


def test_init_puts_a_cluster_in_effect(job, tmp_path):
    job(_after_init, write_cluster(tmp_path, "healthy"))
