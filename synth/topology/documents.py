"""Reading and writing cluster and node files, with errors that name the file and the line."""

from __future__ import annotations

import re
import tomllib
import typing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from synth import files
from synth.errors import InputError, TopologyError, unknown_name
from synth.files import StrPath
from synth.topology.schema import FORMAT, MAX_FILE_BYTES, Description, Node, Table

_Table = TypeVar("_Table", bound=Table)
_CLUSTER_KEYS = ("nodes", "hosts", "ranks", "assumptions", "fabric", "faults")


class WordError(TopologyError):
    """A fault in a description, with the word that leads to its line in the file."""

    def __init__(self, message: str, word: str = "") -> None:
        super().__init__(message)
        self.word = word


def unknown(what: str, name: str, known: Iterable[str]) -> WordError:
    return WordError(str(unknown_name(what, name, known)), name)


@contextmanager
def about(word: object) -> Iterator[None]:
    """Blames `word` for any bad input found inside."""
    try:
        yield
    except WordError:
        raise
    except InputError as error:
        raise WordError(str(error), str(word)) from error


@contextmanager
def located(path: StrPath, text: str) -> Iterator[None]:
    """Puts the file and the line in front of a `WordError`."""
    try:
        yield
    except WordError as error:
        word = re.compile(rf"(?<![\w/-]){re.escape(error.word[:1000])}(?![\w/-])")
        lines = (n for n, line in enumerate(text.split("\n"), 1) if word.search(line.partition("#")[0]))
        line = next(lines, None) if error.word else None
        raise TopologyError(f"{path}{f', line {line}' if line else ''}: {error}") from error
    except TopologyError as error:
        raise TopologyError(f"{path}: {error}") from error


def parse_description(text: str, folder: Path) -> Description:
    """A cluster file in either form. A node file that it names is looked for in `folder`."""
    document = parse_toml(text)
    if "node" not in document and document.keys() & {"gpus", "links", "like"}:
        known = (*Node.__struct_fields__, "like", *_CLUSTER_KEYS)
        if stray := [key for key in document if key not in known]:
            raise unknown("key", stray[0], known)
        cluster = {key: document.pop(key) for key in _CLUSTER_KEYS if key in document}
        return _convert(cluster | {"node": node_from(document)}, Description)
    name = document.get("node")
    if isinstance(name, str) and (name.endswith(".toml") or "/" in name):
        with about(name):
            document["node"] = read_node(folder / name)
    elif isinstance(name, dict) and "like" in name:
        document["node"] = node_from(name)
    return _convert(document, Description)


def read_node(path: StrPath) -> Node:
    text = files.read_text(path, MAX_FILE_BYTES)
    with located(path, text):
        return node_from(parse_toml(text))


def node_from(table: dict[str, Any]) -> Node:
    """With `like`, the table changes a catalogue node. Other NICs do not inherit names or constants."""
    if "like" not in table:
        return _convert(table, Node)
    from synth.topology import catalogue

    own = dict(table)
    base = msgspec.to_builtins(catalogue.node(str(own.pop("like"))))
    if own.get("gpus", base["gpus"]) != base["gpus"] and "links" not in own and base.get("links"):
        raise WordError(
            f"The links of {table['like']} are for {base['gpus']} GPUs. List yours, or use `ranks`.",
            "gpus",
        )
    stale = ["summary", "aliases", *["nic_aliases"] * ("nic_names" in own)]
    if any(own.get(key, base.get(key)) != base.get(key) for key in ("nics", "network")):
        stale += ["nic_names", "nic_aliases", "gpu_nics", "constants"]
    base = {key: value for key, value in base.items() if key not in stale}
    if isinstance(own.get("constants"), dict):
        own["constants"] = base.get("constants", {}) | dict(_dotted(own["constants"]))
    return _convert(base | own, Node)


def read_table(path: StrPath, table: type[_Table]) -> _Table:
    text = files.read_text(path, MAX_FILE_BYTES)
    with located(path, text):
        return _convert(parse_toml(text), table)


