"""A program as the XML that its runtime loads, written rank by rank."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from synth.arrays import Ints
from synth.targets.msccl.limits import size_ratio
from synth.targets.msccl.program import Op, Program

_NAME_LENGTH = 63  # what the legacy loader keeps


def write_program(program: Program, stream: BinaryIO) -> None:
    """Write without checking anything: `verify_program` does that."""
    attributes = " ".join(f'{name}="{value}"' for name, value in _header(program).items())
    stream.write(f"<algo {attributes}>\n".encode())
    stream.writelines(_gpus(program))
    stream.write(b"</algo>\n")


def _header(program: Program) -> dict[str, object]:
    limits, ratio = program.limits, size_ratio(program.kind, program.ranks)
    # The loaders decode no entities, so a name is cut down to characters that need none.
    name = re.sub(r"[^\w.,:+()-]+", "_", program.name, flags=re.ASCII)[:_NAME_LENGTH]
    header: dict[str, object] = {
        "name": "2D_" if name == "2D" else name,  # the legacy runtime runs its own code for that name
        "proto": program.protocol,
        "nchannels": program.channels,
        "nchunksperloop": program.chunks,
        "ngpus": program.ranks,
        "coll": limits.collectives.get(program.kind, program.kind),
        "inplace": int(program.in_place),
        "outofplace": int(program.out_of_place),
        "minBytes": -(-program.min_bytes // ratio),
        "maxBytes": 0 if program.max_bytes is None else program.max_bytes // ratio + limits.legacy,
    }
    # The runtimes skip attributes that they do not know. These two are for our own reader.
    if program.target != "msccl":
        header["target"] = program.target
    if program.kind.rooted and program.root is not None:
        header["root"] = program.root
    return header


def _gpus(program: Program) -> Iterator[bytes]:
    """Steps are records of fields padded with NUL, which one pass over each rank's text removes."""
    blocks = program.blocks
    first_step = program.first_step.tolist()
    first_block = program.first_block.tolist()
    tags = zip(
        blocks.id.tolist(), blocks.send.tolist(), blocks.recv.tolist(), blocks.channel.tolist(), strict=True
    )
    fields = _step_fields(program)
    record = np.dtype([("", texts.dtype) for _, _, texts in fields])
    for rank, declared in enumerate(program.buffer_chunks.tolist()):
        start, stop = first_step[first_block[rank]], first_step[first_block[rank + 1]]
        records = np.empty(stop - start, record)
        for name, (column, values, texts) in zip(record.names or (), fields, strict=True):
            records[name] = texts[np.searchsorted(values, column[start:stop])]
        parts = [b'  <gpu id="%d" i_chunks="%d" o_chunks="%d" s_chunks="%d">\n' % (rank, *declared)]
        for block in range(first_block[rank], first_block[rank + 1]):
            parts += (
                b'    <tb id="%d" send="%d" recv="%d" chan="%d">\n' % next(tags),
                records[first_step[block] - start : first_step[block + 1] - start].tobytes(),
                b"    </tb>\n",
            )
        yield b"".join([*parts, b"  </gpu>\n"]).translate(None, b"\0")


def _step_fields(program: Program) -> list[tuple[Ints, Ints, NDArray[np.bytes_]]]:
    """For each attribute of a step: its column, the values that occur, and their text."""
    steps = program.steps
    layout: list[tuple[str, Ints, Callable[[int], object]]] = [
        ('      <step s="{}"', steps.index, int),
        (' type="{}"', steps.op, lambda op: Op(op).name.lower()),
        (' srcbuf="{}"', steps.src_buffer, "ios".__getitem__),
        (' srcoff="{}"', steps.src_offset, int),
        (' dstbuf="{}"', steps.dst_buffer, "ios".__getitem__),
        (' dstoff="{}"', steps.dst_offset, int),
        (' cnt="{}"', steps.count, int),
        (' depid="{}"', steps.wait_block, int),
        (' deps="{}"', steps.wait_step, int),
        (' hasdep="{}"/>\n', steps.signals.astype(np.int8), int),
    ]
    fields = []
    for template, column, spell in layout:
        values = np.unique(column)
        fields.append((column, values, np.array([template.format(spell(v)) for v in values.tolist()], "S")))
    return fields
