"""Real gloo processes on an emulated cluster: synth's schedules beside gloo's own and the prediction.

It takes about two minutes, as root. The prediction comes from a cluster file with the shaped rates less TCP's
headers, and four figures that are measured first with torch's own calls: the rate inside a node, the rate of
memory, and the cost of a batch and of a message. Connections between nodes, gloo's and ours alike, keep at
most 10 frames in flight, so that queues stay short and nothing is lost.

Run it on an idle machine. Beside other work each stage waits for the scheduler, and a finely sliced schedule
can take several times its predicted time.
"""

import argparse
import io
import os
import statistics
import sys
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from _emulation import (
    NODES,
    PER_NODE,
    RANKS,
    Everywhere,
    core_ticks,
    describe,
    emulated,
    probe,
    shape_links,
    timed_us,
)
from measure import print_table

import synth
import synth.torch
from synth.units import format_size, format_time, parse_size

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from train import train

SLOW_RANK, SLOW_SHARE = 5, 0.25  # gloo's ring does not use this rank's link, so the choice favours gloo
HOT_RANK, HOT_SHARE = 2, 0.5  # of what each rank sends in the uneven all-to-all
SLOW_LINK = f'"node{SLOW_RANK // PER_NODE}/nic{SLOW_RANK % PER_NODE}" = {SLOW_SHARE}'
MODEL = {"width": 512, "layers": 2, "steps": 4}

FUNCTIONS = {  # ours, and torch's own
    "allgather": (synth.torch.all_gather_into_tensor, dist.all_gather_single),
    "allreduce": (synth.torch.all_reduce, dist.all_reduce),
    "alltoall": (synth.torch.all_to_all_single, dist.all_to_all_single),
    "alltoallv": (synth.torch.all_to_all_single, dist.all_to_all_single),
}
COLUMNS = "Collective", "Size", "Schedule", "Slices", "Measured", "gloo", "Speed-up", "Predicted", "Error"


