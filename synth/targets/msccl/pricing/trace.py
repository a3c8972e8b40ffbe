"""Writes a timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from synth.files import StrPath, replacing
from synth.targets.msccl.pricing.simulator import Simulation
from synth.targets.msccl.program import Op


def write_trace(timeline: Simulation, path: StrPath) -> None:
    """A process for each rank, a thread for each block, and a slice for each step. Gaps are waits."""
    with replacing(path) as stream:
        stream.write(b'{"displayTimeUnit":"ns","traceEvents":[\n')
        for index, event in enumerate(_events(timeline)):
            stream.write((b",\n" if index else b"") + msgspec.json.encode(event))
        stream.write(b"\n]}\n")


def _events(timeline: Simulation) -> Iterator[dict[str, object]]:
    blocks, steps = timeline.program.blocks, timeline.program.steps
    # Perfetto keeps id 0 for the idle task, and takes thread ids to be unique across processes.
    tracks = [{"pid": rank + 1, "tid": row + 1} for row, rank in enumerate(blocks.rank.tolist())]
    for rank in range(timeline.program.ranks):
        yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
    for row, track in enumerate(tracks):
        name = f"block {blocks.id[row]} {blocks.peers_text(row)}".strip()
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": name}}
        yield {"ph": "X", "name": "launch", **track, "ts": 0, "dur": round(timeline.launch_us, 3)}
    times = timeline.step, timeline.iteration, timeline.start_us.round(3), timeline.end_us.round(3)
    for step, iteration, start_us, end_us in zip(*(column.tolist() for column in times), strict=True):
        if steps.op[step] != Op.NOP:
            yield {
                "ph": "X",
                "name": Op(steps.op[step]).name.lower(),
                **tracks[steps.block[step]],
                "ts": start_us,
                "dur": round(end_us - start_us, 3),
                "args": {
                    "step": int(steps.index[step]),
                    "iteration": iteration,
                    "chunks": int(steps.count[step]),
                },
            }
