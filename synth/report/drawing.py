"""What all pictures share: one style, whatever the user's matplotlibrc says, and SVG that repeats."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import matplotlib.style
from matplotlib.figure import Figure

WIDTH_INCHES = 10.0
BLUE, ORANGE, GREEN, PURPLE, SKY, RED = "#0b63b6", "#d9820a", "#14916b", "#9457b0", "#56b4e9", "#d1242f"
INK, GREY, PALE = "#1f2328", "#6e7781", "#e4e8ec"

_STYLE = {
    "text.parse_math": False,  # a name with dollar signs is text
    "svg.fonttype": "none",
    "svg.hashsalt": "synth",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": INK,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.07,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": PALE,
    "legend.frameon": False,
}
_Arguments = ParamSpec("_Arguments")


def picture(draw: Callable[_Arguments, Figure]) -> Callable[_Arguments, str]:
    """Makes a function that draws a figure return an `<svg>` element."""

    @wraps(draw)
    def as_svg(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> str:
        stream = io.StringIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently")  # browsers have more
            unsigned = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            draw(*args, **kwargs).savefig(stream, format="svg", dpi=150, metadata=unsigned)
        svg = "<svg" + stream.getvalue().partition("<svg")[2]
        return re.sub(r"\n\s*", " ", re.sub(r'<g id="\w+_\d+"', "<g", svg))  # ids would repeat on a page

    return as_svg


def printable(text: str) -> str:
    """Without control characters, and without the surrogates that stand for odd bytes in a file's name."""
    return "".join(each if each.isprintable() else "\ufffd" for each in text)


def label(name: str, width: int = 28) -> str:
    """A name that fits in a picture. Its end is what tells it from others."""
    return printable(name if len(name) <= width else f"{name[: width // 3]}\u2026{name[-2 * width // 3 :]}")
