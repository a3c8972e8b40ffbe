"""HTML in which every string is text unless it is an `Html`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from synth.report.drawing import printable

MAX_ROWS = 24

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: only light }
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 60rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: .2rem }
h2 { margin-top: 2.5rem; padding-bottom: .2rem; border-bottom: 1px solid #d0d7de }
h3 { margin: 1.8rem 0 .4rem }
header { margin: 1rem 0; padding: .1rem 1rem; background: #f0f6fc; border-left: 4px solid #0b63b6 }
header strong { font-size: 1.15rem }
nav a { margin-right: 1.2rem; color: #0b63b6; display: inline-block }
aside { margin: 1rem 0; padding: .1rem 1rem; background: #fff8e5; border-left: 4px solid #d9820a }
div { margin: .8rem 0; overflow-x: auto }
figure { margin: .8rem 0; break-inside: avoid }
svg { width: 100%; min-width: 40rem; height: auto }
figcaption, caption, footer { color: #59636e; font-size: .87rem }
caption { caption-side: bottom; text-align: left }
footer { margin-top: 3rem }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums;
        width: max-content; max-width: max(100%, 46rem) }
th, td { padding: .2rem 1.6rem .2rem 0; text-align: left; vertical-align: top; min-width: 4rem;
         border-bottom: 1px solid #d8dee4; overflow-wrap: normal }
"""


class Html(str):
    """Markup, which is not escaped again."""


def tag(name: str, *children: object, **attributes: str) -> Html:
    opening = name + "".join(f' {key}="{escape(printable(value))}"' for key, value in attributes.items())
    inside = "".join(each if isinstance(each, Html) else escape(printable(str(each))) for each in children)
    return Html(f"<{opening}>{inside}</{name}>\n")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], most: int = MAX_ROWS) -> Html:
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    caption = [tag("caption", f"and {len(lines) - most:,} more")] * (len(lines) > most)
    heading = [tag("tr", *(tag("th", cell) for cell in header))] * bool(header)
    return tag("div", tag("table", *caption, *heading, *lines[:most])) if lines else Html()


def figure(svg: str, caption: str) -> Html:
    return tag("figure", tag("div", Html(svg)), tag("figcaption", caption))


def document(title: str, *body: Html) -> str:
    """The policy keeps the browser from fetching or running anything."""
    head = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
    )
    parts = tag("head", head, tag("title", title), tag("style", Html(_STYLE))), tag("body", *body)
    return "<!DOCTYPE html>\n" + tag("html", *parts, lang="en")
