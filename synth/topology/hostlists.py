"""Slurm's host lists, such as `gpu-n[001-016,020],login1`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable

from synth.errors import InputError

MAX_HOSTS = 65_536

_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)$")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand_hosts(text: str, where: str) -> list[str]:
    """The names in order, with any repeats. `where` is the file and line, or the option, for messages."""
    names: list[str] = []
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise InputError(f"{where}: the brackets of {text[:60]!r} do not match. Is the list cut off?")
    for item in _ITEM.findall(text):
        if len(re.sub(r"\[.*?\]", "0", item)) > 255:
            raise InputError(f"{where}: the name {item[:40]!r}... is past the limit of 255 characters.")
        pieces = re.split(r"\[(.*?)\]", item, flags=re.DOTALL)
        brackets = [_ranges(piece, where) for piece in pieces[1::2]]
        if len(names) + math.prod(sum(len(r) for r, _ in ranges) for ranges in brackets) > MAX_HOSTS:
            raise InputError(
                f"{where}: {item[:60]!r} expands past the limit of {MAX_HOSTS:,} hosts. Narrow the range."
            )
        choices = [[piece] for piece in pieces]
        choices[1::2] = [[str(n).zfill(width) for r, width in ranges for n in r] for ranges in brackets]
        names += map("".join, itertools.product(*choices))
    return names


def compress_hosts(names: Iterable[str]) -> list[str]:
    """Host lists that expand to these names in this order: one for each stretch that differs in a number."""
    parts = (_NUMBERED.findall(name)[0] if _NUMBERED.match(name) else (name, "", "") for name in names)
    lists = []
    for (prefix, suffix, _), stretch in itertools.groupby(
        parts, key=lambda part: (part[0], part[2], not part[1])
    ):
        ranges: list[list[str]] = []
        for _, digits, _ in stretch:
            if not digits:
                lists.append(prefix)
            elif ranges and str(int(ranges[-1][-1]) + 1).zfill(len(ranges[-1][0])) == digits:
                ranges[-1][1:] = [digits]
            else:
                ranges.append([digits])
        if numbers := ",".join(map("-".join, ranges)):
            lists.append(prefix + (numbers if numbers.isdigit() else f"[{numbers}]") + suffix)
    return lists


def ranks_text(ranks: Iterable[int]) -> str:
    """Such as `0-3,8`."""
    return ",".join(compress_hosts(map(str, ranks))).strip("[]")


def natural_order(name: str) -> list[tuple[str, int, str]]:
    """A sort key that puts `n9` before `n10`."""
    return [(text, len(n.lstrip("0")), n.lstrip("0")) for text, n in re.findall(r"([^0-9]*)([0-9]*)", name)]


def _ranges(text: str, where: str) -> list[tuple[range, int]]:
    """Each range in a pair of brackets, with the width that its numbers are padded to."""
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"{where}: cannot read the range {part[:40]!r}. Write it as in n[01-16,20].")
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges
