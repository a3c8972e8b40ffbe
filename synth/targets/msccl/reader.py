"""Anyone's MSCCL XML as a program, read as its runtime's loader reads it."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from synth.arrays import Ints, positions_within
from synth.errors import InputError, unknown_name
from synth.files import StrPath, read_bytes
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.targets.call import Finding
from synth.targets.msccl.lexer import PLAIN_STEPS, STEP_ATTRIBUTES, STEP_WORDS, Tag, line_of, refuse, tags
from synth.targets.msccl.limits import LIMITS, Limits, size_ratio
from synth.targets.msccl.program import Blocks, Program, Steps
from synth.targets.plan_file import MAX_FILE_BYTES

_BATCH_BYTES = 1 << 20
_ALGO = re.compile(rb"<\0?a\0?l\0?g\0?o")  # in UTF-16 too
_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,18}")
_LEGACY_DEFAULTS = {"minBytes": "0", "maxBytes": str(128 << 20), "nthreads": "0"}


def read_program(path: StrPath, target: str | None = None) -> Program:
    """The program in a file, which may be gzipped. It is not verified yet.

    Raises `InputError` for what is not plain XML, and `LoaderError` for XML that the runtime refuses.
    """
    return parse_program(read_bytes(path, MAX_FILE_BYTES), str(path), target)


def named_runtime(content: bytes, source: str, default: str) -> str | None:
    """The runtime that the file names, or else `default`. None if it has no <algo>."""
    first = next(tags(content, source), None) if _ALGO.search(content) else None
    named = first and first.attributes().get("target")
    return first and (named if named in LIMITS else default)


def parse_program(content: bytes, source: str, target: str | None = None) -> Program:
    """Without a `target`, the runtime is the one that the file names."""
    if target is not None and target not in LIMITS:
        raise unknown_name("target for XML", target, LIMITS)
    elements = tags(content, source)
    first = next(elements, None) if _ALGO.search(content) else None
    if first is None:
        raise InputError(f"{source} holds no plan: it is not XML with an <algo>. Check the path.")
    algo = _Element(content, source, first, first.attributes())
    if first.name != "algo":
        algo.fail("<algo> must be the first element")
    header = _header(algo, LIMITS[target or named_runtime(content, source, "msccl") or ""])
    body = _Body(content, source, header["ranks"])
    for tag in elements:
        body.add(tag)
    return Program(**header, **body.columns())


@dataclass(frozen=True)
class _Element:
    """Reads the attributes of one element, and refuses those that the loader would misread."""

    content: bytes
    source: str
    tag: Tag
    attributes: dict[str, str]
    rank: int | None = None
    block: int | None = None
    step: int | None = None

    def fail(self, problem: str) -> NoReturn:
        message = f"line {line_of(self.content, self.tag.position)}: {problem}."
        refuse(self.content, self.source, Finding("loader", message, self.rank, self.block, self.step))

    def text(self, name: str) -> str:
        if name not in self.attributes:
            self.fail(f"<{self.tag.name}> lacks the attribute {name}")
        return self.attributes[name]

    def word(self, name: str, words: Collection[str]) -> str:
        if self.text(name) not in words:
            self.fail(f"{name}={self.text(name)[:40]!r} is none of {', '.join(words)}")
        return self.text(name)

    def number(self, name: str, low: int = -999_999_999, high: int = 999_999_999) -> int:
        text = self.text(name)
        if not _DECIMAL.fullmatch(text):
            self.fail(f"{name}={text[:40]!r} is no plain decimal (the loader reads 010 as 8, and 1MB as 1)")
        if not low <= int(text) <= high:
            self.fail(f"{name}={text} is outside {low} to {high}")
        return int(text)


def _header(algo: _Element, limits: Limits) -> dict[str, Any]:
    kind, ranks = _kind(algo, limits), algo.number("ngpus", 1, limits.ranks)
    in_place = algo.word("inplace", ("0", "1")) == "1"
    if limits.legacy:
        algo.attributes.update(_LEGACY_DEFAULTS | algo.attributes)
        in_place &= kind is not Kind.ALLTOALL  # its flag is not tested, and calls in place are refused
        if algo.number("nthreads", 0) % 32:
            algo.fail("nthreads is no multiple of 32")
    for name in () if limits.legacy else ("outofplace", "minBytes", "maxBytes"):
        if name not in algo.attributes:
            algo.fail(f"<algo> lacks {name}, which crashes {limits.target}. Add it, or use msccl-legacy")
    low, high = (algo.number(name, 0, (1 << 63) - 1) for name in ("minBytes", "maxBytes"))
    ratio = size_ratio(kind, ranks)
    return {
        "name": algo.text("name") if limits.legacy else algo.attributes.get("name", ""),
        "target": limits.target,
        "kind": kind,
        "protocol": Protocol(algo.word("proto", list(Protocol))),
        "ranks": ranks,
        "channels": algo.number("nchannels", 1),
        "chunks": algo.number("nchunksperloop", 1),
        "in_place": in_place,
        "out_of_place": not in_place if limits.legacy else algo.word("outofplace", ("0", "1")) == "1",
        "min_bytes": low * ratio,
        "max_bytes": (high - limits.legacy) * ratio if high or limits.legacy else None,
        "root": algo.number("root", 0, ranks - 1) if kind.rooted and "root" in algo.attributes else None,
    }


def _kind(algo: _Element, limits: Limits) -> Kind:
    kinds = {spelling: kind for kind, spelling in limits.collectives.items()}
    if algo.text("coll") in (("custom",) if limits.legacy else ("send", "recv")):
        raise InputError(
            f"{algo.source} has coll={algo.text('coll')!r}, which does not say what it should compute. "
            f"Name one of {', '.join(kinds)}."
        )
    return kinds[algo.word("coll", kinds)]


class _Body:
    """Gathers ranks, blocks and steps in document order."""

    def __init__(self, content: bytes, source: str, ranks: int) -> None:
        self.content, self.source, self.ranks = content, source, ranks
        self.declared: dict[int, list[int]] = {}
        self.blocks: list[tuple[int, ...]] = []  # rank, id, send, recv, channel
        self.lengths: list[int] = []
        self.rank = 0
        self.texts: list[bytes] = []
        self.text_bytes = 0
        self.tables: list[Ints] = []

    def add(self, tag: Tag) -> None:
        if tag.parents == ("algo", "gpu", "tb") and tag.name == PLAIN_STEPS:
            self._add_steps(tag.text)
        elif tag.parents == ("algo", "gpu", "tb") and tag.name == "step":
            step = self._element(tag, *self.blocks[-1][:2], self.lengths[-1])
            values = (
                step.word(n, STEP_WORDS[n]) if n in STEP_WORDS else step.number(n) for n in STEP_ATTRIBUTES
            )
            self._add_steps(("<" + "".join(f'"{value}"' for value in values)).encode())
        elif tag.parents == ("algo", "gpu") and tag.name == "tb":
            tb = self._element(tag, self.rank)
            self.blocks.append((self.rank, *(tb.number(name) for name in ("id", "send", "recv", "chan"))))
            self.lengths.append(0)
        elif tag.parents == ("algo",) and tag.name == "gpu":
            gpu = self._element(tag)
            self.rank = gpu.number("id", 0, self.ranks - 1)
            if self.rank in self.declared:
                gpu.fail(f"gpu {self.rank} appears twice")
            self.declared[self.rank] = [gpu.number(f"{buffer}_chunks", 0) for buffer in "ios"]
        elif tag.parents == ("algo", "gpu", "tb", "step"):
            self._element(tag, *self.blocks[-1][:2], self.lengths[-1] - 1).fail(
                "a child of <step> crashes the loader"
            )
        elif not tag.parents:
            self._element(tag).fail("an element follows </algo>")

    def columns(self) -> dict[str, Any]:
        """Blocks may stand in any order in the file. Steps run in the order in which they stand."""
        self._decode()
        for rank in sorted(set(range(self.ranks)) - set(self.declared)):
            self._fail("there is no <gpu> element for this rank", rank)
        table, lengths = np.array(self.blocks, np.int32).reshape(-1, 5), np.array(self.lengths, np.int64)
        order = np.lexsort((table[:, 1], table[:, 0]))
        rank_of_block, block_id, *peers = table[order].T.copy()
        blocks = Blocks(rank_of_block, *peers)
        for row in np.flatnonzero(block_id != blocks.id):
            problem = "block ids must be 0, 1, 2, ... without gap or repeat"
            self._fail(problem, int(blocks.rank[row]), int(block_id[row]))
        index = positions_within(lengths[order])
        rows = np.repeat((np.cumsum(lengths) - lengths)[order], lengths[order]) + index
        block = np.repeat(np.arange(len(blocks), dtype=np.int32), lengths[order])
        number, *fields, signals = (np.concatenate(parts)[rows] for parts in zip(*self.tables, strict=True))
        for row in np.flatnonzero(number != index):
            problem = f"it is numbered {number[row]}, but the runtime numbers steps as they stand"
            self._fail(problem, int(blocks.rank[block[row]]), int(block_id[block[row]]), int(index[row]))
        declared = np.array([self.declared[rank] for rank in range(self.ranks)])
        return {"buffer_chunks": declared, "blocks": blocks, "steps": Steps(block, *fields, signals != 0)}  # type: ignore[call-arg]

    def _element(self, tag: Tag, *place: int) -> _Element:
        return _Element(self.content, self.source, tag, tag.attributes(), *place)

    def _fail(self, problem: str, rank: int, block: int | None = None, step: int | None = None) -> NoReturn:
        refuse(self.content, self.source, Finding("loader", f"{problem}.", rank, block, step))

    def _add_steps(self, text: bytes) -> None:
        self.texts.append(text)
        self.lengths[-1] += text.count(b"<")
        self.text_bytes += len(text)
        if self.text_bytes > _BATCH_BYTES:
            self._decode()

    def _decode(self) -> None:
        """Turn the text of the steps, in which every quoted value is known to be valid, into columns."""
        text = np.frombuffer(b"".join(self.texts), np.uint8)
        quotes = np.flatnonzero(text == ord('"')).reshape(-1, len(STEP_ATTRIBUTES), 2)
        table = np.empty((len(STEP_ATTRIBUTES), len(quotes)), np.int32)
        for column, name in enumerate(STEP_ATTRIBUTES):
            start, stop = quotes[:, column, 0] + 1, quotes[:, column, 1]
            if name in STEP_WORDS:
                codes = np.array([int.from_bytes(word.encode()) for word in STEP_WORDS[name]])
                order = np.argsort(codes)
                table[column] = order[np.searchsorted(codes[order], _digits(text, start, stop, 256, 0))]
            else:
                negative = text[start] == ord("-")
                table[column] = _digits(text, start + negative, stop, 10, ord("0")) * (1 - 2 * negative)
        self.tables.append(table)
        self.texts, self.text_bytes = [], 0


def _digits(text: Ints, start: Ints, stop: Ints, base: int, zero: int) -> Ints:
    """The number that each stretch of the text spells."""
    number = np.zeros(len(start), np.int64)
    for place in range(int((stop - start).max(initial=0)), 0, -1):
        number = number * base + np.where(stop - place >= start, text[stop - place] - zero, 0)
    return number
