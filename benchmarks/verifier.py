"""CPU time and peak memory of verifying, writing and reading large XML plans.

The plans are two-level ring allreduces on a grid of ranks, in place and on 23 channels. They are hard
on the verifier: counts are large, chains are deep, and steps are cut into several transfers.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import synth
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.targets.msccl.program import NONE, Blocks, Op, Program, Steps
from synth.targets.msccl.verifier import verify_program
from synth.targets.msccl.writer import write_program

CHANNELS = 23
GRIDS = {"64": (8, 8), "512": (16, 32), "1024": (32, 32)}


def ring(size, place, first, count, sums, wait_block, wait_step):
    """Columns [rank, step]: op, offset, count, wait and signal of a reduce-scatter or an allgather."""
    hop = np.arange(size)
    op = np.select([hop == 0, hop == size - 1], [Op.S, Op.RRC if sums else Op.R], Op.RRS if sums else Op.RCS)
    offset = first[:, None] + (place[:, None] - hop - sums) % size * count
    waits = (hop == 0) & (wait_block != NONE)
    columns = (
        op,
        offset,
        count,
        np.where(waits, wait_block, NONE),
        np.where(waits, wait_step, NONE),
        hop == size - 1,
    )
    return np.array(np.broadcast_arrays(*columns), np.int16)


def grid_allreduce(rows, columns):
    ranks = rows * columns
    row, column = np.divmod(np.arange(ranks), columns)
    along = [row * columns + (column + turn) % columns for turn in (1, -1)]
    down = [(row + turn) % rows * columns + column for turn in (1, -1)]
    stages, peers = [], []
    for channel in range(CHANNELS):
        first, block = np.full(ranks, channel * ranks), 3 * channel
        stages += [
            ring(columns, column, first, rows, True, NONE, NONE),
            ring(rows, row, first + column * rows, 1, True, block, columns - 1),
            ring(rows, row, first + column * rows, 1, False, NONE, NONE),
            ring(columns, column, first, rows, False, block + 1, 2 * rows - 1),
        ]
        peers += [(*along, row * 0 + channel), (*down, row * 0 + channel), (*along[::-1], row * 0 + channel)]
        stages[-1][1] = first[:, None] + (column[:, None] + np.arange(columns)) % columns * rows
    op, offset, count, wait_block, wait_step, signals = np.concatenate(stages, axis=2).reshape(6, -1)
    blocks = Blocks(np.arange(ranks).repeat(3 * CHANNELS), *np.transpose(peers, (1, 2, 0)).reshape(3, -1))
    block = np.arange(len(blocks), dtype=np.int32).repeat([columns, 2 * rows, columns] * CHANNELS * ranks)
    steps = Steps(block, op, op * 0, offset, op * 0, offset, count, wait_block, wait_step, signals != 0)
    chunks = ranks * CHANNELS
    declared = np.tile([chunks, chunks, 0], (ranks, 1))
    return Program(
        "grid", "msccl", Kind.ALLREDUCE, Protocol.LL, ranks, CHANNELS, chunks, True, False, chunks,
        chunks * (4 << 10), declared, blocks, steps,
    )  # fmt: skip


def timed(work):
    start = time.process_time()
    work()
    return f"{time.process_time() - start:.2f} s"


def row(ranks):
    program = grid_allreduce(*GRIDS[ranks])
    findings, verdicts = [], []
    with tempfile.TemporaryDirectory() as folder, Path(folder, "plan.xml").open("wb", buffering=0) as stream:
        cells = [ranks, f"{len(program.steps):,}"]
        cells.append(timed(lambda: findings.extend(verify_program(program, same_bits=True))))
        cells.append(timed(lambda: write_program(program, stream)))
        cells.append(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")
        cells.append(timed(lambda: verdicts.append(synth.verify(stream.name))))
    assert not findings and verdicts[0].ok, findings
    print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in GRIDS:
        row(sys.argv[1])
    else:
        print(
            "| GPUs | Steps | Verify | Write | Peak memory | Read and verify |\n" + "|---" * 6 + "|",
            flush=True,
        )
        for ranks in GRIDS:  # a process each, for its own peak
            subprocess.run([sys.executable, __file__, ranks], check=True)
