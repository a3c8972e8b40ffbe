"""The runtimes' hand-written lexer, which takes much less than XML, and what to say of the rest."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple, NoReturn
from xml.parsers import expat

from synth.errors import InputError
from synth.files import decode_text
from synth.targets.call import Finding, LoaderError
from synth.targets.msccl.program import Op

STEP_ATTRIBUTES = ("s", "type", "srcbuf", "srcoff", "dstbuf", "dstoff", "cnt", "depid", "deps", "hasdep")
STEP_WORDS = {
    "type": tuple(op.name.lower() for op in Op),
    "srcbuf": ("i", "o", "s"),
    "dstbuf": ("i", "o", "s"),
    "hasdep": ("0", "1"),
}
PLAIN_STEPS = "plain steps"
"""The name of a tag that stands for a run of steps in the usual spelling, as nearly all of a file is."""

_PLAIN_STEP = "<step" + "".join(
    f' {name}="(?:{"|".join(STEP_WORDS.get(name, ("-?[1-9][0-9]{0,8}+", "0")))})"' for name in STEP_ATTRIBUTES
)
# Every space in a tag uses up one of 16 attribute slots.
_TOKEN = re.compile(
    rb"[ \r\n]*+(?:(?P<steps>(?:" + _PLAIN_STEP.encode() + rb" ?/>[ \r\n]*+){1,4096}+)"
    rb'|<(?P<open>[\w.:-]++)(?P<attributes>(?: (?:[\w.:-]++="[^"&]{0,255}+")?+){0,16}+)(?P<empty>/?)>'
    rb"|</(?P<close>[\w.:-]++)>|<!--(?=[^=]{0,250}?[ \r\n/>]).*?-->|(?P<end>\Z))",
    re.DOTALL,
)
_ATTRIBUTE = re.compile(r'([\w.:-]+)="([^"]*)"')
_OBSTACLES = (
    (rb"\xef\xbb\xbf", "a byte order mark. Save the file as plain UTF-8"),
    (rb"\xff\xfe|\xfe\xff|\x00|<\x00", "UTF-16. Save the file as plain UTF-8"),
    (rb"<\?", "an <?xml?> declaration. Delete it"),
    (rb"(?:<[^>]*)?\t", "a tab. Use spaces"),
    (rb"<!--", "a comment with = in its first word. Begin comments with a space"),
    (rb"<[^>]*[\r\n]", "a line break inside a tag. Keep each tag on one line"),
    (rb"<[^>]*= *'", "a value in single quotes. Use double quotes"),
    (rb"<[^>]*(?: =|= )", "a space beside =. Remove it"),
    (rb'<[^>]*="[^"]{256}', "a value of more than 255 characters. Shorten it"),
    (rb"<\w", "a tag with more than 16 attributes and surplus spaces. Remove some"),
    (rb"", "anything but elements and comments. Remove it"),
)


class Tag(NamedTuple):
    """The start of an element."""

    parents: tuple[str, ...]
    name: str
    text: bytes  # its attributes, or the steps that `PLAIN_STEPS` stands for
    position: int

    def attributes(self) -> dict[str, str]:
        """The loader takes the first of two attributes with one name."""
        return dict(reversed(_ATTRIBUTE.findall(self.text.decode(errors="replace"))))


def tags(content: bytes, source: str) -> Iterator[Tag]:
    """The elements of a file in document order."""
    parents: tuple[str, ...] = ()
    position = 0
    while token := _TOKEN.match(content, position):
        if token["end"] is not None:
            if parents:
                _malformed(source, f"it ends inside <{parents[-1][:40]}>")
            return
        if token["steps"]:
            yield Tag(parents, PLAIN_STEPS, token["steps"], token.start("steps"))
        elif token["open"]:
            yield Tag(parents, token["open"].decode(), token["attributes"], token.start("open"))
            parents += () if token["empty"] else (token["open"].decode(),)
            if len(parents) > 32:
                _malformed(source, "its elements nest more than 32 deep")
        elif token["close"]:
            if parents[-1:] != (token["close"].decode(),):
                _malformed(source, f"the end tag in line {line_of(content, token.end())} has no start tag")
            parents = parents[:-1]
        position = token.end()
    rest = content[position : position + 4096].lstrip(b" \r\n")
    obstacle = next(words for pattern, words in _OBSTACLES if re.match(pattern, rest))
    line = line_of(content, content.find(rest[:1], position))
    refuse(content, source, Finding("lexer", f"line {line}: the runtime cannot read {obstacle}."))


def line_of(content: bytes, position: int) -> int:
    return content.count(b"\n", 0, position) + 1


def refuse(content: bytes, source: str, finding: Finding) -> NoReturn:
    """Raise the finding as a fault of the plan, unless the file is not even plain, well-formed XML."""

    def entities(*_: object) -> NoReturn:
        raise InputError(f"{source} has a DOCTYPE or entities, which no runtime decodes. Write them out.")

    if b"&" in content and re.search(rb'="[^"]{0,255}&#?\w{1,40};', content):
        entities()
    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = entities
    try:
        parser.Parse(decode_text(content), True)
    except expat.ExpatError as error:
        _malformed(source, str(error))
    raise LoaderError(source, finding)


def _malformed(source: str, reason: str) -> NoReturn:
    raise InputError(f"{source} is truncated or not XML: {reason}. Copy or write the file again.")
