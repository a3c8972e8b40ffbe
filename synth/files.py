"""Reading files as people save them, and writing files whole or not at all."""

from __future__ import annotations

import codecs
import gzip
import io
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


def data_folder(name: str) -> Path:
    """`topologies` or `algorithms`: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def read_bytes(path: StrPath, limit_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """The content of a file, unpacked if it is gzipped. Refuses more than `limit_bytes`."""
    too_large = InputError(f"{path} is past the limit of {format_size(limit_bytes)}. Give a smaller file.")
    try:
        with Path(path).open("rb") as stream:
            status = os.fstat(stream.fileno())
            if status.st_size > limit_bytes:
                raise too_large
            content = stream.read() if stat.S_ISREG(status.st_mode) else stream.read(limit_bytes + 1)
        if content.startswith(b"\x1f\x8b"):
            unpacker = zlib.decompressobj(wbits=31)
            content = unpacker.decompress(content, limit_bytes + 1)
            if not unpacker.eof and len(content) <= limit_bytes:
                raise zlib.error("it is truncated")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {_reason(error)}. Check the path.") from error
    except zlib.error as error:
        raise InputError(f"Cannot unpack {path}: {error}. Copy the file again.") from error
    if len(content) > limit_bytes:
        raise too_large
    return content


def read_text(path: StrPath, limit_bytes: int = MAX_TEXT_BYTES) -> str:
    """The text of a file with `\\n` line ends, whatever its encoding mark and line ends were."""
    return decode_text(read_bytes(path, limit_bytes))


@contextmanager
def streaming(path: StrPath) -> Iterator[TextIO]:
    """Like `read_text`, for a file of any length, which is read piece by piece."""
    try:
        with Path(path).open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            is_wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            yield io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", errors="replace")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"Cannot unpack {path}: {_reason(error)}. Copy the file again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {_reason(error)}. Check the path.") from error


def decode_text(content: bytes) -> str:
    """UTF-8, UTF-16 with its mark, or else Windows' code page. Lines end in `\\n`."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