def parse_toml(text: str) -> dict[str, Any]:
    """The document without its `format`, which must be one that this version reads."""
    try:
        document = tomllib.loads(text.replace("\u00a0", " "))  # as pasted from a web page
    except (ValueError, RecursionError) as error:
        raise WordError(f"This is not valid TOML: {error}. Mend the file there.") from error
    if (number := document.pop("format", FORMAT)) != FORMAT:
        raise WordError(
            f"Cannot read format {number!r}. Write `format = {FORMAT}`, or upgrade synth.", "format"
        )
    for name, share in document["faults"].items() if isinstance(document.get("faults"), dict) else ():
        if type(share) not in (int, float):
            raise WordError(f'Cannot read the fault {name!r}. Write it as in "node3/nic5" = 0.5.', name)
    if isinstance(document.get("constants"), dict):
        document["constants"] = dict(_dotted(document["constants"]))
    return document


def _dotted(constants: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads `nvlink.efficiency = 1` as a table within the table, where the name has no quotes."""
    for name, given in constants.items():
        if isinstance(given, dict) and "." not in name:
            yield from ((f"{name}.{rest}", value) for rest, value in given.items())
        else:
            yield name, given


def format_description(description: Description) -> str:
    """The text of a cluster file, with one link or switch on each line."""
    return "\n".join(_lines({"format": FORMAT} | msgspec.to_builtins(description), "")) + "\n"


def write_cluster_file(description: Description, path: StrPath) -> None:
    files.write_text(path, format_description(description))


def _lines(table: dict[str, Any], prefix: str) -> Iterator[str]:
    nested = {} if prefix.endswith("constants.") else {k: v for k, v in table.items() if isinstance(v, dict)}
    for key, value in table.items():
        if key in nested:
            continue
        line = f"{_key(key)} = {_inline(value)}"
        if len(line) > 100 and isinstance(value, list | tuple):
            line = "\n".join([f"{_key(key)} = [", *(f"  {_inline(item)}," for item in value), "]"])
        yield line
    for key, value in nested.items():
        if value:
            yield f"\n[{prefix}{key}]"
            yield from _lines(value, f"{prefix}{key}.")


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_]+", key) else _inline(key)


def _inline(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_inline(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return msgspec.json.encode(value).decode().replace("\x7f", "\\u007f")


def _convert(document: dict[str, Any], table: type[_Table]) -> _Table:
    try:
        return msgspec.convert(document, table)
    except msgspec.ValidationError as error:
        raise _explained(str(error), table) from error


def _explained(message: str, table: type[Table]) -> WordError:
    """msgspec's complaint in the file's own terms."""
    complaint, _, where = message.partition(" - at `$")
    keys = re.findall(r"\w+", re.sub(r"\[.*?\]", "", where))
    hint: Any = table
    for key in keys:
        hint = _leaves(typing.get_type_hints(hint)[key])[-1]
    place = f" in {'.'.join(keys)}" if keys else ""
    if stray := re.fullmatch(r"Object contains unknown field `(.*)`", complaint, re.DOTALL):
        return unknown(f"key{place}", stray[1], hint.__struct_fields__)
    if missing := re.fullmatch(r"Object missing required field `(.*)`", complaint):
        return WordError(f"The key {missing[1]!r} is missing{place}. Add it.", keys[-1] if keys else "")
    if choice := re.fullmatch(r"Invalid enum value '(.*)'", complaint, re.DOTALL):
        return unknown(keys[-1], choice[1], typing.get_args(hint))
    for theirs, ours in (("str", "text in quotes"), ("int", "a whole number"), ("float", "a number")):
        complaint = re.sub(rf"`{theirs}( \| null)?`", ours, complaint)
    remedy = 'Write it with its unit, such as "50 GB/s"' if "bandwidth" in where else "Correct the value"
    return WordError(f"Wrong value{place}: {complaint.lower()}. {remedy}.", keys[-1] if keys else "")


def _leaves(hint: Any) -> list[Any]:
    """The types inside unions, tuples and dictionaries."""
    if typing.get_origin(hint) in (None, typing.Literal):
        return [] if hint in (type(None), ...) else [hint]
    return [leaf for argument in typing.get_args(hint) for leaf in _leaves(argument)]
