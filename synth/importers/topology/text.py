"""Text as it comes out of a terminal, a log or a web page."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from synth.errors import InputError

# Pasting drops or spells out the escape character, and leaves the rest of an underline code.
_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|\\e|\\033|\\x1b|\ufffd|\u241b)\[[0-9;?]{0,20}[A-Za-z]|\[[014]m|[\ufeff\u200b\0]"
)
_LABEL = re.compile(r"^(?:[\w.\[\]-]+:|[0-9-]{10}T\S+)\s+(?=(?:GPU|NIC|mlx[0-9]_)[0-9]+\s)")
_SPACES = re.compile(r"[^\S\n\t ]")


@dataclass(frozen=True)
class Text:
    name: str  # the file or the command
    content: str

    @property
    def lines(self) -> list[str]:
        return self.content.split("\n")

    def where(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.where(line)}: {message}")

    def line_at(self, offset: int) -> int:
        return self.content.count("\n", 0, offset) + 1


def without_escapes(content: str) -> str:
    return _ESCAPES.sub("", content)


def cleaned(name: str, content: str) -> Text:
    """Without terminal codes and odd spaces. Every line keeps its number."""
    return Text(name, _SPACES.sub(" ", without_escapes(content)))


def table_lines(text: Text) -> list[str]:
    """Each line without its indentation, quotation marks, Markdown rules, time, or label of srun or pdsh."""
    return [_LABEL.sub("", line.replace("|", " ").lstrip("># \t")).rstrip() for line in text.lines]


def some(names: Sequence[str]) -> str:
    """A list that fits in a sentence."""
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
