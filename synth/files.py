"""Reading files as people save them, and writing files whole or not at all."""

from __future__ import annotations

import gzip
import io
import json
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from synth.errors import InputError
from synth.units import format_size

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 64 << 20
_PIECE_BYTES = 1 << 20


def data_folder(name: str) -> Path:
    """`topologies` or `algorithms`: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def read_bytes(path: StrPath, limit_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """The content of a file, unpacked if it is gzipped. Refuses more than `limit_bytes`."""
    content = io.BytesIO()
    with _opened(path) as stream:
        while content.write(stream.read(_PIECE_BYTES)):
            if max(content.tell(), os.fstat(stream.fileno()).st_size) > limit_bytes:
                raise InputError(
                    f"{path} is past the limit of {format_size(limit_bytes)}. Give a smaller file."
                )
    return content.getvalue()


def read_text(path: StrPath, limit_bytes: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, limit_bytes))


@contextmanager
def streaming(path: StrPath) -> Iterator[TextIO]:
    """The text of a program's trace or log, which is Unicode and may be of any length."""
    with _opened(path) as stream:
        yield io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="replace")


def decode_text(content: bytes) -> str:
    """UTF-8, UTF-16 with its mark, or else Windows' code page. Lines end in `\\n`."""
    from bs4 import UnicodeDammit

    # Latin-1 takes any byte, so the library never comes to guess.
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def _opened(path: StrPath) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    if "\0" in str(path):
        raise InputError(f"Cannot read {str(path)!r}: it has a null character. Check the path.")
    try:
        with Path(path).open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"Cannot unpack {path}: it is truncated or damaged. Copy the file again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {_reason(error)}. Check the path.") from error


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` only once all of it is written."""
    try:
        if Path(path).exists() and not Path(path).is_file():  # a device or a pipe cannot be replaced
            with Path(path).open("wb") as stream:
                yield stream
        else:
            with _drafting(Path(os.path.realpath(path))) as stream:
                yield stream
    except OSError as error:
        raise InputError(f"Cannot write {path}: {_reason(error)}. Choose a writable path.") from error


def write_text(path: StrPath, text: str) -> None:
    """Replace `path` with `text` in UTF-8."""
    with replacing(path) as stream:
        stream.write(text.encode())


def require_writable(path: StrPath) -> None:
    """Refuse now, before any long work, a path that `replacing` would refuse later."""
    file = Path(os.path.realpath(path))
    if file.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
    if not file.parent.is_dir():
        raise InputError(f"Cannot write {path}: its folder does not exist. Create it, or choose another.")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: permission denied. Choose a writable path.")


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Wait for the lock at `path`, which the system frees if its holder is killed.

    Yields False where the folder is read-only or its file system has no locks.
    """
    import filelock

    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path))
            alone = True
        except (OSError, NotImplementedError):
            alone = False
        yield alone


@contextmanager
def _drafting(file: Path) -> Iterator[BinaryIO]:
    draft = file.with_name(f".{file.name[:100]}.{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            draft.chmod(stat.S_IMODE(file.stat().st_mode))
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).lower()
