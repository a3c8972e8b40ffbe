"""A program's own torch.distributed calls, on real gloo processes."""

import gc
import json
import os
import subprocess
import sys
import threading
import warnings
import weakref
from collections import Counter
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import synth.torch
from synth.torch import dispatch
from synth.torch.nomination import Nominator
from synth.torch.peers import Peers
from synth.torch.session import session_of
from tests.torch import programs
from tests.torch.helpers import intercepted, numbers, write_cluster

ROOT = Path(__file__).parents[2]
SUMS_AND_GATHERS = {"allgather", "reducescatter"}
PROGRAMS = {
    "ddp": {"allreduce", "broadcast"},
    "fsdp1": SUMS_AND_GATHERS,
    "fsdp2": SUMS_AND_GATHERS,
    "fsdp2_with_tensor_parallel": {*SUMS_AND_GATHERS, "allreduce"},
    "llama": SUMS_AND_GATHERS,
    "mixture_of_experts": {"alltoall", "alltoallv"},
    "compiled": {*SUMS_AND_GATHERS, "allreduce"},
    "eager": {*SUMS_AND_GATHERS, "allreduce", "alltoallv", "broadcast", "reduce", "gather", "scatter"},
}


def compare_program(rank, name, cluster, device="cpu", target="torch"):
    stock = getattr(programs, name)(device)
    with intercepted(cluster, force=True, target=target) as calls:
        ours = getattr(programs, name)(device)
    assert ours == pytest.approx(stock, rel=1e-4, abs=1e-5)
    assert {collective for collective, _ in calls} >= PROGRAMS[name]
    assert "torch" not in {algorithm for _, algorithm in calls}, calls


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_unedited_program_runs_schedules_and_computes_the_same(small_job, tmp_path, name):
    small_job(compare_program, name, write_cluster(tmp_path, "small"))


def _what_no_plan_serves(rank, cluster):
    with intercepted(cluster, force=True) as calls:
        dist.all_reduce(sparse := torch.eye(2).to_sparse())
        assert sparse.to_dense().tolist() == [[4, 0], [0, 4]]
        dist.all_reduce(torch.empty(0))
        dist.all_reduce(torch.ones(1), group=dist.new_group([rank], use_local_synchronization=True))
        with pytest.raises(RuntimeError, match="invalid tensor size"):
            dist.all_gather_single(torch.empty(8), torch.ones(3))
    assert calls == {("allreduce", "torch"): 2, ("allgather", "torch"): 1}


def test_what_no_plan_serves_goes_to_torch_untouched(small_job, tmp_path):
    small_job(_what_no_plan_serves, write_cluster(tmp_path, "small"))


def _quick_links(rank):
    with intercepted("ndv4", ranks="0-3") as calls:
        for length in (10, 10, 10, 11, 5000):
            dist.all_reduce(data := torch.ones(length))
            assert (data == 4).all()
        with mock.patch.object(Peers, "gather", autospec=True, side_effect=Peers.gather) as looks:
            for _ in range(40):
                dist.all_to_all_single(torch.empty(4), torch.ones(4), [1] * 4, [1] * 4)
    assert calls == {("allreduce", "torch"): 5, ("alltoallv", "torch"): 40}
    assert looks.call_count <= 12


def test_where_no_plan_is_predicted_to_win_torch_serves_and_traffic_is_seldom_looked_at(small_job):
    small_job(_quick_links)


def _many_small_calls(rank):
    with intercepted("ndv4", ranks="0-3", collectives="allgather"):
        for _ in range(2000):
            dist.all_to_all_single(torch.empty(4), torch.ones(4))


def test_gloo_can_free_tensors_while_it_is_handed_a_call(small_job):
    """It needs the GIL for that, so this would hang if interception held it."""
    small_job(_many_small_calls)


def sums(group=None):
    """Returns the warnings of two right sums."""
    with warnings.catch_warnings(record=True, action="always") as said:
        for _ in range(2):
            dist.all_reduce(data := numbers(dist.get_rank(), (50,)), group=group)
            members = dist.get_process_group_ranks(group or dist.group.WORLD)
            assert torch.equal(data, sum(numbers(member, (50,)) for member in members))
    return [str(each.message) for each in said]


