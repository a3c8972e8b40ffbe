"""What interception costs where it gains nothing, and what a served call costs the host.

Stock and synth take turns in one process, so that a disturbance meets both.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from measure import print_details, print_table
from torch.testing._internal.distributed.fake_pg import FakeStore

import synth
import synth.torch
from synth.torch import interception
from synth.torch.peers import Peers
from synth.torch.session import session_of

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from train import train

TURNS, CALLS = 15, 2000


def switch(is_on):
    os.environ["SYNTH_INTERCEPT"] = "1" * is_on
    interception.install()


def each_us(call, count=CALLS):
    call()
    start = time.thread_time()
    for _ in range(count):
        call()
    return (time.thread_time() - start) / count * 1e6


def declined_calls():
    """On a backend that does nothing, so that only the way to it is timed."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    synth.init("ndv4", target="torch")
    share, whole, other = torch.ones(8), torch.ones(16), torch.ones(16)
    for name, call in {
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_gather_single": lambda: dist.all_gather_single(whole, share),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(share, whole),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole),
        "all_to_all_single, with splits": lambda: dist.all_to_all_single(other, whole, [7, 9], [7, 9]),
    }.items():
        times_us = [[(switch(is_on), each_us(call))[1] for is_on in (False, True)] for _ in range(TURNS)]
        stock_us, ours_us = map(min, zip(*times_us, strict=True))
        yield name, f"{stock_us:.1f}", f"{ours_us:.1f}", f"{ours_us - stock_us:.1f}"
    dist.destroy_process_group()


def in_ranks(function, ranks):
    """What `function` returns on rank 0 of a gloo job on loopback."""

    def start(rank, folder, results):
        os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(ranks))
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
        result = function()
        dist.barrier()
        if rank == 0:
            results.put(result)

    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        results = context.Queue()
        children = [context.Process(target=start, args=(rank, folder, results)) for rank in range(ranks)]
        for child in children:
            child.start()
        result = results.get(timeout=1800)
        for child in children:
            child.join()
        return result


def steps_without_a_plan():
    synth.init(synth.cluster("ndv4", ranks="0-1"), target="torch")
    pairs = []
    for turn in range(4 * TURNS):
        times_s = {}
        for is_on in (turn % 2, 1 - turn % 2):
            switch(is_on)
            times_s[is_on] = train(torch.device("cpu"), width=1024, layers=4, steps=6)[1]
        pairs.append((times_s[0], times_s[1]))
    assert synth.torch.last_run().algorithm == "torch"
    stock_s, ours_s = map(statistics.median, zip(*pairs, strict=True))
    changes = [ours / stock - 1 for stock, ours in pairs]
    error = 1.25 * statistics.stdev(changes) / len(changes) ** 0.5  # of a median
    return [
        (
            f"{stock_s * 1e3:.1f}",
            f"{ours_s * 1e3:.1f}",
            f"{statistics.median(changes):+.1%} ± {error:.1%}",
        )
    ]


def served_calls():
    """With the messages left out, what remains is synth's own work."""
    synth.init(synth.cluster("ndv4", ranks="0-3"), target="torch", force=True, effort="low")
    share, whole, rows = torch.ones(64), torch.ones(256), []
    for name, call in {
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_gather_single": lambda: dist.all_gather_single(whole, share),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(share, whole),
    }.items():
        call()
        with mock.patch.object(Peers, "exchange", lambda *_: None):
            for rank in range(dist.get_world_size()):
                if rank == dist.get_rank():
                    time_us = min(each_us(call, CALLS // 4) for _ in range(TURNS))
                session_of(dist.group.WORLD, whole.device).peers.gather(share)
        rows.append((name, synth.torch.last_run().stages, f"{time_us:.0f}"))
    return rows


if __name__ == "__main__":
    os.environ["SYNTH_CACHE_DIR"] = (cache := tempfile.TemporaryDirectory()).name
    header = ["Stock, ms", "Under synth, ms", "Median change"]
    print_table(
        "A step of examples/train.py on 2 gloo ranks, where no plan is predicted to win",
        header,
        in_ranks(steps_without_a_plan, 2),
    )
    header = ["Call", "Stages", "CPU us, without posting its messages"]
    print_details("A served call of 1 KiB on 4 ranks", header, in_ranks(served_calls, 4))
    print_table("A declined call", ["Call", "Stock, CPU us", "Under synth", "Added"], declined_calls())