def hot_matrix(size_bytes: int) -> np.ndarray:
    """Bytes from rank to rank, in whole floats."""
    shares = np.where(np.arange(RANKS) == HOT_RANK, HOT_SHARE, (1 - HOT_SHARE) / (RANKS - 1))
    return np.tile((shares * size_bytes).astype(np.int64) // 4 * 4, (RANKS, 1))


def compare(rank: int, cluster: str, collective: str, size_bytes: int, repeats: int) -> tuple:
    """What ran, and the median times of ours and of gloo's. Their results must be equal."""
    count, splits = size_bytes // 4, ()
    inputs, outputs = count // RANKS if collective == "allgather" else count, count
    if collective == "alltoallv":
        splits = (hot_matrix(size_bytes)[:, rank] // 4).tolist(), (hot_matrix(size_bytes)[rank] // 4).tolist()
        outputs, inputs = sum(splits[0]), sum(splits[1])
    data = torch.randint(-9, 9, (inputs,), generator=torch.Generator().manual_seed(rank)).float()

    def bound(function: Callable) -> tuple[Callable[[], object], torch.Tensor]:
        output = data.clone() if collective == "allreduce" else torch.zeros(outputs)
        return partial(function, output, *(() if collective == "allreduce" else (data, *splits))), output

    synth.torch.configure(cluster, force=True, target="torch")
    bound(FUNCTIONS[collective][0])[0]()  # the first call plans
    calls, results = zip(*map(bound, FUNCTIONS[collective]), strict=True)
    times_us = [statistics.median(timed_us(call, repeats)) for call in calls]
    torch.testing.assert_close(*results)
    return synth.torch.last_run(), *times_us


def row(everywhere: Everywhere, cluster: Path, collective: str, size_bytes: int, repeats: int) -> tuple:
    size_bytes //= 2 if collective == "alltoallv" else 1  # keeps the run short
    run, ours_us, gloo_us = everywhere(compare, str(cluster), collective, size_bytes, repeats)[0]
    predicted_us = run.time_us
    if collective == "alltoallv":  # at this effort the plan is the fast path's, which is what ran
        options = {"matrix": hot_matrix(size_bytes), "target": "torch", "effort": "low"}
        predicted_us = synth.plan(cluster, collective, **options).time_us
    return (
        f"{collective}, one hot receiver" if collective == "alltoallv" else collective,
        format_size(size_bytes),
        run.algorithm,
        run.slices,
        format_time(ours_us),
        format_time(gloo_us),
        f"{gloo_us / ours_us:.2f}x",
        format_time(predicted_us),
        f"{predicted_us / ours_us - 1:+.0%}",
    )


def training(rank: int, cluster: str | None) -> tuple[float, float]:
    """Nothing is forced: a plan serves once it has won its trial, in the first step."""
    synth.torch.configure()
    if cluster is None:
        return train(torch.device("cpu"), **MODEL)
    with redirect_stderr(io.StringIO()):
        synth.init(cluster, target="torch")
        result = train(torch.device("cpu"), **MODEL)
        synth.init(cluster, target="torch", intercept=False)
    return result


def training_row(everywhere: Everywhere, cluster: Path) -> tuple:
    (gloo_loss, gloo_s), (loss, ours_s) = (everywhere(training, each)[0] for each in (None, str(cluster)))
    torch.testing.assert_close(loss, gloo_loss, rtol=1e-5, atol=0)
    return cluster.stem, format_time(ours_s * 1e6), format_time(gloo_s * 1e6), f"{gloo_s / ours_s:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mbit", type=float, default=32, help="rate of a link between nodes (32)")
    parser.add_argument("--size", type=parse_size, default=8 << 20, help="message size (8MB)")
    parser.add_argument("--repeats", type=int, default=3, help="calls, of which the median counts (3)")
    parser.add_argument("--only", nargs="*", choices=FUNCTIONS, default=list(FUNCTIONS), help="collectives")
    options = parser.parse_args()
    with emulated() as (everywhere, folder):
        report(everywhere, folder, options)


def report(everywhere: Everywhere, folder: Path, options: argparse.Namespace) -> None:
    host = everywhere(probe)[0]
    print(
        f"{NODES} nodes of {PER_NODE} gloo ranks on {os.cpu_count()} cores, torch {torch.__version__}. "
        f"Measured for each rank: {host.link_gbs * 1e3:.0f} MB/s within its node, {host.memory_gbs:.1f} GB/s "
        f"in memory, {host.stage_us:.0f} us per batch and {host.message_us:.0f} us per send or receive."
    )
    before, steps = core_ticks(), []
    for slow in (False, True):
        mbits = [options.mbit * (SLOW_SHARE if slow and rank == SLOW_RANK else 1) for rank in range(RANKS)]
        shape_links(everywhere, mbits)
        cluster = folder / f"{'slow' if slow else 'healthy'}.toml"
        cluster.write_text(describe(options.mbit, host, SLOW_LINK * slow))
        but = f", but rank {SLOW_RANK}'s at {min(mbits):g} Mb/s" if slow else ""
        rows = (row(everywhere, cluster, name, options.size, options.repeats) for name in options.only)
        print_table(f"Links between nodes at {options.mbit:g} Mb/s{but}", COLUMNS, rows)
        steps.append(training_row(everywhere, cluster))
    title = "A step of the unedited FSDP2 program examples/train.py, of {layers} layers of width {width}"
    print_table(title.format(**MODEL), ("Cluster", "Under synth", "gloo", "Speed-up"), steps)
    idle, total = core_ticks() - before
    doubt = " The CPU was the limit: stop other work, or lower --mbit." if idle < total / 2 else ""
    print(f"\nThe cores were idle {idle / total:.0%} of the time.{doubt}")


if __name__ == "__main__":
    main()
