"""The kernel's host build under `torch.distributed`, beside gloo and Open MPI, on 2 ranks of this machine.

All three run in the same two processes, on the same tensors, and take turns. Needs Open MPI.
"""

import ctypes
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch
import torch.distributed as dist
from measure import print_details, print_table

import synth
from synth.torch import interception
from synth.units import format_size

RANKS, TURNS, TURN_S = 2, 5, 0.04
SIZES = 1 << 10, 16 << 10, 256 << 10, 1 << 20, 4 << 20, 64 << 20
COLLECTIVES = "allreduce", "allgather", "reducescatter", "alltoall"


def calls_of(mpi, collective, size_bytes):
    """By torch.distributed and by MPI, and their output and input."""
    world, single, add = (
        ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}"))
        for name in ("comm_world", "float", "op_sum")
    )
    count = size_bytes // 4 // RANKS
    whole, other, share = torch.ones(RANKS * count), torch.ones(RANKS * count), torch.ones(count)
    at_whole, at_other, at_share = (ctypes.c_void_p(each.data_ptr()) for each in (whole, other, share))
    in_place = ctypes.c_void_p(1)
    return {
        "allreduce": (
            partial(dist.all_reduce, whole),
            partial(mpi.MPI_Allreduce, in_place, at_whole, RANKS * count, single, add, world),
            (whole, whole),
        ),
        "allgather": (
            partial(dist.all_gather_single, whole, share),
            partial(mpi.MPI_Allgather, at_share, count, single, at_whole, count, single, world),
            (whole, share),
        ),
        "reducescatter": (
            partial(dist.reduce_scatter_single, share, whole),
            partial(mpi.MPI_Reduce_scatter_block, at_whole, at_share, count, single, add, world),
            (share, whole),
        ),
        "alltoall": (
            partial(dist.all_to_all_single, other, whole),
            partial(mpi.MPI_Alltoall, at_whole, count, single, at_other, count, single, world),
            (other, whole),
        ),
    }[collective]


def each_us(call, repeats):
    call()  # lines the ranks up
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats * 1e6


def slowest(values):
    dist.group.WORLD._get_backend(torch.device("cpu")).allreduce(
        [values := torch.tensor(values)], dist.ReduceOp.MAX
    ).wait()
    return values.tolist()


def row(mpi, collective, size_bytes):
    by_torch, by_mpi, (output, input) = calls_of(mpi, collective, size_bytes)
    spare = torch.empty(size_bytes // 4), torch.ones(size_bytes // 4)
    copy = partial(ctypes.memmove, spare[0].data_ptr(), spare[1].data_ptr(), size_bytes)
    times_us, results = [], []
    for turn in range(TURNS + 1):
        times_us.append([])
        for number, (call, is_ours) in enumerate(
            [(by_torch, True), (by_torch, False), (by_mpi, False), (copy, False)]
        ):
            os.environ["SYNTH_INTERCEPT"] = "1" * is_ours
            interception.install()
            input.copy_(torch.arange(len(input)) % 251 + dist.get_rank())
            call()
            assert not is_ours or synth.torch.last_run().algorithm != "torch", "the kernel lost its trial"
            results += [output.clone()] * (turn == 0 and call is not copy)
            input.zero_()
            repeats = max(2, int(TURN_S * 1e6 / times_us[0][number])) if turn else 2
            times_us[-1] += slowest([each_us(call, repeats)])
    assert all(torch.equal(result, results[0]) for result in results)
    ours_us, gloo_us, mpi_us, copy_us = map(statistics.median, zip(*times_us[1:], strict=True))
    moved = (input.nbytes + output.nbytes) / (2 * size_bytes)
    times = (f"{each:,.1f}" for each in (ours_us, gloo_us, mpi_us))
    ratios = f"{gloo_us / ours_us:.1f}x", f"{mpi_us / ours_us:.2f}x", f"{moved * copy_us / ours_us:.0%}"
    return collective, format_size(size_bytes), *times, *ratios


def in_rank(folder):
    mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    mpi.MPI_Init(None, None)
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    torch.set_num_threads(1)
    synth.init(synth.cluster("ndv4", ranks=range(RANKS)), target="kernel")
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    rows = [row(mpi, collective, size) for collective in sys.argv[2:] or COLLECTIVES for size in SIZES]
    if rank == 0:
        header = (
            "Collective",
            "Size",
            "Kernel, us",
            "gloo",
            "Open MPI",
            "Over gloo",
            "Over MPI",
            "Of the copy rate",
        )
        print_details(f"float32 on {RANKS} ranks", header, rows)
        shown = [[f"{row[5]}, {row[6]}" for row in rows[at :: len(SIZES)]] for at in range(len(SIZES))]
        print_table(
            f"Speed-up over gloo, and over Open MPI: float32 on {RANKS} ranks",
            ("Size", *(sys.argv[2:] or COLLECTIVES)),
            ((format_size(size), *cells) for size, cells in zip(SIZES, shown, strict=True)),
        )
    mpi.MPI_Finalize()


if __name__ == "__main__":
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        in_rank(sys.argv[1])
    elif not shutil.which("mpirun"):
        sys.exit("This benchmark needs Open MPI: Debian's openmpi-bin.")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            local = (
                "--mca",
                "btl",
                "self,vader",
                "--mca",
                "oob_tcp_if_include",
                "lo",
                "--mca",
                "plm",
                "isolated",
            )
            command = (
                "mpirun",
                "--allow-run-as-root",
                "--bind-to",
                "none",
                *local,
                "-n",
                str(RANKS),
                sys.executable,
                __file__,
            )
            environment = {"SYNTH_CACHE_DIR": scratch, **os.environ, "GLOO_SOCKET_IFNAME": "lo"}
            sys.exit(subprocess.run([*command, scratch, *sys.argv[1:]], env=environment).returncode)
