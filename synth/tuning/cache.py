"""Results kept between runs, which many processes may read and write at once.

An entry is JSON with a checksum over its key and content. One that is missing, damaged or of
another format is a miss, never an error.
"""

from __future__ import annotations

import os
import tempfile
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

from synth.errors import InputError
from synth.files import locked, read_bytes, replacing
from synth.table import digest
from synth.version import __version__

FORMAT = 1
MAX_ENTRY_BYTES = 1 << 30

_Content = TypeVar("_Content")


class _Entry(msgspec.Struct):
    format: int
    checksum: str
    content: msgspec.Raw


@dataclass(frozen=True)
class Cache:
    folder: Path

    def get(self, key: str, content_type: type[_Content]) -> _Content | None:
        with suppress(InputError, ValueError, RecursionError):
            entry = msgspec.json.decode(read_bytes(self._path(key), MAX_ENTRY_BYTES), type=_Entry)
            if entry.format == FORMAT and entry.checksum == digest([key, entry.content]):
                return msgspec.json.decode(entry.content, type=content_type)
        return None

    def put(self, key: str, content: object) -> None:
        """Keep the content if the folder allows. Without it, the next caller does the work again."""
        raw = msgspec.Raw(msgspec.json.encode(content))
        with suppress(InputError, OSError):
            self._path(key).parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path(key)) as stream:
                stream.write(msgspec.json.encode(_Entry(FORMAT, digest([key, raw]), raw)) + b"\n")

    def turn(self, key: str) -> AbstractContextManager[bool]:
        """Wait until no other process works on `key`. Going without only costs time: all write the same."""
        return locked(self.folder / "locks" / key)

    def is_writable(self) -> bool:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError:
            return False
        return True

    def _path(self, key: str) -> Path:
        return self.folder / "entries" / f"{key}.json"


def key_for(*inputs: object) -> str:
    """The key of what this release of synth and of its solver make from these inputs."""
    return digest([FORMAT, __version__, _solver_version(), *inputs])


def users_cache() -> Cache:
    folder = os.environ.get("SYNTH_CACHE_DIR") or platformdirs.user_cache_dir("synth")
    return Cache(Path(os.path.expanduser(folder)).absolute())  # noqa: PTH111 (it raises without a home)


def compiled_folder() -> Path:
    """Where what is compiled on first use is kept."""
    return (users_cache() if users_cache().is_writable() else spare_cache()).folder / "compiled"


def spare_cache() -> Cache:
    """A cache among the temporary files, for a job whose own is read-only or full."""
    try:
        folder = Path(tempfile.gettempdir()) / f"synth-cache-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid() or folder.lstat().st_mode & 0o022:
            raise PermissionError(f"others can write to {folder}")
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache {users_cache().folder}, nor to a temporary folder: {error}. "
            "Set SYNTH_CACHE_DIR to a writable folder."
        ) from error
    return Cache(folder)


@cache
def _solver_version() -> str:
    return metadata.version("ortools")