def _unplanned(rank, case, folder):
    group, cluster = None, folder / "small.toml"
    match case:
        case "has no plan":
            group, cluster = (
                dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])[0],
                folder / "small-rails.toml",
            )
        case "but the job has 4":
            cluster = "ring:6"
        case "Ranks disagree" if rank == 2:
            cluster = "ring:4"
    with (
        intercepted(cluster, force=True) as calls,
        mock.patch.object(Nominator, "_plans", autospec=True, side_effect=Nominator._plans) as solver,
    ):
        if case == "a fault of ours":
            solver.side_effect = ZeroDivisionError(case)
        said = sums(group)
    assert calls == {("allreduce", "torch"): 2}
    assert [case in text for text in said] == [True] * (dist.get_rank(group) == 0)


@pytest.mark.parametrize("case", ["has no plan", "but the job has 4", "Ranks disagree", "a fault of ours"])
def test_a_group_that_cannot_be_planned_goes_on_with_one_warning(small_job, tmp_path, case):
    write_cluster(tmp_path, "small")
    write_cluster(tmp_path, "small-rails")
    small_job(_unplanned, case, tmp_path)


def _one_rank_without(rank, cluster):
    group = dist.new_group()
    if rank == 2:
        return [sums(group) for _ in range(3)]
    with intercepted(cluster, force=True) as calls, mock.patch.object(dispatch, "PATIENCE_S", 0.3):
        said = [text for _ in range(3) for text in sums(group)]
    assert calls == {("allreduce", "torch"): 6}
    return said


def test_a_rank_that_runs_without_synth_hangs_no_one(small_job, tmp_path):
    assert "did not come to confer" in small_job(_one_rank_without, write_cluster(tmp_path, "small"))[0][0]


def _sizes_of_one_class(rank, cluster):
    with intercepted(cluster, trial=False):
        served = []
        for length in (40_000, 40_000, 40_008, 40_008):
            dist.all_gather_single(output := torch.empty(4 * length), torch.full((length,), rank * 1.0))
            assert output[::length].tolist() == [0, 1, 2, 3]
            served.append(synth.torch.last_run().algorithm != "torch")
    assert served == [True, True, False, True]


def test_a_further_size_is_served_once_it_recurs(small_job, tmp_path):
    small_job(_sizes_of_one_class, write_cluster(tmp_path, "small"))


def _destroyed_group(rank, cluster, options):
    with intercepted(cluster, **options), warnings.catch_warnings(action="ignore"):
        group = dist.new_group()
        dist.all_gather_single(torch.empty(160_000), torch.ones(40_000), group, async_op=True).wait()
        dist.all_to_all_single(torch.empty(4), torch.ones(4), [1] * 4, [1] * 4, group)
        dist.barrier(group)
        peers = weakref.ref(session_of(group, torch.device("cpu")).peers)
        gc.disable()
        try:
            dist.destroy_process_group(group)
            del group
            assert peers() is None
        finally:
            gc.enable()


@pytest.mark.parametrize("options", [{"force": True}, {}])
def test_a_destroyed_group_lets_go_of_its_store_at_once(small_job, tmp_path, options):
    small_job(_destroyed_group, write_cluster(tmp_path, "small"), options)


def _open_batch(rank, cluster):
    """gloo has no batches, so these stand in for NCCL's."""
    with (
        mock.patch.object(dist.ProcessGroup, "_start_coalescing", lambda *_: None),
        mock.patch.object(dist.ProcessGroup, "_end_coalescing", lambda *_: None),
        intercepted(cluster, force=True) as calls,
    ):
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.broadcast(torch.ones(7), 2)
        dist.broadcast(torch.ones(7), 2)
    assert Counter(algorithm == "torch" for _, algorithm in calls.elements()) == {True: 1, False: 1}


