"""The NCCL or RCCL that a job will load. It is read, never loaded."""

from __future__ import annotations

import mmap
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

_SYSTEM_FOLDERS = (
    "/usr/local/lib",
    "/usr/local/cuda/lib64",
    "/opt/rocm/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
)
_WHEEL_FOLDERS = ("nvidia/nccl/lib", "torch/lib")


def installed_library(stem: str, environ: Mapping[str, str]) -> Path | None:
    """Such as `libnccl.so`, with any version after it."""
    return next((path for path in _candidates(stem, environ) if path.is_file()), None)


def _candidates(stem: str, environ: Mapping[str, str]) -> Iterator[Path]:
    """In the order in which they win: preloaded, loaded already, on the library path, then installed."""
    named = re.split(r"[:\s]+", environ.get("LD_PRELOAD", ""))
    with suppress(OSError):
        named += re.findall(r" (/.*)", Path("/proc/self/maps").read_text(errors="replace"))
    yield from (Path(name) for name in named if Path(name).name.startswith(stem))
    folders = [Path(name) for name in environ.get("LD_LIBRARY_PATH", "").split(":") if name]
    folders += [Path(entry, wheel) for entry in sys.path for wheel in _WHEEL_FOLDERS]
    for folder in (*folders, Path(sys.prefix, "lib"), *map(Path, _SYSTEM_FOLDERS)):
        with suppress(OSError):
            yield from sorted(folder.glob(f"{stem}*"))


def contains(library: Path, word: bytes) -> bool:
    try:
        with library.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(word) >= 0
    except (OSError, ValueError):
        return False
