"""The two forms of a sketch file: our TOML, and TACCL's JSON.

TACCL's `nnodes`, `internode_conn`, `symmetry_offsets` and `input_chunkup` are our `nodes`, `relays`,
`symmetry` and `chunks`. Its other keys have no meaning here. Switches and shared NICs are part of the
cluster, the cost of a message decides how many peers a GPU has, the solver chooses relays and order, and the
size is the request's.
"""

from __future__ import annotations

import re
import tomllib
from typing import Annotated, Any, TypeVar

import msgspec

from synth.errors import InputError, unknown_name
from synth.files import StrPath, read_text

FORMAT = 1
MAX_FILE_BYTES = 1 << 20

_Rank = Annotated[int, msgspec.Meta(ge=0, lt=1 << 20)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
_Chunks = Annotated[int, msgspec.Meta(ge=1, le=4096)]
_Gpu = Annotated[int, msgspec.Meta(ge=0, lt=1024)]
_Gpus = Annotated[tuple[_Gpu, ...], msgspec.Meta(max_length=1024)]
_Shape = TypeVar("_Shape", bound=msgspec.Struct)


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Rotation(_Table, frozen=True):
    """Each stretch of `group` ranks (by default, all of them) turns by `offset` places."""

    offset: _Rank
    group: _Count | None = None


class SketchFile(_Table, frozen=True):
    format: int = FORMAT
    nodes: _Count | None = None
    relays: _Gpus | dict[_Gpu, _Gpus] | None = None
    forbidden: tuple[tuple[_Rank, _Rank], ...] = ()
    forbidden_in_node: tuple[tuple[_Gpu, _Gpu], ...] = ()
    symmetry: Annotated[tuple[Rotation, ...], msgspec.Meta(max_length=16)] | None = None
    chunks: _Chunks | None = None
    max_blocks: _Count | None = None
    max_channels: _Count | None = None


class _Intranode(_Table, frozen=True):
    strategy: str = "none"
    switches: Any = None
    switch_hyperedge_strategy: Any = None


class _Internode(_Table, frozen=True):
    strategy: str = "relay"
    internode_conn: dict[_Gpu, _Gpus] | str | None = None
    gpus_to_sender_rev_map: Any = None
    chunk_to_relay_map: Any = None
    beta_split: Any = None
    enforce_ordering: Any = None


class _Hyperparameters(_Table, frozen=True):
    input_chunkup: _Chunks | None = None
    input_size: Any = None


class _Taccl(_Table, frozen=True):
    nnodes: _Count | None = None
    intranode_sketch: _Intranode | None = None
    internode_sketch: _Internode | None = None
    symmetry_offsets: Annotated[list[tuple[_Rank, _Count]], msgspec.Meta(max_length=16)] | None = None
    hyperparameters: _Hyperparameters | None = None


_WITHOUT_MEANING = {
    "switches": "switches are part of the cluster",
    "switch_hyperedge_strategy": "the cost of a message decides how many peers a GPU has",
    "gpus_to_sender_rev_map": "the solver chooses each chunk's relay",
    "chunk_to_relay_map": "the solver chooses each chunk's relay",
    "beta_split": "shared NICs are part of the cluster",
    "enforce_ordering": "the solver chooses the order",
    "input_size": "the size is that of the call",
}


def read_sketch_file(path: StrPath) -> tuple[SketchFile, tuple[str, ...]]:
    """The content of either form, and a warning for each of TACCL's keys that has no meaning here."""
    text = read_text(path, MAX_FILE_BYTES)
    is_json = text.lstrip().startswith("{")
    try:
        document = msgspec.json.decode(text) if is_json else tomllib.loads(text.replace("\u00a0", " "))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}. Mend it.") from error
    if not document:
        raise InputError(f"{path} is empty. Write a constraint in it, or leave the sketch out.")
    if document.get("format", FORMAT) != FORMAT:
        raise InputError(f"{path} has format {document['format']!r}, not {FORMAT}. Upgrade synth to read it.")
    if not is_json or "format" in document:
        return _convert(document, SketchFile, path), ()
    if "gpus_per_node" in document:
        raise InputError(f"{path} is a TACCL topology, not a sketch. Read it with synth topology import.")
    return _from_taccl(_convert(document, _Taccl, path), path)


def _from_taccl(taccl: _Taccl, path: StrPath) -> tuple[SketchFile, tuple[str, ...]]:
    internode = taccl.internode_sketch or _Internode()
    settings = taccl.hyperparameters or _Hyperparameters()
    relays = internode.internode_conn
    if internode.strategy not in ("relay", "none") or (
        isinstance(relays, str) and relays != "fully-connected"
    ):
        raise InputError(
            f'{path}: cannot follow this `internode_sketch`. Give the strategy "relay", and an '
            '`internode_conn` of senders and their receivers, such as {"0": [1]}.'
        )
    warnings = tuple(
        f"{path}: `{key}` has no meaning here, since {reason}."
        for key, reason in _WITHOUT_MEANING.items()
        if any(getattr(part, key, None) for part in (taccl.intranode_sketch, internode, settings))
    )
    file = SketchFile(
        nodes=taccl.nnodes,
        relays=None if isinstance(relays, str) else relays,
        symmetry=tuple(Rotation(*pair) for pair in taccl.symmetry_offsets or ()) or None,
        chunks=settings.input_chunkup,
    )
    return file, warnings


def _convert(document: object, shape: type[_Shape], path: StrPath) -> _Shape:
    try:
        return msgspec.convert(document, shape, str_keys=True)
    except msgspec.ValidationError as error:
        if unknown := re.search(r"unknown field `(.*?)`(?: - at `\$\.(\w+))?", str(error), re.DOTALL):
            tables = {
                "symmetry": Rotation,
                "intranode_sketch": _Intranode,
                "internode_sketch": _Internode,
                "hyperparameters": _Hyperparameters,
            }
            keys = tables.get(unknown[2], shape).__struct_fields__
            raise InputError(f"{path}: {unknown_name('key', unknown[1], keys)}") from error
        raise InputError(f"{path}: {str(error).replace('$.', '')}. Correct that value.") from error