def test_torch_serves_within_a_batch_that_the_program_holds_open(small_job, tmp_path):
    small_job(_open_batch, write_cluster(tmp_path, "small"))


def _patched_and_compiled(rank, cluster, force):
    with (
        intercepted(cluster, force=force, trial=False),
        mock.patch.object(dist, "all_reduce", synth.torch.all_reduce),
    ):
        sums()
        assert (synth.torch.last_run().algorithm != "torch") == force

    @torch.compile(backend="eager")
    def doubled_sum(x):
        synth.torch.all_reduce(x := x * 2)
        return x + 1

    synth.torch.configure(cluster, force=force, trial=False)
    assert doubled_sum(torch.ones(50)).tolist() == [9] * 50


@pytest.mark.parametrize("force", [True, False])
def test_our_functions_can_be_compiled_around_and_put_in_torchs_place(small_job, force):
    small_job(_patched_and_compiled, "ring:4", force)


def test_messages_that_block_one_by_one_do_not_deadlock():
    """As NCCL's do outside a batch: each waits for its other end, and holds up those after it."""
    ranks, done = 5, []
    meetings = {(a, b): threading.Barrier(2, timeout=30) for a in range(ranks) for b in range(ranks)}

    def stage(rank):
        posts = [(sends, (rank + step) % ranks, 0) for sends in (False, True) for step in (1, 2, 3, 4, 1, 4)]
        for sends, peer, _ in Peers(None, "nccl", None, rank, (), None).in_safe_order(posts):
            meetings[(rank, peer) if sends else (peer, rank)].wait()
        done.append(rank)

    threads = [threading.Thread(target=stage, args=(rank,)) for rank in range(ranks)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(done) == ranks


def _timed_out(rank, cluster):
    with intercepted(cluster, force=True):
        dist.all_reduce(data := torch.ones(50))
        if rank == 0:
            work = dist.all_reduce(data, async_op=True)
            with pytest.raises(RuntimeError, match="did not end"):
                work.wait(timedelta(milliseconds=20))
        dist.monitored_barrier()
        (work if rank == 0 else dist.all_reduce(data, async_op=True)).wait()
    assert (data == 16).all()


def test_a_wait_for_our_work_keeps_its_timeout(small_job, tmp_path):
    small_job(_timed_out, write_cluster(tmp_path, "small"))


def python(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_without_the_variable_import_torch_imports_nothing_of_ours():
    assert (
        python("import sys, torch; print([m for m in sys.modules if 'synth' in m])").stdout
        == "['_synth_autoload']\n"
    )


def test_a_torch_that_lacks_what_it_needs_is_left_as_it_was():
    code = """if True:
        import torch, torch.distributed as dist, synth
        del torch.library.get_kernel
        wait = vars(dist.Work)["wait"]
        print(synth.init("ring:4", target="torch").message, vars(dist.Work)["wait"] is wait)
    """
    done = python(code)
    assert done.stdout.endswith("True\n") and "will not run" in done.stdout
    assert done.stderr.count("lacks what interception needs") == 1


def test_synth_run_serves_a_torchrun_job_and_records_it(tmp_path):
    command = [sys.executable, "-m", "synth", "run", "ring:2"]
    command += ["--target", "auto", "--force", "--effort", "low"]
    command += ["--record", "calls.json", "--", sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command += [ROOT / "examples/train.py", "--steps", "2"]
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    first, last = (line for line in done.stderr.splitlines() if line.startswith("synth: "))
    assert "in effect" in first and last.startswith("synth: served 24 of rank 0's 24 collective calls")
    record = json.loads((tmp_path / "calls.json").read_text())
    assert (record["format"], record["world_size"], record["steps"]) == (1, 2, 2)
    assert all(call.pop("algorithm") != "torch" for call in record["calls"])
    layer = {"ranks": [0, 1], "size_bytes": 4 * 512 * 513, "dtype": "float32"}
    assert record["calls"] == [
        {"collective": "allgather", "count": 16, **layer},
        {"collective": "reducescatter", "count": 8, **layer},
    ]
